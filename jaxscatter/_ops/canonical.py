"""What all the scatters share, and what all the gathers share.

The part that needs concrete values runs first, and the rest under `jit`, so that an eager call is
one dispatch.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter import _primitives
from jaxscatter._dtypes import default_fill, has_nan, kind
from jaxscatter._layout import Indexing, Layout
from jaxscatter._meshes import indices_like, sharded_like
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops import values
from jaxscatter._ops.forms import Form
from jaxscatter._ops.options import Options, as_flag, parse_options, parse_reduction
from jaxscatter._ops.staging import staged
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import count
from jaxscatter._primitives.guards import Guard
from jaxscatter._reductions import ON_BOOL, REDUCTIONS, SUB, UPDATE, Reduction

ShapeRule = Callable[..., Form]


def scatter(
    name: str,
    shape_rule: ShapeRule,
    axes: tuple[Any, ...],
    data: Any,
    indices: Any,
    updates: Any,
    reduction: Any,
    include_self: bool,
    keywords: Any,
) -> jax.Array:
    row, include_self = (
        parse_reduction(name, reduction),
        as_flag(name, "include_self", include_self),
    )
    if row is SUB and not include_self:
        raise ValueError(
            f"{name}: reduction='sub' needs the old value to subtract from, so include_self must "
            "be True. For the negated sum, pass -updates with reduction='add'."
        )
    data, indices, form, options = _prepare(name, shape_rule, axes, data, indices, keywords)
    updates = values.as_dtype(name, "updates", updates, data.dtype)
    return _scatter(data, indices, updates, name, form, options, row.name, include_self)


def gather(
    name: str,
    shape_rule: ShapeRule,
    axes: tuple[Any, ...],
    data: Any,
    indices: Any,
    fill_value: Any,
    keywords: Any,
) -> jax.Array:
    data, indices, form, options = _prepare(name, shape_rule, axes, data, indices, keywords)
    fill = None if fill_value is None else values.as_fill(name, fill_value, data.dtype)
    if options.is_strict and has_nan(data.dtype):
        fill = None  # a bad index must not pass for data
    if isinstance(fill, np.ndarray) and fill.ndim == 0:
        return _gather(data, indices, None, name, form, options, fill.tobytes())
    return _gather(data, indices, fill, name, form, options, None)


def address(
    name: str, argument: str, indices: jax.Array, form: Form, options: Options
) -> tuple[jax.Array, Indexing]:
    """The canonical indices and how to apply them."""
    updates = math.prod(form.values[form.outer : len(form.values) - form.inner])
    index_checks.check_limits(name, form.sizes, updates)
    check = options.check(name, argument) if form.sizes else None
    indexing = options.indexing(form.outer, form.inner, check)
    indices = form.canonical_indices(indices)
    if check and not check.raises:
        index_checks.report_to_checkify(name, indices, form.sizes, indexing)
    return indices, indexing


def placed(result: jax.Array, options: Options) -> jax.Array:
    sharding = options.out_sharding
    return result if sharding is None else jax.sharding.reshard(result, sharding)


def reduction_for(
    name: str, row: Reduction, dtype: Any, offered: Iterable[Reduction] = REDUCTIONS.values()
) -> Reduction:
    """The row that computes `row` on `dtype`."""
    if kind(dtype) not in row.kinds:
        usable = ", ".join(repr(each.name) for each in offered if kind(dtype) in each.kinds)
        raise TypeError(
            f"{name}: the reduction '{row}' is not defined for data of dtype {dtype}, which allows "
            f"{usable or 'none'}. Cast data to another dtype first."
        )
    return ON_BOOL.get(row, row) if kind(dtype) == "bool" else row


def _prepare(
    name: str, shape_rule: ShapeRule, axes: tuple[Any, ...], data: Any, indices: Any, keywords: Any
) -> tuple[values.Array, values.Array, Form, Options]:
    options = parse_options(name, keywords)
    data, indices = values.as_data(name, data), index_checks.as_indices(name, "indices", indices)
    form = shape_rule(name, data.shape, indices.shape, *axes)
    indices, options = index_checks.prepare(name, "indices", indices, form, options)
    return data, indices, form, options


def _as_table(data: jax.Array, form: Form) -> jax.Array:
    """Tuples of no coordinates all name the one position of an added axis."""
    return data if form.sizes else lax.expand_dims(data, [form.outer])


def _with_key_axis(indices: jax.Array, indexing: Indexing) -> tuple[jax.Array, Indexing]:
    return lax.expand_dims(indices, [-2]), indexing.replace(inner=indexing.inner + 1)


@staged(3, 4, 5, 6, 7)
def _scatter(
    data: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    name: str,
    form: Form,
    options: Options,
    reduction: str,
    include_self: bool,
) -> jax.Array:
    row = reduction_for(name, REDUCTIONS[reduction], data.dtype)
    updates = values.broadcast(name, "updates", updates, form.values, data.dtype)
    indices, indexing = address(name, "indices", indices, form, options)

    def run(data: jax.Array, updates: jax.Array) -> jax.Array:
        table, keeps_old = _as_table(data, form), include_self or row is UPDATE
        if not keeps_old:
            layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
            table = Guard.of(indices, layout, indexing).argument("table", table)
            table = _reset(table, layout, indices, indexing.unchecked(), row)
        table = _primitives.scatter(table, updates, indices, indexing, row, include_self=keeps_old)
        return table.reshape(data.shape)

    if kind(data.dtype) == "key":
        indices, indexing = _with_key_axis(indices, indexing)
        result = values.on_key_data(run, data, updates)
    else:
        result = run(data, updates)
    return (
        placed(result, options)
        if options.out_sharding is not None
        else sharded_like(jax.typeof(data), result)
    )


def _reset(
    table: jax.Array, layout: Layout, indices: jax.Array, indexing: Indexing, row: Reduction
) -> jax.Array:
    """Puts the identity wherever an update lands, by a pass over the updates or over the table."""
    identity = row.identity(table.dtype)
    if layout.is_static and layout.updates <= layout.positions:
        return _primitives.scatter(table, full(layout.values, identity), indices, indexing, UPDATE)
    return jnp.where(count(indices, layout, indexing, table) > 0, identity, table)


@staged(3, 4, 5, 6)
def _gather(
    data: jax.Array,
    indices: jax.Array,
    fill: jax.Array | None,
    name: str,
    form: Form,
    options: Options,
    constant_fill: bytes | None,
) -> jax.Array:
    indices, indexing = address(name, "indices", indices, form, options)
    if fill is not None:
        fill = values.broadcast(name, "fill_value", fill, form.values, data.dtype)
    if options.out_sharding is not None:  # moving the indices is cheaper than moving the result
        indices = indices_like(jax.typeof(placed(full(form.values, False), options)), indices)

    def run(data: jax.Array, fill: jax.Array | None = None) -> jax.Array:
        shape = form.values + data.shape[rank:]
        usual = None if options.mode == "drop" else default_fill(data.dtype).tobytes()
        constant = (constant_fill or usual) if fill is None else None
        read = _primitives.gather(_as_table(data, form), indices, indexing, shape, constant)
        if fill is None or not form.sizes:
            return read
        return jnp.where(
            apply_mode(indices, form.sizes, indexing)[1], read, sharded_like(jax.typeof(read), fill)
        )

    rank, arrays = data.ndim, (data,) if fill is None else (data, fill)
    if kind(data.dtype) != "key":
        return placed(run(*arrays), options)
    indices, indexing = _with_key_axis(indices, indexing)
    return placed(values.on_key_data(run, *arrays), options)
