"""Moves element-wise work on rows that one index reads to the tables, which have fewer rows.

    f(x[i], y[i]) = f(x, y)[i]

That spares a costly function, or a lookup, as in the gradient of JAX's own maximum.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter import _jaxprs
from jaxscatter._accelerate import axes
from jaxscatter._accelerate.products import FEWEST_EDGES_FOR_A_POSITION
from jaxscatter._accelerate.rewriting import Graph, Rewrite, is_plain, rewritten
from jaxscatter._cpu import operations
from jaxscatter._dtypes import decode_fill, is_narrow_float, kind
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._layout import Indexing, Layout
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import gather, gather_p
from jaxscatter._program import Body
from jaxscatter._program.body import bytes_of

_LOOKUP_COST = 8  # the operations that take as long as reading an element of a table


@dataclasses.dataclass(eq=False)
class _Group:
    """Lookups through one index, and the connected `steps` that read no other rows."""

    key: Hashable
    lookups: list[JaxprEqn]
    steps: list[JaxprEqn]

    @property
    def layout(self) -> Layout:
        return _layout(self.lookups[0])


def moved_to_tables(jaxpr: Jaxpr, budget: int) -> Jaxpr:
    """For an imported jaxpr. Rows within the budget are left as they are."""
    graph, rewrites = Graph(jaxpr), dict[JaxprEqn, Rewrite]()
    for group in _groups(graph, budget):
        steps = set(group.steps)
        needed = [
            x for x in (*group.lookups, *steps) if not steps.issuperset(graph.users[x.outvars[0]])
        ]
        spared = sum(operations.cost(x.primitive.name, aval_of(x.invars[0]).dtype) for x in steps)
        if spared + _LOOKUP_COST * (len(group.lookups) - len(needed)) >= _LOOKUP_COST:
            rewrites |= {x: _rewrite(jaxpr, graph, group, x) for x in needed if x in steps}
    return rewritten(jaxpr, rewrites)


def _layout(lookup: JaxprEqn) -> Layout:
    table, indices, rows = (aval_of(x).shape for x in (*lookup.invars, *lookup.outvars))
    return Layout.of(lookup.params["indexing"], table, rows, indices)


def _is_movable(step: JaxprEqn) -> bool:
    """XLA may keep more bits of a narrow float than a table could."""
    avals = [*map(aval_of, (*step.invars, *step.outvars))]
    are_numbers = all(kind(x.dtype) in ("bool", "integer", "float") for x in avals)
    return are_numbers and all(is_plain(x) and not is_narrow_float(x.dtype) for x in avals)


def _pays(lookup: JaxprEqn, budget: int) -> bool:
    layout = _layout(lookup)
    return (
        not lookup.params["indexing"].check
        and layout.covers_table
        and bytes_of(lookup.outvars[0].aval) > budget
        and layout.updates >= FEWEST_EDGES_FOR_A_POSITION * layout.positions
    )


def _shared(graph: Graph, x: Atom, layout: Layout) -> Atom | None:
    """What an operand repeats for every edge, if it does."""
    repeat = graph.maker(x, lax.broadcast_in_dim_p)
    if repeat and not aval_of(repeat.invars[0]).ndim:
        return repeat.invars[0]
    return x if math.prod(layout.middle(aval_of(x).shape)) == 1 else None


def _groups(graph: Graph, budget: int) -> list[_Group]:
    owners: dict[Var, _Group] = {}
    for step in graph.equations:
        if step.primitive is gather_p and _is_movable(step) and _pays(step, budget):
            key = id(step.invars[1]), step.params["indexing"], _layout(step)
            owners[step.outvars[0]] = _Group(key, [step], [])
            continue
        inputs = _jaxprs.variables(step.invars)
        groups = list(dict.fromkeys(owners[x] for x in inputs if x in owners))
        if len({x.key for x in groups}) != 1 or step.primitive.name not in axes.ELEMENTWISE:
            continue
        group, *others = groups
        are_shared = (x in owners or _shared(graph, x, group.layout) is not None for x in inputs)
        if aval_of(step.outvars[0]).shape != group.layout.values:  # a shared operand widens it
            continue
        if step.primitive.name in ("name", "pvary") or not (_is_movable(step) and all(are_shared)):
            continue
        for other in others:
            group.lookups += other.lookups
            group.steps += other.steps
            owners |= {x.outvars[0]: group for x in (*other.lookups, *other.steps)}
        group.steps.append(step)
        owners[step.outvars[0]] = group
    return [x for x in dict.fromkeys(owners.values()) if x.steps]


def _rewrite(jaxpr: Jaxpr, graph: Graph, group: _Group, last: JaxprEqn) -> Rewrite:
    steps = _jaxprs.needed_for(group.steps, last.outvars)
    inputs = _jaxprs.free_variables(steps)
    lookups = [x for x in group.lookups if x.outvars[0] in inputs]
    rows = [x.outvars[0] for x in lookups]
    others = [x for x in inputs if x not in rows]
    body = jaxpr.replace(constvars=[], invars=[*rows, *others], eqns=steps, outvars=last.outvars)
    first = lookups[0]
    statics = Body(body), first.params["indexing"], group.layout
    fills = tuple(x.params["fill"] for x in lookups)
    shared: Any = [_shared(graph, x, group.layout) for x in others]
    arguments = [first.invars[1], *(x.invars[0] for x in lookups), *shared]
    return Rewrite(_looked_up, (*statics, fills), arguments)


def _looked_up(
    body: Body,
    indexing: Indexing,
    layout: Layout,
    fills: Sequence[bytes | None],
    indices: jax.Array,
    *arrays: jax.Array,
) -> jax.Array:
    tables, shared = arrays[: len(fills)], arrays[len(fills) :]
    apply = partial(_applied, body, layout, shared)
    rows = gather(apply(tables, layout.table), indices, indexing, layout.values)
    if indexing.mode != "drop":
        return rows
    missing = [decode_fill(fill, x.dtype) for fill, x in zip(fills, tables, strict=True)]
    one_edge = layout.with_middle(layout.values, (1,) * len(layout.update_axes))
    return jnp.where(apply_mode(indices, layout.sizes, indexing)[1], rows, apply(missing, one_edge))


def _applied(
    body: Body, layout: Layout, shared: Sequence[Any], rows: Sequence[Any], shape: Any
) -> jax.Array:
    """The body on arrays of another `shape`, with the same lanes."""
    middle = (1,) * len(layout.middle(shape))
    shared = [x.reshape(layout.with_middle(x.shape, middle)) if x.ndim else x for x in shared]
    return body.apply(*(jnp.broadcast_to(x, shape) for x in (*rows, *shared)))[0]
