"""Shape, dtype and sharding rules in the canonical form."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxscatter._dtypes import kind
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._meshes import Names, as_spec, splits
from jaxscatter._reductions import ON_BOOL, Reduction


def gather_shape_rule(
    table: ShapedArray, indices: ShapedArray, *, indexing: Indexing, shape: Shape, **_: Any
) -> ShapedArray:
    layout = Layout.of(indexing, table.shape, shape, indices.shape)
    _check("gather", layout, indices)
    result = result_type(layout, "values", shape, [("table", table)], [indices])
    return result.update(dtype=table.dtype, weak_type=table.weak_type)


def scatter_shape_rule(
    table: ShapedArray,
    updates: ShapedArray,
    indices: ShapedArray,
    *,
    indexing: Indexing,
    reduction: Reduction,
    **_: Any,
) -> ShapedArray:
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    _check("scatter", layout, indices)
    if table.dtype != updates.dtype:
        raise TypeError(f"scatter: updates are {updates.dtype}, but the table is {table.dtype}.")
    if kind(table.dtype) not in reduction.kinds or (table.dtype == bool and reduction in ON_BOOL):
        raise TypeError(f"scatter: reduction {reduction} is not defined for {table.dtype}.")
    return result_type(
        layout, "table", table.shape, [("table", table), ("values", updates)], [indices]
    )


def _check(name: str, layout: Layout, indices: ShapedArray) -> None:
    if not jnp.issubdtype(indices.dtype, np.integer):
        raise TypeError(f"{name}: indices must be integers, but are {indices.dtype}.")
    lanes = layout.outer + layout.inner
    coordinates = len(layout.table) - lanes
    fits = (
        coordinates >= 1
        and indices.shape[-1:] == (coordinates,)
        and len(layout.indices) == len(layout.values) >= lanes
        and all(own in (1, size) for own, size in zip(layout.indices, layout.values, strict=True))
        and all(layout.values[axis] <= layout.table[axis] for axis in layout.lanes)
    )
    if not fits:
        raise ValueError(
            f"{name}: table {layout.table}, values {layout.values} and indices {indices.shape} do "
            f"not fit together with {layout.outer} outer and {layout.inner} inner lane axes."
        )


def result_type(
    layout: Layout,
    side: Side,
    shape: Shape,
    arguments: Sequence[tuple[Side, ShapedArray]],
    indices: Sequence[ShapedArray],
) -> ShapedArray:
    """Shards each axis of the result like the first argument that is sharded along it.

    Arguments on the result's side come first.
    """
    spec: list[Names] = [()] * len(shape)
    sided: list[tuple[Side, ShapedArray]] = [("values", x) for x in indices]
    for own_side, aval in sorted([*arguments, *sided], key=lambda pair: pair[0] != side):
        rank = len(layout.shape(own_side))
        own, sizes = splits(aval)[:rank], aval.shape[:rank]
        for axis in range(rank) if own_side == side else layout.lanes:
            if (
                not spec[axis]
                and sizes[axis] == shape[axis]
                and set(own[axis]).isdisjoint(chain(*spec))
            ):
                spec[axis] = own[axis]
    avals = [*(aval for _, aval in arguments), *indices]
    on_mesh = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    return avals[0].update(shape=shape, sharding=on_mesh.sharding.update(spec=as_spec(spec)))
