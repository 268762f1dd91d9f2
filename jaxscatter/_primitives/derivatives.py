"""JVP and transpose rules of gathers and scatters.

Each is written with the primitives, so it holds to any order. Tangents and cotangents must have
exactly their primal's sharding.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad

from jaxscatter._dtypes import is_inexact, widen
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._meshes import indices_like, sharded_like, spans_devices, splits
from jaxscatter._primitives.definitions import gather, gather_p, scatter, scatter_p
from jaxscatter._primitives.duplicates import (
    count,
    on_touched_positions,
    read_by_winners,
    touches_little,
)
from jaxscatter._primitives.edges import DIRECT, TABLE, Edges
from jaxscatter._primitives.guards import Guard, checked_apart
from jaxscatter._primitives.product import product_tangent
from jaxscatter._primitives.tangents import is_zero, share, typeof, zero_tangent
from jaxscatter._program import Write
from jaxscatter._reductions import ADD, MAX, MEAN, MIN, MUL, SUB, UPDATE, Reduction

Pair = tuple[jax.Array, Any]


def _zeros(aval: Any, dtype: np.dtype) -> jax.Array:
    """Takes the dtype apart, because a linear integer argument is given as float0."""
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return ad.zeros_like_aval(aval.update(dtype=dtype))


def _gather_jvp(
    primals: Pair, tangents: Pair, *, indexing: Indexing, shape: Shape, fill: bytes | None
) -> Pair:
    table, indices = primals
    result = gather(table, indices, indexing, shape, fill)
    if is_zero(tangents[0]):
        return result, zero_tangent(result)
    return result, gather(tangents[0], indices, indexing, shape)


def _gather_transpose(
    cotangent: Any, table: Any, indices: jax.Array, *, indexing: Indexing, **_: Any
) -> list[Any]:
    if is_zero(cotangent):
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
    table_dot, updates_dot = (None if is_zero(x) else x for x in tangents[:2])
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    guard = Guard.of(indices, layout, indexing)

    def fold(table: Any, updates: Any, indices: jax.Array, indexing: Indexing) -> jax.Array:
        return scatter(table, updates, indices, indexing, reduction, include_self=include_self)

    if not is_inexact(table.dtype) or (table_dot is None and updates_dot is None):
        result = fold(table, updates, indices, indexing)
        return result, zero_tangent(result)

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
            extreme = Write(
                table.shape, table.dtype, reduction, TABLE, onto=True, counts_start=include_self
            )
            edges, varied = Edges.of(indices, layout, unchecked), (table_dot, updates_dot)
            result, tangent = _extreme_jvp(edges, extreme, (table, updates), varied)
        result, tangent = (guard.result("table", x) for x in (result, tangent))
    return result, sharded_like(jax.typeof(result), tangent)


def _compacts(primals: Sequence[jax.Array], layout: Layout, indexing: Indexing) -> bool:
    """Whether to differentiate on the touched positions, so that no residual is a whole table."""
    return touches_little(layout, indexing) and not spans_devices(primals)


def _extreme_jvp(edges: Edges, extreme: Write, primals: Pair, tangents: Sequence[Any]) -> Pair:
    """As the simplest edge program, whose JVP shares among ties. A tangent of `None` is zero."""
    varied = {number: x for number, x in enumerate(tangents) if x is not None}

    def fold(changed: dict[int, jax.Array]) -> jax.Array:
        table, updates = (dict(enumerate(primals)) | changed).values()
        return edges.run(lambda x: x, [(DIRECT, updates)], extreme, starts=[table])[0]

    return jax.jvp(fold, ({number: primals[number] for number in varied},), (varied,))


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
    if is_zero(cotangent):
        return [None, None, None]

    layout = Layout.of(indexing, cotangent.shape, typeof(updates).shape, indices.shape)
    if reduction is MEAN:
        if not is_inexact(cotangent.dtype):
            raise TypeError("A scatter that takes the mean of integers rounds, so is not linear.")
        counts = count(indices, layout, indexing, cotangent) + int(include_self)
        cotangent = share(widen(cotangent), counts).astype(cotangent.dtype)

    guard = Guard.of(indices, layout, indexing)
    of_table = of_updates = None
    if ad.is_undefined_primal(table):
        if reduction is UPDATE:
            zeros = _zeros(typeof(updates), cotangent.dtype)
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


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
ad.primitive_transposes[scatter_p] = _scatter_transpose
