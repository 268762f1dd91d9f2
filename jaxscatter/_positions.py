"""Index modes in plain JAX operations. `_cpu.loops.locate` is their twin in the kernels."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing, Layout, Shape


def apply_mode(indices: jax.Array, sizes: Shape, indexing: Indexing) -> tuple[jax.Array, jax.Array]:
    """Unsigned coordinates of at least 32 bits, and whether each tuple of them is in range.

    A negative index that is not wrapped becomes too large, so one comparison finds every bad one.
    """
    indices = lax.stop_gradient(indices)  # or `jet` expands the integers too, and fails
    signed = jnp.issubdtype(indices.dtype, np.signedinteger)
    width = max(indices.dtype.itemsize, *(position_dtype(size).itemsize for size in sizes))
    indices, unsigned = indices.astype(f"{'i' if signed else 'u'}{width}"), f"u{width}"
    # A single number stays a literal, which the compilers of bodies can fold.
    limit = jnp.array(sizes[0] if len(sizes) == 1 else sizes, indices.dtype)
    limit = lax.expand_dims(limit, range(indices.ndim - limit.ndim))
    wraps = indexing.wrap_negative and signed
    if indexing.mode == "wrap":
        indices = jnp.remainder(indices, limit)
    elif indexing.mode == "clip":
        indices = jnp.where(indices < 0, indices + limit, indices) if wraps else indices
        indices = jnp.clip(indices, 0, limit - 1)
    indices, limit = indices.astype(unsigned), limit.astype(unsigned)
    if indexing.mode == "drop" and wraps:
        indices = jnp.minimum(indices, indices + limit)  # the sum is smaller only if it wrapped
    return indices, (indices < limit).all(-1)


def resolve(indices: jax.Array, sizes: Shape, indexing: Indexing) -> tuple[jax.Array, jax.Array]:
    """Like `apply_mode`, but signed, as narrow as `sizes` allow, and all -1 if out of range."""
    coordinates, in_range = apply_mode(indices, sizes, indexing)
    return keep(in_range, coordinates.astype(np.result_type(*map(position_dtype, sizes)))), in_range


def keep(wanted: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Sends the tuples that are not `wanted` out of range."""
    return jnp.where(wanted[..., None], coordinates, -1)


def ordinals(layout: Layout) -> jax.Array:
    """Each value's place in its lane, in row-major order, with size 1 on the lane axes."""
    shape = (1,) * layout.outer + layout.middle(layout.values) + (1,) * layout.inner
    return lax.iota(position_dtype(layout.updates), math.prod(shape)).reshape(shape)


def ascend(ids: jax.Array, length: Any) -> jax.Array:
    """Whether a list of ids ascends, or does so up to a tail of ids that are out of range."""
    keys = apply_mode(ids[:, None], (length,), Indexing(0, 0))[0][:, 0]
    keys = jnp.minimum(keys, jnp.asarray(length, keys.dtype))
    steps = tuple(x[:-1] <= x[1:] for x in (ids, keys))
    # XLA makes one loop of a reduction with two results.
    both = lax.reduce(steps, (True, True), lambda a, b: (a[0] & b[0], a[1] & b[1]), [0])
    return both[0] | (both[1] & (ids[:1] >= 0).all())
