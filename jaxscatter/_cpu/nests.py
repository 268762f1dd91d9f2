"""Loop nests over strided buffers, and their encoding as the words of a plan."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxscatter._cpu.formats import MODE, NEST, PLAN, SLAB, SLAB_RANK
from jaxscatter._cpu.kernel import Access, Kernel
from jaxscatter._layout import Indexing

_WIDEST_FIXED_ROW = 64  # longer rows share one kernel
_SLOT_ALIGNMENT = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A contiguous array. `source` is an argument's number, `RESULT` or `TILE`."""

    source: int
    dtype: np.dtype
    shape: tuple[int, ...]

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
      jumps: the bytes from one block to the next, for buffers whose blocks are not consecutive.
      divisor: how many consecutive tasks share a block.
    """

    size: int
    steps: dict[Buffer, int]
    block: int = 0
    divisor: int = 1
    jumps: dict[Buffer, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.block = self.block or self.size

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block)

    def step(self, buffer: Buffer) -> int:
        return self.steps.get(buffer, 0)

    def is_row(self, buffers: Sequence[Buffer], indices: Buffer | None) -> bool:
        """Whether vector instructions can run along this axis. The output comes first."""
        return (
            self.step(buffers[0]) > 0
            and all(self.step(buffer) in (0, buffer.dtype.itemsize) for buffer in buffers)
            and (indices is None or self.step(indices) == 0)
        )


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
            joined[-1] = Axis(size, axis.steps, block, outer.divisor, outer.jumps)
        else:
            joined.append(axis)
    return joined


@dataclasses.dataclass(frozen=True)
class Addressing:
    """How a nest turns indices into positions. `position` moves the tables."""

    indices: Buffer
    indexing: Indexing
    sizes: tuple[int, ...]
    position: Axis


@dataclasses.dataclass(frozen=True)
class Nest:
    """A loop that writes `buffers[0]`. `Kernel` explains the fields that it shares."""

    body: Callable[..., jax.Array] | None
    buffers: Sequence[Buffer]
    axes: Sequence[Axis]
    addressing: Addressing | None = None
    fill: np.ndarray | None = None
    owners: int = 1
    owner_shift: int = 0
    lookahead: int = 0
    prefetch: dict[Buffer, Any] = dataclasses.field(default_factory=dict)

    def encode(self) -> tuple[Kernel, list[int]]:
        addressing = self.addressing
        indices = addressing.indices if addressing else None
        position = addressing.position if addressing else Axis(1, {})
        sizes = addressing.sizes if addressing else ()
        buffers = [*self.buffers, indices] if indices else self.buffers

        axes = coalesce(self.axes, buffers)
        if not (axes and axes[-1].is_row(self.buffers, indices)):
            axes.append(Axis(1, {}))
        axes = [Axis(1, {})] * (SLAB_RANK - len(axes)) + axes
        *counted, row = axes[-SLAB_RANK:]

        def built_in(step: int, buffer: Buffer) -> int | None:
            """On single elements, address arithmetic is most of the work."""
            usual = (0, buffer.dtype.itemsize * (len(sizes) if buffer is indices else 1))
            return step if (row.size == 1 or buffer is indices) and step in usual else None

        accesses = tuple(
            Access(
                buffer.dtype,
                indexed=buffer in position.steps,
                repeats=row.size > 1 and row.step(buffer) == 0,
                inner_step=built_in(counted[-1].step(buffer), buffer),
                position_step=built_in(position.step(buffer), buffer),
                prefetch=self.prefetch.get(buffer),
            )
            for buffer in buffers
        )
        fixed = row.blocks == 1 and row.size <= (_WIDEST_FIXED_ROW if indices else 1)
        kernel = Kernel(
            self.body,
            accesses,
            coordinates=len(sizes),
            width=row.size if fixed else None,
            fills=self.fill is not None,
            owned=self.owners > 1,
            lookahead=self.lookahead,
        )

        slab = [0] * SLAB.sizes + list(sizes)
        slab[SLAB.owners], slab[SLAB.owner_shift] = self.owners, self.owner_shift
        if addressing:
            slab[SLAB.mode] = getattr(MODE, addressing.indexing.mode)
            slab[SLAB.wrap_negative] = addressing.indexing.wrap_negative
        if self.fill is not None:
            fill = np.frombuffer(self.fill.tobytes().ljust(16, b"\0"), np.int64)
            slab[SLAB.fill], slab[SLAB.fill_high] = fill.tolist()
        first_buffer = len(slab)
        for buffer in buffers:
            slab += [0, *(axis.step(buffer) for axis in counted), position.step(buffer)]

        words = [0] * NEST.sources + [buffer.source for buffer in buffers]
        for axis in axes:
            words += [axis.size, axis.block, axis.divisor, axis.blocks]
            for buffer in buffers:
                words += [axis.step(buffer), axis.jumps.get(buffer, axis.step(buffer) * axis.block)]
        words += slab
        words[NEST.length] = len(words)
        words[NEST.only_if_lost] = self.body is None
        words[NEST.buffer_count] = len(buffers)
        words[NEST.first_buffer] = first_buffer
        words[NEST.rank] = len(axes)
        words[NEST.slab_length] = len(slab)
        return kernel, words


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that one FFI call does."""

    result: Buffer
    nests: Sequence[Nest]
    tasks: int
    grain: int
    tile_bytes: int = 0

    def encode(self) -> tuple[tuple[Kernel, ...], np.ndarray]:
        kernels, nests = zip(*(nest.encode() for nest in self.nests), strict=True)
        words = [0] * PLAN.nests
        words[PLAN.tasks], words[PLAN.grain] = self.tasks, self.grain
        words[PLAN.slab_bytes] = _align(8 * max(nest[NEST.slab_length] for nest in nests))
        words[PLAN.tile_bytes] = _align(self.tile_bytes)
        words[PLAN.result_bytes] = self.result.nbytes
        words[PLAN.nest_count] = len(nests)
        return kernels, np.concatenate([words, *nests], dtype=np.int64)


def _align(size: int) -> int:
    return -(-size // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
