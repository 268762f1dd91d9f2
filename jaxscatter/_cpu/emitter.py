"""Loops, addresses and scratch memory, as LLVM instructions."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import INT32, POINTER, WORD, Arithmetic, declare

LANES = 16
LINE = 64
_MOST_UNROLLED = 4
_BYTE = ir.IntType(8)

type Word = int | ir.Value
type Place = tuple[Word, ...]  # of one element in an array
type Filler = Callable[[Arithmetic, Word], ir.Value]  # the vector from an element's number on


def filled_with(value: np.ndarray) -> Filler:
    return lambda math, _: math.constant(value)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def word(x: Word) -> ir.Value:
    return WORD(int(x)) if isinstance(x, int | np.integer) else x


class Emitter:
    """Writes one function.

    Attributes:
      in_use: the stretches of scratch memory that `reserve` may not give.
      scratch_bytes: how much of it the function needs.
    """

    def __init__(self, builder: ir.IRBuilder, scratch: ir.Value):
        self.builder, self.math, self.scratch = builder, Arithmetic(builder, LANES), scratch
        self.in_use: set[range] = set()
        self.scratch_bytes = 0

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

    def lesser(self, x: Word, y: Word) -> ir.Value:
        x, y = word(x), word(y)
        return self.builder.select(self.builder.icmp_unsigned("<", x, y), x, y)

    def greater(self, x: Word, y: Word) -> ir.Value:
        x, y = word(x), word(y)
        return self.builder.select(self.builder.icmp_unsigned(">", x, y), x, y)

    def read(self, address: ir.Value, number: Word, size: int = 8) -> ir.Value:
        """One of an array's unsigned integers of `size` bytes, as a word."""
        found = self.builder.load(self.moved(address, number, size), typ=ir.IntType(8 * size))
        return self.builder.zext(found, WORD)

    def write(self, address: ir.Value, number: Word, size: int, x: Word) -> None:
        narrow = self.builder.trunc(word(x), ir.IntType(8 * size))
        self.builder.store(narrow, self.moved(address, number, size))

    def prefetch(self, address: ir.Value) -> None:
        """Any address will do, since this never faults."""
        arguments = [address, INT32(0), INT32(3), INT32(1)]
        function = declare(self.builder.module, "llvm.prefetch.p0", arguments, ir.VoidType())
        self.builder.call(function, arguments)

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
        if not (isinstance(turns, int) and turns <= _MOST_UNROLLED):
            branch.set_metadata("llvm.loop", self._kept_as_a_loop())
        builder.position_at_end(after)

    @contextlib.contextmanager
    def between(self, start: Word, stop: Word, step: int = 1) -> Iterator[Word]:
        """Loops as `range` does."""
        builder, start, stop = self.builder, word(start), word(stop)
        with builder.if_then(builder.icmp_signed("<", start, stop)):
            turns = builder.udiv(word(self.sum([stop, start], [1, -1], step - 1)), WORD(step))
            with self.loop(turns) as turn:
                yield self.sum([turn], [step], start)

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

    def set_all(
        self, target: ir.Value, start: Word, stop: Word, dtype: np.dtype, source: Filler
    ) -> None:
        """Sets a stretch of an array."""
        rest = self.builder.urem(word(self.sum([stop, start], [1, -1])), WORD(LANES))
        middle = self.sum([stop, rest], [1, -1])
        for lanes, first, last in (LANES, start, middle), (1, middle, stop):
            with self.between(first, last, lanes) as at:
                vector = source(Arithmetic(self.builder, lanes), at)
                self.builder.store(vector, self.moved(target, at, dtype.itemsize), align=1)

    def reserve(self, size: int) -> tuple[ir.Value, range]:
        """The lowest stretch of scratch memory that is free, so that the cache holds it."""
        size, start = -(-size // LINE) * LINE, 0
        for taken in sorted(self.in_use, key=lambda stretch: stretch.start):
            if taken.start < start + size:
                start = max(start, taken.stop)
        stretch = range(start, start + size)
        self.in_use.add(stretch)
        self.scratch_bytes = max(self.scratch_bytes, stretch.stop)
        return self.moved(self.scratch, start), stretch
