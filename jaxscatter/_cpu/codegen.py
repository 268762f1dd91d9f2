"""Emits the operations that specialise one of `loops` to a `Kernel`, as an LLVM module."""

import functools
from collections.abc import Callable, Sequence

import jax
from llvmlite import ir

from jaxscatter._cpu.arithmetic import INT32, POINTER, WORD, Arithmetic, declare
from jaxscatter._cpu.formats import BATCH, BUFFER, SLAB
from jaxscatter._cpu.kernel import Kernel
from jaxscatter._cpu.rows import Rows, slab_words
from jaxscatter._cpu.spills import Spills
from jaxscatter._dtypes import arithmetic_dtype

ENTRY, SPILL = "entry", "spill"
_ZERO = WORD(0)
_PREFETCH_BYTES = 512  # on longer rows the hardware takes over
_RUNS_AHEAD = 8
_GOLDEN_RATIO = 0x9E3779B1  # of 2**32: multiplying by it spreads neighbours evenly
_SCREENED_LANES = 16
_HELD_WORDS = 128  # after the private slab, for the longest row that a kernel holds


def loop_names(kernel: Kernel) -> tuple[str, ...]:
    """The functions of `loops` that the kernel's module must be linked with."""
    return kernel.loop, "locate"


def _reader_name(which: int) -> str:
    return f"read_index_{which}" if which else "read_index"


def emit(kernel: Kernel) -> str:
    module = ir.Module()

    def define(method: Callable[[_Operation], ir.Value | None], name: str = "") -> ir.Value:
        operation = _Operation(module, name or method.__name__, kernel)
        result = method(operation)
        operation.builder.ret(WORD(0) if result is None else result)
        return operation.builder.function.ptrtoint(WORD)

    entry = ir.Function(module, ir.FunctionType(WORD, [POINTER]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    # In a private copy the slab's words cannot alias the output, so they stay in registers.
    words = ir.ArrayType(WORD, slab_words(kernel))
    slab = builder.alloca(ir.ArrayType(WORD, words.count + _HELD_WORDS * kernel.holds))
    slab.type = POINTER  # llvmlite would insist on the array's own type
    builder.store(builder.load(entry.args[0], typ=words), slab)

    readers = [
        define(functools.partial(_Operation.read_index, which=which), _reader_name(which))
        for which in range(len(kernel.indices))
    ]
    define(_Operation.miss)
    if kernel.spilling:
        define(_Operation.spill)
        module.get_global(SPILL).attributes.add("noinline")
    find, apply, prefetch = map(define, (_Operation.find, _Operation.apply, _Operation.prefetch))
    lookahead = WORD(kernel.lookahead)
    if kernel.loop == "bounds":
        operations = [*readers, WORD(int(kernel.indices[0].dtype.kind == "i"))]
    elif kernel.loop == "owned":
        ring = builder.alloca(WORD, 2 * kernel.lookahead)
        screen, owner_of = define(_Operation.screen), define(_Operation.owner_of)
        operations = [ring, find, apply, prefetch, screen, owner_of, lookahead]
    else:
        visit, batch = define(_Operation.visit), WORD(0)
        if kernel.holds:
            define(_Operation.apply_held)
            batch = define(_Operation.visit_run)
        elif kernel.width == 1 and kernel.body and not kernel.lookahead:
            define(_Operation.apply_unsampled)
            define(_Operation.visit_unsampled)
            batch = define(_Operation.visit_batch)
        operations = [find, visit, prefetch, lookahead, batch]
    define(_Operation.prefetch_run)
    define(_Operation.rewind_samples)

    rows = Rows(builder, kernel, slab)
    builder.store(builder.ptrtoint(entry.args[0], WORD), rows.word_address(SLAB.original))
    with rows.range(rows.word(SLAB.outer), 1) as a, rows.range(rows.word(SLAB.middle), 1) as b:
        for name in ("prefetch_run", "rewind_samples"):
            builder.call(module.get_global(name), [slab, a, b, WORD(0), WORD(0)])
        arguments = [slab, a, b, *operations]
        builder.call(declare(module, kernel.loop, arguments), arguments)
    if kernel.bypasses_cache:  # such stores are not ordered with the others
        builder.fence("seq_cst")
    builder.ret(rows.word(SLAB.lost))
    return str(module)


class _Operation(Spills):
    """One function of (slab, a, b, c, position). Each public method emits the body of one."""

    def __init__(self, module: ir.Module, name: str, kernel: Kernel):
        function = ir.Function(module, ir.FunctionType(WORD, [POINTER, *[WORD] * 4]), name)
        super().__init__(ir.IRBuilder(function.append_basic_block()), kernel, function.args[0])
        self.module = module
        _, *self.counters, self.position = function.args

    def read_index(self, which: int) -> ir.Value:
        builder, dtype = self.builder, self.kernel.indices[which].dtype
        address = self.address(len(self.kernel.operands) + which)
        address = self.offset(address, self.position, dtype.itemsize)
        index = builder.load(address, typ=ir.IntType(8 * dtype.itemsize), align=1)
        return (builder.sext if dtype.kind == "i" else builder.zext)(index, WORD)

    def find(self) -> ir.Value | None:
        return self._locate(0) if self.kernel.indices else None

    def owner_of(self) -> ir.Value:
        owners = self._owners(self.vector([self.position], INT32))
        return self.builder.zext(self.builder.extract_element(owners, WORD(0)), WORD)

    def screen(self) -> ir.Value:
        """A bit for each of the next 64 values that is this owner's, or not plainly in range."""
        builder, first, bits = self.builder, self.counters[2], WORD(0)
        index_type = WORD if self.kernel.indices[0].dtype.itemsize > 4 else INT32
        owner = self.vector([self.position] * _SCREENED_LANES, INT32)
        for start in range(0, 64, _SCREENED_LANES):
            position, wanted = ir.Constant(owner.type, None), []
            for axis in range(self.kernel.coordinates):
                reads = []
                for lane in range(start, start + _SCREENED_LANES):
                    self.counters[2] = builder.add(first, WORD(lane))
                    reads.append(self._call("read_index", WORD(axis)))
                sizes = [self.word(SLAB.sizes + axis)] * _SCREENED_LANES
                pair = self.vector(reads, index_type), self.vector(sizes, index_type)
                wanted.append(builder.icmp_unsigned(">=", *pair))
                if index_type is INT32:  # a negative index can pass for one into a very long axis
                    wanted.append(builder.icmp_signed("<", pair[0], ir.Constant(owner.type, None)))
                index, size = (builder.trunc(x, owner.type) for x in pair)
                position = builder.add(builder.mul(position, size), index)
            wanted.append(builder.icmp_unsigned("==", self._owners(position), owner))
            mask = builder.bitcast(
                functools.reduce(builder.or_, wanted), ir.IntType(_SCREENED_LANES)
            )
            bits = builder.or_(bits, builder.shl(builder.zext(mask, WORD), WORD(start)))
        return bits

    def apply(self) -> None:
        if self.kernel.spilling:
            self.spill_at_sample()
        self.apply_unsampled()

    def apply_unsampled(self) -> None:
        if self.kernel.body is None:
            return
        for which in range(1, len(self.kernel.indices)):
            self.further[which - 1] = self._locate(which)
            self._miss_if_negative(self.further[which - 1])
        operands = self.kernel.operands
        dtypes = [access.dtype for access in operands]
        if sums := operands[0].repeats:
            dtypes[0] = arithmetic_dtype(dtypes[0])
        with jax.enable_x64(True):
            scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
            jaxpr = jax.make_jaxpr(self.kernel.body)(*scalars).jaxpr

        def chunk(arithmetic: Arithmetic, start: ir.Value) -> Sequence[ir.Value]:
            inputs = [
                arithmetic.load(self.element(number, start), access.dtype, access.repeats)
                for number, access in enumerate(operands)
            ]
            if sums:
                inputs[0] = arithmetic.zeros(dtypes[0])
            return arithmetic.evaluate(jaxpr, inputs)

        with self.each_piece():
            (self.sum_piece if sums else self.write_piece)(chunk)

    def apply_held(self) -> None:
        self.held = True
        self.apply_unsampled()

    def miss(self) -> None:
        self.builder.store(WORD(1), self.word_address(SLAB.lost))
        if not self.kernel.fills:
            return
        fill, output = self.word_address(SLAB.fill), self.kernel.operands[0]

        def chunk(arithmetic: Arithmetic, _: ir.Value) -> Sequence[ir.Value]:
            return [arithmetic.load(fill, output.dtype, repeats=True)]

        with self.each_piece():
            if output.repeats:
                self.store(chunk(Arithmetic(self.builder, 1), WORD(0)), WORD(0))
            else:
                self.write_piece(chunk)

    def visit(self, apply: str = "apply") -> None:
        position = self._call("find", WORD(0))
        self._miss_if_negative(position)
        self._call(apply, position)

    def visit_unsampled(self) -> None:
        self.visit("apply_unsampled")

    def visit_batch(self) -> ir.Value:
        """A run of equal indices is located once, so that LLVM keeps its total in a register."""
        builder, output, first = self.builder, self.kernel.operands[0], self.counters[2]

        def each(name: str, position: ir.Value) -> list[ir.Value]:
            results = []
            for offset in range(BATCH):
                self.counters[2] = builder.add(first, WORD(offset))
                results.append(self._call(name, position))
            self.counters[2] = first
            return results

        if self.kernel.spilling:
            self.counters[2] = builder.add(first, WORD(BATCH - 1))
            with builder.if_then(self.reaches_sample(), likely=False):
                self.counters[2] = first
                self._call("visit", WORD(0))
                builder.ret(builder.add(first, WORD(1)))
            self.counters[2] = first
        if output.index == 0 and output.inner_step == 0 and self.kernel.coordinates == 1:
            indices = each("read_index", WORD(0))
            element = ir.IntType(8 * self.kernel.indices[0].dtype.itemsize)
            pair = self.vector(indices, element), self.vector(indices[:1] * BATCH, element)
            differing = builder.bitcast(builder.icmp_signed("!=", *pair), ir.IntType(BATCH))
            with builder.if_then(builder.icmp_signed("==", differing, differing.type(0))):
                position = self._call("find", WORD(0))
                with builder.if_then(builder.icmp_signed(">=", position, WORD(0))):
                    each("apply_unsampled", position)
                    builder.ret(builder.add(first, WORD(BATCH)))
        each("visit_unsampled", WORD(0))
        return builder.add(first, WORD(BATCH))

    def visit_run(self) -> ir.Value:
        builder, first, stop = self.builder, self.counters[2], self.position
        if self.kernel.spilling:  # a run stops short of a sample, which is visited alone
            with builder.if_then(self.reaches_sample(), likely=False):
                self._call("visit", WORD(0))
                builder.ret(builder.add(first, WORD(1)))
            sample = builder.add(first, self.values_before_sample())
            stop = builder.select(builder.icmp_signed("<", sample, stop), sample, stop)
        self.position = self._call("find", WORD(0))
        self._miss_if_negative(self.position, builder.add(first, WORD(1)))
        index = self._call("read_index", WORD(0))
        self.move_row(to_held=True)

        before, (loop, test, after) = (
            builder.block,
            (builder.append_basic_block() for _ in range(3)),
        )
        builder.branch(loop)
        builder.position_at_end(loop)
        current = builder.phi(WORD)
        current.add_incoming(first, before)
        self.counters[2] = builder.add(current, WORD(self.kernel.lookahead))
        self._call("prefetch", self.position)
        self.counters[2] = current
        self._call("apply_held", self.position)
        self.counters[2] = following = builder.add(current, WORD(1))
        builder.cbranch(builder.icmp_signed("<", following, stop), test, after)
        builder.position_at_end(test)
        current.add_incoming(following, test)
        builder.cbranch(
            builder.icmp_signed("==", self._call("read_index", WORD(0)), index), loop, after
        )
        builder.position_at_end(after)

        self.counters[2] = first
        self.move_row(to_held=False)
        return following

    def prefetch(self) -> None:
        builder = self.builder
        others = range(1, len(self.kernel.indices))  # a prefetch is harmless at any address
        self.further = [self._call(_reader_name(which), WORD(0)) for which in others]
        for number, access in enumerate(self.kernel.operands):
            if access.prefetch != "row":
                continue
            length = builder.mul(self.width(), WORD(access.dtype.itemsize))
            length = WORD(1) if self.kernel.width == 1 or access.repeats else length
            earlier = builder.sub(self.pieces(), WORD(1))
            length = builder.add(length, builder.mul(earlier, self.field(number, BUFFER.piece)))
            short = builder.icmp_signed("<", length, WORD(_PREFETCH_BYTES))
            length = builder.select(short, length, WORD(_PREFETCH_BYTES))
            self.prefetch_lines(self.address(number), length, reused=access.index is not None)

    def prefetch_run(self) -> None:
        builder, middle = self.builder, self.counters[1]
        for number, access in enumerate(self.kernel.buffers):
            if access.prefetch == "run":
                count, step, ahead = SLAB.inner, BUFFER.inner, _RUNS_AHEAD
                if access.index == 0:
                    count, step, ahead = SLAB.sizes, BUFFER.position, 1
                self.counters[1] = builder.add(middle, WORD(ahead))
                length = builder.mul(self.word(count), self.field(number, step))
                self.prefetch_lines(self.address(number), length)

    def _owners(self, positions: ir.Value) -> ir.Value:
        """Deals out blocks of positions by a hash, which balances sorted and skewed indices."""
        builder = self.builder
        words = (
            self.word(SLAB.position_shift),
            WORD(_GOLDEN_RATIO),
            self.word(SLAB.owners),
            WORD(16),
        )
        shift, ratio, owners, half = (self.vector([x] * positions.type.count, INT32) for x in words)
        fraction = builder.lshr(builder.mul(builder.lshr(positions, shift), ratio), half)
        return builder.lshr(builder.mul(fraction, owners), half)

    def _locate(self, which: int) -> ir.Value:
        signed = WORD(int(self.kernel.indices[which].dtype.kind == "i"))
        reader = self.module.get_global(_reader_name(which)).ptrtoint(WORD)
        first = self.kernel.coordinates
        rank, sizes = (1, SLAB.sizes + first + which - 1) if which else (first, SLAB.sizes)
        return self._call("locate", reader, WORD(rank), signed, WORD(sizes))

    def _miss_if_negative(self, position: ir.Value, result: ir.Value = _ZERO) -> None:
        with self.builder.if_then(self.builder.icmp_signed("<", position, WORD(0)), likely=False):
            self._call("miss", WORD(0))
            self.builder.ret(result)

    def _call(self, name: str, *extra: ir.Value) -> ir.Value:
        arguments = [self.slab, *self.counters, *extra]
        return self.builder.call(declare(self.module, name, arguments), arguments)
