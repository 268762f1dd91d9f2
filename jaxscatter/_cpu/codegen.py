"""Emits the operations that specialise one of `loops` to a `Kernel`, as an LLVM module."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from llvmlite import ir

from jaxscatter._cpu.arithmetic import WORD, Arithmetic, declare
from jaxscatter._cpu.formats import BUFFER, SLAB
from jaxscatter._cpu.kernel import Access, Kernel

ENTRY = "entry"
POINTER = ir.PointerType()
_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)
_CACHE_LINE = 64
_PREFETCH_BYTES = 512  # on longer rows the hardware takes over
_RUNS_AHEAD = 8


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

    if kernel.coordinates:
        define(_Operation.read_index)
    find, apply, prefetch = map(define, (_Operation.find, _Operation.apply, _Operation.prefetch))
    if kernel.owned:
        ring = builder.alloca(WORD, 2 * kernel.lookahead)
        operations = [ring, find, apply, prefetch, define(_Operation.screen), _owner_of(module)]
    else:
        define(_Operation.miss)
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

    def read_index(self) -> ir.Value:
        builder, dtype = self.builder, self.kernel.buffers[-1].dtype
        address = self._offset(self._address(-1), self.position, dtype.itemsize)
        index = builder.load(address, typ=ir.IntType(8 * dtype.itemsize), align=1)
        return (builder.sext if dtype.kind == "i" else builder.zext)(index, WORD)

    def find(self) -> ir.Value | None:
        if not self.kernel.coordinates:
            return None
        signed = WORD(int(self.kernel.buffers[-1].dtype.kind == "i"))
        return self._call("locate", *self._index_reader(), signed)

    def screen(self) -> ir.Value:
        owner = self.position
        return self._call("candidates", owner, *self._index_reader(), _owner_of(self.module))

    def apply(self) -> None:
        if self.kernel.body is None:
            return
        operands = self.kernel.buffers[: -1 if self.kernel.coordinates else None]
        scalars = [jax.ShapeDtypeStruct((), access.dtype) for access in operands]
        with jax.enable_x64(True):
            jaxpr = jax.make_jaxpr(self.kernel.body)(*scalars).jaxpr
        rows = [self._address(number) for number in range(len(operands))]

        def chunk(arithmetic: Arithmetic, start: ir.Value) -> ir.Value:
            inputs = [
                arithmetic.load(self._element(row, start, access), access.dtype, access.repeats)
                for row, access in zip(rows, operands, strict=True)
            ]
            return arithmetic.evaluate(jaxpr, inputs)[0]

        self._write_row(chunk)

    def miss(self) -> None:
        if self.kernel.fills:
            fill, dtype = self._word_address(SLAB.fill), self.kernel.buffers[0].dtype
            self._write_row(lambda arithmetic, _: arithmetic.load(fill, dtype, repeats=True))

    def visit(self) -> ir.Value:
        """Applies one value, and returns whether its index was out of range instead."""
        position = self._call("find", WORD(0))
        with self.builder.if_then(self.builder.icmp_signed("<", position, WORD(0)), likely=False):
            self._call("miss", WORD(0))
            self.builder.ret(WORD(1))
        return self._call("apply", position)

    def prefetch(self) -> None:
        for number, access in enumerate(self.kernel.buffers):
            if access.prefetch == "row":
                single = self.kernel.width == 1 or access.repeats
                length = self.builder.mul(self._width(), WORD(access.dtype.itemsize))
                short = self.builder.icmp_signed("<", length, WORD(_PREFETCH_BYTES))
                length = self.builder.select(short, length, WORD(_PREFETCH_BYTES))
                self._prefetch_lines(self._address(number), WORD(1) if single else length)

    def prefetch_run(self) -> None:
        builder, middle = self.builder, self.counters[1]
        for number, access in enumerate(self.kernel.buffers):
            if access.prefetch == "run":
                count, step, ahead = SLAB.inner, BUFFER.inner, _RUNS_AHEAD
                if access.indexed:
                    count, step, ahead = SLAB.sizes, BUFFER.position, 1
                self.counters[1] = builder.add(middle, WORD(ahead))
                length = builder.mul(self._word(count), self._field(number, step))
                self._prefetch_lines(self._address(number), length)

    def _index_reader(self) -> tuple[ir.Value, ir.Value]:
        return self.module.get_global("read_index").ptrtoint(WORD), WORD(self.kernel.coordinates)

    def _call(self, name: str, *extra: ir.Value) -> ir.Value:
        arguments = [self.slab, *self.counters, *extra]
        return self.builder.call(declare(self.module, name, arguments), arguments)

    def _word_address(self, offset: int) -> ir.Value:
        return self._offset(self.slab, WORD(offset), 8)

    def _word(self, offset: int) -> ir.Value:
        return self.builder.load(self._word_address(offset), typ=WORD)

    def _field(self, number: int, field: int) -> ir.Value:
        number %= len(self.kernel.buffers)
        access = self.kernel.buffers[number]
        known = {BUFFER.inner: access.inner_step, BUFFER.position: access.position_step}.get(field)
        if known is not None:
            return WORD(known)
        return self._word(SLAB.sizes + self.kernel.coordinates + len(BUFFER) * number + field)

    def _width(self) -> ir.Value:
        return self._word(SLAB.width) if self.kernel.width is None else WORD(self.kernel.width)

    def _offset(self, address: ir.Value, count: ir.Value, step: Any) -> ir.Value:
        distance = self.builder.mul(count, WORD(step) if isinstance(step, int) else step)
        return self.builder.gep(address, [distance], source_etype=_BYTE)

    def _element(self, row: ir.Value, start: ir.Value, access: Access) -> ir.Value:
        return row if access.repeats else self._offset(row, start, access.dtype.itemsize)

    def _address(self, number: int) -> ir.Value:
        """Where a buffer's current row starts."""
        address = self.builder.inttoptr(self._field(number, BUFFER.address), POINTER)
        moves = list(zip(self.counters, (BUFFER.outer, BUFFER.middle, BUFFER.inner), strict=True))
        if self.kernel.buffers[number].indexed:
            moves.append((self.position, BUFFER.position))
        for count, field in moves:
            address = self._offset(address, count, self._field(number, field))
        return address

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

    def _prefetch_lines(self, address: ir.Value, length: ir.Value) -> None:
        builder = self.builder
        last = builder.sub(length, WORD(1))  # an unaligned stretch reaches into one more line
        stop = builder.add(last, WORD(_CACHE_LINE))
        with self._range(stop, _CACHE_LINE) as offset:
            offset = builder.select(builder.icmp_signed("<", offset, last), offset, last)
            arguments = [self._offset(address, offset, 1), _INT32(0), _INT32(3), _INT32(1)]
            intrinsic = declare(self.module, "llvm.prefetch.p0", arguments, ir.VoidType())
            self.builder.call(intrinsic, arguments)

    def _write_row(self, chunk: Callable[[Arithmetic, ir.Value], ir.Value]) -> None:
        """Writes the output's row in whole vectors, and what is left in halves of the last one."""
        builder, output, width = self.builder, self.kernel.buffers[0], self._width()
        row, lanes = self._address(0), max(16, _CACHE_LINE // output.dtype.itemsize)

        def write(count: int, start: ir.Value) -> None:
            value = chunk(Arithmetic(builder, count), start)
            builder.store(value, self._element(row, start, output), align=1)

        known = self.kernel.width
        if known is None or known >= lanes:
            with self._range(builder.and_(width, WORD(-lanes)), lanes) as start:
                write(lanes, start)
        while lanes := lanes // 2:
            if known is None or known & lanes:
                needed = builder.icmp_signed("!=", builder.and_(width, WORD(lanes)), WORD(0))
                with builder.if_then(needed):
                    write(lanes, builder.and_(width, WORD(-2 * lanes)))
