"""JVP and transpose rules. Each is written with the primitives, so it holds to any order."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxscatter._dtypes import arithmetic_dtype, is_inexact, position_dtype, widen
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._primitives.definitions import (
    full,
    fused,
    fused_p,
    gather,
    gather_p,
    scatter,
    scatter_p,
    with_result_type,
)
from jaxscatter._primitives.duplicates import count, winners
from jaxscatter._primitives.product import product_tangent
from jaxscatter._primitives.shapes import result_side
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, MUL, SUB, UPDATE, Reduction
from jaxscatter._terms import Derivative, Term, if_winner, matches

Pair = tuple[jax.Array, Any]


def _nonzero(tangent: Any) -> jax.Array | None:
    return None if isinstance(tangent, ad.Zero) else tangent


def _zero_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _aval(x: Any) -> Any:
    return x.aval if ad.is_undefined_primal(x) else jax.typeof(x)


def _zeros(aval: Any, dtype: np.dtype) -> jax.Array:
    """Takes the dtype apart, because a linear integer argument is given as float0."""
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return ad.zeros_like_aval(aval.update(dtype=dtype))


def _sharded_like(aval: Any, x: jax.Array) -> jax.Array:
    """Tangents and cotangents must have exactly their primal's sharding."""
    same = jax.typeof(x).sharding.spec == aval.sharding.spec
    return x if same else jax.sharding.reshard(x, aval.sharding)


def _gather_jvp(
    primals: Pair, tangents: Pair, *, indexing: Indexing, shape: Shape, fill: bytes | None
) -> Pair:
    table, indices = primals
    result = gather(table, indices, indexing, shape, fill)
    if _nonzero(tangents[0]) is None:
        return result, _zero_tangent(result)
    return result, gather(tangents[0], indices, indexing, shape)


def _gather_transpose(
    cotangent: Any, table: Any, indices: jax.Array, *, indexing: Indexing, **_: Any
) -> list[Any]:
    if _nonzero(cotangent) is None:
        return [None, None]
    return [scatter(_zeros(table.aval, cotangent.dtype), cotangent, indices, indexing, ADD), None]


def _scatter_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    indexing: Indexing,
    reduction: Reduction,
    include_self: bool,
    mark: bool,
) -> Pair:
    table, updates, indices = primals
    result = scatter(
        table, updates, indices, indexing, reduction, include_self=include_self, mark=mark
    )
    table_dot, updates_dot = map(_nonzero, tangents[:2])
    if not is_inexact(table.dtype) or (table_dot is None and updates_dot is None):
        return result, _zero_tangent(result)

    if 0 in updates.shape or (updates_dot is None and reduction in (ADD, SUB)):
        tangent = ad.instantiate_zeros(tangents[0])
    elif reduction is MUL:
        sorting = with_result_type(jax.typeof(result), partial(product_tangent, indexing=indexing))
        tangent = sorting(table, updates, indices, table_dot, updates_dot)
    elif reduction in (MIN, MAX):
        tangent = _shared_among_ties(
            result, primals, table_dot, updates_dot, indexing, include_self
        )
    else:
        table_dot, updates_dot = map(ad.instantiate_zeros, tangents[:2])
        tangent = scatter(
            table_dot, updates_dot, indices, indexing, reduction, include_self=include_self
        )
    return result, _sharded_like(jax.typeof(result), tangent)


def _shared_among_ties(
    result: jax.Array,
    primals: Sequence[jax.Array],
    table_dot: jax.Array | None,
    updates_dot: jax.Array | None,
    indexing: Indexing,
    include_self: bool,
) -> jax.Array:
    """The tangent of a minimum or maximum: the mean of the winners' tangents."""
    best, table, updates = lax.stop_gradient((result, *primals[:2]))

    def sum_over_winners(payload: jax.Array) -> jax.Array:
        arguments: list[tuple[Side, jax.Array]]
        arguments = [("values", updates), ("table", best), ("values", payload)]
        dtype = arithmetic_dtype(payload.dtype)
        return fused(if_winner, arguments, primals[2], indexing, best.shape, dtype, reduction=ADD)

    layout = Layout.of(indexing, table.shape, updates.shape, primals[2].shape)
    ties = sum_over_winners(full(updates.shape, np.ones((), position_dtype(layout.updates))))
    table_wins = matches(table, best) & (include_self | (ties == 0))
    ties = jnp.maximum(ties + table_wins.astype(ties.dtype), 1)

    parts = []
    if table_dot is not None:
        parts.append(jnp.where(table_wins, widen(table_dot), 0))
    if updates_dot is not None:
        parts.append(sum_over_winners(updates_dot))
    total = reduce(jnp.add, parts)
    return (total / ties.astype(total.dtype)).astype(result.dtype)


def _scatter_transpose(
    cotangent: Any,
    table: Any,
    updates: Any,
    indices: jax.Array,
    *,
    indexing: Indexing,
    reduction: Reduction,
    include_self: bool,
    mark: bool,
) -> list[Any]:
    if reduction in (MUL, MIN, MAX):
        raise TypeError(f"A scatter with reduction '{reduction}' is not linear: use jax.vjp.")
    if _nonzero(cotangent) is None:
        return [None, None, None]

    layout = Layout.of(indexing, cotangent.shape, _aval(updates).shape, indices.shape)
    if reduction is MEAN:
        if not is_inexact(cotangent.dtype):
            raise TypeError("A scatter that takes the mean of integers rounds, so is not linear.")
        counts = jnp.maximum(count(indices, layout, indexing) + int(include_self), 1)
        wide = widen(cotangent)
        cotangent = (wide / counts.astype(wide.dtype)).astype(cotangent.dtype)

    of_table = of_updates = None
    if ad.is_undefined_primal(table):
        of_table = cotangent
        if reduction is UPDATE:
            of_table = scatter(
                cotangent, _zeros(_aval(updates), cotangent.dtype), indices, indexing, UPDATE
            )
    if ad.is_undefined_primal(updates):

        def read(cotangent: jax.Array, indices: jax.Array) -> jax.Array:
            if reduction is UPDATE:
                unique = winners(indices, layout, indexing)
                return gather(cotangent, unique, indexing.resolved(unique=True), layout.values)
            values = gather(cotangent, indices, indexing, layout.values)
            return -values if reduction is SUB else values

        of_updates = with_result_type(updates.aval, read)(cotangent, indices)
    return [of_table, of_updates, None]


def _fused_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Pair:
    result = fused_p.bind(*primals, **params)
    *arrays, indices = primals
    sided = list(zip(params["sides"], arrays, strict=True))
    slots = [slot for slot in range(len(arrays)) if _nonzero(tangents[slot]) is not None]
    if not (slots and is_inexact(result.dtype)):
        return result, _zero_tangent(result)
    dtype = arithmetic_dtype(result.dtype) if len(slots) > 1 else result.dtype  # to round once
    parts = [
        fused(
            Derivative(params["term"], slot),
            [*sided, (params["sides"][slot], tangents[slot])],
            indices,
            params["indexing"],
            result.shape,
            dtype,
            reduction=params["reduction"],
        )
        for slot in slots
    ]
    return result, _sharded_like(jax.typeof(result), reduce(jnp.add, parts).astype(result.dtype))


def _fused_transpose(
    cotangent: Any,
    *arguments: Any,
    indexing: Indexing,
    term: Term,
    sides: tuple[Side, ...],
    reduction: Reduction | None,
    **_: Any,
) -> list[Any]:
    """A linear term scales its argument, so the argument and the result just trade places."""
    cotangents: list[Any] = [None] * len(arguments)
    if _nonzero(cotangent) is None:
        return cotangents
    slot, *others = (slot for slot, x in enumerate(arguments) if ad.is_undefined_primal(x))
    if others:
        raise TypeError("This segment statistic is not linear: use jax.vjp.")
    aval = arguments[slot].aval
    sided = list(zip(sides, arguments, strict=False))
    sided[slot] = (result_side(reduction), cotangent)
    onto = ADD if sides[slot] == "table" else None
    result = fused(term, sided, arguments[-1], indexing, aval.shape, aval.dtype, reduction=onto)
    cotangents[slot] = _sharded_like(aval, result)
    return cotangents


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
ad.primitive_jvps[fused_p] = _fused_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
ad.primitive_transposes[scatter_p] = _scatter_transpose
ad.primitive_transposes[fused_p] = _fused_transpose
