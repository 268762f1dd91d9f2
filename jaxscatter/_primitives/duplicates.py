"""Which updates land on the same position."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._positions import apply_mode, keep, ordinals, resolve
from jaxscatter._primitives.definitions import full, fused, gather, scatter
from jaxscatter._primitives.shortcuts import Shortcut
from jaxscatter._reductions import ADD, MAX, UPDATE
from jaxscatter._terms import Sided, if_winner

# Sorting one index costs about as much as filling this many table entries.
SORT_COST = 256


def count(indices: jax.Array, layout: Layout, indexing: Indexing) -> jax.Array:
    """How many updates each position receives. The result broadcasts against the table."""
    layout, dtype = layout.per_index(), position_dtype(layout.updates)
    zeros, ones = full(layout.table, np.zeros((), dtype)), full(layout.values, np.ones((), dtype))
    return scatter(zeros, ones, indices, indexing, ADD)


def last_writer(indices: jax.Array, layout: Layout, indexing: Indexing) -> jax.Array:
    """For each update, the ordinal of the last one at its position, or -1 if it is out of range.

    The cost follows the number of updates, however large the table is.
    """
    layout = layout.per_index()
    own = full(layout.values, ordinals(layout))
    if indexing.unique or layout.updates == 1 or layout.is_empty:
        return jnp.where(apply_mode(indices, layout.sizes, indexing)[1], own, -1)
    if _sorts(layout):
        runs = Runs.of(indices, layout, indexing)
        last = runs.scan(lax.max, runs.order, np.zeros((), own.dtype), reverse=True)
        return runs.unsort(jnp.where(runs.in_range, last, -1)).reshape(layout.values)
    last = _last_at_each_position(own, indices, layout, indexing)
    return gather(last, indices, indexing, layout.values, np.array(-1, own.dtype).tobytes())


def _sorts(layout: Layout) -> bool:
    return layout.is_static and math.prod(layout.table) > SORT_COST * math.prod(layout.values)


def _last_at_each_position(
    own: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing
) -> jax.Array:
    return scatter(full(layout.table, np.array(-1, own.dtype)), own, indices, indexing, MAX)


def winners(indices: jax.Array, layout: Layout, indexing: Indexing) -> jax.Array:
    """Resolved indices in which every update that a later one overwrites is out of range."""
    coordinates, _ = resolve(indices, layout.sizes, indexing)
    return keep(last_writer(indices, layout, indexing) == ordinals(layout), coordinates)


def read_by_winners(
    table: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing
) -> jax.Array:
    """A gather in which every value that a later one overwrites reads zero."""
    if layout.per_index() != layout or indexing.unique or layout.is_empty or _sorts(layout):
        unique = winners(indices, layout, indexing)
        return gather(table, unique, indexing.resolved(unique=True), layout.values)
    # With an index for each element, new indices would be as large as the result.
    own = full(layout.values, ordinals(layout))
    last = _last_at_each_position(own, indices, layout, indexing)
    arguments: Sided = [("values", own), ("table", last), ("table", table)]
    return fused(if_winner, arguments, [indices], indexing, layout.values, table.dtype)


@dataclasses.dataclass(frozen=True)
class Runs:
    """Updates in a stable order by position, along one axis that replaces the update axes.

    Attributes:
      order: the ordinal of the update at each place.
      coordinates: its resolved index.
      starts, ends: whether it is the first, or the last, at its position.
    """

    layout: Layout
    indexing: Indexing
    order: jax.Array
    coordinates: jax.Array
    starts: jax.Array
    ends: jax.Array

    @classmethod
    def of(cls, indices: jax.Array, layout: Layout, indexing: Indexing) -> "Runs":
        axis = layout.outer
        coordinates, _ = resolve(indices, layout.sizes, indexing)
        shape = layout.with_middle(layout.indices, layout.middle(layout.values))
        flat = layout.with_middle(layout.indices, (layout.updates,))
        keys = [full(shape, key).reshape(flat) for key in jnp.unstack(coordinates, axis=-1)]
        places = lax.broadcasted_iota(position_dtype(layout.updates), flat, axis)
        *keys, order = lax.sort((*keys, places), axis, is_stable=True, num_keys=len(keys))
        coordinates = jnp.stack(keys, -1)
        starts = (coordinates != jnp.roll(coordinates, 1, axis)).any(-1) | (places == 0)
        ends = jnp.roll(starts, -1, axis)
        return cls(layout, indexing.resolved(unique=True), order, coordinates, starts, ends)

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

        restarts = self.ends if reverse else self.starts
        return lax.associative_scan(step, (restarts, values), reverse, self.layout.outer)[1]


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
