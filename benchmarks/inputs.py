"""Draws shapes, indices and values."""

import dataclasses
import math
from typing import Any

import numpy as np

DISTRIBUTIONS = ("uniform", "sorted", "power")
_POOL = np.random.default_rng(0).standard_normal(4_194_301, np.float32)  # a prime number of them


@dataclasses.dataclass
class Inputs:
    """What one pass over the suite runs on.

    Attributes:
      distribution: one of `DISTRIBUTIONS`, "clustered", or "skewed" and an exponent.
      shape_seed: if not 0, every size is scaled by a factor from 1/2 to 2 that it draws.
      scale: multiplies the first size of each case, which is usually its number of updates.
    """

    distribution: str
    shape_seed: int = 0
    scale: float = 1

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.shape_seed)

    def draw_distribution(self) -> None:
        skewed = f"skewed {self.random.uniform(0.5, 1.5):.3f}"
        self.distribution = str(self.random.choice([*DISTRIBUTIONS, "clustered", skewed]))

    def vary(self, *sizes: int) -> tuple[int, ...]:
        """The first size is the one that `scale` multiplies."""
        factors = np.ones(len(sizes))
        if self.shape_seed:
            factors = 2 ** np.random.default_rng([self.shape_seed, *sizes]).uniform(
                -1, 1, len(sizes)
            )
        factors[0] *= self.scale
        return tuple(max(1, round(size * f)) for size, f in zip(sizes, factors, strict=True))

    def values(self, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
        """Repeats a pool of normal values, since drawing takes longer than most cases."""
        pool = np.roll(_POOL, self.random.integers(len(_POOL)))[: math.prod(shape)]
        return np.resize(
            (pool * 100 if np.issubdtype(dtype, np.integer) else pool).astype(dtype), shape
        )

    def indices(self, shape: tuple[int, ...], length: int, axis: int = 0) -> np.ndarray:
        """Under "power", position p is drawn with a probability that falls as 1 / (p + 1).

        Under "skewed" it falls by another exponent, and the positions are shuffled. "clustered"
        indices stray from sorted ones by a hundredth of the length.
        """
        kind, _, exponent = self.distribution.partition(" ")
        if kind == "power":
            drawn = (length + 1.0) ** self.random.random(shape) - 1
            return np.minimum(drawn.astype(np.int32), length - 1)
        if kind == "skewed":
            weights = self.random.permutation(np.arange(1, length + 1) ** -float(exponent))
            counts = self.random.multinomial(math.prod(shape), weights / weights.sum())
            drawn = np.repeat(np.arange(length, dtype=np.int32), counts)
            return self.random.permutation(drawn).reshape(shape)
        drawn = self.random.integers(0, length, shape, np.int32)
        if kind == "uniform":
            return drawn
        stray = self.random.integers(0, length // 100 + 2, shape, np.int32) * (kind == "clustered")
        return (np.sort(drawn, axis) + stray) % length
