"""Loops, scratch memory and the rows of a tile, as LLVM instructions."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import POINTER, WORD, Arithmetic
from jaxscatter._layout import Shape

LANES = 16
LINE = 64
_MOST_IN_REGISTERS = 4  # elements of a row, and turns of a loop that is unrolled
_BYTE = ir.IntType(8)

type Word = int | ir.Value
type Place = tuple[Word, ...]  # of one element in a row


@dataclasses.dataclass(frozen=True)
class Row:
    """An array for each edge of a tile. Its elements are computed where they are asked for.

    Attributes:
      at: emits the vector of one element.
      cost: how many operations that takes, beside loads.
      stretches: the bytes of scratch memory that it reads.
      address: where its vectors lie in row-major order, if they do.
    """

    shape: Shape
    dtype: np.dtype
    at: Callable[[Place], ir.Value]
    cost: int = 0
    stretches: frozenset[range] = frozenset()
    address: ir.Value | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, shape: Sequence[int], source: Callable[[Place], Iterable[Word]]) -> Row:
        """`source` gives, for a place in the view, the place in this row."""

        def at(place: Place) -> ir.Value:
            return self.at(tuple(source(place)))

        return Row(tuple(shape), self.dtype, at, self.cost, self.stretches)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def word(x: Word) -> ir.Value:
    return WORD(int(x)) if isinstance(x, int | np.integer) else x


class Emitter:
    """Writes one function.

    Attributes:
      in_use: the stretches of scratch memory that a new row may not take.
      scratch_bytes: how much of it the function needs.
      accumulators: how many vectors of float32 a product keeps in registers.
    """

    def __init__(self, builder: ir.IRBuilder, scratch: ir.Value, accumulators: int):
        self.builder, self.math = builder, Arithmetic(builder, LANES)
        self.in_use: set[range] = set()
        self.scratch_bytes, self.accumulators = 0, accumulators
        self._scratch = scratch
        self._loops = itertools.count()

    def sum(self, terms: Iterable[Word], factors: Iterable[int], start: Word = 0) -> Word:
        """`start` plus each term times its factor."""
        pairs = [(start, 1), *zip(terms, factors, strict=True)]
        total: Word = sum(x * int(n) for x, n in pairs if isinstance(x, int))
        for x, n in pairs:
            if n and not isinstance(x, int):
                x = x if n == 1 else self.builder.mul(x, word(n))
                total = self.builder.add(x, word(total)) if total != 0 else x
        return total

    def flat(self, place: Place, shape: Sequence[int]) -> Word:
        return self.sum(place, strides(shape))

    def unflat(self, number: Word, shape: Sequence[int]) -> Place:
        """The inverse of `flat`."""

        def along(size: int, stride: int) -> Word:
            if size == 1 or isinstance(number, int):
                return 0 if size == 1 else number // stride % size
            x = number if stride == 1 else self.builder.udiv(number, word(stride))
            return x if size * stride == math.prod(shape) else self.builder.urem(x, word(size))

        return tuple(map(along, shape, strides(shape)))

    def moved(self, address: ir.Value, count: Word, step: int = 1) -> ir.Value:
        """`count` steps of so many bytes further on."""
        offset = self.sum([count], [step])
        return self.builder.gep(address, [word(offset)], source_etype=_BYTE) if offset else address

    def variable(self, type_: ir.Type, start: ir.Value | None = None) -> ir.Value:
        with self.builder.goto_entry_block():
            address = self.builder.alloca(type_)
        address.type, address.align = POINTER, LINE  # llvmlite would insist on its own type
        if start is not None:
            self.builder.store(start, address)
        return address

    @contextlib.contextmanager
    def loop(self, turns: Word) -> Iterator[Word]:
        """Gives the number of the turn. There must be at least one."""
        if turns == 1:
            yield 0
            return
        builder, before = self.builder, self.builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        turn = builder.phi(WORD)
        turn.add_incoming(WORD(0), before)
        yield turn
        following, after = builder.add(turn, WORD(1)), builder.append_basic_block()
        turn.add_incoming(following, builder.block)
        branch = builder.cbranch(builder.icmp_unsigned("<", following, word(turns)), body, after)
        if not (isinstance(turns, int) and turns <= _MOST_IN_REGISTERS):
            branch.set_metadata("llvm.loop", self._kept_as_a_loop())
        builder.position_at_end(after)

    def _kept_as_a_loop(self) -> ir.Value:
        """Unrolling would take most of the time to compile. Such a node must start with itself."""
        module = self.builder.module
        option = module.add_metadata(["llvm.loop.unroll.disable"])
        node = ir.MDValue(module, [], str(len(module.metadata)))
        node.operands = (node, option)
        return node

    @contextlib.contextmanager
    def each(self, shape: Sequence[int]) -> Iterator[Place]:
        with contextlib.ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop(size)) for size in shape)

    def chunks(self, length: int, most: int) -> Iterator[tuple[Word, int]]:
        """Loops over stretches of `most`, and then gives the rest. Each is a start and a length."""
        if length >= most:
            with self.loop(length // most) as turn:
                yield self.sum([turn], [most]), most
        if length % most:
            yield length - length % most, length % most

    def reserve(self, size: int) -> tuple[ir.Value, range]:
        """The lowest stretch of scratch memory that is free, so that the cache holds it."""
        size, start = -(-size // LINE) * LINE, 0
        for taken in sorted(self.in_use, key=lambda stretch: stretch.start):
            if taken.start < start + size:
                start = max(start, taken.stop)
        stretch = range(start, start + size)
        self.in_use.add(stretch)
        self.scratch_bytes = max(self.scratch_bytes, stretch.stop)
        return self.moved(self._scratch, start), stretch

    def new_row(self, shape: Sequence[int], dtype: np.dtype) -> Row:
        """Its elements are yet to be `put`."""
        size = math.prod(shape)
        if size <= _MOST_IN_REGISTERS:
            return self.row_at(
                self.variable(ir.ArrayType(self.math.type_of(dtype), size)), shape, dtype
            )
        address, stretch = self.reserve(size * LANES * dtype.itemsize)
        row = self.row_at(address, shape, dtype)
        return dataclasses.replace(row, stretches=frozenset([stretch]))

    def row_at(self, address: ir.Value, shape: Sequence[int], dtype: np.dtype) -> Row:
        def at(place: Place) -> ir.Value:
            return self.math.load(self.element(row, place), dtype, repeats=False)

        row = Row(tuple(shape), dtype, at, address=address)
        return row

    def element(self, row: Row, place: Place) -> ir.Value:
        return self.moved(row.address, self.flat(place, row.shape), LANES * row.dtype.itemsize)

    def put(self, row: Row, place: Place, vector: ir.Value) -> None:
        self.builder.store(vector, self.element(row, place), align=1)

    def fill(
        self, target: Row, source: Row, where: Callable[[Place], Iterable[Word]] = iter
    ) -> None:
        """`where` gives, for a place in the source, the place in the target."""
        with self.each(source.shape) as place:
            self.put(target, tuple(where(place)), source.at(place))

    def stored(self, row: Row) -> Row:
        if row.address is not None:
            return row
        copy = self.new_row(row.shape, row.dtype)
        self.fill(copy, row)
        return copy

    def cheap(self, row: Row) -> Row:
        """For reading its elements more than once."""
        return self.stored(row) if row.cost else row

    def constant(self, value: np.ndarray, shape: Sequence[int] = ()) -> Row:
        vector = self.math.constant(value)
        return Row(tuple(shape), value.dtype, lambda _: vector)

    def converted(self, row: Row, dtype: np.dtype) -> Row:
        def at(place: Place) -> ir.Value:
            return self.math.convert(row.at(place), row.dtype, dtype)

        return row if row.dtype == dtype else Row(row.shape, dtype, at, row.cost + 1, row.stretches)

    def reshaped(self, row: Row, shape: Sequence[int]) -> Row:
        if row.address is not None:
            again = self.row_at(row.address, shape, row.dtype)
            return dataclasses.replace(again, stretches=row.stretches)
        if [n for n in row.shape if n > 1] != [n for n in shape if n > 1]:
            return row.view(shape, lambda place: self.unflat(self.flat(place, shape), row.shape))

        def source(place: Place) -> Iterator[Word]:
            long = (x for x, size in zip(place, shape, strict=True) if size > 1)
            return (next(long) if size > 1 else 0 for size in row.shape)

        return row.view(shape, source)


def transposed(row: Row, order: Sequence[int]) -> Row:
    if list(order) == sorted(order):
        return row
    return row.view([row.shape[n] for n in order], lambda x: (x[n] for n in np.argsort(order)))


def spread(row: Row, shape: Shape) -> Row:
    """Repeated along its axes of size 1, or along all axes if it has none."""
    if row.shape == shape:
        return row
    return row.view(
        shape, lambda x: (0 if n == 1 else i for i, n in zip(x, row.shape, strict=False))
    )
