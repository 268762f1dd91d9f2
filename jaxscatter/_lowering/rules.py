"""The lowering rules: each picks an implementation, or a rewrite into simpler calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxscatter._dtypes import decode_fill, is_narrow_float, kind
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._lowering import (
    gpu,
    native,
    origins,
    parts,
    rewrites,
    sharded,
    sweeps,
    target,
    unfused,
    xla,
)
from jaxscatter._lowering.placement import Placement
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._meshes import shard_count, sharded_like, with_result_type
from jaxscatter._primitives.definitions import full, fused_p, gather_p, scatter_p
from jaxscatter._primitives.product import Slopes
from jaxscatter._primitives.shapes import fused_layout, result_side, split
from jaxscatter._primitives.shortcuts import Shortcut, shortcut_p
from jaxscatter._reductions import UPDATE, Reduction
from jaxscatter._terms import Sided, identity


def _lower(
    ctx: Any, function: Callable[..., Any], values: Sequence[Any], *, typed: bool = False
) -> Any:
    """Lowers a JAX function. Inside it, 64-bit accumulators exist whether x64 is on or not.

    It sees the shardings of an explicit mesh only if it is `typed`.
    """
    several = ctx.primitive.multiple_results
    avals = list(ctx.avals_out) if several else ctx.avals_out[0]
    function = function if typed else with_result_type(avals, function)

    # Only tracing is affected: lowering under x64 would also widen symbolic dimensions.
    def with_x64(*arrays: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            return jax.tree.map(sharded_like, avals, function(*arrays))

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


def _place(ctx: Any, layout: Layout, sides: tuple[Side, ...], result: Side) -> Placement | None:
    """How the call is split, if it is on an explicit mesh.

    XLA cannot refine symbolic shapes inside `shard_map`, so those calls are left to it.
    """
    mesh = ctx.avals_out[0].sharding.mesh
    if layout.is_empty or not layout.is_static or shard_count(mesh, mesh.explicit_axes) == 1:
        return None
    place = Placement.of(layout, sides, ctx.avals_in, (result, ctx.avals_out[0]))
    # Beside automatic axes no kernel can run, and XLA partitions better outside `shard_map`.
    mixed = shard_count(mesh, mesh.auto_axes) > 1
    return None if mixed and not (place.ring("table") or place.ring("source")) else place


def _gather_rule(
    ctx: Any, *values: Any, indexing: Indexing, shape: Shape, fill: bytes | None
) -> Any:
    table, indices = ctx.avals_in
    layout = Layout.of(indexing, table.shape, shape, indices.shape)
    if place := _place(ctx, layout, ("table",), "values"):
        read = partial(sharded.gather, place, indexing=indexing, shape=shape, fill=fill)
        return _lower(ctx, read, values, typed=True)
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
    dtype, place = ctx.avals_out[0].dtype, _place(ctx, layout, ("table", "values"), "table")
    chosen = (
        target.for_shards(ctx, indexing)
        if place
        else target.choose(ctx, indexing, layout, values[0])
    )
    if layout.is_empty:
        return [values[0]]
    call = Scatter(layout, indexing, reduction, dtype, chosen, include_self, mark)
    if place:
        return _lower(ctx, partial(sharded.scatter, place, call), values, typed=True)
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
    place = _place(ctx, layout, params["sides"], result_side(reduction))
    chosen = target.for_shards(ctx, indexing) if place else target.choose(ctx, indexing, layout)
    dtypes = tuple(aval.dtype for _, aval in split(ctx.avals_in, params["sides"])[0])
    call = Scatter(layout, indexing, reduction or UPDATE, dtype, chosen)
    wide = call.accumulator
    if place:
        return _lower(ctx, partial(sharded.fused, place, wide, **params), values, typed=True)
    if call.would_race and layout.is_static and chosen.devices == 1 and not layout.is_empty:
        return _lower(ctx, partial(unfused.in_fixed_order, call, **params), values)
    if layout.is_empty or _has_8_bit_floats(ctx) or not chosen.native:
        return _lower(ctx, partial(unfused.compose, layout=layout, wide=wide, **params), values)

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
    if place := _place(ctx, layout, ("table", "values"), shortcut.results(layout, dtype)[0][0]):
        on_mesh = partial(sharded.shortcut, place, ctx.avals_out, shortcut, indexing)
        return _lower(ctx, on_mesh, values, typed=True)
    if layout.is_empty or type(shortcut) not in sweeps.run.registry:
        return _lower(ctx, partial(shortcut.compose, indexing=indexing), values)
    chosen = target.choose(ctx, indexing, layout)
    if isinstance(shortcut, Slopes) and chosen.devices > 1:
        counts = parts.guess_counts(layout, chosen.devices)
        slopes = partial(parts.slopes, counts, ctx.avals_out, indexing=indexing)
        return _lower(ctx, slopes, values, typed=True)
    if not chosen.native or kind(dtype) not in ("integer", "float") or _has_8_bit_floats(ctx):
        tuned = indexing.implementation == "gpu"
        compose = gpu.compose(shortcut, layout, dtype) if tuned else shortcut.compose
        return _lower(ctx, partial(compose, indexing=indexing), values)

    def run(_: bool, table: jax.Array, updates: jax.Array, indices: jax.Array) -> list[jax.Array]:
        where = native.Where([indices], layout, indexing)
        return sweeps.run(shortcut, table, updates, where, dtype)

    return _lower_native(ctx, run, values)


def _has_8_bit_floats(ctx: Any) -> bool:
    """The kernels can move them, but have no arithmetic for them."""
    dtypes = [aval.dtype for aval in (*ctx.avals_in, *ctx.avals_out)]
    return any(is_narrow_float(dtype) and dtype.itemsize == 1 for dtype in dtypes)


def _on_shared_indices(rule: Callable[..., Any], ctx: Any, *values: Any, **params: Any) -> Any:
    """Runs `rule` with one index for all the lanes that the caller broadcast it along."""
    aval, indexing = ctx.avals_in[-1], params["indexing"]
    is_static = all(isinstance(size, int) for size in aval.shape)
    if not is_static or not aval.size or aval.sharding.mesh.explicit_axes:
        return rule(ctx, *values, **params)
    origin, outer, inner = origins.find(values[-1], aval), indexing.outer, -1 - indexing.inner
    shape = (
        *origin.shape[:outer],
        *aval.shape[outer:inner],
        *origin.shape[inner:-1],
        aval.shape[-1],
    )
    if shape == aval.shape or "source" in params.get("sides", ()):
        return rule(ctx, *values, **params)

    def shared(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x.reshape(origin.shape), shape).astype(aval.dtype)

    narrow = aval.update(shape=shape)
    lower = mlir.lower_fun(shared, multiple_results=False)
    (indices,) = lower(ctx.replace(avals_in=[origin.aval], avals_out=[narrow]), origin.value)
    return rule(ctx.replace(avals_in=[*ctx.avals_in[:-1], narrow]), *values[:-1], indices, **params)


_RULES: dict[Any, Callable[..., Any]] = {
    gather_p: _gather_rule,
    scatter_p: _scatter_rule,
    fused_p: _fused_rule,
    shortcut_p: _shortcut_rule,
}
for _primitive, _rule in _RULES.items():
    # Cached rules see only placeholders for their arguments, which would leave `origins` blind.
    mlir.register_lowering(_primitive, partial(_on_shared_indices, _rule), cacheable=False)
