"""The JVP and the transpose of an edge program, which are edge programs too.

The JVP reads each tangent as its primal is read, and runs the JVP of the body. So it keeps nothing
but the operands, and a backward pass computes the rows again.

The transpose of a read is a write that adds, through the same index, and the reverse. Between them
stands the transpose of the body.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxscatter._dtypes import is_inexact, widen
from jaxscatter._meshes import sharded_like
from jaxscatter._primitives import ties
from jaxscatter._primitives.composition import accumulator, compose
from jaxscatter._primitives.duplicates import count_edges
from jaxscatter._primitives.edges import Edges, Operand, edge_p, operands_of, run_instead
from jaxscatter._primitives.tangents import is_zero, share, typeof, zero_tangent
from jaxscatter._program import Body, Program, Read, Write
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, MUL, UPDATE

_NOT_LINEAR = "This segment operation is not linear: use jax.vjp."


def jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, program: Program
) -> tuple[list[jax.Array], list[Any]]:
    writes = program.writes
    starts: list[Any] = program.starts(primals)
    start_dots: list[Any] = program.starts(tangents)
    if any(write.reduction in (MUL, UPDATE) for write in writes):  # these have rules of their own
        pair = tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(partial(compose, program), *pair)

    varied = [n for n in range(len(program.reads)) if not is_zero(tangents[n])]
    by_edges = _moved_by(program, varied)
    by_start = [n for n, dot in enumerate(start_dots) if dot is not None and not is_zero(dot)]
    extremes = [n for n in sorted({*by_edges, *by_start}) if writes[n].reduction in (MIN, MAX)]
    results, counts = ties.with_ties(program, primals, extremes)
    contests = {
        n: (lax.stop_gradient(results[n]), x) for n, x in zip(extremes, counts, strict=True)
    }

    dots = _from_edges(program, primals, tangents, varied, by_edges, contests) if by_edges else {}
    for number in by_start:
        dot = widen(start_dots[number])
        if number in contests:
            best, count = contests[number]
            wins = ties.matches(lax.stop_gradient(starts[number]), best)
            dot = share(
                jnp.where(wins & (writes[number].counts_start | (count == 0)), dot, 0.0), count
            )
        dots[number] = dot + dots[number].astype(dot.dtype) if number in dots else dot
    return results, [
        sharded_like(jax.typeof(x), dots[n].astype(x.dtype)) if n in dots else zero_tangent(x)
        for n, x in enumerate(results)
    ]


def _moved_by(program: Program, reads: Sequence[int]) -> list[int]:
    """The writes whose tangent is not known to be zero. A comparison passes none on."""
    floats = [n for n, x in enumerate(program.writes) if is_inexact(x.dtype) and reads]
    body, count = (
        program.body.returning([len(program.indices) + n for n in floats]),
        len(program.reads),
    )

    def slopes(*rows: jax.Array) -> list[jax.Array]:
        def written(*changed: jax.Array) -> list[jax.Array]:
            return body(
                *(dict(enumerate(rows[:count])) | dict(zip(reads, changed, strict=True))).values()
            )

        return jax.jvp(written, [rows[n] for n in reads], list(rows[count:]))[1]

    tangents = Body.trace(slopes, [*body.inputs, *(body.inputs[n] for n in reads)])
    return [
        n
        for place, n in enumerate(floats)
        if max(tangents.returning([place]).used_inputs, default=0) >= count
    ]


def _depends_on(program: Program, write: int, reads: Sequence[int]) -> bool:
    used = program.body.returning([len(program.indices) + write]).used_inputs
    return not set(reads).isdisjoint(used)


def _from_edges(
    program: Program,
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    varied: Sequence[int],
    numbers: Sequence[int],
    contests: dict[int, tuple[jax.Array, jax.Array]],
) -> dict[int, jax.Array]:
    """The tangents of some writes. That of an extreme is the mean of its winners' tangents."""
    count, own = len(program.indices), operands_of(program, primals)
    dots = [
        Operand(Read(own[n].read.index, own[n].read.axis), tangents[n], own[n].row) for n in varied
    ]
    contested = [n for n in numbers if n in contests]
    # With few edges, dividing at each of them spares a pass over the table.
    early = [n for n in contested if _has_few_edges(program, program.writes[n])]
    bests = [ties.read_back(program, n, contests[n][0]) for n in contested]
    counts = [ties.read_back(program, n, contests[n][1]) for n in early]
    counts = [x._replace(row=x.row.update(dtype=x.array.dtype)) for x in counts]

    def body(*rows: jax.Array) -> list[jax.Array]:
        rest = iter(rows[len(own) :])
        row_dots, best, tied = ({n: next(rest) for n in x} for x in (varied, contested, early))

        def written(*changed: jax.Array) -> Any:
            inputs = dict(enumerate(rows[: len(own)])) | dict(zip(varied, changed, strict=True))
            outputs = program.body(*inputs.values())
            return {n: outputs[count + n] for n in numbers}, outputs[:count]

        point = [rows[n] for n in varied]
        values, slopes, indices = jax.jvp(written, point, list(row_dots.values()), has_aux=True)
        for n in contested:
            won = ties.wins(program, n, lax.stop_gradient(values[n]), best[n])
            slopes[n] = lax.select(won, slopes[n], jnp.zeros_like(slopes[n]))
            slopes[n] = share(slopes[n], tied[n]) if n in tied else slopes[n]
        return [*indices, *(slopes[n] for n in numbers)]

    def linear(number: int) -> Write:
        write = program.writes[number].replace(fill=None, onto=False)
        wide = write.replace(dtype=accumulator(write, program.written_rows[number].dtype))
        if number in contests:
            return wide.replace(reduction=ADD)
        return wide if program.writes[number].onto else write

    totals = run_instead(program, body, [*own, *dots, *bests, *counts], list(map(linear, numbers)))
    return {
        n: share(total, contests[n][1]) if n in contested and n not in early else total
        for n, total in zip(numbers, totals, strict=True)
    }


def _has_few_edges(program: Program, write: Write) -> bool:
    if write.index is None or not program.is_static:
        return False
    return program.grid.edges <= 2 * math.prod(program.indices[write.index].sizes)


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Program) -> list[Any]:
    count, own = len(program.indices), operands_of(program, operands)
    linear = [n for n, x in enumerate(own) if ad.is_undefined_primal(x.array)]
    known = [n for n in range(len(own)) if n not in linear]
    given = {n: x for n, x in enumerate(cotangents) if not is_zero(x)}
    numbers = [n for n in given if _depends_on(program, n, linear)]
    if any(program.writes[n].reduction not in (None, ADD, MEAN) for n in numbers):
        raise TypeError(_NOT_LINEAR)

    def body(*rows: jax.Array) -> list[jax.Array]:
        def outputs(*unknown: jax.Array) -> list[jax.Array]:
            inputs = dict(zip([*linear, *known], [*unknown, *rows], strict=False))
            return program.body(*(inputs[n] for n in range(len(own))))

        def written(*unknown: jax.Array) -> list[jax.Array]:
            return [x for n, x in enumerate(outputs(*unknown), -count) if n in numbers]

        zeros = [jnp.zeros(own[n].row.shape, own[n].row.dtype) for n in linear]
        try:
            transposed = jax.linear_transpose(written, *zeros)(list(rows[len(known) :]))
        except (AssertionError, NotImplementedError) as error:  # how JAX's own rules refuse
            raise TypeError(_NOT_LINEAR) from error
        return [*outputs(*zeros)[:count], *transposed]

    results: list[Any] = [None] * len(own)
    if numbers:
        reads = [own[n] for n in known]
        reads += [
            ties.read_back(program, n, _per_edge(program, operands, n, given[n])) for n in numbers
        ]
        writes = [_adding(program, own[n]) for n in linear]
        for number, result in zip(linear, run_instead(program, body, reads, writes), strict=True):
            results[number] = sharded_like(own[number].array.aval, result)
    for number, start in enumerate(program.starts(operands)):
        if start is not None:
            wanted = ad.is_undefined_primal(start) and number in given
            results.append(
                sharded_like(start.aval, given[number].astype(start.aval.dtype)) if wanted else None
            )
    return results


def _per_edge(
    program: Program, operands: Sequence[Any], number: int, cotangent: jax.Array
) -> jax.Array:
    """The cotangent of a write, as each of its edges gets it."""
    write = program.writes[number]
    if write.reduction is not MEAN:
        return cotangent
    counts = count_edges(Edges.of_program(program, operands), write.index or 0, cotangent)
    return share(widen(cotangent), counts)


def _adding(program: Program, operand: Operand) -> Write:
    """The transpose of a read."""
    read, aval = operand.read, typeof(operand.array)
    spans = read.index is None and aval.shape == program.grid.around(operand.row.shape, read.axis)
    return Write(aval.shape, aval.dtype, None if spans else ADD, read.index, read.axis)


ad.primitive_jvps[edge_p] = jvp
ad.primitive_transposes[edge_p] = _transpose
