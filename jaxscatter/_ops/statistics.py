"""How each segment statistic is computed. Padding never reaches a term."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import arithmetic_dtype, extreme, float_dtype, kind, widen
from jaxscatter._meshes import sharded_like
from jaxscatter._ops.canonical import reduction_for
from jaxscatter._ops.grouping import Grouping, Pair, Statistic, with_tangent
from jaxscatter._ops.spread import Spread
from jaxscatter._primitives import gather
from jaxscatter._primitives.edges import DIRECT, TABLE
from jaxscatter._primitives.ties import first_winner
from jaxscatter._reductions import MAX, MEAN, MIN, MUL, Reduction

_REAL = ("bool", "integer", "float")


def _real_dtype(dtype: np.dtype) -> np.dtype:
    return jnp.finfo(float_dtype(dtype)).dtype


def _index_dtype(_: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    return _index_dtype(dtype) if kind(dtype) == "bool" else dtype


def _as_float(data: jax.Array) -> jax.Array:
    return data.astype(float_dtype(data.dtype))


def _first_winner(grouping: Grouping, data: jax.Array, *, reduction: Reduction) -> jax.Array:
    row = reduction_for(grouping.name, reduction, data.dtype)
    first = first_winner(row, data, grouping.ids, grouping.layout, grouping.indexing)
    # A gather would take -1 for the last entry.
    first = first.astype(_index_dtype(first.dtype))
    return jnp.where(first < 0, extreme(first.dtype, highest=False), first)


def _spread(grouping: Grouping, data: jax.Array, ddof: float, *, root: bool) -> jax.Array:
    if kind(data.dtype) == "integer" and data.dtype.itemsize >= 4:
        # Floats cannot hold large integers, but unsigned distances from the least one are exact.
        least = gather(grouping.reduce(data, MIN), grouping.ids, grouping.indexing, data.shape)
        data = (data - sharded_like(jax.typeof(data), least)).astype(f"u{data.dtype.itemsize}")
    return Spread(ddof, root)(grouping, _as_float(data))


@jax.custom_jvp
def _shifted(x: jax.Array, peak: jax.Array) -> jax.Array:
    """`x - peak`, where +inf less itself is 0 and -inf less itself is -inf. NaN is a peak."""
    level = lax.select(peak < 0, peak, jnp.zeros_like(x))
    # Not by `x == peak`, which would make `accelerate` store `x` to keep its bits.
    difference = x - peak
    return lax.select((difference != difference) & (peak == peak), level, difference)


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
    total = grouping.reduce_term(_weight, (DIRECT, data), (TABLE, peak), dtype=dtype)
    return peak, jnp.where(total == 0, 1.0, total)


def _logsumexp(grouping: Grouping, data: jax.Array) -> jax.Array:
    peak, total = _peak_and_total(grouping, _as_float(data))
    return widen(peak) + jnp.log(total)


def _log_softmax(grouping: Grouping, data: jax.Array) -> jax.Array:
    # Widened first, so that the two parts of a gradient cancel before they are rounded.
    dtype, data = float_dtype(data.dtype), widen(_as_float(data))
    peak, total = _peak_and_total(grouping, data)
    arguments = ((DIRECT, data), (TABLE, peak), (TABLE, jnp.log(total)))
    lowest = float(extreme(dtype, highest=False))
    return grouping.map_term(_log_probability, *arguments, dtype=dtype, padding=lowest)


def _softmax(grouping: Grouping, data: jax.Array) -> jax.Array:
    return _probabilities(grouping, _as_float(data))


def _normalised(grouping: Grouping, data: jax.Array) -> jax.Array:
    peak, total = _peak_and_total(grouping, data)
    arguments = ((DIRECT, data), (TABLE, peak), (TABLE, 1 / total))
    return grouping.map_term(_probability, *arguments, dtype=data.dtype, padding=0)


def _normalised_with_tangent(grouping: Grouping, data: jax.Array, tangent: jax.Array) -> Pair:
    """In terms of the result, which spares a pass and every exponential."""
    p = _probabilities(grouping, widen(data))
    tangent = sharded_like(jax.typeof(p), widen(tangent))
    mean = grouping.reduce_term(lax.mul, (DIRECT, p), (DIRECT, tangent), dtype=p.dtype)
    shared = grouping.map_term(lax.mul, (DIRECT, p), (TABLE, -mean), dtype=p.dtype, padding=0)
    # Padding can hold NaN in either factor.
    own = jnp.where(p > 0, jnp.where(p > 0, p, 0.0) * tangent, 0.0)
    return p.astype(data.dtype), (own + shared).astype(data.dtype)


_probabilities = with_tangent(_normalised, _normalised_with_tangent)


def _one_scatter(name: str, reduction: Reduction, **fields: Any) -> Statistic:
    return Statistic(
        name, partial(Grouping.reduce, reduction=reduction), is_one_scatter=True, **fields
    )


SUM = Statistic("segment_sum", Grouping.add, dtype=_sum_dtype, is_one_scatter=True)
PROD = _one_scatter("segment_prod", MUL)
MINIMUM = _one_scatter("segment_min", MIN, kinds=_REAL)
MAXIMUM = _one_scatter("segment_max", MAX, kinds=_REAL)
AVERAGE = _one_scatter("segment_mean", MEAN, dtype=float_dtype)
VAR = Statistic("segment_var", partial(_spread, root=False), dtype=_real_dtype, keeps_tables=True)
STD = Statistic("segment_std", partial(_spread, root=True), dtype=_real_dtype, keeps_tables=True)
COUNT = Statistic("segment_count", lambda grouping, _: grouping.count(), dtype=_index_dtype)
ARGMIN = Statistic("segment_argmin", partial(_first_winner, reduction=MIN), _REAL, _index_dtype)
ARGMAX = Statistic("segment_argmax", partial(_first_winner, reduction=MAX), _REAL, _index_dtype)
LOGSUMEXP = Statistic("segment_logsumexp", _logsumexp, _REAL, float_dtype, keeps_tables=True)
SOFTMAX = Statistic("segment_softmax", _softmax, _REAL, float_dtype, "values")
LOG_SOFTMAX = Statistic(
    "segment_log_softmax", _log_softmax, _REAL, float_dtype, "values", keeps_tables=True
)
