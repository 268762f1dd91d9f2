"""Scatters that one pass cannot do, rewritten as simpler calls of the primitives.

A plain scatter folds updates into the table's own dtype in whatever order the target has. Wide
accumulation, means, last-wins and determinism are built on that here, for both implementations.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import exact_quotient, kind, on_bits
from jaxscatter._lowering import gpu, keys, parts, xla
from jaxscatter._lowering.scatters import Rewrite, Scatter
from jaxscatter._positions import keep, ordinals, resolve
from jaxscatter._primitives import gather, scatter
from jaxscatter._primitives.duplicates import (
    count,
    last_at_each_position,
    last_writer,
    winners,
)
from jaxscatter._reductions import ADD, MEAN, SUB, UPDATE

_WIDE_ROW = 16


def choose(call: Scatter) -> Rewrite | None:
    """The rewrite that `call` needs next, or `None` if it is a plain scatter."""
    target = call.target
    if call.reduction is UPDATE:
        # XLA gathers sharded updates to overwrite, which is less traffic only if they are few.
        if target.devices > 1 and call.layout.updates != 1 and not call.touches_little:
            return _winners_added
        needs_winners = not target.ordered or _mostly_overwritten(call)
        return _winners_only if call.may_collide and needs_winners else None
    if rewrite := choose_mergeable(call):
        return _on_touched_positions if call.touches_little else rewrite
    if call.would_race or call.would_stall:
        return parts.in_fixed_order
    if call.indexing.implementation == "gpu" and (rewrite := gpu.choose(call)):
        return rewrite
    if call.reduction is SUB and target.devices > 1:  # XLA would gather the updates
        return _negated
    if target.loses_tables and call.layout.updates != 1:
        return _on_touched_positions if call.touches_little else _apart_from_table
    marks_itself = target.is_one_cpu or xla.can_carry_mark(
        call.reduction, call.dtype, call.indexing
    )
    return _marked_afterwards if call.mark and not marks_itself else None


def choose_mergeable(call: Scatter) -> Rewrite | None:
    """The next rewrite toward scatters whose partial tables can be joined."""
    if call.reduction is UPDATE:
        return _winners_added
    if call.reduction is MEAN:
        return _integer_mean if kind(call.dtype) == "integer" else _mean
    if call.accumulator != call.dtype:
        return _widened
    shared = (call.target.devices > 1 or call.target.exported) and call.layout.updates != 1
    return keys.scatter if shared and keys.apply_to(call.reduction, call.dtype) else None


def _mostly_overwritten(call: Scatter) -> bool:
    layout = call.layout
    return call.target.native and layout.row >= _WIDE_ROW and layout.updates >= 4 * layout.positions


def _on_touched_positions(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """Reduces in a table with one slot for each update, and writes the slots back."""
    layout, indexing = call.layout, call.indexing
    slots = last_writer(indices, layout, indexing)[..., None]
    by_slot = indexing.resolved(unique=indexing.unique)
    old = gather(table, indices, indexing, layout.values)
    old = old.reshape(layout.with_middle(layout.values, (layout.updates,)))
    new = call.replace(indexing=by_slot, mark=False).bind(old, updates, slots)
    new = gather(new, slots, by_slot, layout.values)
    return scatter(table, new, indices, indexing, UPDATE, mark=call.mark)


def _widened(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    wide = call.accumulator
    return call.bind(table.astype(wide), updates.astype(wide), indices).astype(call.dtype)


def _mean(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    wide = call.accumulator
    adding = call.replace(reduction=ADD)
    total = adding.bind(table.astype(wide), updates.astype(wide), indices)
    counts = count(indices, call.layout, call.indexing, table) + int(call.include_self)
    return jnp.where(counts > 1, exact_quotient(total, counts), total).astype(call.dtype)


def _integer_mean(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    counts = count(indices, call.layout, call.indexing, table) + int(call.include_self)
    wide = np.dtype(np.int64 if jnp.issubdtype(call.dtype, np.signedinteger) else np.uint64)

    def divided_sum(part: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
        parts = part(table.astype(wide)), part(updates.astype(wide))
        total = scatter(*parts, indices, call.indexing, ADD)
        return jnp.divmod(total, jnp.maximum(counts, 1).astype(total.dtype))

    if call.dtype.itemsize < 8:
        return call.marked(divided_sum(lambda x: x)[0].astype(call.dtype), indices)
    # Long division on the sums of the two 32-bit halves, neither of which can overflow.
    high, high_rest = divided_sum(lambda x: jnp.right_shift(x, 32))
    low, low_rest = divided_sum(lambda x: (x & 0xFFFFFFFF).astype(np.uint64))
    rest = (high_rest.astype(np.uint64) << 32) + low_rest
    low += rest // jnp.maximum(counts, 1).astype(np.uint64)
    return call.marked(high * 2**32 + low.astype(wide), indices)


def _negated(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    return call.replace(reduction=ADD).bind(table, -updates, indices)


def _apart_from_table(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    reduction = call.reduction
    empty = jnp.full_like(table, reduction.identity(table.dtype))
    totals = xla.scatter(
        empty, updates, indices, call.layout, call.indexing, reduction, False, False
    )
    # Without the barrier, XLA would fold the table back into the scatter.
    return call.marked(reduction.join(table, jax.lax.optimization_barrier(totals)), indices)


def _marked_afterwards(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    return call.marked(call.replace(mark=False).bind(table, updates, indices), indices)


def _winners_added(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """An overwrite as a sum of the winners' bits. Shards can add up, but cannot take turns."""
    layout, indexing = call.layout, call.indexing
    last = last_at_each_position(indices, layout, indexing, table)
    wins = gather(last, indices, indexing, layout.per_index().values) == ordinals(layout)
    unique = keep(wins, resolve(indices, layout.sizes, indexing)[0])

    def add(table: jax.Array, updates: jax.Array) -> jax.Array:
        return scatter(jnp.zeros_like(table), updates, unique, indexing.resolved(unique=True), ADD)

    return call.marked(jnp.where(last >= 0, on_bits(add, table, updates), table), indices)


def _winners_only(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    unique = winners(indices, call.layout, call.indexing)
    table = scatter(table, updates, unique, call.indexing.resolved(unique=True), UPDATE)
    return call.marked(table, indices)
