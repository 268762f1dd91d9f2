"""Emits the addressing of a kernel's buffers, and passes over one row of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import INT32, POINTER, WORD, Arithmetic, declare
from jaxscatter._cpu.formats import BUFFER, SLAB
from jaxscatter._cpu.kernel import ALIGNED, Access, Kernel
from jaxscatter._dtypes import arithmetic_dtype, is_inexact

_BYTE = ir.IntType(8)
_CACHE_LINE = 64

# The new elements of the outputs, from where they lie in the row.
Chunk = Callable[[Arithmetic, ir.Value], Sequence[ir.Value]]


def _bytes_in(vector: ir.VectorType) -> int:
    return vector.count * int(vector.element.intrinsic_name[1:]) // 8


def slab_words(kernel: Kernel) -> int:
    return SLAB.sizes + kernel.size_words + len(BUFFER) * len(kernel.buffers)


@contextlib.contextmanager
def counted_loop(builder: ir.IRBuilder, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    before = builder.block
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    counter = builder.phi(WORD)
    counter.add_incoming(WORD(0), before)
    builder.cbranch(builder.icmp_signed("<", counter, stop), body, after)
    builder.position_at_end(body)
    yield counter
    counter.add_incoming(builder.add(counter, WORD(step)), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


class Rows:
    """The rows at one place in a slab. Buffers go by their number in `Kernel.buffers`.

    Attributes:
      counters, piece, position, further, sample: the place, which emitters move as they go.
        `further` has the positions of the indices after the first.
      held: whether the output's row is the copy that follows the slab.
    """

    def __init__(self, builder: ir.IRBuilder, kernel: Kernel, slab: ir.Value):
        self.builder, self.kernel, self.slab = builder, kernel, slab
        self.counters = [WORD(0)] * 3
        self.piece = self.position = self.sample = WORD(0)
        self.further = [WORD(0) for _ in kernel.indices[1:]]
        self.held = False

    def word_address(self, offset: int) -> ir.Value:
        return self.offset(self.slab, WORD(offset), 8)

    def word(self, offset: int, known: int | None = None) -> ir.Value:
        if known is not None:
            return WORD(known)
        return self.builder.load(self.word_address(offset), typ=WORD)

    def field(self, number: int, field: int) -> ir.Value:
        access: Access = self.kernel.buffers[number]
        known = {
            BUFFER.inner: access.inner_step,
            BUFFER.piece: access.piece_step,
            BUFFER.position: access.position_step,
        }
        offset = SLAB.sizes + self.kernel.size_words + len(BUFFER) * number + field
        return self.word(offset, known.get(field))

    def pieces(self) -> ir.Value:
        return self.word(SLAB.pieces, self.kernel.pieces)

    def width(self) -> ir.Value:
        return self.word(SLAB.width, self.kernel.width)

    def offset(self, address: ir.Value, count: ir.Value, step: Any) -> ir.Value:
        distance = self.builder.mul(count, WORD(step) if isinstance(step, int) else step)
        return self.builder.gep(address, [distance], source_etype=_BYTE)

    def vector(self, words: Sequence[ir.Value], element: ir.Type) -> ir.Value:
        vector = ir.Constant(ir.VectorType(element, len(words)), None)
        for lane, word in enumerate(words):
            vector = self.builder.insert_element(
                vector, self.builder.trunc(word, element), WORD(lane)
            )
        return vector

    def address(self, number: int) -> ir.Value:
        """Where the current piece of a buffer's row starts."""
        if self.held and number == 0:
            row = self.word_address(slab_words(self.kernel))
            return self.offset(row, self.piece, self.field(number, BUFFER.piece))
        address = self.builder.inttoptr(self.field(number, BUFFER.address), POINTER)
        positions: dict[Any, ir.Value] = dict(enumerate([self.position, *self.further]))
        positions |= {None: WORD(0), "spills": self.sample}
        counts = (*self.counters, self.piece, positions[self.kernel.buffers[number].index])
        for count, field in zip(counts, BUFFER[1:], strict=True):
            address = self.offset(address, count, self.field(number, field))
        return address

    def element(self, number: int, start: ir.Value) -> ir.Value:
        access = self.kernel.buffers[number]
        return self.offset(
            self.address(number), start, access.dtype.itemsize * (not access.repeats)
        )

    def range(self, stop: ir.Value, step: int) -> contextlib.AbstractContextManager[ir.Value]:
        return counted_loop(self.builder, stop, step)

    @contextlib.contextmanager
    def each_piece(self) -> Iterator[None]:
        with self.range(self.pieces(), 1) as self.piece:
            yield
        self.piece = WORD(0)

    def prefetch_lines(self, address: ir.Value, length: ir.Value, reused: bool = True) -> None:
        builder = self.builder
        last = builder.sub(length, WORD(1))  # an unaligned stretch reaches into one more line
        stop = builder.add(last, WORD(_CACHE_LINE))
        with self.range(stop, _CACHE_LINE) as offset:
            offset = builder.select(builder.icmp_signed("<", offset, last), offset, last)
            arguments = [self.offset(address, offset, 1), INT32(0), INT32(3 * reused), INT32(1)]
            intrinsic = declare(builder.module, "llvm.prefetch.p0", arguments, ir.VoidType())
            self.builder.call(intrinsic, arguments)

    def _chunks(self) -> Iterator[tuple[Arithmetic, ir.Value]]:
        """Covers a piece in whole vectors, and what is left in halves of the last one."""
        builder, width, known = self.builder, self.width(), self.kernel.width
        lanes = max(16, _CACHE_LINE // self.kernel.operands[0].dtype.itemsize)
        if known is None or known >= lanes:
            with self.range(builder.and_(width, WORD(-lanes)), lanes) as start:
                yield Arithmetic(builder, lanes), start
        while lanes := lanes // 2:
            if known is None or known & lanes:
                needed = builder.icmp_signed("!=", builder.and_(width, WORD(lanes)), WORD(0))
                with builder.if_then(needed):
                    yield Arithmetic(builder, lanes), builder.and_(width, WORD(-2 * lanes))

    def store(self, values: Sequence[ir.Value], start: ir.Value) -> None:
        for number, value in enumerate(values):
            store = self.builder.store(value, self.element(number, start), align=1)
            if self.kernel.bypasses_cache and _bytes_in(value.type) >= ALIGNED:
                store.align = ALIGNED
                store.set_metadata("nontemporal", self.builder.module.add_metadata([INT32(1)]))

    def write_piece(self, chunk: Chunk) -> None:
        for arithmetic, start in self._chunks():
            self.store(chunk(arithmetic, start), start)

    def move_row(self, to_held: bool) -> None:
        def chunk(arithmetic: Arithmetic, start: ir.Value) -> Sequence[ir.Value]:
            self.held = not to_held
            value = arithmetic.load(self.element(0, start), self.kernel.operands[0].dtype, False)
            self.held = to_held
            return [value]

        with self.each_piece():
            self.write_piece(chunk)

    def sum_piece(self, chunk: Chunk) -> None:
        """Keeps a vector of partial sums for each length of chunk, and adds them up at the end."""
        builder, dtype = self.builder, self.kernel.operands[0].dtype
        wide = terms = arithmetic_dtype(dtype)
        if self.kernel.sums_widely and is_inexact(terms):
            wide = np.promote_types(terms, np.float64)
        partial_sums = []
        before = builder.block
        for arithmetic, start in self._chunks():
            with builder.goto_entry_block():
                builder.position_at_start(builder.block)
                cell = builder.alloca(arithmetic.type_of(wide))
            with builder.goto_block(before):
                builder.store(arithmetic.zeros(wide), cell)
            addend = arithmetic.convert(chunk(arithmetic, start)[0], terms, wide)
            builder.store(arithmetic.add(builder.load(cell), addend, wide), cell)
            partial_sums.append((arithmetic, cell))
        single = Arithmetic(builder, 1)
        total, *others = (each.total(builder.load(cell), wide) for each, cell in partial_sums)
        for other in others:
            total = single.add(total, other, wide)
        self.store([single.convert(total, wide, dtype)], WORD(0))
