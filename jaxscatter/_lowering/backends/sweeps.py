"""A product's slopes and a stable order, by kernels that visit each position's values in turn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import arithmetic_dtype
from jaxscatter._lowering.backends import native
from jaxscatter._positions import apply_mode, ordinals
from jaxscatter._primitives.definitions import full, scatter
from jaxscatter._primitives.duplicates import count
from jaxscatter._primitives.edges import DIRECT
from jaxscatter._primitives.ordering import layout_of
from jaxscatter._primitives.product import Scaled, multiply, split, unit
from jaxscatter._reductions import UPDATE


def _uniform(value: Any, dtype: np.dtype, where: native.Where) -> tuple[jax.Array, np.dtype]:
    return jnp.full((1,) * len(where.layout.table), value, dtype), dtype


def _record_earlier(*parts: jax.Array) -> tuple[jax.Array, ...]:
    earlier, factor = Scaled(*parts[:2]), split(parts[4].astype(parts[0].dtype))
    return *multiply(earlier, factor), *earlier


def _join_later(*parts: jax.Array) -> tuple[jax.Array, ...]:
    later, factor = Scaled(*parts[:2]), split(parts[4].astype(parts[0].dtype))
    return *multiply(later, factor), *multiply(later, Scaled(*parts[2:4]))


def slopes(
    table: jax.Array, updates: jax.Array, where: native.Where, dtype: np.dtype
) -> list[jax.Array]:
    """Records the product of the earlier factors, and joins the later ones on the way back."""
    one = unit(arithmetic_dtype(dtype))
    factors = [(DIRECT, updates)]
    tables = [_uniform(part, part.dtype, where) for part in one]
    forward = native.sweep(_record_earlier, tables, factors, where, records=[x.dtype for x in one])
    tables = [(part, part.dtype) for part in split(table.astype(one.mantissa.dtype))]
    backward = native.sweep(_join_later, tables, factors, where, records=forward[2:], reverse=True)
    _, in_range = apply_mode(where.indices[0], where.layout.sizes, where.indexing)
    return [*forward[:2], *(jnp.where(in_range, part, 0) for part in backward[2:])]


def _take_place(cursor: jax.Array, _: jax.Array) -> tuple[jax.Array, ...]:
    return cursor + 1, cursor


def counting_sort(keys: jax.Array, *, length: int) -> jax.Array:
    layout, indexing = layout_of(keys, length)
    where = native.Where([keys[..., None]], layout, indexing)
    counts = count(keys[..., None], layout, indexing)
    cursors = jnp.cumsum(counts, layout.outer, counts.dtype) - counts
    _, places = native.sweep(
        _take_place, [(cursors, counts.dtype)], (), where, records=[counts.dtype]
    )
    own, unique = full(layout.values, ordinals(layout)), indexing.resolved(unique=True)
    return scatter(jnp.zeros_like(own), own, places[..., None], unique, UPDATE)
