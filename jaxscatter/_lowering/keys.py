"""Minima and maxima of floats, as those of integers in the same order.

A GPU has native atomics for the integers, and an all-reduce of floats can lose a NaN.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import arithmetic_dtype, kind, widen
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


def through(
    function: Callable[..., jax.Array], reduction: Reduction, *floats: jax.Array
) -> jax.Array:
    bits = _mirror_negatives(function(*(of(x, reduction) for x in floats)))
    dtype = floats[0].dtype
    return lax.bitcast_convert_type(bits, arithmetic_dtype(dtype)).astype(dtype)


def scatter(call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    plain = call.replace(mark=False)
    best = through(lambda t, u: plain.bind(t, u, indices), call.reduction, table, updates)
    return call.marked(best, indices)


def _mirror_negatives(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
