"""Bit casts between floats and signed integers, as arithmetic. They lose only the bits of a NaN."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter.frontends.onnx._nodes import node, where

PAIRS = ({"float32", "int32"}, {"float64", "int64"})


def convert(x: jax.Array, *, new_dtype: np.dtype) -> jax.Array:
    return _from_bits(x, new_dtype) if new_dtype.kind == "f" else _to_bits(x, new_dtype)


def _from_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    info, integer = np.finfo(dtype), bits.dtype.type
    is_negative, step = bits < 0, integer(2**info.nmant)
    bits -= is_negative.astype(integer) * np.iinfo(integer).min
    field = lax.div(bits, step)
    mantissa = (bits - field * step).astype(dtype) * info.eps + (field > 0).astype(dtype)
    is_nan = bits > np.array(np.inf, dtype).view(integer)
    size = where(is_nan, np.array(np.nan, dtype), mantissa * _scale(field, dtype))
    return size * (1 - 2 * is_negative.astype(dtype))


def _to_bits(x: jax.Array, dtype: np.dtype) -> jax.Array:
    info, size = np.finfo(x.dtype), abs(x)
    is_finite, step = size <= info.max, 2**info.nmant
    finite = where(is_finite, size, info.max)
    # The exponent's field or one less, however the logarithm is rounded, and at least 1.
    logarithm = lax.log(lax.max(finite, info.tiny)) * (1 / np.log(2)).item()
    field = lax.max(logarithm + (0.5 - info.minexp), np.ones((), x.dtype)).astype(dtype)
    field += (finite / _scale(field, x.dtype) >= 2).astype(dtype)
    # The mantissa's leading 1, which a subnormal number lacks, carries into the field.
    bits = (field - 1) * step + (finite / _scale(field, x.dtype) * float(step)).astype(dtype)
    infinity, nan = np.array([np.inf, np.nan], x.dtype).view(dtype)
    bits = where(is_finite, bits, where(jnp.isnan(x), nan, infinity))
    return bits + ((x < 0) | (1 / x < 0)).astype(dtype) * np.iinfo(dtype).min


def _scale(field: jax.Array, dtype: np.dtype) -> jax.Array:
    """The power of two for an exponent's field. From a table, as Pow need not be exact."""
    info = np.finfo(dtype)
    powers = np.ldexp(np.ones((), dtype), np.arange(info.minexp, info.maxexp))
    table = np.array([info.tiny, *powers, np.inf], dtype)
    return node("Gather", table, field, shape=field.shape, dtype=dtype)
