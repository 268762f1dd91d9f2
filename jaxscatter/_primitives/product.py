"""Scattered products in sorted order, and their derivative.

The slope along one factor is the product of the others: those before it, those after it and the
table's old value. Nothing is divided, so zeros are ordinary factors. Partial products carry their
exponent apart, so a slope overflows or underflows only if its true value does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxscatter._dtypes import arithmetic_dtype, kind, widen, with_bit_casts
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._meshes import bind, spans_devices, with_result_type
from jaxscatter._primitives.definitions import define, full, gather, scatter
from jaxscatter._primitives.duplicates import Runs
from jaxscatter._primitives.shapes import result_type
from jaxscatter._primitives.tangents import zero_tangent
from jaxscatter._reductions import ADD, UPDATE

_EXPONENT_LIMIT = 2**29  # the sum of two still fits in int32


class Scaled(NamedTuple):
    """The number `mantissa * 2**exponent`."""

    mantissa: jax.Array
    exponent: jax.Array


def _power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """Exactly `2**exponent`, held to the range of normal numbers."""
    info = jnp.finfo(dtype)

    def from_bits(exponent: jax.Array) -> jax.Array:
        biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
        bits = biased.astype(f"int{info.bits}") << info.nmant
        return lax.bitcast_convert_type(bits, info.dtype)

    from_table = partial(power_of_two_from_table, dtype=info.dtype)
    return with_bit_casts(info.dtype, from_bits, from_table, exponent).astype(dtype)


def power_of_two_from_table(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """For platforms with no bit casts. Their `pow` need not be exact."""
    info = jnp.finfo(dtype)
    powers = jnp.asarray(np.ldexp(np.ones((), dtype), np.arange(info.minexp, info.maxexp)))
    places = (exponent - info.minexp).reshape(*exponent.shape, 1)
    return gather(powers, places, Indexing(0, 0, "clip"), exponent.shape)


def _exponent(size: jax.Array) -> jax.Array:
    """The binary exponent, held where its negative is normal too. 0 for zero, infinity and NaN."""
    return with_bit_casts(size.dtype, _exponent_from_bits, exponent_from_logarithm, size)


def _exponent_from_bits(size: jax.Array) -> jax.Array:
    info = jnp.finfo(size.dtype)
    infinite = 2 * info.maxexp - 1
    bits = lax.bitcast_convert_type(size, f"int{info.bits}")
    biased = (bits >> info.nmant).astype(np.int32) & infinite
    exponent = jnp.clip(biased - (info.maxexp - 1), info.minexp, -info.minexp)
    return jnp.where((biased != infinite) & (size != 0), exponent, 0)


def exponent_from_logarithm(size: jax.Array) -> jax.Array:
    """Rounding can make this differ by one, which only moves a factor of 2 into the mantissa."""
    least = jnp.finfo(size.dtype).minexp
    exponent = jnp.floor(jnp.log(abs(size)) * (1 / np.log(2)).item())
    return jnp.where(jnp.isfinite(exponent), jnp.clip(exponent, least, -least), 0).astype(np.int32)


def split(x: jax.Array) -> Scaled:
    value = lax.stop_gradient(x)
    size = jnp.maximum(abs(value.real), abs(value.imag)) if kind(x.dtype) == "complex" else value
    exponent = _exponent(size)
    return Scaled(x * _power_of_two(-exponent, x.dtype), exponent)


def multiply(a: Scaled, b: Scaled) -> Scaled:
    product = split(a.mantissa * b.mantissa)
    exponent = a.exponent + b.exponent + product.exponent
    return Scaled(product.mantissa, jnp.clip(exponent, -_EXPONENT_LIMIT, _EXPONENT_LIMIT))


def _times(scaled: Scaled, x: jax.Array) -> jax.Array:
    """`scaled * x` through finite, nonzero factors, so that only the result can leave the range."""
    info = jnp.finfo(x.dtype)
    exponent = jnp.clip(scaled.exponent, info.minexp + 1, info.maxexp - 3)
    main = scaled.mantissa * _power_of_two(exponent, x.dtype)
    excess = scaled.exponent - exponent
    excess = jnp.where(main == 0, jnp.minimum(excess, 0), excess)  # a cotangent meets it first
    return x * main * _power_of_two(excess, x.dtype)


def unit(dtype: np.dtype) -> Scaled:
    return Scaled(jnp.ones((), dtype), jnp.zeros((), np.int32))


def _sorted_factors(updates: jax.Array, runs: Runs) -> Scaled:
    return split(jnp.where(runs.in_range, runs.sort(widen(updates)), 1.0))


def _times_old(products: Scaled, table: jax.Array, runs: Runs) -> Scaled:
    indexing = runs.indexing.resolved()
    old = gather(widen(table), runs.coordinates, indexing, products.mantissa.shape)
    return multiply(products, split(old))


def running_products(table: jax.Array, updates: jax.Array, runs: Runs) -> jax.Array:
    """For each sorted update, its position's value once it is applied."""
    running = runs.scan(multiply, _sorted_factors(updates, runs), unit(table.dtype))
    return _times(_times_old(running, table, runs), jnp.ones_like(running.mantissa))


def slopes_by_sorting(
    table: jax.Array, updates: jax.Array, indices: jax.Array, *, indexing: Indexing
) -> list[jax.Array]:
    """The slopes of a scattered product along the table and along the updates, each `Scaled`."""
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    runs = Runs.of(indices, layout, indexing)
    factors = _sorted_factors(updates, runs)
    one = unit(factors.mantissa.dtype)
    running = runs.scan(multiply, factors, one)

    def at_ends(empty: jax.Array, values: jax.Array) -> jax.Array:
        return scatter(
            full(table.shape, empty), values, runs.end_coordinates, runs.indexing, UPDATE
        )

    def shifted(products: Scaled, shift: int, edge: jax.Array) -> Scaled:
        return jax.tree.map(
            lambda empty, x: jnp.where(edge, empty, jnp.roll(x, shift, layout.outer)), one, products
        )

    before = shifted(running, 1, runs.starts)
    after = shifted(runs.scan(multiply, factors, one, reverse=True), -1, runs.ends)
    others = _times_old(multiply(before, after), table, runs)
    return [*map(at_ends, one, running), *(runs.unsort(x).reshape(updates.shape) for x in others)]


def _slopes_shape_rule(
    table: ShapedArray, updates: ShapedArray, indices: ShapedArray, *, indexing: Indexing
) -> list[ShapedArray]:
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    sided: list[tuple[Side, ShapedArray]] = [("table", table), ("values", updates)]
    return [
        result_type(layout, side, x.shape, sided, [indices]).update(dtype=dtype, weak_type=False)
        for side, x in sided
        for dtype in (arithmetic_dtype(table.dtype), np.dtype(np.int32))
    ]


def _slopes_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, indexing: Indexing
) -> Any:
    avals = _slopes_shape_rule(*map(jax.typeof, primals), indexing=indexing)
    indexing = indexing.for_xla_to_partition() if spans_devices(primals) else indexing
    by_sorting = with_result_type(avals, partial(slopes_by_sorting, indexing=indexing))
    varied = tuple(map(ad.instantiate_zeros, tangents[:2]))
    results, dots = jax.jvp(lambda *pair: by_sorting(*pair, primals[2]), tuple(primals[:2]), varied)
    return results, [dots[0], zero_tangent(results[1]), dots[2], zero_tangent(results[3])]


# Computes what `slopes_by_sorting` does, which a CPU kernel can do without a sort.
slopes_p = define("jaxscatter_slopes", _slopes_shape_rule, multiple_results=True)
ad.primitive_jvps[slopes_p] = _slopes_jvp


def product_tangent(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    table_tangent: jax.Array | None,
    updates_tangent: jax.Array | None,
    indexing: Indexing,
) -> jax.Array:
    """The tangent of `table` times its updates. A tangent of `None` is zero."""
    slopes = bind(slopes_p, table, updates, indices, indexing=indexing)
    tangent = full(table.shape, np.zeros((), slopes[0].dtype))
    if table_tangent is not None:
        tangent = _times(Scaled(*slopes[:2]), widen(table_tangent))
    if updates_tangent is not None:
        shares = _times(Scaled(*slopes[2:]), widen(updates_tangent))
        tangent = scatter(tangent, shares, indices, indexing, ADD)
    return tangent.astype(table.dtype)
