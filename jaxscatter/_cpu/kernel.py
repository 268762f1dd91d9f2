"""What a compiled loop is specialised on. Sizes and most strides come with the plan instead."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Access:
    """How a loop uses one buffer.

    Attributes:
      indexed: whether the buffer is a table, which is offset by the position.
      repeats: whether one element stands for the whole row.
      inner_step, position_step: the bytes to the next value and position, if they are built in.
      prefetch: "row" fetches the row of a later value, and "run" all that a later inner loop uses.
    """

    dtype: np.dtype
    indexed: bool
    repeats: bool = False
    inner_step: int | None = None
    position_step: int | None = None
    prefetch: Literal["row", "run"] | None = None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled loop. Its buffers are the output, the inputs, and the indices if it has any.

    Attributes:
      body: the output's new element from its old one and the inputs' elements.
      coordinates: the length of an index tuple. With 0 the loop is a plain strided map.
      width: the length of a row, or `None` to take it from the slab.
      fills: whether an index out of range writes the fill value to the output.
      owned: whether the loop visits only its task's share of the positions.
      lookahead: how many values ahead rows are prefetched: a power of two.
    """

    body: Callable[..., jax.Array] | None
    buffers: tuple[Access, ...]
    coordinates: int
    width: int | None
    fills: bool = False
    owned: bool = False
    lookahead: int = 0
