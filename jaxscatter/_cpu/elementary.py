"""Element-wise operations that no processor has, in terms of those that `arithmetic` emits.

LLVM's own would call libm for one number at a time. These take single numbers, and are accurate to
a few units in the last place over their whole range. Subnormal numbers count as 0, as in XLA.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxscatter._program import Body

type Number = jax.Array

_multiply_add_p = Primitive("multiply_add")  # one instruction, where the processor has it
_multiply_add_p.def_abstract_eval(lambda x, *_: x)


def _polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """The constant term comes first."""
    return functools.reduce(
        lambda total, next_: _multiply_add_p.bind(total, x, np.array(next_, x.dtype)),
        coefficients[-2::-1],
        jnp.full_like(x, coefficients[-1]),
    )


def _terms(x: Number, single: int, double: int) -> range:
    return range(single if x.dtype == np.float32 else double)


def _bits(x: Number) -> Number:
    return lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")


def _with_sign_of(source: Number, magnitude: Number) -> Number:
    return jnp.where(_bits(source) < 0, -magnitude, magnitude)


def _expm1(x: Number) -> Number:
    series = x * _polynomial(x, [1 / math.factorial(n + 1) for n in _terms(x, 8, 15)])
    return jnp.where(abs(x) < 0.5, series, lax.exp(x) - 1)


def _exp2(x: Number) -> Number:
    """Exact for whole numbers. Their power is applied in halves, so that neither overflows."""
    info = np.finfo(x.dtype)
    x = lax.clamp(np.array(info.minexp - 2, x.dtype), x, np.array(info.maxexp, x.dtype))
    whole = _nearest(x).astype(np.int32).astype(_bits(x).dtype)
    result = lax.exp((x - _nearest(x)) * math.log(2))
    for half in whole >> 1, whole - (whole >> 1):
        result *= lax.bitcast_convert_type((half + info.maxexp - 1) << info.nmant, x.dtype)
    return result


def _tanh(x: Number) -> Number:
    grown = lax.expm1(jnp.where(abs(x) > 20, 40, 2 * abs(x)))
    return _with_sign_of(x, grown / (grown + 2))


def _log(x: Number) -> Number:
    """Splits off a power of 2, and takes the rest by the series of artanh."""
    info = np.finfo(x.dtype)
    lowest = np.sqrt(0.5).astype(x.dtype).view(f"i{x.dtype.itemsize}")
    exponent = (_bits(x) - lowest) >> info.nmant
    rest = lax.bitcast_convert_type(_bits(x) - (exponent << info.nmant), x.dtype)
    ratio = (rest - 1) / (rest + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in _terms(x, 5, 11)])
    result = exponent.astype(np.int32).astype(x.dtype) * math.log(2) + series
    result = jnp.where(x < np.inf, jnp.where(x < 0, np.nan, result), x)
    return jnp.where(abs(x) < info.tiny, -np.inf, result)


def _log1p(x: Number) -> Number:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    return jnp.where((total == 1) | (x == np.inf), x, lax.log(total) * (x / (total - 1)))


def _sinh(x: Number) -> Number:
    grown = lax.expm1(abs(x))
    return _with_sign_of(x, jnp.where(abs(x) > 20, _half_exp(x), (grown + grown / (grown + 1)) / 2))


def _cosh(x: Number) -> Number:
    half = _half_exp(x)
    return half + 0.25 / half


def _half_exp(x: Number) -> Number:
    """Of `abs(x)`. It is finite for a little longer than the exponential itself."""
    root = lax.exp(abs(x) / 2)
    return root / 2 * root


def _log_of_far(x: Number, near: Number) -> Number:
    """`log1p(near)`, where that tends to `log(2 * x)` and may have overflowed."""
    is_far = x > 1e9
    return lax.log1p(jnp.where(is_far, x, near)) + jnp.where(is_far, math.log(2) - 1 / x, 0)


def _asinh(x: Number) -> Number:
    return _with_sign_of(x, _log_of_far(abs(x), abs(x) + x * x / (1 + lax.sqrt(1 + x * x))))


def _acosh(x: Number) -> Number:
    return jnp.where(x < 1, np.nan, _log_of_far(x, x - 1 + lax.sqrt((x - 1) * (x + 1))))


def _atan2(y: Number, x: Number) -> Number:
    """Folds the angle into a sixteenth of a turn, where the series is short."""
    short, long = lax.min(abs(x), abs(y)), lax.max(abs(x), abs(y))
    slope = jnp.where(long == 0, 0, jnp.where(short == long, 1, short / long))
    is_steep = slope > math.tan(math.pi / 8)
    rest = jnp.where(is_steep, (slope - 1) / (slope + 1), slope)
    angle = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in _terms(x, 9, 20)])
    angle = jnp.where(is_steep, angle + math.pi / 4, angle)
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _with_sign_of(y, jnp.where(_bits(x) < 0, math.pi - angle, angle))


def _pow(x: Number, y: Number) -> Number:
    """In float64, since the exponential magnifies the logarithm's error."""
    base, power = x.astype(np.float64), y.astype(np.float64)
    result = lax.exp(power * lax.log(abs(base))).astype(x.dtype)
    is_whole = lax.floor(power) == power
    result = jnp.where((abs(x) == 1) & is_whole, 1, result)
    is_odd = is_whole & (lax.floor(power / 2) != power / 2)
    result = jnp.where(is_odd, _with_sign_of(x, result), result)
    result = jnp.where((x < 0) & (x > -np.inf) & ~is_whole, np.nan, result)
    result = jnp.where(x == 1, 1, result)
    # For a literal power such as 2.0, LLVM keeps only these few multiplications.
    count, product = abs(power).astype(np.int32), jnp.ones_like(base)
    for bit in range(4):
        product, base = jnp.where(count & 1 << bit != 0, product * base, product), base * base
    product = jnp.where(y < 0, 1 / product, product).astype(x.dtype)
    return jnp.where(is_whole & (abs(power) < 16), product, result)


def _integer_pow(x: Number, y: int) -> Number:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x * x, y // 2)
    return half * x if y % 2 else half


def _pieces_of_a_turn() -> list[float]:
    """Parts of 1 / 2π that are short enough for their products with a float32 to be exact."""
    one, bits = 1 << 300, 29

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(70))

    inverse = one * one // (32 * arccot(5) - 8 * arccot(239))  # Machin's formula
    ends = range(bits, 8 * bits, bits)
    return [math.ldexp((inverse << end) // one % (1 << bits), -end) for end in ends]


def _nearest(x: Number) -> Number:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _sine(x: Number, half_turns_ahead: float) -> Number:
    """Whole turns are dropped from each exact product, so a large angle loses nothing."""
    products = [x.astype(np.float64) * piece for piece in _pieces_of_a_turn()]
    half_turns = 2 * functools.reduce(lax.add, (p - _nearest(p) for p in products))
    half_turns += half_turns_ahead
    whole = _nearest(half_turns)
    angle, half = ((half_turns - whole) * math.pi).astype(x.dtype), whole.astype(x.dtype) / 2
    angle = jnp.where(lax.floor(half) == half, angle, -angle)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    return angle * _polynomial(angle * angle, series)


def _erfc(x: Number) -> Number:
    """Fits what is left once the Gaussian is divided out, which is smooth in `near`."""

    def rest(near: np.ndarray) -> np.ndarray:
        z = 2 / near - 2
        return np.vectorize(math.erfc)(z) * np.exp(z * z) / near

    fit: Any = np.polynomial.Chebyshev.interpolate(rest, 10, [1 / 6, 1])
    series = fit.convert(kind=np.polynomial.Polynomial, domain=[-0.5, 1.5]).coef.tolist()
    near = 2 / (2 + abs(x))
    tail = near * _polynomial(near - 0.5, series) * lax.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: Number) -> Number:
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(9)
    ]
    far = _with_sign_of(x, 1 - lax.erfc(abs(x)))
    return jnp.where(abs(x) < 0.75, x * _polynomial(x * x, series), far)


def _float_rem(x: Number, y: Number) -> Number:
    """Long division in float64, where 24 bits of the quotient at a time are exact."""
    is_defined = (abs(x) < np.inf) & (abs(y) > 0)
    divisor = jnp.where(is_defined, abs(y), np.inf).astype(np.float64)

    def step(rest: Number) -> Number:
        excess = jnp.maximum((_bits(rest) >> 52) - (_bits(divisor) >> 52) - 24, 0)
        scaled = lax.bitcast_convert_type(_bits(divisor) + (excess << 52), np.float64)
        return rest - lax.floor(rest / scaled) * scaled

    once = (abs(x) >= abs(y)) & (abs(x) < 2 * abs(y))  # exact, and usually spares the loop
    start = jnp.where(once, abs(x) - abs(y), abs(x))
    start = jnp.where(is_defined, start, np.nan).astype(np.float64)
    rest = lax.while_loop(lambda rest: rest >= divisor, step, start)
    return _with_sign_of(x, rest.astype(x.dtype))


def _sign(x: Number) -> Number:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x))


_ANY: dict[str, Callable[..., Number]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
    "integer_pow": _integer_pow,
    "sign": _sign,
    "square": lambda x: x * x,
}
_FLOAT: dict[str, Callable[..., Number]] = {
    "acos": lambda x: lax.atan2(lax.sqrt((1 + x) * (1 - x)), x),
    "acosh": _acosh,
    "asin": lambda x: lax.atan2(x, lax.sqrt((1 + x) * (1 - x))),
    "asinh": _asinh,
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "atan2": _atan2,
    "atanh": lambda x: _with_sign_of(x, lax.log1p(2 * abs(x) / (1 - abs(x))) / 2),
    "cosh": _cosh,
    "exp2": _exp2,
    "expm1": _expm1,
    "is_finite": lambda x: abs(x) < np.inf,
    "log": _log,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "sinh": _sinh,
    "tanh": _tanh,
}
_FLOAT32: dict[str, Callable[..., Number]] = {
    "cos": lambda x: _sine(x, 0.5),
    "erf": _erf,
    "erfc": _erfc,
    "pow": _pow,
    "rem": _float_rem,
    "sin": lambda x: jnp.where(x == 0, x, _sine(x, 0)),
    "tan": lambda x: lax.sin(x) / lax.cos(x),
}


def definition(name: str, dtype: np.dtype) -> Callable[..., Number] | None:
    """Of the primitive with this name, if it has one for a first operand of this dtype."""
    tables = (_ANY, "iuf"), (_FLOAT, "f"), (_FLOAT32, "f" * (dtype == np.float32))
    return next((x[name] for x, kinds in tables if name in x and dtype.kind in kinds), None)


@functools.cache
def traced(name: str, dtypes: tuple[np.dtype, ...], power: int | None) -> Any:
    """The jaxpr of a `definition`. `power` is the parameter of `integer_pow`."""
    function: Any = definition(name, dtypes[0])
    params = () if power is None else (power,)
    with jax.enable_x64(True):
        numbers = [ShapedArray((), dtype) for dtype in dtypes]
        return Body.trace(lambda *xs: [function(*xs, *params)], numbers).jaxpr
