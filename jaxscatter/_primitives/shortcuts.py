"""A primitive for compositions whose values or derivatives can be had in fewer passes.

The composition defines the results, their derivatives and the XLA lowering. `_lowering.sweeps`
holds the faster ways to the values. It serves for `jax.custom_jvp` too, which `jet` cannot pass.
"""

import abc
import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxscatter._dtypes import extreme, is_inexact, position_dtype
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._meshes import spans_devices, with_result_type
from jaxscatter._positions import ordinals
from jaxscatter._primitives.definitions import bind, define, full, fused, scatter
from jaxscatter._primitives.shapes import result_type
from jaxscatter._reductions import ADD, MIN, Reduction
from jaxscatter._terms import Sided, if_winner, matches

_SIDES: tuple[Side, ...] = ("table", "values")


class Shortcut(abc.ABC):
    """A function of a scatter's arguments. It never checks their range."""

    @abc.abstractmethod
    def results(self, layout: Layout, dtype: np.dtype) -> Sequence[tuple[Side, np.dtype]]:
        """The side and dtype of each result."""

    @abc.abstractmethod
    def compose(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> list[jax.Array]:
        """The results, from the other primitives."""

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array], indexing: Indexing
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The results and their tangents, from the tangents of the table and the updates."""
        avals = _shape_rule(
            *map(jax.typeof, primals), shortcut=self, indexing=indexing, sides=_SIDES
        )
        indexing = indexing.for_xla_to_partition() if spans_devices(primals) else indexing
        compose = with_result_type(avals, partial(self.compose, indexing=indexing))
        return jax.jvp(
            lambda *pair: compose(*pair, primals[2]), tuple(primals[:2]), tuple(tangents)
        )

    def __call__(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> list[jax.Array]:
        params = {"shortcut": self, "indexing": indexing.unchecked(), "sides": _SIDES}
        return bind(shortcut_p, table, updates, indices, **params)


@dataclasses.dataclass(frozen=True)
class ExtremeAndTies(Shortcut):
    """A scatter's minimum or maximum, and how many of the values that took part equal it."""

    reduction: Reduction
    include_self: bool

    def results(self, layout: Layout, dtype: np.dtype) -> Sequence[tuple[Side, np.dtype]]:
        return ("table", dtype), ("table", position_dtype(layout.updates))

    def extreme(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> jax.Array:
        keeps_old = self.include_self
        return scatter(table, updates, indices, indexing, self.reduction, include_self=keeps_old)

    def compose(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> list[jax.Array]:
        best = self.extreme(table, updates, indices, indexing)
        dtype = position_dtype(
            Layout.of(indexing, table.shape, updates.shape, indices.shape).updates
        )
        ones = full(updates.shape, np.ones((), dtype))
        arguments: Sided = [("values", updates), ("table", best), ("values", ones)]
        ties = fused(if_winner, arguments, [indices], indexing, best.shape, dtype, reduction=ADD)
        return [best, ties + matches(table, best).astype(dtype) if self.include_self else ties]


@dataclasses.dataclass(frozen=True)
class FirstWinner(Shortcut):
    """The ordinal of the first update with each position's minimum or maximum, or -1.

    The table must hold the reduction's identity.
    """

    reduction: Reduction

    def results(self, layout: Layout, dtype: np.dtype) -> Sequence[tuple[Side, np.dtype]]:
        return (("table", position_dtype(layout.updates)),)

    def compose(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> list[jax.Array]:
        best = scatter(table, updates, indices, indexing, self.reduction, include_self=False)
        layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
        places = full(updates.shape, ordinals(layout))
        arguments: Sided = [("values", updates), ("table", best), ("values", places)]
        where = ([indices], indexing, table.shape, places.dtype)
        first = fused(_place_if_winner, arguments, *where, reduction=MIN)
        return [jnp.where(first == MIN.identity(first.dtype), -1, first)]


def _place_if_winner(x: jax.Array, best: jax.Array, place: jax.Array) -> jax.Array:
    return jnp.where(matches(x, best), place, extreme(place.dtype, highest=True))


def _shape_rule(
    table: ShapedArray,
    updates: ShapedArray,
    indices: ShapedArray,
    *,
    shortcut: Shortcut,
    indexing: Indexing,
    sides: tuple[Side, ...],
) -> list[ShapedArray]:
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    sided = list(zip(sides, (table, updates), strict=True))
    return [
        result_type(layout, side, layout.shape(side), sided, [indices]).update(
            dtype=dtype, weak_type=table.weak_type and (side, dtype) == ("table", table.dtype)
        )
        for side, dtype in shortcut.results(layout, table.dtype)
    ]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    varied = tuple(map(ad.instantiate_zeros, tangents[:2]))
    results, tangents = params["shortcut"].jvp(primals, varied, params["indexing"])
    return results, [
        tangent if is_inexact(x.dtype) else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, tangent in zip(results, tangents, strict=True)
    ]


shortcut_p = define("jaxscatter_shortcut", _shape_rule)
shortcut_p.multiple_results = True
ad.primitive_jvps[shortcut_p] = _jvp
