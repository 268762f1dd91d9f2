"""The variance and the deviation of segments, whatever the size of their values and of their mean.

Each segment is scaled by a power of two, so that its squares neither overflow nor underflow. Its
deviations are then taken from the *centre*, the float that is nearest to its mean, and the *rest*
of the mean is allowed for afterwards. Equal values are their own centre, so they give exactly 0.
"""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxscatter._dtypes import SAME_BITS, arithmetic_dtype, exact_quotient, kind
from jaxscatter._ops.grouping import Grouping, Pair, Term, with_tangent
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.edges import DIRECT, TABLE, Argument
from jaxscatter._reductions import MAX


def _magnitude(x: jax.Array) -> jax.Array:
    return lax.max(x, -x)


def _distance(x: jax.Array, scale: jax.Array, point: jax.Array) -> jax.Array:
    return x * scale - point


def _squared_distance(x: jax.Array, scale: jax.Array, point: jax.Array) -> jax.Array:
    distance = _distance(x, scale, point)
    return distance * distance


def _weighted_deviation(
    x: jax.Array,
    scale: jax.Array,
    centre: jax.Array,
    rest: jax.Array,
    weight: jax.Array,
    tangent: jax.Array,
) -> jax.Array:
    return (_distance(x, scale, centre) - rest) * weight * tangent


def _step(dtype: np.dtype) -> np.floating:
    """The factor between neighbouring scales: 2**56 in float32.

    It has `dtype`, since a Python float would put float64 into programs for devices that lack it.
    """
    return dtype.type(2.0 ** (jnp.finfo(dtype).maxexp * 7 // 16))


def _scale_and_unit(peak: jax.Array) -> Pair:
    """A power of two that brings a float32 `peak` between 2**-16 and 2**40, and its reciprocal.

    The squares of such values add up without overflow, and that of their last bit is normal.
    """
    step, least = _step(peak.dtype), 2.0 ** -(jnp.finfo(peak.dtype).maxexp // 8)
    scale = unit = jnp.ones_like(peak)
    for factor, applies in (
        (1 / step, peak > least * step),
        (1 / step**2, peak > least * step**2),
        (step, (peak > 0) & (peak < least)),
        (step**2, (peak > 0) & (peak < least / step)),
    ):
        scale, unit = jnp.where(applies, factor, scale), jnp.where(applies, 1 / factor, unit)
    return scale, unit


class _Moments(NamedTuple):
    """Of real data. `variance` counts in `unit`, and `centred` starts `_weighted_deviation`."""

    variance: jax.Array
    unit: jax.Array
    centred: Sequence[Argument]

    @classmethod
    def of(cls, grouping: Grouping, data: jax.Array, counts: jax.Array) -> _Moments:
        dtype = counts.dtype
        constant: Argument = (DIRECT, lax.stop_gradient(data))

        def mean(term: Term, *arguments: Argument) -> jax.Array:
            return exact_quotient(grouping.reduce_term(term, *arguments, dtype=dtype), counts)

        peak = grouping.reduce_term(_magnitude, constant, dtype=dtype, reduction=MAX)
        scale, unit = _scale_and_unit(peak)
        scaled: Sequence[Argument] = ((DIRECT, data), (TABLE, scale))
        estimate = mean(lax.mul, constant, (TABLE, scale))
        error = mean(_distance, *scaled, (TABLE, estimate))
        centre = lax.stop_gradient(estimate + error)
        rest = (estimate - centre) + error
        square = mean(_squared_distance, *scaled, (TABLE, centre))
        # No distance but 0 is below the spacing of floats, which bounds the mean of them all.
        info = jnp.finfo(dtype)
        bound = square / jnp.maximum(abs(centre) * (info.eps / 4), info.tiny)
        rest += lax.stop_gradient(jnp.clip(rest, -bound, bound) - rest)
        return cls(square - rest * rest, unit, (*scaled, (TABLE, centre), (TABLE, rest)))


def _parts(x: jax.Array) -> Sequence[jax.Array]:
    return (x.real, x.imag) if kind(x.dtype) == "complex" else (x,)


@dataclasses.dataclass(frozen=True)
class Spread:
    """The variance, or its `root`. It is 0 where a segment has no more than `ddof` entries."""

    ddof: float
    root: bool

    def __call__(self, grouping: Grouping, data: jax.Array) -> jax.Array:
        return with_tangent(self._value, self._with_tangent)(grouping, data)

    def _value(self, grouping: Grouping, data: jax.Array) -> jax.Array:
        return self._with_slopes(grouping, data)[0]

    def _with_tangent(self, grouping: Grouping, data: jax.Array, tangent: jax.Array) -> Pair:
        # Deviations add up to 0, so the mean's own tangent drops out.
        value, slopes = self._with_slopes(grouping, data)
        tangents = (
            grouping.reduce_term(_weighted_deviation, *slope, (DIRECT, part), dtype=value.dtype)
            for slope, part in zip(slopes, _parts(tangent), strict=True)
        )
        return value, reduce(jnp.add, tangents)

    def _with_slopes(
        self, grouping: Grouping, data: jax.Array
    ) -> tuple[jax.Array, list[Sequence[Argument]]]:
        """The value, and for each part of `data` the leading arguments of `_weighted_deviation`."""
        data = checkpoint_name(data, SAME_BITS)  # or equal values could differ from their centre
        dtype = arithmetic_dtype(jnp.finfo(data.dtype).dtype)
        counts = grouping.count().astype(dtype)
        is_free = counts > self.ddof
        share = jnp.where(is_free, 1 / jnp.where(is_free, counts - self.ddof, 1), 0)
        parts = [_Moments.of(grouping, part, jnp.maximum(counts, 1)) for part in _parts(data)]
        variances = [jnp.where(is_free, part.variance, 0.0) * (counts * share) for part in parts]
        if self.root:
            value, weights = _root(variances, [part.unit for part in parts])
        else:
            pairs = zip(variances, parts, strict=True)
            value = reduce(jnp.add, (variance * x.unit * x.unit for variance, x in pairs))
            weights = [2 * part.unit for part in parts]
        return value, [
            [*part.centred, (TABLE, full(grouping.layout.table, weight * share))]
            for part, weight in zip(parts, weights, strict=True)
        ]


def _root(
    variances: Sequence[jax.Array], units: Sequence[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """The deviation, and its slope along half of each variance in that variance's own unit."""
    step = _step(units[0].dtype)
    varying = (jnp.where(v > 0, own, 1 / step**2) for v, own in zip(variances, units, strict=True))
    unit = reduce(jnp.maximum, varying)
    ratios = [jnp.minimum(own / unit, step) for own in units]
    total = reduce(jnp.add, (v * r * r for v, r in zip(variances, ratios, strict=True)))
    flat = total == 0  # where the root's slope is infinite
    root = jnp.sqrt(jnp.where(flat, 1.0, total))
    return jnp.where(flat, 0.0, root * unit), [jnp.where(flat, 0.0, r / root) for r in ratios]
