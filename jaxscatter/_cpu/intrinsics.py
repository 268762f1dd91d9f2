"""Machine operations that Numba has no spelling for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORDS = types.CPointer(types.int64)
_WORD = ir.IntType(64)


def _as_words(context: Any, builder: Any, packed: Any, kinds: Any) -> list[Any]:
    values = cgutils.unpack_tuple(builder, packed, len(kinds))
    return [
        value if kind == WORDS else context.cast(builder, value, kind, types.int64)
        for value, kind in zip(values, kinds, strict=True)
    ]


def _call(builder: Any, function: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(_WORD, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


@intrinsic
def at(_: Any, address: Any) -> Any:
    """The words at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _WORD.as_pointer())

    return WORDS(types.int64), emit


@intrinsic
def stack_word(_: Any) -> Any:
    """The address of a word on the stack, set to zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, _WORD(0)), _WORD)

    return types.int64(), emit


@intrinsic
def call(_: Any, function: Any, *arguments: Any) -> Any:
    """Calls the C function at an address, with word arguments and a word result."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, values[0], _as_words(context, builder, values[1], arguments))

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), emit


@intrinsic
def call_api(_: Any, function: Any, *fields: Any) -> Any:
    """Calls a function of XLA's API on a struct of `fields`. Returns its error and first field."""
    result = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        header = [_WORD(8 * (2 + len(fields))), _WORD(0)]
        content = header + _as_words(context, builder, values[1], fields)
        struct = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, content))
        error = _call(builder, values[0], [struct])
        first = builder.extract_value(builder.load(struct), len(header))
        return context.make_tuple(builder, result, [error, first])

    return result(types.int64, types.StarArgTuple.from_types(fields)), emit


@intrinsic
def fetch_add(_: Any, pointer: Any, offset: Any, amount: Any) -> Any:
    """Atomically adds to `pointer[offset]`, and returns what it held before."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.gep(arguments[0], [arguments[1]])
        return builder.atomic_rmw("add", word, arguments[2], "seq_cst")

    return types.int64(WORDS, types.int64, types.int64), emit


def _choosing(relation: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.icmp_signed(relation, *arguments), *arguments)

    return intrinsic(lambda _, a, b: (types.int64(types.int64, types.int64), emit))


# Numba compiles its own `min` and `max` as functions, which slows the first call.
lesser, greater = _choosing("<"), _choosing(">")


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest set bit in a word that has one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), emit


@intrinsic
def rarely(_: Any, condition: Any) -> Any:
    """Keeps the code that depends on `condition` off the hot path."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bit = ir.IntType(1)
        expect = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(bit, [bit, bit]), "llvm.expect.i1"
        )
        return builder.call(expect, [arguments[0], bit(0)])

    return types.boolean(types.boolean), emit
