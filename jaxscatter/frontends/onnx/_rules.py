"""Each primitive as a JAX function of simpler calls, and in the end of ONNX nodes.

Parameters that a rule does not name say where or how a call runs, and not what it computes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from jaxscatter._dtypes import (
    arithmetic_dtype,
    decode_fill,
    is_inexact,
    mark_of,
    position_dtype,
)
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._lowering import means, rewrites, strict, unfused
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._lowering.target import Target
from jaxscatter._positions import resolve
from jaxscatter._primitives.definitions import full, fused_p, gather_p, scatter_p
from jaxscatter._primitives.duplicates import StableOrder
from jaxscatter._primitives.guards import Guard, guard_p
from jaxscatter._primitives.product import Slopes
from jaxscatter._primitives.shapes import fused_layout, result_side
from jaxscatter._primitives.shortcuts import Shortcut, shortcut_p
from jaxscatter._reductions import MAX, MEAN, MIN, SUB, UPDATE, Reduction
from jaxscatter.frontends.onnx import _operators as operators
from jaxscatter.frontends.onnx._nodes import stable_order, where

# ONNX leaves open which of two overwrites wins.
_ONNX = Target(native=False, ordered=False, reason="it is exported to ONNX", plain_graph=True)
_EXPORTED_DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bfloat16", "float16", "float32", "float64"),
)
_resolve = jax.jit(resolve, static_argnums=(1, 2))


def _guard(
    x: jax.Array,
    *indices: jax.Array,
    sides: tuple[Side],
    active: bool,
    mark: bytes | None,
    sizes: tuple[Shape, ...],
    shape: Shape,
    indexing: Indexing,
    **_: Any,
) -> jax.Array:
    if not active or 0 in x.shape + shape:
        return x
    bad = strict.are_bad(Guard(indices, sizes, shape, indexing))
    scalar = mark_of(x.dtype) if mark is None else decode_fill(mark, x.dtype)
    if sides == ("values",):
        return where(bad, scalar, x)
    layout = Layout(indexing.outer, indexing.inner, x.shape, shape, bad.shape)
    return operators.mark_table(x, bad, layout, scalar)


def _gather(
    table: jax.Array,
    indices: jax.Array,
    *,
    indexing: Indexing,
    shape: Shape,
    fill: bytes | None,
    **_: Any,
) -> jax.Array:
    layout = Layout.of(indexing, table.shape, shape, indices.shape)
    indexing, fill = strict.marked_by_fill(indexing, fill, table.dtype, can_raise=False)
    if indexing.check:
        params = {"indexing": indexing, "shape": shape, "fill": fill}
        return strict.apart(gather_p, layout, "values", table, indices, **params)
    scalar = decode_fill(fill, table.dtype)
    if layout.is_empty:
        return full(shape, scalar)
    return operators.gather(table, indices, layout, indexing, scalar)


def _scatter(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    *,
    indexing: Indexing,
    reduction: Reduction,
    include_self: bool,
    **_: Any,
) -> jax.Array:
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    if layout.is_empty:
        return table
    call = Scatter(layout, indexing, reduction, table.dtype, _ONNX, include_self)
    if indexing.check:
        params = {"indexing": indexing, "reduction": reduction, "include_self": include_self}
        return strict.apart(scatter_p, layout, "table", table, updates, indices, **params)
    return (rewrites.choose(call) or _plain_scatter)(call, table, updates, indices)


def _plain_scatter(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """ONNX has no "sub". onnxruntime reduces no bools or 16-bit floats, and may overlook a NaN."""
    reduction, indexing = call.reduction, call.indexing.replace(unique=not call.may_collide)

    def scatter(table: jax.Array, updates: jax.Array, name: str) -> jax.Array:
        return operators.scatter(table, updates, indices, call.layout, indexing, name)

    if reduction is UPDATE:
        return scatter(table, updates, "none")
    wide = np.dtype(np.uint8) if call.dtype == bool else arithmetic_dtype(call.dtype)
    table, updates = table.astype(wide), updates.astype(wide)
    if reduction is SUB:
        result = scatter(table, -updates if is_inexact(wide) else 0 - updates, "add")
    else:
        result = scatter(table, updates, reduction.name)
    if reduction in (MIN, MAX) and is_inexact(wide):
        old, new = (jnp.isnan(x).astype(np.uint8) for x in (table, updates))
        has_nan = scatter(old, new, "max")
        result = where(has_nan.astype(bool), np.array(np.nan, wide), result)
    return result.astype(call.dtype)


def _fused(*arrays: jax.Array, **params: Any) -> jax.Array:
    layout, reduction = fused_layout(arrays, **params), params["reduction"] or UPDATE
    call = Scatter(layout, params["indexing"], reduction, params["dtype"], _ONNX)
    names = ("indexing", "term", "sides", "shape", "dtype", "reduction", "fill")
    known = {name: params[name] for name in names}
    if call.indexing.check:
        return strict.apart(fused_p, layout, result_side(known["reduction"]), *arrays, **known)
    if reduction is MEAN:
        return means.of_fused(call, *arrays, **known)
    return unfused.compose(*arrays, layout=layout, wide=call.accumulator, **known)


def _shortcut(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    *,
    shortcut: Shortcut,
    indexing: Indexing,
    **_: Any,
) -> list[jax.Array]:
    count = Layout.of(indexing, table.shape, updates.shape, indices.shape).updates
    if isinstance(shortcut, Slopes) and not isinstance(count, int):
        raise NotImplementedError(
            f"jaxscatter: the derivative of a product cannot be exported for {count} updates, "
            "because its graph grows with their number. Give that axis a fixed length."
        )
    if isinstance(shortcut, StableOrder):  # jax2onnx sorts only axes of a fixed length
        order = stable_order(full(updates.shape, indices[..., 0]), indexing.outer)
        return [order.astype(position_dtype(count))]
    return shortcut.compose(table, updates, indices, indexing)


RULES: dict[Primitive, Callable[..., Any]] = {
    gather_p: _gather,
    scatter_p: _scatter,
    fused_p: _fused,
    shortcut_p: _shortcut,
    guard_p: _guard,
}


def rule_for(eqn: JaxprEqn, constant_indices: np.ndarray | None) -> Callable[..., Any]:
    """The function of the equation's arguments that is exported in its place."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    for dtype in (aval.dtype for aval in avals):
        if dtype.name not in _EXPORTED_DTYPES:
            raise NotImplementedError(
                f"jaxscatter: a scatter or gather of {dtype} cannot be exported to ONNX, where it "
                f"can have only these dtypes: {', '.join(_EXPORTED_DTYPES)}. Cast the data, or "
                "handle the real and imaginary parts of complex data apart."
            )
    # How a node runs, and in what order it adds, is the runtime's choice.
    indexing = eqn.params["indexing"].replace(deterministic=False, implementation=None, order="any")
    if constant_indices is not None and eqn.primitive in (gather_p, scatter_p):
        values = eqn.params["shape"] if eqn.primitive is gather_p else avals[1].shape
        layout = Layout.of(indexing, avals[0].shape, values, avals[-1].shape)
        indexing = _with_proven_promises(constant_indices, layout, indexing)
    return partial(RULES[eqn.primitive], **eqn.params | {"indexing": indexing})


def _with_proven_promises(indices: np.ndarray, layout: Layout, indexing: Indexing) -> Indexing:
    """Constant indices that are in range need no guard, and unique ones no search for winners."""
    if layout.is_empty or not all(isinstance(size, int) for size in layout.sizes):
        return indexing
    coordinates, in_range = map(np.asarray, _resolve(indices, layout.sizes, indexing))
    if not in_range.all():
        return indexing
    positions = np.ravel_multi_index(tuple(np.moveaxis(coordinates, -1, 0)), layout.sizes)
    positions = positions.reshape(layout.with_middle(layout.indices, (-1,)))
    distinct = np.diff(np.sort(positions, layout.outer), axis=layout.outer).all()
    unique = positions.shape[layout.outer] == layout.updates and bool(distinct)
    return indexing.replace(in_bounds=True, unique=unique, check=None)
