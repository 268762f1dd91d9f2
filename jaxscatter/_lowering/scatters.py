"""A scatter's static description, which its rewrites are chosen from."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import INT32_MAX, arithmetic_dtype, is_inexact
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering.target import Target
from jaxscatter._primitives import scatter
from jaxscatter._primitives.duplicates import touches_little
from jaxscatter._program import Program
from jaxscatter._reductions import ADD, MEAN, UPDATE, Reduction
from jaxscatter._samples import LONGEST_PLAIN_SUM

_DENSE = 1000  # updates for each position, from which a float64 table costs next to nothing
_SHORT_ROW = 16  # values, below which dealing out their index costs as much as adding them
_LARGEST_WIDENED_TABLE = 4  # times the updates, where those are short rows


def most_at_one_position(layout: Layout, indexing: Indexing) -> int:
    updates: Any = 1 if indexing.unique else layout.updates
    return indexing.most_at_one_position or (updates if isinstance(updates, int) else INT32_MAX)


def is_long_sum(layout: Layout, indexing: Indexing, reduction: Reduction, dtype: np.dtype) -> bool:
    """Whether one position could get more updates than float32 adds up accurately."""
    stalls = reduction.sums and is_inexact(dtype) and jnp.finfo(dtype).bits < 64
    return (
        stalls
        and not indexing.lenient
        and most_at_one_position(layout, indexing) > LONGEST_PLAIN_SUM
    )


@dataclasses.dataclass(frozen=True)
class Scatter:
    layout: Layout
    indexing: Indexing
    reduction: Reduction
    dtype: np.dtype
    target: Target
    include_self: bool = True

    @property
    def may_collide(self) -> bool:
        return not (self.indexing.unique or self.layout.updates == 1)

    @property
    def is_long_sum(self) -> bool:
        return is_long_sum(self.layout, self.indexing, self.reduction, self.dtype)

    @property
    def sums_apart(self) -> bool:
        """Whether a long sum was left to XLA on one CPU only because its table is large."""
        layout, target = self.layout, self.target
        is_declined = target.ordered and not (target.native or target.in_shards)
        is_few = layout.is_static and math.prod(layout.table) > math.prod(layout.values)
        return self.reduction is ADD and self.is_long_sum and is_declined and is_few

    @property
    def would_race(self) -> bool:
        """Whether a plain scatter could break the promise of the same bits on every run."""
        rounds = self.reduction.rounds and is_inexact(self.dtype) and self.may_collide
        return rounds and self.indexing.deterministic and not self.target.ordered

    @property
    def accumulator(self) -> np.dtype:
        """The dtype that the updates must be folded in."""
        dtype = self.dtype
        if self.reduction is UPDATE or not is_inexact(dtype):
            return dtype
        if self.target.has_float64 and self._needs_float64:
            return np.promote_types(arithmetic_dtype(dtype), np.float64)
        rounds_twice = self.reduction is MEAN or (self.reduction.rounds and self.may_collide)
        # Neither implementation has arithmetic on 8-bit floats.
        return arithmetic_dtype(dtype) if rounds_twice or dtype.itemsize == 1 else dtype

    def total_may_overflow(self, accumulator: np.dtype) -> bool:
        """Whether the sum of finite updates could be too large for `accumulator`."""
        return jnp.finfo(self.dtype).maxexp + INT32_MAX.bit_length() > jnp.finfo(accumulator).maxexp

    @property
    def _needs_float64(self) -> bool:
        """Whether that is the cheapest way to a sum that neither stalls nor, in a mean, overflows.

        The other ways are in `long_sums` and `means`.
        """
        layout, target = self.layout, self.target
        if self.reduction is MEAN and not target.native and self.total_may_overflow(np.dtype("f4")):
            return True
        if not self.is_long_sum or self.would_race or self.sums_apart:
            return False
        if (
            not layout.is_static
            or target.plain_graph
            or layout.updates >= _DENSE * layout.positions
        ):
            return True
        is_small = math.prod(layout.table) <= _LARGEST_WIDENED_TABLE * math.prod(layout.values)
        return is_small and layout.row < _SHORT_ROW and not (target.native or target.in_shards)

    @property
    def touches_little(self) -> bool:
        return touches_little(self.layout, self.indexing)

    def replace(self, **changes: object) -> Scatter:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def bind(self, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
        keeps_old = self.include_self
        return scatter(
            table, updates, indices, self.indexing, self.reduction, include_self=keeps_old
        )


def scatter_of(program: Program, operands: Sequence[Any], target: Target) -> Scatter:
    """The first write of an elementwise program. A direct one counts as an overwrite."""
    write = program.writes[0]
    index, reduction = write.index or 0, write.reduction if write.index is not None else None
    layout = program.layout(index, operands)
    return Scatter(layout, program.indexing(index), reduction or UPDATE, write.dtype, target)


Rewrite = Callable[[Scatter, jax.Array, jax.Array, jax.Array], jax.Array]
