"""Emits the function that runs one task of a `Loop`."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var
from llvmlite import ir

from jaxscatter import _jaxprs
from jaxscatter._cpu.arithmetic import INT32, POINTER, WORD
from jaxscatter._cpu.codegen import ENTRY
from jaxscatter._cpu.formats import BUFFER, SLAB
from jaxscatter._cpu.tiles import folds, transfers
from jaxscatter._cpu.tiles.emitter import (
    LANES,
    Emitter,
    Place,
    Row,
    Word,
    spread,
    strides,
    word,
)
from jaxscatter._cpu.tiles.loop import Direct, Loop, Products, Shared, Table
from jaxscatter._cpu.tiles.steps import Steps
from jaxscatter._dtypes import decode_fill
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._layout import Shape
from jaxscatter._program.body import bytes_of

_DEEPEST = 40  # deferred equations, each of which takes a few frames of Python's stack
FIRST_BUFFER = SLAB.task + 1  # in the slab: the scratch memory, the first edge, and the arrays


def emit(loop: Loop, accumulators: int) -> tuple[str, int]:
    """The module, and the bytes of scratch memory that it needs."""
    module = ir.Module()
    count = 2 + len(loop.operands) + len(loop.results)
    task = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD, *[POINTER] * count]), "task")
    number, scratch, first, *arrays = task.args
    scratch.add_attribute("noalias")
    task.attributes.add("nounwind")
    builder = ir.IRBuilder(task.append_basic_block())
    builder.branch(start := task.append_basic_block())
    builder.position_at_end(start)
    emitter = Emitter(builder, scratch, accumulators)
    _task(emitter, loop, number, builder.load(first, typ=WORD), arrays)
    builder.ret_void()

    entry = ir.Function(module, ir.FunctionType(WORD, [POINTER]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())

    def read(number: int, type_: ir.Type) -> ir.Value:
        return builder.load(
            builder.gep(entry.args[0], [WORD(number)], source_etype=WORD), typ=type_
        )

    buffers = (read(FIRST_BUFFER + n * len(BUFFER) + BUFFER.address, POINTER) for n in range(count))
    builder.call(task, [read(SLAB.task, WORD), *buffers])
    builder.ret(WORD(0))
    return str(module), emitter.scratch_bytes


def _task(emit: Emitter, loop: Loop, number: ir.Value, first: ir.Value, arrays: list[Any]) -> None:
    builder, operands = emit.builder, arrays[: len(loop.operands)]
    results = [
        address
        if isinstance(result, Direct)
        else emit.moved(address, number, bytes_of(x) // loop.tasks)
        for result, x, address in zip(
            loop.results, loop.arrays, arrays[len(operands) :], strict=True
        )
    ]
    is_last = builder.icmp_unsigned("==", number, WORD(loop.tasks - 1))
    rest = loop.edges - (loop.tasks - 1) * loop.task_edges
    tiles = builder.select(is_last, WORD(rest // LANES), WORD(loop.task_edges // LANES))
    with emit.loop(tiles) as tile:
        edge = emit.sum([number, tile], [loop.task_edges, LANES])
        following = emit.sum([edge], [1], LANES)
        is_inside = builder.icmp_unsigned("<", word(following), WORD(loop.edges))
        following = builder.select(is_inside, word(following), word(edge))
        ahead = _Tile(emit, loop.looking_ahead(), operands, following, first).positions()
        _Tile(emit, loop, operands, edge, first).run(results, ahead)


class _Tile:
    """Runs each equation when a result first needs it, and frees each row after its last use."""

    def __init__(self, emit: Emitter, loop: Loop, operands: Sequence[Any], edge: Any, first: Any):
        self.emit, self.loop, self.edge, self.first = emit, loop, edge, first
        jaxpr = loop.jaxpr
        self.operands = dict(
            zip(jaxpr.invars, zip(loop.operands, operands, strict=True), strict=True)
        )
        self.rows: dict[Var, Row] = {}
        self.depths: dict[Var, int] = {}  # of the equations that each computed row defers
        self.ahead: dict[int, Row] = {}
        uses = [x for step in jaxpr.eqns for x in step.invars]
        uses += [jaxpr.outvars[x.position] for x in loop.operands if isinstance(x, Table)]
        uses += jaxpr.outvars[loop.positions :]
        self.uses = collections.Counter(x for x in uses if isinstance(x, Var))

    def positions(self) -> dict[int, Row]:
        """Those that are variables, by their numbers. Each is too small to take scratch memory."""
        found = {}
        for number, atom in enumerate(self.loop.jaxpr.outvars):
            if isinstance(atom, Var):
                self._compute([atom])
                found[number] = self.emit.stored(self._take(atom))
        return found

    def run(self, addresses: Sequence[ir.Value], ahead: dict[int, Row]) -> None:
        """`ahead` has some of the next tile's `positions`, whose rows are prefetched meanwhile."""
        emit, loop, self.ahead = self.emit, self.loop, ahead
        for position in loop.jaxpr.outvars[: loop.positions]:
            self._compute([position])
        for result, atoms, address in zip(loop.results, loop.written, addresses, strict=True):
            self._compute(atoms)
            rows = list(map(self._take, atoms))
            if isinstance(result, Direct):
                self._store(result, address, rows[0])
            elif isinstance(result, Products):
                folds.add_products(emit, address, rows, result.dimension_numbers, result.dtype)
            else:
                row, name = emit.converted(rows[0], result.dtype), result.reduction.name
                totals = emit.row_at(address, row.shape, row.dtype)
                with emit.each(row.shape) as place:
                    both = [totals.at(place), row.at(place)]
                    emit.put(totals, place, emit.math.apply(name, [row.dtype] * 2, row.dtype, both))
            self._free()

    def _compute(self, atoms: Sequence[Atom]) -> None:
        for equation in _jaxprs.needed_for(self.loop.jaxpr.eqns, atoms, self.depths):
            depth = 1 + max(
                (self.depths.get(x, 0) for x in _jaxprs.variables(equation.invars)), default=0
            )
            results = Steps(self.emit)(equation, list(map(self._take, equation.invars)))
            for var, row in zip(equation.outvars, results, strict=True):
                self.depths[var] = 0 if row.address else depth
                if self.depths[var] > _DEEPEST:
                    row, self.depths[var] = self.emit.stored(row), 0
                if self.uses[var]:
                    self.rows[var] = self.emit.cheap(row) if self.uses[var] > 1 else row
            self._free()

    def _free(self) -> None:
        self.emit.in_use = {x for row in self.rows.values() for x in row.stretches}

    def _take(self, atom: Atom) -> Row:
        """Its memory stays reserved until the next `_free`."""
        if not isinstance(atom, Var):
            return self.emit.constant(_jaxprs.value_of(atom), aval_of(atom).shape)
        if atom not in self.rows:
            self.rows[atom] = self._load(*self.operands[atom], aval_of(atom))
        self.uses[atom] -= 1
        return self.rows[atom] if self.uses[atom] else self.rows.pop(atom)

    def _load(self, operand: Shared | Direct | Table, address: ir.Value, aval: Any) -> Row:
        emit, shape, dtype = self.emit, aval.shape, aval.dtype
        if isinstance(operand, Shared):

            def at(place: Place) -> ir.Value:
                element = emit.moved(address, emit.flat(place, shape), dtype.itemsize)
                return emit.math.load(element, dtype, repeats=True)

            return Row(shape, dtype, at)
        if isinstance(operand, Table):
            return self._gather(operand, address, shape, dtype)
        row = emit.new_row(shape, dtype)
        for runs, place, starts in self._runs(operand, address, row):
            if runs.shape[-1] == 1:
                emit.put(runs, (*place, 0), emit.math.load(starts[0], dtype, repeats=False))
                continue
            for column, vector in transfers.load(emit, starts, runs.shape[-1], dtype):
                emit.put(runs, (*place, column), vector)
        return row

    def _store(self, result: Direct, address: ir.Value, row: Row) -> None:
        emit = self.emit
        for runs, place, starts in self._runs(result, address, emit.cheap(row)):
            if runs.shape[-1] == 1:
                emit.builder.store(runs.at((*place, 0)), starts[0], align=1)
                continue
            transfers.store(emit, starts, runs, place)

    def _runs(self, array: Direct, address: ir.Value, row: Row) -> Iterator[tuple[Row, Place, Any]]:
        """Loops over the contiguous runs of a row.

        Yields:
          The row as a matrix of runs, the place of one, and where that starts for each lane.
        """
        emit, width = self.emit, math.prod(row.shape[array.axis :])
        edge = emit.sum([self.first], [array.whole], self.edge)
        length = self.loop.shape(array, row.shape)[array.axis]
        with emit.loop(row.size // width) as run:
            step = width * row.dtype.itemsize
            start = emit.moved(address, emit.sum([run], [length], edge), step)
            starts = [emit.moved(start, lane, step) for lane in range(LANES)]
            yield emit.reshaped(row, (row.size // width, width)), (run,), starts

    def _gather(self, table: Table, address: ir.Value, shape: Shape, dtype: np.dtype) -> Row:
        """Whatever the body computes as a position, only the table is read."""
        emit, builder = self.emit, self.emit.builder
        positions = emit.cheap(self._take(self.loop.jaxpr.outvars[table.position]))
        inner = len(table.shape) - table.axis - 1
        steps = [stride * dtype.itemsize for stride in strides(table.shape)]
        position_step = steps.pop(table.axis)
        steps[table.axis : table.axis] = [0] * (len(shape) - len(steps))
        cut = len(shape)  # the axes from here on are one contiguous run
        while cut > len(shape) - inner and positions.shape[cut - 1] == 1:
            if steps[cut - 1] != math.prod(shape[cut:]) * dtype.itemsize:
                break
            cut -= 1

        row, width = emit.new_row(shape, dtype), math.prod(shape[cut:])
        runs = emit.reshaped(row, (*shape[:cut], width))
        with emit.each(shape[:cut]) as place:
            wanted = spread(positions, shape).at(place + (0,) * (len(shape) - cut))
            length = emit.math.constant(np.array(table.shape[table.axis], positions.dtype))
            in_range = builder.icmp_unsigned("<", wanted, length)
            safe = builder.select(in_range, wanted, emit.math.zeros(positions.dtype))
            start = emit.moved(address, emit.sum(place, steps[:cut]))
            lanes = (builder.extract_element(safe, INT32(n)) for n in range(LANES))
            starts = [emit.moved(start, builder.zext(x, WORD), position_step) for x in lanes]

            def next_start(lane: Word) -> ir.Value:
                at = emit.moved(self.ahead[table.position].address, lane, positions.dtype.itemsize)
                position = builder.zext(builder.load(at, typ=safe.type.element), WORD)
                return emit.moved(start, position, position_step)

            ahead = next_start if table.position in self.ahead else None
            for column, vector in transfers.load(emit, starts, width, dtype, ahead):
                if table.fill is not None:
                    fill = emit.math.constant(decode_fill(table.fill, dtype))
                    vector = builder.select(in_range, vector, fill)
                emit.put(runs, (*place, column), vector)
        return row
