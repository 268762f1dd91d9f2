"""Splits a scatter or gather into tasks.

Every element of the result has one owner, which applies its updates in row-major order, so there
are no atomics and the thread count cannot change a bit. Work is divided by the first that applies:

1. Lanes. If the index varies along the last axis, a task copies its columns to a contiguous tile,
   because a strided table would use only a few sets of the cache.
2. Copies of the table, each taking a share of the updates. This changes rounding, so their number
   depends on shapes alone.
3. Positions. Each task reads all the indices, and only the updates that land on its share.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxscatter._cpu.formats import RESULT, TILE
from jaxscatter._cpu.nests import Addressing, Axis, Buffer, Nest, Plan, coalesce
from jaxscatter._layout import Indexing, Layout, Side

TASK_BYTES = 128 << 10  # small enough that a task's table stays in the cache while it is updated
CACHED_BYTES = 512 << 10  # a table up to this size needs no prefetching and no tiles
SHARED_CACHE_BYTES = 16 << 20
SMALLEST_TILED_BYTES = 48 << 10
TILE_BYTES = 512 << 10
LARGEST_TILE_BYTES = 2 << 20
LARGEST_COPY_BYTES = 8 << 20
UPDATES_PER_COPY = 8  # for each position, which bounds the cost of clearing and merging the copies
MOST_COPIES = 16
ROW_BLOCK_BYTES = 8 << 10
OWNED_BLOCK_BYTES = 8 << 10  # longer blocks suit sorted indices, and shorter ones skewed indices
LINE = 64
_BATCHES_PER_THREAD = 16


def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Convert:
    """The body of a copy."""

    def __call__(self, old: jax.Array, new: jax.Array) -> jax.Array:
        return new.astype(old.dtype)


@dataclasses.dataclass(frozen=True)
class Call:
    """A scatter or gather on buffers. A table is broadcast along all its indexed axes or none."""

    layout: Layout
    indexing: Indexing
    body: Callable[..., jax.Array]
    dtype: np.dtype
    inputs: Sequence[tuple[Side, Buffer]]
    indices: Buffer
    fill: np.ndarray | None


def plan_copy(source: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> Plan:
    """Broadcasts and converts `source` into a new array."""
    result = Buffer(RESULT, dtype, shape)
    buffers = [result, source]
    axes = [Axis(size, {x: x.step(axis) for x in buffers}) for axis, size in enumerate(shape)]
    axes = coalesce(axes, buffers)
    tasks = _Tasks()
    tasks.split(axes, result.nbytes // TASK_BYTES)
    return tasks.plan(result, [Nest(Convert(), buffers, axes)])


def plan_gather(call: Call) -> Plan:
    result = Buffer(RESULT, call.dtype, call.layout.values)
    space = _Space(call, ("values", result))
    tasks = _Tasks()
    (table, *other_tables) = space.tables
    if not other_tables and (tile := space.make_tile(table, tasks)):
        visited = [tile if buffer is table else buffer for buffer in space.buffers]
        visit = space.visit(visited, fill=call.fill, prefetch=space.runs_to_prefetch(visited))
        return tasks.plan(result, [space.copy(tile, table, table), visit], tile)

    tasks.split(space.outer + space.updates + space.inner, space.value_bytes // TASK_BYTES)
    return tasks.plan(result, [space.visit(space.buffers, fill=call.fill, **space.prefetching())])


def table_copies(layout: Layout, itemsize: int) -> int:
    """How many copies of the table share the updates, if the reduction can merge them."""
    outer_lanes = math.prod(layout.values[: layout.outer])
    lane_bytes = itemsize * math.prod(layout.table[layout.outer :])
    affordable = layout.updates // (UPDATES_PER_COPY * layout.positions)
    if lane_bytes >= 4 * LINE * layout.positions:  # long rows are applied as fast as they merge
        affordable = max(affordable // 4, min(affordable, 2))
    limit = min(
        MOST_COPIES // outer_lanes,
        affordable,
        max(layout.middle(layout.values), default=1),
        itemsize * math.prod(layout.values) // TASK_BYTES,
    )
    return 1 if limit < 2 or lane_bytes > LARGEST_COPY_BYTES else 1 << (limit.bit_length() - 1)


def plan_scatter(call: Call, copies: int, start: Buffer | None) -> tuple[Plan, bool]:
    """Plans a scatter into `copies` stacked tables.

    Args:
      start: the table's old contents, unless the result holds them already.

    Returns:
      The plan, and whether it loads `start`. If not, the result must hold the old contents.
    """
    layout = call.layout
    table = Buffer(RESULT, call.dtype, layout.table)
    result = table if copies == 1 else Buffer(RESULT, call.dtype, (copies, *layout.table))
    if copies > 1 or not layout.covers_table:
        start = None
    space = _Space(call, ("table", table), start)
    tasks = _Tasks()

    def visits(buffers: Sequence[Buffer], **options: object) -> list[Nest]:
        marks = [] if call.fill is None else [space.mark(buffers[0])]
        return [space.visit(buffers, **options), *marks]

    if copies == 1 and space.tables == [table] and (tile := space.make_tile(table, tasks)):
        visited = [tile, *space.buffers[1:]]
        load, store = (
            space.copy(tile, start or table, start or table),
            space.copy(table, tile, table),
        )
        nests = [load, *visits(visited, prefetch=space.runs_to_prefetch(visited)), store]
        return tasks.plan(result, nests, tile), start is not None

    work = (space.value_bytes + (table.nbytes if start else 0)) // TASK_BYTES
    tasks.split(space.outer, work)
    options = space.prefetching()
    if copies > 1:
        longest = max(space.updates, key=lambda axis: axis.size)
        tasks.cut(longest, -(-longest.size // copies))
        longest.jumps[table] = table.nbytes
    else:
        granule = ROW_BLOCK_BYTES if space.has_rows else 2 * LINE
        granules = [-(-granule // axis.step(table)) for axis in space.inner]
        tasks.split(space.inner, min(work, thread_count()), granules)
        owners = min(work, thread_count()) // tasks.count
        if owners > 1 and (space.row_bytes >= LINE or space.table_bytes > CACHED_BYTES):
            tasks.share(owners)
            start, options = None, space.owning(owners)
    loads = [space.copy(table, start)] if start else []
    return tasks.plan(result, [*loads, *visits(space.buffers, **options)]), start is not None


class _Tasks:
    """Numbers the tasks, so that neighbours differ in the axis that was cut last."""

    def __init__(self) -> None:
        self.count = 1
        self._axes: list[Axis] = []

    def share(self, ways: int) -> None:
        self.count *= ways
        for axis in self._axes:
            axis.divisor *= ways

    def cut(self, axis: Axis, block: int) -> None:
        axis.block = min(block, axis.size)
        self.share(axis.blocks)
        self._axes.append(axis)

    def split(self, axes: Sequence[Axis], wanted: int, granules: Sequence[int] = ()) -> None:
        """Cuts the outermost axes until there are about `wanted` tasks."""
        for axis, granule in zip(axes, granules or [1] * len(axes), strict=True):
            ways = -(-wanted // self.count)
            if ways > 1:
                self.cut(axis, -(-axis.size // (ways * granule)) * granule)

    def plan(self, result: Buffer, nests: Sequence[Nest], tile: Buffer | None = None) -> Plan:
        # Long batches keep two threads from faulting in the same huge page.
        grain = max(1, self.count // (_BATCHES_PER_THREAD * thread_count()))
        return Plan(result, nests, self.count, grain, tile.nbytes if tile else 0)


class _Space:
    """The axes of a call, with the steps of every buffer along them."""

    def __init__(self, call: Call, output: tuple[Side, Buffer], start: Buffer | None = None):
        layout, sided = call.layout, [output, *call.inputs]
        self.call = call
        self.buffers = [buffer for _, buffer in sided]
        self.tables = [buffer for side, buffer in sided if side == "table"]
        tables = self.tables + ([start] if start else [])
        streams = [buffer for side, buffer in sided if side == "values"]

        def axes(numbers: range, buffers: Sequence[Buffer]) -> list[Axis]:
            each = []
            for number in numbers:
                steps = {buffer: buffer.step(number) for buffer in buffers}
                steps[call.indices] = call.indices.step(number % len(layout.values))
                each.append(Axis(layout.values[number], steps))
            return coalesce(each, [*buffers, call.indices])

        self.outer = axes(range(layout.outer), tables + streams)
        self.updates = axes(layout.update_axes, streams)
        self.inner = axes(range(-layout.inner, 0), tables + streams)
        steps = {}
        for table in tables:
            trailing = math.prod(table.shape[len(table.shape) - layout.inner :])
            varies = math.prod(layout.middle(table.shape)) > 1
            steps[table] = table.dtype.itemsize * trailing * varies
        self.position = Axis(layout.positions, steps)

        self.has_rows = bool(self.inner) and self.inner[-1].is_row(self.buffers, call.indices)
        itemsize = self.tables[0].dtype.itemsize
        self.row_bytes = itemsize * (self.inner[-1].size if self.has_rows else 1)
        self.table_bytes = layout.positions * sum(steps[table] for table in self.tables)
        self.value_bytes = max(4, itemsize) * math.prod(layout.values)

    def visit(self, buffers: Sequence[Buffer], **options: object) -> Nest:
        call, axes = self.call, self.outer + self.updates + self.inner
        if "owners" in options:
            # The queue of owned values needs a long innermost loop.
            lanes = self.inner[: len(self.inner) - self.has_rows]
            axes = self.outer + lanes + self.updates + self.inner[len(lanes) :]
        addressing = Addressing(call.indices, call.indexing, call.layout.sizes, self.position)
        return Nest(call.body, buffers, axes, addressing, **options)  # type: ignore[arg-type]

    def mark(self, table: Buffer) -> Nest:
        return dataclasses.replace(self.visit([table], fill=self.call.fill), body=None)

    def copy(self, target: Buffer, source: Buffer, strided: Buffer | None = None) -> Nest:
        """Copies a task's lanes of a table. The hardware does not prefetch a `strided` side."""
        axes = [*self.outer, self.position, *self.inner]
        if strided is None:
            return Nest(Convert(), [target, source], axes)
        return Nest(Convert(), [target, source], axes, lookahead=8, prefetch={strided: "row"})

    def make_tile(self, table: Buffer, tasks: _Tasks) -> Buffer | None:
        """Gives each task a few columns in a tile, if that pays for copying them."""
        layout, itemsize = self.call.layout, table.dtype.itemsize
        if not self.inner or self.has_rows or self.inner[-1].step(table) != itemsize:
            return None
        columns, line = self.inner[-1], max(1, LINE // itemsize)
        column_bytes = layout.positions * itemsize * line
        lines = max(TILE_BYTES // column_bytes, min(4, LARGEST_TILE_BYTES // column_bytes), 1)
        width = min(columns.size, lines * line)
        lines = -(-width // line)
        pitch = (lines + (lines % 8 == 0)) * line  # or a column would share a few cache sets
        tile = Buffer(TILE, table.dtype, (layout.positions, pitch))
        if (
            self.table_bytes <= SMALLEST_TILED_BYTES
            or columns.size < 2 * line
            or tile.nbytes > LARGEST_TILE_BYTES
            or layout.updates * 4 < layout.positions
        ):
            return None
        for axis in self.outer + self.inner[:-1]:
            tasks.cut(axis, 1)
        tasks.cut(columns, width)
        self.position.steps[tile] = pitch * itemsize
        columns.steps[tile], columns.jumps[tile] = itemsize, 0
        return tile

    def runs_to_prefetch(self, buffers: Sequence[Buffer]) -> dict[Buffer, str]:
        return {x: "run" for x in (*buffers, self.call.indices) if x not in self.position.steps}

    def prefetching(self) -> dict[str, object]:
        # Out of order, the processor overlaps enough narrow reads to hide the shared cache's delay.
        # Longer index tuples leave room for fewer of them.
        shared = SHARED_CACHE_BYTES // len(self.call.layout.sizes)
        near = shared if self.row_bytes < LINE else CACHED_BYTES
        if self.table_bytes <= near:
            if self._reads_whole_lanes:
                return {"prefetch": {x: "run" for x in self.tables if x.source != RESULT}}
            return {}
        return {"lookahead": self._lookahead, "prefetch": dict.fromkeys(self.tables, "row")}

    def owning(self, owners: int) -> dict[str, object]:
        position_bytes = max(1, self.position.step(self.tables[0]))
        streamed = self.row_bytes < LINE  # then the hardware sees the values as a stream
        moving = [x for x in self.buffers if any(axis.step(x) for axis in self.updates)]
        return {
            "owners": owners,
            "owner_shift": ((OWNED_BLOCK_BYTES - 1) // position_bytes).bit_length(),
            "lookahead": self._lookahead,
            "prefetch": dict.fromkeys(self.tables + ([] if streamed else moving), "row"),
        }

    @property
    def _reads_whole_lanes(self) -> bool:
        """Whether each lane is a short table of its own, read in an order that hides a stream."""
        layout = self.call.layout
        short = 8 * LINE <= self.table_bytes <= CACHED_BYTES and len(layout.sizes) == 1
        dense = 4 * layout.updates >= layout.positions
        return short and dense and bool(self.outer) and len(self.updates) == 1 and not self.inner

    @property
    def _lookahead(self) -> int:
        return 128 if self.row_bytes < LINE else 32 if self.row_bytes <= 4 * LINE else 8
