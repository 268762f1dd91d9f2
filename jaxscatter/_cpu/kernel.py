"""What a compiled loop is specialised on. Sizes and most strides come with the plan instead."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

Loop = Literal["direct", "owned", "bounds"]
Prefetch = Literal["row", "run"]
ALIGNED = 16  # bytes, as every buffer of XLA's is


@dataclasses.dataclass(frozen=True)
class Access:
    """How a loop uses one buffer.

    Attributes:
      index: the one whose position offsets the buffer. Values have none, and spills go by the
        number of a sample.
      repeats: whether one element stands for a whole piece of a row. An output gets their sum.
      inner_step, piece_step, position_step: the bytes to the next one, if they are built in.
      prefetch: "row" fetches the row of a later value, and "run" all that a later inner loop uses.
    """

    dtype: np.dtype
    index: int | Literal["spills"] | None
    repeats: bool = False
    inner_step: int | None = None
    piece_step: int | None = None
    position_step: int | None = None
    prefetch: Prefetch | None = None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled loop.

    Attributes:
      body: the outputs' new elements, from the elements of all the operands.
      operands: the outputs and then the inputs.
      indices: none for a plain strided map. Tables are written only through the first.
      coordinates: the length of the first one's tuples. The others have a single coordinate.
      pieces, width: the shape of a row, or `None` to take that from the slab.
      fills: whether an index out of range writes the fill value to the first output.
      sums_widely: whether a sum over a piece is too long for float32.
      loop: the function of `loops` that it specialises.
      holds: whether the output's row stays in registers while the position does not change.
      bypasses_cache: whether the output goes straight to memory. Its rows must be `ALIGNED`.
      spilling: none, or where the output's row is moved at each sample, where its position is
        noted, and a buffer whose address is the value's ordinal. The row restarts from the fill.
      lookahead: how many values ahead rows are prefetched: a power of two.
    """

    body: Callable[..., Any] | None
    operands: tuple[Access, ...]
    indices: tuple[Access, ...]
    coordinates: int
    pieces: int | None
    width: int | None
    fills: bool = False
    sums_widely: bool = False
    loop: Loop = "direct"
    holds: bool = False
    bypasses_cache: bool = False
    spilling: tuple[Access, ...] = ()
    lookahead: int = 0

    @property
    def size_words(self) -> int:
        return self.coordinates + len(self.indices[1:])

    @property
    def buffers(self) -> tuple[Access, ...]:
        return self.operands + self.indices + self.spilling
