"""Checks that an edge program is well formed, and fits its operands."""

from collections.abc import Sequence
from typing import Any

from jaxscatter._dtypes import kind
from jaxscatter._layout import Shape
from jaxscatter._program.program import Program, Read, Write
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, SUB


def verify(program: Program, operands: Sequence[Any]) -> None:
    body, count = program.body, len(program.indices)
    _require(len(operands) == len(program.accesses), "needs an operand for each read and start")
    _require(len(body.inputs) == len(program.reads), "needs a body that takes each read")
    _require(len(program.written_rows) == len(program.writes), "needs a row for each write")
    _require(program.elementwise or not program.grid.inner, "has both inner lanes and rows")
    if program.elementwise:
        term = body.returning(range(count, len(body.outputs)))
        rows = [*term.outputs, *(term.inputs[n] for n in term.used_inputs)]
        _require(count > 0 and not any(x.shape for x in rows), "is not elementwise")
    for number, (index, row) in enumerate(zip(program.indices, body.outputs, strict=False)):
        is_tuples = kind(row.dtype) == "integer" and row.shape[-1:] == (len(index.sizes),)
        _require(is_tuples, f"needs integers with {len(index.sizes)} coordinates as index {number}")
        through = (program.reads[n].index for n in body.returning([number]).used_inputs)
        _require(all(x is None or x < number for x in through), "has indices out of order")
        is_stored = body.passed_through(number) is not None and row.ndim == 1
        _require(is_stored or not program.elementwise, "is elementwise, but computes an index")
    for read, operand, row in zip(program.reads, operands, body.inputs, strict=False):
        _check_shape(program, read, operand.shape, row.shape)
    each = zip(program.writes, program.starts(operands), body.outputs[count:], strict=True)
    for write, start, row in each:
        _check_shape(program, write, write.shape, row.shape)
        _require(start is None or start.shape == write.shape, "has a start unlike its result")
        _check_reduction(program, write, row.shape)


def _check_shape(program: Program, access: Read | Write, shape: Shape, row: Shape) -> None:
    grid, labels = program.grid.shape, program.labels(access, len(shape))
    sizes = dict(zip(labels, shape, strict=False))
    if access.index is None:
        own = tuple(size for label, size in zip(labels, shape, strict=False) if label is None)
        fits = own == row and all(sizes.get(n) in (1, size) for n, size in enumerate(grid))
    else:
        indexed = enumerate(program.indices[access.index].sizes)
        fits = all(sizes.get((access.index, n)) == size for n, size in indexed)
        fits = fits and all(size <= sizes[n] for n, size in enumerate(grid) if n in sizes)
    _require(fits, f"with the grid {grid} cannot have rows {row} in an array of shape {shape}")


def _check_reduction(program: Program, write: Write, row: Shape) -> None:
    if write.reduction is None:
        spans = write.index is None and write.shape == program.grid.around(row, write.axis)
        _require(spans and not write.onto, "has a write that needs a reduction")
    elif write.reduction is MEAN:
        is_plain = program.elementwise and write.index is not None and not write.onto
        _require(is_plain, "takes a mean only of numbers, into a new table")
    else:
        merges = write.index is not None or write.reduction.merge or write.reduction.rounds
        _require(write.reduction is not SUB and bool(merges), f"cannot {write.reduction} there")
    if write.among is not None:
        leader = program.writes[write.among]
        follows = leader.reduction in (MIN, MAX) and leader.among is None
        follows &= (leader.index, leader.shape) == (write.index, write.shape)
        is_tally = kind(write.dtype) == "integer" and write.reduction in (ADD, MIN, MAX)
        _require(follows and is_tally, "can reduce only integers among the winners of an extreme")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise TypeError(f"This edge program {otherwise}.")
