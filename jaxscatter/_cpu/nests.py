"""Loop nests over strided buffers, and their encoding as the words of a plan."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscatter._cpu.formats import FIRST_NEST, MODE, NEST, PLAN, RESULT, SLAB, SLAB_RANK
from jaxscatter._cpu.kernel import ALIGNED, Access, Kernel, Loop, Prefetch
from jaxscatter._layout import Indexing
from jaxscatter._samples import LONGEST_PLAIN_SUM

_WIDEST_FIXED_ROW = 64  # longer rows share one kernel
_SLOT_ALIGNMENT = 128
_SUMMED_LANES = 16  # a row is added up in at least this many partial sums


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A contiguous array, `offset` bytes into one of the sources that `formats` numbers."""

    source: int
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0

    def step(self, axis: int) -> int:
        """The bytes between neighbours along `axis`. An axis of size 1 is broadcast."""
        later = self.shape[axis:][1:]
        return 0 if self.shape[axis] == 1 else self.dtype.itemsize * math.prod(later)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


@dataclasses.dataclass
class Axis:
    """One loop, cut into blocks of which each task takes one.

    Attributes:
      steps: the bytes from one element to the next, for the buffers that move along this axis.
        With a negative step, a buffer starts at its last element.
      jumps: the bytes from one block to the next, for buffers whose blocks are not consecutive.
      divisor: how many consecutive tasks share a block.
      bounds: which of `formats.BOUNDS` give a task's stretch, in units of `block`, or -1.
    """

    size: int
    steps: dict[Buffer, int]
    block: int = 0
    divisor: int = 1
    jumps: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    bounds: int = -1

    def __post_init__(self) -> None:
        self.block = self.block or self.size

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block)

    def step(self, buffer: Buffer) -> int:
        return self.steps.get(buffer, 0)

    def encode(self, buffers: Sequence[Buffer]) -> list[int]:
        words = [self.size, self.block, self.divisor, self.blocks, self.bounds]
        for buffer in buffers:
            words += [self.step(buffer), self.jumps.get(buffer, self.step(buffer) * self.block)]
        return words


def coalesce(axes: Sequence[Axis], buffers: Sequence[Buffer]) -> list[Axis]:
    """Drops axes of size 1, and joins neighbours that the buffers step through as one."""
    joined: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        outer = joined[-1] if joined else None
        if (
            outer
            and axis.blocks == 1
            and all(outer.step(buffer) == axis.step(buffer) * axis.size for buffer in buffers)
        ):
            size, block = outer.size * axis.size, outer.block * axis.size
            joined[-1] = dataclasses.replace(outer, size=size, steps=axis.steps, block=block)
        else:
            joined.append(axis)
    return joined


def row_rank(
    axes: Sequence[Axis], operands: Sequence[Buffer], indices: Sequence[Buffer], sums: bool
) -> int:
    """How many of the last axes form a row: one for vector instructions, and one for its pieces."""

    def shares_index(axis: Axis) -> bool:
        return not any(map(axis.step, indices)) and (sums or axis.step(operands[0]) > 0)

    if not axes or not shares_index(axes[-1]):
        return 0
    if any(axes[-1].step(buffer) not in (0, buffer.dtype.itemsize) for buffer in operands):
        return 0
    return 2 if indices and len(axes) > 1 and shares_index(axes[-2]) else 1


@dataclasses.dataclass(frozen=True)
class Addressing:
    """How a nest turns indices into positions.

    Attributes:
      sizes: the lengths that the first of the `indices` addresses.
      further: the length that each of the others does.
      position: moves each table by the position of the index that it is reached `through`.
    """

    indices: Sequence[Buffer]
    indexing: Indexing
    sizes: tuple[int, ...]
    position: Axis
    further: tuple[int, ...] = ()
    through: Mapping[Buffer, int] = dataclasses.field(default_factory=dict)

    def index(self, buffer: Buffer) -> int | None:
        return self.through.get(buffer, 0) if buffer in self.position.steps else None


_UNINDEXED = Addressing((), Indexing(0, 0), (), Axis(1, {}))


@dataclasses.dataclass(frozen=True)
class Nest:
    """A loop that writes its first operands. `Kernel` explains the fields that it shares.

    Attributes:
      sums: whether the output gets the sum over the last axis.
      position_shift, update_shift: the logarithms of the blocks in which tasks share these.
      long_runs: whether neighbouring values usually land on one position of the only output.
      fills_memory: whether it writes its only output once, in order, and no cache could hold that.
    """

    body: Callable[..., Any] | None
    operands: Sequence[Buffer]
    axes: Sequence[Axis]
    addressing: Addressing = _UNINDEXED
    fill: np.ndarray | None = None
    loop: Loop = "direct"
    sums: bool = False
    long_runs: bool = False
    fills_memory: bool = False
    spilling: Sequence[Buffer] = ()
    owners: int = 1
    position_shift: int = 0
    update_shift: int = 0
    lookahead: int = 0
    prefetch: dict[Buffer, Prefetch] = dataclasses.field(default_factory=dict)

    def encode(self) -> tuple[Kernel, list[int]]:
        buffers = [*self.operands, *self.addressing.indices, *self.spilling]
        axes = coalesce(self.axes, buffers)
        rank = row_rank(axes, self.operands, self.addressing.indices, self.sums)
        cut, single = len(axes) - rank, Axis(1, {})
        axes = axes[:cut] + [single] * (2 - rank) + axes[cut:]
        axes = [single] * (SLAB_RANK - len(axes)) + axes

        slab = self._slab_header()
        first_buffer = len(slab)
        for buffer in buffers:
            start = buffer.offset - sum(min(0, x.step(buffer)) * (x.size - 1) for x in axes)
            moved_by = [*axes[-SLAB_RANK:-1], self.addressing.position]
            slab += [start, *(axis.step(buffer) for axis in moved_by)]

        words = [0] * NEST.sources + [buffer.source for buffer in buffers]
        words += [word for axis in axes for word in axis.encode(buffers)] + slab
        words[NEST.length] = len(words)
        words[NEST.buffer_count] = len(buffers)
        words[NEST.first_buffer] = first_buffer
        words[NEST.rank] = len(axes)
        words[NEST.slab_length] = len(slab)
        kernel = self._kernel(*axes[-3:])
        return dataclasses.replace(kernel, bypasses_cache=self._bypasses_cache(axes)), words

    def _bypasses_cache(self, axes: Sequence[Axis]) -> bool:
        """That spares reading each line before it is overwritten."""
        (*outer, row), output = axes, self.operands[0]
        moves = [row.step(output) * row.block * (row.blocks > 1), *(x.step(output) for x in outer)]
        is_aligned = all(x % ALIGNED == 0 for x in (*moves, output.nbytes))
        return self.fills_memory and is_aligned and row.size * row.step(output) >= ALIGNED

    def _slab_header(self) -> list[int]:
        addressing = self.addressing
        slab = [0] * SLAB.sizes + [*addressing.sizes, *addressing.further]
        slab[SLAB.owners], slab[SLAB.position_shift] = self.owners, self.position_shift
        slab[SLAB.update_shift] = self.update_shift
        slab[SLAB.mode] = getattr(MODE, addressing.indexing.mode)
        slab[SLAB.wrap_negative] = addressing.indexing.wrap_negative
        slab[SLAB.further] = len(addressing.further)
        if self.fill is not None:
            fill = np.frombuffer(self.fill.tobytes().ljust(16, b"\0"), np.int64)
            slab[SLAB.fill], slab[SLAB.fill_high] = fill.tolist()
        return slab

    def _kernel(self, inner: Axis, pieces: Axis, row: Axis) -> Kernel:
        addressing, elements = self.addressing, pieces.size * row.size
        widest = _WIDEST_FIXED_ROW if addressing.indices else 1
        fixed_width = row.blocks == 1 and row.size <= widest
        fixed = pieces.size == 1 or (fixed_width and pieces.blocks == 1 and elements <= widest)

        def access(buffer: Buffer, length: int) -> Access:
            """On short rows, addressing is most of the work, so the usual steps are built in."""
            repeats = row.size > 1 and row.step(buffer) == 0
            usual = (0, buffer.dtype.itemsize * (pieces.size if repeats and length else length))
            steps = (inner.step(buffer), addressing.position.step(buffer))
            inner_step, position_step = (step if step in usual else None for step in steps)
            piece_step = pieces.step(buffer) if fixed else None
            index, prefetch = addressing.index(buffer), self.prefetch.get(buffer)
            return Access(
                buffer.dtype, index, repeats, inner_step, piece_step, position_step, prefetch
            )

        output, spilling = self.operands[0], []
        if self.spilling:
            *spills, ordinals = self.spilling
            spilling = [*(Access(x.dtype, "spills") for x in spills), access(ordinals, 1)]
        packed = pieces.step(output) in (0, row.size * output.dtype.itemsize)
        return Kernel(
            self.body,
            tuple(access(x, elements if fixed and fixed_width else 0) for x in self.operands),
            tuple(access(x, len(addressing.sizes)) for x in addressing.indices),
            coordinates=len(addressing.sizes),
            pieces=pieces.size if fixed else None,
            width=row.size if fixed_width else None,
            fills=self.fill is not None and not spilling,
            sums_widely=self.sums and row.size > _SUMMED_LANES * LONGEST_PLAIN_SUM,
            loop=self.loop,
            holds=self.long_runs and fixed and fixed_width and packed and not inner.step(output),
            spilling=tuple(spilling),
            lookahead=self.lookahead,
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that one FFI call does."""

    results: Sequence[Buffer]
    nests: Sequence[Nest]
    tasks: int
    grain: int
    tile_bytes: int = 0
    report: int = 0

    def with_report(self) -> Plan:
        """Adds a last result, which is not 0 if any index was out of range."""
        report = Buffer(RESULT - len(self.results), np.dtype(np.int64), ())
        return dataclasses.replace(self, results=[*self.results, report], report=report.source)

    def encode(self) -> tuple[tuple[Kernel, ...], np.ndarray]:
        kernels, nests = zip(*(nest.encode() for nest in self.nests), strict=True)
        words = [0] * FIRST_NEST
        words[PLAN.tasks], words[PLAN.grain] = self.tasks, self.grain
        words[PLAN.slab_bytes] = _align(8 * max(nest[NEST.slab_length] for nest in nests))
        words[PLAN.tile_bytes] = _align(self.tile_bytes)
        words[PLAN.report], words[PLAN.nest_count] = self.report, len(nests)
        for number, result in enumerate(self.results):
            words[PLAN.result_bytes + number] = result.nbytes
        return kernels, np.concatenate([words, *nests], dtype=np.int64)


def _align(size: int) -> int:
    return -(-size // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
