"""Whole chains in generated loops: their values, their bits, and the memory that they touch."""

import contextlib
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxscatter as js
from benchmarks.models import PROGRAMS
from jaxscatter._lowering.backends import division
from tests.support.accelerated import assert_agree
from tests.support.fake_xla import Runtime
from tests.support.tiles import at_any_size, in_loops

pytestmark = [pytest.mark.cpu, pytest.mark.sample(2), pytest.mark.unoptimised]

NODES = 11


def arguments(edges, width):
    """Many of the indices are out of range, some by as much as they can be."""
    random = np.random.default_rng(0)
    ids = random.choice([*range(-NODES - 2, NODES + 2), -(2**31), 2**31 - 1], (2, edges))
    shapes = (NODES, width), (width, width + 2), (edges, width)
    return [random.uniform(-1, 1, shape).astype("f4") for shape in shapes], *ids.astype("i4")


def messages(floats, senders, receivers):
    x, matrix, features = floats
    rows = jnp.tanh(
        (x[senders] + features * x.at[receivers].get(mode="fill", fill_value=2)) @ matrix
    )
    total = jnp.zeros((NODES, rows.shape[1])).at[receivers].add(rows, mode="drop")
    return (total**2).sum() + (rows**2).mean()


def columns(floats, senders, receivers):
    """The edges are the last axis."""
    x, _, features = floats
    rows = jnp.sin(x.T[:, senders] * features.T) * x.T[:, receivers]
    return (x.T.at[:, receivers].add(jnp.cos(rows)) ** 2).sum()


def corners(floats, senders, receivers):
    """Each edge has several tuples of indices, and one index is read through another."""
    x, _, features = floats
    rows = senders[:NODES][jnp.stack([senders, receivers, senders // 2], 1)]
    where = rows, receivers[:, None] + jnp.arange(3)[None]
    values = jnp.exp(x[where] * features[:, :1])
    return (x.at[where].add(jnp.log1p(values), mode="clip") ** 2).sum()


def elements(floats, senders, receivers):
    """Each column has an index of its own."""
    x, _, features = floats
    ids = senders[:, None] + jnp.arange(x.shape[1])[None]
    rows = jnp.take_along_axis(x, ids, 0, mode="clip") * features
    return jnp.tanh(rows).sum(0).max()


@contextlib.contextmanager
def divided(name):
    """Each loop that can divide its edges in that way does, and at least one must."""
    chosen, choose = [], division.Division.of

    def spy(*arguments):
        chosen.append(choose(*arguments))
        return chosen[-1]

    with (
        at_any_size() if name == "sorted" else contextlib.nullcontext(),
        mock.patch.object(division, "_copies", lambda *_: 4 * (name == "copies")),
        mock.patch.object(division.Division, "of", spy),
        in_loops(),
    ):
        yield
    assert name in {"copies" if x.copies else "sorted" if x.scatters else "blocks" for x in chosen}


WAYS = [
    *((chain, way) for chain in (messages, columns) for way in ("sorted", "copies", "blocks")),
    *((chain, way) for chain in (corners, elements) for way in ("copies", "blocks")),
]
SHAPES = [(16, 3), (208, 21), (17, 1), (1001, 6), (99, 32)]


@pytest.mark.parametrize(
    ("chain", "way", "edges", "width", "at_end"),
    [(*way, *SHAPES[(n + k) % 5], k == 0) for n, way in enumerate(WAYS) for k in (0, 1)],
)
def test_a_loop_touches_only_its_buffers(chain, way, edges, width, at_end):
    step, given = jax.value_and_grad(chain), arguments(edges, width)
    jax.clear_caches()
    with Runtime(3, at_end=at_end).installed(), divided(way):
        actual = js.accelerate(step, budget=edges * width)(*given)
    assert_agree(actual, jax.jit(step)(*given))


@pytest.mark.parametrize(("chain", "way"), [*WAYS[:3], (corners, "copies")])
def test_the_bits_do_not_depend_on_the_threads(chain, way):
    step, given, runtime = jax.value_and_grad(chain), arguments(3001, 20), Runtime()
    jax.clear_caches()
    with runtime.installed(), divided(way):
        fused, results = js.accelerate(step, budget=1 << 17), []
        for runtime.threads in 0, 2, 64:
            results.append([np.asarray(x).tobytes() for x in jax.tree.leaves(fused(*given))])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("reduction", ["update", "add", "mul", "min", "max"])
@pytest.mark.parametrize("width", [3, 35])
def test_a_sorted_loop_keeps_each_positions_order(reduction, width):
    """Some buckets hold several positions, most tasks get nothing, and one position gets much."""
    random, length = np.random.default_rng(0), 2500
    ids = random.choice([*range(-length - 9, length + 9), *[length - 1] * 2000], 3003).astype("i4")
    start, rows = (random.uniform(0.5, 1.5, (n, width)).astype("f4") for n in (length, len(ids)))
    apply = {"update": lambda _, x: x, "mul": np.multiply, "add": np.add}.get(reduction)
    expected, apply = start.copy(), apply or getattr(np, f"{reduction}imum")
    for at, row in zip(ids, np.sqrt(rows), strict=True):
        if -length <= at < length:
            expected[at] = apply(expected[at], row)

    def function(start, ids, rows):
        method = {"update": "set", "mul": "multiply"}.get(reduction, reduction)
        return getattr(start.at[ids], method)(jnp.sqrt(rows), mode="drop")

    with divided("sorted"):
        actual = js.accelerate(function, budget=1 << 12)(start, ids, rows)
    np.testing.assert_array_equal(actual, expected)


def test_a_loop_may_read_the_table_that_it_adds_to():
    (x, *_), senders, receivers = arguments(500, 20)

    def function(x, senders, receivers):
        return x.at[receivers].add(jnp.sin(x[senders]))

    with divided("sorted"):
        fused = js.accelerate(function, budget=1 << 12, donate_argnums=0)
        actual = fused(jnp.array(x), senders, receivers)
    assert_agree(actual, function(jnp.array(x), senders, receivers))


@pytest.mark.parametrize(
    "name", ["gatv2", "egnn", "force_matching", "particle_mesh", "aggregations"]
)
def test_models(name):
    sizes = {"nodes": 53, "edges": 2401, "features": 20}
    step, given = PROGRAMS[name].concrete(True, "power", **sizes)
    with in_loops(), at_any_size():
        actual = js.accelerate(step, budget=1 << 13)(*given)
    assert_agree(actual, jax.jit(step)(*given), PROGRAMS[name].tolerance)


def test_totals_over_very_many_edges():
    def totals(x, ids):
        rows = x[ids] * 3
        return rows.min(0), rows.max(), (rows > 0).any(0), rows.sum(0), rows.T @ rows

    x, edges = np.array([[-1, 0.1, 0.3, 0.7, 1.1]], "f4"), 10_000_003
    with in_loops():
        actual = js.accelerate(totals)(x, np.zeros(edges, "i1"))
    for a, b, count in zip(
        actual, totals(x.astype(float), [0]), [1, 1, 1, edges, edges], strict=True
    ):
        np.testing.assert_allclose(a, b * count, 1e-6)


def test_a_product_over_the_edges_keeps_their_order():
    product = js.accelerate(lambda x, ids: (x[ids] * 2).prod(0), budget=1 << 18)
    x = np.array([[2, 2], [0.125, 0.125]], "f4")
    np.testing.assert_array_equal(product(x, np.arange(1 << 17, dtype="i4") % 2), 1)


@pytest.mark.parametrize(
    "read", [js.gather_slices, lambda x, ids: js.segment_softmax(x[ids], ids, NODES)]
)
def test_a_bad_index_raises(read):
    (x, *_), ids = arguments(1, 4)[0], np.arange(100, dtype="i4") % NODES

    def total(x, ids):
        return jnp.tanh(jnp.sin(read(x, ids))).sum(0)

    fused = js.accelerate(total, budget=256)
    with in_loops():
        assert_agree(fused(x, ids), jax.jit(total)(x, ids))
    with pytest.raises(Exception, match=str(NODES + 66)):
        jax.block_until_ready(fused(x, np.append(ids[:-1], np.int32(NODES + 66))))


@pytest.mark.sample(None)
@pytest.mark.parametrize("way", ["sorted", "copies", "blocks"])
def test_a_bad_index_of_a_write_raises_or_marks(way):
    (x, *_), ids = arguments(1, 4)[0], np.arange(100, dtype="i4") % NODES
    bad = np.append(ids[:-1], np.int32(NODES + 66))

    def total(x, receivers, mode=None):
        return js.segment_sum(jnp.tanh(x[ids]), receivers, NODES, mode=mode)

    fused = js.accelerate(total, budget=256, static_argnames="mode")
    with divided(way):
        for good in ids, ids - 1:
            assert_agree(fused(x, good), total(x, good))
        with pytest.raises(Exception, match=str(NODES + 66)):
            jax.block_until_ready(fused(x, bad))
        error, marked = checkify.checkify(partial(fused, mode="checkify"))(x, bad)
    assert error.get() and np.isnan(marked).any()


def test_each_shard_has_a_loop():
    floats, *ids = arguments(400, 5)
    specs = ([jax.P(), jax.P(), jax.P("edges")], jax.P("edges"), jax.P("edges"))
    mesh = jax.make_mesh((4,), ("edges",), devices=jax.devices("cpu"))

    def total(floats, senders, receivers):
        x, matrix, features = floats
        rows = jnp.tanh((x[senders] * features) @ matrix)
        return jax.lax.psum(jax.ops.segment_sum(rows, receivers, NODES), "edges")

    def loss(*given):
        return (jax.shard_map(total, in_specs=specs, out_specs=jax.P())(*given) ** 2).sum()

    with jax.set_mesh(mesh):
        given = jax.device_put((floats, *ids), specs)
        with in_loops():
            actual = js.accelerate(jax.value_and_grad(loss), budget=512)(*given)
        assert_agree(actual, jax.jit(jax.value_and_grad(loss))(*given))
