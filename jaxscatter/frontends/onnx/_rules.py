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
from jaxscatter._lowering.passes import means, rewrites, strict
from jaxscatter._lowering.passes.simple_edges import simplified
from jaxscatter._lowering.scatters import Scatter, scatter_of
from jaxscatter._lowering.target import Target
from jaxscatter._positions import resolve
from jaxscatter._primitives.composition import compose
from jaxscatter._primitives.definitions import full, gather_p, scatter_p
from jaxscatter._primitives.edges import edge_p
from jaxscatter._primitives.guards import Guard, guard_p
from jaxscatter._primitives.ordering import order_p
from jaxscatter._primitives.product import slopes_by_sorting, slopes_p
from jaxscatter._program import Program
from jaxscatter._reductions import MAX, MEAN, MIN, SUB, UPDATE, Reduction
from jaxscatter.frontends.onnx import _operators as operators
from jaxscatter.frontends.onnx._nodes import stable_sort, where

# ONNX leaves open which of two overwrites wins.
_ONNX = Target(native=False, ordered=False, reason="it is exported to ONNX", plain_graph=True)
# How a node runs, and in what order it adds.
_RUNTIMES_CHOICE = {"deterministic": False, "implementation": None, "order": "any"}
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


def _edges(*operands: jax.Array, program: Program) -> list[jax.Array]:
    program = program.with_indexing(**_RUNTIMES_CHOICE)
    if step := simplified(program):
        return step(program, *operands)
    if program.writes[0].reduction is MEAN:
        return means.of_edges(scatter_of(program, operands, _ONNX), program, *operands)
    return compose(program, *operands)


def _slopes(
    table: jax.Array, updates: jax.Array, indices: jax.Array, *, indexing: Indexing
) -> list[jax.Array]:
    count = Layout.of(indexing, table.shape, updates.shape, indices.shape).updates
    if not isinstance(count, int):
        raise NotImplementedError(
            f"jaxscatter: the derivative of a product cannot be exported for {count} updates, "
            "because its graph grows with their number. Give that axis a fixed length."
        )
    return slopes_by_sorting(table, updates, indices, indexing=indexing)


def _order(keys: jax.Array, **_: Any) -> list[jax.Array]:
    """jax2onnx sorts only axes of a fixed length."""
    in_order, order = stable_sort(keys, keys.ndim - 1)
    return [order.astype(position_dtype(keys.shape[-1])), in_order]


RULES: dict[Primitive, Callable[..., Any]] = {
    gather_p: _gather,
    scatter_p: _scatter,
    edge_p: _edges,
    slopes_p: _slopes,
    order_p: _order,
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
    if "indexing" not in eqn.params:
        return partial(RULES[eqn.primitive], **eqn.params)
    indexing = eqn.params["indexing"].replace(**_RUNTIMES_CHOICE)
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
