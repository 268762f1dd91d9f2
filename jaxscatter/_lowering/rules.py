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
    means,
    native,
    origins,
    parts,
    preferences,
    rewrites,
    sharded,
    strict,
    sweeps,
    target,
    unfused,
    xla,
)
from jaxscatter._lowering.placement import Placement
from jaxscatter._lowering.scatters import Scatter, is_long_sum
from jaxscatter._meshes import shard_count, sharded_like, with_result_type
from jaxscatter._primitives.definitions import full, fused_p, gather_p, scatter_p
from jaxscatter._primitives.guards import Guard, guard_p
from jaxscatter._primitives.product import Slopes
from jaxscatter._primitives.shapes import fused_layout, result_side, split
from jaxscatter._primitives.shortcuts import Shortcut, shortcut_p
from jaxscatter._reductions import ADD, MEAN, UPDATE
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


def _checked(
    ctx: Any, where: native.Where, side: Side, result: jax.Array, report: jax.Array | None = None
) -> jax.Array:
    """A kernel's result, once its report has been acted on."""
    if report is None:
        return result
    tuples = (len(where.layout.sizes),)
    indices = [full(x.shape[:-1] + tuples, x) for x in where.indices]
    guard = Guard.of(indices, where.layout, where.indexing)
    return strict.enforce(guard, side, result, target.can_raise(ctx), report=report)


def _lower_check_apart(
    ctx: Any, layout: Layout, side: Side, values: Sequence[Any], **params: Any
) -> Any:
    apart = partial(strict.apart, ctx.primitive, layout, side, **params)
    return _lower(ctx, apart, values, typed=True)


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


def _guard_rule(
    ctx: Any, *values: Any, sides: tuple[Side], active: bool, mark: bytes | None, **params: Any
) -> Any:
    def enforce(x: jax.Array, *indices: jax.Array) -> jax.Array:
        scalar = None if mark is None else decode_fill(mark, x.dtype)
        return strict.enforce(Guard(indices, **params), *sides, x, target.can_raise(ctx), scalar)

    return _lower(ctx, enforce, values, typed=True) if active else [values[0]]


def _gather_rule(
    ctx: Any, *values: Any, indexing: Indexing, shape: Shape, fill: bytes | None
) -> Any:
    table, indices = ctx.avals_in
    layout = Layout.of(indexing, table.shape, shape, indices.shape)
    if indexing.check:
        indexing, fill = strict.marked_by_fill(indexing, fill, table.dtype, target.can_raise(ctx))
    params: dict[str, Any] = {"indexing": indexing, "shape": shape, "fill": fill}
    place = _place(ctx, layout, ("table",), "values")
    prefer = partial(preferences.for_gather, layout, values[0], table)
    on_kernel = not place and target.choose(ctx, indexing, layout, prefer).native
    if indexing.check and (layout.is_empty or not on_kernel):
        return _lower_check_apart(ctx, layout, "values", values, **params)
    if place:
        return _lower(ctx, partial(sharded.gather, place, **params), values, typed=True)
    scalar = decode_fill(fill, table.dtype)
    if layout.is_empty:
        return _lower(ctx, lambda *_: full(shape, scalar), values)
    if not on_kernel:
        read = partial(xla.gather, layout=layout, indexing=indexing, fill=scalar)
        results = _lower(ctx, read, values)
        return (
            xla.sharded_by_arguments(*results) if target.miscompiles_rows(ctx, layout) else results
        )

    def run(_: bool, table: jax.Array, indices: jax.Array) -> jax.Array:
        body = native.Body(identity, (scalar.dtype,))
        where = native.Where([indices], layout, indexing)
        results = native.gather(body, [("table", table)], where, shape, scalar)
        return _checked(ctx, where, "values", *results)

    return _lower_native(ctx, run, values)


def _scatter_rule(ctx: Any, *values: Any, **params: Any) -> Any:
    indexing, reduction, dtype = params["indexing"], params["reduction"], ctx.avals_out[0].dtype
    layout = Layout.of(indexing, *(aval.shape for aval in ctx.avals_in))
    place = _place(ctx, layout, ("table", "values"), "table")
    is_long = is_long_sum(layout, indexing, reduction, dtype)
    prefer = partial(
        preferences.for_scatter, layout, reduction, is_long, values[0], ctx.avals_in[0]
    )
    chosen = (
        target.for_shards(ctx, indexing) if place else target.choose(ctx, indexing, layout, prefer)
    )
    call = Scatter(layout, indexing, reduction, dtype, chosen, params["include_self"])
    rewrite = None if place or layout.is_empty else rewrites.choose(call)
    if indexing.check and (layout.is_empty or not rewrites.keeps_check(call, rewrite)):
        if not layout.is_empty and strict.can_carry_mark(call, target.can_raise(ctx)):
            return _lower(ctx, partial(strict.carrying_mark, call), values)
        return _lower_check_apart(ctx, layout, "table", values, **params)
    if layout.is_empty:
        return [values[0]]
    if place:
        return _lower(ctx, partial(sharded.scatter, place, call), values, typed=True)
    if rewrite:
        return _lower(ctx, partial(rewrite, call), values)
    if not chosen.native:
        options = {"layout": layout, "indexing": indexing, "reduction": reduction}
        return _lower(ctx, partial(xla.scatter, **options), values)

    body = native.Body(identity, (dtype,), reduction)
    if factors := origins.weighted(values[1], ctx.avals_in[1], layout.inner):
        body = native.Body(jax.lax.mul, (dtype, dtype), reduction)
        values = (values[0], *factors, values[2])
        ctx = ctx.replace(avals_in=[ctx.avals_in[number] for number in (0, 1, 1, 2)])

    def run(writable: bool, table: jax.Array, *arrays: jax.Array) -> jax.Array:
        streams: Sided = [("values", x) for x in arrays[:-1]]
        where = native.Where(arrays[-1:], layout, indexing)
        results = native.scatter(body, table, streams, where, dtype, writable=writable)
        return _checked(ctx, where, "table", *results)

    return _lower_native(ctx, run, values)


def _fused_rule(ctx: Any, *values: Any, **params: Any) -> Any:
    layout, sides = fused_layout(ctx.avals_in, **params), params["sides"]
    indexing, reduction, dtype = params["indexing"], params["reduction"], params["dtype"]
    side = result_side(reduction)
    place = _place(ctx, layout, sides, side)

    def prefer() -> preferences.Preference:
        for own, value, aval in zip(sides, values, ctx.avals_in, strict=False):
            if own == "source" and (preference := preferences.for_reading(layout, value, aval)):
                return preference
        if layout.source and reduction is ADD and (few := preferences.for_new_sum(layout, dtype)):
            return few
        return preferences.for_sum(
            layout, is_long_sum(layout, indexing, reduction or UPDATE, dtype)
        )

    chosen = (
        target.for_shards(ctx, indexing) if place else target.choose(ctx, indexing, layout, prefer)
    )
    on_kernel = chosen.native and not (layout.is_empty or _has_8_bit_floats(ctx))
    if indexing.check and not on_kernel:
        return _lower_check_apart(ctx, layout, side, values, **params)
    dtypes = tuple(aval.dtype for _, aval in split(ctx.avals_in, sides)[0])
    call = Scatter(layout, indexing, reduction or UPDATE, dtype, chosen)
    wide = call.accumulator
    if reduction is MEAN:
        return _lower(ctx, partial(means.of_fused, call, **params), values, typed=True)
    if place:
        return _lower(ctx, partial(sharded.fused, place, wide, **params), values, typed=True)
    if call.would_race and layout.is_static and chosen.devices == 1 and not layout.is_empty:
        return _lower(ctx, partial(unfused.in_fixed_order, call, **params), values)
    if not on_kernel:
        return _lower(ctx, partial(unfused.compose, layout=layout, wide=wide, **params), values)

    def run(_: bool, *arrays: jax.Array) -> jax.Array:
        sided, indices = split(arrays, sides)
        body = native.Body(params["term"], dtypes, reduction or UPDATE)
        used, where = body.without_unused(sided), native.Where(indices, layout, indexing)
        if reduction is None:
            fill = decode_fill(params["fill"], dtype)
            result, *report = native.gather(body, used, where, params["shape"], fill)
        else:
            start = jnp.full((1,) * len(layout.table), reduction.identity(wide))
            result, *report = native.scatter(body, start, used, where, wide)
        return _checked(ctx, where, side, result.astype(dtype), *report)

    return _lower_native(ctx, run, values)


def _shortcut_rule(ctx: Any, *values: Any, shortcut: Shortcut, indexing: Indexing, **_: Any) -> Any:
    layout = Layout.of(indexing, *(aval.shape for aval in ctx.avals_in))
    dtype = ctx.avals_in[0].dtype
    if place := _place(ctx, layout, ("table", "values"), shortcut.results(layout, dtype)[0][0]):
        on_mesh = partial(sharded.shortcut, place, ctx.avals_out, shortcut, indexing)
        return _lower(ctx, on_mesh, values, typed=True)
    if layout.is_empty or type(shortcut) not in sweeps.run.registry:
        return _lower(ctx, partial(shortcut.compose, indexing=indexing), values)
    prefer = preferences.for_slopes if isinstance(shortcut, Slopes) else preferences.by_size
    chosen = target.choose(ctx, indexing, layout, partial(prefer, layout))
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
    if shape == aval.shape or len(values) - len(params.get("sides", values[1:])) > 1:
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
    guard_p: _guard_rule,
}
for _primitive, _rule in _RULES.items():
    # Cached rules see only placeholders for their arguments, which would leave `origins` blind.
    mlir.register_lowering(_primitive, partial(_on_shared_indices, _rule), cacheable=False)
