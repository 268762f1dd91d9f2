"""The float16 conversions that LLVM calls on a processor with no instruction for them.

A C compiler would take them from its runtime library, which a Python process need not have. They
give the bits that F16C does. None computes with a subnormal, which XLA's threads flush to zero.
"""

import numpy as np
from llvmlite import ir

_HALF = np.finfo(np.float16)
_BITS = ir.IntType(16)
_SIGN, _INFINITY, _QUIET_NAN, _SMALLEST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_FIRST_OVERFLOW = 65520.0  # halfway from the largest half to the next power of two


def source() -> str:
    """LLVM IR that defines them all."""
    module = ir.Module()
    for code, dtype, real in ("sf", "f4", ir.FloatType()), ("df", "f8", ir.DoubleType()):
        wide = _Wide(np.dtype(dtype), real)
        for name, emit, argument, result in (
            (f"__extendhf{code}2", wide.from_half, ir.HalfType(), real),
            (f"__trunc{code}hf2", wide.to_half, real, ir.HalfType()),
        ):
            function = ir.Function(module, ir.FunctionType(result, [argument]), name)
            builder = ir.IRBuilder(function.append_basic_block())
            builder.ret(builder.bitcast(emit(builder, function.args[0]), result))
    return str(module)


class _Wide:
    """A wider float. Each conversion gives the bits of its result."""

    def __init__(self, dtype: np.dtype, real: ir.Type):
        info = np.finfo(dtype)
        self.dtype, self.real, self.word = dtype, real, ir.IntType(info.bits)
        self.extra_digits = info.nmant - _HALF.nmant
        self.extra_bias = (info.maxexp - _HALF.maxexp) << info.nmant
        self.sign_shift = info.bits - _HALF.bits

    def bits_of(self, value: float) -> ir.Value:
        return self.word(np.array(value, self.dtype).view(f"u{self.dtype.itemsize}").item())

    def from_half(self, builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        word = self.word
        bits = builder.zext(builder.bitcast(x, _BITS), word)
        size = builder.and_(bits, word(_SIGN - 1))
        aligned = builder.shl(size, word(self.extra_digits))
        result = builder.add(aligned, word(self.extra_bias))
        step = self.real(float(_HALF.smallest_subnormal))
        subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, self.real), step), word)
        for relation, limit, special in (
            ("<", _SMALLEST_NORMAL, subnormal),
            ("==", _INFINITY, self.bits_of(np.inf)),
            (">", _INFINITY, builder.or_(aligned, self.bits_of(np.nan))),
        ):
            applies = builder.icmp_unsigned(relation, size, word(limit))
            result = builder.select(applies, special, result)
        return builder.or_(result, builder.shl(builder.xor(bits, size), word(self.sign_shift)))

    def to_half(self, builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        word = self.word
        bits = builder.bitcast(x, word)
        size = builder.and_(bits, word((_SIGN << self.sign_shift) - 1))
        kept = builder.lshr(size, word(self.extra_digits))
        # Just under half a step, and the rest of it if the last digit is odd: ties go to even.
        nudge = builder.add(builder.and_(kept, word(1)), word((1 << self.extra_digits - 1) - 1))
        rounded = builder.sub(builder.add(size, nudge), word(self.extra_bias))
        result = builder.lshr(rounded, word(self.extra_digits))
        # This number's last digit is worth one subnormal half, so adding it does the rounding.
        rounder = float(_HALF.smallest_subnormal) * 2.0 ** (self.extra_digits + _HALF.nmant)
        total = builder.fadd(builder.bitcast(size, self.real), self.real(rounder))
        subnormal = builder.sub(builder.bitcast(total, word), self.bits_of(rounder))
        payload = builder.and_(kept, word(_SMALLEST_NORMAL - 1))
        for relation, limit, special in (
            ("<", float(_HALF.smallest_normal), subnormal),
            (">=", _FIRST_OVERFLOW, word(_INFINITY)),
            (">", np.inf, builder.or_(payload, word(_QUIET_NAN))),
        ):
            applies = builder.icmp_unsigned(relation, size, self.bits_of(limit))
            result = builder.select(applies, special, result)
        sign = builder.lshr(builder.xor(bits, size), word(self.sign_shift))
        return builder.trunc(builder.or_(result, sign), _BITS)
