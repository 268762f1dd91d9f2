"""Index modes in plain JAX operations. `_cpu.loops.locate` is their twin in the kernels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import default_fill, position_dtype
from jaxscatter._layout import Indexing, Layout, Shape


def resolve(indices: jax.Array, sizes: Shape, indexing: Indexing) -> tuple[jax.Array, jax.Array]:
    """Applies the index mode.

    Returns:
      Coordinates in the narrowest dtype that XLA handles safely, all -1 for a tuple that is out of
      range; and whether each tuple is in range.
    """
    narrow = np.result_type(*map(position_dtype, sizes))
    if 0 in sizes:
        nowhere = jnp.full_like(indices, -1, narrow)
        return nowhere, nowhere[..., 0] >= 0

    # Widen before comparing and narrow after it, so that no value aliases another.
    signed = jnp.issubdtype(indices.dtype, np.signedinteger)
    width = max(indices.dtype.itemsize, narrow.itemsize)
    indices = indices.astype(f"{'i' if signed else 'u'}{width}")
    limit = lax.expand_dims(jnp.array(sizes, indices.dtype), range(indices.ndim - 1))
    if indexing.mode == "wrap":
        indices = indices % limit
    elif indexing.wrap_negative and signed:
        indices = jnp.where(indices < 0, indices + limit, indices)
    if indexing.mode == "clip":
        indices = jnp.clip(indices, 0, limit - 1)
    in_range = ((indices >= 0) & (indices < limit)).all(-1)
    return keep(in_range, indices.astype(narrow)), in_range


def keep(wanted: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Sends the tuples that are not `wanted` out of range."""
    return jnp.where(wanted[..., None], coordinates, -1)


def ordinals(layout: Layout) -> jax.Array:
    """Each value's place in its lane, in row-major order, with size 1 on the lane axes."""
    shape = (1,) * layout.outer + layout.middle(layout.values) + (1,) * layout.inner
    return lax.iota(position_dtype(layout.updates), math.prod(shape)).reshape(shape)


def mark_lost(
    table: jax.Array, indices: jax.Array, layout: Layout, indexing: Indexing
) -> jax.Array:
    """Puts the fill value at position 0 of each lane that has an index out of range."""
    if layout.is_empty:
        return table
    _, in_range = resolve(indices, layout.sizes, indexing)
    first = (1,) * len(layout.sizes)
    lost = (~in_range).any(tuple(layout.update_axes))
    lost = lax.expand_dims(lost, range(layout.outer, layout.outer + len(first)))
    origin = (0,) * table.ndim
    old = lax.slice(table, origin, layout.with_middle(layout.values, first))
    new = jnp.where(lost, default_fill(table.dtype), old)
    return lax.dynamic_update_slice(table, new, origin)
