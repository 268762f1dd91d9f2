"""The FFI handler that raises for a bad index. It needs LLVM, but neither Numba nor the GIL.

Its arguments are the indices, then optionally a kernel's report, and last a table of words. For
each coordinate that holds an `_ENTRY`, and after those come the texts. The handler returns at once
if the report is 0.
"""

import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from jaxscatter._cpu import abi, linker
from jaxscatter._cpu.arithmetic import POINTER, WORD, declare
from jaxscatter._cpu.rows import counted_loop

# An index is valid if its unsigned distance from `start` is at most `span`. The two parts of the
# message lie at byte offsets into the table, and the second ends with a zero.
_ENTRY = abi.words("Entry", "tuples start span refuses_all before before_bytes after after_bytes")
_BYTE = ir.IntType(8)
_MOST_DIGITS, _LONGEST_TEXT = 24, 1024

Limits = tuple[int | None, int, tuple[str, str]]


def encode(dtype: np.dtype, tuples: int, coordinates: Sequence[Limits]) -> np.ndarray:
    """The table, from each coordinate's start, stop and text on either side of the index."""
    room, words, texts = np.iinfo(dtype), [], b""
    for start, stop, (before, after) in coordinates:
        first = room.min if start is None else max(start, room.min)
        last = min(stop - 1, room.max)
        words += [tuples, first, last - first, last < first]
        for text in (before.encode()[:_LONGEST_TEXT], after.encode()[:_LONGEST_TEXT] + b"\0"):
            words += [8 * len(_ENTRY) * len(coordinates) + len(texts), len(text)]
            texts += text
    header = np.array([word % 2**64 for word in words], np.uint64).tobytes()
    return np.frombuffer(header + texts + bytes(-len(texts) % 8), np.int64)


@functools.cache
def target_name(dtype: np.dtype, coordinates: int) -> str:
    return linker.register_handler("jaxscatter.check", _Handler(dtype, coordinates).emit())


class _Handler:
    def __init__(self, dtype: np.dtype, coordinates: int):
        self.dtype, self.coordinates = dtype, coordinates
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(WORD, [POINTER]), linker.HANDLER)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.frame = self.builder.ptrtoint(function.args[0], WORD)
        self.message = self._scratch(2 * _LONGEST_TEXT + _MOST_DIGITS + 1)
        self.error_arguments = self._scratch(8 * len(abi.ERROR_CREATE))
        self.any_bad = self.builder.alloca(ir.IntType(1))

    def emit(self) -> str:
        builder = self.builder
        self._describe_itself_if_asked()
        count = self._word(self.frame, abi.FRAME.args_size)
        with builder.if_then(builder.icmp_signed("==", count, WORD(3))):
            report = self._word(self._argument(WORD(1)), 0)
            with builder.if_then(builder.icmp_signed("==", report, WORD(0))):
                builder.ret(WORD(0))
        self.indices = builder.inttoptr(self._argument(WORD(0)), POINTER)
        self.table = self._argument(builder.sub(count, WORD(1)))
        self.entries = [
            [self._word(self.table, axis * len(_ENTRY) + field) for field in _ENTRY]
            for axis in range(self.coordinates)
        ]
        tuples = self.entries[0][_ENTRY.tuples]

        # A loop with no exit becomes vector code. The one that finds the index seldom runs.
        builder.store(ir.IntType(1)(0), self.any_bad)
        with counted_loop(builder, tuples, 1) as place:
            for axis in range(self.coordinates):
                _, bad = self._read(place, axis)
                builder.store(builder.or_(builder.load(self.any_bad), bad), self.any_bad)
        found = builder.load(self.any_bad)
        with builder.if_then(found, likely=False), counted_loop(builder, tuples, 1) as place:
            for axis in range(self.coordinates):
                index, bad = self._read(place, axis)
                with builder.if_then(bad):
                    builder.ret(self._error(self._message(index, self.entries[axis])))
        builder.ret(WORD(0))
        return str(self.module)

    def _describe_itself_if_asked(self) -> None:
        builder, extension = self.builder, self._word(self.frame, abi.FRAME.extension_start)
        with builder.if_then(builder.icmp_signed("!=", extension, WORD(0))):
            kind = builder.trunc(self._word(extension, abi.EXTENSION.extension_base_type), _BYTE)
            with builder.if_then(builder.icmp_signed("==", kind, _BYTE(abi.METADATA_EXTENSION))):
                metadata = self._word(extension, abi.EXTENSION.metadata)
                for offset, value in abi.HANDLER_METADATA:
                    builder.store(WORD(value), self._pointer(metadata, WORD(8 * offset)))
                builder.ret(WORD(0))

    def _read(self, place: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
        """An index, and whether it is bad."""
        builder, element = self.builder, ir.IntType(8 * self.dtype.itemsize)
        number = builder.add(builder.mul(place, WORD(self.coordinates)), WORD(axis))
        address = builder.gep(self.indices, [number], source_etype=element)
        index, entry = builder.load(address, typ=element, align=1), self.entries[axis]
        start, span = (builder.trunc(entry[x], element) for x in (_ENTRY.start, _ENTRY.span))
        outside = builder.icmp_unsigned(">", builder.sub(index, start), span)
        return index, builder.or_(outside, builder.trunc(entry[_ENTRY.refuses_all], ir.IntType(1)))

    def _message(self, index: ir.Value, entry: Sequence[ir.Value]) -> ir.Value:
        """Builds the text from its end, since digits come last to first. Returns its address."""
        builder, signed = self.builder, self.dtype.kind == "i"
        index = (builder.sext if signed else builder.zext)(index, WORD)
        negative = builder.icmp_signed("<", index, WORD(0)) if signed else ir.IntType(1)(0)
        magnitude = builder.select(negative, builder.neg(index), index)
        start = builder.add(self.message, WORD(_LONGEST_TEXT + _MOST_DIGITS))
        self._copy(start, entry[_ENTRY.after], entry[_ENTRY.after_bytes])

        def prepend(start: ir.Value, character: ir.Value, wanted: ir.Value) -> ir.Value:
            builder.store(builder.trunc(character, _BYTE), self._pointer(start, WORD(-1)))
            return builder.sub(start, builder.zext(wanted, WORD))

        for power in range(len(str(np.iinfo(self.dtype).max))):
            rest = builder.udiv(magnitude, WORD(10**power))
            digit = builder.add(builder.urem(rest, WORD(10)), WORD(ord("0")))
            start = prepend(start, digit, builder.icmp_unsigned(">=", rest, WORD(int(power > 0))))
        start = builder.sub(prepend(start, WORD(ord("-")), negative), entry[_ENTRY.before_bytes])
        self._copy(start, entry[_ENTRY.before], entry[_ENTRY.before_bytes])
        return start

    def _error(self, message: ir.Value) -> ir.Value:
        builder = self.builder
        fields = (WORD(8 * len(abi.ERROR_CREATE)), WORD(0), message, WORD(abi.OUT_OF_RANGE))
        for offset, value in enumerate(fields):
            builder.store(value, self._pointer(self.error_arguments, WORD(8 * offset)))
        create = self._word(self._word(self.frame, abi.FRAME.api), abi.API.Error_Create)
        signature = ir.FunctionType(WORD, [WORD]).as_pointer()
        return builder.call(builder.inttoptr(create, signature), [self.error_arguments])

    def _copy(self, target: ir.Value, offset: ir.Value, length: ir.Value) -> None:
        ends = [self._pointer(target, WORD(0)), self._pointer(self.table, offset)]
        arguments = [*ends, length, ir.IntType(1)(0)]
        copy = declare(self.module, "llvm.memcpy.p0.p0.i64", arguments, ir.VoidType())
        self.builder.call(copy, arguments)

    def _scratch(self, size: int) -> ir.Value:
        return self.builder.ptrtoint(self.builder.alloca(WORD, -(-size // 8)), WORD)

    def _argument(self, number: ir.Value) -> ir.Value:
        """The address of an argument's data."""
        buffers = self._word(self.frame, abi.FRAME.args_args)
        buffer = self._word(self.builder.add(buffers, self.builder.mul(number, WORD(8))), 0)
        return self._word(buffer, abi.BUFFER.data)

    def _word(self, address: ir.Value, offset: int) -> ir.Value:
        return self.builder.load(self._pointer(address, WORD(8 * offset)), typ=WORD)

    def _pointer(self, address: ir.Value, offset: ir.Value) -> ir.Value:
        return self.builder.inttoptr(self.builder.add(address, offset), POINTER)
