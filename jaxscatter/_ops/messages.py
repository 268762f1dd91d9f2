"""Message passing: a gather, a weight and a reduction in one step."""

import dataclasses
import math
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter import _primitives
from jaxscatter._dtypes import arithmetic_dtype, exact_quotient, float_dtype, kind
from jaxscatter._layout import Layout, Shape, Side
from jaxscatter._ops import canonical, forms, values
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.forms import Form
from jaxscatter._ops.grouping import Grouping, finish, parse_segments
from jaxscatter._ops.options import IndexOptions, Options, parse_reduction
from jaxscatter._ops.prepared import Segments
from jaxscatter._ops.staging import staged
from jaxscatter._ops.values import Input
from jaxscatter._positions import keep, resolve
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
        `unique_indices`, which describe `segment_ids`; `deterministic` and `implementation`.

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
    checked = reading if reading.is_strict else writing  # until both ends have been checked
    in_order = None
    if isinstance(segment_ids, Segments) and not checked.indices_are_sorted:
        in_order = segment_ids.order, segment_ids.sorted_ids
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
    features, edges = data.shape[1:], sources.size
    if weights is not None:
        weights = _as_lanes(weights, sources.shape, features, arithmetic_dtype(dtype))
    # The axes that share a weight become one.
    lanes = () if weights is None else weights.shape[1:-1]
    data = data.astype(dtype).reshape(data.shape[0], *lanes, math.prod(features[len(lanes) :]))

    form = Form(0, data.ndim - 1, form.sizes, (edges, *data.shape[1:]))
    sources, _ = canonical.address(
        _NAME, sources.ravel(), form._replace(sizes=data.shape[:1]), options
    )
    ids, indexing = canonical.address(_NAME, ids.ravel(), form, options)
    if in_order is not None and indexing.mode == "drop":
        order, ids = (x.reshape(ids.shape) for x in in_order)
        permuting = indexing.resolved(unique=True)
        sources = _primitives.gather(sources[..., 0], order, permuting, order.shape[:-1])[..., None]
        if weights is not None:
            weights = _primitives.gather(weights, order, permuting, weights.shape)
        indexing = indexing.replace(ascending=True)

    arguments: list[tuple[Side, jax.Array]] = [("source", data)]
    term: Term = identity
    if weights is not None:
        arguments.append(("values", weights))
        term = lax.bitwise_and if kind(dtype) == "bool" else lax.mul
    layout = Layout.of(indexing, (*form.sizes, *data.shape[1:]), form.values, ids.shape)
    # Only a sum is final. Winners are found, and means divided, before any rounding.
    exact = dtype if row is ADD else arithmetic_dtype(dtype)
    where = ([ids, sources], indexing, layout.table, exact)
    result = _primitives.fused(term, arguments, *where, reduction=ADD if row is MEAN else row)

    real = _without_padding(
        Grouping(_NAME, ids, layout, indexing, options.is_strict), sources, data
    )
    if row is MEAN:
        result = exact_quotient(result, jnp.maximum(real.count(), 1))
    shape = (*form.sizes, *features)
    if fill is not None:
        fill = values.broadcast(_NAME, "fill_value", fill, shape, dtype).reshape(layout.table)
    return finish(real, result.astype(dtype), fill).reshape(shape)


def _as_lanes(weights: jax.Array, edges: Shape, features: Shape, dtype: np.dtype) -> jax.Array:
    """Weights of shape `(edges, *lanes, 1)`, where they vary along the features in `lanes`."""
    whole = (*edges, *features)
    fits = all(own in (1, size) for own, size in zip(weights.shape, whole, strict=False))
    if not fits or weights.ndim > len(whole):
        raise ValueError(
            f"{_NAME}: weights has shape {weights.shape}, but must match the first axes of "
            f"{whole}: those of sources, and then those of a row of data. Reshape weights to fit."
        )
    rank = max([len(edges), *(axis + 1 for axis, size in enumerate(weights.shape) if size != 1)])
    weights = weights.reshape((*weights.shape, *(1,) * len(whole))[:rank]).astype(dtype)
    lanes = whole[len(edges) : rank]
    return jnp.broadcast_to(weights, whole[:rank]).reshape(math.prod(edges), *lanes, 1)


def _without_padding(grouping: Grouping, sources: jax.Array, data: Any) -> Grouping:
    """The grouping in which an edge whose source is out of range has no segment either."""
    ids, _ = resolve(grouping.ids, grouping.layout.sizes, grouping.indexing)
    _, readable = resolve(sources, data.shape[:1], grouping.indexing)
    indexing = grouping.indexing.resolved(unique=grouping.indexing.unique)
    return dataclasses.replace(grouping, ids=keep(readable, ids), indexing=indexing)
