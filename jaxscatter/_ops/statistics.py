"""How each segment statistic is computed. Padding never reaches a term."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import arithmetic_dtype, exact_quotient, extreme, float_dtype, kind, widen
from jaxscatter._layout import Layout, Side
from jaxscatter._meshes import sharded_like
from jaxscatter._ops.canonical import reduction_for
from jaxscatter._ops.grouping import Differentiated, Grouping, Pair, Statistic
from jaxscatter._primitives import gather
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.shortcuts import FirstWinner
from jaxscatter._reductions import MAX, MEAN, MIN, MUL, Reduction
from jaxscatter._terms import Sided

_REAL = ("bool", "integer", "float")


def _real_dtype(dtype: np.dtype) -> np.dtype:
    return jnp.finfo(float_dtype(dtype)).dtype


def _index_dtype(_: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def _as_float(data: jax.Array) -> jax.Array:
    return data.astype(float_dtype(data.dtype))


def _mean(grouping: Grouping, data: jax.Array) -> jax.Array:
    return grouping.reduce(_as_float(data), MEAN)


def _first_winner(grouping: Grouping, data: jax.Array, *, reduction: Reduction) -> jax.Array:
    row = reduction_for(grouping.name, reduction, data.dtype)
    start = full(grouping.layout.table, row.identity(data.dtype))
    return FirstWinner(row)(start, lax.stop_gradient(data), grouping.ids, grouping.indexing)[0]


def _squared_deviation(x: jax.Array, pivot: jax.Array, offset: jax.Array) -> jax.Array:
    deviation = (x - pivot) - offset
    return deviation * deviation


def _scaled_deviation(x: jax.Array, pivot: jax.Array, offset: jax.Array, t: jax.Array) -> jax.Array:
    return 2 * ((x - pivot) - offset) * t


@dataclasses.dataclass(frozen=True)
class _SumOfSquares(Differentiated):
    def results(self, layout: Layout, dtype: np.dtype) -> Sequence[tuple[Side, np.dtype]]:
        return (("table", arithmetic_dtype(dtype)),)

    def value(self, grouping: Grouping, data: jax.Array) -> jax.Array:
        return _squares_and_centre(grouping, data)[0]

    def with_tangent(self, grouping: Grouping, data: jax.Array, tangent: jax.Array) -> Pair:
        # Deviations add up to 0, so the mean's own tangent drops out, and two passes with it.
        squares, centred = _squares_and_centre(grouping, data)
        arguments: Sided = (*centred, ("values", tangent))
        return squares, grouping.reduce_term(_scaled_deviation, *arguments, dtype=squares.dtype)


def _squares_and_centre(grouping: Grouping, data: jax.Array) -> tuple[jax.Array, Sided]:
    """Holds the mean as a rough estimate plus its error, so that nothing cancels."""
    dtype = arithmetic_dtype(data.dtype)
    counts = jnp.maximum(grouping.count(), 1).astype(dtype)
    share = full(grouping.layout.table, 1 / counts)  # scaling first keeps the sum finite
    constant = lax.stop_gradient(data)
    pivot = grouping.reduce_term(lax.mul, ("values", constant), ("table", share), dtype=dtype)
    pivoted: Sided = (("values", data), ("table", pivot))
    offset = exact_quotient(grouping.reduce_term(lax.sub, *pivoted, dtype=dtype), counts)
    centred: Sided = (*pivoted, ("table", offset))
    return grouping.reduce_term(_squared_deviation, *centred, dtype=dtype), centred


def _variance(grouping: Grouping, data: jax.Array, ddof: float) -> jax.Array:
    if kind(data.dtype) == "complex":
        return _variance(grouping, data.real, ddof) + _variance(grouping, data.imag, ddof)
    if kind(data.dtype) == "integer" and data.dtype.itemsize >= 4:
        # Floats cannot hold large integers, but unsigned distances from the least one are exact.
        least = gather(grouping.reduce(data, MIN), grouping.ids, grouping.indexing, data.shape)
        data = (data - sharded_like(jax.typeof(data), least)).astype(f"u{data.dtype.itemsize}")
    squares = _SumOfSquares.of(grouping, _as_float(data))
    freedom = grouping.count().astype(squares.dtype) - ddof
    return jnp.where(freedom > 0, squares / jnp.where(freedom > 0, freedom, 1), 0)


def _deviation(grouping: Grouping, data: jax.Array, ddof: float) -> jax.Array:
    variance = _variance(grouping, data, ddof)
    flat = variance == 0  # where the root's slope is infinite
    return jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, variance)))


@jax.custom_jvp
def _shifted(x: jax.Array, peak: jax.Array) -> jax.Array:
    """`x - peak`, where +inf less itself is 0 and -inf less itself is -inf."""
    level = lax.select(peak < 0, peak, jnp.zeros_like(x))
    return lax.select((x == peak) & (x - peak != 0), level, x - peak)


_shifted.defjvps(lambda tangent, *_: tangent, None)


def _weight(x: jax.Array, peak: jax.Array) -> jax.Array:
    return lax.exp(_shifted(x, peak))


def _probability(x: jax.Array, peak: jax.Array, scale: jax.Array) -> jax.Array:
    return _weight(x, peak) * scale


def _log_probability(x: jax.Array, peak: jax.Array, log_total: jax.Array) -> jax.Array:
    return _shifted(x, peak) - log_total


def _peak_and_total(grouping: Grouping, data: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each segment's maximum, and its sum of `exp(data - maximum)`, or 1 if it has no weight."""
    peak = grouping.reduce(lax.stop_gradient(data), MAX)
    dtype = arithmetic_dtype(data.dtype)
    total = grouping.reduce_term(_weight, ("values", data), ("table", peak), dtype=dtype)
    return peak, jnp.where(total == 0, 1, total)


def _logsumexp(grouping: Grouping, data: jax.Array) -> jax.Array:
    peak, total = _peak_and_total(grouping, _as_float(data))
    return widen(peak) + jnp.log(total)


def _log_softmax(grouping: Grouping, data: jax.Array) -> jax.Array:
    # Widened first, so that the two parts of a gradient cancel before they are rounded.
    dtype, data = float_dtype(data.dtype), widen(_as_float(data))
    peak, total = _peak_and_total(grouping, data)
    arguments: Sided = (("values", data), ("table", peak), ("table", jnp.log(total)))
    lowest = float(extreme(dtype, highest=False))
    return grouping.map_term(_log_probability, *arguments, dtype=dtype, padding=lowest)


def _softmax(grouping: Grouping, data: jax.Array) -> jax.Array:
    return _Probabilities.of(grouping, _as_float(data))


@dataclasses.dataclass(frozen=True)
class _Probabilities(Differentiated):
    def results(self, layout: Layout, dtype: np.dtype) -> Sequence[tuple[Side, np.dtype]]:
        return (("values", dtype),)

    def value(self, grouping: Grouping, data: jax.Array) -> jax.Array:
        peak, total = _peak_and_total(grouping, data)
        arguments: Sided = (("values", data), ("table", peak), ("table", 1 / total))
        return grouping.map_term(_probability, *arguments, dtype=data.dtype, padding=0)

    def with_tangent(self, grouping: Grouping, data: jax.Array, tangent: jax.Array) -> Pair:
        # In terms of the result, which spares a pass and every exponential.
        p = self.of(grouping, widen(data))
        tangent = sharded_like(jax.typeof(p), widen(tangent))
        grouping = dataclasses.replace(grouping, strict=False)
        mean = grouping.reduce_term(lax.mul, ("values", p), ("values", tangent), dtype=p.dtype)
        shared = grouping.map_term(
            lax.mul, ("values", p), ("table", -mean), dtype=p.dtype, padding=0
        )
        # Padding can hold NaN in either factor.
        own = jnp.where(p > 0, jnp.where(p > 0, p, 0) * tangent, 0)
        return p.astype(data.dtype), (own + shared).astype(data.dtype)


SUM = Statistic("segment_sum", Grouping.add)
PROD = Statistic("segment_prod", partial(Grouping.reduce, reduction=MUL))
MINIMUM = Statistic("segment_min", partial(Grouping.reduce, reduction=MIN), _REAL)
MAXIMUM = Statistic("segment_max", partial(Grouping.reduce, reduction=MAX), _REAL)
AVERAGE = Statistic("segment_mean", _mean, dtype=float_dtype)
VAR = Statistic("segment_var", _variance, dtype=_real_dtype)
STD = Statistic("segment_std", _deviation, dtype=_real_dtype)
COUNT = Statistic("segment_count", lambda grouping, _: grouping.count(), dtype=_index_dtype)
ARGMIN = Statistic("segment_argmin", partial(_first_winner, reduction=MIN), _REAL, _index_dtype)
ARGMAX = Statistic("segment_argmax", partial(_first_winner, reduction=MAX), _REAL, _index_dtype)
LOGSUMEXP = Statistic("segment_logsumexp", _logsumexp, _REAL, float_dtype)
SOFTMAX = Statistic("segment_softmax", _softmax, _REAL, float_dtype, False)
LOG_SOFTMAX = Statistic("segment_log_softmax", _log_softmax, _REAL, float_dtype, False)
