"""An edge program as generated loops on the CPU.

A loop does every read and the body. `division` says whether it writes the tables too, or leaves a
block of rows at a time for the scatter kernels.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from jaxscatter._lowering.logs import Log
from jaxscatter._lowering.passes import strict
from jaxscatter._lowering.passes.short_tables import with_selects
from jaxscatter._lowering.target import Target
from jaxscatter._program import Body, Program
from jaxscatter._reductions import ADD, MAX, MIN

FEWEST_EDGES = 1 << 10  # below which a loop is not worth compiling. It must be at least a tile.
# For a body on so many edges: how many a block of its loop has, or why it has no loop.
OUTCOMES = Log[tuple[tuple[Body, int], int | str]]()


def why_not(program: Program, target: Target, operands: Sequence[Any]) -> str | None:
    if reason := _why_not(program, target, operands):
        OUTCOMES.add(((program.body, program.grid.edges), reason))
    return reason


def _why_not(program: Program, target: Target, operands: Sequence[Any]) -> str | None:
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

    program = with_selects(program)
    for x in translation.range_checks(program, ()):
        if not (
            x.indexing.check and strict.raises(x.indexing.check, x.values.dtype, target.can_raise)
        ):
            return "it must mark a bad index in its rows"
    return translation.why_not(program, operands)


def run(program: Program, target: Target, *operands: jax.Array) -> list[jax.Array]:
    results, block = traced(program, target, *operands)
    OUTCOMES.add(((program.body, program.grid.edges), block.edges))
    return results


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Block:
    edges: int


@partial(jax.jit, static_argnums=(0, 1))  # so that equal layers are traced and lowered once
def traced(
    program: Program, target: Target, *operands: jax.Array
) -> tuple[list[jax.Array], _Block]:
    """The results, and the shortest block of any of the loops."""
    from jaxscatter._lowering.backends import division, launches  # imports LLVM

    results: dict[int, jax.Array] = {}
    program, block = with_selects(program), program.grid.edges
    for writes in division.passes(program, target):
        own, used = program.only(writes)
        launch = launches.Launch(own, target, [operands[n] for n in used])
        results.update(zip(writes, launch.results(), strict=True))
        block = min(block, launch.loop.edges)
    return [results[n] for n in range(len(program.writes))], _Block(block)
