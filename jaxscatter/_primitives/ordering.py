"""The primitive that puts keys in a stable order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing, Layout
from jaxscatter._meshes import bind
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import define
from jaxscatter._primitives.duplicates import Runs
from jaxscatter._primitives.tangents import zero_tangent


def _shape_rule(keys: ShapedArray, *, length: Any) -> list[ShapedArray]:
    dtypes = position_dtype(keys.shape[-1]), keys.dtype
    return [keys.update(dtype=dtype, weak_type=False) for dtype in dtypes]


order_p = define("jaxscatter_order", _shape_rule, multiple_results=True)


def stable_sort(keys: jax.Array, length: Any) -> list[jax.Array]:
    """The ordinals that sort each list along the last axis, and the keys in that order.

    All keys are in `range(length)`.
    """
    return bind(order_p, keys, length=length)


def sort_keys(ids: jax.Array, length: Any, indexing: Indexing) -> jax.Array:
    """The position of each of a list of ids, or `length` for one that is dropped."""
    coordinates, in_range = apply_mode(ids[:, None], (length,), indexing)
    return jnp.where(in_range, coordinates[:, 0].astype(position_dtype(length + 1)), length)


def layout_of(keys: Any, length: Any) -> tuple[Layout, Indexing]:
    """The keys as indices into a table with a position for each value that they can have."""
    lists = len(keys.shape) - 1
    return Layout(lists, 0, (*keys.shape[:-1], length), keys.shape, keys.shape), Indexing(lists, 0)


def by_sorting(keys: jax.Array, *, length: Any) -> list[jax.Array]:
    runs = Runs.of(keys[..., None], *layout_of(keys, length))
    return [runs.order, runs.coordinates[..., 0].astype(keys.dtype)]


def _jvp(primals: Any, _: Any, *, length: Any) -> tuple[list[jax.Array], list[Any]]:
    results = stable_sort(primals[0], length)
    return results, list(map(zero_tangent, results))


def _batch(arguments: Any, dims: Any, *, length: Any) -> tuple[list[jax.Array], list[int]]:
    return stable_sort(jnp.moveaxis(arguments[0], dims[0], 0), length), [0, 0]


ad.primitive_jvps[order_p] = _jvp
batching.primitive_batchers[order_p] = _batch
