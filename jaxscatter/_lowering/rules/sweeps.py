"""The lowering of a product's slopes and of a stable order. XLA sorts where a kernel sweeps."""

import dataclasses
from functools import partial
from typing import Any

import jax

from jaxscatter._dtypes import is_narrow_float, kind
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering import preferences, target
from jaxscatter._lowering.backends import native, sweeps
from jaxscatter._lowering.passes import parts, sharded
from jaxscatter._lowering.pipeline import Backend, Pipeline, Rewrite, Site, register
from jaxscatter._lowering.placement import Placement
from jaxscatter._lowering.target import Target
from jaxscatter._primitives import ordering
from jaxscatter._primitives.product import slopes_by_sorting, slopes_p


@dataclasses.dataclass(frozen=True)
class _Slopes:
    layout: Layout
    indexing: Indexing
    target: Target
    place: Placement | None


def _describe(site: Site, *, indexing: Indexing) -> tuple[Site, _Slopes]:
    site = site.with_shared_indices(2, indexing)
    ctx, layout = site.ctx, Layout.of(indexing, *(aval.shape for aval in site.avals))
    if place := Placement.if_split(
        layout, ("table", "values"), site.avals, ("table", ctx.avals_out[0])
    ):
        return site, _Slopes(layout, indexing, target.for_shards(ctx, indexing), place)

    def why_not() -> str | None:
        dtype = site.avals[0].dtype
        if kind(dtype) != "float" or (is_narrow_float(dtype) and dtype.itemsize == 1):
            return f"the kernels cannot multiply {dtype} with the exponent apart"
        return "it is empty" if layout.is_empty else None

    chosen = target.choose(ctx, indexing, layout, partial(preferences.for_slopes, layout), why_not)
    return site, _Slopes(layout, indexing, chosen, None)


def _split_over_mesh(site: Site, call: _Slopes) -> Rewrite | None:
    if call.place is None:
        return None
    return Rewrite(partial(sharded.slopes, call.place, site.ctx.avals_out, call.indexing), True)


def _sort_on_each_device(site: Site, call: _Slopes) -> Rewrite | None:
    if call.target.devices == 1 or call.layout.is_empty:
        return None
    counts = parts.guess_counts(call.layout, call.target.devices)
    return Rewrite(partial(parts.slopes, counts, site.ctx.avals_out, indexing=call.indexing), True)


def _on_kernel(site: Site, call: _Slopes) -> Any:
    def run(_: bool, table: jax.Array, updates: jax.Array, indices: jax.Array) -> list[jax.Array]:
        where = native.Where([indices], call.layout, call.indexing)
        return sweeps.slopes(table, updates, where, site.avals[0].dtype)

    return site.lower_on_origins(run)


def _on_xla(site: Site, call: _Slopes) -> Any:
    return site.lower(partial(slopes_by_sorting, indexing=call.indexing))


def _describe_order(site: Site, *, length: Any) -> tuple[Site, tuple[Any, Target]]:
    layout, indexing = ordering.layout_of(site.avals[0], length)
    return site, (
        length,
        target.choose(site.ctx, indexing, layout, partial(preferences.by_size, layout)),
    )


SLOPES = Pipeline(
    _describe,
    (_split_over_mesh, _sort_on_each_device),
    (Backend(_on_kernel, lambda _, call: call.target.why_no_kernel), Backend(_on_xla)),
)
ORDER = Pipeline(
    _describe_order,
    (),
    (
        Backend(
            lambda site, call: site.lower(partial(sweeps.stable_sort, length=call[0])),
            lambda _, call: call[1].why_no_kernel,
        ),
        Backend(lambda site, call: site.lower(partial(ordering.by_sorting, length=call[0]))),
    ),
)
register(slopes_p, SLOPES)
register(ordering.order_p, ORDER)
