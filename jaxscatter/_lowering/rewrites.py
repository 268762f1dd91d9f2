"""Scatters that one pass cannot do, rewritten as simpler calls of the primitives.

A plain scatter folds updates into the table's own dtype in whatever order the target has. Wide
accumulation, means, last-wins and determinism are built on that here, for both implementations.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import arithmetic_dtype, exact_quotient, is_inexact, kind
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering.target import Target
from jaxscatter._positions import mark_lost
from jaxscatter._primitives import gather, scatter
from jaxscatter._primitives.duplicates import SORT_COST, Runs, count, last_writer, winners
from jaxscatter._primitives.product import running_products
from jaxscatter._reductions import ADD, MEAN, MUL, UPDATE, Reduction

LONG_SUM = 1000  # updates for each position, from which float32 is too narrow an accumulator
_PASSES_TO_COMPACT = 8  # `_on_touched_positions` costs about this many passes over the updates
_WIDE_ROW = 16


@dataclasses.dataclass(frozen=True)
class Scatter:
    """A scatter's static description."""

    layout: Layout
    indexing: Indexing
    reduction: Reduction
    dtype: np.dtype
    target: Target
    include_self: bool = True
    mark: bool = False

    @property
    def may_collide(self) -> bool:
        return not (self.indexing.unique or self.layout.updates == 1)

    @property
    def is_long_sum(self) -> bool:
        layout = self.layout
        long = not layout.is_static or layout.updates >= LONG_SUM * layout.positions
        return long and self.reduction.sums and self.may_collide

    @property
    def accumulator(self) -> np.dtype:
        """The dtype that the updates must be folded in."""
        dtype = self.dtype
        if self.reduction is UPDATE or not is_inexact(dtype):
            return dtype
        # Without float64 a long sum is added in a tree, but a tree needs a known size.
        if self.is_long_sum and (self.target.has_float64 or not self.layout.is_static):
            return np.promote_types(arithmetic_dtype(dtype), np.float64)
        rounds_twice = self.reduction is MEAN or (self.reduction.rounds and self.may_collide)
        # Neither implementation has arithmetic on 8-bit floats.
        return arithmetic_dtype(dtype) if rounds_twice or dtype.itemsize == 1 else dtype

    def bind(self, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
        options = {"include_self": self.include_self, "mark": self.mark}
        return scatter(table, updates, indices, self.indexing, self.reduction, **options)

    def marked(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        return mark_lost(table, indices, self.layout, self.indexing) if self.mark else table


Rewrite = Callable[[Scatter, jax.Array, jax.Array, jax.Array], jax.Array]


def choose(call: Scatter) -> Rewrite | None:
    """The rewrite that `call` needs next, or `None` if it is a plain scatter."""
    if call.reduction is MEAN or call.accumulator != call.dtype:
        if _touches_little(call):
            return _on_touched_positions
        if call.reduction is not MEAN:
            return _widened
        return _integer_mean if kind(call.dtype) == "integer" else _mean
    if not call.may_collide:
        return None
    target = call.target
    if call.reduction is UPDATE:
        return _winners_only if not target.ordered or _mostly_overwritten(call) else None
    if not (call.reduction.rounds and is_inexact(call.dtype)):
        return None
    would_race = call.indexing.deterministic and not target.ordered
    would_stall = call.is_long_sum and jnp.finfo(call.dtype).bits < 64
    return _in_fixed_order if would_race or would_stall else None


def _touches_little(call: Scatter) -> bool:
    """Whether a pass over the whole table would cost more than finding the duplicates."""
    layout, per_index = call.layout, call.layout.per_index()
    if not layout.is_static:
        return False
    duplicates = min(math.prod(per_index.table), SORT_COST * math.prod(per_index.values))
    compacting = _PASSES_TO_COMPACT * math.prod(layout.values) + duplicates * call.may_collide
    return math.prod(layout.table) > compacting


def _mostly_overwritten(call: Scatter) -> bool:
    layout = call.layout
    row = math.prod(layout.values) // math.prod(layout.per_index().values)
    return call.target.native and row >= _WIDE_ROW and layout.updates >= 4 * layout.positions


def _on_touched_positions(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """Reduces in a table with one slot for each update, and writes the slots back."""
    layout, indexing = call.layout, call.indexing
    slots = last_writer(indices, layout, indexing)[..., None]
    by_slot = indexing.resolved(unique=indexing.unique)
    old = gather(table, indices, indexing, layout.values)
    old = old.reshape(layout.with_middle(layout.values, (layout.updates,)))
    new = dataclasses.replace(call, indexing=by_slot, mark=False).bind(old, updates, slots)
    new = gather(new, slots, by_slot, layout.values)
    return scatter(table, new, indices, indexing, UPDATE, mark=call.mark)


def _widened(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    wide = call.accumulator
    return call.bind(table.astype(wide), updates.astype(wide), indices).astype(call.dtype)


def _mean(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    wide = call.accumulator
    adding = dataclasses.replace(call, reduction=ADD)
    total = adding.bind(table.astype(wide), updates.astype(wide), indices)
    counts = count(indices, call.layout, call.indexing) + int(call.include_self)
    return jnp.where(counts > 1, exact_quotient(total, counts), total).astype(call.dtype)


def _integer_mean(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    counts = count(indices, call.layout, call.indexing) + int(call.include_self)
    wide = np.dtype(np.int64 if jnp.issubdtype(call.dtype, np.signedinteger) else np.uint64)

    def divided_sum(part: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
        parts = part(table.astype(wide)), part(updates.astype(wide))
        total = scatter(*parts, indices, call.indexing, ADD)
        return jnp.divmod(total, jnp.maximum(counts, 1).astype(total.dtype))

    if call.dtype.itemsize < 8:
        return call.marked(divided_sum(lambda x: x)[0].astype(call.dtype), indices)
    # Long division on the sums of the two 32-bit halves, neither of which can overflow.
    high, high_rest = divided_sum(lambda x: x >> 32)
    low, low_rest = divided_sum(lambda x: (x & 0xFFFFFFFF).astype(np.uint64))
    rest = (high_rest.astype(np.uint64) << 32) + low_rest
    low += rest // jnp.maximum(counts, 1).astype(np.uint64)
    return call.marked((high << 32) + low.astype(wide), indices)


def _winners_only(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    unique = winners(indices, call.layout, call.indexing)
    table = scatter(table, updates, unique, call.indexing.resolved(unique=True), UPDATE)
    return call.marked(table, indices)


def _in_fixed_order(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """Sorts the updates and reduces each run in a fixed tree, which neither races nor stalls."""
    runs = Runs.of(indices, call.layout, call.indexing)
    if call.reduction is MUL:
        totals, reduction = running_products(table, updates, runs), UPDATE
    else:
        reduction = call.reduction
        totals = runs.scan(jnp.add, runs.sort(updates), reduction.identity(call.dtype))
    table = scatter(table, totals, runs.end_coordinates, runs.indexing, reduction)
    return call.marked(table, indices)
