"""Joins torch_scatter's `out` to statistics of `src`, with no sum that could overflow."""

import jax
import jax.numpy as jnp


def integer_mean(
    floor: jax.Array, total: jax.Array, out: jax.Array, count: jax.Array, toward_zero: bool
) -> jax.Array:
    """`(out + total) / count`, where `total` may have wrapped and `floor` is its exact quotient."""
    own = total - floor * count  # less than the count, so the wrapping cancels
    share, rest = jnp.divmod(out, count)
    mean = floor + share + (own >= count - rest).astype(floor.dtype)
    if not toward_zero:
        return mean
    whole = (own == count - rest) | ((own == 0) & (rest == 0))
    return mean + ((mean < 0) & ~whole).astype(mean.dtype)


@jax.custom_jvp
def deviation(own: jax.Array, squares: jax.Array, freedom: jax.Array) -> jax.Array:
    """`sqrt(own**2 + squares / freedom)`. Where that is 0, so is the derivative."""
    other = jnp.sqrt(abs(squares)) / jnp.sqrt(freedom)
    less = jnp.sqrt(jnp.where(squares < 0, own - other, 0.0)) * jnp.sqrt(own + other)
    return jnp.where((squares < 0) | jnp.isnan(own), less, jnp.hypot(own, other))


@deviation.defjvp
def _deviation_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    (own, _, freedom), result = primals, deviation(*primals)
    divisor = jnp.where(result == 0, 1.0, result)
    slope = own / divisor * tangents[0] + 0.5 / freedom / divisor * tangents[1]
    return result, jnp.where(result == 0, 0.0, slope)
