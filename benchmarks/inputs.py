"""Draws shapes, indices and values."""

import dataclasses
from typing import Any

import numpy as np

DISTRIBUTIONS = ("uniform", "sorted", "power")


@dataclasses.dataclass
class Inputs:
    """Attributes:
    distribution: one of `DISTRIBUTIONS`.
    shape_seed: if not 0, every size is scaled by a factor from 1/2 to 2 that it draws.
    scale: multiplies the number of updates in the one-axis families.
    """

    distribution: str
    shape_seed: int = 0
    scale: float = 1

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.shape_seed)

    def vary(self, *sizes: int) -> tuple[int, ...]:
        if not self.shape_seed:
            return sizes
        random = np.random.default_rng([self.shape_seed, *sizes])
        factors = 2 ** random.uniform(-1, 1, len(sizes))
        return tuple(max(1, round(size * f)) for size, f in zip(sizes, factors, strict=True))

    def values(self, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
        values = self.random.standard_normal(shape, np.float32)
        return (values * 100 if np.issubdtype(dtype, np.integer) else values).astype(dtype)

    def indices(self, shape: tuple[int, ...], length: int, axis: int = 0) -> np.ndarray:
        """Under "power", position p is drawn with a probability that falls as 1 / (p + 1)."""
        if self.distribution == "power":
            drawn = (length + 1.0) ** self.random.random(shape) - 1
            return np.minimum(drawn.astype(np.int32), length - 1)
        drawn = self.random.integers(0, length, shape, np.int32)
        return np.sort(drawn, axis) if self.distribution == "sorted" else drawn
