"""Which updates land on the same position."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import INT32_MAX, default_fill, position_dtype
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._meshes import sharded_like, splits, with_result_type
from jaxscatter._positions import apply_mode, keep, ordinals, resolve
from jaxscatter._primitives.definitions import full, fused, gather, scatter
from jaxscatter._primitives.shortcuts import Shortcut
from jaxscatter._reductions import ADD, MAX, UPDATE
from jaxscatter._terms import Sided, if_winner

# Sorting one index costs about as much as filling this many table entries.
SORT_COST = 256


def _constant(layout: Layout, value: np.ndarray, table: jax.Array | None) -> jax.Array:
    constant = full(layout.table, value)
    return constant if table is None else sharded_like(jax.typeof(table), constant)


def count(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """How many updates each position receives. Broadcasts against `table`, and is split alike."""
    layout, dtype = layout.per_index(), position_dtype(layout.updates)
    zeros = _constant(layout, np.zeros((), dtype), table)
    counts = scatter(zeros, full(layout.values, np.ones((), dtype)), indices, indexing, ADD)
    return counts if table is None else sharded_like(jax.typeof(table), counts)


def last_at_each_position(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """The ordinal of the last update at each position, or -1, in the manner of `count`."""
    layout = layout.per_index()
    own = full(layout.values, ordinals(layout))
    return scatter(_constant(layout, np.array(-1, own.dtype), table), own, indices, indexing, MAX)


def mark_by_scatter(
    table: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing
) -> jax.Array:
    """`_positions.mark_lost` for any target. To slice it, XLA would gather a sharded table, and
    copy any table on a GPU.
    """
    if layout.is_empty:
        return table
    kept = apply_mode(indices, layout.sizes, indexing)[1].all(tuple(layout.update_axes))
    origin = jnp.zeros((1,) * kept.ndim + (len(layout.sizes),), np.int32)
    lanes, indexing = layout.with_middle(layout.values, ()), indexing.resolved(unique=True)
    # Read rather than made, so that `jax_debug_nans` meets no NaN unless an update is lost.
    zeros = full(layout.with_middle(layout.values, (1,)), np.zeros((), table.dtype))
    fill = gather(
        zeros, keep(kept, origin[..., :1]), indexing, lanes, default_fill(table.dtype).tobytes()
    )
    marked = scatter(table, fill, keep(~kept, origin), indexing, UPDATE)
    return sharded_like(jax.typeof(table), marked)


def last_writer(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """For each update, the ordinal of the last one at its position, or -1 if it is out of range.

    The cost follows the number of updates, however large the table is.
    """
    layout = layout.per_index()
    own = full(layout.values, ordinals(layout))
    if indexing.unique or layout.updates == 1 or layout.is_empty:
        return jnp.where(apply_mode(indices, layout.sizes, indexing)[1], own, -1)
    if not _sorts(indices, layout):
        last = last_at_each_position(indices, layout, indexing, table)
        return gather(last, indices, indexing, layout.values, np.array(-1, own.dtype).tobytes())

    def by_sorting(indices: jax.Array) -> jax.Array:
        runs = Runs.of(indices, layout, indexing.for_xla_to_partition())
        last = runs.scan(lax.max, runs.order, np.zeros((), own.dtype), reverse=True)
        return runs.unsort(jnp.where(runs.in_range, last, -1)).reshape(layout.values)

    return with_result_type(jax.typeof(indices[..., 0]), by_sorting)(indices)


def _sorts(indices: jax.Array, layout: Layout) -> bool:
    if not layout.is_static or any(layout.middle(splits(jax.typeof(indices))[:-1])):
        return False
    return math.prod(layout.table) > SORT_COST * math.prod(layout.values)


def winners(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """Resolved indices in which every update that a later one overwrites is out of range."""
    coordinates, _ = resolve(indices, layout.sizes, indexing)
    return keep(last_writer(indices, layout, indexing, table) == ordinals(layout), coordinates)


def read_by_winners(
    table: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing
) -> jax.Array:
    """A gather in which every value that a later one overwrites reads zero."""
    if (
        layout.per_index() != layout
        or indexing.unique
        or layout.is_empty
        or _sorts(indices, layout)
    ):
        unique = winners(indices, layout, indexing, table)
        return gather(table, unique, indexing.resolved(unique=True), layout.values)
    # With an index for each element, new indices would be as large as the result.
    own = full(layout.values, ordinals(layout))
    last = last_at_each_position(indices, layout, indexing, table)
    arguments: Sided = [("values", own), ("table", last), ("table", table)]
    return fused(if_winner, arguments, [indices], indexing, layout.values, table.dtype)


@dataclasses.dataclass(frozen=True)
class Runs:
    """Updates in a stable order by position, along one axis that replaces the update axes.

    Attributes:
      order: the ordinal of the update at each place.
      coordinates: its resolved index.
    """

    layout: Layout
    indexing: Indexing
    order: jax.Array
    coordinates: jax.Array

    @classmethod
    def of(cls, indices: jax.Array, layout: Layout, indexing: Indexing) -> "Runs":
        axis = layout.outer
        coordinates, _ = resolve(indices, layout.sizes, indexing)
        shape = layout.with_middle(layout.indices, layout.middle(layout.values))
        flat = layout.with_middle(layout.indices, (layout.updates,))
        keys = [full(shape, key).reshape(flat) for key in jnp.unstack(coordinates, axis=-1)]
        order = lax.broadcasted_iota(position_dtype(layout.updates), flat, axis)
        if indexing.order != "ascending":
            keys, order = _sorted(keys, order, layout)
        return cls(layout, indexing.resolved(unique=True), order, jnp.stack(keys, -1))

    def with_sorted(self, coordinates: jax.Array) -> "Runs":
        """The runs of other values, whose positions are together already."""
        order = lax.broadcasted_iota(self.order.dtype, coordinates.shape[:-1], self.layout.outer)
        order = jnp.where(coordinates[..., 0] >= 0, order, -1)  # or XLA stores it as a constant
        return dataclasses.replace(self, order=order, coordinates=coordinates)

    @cached_property
    def starts(self) -> jax.Array:
        """Whether each update is the first at its position."""
        coordinates, axis = self.coordinates, self.layout.outer
        first = lax.broadcasted_iota(self.order.dtype, self.order.shape, axis) == 0
        return (coordinates != jnp.roll(coordinates, 1, axis)).any(-1) | first

    @cached_property
    def ends(self) -> jax.Array:
        return jnp.roll(self.starts, -1, self.layout.outer)

    @property
    def in_range(self) -> jax.Array:
        return self.coordinates[..., 0] >= 0

    @property
    def end_coordinates(self) -> jax.Array:
        """Unique indices that pick the end of each run."""
        return keep(self.ends, self.coordinates)

    def sort(self, values: jax.Array) -> jax.Array:
        flat = values.reshape(self.layout.with_middle(values.shape, (self.layout.updates,)))
        return gather(flat, self.order[..., None], self.indexing, flat.shape)

    def unsort(self, values: jax.Array) -> jax.Array:
        values = full(jnp.broadcast_shapes(values.shape, self.order.shape), values)
        return scatter(jnp.zeros_like(values), values, self.order[..., None], self.indexing, UPDATE)

    def scan(
        self, combine: Callable[[Any, Any], Any], values: Any, identity: Any, reverse: bool = False
    ) -> Any:
        """The running `combine` within each run, over a pytree of sorted values."""

        def step(earlier: Any, later: Any) -> Any:
            (earlier_restarts, before), (restarts, after) = earlier, later
            # Masking the input, not the result, keeps infinities out of other runs' derivatives.
            before = jax.tree.map(lambda e, x: jnp.where(restarts, e, x), identity, before)
            return earlier_restarts | restarts, combine(before, after)

        state, axis = (self.ends if reverse else self.starts, values), self.layout.outer
        if isinstance(self.layout.updates, int):
            return lax.associative_scan(step, state, reverse, axis)[1]

        # A symbolic length has no tree. What wraps around is masked, as the first run restarts.
        def doubled(state: Any, distance: jax.Array) -> Any:
            shift = -distance if reverse else distance
            return step(jax.tree.map(lambda x: jnp.roll(x, shift, axis), state), state)

        def round_(state: Any, distance: jax.Array) -> Any:
            needed = distance < jnp.asarray(self.layout.updates, np.int32)
            return lax.cond(needed, doubled, lambda state, _: state, state, distance), None

        return lax.scan(round_, state, 1 << jnp.arange(31, dtype=np.int32))[0][1]


def _sorted(
    keys: list[jax.Array], order: jax.Array, layout: Layout
) -> tuple[list[jax.Array], jax.Array]:
    """Tuples sort as one number if they can, since XLA has a radix sort only for one key."""
    axis, sizes = layout.outer, layout.sizes
    if len(keys) == 1 or not layout.is_static or layout.positions > INT32_MAX:
        *keys, order = lax.sort((*keys, order), axis, is_stable=True, num_keys=len(keys))
        return keys, order
    strides = [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]
    flat = reduce(lax.add, (key * stride for key, stride in zip(keys, strides, strict=True)))
    flat, order = lax.sort_key_val(flat, order, axis)
    digits = (flat // stride % size for stride, size in zip(strides, sizes, strict=True))
    return [jnp.where(flat < 0, -1, digit) for digit in digits], order


@dataclasses.dataclass(frozen=True)
class StableOrder(Shortcut):
    """`Runs.order`, for one axis of indices that are all in range. Only shapes matter otherwise."""

    def results(self, layout: Layout, dtype: np.dtype) -> Sequence[tuple[Side, np.dtype]]:
        return (("values", position_dtype(layout.updates)),)

    def compose(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> list[jax.Array]:
        layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
        return [full(updates.shape, Runs.of(indices, layout, indexing).order)]
