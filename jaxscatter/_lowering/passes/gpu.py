"""Scatters that spare a GPU's atomics: what `implementation="gpu"` adds to "xla".

An atomic operation queues behind the others at its address, and becomes a compare-and-swap loop
where the hardware lacks it. These only change speed, so each is a default only where it has been
measured to win.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._layout import Indexing
from jaxscatter._lowering.passes import keys
from jaxscatter._lowering.scatters import Rewrite, Scatter
from jaxscatter._positions import keep, ordinals, resolve
from jaxscatter._primitives.composition import Composition
from jaxscatter._primitives.definitions import full, gather, scatter
from jaxscatter._primitives.edges import run
from jaxscatter._primitives.ties import matches
from jaxscatter._program import Program
from jaxscatter._reductions import ADD, MIN

FEW_BINS = 32  # comparing each update with this many costs about as much as one atomic
COPIED_BYTES = 16 << 20  # a third of an H100's L2 cache, where its atomics are resolved
MOST_COPIES = 64
UPDATES_FOR_EACH_ENTRY = 4  # of a copy, below which filling and merging it would dominate
SAMPLES = 64  # finds a row with 5% of the updates 96 times in 100
NARROWEST_HOT_ROW = 16  # for comparing its index with the samples to be a small part of the work
_FEWEST_MEASURED, _MOST_BINS = 1 << 20, 256  # the values and bins of the cases that were timed


def by_default(call: Scatter) -> Rewrite | None:
    """Asks for these algorithms in a call that has left the choice open."""
    layout, indexing = call.layout, call.indexing
    is_open = indexing.implementation is None and not indexing.deterministic
    if not (is_open and call.target.on_one_gpu and call.dtype == np.float32 and layout.is_static):
        return None
    if math.prod(layout.values) < _FEWEST_MEASURED or not call.may_collide:
        return None
    is_histogram = (
        call.reduction is ADD and layout.row == 1 and math.prod(layout.table) <= _MOST_BINS
    )
    is_dense = (
        layout.row >= NARROWEST_HOT_ROW
        and layout.updates >= UPDATES_FOR_EACH_ENTRY * layout.positions
    )
    return _asked_for if is_histogram or (call.reduction is MIN and is_dense) else None


def _asked_for(call: Scatter, *arrays: jax.Array) -> jax.Array:
    return call.replace(indexing=call.indexing.replace(implementation="gpu")).bind(*arrays)


def choose(call: Scatter) -> Rewrite | None:
    """The rewrite for a plain scatter, if it has one."""
    layout = call.layout
    if call.indexing.implementation != "gpu":
        return None
    if not (call.may_collide and layout.is_static and call.reduction.merge):
        return None
    if keys.apply_to(call.reduction, call.dtype) and not call.touches_little:
        return keys.scatter
    if not layout.covers_table:
        return None
    row = layout.row
    if _copies(call) > 1:  # XLA would store the comparisons of whole rows
        return _compared if layout.positions <= FEW_BINS and row == 1 else _in_copies
    many = layout.updates >= UPDATES_FOR_EACH_ENTRY * SAMPLES * MOST_COPIES
    # A long sum is dealt out to slots anyway, which spreads its hot rows.
    return _hot_rows_apart if many and row >= NARROWEST_HOT_ROW and not call.is_long_sum else None


def tallies_only_winners(program: Program) -> bool:
    leader, *tallies = program.writes
    is_asked_for = program.elementwise and program.indices[0].indexing.implementation == "gpu"
    return is_asked_for and leader.index is not None and all(x.reduction is ADD for x in tallies)


def _plain(indexing: Indexing) -> Indexing:
    return indexing.resolved().replace(implementation="xla")


def _compared(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    """A reduction for each position, with no atomics at all."""
    layout, reduction = call.layout, call.reduction
    coordinates, _ = resolve(indices, layout.sizes, call.indexing)
    bins = np.indices(layout.sizes, coordinates.dtype).reshape(len(layout.sizes), -1).T
    hits = (lax.expand_dims(bins, range(1, indices.ndim)) == coordinates[None]).all(-1)
    chosen = jnp.where(hits, updates[None], reduction.identity(call.dtype))
    totals = reduction.join_all(chosen, [1 + axis for axis in layout.update_axes])
    totals = jnp.moveaxis(totals, 0, layout.outer).reshape(table.shape)
    return reduction.combine(table, totals)


def _copies(call: Scatter) -> int:
    layout = call.layout
    fitting = COPIED_BYTES // (math.prod(layout.table) * call.dtype.itemsize)
    return min(MOST_COPIES, fitting, layout.updates // (UPDATES_FOR_EACH_ENTRY * layout.positions))


def _merged_copies(
    call: Scatter, shape: tuple[int, ...], copies: int, updates: jax.Array, coordinates: jax.Array
) -> jax.Array:
    """Deals the updates out to copies of an empty table, so that neighbours never meet."""
    layout, reduction = call.layout, call.reduction
    dealt = (ordinals(layout) % copies).astype(coordinates.dtype)[..., None]
    rows = jnp.broadcast_shapes(dealt.shape[:-1], coordinates.shape[:-1])
    columns = [full((*rows, x.shape[-1]), x) for x in (dealt, coordinates)]
    shape = layout.with_middle(shape, (copies, *layout.middle(shape)))
    empty = full(shape, reduction.identity(call.dtype))
    folding = ADD if reduction.sums else reduction
    filled = scatter(empty, updates, jnp.concatenate(columns, -1), _plain(call.indexing), folding)
    return reduction.join_all(filled, [layout.outer])


def _in_copies(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    coordinates, _ = resolve(indices, call.layout.sizes, call.indexing)
    totals = _merged_copies(call, table.shape, _copies(call), updates, coordinates)
    return call.reduction.combine(table, totals)


def _hot_rows_apart(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """Copies only the rows that a sample of the indices finds. Each update is still read once."""
    layout, axis, plain = call.layout, call.layout.outer, _plain(call.indexing)
    coordinates, _ = resolve(indices, layout.sizes, call.indexing)
    rows = layout.with_middle(layout.indices, layout.middle(layout.values))
    flat = layout.with_middle(layout.indices, (layout.updates,))
    listed = full((*rows, len(layout.sizes)), coordinates).reshape((*flat, -1))
    stride = layout.updates // SAMPLES
    hot = lax.slice_in_dim(listed, 0, stride * SAMPLES, stride, axis)
    same = (lax.expand_dims(hot, [axis + 1]) == lax.expand_dims(listed, [axis])).all(-1)
    slots = jnp.where(same, lax.broadcasted_iota(listed.dtype, same.shape, axis), -1)
    slots = slots.max(axis).reshape(rows)

    shape = layout.with_middle(layout.table, (SAMPLES,))
    totals = _merged_copies(call, shape, MOST_COPIES, updates, slots[..., None])
    table = scatter(table, updates, keep(slots < 0, coordinates), plain, call.reduction)
    return scatter(table, totals, hot, plain, call.reduction)


def tallies_of_winners(program: Program, *operands: jax.Array) -> list[jax.Array]:
    """Only the winners reach a tally, where `ties.winners_apart` sends it a zero for each loser."""
    (leader, *tallies), (rival, *starts) = program.writes, program.starts(operands)
    index, composition = leader.index or 0, Composition(program, operands)
    indices, indexing = program.stored_indices(operands)[index], program.indexing(index)
    results, values = run(program, operands, [0]), composition.values(0)
    wins = matches(values, gather(results[0], indices, indexing, values.shape))
    winners = keep(wins, resolve(indices, program.indices[index].sizes, indexing)[0])
    for number, (write, start) in enumerate(zip(tallies, starts, strict=True), 1):
        assert write.reduction
        table = full(write.shape, write.reduction.identity(write.dtype))
        if start is not None and rival is not None:
            table = jnp.where(matches(rival, results[0]), start, table)
        payload = composition.values(number).astype(write.dtype)
        results.append(scatter(table, payload, winners, _plain(indexing), write.reduction))
    return results
