"""A plain gather and a plain scatter in the canonical form, as one ONNX node each.

ONNX makes an index out of range an error. A gather therefore reads position 0 and selects the fill
value, and a scatter writes to a spare position that it then cuts off.
"""

import functools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import TensorProto

from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import full
from jaxscatter.frontends.onnx._nodes import node, pad, where


def may_drop(indexing: Indexing) -> bool:
    return indexing.mode == "drop" and not indexing.in_bounds


def gather(
    table: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing, fill: np.ndarray
) -> jax.Array:
    """Gather, GatherND or GatherElements, whichever needs the fewest copies of an index."""
    outer, single = layout.outer, len(layout.sizes) == 1
    coordinates, in_range = _coordinates(indices, layout, indexing)
    if in_range is not None:
        coordinates = where(in_range[..., None], coordinates, np.zeros((), coordinates.dtype))
    read = functools.partial(node, dtype=table.dtype)

    if single and not _varies(layout, layout.lanes):
        rows = _spread(coordinates.reshape(layout.indices), layout, outer=False, inner=False)
        values = read("Gather", _block(table, layout), rows, shape=layout.values, axis=outer)
    elif _varies(layout, range(-layout.inner, 0)) or (single and not layout.inner):
        positions = _spread(_positions(coordinates, layout), layout, outer=True, inner=True)
        table, positions = _flat(table, layout), _flat(positions, layout)
        values = read("GatherElements", table, positions, shape=positions.shape, axis=outer)
    else:
        tuples = _int64(_spread(coordinates, layout, outer=True, inner=False))
        table = _block(table, layout)
        values = read("GatherND", table, tuples, shape=layout.values, batch_dims=outer)
    values = values.reshape(layout.values)
    if in_range is None:
        return values
    # onnxruntime keeps a -0.0 only in Where's last input, and would undo a plain Not before it.
    out_of_range = node("Xor", in_range, np.True_, shape=in_range.shape, dtype=np.bool_)
    if not (fill == 0 and np.signbit(fill)):
        return where(out_of_range, fill, values)
    # A product restores the sign.
    signs = where(out_of_range, np.array(-1, fill.dtype), np.array(1, fill.dtype))
    return where(out_of_range, abs(fill), values) * signs


def scatter(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    layout: Layout,
    indexing: Indexing,
    reduction: str,
) -> jax.Array:
    """ScatterND for whole rows that cannot collide, and otherwise ScatterElements.

    onnxruntime's ScatterND applies rows on several threads, which race at a duplicate.
    """
    coordinates, in_range = _coordinates(indices, layout, indexing)
    by_rows = (
        indexing.unique
        and layout.outer == 0
        and layout.covers_table
        and not _varies(layout, layout.lanes)
    )
    write = functools.partial(node, dtype=table.dtype, reduction=reduction)
    if by_rows and in_range is None:
        tuples = _int64(_spread(coordinates, layout, outer=False, inner=False))
        return write("ScatterND", table, tuples, updates, shape=table.shape)

    table, positions = _flat(table, layout), _positions(coordinates, layout)
    if in_range is not None:
        positions = where(in_range, positions, np.array(-1, positions.dtype))
        spare = full(layout.with_middle(layout.table, (1,)), np.zeros((), table.dtype))
        table = lax.concatenate([table, spare], layout.outer)
    if by_rows:
        rows = _spread(positions, layout, outer=False, inner=False)
        tuples = _int64(rows.reshape(*rows.shape, 1))
        table = write("ScatterND", table, tuples, updates, shape=table.shape)
    else:
        positions = _spread(positions, layout, outer=True, inner=True)
        flat = _flat(positions, layout), _flat(updates, layout)
        table = write("ScatterElements", table, *flat, shape=table.shape, axis=layout.outer)
    table = _leading(table, layout.with_middle(layout.table, (layout.positions,)))
    return table.reshape(layout.table)


def mark_table(table: jax.Array, bad: jax.Array, layout: Layout, mark: np.ndarray) -> jax.Array:
    """Marks position 0 by a selection, so that the call still has one scatter node."""
    lost, first = bad.any(tuple(layout.update_axes)), (1,) * len(layout.sizes)
    lost = lost.reshape(layout.with_middle(layout.indices, first))
    lost = full(layout.with_middle(layout.values, first), lost)
    lost = pad(lost, np.False_, [0] * table.ndim, [*map(operator.sub, table.shape, lost.shape)])
    return where(lost, mark, table)


def _coordinates(
    indices: jax.Array, layout: Layout, indexing: Indexing
) -> tuple[jax.Array, jax.Array | None]:
    """Signed coordinates, negative only as ONNX allows, and which are in range if some are not."""
    signed = np.int32 if np.can_cast(indices.dtype, np.int32) else np.int64
    if indexing.mode == "drop" and indexing.in_bounds:
        return indices.astype(signed), None
    coordinates, in_range = apply_mode(indices, layout.sizes, indexing)
    return coordinates.astype(f"i{coordinates.itemsize}"), in_range if may_drop(indexing) else None


def _positions(coordinates: jax.Array, layout: Layout) -> jax.Array:
    """The row-major position of each tuple."""
    if len(layout.sizes) == 1:
        return coordinates.reshape(layout.indices)
    sizes = layout.sizes
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    columns = jnp.unstack(coordinates.astype(np.int64), axis=-1)
    wrapped = (jnp.where(x < 0, x + size, x) for x, size in zip(columns, sizes, strict=True))
    return functools.reduce(lax.add, map(operator.mul, wrapped, strides))


def _int64(tuples: jax.Array) -> jax.Array:
    """The only dtype for tuples before opset 29."""
    if tuples.dtype == np.int64:
        return tuples
    return node("Cast", tuples, shape=tuples.shape, dtype=np.int64, to=TensorProto.INT64)


def _varies(layout: Layout, axes: Iterable[int]) -> bool:
    return any(layout.indices[axis] != 1 for axis in axes)


def _spread(indices: jax.Array, layout: Layout, *, outer: bool, inner: bool) -> jax.Array:
    """Repeats indices along the update axes and the named lanes, and drops the other lanes."""
    rank = len(layout.values)
    kept = slice(0 if outer else layout.outer, rank if inner else rank - layout.inner)
    tuples = indices.shape[rank:]
    return full(layout.values[kept] + tuples, indices.reshape(layout.indices[kept] + tuples))


def _flat(x: jax.Array, layout: Layout) -> jax.Array:
    """Makes one axis of those between the lanes."""
    return x.reshape(layout.with_middle(x.shape, (math.prod(layout.middle(x.shape)),)))


def _block(table: jax.Array, layout: Layout) -> jax.Array:
    """The lanes that the values cover."""
    return _leading(table, layout.with_middle(layout.values, layout.sizes))


def _leading(x: jax.Array, shape: Shape) -> jax.Array:
    return x if x.shape == shape else lax.slice(x, (0,) * x.ndim, shape)
