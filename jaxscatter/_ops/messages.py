"""Message passing: a gather, a weight and a reduction in one step."""

import math
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter import _primitives
from jaxscatter._dtypes import arithmetic_dtype, float_dtype, is_narrow_float, kind
from jaxscatter._layout import Layout, Shape
from jaxscatter._meshes import repeated, sharded_like, spans_devices, splits
from jaxscatter._ops import canonical, forms, values
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.forms import Form
from jaxscatter._ops.grouping import as_table, parse_segments
from jaxscatter._ops.options import IndexOptions, Options, parse_reduction
from jaxscatter._ops.prepared import Segments, order_of, verified
from jaxscatter._ops.staging import staged
from jaxscatter._ops.values import Input
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import count_edges
from jaxscatter._primitives.edges import DIRECT, TABLE, Argument, Edges
from jaxscatter._program import Write
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, REDUCTIONS

_NAME = "gather_reduce"
_OFFERED = (ADD, MEAN, MIN, MAX)
_SOURCES = 1  # the index that the rows are read through


def gather_reduce(
    data: Input,
    sources: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    *,
    weights: Input | None = None,
    reduction: Literal["add", "mean", "min", "max"] = "add",
    fill_value: Input | None = None,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Gathers rows, weighs them and reduces them by segment, in one pass.

    `result[s]` reduces `weights[e] * data[sources[e]]` over the edges `e` with
    `segment_ids[e] == s`. This is message passing, a sparse matrix product, or an embedding bag. On
    the CPU, neither it nor its gradients store a row for each edge.

    Args:
      data: the rows to read, along axis 0.
      sources: the row that each edge reads. An edge is padding if either end is negative or equals
        the length of its axis, and then has no effect on any value or derivative.
      segment_ids: the segment that each edge goes to, with the shape of `sources`, or `Segments`.
      num_segments: as in `segment_sum`.
      weights: has the axes of `sources`, and then any leading axes of a row: `(E,)`, or `(E, H)`
        for data of shape `(N, H, D)`. An axis of size 1 is repeated.
      reduction: "add", "mean", "min" or "max". A mean divides by the number of edges.
      fill_value: the result for an empty segment. By default that of `segment_sum`, `segment_mean`,
        `segment_min` or `segment_max`.
      **options: `mode`, as in `segment_sum`, which applies to both ends; `indices_are_sorted` and
        `unique_indices`, which describe `segment_ids`; `deterministic`, `implementation` and
        `out_sharding`.

    Returns:
      An array of shape `(num_segments, *data.shape[1:])` with the dtype of `data`. The mean of
      integers is a float.

    Examples:
      >>> js.gather_reduce([[1.0, 2], [3, 4]], [0, 1, 1], [0, 0, 2], weights=[1, 10, -1])
      Array([[31., 42.],
             [ 0.,  0.],
             [-3., -4.]], dtype=float32)
    """
    row = parse_reduction(_NAME, reduction, _OFFERED)
    ids, length, checked = parse_segments(_NAME, segment_ids, num_segments, options)
    data, sources = values.as_data(_NAME, data), index_checks.as_indices(_NAME, "sources", sources)
    if kind(data.dtype) == "key":
        raise TypeError(f"{_NAME}: data must be numbers, but has dtype {data.dtype}.")
    if sources.shape != ids.shape:
        raise ValueError(
            f"{_NAME}: sources has shape {sources.shape} and segment_ids has shape {ids.shape}, "
            "but they must be the same. Give each edge both of its ends."
        )
    form = forms.slices(_NAME, data.shape, sources.shape, 0)
    sources, reading = index_checks.prepare(_NAME, "sources", sources, form, checked)
    form = form._replace(sizes=(length,))
    ids, writing = index_checks.prepare(_NAME, "segment_ids", ids, form, checked)

    dtype = float_dtype(data.dtype) if row is MEAN else data.dtype
    if weights is not None:
        weights = values.as_dtype(_NAME, "weights", weights, arithmetic_dtype(dtype))
    if fill_value is not None:
        fill_value = values.as_fill(_NAME, fill_value, dtype)
    if reading == writing:  # both ends have been checked, or neither has
        checked = reading
    order = order_of(segment_ids) if checked.deterministic else None  # where it spares a sort
    return _reduce(data, sources, ids, order, weights, fill_value, form, checked, row.name)


@staged(6, 7, 8)
def _reduce(
    data: jax.Array,
    sources: jax.Array,
    ids: jax.Array,
    order: jax.Array | None,
    weights: jax.Array | None,
    fill: jax.Array | None,
    form: Form,
    options: Options,
    reduction: str,
) -> jax.Array:
    dtype = float_dtype(data.dtype) if reduction == "mean" else data.dtype
    row = canonical.reduction_for(_NAME, REDUCTIONS[reduction], dtype, _OFFERED)
    shape, data = (*form.sizes, *data.shape[1:]), data.astype(dtype)
    # Merged axes make longer rows for the kernels, but only the first of them can be sharded. And
    # putting the edges in order would move them between devices.
    merges = not spans_devices(data, sources, ids, weights)
    through: int | None = DIRECT
    axes, lanes = list(range(data.ndim)), 0 if merges else max(0, data.ndim - 2)
    if weights is not None:
        weights = _with_all_axes(weights, sources.shape, data.shape)
        if merges:
            axes, weights = _varying_first(weights, sources.ndim, data.shape)
            data = data.transpose(axes)
        through, weights = _as_lanes(weights, sources.shape, data, lanes)
        lanes = weights.ndim - 1 - (sources.ndim if through is DIRECT else 1)
        if merges and through is DIRECT:
            weights = values.flatten(weights, 0, sources.ndim)
    data = values.flatten(data, 1 + lanes, data.ndim)  # the axes that share a weight
    if merges:
        sources, ids = (values.flatten(x, 0, x.ndim) for x in (sources, ids))
    elif sources.ndim and any(splits(jax.typeof(ids))):
        sources = sharded_like(jax.typeof(ids), sources)

    form = Form(0, data.ndim - 1, form.sizes, (*ids.shape, *data.shape[1:]))
    reading = form._replace(sizes=data.shape[:1])
    sources, looking_up = canonical.address(_NAME, "sources", sources, reading, options)
    ids, indexing = canonical.address(_NAME, "segment_ids", ids, form, options)
    per_edge = weights if through is DIRECT else None
    if order is not None and merges and indexing.mode == "drop" and _are_light(per_edge, data):
        order, ids = (x.reshape(ids.shape) for x in verified(order, ids.ravel(), *form.sizes))
        permuting = indexing.resolved(unique=True)
        sources = _primitives.gather(sources[..., 0], order, permuting, order.shape[:-1])[..., None]
        if per_edge is not None:
            weights = _primitives.gather(per_edge, order, permuting, per_edge.shape)

    arguments: list[Argument] = [(_SOURCES, data)]
    if weights is not None:
        arguments.append((through, weights if through is DIRECT else full(data.shape, weights)))
    table = (*form.sizes, *data.shape[1:])
    layout = Layout.of(indexing, table, form.values, ids.shape)
    exact = arithmetic_dtype(dtype) if row in (MIN, MAX) else dtype  # winners are found unrounded
    if fill is None and dtype != exact and np.isfinite(row.identity(dtype)):
        fill = jnp.asarray(row.identity(dtype))  # a float with no infinity would round one to NaN

    # A fill value would hide the marks of a call that checked its own indices.
    edges = Edges.of(ids, layout, indexing).also(
        sources, data.shape[:1], looking_up.without_promises()
    )
    guard = (edges.unchecked() if fill is None else edges).guard
    edges = edges if fill is None else edges.unchecked()
    arguments = [
        (own, guard.argument("values" if own is DIRECT else "table", x)) for own, x in arguments
    ]
    result = edges.run(_message, arguments, Write(table, exact, row, TABLE))[0].astype(dtype)
    if fill is not None:
        fill = values.broadcast(_NAME, "fill_value", fill, shape, dtype).transpose(axes)
        counts = count_edges(edges, TABLE, result)
        fill = as_table(_NAME, fill.reshape(table), result, guard)
        result = guard.result("table", jnp.where(counts > 0, result, fill))
    result = result.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
    return canonical.placed(result, options)


def _message(row: jax.Array, weight: jax.Array | None = None) -> jax.Array:
    if weight is None:
        return row
    return lax.bitwise_and(row, weight) if kind(row.dtype) == "bool" else lax.mul(row, weight)


def _are_light(weights: jax.Array | None, data: jax.Array) -> bool:
    """Weights that are nearly as large as the edges' rows are never copied to put them in order."""
    row, own = math.prod(data.shape[1:]), 1 if weights is None else math.prod(weights.shape[1:])
    return own == 1 or (isinstance(row, int) and 8 * own <= row)


def _with_all_axes(weights: jax.Array, edges: Shape, data: Shape) -> jax.Array:
    whole = (*edges, *data[1:])
    fits = all(own in (1, size) for own, size in zip(weights.shape, whole, strict=False))
    if not fits or weights.ndim > len(whole):
        raise ValueError(
            f"{_NAME}: weights has shape {weights.shape}, but must match the first axes of "
            f"{whole}: those of sources, and then those of a row of data. Reshape weights to fit."
        )
    return _with_more_axes(weights, len(whole) - weights.ndim)


def _with_more_axes(x: jax.Array, count: int) -> jax.Array:
    """By a reshape, whose gradient is free. That of a broadcast is a sum, which XLA stores."""
    return x.reshape((*x.shape, *(1,) * count))


def _varying_first(weights: jax.Array, edge_axes: int, data: Shape) -> tuple[list[int], jax.Array]:
    """An order of the data's axes that has those on which weights vary first, and those weights.

    A kernel sums a weight's gradient over the last axes. Over others, it would be stored whole.
    """
    if all(size == 1 for size in weights.shape[:edge_axes]):
        return list(range(len(data))), weights
    own = (None, *weights.shape[edge_axes:])
    row = sorted(range(1, len(data)), key=lambda axis: own[axis] == 1 != data[axis])
    return [0, *row], weights.reshape((*weights.shape[:edge_axes], *(own[axis] for axis in row)))


def _as_lanes(weights: jax.Array, edges: Shape, data: jax.Array, fewest: int) -> Argument:
    """Weights of shape `(*edges, *lanes, 1)`. The `fewest` or more lanes cover where they vary.

    If all edges share them, they are read as the rows are, and have size 1 on its first axis.
    """
    whole = (*edges, *data.shape[1:])
    rank = max(
        [len(edges) + fewest, *(axis + 1 for axis, size in enumerate(weights.shape) if size != 1)]
    )
    weights = weights.reshape(weights.shape[:rank])
    shared = all(size == 1 for size in weights.shape[: len(edges)])
    shape = (*((1,) * len(edges) if shared else edges), *whole[len(edges) : rank])
    like_data = [()] * len(edges) + list(splits(jax.typeof(data))[1:])
    # Narrow weights stay so, and so does their gradient, unless it is a sum over their repeats.
    wide = arithmetic_dtype(data.dtype)
    if shared or weights.shape != shape or not (is_narrow_float(weights.dtype) and wide == "f4"):
        weights = weights.astype(wide)
    weights = _with_more_axes(repeated(weights, shape, like_data), 1)
    return (_SOURCES, values.flatten(weights, 0, len(edges))) if shared else (DIRECT, weights)
