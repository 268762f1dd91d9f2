"""The lowering rules: each picks an implementation, or a rewrite into simpler calls."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxscatter._dtypes import decode_fill, is_narrow_float, widen
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._lowering import native, origins, rewrites, target, xla
from jaxscatter._positions import apply_mode
from jaxscatter._primitives import gather, scatter
from jaxscatter._primitives.definitions import full, fused_p, gather_p, scatter_p, with_result_type
from jaxscatter._primitives.shapes import fused_layout
from jaxscatter._reductions import UPDATE, Reduction
from jaxscatter._terms import Term


def _lower(ctx: Any, function: Callable[..., jax.Array], values: Sequence[Any]) -> Any:
    """Lowers a JAX function. Inside it, 64-bit accumulators exist whether x64 is on or not."""
    function = with_result_type(ctx.avals_out[0], function)

    # Only tracing is affected: lowering under x64 would also widen symbolic dimensions.
    def with_x64(*arrays: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            return function(*arrays)

    with jax.sharding.use_abstract_mesh(ctx.avals_out[0].sharding.mesh):
        return mlir.lower_fun(with_x64, multiple_results=False)(ctx, *values)


def _lower_native(ctx: Any, function: Callable[..., jax.Array], values: Sequence[Any]) -> Any:
    """Lowers `function(writable, *arrays)`, with the arrays as `origins` finds them."""
    found = [origins.find(*pair) for pair in zip(values, ctx.avals_in, strict=True)]

    def on_origins(*arrays: jax.Array) -> jax.Array:
        shaped = (x.reshape(origin.shape) for x, origin in zip(arrays, found, strict=True))
        return function(found[0].writable, *shaped)

    ctx = ctx.replace(avals_in=[origin.aval for origin in found])
    return _lower(ctx, on_origins, [origin.value for origin in found])


def _gather_rule(
    ctx: Any, *values: Any, indexing: Indexing, shape: Shape, fill: bytes | None
) -> Any:
    table, indices = ctx.avals_in
    layout = Layout.of(indexing, table.shape, shape, indices.shape)
    scalar = decode_fill(fill, table.dtype)
    chosen = target.choose(ctx, indexing, layout)
    if layout.is_empty:
        return _lower(ctx, lambda *_: full(shape, scalar), values)
    if not chosen.native:
        return _lower(
            ctx, partial(xla.gather, layout=layout, indexing=indexing, fill=scalar), values
        )

    def run(_: bool, table: jax.Array, indices: jax.Array) -> jax.Array:
        body = native.Body(None, (scalar.dtype,))
        return native.gather(body, [("table", table)], indices, layout, indexing, scalar)

    return _lower_native(ctx, run, values)


def _scatter_rule(
    ctx: Any, *values: Any, indexing: Indexing, reduction: Reduction, include_self: bool, mark: bool
) -> Any:
    layout = Layout.of(indexing, *(aval.shape for aval in ctx.avals_in))
    dtype = ctx.avals_out[0].dtype
    chosen = target.choose(ctx, indexing, layout, values[0])
    if layout.is_empty:
        return [values[0]]
    call = rewrites.Scatter(layout, indexing, reduction, dtype, chosen, include_self, mark)
    if rewrite := rewrites.choose(call):
        return _lower(ctx, partial(rewrite, call), values)
    if not chosen.native:
        options = (layout, indexing, reduction, mark, chosen.ordered)
        return _lower(ctx, lambda t, u, i: xla.scatter(t, u, i, *options), values)

    body = native.Body(None, (dtype,), reduction)
    if factors := origins.weighted(values[1], ctx.avals_in[1], layout.inner):
        body = native.Body(jax.lax.mul, (dtype, dtype), reduction)
        values = (values[0], *factors, values[2])
        ctx = ctx.replace(avals_in=[ctx.avals_in[number] for number in (0, 1, 1, 2)])

    def run(writable: bool, table: jax.Array, *arrays: jax.Array) -> jax.Array:
        streams: list[tuple[Side, jax.Array]] = [("values", x) for x in arrays[:-1]]
        where = (arrays[-1], layout, indexing, dtype)
        return native.scatter(body, table, streams, *where, writable=writable, mark=mark)

    return _lower_native(ctx, run, values)


def _fused_rule(ctx: Any, *values: Any, **params: Any) -> Any:
    layout = fused_layout(ctx.avals_in, **params)
    indexing, reduction, dtype = params["indexing"], params["reduction"], params["dtype"]
    chosen = target.choose(ctx, indexing, layout)
    dtypes = tuple(aval.dtype for aval in ctx.avals_in[:-1])
    has_8_bit_floats = any(
        is_narrow_float(each) and each.itemsize == 1 for each in (*dtypes, dtype)
    )
    wide = rewrites.Scatter(layout, indexing, reduction or UPDATE, dtype, chosen).accumulator
    if layout.is_empty or has_8_bit_floats or not chosen.native:
        return _lower(ctx, partial(_unfused, layout=layout, wide=wide, **params), values)

    def run(_: bool, *arrays: jax.Array) -> jax.Array:
        body = native.Body(params["term"], dtypes)
        arguments = (list(zip(params["sides"], arrays, strict=False)), arrays[-1], layout, indexing)
        if reduction is None:
            return native.gather(body, *arguments, decode_fill(params["fill"], dtype))
        start = jnp.full((1,) * len(layout.table), reduction.identity(wide))
        body = dataclasses.replace(body, reduction=reduction)
        return native.scatter(body, start, *arguments, wide).astype(dtype)

    return _lower_native(ctx, run, values)


def _unfused(
    *arrays: jax.Array,
    layout: Layout,
    wide: np.dtype,
    indexing: Indexing,
    term: Term,
    sides: tuple[Side, ...],
    shape: Shape,
    dtype: np.dtype,
    reduction: Reduction | None,
    fill: bytes | None,
) -> jax.Array:
    *arguments, indices = arrays
    read = [
        widen(gather(x, indices, indexing, layout.values) if side == "table" else x)
        for side, x in zip(sides, arguments, strict=True)
    ]
    values = term(*read).astype(wide)
    if reduction is None:
        _, in_range = apply_mode(indices, layout.sizes, indexing)
        return jnp.where(in_range, values, decode_fill(fill, dtype))
    start = full(shape, reduction.identity(wide))
    return scatter(start, values, indices, indexing, reduction).astype(dtype)


# Cached rules see only placeholders for their arguments, which would leave `origins` blind.
mlir.register_lowering(gather_p, _gather_rule, cacheable=False)
mlir.register_lowering(scatter_p, _scatter_rule, cacheable=False)
mlir.register_lowering(fused_p, _fused_rule, cacheable=False)
