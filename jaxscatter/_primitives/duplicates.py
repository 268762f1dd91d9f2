"""Which updates land on the same position. Nothing here checks the range of an index."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import INT32_MAX, position_dtype
from jaxscatter._layout import Indexing, Layout
from jaxscatter._meshes import sharded_like, spans_devices, splits, with_result_type
from jaxscatter._positions import apply_mode, ascend, keep, ordinals, resolve
from jaxscatter._primitives.definitions import full, gather, scatter
from jaxscatter._primitives.edges import DIRECT, TABLE, Edges
from jaxscatter._primitives.ties import if_winner
from jaxscatter._program import Write
from jaxscatter._reductions import ADD, MAX, UPDATE

# Sorting one index costs about as much as filling this many table entries.
SORT_COST = 256
_PASSES_TO_COMPACT = 8  # over the updates, to reduce them apart from the table
_MOST_COMPARED = 32  # updates, up to which comparing every pair is faster than sorting


def _constant(layout: Layout, value: np.ndarray, table: jax.Array | None) -> jax.Array:
    constant = full(layout.table, value)
    return constant if table is None else sharded_like(jax.typeof(table), constant)


def count(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """How many updates each position receives. Broadcasts against `table`, and is split alike."""
    layout, dtype = layout.per_index(), position_dtype(layout.updates)
    zeros = _constant(layout, np.zeros((), dtype), table)
    ones = full(layout.values, np.ones((), dtype))
    counts = scatter(zeros, ones, indices, indexing.unchecked(), ADD)
    return counts if table is None else sharded_like(jax.typeof(table), counts)


def count_edges(edges: Edges, index: int, table: jax.Array) -> jax.Array:
    """Like `count`, for the edges that reach `table` through one of their indices."""
    program, ids = edges.program, edges.coordinates[index]
    indexing = program.indexing(index)
    if len(program.indices) > 1:
        ids, _ = resolve(ids, program.indices[index].sizes, indexing)
        for number, other in enumerate(program.indices):
            if number != index:
                ids = keep(
                    apply_mode(edges.coordinates[number], other.sizes, other.indexing)[1], ids
                )
        indexing = indexing.resolved(unique=indexing.unique)
    return count(
        ids, Layout.of(indexing, table.shape, program.grid.shape, ids.shape), indexing, table
    )


def last_at_each_position(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """The ordinal of the last update at each position, or -1, in the manner of `count`."""
    layout = layout.per_index()
    own = full(layout.values, ordinals(layout))
    none = _constant(layout, np.array(-1, own.dtype), table)
    return scatter(none, own, indices, indexing.unchecked(), MAX)


def last_writer(
    indices: jax.Array, layout: Layout, indexing: Indexing, table: jax.Array | None = None
) -> jax.Array:
    """For each update, the ordinal of the last one at its position, or -1 if it is out of range.

    The cost follows the number of updates, however large the table is.
    """
    layout, indexing = layout.per_index(), indexing.unchecked()
    own = full(layout.values, ordinals(layout))
    if indexing.unique or layout.updates == 1 or layout.is_empty:
        return jnp.where(apply_mode(indices, layout.sizes, indexing)[1], own, -1)
    if not _sorts(indices, layout):
        last = last_at_each_position(indices, layout, indexing, table)
        return gather(last, indices, indexing, layout.values, np.array(-1, own.dtype).tobytes())

    axis, flat = layout.outer, layout.with_middle(layout.values, (layout.updates,))

    def by_comparing(indices: jax.Array) -> jax.Array:
        coordinates, _ = resolve(indices, layout.sizes, indexing)
        listed = full((*layout.values, len(layout.sizes)), coordinates).reshape((*flat, -1))
        same = (lax.expand_dims(listed, [axis]) == lax.expand_dims(listed, [axis + 1])).all(-1)
        last = jnp.where(same, lax.broadcasted_iota(own.dtype, same.shape, axis), -1).max(axis)
        return jnp.where(listed[..., 0] >= 0, last, -1).reshape(layout.values)

    def by_sorting(indices: jax.Array) -> jax.Array:
        runs = Runs.of(indices, layout, indexing.for_xla_to_partition())
        # Number the runs, and find the greatest ordinal in a table of those.
        numbers = jnp.cumsum(runs.starts, axis, own.dtype)[..., None] - 1
        by_run = runs.indexing.resolved()
        last = scatter(jnp.zeros_like(runs.order), runs.order, numbers, by_run, MAX)
        last = gather(last, numbers, by_run, runs.order.shape)
        return runs.unsort(jnp.where(runs.in_range, last, -1)).reshape(layout.values)

    find = by_comparing if layout.updates <= _MOST_COMPARED else by_sorting
    return with_result_type(jax.typeof(indices[..., 0]), find)(indices)


def touches_little(layout: Layout, indexing: Indexing) -> bool:
    """Whether a pass over the whole table would cost more than finding the duplicates."""
    if not layout.is_static:
        return False
    per_index, may_collide = layout.per_index(), not (indexing.unique or layout.updates == 1)
    duplicates = min(math.prod(per_index.table), SORT_COST * math.prod(per_index.values))
    compacting = _PASSES_TO_COMPACT * math.prod(layout.values) + duplicates * may_collide
    return math.prod(layout.table) > compacting


def on_touched_positions(
    fold: Callable[[jax.Array, jax.Array, jax.Array, Indexing], jax.Array],
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    indexing: Indexing,
) -> jax.Array:
    """Runs the scatter `fold` in a table with a slot for each update, and writes the slots back."""
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    slots = last_writer(indices, layout, indexing)[..., None]
    by_slot = indexing.resolved(unique=indexing.unique)
    old = gather(table, indices, indexing, layout.values)
    old = old.reshape(layout.with_middle(layout.values, (layout.updates,)))
    new = gather(fold(old, updates, slots, by_slot), slots, by_slot, layout.values)
    return scatter(table, new, indices, indexing, UPDATE)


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
    indexing = indexing.unchecked()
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
    arguments = [(DIRECT, own), (TABLE, last), (TABLE, table)]
    edges = Edges.of(indices, layout, indexing)
    return edges.run(if_winner, arguments, Write(layout.values, table.dtype))[0]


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
    def of(cls, indices: jax.Array, layout: Layout, indexing: Indexing) -> Runs:
        axis = layout.outer
        coordinates, _ = resolve(indices, layout.sizes, indexing)
        shape = layout.with_middle(layout.indices, layout.middle(layout.values))
        flat = layout.with_middle(layout.indices, (layout.updates,))
        keys = [full(shape, key).reshape(flat) for key in jnp.unstack(coordinates, axis=-1)]
        order = lax.broadcasted_iota(position_dtype(layout.updates), flat, axis)
        one_list = len(keys) == 1 and math.prod(layout.indices) == math.prod(flat) == flat[axis]
        if indexing.order == "any" or not one_list or spans_devices(indices):
            keys, order = _sorted(keys, order, layout)
        else:
            kept, sort = lambda *pair: pair, partial(_sorted, layout=layout)
            keys, order = lax.cond(ascend(indices.ravel(), *layout.sizes), kept, sort, keys, order)
        return cls(layout, indexing.resolved(unique=True), order, jnp.stack(keys, -1))

    def with_sorted(self, coordinates: jax.Array) -> Runs:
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
