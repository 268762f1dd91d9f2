"""How the indices into one table are distributed."""

import dataclasses
import math

import numpy as np

from jaxscatter._explain.routes import End

_MOST_RANGES = 48


@dataclasses.dataclass(frozen=True)
class Distribution:
    """Counts over all lanes. A position's *load* is the number of indices that lead to it.

    Attributes:
      reached: the positions with a load.
      contested: those with a load above 1. `colliding` is the sum of their loads.
      busiest: the first position with the highest load, which is `peak`, as lane and position.
      ascends: whether, in each lane, the indices that are kept never decrease.
      by_range: the number of indices that lead into each range of positions.
      by_load: the number of positions that have each range of loads.
    """

    indices: int
    dropped: int
    positions: int
    reached: int
    contested: int
    colliding: int
    peak: int
    busiest: tuple[int, int]
    ascends: bool
    by_range: dict[range, int]
    by_load: dict[range, int]

    @classmethod
    def of(cls, end: End) -> Distribution:
        lanes, length = len(end.positions), math.prod(end.sizes)
        places = (end.positions + np.arange(lanes)[:, None] * length)[end.positions >= 0]
        if lanes * length <= 4 * places.size:  # counting beats sorting, unless the table is vast
            loads = np.bincount(places)
            reached = np.flatnonzero(loads)
            loads = loads[reached]
        else:
            reached, loads = np.unique(places, return_counts=True)

        peak, alone = int(loads.max(initial=0)), int(np.count_nonzero(loads == 1))
        parts = min(length, _MOST_RANGES)
        ranges = [length * part // max(parts, 1) for part in range(parts + 1)]
        return cls(
            indices=end.positions.size,
            dropped=end.positions.size - places.size,
            positions=lanes * length,
            reached=reached.size,
            contested=reached.size - alone,
            colliding=places.size - alone,
            peak=peak,
            busiest=divmod(int(reached[loads.argmax()]), length) if reached.size else (0, 0),
            ascends=bool((places[:-1] <= places[1:]).all()),
            by_range=_histogram(ranges, reached % max(length, 1), loads),
            by_load={range(1): lanes * length - reached.size} | _histogram(_steps(peak), loads),
        )


def _steps(peak: int) -> list[int]:
    """1, 2, and then powers up to the first beyond `peak`, of a base that keeps them few."""
    base, steps = 2 if peak < 256 else 10, [1, 2]
    while steps[-1] <= peak:
        steps.append(base if steps[-1] < base else base * steps[-1])
    return steps


def _histogram(
    edges: list[int], values: np.ndarray, weights: np.ndarray | None = None
) -> dict[range, int]:
    counts = np.bincount(np.searchsorted(edges, values, "right") - 1, weights, len(edges) - 1)
    return dict(zip(map(range, edges, edges[1:]), map(int, counts), strict=True))
