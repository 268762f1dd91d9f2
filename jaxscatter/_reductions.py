"""The table of reductions."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import lax

from jaxscatter._dtypes import KINDS, extreme, is_inexact

_NUMBERS = ("integer", "float", "complex")
_ORDERED = ("bool", "integer", "float")
_zero = partial(np.array, 0)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """How an update is folded into the value at its position.

    Attributes:
      combine: the new value from the old one and an update. The CPU kernels are built from it.
      scatter: the `lax` scatter that applies `combine`.
      identity: the old value that has no effect on the result.
      kinds: the kinds of dtype that it accepts.
      merge: joins the results of two batches of updates, if the updates may be split that way.
      rounds: whether float results depend on the precision and order of accumulation.
      sums: whether rounding error grows with the number of updates until they are lost.
      free_of_nan: whether the caller deals with NaN apart, so that a result may lose one.
    """

    name: str
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    scatter: Callable[..., jax.Array]
    identity: Callable[[np.dtype], np.ndarray]
    kinds: tuple[str, ...]
    merge: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    rounds: bool = False
    sums: bool = False
    free_of_nan: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def join(self) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """`merge`, for where the updates are split whether that is safe or not: across devices."""
        return self.merge or self.combine

    def join_all(self, partials: jax.Array, axes: Sequence[int] = (0,)) -> jax.Array:
        return lax.reduce(partials, self.identity(partials.dtype), self.join, axes)


UPDATE = Reduction("update", lambda _, new: new, lax.scatter, _zero, (*KINDS, "key"))
ADD = Reduction("add", lax.add, lax.scatter_add, _zero, KINDS, lax.add, rounds=True, sums=True)
SUB = dataclasses.replace(ADD, name="sub", combine=lax.sub, scatter=lax.scatter_sub, kinds=_NUMBERS)
MEAN = dataclasses.replace(ADD, name="mean", kinds=_NUMBERS)
# Partial products are never merged: one could overflow and meet another's zero.
MUL = Reduction("mul", lax.mul, lax.scatter_mul, partial(np.array, 1), KINDS, rounds=True)
MIN = Reduction("min", lax.min, lax.scatter_min, partial(extreme, highest=True), _ORDERED, lax.min)
MAX = Reduction("max", lax.max, lax.scatter_max, partial(extreme, highest=False), _ORDERED, lax.max)

REDUCTIONS = {row.name: row for row in (UPDATE, ADD, SUB, MUL, MEAN, MIN, MAX)}
ON_BOOL = {ADD: MAX, MUL: MIN}


def neutral(reduction: Reduction, dtype: np.dtype) -> np.ndarray:
    """The update that changes no bit. Adding 0.0 would change a -0.0."""
    return (
        -np.zeros((), dtype) if reduction.sums and is_inexact(dtype) else reduction.identity(dtype)
    )
