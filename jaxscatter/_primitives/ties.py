"""The edges that win a minimum or a maximum."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing, Layout
from jaxscatter._meshes import sharded_like
from jaxscatter._positions import ordinals
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.edges import DIRECT, Edges, Operand, operands_of, run, run_instead
from jaxscatter._program import Program, Read, Write
from jaxscatter._reductions import ADD, MIN, Reduction


def matches(candidate: jax.Array, best: jax.Array) -> jax.Array:
    """Whether `candidate` won the minimum or maximum `best`. NaN always wins."""
    return lax.eq(candidate, best) | lax.ne(candidate, candidate)


def if_winner(candidate: jax.Array, best: jax.Array, payload: jax.Array) -> jax.Array:
    return lax.select(matches(candidate, best), payload, jnp.zeros_like(payload))


def read_back(program: Program, number: int, x: jax.Array) -> Operand:
    """Reads an array like the result of a write, where each edge wrote to it."""
    write = program.writes[number]
    return Operand(Read(write.index, write.axis), x, program.written_rows[number])


def wins(program: Program, number: int, row: jax.Array, best: jax.Array) -> jax.Array:
    """In a body: whether `row` gave the result of a write, which was rounded to its dtype."""
    if program.body.passed_through(len(program.indices) + number) is None:
        row = row.astype(program.writes[number].dtype).astype(row.dtype)
    return matches(row, best)


def with_ties(
    program: Program, operands: Sequence[jax.Array], extremes: Sequence[int]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results, and for each of `extremes` how many of the values that took part equal it."""
    if not extremes:
        return run(program, operands), []
    dtype, count = position_dtype(program.grid.edges), len(program.writes)
    ties = []
    for number in extremes:
        leader = program.writes[number]
        onto = leader.onto and leader.counts_start
        ties.append(leader.replace(dtype=dtype, reduction=ADD, onto=onto, among=number))

    def body(*rows: jax.Array) -> list[jax.Array]:
        ones = (jnp.ones(program.written_rows[number].shape, dtype) for number in extremes)
        return [*program.body(*rows), *ones]

    starts = [
        *operands[len(program.reads) :],
        *(full(x.shape, dtype.type(1)) for x in ties if x.onto),
    ]
    writes = [*program.writes, *ties]
    results = run_instead(program, body, operands_of(program, operands), writes, starts)
    return results[:count], results[count:]


def first_winner(
    reduction: Reduction, values: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing
) -> jax.Array:
    """The ordinal of the first value with each position's minimum or maximum, or -1."""
    places = ordinals(layout)
    best = Write(layout.table, values.dtype, reduction, index=0)
    first = best.replace(dtype=places.dtype, reduction=MIN, among=0)
    arguments = [(DIRECT, lax.stop_gradient(values)), (DIRECT, places)]
    _, found = Edges.of(indices, layout, indexing).run(lambda *pair: pair, arguments, best, first)
    return jnp.where(found == MIN.identity(found.dtype), -1, found)


def winners_apart(program: Program, *operands: jax.Array) -> list[jax.Array]:
    """Finds the extremes first, and then goes over the edges again for the writes among them."""
    writes, count, starts = program.writes, len(program.indices), program.starts(operands)
    leaders = {n: write.among for n, write in enumerate(writes) if write.among is not None}
    plain = program.leaders
    results = dict(zip(plain, run(program, operands, plain), strict=True))

    def nothing(number: int) -> np.ndarray:
        return writes[number].reduction.identity(writes[number].dtype)  # type: ignore[union-attr]

    def body(*rows: jax.Array) -> list[jax.Array]:
        outputs, bests = program.body(*rows[: len(program.reads)]), rows[len(program.reads) :]
        kept = (
            jnp.where(
                wins(program, leader, outputs[count + leader], best), outputs[count + n], nothing(n)
            )
            for (n, leader), best in zip(leaders.items(), bests, strict=True)
        )
        return [*outputs[:count], *kept]

    reads = operands_of(program, operands)
    reads += [read_back(program, leader, results[leader]) for leader in leaders.values()]
    later = [writes[n].replace(among=None, onto=False) for n in leaders]
    found = run_instead(program.with_indexing(check=None), body, reads, later)
    for (number, leader), result in zip(leaders.items(), found, strict=True):
        own, rival, reduction = starts[number], starts[leader], writes[number].reduction
        if own is not None and rival is not None and reduction:
            own = jnp.where(matches(rival, results[leader]), own, nothing(number))
            result = reduction.combine(sharded_like(jax.typeof(result), own), result)
        results[number] = result
    return [results[number] for number in range(len(writes))]
