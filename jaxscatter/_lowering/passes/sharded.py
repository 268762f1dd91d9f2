"""Gathers and scatters on an explicit mesh: the same call on each shard, and collectives around it.

| Split along           | A scatter                          | A gather                           |
| lanes                 | is local                           | is local                           |
| update axes           | fills partial tables, then merges  | is local                           |
| indexed axes          | applies the updates that it owns   | reads what it owns, then adds up   |
| both, by a mesh axis  | passes the smaller side round a ring, so that neither is ever whole     |
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxscatter import _primitives
from jaxscatter._dtypes import decode_fill, on_bits
from jaxscatter._layout import Indexing, Shape, Side
from jaxscatter._lowering.passes import parts, rewrites
from jaxscatter._lowering.placement import Placement
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._meshes import Names, shard_count
from jaxscatter._positions import resolve
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.product import slopes_p
from jaxscatter._reductions import ADD, neutral


def gather(
    place: Placement,
    table: jax.Array,
    indices: jax.Array,
    *,
    indexing: Indexing,
    shape: Shape,
    fill: bytes | None,
) -> jax.Array:
    local = place.local("values", shape)

    def read(table: jax.Array, indices: jax.Array) -> list[jax.Array]:
        if not place.names("table"):
            return [_primitives.gather(table, indices, indexing, local, fill)]

        def meet(table: jax.Array, values: jax.Array, own: jax.Array) -> Any:
            found = _primitives.gather(table, own, indexing.resolved(), local)
            return table, on_bits(lax.add, values, found)

        coordinates, in_range = resolve(indices, place.layout.sizes, indexing)
        _, values = _meet_all(place, meet, table, jnp.zeros(local, table.dtype), coordinates)
        if owners := _only(place, "table", "values"):
            values = on_bits(partial(lax.psum, axis_name=owners), values)
        return [jnp.where(in_range, values, decode_fill(fill, table.dtype))]

    return place.on_shards(read, (table, indices), place.along("values", shape))[0]


def scatter(place: Placement, call: Scatter, *arrays: jax.Array) -> jax.Array:
    table, updates, indices = arrays = tuple(place.put(*arrays))
    along = place.along("table", table.shape)
    if not place.names("table", "values"):
        return place.on_shards(lambda *own: [call.bind(*own)], arrays, along)[0]
    if place.names("values") and (rewrite := rewrites.choose_mergeable(call)):
        return rewrite(call, table, updates, indices)

    sharers, reduction = _only(place, "values", "table"), call.reduction
    indexing = call.indexing
    if place.names("table"):
        indexing = indexing.resolved(unique=indexing.unique)
    fold = call.replace(indexing=indexing).bind

    def meet(table: jax.Array, updates: jax.Array, own: jax.Array) -> Any:
        if call.is_long_sum and place.ring:  # each turn alone may look short
            empty = full(table.shape, neutral(ADD, table.dtype))
            return table + lax.optimization_barrier(fold(empty, updates, own)), updates
        return fold(table, updates, own), updates

    def write(table: jax.Array, updates: jax.Array, indices: jax.Array) -> list[jax.Array]:
        table = full(table.shape, reduction.identity(table.dtype)) if sharers else table
        if place.names("table"):
            coordinates, _ = resolve(indices, place.layout.sizes, call.indexing)
            table, _ = _meet_all(place, meet, table, updates, coordinates)
        else:
            table, _ = meet(table, updates, indices)
        return [table[None] if sharers else table]

    if not sharers:
        return place.on_shards(write, arrays, along)[0]
    (partials,) = place.on_shards(write, arrays, [sharers, *along])
    return reduction.join(table, reduction.join_all(partials))


def slopes(
    place: Placement, avals: Sequence[Any], indexing: Indexing, *arrays: Any
) -> list[jax.Array]:
    if place.names("table", "values"):
        counts = [shard_count(place.mesh, names) for names in place.middles["values"]]
        table, updates, indices = place.put(*arrays)
        return parts.slopes(counts, avals, table, updates, indices, indexing)
    sides: tuple[Side, ...] = ("table", "table", "values", "values")
    results = (place.along(side, place.layout.shape(side)) for side in sides)
    return place.on_shards(partial(slopes_p.bind, indexing=indexing), arrays, *results)


def _only(place: Placement, side: Side, other: Side) -> Names:
    return tuple(name for name in place.names(side) if name not in place.names(other))


def _meet_all(
    place: Placement,
    meet: Callable[[jax.Array, jax.Array, jax.Array], Any],
    table: jax.Array,
    values: jax.Array,
    coordinates: jax.Array,
) -> Any:
    """Updates shards of the table and the values with `meet`, for each pair that has to meet.

    `meet` also takes the values' coordinates within that shard of the table.
    """
    layout = place.layout
    corner = jnp.stack(
        [
            jnp.asarray(lax.axis_index(names) if names else 0, coordinates.dtype)
            * jnp.asarray(size, coordinates.dtype)
            for names, size in zip(place.middles["table"], layout.middle(table.shape), strict=True)
        ]
    )
    ring = place.ring
    length = shard_count(place.mesh, ring)
    onward = [(n, (n + 1) % length) for n in range(length)]
    table_moves = math.prod(table.shape) <= math.prod(values.shape)

    def step(_: Any, state: Any) -> Any:
        (table, corner), (values, coordinates) = state
        own = coordinates - lax.expand_dims(corner, range(coordinates.ndim - 1))
        table, values = meet(table, values, own)
        state = [(table, corner), (values, coordinates)]
        if ring:
            state[not table_moves] = lax.ppermute(state[not table_moves], ring, onward)
        return state

    state = [(table, corner), (values, coordinates)]
    state = lax.fori_loop(0, length, step, state) if ring else step(0, state)
    return state[0][0], state[1][0]
