"""What one generated loop reads, computes and writes."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal

from jaxscatter import _jaxprs
from jaxscatter._cpu.emitter import LANES
from jaxscatter._cpu.tiles.rows import is_wide
from jaxscatter._layout import Shape
from jaxscatter._reductions import ADD, Reduction, neutral


@dataclasses.dataclass(frozen=True)
class Shared:
    """An operand that is the same row for every edge."""


@dataclasses.dataclass(frozen=True)
class IsNew:
    """An operand with no array. It is false for an edge that is there only to fill its tile."""


@dataclasses.dataclass(frozen=True)
class Direct:
    """An operand or a result with a row for each edge, whose axis of edges is at `axis`.

    Attributes:
      whole: whether it holds all the edges, and not only those of the block.
      is_in_order: whether the caller of a sorted loop has put it in that loop's order.
    """

    axis: int
    whole: bool
    is_in_order: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    """An operand in the canonical form, with its indexed axes joined into the one at `axis`.

    Attributes:
      position: the number of the jaxpr's output that says where to read.
      fill: what a position out of range reads, or `None` if there can be none.
    """

    shape: Shape
    axis: int
    position: int
    fill: bytes | None


@dataclasses.dataclass(frozen=True)
class Scattered:
    """A table that the loop reduces rows into. A position of -1 drops its row.

    A sorted loop starts it from an argument. In any other, each task has a copy of its own.

    Attributes:
      starts_evenly: whether that argument is a single number.
    """

    table: Table
    reduction: Reduction
    dtype: np.dtype
    starts_evenly: bool = True


@dataclasses.dataclass(frozen=True)
class Total:
    """A result with a row for each task. A narrow row has a last axis with a part for each lane."""

    reduction: Reduction
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Products:
    """A result with a sum for each task, of the matrix products of two of the jaxpr's outputs."""

    dimension_numbers: Any
    shape: Shape
    dtype: np.dtype


type Operand = Shared | IsNew | Direct | Table
type Result = Direct | Scattered | Total | Products


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `jaxpr` on a block of `edges`, which is at least a tile.

    Its first argument holds the number of the block's first edge, and how many edges earlier blocks
    have done. Then come the operands, and the results of earlier blocks, which it updates in place.

    A *sorted* loop has one block, and takes its edges in an order that keeps each position of its
    tables in one task. Its first argument has two rows instead, with the place in the order and the
    position at which each task starts, and then their ends. After the operands come the order, and
    the start of each table.

    Attributes:
      jaxpr: takes a row for each operand, and returns `positions` rows and then the results' rows.
      length: how many edges there are in all.
      task_edges: how many edges a task takes, which is whole tiles. On average, if it is sorted.
    """

    jaxpr: Jaxpr
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    positions: int
    length: int
    edges: int
    task_edges: int
    is_sorted: bool

    @property
    def tasks(self) -> int:
        return math.ceil(self.edges / self.task_edges)

    @property
    def arguments(self) -> int:
        """How many there are, without the results of earlier blocks."""
        tables = sum(isinstance(x, Scattered) for x in self.results)
        return 1 + sum(x != IsNew() for x in self.operands) + self.is_sorted * (1 + tables)

    @property
    def written(self) -> list[list[_jaxprs.Atom]]:
        """The outputs that go into each result."""
        rest = iter(self.jaxpr.outvars[self.positions :])
        return [[next(rest) for _ in range(1 + isinstance(x, Products))] for x in self.results]

    @property
    def structure(self) -> Hashable:
        fields = (getattr(self, x.name) for x in dataclasses.fields(self)[1:])
        return _jaxprs.structure(self.jaxpr), *fields

    @property
    def arrays(self) -> list[ShapedArray]:
        """The type of each result."""

        def array(result: Result, row: Any) -> ShapedArray:
            match result:
                case Direct():
                    return ShapedArray(self.shape(result, row.shape), row.dtype)
                case Scattered():
                    shape = result.table.shape
                case Products():
                    shape = result.shape
                case Total():
                    shape = row.shape if is_wide(row.shape) else (*row.shape, LANES)
            return ShapedArray((self.tasks,) * self.is_per_task(result) + shape, result.dtype)

        return list(map(array, self.results, (atoms[0].aval for atoms in self.written)))

    def is_per_task(self, result: Result) -> bool:
        return not (
            isinstance(result, Direct) or (isinstance(result, Scattered) and self.is_sorted)
        )

    def start(self, result: Scattered | Total | Products) -> np.ndarray:
        """What each task's part holds at first."""
        if isinstance(result, Scattered):
            return neutral(result.reduction, result.dtype)
        return (result.reduction if isinstance(result, Total) else ADD).identity(result.dtype)

    def looking_ahead(self) -> Loop:
        """A loop with no results, for the single positions that need no read of a table."""
        jaxpr = self.jaxpr
        each = zip(jaxpr.invars, self.operands, strict=True)
        tables = {x: own.position for x, own in each if isinstance(own, Table)}
        outputs: list[_jaxprs.Atom] = [Literal(0, ShapedArray((), np.int32))] * self.positions
        for number in tables.values():
            x = jaxpr.outvars[number]
            inputs = _jaxprs.free_variables(_jaxprs.needed_for(jaxpr.eqns, [x]), [x])
            if _jaxprs.aval_of(x).size == 1 and tables.keys().isdisjoint(inputs):
                outputs[number] = x
        return dataclasses.replace(
            self, jaxpr=_jaxprs.without_dead_code(jaxpr.replace(outvars=outputs)), results=()
        )

    def joined(self, number: int, array: jax.Array) -> jax.Array:
        """A result, with the parts that its tasks and lanes hold put together."""
        match self.results[number]:
            case Total(reduction, _):
                row = _jaxprs.aval_of(self.written[number][0])
                return reduction.join_all(array, [0, *range(1 + row.ndim, array.ndim)])
            case Products():
                return array.sum(0)
            case Scattered(_, reduction) if not self.is_sorted:
                return functools.reduce(reduction.join, jnp.unstack(array))
        return array

    def shape(self, array: Direct, row: Shape) -> Shape:
        edges = self.length if array.whole else self.edges
        return (*row[: array.axis], edges, *row[array.axis :])
