"""How each operation treats the axes of its arrays. One that is not in the table mixes them all.

A rule gives a label to each axis of each operand and result. Axes with the same label go together:
entry n of a result depends on nothing but entry n of the operands. If the results lack a label,
they are reduced along it. `None` marks an axis that is mixed, or of size 1 and repeated.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxscatter._layout import Indexing, Shape
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.guards import guard_p
from jaxscatter._reductions import ADD, MAX, MIN, MUL, Reduction

Labels = Sequence[Hashable]
Rule = Callable[..., list[Labels]]  # takes the shapes of the operands and results, and the params

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma
    population_count pow pvary real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    stop_gradient sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905
_NUMBERS, _ORDERED = ("integer", "float", "complex"), ("bool", "integer", "float")
# How each joins the results of different edges, and the kinds of dtype for which it does so.
REDUCTIONS: dict[str, tuple[Reduction, tuple[str, ...]]] = {
    "reduce_sum": (ADD, _NUMBERS),
    "reduce_prod": (MUL, _NUMBERS),
    "reduce_min": (MIN, _ORDERED),
    "reduce_max": (MAX, _ORDERED),
    "reduce_and": (MIN, ("bool",)),
    "reduce_or": (MAX, ("bool",)),
    "dot_general": (ADD, _NUMBERS),
}
# These change no number, so XLA seldom stores their results.
VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "stop_gradient", "name", "pvary")


def _elementwise(shapes: Sequence[Shape], **_: Any) -> list[Labels]:
    return [[n if size == shapes[-1][n] else None for n, size in enumerate(x)] for x in shapes]


def _except(shapes: Sequence[Shape], mixed: Sequence[int]) -> list[Labels]:
    return [[None if n in mixed else n for n in range(len(shape))] for shape in shapes]


def _where_unchanged(shapes: Sequence[Shape], **_: Any) -> list[Labels]:
    """For slices. One that takes a whole axis can only take it in order, and from its start."""
    arrays = [shape for shape in shapes if shape]
    return _except(
        shapes, [n for n, sizes in enumerate(zip(*arrays, strict=True)) if len(set(sizes)) > 1]
    )


def _pad(shapes: Sequence[Shape], *, padding_config: Any) -> list[Labels]:
    return _except(shapes, [n for n, widths in enumerate(padding_config) if any(widths)])


def _without(rank: int, axes: Sequence[int]) -> Labels:
    return [n for n in range(rank) if n not in axes]


def _reduce(shapes: Sequence[Shape], *, axes: Sequence[int], **_: Any) -> list[Labels]:
    return [range(len(shapes[0])), _without(len(shapes[0]), axes)]


def _dropping(shapes: Sequence[Shape], axes: Sequence[int]) -> list[Labels]:
    """The first array has `axes`, and the others lack them."""
    return [*_except(shapes[:1], axes), *[_without(len(shapes[0]), axes)] * len(shapes[1:])]


def _broadcast(shapes: Sequence[Shape], *, broadcast_dimensions: Any, **_: Any) -> list[Labels]:
    operand, result = shapes
    own = zip(broadcast_dimensions, operand, strict=True)
    return [[n if size == result[n] else None for n, size in own], range(len(result))]


def _reshape(shapes: Sequence[Shape], *, dimensions: Any, **_: Any) -> list[Labels]:
    """Axes that start at the same stride go together, even if one packs a few rows of the other."""
    old, new = ({math.prod(x[:n]): size for n, size in enumerate(x) if size > 1} for x in shapes)

    def label(before: int, size: int) -> Hashable:
        if size == 1 or dimensions is not None or before not in old.keys() & new.keys():
            return None
        short, long = sorted((old[before], new[before]))
        return before if long % short == 0 and long <= short * short else None

    return [[label(math.prod(x[:n]), size) for n, size in enumerate(x)] for x in shapes]


def _dot_general(shapes: Sequence[Shape], *, dimension_numbers: Any, **_: Any) -> list[Labels]:
    sides: list[list[Hashable]] = []
    for side, (shape, contracting, batch) in enumerate(
        zip(shapes, *dimension_numbers, strict=False)
    ):
        shared = {axis: ("contracting", n) for n, axis in enumerate(contracting)}
        shared |= {axis: ("batch", n) for n, axis in enumerate(batch)}
        sides.append([shared.get(axis, (side, axis)) for axis in range(len(shape))])
    batches = [("batch", n) for n in range(len(dimension_numbers[1][0]))]
    free = [x for side, own in enumerate(sides) for axis, x in enumerate(own) if x == (side, axis)]
    return [*sides, [*batches, *free]]


def _canonical(table: Shape, values: Shape, indices: Shape, indexing: Indexing) -> list[Labels]:
    """The labels are the axes of the values."""
    first_inner, rank = len(values) - indexing.inner, len(values)
    indexed = [None] * (len(table) - indexing.outer - indexing.inner)
    lanes = [*range(indexing.outer), *indexed, *range(first_inner, rank)]
    short = [n for n, size in zip(lanes, table, strict=True) if n is not None and size != values[n]]
    own = [n if indices[n] == values[n] and n not in short else None for n in range(rank)]
    return [[None if n in short else n for n in lanes], *_except([values], short), [*own, None]]


def _gather(shapes: Sequence[Shape], *, indexing: Indexing, **_: Any) -> list[Labels]:
    table, values, indices = _canonical(shapes[0], shapes[2], shapes[1], indexing)
    return [table, indices, values]


def _scatter(shapes: Sequence[Shape], *, indexing: Indexing, **_: Any) -> list[Labels]:
    table, values, indices = _canonical(shapes[0], shapes[1], shapes[2], indexing)
    return [table, values, indices, table]


def _guard(shapes: Sequence[Shape], *, sides: Any, shape: Shape, **_: Any) -> list[Labels]:
    if sides != ("values",) or shapes[0] != shape:
        return [[None] * len(x) for x in shapes]
    values, *indices = _elementwise([shape, *(x[:-1] for x in shapes[1:-1]), shape])[:-1]
    return [values, *([*x, None] for x in indices), values]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice", "tile"), _where_unchanged),
    **dict.fromkeys(
        ("cumsum", "cumprod", "cummin", "cummax", "cumlogsumexp", "split", "top_k"),
        lambda shapes, axis, **_: _except(shapes, [axis]),
    ),
    **dict.fromkeys(
        ("concatenate", "sort"), lambda shapes, dimension, **_: _except(shapes, [dimension])
    ),
    **dict.fromkeys(
        ("argmin", "argmax", "reduce_xor"), lambda shapes, axes, **_: _dropping(shapes, axes)
    ),
    "bitcast_convert_type": lambda shapes, **_: _except(shapes, [min(map(len, shapes))]),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot_general,
    "iota": lambda shapes, dimension, **_: _except(shapes, [dimension]),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda shapes, dimensions: _except(shapes, dimensions),
    "squeeze": lambda shapes, dimensions: _dropping(shapes, dimensions),
    "stack": lambda shapes, axis: _dropping(shapes[::-1], [axis])[::-1],
    "transpose": lambda shapes, permutation: [range(len(permutation)), permutation],
    "unstack": lambda shapes, axis: _dropping(shapes, [axis]),
    gather_p.name: _gather,
    scatter_p.name: _scatter,
    guard_p.name: _guard,
}
# The parameters that hold a length for each axis of the result.
_LENGTHS = ("shape", "new_sizes", "slice_sizes", "limit_indices")


def has_rule(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _RULES


def labels(equation: JaxprEqn) -> list[Labels] | None:
    """For each operand and then each result, or `None` if the equation cannot work on rows."""
    shapes = [getattr(x.aval, "shape", (0,)) for x in (*equation.invars, *equation.outvars)]
    is_fixed = all(isinstance(size, int) and size > 0 for shape in shapes for size in shape)
    if not (has_rule(equation) and is_fixed):
        return None
    return _RULES[equation.primitive.name](shapes, **equation.params)


def params_for_rows(equation: JaxprEqn, axis: int | None, length: int) -> dict[str, Any]:
    """The parameters with that `length` along an `axis` of the result, and with no sharding."""
    params = dict(equation.params)
    for name, value in params.items():
        if name in ("sharding", "out_sharding"):
            params[name] = None
        elif name in _LENGTHS and axis is not None:
            params[name] = (*value[:axis], length, *value[axis + 1 :])
    return params
