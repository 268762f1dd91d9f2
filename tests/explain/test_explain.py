"""What `explain` prints and draws is read back, and compared with the reference loops."""

import collections
import re
from functools import partial
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter.frontends import torch_scatter
from tests.support import lowered_text, output_of, reference, start_python, uses_kernel

pytestmark = pytest.mark.cpu

SVG = "{http://www.w3.org/2000/svg}"
STATISTICS = [name[8:] for name in js.__all__ if name.startswith("segment_")]
EDGE_DATA = np.array([[1, 8], [3, 4], [5, 2]], np.float32)
SOURCES, IDS = np.array([0, 1, 2, 2, 5, 1, 0]), np.array([2, 0, 2, 0, 1, -1, 0])


def words(explanation):
    return " ".join(repr(explanation).split())


def printed_rows(explanation):
    """The text's table, cut into columns where its headings start."""
    heading, *lines = (line for line in repr(explanation).splitlines() if line.startswith("  "))
    starts = {match.group(): match.start() for match in re.finditer(r"\S+", heading)}
    rows = []
    for line in lines:
        line, fate = re.fullmatch(
            r"(.*?)(collides|wins in part|wins|loses|dropped|)", line
        ).groups()
        stops = [*list(starts.values())[1:], None]
        cells = (
            line[start:stop].strip() for start, stop in zip(starts.values(), stops, strict=True)
        )
        rows.append(dict(zip(starts, cells, strict=True)) | {"fate": fate})
    return rows


def drawn_arrows(explanation):
    """Each arrow's fate, and the texts in the columns above and below it, nearest first."""
    arrows = []
    for panel in ElementTree.fromstring(explanation.svg()).iterfind(".//*[@text-anchor='middle']"):
        texts = sorted(
            (float(x.get("y")), float(x.get("x")), x.text) for x in panel.iter(f"{SVG}text")
        )
        for path in panel.iterfind("*[@class]"):
            points = [float(x) for x in re.findall(r"[\d.]+", path.get("d"))]
            (start, top), stop = points[:2], points[-2]
            above = [text for y, x, text in texts[::-1] if x == start and y < top]
            below = [text for y, x, text in texts if x == stop and y > top]
            fate = path.get("class")
            arrows.append((fate, *above, "to", *([] if fate == "dropped" else below)))
    return sorted(arrows)


def parsed(cell):
    return [float(x) for x in cell.strip("[]").split()]


# Distinct updates, so that each number that is shown names the one that it belongs to.
CALLS = [
    ("elements", (5,), (7,), {}, "update", "drop", True),
    ("elements", (3, 4), (2, 5), {"axis": -1}, "max", "drop", True),
    ("elements", (3, 2, 3), (4, 2, 1), {"axis": 0}, "min", "clip", False),
    ("elements", (4, 1), (6, 1), {}, "mul", "wrap", True),
    ("slices", (4, 3), (6,), {}, "max", "strict", True),
    ("slices", (2, 4, 2), (2, 3), {"axis": 1}, "update", "wrap", False),
    ("slices", (300, 2), (), {}, "sub", "clip", True),
    ("nd", (2, 3, 2), (8, 2), {}, "mean", "drop", False),
    ("nd", (2, 2, 3), (2, 2, 6), {"batch_dims": 1, "index_axis": 0}, "add", "fill", True),
]


def routes_by_reference(form, shape, indices, mode, axes):
    """For each value in row-major order, its position in the table or `None`."""
    values, addresses = reference.addresses(form, shape, indices, **axes)
    return values, [reference.position(address, shape, mode, True) for address in addresses]


def fate_by_reference(reduction, own, rivals, old):
    if reduction == "update" and len(rivals) > 1:
        return "wins" if own == rivals[-1] else "loses"
    if reduction in ("min", "max") and len(rivals + old) > 1:
        return "wins" if own == {"min": min, "max": max}[reduction](rivals + old) else "loses"
    return "collides" if len(rivals) > 1 else ""


@pytest.mark.parametrize("form, shape, index_shape, axes, reduction, mode, include_self", CALLS)
@pytest.mark.sample(3)
def test_scatter(form, shape, index_shape, axes, reduction, mode, include_self):
    random = np.random.default_rng(len(reduction))
    indices = random.integers(-3, 6 if form != "nd" else 3, index_shape)
    values, targets = routes_by_reference(form, shape, indices, mode, axes)
    updates = 1 + random.permutation(len(targets)).reshape(values).astype(np.float32)
    data = 0.5 + random.integers(0, len(targets), shape).astype(np.float32)
    options = {"reduction": reduction, "include_self": include_self, **axes}
    shown = js.explain(getattr(js, f"scatter_{form}"), data, indices, updates, mode=mode, **options)

    mode = "drop" if mode == "strict" else mode
    result = reference.scatter(form, data, indices, updates, mode=mode, **options)
    target_of = dict(zip(updates.flat, targets, strict=True))
    seen = []
    for row in printed_rows(shown):
        fates = set()
        for place, update in enumerate(parsed(row["update"])):
            seen.append(update)
            if (target := target_of[update]) is None:
                fates.add("dropped")
                continue
            rivals = [each for each, own in target_of.items() if own == target]
            fates.add(fate_by_reference(reduction, update, rivals, [data[target]] * include_self))
            assert parsed(row["result"])[place] == pytest.approx(result[target], 1e-3)
            if include_self:
                assert parsed(row["before"])[place] == data[target]
            start = axes.get("axis", axes.get("batch_dims", 0)) % len(shape)
            coordinates = target[start:][: 1 + (form == "nd")]
            assert row["position"].strip("()") == ",".join(map(str, coordinates))
            for part, coordinate in zip(
                row.get("lane", "[]")[1:-1].split(", "), target, strict=False
            ):
                assert part in ("", ":", str(coordinate))
        assert row["fate"] == ("wins in part" if fates == {"wins", "loses"} else fates.pop())
    assert sorted(seen) == sorted(updates.flat)

    def stacked(row, *columns):
        return [x for column in columns for x in row.get(column, "").strip("[]").split()]

    assert drawn_arrows(shown) == sorted(
        (
            row["fate"].removesuffix(" in part") or "alone",
            *stacked(row, "index", "update")[::-1],
            "to",
            *stacked(row, "result", "before", "position"),
        )
        for row in printed_rows(shown)
    )


@pytest.mark.parametrize("form, shape, index_shape, axes", [CALLS[n][:4] for n in (1, 5, 7)])
def test_gather(form, shape, index_shape, axes):
    data = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    indices = np.random.default_rng(1).integers(-3, 5, index_shape)
    options = {"mode": "drop", "fill_value": -1, **axes}
    shown = js.explain(getattr(js, f"gather_{form}"), data, indices, **options)
    rows, expected = printed_rows(shown), reference.gather(form, data, indices, **options)
    assert sorted(x for row in rows for x in parsed(row["result"])) == sorted(expected.flat)
    for row in rows:
        first = parsed(row["result"])[0]
        readers = "collides" if (expected == first).sum() > 1 else ""
        assert row["fate"] == ("dropped" if first < 0 else readers)
    for fate, *texts in drawn_arrows(shown):
        if fate != "dropped":  # an arrow joins equal rows, each with its caption
            cut = texts.index("to")
            assert texts[: cut - 1][::-1] == texts[cut + 1 : -1]


@pytest.mark.parametrize("name", sorted(set(STATISTICS) - {"count"}))
@pytest.mark.sample(3)
def test_segment_statistic(name):
    data, ids = np.array([[4, 9], [1, 2], [4, 3], [7, 5], [6, 8]]), np.array([2, 0, 2, -1, 2])
    prepared = js.Segments.from_ids(ids, 4) if name in ("max", "std", "softmax") else ids
    rows = printed_rows(js.explain(getattr(js, f"segment_{name}"), data.tolist(), prepared, 4))
    expected = reference.segments(name, data, ids, 4)
    assert [parsed(row["data"]) for row in rows] == data.tolist()
    assert [row["segment"] for row in rows] == ["2", "0", "2", "", "2"]
    for entry, row in enumerate(rows):
        if name.endswith("softmax") or ids[entry] >= 0:
            own = expected[entry if name.endswith("softmax") else ids[entry]]
            assert parsed(row["result"]) == pytest.approx(own, 1e-3)
    contests = {
        "min": ["wins in part", "wins", "loses"],  # a tie has two winners, and an argmin has one
        "argmin": ["wins in part", "wins in part", "loses"],
        "max": ["wins in part", "loses", "wins in part"],
    }
    first, second, third = contests.get(name.replace("argmax", "max"), ["collides"] * 3)
    assert [row["fate"] for row in rows] == [first, "", second, "dropped", third]


def test_count():
    rows = printed_rows(js.explain(js.segment_count, [[0, 2], [2, 9]], 3))
    assert [row["result"] for row in rows] == ["1", "2", "2", ""]


@pytest.mark.parametrize(
    "reduction, weights, prepared",
    [
        ("max", np.arange(7.0) - 2, True),
        ("mean", None, False),
        ("add", np.arange(14.0).reshape(7, 2), False),
        ("min", np.array(3.0), True),
    ],
)
def test_gather_reduce(reduction, weights, prepared):
    ids = js.Segments.from_ids(IDS, 3) if prepared else IDS
    options = {"weights": weights, "reduction": reduction}
    shown = js.explain(js.gather_reduce, EDGE_DATA, SOURCES, ids, 3, **options)
    result = reference.gather_reduce(EDGE_DATA, SOURCES, IDS, weights, 3, reduction)
    factors = np.broadcast_to(np.transpose(1 if weights is None else weights), (2, 7)).T
    rows = [row for row in printed_rows(shown) if row["fate"] != "dropped"]
    assert sorted((int(x["source"]), int(x["id"]), parsed(x["message"])) for x in rows) == sorted(
        (SOURCES[edge], IDS[edge], list(EDGE_DATA[SOURCES[edge]] * factors[edge]))
        for edge in (0, 1, 2, 3, 6)
    )
    for row in rows:
        own = result[int(row["id"])]
        assert parsed(row["result"]) == pytest.approx(own, 1e-3)
        if reduction in ("min", "max"):
            assert row["fate"].startswith("wins") == any(parsed(row["message"]) == own)
    fates = collections.Counter(fate for fate, *_ in drawn_arrows(shown))
    assert fates.total() == 2 * 7 and fates["dropped"] == 2 * 2


def test_nan_wins():
    rows = printed_rows(js.explain(js.segment_max, [9.0, np.nan], [0, 0]))
    assert [row["fate"] for row in rows] == ["loses", "wins"]


@pytest.mark.parametrize(
    "data",
    [
        np.array([True, False, True]),
        np.array([1, 2j, 3]),
        jnp.arange(3, dtype=jnp.bfloat16),
        jax.random.split(jax.random.key(0), 3),
    ],
    ids=["bool", "complex", "bfloat16", "key"],
)
def test_other_dtypes(data):
    rows = printed_rows(js.explain(js.scatter_slices, data, np.uint8([1, 1]), data[:2]))
    assert [row["fate"] for row in rows] == ["loses", "wins"]
    assert rows[0]["update"] != rows[1]["update"] == rows[1]["result"]


@pytest.mark.parametrize("length", [40, 100_000])
def test_distribution(length):
    random = np.random.default_rng(0)
    indices = np.minimum(random.zipf(1.3, (2, 3000)), 2 * length) * random.choice([-1, 1], 3000)
    shown = js.explain(js.scatter_add, jnp.zeros((3, length)), indices, 1, axis=1, mode="drop")
    _, targets = routes_by_reference("elements", (3, length), indices, "drop", {"axis": 1})
    loads = collections.Counter(filter(None, targets))
    shared, ((lane, busiest), peak) = [n for n in loads.values() if n > 1], loads.most_common()[0]
    assert (
        f"6,000 updates reach {len(loads):,} of {2 * length:,} positions. {sum(shared):,} collide, "
        f"at {len(shared):,} positions. {targets.count(None):,} are out of range, starting with "
        f"index {indices.flat[targets.index(None)]}. The indices are not in order. The busiest "
        f"position is {busiest} of lane [{lane}, :], with {peak:,} updates"
    ) in words(shown)

    def bars(chart):
        found = re.findall(r"^  (\d+)(?: to (\d+))? +(\d+)", chart.replace(",", ""), re.M)
        return [(range(int(low), int(high or low) + 1), int(count)) for low, high, count in found]

    by_range, by_load = map(bars, repr(shown).split("Positions by number of updates:"))
    assert sum(len(own) for own, _ in by_range) == length
    for own, count in by_range:
        assert count == sum(load for (_, position), load in loads.items() if position in own)
    assert sum(count for _, count in by_load) == 2 * length
    for own, count in by_load[1:]:
        assert count == sum(load in own for load in loads.values())
    labels = [x.text for x in ElementTree.fromstring(shown.svg()).iter(f"{SVG}text")]
    assert all(f"{count:,}" in labels for _, count in by_load)


def test_both_ends_of_many_edges():
    edges = np.arange(1000)
    text = words(js.explain(js.gather_reduce, jnp.ones((7, 2)), edges**2 % 7, edges // 10))
    assert "The ids are in order. The busiest segment is 0, with 10 edges" in text
    peak = np.bincount(edges**2 % 7)
    assert (
        f"sources are not in order. The busiest row is {peak.argmax()}, with {peak.max()}" in text
    )


def test_a_large_call_is_not_run():
    """Its result would take four terabytes."""
    shown = js.explain(js.segment_sum, jnp.ones((50, 1000)), np.arange(50) * 10**7, 10**9)
    assert "50 ids reach 50 of 1,000,000,000 segments." in words(shown)


@pytest.mark.parametrize(
    "data, ids, length",
    [(np.ones(0), [], 3), (np.ones(2), [0, 1], 0), (np.ones((2, 0)), [0, 1], 2)],
)
def test_empty(data, ids, length):
    shown = js.explain(js.segment_var, data, ids, length)
    assert f"{len(ids)} ids reach {min(len(ids), length)} of {length} segments." in shown.svg()


@pytest.mark.parametrize(
    "size, implementation, reason",
    [(100, None, "fewer than"), (40_000, None, "at least"), (40_000, "xla", '"xla" asks')],
)
def test_implementation_is_the_one_lowered(size, implementation, reason):
    function = partial(js.segment_max, num_segments=size, implementation=implementation)
    arguments = jnp.ones(size), jnp.arange(size)
    closing = repr(js.explain(function, *arguments)).splitlines()[-1]
    assert closing.startswith("The CPU kernel") == uses_kernel(lowered_text(function, *arguments))
    assert reason in closing


@pytest.mark.parametrize(
    "function, arguments",
    [
        (js.gather_slices, ([1.0, 2.0], 7)),
        (js.segment_sum, ([1.0], [7], 2, False, False, None, "strict")),
        (partial(js.gather, indices=[7]), ([1.0, 2.0],)),
        (lambda data, indices, axis: js.gather(data, indices, axis), ([1.0, 2.0], [7], 0)),
        (lambda indices: js.gather([1.0, 2.0], indices), (np.array([2**32 + 1]),)),
    ],
)
def test_a_refused_index_is_explained(function, arguments):
    with pytest.raises(IndexError) as refusal:
        function(*arguments)
    shown = js.explain(function, *arguments)
    assert f"raises IndexError: {refusal.value}" in words(shown)
    assert [row["fate"] for row in printed_rows(shown)] == ["dropped"]


def test_a_refusal_that_cannot_be_shown_is_raised():
    with pytest.raises(IndexError, match="scatter_sum: index holds -1"):
        js.explain(torch_scatter.scatter_sum, [1.0, 2.0], [0, -1])  # infers dim_size
    with pytest.raises(IndexError, match="out of bounds"):
        js.explain(lambda ids: js.gather([1.0], np.arange(2)[ids]), np.array([5]))


def test_the_strict_mark_shows_under_jit():
    shown = js.explain(jax.jit(js.scatter_add), jnp.zeros(3), jnp.array([0, 7]), 1.0)
    assert printed_rows(shown)[0]["result"] == "nan" and "Strict mode raises" in words(shown)


def test_steps_of_a_function_of_ones_own():
    @jax.checkpoint
    def layer(x):
        scores = js.gather_slices(x[:, 0], SOURCES, mode="clip")
        weights = js.segment_softmax(scores, IDS, 3)
        return js.gather_reduce(x, SOURCES, IDS, 3, weights=weights, mode="drop")

    assert re.findall(r"^layer, step \d: (.*)", repr(js.explain(layer, EDGE_DATA)), re.M) == [
        "a gather",
        "a reduction in several passes",
        "a gather and a scatter with add",
    ]
    gradient = js.explain(jax.grad(lambda x: layer(x).sum()), EDGE_DATA)
    assert "a scatter with add" in gradient.svg() and "a scatter with add" in repr(gradient)


def test_vmap_adds_lanes():
    batched = jax.vmap(partial(js.segment_sum, num_segments=2))
    rows = printed_rows(js.explain(batched, jnp.ones((2, 2)), jnp.array([[0, 1], [1, 1]])))
    assert [(row["lane"], row["result"]) for row in rows] == 2 * [("[0, :]", "1")] + 2 * [
        ("[1, :]", "2")
    ]


def test_steps_in_a_loop_are_reported():
    def repeated(x):
        return jax.lax.scan(lambda x, i: (js.scatter_slices(x, i, 1.0), None), x, jnp.arange(3))

    text = words(js.explain(repeated, jnp.zeros(3)))
    assert "repeated has steps inside scan" in text and "XLA runs this" in text


def test_text_stays_text():
    def function(x):
        return js.gather(x, [0])

    function.__name__ = '</text><script a="&">\0'
    root = ElementTree.fromstring(js.explain(function, [1.0]).svg())
    assert not list(root.iter(f"{SVG}script"))
    assert next(root.iter(f"{SVG}text")).text.startswith(function.__name__[:-1])
    function.__name__ = "\x1b[2Jred"
    assert repr(js.explain(function, [1.0])).startswith(" [2Jred: a gather")


def test_errors():
    with pytest.raises(TypeError, match="function must be callable"):
        js.explain(js.gather([1.0], [0]))
    with pytest.raises(ValueError, match="sum makes no scatter or gather"):
        js.explain(jnp.sum, jnp.ones(3))
    with pytest.raises(TypeError, match="arguments are traced"):
        jax.jit(lambda x: js.explain(js.gather, x, [0]))(jnp.ones(3))
    with pytest.raises(ValueError, match="scatter_add: axis is 4"):
        js.explain(js.scatter_add, [1.0], [0], 1, axis=4)


def test_importing_the_package_loads_none_of_it():
    code = "import sys, jaxscatter; print(*(x for x in sys.modules if '_explain' in x))"
    assert output_of(start_python("-c", code)).split() == ["jaxscatter._explain"]
