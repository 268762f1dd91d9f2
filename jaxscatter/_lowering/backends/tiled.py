"""An edge program as one generated loop on the CPU, beside the scatters of its writes.

The loop does every read, the body, and the writes that need no index. What goes through an index
it leaves in a block of rows, which a scatter then takes while they are still in the cache. So each
position's updates keep their order, whatever the number of threads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._layout import Shape
from jaxscatter._lowering.backends import blocks, native
from jaxscatter._lowering.logs import Log
from jaxscatter._lowering.passes import strict
from jaxscatter._lowering.target import Target
from jaxscatter._meshes import varying_alike
from jaxscatter._primitives.definitions import full, scatter
from jaxscatter._primitives.guards import Guard
from jaxscatter._program import Body, Program
from jaxscatter._reductions import ADD, MAX, MIN

FEWEST_EDGES = 1 << 10  # below which a loop is not worth compiling. It must be at least a tile.
# For a body on so many edges: how many a block of its loop has, or why it has no loop.
OUTCOMES = Log[tuple[tuple[Body, int], int | str]]()


def why_not(
    program: Program, target: Target, operands: Sequence[Any], can_raise: bool
) -> str | None:
    if reason := _why_not(program, target, operands, can_raise):
        OUTCOMES.add(((program.body, program.grid.edges), reason))
    return reason


def _why_not(
    program: Program, target: Target, operands: Sequence[Any], can_raise: bool
) -> str | None:
    if not target.has_kernels:
        return "no CPU kernel can run here"
    if program.budget is None or program.elementwise or len(program.grid.shape) != 1:
        return "it is not a chain of rows"
    if not program.is_static or program.is_empty or program.grid.edges < FEWEST_EDGES:
        return f"it has fewer than {FEWEST_EDGES:,} edges"
    if any(x.indexing.implementation in ("xla", "gpu") for x in program.indices):
        return "one of its calls asks for XLA"
    for write in program.writes:
        is_plain = write.reduction in (None, ADD, MIN, MAX) and not write.onto
        if write.among is not None or (write.index is None and not is_plain):
            return "a loop reduces all the edges only by a sum, a minimum or a maximum"

    from jaxscatter._lowering.backends import translation  # imports LLVM

    for x in translation.range_checks(program):
        if not (x.indexing.check and strict.raises(x.indexing.check, x.values.dtype, can_raise)):
            return "it must mark a bad index in its rows"
    return translation.why_not(program, operands)


def _starts(
    program: Program, target: Target, loop: Any, arguments: Sequence[Any], starts: Sequence[Any]
) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
    """Of the loop's results that outlast a block, and of the writes through an index."""
    earlier = [x for x in arguments if x is not None]

    def started(start: Any, shape: Shape, dtype: np.dtype) -> jax.Array:
        if start.shape == shape:
            return full(shape, start.astype(dtype))
        earlier.append(native.fresh_copy(jnp.array(start, ndmin=len(shape)), shape, dtype, earlier))
        return earlier[-1]

    kept, tables = (
        {n: started(x, loop.arrays[n].shape, x.dtype) for n, x in loop.starts.items()},
        {},
    )
    for number, start in enumerate(starts):
        write = program.writes[number]
        if write.index is not None and write.reduction:
            dtype = blocks.Result.of(program, number, target).dtype
            first = write.reduction.identity(dtype) if start is None else start
            tables[number] = started(first, write.shape, dtype)
    return kept, tables


def run(program: Program, target: Target, *operands: jax.Array) -> list[jax.Array]:
    from jaxscatter._cpu.tiles import plans
    from jaxscatter._lowering.backends.translation import Translation

    own = Translation(program, operands)
    loop, plan = own.loop, plans.plan(own.loop)
    OUTCOMES.add(((program.body, program.grid.edges), loop.edges))

    def like_operands(x: jax.Array) -> jax.Array:
        return varying_alike(x, *operands)[0]

    def scattered(number: int, table: jax.Array, found: Sequence[jax.Array]) -> jax.Array:
        write = program.writes[number]
        assert write.index is not None and write.reduction
        indexing = program.indexing(write.index).replace(order="any")
        values, indices = found[own.writes[number]], found[own.coordinates[write.index]]
        where = values.astype(table.dtype), indices, indexing
        return scatter(table, *where, write.reduction, include_self=write.counts_start)

    def turn(state: Any) -> Any:
        done, kept, tables = state
        first = jnp.minimum(done, loop.length - loop.edges)
        is_new = first + lax.iota(done.dtype, loop.edges) >= done
        inputs = [first, *(is_new if x is None else x for x in arguments)]
        found = native.launch(plan, [*inputs, *kept.values()], dict(enumerate(kept, len(inputs))))
        found = list(map(like_operands, found))
        for check, numbers in own.checks:
            guard = Guard([found[n] for n in numbers], check.sizes, (), check.indexing)
            strict.raise_if_bad(guard)
        tables = {number: scattered(number, table, found) for number, table in tables.items()}
        return done + loop.edges, {n: found[n] for n in kept}, tables

    # XLA would move a broadcast into the loop, and fill the whole array at each turn.
    arguments = lax.optimization_barrier(own.arguments)
    kept, tables = _starts(program, target, loop, arguments, program.starts(operands))
    state: Any = jnp.zeros((), np.int64), *jax.tree.map(like_operands, (kept, tables))
    _, kept, tables = lax.while_loop(lambda state: state[0] < loop.length, turn, state)
    results = (
        tables[number] if number in tables else loop.joined(n, kept[n])
        for number, n in enumerate(own.writes)
    )
    return [
        x.reshape(w.shape).astype(w.dtype) for x, w in zip(results, program.writes, strict=True)
    ]
