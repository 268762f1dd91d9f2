"""Steps that keep a value's leading axes: those that work row by row, and those that mix rows."""

import math

from tests.accelerate.builder import DATA, ROUNDED, constant, require
from tests.accelerate.indexing import finite, our_mode
from tests.accelerate.indices import Range, index


def partner(b, v):
    """An earlier value shaped like `v`, so that branches rejoin, or else a new input."""
    known = [u for u in b.values if u.lead == v.lead and u != v]
    if not known or b.chance(0.2):
        return b.data(v.lead, v.row, v.dtype)
    b.note("chain: rejoins")
    return b.tame(b.fit(b.cast(b.pick(*known), v.dtype), v.row))


def smooth(b, v):
    require(v.floating)
    options = {
        "tanh": f"jnp.tanh({v})",
        "sin": f"jnp.sin({v})",
        "exp": f"jnp.exp(-{v} * {v} / 4)",
        "sigmoid": f"jax.nn.sigmoid({v})",
        "silu": f"jax.nn.silu({v})",
        "softplus": f"jax.nn.softplus({v})",
        "log1p": f"jnp.log1p({v} ** 2)",
        "rsqrt": f"lax.rsqrt(1 + {v} ** 2)",
        "sqrt": f"jnp.sqrt(1 + jnp.square({v}))",
        "divide": f"{v} / (1 + {v} * {v})",
        "power": f"(1 + {v} * {v}) ** 0.3",
        "erf": f"lax.erf({v})",
    }
    return b.then(v, b.choose("row", options), ROUNDED | v.scale)


def singular(b, v):
    """Not finite at 0, which is what a block's spare rows are likely to hold."""
    require(v.floating and v.scale.grid >= 1 / 4)
    safe = v if b.poisoned else b.then(v, f"jnp.where({v} == 0, 1, {v})")
    options = {"log": "jnp.log(abs({}))", "1 / x": "0.5 / abs({})", "root": "jnp.sqrt(abs({}))"}
    return b.then(v, b.choose("row", options).format(safe), ROUNDED | v.scale)


def kinked(b, v):
    v = b.untied(v)
    options = {
        "relu": f"jax.nn.relu({v})",
        "abs": f"abs({v})",
        "clip": f"jnp.clip({v}, 0, 1)",
        "maximum": f"jnp.maximum({v}, 1)",
    }
    return b.then(v, b.choose("row", options), v.scale | DATA)


def stepped(b, v):
    require(v.floating and v.exact)
    function = b.choose("row", {name: name for name in ("floor", "round", "sign")})
    return b.then(v, f"jnp.{function}({v}) - {v} / 2", v.scale * constant(0.5) + v.scale + DATA)


def bitwise(b, v):
    require(not v.inexact)
    u = partner(b, v)
    options = {"xor": f"{v} ^ {u}", "and not": f"{v} & ~{u}", "or": f"{v} | {u}"}
    if v.dtype != "boolean":
        options |= {"shift": f"{v} >> 1", "floor divide": f"{v} // 3", "remainder": f"{v} % 5"}
    return b.then(v, b.choose("row", options))


def complex_parts(b, v):
    require(v.complex)
    options = {
        "conj": (f"{v}.conj() * 1j", v.scale),
        "squared modulus": (f"({v} * {v}.conj()).real", v.scale * v.scale),
        "complex exp": (f"jnp.exp(1j * {v}.real.astype({v.dtype}))", ROUNDED),
    }
    return b.then(v, *b.choose("row", options))


def arithmetic(b, v):
    u, operator = partner(b, v), b.pick("+", "-", "*", "*")
    b.note(f"row: {operator}")
    scale = v.scale * u.scale if operator == "*" else v.scale + u.scale
    return b.then(v, f"{v} {operator} {u}", scale)


def weighted(b, v):
    """A weight for each row, for each column, or for all."""
    lead, row = (1,) * len(v.lead), (1,) * len(v.row)
    options = {
        "weight of a row": lambda: f"{b.data(v.lead, (), v.dtype, 'w')}.reshape({v.lead + row})",
        "weight of a column": lambda: f"{b.data((), v.row, v.dtype, 'w')}.reshape({lead + v.row})",
        "weak scalar": b.scalar,
    }
    weight = b.choose("row", options)()
    if b.chance(0.3):
        return b.then(v, f"{v} + {weight}", v.scale + DATA)
    return b.then(v, f"{v} * {weight}", v.scale * DATA)


def select(b, v):
    u = partner(b, v)
    if v.exact and u.exact and not v.complex and b.chance(0.7):
        condition = f"{v} {b.pick('<', '>=', '==', '!=')} {u}"
    else:
        condition = f"{b.data(v.lead, (), 'boolean')}.reshape({v.lead + (1,) * len(v.row)})"
    b.note("row: select")
    other = b.pick(u, f"jnp.zeros_like({v})")
    return b.then(v, f"jnp.where({condition}, {v}, {other})", v.scale | u.scale)


def cast(b, v):
    b.note("row: cast")
    return b.cast(v, b.dtype(inexact=bool(b.derivatives)))


def along(b, v, axis, group):
    """An operation along one axis, which is the same for a row's axis and for the edges'."""
    length, shape = v.shape[axis], v.shape
    before = ":, " * axis
    widths = [(0, 0)] * len(shape)
    widths[axis] = (1, 0)

    def ordered(expression):
        return expression.format(u := b.untied(v)), u.scale.summed(2)

    def inexact(expression):
        require(v.floating and length)
        return expression, v.scale.rounded() | ROUNDED

    def extreme():
        u = b.untied(v)
        return f"{u} - {u}.{b.pick('max', 'min')}({axis}, keepdims=True)", u.scale + u.scale

    def pieces():
        parts = f"jnp.split({v}, [{b.pick(1, length // 2)}], {axis})"
        return f"jnp.concatenate({parts}[::-1], {axis})", v.scale

    options = {
        "roll": lambda: (f"jnp.roll({v}, {b.pick(1, -2)}, {axis})", v.scale),
        "flip": lambda: (f"jnp.flip({v}, {axis})", v.scale),
        "cumsum": lambda: (
            f"lax.cumsum({v}, {axis}, reverse={b.chance(0.3)})",
            v.scale.summed(length),
        ),
        "sort": lambda: ordered(f"jnp.sort({{}}, {axis})"),
        "mean": lambda: inexact(f"{v} - {v}.mean({axis}, keepdims=True)"),
        "softmax": lambda: inexact(f"jax.nn.softmax({v}, {axis})"),
        "norm": lambda: inexact(f"{v} * lax.rsqrt(1 + ({v} * {v}).sum({axis}, keepdims=True))"),
        "max or min": extreme,
        "split and concatenate": pieces,
        "pad and slice": lambda: (f"jnp.pad({v}, {widths})[{before}:-1]", v.scale),
        "first entry": lambda: (f"{v} * {v}[{before}:1]", v.scale * v.scale),
        "iota": lambda: (
            f"{v} + (lax.broadcasted_iota(i32, {shape}, {axis}) % 3).astype({v.dtype})",
            v.scale + DATA,
        ),
        "permutation": lambda: (f"{v}[{before}{index(b, length, (length,))}]", v.scale),
    }
    return b.then(v, *b.choose(group, options)())


def row_axis(b, v):
    require(v.row)
    return b.random.randrange(len(v.lead), len(v.shape))


def along_row(b, v):
    return along(b, v, row_axis(b, v), "along a row")


def reduce_row(b, v):
    axis = row_axis(b, v)
    name = b.pick("sum", "sum", "sum", "max", "min", "prod", "argmax", "any")
    scale = v.scale
    if name in ("max", "min"):
        scale = (v := b.untied(v)).scale
    elif name == "sum":
        scale = scale.summed(v.shape[axis])
    elif name == "prod":
        require(v.shape[axis] <= 3)
        scale = math.prod([scale] * v.shape[axis], start=constant(1))
    else:
        require(v.exact and not b.derivatives)
    b.note(f"row reduction: {name}")
    return b.then(v, f"{v}.{name}({axis}, keepdims={b.chance(0.4)})", scale)


def rearrange(b, v):
    flat = (*v.lead, math.prod(v.row))
    options = {"flatten": lambda: f"{v}.reshape({flat})"}
    if len(v.row) < 2:
        options["broadcast"] = lambda: f"jnp.broadcast_to({v}[..., None], {(*v.shape, 2)})"
        options["stack"] = lambda: f"jnp.stack([{v}, -{v}], {len(v.lead)})"
    else:
        options["transpose"] = lambda: f"jnp.swapaxes({v}, -1, -2)"
    if v.row:
        widths = [(0, 0, 0)] * (len(v.shape) - 1) + [b.pick((1, 1, 0), (0, 0, 1), (-1, 2, 0))]
        options["slice"] = lambda: f"{v}[..., {b.pick('1:', ':2', '::2', '0', '-1')}]"
        options["pad"] = lambda: f"lax.pad({v}, jnp.ones((), {v.dtype}), {widths})"
        options["split"] = lambda: f"jnp.split({v}, [1], -1)[{b.pick(0, 1)}]"
        options["unflatten"] = lambda: f"{v}.reshape({(*v.lead, 2, flat[-1] // 2)})"
    return b.then(v, b.choose("row", options)(), v.scale | DATA)


def concatenate(b, v):
    axis, u = row_axis(b, v), partner(b, v)
    b.note("row: concatenate")
    joined = b.then(v, f"jnp.concatenate([{v}, {u}], {axis})", v.scale | u.scale)
    return matrix(b, joined) if b.chance(0.5) else joined


def matrix(b, v):
    require(v.row)
    w = b.data((), (v.row[-1], b.pick(b.width, b.width, 1, 3)), v.dtype, "w")
    options = {
        "x @ W": f"{v} @ {w}",
        "x @ w": f"{v} @ {w}[:, 0]",
        "dot": f"jnp.dot({v}, {w})",
        "W @ x": f"jnp.moveaxis(jnp.tensordot({w}, {v}, (0, -1)), 0, -1)",
        "wide product": f"jnp.matmul({v}, {w}, preferred_element_type=f32)",
    }
    if v.dtype not in ("f16", "bf16"):
        del options["wide product"]
    return b.then(v, b.choose("product", options), (v.scale * DATA).summed(v.row[-1]))


def einsum(b, v):
    require(v.row)
    u = partner(b, v)
    if len(v.row) == 1:
        formula = b.pick("...a,...a->...", "...a,...b->...ab")
    else:
        formula = b.pick("...ha,...ha->...h", "...ha,...ga->...hg", "...ha,...ha->...ah")
    b.note("product: einsum")
    return b.then(v, f"jnp.einsum({formula!r}, {v}, {u})", (v.scale * u.scale).summed(v.row[-1]))


def pick_in_row(b, v):
    require(len(v.row) == 1)
    j = index(b, v.row[0], (*v.lead, b.pick(1, 2)))
    b.note("row: take_along_axis")
    return finite(b, b.then(v, f"jnp.take_along_axis({v}, {j}, -1)"))


def custom(b, v):
    require(v.floating)
    options = {
        "custom_jvp": (f"odd_sine({v})", ROUNDED),
        "custom_jvp that mixes rows": (f"rolled_tangent({v})", v.scale * constant(0.5)),
        "stop_gradient": (f"{v} * lax.stop_gradient({v})", v.scale * v.scale),
    }
    if "jvp" not in b.derivatives[:1]:
        options["custom_vjp"] = f"squashed_gradient({v})", v.scale
        options["custom_vjp that mixes rows"] = f"centred_gradient({v})", v.scale * v.scale
    return b.then(v, *b.choose("call", options))


ROW_STEPS = (
    *[arithmetic] * 4,
    *[smooth, weighted, matrix, bitwise, complex_parts] * 3,
    *[along_row, reduce_row, rearrange, select, custom, cast] * 2,
    *[singular, kinked, stepped, concatenate, einsum, pick_in_row],
)


def along_edges(b, v):
    require(v.lead)
    return along(b, v, b.random.randrange(len(v.lead)), "across edges")


def regroup(b, v):
    """Changes the number of edges."""
    require(v.lead)
    first, rest = v.lead[0], v.lead[1:]
    options = {
        "slice": (f"{v}[1:]", (first - 1, *rest)),
        "stride": (f"{v}[::2]", ((first + 1) // 2, *rest)),
        "concatenate": (f"jnp.concatenate([{v}, {v}[::{b.pick(1, -1)}]])", (2 * first, *rest)),
        "flatten": (f"{v}.reshape({(math.prod(v.lead), *v.row)})", (math.prod(v.lead),)),
        "rows as edges": (f"{v}.ravel()", (math.prod(v.shape),)),
        "reshape": (f"{v}.reshape({(2, first // 2, *v.row)})", (2, first // 2)),
        "transpose": (f"{v}.T", v.shape[::-1][: len(v.lead)]),
        "reshape in place": (f"{v}.reshape({v.shape[::-1]}).T", v.lead),
    }
    expression, lead = b.choose("across edges", options)
    require(math.prod(lead) <= 64)
    return b.let(expression, lead, v.scale)


def gram(b, v):
    require(len(v.shape) == 2 and len(v.lead) == 1 and v.shape[0] <= 17)
    options = {"x @ x.T": f"({v} @ {v}.T) @ {v}", "x.T @ x": f"{v} @ ({v}.T @ {v})"}
    scale = (v.scale * v.scale * v.scale).summed(math.prod(v.shape))
    return b.then(v, b.choose("across edges", options), scale)


def dropout(b, v):
    require(v.inexact)
    seed = b.input("seed", (), "u32", lambda: b.numbers.integers(1000))
    key = b.pick(f"jax.random.key({seed})", f"jax.random.PRNGKey({seed})")
    shape = b.pick(v.shape, v.lead + (1,) * len(v.row))
    b.note("across edges: dropout")
    kept = f"jax.random.bernoulli({key}, 0.7, {shape})"
    return b.then(v, f"jnp.where({kept}, 2 * {v}, 0)", v.scale * constant(2))


def segment_softmax(b, v):
    require(v.floating)
    mode, allowed = our_mode(b, Range.PADDED)
    b.note("across edges: js.segment_softmax")
    i = index(b, b.nodes, v.lead, allowed)
    return b.then(v, f"js.segment_softmax({v}, {i}, {b.nodes}{mode})", ROUNDED)


def softmax_by_hand(b, v):
    require(v.floating and len(v.lead) == 1)
    i = index(b, b.nodes, v.lead, Range.VALID)
    top = f"lax.stop_gradient(jax.ops.segment_max({v}, {i}, {b.nodes}))"
    weights = b.then(v, f"jnp.exp({v} - {top}[{i}])", ROUNDED)
    b.note("across edges: softmax by hand")
    return b.then(weights, f"{weights} / jax.ops.segment_sum({weights}, {i}, {b.nodes})[{i}]")


MIXING_STEPS = (
    *[along_edges] * 9,
    *[regroup] * 4,
    *[gram, segment_softmax] * 2,
    *[dropout, softmax_by_hand],
)
