"""The lowering of an edge program."""

import dataclasses
from functools import partial
from typing import Any

import jax

from jaxscatter._layout import Layout
from jaxscatter._lowering import preferences, target
from jaxscatter._lowering.backends import blocks, streaming, tiled
from jaxscatter._lowering.passes import by_position, gpu, means, ordered, sharded_edges, strict
from jaxscatter._lowering.pipeline import Backend, Pipeline, Rewrite, Site, register
from jaxscatter._lowering.rules.guards import reported
from jaxscatter._lowering.scatters import Scatter, is_long_sum, scatter_of
from jaxscatter._lowering.target import Target
from jaxscatter._primitives import ties
from jaxscatter._primitives.composition import compose
from jaxscatter._primitives.edges import Edges, edge_p, one_write_at_a_time
from jaxscatter._program import Program
from jaxscatter._reductions import ADD, MEAN, UPDATE


@dataclasses.dataclass(frozen=True)
class _Edges:
    """`scatter` describes the write of an elementwise program that has only one, tallies aside."""

    program: Program
    target: Target
    split: sharded_edges.Split | None
    scatter: Scatter | None = None


def _describe(site: Site, *, program: Program) -> tuple[Site, _Edges]:
    split = sharded_edges.Split.if_split(program, site.avals, site.ctx.avals_out)
    if not program.elementwise or len(program.leaders) > 1:
        return site, _Edges(
            program, target.without_kernel(site.ctx, "it has rows or several writes"), split
        )
    index = program.writes[0].index or 0
    indexing = program.indexing(index)
    if len(program.indices) == 1:
        site = site.with_shared_indices(program.stored_indices(range(len(site.avals)))[0], indexing)
    layout = program.layout(index, site.avals)
    if split:
        chosen = target.for_shards(site.ctx, indexing)
    else:
        prefer, why_not = (
            partial(_preference, site, program, layout),
            partial(streaming.why_not, program, site.avals),
        )
        chosen = target.choose(site.ctx, indexing, layout, prefer, why_not)
    return site, _Edges(program, chosen, split, scatter_of(program, site.avals, chosen))


def _preference(site: Site, program: Program, layout: Layout) -> preferences.Preference:
    write = program.writes[0]
    if len(program.indices) > 1:
        for read, value, aval in zip(program.reads, site.values, site.avals, strict=False):
            is_looked_up = read.index not in (None, write.index)
            if is_looked_up and (preference := preferences.for_reading(layout, value, aval)):
                return preference
        is_new_sum = write.reduction is ADD and write.index is not None
        if is_new_sum and (preference := preferences.for_new_sum(layout, write.dtype)):
            return preference
    reduction = UPDATE if write.index is None else write.reduction
    is_long = is_long_sum(
        layout, program.indexing(write.index or 0), reduction or UPDATE, write.dtype
    )
    return preferences.for_sum(layout, is_long)


def _one_write_at_a_time(site: Site, call: _Edges) -> Rewrite | None:
    is_several = call.program.elementwise and len(call.program.leaders) > 1
    return Rewrite(partial(one_write_at_a_time, call.program), True) if is_several else None


def _check_apart(site: Site, call: _Edges) -> Rewrite | None:
    if call.scatter and call.scatter.indexing.check and not call.target.native:
        return Rewrite(partial(strict.edges_apart, call.program), True)
    return None


def _mean_as_sum(site: Site, call: _Edges) -> Rewrite | None:
    if call.scatter and call.scatter.reduction is MEAN:
        return Rewrite(partial(means.of_edges, call.scatter, call.program), True)
    return None


def _winners_apart(site: Site, call: _Edges) -> Rewrite | None:
    """A kernel keeps a tally beside its extreme, on one device or on each one's own lanes.

    On single numbers, two plain passes are faster.
    """
    program, scatter = call.program, call.scatter
    if len(program.leaders) == len(program.writes):
        return None
    if scatter and call.target.native and scatter.layout.row != 1:
        return None
    if call.split and call.split.is_by_lanes:
        return None
    if not call.target.native and gpu.tallies_only_winners(program):
        return Rewrite(partial(gpu.tallies_of_winners, program))
    return Rewrite(partial(ties.winners_apart, program), call.split is not None)


def _split_over_mesh(site: Site, call: _Edges) -> Rewrite | None:
    if call.split is None:
        return None
    return Rewrite(partial(sharded_edges.run, call.split, call.target), True)


def _in_fixed_order(site: Site, call: _Edges) -> Rewrite | None:
    program, scatter = call.program, call.scatter
    if not (scatter and scatter.would_race and scatter.reduction is ADD):
        return None
    is_plain = program.is_static and not program.is_empty and call.target.devices == 1
    return Rewrite(partial(ordered.of_edges, scatter, program)) if is_plain else None


def _by_position(site: Site, call: _Edges) -> Rewrite | None:
    if call.scatter and by_position.pays(call.scatter, call.program, site.avals):
        return Rewrite(partial(by_position.run, call.scatter, call.program), True)
    return None


def _on_kernel(site: Site, call: _Edges) -> Any:
    program, scatter = call.program, call.scatter
    assert scatter
    side: Any = "values" if program.writes[0].index is None else "table"

    def run(_: bool, *operands: jax.Array) -> list[jax.Array]:
        results, report = streaming.run(program, scatter, operands)
        return [
            reported(site, Edges.of_program(program, operands).guard, side, results[0], report),
            *results[1:],
        ]

    return site.lower_on_origins(run)


def _in_generated_loop(site: Site, call: _Edges) -> Any:
    """A table that starts as zeros is filled by a kernel, which asks for huge pages."""
    return site.lower_on_origins(
        lambda _, *operands: tiled.run(call.program, call.target, *operands),
        len(call.program.reads),
    )


PIPELINE = Pipeline(
    _describe,
    (
        _one_write_at_a_time,
        _check_apart,
        _mean_as_sum,
        _winners_apart,
        _split_over_mesh,
        _in_fixed_order,
        _by_position,
    ),
    (
        Backend(_on_kernel, lambda _, call: call.target.why_no_kernel),
        Backend(
            _in_generated_loop,
            lambda site, call: tiled.why_not(call.program, call.target, site.avals),
        ),
        Backend(
            lambda site, call: site.lower(partial(blocks.run, call.program, call.target)),
            lambda site, call: blocks.why_not(call.program, call.target, site.avals),
        ),
        Backend(lambda site, call: site.lower(partial(compose, call.program))),
    ),
)
register(edge_p, PIPELINE)
