"""Message passing: a gather, a weight and a reduction in one step."""

import dataclasses
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter import _primitives
from jaxscatter._dtypes import arithmetic_dtype, exact_quotient, float_dtype, kind
from jaxscatter._layout import Layout, Shape, Side
from jaxscatter._meshes import repeated, sharded_like, spans_devices, splits
from jaxscatter._ops import canonical, forms, values
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.forms import Form
from jaxscatter._ops.grouping import Grouping, finish, order_of, parse_segments
from jaxscatter._ops.options import IndexOptions, Options, parse_reduction
from jaxscatter._ops.prepared import Segments
from jaxscatter._ops.staging import staged
from jaxscatter._ops.values import Input
from jaxscatter._positions import keep, resolve
from jaxscatter._primitives.definitions import full
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, REDUCTIONS
from jaxscatter._terms import Term, identity

_NAME = "gather_reduce"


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
      sources: the row that each edge reads. An edge with either end out of range is padding, and
        has no effect on any value or derivative. Negative sources do not count from the end.
      segment_ids: the segment that each edge goes to, with the shape of `sources`, or `Segments`.
      num_segments: as in `segment_sum`.
      weights: has the axes of `sources`, and then any leading axes of a row: `(E,)`, or `(E, H)`
        for data of shape `(N, H, D)`. An axis of size 1 is repeated.
      reduction: "add", "mean", "min" or "max". A mean divides by the number of edges.
      fill_value: the result for an empty segment. By default that of `segment_sum`, `segment_mean`,
        `segment_min` or `segment_max`.
      **options: `mode` (by default "drop"), which applies to both ends; `indices_are_sorted` and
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
    row = parse_reduction(_NAME, reduction, (ADD, MEAN, MIN, MAX))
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
    in_order = order_of(segment_ids)
    return _reduce(data, sources, ids, in_order, weights, fill_value, form, checked, row.name)


@staged(6, 7, 8)
def _reduce(
    data: jax.Array,
    sources: jax.Array,
    ids: jax.Array,
    in_order: tuple[jax.Array, jax.Array] | None,
    weights: jax.Array | None,
    fill: jax.Array | None,
    form: Form,
    options: Options,
    reduction: str,
) -> jax.Array:
    dtype = float_dtype(data.dtype) if reduction == "mean" else data.dtype
    row = canonical.reduction_for(_NAME, REDUCTIONS[reduction], dtype)
    features, data = data.shape[1:], data.astype(dtype)
    # Merged axes make longer rows for the kernels, but only the first of them can be sharded. And
    # putting the edges in order would move them between devices.
    merges = not spans_devices(data, sources, ids, weights)
    side: Side = "values"
    lanes = 0 if merges else max(0, len(features) - 1)
    if weights is not None:
        weights = weights.astype(arithmetic_dtype(dtype))
        side, weights = _as_lanes(weights, sources.shape, data, lanes)
        lanes = weights.ndim - 1 - (sources.ndim if side == "values" else 1)
        if merges and side == "values":
            weights = values.flatten(weights, 0, sources.ndim)
    data = values.flatten(data, 1 + lanes, data.ndim)  # the axes that share a weight
    if merges:
        sources, ids = (values.flatten(x, 0, x.ndim) for x in (sources, ids))
    elif sources.ndim and any(splits(jax.typeof(ids))):
        sources = sharded_like(jax.typeof(ids), sources)

    form = Form(0, data.ndim - 1, form.sizes, (*ids.shape, *data.shape[1:]))
    sources, _ = canonical.address(_NAME, sources, form._replace(sizes=data.shape[:1]), options)
    ids, indexing = canonical.address(_NAME, ids, form, options)
    if in_order is not None and merges and indexing.mode == "drop":
        order, ids = (x.reshape(ids.shape) for x in in_order)
        permuting = indexing.resolved(unique=True)
        sources = _primitives.gather(sources[..., 0], order, permuting, order.shape[:-1])[..., None]
        if weights is not None and side == "values":
            weights = _primitives.gather(weights, order, permuting, weights.shape)
        indexing = indexing.replace(order="ascending")

    arguments: list[tuple[Side, jax.Array]] = [("source", data)]
    term: Term = identity
    if weights is not None:
        arguments.append((side, weights if side == "values" else full(data.shape, weights)))
        term = lax.bitwise_and if kind(dtype) == "bool" else lax.mul
    layout = Layout.of(indexing, (*form.sizes, *data.shape[1:]), form.values, ids.shape)
    # Only a sum is final. Winners are found, and means divided, before any rounding.
    exact = dtype if row is ADD else arithmetic_dtype(dtype)
    where = ([ids, sources], indexing, layout.table, exact)
    result = _primitives.fused(term, arguments, *where, reduction=ADD if row is MEAN else row)

    real = _without_padding(
        Grouping(_NAME, ids, layout, indexing, options.is_strict), sources, data.shape[0]
    )
    if row is MEAN:
        result = _divided(result, jnp.maximum(real.count(result), 1))
    if fill is None and row in (MIN, MAX) and dtype != exact and np.isfinite(row.identity(dtype)):
        fill = jnp.asarray(row.identity(dtype))  # a float with no infinity would round one to NaN
    shape = (*form.sizes, *features)
    if fill is not None:
        fill = values.broadcast(_NAME, "fill_value", fill, shape, dtype).reshape(layout.table)
    return canonical.placed(finish(real, result.astype(dtype), fill).reshape(shape), options)


def _divided(total: jax.Array, counts: jax.Array) -> jax.Array:
    """An exact quotient that JAX can see is linear, so that `jax.linear_transpose` works."""
    return lax.custom_linear_solve(
        lambda x: x * counts.astype(x.dtype),
        total,
        lambda _, x: exact_quotient(x, counts),
        symmetric=True,
    )


def _as_lanes(
    weights: jax.Array, edges: Shape, data: jax.Array, fewest: int
) -> tuple[Side, jax.Array]:
    """Weights of shape `(*edges, *lanes, 1)`. The `fewest` or more lanes cover where they vary.

    If all edges share them, they go with the source instead, and have size 1 on its first axis.
    """
    whole = (*edges, *data.shape[1:])
    fits = all(own in (1, size) for own, size in zip(weights.shape, whole, strict=False))
    if not fits or weights.ndim > len(whole):
        raise ValueError(
            f"{_NAME}: weights has shape {weights.shape}, but must match the first axes of "
            f"{whole}: those of sources, and then those of a row of data. Reshape weights to fit."
        )
    rank = max(
        [len(edges) + fewest, *(axis + 1 for axis, size in enumerate(weights.shape) if size != 1)]
    )
    weights = weights.reshape((*weights.shape, *(1,) * len(whole))[:rank])
    shared = all(size == 1 for size in weights.shape[: len(edges)])
    shape = (*((1,) * len(edges) if shared else edges), *whole[len(edges) : rank])
    like_data = [()] * len(edges) + list(splits(jax.typeof(data))[1:])
    weights = repeated(weights, shape, like_data)[..., None]
    return ("source", values.flatten(weights, 0, len(edges))) if shared else ("values", weights)


def _without_padding(grouping: Grouping, sources: jax.Array, rows: int) -> Grouping:
    """The grouping in which an edge whose source is out of range has no segment either."""
    ids, _ = resolve(grouping.ids, grouping.layout.sizes, grouping.indexing)
    _, readable = resolve(sources, (rows,), grouping.indexing)
    indexing = grouping.indexing.resolved(unique=grouping.indexing.unique)
    return dataclasses.replace(grouping, ids=keep(readable, ids), indexing=indexing)
