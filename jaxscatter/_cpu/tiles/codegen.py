"""Emits the function that runs one task of a `Loop`."""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from jaxscatter._cpu import linker, tasks
from jaxscatter._cpu.arithmetic import INT32, WORD, Arithmetic
from jaxscatter._cpu.emitter import LANES, Word, filled_with, word
from jaxscatter._cpu.nests import Plan
from jaxscatter._cpu.tiles.loop import Direct, IsNew, Loop, Operand, Result, Scattered, Table
from jaxscatter._cpu.tiles.rows import ACROSS, Row, RowEmitter
from jaxscatter._cpu.tiles.tile import Edges, Memory, Tile
from jaxscatter._dtypes import decode_fill, position_dtype
from jaxscatter._jaxprs import aval_of
from jaxscatter._program.body import bytes_of


def plan(loop: Loop) -> Plan:
    accumulators = linker.accumulators()
    task, key = partial(_task, loop, accumulators), (loop.structure, accumulators)
    return tasks.plan(task, key, loop.arguments, loop.arrays, loop.tasks)


def _task(
    loop: Loop,
    accumulators: int,
    builder: ir.IRBuilder,
    number: ir.Value,
    scratch: ir.Value,
    arrays: list[ir.Value],
) -> int:
    emit, arguments = RowEmitter(builder, scratch, accumulators), iter(arrays[: loop.arguments])
    header = next(arguments)
    operands = [None if x == IsNew() else next(arguments) for x in loop.operands]
    order, starts = next(arguments, None), list(arguments)
    results = [
        emit.moved(address, number, bytes_of(x) // loop.tasks * loop.is_per_task(result))
        for result, x, address in zip(
            loop.results, loop.arrays, arrays[loop.arguments :], strict=True
        )
    ]
    first: Word = 0
    done: Word = 0
    if loop.is_sorted:
        start, stop, *positions = (
            emit.read(header, emit.sum([number], [1], row + n))
            for row in (0, loop.tasks + 1)
            for n in (0, 1)
        )
        _start_tables(emit, loop, results, starts, *positions)
    else:
        first, done = emit.read(header, 0), emit.read(header, 1)
        start = emit.sum([number], [loop.task_edges], first)
        stop = emit.lesser(
            emit.sum([start], [1], loop.task_edges), emit.sum([first], [1], loop.edges)
        )
    with builder.if_then(builder.icmp_unsigned("==", word(done), WORD(0))):
        for result, x, address in zip(loop.results, loop.arrays, results, strict=True):
            if not isinstance(result, Direct) and loop.is_per_task(result):
                emit.set_all(
                    address, 0, x.size // loop.tasks, x.dtype, filled_with(loop.start(result))
                )
    rows = [*loop.jaxpr.invars, *(atoms[0] for atoms in loop.written)]
    spare = map(partial(_spare_row, emit), (*loop.operands, *loop.results), map(aval_of, rows))
    memory = list(map(Memory, (*operands, *results), spare))

    def edges_from(place: Word) -> Edges:
        """A block's last tile moves back to be whole. A task's last may reach past its end."""
        own = emit.lesser(place, emit.sum([first], [1], loop.edges - LANES))

        def lane_of(x: Word) -> ir.Value:
            """The first lane from which on the edges are at least at `x`."""
            lane = builder.sub(word(x), emit.lesser(own, x))
            return emit.everywhere(emit.lesser(lane, LANES), INT32)

        def is_new(_: object) -> ir.Value:
            lanes = emit.lane_numbers()
            late, later = (builder.icmp_signed(">=", lanes, lane_of(x)) for x in (place, done))
            found = builder.and_(
                builder.and_(late, later), builder.icmp_signed("<", lanes, lane_of(stop))
            )
            return builder.zext(found, emit.math.type_of(np.dtype(bool)))

        def places(start: Word) -> Row:
            lowest = emit.everywhere(builder.sub(own, word(start)), WORD)
            return Row(
                (), np.dtype(np.int64), lambda _: builder.add(lowest, emit.lane_numbers(WORD))
            )

        dtype, numbers = position_dtype(loop.length + 1), places(0)
        if order is not None:
            numbers = emit.row_at(emit.moved(order, own, dtype.itemsize), (), dtype, ACROSS)
        return Edges(places(0), places(first), numbers, Row((), np.dtype(bool), is_new, cost=1))

    with emit.between(start, stop, LANES) as place:
        own, following, later = (edges_from(emit.sum([place], [1], n * LANES)) for n in range(3))
        tile = Tile(emit, loop, memory, own)
        if loop.is_sorted:
            tile.prefetch_short_rows(later)
        tile.run(following, Tile(emit, loop.looking_ahead(), memory, following).positions())
    return emit.scratch_bytes


def _start_tables(
    emit: RowEmitter, loop: Loop, results: list[ir.Value], starts: list[ir.Value], *positions: Word
) -> None:
    """A task sets its own positions, which leaves them in its cache."""
    tables = (x for x in zip(loop.results, results, strict=True) if isinstance(x[0], Scattered))
    for (result, address), start in zip(tables, starts, strict=True):
        assert isinstance(result, Scattered)
        shape, axis = result.table.shape, result.table.axis

        def source(
            own: Arithmetic, at: Word, result: Scattered = result, start: ir.Value = start
        ) -> ir.Value:
            step = 0 if result.starts_evenly else result.dtype.itemsize
            return own.load(emit.moved(start, at, step), result.dtype, result.starts_evenly)

        with emit.loop(math.prod(shape[:axis])) as lane:
            steps = math.prod(shape[axis:]), math.prod(shape[axis + 1 :])
            low, high = (emit.sum([lane, x], steps) for x in positions)
            emit.set_all(address, low, high, result.dtype, source)


def _spare_row(emit: RowEmitter, own: Operand | Result, row: Any) -> ir.Value | None:
    """What is read or written in place of a table's row, if a position can miss."""
    if isinstance(own, Scattered):
        fill = np.zeros((), own.dtype)
    elif isinstance(own, Table) and own.fill is not None:
        fill = decode_fill(own.fill, row.dtype)
    else:
        return None
    address, _ = emit.reserve(row.size * fill.itemsize)
    emit.set_all(address, 0, row.size, fill.dtype, filled_with(fill))
    return address
