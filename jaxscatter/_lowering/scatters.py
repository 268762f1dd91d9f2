"""A scatter's static description, which its rewrites are chosen from."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import arithmetic_dtype, is_inexact
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering.target import Target
from jaxscatter._positions import mark_lost
from jaxscatter._primitives import scatter
from jaxscatter._primitives.duplicates import SORT_COST, mark_by_scatter
from jaxscatter._reductions import MEAN, UPDATE, Reduction

LONG_SUM = 1000  # updates for each position, from which float32 is too narrow an accumulator
_PASSES_TO_COMPACT = 8  # over the updates, to reduce them apart from the table


@dataclasses.dataclass(frozen=True)
class Scatter:
    layout: Layout
    indexing: Indexing
    reduction: Reduction
    dtype: np.dtype
    target: Target
    include_self: bool = True
    mark: bool = False

    @property
    def may_collide(self) -> bool:
        return not (self.indexing.unique or self.layout.updates == 1)

    @property
    def is_long_sum(self) -> bool:
        updates, positions = self.layout.updates, self.layout.positions
        known = isinstance(updates, int) and isinstance(positions, int)
        long = not known or updates >= LONG_SUM * positions
        return long and self.reduction.sums and self.may_collide

    @property
    def would_race(self) -> bool:
        """Whether a plain scatter could break the promise of the same bits on every run."""
        rounds = self.reduction.rounds and is_inexact(self.dtype) and self.may_collide
        return rounds and self.indexing.deterministic and not self.target.ordered

    @property
    def would_stall(self) -> bool:
        return self.is_long_sum and is_inexact(self.dtype) and jnp.finfo(self.dtype).bits < 64

    @property
    def accumulator(self) -> np.dtype:
        """The dtype that the updates must be folded in."""
        dtype, target = self.dtype, self.target
        if self.reduction is UPDATE or not is_inexact(dtype):
            return dtype
        # A tree does not stall, but is slow unless its size is known.
        in_tree = self.would_race or (not target.has_float64 and self.layout.is_static)
        if self.is_long_sum and not in_tree:
            return np.promote_types(arithmetic_dtype(dtype), np.float64)
        rounds_twice = self.reduction is MEAN or (self.reduction.rounds and self.may_collide)
        # Neither implementation has arithmetic on 8-bit floats.
        return arithmetic_dtype(dtype) if rounds_twice or dtype.itemsize == 1 else dtype

    @property
    def touches_little(self) -> bool:
        """Whether a pass over the whole table would cost more than finding the duplicates."""
        layout, per_index = self.layout, self.layout.per_index()
        if not layout.is_static:
            return False
        duplicates = min(math.prod(per_index.table), SORT_COST * math.prod(per_index.values))
        compacting = _PASSES_TO_COMPACT * math.prod(layout.values) + duplicates * self.may_collide
        return math.prod(layout.table) > compacting

    def replace(self, **changes: object) -> "Scatter":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def bind(self, table: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
        options = {"include_self": self.include_self, "mark": self.mark}
        return scatter(table, updates, indices, self.indexing, self.reduction, **options)

    def marked(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        mark = mark_lost if self.target.is_one_cpu else mark_by_scatter
        return mark(table, indices, self.layout, self.indexing) if self.mark else table


Rewrite = Callable[[Scatter, jax.Array, jax.Array, jax.Array], jax.Array]
