"""The lowering rules: each picks an implementation, or a rewrite into simpler calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxscatter._dtypes import decode_fill, is_narrow_float, kind, widen
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._lowering import native, origins, rewrites, sweeps, target, xla
from jaxscatter._positions import apply_mode
from jaxscatter._primitives import gather, scatter
from jaxscatter._primitives.definitions import full, fused_p, gather_p, scatter_p, with_result_type
from jaxscatter._primitives.shapes import fused_layout, split
from jaxscatter._primitives.shortcuts import Shortcut, shortcut_p
from jaxscatter._reductions import UPDATE, Reduction
from jaxscatter._terms import Sided, Term, identity


def _lower(ctx: Any, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Lowers a JAX function. Inside it, 64-bit accumulators exist whether x64 is on or not."""
    several = ctx.primitive.multiple_results
    function = with_result_type(list(ctx.avals_out) if several else ctx.avals_out[0], function)

    # Only tracing is affected: lowering under x64 would also widen symbolic dimensions.
    def with_x64(*arrays: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            return function(*arrays)

    with jax.sharding.use_abstract_mesh(ctx.avals_out[0].sharding.mesh):
        return mlir.lower_fun(with_x64, multiple_results=several)(ctx, *values)


def _lower_native(ctx: Any, function: Callable[..., Any], values: Sequence[Any]) -> Any:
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
        body = native.Body(identity, (scalar.dtype,))
        where = native.Where([indices], layout, indexing)
        return native.gather(body, [("table", table)], where, shape, scalar)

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

    body = native.Body(identity, (dtype,), reduction)
    if factors := origins.weighted(values[1], ctx.avals_in[1], layout.inner):
        body = native.Body(jax.lax.mul, (dtype, dtype), reduction)
        values = (values[0], *factors, values[2])
        ctx = ctx.replace(avals_in=[ctx.avals_in[number] for number in (0, 1, 1, 2)])

    def run(writable: bool, table: jax.Array, *arrays: jax.Array) -> jax.Array:
        streams: Sided = [("values", x) for x in arrays[:-1]]
        where = native.Where(arrays[-1:], layout, indexing)
        return native.scatter(body, table, streams, where, dtype, writable=writable, mark=mark)

    return _lower_native(ctx, run, values)


def _fused_rule(ctx: Any, *values: Any, **params: Any) -> Any:
    layout = fused_layout(ctx.avals_in, **params)
    indexing, reduction, dtype = params["indexing"], params["reduction"], params["dtype"]
    chosen = target.choose(ctx, indexing, layout)
    dtypes = tuple(aval.dtype for _, aval in split(ctx.avals_in, params["sides"])[0])
    wide = rewrites.Scatter(layout, indexing, reduction or UPDATE, dtype, chosen).accumulator
    if layout.is_empty or _has_8_bit_floats(ctx) or not chosen.native:
        return _lower(ctx, partial(_unfused, layout=layout, wide=wide, **params), values)

    def run(_: bool, *arrays: jax.Array) -> jax.Array:
        sided, indices = split(arrays, params["sides"])
        body = native.Body(params["term"], dtypes, reduction or UPDATE)
        used, where = body.without_unused(sided), native.Where(indices, layout, indexing)
        if reduction is None:
            fill = decode_fill(params["fill"], dtype)
            return native.gather(body, used, where, params["shape"], fill)
        start = jnp.full((1,) * len(layout.table), reduction.identity(wide))
        into = partial(native.scatter, body, start, used, dtype=wide)
        return native.with_order_checked(into, where, wide).astype(dtype)

    return _lower_native(ctx, run, values)


def _shortcut_rule(ctx: Any, *values: Any, shortcut: Shortcut, indexing: Indexing, **_: Any) -> Any:
    layout = Layout.of(indexing, *(aval.shape for aval in ctx.avals_in))
    dtype = ctx.avals_in[0].dtype
    suits = kind(dtype) in ("integer", "float") and not _has_8_bit_floats(ctx)
    if layout.is_empty or not (suits and target.choose(ctx, indexing, layout).native):
        return _lower(ctx, partial(shortcut.compose, indexing=indexing), values)

    def run(_: bool, table: jax.Array, updates: jax.Array, indices: jax.Array) -> list[jax.Array]:
        where = native.Where([indices], layout, indexing)
        return sweeps.run(shortcut, table, updates, where, dtype)

    return _lower_native(ctx, run, values)


def _has_8_bit_floats(ctx: Any) -> bool:
    """The kernels can move them, but have no arithmetic for them."""
    dtypes = [aval.dtype for aval in (*ctx.avals_in, *ctx.avals_out)]
    return any(is_narrow_float(dtype) and dtype.itemsize == 1 for dtype in dtypes)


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
    sided, all_indices = split(arrays, sides)
    indices = dict(zip(("table", "source"), all_indices, strict=False))
    plain = indexing.without_promises()
    read = [
        x if side == "values" else gather(x, indices[side], plain, layout.values)
        for side, x in sided
    ]
    values = term(*(full(layout.values, widen(x)) for x in read))
    if reduction is None and shape != layout.values:
        values = full(layout.values, values).sum(-1, values.dtype, keepdims=True)
    values = values.astype(wide)
    if reduction is None:
        for side, own in indices.items():
            _, in_range = apply_mode(own, layout.middle(getattr(layout, side)), indexing)
            values = jnp.where(in_range, values, decode_fill(fill, dtype))
        return values
    neutral = reduction.identity(wide)
    if layout.source:
        _, in_range = apply_mode(indices["source"], layout.middle(layout.source), indexing)
        values = jnp.where(in_range, values, neutral)
    values = full(layout.values, values)
    return scatter(full(shape, neutral), values, indices["table"], indexing, reduction).astype(
        dtype
    )


# Cached rules see only placeholders for their arguments, which would leave `origins` blind.
mlir.register_lowering(gather_p, _gather_rule, cacheable=False)
mlir.register_lowering(scatter_p, _scatter_rule, cacheable=False)
mlir.register_lowering(fused_p, _fused_rule, cacheable=False)
mlir.register_lowering(shortcut_p, _shortcut_rule, cacheable=False)
