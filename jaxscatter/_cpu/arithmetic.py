"""Translates a jaxpr on scalars into LLVM instructions on vectors.

Reductions and bodies are thereby written once, in JAX. `operations` says which bodies it takes.
Floats narrower than 32 bits are held as their bits and computed in float32. A complex vector
interleaves real and imaginary parts.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from llvmlite import ir

from jaxscatter._cpu import elementary
from jaxscatter._dtypes import arithmetic_dtype, is_narrow_float, kind
from jaxscatter._jaxprs import is_any_call

_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}
WORD = ir.IntType(64)
POINTER = ir.PointerType()
INT32 = ir.IntType(32)
_FLOAT32 = np.dtype(np.float32)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "gt": ">", "le": "<=", "ge": ">="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil"}
_LARGEST_LOGARITHM = {32: 88.72283172607422, 64: 709.782712893384}  # of a finite number
_MOVES = ("convert_element_type", "bitcast_convert_type", "select_n")
_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "sub", "mul": "mul"}


def declare(module: ir.Module, name: str, arguments: list[ir.Value], result: Any = WORD) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return module.globals.get(name) or ir.Function(module, signature, name)


class Arithmetic:
    """Emits operations on `lanes` elements at a time. A bool is a byte that holds 0 or 1."""

    def __init__(self, builder: ir.IRBuilder, lanes: int):
        self.builder = builder
        self.lanes = lanes

    def type_of(self, dtype: np.dtype) -> ir.VectorType:
        if kind(dtype) == "complex":
            return ir.VectorType(_FLOATS[dtype.itemsize // 2], 2 * self.lanes)
        if kind(dtype) == "float" and not is_narrow_float(dtype):
            return ir.VectorType(_FLOATS[dtype.itemsize], self.lanes)
        return self._integers(8 * dtype.itemsize)

    def load(self, address: ir.Value, dtype: np.dtype, repeats: bool) -> ir.Value:
        stored = Arithmetic(self.builder, 1 if repeats else self.lanes).type_of(dtype)
        value = self.builder.load(address, typ=stored, align=1)
        return self.shuffle(value, list(range(stored.count)) * self.lanes) if repeats else value

    def zeros(self, dtype: np.dtype) -> ir.Value:
        return self._constant(0, self.type_of(dtype))

    def constant(self, value: np.ndarray) -> ir.Value:
        """Keeps every bit of a real number."""
        if value.dtype in (np.float32, np.float64) and not np.isnan(value):
            return self._constant(value, self.type_of(value.dtype))
        bits = self._constant(value.view(f"u{value.itemsize}"), self._integers(8 * value.itemsize))
        return self.builder.bitcast(bits, self.type_of(value.dtype))

    def multiply_add(self, x: ir.Value, y: ir.Value, total: ir.Value, dtype: np.dtype) -> ir.Value:
        return self._intrinsic("fmuladd", dtype, x, y, total)

    def add(self, x: ir.Value, y: ir.Value, dtype: np.dtype) -> ir.Value:
        return self._apply("add", dtype, dtype, [x, y])

    def total(self, x: ir.Value, dtype: np.dtype) -> ir.Value:
        """The sum of the lanes, by halves."""
        while x.type.count > self.type_of(dtype).count // self.lanes:
            picks, half = list(range(x.type.count)), x.type.count // 2
            x = self.add(self.shuffle(x, picks[:half]), self.shuffle(x, picks[half:]), dtype)
        return x

    def evaluate(self, jaxpr: Any, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> ir.Value:
            vector = self.type_of(atom.aval.dtype)
            if isinstance(atom, Literal):
                return self._constant(np.asarray(atom.val).item(), vector)
            return known[atom]

        for equation in jaxpr.eqns:
            if equation.primitive.name == "platform_index":
                continue
            if equation.params.get("branches_platforms"):
                # The last branch is the default. Only the others read constant arrays.
                inputs = [None if x in jaxpr.constvars else read(x) for x in equation.invars[1:]]
                outputs = self.evaluate(equation.params["branches"][-1].jaxpr, inputs)
            elif is_any_call(equation):
                (called,) = jaxprs_in_params(equation.params)
                outputs = self.evaluate(called, [*map(read, equation.invars)])
            elif equation.primitive is lax.while_p:
                outputs = [self._while([*map(read, equation.invars)], **equation.params)]
            else:
                dtypes = [x.aval.dtype for x in equation.invars]
                result, inputs = equation.outvars[0].aval.dtype, [*map(read, equation.invars)]
                outputs = [
                    self.apply(equation.primitive.name, dtypes, result, inputs, equation.params)
                ]
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(
        self,
        name: str,
        dtypes: Sequence[np.dtype],
        result: np.dtype,
        x: Sequence[ir.Value],
        params: Any = None,
    ) -> ir.Value:
        """The primitive with this name, on operands `x` of these `dtypes`."""
        if name not in _MOVES and any(map(is_narrow_float, dtypes)):
            wide = list(map(arithmetic_dtype, dtypes))
            x = list(map(self.convert, x, dtypes, wide))
            found = self.apply(name, wide, arithmetic_dtype(result), x, params)
            return self.convert(found, arithmetic_dtype(result), result)
        if elementary.definition(name, dtypes[0]):
            return self.evaluate(elementary.traced(name, tuple(dtypes), params.get("y")), x)[0]
        if name == "round":
            to_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            return self._intrinsic("roundeven" if to_even else "round", result, *x)
        return self._apply(name, dtypes[0], result, list(x))

    def _while(
        self, x: list[ir.Value], *, cond_jaxpr: Any, body_jaxpr: Any, **counts: Any
    ) -> ir.Value:
        """A loop that carries one number. It runs until every lane is done."""
        builder, before, split = self.builder, self.builder.block, counts["cond_nconsts"]
        test, turn, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        state = builder.phi(x[-1].type)
        state.add_incoming(x[-1], before)
        (goes_on,) = self.evaluate(cond_jaxpr.jaxpr, [*x[:split], state])
        goes_on = builder.trunc(goes_on, self._integers(1))
        mask = builder.bitcast(goes_on, ir.IntType(self.lanes))
        builder.cbranch(builder.icmp_unsigned("!=", mask, mask.type(0)), turn, after)
        builder.position_at_end(turn)
        (new,) = self.evaluate(body_jaxpr.jaxpr, [*x[split:-1], state])
        state.add_incoming(builder.select(goes_on, new, state), builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return state

    def _intrinsic(self, name: str, dtype: np.dtype, *x: ir.Value) -> ir.Value:
        name = f"llvm.{name}.v{self.lanes}f{8 * dtype.itemsize}"
        return self.builder.call(declare(self.builder.module, name, list(x), x[0].type), x)

    def _divide(self, name: str, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        """Of integers. Where the processor would trap, it gives XLA's results."""
        builder, signed = self.builder, dtype.kind == "i"
        zero, one, minus_one = (self._constant(n, x.type) for n in (0, 1, -1))
        by_zero = traps = builder.icmp_signed("==", y, zero)
        if signed:
            least = builder.icmp_signed("==", x, self._constant(np.iinfo(dtype).min, x.type))
            traps = builder.or_(traps, builder.and_(least, builder.icmp_signed("==", y, minus_one)))
        found = getattr(builder, "us"[signed] + name)(x, builder.select(traps, one, y))
        return builder.select(by_zero, minus_one if name == "div" else x, found)

    def _shift(self, name: str, dtype: np.dtype, x: ir.Value, count: ir.Value) -> ir.Value:
        """As in XLA, a count that is negative or too large shifts every bit out."""
        builder, most = self.builder, self._constant(8 * dtype.itemsize - 1, x.type)
        fits = builder.icmp_unsigned("<=", count, most)
        count = builder.select(fits, count, most)
        if name == "shift_right_arithmetic":
            return builder.ashr(x, count)
        shifted = (builder.shl if name == "shift_left" else builder.lshr)(x, count)
        return builder.select(fits, shifted, self.zeros(dtype))

    def _truncate(self, x: ir.Value, target: np.dtype) -> ir.Value:
        """A float as an integer. It saturates, and NaN becomes 0."""
        builder, vector, limits = self.builder, self.type_of(target), np.iinfo(target)
        found = (builder.fptosi if target.kind == "i" else builder.fptoui)(x, vector)
        for relation, bound, value in (
            ("<=", limits.min, limits.min),
            (">=", limits.max + 1, limits.max),
        ):
            is_past = builder.fcmp_ordered(relation, x, self._constant(bound, x.type))
            found = builder.select(is_past, self._constant(value, vector), found)
        return builder.select(builder.fcmp_unordered("!=", x, x), self.zeros(target), found)

    def _apply(self, name: str, dtype: np.dtype, result: np.dtype, x: list[ir.Value]) -> ir.Value:
        builder, inexact = self.builder, kind(dtype) in ("float", "complex")
        if name == "mul" and kind(dtype) == "complex":
            return self._complex_product(*x)
        if name in _ARITHMETIC:
            return getattr(builder, "f" * inexact + _ARITHMETIC[name])(*x)
        if name in _COMPARISONS:
            return builder.zext(self._compare(_COMPARISONS[name], dtype, *x), self._integers(8))
        if name in _INTRINSICS and inexact:
            return self._intrinsic(_INTRINSICS[name], dtype, *x)
        match name:
            case "convert_element_type":
                return self.convert(x[0], dtype, result)
            case "min" | "max" if inexact:
                return self._float_extreme(name, dtype, *x)
            case "min" | "max":
                return builder.select(self._compare("<" if name == "min" else ">", dtype, *x), *x)
            case "select_n" if self.lanes == 1 and kind(result) == "float":
                return self._select_by_mask(result, *x)
            case "select_n":
                which = builder.trunc(x[0], self._integers(1))
                if kind(result) == "complex":
                    which = self.shuffle(which, [part // 2 for part in range(2 * self.lanes)])
                choice = builder.select(which, x[2], x[1])
                choice.set_metadata("unpredictable", builder.module.add_metadata([]))
                return choice
            case "div" if kind(dtype) == "float":
                return builder.fdiv(*x)
            case "div" | "rem":
                return self._divide(name, dtype, *x)
            case "abs":
                is_negative = self._compare("<", dtype, x[0], self.zeros(dtype))
                return builder.select(is_negative, builder.neg(x[0]), x[0])
            case "not":
                return builder.xor(x[0], self._constant(1 if dtype.kind == "b" else -1, x[0].type))
            case "and" | "or":
                return getattr(builder, f"{name}_")(*x)
            case "xor":
                return builder.xor(*x)
            case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
                return self._shift(name, dtype, *x)
            case "bitcast_convert_type":
                return builder.bitcast(x[0], self.type_of(result))
            case "neg":
                return builder.fneg(x[0]) if inexact else builder.neg(x[0])
            case "multiply_add":
                return self._intrinsic("fmuladd", dtype, *x)
            case "exp":
                return self._exp(x[0], dtype)
            case "broadcast_in_dim" | "stop_gradient":
                return x[0]
        raise NotImplementedError(f"The CPU kernels cannot evaluate `{name}`.")

    def _select_by_mask(self, dtype: np.dtype, which: ir.Value, *cases: ir.Value) -> ir.Value:
        """LLVM selects a single float by a branch. Empty assembly hides that this is a select."""
        builder, bits = self.builder, self._integers(8 * dtype.itemsize)
        mask = builder.neg(builder.zext(builder.extract_element(which, WORD(0)), WORD))
        mask = builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [mask], side_effect=False)
        mask = builder.bitcast(builder.trunc(mask, bits.element), bits)
        first, second = (builder.bitcast(x, bits) for x in cases)
        chosen = builder.xor(first, builder.and_(builder.xor(first, second), mask))
        return builder.bitcast(chosen, cases[0].type)

    def _integers(self, bits: int) -> ir.VectorType:
        return ir.VectorType(ir.IntType(bits), self.lanes)

    def _constant(self, value: Any, vector: ir.VectorType) -> ir.Value:
        if isinstance(value, complex):
            return ir.Constant(vector, [value.real, value.imag] * self.lanes)
        is_integer = isinstance(vector.element, ir.IntType)
        return ir.Constant(vector, [int(value) if is_integer else float(value)] * vector.count)

    def shuffle(self, x: ir.Value, picks: list[int], y: ir.Value | None = None) -> ir.Value:
        mask = ir.Constant(ir.VectorType(INT32, len(picks)), picks)
        return self.builder.shuffle_vector(x, x if y is None else y, mask)

    def _compare(self, relation: str, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        builder = self.builder
        if kind(dtype) == "float":
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned
        return compare(relation, x, y)

    def _float_extreme(self, name: str, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        """NaN wins, and -0.0 is less than 0.0. LLVM's own intrinsic branches on the sign.

        Comparing in both orders gives two answers that differ only in those cases.
        """
        builder, bits = self.builder, self._integers(8 * dtype.itemsize)
        if isinstance(y, ir.Constant) and not math.isnan(bound := y.constant[0].constant):
            takes_tie = (math.copysign(1, bound) > 0) == (name == "max")
            relation = (">" if name == "min" else "<") + "=" * takes_tie
            return builder.select(builder.fcmp_ordered(relation, x, y), y, x)
        relation = "<" if name == "min" else ">"
        first, second = (
            builder.bitcast(builder.select(builder.fcmp_ordered(relation, a, b), a, b), bits)
            for a, b in ((x, y), (y, x))
        )
        either = builder.or_(first, second)
        if name == "max":
            sign = self._constant(-(1 << (8 * dtype.itemsize - 1)), bits)
            either = builder.xor(either, builder.and_(builder.xor(first, second), sign))
        return builder.bitcast(either, x.type)

    def _complex_product(self, x: ir.Value, y: ir.Value) -> ir.Value:
        builder, parts = self.builder, range(2 * self.lanes)
        by_real = builder.fmul(x, self.shuffle(y, [part & ~1 for part in parts]))
        swapped = self.shuffle(x, [part ^ 1 for part in parts])
        by_imag = builder.fmul(swapped, self.shuffle(y, [part | 1 for part in parts]))
        picks = [part + part % 2 * len(parts) for part in parts]
        return self.shuffle(builder.fsub(by_real, by_imag), picks, builder.fadd(by_real, by_imag))

    def convert(self, x: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        """Converts between real dtypes, or between complex ones."""
        builder, vector = self.builder, self.type_of(target)
        halves = ir.VectorType(ir.HalfType(), self.lanes)
        if source == target:
            return x
        if is_narrow_float(source):
            if source == jnp.bfloat16:
                bits = builder.zext(x, self._integers(32))
                bits = builder.shl(bits, self._constant(16, bits.type))
                x = builder.bitcast(bits, self.type_of(_FLOAT32))
            else:
                x = builder.fpext(builder.bitcast(x, halves), self.type_of(_FLOAT32))
            return self.convert(x, _FLOAT32, target)
        if is_narrow_float(target):
            x = self.convert(x, source, _FLOAT32)
            if target == jnp.bfloat16:
                return self._round_to_bfloat16(x)
            return builder.bitcast(builder.fptrunc(x, halves), vector)
        if target.kind == "b":
            return builder.zext(self._compare("!=", source, x, self.zeros(source)), vector)
        if source.kind in "biu" and target.kind == "f":
            return (builder.sitofp if source.kind == "i" else builder.uitofp)(x, vector)
        if source.kind == "f" and target.kind in "iu":
            return self._truncate(x, target)
        if source.kind in "fc":
            return (builder.fpext if target.itemsize > source.itemsize else builder.fptrunc)(
                x, vector
            )
        if target.itemsize <= source.itemsize:
            return builder.trunc(x, vector)
        return (builder.sext if source.kind == "i" else builder.zext)(x, vector)

    def _round_to_bfloat16(self, x: ir.Value) -> ir.Value:
        builder, bits = self.builder, self.builder.bitcast(x, self._integers(32))

        def constant(value: int) -> ir.Value:
            return self._constant(value, bits.type)

        odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, constant(0x7FFF))), constant(16))
        rounded = builder.select(builder.fcmp_unordered("!=", x, x), constant(0x7FC0), rounded)
        return builder.trunc(rounded, self._integers(16))

    def _exp(self, x: ir.Value, dtype: np.dtype) -> ir.Value:
        """`exp` as a Taylor series, with n added to its exponent. LLVM's would call libm."""
        builder, info = self.builder, np.finfo(dtype)

        def constant(value: float) -> ir.Value:
            return self._constant(value, x.type)

        rounder = constant(1.5 * 2.0**info.nmant)  # adding it leaves an integer in the lowest bits
        biased = self.multiply_add(x, constant(1 / math.log(2)), rounder, dtype)
        n, rest = builder.fsub(biased, rounder), x
        for piece in (0.693359375, -2.1219444005469058e-4):  # log(2), with exact first products
            rest = self.multiply_add(n, constant(-piece), rest, dtype)
        degree = 7 if info.bits == 32 else 13
        series = constant(1 / math.factorial(degree))
        for power in reversed(range(degree)):
            series = self.multiply_add(series, rest, constant(1 / math.factorial(power)), dtype)
        bits = self._integers(info.bits)
        exponent = builder.shl(builder.bitcast(biased, bits), self._constant(info.nmant, bits))
        result = builder.bitcast(builder.add(builder.bitcast(series, bits), exponent), x.type)
        underflows = builder.fcmp_ordered("<", x, constant(info.minexp * math.log(2)))
        overflows = builder.fcmp_unordered(">", x, constant(_LARGEST_LOGARITHM[info.bits]))
        result = builder.select(underflows, constant(0), result)
        return builder.select(overflows, builder.fadd(x, constant(math.inf)), result)
