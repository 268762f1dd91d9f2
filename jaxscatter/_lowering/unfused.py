"""The `fused` primitive as gathers, a term and a scatter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import decode_fill, widen
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._lowering import ordered
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._positions import apply_mode
from jaxscatter._primitives import gather, scatter
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.shapes import split
from jaxscatter._reductions import Reduction
from jaxscatter._terms import Term


def compose(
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
    """`wide` is the dtype to reduce in."""
    indices = dict(zip(("table", "source"), arrays[len(sides) :], strict=False))
    values = _evaluate(term, arrays, sides, indexing, layout.values)
    if reduction is None and shape != layout.values:
        values = values.sum(-1, values.dtype, keepdims=True)
    values = values.astype(wide)
    if reduction is None:
        for side, own in indices.items():
            _, in_range = apply_mode(own, layout.middle(getattr(layout, side)), indexing)
            values = jnp.where(in_range, values, decode_fill(fill, dtype))
        return values
    neutral = reduction.identity(wide)
    values = _where_readable(values, arrays[-1], layout, indexing, neutral)
    table = scatter(full(shape, neutral), values, indices["table"], indexing, reduction)
    return table.astype(dtype)


def in_fixed_order(
    call: Scatter, *arrays: jax.Array, term: Term, sides: tuple[Side, ...], **_: Any
) -> jax.Array:
    """A sum whose terms are evaluated where they are added, and so are never stored."""
    layout, zero = call.layout, np.zeros((), call.accumulator)

    def whole(x: jax.Array) -> jax.Array:
        return full(layout.with_middle(x.shape, layout.middle(layout.values)), x)

    def reader(ordinals: jax.Array) -> jax.Array:
        sided, indices = split(arrays, sides)
        picked = [ordered.read(call, whole(x), ordinals) if s == "values" else x for s, x in sided]
        for own in indices:
            columns = [ordered.read(call, whole(x), ordinals) for x in jnp.unstack(own, axis=-1)]
            picked.append(jnp.stack(columns, -1))
        shape = layout.with_middle(layout.values, layout.middle(ordinals.shape))
        values = _evaluate(term, picked, sides, call.indexing, shape).astype(zero.dtype)
        values = _where_readable(values, picked[-1], layout, call.indexing, zero)
        return jnp.where(ordinals >= 0, values, zero)

    return ordered.add(call, full(layout.table, zero), reader, arrays[len(sides)]).astype(
        call.dtype
    )


def _evaluate(
    term: Term, arrays: Any, sides: tuple[Side, ...], indexing: Indexing, shape: Shape
) -> jax.Array:
    sided, all_indices = split(arrays, sides)
    indices = dict(zip(("table", "source"), all_indices, strict=False))
    plain = indexing.without_promises()
    read = [x if side == "values" else gather(x, indices[side], plain, shape) for side, x in sided]
    return full(shape, term(*jnp.broadcast_arrays(*(full(shape, widen(x)) for x in read))))


def _where_readable(
    values: jax.Array, sources: jax.Array, layout: Layout, indexing: Indexing, otherwise: Any
) -> jax.Array:
    if not layout.source:
        return values
    _, in_range = apply_mode(sources, layout.middle(layout.source), indexing)
    return jnp.where(in_range, values, otherwise)
