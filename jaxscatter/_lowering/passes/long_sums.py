"""Float32 sums that stay accurate however many updates land on one position.

Each of `_samples`' samples gets a partial sum. A kernel, which adds in order, *spills* the sampled
position's total so far. XLA, which adds in any order, has the updates *dealt* out among the samples
of their position. Either way, a smaller scatter then adds the partial sums to the table.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._lowering.scatters import Scatter, most_at_one_position
from jaxscatter._positions import keep, ordinals, resolve
from jaxscatter._primitives.definitions import full, gather, scatter
from jaxscatter._primitives.duplicates import SORT_COST, count, last_at_each_position, last_writer
from jaxscatter._reductions import ADD, neutral
from jaxscatter._samples import (
    BLOCK,
    LONGEST_PLAIN_SUM,
    partial_sums_shape,
    place_in_block,
    scrambled,
)

_SMALLEST_SHARE = 4  # a table is copied only if the updates are this many times larger


def dealt(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    """An update whose position has no sample goes straight to the table."""
    layout, axis = call.layout, call.layout.outer
    # Dealing spares the atomics at a hot position too, so it needs none of the "gpu" algorithms.
    indexing = call.indexing.replace(implementation="xla")
    slots, leaders, at = _slots(indices, layout, indexing)
    coordinates, _ = resolve(indices, layout.sizes, indexing)
    sums = full(partial_sums_shape(layout), neutral(ADD, call.dtype))
    short = indexing.resolved().replace(most_at_one_position=LONGEST_PLAIN_SUM)
    fold = call.replace(indexing=short).bind
    if _extends_table(call):  # one scatter, into which XLA can fuse whatever makes the updates
        length = layout.positions
        slots = slots.astype(position_dtype(length + sums.shape[axis]))[..., None]
        places = jnp.where(slots < 0, coordinates.astype(slots.dtype), slots + length)
        both = fold(lax.concatenate([table, sums], axis), updates, places)
        table, sums = jnp.split(both, [length], axis)
    else:
        table = fold(table, updates, keep(slots < 0, coordinates))
        sums = fold(sums, updates, slots[..., None])

    # Each position's partial sums are joined in its leader's place, so one plain scatter remains.
    most = -(-most_at_one_position(layout, indexing) // BLOCK)
    wide = np.promote_types(call.dtype, np.float64) if call.target.has_float64 else call.dtype
    joining, empty = short.replace(most_at_one_position=most), full(sums.shape, neutral(ADD, wide))
    totals = scatter(empty, sums.astype(wide), leaders, joining, ADD).astype(call.dtype)
    return scatter(table, totals, at, short, ADD)


def summed_apart(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """Gathers each position's sum in the place of its last update, so one plain scatter remains."""
    layout, indexing = call.layout, call.indexing
    slots = last_writer(indices, layout, indexing)[..., None]
    sums = full(layout.with_middle(layout.values, (layout.updates,)), neutral(ADD, call.dtype))
    sums = scatter(sums, updates, slots, indexing.resolved(), ADD).reshape(layout.values)
    return scatter(table, sums, indices, indexing.replace(most_at_one_position=1), ADD)


def _sampled(indices: jax.Array, layout: Layout, indexing: Indexing) -> jax.Array:
    """The samples' resolved indices."""
    blocks = layout.middle(partial_sums_shape(layout))
    numbers = lax.iota(position_dtype(layout.updates), *blocks)
    chosen = numbers * BLOCK + place_in_block(numbers.astype(np.uint32)).astype(numbers.dtype)
    chosen = chosen.reshape(layout.with_middle((1,) * len(layout.values), blocks))
    rest = chosen
    places: list[jax.Array] = []
    for length in layout.middle(layout.values)[:0:-1]:
        rest, place = jnp.divmod(rest, jnp.asarray(length, rest.dtype))
        places.insert(0, place)
    # Clipping reads the one entry of an axis along which the indices do not vary.
    reading = indexing.resolved().replace(inner=layout.inner + 1, mode="clip")
    shape = (*layout.with_middle(layout.indices, blocks), len(layout.sizes))
    found = gather(indices, jnp.stack([rest, *places], -1)[..., None, :], reading, shape)
    exists = chosen < jnp.asarray(layout.updates, chosen.dtype)
    return keep(exists, resolve(found, layout.sizes, indexing)[0])


def _extends_table(call: Scatter) -> bool:
    layout = call.layout
    simple = layout.is_static and layout.covers_table and len(layout.sizes) == 1
    return (
        simple
        and call.target.devices == 1
        and _SMALLEST_SHARE * math.prod(layout.table) <= math.prod(layout.values)
    )


def _slots(indices: jax.Array, layout: Layout, indexing: Indexing) -> tuple[jax.Array, ...]:
    """Each update's partial sum or -1, each partial sum's leader, and each sample's index."""
    layout, axis, plain = layout.per_index(), layout.outer, indexing.resolved()
    at = samples = _sampled(indices, layout, indexing)
    if layout.is_static and layout.positions > SORT_COST * layout.updates:
        # In a vast table, a position goes by the ordinal of its last update.
        indices, indexing = last_writer(indices, layout, indexing)[..., None], plain
        table = layout.with_middle(layout.values, (layout.updates,))
        layout = dataclasses.replace(layout, table=table, indices=layout.values)
        samples = _sampled(indices, layout, indexing)

    def read(table: jax.Array, where: jax.Array, shape: Shape, how: Indexing = plain) -> Any:
        return gather(table, where, how, shape, np.array(-1, table.dtype).tobytes())

    # A position's last sample leads it. Sorted by leader, a position's slots lie side by side.
    shape = partial_sums_shape(layout)
    leaders = last_at_each_position(samples, Layout.of(plain, layout.table, shape, at.shape), plain)
    owners = lax.sort(read(leaders, samples, shape), axis, is_stable=False)[..., None]
    by_leader = Layout.of(plain, shape, shape, owners.shape)
    last, counts = (find(owners, by_leader, plain) for find in (last_at_each_position, count))

    leader = read(leaders, indices, layout.values, indexing)[..., None]
    choices = jnp.maximum(read(counts, leader, layout.values), 1)
    lot = (scrambled(ordinals(layout).astype(np.uint32)) >> 1).astype(choices.dtype)
    return read(last, leader, layout.values) - lot % choices, owners, at
