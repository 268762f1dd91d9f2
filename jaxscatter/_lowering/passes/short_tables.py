"""Gathers and scatters within a row, as comparisons of the index with each position.

A generated loop has no other way to do them, and for a short row this is the fastest.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxscatter import _jaxprs
from jaxscatter._dtypes import decode_fill, is_narrow_float
from jaxscatter._jaxprs import aval_of
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._meshes import NO_MESH
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._program import Body, Program
from jaxscatter._reductions import ADD, MAX, MIN, Reduction, neutral

_LONGEST = 64
_REDUCE = {ADD: lax.reduce_sum, MIN: lax.reduce_min, MAX: lax.reduce_max}


def with_selects(program: Program) -> Program:
    jaxpr = program.body.flat.jaxpr
    if not any(map(_layout, jaxpr.eqns)):
        return program
    return program.replace(body=Body(_jaxprs.expanded(jaxpr, _expansion)[0]))


def _layout(step: JaxprEqn) -> Layout | None:
    """That of a call which this pass rewrites."""
    if step.primitive not in (gather_p, scatter_p):
        return None
    table, *updates, indices = map(aval_of, step.invars)
    values, indexing = (updates or [aval_of(step.outvars[0])])[0], step.params["indexing"]
    layout = Layout.of(indexing, table.shape, values.shape, indices.shape)
    is_short = len(layout.sizes) == 1 and layout.positions <= _LONGEST and layout.covers_table
    is_plain = table.dtype.kind in "iuf" and not is_narrow_float(table.dtype) and not indexing.check
    reduces = step.params.get("reduction", ADD) in _REDUCE
    return layout if is_short and is_plain and reduces and not layout.is_empty else None


def _expansion(step: JaxprEqn) -> Any:
    if step.primitive is not gather_p and step.primitive is not scatter_p:
        return _jaxprs.called(step) if _jaxprs.is_any_call(step) else None
    if (layout := _layout(step)) is None:
        return None
    if step.primitive is gather_p:
        function = partial(_gather, layout, step.params["indexing"], step.params["fill"])
    else:
        function = partial(_scatter, layout, step.params["indexing"], step.params["reduction"])
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(function)(*map(aval_of, step.invars))


def _pairs(layout: Layout) -> Shape:
    """The shape of the values, with an axis for the positions before those of the updates."""
    return layout.with_middle(layout.values, (*layout.sizes, *layout.middle(layout.values)))


def _matches(layout: Layout, indexing: Indexing, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether each value belongs to each position, and whether it belongs to any."""
    coordinates, in_range = apply_mode(indices, layout.sizes, indexing)
    own = jnp.broadcast_to(jnp.expand_dims(coordinates[..., 0], layout.outer), _pairs(layout))
    return own == lax.broadcasted_iota(own.dtype, own.shape, layout.outer), in_range


def _gather(
    layout: Layout, indexing: Indexing, fill: bytes | None, table: jax.Array, indices: jax.Array
) -> jax.Array:
    """Takes the largest of one element's bits and zeros, so that no bit changes."""
    matches, in_range = _matches(layout, indexing, indices)
    bits = lax.expand_dims(table.view(f"u{table.itemsize}"), [1 + n for n in layout.update_axes])
    found = lax.reduce_max(jnp.where(matches, bits, 0), [layout.outer]).view(table.dtype)
    return jnp.where(in_range, found, decode_fill(fill, table.dtype))


def _scatter(
    layout: Layout,
    indexing: Indexing,
    reduction: Reduction,
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
) -> jax.Array:
    matches, _ = _matches(layout, indexing, indices)
    own = jnp.where(
        matches, jnp.expand_dims(updates, layout.outer), neutral(reduction, table.dtype)
    )
    axes = [1 + n for n in layout.update_axes]
    return jnp.where(
        matches.any(axes), reduction.combine(table, _REDUCE[reduction](own, axes)), table
    )
