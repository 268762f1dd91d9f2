"""The shortcuts as kernels that update several tables in one pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import arithmetic_dtype, position_dtype, widen
from jaxscatter._lowering import native
from jaxscatter._positions import apply_mode, ordinals
from jaxscatter._primitives.definitions import full, scatter
from jaxscatter._primitives.duplicates import StableOrder, count
from jaxscatter._primitives.product import Scaled, Slopes, multiply, split, unit
from jaxscatter._primitives.shortcuts import ExtremeAndTies, FirstWinner, Shortcut
from jaxscatter._reductions import MIN, UPDATE, Reduction
from jaxscatter._terms import Sided, matches


@functools.singledispatch
def run(
    shortcut: Shortcut, table: jax.Array, updates: jax.Array, where: native.Where, dtype: np.dtype
) -> list[jax.Array]:
    """The results of `shortcut`, whose arguments had `dtype` before `origins` looked at them."""
    raise NotImplementedError(f"{shortcut} has no kernel.")


def _uniform(value: Any, dtype: np.dtype, where: native.Where) -> tuple[jax.Array, np.dtype]:
    return jnp.full((1,) * len(where.layout.table), value, dtype), dtype


@dataclasses.dataclass(frozen=True)
class _CountTies:
    reduction: Reduction

    def __call__(self, best: jax.Array, ties: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
        old, none = widen(best), jnp.zeros_like(ties)
        x = x.astype(old.dtype)
        new = self.reduction.combine(old, x)
        ties = lax.select(matches(old, new), ties, none) + lax.select(
            matches(x, new), none + 1, none
        )
        return new.astype(best.dtype), ties


@run.register
def _extreme_and_ties(
    shortcut: ExtremeAndTies,
    table: jax.Array,
    updates: jax.Array,
    where: native.Where,
    dtype: np.dtype,
) -> list[jax.Array]:
    ties = _uniform(shortcut.include_self, position_dtype(where.layout.updates), where)
    step, tables = _CountTies(shortcut.reduction), [(table, dtype), ties]
    sweep = functools.partial(native.sweep, step, tables, [("values", updates)])
    return native.with_order_checked(sweep, where, dtype)


@dataclasses.dataclass(frozen=True)
class _KeepFirst:
    reduction: Reduction

    def __call__(
        self, best: jax.Array, first: jax.Array, x: jax.Array, place: jax.Array
    ) -> tuple[jax.Array, ...]:
        old = widen(best)
        x = x.astype(old.dtype)
        beats = x < old if self.reduction is MIN else x > old
        wins = beats | (first < 0) | ((x != x) & (old == old))
        return lax.select(wins, x, old).astype(best.dtype), lax.select(wins, place, first)


@run.register
def _first_winner(
    shortcut: FirstWinner,
    table: jax.Array,
    updates: jax.Array,
    where: native.Where,
    dtype: np.dtype,
) -> list[jax.Array]:
    places = ordinals(where.layout)
    tables = [(table, dtype), _uniform(-1, places.dtype, where)]
    arguments: Sided = [("values", updates), ("values", places)]
    sweep = functools.partial(native.sweep, _KeepFirst(shortcut.reduction), tables, arguments)
    return native.with_order_checked(sweep, where, dtype)[1:]


def _record_earlier(*parts: jax.Array) -> tuple[jax.Array, ...]:
    earlier, factor = Scaled(*parts[:2]), split(parts[4].astype(parts[0].dtype))
    return *multiply(earlier, factor), *earlier


def _join_later(*parts: jax.Array) -> tuple[jax.Array, ...]:
    later, factor = Scaled(*parts[:2]), split(parts[4].astype(parts[0].dtype))
    return *multiply(later, factor), *multiply(later, Scaled(*parts[2:4]))


@run.register
def _slopes(
    shortcut: Slopes, table: jax.Array, updates: jax.Array, where: native.Where, dtype: np.dtype
) -> list[jax.Array]:
    """Records the product of the earlier factors, and joins the later ones on the way back."""
    one = unit(arithmetic_dtype(dtype))
    factors: Sided = [("values", updates)]
    tables = [_uniform(part, part.dtype, where) for part in one]
    forward = native.sweep(_record_earlier, tables, factors, where, records=[x.dtype for x in one])
    tables = [(part, part.dtype) for part in split(table.astype(one.mantissa.dtype))]
    backward = native.sweep(_join_later, tables, factors, where, records=forward[2:], reverse=True)
    _, in_range = apply_mode(where.indices[0], where.layout.sizes, where.indexing)
    return [*forward[:2], *(jnp.where(in_range, part, 0) for part in backward[2:])]


def _take_place(cursor: jax.Array, _: jax.Array) -> tuple[jax.Array, ...]:
    return cursor + 1, cursor


@run.register
def _counting_sort(
    shortcut: StableOrder,
    table: jax.Array,
    updates: jax.Array,
    where: native.Where,
    dtype: np.dtype,
) -> list[jax.Array]:
    layout, indexing = where.layout, where.indexing
    counts = count(full((*layout.indices, 1), where.indices[0]), layout, indexing)
    cursors = jnp.cumsum(counts, layout.outer, counts.dtype) - counts
    _, places = native.sweep(
        _take_place, [(cursors, counts.dtype)], (), where, records=[counts.dtype]
    )
    own, unique = full(layout.values, ordinals(layout)), indexing.resolved(unique=True)
    return [scatter(jnp.zeros_like(own), own, places[..., None], unique, UPDATE)]
