"""Sums and products in an order that depends on the indices alone.

The updates are sorted by position and cut into blocks. Where a run of one position ends, its part
of that block is added up and written, so no two writes meet. A run that goes on past its block
leaves one partial sum to the next level, which does the same with those. The sum is a tree, so it
does not stall, and XLA reads the updates in place.
"""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter import _primitives
from jaxscatter._layout import Layout
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._positions import keep
from jaxscatter._primitives.composition import Composition
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import Runs
from jaxscatter._primitives.product import running_products
from jaxscatter._program import Program
from jaxscatter._reductions import MUL, UPDATE

BLOCK = 8

# Gives the values at some ordinals, and zero at -1. Those lie along one update axis.
Reader = Callable[[jax.Array], jax.Array]


def scatter(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    if call.reduction.sums and call.layout.is_static:
        return add(call, table, partial(read, call, updates), indices)
    runs = Runs.of(indices, call.layout, call.indexing)
    if call.reduction is MUL:
        totals, reduction = running_products(table, updates, runs), UPDATE
    else:
        reduction = call.reduction
        totals = runs.scan(jnp.add, runs.sort(updates), reduction.identity(call.dtype))
    return _primitives.scatter(table, totals, runs.end_coordinates, runs.indexing, reduction)


def of_edges(call: Scatter, program: Program, *operands: jax.Array) -> list[jax.Array]:
    """The sum of an elementwise program. Its terms are evaluated where they are added."""
    layout, zero = call.layout, np.zeros((), call.accumulator)
    write = program.writes[0].replace(dtype=zero.dtype)

    def at(ordinals: jax.Array, x: jax.Array) -> jax.Array:
        if x.ndim > len(layout.values):  # tuples of coordinates
            return jnp.stack([at(ordinals, column) for column in jnp.unstack(x, axis=-1)], -1)
        return read(
            call, full(layout.with_middle(x.shape, layout.middle(layout.values)), x), ordinals
        )

    def reader(ordinals: jax.Array) -> jax.Array:
        pairs = zip(program.reads, operands, strict=False)
        picked = [at(ordinals, x) if own.index is None else x for own, x in pairs]
        shape = layout.with_middle(layout.values, layout.middle(ordinals.shape))
        part = program.replace(grid=dataclasses.replace(program.grid, shape=shape), writes=(write,))
        return jnp.where(
            ordinals >= 0, Composition(part, picked).values(0).astype(zero.dtype), zero
        )

    (start,) = program.starts(operands)
    table = full(layout.table, zero) if start is None else start.astype(zero.dtype)
    indices = program.stored_indices(operands)[write.index or 0]
    return [add(call, table, reader, indices).astype(call.dtype)]


def read(call: Scatter, values: jax.Array, ordinals: jax.Array) -> jax.Array:
    """The entries of `values` at `ordinals`, which count along all of its update axes."""
    layout: Layout = call.layout
    lanes = jnp.broadcast_shapes(*(layout.with_middle(x.shape, (1,)) for x in (values, ordinals)))
    values = jnp.broadcast_to(values, layout.with_middle(lanes, layout.middle(values.shape)))
    flat = values.reshape(layout.with_middle(lanes, (-1,)))
    shape = layout.with_middle(lanes, layout.middle(ordinals.shape))
    return _primitives.gather(flat, ordinals[..., None], call.indexing.resolved(), shape)


def add(call: Scatter, table: jax.Array, reader: Reader, indices: jax.Array) -> jax.Array:
    """Adds or subtracts the values that `reader` gives."""
    runs, axis = Runs.of(indices, call.layout, call.indexing), call.layout.outer
    while True:
        total = partial(_sum_in_block, runs, reader, axis)
        table = _primitives.scatter(
            table, total(1), runs.end_coordinates, runs.indexing, call.reduction
        )
        if runs.order.shape[axis] <= BLOCK:
            return table
        unfinished = _last_of_each(keep(~runs.ends, runs.coordinates), BLOCK, axis)
        runs, reader = runs.with_sorted(unfinished), partial(read, call, total(BLOCK))


def _last_of_each(x: jax.Array, stride: int, axis: int) -> jax.Array:
    return lax.slice_in_dim(x, stride - 1, None, stride, axis)


def _sum_in_block(runs: Runs, reader: Reader, axis: int, stride: int) -> jax.Array:
    """At every `stride`-th place, the sum of its run from the start of its block."""
    length = runs.order.shape[axis]
    joined = ~runs.starts & (lax.broadcasted_iota(int, runs.order.shape, axis) % BLOCK > 0)
    wanted, terms = runs.in_range, []
    for back in range(min(BLOCK, length)):
        ordinals = jnp.where(wanted, _delayed(runs.order, back, axis), -1)
        terms.append(reader(_last_of_each(ordinals, stride, axis)))
        wanted &= _delayed(joined, back, axis)
    return reduce(lax.add, terms[::-1])


def _delayed(x: jax.Array, places: int, axis: int) -> jax.Array:
    widths = [(places, -places, 0) if own == axis else (0, 0, 0) for own in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
