"""Scatters that one pass cannot do, rewritten as simpler calls of the primitives.

A plain scatter folds updates into the table's own dtype in whatever order the target has. Wide
accumulation, means, last-wins and determinism are built on that here, for both implementations.
"""

import jax
import jax.numpy as jnp

from jaxscatter._dtypes import has_nan, kind, on_bits
from jaxscatter._layout import Indexing
from jaxscatter._lowering.backends import xla
from jaxscatter._lowering.passes import gpu, keys, long_sums, means, parts
from jaxscatter._lowering.scatters import Rewrite, Scatter
from jaxscatter._positions import keep, ordinals, resolve
from jaxscatter._primitives import gather, scatter
from jaxscatter._primitives.duplicates import (
    last_at_each_position,
    on_touched_positions,
    winners,
)
from jaxscatter._reductions import ADD, MEAN, SUB, UPDATE

_WIDE_ROW = 16


def _last_wins(call: Scatter) -> Rewrite | None:
    target = call.target
    # XLA gathers sharded updates to overwrite, which is less traffic only if they are few.
    if target.devices > 1 and call.layout.updates != 1 and not call.touches_little:
        return _winners_added
    needs_winners = not (target.ordered or call.indexing.lenient) or _mostly_overwritten(call)
    return _winners_only if call.may_collide and needs_winners else None


def _mergeable(call: Scatter) -> Rewrite | None:
    rewrite = choose_mergeable(call)
    return _on_touched_positions if rewrite and call.touches_little else rewrite


def _fixed_order(call: Scatter) -> Rewrite | None:
    return parts.in_fixed_order if call.would_race else None


def _short_sums(call: Scatter) -> Rewrite | None:
    if not call.is_long_sum or call.target.native:
        return None
    return long_sums.summed_apart if call.sums_apart else long_sums.dealt


def _fit_for_partitioning(call: Scatter) -> Rewrite | None:
    if call.reduction is SUB and call.target.devices > 1:  # XLA would gather the updates
        return _negated
    if call.target.loses_tables and call.layout.updates != 1:
        return _on_touched_positions if call.touches_little else _apart_from_table
    return None


_OVERWRITES = (_last_wins,)
_REDUCTIONS = (
    gpu.by_default,
    _mergeable,
    _fixed_order,
    gpu.choose,
    _short_sums,
    _fit_for_partitioning,
)


def choose(call: Scatter) -> Rewrite | None:
    """The rewrite that `call` needs next, or `None` if it is a plain scatter."""
    passes = _OVERWRITES if call.reduction is UPDATE else _REDUCTIONS
    return next(filter(None, (each(call) for each in passes)), None)


def keeps_check(call: Scatter) -> bool:
    """Whether the check can go to a kernel, which finds a bad index without a pass of its own."""
    if not call.target.native:
        return False
    rewrite = choose(call)
    return rewrite is None or (rewrite in (_widened, means.of_scatter) and has_nan(call.dtype))


def choose_mergeable(call: Scatter) -> Rewrite | None:
    """The next rewrite toward scatters whose partial tables can be joined."""
    if call.reduction is UPDATE:
        return _winners_added
    if call.reduction is MEAN:
        return means.of_integers if kind(call.dtype) == "integer" else means.of_scatter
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
    def fold(old: jax.Array, new: jax.Array, slots: jax.Array, indexing: Indexing) -> jax.Array:
        return call.replace(indexing=indexing).bind(old, new, slots)

    return on_touched_positions(fold, table, updates, indices, call.indexing)


def _widened(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    wide = call.accumulator
    return call.bind(table.astype(wide), updates.astype(wide), indices).astype(call.dtype)


def _negated(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    return call.replace(reduction=ADD).bind(table, -updates, indices)


def _apart_from_table(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    reduction = call.reduction
    empty = jnp.full_like(table, reduction.identity(table.dtype))
    totals = xla.scatter(empty, updates, indices, call.layout, call.indexing, reduction)
    # Without the barrier, XLA would fold the table back into the scatter.
    return reduction.join(table, jax.lax.optimization_barrier(totals))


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

    return jnp.where(last >= 0, on_bits(add, table, updates), table)


def _winners_only(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    unique = winners(indices, call.layout, call.indexing)
    return scatter(table, updates, unique, call.indexing.resolved(unique=True), UPDATE)
