"""Facts about dtypes that every layer shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

INT32_MAX = 2**31 - 1
# Names an array whose uses must all see the same bits, so that it is never computed twice.
SAME_BITS = "jaxscatter same bits"
KINDS = ("bool", "integer", "float", "complex")


def kind(dtype: DTypeLike) -> str:
    """One of `KINDS`, "key" for PRNG keys, or "other"."""
    families = (np.bool_, np.integer, np.floating, np.complexfloating, jax.dtypes.prng_key)
    for name, family in zip((*KINDS, "key"), families, strict=True):
        if jnp.issubdtype(dtype, family):
            return name
    return "other"


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, np.inexact)


def has_nan(dtype: DTypeLike) -> bool:
    """Floats of four or six bits have none."""
    return is_inexact(dtype) and bool(np.isnan(np.array(np.nan, dtype)))


def is_narrow_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, np.floating) and np.dtype(dtype).itemsize < 4


def arithmetic_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that values of `dtype` are computed in."""
    return np.dtype(np.float32 if is_narrow_float(dtype) else dtype)


def float_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of `jnp.mean`."""
    if is_inexact(dtype):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(arithmetic_dtype(x.dtype))


def exact_quotient(total: jax.Array, counts: jax.Array) -> jax.Array:
    """`total / counts`. XLA would multiply by the reciprocal of a broadcast, and round twice."""
    return total / jnp.where(jnp.isnan(total), 1, counts.astype(total.dtype))


def on_bits(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Applies `function` to the bits of arrays of one dtype, as unsigned integers.

    Adding zeros to those moves a value exactly, where floats would lose -0.0 and subnormals.
    """
    dtype = arrays[0].dtype
    if kind(dtype) == "complex":
        return lax.complex(
            *(on_bits(function, *map(part, arrays)) for part in (lax.real, lax.imag))
        )
    if kind(dtype) == "bool":
        return function(*(x.astype(np.uint8) for x in arrays)).astype(bool)
    bits = jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")

    def as_integers(*arrays: jax.Array) -> jax.Array:
        words = (lax.bitcast_convert_type(x, bits).astype(f"u{dtype.itemsize}") for x in arrays)
        return lax.bitcast_convert_type(function(*words).astype(bits), dtype)

    return with_bit_casts(dtype, as_integers, function, *arrays)


def with_bit_casts(
    dtype: DTypeLike,
    function: Callable[..., jax.Array],
    without: Callable[..., jax.Array],
    *arrays: jax.Array,
) -> jax.Array:
    """Runs `function`, or `without` for float64 on a TPU, which emulates it and has no bits."""
    if dtype != np.float64:
        return function(*arrays)
    return lax.platform_dependent(*arrays, tpu=without, default=function)


def position_dtype(length: Any) -> np.dtype:
    """The narrowest of int32 and int64 that can count to `length`, which may be symbolic."""
    return np.dtype(np.int64 if isinstance(length, int) and length > INT32_MAX else np.int32)


def extreme(dtype: DTypeLike, *, highest: bool) -> np.ndarray:
    """The highest or lowest value of `dtype`, which is infinite if it can be."""
    if kind(dtype) == "bool":
        return np.array(highest)
    if kind(dtype) == "integer":
        return np.array(jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(np.inf if highest else -np.inf, dtype)
    if np.isinf(infinity):
        return infinity
    return np.array(jnp.finfo(dtype).max if highest else jnp.finfo(dtype).min, dtype)


def default_fill(dtype: DTypeLike) -> np.ndarray:
    """What an index out of range reads, as in `jax.numpy`."""
    if is_inexact(dtype):
        return np.array(np.nan, dtype)
    return extreme(dtype, highest=not jnp.issubdtype(dtype, np.signedinteger))


def mark_of(dtype: DTypeLike) -> np.ndarray:
    """What marks a result that had a bad index. Either part of a complex number shows it."""
    is_complex = kind(dtype) == "complex"
    return np.array(complex(np.nan, np.nan), dtype) if is_complex else default_fill(dtype)


def decode_fill(fill: bytes | None, dtype: DTypeLike) -> np.ndarray:
    """The scalar with these bytes, or zero.

    Primitives hold fill values as bytes because parameters are compared for equality, under which
    -0.0 is 0.0 and NaN is nothing.
    """
    return np.zeros((), dtype) if fill is None else np.frombuffer(fill, dtype).reshape(())
