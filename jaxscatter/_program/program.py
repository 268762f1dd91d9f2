"""What an edge program reads, computes and writes.

The body runs once for each point of a *grid*, whose axes are those of the canonical form's values:

    grid            outer lanes +              edge axes + inner lanes
    direct array    outer lanes + row[:axis] + edge axes + inner lanes + row[axis:]
    table           outer lanes + row[:axis] + k indexed axes + inner lanes + rest of the row

A *direct* array has a row for each edge. It may have size 1 on any axis of the grid: an operand is
then shared along that axis, and a result is reduced along it. A *table* is reached through one of
the program's indices, as in the canonical form. There the `axis` is the index's `outer`.

The body takes a row for each read. It returns a row of coordinates for each index, and then a row
for each write. An index may be computed from direct reads, and from reads through earlier indices.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._program.body import Body
from jaxscatter._reductions import Reduction


@dataclasses.dataclass(frozen=True)
class Grid:
    shape: Shape
    outer: int = 0
    inner: int = 0

    @property
    def edge_axes(self) -> range:
        return range(self.outer, len(self.shape) - self.inner)

    @property
    def edges(self) -> Any:
        """How many edges a lane has."""
        return math.prod(self.shape[axis] for axis in self.edge_axes)

    def places(self, axis: int) -> list[int]:
        """Where the grid's axes are in a direct array."""
        return [n if n < self.outer else n + axis for n in range(len(self.shape))]

    def around(self, row: Shape, axis: int) -> Shape:
        """The shape of a direct array that spans the grid."""
        return (*self.shape[: self.outer], *row[:axis], *self.shape[self.outer :], *row[axis:])


@dataclasses.dataclass(frozen=True)
class Index:
    """One way into tables. The lanes of its `indexing` are those within a row."""

    sizes: Shape
    indexing: Indexing


@dataclasses.dataclass(frozen=True)
class Read:
    """How an operand reaches the body, which gets it converted to the dtype that it takes.

    Attributes:
      index: the number of the index that it is read through, or `None` if it is direct.
      fill: what an index out of range reads. By default 0.
    """

    index: int | None = None
    axis: int = 0
    fill: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Write:
    """How the body's rows become a result, which is rounded to `dtype` once they are reduced.

    Attributes:
      reduction: `None` only for a direct result that spans the grid.
      fill: what a direct result holds for an edge that is skipped. By default 0.
      onto: whether the reduction starts from an operand, and not from its identity.
      counts_start: whether that start can share a minimum or maximum with the edges.
      among: makes it a *tally* of the edges that win the earlier write with this number, which
        takes minima or maxima. Its own start counts where that write's start wins.
    """

    shape: Shape
    dtype: np.dtype
    reduction: Reduction | None = None
    index: int | None = None
    axis: int = 0
    fill: bytes | None = None
    onto: bool = False
    counts_start: bool = True
    among: int | None = None

    def replace(self, **changes: Any) -> Write:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Program:
    """An edge program. Its operands are one for each read, and then the starts of its writes.

    Attributes:
      elementwise: whether the body works on single numbers, and each index is an operand with a
        tuple for each edge. An edge that has any index out of range is then left out of every
        write. Otherwise such an index only reads its fill, and drops its own writes.
      budget: the bytes of temporaries above which XLA runs it in blocks, or `None` for no limit.
    """

    grid: Grid
    indices: tuple[Index, ...]
    reads: tuple[Read, ...]
    body: Body
    writes: tuple[Write, ...]
    elementwise: bool = False
    budget: int | None = None

    def replace(self, **changes: Any) -> Program:
        return dataclasses.replace(self, **changes)

    def with_indexing(self, **changes: Any) -> Program:
        each = (Index(x.sizes, x.indexing.replace(**changes)) for x in self.indices)
        return self.replace(indices=tuple(each))

    def indexing(self, index: int) -> Indexing:
        """For whole arrays, where the grid's lanes join those of the row."""
        own, grid = self.indices[index].indexing, self.grid
        return own.replace(outer=grid.outer + own.outer, inner=grid.inner + own.inner)

    def axis(self, access: Read | Write) -> int:
        return access.axis if access.index is None else self.indices[access.index].indexing.outer

    def spans(self, access: Read | Write, shape: Shape) -> bool:
        """Whether an array is direct, and varies along the first edge axis."""
        return access.index is None and shape[self.grid.outer + access.axis] != 1

    def labels(self, access: Read | Write, rank: int) -> list[Hashable]:
        """For each axis of an array: its number in the grid, a pair for an indexed one, or None."""
        grid, before = self.grid, [None] * self.axis(access)
        middle: list[Hashable] = list(grid.edge_axes)
        if access.index is not None:
            middle = [(access.index, n) for n in range(len(self.indices[access.index].sizes))]
        inner = range(grid.edge_axes.stop, len(grid.shape))
        labels: list[Hashable] = [*range(grid.outer), *before, *middle, *inner]
        return labels + [None] * (rank - len(labels))

    @property
    def accesses(self) -> list[Read | Write]:
        """One for each operand."""
        return [*self.reads, *(write for write in self.writes if write.onto)]

    def starts[T](self, operands: Sequence[T]) -> list[T | None]:
        """For each write."""
        rest = iter(operands[len(self.reads) :])
        return [next(rest) if write.onto else None for write in self.writes]

    @property
    def written_rows(self) -> list[Any]:
        return self.body.outputs[len(self.indices) :]

    def stored_indices[T](self, operands: Sequence[T]) -> list[T]:
        """The operands that are the indices of an elementwise program."""
        places: list[Any] = [self.body.passed_through(n) for n in range(len(self.indices))]
        return [operands[place] for place in places]

    def layout(self, index: int, operands: Sequence[Any]) -> Layout:
        """Of one index of an elementwise program."""
        grid, indexing = self.grid, self.indexing(index)
        shapes = [(write.index, write.shape) for write in self.writes]
        shapes += [(read.index, x.shape) for read, x in zip(self.reads, operands, strict=False)]
        lanes = grid.shape[: grid.outer], grid.shape[grid.edge_axes.stop :]
        unused = (*lanes[0], *self.indices[index].sizes, *lanes[1])
        table = next((shape for own, shape in shapes if own == index), unused)
        return Layout.of(indexing, table, grid.shape, self.stored_indices(operands)[index].shape)

    @property
    def leaders(self) -> list[int]:
        """The writes that are not tallies."""
        return [number for number, write in enumerate(self.writes) if write.among is None]

    @property
    def is_empty(self) -> bool:
        return 0 in self._lengths

    @property
    def is_static(self) -> bool:
        return all(isinstance(length, int) for length in self._lengths)

    @property
    def _lengths(self) -> Shape:
        return (*self.grid.shape, *(size for index in self.indices for size in index.sizes))

    def only(self, writes: Sequence[int]) -> tuple[Program, list[int]]:
        """The program for some of the writes, and the numbers of the operands that it needs."""
        count = len(self.indices)
        needed = set(range(count)) if self.elementwise else {self.writes[n].index for n in writes}
        while True:
            indices = sorted(index for index in needed if index is not None)
            body = self.body.returning([*indices, *(count + n for n in writes)])
            reads = body.used_inputs
            if needed >= (through := {self.reads[n].index for n in reads}):
                break
            needed |= through

        def renumbered(access: Any) -> Any:
            index = None if access.index is None else indices.index(access.index)
            return dataclasses.replace(access, index=index)

        kept = [renumbered(self.writes[n]) for n in writes]
        program = self.replace(
            indices=tuple(self.indices[n] for n in indices),
            reads=tuple(renumbered(self.reads[n]) for n in reads),
            body=body.taking(reads),
            writes=tuple(
                x if x.among is None else x.replace(among=writes.index(x.among)) for x in kept
            ),
        )
        starts = self.starts(range(len(self.accesses)))
        return program, [*reads, *(start for n in writes if (start := starts[n]) is not None)]
