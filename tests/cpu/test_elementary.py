"""The kernels' element-wise functions, against NumPy and `math` in a wider dtype."""

import math

import jax
import numpy as np
import pytest
from jax import lax

from tests.support.tiles import in_loops, on_each_row

pytestmark = [pytest.mark.cpu, pytest.mark.sample(4)]

SPECIAL = [0.0, 0.5, 0.75, 1, 2, 3, 20, 88.5, 1e30, np.inf, np.nan, *(np.pi / 2 * np.arange(1, 40))]

# The function, its reference, and the most units in the last place by which it may be off.
ANY_FLOAT = {
    "exp": (lax.exp, np.exp, 3),
    "exp2": (lax.exp2, np.exp2, 3),
    "expm1": (lax.expm1, np.expm1, 4),
    "log": (lax.log, np.log, 4),
    "log1p": (lax.log1p, np.log1p, 5),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 4),
    "tanh": (lax.tanh, np.tanh, 4),
    "sinh": (lax.sinh, np.sinh, 5),
    "cosh": (lax.cosh, np.cosh, 5),
    "asinh": (lax.asinh, np.arcsinh, 5),
    "acosh": (lax.acosh, np.arccosh, 5),
    "atanh": (lax.atanh, np.arctanh, 5),
    "asin": (lax.asin, np.arcsin, 5),
    "acos": (lax.acos, np.arccos, 5),
    "atan": (lax.atan, np.arctan, 4),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "fifth power": (lambda x: x**5, lambda x: x**5, 4),
    "inverse": (lambda x: x**-1, np.reciprocal, 1),
}
FLOAT32 = {
    "sin": (lax.sin, np.sin, 3),
    "cos": (lax.cos, np.cos, 3),
    "tan": (lax.tan, np.tan, 5),
    "erf": (lax.erf, np.vectorize(math.erf), 3),
    "erfc": (lax.erfc, np.vectorize(math.erfc), 48),  # it magnifies the rounding of x * x
}


def numbers(dtype, seed=0):
    """Of every magnitude but the subnormal ones, and most densely near 1."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    anywhere = np.exp2(random.uniform(limits.minexp, limits.maxexp - 0.01, 8000))
    edges = [*np.log([limits.max, limits.tiny]), limits.maxexp]
    anywhere = np.append(
        anywhere, [np.nextafter(dtype(x), dtype(y)) for x in edges for y in (0, x, np.inf)]
    )
    sizes = np.concatenate([SPECIAL, anywhere, np.exp2(random.uniform(-6, 7, 8000))])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def assert_within(units, function, reference, *arguments):
    dtype, wide = arguments[0].dtype, np.float64 if arguments[0].itemsize == 4 else np.longdouble
    with jax.enable_x64(), in_loops():
        actual = np.asarray(on_each_row(lambda *xs: [function(*xs)], *arguments)[0])
    with np.errstate(all="ignore"):
        expected = reference(*(x.astype(wide) for x in arguments)).astype(dtype)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(actual, expected, units * limits.eps, 1.001 * limits.tiny)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ANY_FLOAT)
def test_any_float(name, dtype):
    function, reference, units = ANY_FLOAT[name]
    assert_within(units, function, reference, numbers(dtype))


@pytest.mark.parametrize("name", FLOAT32)
def test_float32(name):
    function, reference, units = FLOAT32[name]
    assert_within(units, function, reference, numbers(np.float32))


@pytest.mark.parametrize(
    ("function", "reference", "units"),
    [(lax.pow, np.power, 1), (lax.rem, np.fmod, 0), (lax.atan2, np.arctan2, 4)],
)
def test_two_operands(function, reference, units):
    special = np.array([*SPECIAL[:11], *np.negative(SPECIAL[:11])], np.float32)
    shuffled = np.random.default_rng(0).permutation(numbers(np.float32, 1))
    x, y = map(np.append, (numbers(np.float32), shuffled), np.meshgrid(special, special))
    assert_within(units, function, reference, x, y)


def test_whole_powers_of_two_are_exact():
    assert_within(0, lax.exp2, np.exp2, np.arange(-126, 130, dtype=np.float32))
