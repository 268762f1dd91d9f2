"""Splits a scatter or gather into tasks.

Every element of the result has one owner, which applies its updates in row-major order, so there
are no atomics and the thread count cannot change a bit. Work is divided by the first that applies:

1. Ranges. If the indices ascend, a task takes a stretch of the table and of the updates.
2. Lanes. If the index varies along the last axis, a task copies its columns to a contiguous tile,
   because a strided table would use only a few sets of the cache.
3. Copies of the table, each taking a share of the updates. This changes rounding, so their number
   depends on shapes alone.
4. Positions. Each task reads all the indices, and only the updates that land on its share.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxscatter._cpu.formats import BOUNDS, NOWHERE, RESULT, TILE
from jaxscatter._cpu.kernel import Prefetch
from jaxscatter._cpu.nests import Addressing, Axis, Buffer, Nest, Plan, coalesce, row_rank
from jaxscatter._layout import Indexing, Layout

TASK_BYTES = 128 << 10  # small enough that a task's table stays in the cache while it is updated
CACHED_BYTES = 512 << 10  # a table up to this size needs no prefetching and no tiles
SHARED_CACHE_BYTES = 16 << 20
UNCACHED_BYTES = 32 << 20  # a larger array is in no cache when it is next read
SMALLEST_TILED_BYTES = 48 << 10
TILE_BYTES = 512 << 10
LARGEST_TILE_BYTES = 2 << 20
LARGEST_COPY_BYTES = 8 << 20
UPDATES_PER_COPY = 8  # for each position, which bounds the cost of clearing and merging the copies
MOST_COPIES = 16
FEWEST_RANGED_POSITIONS = 1024  # a range cannot split a position, so fewer would not balance
ROW_BLOCK_BYTES = 8 << 10
OWNED_BLOCK_BYTES = 8 << 10  # longer blocks suit sorted indices, and shorter ones skewed indices
LINE = 64
_OWNERS_PER_LINE = 16  # with more, an owner would spend longer on others' indices than on its rows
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
    """A scatter or gather on buffers. A table is broadcast along all its indexed axes or none.

    Attributes:
      outputs, inputs: each with the number of the index that it is reached through, if it has one.
      indices: `layout` and `indexing` describe the first, which any table is written through.
      further: the length that each of the others addresses.
      fill: what a gather reads out of range, or what a row starts again from once it is spilled.
      spills: two more results, which get a sum's row and its position at each of `_samples`.
      reverse: whether the values are visited from last to first.
    """

    layout: Layout
    indexing: Indexing
    body: Callable[..., Any]
    outputs: Sequence[tuple[int | None, Buffer]]
    inputs: Sequence[tuple[int | None, Buffer]]
    indices: Sequence[Buffer]
    further: tuple[int, ...] = ()
    fill: np.ndarray | None = None
    spills: Sequence[Buffer] = ()
    reverse: bool = False

    @property
    def results(self) -> list[Buffer]:
        return [*(buffer for _, buffer in self.outputs), *self.spills]


def plan_copy(source: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> Plan:
    """Broadcasts and converts `source` into a new array."""
    result = Buffer(RESULT, dtype, shape)
    buffers = [result, source]
    axes = [Axis(size, {x: x.step(axis) for x in buffers}) for axis, size in enumerate(shape)]
    axes = coalesce(axes, buffers)
    tasks = _Tasks()
    granules = [LINE if axis is axes[-1] else 1 for axis in axes]
    tasks.split(axes, result.nbytes // TASK_BYTES, granules)
    nest = Nest(Convert(), buffers, axes, fills_memory=result.nbytes > UNCACHED_BYTES)
    return tasks.plan([result], [nest])


def plan_gather(call: Call) -> Plan:
    space, tasks = _Space(call), _Tasks()
    if tiles := space.make_tiles(tasks):
        loads = [space.copy(tile, table, table) for table, tile in tiles.items()]
        return tasks.plan(call.results, [*loads, space.visit_tiles(tiles)])

    whole = space.inner[: len(space.inner) - space.sums]
    tasks.split(space.outer + space.updates + whole, space.value_bytes // TASK_BYTES)
    is_large = call.results[0].nbytes > UNCACHED_BYTES
    return tasks.plan(call.results, [space.visit(fills_memory=is_large, **space.prefetching())])


def has_ranges(layout: Layout, indexing: Indexing, itemsize: int) -> bool:
    """Whether all lanes share one long list of ascending indices."""
    leading = layout.values[: len(layout.values) - layout.inner]
    return (
        indexing.order == "ascending"
        and len(layout.sizes) == 1
        and math.prod(layout.indices) == math.prod(leading) == layout.updates > 1
        and layout.updates in layout.middle(layout.indices)
        and layout.positions >= FEWEST_RANGED_POSITIONS
        and itemsize * math.prod(layout.values) >= 2 * TASK_BYTES
    )


def table_copies(layout: Layout, itemsize: int) -> int:
    """How many copies of the table share the updates, if the reduction can merge them."""
    outer_lanes = math.prod(layout.values[: layout.outer])
    lane_bytes = itemsize * math.prod(layout.table[layout.outer :])
    affordable = layout.updates // (UPDATES_PER_COPY * layout.positions)
    if lane_bytes >= 4 * LINE * layout.positions:  # long rows are applied as fast as they merge
        affordable = max(affordable // 4, min(affordable, 2))
    elif lane_bytes < LINE * layout.positions and layout.updates >= layout.positions:
        affordable = max(affordable, 2)  # on short rows, finding one's own updates costs more
    limit = min(
        MOST_COPIES // outer_lanes,
        affordable,
        max(layout.middle(layout.values), default=1),
        itemsize * math.prod(layout.values) // TASK_BYTES,
    )
    return 1 if limit < 2 or lane_bytes > LARGEST_COPY_BYTES else 1 << (limit.bit_length() - 1)


def plan_copies(call: Call, copies: int) -> Plan:
    """Plans a scatter into a result that holds `copies` stacked tables."""
    space, tasks, (table, *spills) = _Space(call), _Tasks(), call.results
    tasks.split(space.outer, space.value_bytes // TASK_BYTES)
    longest = max(space.updates, key=lambda axis: axis.size)
    tasks.cut(longest, -(-longest.size // copies))
    longest.jumps[table] = table.nbytes
    stacked = dataclasses.replace(table, shape=(copies, *table.shape))
    options = space.share_positions(tasks, space.value_bytes // TASK_BYTES) or space.prefetching()
    return tasks.plan([stacked, *spills], [space.visit(**options)])


def plan_scatter(call: Call, starts: Sequence[Buffer]) -> tuple[Plan, bool]:
    """Plans a scatter into tables, which are the first outputs.

    Args:
      starts: each table's old contents, or nothing if the results hold them already.

    Returns:
      The plan, and whether it loads `starts`. If not, the results must hold the old contents.
    """
    old = dict(zip(call.results, starts, strict=False)) if call.layout.covers_table else {}
    space, tasks, first = _Space(call, list(old.values())), _Tasks(), call.results[0]

    searches = []
    options: dict[str, Any]
    if not call.reverse and has_ranges(call.layout, call.indexing, first.dtype.itemsize):
        searches.append(space.make_ranges(tasks))
        long_runs = len(call.outputs) == 1 and call.layout.updates >= 4 * call.layout.positions
        options = space.prefetching(space.looked_up) | {"long_runs": long_runs}
    elif tiles := space.make_tiles(tasks):
        loads = [space.copy(tile, old.get(x, x), old.get(x, x)) for x, tile in tiles.items()]
        stores = [space.copy(x, tile, x) for x, tile in tiles.items() if x in call.results]
        nests = [*loads, space.visit_tiles(tiles), *stores]
        return tasks.plan(call.results, nests), bool(old)
    else:
        work = (space.value_bytes + sum(table.nbytes for table in old)) // TASK_BYTES
        tasks.split(space.outer, work)
        granule = ROW_BLOCK_BYTES if space.row_rank else 2 * LINE
        granules = [-(-granule // axis.step(first)) for axis in space.inner]
        tasks.split(space.inner, min(work, thread_count()), granules)
        if options := space.share_positions(tasks, work):
            return tasks.plan(call.results, [space.visit(**options)]), False
        options = space.prefetching()
    loads = [space.copy(table, start) for table, start in old.items()]
    return tasks.plan(call.results, [*searches, *loads, space.visit(**options)]), bool(old)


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
                if axis.block > granule:  # what is missing is only rounding
                    break

    def plan(self, results: Sequence[Buffer], nests: Sequence[Nest]) -> Plan:
        grain = max(1, self.count // (_BATCHES_PER_THREAD * thread_count()))
        tiles = [x for nest in nests for x in nest.operands if x.source == TILE]
        tile_bytes = max((tile.offset + tile.nbytes for tile in tiles), default=0)
        return Plan(results, nests, self.count, grain, tile_bytes)


class _Space:
    """The axes of a call, with the steps of every buffer along them."""

    def __init__(self, call: Call, starts: Sequence[Buffer] = ()):
        layout, buffers_through = call.layout, [*call.outputs, *call.inputs]
        self.call = call
        self.operands = [buffer for _, buffer in buffers_through]
        self.through = {buffer: index for index, buffer in buffers_through if index is not None}
        self.tables = list(self.through)
        self.looked_up = [buffer for buffer, index in self.through.items() if index > 0]
        self.streams = [buffer for index, buffer in buffers_through if index is None]
        shape = layout.with_middle((1,) * len(layout.values), layout.middle(layout.values))
        ordinals = [Buffer(NOWHERE, np.dtype(np.uint8), shape)] if call.spills else []
        self.spilling = [*call.spills, *ordinals]
        tables = [*self.tables, *starts, *call.spills]

        def axes(numbers: range, buffers: Sequence[Buffer], sign: int = 1) -> list[Axis]:
            each = []
            for number in numbers:
                steps = {x: sign * x.step(number) for x in buffers}
                steps |= {x: sign * x.step(number % len(layout.values)) for x in call.indices}
                each.append(Axis(layout.values[number], steps))
            return coalesce(each, [*buffers, *call.indices])

        self.outer = axes(range(layout.outer), tables + self.streams)
        self.updates = axes(layout.update_axes, self.streams + ordinals, -1 if call.reverse else 1)
        self.inner = axes(range(-layout.inner, 0), tables + self.streams)
        steps = {}
        for table in tables:
            trailing = math.prod(table.shape[len(table.shape) - layout.inner :])
            varies = math.prod(layout.middle(table.shape)) > 1
            steps[table] = table.dtype.itemsize * trailing * varies
        self.position = Axis(layout.positions, steps)

        index, first = call.outputs[0]
        self.sums = index is None and first.shape != layout.values
        self.row_rank = row_rank(self.inner, self.operands, call.indices, self.sums)
        row = self.inner[len(self.inner) - self.row_rank :]
        itemsize = max(x.dtype.itemsize for x in self.tables or self.operands)
        self.row_bytes = itemsize * math.prod(axis.size for axis in row)
        self.table_bytes = self._lane_bytes(self.tables)
        self.value_bytes = max(4, itemsize) * math.prod(layout.values)

    def visit(self, operands: Sequence[Buffer] = (), **options: Any) -> Nest:
        call, axes = self.call, self.outer + self.updates + self.inner
        if "owners" in options:
            # The queue of owned values needs a long innermost loop.
            lanes = self.inner[: len(self.inner) - self.row_rank]
            axes = self.outer + lanes + self.updates + self.inner[len(lanes) :]
        addressing = Addressing(
            call.indices,
            call.indexing,
            call.layout.sizes,
            self.position,
            call.further,
            self.through,
        )
        operands = operands or self.operands
        options |= {"fill": call.fill, "sums": self.sums, "spilling": self.spilling}
        return Nest(call.body, operands, axes, addressing, **options)

    def visit_tiles(self, tiles: dict[Buffer, Buffer]) -> Nest:
        prefetch = dict.fromkeys([*self.streams, *self.call.indices], "run")
        return self.visit([tiles.get(x, x) for x in self.operands], prefetch=prefetch)

    def copy(self, target: Buffer, source: Buffer, strided: Buffer | None = None) -> Nest:
        """Copies a task's lanes of a table. The hardware does not prefetch a `strided` side."""
        axes = [*self.outer, self.position, *self.inner]
        if strided is None:
            return Nest(Convert(), [target, source], axes)
        return Nest(Convert(), [target, source], axes, lookahead=8, prefetch={strided: "row"})

    def make_ranges(self, tasks: _Tasks) -> Nest:
        """Gives each task a stretch of the positions and updates, and returns the search for it."""
        (updates,), (indices,) = self.updates, self.call.indices[:1]
        row_bytes = sum(self.position.step(x) for _, x in self.call.outputs)
        position_shift = (TASK_BYTES // row_bytes).bit_length()
        parts = min(self.value_bytes // TASK_BYTES, _BATCHES_PER_THREAD * thread_count())
        update_shift = (updates.size // parts).bit_length()
        tasks.share((updates.size >> update_shift) + (self.position.size >> position_shift) + 1)
        search = Nest(
            None,
            [Buffer(TILE, np.dtype(np.int64), (len(BOUNDS),))],
            [dataclasses.replace(updates)],
            Addressing([indices], self.call.indexing, self.call.layout.sizes, self.position),
            loop="bounds",
            position_shift=position_shift,
            update_shift=update_shift,
        )
        self.position.block, self.position.bounds = 1, BOUNDS.positions
        updates.block, updates.bounds = 1, BOUNDS.updates
        return search

    def make_tiles(self, tasks: _Tasks) -> dict[Buffer, Buffer]:
        """Gives each task a few columns of each table in a tile, if that pays for copying them."""
        layout = self.call.layout
        if not self.inner or self.row_rank or self.call.further:
            return {}
        columns = self.inner[-1]
        tables = [x for x in self.tables if columns.step(x) == x.dtype.itemsize]
        if not tables:
            return {}
        line = max(1, LINE // min(x.dtype.itemsize for x in tables))
        column_bytes = layout.positions * sum(x.dtype.itemsize for x in tables)
        line_bytes = line * column_bytes
        lines = max(TILE_BYTES // line_bytes, min(4, LARGEST_TILE_BYTES // line_bytes), 1)
        width = min(columns.size, lines * line)
        lines = -(-width // line)
        pitch = (lines + (lines % 8 == 0)) * line  # or a column would share a few cache sets
        if (
            self.table_bytes <= SMALLEST_TILED_BYTES
            or columns.size < 2 * line
            or pitch * column_bytes > LARGEST_TILE_BYTES
            or layout.updates * 4 < layout.positions
        ):
            return {}
        for axis in self.outer + self.inner[:-1]:
            tasks.cut(axis, 1)
        tasks.cut(columns, width)
        tiles, offset = {}, 0
        for table in tables:
            tiles[table] = tile = Buffer(TILE, table.dtype, (layout.positions, pitch), offset)
            offset += tile.nbytes
            self.position.steps[tile] = pitch * table.dtype.itemsize
            columns.steps[tile], columns.jumps[tile] = table.dtype.itemsize, 0
        return tiles

    def prefetching(self, tables: Sequence[Buffer] | None = None) -> dict[str, Any]:
        """For the `tables` that are read in no order: by default all."""
        tables = self.tables if tables is None else tables
        # Out of order, the processor overlaps enough narrow reads to hide the shared cache's delay.
        # Longer index tuples leave room for fewer of them.
        shared = SHARED_CACHE_BYTES // len(self.call.layout.sizes)
        near = shared if 2 * self.row_bytes * len(tables) < LINE else CACHED_BYTES
        if self._lane_bytes(tables) <= near:
            if self._reads_whole_lanes:
                return {"prefetch": {x: "run" for x in tables if x not in self.call.results}}
            return {}
        return {"lookahead": self._lookahead, "prefetch": self._rows_of(tables)}

    def share_positions(self, tasks: _Tasks, work: int) -> dict[str, Any]:
        """Gives threads that are still idle a share of the positions, if that pays."""
        owners = min(work, thread_count()) // tasks.count
        owners = min(owners, _OWNERS_PER_LINE * -(-self.row_bytes // LINE))
        if owners < 2 or (self.row_bytes < LINE and self.table_bytes <= CACHED_BYTES):
            return {}
        tasks.share(owners)
        position_bytes = max(1, self.position.step(self.tables[0]))
        # The hardware sees short rows of values as a stream.
        rows = [x for x in self.streams if any(abs(axis.step(x)) >= LINE for axis in self.updates)]
        return {
            "loop": "owned",
            "owners": owners,
            "position_shift": ((OWNED_BLOCK_BYTES - 1) // position_bytes).bit_length(),
            "lookahead": self._lookahead,
            "prefetch": self._rows_of(self.tables) | dict.fromkeys(rows, "row"),
        }

    def _rows_of(self, tables: Sequence[Buffer]) -> dict[Buffer, Prefetch]:
        return {table: "row" for table in tables if self.position.step(table)}

    def _lane_bytes(self, tables: Sequence[Buffer]) -> int:
        middle = self.call.layout.middle
        return sum(math.prod(middle(x.shape)) * self.position.step(x) for x in tables)

    @property
    def _reads_whole_lanes(self) -> bool:
        """Whether each lane is a short table of its own, read in an order that hides a stream."""
        layout = self.call.layout
        short = 8 * LINE <= self.table_bytes <= CACHED_BYTES and len(layout.sizes) == 1
        dense = 4 * layout.updates >= layout.positions
        return short and dense and bool(self.outer) and len(self.updates) == 1 and not self.inner

    @property
    def _lookahead(self) -> int:
        return (
            128
            if self.row_bytes < LINE
            else max(8, 32 >> (self.row_bytes // (4 * LINE)).bit_length())
        )
