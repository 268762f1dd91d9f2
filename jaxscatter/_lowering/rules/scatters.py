"""The lowering of a scatter."""

from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray

from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering import origins, preferences, target
from jaxscatter._lowering.backends import native, xla
from jaxscatter._lowering.passes import rewrites, sharded, strict
from jaxscatter._lowering.pipeline import Backend, Pipeline, Rewrite, Site, register
from jaxscatter._lowering.placement import Placement
from jaxscatter._lowering.rules.guards import reported
from jaxscatter._lowering.scatters import Scatter, is_long_sum
from jaxscatter._primitives.definitions import scatter_p
from jaxscatter._primitives.edges import DIRECT
from jaxscatter._primitives.guards import Guard
from jaxscatter._program import Body
from jaxscatter._reductions import Reduction


class _Placed(NamedTuple):
    call: Scatter
    place: Placement | None


def _describe(
    site: Site, *, indexing: Indexing, reduction: Reduction, include_self: bool
) -> tuple[Site, _Placed]:
    site = site.with_shared_indices(2, indexing)
    table, layout = site.avals[0], Layout.of(indexing, *(aval.shape for aval in site.avals))
    place = Placement.if_split(
        layout, ("table", "values"), site.avals, ("table", site.ctx.avals_out[0])
    )
    is_long = is_long_sum(layout, indexing, reduction, table.dtype)
    prefer = partial(preferences.for_scatter, layout, reduction, is_long, site.values[0], table)
    chosen = (
        target.for_shards(site.ctx, indexing)
        if place
        else target.choose(site.ctx, indexing, layout, prefer)
    )
    return site, _Placed(
        Scatter(layout, indexing, reduction, table.dtype, chosen, include_self), place
    )


def _check_apart(site: Site, placed: _Placed) -> Rewrite | None:
    call, is_empty = placed.call, placed.call.layout.is_empty
    if not call.indexing.check or (not is_empty and rewrites.keeps_check(call)):
        return None
    if not is_empty and strict.can_carry_mark(call, site.can_raise):
        return Rewrite(partial(strict.carrying_mark, call))
    params = {
        "indexing": call.indexing,
        "reduction": call.reduction,
        "include_self": call.include_self,
    }
    return Rewrite(partial(strict.apart, scatter_p, call.layout, "table", **params), True)


def _keep_if_empty(site: Site, placed: _Placed) -> Rewrite | None:
    return Rewrite(lambda table, *_: table, True) if placed.call.layout.is_empty else None


def _split_over_mesh(site: Site, placed: _Placed) -> Rewrite | None:
    if placed.place is None:
        return None
    return Rewrite(partial(sharded.scatter, placed.place, placed.call), True)


def _make_plain(site: Site, placed: _Placed) -> Rewrite | None:
    rewrite = rewrites.choose(placed.call)
    return None if rewrite is None else Rewrite(partial(rewrite, placed.call))


def _on_kernel(site: Site, placed: _Placed) -> Any:
    call, term = placed.call, None
    if factors := origins.weighted(site.values[1], site.avals[1], call.layout.inner):
        term = Body.trace(lambda x, y: [lax.mul(x, y)], [ShapedArray((), call.dtype)] * 2)
        ctx = site.ctx.replace(avals_in=[site.avals[number] for number in (0, 1, 1, 2)])
        site = Site(ctx, (site.values[0], *factors, site.values[2]))

    def run(writable: bool, table: jax.Array, *arrays: jax.Array) -> jax.Array:
        step, streams = native.Step(term, call.reduction), [(DIRECT, x) for x in arrays[:-1]]
        where = native.Where(arrays[-1:], call.layout, call.indexing)
        results = native.scatter(step, table, streams, where, call.dtype, writable=writable)
        return reported(site, Guard.of(arrays[-1], call.layout, call.indexing), "table", *results)

    return site.lower_on_origins(run)


def _on_xla(site: Site, placed: _Placed) -> Any:
    call = placed.call
    return site.lower(
        partial(xla.scatter, layout=call.layout, indexing=call.indexing, reduction=call.reduction)
    )


PIPELINE = Pipeline(
    _describe,
    (_check_apart, _keep_if_empty, _split_over_mesh, _make_plain),
    (Backend(_on_kernel, lambda _, placed: placed.call.target.why_no_kernel), Backend(_on_xla)),
)
register(scatter_p, PIPELINE)
