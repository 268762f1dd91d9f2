"""What the rules for derivatives share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def zero_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def typeof(x: Any) -> Any:
    """Also of an argument that is being transposed for."""
    return x.aval if ad.is_undefined_primal(x) else jax.typeof(x)


def share(tangent: jax.Array, count: jax.Array) -> jax.Array:
    return tangent / lax.max(count, jnp.ones_like(count)).astype(tangent.dtype)
