"""The names that a random program's text can use.

The custom derivatives are wrong on purpose, so that losing one changes the result.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import sparse

import jaxscatter as js


@jax.custom_jvp
def odd_sine(x):
    return jnp.sin(x)


@odd_sine.defjvp
def _(primals, tangents):
    (x,), (t,) = primals, tangents
    return odd_sine(x), t * (1 + odd_sine(x))


@jax.custom_jvp
def rolled_tangent(x):
    """Row-wise in its value, but not in its derivative."""
    return x * 0.5


@rolled_tangent.defjvp
def _(primals, tangents):
    return rolled_tangent(*primals), jnp.roll(tangents[0], 1)


@jax.custom_jvp
def odd_gather(x, i):
    return x[i]


@odd_gather.defjvp
def _(primals, tangents):
    x, i = primals
    return odd_gather(x, i), (tangents[0] * jnp.cos(x))[::-1][i]


@jax.custom_vjp
def squashed_gradient(x):
    """Its backward pass is not linear, so it cannot be moved across a sum."""
    return x


squashed_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(g.real).astype(g.dtype),))


@jax.custom_vjp
def centred_gradient(x):
    return x * x


centred_gradient.defvjp(lambda x: (x * x, x), lambda x, g: (x * (g - g.sum() / max(g.size, 1)),))


@jax.custom_vjp
def odd_scatter(x, i, updates):
    return x.at[i].add(updates)


odd_scatter.defvjp(
    lambda x, i, updates: (x.at[i].add(updates), (i, updates)),
    lambda saved, g: (-g, None, g[saved[0]] * jnp.cos(saved[1])),
)

DTYPES = {
    "boolean": jnp.bool_,
    "i8": jnp.int8,
    "i16": jnp.int16,
    "i32": jnp.int32,
    "i64": jnp.int64,
    "u8": jnp.uint8,
    "u16": jnp.uint16,
    "u32": jnp.uint32,
    "u64": jnp.uint64,
    "f16": jnp.float16,
    "bf16": jnp.bfloat16,
    "f32": jnp.float32,
    "f64": jnp.float64,
    "c64": jnp.complex64,
    "c128": jnp.complex128,
}
CUSTOM = odd_sine, rolled_tangent, odd_gather, squashed_gradient, centred_gradient, odd_scatter
NAMES = {
    "jax": jax,
    "jnp": jnp,
    "lax": lax,
    "js": js,
    "sparse": sparse,
    **DTYPES,
    **{function.__name__: function for function in CUSTOM},
}
