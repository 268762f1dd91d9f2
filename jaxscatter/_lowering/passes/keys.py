"""Minima and maxima of floats, as those of integers in the same order.

A GPU has native atomics for the integers, and an all-reduce of floats can lose a NaN.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import arithmetic_dtype, kind, widen, with_bit_casts
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._reductions import MAX, MIN, Reduction


def apply_to(reduction: Reduction | None, dtype: np.dtype) -> bool:
    return reduction in (MIN, MAX) and kind(dtype) == "float"


def of(x: jax.Array, reduction: Reduction) -> jax.Array:
    """Signed integers in the order of `x`, with NaN at the winning end."""
    x = widen(x)
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    winning = (MAX if reduction is MIN else MIN).identity(bits.dtype)
    return jnp.where(jnp.isnan(x), winning, _mirror_negatives(bits))


def through(fold: Callable[..., jax.Array], reduction: Reduction, *floats: jax.Array) -> jax.Array:
    """`fold(reduction, *floats)`, computed on integers."""
    dtype = floats[0].dtype

    def on_keys(*floats: jax.Array) -> jax.Array:
        bits = _mirror_negatives(fold(reduction, *(of(x, reduction) for x in floats)))
        return lax.bitcast_convert_type(bits, arithmetic_dtype(dtype)).astype(dtype)

    def with_nan_apart(*floats: jax.Array) -> jax.Array:
        any_nan = fold(MAX, *(jnp.isnan(x).astype(np.int8) for x in floats))
        best = fold(dataclasses.replace(reduction, free_of_nan=True), *floats)
        return jnp.where(any_nan > 0, np.nan, best)

    return with_bit_casts(dtype, on_keys, with_nan_apart, *floats)


def scatter(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    def fold(reduction: Reduction, table: jax.Array, updates: jax.Array) -> jax.Array:
        return call.replace(reduction=reduction).bind(table, updates, indices)

    return through(fold, call.reduction, table, updates)


def _mirror_negatives(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
