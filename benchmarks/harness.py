"""Checks and times the contestants of one case."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

OURS, JAX = "jaxscatter", "jax"
_PAUSE = 0.03  # PyTorch's and onnxruntime's threads spin after a call
_SHORTEST_SAMPLE = 0.02


@dataclasses.dataclass
class Case:
    """Contestants that compute the same thing.

    Attributes:
      contestants: by name. "torch/index_add" is one of several spellings by the peer "torch".
      traffic: the bytes that must be read or written at least once.
      tolerance: the error allowed between contestants, relative to the largest result.
    """

    contestants: dict[str, Callable[[], Any]]
    traffic: int = 0
    tolerance: float = 1e-3


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    compiled, on_device = jax.jit(function), jax.tree.map(jnp.asarray, arguments)
    return lambda: jax.block_until_ready(compiled(*on_device))


def tensor(array: np.ndarray) -> torch.Tensor:
    """Indices become int64, which PyTorch prefers."""
    if array.dtype == jnp.bfloat16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def _as_numbers(result: Any) -> list[np.ndarray]:
    leaves = jax.tree.leaves(result)
    leaves = [x.detach().double() if isinstance(x, torch.Tensor) else x for x in leaves]
    return [np.nan_to_num(np.asarray(x, np.float32), posinf=0, neginf=0) for x in leaves]


def disagreeing(case: Case) -> list[str]:
    """The peers whose result differs from ours."""
    ours = _as_numbers(case.contestants[OURS]())

    def agrees(run: Callable[[], Any]) -> bool:
        return all(
            np.abs(mine - theirs.reshape(mine.shape)).max() <= case.tolerance * np.abs(mine).max()
            for mine, theirs in zip(ours, _as_numbers(run()), strict=True)
        )

    return [name for name, run in case.contestants.items() if not agrees(run)]


def _seconds(run: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def measure(case: Case, rounds: int) -> dict[str, float]:
    """Each peer's median seconds in its fastest spelling. Contestants take turns."""
    calls = {
        name: max(1, int(_SHORTEST_SAMPLE / _seconds(run, 1)))
        for name, run in case.contestants.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, run in case.contestants.items():
            time.sleep(_PAUSE)
            samples[name].append(_seconds(run, calls[name]))
    best: dict[str, float] = {}
    for name, times in samples.items():
        peer = name.partition("/")[0]
        best[peer] = min(statistics.median(times), best.get(peer, np.inf))
    return best


def bandwidth() -> float:
    """Bytes a second when every core reads 512 MB."""
    array = torch.ones(1 << 27)
    return array.nbytes / min(_seconds(array.sum, 1) for _ in range(7))
