"""The primitive that puts keys in a stable order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing, Layout
from jaxscatter._meshes import bind
from jaxscatter._primitives.definitions import define
from jaxscatter._primitives.duplicates import Runs


def _shape_rule(keys: ShapedArray, *, length: Any) -> ShapedArray:
    return keys.update(dtype=position_dtype(keys.shape[-1]), weak_type=False)


order_p = define("jaxscatter_order", _shape_rule)


def stable_order(keys: jax.Array, length: Any) -> jax.Array:
    """The ordinals that sort each list along the last axis. All keys are in `range(length)`."""
    return bind(order_p, keys, length=length)


def layout_of(keys: Any, length: Any) -> tuple[Layout, Indexing]:
    """The keys as indices into a table with a position for each value that they can have."""
    lists = len(keys.shape) - 1
    return Layout(lists, 0, (*keys.shape[:-1], length), keys.shape, keys.shape), Indexing(lists, 0)


def by_sorting(keys: jax.Array, *, length: Any) -> jax.Array:
    return Runs.of(keys[..., None], *layout_of(keys, length)).order


def _batch(arguments: Any, dims: Any, *, length: Any) -> tuple[jax.Array, int]:
    return stable_order(jnp.moveaxis(arguments[0], dims[0], 0), length), 0


ad.defjvp(order_p, None)
batching.primitive_batchers[order_p] = _batch
