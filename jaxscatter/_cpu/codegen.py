"""Emits the operations that specialise one of `loops` to a `Kernel`, as an LLVM module."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from llvmlite import ir

from jaxscatter._cpu.arithmetic import WORD, Arithmetic, declare
from jaxscatter._cpu.formats import BUFFER, SLAB
from jaxscatter._cpu.kernel import Access, Kernel
from jaxscatter._dtypes import arithmetic_dtype

ENTRY = "entry"
POINTER = ir.PointerType()
_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)
_CACHE_LINE = 64
_PREFETCH_BYTES = 512  # on longer rows the hardware takes over
_RUNS_AHEAD = 8

# The new elements of the outputs, from where they lie in the row.
Chunk = Callable[[Arithmetic, ir.Value], Sequence[ir.Value]]


def loop_names(kernel: Kernel) -> tuple[str, ...]:
    """The functions of `loops` that the kernel's module must be linked with."""
    return ("owned", "locate", "candidates", "owner_of") if kernel.owned else ("direct", "locate")


def _owner_of(module: ir.Module) -> ir.Value:
    return declare(module, "owner_of", [POINTER(None), WORD(0)]).ptrtoint(WORD)


def emit(kernel: Kernel) -> str:
    module = ir.Module()

    def define(method: Callable[["_Operation"], ir.Value | None]) -> ir.Value:
        operation = _Operation(module, method.__name__, kernel)
        result = method(operation)
        operation.builder.ret(WORD(0) if result is None else result)
        return operation.builder.function.ptrtoint(WORD)

    entry = ir.Function(module, ir.FunctionType(WORD, [POINTER]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    # In a private copy the slab's words cannot alias the output, so they stay in registers.
    words = ir.ArrayType(WORD, SLAB.sizes + kernel.coordinates + len(BUFFER) * len(kernel.buffers))
    slab = builder.alloca(words)
    builder.store(builder.load(entry.args[0], typ=words), slab)

    for reader in (_Operation.read_index, _Operation.read_source)[: len(kernel.indices)]:
        define(reader)
    define(_Operation.miss)
    find, apply, prefetch = map(define, (_Operation.find, _Operation.apply, _Operation.prefetch))
    if kernel.owned:
        ring = builder.alloca(WORD, 2 * kernel.lookahead)
        operations = [ring, find, apply, prefetch, define(_Operation.screen), _owner_of(module)]
    else:
        operations = [find, define(_Operation.visit), prefetch, define(_Operation.prefetch_run)]
    arguments = [slab, *operations, WORD(kernel.lookahead)]
    builder.ret(builder.call(declare(module, loop_names(kernel)[0], arguments), arguments))
    return str(module)


class _Operation:
    """One function of (slab, a, b, c, position). Each public method emits the body of one."""

    def __init__(self, module: ir.Module, name: str, kernel: Kernel):
        function = ir.Function(module, ir.FunctionType(WORD, [POINTER, *[WORD] * 4]), name)
        self.module, self.kernel = module, kernel
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.slab, *self.counters, self.position = function.args
        self.piece = self.source = WORD(0)

    def read_index(self) -> ir.Value:
        return self._read(0)

    def read_source(self) -> ir.Value:
        return self._read(1)

    def find(self) -> ir.Value | None:
        return self._locate(0) if self.kernel.indices else None

    def screen(self) -> ir.Value:
        owner = self.position
        return self._call("candidates", owner, *self._index_reader(0), _owner_of(self.module))

    def apply(self) -> None:
        if self.kernel.body is None:
            return
        if len(self.kernel.indices) > 1:
            self.source = self._locate(1)
            self._miss_if_negative(self.source, WORD(0))
        operands = self.kernel.operands
        dtypes = [access.dtype for access in operands]
        if sums := operands[0].repeats:
            dtypes[0] = arithmetic_dtype(dtypes[0])
        with jax.enable_x64(True):
            scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
            jaxpr = jax.make_jaxpr(self.kernel.body)(*scalars).jaxpr

        def chunk(arithmetic: Arithmetic, start: ir.Value) -> Sequence[ir.Value]:
            inputs = [
                arithmetic.load(self._element(number, start), access.dtype, access.repeats)
                for number, access in enumerate(operands)
            ]
            if sums:
                inputs[0] = arithmetic.zeros(dtypes[0])
            return arithmetic.evaluate(jaxpr, inputs)

        with self._each_piece():
            (self._sum_piece if sums else self._write_piece)(chunk)

    def miss(self) -> None:
        if not self.kernel.fills:
            return
        fill, output = self._word_address(SLAB.fill), self.kernel.operands[0]

        def chunk(arithmetic: Arithmetic, _: ir.Value) -> Sequence[ir.Value]:
            return [arithmetic.load(fill, output.dtype, repeats=True)]

        with self._each_piece():
            if output.repeats:
                self._store(chunk(Arithmetic(self.builder, 1), WORD(0)), WORD(0))
            else:
                self._write_piece(chunk)

    def visit(self) -> ir.Value:
        """Applies one value, and returns whether its index was out of range instead."""
        position = self._call("find", WORD(0))
        self._miss_if_negative(position, WORD(1))
        return self._call("apply", position)

    def prefetch(self) -> None:
        builder = self.builder
        if len(self.kernel.indices) > 1:  # a prefetch is harmless at any address
            self.source = self._call("read_source", WORD(0))
        for number, access in enumerate(self.kernel.operands):
            if access.prefetch != "row":
                continue
            length = builder.mul(self._width(), WORD(access.dtype.itemsize))
            length = WORD(1) if self.kernel.width == 1 or access.repeats else length
            earlier = builder.sub(self._pieces(), WORD(1))
            length = builder.add(length, builder.mul(earlier, self._field(number, BUFFER.piece)))
            short = builder.icmp_signed("<", length, WORD(_PREFETCH_BYTES))
            length = builder.select(short, length, WORD(_PREFETCH_BYTES))
            self._prefetch_lines(self._address(number), length)

    def prefetch_run(self) -> None:
        builder, middle = self.builder, self.counters[1]
        for number, access in enumerate(self.kernel.buffers):
            if access.prefetch == "run":
                count, step, ahead = SLAB.inner, BUFFER.inner, _RUNS_AHEAD
                if access.side == "table":
                    count, step, ahead = SLAB.sizes, BUFFER.position, 1
                self.counters[1] = builder.add(middle, WORD(ahead))
                length = builder.mul(self._word(count), self._field(number, step))
                self._prefetch_lines(self._address(number), length)

    def _read(self, which: int) -> ir.Value:
        builder, dtype = self.builder, self.kernel.indices[which].dtype
        address = self._address(len(self.kernel.operands) + which)
        address = self._offset(address, self.position, dtype.itemsize)
        index = builder.load(address, typ=ir.IntType(8 * dtype.itemsize), align=1)
        return (builder.sext if dtype.kind == "i" else builder.zext)(index, WORD)

    def _locate(self, which: int) -> ir.Value:
        signed = WORD(int(self.kernel.indices[which].dtype.kind == "i"))
        sizes = WORD((SLAB.sizes, SLAB.source_size)[which])
        return self._call("locate", *self._index_reader(which), signed, sizes)

    def _index_reader(self, which: int) -> tuple[ir.Value, ir.Value]:
        reader = self.module.get_global(("read_index", "read_source")[which])
        return reader.ptrtoint(WORD), WORD(self.kernel.coordinates)

    def _miss_if_negative(self, position: ir.Value, result: ir.Value) -> None:
        with self.builder.if_then(self.builder.icmp_signed("<", position, WORD(0)), likely=False):
            self._call("miss", WORD(0))
            self.builder.ret(result)

    def _call(self, name: str, *extra: ir.Value) -> ir.Value:
        arguments = [self.slab, *self.counters, *extra]
        return self.builder.call(declare(self.module, name, arguments), arguments)

    def _word_address(self, offset: int) -> ir.Value:
        return self._offset(self.slab, WORD(offset), 8)

    def _word(self, offset: int, known: int | None = None) -> ir.Value:
        if known is not None:
            return WORD(known)
        return self.builder.load(self._word_address(offset), typ=WORD)

    def _field(self, number: int, field: int) -> ir.Value:
        access: Access = self.kernel.buffers[number]
        known = {
            BUFFER.inner: access.inner_step,
            BUFFER.piece: access.piece_step,
            BUFFER.position: access.position_step,
        }
        offset = SLAB.sizes + self.kernel.coordinates + len(BUFFER) * number + field
        return self._word(offset, known.get(field))

    def _pieces(self) -> ir.Value:
        return self._word(SLAB.pieces, self.kernel.pieces)

    def _width(self) -> ir.Value:
        return self._word(SLAB.width, self.kernel.width)

    def _offset(self, address: ir.Value, count: ir.Value, step: Any) -> ir.Value:
        distance = self.builder.mul(count, WORD(step) if isinstance(step, int) else step)
        return self.builder.gep(address, [distance], source_etype=_BYTE)

    def _address(self, number: int) -> ir.Value:
        """Where the current piece of a buffer's row starts."""
        address = self.builder.inttoptr(self._field(number, BUFFER.address), POINTER)
        position = {"values": WORD(0), "table": self.position, "source": self.source}
        counts = (*self.counters, self.piece, position[self.kernel.buffers[number].side])
        for count, field in zip(counts, BUFFER[1:], strict=True):
            address = self._offset(address, count, self._field(number, field))
        return address

    def _element(self, number: int, start: ir.Value) -> ir.Value:
        access = self.kernel.buffers[number]
        return self._offset(
            self._address(number), start, access.dtype.itemsize * (not access.repeats)
        )

    @contextlib.contextmanager
    def _range(self, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        builder, before = self.builder, self.builder.block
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

    @contextlib.contextmanager
    def _each_piece(self) -> Iterator[None]:
        with self._range(self._pieces(), 1) as self.piece:
            yield

    def _prefetch_lines(self, address: ir.Value, length: ir.Value) -> None:
        builder = self.builder
        last = builder.sub(length, WORD(1))  # an unaligned stretch reaches into one more line
        stop = builder.add(last, WORD(_CACHE_LINE))
        with self._range(stop, _CACHE_LINE) as offset:
            offset = builder.select(builder.icmp_signed("<", offset, last), offset, last)
            arguments = [self._offset(address, offset, 1), _INT32(0), _INT32(3), _INT32(1)]
            intrinsic = declare(self.module, "llvm.prefetch.p0", arguments, ir.VoidType())
            self.builder.call(intrinsic, arguments)

    def _chunks(self) -> Iterator[tuple[Arithmetic, ir.Value]]:
        """Covers a piece in whole vectors, and what is left in halves of the last one."""
        builder, width, known = self.builder, self._width(), self.kernel.width
        lanes = max(16, _CACHE_LINE // self.kernel.operands[0].dtype.itemsize)
        if known is None or known >= lanes:
            with self._range(builder.and_(width, WORD(-lanes)), lanes) as start:
                yield Arithmetic(builder, lanes), start
        while lanes := lanes // 2:
            if known is None or known & lanes:
                needed = builder.icmp_signed("!=", builder.and_(width, WORD(lanes)), WORD(0))
                with builder.if_then(needed):
                    yield Arithmetic(builder, lanes), builder.and_(width, WORD(-2 * lanes))

    def _store(self, values: Sequence[ir.Value], start: ir.Value) -> None:
        for number, value in enumerate(values):
            self.builder.store(value, self._element(number, start), align=1)

    def _write_piece(self, chunk: Chunk) -> None:
        for arithmetic, start in self._chunks():
            self._store(chunk(arithmetic, start), start)

    def _sum_piece(self, chunk: Chunk) -> None:
        """Keeps a vector of partial sums for each length of chunk, and adds them up at the end."""
        builder, dtype = self.builder, self.kernel.operands[0].dtype
        wide, partial_sums = arithmetic_dtype(dtype), []
        before = builder.block
        for arithmetic, start in self._chunks():
            with builder.goto_entry_block():
                builder.position_at_start(builder.block)
                cell = builder.alloca(arithmetic.type_of(wide))
            with builder.goto_block(before):
                builder.store(arithmetic.zeros(wide), cell)
            builder.store(arithmetic.add(builder.load(cell), *chunk(arithmetic, start), wide), cell)
            partial_sums.append((arithmetic, cell))
        single = Arithmetic(builder, 1)
        total, *others = (each.total(builder.load(cell), wide) for each, cell in partial_sums)
        for other in others:
            total = single.add(total, other, wide)
        self._store([single.convert(total, wide, dtype)], WORD(0))
