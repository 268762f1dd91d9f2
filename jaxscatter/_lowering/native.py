"""The canonical form as calls to the CPU kernels. Arguments arrive as `origins` found them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jaxscatter._cpu import schedule
from jaxscatter._cpu.formats import RESULT
from jaxscatter._cpu.nests import Buffer, Plan
from jaxscatter._dtypes import arithmetic_dtype, default_fill, is_inexact, widen
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._positions import mark_lost
from jaxscatter._reductions import UPDATE, Reduction
from jaxscatter._terms import Sided, Term, identity


@dataclasses.dataclass(frozen=True)
class Body:
    """What a kernel does to one element. `dtypes` are the arguments' before any were narrowed."""

    term: Term
    dtypes: tuple[np.dtype, ...]
    reduction: Reduction = UPDATE

    def __call__(self, old: jax.Array, *arguments: jax.Array) -> jax.Array:
        if self.term is identity:  # a move, which keeps every bit
            (new,) = arguments
        else:
            wide = map(arithmetic_dtype, self.dtypes)
            new = self.term(*map(jax.lax.convert_element_type, arguments, wide))
        if self.reduction is not UPDATE:
            new = self.reduction.combine(widen(old), new.astype(arithmetic_dtype(old.dtype)))
        return new.astype(old.dtype)

    def without_unused(self, arguments: Sided) -> Sided:
        """Puts a scalar in place of each argument that the term ignores, as derivatives do."""
        scalars = [jax.ShapeDtypeStruct((), arithmetic_dtype(dtype)) for dtype in self.dtypes]
        _, used = partial_eval.dce_jaxpr(jax.make_jaxpr(self.term)(*scalars).jaxpr, [True])
        return [
            (side, x if needed else jnp.zeros((1,) * x.ndim, x.dtype))
            for (side, x), needed in zip(arguments, used, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Where:
    """How a call is indexed. `indices` are the table's, and then the source's if there is one."""

    indices: Sequence[jax.Array]
    layout: Layout
    indexing: Indexing


def with_order_checked(run: Callable[[Where], Any], where: Where, dtype: np.dtype) -> Any:
    """Runs a scatter in ranges if its ids are promised to ascend, and do.

    Ranges would lose updates if sorted ids had since been masked. The check pays for itself only
    where long rows come from a source.
    """
    layout = where.layout
    if where.indexing.order != "promised" or not layout.source:
        return run(where)
    ranged = dataclasses.replace(where, indexing=where.indexing.replace(order="ascending"))
    long_rows = dtype.itemsize * math.prod(layout.values) >= schedule.LINE * layout.updates
    if not (long_rows and schedule.has_ranges(layout, ranged.indexing, dtype.itemsize)):
        return run(where)
    ids = where.indices[0].ravel()
    unsigned = ids.astype(f"u{ids.dtype.itemsize}")  # which puts negative padding last
    steps = tuple(x[:-1] <= x[1:] for x in (ids, unsigned))
    ascend = jax.lax.reduce(steps, (True, True), lambda a, b: (a[0] & b[0], a[1] & b[1]), [0])
    return jax.lax.cond(jnp.logical_or(*ascend), lambda: run(ranged), lambda: run(where))


def launch(plan: Plan, arguments: Sequence[jax.Array], aliases: dict[int, int]) -> list[jax.Array]:
    """Runs `plan`. `aliases` gives, for an argument's number, the result that starts as it."""
    from jaxscatter._cpu import linker  # imports LLVM

    kernels, words = plan.encode()
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in plan.results]
    call = jax.ffi.ffi_call(linker.target_name(kernels), results, input_output_aliases=aliases)
    return list(call(*arguments, words))


def gather(body: Body, arguments: Sided, where: Where, shape: Shape, fill: np.ndarray) -> jax.Array:
    arrays, call = _describe(body, [("values", fill.dtype, shape)], arguments, where, fill)
    return launch(schedule.plan_gather(call), arrays, {})[0]


def scatter(
    body: Body,
    start: jax.Array,
    arguments: Sided,
    where: Where,
    dtype: np.dtype,
    *,
    writable: bool = False,
    mark: bool = False,
) -> jax.Array:
    """Scatters into a table that starts as `start`, and in place if that is `writable`."""
    layout, merge = where.layout, body.reduction.merge
    copies = _copies(where, dtype) if merge else 1
    marks_survive = copies == 1 or is_inexact(dtype)
    fill = default_fill(dtype) if mark and marks_survive else None
    if copies == 1 or merge is None:
        return sweep(body, [(start, dtype)], arguments, where, writable=writable, fill=fill)[0]

    arrays, call = _describe(body, [("table", dtype, layout.table)], arguments, where, fill)
    neutral = body.reduction.identity(dtype)
    if body.reduction.sums and is_inexact(dtype):
        neutral = -neutral  # adding 0.0 would change an untouched -0.0
    empty = _copy(
        jnp.full((1,) * (1 + start.ndim), neutral), (copies, *layout.table), dtype, arrays
    )
    (stacked,) = launch(schedule.plan_copies(call, copies), [*arrays, empty], {len(arrays): 0})
    table = reduce(merge, jnp.unstack(stacked), jnp.broadcast_to(start.astype(dtype), layout.table))
    if mark and not marks_survive:
        layout = dataclasses.replace(layout, indices=arrays[-1].shape[:-1])
        table = mark_lost(table, arrays[-1], layout, where.indexing)
    return table


def _copies(where: Where, dtype: np.dtype) -> int:
    """How many copies of the table a reduction that can merge them would use."""
    if where.indexing.unique or schedule.has_ranges(where.layout, where.indexing, dtype.itemsize):
        return 1
    return schedule.table_copies(where.layout, dtype.itemsize)


def sweep(
    step: Callable[..., Any],
    tables: Sequence[tuple[jax.Array, np.dtype]],
    arguments: Sided,
    where: Where,
    *,
    records: Sequence[Any] = (),
    reverse: bool = False,
    writable: bool = False,
    fill: np.ndarray | None = None,
) -> list[jax.Array]:
    """Visits each position's values in order, and returns the tables and then the records.

    Args:
      step: takes elements of the tables, the records and the arguments, and returns new elements
        of the first two.
      tables: what each starts as, and its dtype.
      records: arrays with an element for each value. Each is updated in place, or given as a dtype
        if it is new. A new one holds anything at all where an index is out of range.
      fill: the mark for a lane of the first table that loses an update.
    """
    layout = where.layout
    outputs: list[tuple[Side, np.dtype, Shape]] = [("table", x, layout.table) for _, x in tables]
    outputs += [("values", jnp.result_type(record), layout.values) for record in records]
    arrays, call = _describe(step, outputs, arguments, where, fill)
    call, aliases = dataclasses.replace(call, reverse=reverse), {}

    for number, record in enumerate(records, len(tables)):
        if not isinstance(record, np.dtype):
            aliases[len(arrays)] = number
            arrays.append(record)

    starts = [_regular(start, layout) for start, _ in tables]
    old = [] if writable else [_buffer(n, start) for n, start in enumerate(starts, len(arrays))]
    plan, loads_starts = schedule.plan_scatter(call, old)
    if not loads_starts:
        aliases |= {len(arrays) + number: number for number in range(len(starts))}
        if not writable:
            for number, (_, dtype) in enumerate(tables):
                starts[number] = _copy(
                    starts[number], layout.table, dtype, arrays + starts[:number]
                )
    return launch(plan, [*arrays, *starts], aliases)


def _copy(
    source: jax.Array, shape: tuple[int, ...], dtype: np.dtype, after: Sequence[jax.Array]
) -> jax.Array:
    """A kernel makes a large array faster than XLA does, since it asks for huge pages.

    It takes the arrays `after` as well. Otherwise XLA would run it long before its result is used,
    or share one result between two scatters and copy that.
    """
    if math.prod(shape) * dtype.itemsize <= schedule.CACHED_BYTES:
        return jnp.broadcast_to(source.astype(dtype), shape)
    return launch(schedule.plan_copy(_buffer(0, source), shape, dtype), [source, *after], {})[0]


def _buffer(number: int, array: jax.Array) -> Buffer:
    return Buffer(number, array.dtype, array.shape)


def _regular(table: jax.Array, layout: Layout) -> jax.Array:
    """Undoes a broadcast along only some of the indexed axes, which no one stride describes."""
    if math.prod(layout.middle(table.shape)) == 1:
        return table
    return jnp.broadcast_to(table, layout.with_middle(table.shape, layout.sizes))


def _describe(
    body: Callable[..., Any],
    outputs: Sequence[tuple[Side, np.dtype, Shape]],
    arguments: Sided,
    where: Where,
    fill: np.ndarray | None,
) -> tuple[list[jax.Array], schedule.Call]:
    layout, sides = where.layout, [side for side, _ in arguments]
    arrays = [_regular(x, layout) if side == "table" else x for side, x in arguments]
    arrays += [jnp.broadcast_to(x, (*x.shape[:-1], len(layout.sizes))) for x in where.indices]
    buffers = [_buffer(number, x) for number, x in enumerate(arrays)]
    results = [
        (side, Buffer(RESULT - n, dtype, shape)) for n, (side, dtype, shape) in enumerate(outputs)
    ]
    inputs, indices = list(zip(sides, buffers, strict=False)), buffers[len(sides) :]
    return arrays, schedule.Call(layout, where.indexing, body, results, inputs, indices, fill)
