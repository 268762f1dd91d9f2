"""JVP and transpose rules. Each is written with the primitives, so it holds to any order.

Tangents and cotangents must have exactly their primal's sharding.
"""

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
from jaxscatter._meshes import indices_like, sharded_like, spans_devices, splits
from jaxscatter._primitives.definitions import (
    fused,
    fused_p,
    gather,
    gather_p,
    scatter,
    scatter_p,
)
from jaxscatter._primitives.duplicates import (
    count,
    count_edges,
    on_touched_positions,
    read_by_winners,
    touches_little,
)
from jaxscatter._primitives.guards import Guard, checked_apart
from jaxscatter._primitives.product import product_tangent
from jaxscatter._primitives.shapes import fused_layout, result_side, split
from jaxscatter._primitives.shortcuts import ExtremeAndTies
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, MUL, SUB, UPDATE, Reduction
from jaxscatter._terms import AmongWinners, Derivative, Sided, Term, if_winner, matches, one

Pair = tuple[jax.Array, Any]
_OPPOSITE: dict[Side, Side] = {"table": "source", "source": "table", "values": "values"}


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
    total = scatter(_zeros(table.aval, cotangent.dtype), cotangent, indices, indexing, ADD)
    return [sharded_like(table.aval, total), None]


def _scatter_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    indexing: Indexing,
    reduction: Reduction,
    include_self: bool,
) -> Pair:
    table, updates, indices = primals
    table_dot, updates_dot = map(_nonzero, tangents[:2])
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    guard = Guard.of([indices], layout, indexing)

    def fold(table: Any, updates: Any, indices: jax.Array, indexing: Indexing) -> jax.Array:
        return scatter(table, updates, indices, indexing, reduction, include_self=include_self)

    if not is_inexact(table.dtype) or (table_dot is None and updates_dot is None):
        result = fold(table, updates, indices, indexing)
        return result, _zero_tangent(result)

    if layout.is_empty or (updates_dot is None and reduction in (ADD, SUB)):
        result, unchanged = (
            fold(table, updates, indices, indexing),
            ad.instantiate_zeros(tangents[0]),
        )
        tangent = checked_apart(lambda x: x, guard, "table", ("table", unchanged))
    elif reduction in (UPDATE, ADD, SUB) or (
        reduction is MEAN and not _compacts(primals, layout, indexing)
    ):
        result = fold(table, updates, indices, indexing)
        table_dot, updates_dot = map(ad.instantiate_zeros, tangents[:2])
        tangent = fold(table_dot, updates_dot, indices, indexing)
    else:
        unchecked = indexing.unchecked()
        table_dot = guard.argument("table", table_dot)
        updates_dot = guard.argument("values", updates_dot)
        table, updates = guard.argument("table", table), guard.argument("values", updates)
        if _compacts(primals, layout, indexing):
            compact = partial(on_touched_positions, fold, indices=indices, indexing=unchecked)
            dots = zip((table_dot, updates_dot), tangents, strict=False)
            varied = tuple(ad.instantiate_zeros(zero) if x is None else x for x, zero in dots)
            result, tangent = jax.jvp(compact, (table, updates), varied)
        elif reduction is MUL:
            result = fold(table, updates, indices, unchecked)
            tangent = product_tangent(table, updates, indices, table_dot, updates_dot, unchecked)
        else:
            extreme, arrays = ExtremeAndTies(reduction, include_self), (table, updates, indices)
            result, tangent = _shared_among_ties(extreme, arrays, table_dot, updates_dot, unchecked)
        result, tangent = (guard.result("table", x) for x in (result, tangent))
    return result, sharded_like(jax.typeof(result), tangent)


def _compacts(primals: Sequence[jax.Array], layout: Layout, indexing: Indexing) -> bool:
    """Whether to differentiate on the touched positions, so that no residual is a whole table."""
    return touches_little(layout, indexing) and not spans_devices(primals)


def _share(tangent: jax.Array, ties: jax.Array) -> jax.Array:
    return tangent / lax.max(ties, jnp.ones_like(ties)).astype(tangent.dtype)


def _winners_share(x: jax.Array, best: jax.Array, tangent: jax.Array, ties: jax.Array) -> jax.Array:
    return _share(if_winner(x, best, tangent), ties)


def _shared_among_ties(
    extreme: ExtremeAndTies,
    primals: Sequence[jax.Array],
    table_dot: jax.Array | None,
    updates_dot: jax.Array | None,
    indexing: Indexing,
) -> Pair:
    """A minimum or maximum, and its tangent: the mean of the winners' tangents."""
    table, updates, indices = primals
    result, ties = extreme(table, updates, indices, indexing)
    best, table, updates = lax.stop_gradient((result, table, updates))
    table_wins = matches(table, best) & (extreme.include_self | (ties == 0))

    parts = []
    if table_dot is not None:
        parts.append(_share(jnp.where(table_wins, widen(table_dot), 0), ties))
    if updates_dot is not None:
        arguments: Sided = [("values", updates), ("table", best), ("values", updates_dot)]
        where = ([indices], indexing, best.shape, arithmetic_dtype(best.dtype))
        layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
        # With few updates, dividing each of them spares a pass over the table.
        if layout.is_static and layout.updates <= 2 * layout.positions:
            arguments = [*arguments, ("table", ties)]
            parts.append(fused(_winners_share, arguments, *where, reduction=ADD))
        else:
            parts.append(_share(fused(if_winner, arguments, *where, reduction=ADD), ties))
    tangent = reduce(jnp.add, parts).astype(result.dtype)
    return result, sharded_like(jax.typeof(result), tangent)


def _scatter_transpose(
    cotangent: Any,
    table: Any,
    updates: Any,
    indices: jax.Array,
    *,
    indexing: Indexing,
    reduction: Reduction,
    include_self: bool,
) -> list[Any]:
    if reduction in (MUL, MIN, MAX):
        raise TypeError(f"A scatter with reduction '{reduction}' is not linear: use jax.vjp.")
    if _nonzero(cotangent) is None:
        return [None, None, None]

    layout = Layout.of(indexing, cotangent.shape, _aval(updates).shape, indices.shape)
    if reduction is MEAN:
        if not is_inexact(cotangent.dtype):
            raise TypeError("A scatter that takes the mean of integers rounds, so is not linear.")
        counts = count(indices, layout, indexing, cotangent) + int(include_self)
        cotangent = _share(widen(cotangent), counts).astype(cotangent.dtype)

    guard = Guard.of([indices], layout, indexing)
    of_table = of_updates = None
    if ad.is_undefined_primal(table):
        if reduction is UPDATE:
            zeros = _zeros(_aval(updates), cotangent.dtype)
            of_table = scatter(cotangent, zeros, indices, indexing, UPDATE)
        else:
            of_table = checked_apart(lambda x: x, guard, "table", ("table", cotangent))
        of_table = sharded_like(table.aval, of_table)
    if ad.is_undefined_primal(updates):
        if any(splits(updates.aval)):  # so that each device reads only its own part
            indices = indices_like(updates.aval, indices)
        if reduction is UPDATE:
            read = partial(read_by_winners, indices=indices, layout=layout, indexing=indexing)
            values = checked_apart(read, guard, "values", ("table", cotangent))
        else:
            values = gather(cotangent, indices, indexing, layout.values)
        of_updates = sharded_like(updates.aval, -values if reduction is SUB else values)
    return [of_table, of_updates, None]


def _fused_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Pair:
    result, term, reduction = fused_p.bind(*primals, **params), params["term"], params["reduction"]
    sided, indices = split(primals, params["sides"])
    slots = [slot for slot in range(len(sided)) if _nonzero(tangents[slot]) is not None]
    if not (slots and is_inexact(result.dtype)):
        return result, _zero_tangent(result)
    dtype = arithmetic_dtype(result.dtype) if len(slots) > 1 else result.dtype  # to round once

    def total(payload: Term, extra: Sided, dtype: np.dtype, indexing: Indexing) -> jax.Array:
        arguments, where = [*sided, *extra], (indices, indexing, result.shape, dtype)
        if reduction in (MIN, MAX):
            payload = AmongWinners(term, len(sided), payload)
            arguments.insert(0, ("table", lax.stop_gradient(result)))
        linear = ADD if reduction in (MIN, MAX) else reduction
        return fused(payload, arguments, *where, reduction=linear)

    indexing = params["indexing"]
    parts = (
        total(Derivative(term, n), [(sided[n][0], tangents[n])], dtype, indexing) for n in slots
    )
    tangent = reduce(jnp.add, parts)
    if reduction in (MIN, MAX):
        counted_in = position_dtype(fused_layout(primals, **params).updates)
        ties = total(one, [], counted_in, indexing.unchecked())
        tangent /= jnp.maximum(ties, 1).astype(dtype)
    return result, sharded_like(jax.typeof(result), tangent.astype(result.dtype))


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
    if others or reduction in (MIN, MAX):
        raise TypeError("This segment operation is not linear: use jax.vjp.")
    aval = arguments[slot].aval
    sided, indices = split(arguments, sides)
    if reduction is MEAN:
        avals = list(map(_aval, arguments))
        layout = fused_layout(
            avals, indexing=indexing, sides=sides, shape=cotangent.shape, reduction=reduction
        )
        cotangent = _share(widen(cotangent), count_edges(indices, layout, indexing, cotangent))
    sided[slot] = (result_side(reduction), cotangent)
    if sides[slot] == "source":  # the edges turn around
        sided = [(_OPPOSITE[side], x) for side, x in sided]
        indices, indexing = indices[::-1], indexing.turned_around()
    onto = None if sides[slot] == "values" else ADD
    result = fused(term, sided, indices, indexing, aval.shape, aval.dtype, reduction=onto)
    cotangents[slot] = sharded_like(aval, result)
    return cotangents


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
ad.primitive_jvps[fused_p] = _fused_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
ad.primitive_transposes[scatter_p] = _scatter_transpose
ad.primitive_transposes[fused_p] = _fused_transpose
