"""Steps from a table to its edges, and from edges to a table."""

import math

from tests.accelerate.builder import DATA, ROUNDED, require
from tests.accelerate.indices import Range, distinct, given, index


def jax_mode(b, *modes):
    mode = b.pick(*(modes or (None, None, "clip", "fill", "drop", "promise_in_bounds")))
    b.note(f"JAX mode: {mode}")
    return f"mode={mode!r}"


def our_mode(b, default):
    """A keyword, and the indices that are no error under it."""
    mode = b.pick(None, None, None, "strict", "drop", "fill", "clip", "wrap", "promise_in_bounds")
    b.note(f"jaxscatter mode: {mode}")
    if mode is None:
        return "", default
    return f", mode={mode!r}", Range.VALID if mode in ("strict", "promise_in_bounds") else Range.ANY


def fill(b, value):
    if b.chance(0.5):
        return ""
    b.note("fill_value")
    return f", fill_value={True if value.dtype == 'boolean' else b.pick(0, 1, 2)}"


def from_end(b):
    return b.pick("", "", "", ", wrap_negative_indices=False")


def finite(b, value):
    """Usually clears the NaN or infinity of a fill, which would hide all that follows."""
    if not value.inexact or b.chance(0.3):
        return value
    return b.then(value, f"jnp.where(jnp.isfinite({value}), {value}, 0)")


def read(b, x, expression):
    return b.let(expression, b.edges, x.scale | DATA)


def plain(b, x):
    b.note("gather: x[i]")
    return read(b, x, f"{x}[{index(b, x.shape[0], b.edges)}]")


def second_axis(b, x):
    require(len(x.shape) == 2)
    i = index(b, x.shape[0], b.edges)
    options = {"x[:, i]": f"{x}.T[:, {i}]", "take(axis=1)": f"jnp.take({x}.T, {i}, 1, mode='clip')"}
    columns = b.let(b.choose("gather", options), (), x.scale)
    if x.inexact and b.chance(0.5):
        scaled = f"{columns} * {b.data((x.shape[1], *[1] * len(b.edges)), (), x.dtype, 'w')}"
        columns = b.let(scaled, (), x.scale * DATA)
    return read(b, columns, f"jnp.moveaxis({columns}, 0, -1)")


def two_indices(b, x):
    require(x.row)
    i = index(b, x.shape[0], b.edges)
    j = index(b, x.shape[1], b.pick(b.edges, b.edges, b.edges[1:]))
    if b.chance(0.5):
        b.note("gather: x[i, j]")
        return read(b, x, f"{x}[{i}, {j}]")
    b.note("gather: x.at[i, j].get")
    return finite(b, read(b, x, f"{x}.at[{i}, {j}].get({jax_mode(b)}{fill(b, x)})"))


def part_of_row(b, x):
    require(x.row)
    part = b.pick(":2", ":2", "1:", "0", "-1", "::2", "::-1", "None", "..., :1")
    b.note("gather: x[i, part]")
    return read(b, x, f"{x}[{index(b, x.shape[0], b.edges)}, {part}]")


def get(b, x):
    i = index(b, x.shape[0], b.edges)
    b.note("gather: .at[].get")
    return finite(b, read(b, x, f"{x}.at[{i}].get({jax_mode(b)}{fill(b, x)}{from_end(b)})"))


def take(b, x):
    i, mode = index(b, x.shape[0], b.edges), jax_mode(b, None, "fill", "clip", "wrap")
    b.note("gather: take")
    return finite(b, read(b, x, f"jnp.take({x}, {i}, {b.pick(0, 0, 0, None)}, {mode}{fill(b, x)})"))


def take_along_axis(b, x):
    require(len(b.edges) == 1)
    i = index(b, x.shape[0], b.edges + b.pick(x.row, (1,) * len(x.row)))
    b.note("gather: take_along_axis")
    return finite(b, read(b, x, f"jnp.take_along_axis({x}, {i}, 0, {jax_mode(b)}{fill(b, x)})"))


def repeat(b, x):
    counts, size = given(b, 4, x.shape[:1], Range.VALID, "i32"), math.prod(b.edges)
    b.note("gather: repeat")
    rows = f"jnp.repeat({x}, {counts}, 0, total_repeat_length={size})"
    return read(b, x, f"{rows}.reshape({b.edges + x.row})")


def window(b, x):
    function = f"lambda k: lax.dynamic_slice_in_dim({x}, k, 2)"
    for _ in b.edges:
        function = f"jax.vmap({function})"
    b.note("gather: window")
    return read(b, x, f"({function})({index(b, x.shape[0], b.edges)})")


def gather_slices(b, x):
    mode, allowed = our_mode(b, Range.VALID)
    i = index(b, x.shape[0], b.edges, allowed)
    filled = fill(b, x) if "drop" in mode or "fill" in mode else ""
    b.note("gather: js.gather_slices")
    value = read(b, x, f"js.gather_slices({x}, {i}{mode}{filled})")
    return finite(b, value) if "fill" in mode else value


def custom_gather(b, x):
    require(x.inexact)
    b.note("custom_jvp: gather")
    return read(b, x, f"odd_gather({x}, {index(b, x.shape[0], b.edges)})")


def sampled_product(b, x):
    require(x.floating and len(x.shape) == 2 and len(b.edges) == 1)
    pairs = given(b, x.shape[0], (*b.edges, 2), Range(b.bad_indices), "i32")
    b.note("gather: sampled BCOO product")
    numbers = "dimension_numbers=(((1,), (1,)), ((), ()))"
    product = f"sparse.bcoo_dot_general_sampled({x}, {x}, {pairs}, {numbers})"
    return b.let(product, b.edges, (x.scale * x.scale).summed(x.shape[1]))


GATHERS = (
    *[plain] * 6,
    *[get, gather_slices] * 2,
    *[second_axis, two_indices, part_of_row, take, take_along_axis],
    *[repeat, window, custom_gather, sampled_product],
)


def base(b, v, row=None):
    """What the edges are scattered into."""
    row = v.row if row is None else row
    shape = (b.nodes, *row)
    known = [x for x in b.tables if (x.shape, x.dtype) == (shape, v.dtype)]
    if known and b.chance(0.4):
        return b.pick(*known)
    if b.chance(0.5):
        return b.data(shape[:1], row, v.dtype)
    return b.let(f"jnp.{b.pick('zeros', 'zeros', 'ones')}({shape}, {v.dtype})", shape[:1])


def total(b, v):
    return v.scale.summed(math.prod(v.lead), b.nodes)


def factors(b, v):
    """Near 1, so that a product neither overflows nor hides a lost factor."""
    require(not v.complex)
    return b.then(v, f"1 + jnp.sin({v}) / 4", ROUNDED) if v.inexact else v


def combined(b, x, v, reduction):
    """The table and updates that suit a reduction, and the scale of its result."""
    if reduction in ("min", "max"):
        x, v = b.untied(x), b.untied(v)
        return x, v, x.scale | v.scale
    if reduction in ("mul", "multiply", "prod"):
        return x, factors(b, v), x.scale.rounded()
    if reduction == "mean":
        return x, v, (x.scale | v.scale).rounded()
    return x, v, x.scale + total(b, v)


def at(b, v):
    method = b.pick("add", "add", "add", "add", "subtract", "min", "max", "multiply", "set")
    x, v, scale = combined(b, base(b, v), v, method)
    b.note(f"scatter: .at[].{method}")
    # JAX leaves open which duplicate is set, and differentiates no product of duplicates.
    if method == "set" or (method == "multiply" and b.derivatives) or b.chance(0.05):
        i = distinct(b, b.nodes, v.lead)
        unique = method != "set" or b.chance(0.5)
        keywords = f"{jax_mode(b, None, 'drop', 'fill')}, unique_indices={unique}"
    else:
        i, keywords = index(b, b.nodes, v.lead), jax_mode(b) + from_end(b)
    if len(v.row) == 1 and b.chance(0.2):
        b.note("scatter: x.at[:, i]")
        call = f"{x}.T.at[:, {i}].{method}(jnp.moveaxis({v}, -1, 0), {keywords}).T"
    else:
        call = f"{x}.at[{i}].{method}({v}, {keywords})"
    return b.let(call, x.lead, scale)


def at_part(b, v):
    method = b.pick("add", "add", "max", "min")
    i = index(b, b.nodes, v.lead)
    if v.row and b.chance(0.5):
        row, part = (v.row[0] + 1, *v.row[1:]), b.pick(":-1", "1:")
        b.note("scatter: x.at[i, part]")
    else:
        row, part = (3, *v.row), b.pick(1, *[index(b, 3, v.lead)] * 3)
        b.note("scatter: x.at[i, j]")
    x, v, scale = combined(b, base(b, v, row), v, method)
    return b.let(f"{x}.at[{i}, {part}].{method}({v}, {jax_mode(b)})", x.lead, scale)


def equal_duplicates(b, v):
    table, j = jax_segment(b, v), index(b, b.nodes, v.lead)
    require(table.dtype == v.dtype)
    update = b.pick(f"jnp.ones((), {v.dtype})", f"{b.data((b.nodes,), v.row, v.dtype)}[{j}]")
    b.note("scatter: .at[].set of equal duplicates")
    return b.then(table, f"{table}.at[{j}].set({update})", table.scale | DATA)


def scatter_window(b, v):
    require(len(v.lead) == 1 and v.row and v.row[0] <= b.nodes and v.dtype != "boolean")
    x, i = base(b, v, v.row[1:]), index(b, b.nodes, v.lead)
    numbers = f"lax.ScatterDimensionNumbers({tuple(range(1, len(v.shape)))}, (), (0,))"
    b.note("scatter: window")
    call = f"lax.scatter_add({x}, {i}[:, None], {v}, {numbers}, {jax_mode(b, 'clip', 'drop')})"
    return b.let(call, x.lead, x.scale + total(b, v).summed(v.row[0]))


def flattened(b, v, i):
    if len(v.lead) == 1:
        return f"{v}, {i}"
    b.note("index: flattened with its data")
    return f"{v}.reshape({(math.prod(v.lead), *v.row)}), {i}.ravel()"


def jax_segment(b, v):
    name = b.pick(*["sum"] * 6, "max", "max", "min", "sum" if b.derivatives else "prod")
    v = {"sum": lambda _, v: v, "prod": factors}.get(name, type(b).untied)(b, v)
    i, keywords = index(b, b.nodes, v.lead), jax_mode(b, None, None, None, "clip", "drop")
    if len(v.lead) == 1 and b.chance(0.15):
        # Negative ids would come last once wrapped, and break the promise.
        i = b.let(f"jnp.sort({index(b, b.nodes, v.lead, Range.VALID)})", v.lead, prefix="i")
        keywords += ", indices_are_sorted=True"
    elif name == "sum" and b.chance(0.05):
        keywords += ", bucket_size=4"
    b.note(f"scatter: jax.ops.segment_{name}")
    call = f"jax.ops.segment_{name}({flattened(b, v, i)}, {b.nodes}, {keywords})"
    result = b.let(call, (b.nodes,), total(b, v) if name == "sum" else v.scale)
    return finite(b, result) if name in ("min", "max") else result


def mean_by_count(b, v):
    require(v.inexact)
    i, ones = index(b, b.nodes, v.lead), (1,) * len(v.row)
    count = b.let(f"jnp.zeros({(b.nodes, *ones)}, {v.dtype}).at[{i}].add(1)", (b.nodes,))
    b.note("scatter: sum over count")
    sums = f"jnp.zeros({(b.nodes, *v.row)}, {v.dtype}).at[{i}].add({v})"
    return b.let(f"{sums} / (1 + {count})", (b.nodes,), v.scale.rounded())


def scatter_slices(b, v):
    reduction = b.pick("update", "add", "add", "sub", "mul", "mean", "min", "max")
    x, v, scale = combined(b, base(b, v), v, reduction)
    mode, allowed = our_mode(b, Range.VALID)
    keywords = f"reduction={reduction!r}{mode}{b.pick('', '', ', include_self=False')}"
    b.note(f"scatter: js.scatter_slices {reduction}")
    i = index(b, b.nodes, v.lead, allowed)
    return b.let(f"js.scatter_slices({x}, {i}, {v}, {keywords})", x.lead, scale)


def our_segment(b, v):
    name = b.pick("sum", "sum", "mean", "max", "std")
    require(v.inexact or name in ("sum", "max"))
    if name == "max":
        v = b.untied(v)
    # A deviation's slopes grow without bound as the values close in.
    require(name != "std" or not b.derivatives or v.scale.grid >= 1 / 16)
    mode, allowed = our_mode(b, Range.PADDED)
    i = index(b, b.nodes, v.lead, allowed)
    ids = f"{i}, {b.nodes}{mode}"
    if len(v.lead) == 1 and b.chance(0.1):
        ids = f"js.Segments.from_ids({ids})"
        b.note("index: js.Segments")
    b.note(f"scatter: js.segment_{name}")
    scale = {"sum": total(b, v), "max": v.scale}.get(name, v.scale.rounded()) | DATA
    result = b.let(f"js.segment_{name}({v}, {ids}{fill(b, v)})", (b.nodes,), scale)
    return finite(b, result) if name == "max" else result


def source_table(b, v):
    x = b.pick(*b.tables)
    require(x.dtype == v.dtype)
    return x


def gather_reduce(b, v):
    x, weights = source_table(b, v), b.fit(v, ())
    reduction = b.pick("add", "add", "mean", "min", "max")
    require(x.inexact or reduction != "mean")
    scale = x.scale * weights.scale
    if reduction in ("min", "max") and b.derivatives and x.inexact:
        require(scale.bound <= scale.grid * 2**7 or (scale.grid and x.dtype in ("f32", "f64")))
        require(scale.bound <= scale.grid * 2**23)
    scale = {"add": scale.summed(math.prod(v.lead), b.nodes), "mean": scale.rounded()}.get(
        reduction, scale
    )
    mode, allowed = our_mode(b, Range.PADDED)
    ends = f"{index(b, x.shape[0], v.lead, allowed)}, {index(b, b.nodes, v.lead, allowed)}"
    keywords = f"{b.pick(f'weights={weights}, ', f'weights={weights}, ', '')}{reduction=}{mode}"
    b.note(f"scatter: js.gather_reduce {reduction}")
    call = f"js.gather_reduce({x}, {ends}, {b.nodes}, {keywords}{fill(b, x)})"
    result = b.let(call, (b.nodes,), scale | x.scale.summed(math.prod(v.lead), b.nodes) | DATA)
    return finite(b, result) if reduction in ("min", "max") else result


def sparse_product(b, v):
    x, weights = source_table(b, v), b.fit(v, ())
    require(len(v.lead) == 1 and len(x.shape) <= 2 and v.dtype != "boolean")
    nodes = x.shape[0]
    pairs = given(b, nodes, (*v.lead, 2), Range(b.bad_indices), "i32")
    matrix = f"sparse.BCOO(({weights}, {pairs}), shape={nodes, nodes})"
    options = {
        "BCOO @ x": f"{matrix} @ {x}",
        "BCOO.T @ x": f"{matrix}.T @ {x}",
        "x @ BCOO": f"({x}.T @ {matrix}).T",
    }
    scale = (x.scale * weights.scale).summed(v.lead[0], nodes)
    return b.let(b.choose("scatter", options), x.lead, scale)


def custom_scatter(b, v):
    require(v.inexact and "jvp" not in b.derivatives[:1])
    x = base(b, v)
    b.note("custom_vjp: scatter")
    call = f"odd_scatter({x}, {index(b, b.nodes, v.lead)}, {v})"
    return b.let(call, x.lead, x.scale + total(b, v))


def neighbour_sum(b, v):
    """A dense neighbour list needs no scatter."""
    require(len(v.lead) == 2 and v.dtype != "boolean")
    b.note("scatter: sum over neighbours")
    axis = b.pick(0, 1, 1)
    scale = v.scale.summed(v.lead[axis])
    return b.let(f"{v}.sum({axis}, dtype={v.dtype})", (v.lead[1 - axis],), scale)


SCATTERS = (
    *[at] * 6,
    *[jax_segment] * 6,
    *[our_segment, scatter_slices, gather_reduce, neighbour_sum, sparse_product] * 2,
    *[at_part, equal_duplicates, scatter_window, mean_by_count, custom_scatter],
)
