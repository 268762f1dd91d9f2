"""Emits a `Loop`'s work on one tile: its reads, its equations and its writes."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var
from llvmlite import ir

from jaxscatter import _jaxprs
from jaxscatter._cpu.emitter import LINE, Place
from jaxscatter._cpu.tiles import access, folds
from jaxscatter._cpu.tiles.loop import (
    Direct,
    IsNew,
    Loop,
    Operand,
    Products,
    Scattered,
    Shared,
    Table,
)
from jaxscatter._cpu.tiles.rows import EITHER, Row, RowEmitter
from jaxscatter._cpu.tiles.steps import Steps
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import UPDATE

_DEEPEST = 40  # deferred equations, each of which takes a few frames of Python's stack


@dataclasses.dataclass(frozen=True)
class Memory:
    """Where an operand or a result is.

    Attributes:
      spare: the row that stands in for those of a table that a position misses.
    """

    address: ir.Value | None
    spare: ir.Value | None = None


@dataclasses.dataclass(frozen=True)
class Edges:
    """A tile's edges.

    Attributes:
      places: where they are in the order in which the loop takes all the edges.
      in_block: the same, from the start of their block.
      numbers: where they are in the caller's arrays.
    """

    places: Row
    in_block: Row
    numbers: Row
    is_new: Row


class Tile:
    """Runs each equation when a result first needs it, and frees each row after its last use."""

    def __init__(self, emit: RowEmitter, loop: Loop, memory: Sequence[Memory], edges: Edges):
        """`memory` is that of each operand, and then of each result."""
        self.emit, self.loop, self.edges = emit, loop, edges
        jaxpr, count = loop.jaxpr, len(loop.operands)
        self.operands = dict(
            zip(jaxpr.invars, zip(loop.operands, memory, strict=False), strict=True)
        )
        self.results = list(zip(loop.results, loop.written, memory[count:], strict=False))
        self.rows: dict[Var, Row] = {}
        self.depths: dict[Var, int] = {}  # of the equations that each computed row defers
        self.following: Edges | None = None
        self.ahead: dict[int, Row] = {}
        self.lasting = set(emit.in_use)
        tables = [*loop.operands, *(x.table for x in loop.results if isinstance(x, Scattered))]
        uses = [x for step in jaxpr.eqns for x in step.invars]
        uses += [jaxpr.outvars[x.position] for x in tables if isinstance(x, Table)]
        uses += jaxpr.outvars[loop.positions :]
        self.uses = collections.Counter(x for x in uses if isinstance(x, Var))

    def positions(self) -> dict[int, Row]:
        """Those that are variables, by their numbers. Each is too small to take scratch memory."""
        found = {}
        for number, atom in enumerate(self.loop.jaxpr.outvars):
            if isinstance(atom, Var):
                self._compute([atom])
                found[number] = self.emit.stored(self.emit.reshaped(self._take(atom), ()))
        return found

    def prefetch_short_rows(self, later: Edges) -> None:
        """Those of direct arrays, which in a sorted loop the processor cannot foresee."""
        each: list[Any] = [(x, aval_of(row), memory) for row, (x, memory) in self.operands.items()]
        each += [(x, aval_of(row), memory) for x, (row, *_), memory in self.results]
        for own, aval, memory in each:
            if isinstance(own, Direct) and self._jumps(own) and bytes_of(aval) < LINE:
                addresses = self._direct(own, memory, aval).addresses(self.emit, later.numbers)
                access.prefetch_starts(self.emit, addresses)

    def run(self, following: Edges, ahead: dict[int, Row]) -> None:
        """`ahead` has some of the next tile's `positions`, whose rows are prefetched meanwhile."""
        emit, loop, self.following, self.ahead = self.emit, self.loop, following, ahead
        for position in loop.jaxpr.outvars[: loop.positions]:
            self._compute([position])
        for result, atoms, memory in self.results:
            self._compute(atoms)
            rows = list(map(self._take, atoms))
            if isinstance(result, Direct):
                self._store(result, memory, rows[0])
            elif isinstance(result, Scattered):
                self._scatter(result, memory, emit.converted(rows[0], result.dtype))
            elif isinstance(result, Products):
                folds.add_products(
                    emit, memory.address, rows, result.dimension_numbers, result.dtype
                )
            else:
                row = emit.converted(rows[0], result.dtype)
                folds.add_rows(emit, memory.address, row, result.reduction)
            self._free()

    def _compute(self, atoms: Sequence[Atom]) -> None:
        for equation in _jaxprs.needed_for(self.loop.jaxpr.eqns, atoms, self.depths):
            depth = 1 + max(
                (self.depths.get(x, 0) for x in _jaxprs.variables(equation.invars)), default=0
            )
            results = Steps(self.emit)(equation, list(map(self._take, equation.invars)))
            for var, row in zip(equation.outvars, results, strict=True):
                self.depths[var] = 0 if row.packed else depth
                if self.depths[var] > _DEEPEST:
                    row, self.depths[var] = self.emit.stored(row), 0
                if self.uses[var]:
                    self.rows[var] = self.emit.cheap(row) if self.uses[var] > 1 else row
            self._free()

    def _free(self) -> None:
        self.emit.in_use = self.lasting.union(*(row.stretches for row in self.rows.values()))

    def _take(self, atom: Atom) -> Row:
        """Its memory stays reserved until the next `_free`."""
        if not isinstance(atom, Var):
            return self.emit.constant(_jaxprs.value_of(atom), aval_of(atom).shape)
        if atom not in self.rows:
            self.rows[atom] = self._load(*self.operands[atom], aval_of(atom))
        self.uses[atom] -= 1
        return self.rows[atom] if self.uses[atom] else self.rows.pop(atom)

    def _load(self, operand: Operand, memory: Memory, aval: Any) -> Row:
        emit = self.emit
        if isinstance(operand, Shared):
            return emit.row_at(memory.address, aval.shape, aval.dtype, EITHER)
        if isinstance(operand, IsNew):
            return emit.stored(self.edges.is_new)
        if isinstance(operand, Table):
            array, addresses = self._in_table(operand, memory, aval)
            ahead = self.ahead.get(operand.position)
        else:
            array = self._direct(operand, memory, aval)
            addresses = array.addresses(emit, self._numbers(operand))
            if array.position_step == 1 and not self._jumps(operand):
                return access.read_neighbours(emit, array, addresses)
            ahead = self.following.numbers if self.following and self._jumps(operand) else None
        return access.read(emit, array, addresses, ahead and array.addresses(emit, ahead))

    def _store(self, result: Direct, memory: Memory, row: Row) -> None:
        array = self._direct(result, memory, row)
        addresses = array.addresses(self.emit, self._numbers(result))
        if array.position_step == 1 and not self._jumps(result):
            access.write_neighbours(self.emit, row, addresses)
        else:
            access.write(self.emit, row, addresses, None)

    def _scatter(self, result: Scattered, memory: Memory, row: Row) -> None:
        combine = (
            None if result.reduction is UPDATE else folds.combining(result.reduction, row.dtype)
        )
        access.write(self.emit, row, self._in_table(result.table, memory, row)[1], combine)

    def _direct(self, own: Direct, memory: Memory, row: Any) -> access.Array:
        whole = self.loop.shape(own, row.shape)
        return access.Array.of(memory.address, whole, own.axis, row.shape, row.dtype)

    def _jumps(self, array: Direct) -> bool:
        """Whether a tile's rows lie far apart in it."""
        return self.loop.is_sorted and not array.is_in_order

    def _numbers(self, array: Direct) -> Row:
        if self._jumps(array):
            return self.edges.numbers
        return self.edges.places if array.whole else self.edges.in_block

    def _in_table(self, table: Table, memory: Memory, row: Any) -> tuple[access.Array, Row]:
        """Whatever the body computes as a position, only the table or its spare row is touched."""
        emit = self.emit
        wanted = emit.cheap(emit.across(self._take(self.loop.jaxpr.outvars[table.position])))
        length, lost = (
            emit.math.constant(np.array(n, wanted.dtype))
            for n in (table.shape[table.axis], -1 if memory.spare else 0)
        )

        def at(place: Place) -> ir.Value:
            position = wanted.at(place)
            return emit.builder.select(
                emit.builder.icmp_unsigned("<", position, length), position, lost
            )

        array = access.Array.of(memory.address, table.shape, table.axis, row.shape, row.dtype)
        positions = Row(wanted.shape, wanted.dtype, at, cost=1, stretches=wanted.stretches)
        return array, array.addresses(emit, positions, memory.spare)
