"""Means, as sums and counts. No mean that the dtype can hold is lost to an overflowing sum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import exact_quotient
from jaxscatter._lowering import gates
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._meshes import sharded_like
from jaxscatter._primitives import scatter
from jaxscatter._primitives.duplicates import count, count_edges
from jaxscatter._primitives.edges import DIRECT, TABLE, Edges, operands_of, run, run_instead
from jaxscatter._program import Program, Write
from jaxscatter._reductions import ADD

_HEADROOM = 2.0**32  # more than there can be terms


def _shrunk(x: jax.Array) -> jax.Array:
    return x * np.array(1 / _HEADROOM, x.dtype)


def of_scatter(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    wide, indexing = call.accumulator, call.indexing
    total = call.replace(reduction=ADD).bind(table.astype(wide), updates.astype(wide), indices)
    counts = count(indices, call.layout, indexing, table) + int(call.include_self)

    def shrunk() -> jax.Array:
        edges = Edges.of(indices, call.layout, indexing)
        (new,) = edges.run(_shrunk, [(DIRECT, updates)], Write(table.shape, wide, ADD, TABLE))
        new = sharded_like(jax.typeof(total), new)
        return new + table.astype(wide) * (1 / _HEADROOM) if call.include_self else new

    return _divided(call, total, counts, shrunk)


def of_edges(call: Scatter, program: Program, *operands: jax.Array) -> list[jax.Array]:
    """For a program whose only write is a mean."""
    write = program.writes[0].replace(reduction=ADD, dtype=call.accumulator)
    (total,) = run(program.replace(writes=(write,)), operands)

    def body(*rows: jax.Array) -> list[jax.Array]:
        *indices, term = program.body(*rows)
        return [*indices, _shrunk(term)]

    def shrunk() -> jax.Array:
        return run_instead(program, body, operands_of(program, operands), [write])[0]

    counts = count_edges(Edges.of_program(program, operands), write.index or 0, total)
    return [_divided(call, total, counts, shrunk)]


def _divided(
    call: Scatter, total: jax.Array, counts: jax.Array, shrunk: Callable[[], jax.Array]
) -> jax.Array:
    """Where `total` is not finite, the terms are added again at a scale that cannot overflow."""

    def again(total: jax.Array) -> jax.Array:
        overflowed = ~jnp.isfinite(total) & (counts > 1)
        return jnp.where(overflowed, _grown(_quotient(shrunk(), counts)), _quotient(total, counts))

    if not call.total_may_overflow(total.dtype):
        return _quotient(total, counts).astype(call.dtype)
    if call.target.plain_graph:
        return again(total).astype(call.dtype)
    # The gate stands before the division, so that XLA can do both in place.
    needed = ~jnp.isfinite(total.sum())
    divisors = jnp.where(needed, 1, counts)
    return _quotient(gates.when(needed, again, total), divisors).astype(call.dtype)


def _quotient(total: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where(counts > 1, exact_quotient(total, counts), total)


def _grown(mean: jax.Array) -> jax.Array:
    """Rounding must not take the mean of finite values past the largest of all."""
    if jnp.iscomplexobj(mean):
        return jax.lax.complex(_grown(mean.real), _grown(mean.imag))
    largest = jnp.finfo(mean.dtype).max
    return jnp.where(jnp.isfinite(mean), jnp.clip(mean * _HEADROOM, -largest, largest), mean)


def of_integers(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    counts = count(indices, call.layout, call.indexing, table) + int(call.include_self)
    wide = np.dtype(np.int64 if jnp.issubdtype(call.dtype, np.signedinteger) else np.uint64)

    def divided_sum(part: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
        parts = part(table.astype(wide)), part(updates.astype(wide))
        total = scatter(*parts, indices, call.indexing, ADD)
        return jnp.divmod(total, jnp.maximum(counts, 1).astype(total.dtype))

    if call.dtype.itemsize < 8:
        return divided_sum(lambda x: x)[0].astype(call.dtype)
    # Long division on the sums of the two 32-bit halves, neither of which can overflow.
    high, high_rest = divided_sum(lambda x: jnp.right_shift(x, 32))
    low, low_rest = divided_sum(lambda x: (x & 0xFFFFFFFF).astype(np.uint64))
    rest = (high_rest.astype(np.uint64) << 32) + low_rest
    low += rest // jnp.maximum(counts, 1).astype(np.uint64)
    return high * 2**32 + low.astype(wide)
