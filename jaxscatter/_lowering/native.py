"""The canonical form as calls to the CPU kernels. Arguments arrive as `origins` found them."""

import dataclasses
import math
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._cpu import schedule
from jaxscatter._cpu.nests import Buffer, Plan
from jaxscatter._dtypes import arithmetic_dtype, default_fill, is_inexact, widen
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._positions import mark_lost
from jaxscatter._reductions import UPDATE, Reduction
from jaxscatter._terms import Term


@dataclasses.dataclass(frozen=True)
class Body:
    """What a kernel does to one element. `dtypes` are the arguments' before any were narrowed."""

    term: Term | None
    dtypes: tuple[np.dtype, ...]
    reduction: Reduction = UPDATE

    def __call__(self, old: jax.Array, *arguments: jax.Array) -> jax.Array:
        if self.term is None:
            (new,) = arguments
        else:
            wide = map(arithmetic_dtype, self.dtypes)
            new = self.term(*map(jax.lax.convert_element_type, arguments, wide))
        if self.reduction is not UPDATE:
            new = self.reduction.combine(widen(old), new.astype(arithmetic_dtype(old.dtype)))
        return new.astype(old.dtype)


def launch(plan: Plan, arguments: Sequence[jax.Array], in_place: bool) -> jax.Array:
    """Runs `plan`. If `in_place`, the result starts as the last argument."""
    from jaxscatter._cpu import linker  # imports LLVM

    kernels, words = plan.encode()
    result = jax.ShapeDtypeStruct(plan.result.shape, plan.result.dtype)
    aliases = {len(arguments) - 1: 0} if in_place else {}
    call = jax.ffi.ffi_call(linker.target_name(kernels), result, input_output_aliases=aliases)
    return call(*arguments, words)


def gather(
    body: Body,
    arguments: Sequence[tuple[Side, jax.Array]],
    indices: jax.Array,
    layout: Layout,
    indexing: Indexing,
    fill: np.ndarray,
) -> jax.Array:
    arrays, call = _describe(body, arguments, indices, layout, indexing, fill.dtype, fill)
    return launch(schedule.plan_gather(call), arrays, in_place=False)


def scatter(
    body: Body,
    start: jax.Array,
    arguments: Sequence[tuple[Side, jax.Array]],
    indices: jax.Array,
    layout: Layout,
    indexing: Indexing,
    dtype: np.dtype,
    *,
    writable: bool = False,
    mark: bool = False,
) -> jax.Array:
    """Scatters into a table that starts as `start`, and in place if that is `writable`."""
    merge = body.reduction.merge
    copies = schedule.table_copies(layout, dtype.itemsize) if merge and not indexing.unique else 1
    marks_survive = copies == 1 or is_inexact(dtype)
    fill = default_fill(dtype) if mark and marks_survive else None
    arrays, call = _describe(body, arguments, indices, layout, indexing, dtype, fill)

    start = _regular(start, layout)
    old = None if writable else _buffer(len(arrays), start)
    plan, loads_start = schedule.plan_scatter(call, copies, old)
    if loads_start:
        return launch(plan, [*arrays, start], in_place=False)
    if copies == 1 or merge is None:
        table = start if writable else _copy(start, layout.table, dtype, arrays)
        return launch(plan, [*arrays, table], in_place=True)

    identity = body.reduction.identity(dtype)
    if body.reduction.sums and is_inexact(dtype):
        identity = -identity  # adding 0.0 would change an untouched -0.0
    empty = _copy(jnp.full((1,) * (1 + start.ndim), identity), plan.result.shape, dtype, arrays)
    partial_tables = jnp.unstack(launch(plan, [*arrays, empty], in_place=True))
    table = reduce(merge, partial_tables, jnp.broadcast_to(start.astype(dtype), layout.table))
    if mark and not marks_survive:
        layout = dataclasses.replace(layout, indices=indices.shape[:-1])
        table = mark_lost(table, arrays[-1], layout, indexing)
    return table


def _copy(
    source: jax.Array, shape: tuple[int, ...], dtype: np.dtype, after: Sequence[jax.Array]
) -> jax.Array:
    """A kernel makes a large array faster than XLA does, since it asks for huge pages.

    It takes the arrays `after` as well. Otherwise XLA would run it long before its result is used,
    or share one result between two scatters and copy that.
    """
    if math.prod(shape) * dtype.itemsize <= schedule.CACHED_BYTES:
        return jnp.broadcast_to(source.astype(dtype), shape)
    plan = schedule.plan_copy(_buffer(0, source), shape, dtype)
    return launch(plan, [source, *after], in_place=False)


def _buffer(number: int, array: jax.Array) -> Buffer:
    return Buffer(number, array.dtype, array.shape)


def _regular(table: jax.Array, layout: Layout) -> jax.Array:
    """Undoes a broadcast along only some of the indexed axes, which no one stride describes."""
    if math.prod(layout.middle(table.shape)) == 1:
        return table
    return jnp.broadcast_to(table, layout.with_middle(table.shape, layout.sizes))


def _describe(
    body: Body,
    arguments: Sequence[tuple[Side, jax.Array]],
    indices: jax.Array,
    layout: Layout,
    indexing: Indexing,
    dtype: np.dtype,
    fill: np.ndarray | None,
) -> tuple[list[jax.Array], schedule.Call]:
    arrays = [_regular(x, layout) if side == "table" else x for side, x in arguments]
    arrays.append(jnp.broadcast_to(indices, (*indices.shape[:-1], len(layout.sizes))))
    *buffers, index_buffer = (_buffer(number, x) for number, x in enumerate(arrays))
    inputs = [(side, buffer) for (side, _), buffer in zip(arguments, buffers, strict=True)]
    return arrays, schedule.Call(layout, indexing, body, dtype, inputs, index_buffer, fill)
