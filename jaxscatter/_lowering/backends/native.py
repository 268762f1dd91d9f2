"""The canonical form as calls to the CPU kernels. Arguments arrive as `origins` found them.

If the indexing has a check, a call's last result is its *report*: 0 if all indices were in range.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._cpu import schedule
from jaxscatter._cpu.formats import RESULT
from jaxscatter._cpu.nests import Buffer, Plan
from jaxscatter._dtypes import arithmetic_dtype, position_dtype, widen
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._lowering.scatters import is_long_sum
from jaxscatter._positions import ascend, keep
from jaxscatter._primitives.edges import DIRECT, TABLE, Argument
from jaxscatter._program import Body
from jaxscatter._reductions import ADD, UPDATE, Reduction, neutral
from jaxscatter._samples import partial_sums_shape

Arguments = Sequence[Argument]
Output = tuple[int | None, np.dtype, Shape]


def evaluate(term: Body, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """On elements in the dtypes that they are stored in."""
    return term.apply(*(x.astype(row.dtype) for x, row in zip(arguments, term.inputs, strict=True)))


@dataclasses.dataclass(frozen=True)
class Step:
    """What a kernel does to one element. With no `term` it moves one, and keeps every bit."""

    term: Body | None = None
    reduction: Reduction = UPDATE

    def __call__(self, old: jax.Array, *arguments: jax.Array) -> jax.Array:
        (new,) = arguments if self.term is None else evaluate(self.term, arguments)
        if self.reduction is not UPDATE:
            new = self.reduction.combine(widen(old), new.astype(arithmetic_dtype(old.dtype)))
        return new.astype(old.dtype)


@dataclasses.dataclass(frozen=True)
class Where:
    """How a call is indexed.

    Attributes:
      layout, indexing: those of the first of the `indices`, which any table is written through.
      further: the length that each of the others addresses.
    """

    indices: Sequence[jax.Array]
    layout: Layout
    indexing: Indexing
    further: tuple[int, ...] = ()


def with_order_checked(run: Callable[[Where], Any], where: Where, dtype: np.dtype) -> Any:
    """Runs a scatter in ranges if its ids are promised to ascend, and do.

    Otherwise ranges would lose updates, and leave parts of the table unwritten.
    """
    layout = where.layout
    ranged = dataclasses.replace(where, indexing=where.indexing.replace(order="ascending"))
    # On short rows the check costs more than ranges save.
    long_rows = dtype.itemsize * math.prod(layout.values) >= schedule.LINE * layout.updates
    pays = long_rows and schedule.has_ranges(layout, ranged.indexing, dtype.itemsize)
    if where.indexing.order != "promised" or not pays:
        return run(where)
    in_order = ascend(where.indices[0].ravel(), *layout.sizes)
    return jax.lax.cond(in_order, lambda: run(ranged), lambda: run(where))


def launch(plan: Plan, arguments: Sequence[jax.Array], aliases: dict[int, int]) -> list[jax.Array]:
    """Runs `plan`. `aliases` gives, for an argument's number, the result that starts as it."""
    from jaxscatter._cpu import linker  # imports LLVM

    kernels, words = plan.encode()
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in plan.results]
    call = jax.ffi.ffi_call(linker.target_name(kernels), results, input_output_aliases=aliases)
    # A kernel sees only bytes, and XLA sometimes copies an array to add an axis of size 1.
    arrays = (x if n in aliases else x.squeeze() for n, x in enumerate(arguments))
    return list(call(*arrays, words))


def _reporting(plan: Plan, where: Where) -> Plan:
    return plan.with_report() if where.indexing.check else plan


def gather(
    step: Step, arguments: Arguments, where: Where, shape: Shape, fill: np.ndarray
) -> list[jax.Array]:
    arrays, call = _describe(step, [(DIRECT, fill.dtype, shape)], arguments, where)
    plan = schedule.plan_gather(dataclasses.replace(call, fill=fill))
    if where.further:  # XLA would copy the gradient of weights to move an axis of size 1
        flat = dataclasses.replace(plan.results[0], shape=(math.prod(shape),))
        plan = dataclasses.replace(plan, results=[flat])
    values, *report = launch(_reporting(plan, where), arrays, {})
    return [values.reshape(shape), *report]


def scatter(
    step: Step,
    start: jax.Array,
    arguments: Arguments,
    where: Where,
    dtype: np.dtype,
    *,
    writable: bool = False,
) -> list[jax.Array]:
    """Scatters into a table that starts as `start`, and in place if that is `writable`."""
    layout, indexing = where.layout, where.indexing
    spills = is_long_sum(layout, indexing, step.reduction, dtype)

    def run(where: Where) -> list[jax.Array]:
        if step.reduction.merge and (copies := _copies(where, dtype)) > 1:
            table, *others = _in_copies(step, start, arguments, where, dtype, copies, spills)
        else:
            tables = [(start, dtype)]
            table, *others = sweep(step, tables, arguments, where, writable=writable, spills=spills)
        if spills:
            table = _with_spills_added(table, others.pop(0), others.pop(0), where)
        return [table, *others]

    return run(where) if writable else with_order_checked(run, where, dtype)


def _with_spills_added(
    table: jax.Array, sums: jax.Array, positions: jax.Array, where: Where
) -> jax.Array:
    layout, indices = where.layout, positions[..., None]
    if len(layout.sizes) > 1:
        indices = keep(positions >= 0, jnp.stack(jnp.unravel_index(positions, layout.sizes), -1))
    indexing = where.indexing.resolved()
    where = Where([indices], Layout.of(indexing, table.shape, sums.shape, indices.shape), indexing)
    step = Step(reduction=ADD)
    return scatter(step, table, [(DIRECT, sums)], where, table.dtype, writable=True)[0]


def _in_copies(
    step: Step,
    start: jax.Array,
    arguments: Arguments,
    where: Where,
    dtype: np.dtype,
    copies: int,
    spills: bool,
) -> list[jax.Array]:
    reduction, shape = step.reduction, where.layout.table
    arrays, call = _describe(step, [(TABLE, dtype, shape)], arguments, where, spills)
    empty = fresh_copy(
        jnp.full((1,) * (1 + start.ndim), neutral(reduction, dtype)),
        (copies, *shape),
        dtype,
        arrays,
    )
    plan = _reporting(schedule.plan_copies(call, copies), where)
    stacked, *others = launch(plan, *_with_no_spill_noted(call, [*arrays, empty], {len(arrays): 0}))
    old = jnp.broadcast_to(start.astype(dtype), shape)
    return [reduce(reduction.join, jnp.unstack(stacked), old), *others]


def _copies(where: Where, dtype: np.dtype) -> int:
    """How many copies of the table a reduction that can merge them would use."""
    if where.indexing.unique or schedule.has_ranges(where.layout, where.indexing, dtype.itemsize):
        return 1
    return schedule.table_copies(where.layout, dtype.itemsize)


def sweep(
    step: Callable[..., Any],
    tables: Sequence[tuple[jax.Array, np.dtype]],
    arguments: Arguments,
    where: Where,
    *,
    records: Sequence[Any] = (),
    reverse: bool = False,
    writable: bool = False,
    spills: bool = False,
) -> list[jax.Array]:
    """Visits each position's values in order, and returns the tables and then the records.

    Args:
      step: takes elements of the tables, the records and the arguments, and returns new elements
        of the first two.
      tables: what each starts as, and its dtype.
      records: arrays with an element for each value. Each is updated in place, or given as a dtype
        if it is new. A new one holds anything at all where an index is out of range.
      spills: whether the first table is a long sum, whose partial sums and their positions are
        two more results.
    """
    layout = where.layout
    outputs: list[Output] = [(TABLE, x, layout.table) for _, x in tables]
    outputs += [(DIRECT, jnp.result_type(record), layout.values) for record in records]
    arrays, call = _describe(step, outputs, arguments, where, spills)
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
                starts[number] = fresh_copy(
                    starts[number], layout.table, dtype, arrays + starts[:number]
                )
    return launch(_reporting(plan, where), *_with_no_spill_noted(call, [*arrays, *starts], aliases))


def _with_no_spill_noted(
    call: schedule.Call, arrays: list[jax.Array], aliases: dict[int, int]
) -> tuple[list[jax.Array], dict[int, int]]:
    """A sample that is dropped is never visited, so the spills' positions must start as -1."""
    if not call.spills:
        return arrays, aliases
    positions = call.spills[1]
    none = jnp.full(positions.shape, -1, positions.dtype)
    return [*arrays, none], aliases | {len(arrays): RESULT - positions.source}


def fresh_copy(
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
    step: Callable[..., Any],
    outputs: Sequence[Output],
    arguments: Arguments,
    where: Where,
    spills: bool = False,
) -> tuple[list[jax.Array], schedule.Call]:
    layout, through = where.layout, [index for index, _ in arguments]
    arrays = [_regular(x, layout) if index == TABLE else x for index, x in arguments]
    arrays += [jnp.broadcast_to(x, (*x.shape[:-1], len(layout.sizes))) for x in where.indices]
    buffers = [_buffer(number, x) for number, x in enumerate(arrays)]
    results = [
        (index, Buffer(RESULT - n, dtype, shape)) for n, (index, dtype, shape) in enumerate(outputs)
    ]
    inputs, indices = list(zip(through, buffers, strict=False)), buffers[len(through) :]
    call = schedule.Call(layout, where.indexing, step, results, inputs, indices, where.further)
    if spills:
        dtype, shape = results[0][1].dtype, partial_sums_shape(layout)
        sums = Buffer(RESULT - len(results), dtype, shape)
        shape = layout.with_middle(indices[0].shape[:-1], layout.middle(shape))
        positions = Buffer(sums.source - 1, position_dtype(layout.positions), shape)
        call = dataclasses.replace(call, spills=[sums, positions], fill=neutral(ADD, dtype))
    return arrays, call
