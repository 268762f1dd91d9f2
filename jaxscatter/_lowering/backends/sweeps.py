"""A product's slopes and a stable order, by kernels that visit each position's values in turn."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import arithmetic_dtype, position_dtype
from jaxscatter._lowering.backends import native
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.edges import DIRECT
from jaxscatter._primitives.product import Scaled, multiply, split, unit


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


def counting_sort(keys: jax.Array, length: int, gives_keys: bool = False) -> list[jax.Array]:
    """The stable order of a list of keys in `range(length)`, and the offsets of each key in it.

    If it `gives_keys`, they come last, in that order.
    """
    from jaxscatter._cpu import sorting  # imports LLVM

    sizes = sorting.Sizes.of(len(keys), length)
    count, place = sorting.plans(sizes, keys.dtype, gives_keys)
    arguments = [jnp.array(sizes, np.int64), keys]
    return native.launch(place, arguments + native.launch(count, arguments, {}), {})


def stable_sort(keys: jax.Array, *, length: int) -> list[jax.Array]:
    """Several lists are sorted as one, each with keys of its own."""
    *lists, size = keys.shape
    count = math.prod(lists)
    numbers = lax.iota(position_dtype(count * max(size, length)), count)[:, None]

    def apart(x: jax.Array, step: int, dtype: np.dtype) -> jax.Array:
        x = x.reshape(count, size)
        return (x - (numbers * step).astype(x.dtype)).astype(dtype).reshape(keys.shape)

    joined = keys.reshape(count, size).astype(numbers.dtype) + numbers * length
    order, _, in_order = counting_sort(joined.ravel(), count * length, gives_keys=True)
    return [apart(order, size, position_dtype(size)), apart(in_order, length, keys.dtype)]
