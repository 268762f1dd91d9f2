"""The rows of a tile: where they are kept, which way their vectors run, and views of them."""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import INT32
from jaxscatter._cpu.emitter import LANES, Emitter, Place, Word, word
from jaxscatter._cpu.tiles import transfers
from jaxscatter._layout import Shape

_MOST_IN_REGISTERS = 4  # elements of a row


class Direction(enum.Enum):
    """What the lanes of a row's vectors hold. A result goes as the first of its operands here."""

    ACROSS = enum.auto()  # one element, of each edge
    ALONG = enum.auto()  # neighbours on the last axis, of the emitter's current edge
    EITHER = enum.auto()  # the second if there is a current edge, and otherwise the first
    UNIFORM = enum.auto()  # the same number


ACROSS, ALONG, EITHER, UNIFORM = Direction
type Source = Callable[[Place], Iterable[Word]]  # for a place in a view, the place in its row


def is_wide(shape: Sequence[int]) -> bool:
    """Whether vectors can run along it."""
    return bool(shape) and shape[-1] >= LANES


@dataclasses.dataclass(frozen=True)
class Row:
    """An array for each edge of a tile. Its elements are computed where they are asked for.

    Attributes:
      at: emits the vector that starts at a place.
      cost: how many operations that takes, beside loads.
      stretches: the bytes of scratch memory that it reads.
      locate: the address of an element of the current edge, if the row is in the cache.
      packed: the same elements in another shape, if they lie in row-major order.
    """

    shape: Shape
    dtype: np.dtype
    at: Callable[[Place], ir.Value]
    direction: Direction = ACROSS
    cost: int = 0
    stretches: frozenset[range] = frozenset()
    locate: Callable[[Place], ir.Value] | None = None
    packed: Callable[[Shape], Row] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def goes_along(self) -> bool:
        """Whether it can do so as it is."""
        return self.direction is not ACROSS and is_wide(self.shape)

    def view(self, shape: Sequence[int], source: Source) -> Row:
        """Vectors that run along the row must stay whole."""

        def moved(function: Callable[[Place], ir.Value]) -> Callable[[Place], ir.Value]:
            return lambda place: function(tuple(source(place)))

        at, locate = moved(self.at), self.locate and moved(self.locate)
        return dataclasses.replace(self, shape=tuple(shape), at=at, locate=locate, packed=None)

    def repeated(self, shape: Shape) -> Row:
        """A view that repeats its axes of size 1, or its one number."""
        sizes = self.shape
        return self.view(
            shape, lambda x: (i if n > 1 else 0 for i, n in zip(x, sizes, strict=False))
        )


class RowEmitter(Emitter):
    """Writes a function of tiles.

    Attributes:
      edge: the number within the tile of the edge that vectors run along, while they do.
      accumulators: how many vectors of float32 a product keeps in registers.
    """

    def __init__(self, builder: ir.IRBuilder, scratch: ir.Value, accumulators: int):
        super().__init__(builder, scratch)
        self.edge: Word | None = None
        self.accumulators = accumulators

    @contextlib.contextmanager
    def on_edge(self, edge: Word) -> Iterator[None]:
        before, self.edge = self.edge, edge
        yield
        self.edge = before

    @contextlib.contextmanager
    def each_edge(self) -> Iterator[None]:
        with self.loop(LANES) as edge, self.on_edge(edge):
            yield

    @contextlib.contextmanager
    def vectors(self, shape: Sequence[int]) -> Iterator[Place]:
        """Loops along a wide row. To stay inside it, the last vector may overlap its neighbour."""
        *leading, width = shape
        with self.each((*leading, -(-width // LANES))) as (*place, turn):
            start = self.sum([turn], [LANES])
            yield (*place, self.lesser(start, width - LANES) if width % LANES else start)

    def without_overlap(self, width: int, start: Word, new: ir.Value, old: ir.Value) -> ir.Value:
        """For one of `vectors`: `old` in the lanes that an earlier one has covered."""
        if not width % LANES:
            return new
        builder = self.builder
        covered = builder.and_(builder.neg(word(start)), word(LANES - 1))
        is_new = builder.icmp_signed(">=", self.lane_numbers(), self.everywhere(covered, INT32))
        return builder.select(is_new, new, old)

    def lane_numbers(self, type_: ir.Type = INT32) -> ir.Value:
        return ir.Constant(ir.VectorType(type_, LANES), list(range(LANES)))

    def everywhere(self, x: ir.Value, type_: ir.Type) -> ir.Value:
        """A word in every lane."""
        one = self.builder.bitcast(self.builder.trunc(x, type_), ir.VectorType(type_, 1))
        return self.math.shuffle(one, [0] * LANES)

    @contextlib.contextmanager
    def elements(self, shape: Sequence[int], direction: Direction) -> Iterator[Place]:
        """Loops over all the vectors of a row."""
        if direction is ALONG:
            with self.each_edge(), self.vectors(shape) as place:
                yield place
        else:
            with self.each(shape) as place:
                yield place

    def new_row(self, shape: Sequence[int], dtype: np.dtype, direction: Direction = ACROSS) -> Row:
        """Its elements are yet to be `put`."""
        size = math.prod(shape)
        if size <= _MOST_IN_REGISTERS:
            address = self.variable(ir.ArrayType(self.math.type_of(dtype), size))
            return self.row_at(address, shape, dtype, direction)
        address, stretch = self.reserve(size * LANES * dtype.itemsize)
        return self.row_at(address, shape, dtype, direction, frozenset([stretch]))

    def row_at(
        self,
        address: ir.Value,
        shape: Sequence[int],
        dtype: np.dtype,
        direction: Direction,
        stretches: frozenset[range] = frozenset(),
    ) -> Row:
        """One that goes `EITHER` way is a single array, which all the edges share."""
        steps = {ACROSS: (LANES, 1), ALONG: (1, math.prod(shape)), EITHER: (1, 0)}[direction]

        def locate(place: Place) -> ir.Value:
            number = self.sum([self.flat(place, shape), self.edge or 0], steps)
            return self.moved(address, number, dtype.itemsize)

        def at(place: Place) -> ir.Value:
            return self.math.load(locate(place), dtype, direction is EITHER and self.edge is None)

        def packed(other: Shape) -> Row:
            return self.row_at(address, other, dtype, direction, stretches)

        return Row(tuple(shape), dtype, at, direction, 0, stretches, locate, packed)

    def put(self, row: Row, place: Place, vector: ir.Value) -> None:
        assert row.locate
        self.builder.store(vector, row.locate(place), align=1)

    def starts(self, row: Row, place: Place) -> list[ir.Value]:
        """The address of an element for each edge."""
        assert row.locate
        found = []
        for edge in range(LANES):
            with self.on_edge(edge):
                found.append(row.locate(place))
        return found

    def fill(self, target: Row, source: Row, where: Source = iter) -> None:
        """`where` gives, for a place in the source, the place in the target."""
        if target.direction is ALONG and not source.goes_along:
            with self.each(source.shape[:-1]) as place:
                starts = self.starts(target, tuple(where((*place, 0))))
                columns = source.view(source.shape[-1:], lambda x: place + x)
                transfers.store(self, starts, columns.at, columns.size, source.dtype)
            return
        source = source if target.direction is ALONG else self.across(source)
        with self.elements(source.shape, target.direction) as place:
            self.put(target, tuple(where(place)), source.at(place))

    def copied(self, row: Row, direction: Direction) -> Row:
        copy = self.new_row(row.shape, row.dtype, direction)
        self.fill(copy, row)
        return copy

    def stored(self, row: Row) -> Row:
        """In the cache, and packed."""
        if row.locate and row.packed:
            return row
        return self.copied(
            row, ALONG if row.goes_along and row.direction is not UNIFORM else ACROSS
        )

    def cheap(self, row: Row) -> Row:
        """For reading its elements more than once."""
        return self.stored(row) if row.cost and row.direction is not UNIFORM else row

    def along(self, row: Row) -> Row:
        return self.copied(row, ALONG) if row.direction is ACROSS else row

    def across(self, row: Row) -> Row:
        if row.direction is EITHER:
            return dataclasses.replace(row, direction=ACROSS)
        if row.direction is not ALONG:
            return row
        row, result = row if row.locate else self.stored(row), self.new_row(row.shape, row.dtype)
        with self.each(row.shape[:-1]) as place:
            starts = self.starts(row, (*place, 0))
            for column, vector in transfers.load(self, starts, row.shape[-1], row.dtype):
                self.put(result, (*place, column), vector)
        return result

    def one_by_one(self, row: Row) -> Row:
        """Each vector repeats one number of the current edge."""
        if row.direction is UNIFORM:
            return row
        row = row if row.locate else self.stored(row)

        def at(place: Place) -> ir.Value:
            assert row.locate
            return self.math.load(row.locate(place), row.dtype, repeats=True)

        def packed(shape: Shape) -> Row:
            assert row.packed
            return self.one_by_one(row.packed(shape))

        return Row(
            row.shape, row.dtype, at, UNIFORM, 0, row.stretches, row.locate, row.packed and packed
        )

    def constant(self, value: np.ndarray, shape: Sequence[int] = ()) -> Row:
        vector = self.math.constant(value)
        return Row(tuple(shape), value.dtype, lambda _: vector, UNIFORM)

    def converted(self, row: Row, dtype: np.dtype) -> Row:
        def at(place: Place) -> ir.Value:
            return self.math.convert(row.at(place), row.dtype, dtype)

        if row.dtype == dtype:
            return row
        return Row(row.shape, dtype, at, row.direction, row.cost + 1, row.stretches)

    def reshaped(self, row: Row, shape: Sequence[int]) -> Row:
        shape = tuple(shape)
        if row.direction is ALONG and not is_wide(shape):
            row = self.across(row)
        if row.packed:
            return row.packed(shape)
        if row.direction in (ALONG, EITHER):
            if not (is_wide(shape) and is_wide(row.shape)):
                row = self.across(row)
            elif row.shape[-1] % shape[-1]:
                return self.reshaped(self.stored(row), shape)
        if [n for n in row.shape if n > 1] != [n for n in shape if n > 1]:
            return row.view(shape, lambda place: self.unflat(self.flat(place, shape), row.shape))

        def source(place: Place) -> Iterator[Word]:
            long = (x for x, size in zip(place, shape, strict=True) if size > 1)
            return (next(long) if size > 1 else 0 for size in row.shape)

        return row.view(shape, source)

    def transposed(self, row: Row, order: Sequence[int]) -> Row:
        shape, long = [row.shape[n] for n in order], [n for n in order if row.shape[n] > 1]
        if long == sorted(long):
            return self.reshaped(row, shape) if len(order) else row
        row = row if order[-1] == len(order) - 1 else self.across(row)
        return row.view(shape, lambda x: (x[n] for n in np.argsort(order)))

    def window(
        self, row: Row, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]
    ) -> Row:
        """A strided slice."""
        source = self.stepping(starts, steps)
        if not shape or (steps[-1] == 1 and is_wide(shape)):
            return row.view(shape, source)
        if row.direction is ALONG and steps[-1] == 1:  # only the slice is transposed
            return self.across(self.stored(row).view(shape, source))
        return self.across(row).view(shape, source)

    def stepping(self, starts: Sequence[int], steps: Sequence[int]) -> Source:
        return lambda place: (
            self.sum([x], [step], int(start))
            for x, start, step in zip(place, starts, steps, strict=True)
        )

    def spread(self, row: Row, shape: Shape) -> Row:
        """Repeated along its axes of size 1, or along all axes if it has none."""
        if row.shape == shape:
            return row
        if row.direction is UNIFORM or not is_wide(shape) or is_wide(row.shape):
            return row.repeated(shape)
        row = row if row.locate else self.stored(row)
        each, one = row.repeated(shape), self.one_by_one(row).repeated(shape)

        def at(place: Place) -> ir.Value:
            return (each if self.edge is None else one).at(place)

        return Row(shape, row.dtype, at, EITHER, 0, row.stretches)
