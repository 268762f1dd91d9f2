"""The lowering of a gather."""

import dataclasses
from functools import partial
from typing import Any

import jax

from jaxscatter._dtypes import decode_fill
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._lowering import preferences, target
from jaxscatter._lowering.backends import native, xla
from jaxscatter._lowering.passes import sharded, strict
from jaxscatter._lowering.pipeline import Backend, Pipeline, Rewrite, Site, register
from jaxscatter._lowering.placement import Placement
from jaxscatter._lowering.rules.guards import reported
from jaxscatter._lowering.target import Target
from jaxscatter._primitives.definitions import full, gather_p
from jaxscatter._primitives.edges import TABLE
from jaxscatter._primitives.guards import Guard


@dataclasses.dataclass(frozen=True)
class _Gather:
    layout: Layout
    indexing: Indexing
    fill: bytes | None
    target: Target
    place: Placement | None

    @property
    def params(self) -> dict[str, Any]:
        return {"indexing": self.indexing, "shape": self.layout.values, "fill": self.fill}


def _describe(
    site: Site, *, indexing: Indexing, shape: Shape, fill: bytes | None
) -> tuple[Site, _Gather]:
    site = site.with_shared_indices(1, indexing)
    table, indices = site.avals
    layout = Layout.of(indexing, table.shape, shape, indices.shape)
    if indexing.check:
        indexing, fill = strict.marked_by_fill(indexing, fill, table.dtype, site.can_raise)
    place = Placement.if_split(layout, ("table",), site.avals, ("values", site.ctx.avals_out[0]))
    prefer = partial(preferences.for_gather, layout, site.values[0], table)
    chosen = (
        target.for_shards(site.ctx, indexing)
        if place
        else target.choose(site.ctx, indexing, layout, prefer)
    )
    return site, _Gather(layout, indexing, fill, chosen, place)


def _check_apart(site: Site, call: _Gather) -> Rewrite | None:
    if not call.indexing.check or (call.target.native and not call.layout.is_empty):
        return None
    return Rewrite(partial(strict.apart, gather_p, call.layout, "values", **call.params), True)


def _fill_if_empty(site: Site, call: _Gather) -> Rewrite | None:
    filled = partial(full, call.layout.values, decode_fill(call.fill, site.avals[0].dtype))
    return Rewrite(lambda *_: filled()) if call.layout.is_empty else None


def _split_over_mesh(site: Site, call: _Gather) -> Rewrite | None:
    if call.place is None:
        return None
    return Rewrite(partial(sharded.gather, call.place, **call.params), True)


def _on_kernel(site: Site, call: _Gather) -> Any:
    fill = decode_fill(call.fill, site.avals[0].dtype)

    def run(_: bool, table: jax.Array, indices: jax.Array) -> jax.Array:
        where = native.Where([indices], call.layout, call.indexing)
        results = native.gather(native.Step(), [(TABLE, table)], where, call.layout.values, fill)
        return reported(site, Guard.of(indices, call.layout, call.indexing), "values", *results)

    return site.lower_on_origins(run)


def _on_xla(site: Site, call: _Gather) -> Any:
    fill = decode_fill(call.fill, site.avals[0].dtype)
    results = site.lower(partial(xla.gather, layout=call.layout, indexing=call.indexing, fill=fill))
    return (
        xla.sharded_by_arguments(*results)
        if target.miscompiles_rows(site.ctx, call.layout)
        else results
    )


PIPELINE = Pipeline(
    _describe,
    (_check_apart, _fill_if_empty, _split_over_mesh),
    (Backend(_on_kernel, lambda _, call: call.target.why_no_kernel), Backend(_on_xla)),
)
register(gather_p, PIPELINE)
