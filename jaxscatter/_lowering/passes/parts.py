"""Algorithms that sort, run on each device's part of the updates.

XLA gathers an array to sort along a sharded axis. It leaves a batch of sorts where it is.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxscatter._dtypes import widen
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering.passes import ordered
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._meshes import sharded_like, with_result_type
from jaxscatter._primitives.definitions import full, gather
from jaxscatter._primitives.product import Scaled, multiply, slopes_by_sorting, split

_MOST_GROWTH = 8  # of the partial tables over the updates


def guess_counts(layout: Layout, devices: int) -> list[int]:
    """How many parts to cut each update axis into, where XLA alone knows the sharding."""
    if not layout.is_static or devices * layout.positions > _MOST_GROWTH * layout.updates:
        devices = 1
    counts: list[int] = []
    for size in layout.middle(layout.values):
        counts.append(math.gcd(size, devices // math.prod(counts)) if devices > 1 else 1)
    return counts


def _cut(x: jax.Array, layout: Layout, counts: Sequence[int]) -> jax.Array:
    """Values or indices, with a first axis of parts."""
    start, stop = layout.update_axes.start, layout.update_axes.stop
    sizes = layout.middle(layout.values)
    x = full((*x.shape[:start], *sizes, *x.shape[stop:]), x)
    pairs = [n for size, count in zip(sizes, counts, strict=True) for n in (count, size // count)]
    x = x.reshape((*x.shape[:start], *pairs, *x.shape[stop:]))
    x = jnp.moveaxis(x, range(start, start + len(pairs), 2), range(len(counts)))
    return x.reshape((math.prod(counts), *x.shape[len(counts) :]))


def _uncut(x: jax.Array, layout: Layout, counts: Sequence[int]) -> jax.Array:
    places = range(layout.outer, layout.outer + 2 * len(counts), 2)
    x = jnp.moveaxis(x.reshape((*counts, *x.shape[1:])), range(len(counts)), places)
    return x.reshape(layout.values)


def in_fixed_order(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    counts = guess_counts(call.layout, call.target.devices)
    if math.prod(counts) == 1:
        return ordered.scatter(call, table, updates, indices)

    call = call.replace(indexing=call.indexing.replace(order="any"))

    def partial_table(updates: jax.Array, indices: jax.Array) -> jax.Array:
        layout = Layout.of(call.indexing, table.shape, updates.shape, indices.shape)
        start = full(table.shape, call.reduction.identity(table.dtype))
        return ordered.scatter(call.replace(layout=layout), start, updates, indices)

    partials = jax.vmap(partial_table)(*(_cut(x, call.layout, counts) for x in (updates, indices)))
    return call.reduction.join(table, call.reduction.join_all(partials))


def slopes(
    counts: Sequence[int],
    avals: Sequence[ShapedArray],
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    indexing: Indexing,
) -> list[jax.Array]:
    """The results of `slopes_p`, which have the types `avals`."""
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    without_old = with_result_type(
        list(avals), partial(_slopes_from_one, counts, layout, indexing.for_xla_to_partition())
    )
    results = without_old(updates, indices)
    old = split(widen(sharded_like(avals[2], gather(table, indices, indexing, layout.values))))
    return [*results[:2], *multiply(Scaled(*results[2:]), old)]


def _slopes_from_one(
    counts: Sequence[int],
    layout: Layout,
    indexing: Indexing,
    updates: jax.Array,
    indices: jax.Array,
) -> list[jax.Array]:
    """An update's slope is that within its part, times the other parts' products."""
    ones = full(layout.table, jnp.ones((), updates.dtype))
    cut = [_cut(x, layout, counts) for x in (updates, indices)]
    results = jax.vmap(lambda part, at: slopes_by_sorting(ones, part, at, indexing=indexing))(*cut)
    own, within = Scaled(*results[:2]), Scaled(*results[2:])

    def and_one_more(_: int, others: Scaled) -> Scaled:
        return Scaled(*(jnp.roll(x, 1, 0) for x in multiply(others, own)))

    nothing = Scaled(jnp.ones_like(own.mantissa), jnp.zeros_like(own.exponent))
    others = lax.fori_loop(1, math.prod(counts), and_one_more, nothing)
    read = jax.vmap(lambda x, at: gather(x, at, indexing, within.mantissa.shape[1:]))
    across = multiply(within, Scaled(*(read(x, cut[1]) for x in others)))
    first = lax.broadcasted_iota(int, own.mantissa.shape, 0) == 0
    along_table = (jnp.where(first, x, 0).sum(0, x.dtype) for x in multiply(others, own))
    return [*along_table, *(_uncut(x, layout, counts) for x in across)]
