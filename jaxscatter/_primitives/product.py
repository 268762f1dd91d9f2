"""Scattered products in sorted order, and their derivative.

The slope along one factor is the product of the others: those before it, those after it and the
table's old value. Nothing is divided, so zeros are ordinary factors. Partial products carry their
exponent apart, so a slope overflows or underflows only if its true value does.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import widen
from jaxscatter._layout import Indexing, Layout
from jaxscatter._primitives.definitions import full, gather, scatter
from jaxscatter._primitives.duplicates import Runs
from jaxscatter._reductions import ADD, UPDATE

_EXPONENT_LIMIT = 2**29  # the sum of two still fits in int32


class _Scaled(NamedTuple):
    """The number `mantissa * 2**exponent`."""

    mantissa: jax.Array
    exponent: jax.Array


def _power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """Exactly `2**exponent`, held to the range of normal numbers."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    bits = biased.astype(f"int{info.bits}") << info.nmant
    return lax.bitcast_convert_type(bits, info.dtype).astype(dtype)


def _split(x: jax.Array) -> _Scaled:
    info, value = jnp.finfo(x.dtype), lax.stop_gradient(x)
    size = jnp.maximum(abs(value.real), abs(value.imag))
    biased = (lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant).astype(np.int32)
    exponent = jnp.clip(biased - (info.maxexp - 1), info.minexp, -info.minexp)
    exponent = jnp.where(jnp.isfinite(size) & (size != 0), exponent, 0)
    return _Scaled(x * _power_of_two(-exponent, x.dtype), exponent)


def _multiply(a: _Scaled, b: _Scaled) -> _Scaled:
    product = _split(a.mantissa * b.mantissa)
    exponent = a.exponent + b.exponent + product.exponent
    return _Scaled(product.mantissa, jnp.clip(exponent, -_EXPONENT_LIMIT, _EXPONENT_LIMIT))


def _times(scaled: _Scaled, x: jax.Array) -> jax.Array:
    """`scaled * x` through finite, nonzero factors, so that only the result can leave the range."""
    info = jnp.finfo(x.dtype)
    exponent = jnp.clip(scaled.exponent, info.minexp + 1, info.maxexp - 3)
    main = scaled.mantissa * _power_of_two(exponent, x.dtype)
    excess = scaled.exponent - exponent
    excess = jnp.where(main == 0, jnp.minimum(excess, 0), excess)  # a cotangent meets it first
    return x * main * _power_of_two(excess, x.dtype)


def _one(dtype: np.dtype) -> _Scaled:
    return _Scaled(jnp.ones((), dtype), jnp.zeros((), np.int32))


def _sorted_factors(updates: jax.Array, runs: Runs) -> _Scaled:
    return _split(jnp.where(runs.in_range, runs.sort(widen(updates)), 1))


def _times_old(products: _Scaled, table: jax.Array, runs: Runs) -> _Scaled:
    indexing = runs.indexing.resolved()
    old = gather(widen(table), runs.coordinates, indexing, products.mantissa.shape)
    return _multiply(products, _split(old))


def running_products(table: jax.Array, updates: jax.Array, runs: Runs) -> jax.Array:
    """For each sorted update, its position's value once it is applied."""
    running = runs.scan(_multiply, _sorted_factors(updates, runs), _one(table.dtype))
    return _times(_times_old(running, table, runs), jnp.ones_like(running.mantissa))


def product_tangent(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    table_tangent: jax.Array | None,
    updates_tangent: jax.Array | None,
    indexing: Indexing,
) -> jax.Array:
    """The tangent of `table` times its updates. A tangent of `None` is zero."""
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    runs = Runs.of(indices, layout, indexing)
    factors = _sorted_factors(updates, runs)
    one = _one(factors.mantissa.dtype)
    running = runs.scan(_multiply, factors, one)

    tangent = full(table.shape, np.zeros((), one.mantissa.dtype))
    if table_tangent is not None:

        def at_ends(empty: jax.Array, values: jax.Array) -> jax.Array:
            ends = runs.end_coordinates
            return scatter(full(table.shape, empty), values, ends, runs.indexing, UPDATE)

        tangent = _times(jax.tree.map(at_ends, one, running), widen(table_tangent))

    if updates_tangent is not None:

        def shifted(products: _Scaled, shift: int, edge: jax.Array) -> _Scaled:
            return jax.tree.map(
                lambda empty, x: jnp.where(edge, empty, jnp.roll(x, shift, layout.outer)),
                one,
                products,
            )

        before = shifted(running, 1, runs.starts)
        after = shifted(runs.scan(_multiply, factors, one, reverse=True), -1, runs.ends)
        others = _times_old(_multiply(before, after), table, runs)
        shares = _times(others, runs.sort(widen(updates_tangent)))
        tangent = scatter(tangent, shares, runs.coordinates, indexing.resolved(), ADD)
    return tangent.astype(table.dtype)
