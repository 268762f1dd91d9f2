"""An elementwise program with one write, and its tallies, as one call of a CPU kernel."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxscatter._cpu.formats import MOST_RESULTS
from jaxscatter._dtypes import arithmetic_dtype, decode_fill, widen
from jaxscatter._lowering.backends import native
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._primitives.ties import matches
from jaxscatter._program import Body, Program
from jaxscatter._reductions import ADD, Reduction


def why_not(program: Program, operands: Sequence[jax.core.ShapedArray]) -> str | None:
    from jaxscatter._cpu import operations  # imports LLVM

    write, *tallies = program.writes
    first, term = program.indices[0].indexing, _term(program)
    modes = {(x.indexing.mode, x.indexing.wrap_negative) for x in program.indices}
    if program.is_empty:
        return "it is empty"
    if len(program.indices) > 1 and (
        len(modes) > 1 or any(len(x.sizes) > 1 for x in program.indices)
    ):
        return "a kernel takes several indices only in one mode, and not as tuples"
    if tallies and (len(program.writes) > MOST_RESULTS - 1 or first.check or write.index is None):
        return "a kernel keeps only a few tallies, beside a table, and with no check"
    if tallies and term.passed_through(0) is None and write.dtype != term.outputs[0].dtype:
        return "a kernel would find the winners before they are rounded"
    if write.index is None and write.reduction is not None:
        sums_row = program.grid.inner and write.shape == (*program.grid.shape[:-1], 1)
        if write.reduction is not ADD or write.onto or not sums_row:
            return "a kernel reduces values only by adding up their last axis"
    used = program.body.returning(
        range(len(program.indices), len(program.body.outputs))
    ).used_inputs
    reads = [(operands[n].dtype, row.dtype) for n, row in zip(used, term.inputs, strict=True)]
    writes = [(row.dtype, x.dtype) for row, x in zip(term.outputs, program.writes, strict=True)]
    return operations.why_not(term.jaxpr, reads + writes)


def _term(program: Program) -> Body:
    """The body without the indices."""
    body = program.body.flat.returning(range(len(program.indices), len(program.body.outputs)))
    return body.taking(body.used_inputs)


def run(
    program: Program, call: Scatter, operands: Sequence[jax.Array]
) -> tuple[list[jax.Array], jax.Array | None]:
    """The results and the report. `call` describes the first write."""
    write, count, term = program.writes[0], len(program.indices), _term(program)
    # A kernel divides its work by its first index, so that is the one that it writes through.
    order = sorted(range(count), key=lambda index: index != (write.index or 0))
    indices = [program.stored_indices(operands)[index] for index in order]
    further = tuple(program.indices[index].sizes[0] for index in order[1:])
    where = native.Where(indices, call.layout, call.indexing, further)
    used = program.body.returning(range(count, len(program.body.outputs))).used_inputs
    through = {None: None} | {index: place for place, index in enumerate(order)}
    arguments = [(through[program.reads[n].index], operands[n]) for n in used]
    if write.index is None:
        fill = decode_fill(write.fill, write.dtype)
        result, *report = native.gather(native.Step(term), arguments, where, write.shape, fill)
        return [result], next(iter(report), None)

    wide = call.accumulator
    dtypes = [wide, *(x.dtype for x in program.writes[1:])]
    reductions = tuple(x.reduction for x in program.writes if x.reduction)
    starts = [
        jnp.full((1,) * len(write.shape), reduction.identity(dtype)) if start is None else start
        for start, reduction, dtype in zip(
            program.starts(operands), reductions, dtypes, strict=True
        )
    ]
    if len(starts) == 1:
        step = native.Step(term, reductions[0])
        result, *report = native.scatter(step, starts[0], arguments, where, wide)
        return [result.astype(write.dtype)], next(iter(report), None)
    tables = list(zip(starts, dtypes, strict=True))
    sweep = partial(native.sweep, _KeepTallies(term, reductions), tables, arguments)
    return native.with_order_checked(sweep, where, wide), None


@dataclasses.dataclass(frozen=True)
class _KeepTallies:
    """The step of an extreme whose tallies start again whenever it is beaten."""

    term: Body
    reductions: tuple[Reduction, ...]

    def __call__(self, best: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        extreme, *reductions = self.reductions
        x, *payloads = native.evaluate(self.term, rest[len(reductions) :])
        old, x = widen(best), x.astype(arithmetic_dtype(best.dtype))
        new = extreme.combine(old, x)
        stays, wins, tallies = matches(old, new), matches(x, new), []
        for reduction, tally, payload in zip(reductions, rest, payloads, strict=False):
            nothing = jnp.asarray(reduction.identity(tally.dtype))
            own = lax.select(wins, payload.astype(tally.dtype), nothing)
            tallies.append(reduction.combine(lax.select(stays, tally, nothing), own))
        return [new.astype(best.dtype), *tallies]
