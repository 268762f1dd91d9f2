"""What one generated loop reads, computes and writes."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal

from jaxscatter import _jaxprs
from jaxscatter._cpu.tiles.emitter import LANES
from jaxscatter._layout import Shape
from jaxscatter._reductions import ADD, Reduction


@dataclasses.dataclass(frozen=True)
class Shared:
    """An operand that is the same row for every edge."""


@dataclasses.dataclass(frozen=True)
class Direct:
    """An operand or a result with a row for each edge, whose axis of edges is at `axis`.

    Attributes:
      whole: whether it holds all the edges, and not only those of the block.
    """

    axis: int
    whole: bool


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
class Total:
    """A result with a row for each task, whose last axis has a partial result for each lane."""

    reduction: Reduction
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Products:
    """A result with a sum for each task, of the matrix products of two of the jaxpr's outputs."""

    dimension_numbers: Any
    shape: Shape
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `jaxpr` on a block of `edges`, of which a task takes `task_edges`. Both are whole tiles.

    Its arguments are the number of the block's first edge, the operands, and the results that
    outlast a block, which it updates in place.

    Attributes:
      jaxpr: takes a row for each operand, and returns `positions` rows and then the results' rows.
      length: how many edges there are in all.
    """

    jaxpr: Jaxpr
    operands: tuple[Shared | Direct | Table, ...]
    results: tuple[Direct | Total | Products, ...]
    positions: int
    length: int
    edges: int
    task_edges: int

    @property
    def tasks(self) -> int:
        return math.ceil(self.edges / self.task_edges)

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

        def array(result: Direct | Total | Products, row: Any) -> ShapedArray:
            if isinstance(result, Products):
                return ShapedArray((self.tasks, *result.shape), result.dtype)
            if isinstance(result, Total):
                return ShapedArray((self.tasks, *row.shape, LANES), result.dtype)
            return ShapedArray(self.shape(result, row.shape), row.dtype)

        return list(map(array, self.results, (atoms[0].aval for atoms in self.written)))

    @property
    def starts(self) -> dict[int, np.ndarray]:
        """What each result that outlasts a block must hold at first."""
        return {
            number: (result.reduction if isinstance(result, Total) else ADD).identity(array.dtype)
            for number, (result, array) in enumerate(zip(self.results, self.arrays, strict=True))
            if not isinstance(result, Direct) or result.whole
        }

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
                return reduction.join_all(array, [0, array.ndim - 1])
            case Products():
                return array.sum(0)
        return array

    def shape(self, array: Direct, row: Shape) -> Shape:
        edges = self.length if array.whole else self.edges
        return (*row[: array.axis], edges, *row[array.axis :])
