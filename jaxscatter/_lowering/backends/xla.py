"""The canonical form as StableHLO's gather and scatter.

A lane axis becomes a window dimension if its lanes share their indices, and a batching dimension
if not. Unlike a hand-built grid of indices, neither makes XLA communicate between shards.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering.preferences import OLD_XLA
from jaxscatter._positions import apply_mode, resolve
from jaxscatter._reductions import Reduction


@dataclasses.dataclass(frozen=True)
class _Dimensions:
    """What XLA's gather and scatter dimension numbers share, in the order of their fields."""

    window: tuple[int, ...]
    collapsed: tuple[int, ...]
    indexed: tuple[int, ...]
    table_batching: tuple[int, ...]
    index_batching: tuple[int, ...]


def _coordinates(
    indices: jax.Array, layout: Layout, indexing: Indexing
) -> tuple[jax.Array, jax.Array]:
    """XLA range-checks 32-bit coordinates itself, but may narrow wider ones before it does."""
    return (apply_mode if indices.dtype.itemsize <= 4 else resolve)(indices, layout.sizes, indexing)


def _describe(coordinates: jax.Array, layout: Layout) -> tuple[jax.Array, _Dimensions, list[int]]:
    """The index operand, the dimension numbers and the window's size on each axis of the table."""
    rank, table_rank = len(layout.values), len(layout.table)
    window = [axis % rank for axis in layout.lanes if layout.indices[axis] == 1]
    kept = [axis for axis in range(rank) if axis not in window]
    shape = tuple(layout.values[axis] for axis in kept)
    coordinates = lax.squeeze(coordinates, window)
    columns = [jnp.broadcast_to(coordinates, (*shape, len(layout.sizes)))]

    indexed = list(range(layout.outer, table_rank - layout.inner))
    table_batching, index_batching, slice_sizes = [], [], [1] * table_rank
    for axis in layout.lanes:
        if axis % rank in window:
            slice_sizes[axis] = layout.values[axis]
        elif layout.values[axis] == layout.table[axis]:
            table_batching.append(axis % table_rank)
            index_batching.append(kept.index(axis % rank))
        else:  # a batching dimension cannot stop short of the table's end
            indexed.append(axis % table_rank)
            place = kept.index(axis % rank)
            columns.append(lax.broadcasted_iota(coordinates.dtype, (*shape, 1), place))
    dimensions = (window, sorted(indexed), indexed, table_batching, index_batching)
    return jnp.concatenate(columns, -1), _Dimensions(*map(tuple, dimensions)), slice_sizes


def gather(
    table: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing, fill: np.ndarray
) -> jax.Array:
    coordinates, in_range = _coordinates(indices, layout, indexing)
    coordinates, dimensions, slice_sizes = _describe(coordinates, layout)
    numbers = lax.GatherDimensionNumbers(*dataclasses.astuple(dimensions))
    values = lax.gather(table, coordinates, numbers, slice_sizes, mode="clip")
    return jnp.where(in_range, values, fill) if indexing.mode == "drop" else values


def sharded_by_arguments(values: ir.Value) -> list[ir.Value]:
    """Keeps the shardings of a lowered gather's users from reaching back to the gather itself."""
    direction = int(sdy.PropagationDirection.FORWARD)
    forward = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), direction)
    return [sdy.PropagationBarrierOp(values, forward).result]


def scatter(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    layout: Layout,
    indexing: Indexing,
    reduction: Reduction,
) -> jax.Array:
    coordinates, _ = _coordinates(indices, layout, indexing)
    coordinates, dimensions, _ = _describe(coordinates, layout)
    numbers = lax.ScatterDimensionNumbers(*dataclasses.astuple(dimensions))
    if OLD_XLA and layout.updates == 1:
        # If the table is a dynamic slice, as shards are, a dropped update would write to it.
        table = lax.optimization_barrier(table)
    # The sorted promise is not passed on, because negative indices have moved.
    return reduction.scatter(
        table, coordinates, updates, numbers, unique_indices=indexing.unique, mode="drop"
    )
