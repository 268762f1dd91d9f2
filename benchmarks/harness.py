"""Checks and times the contestants of one case."""

import dataclasses
import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

OURS, JAX, TORCH = "jaxscatter", "jax", "torch"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
ON_GPU = jax.default_backend() == "gpu"
if ON_GPU:
    torch.set_default_device("cuda")
_PAUSE = 0.01
_SHORTEST_SAMPLE = 0.02
_FAR_BEHIND = 2
_CHUNK = 1 << 16


@dataclasses.dataclass
class Case:
    """Contestants that compute the same thing.

    Attributes:
      contestants: by name. "torch/index_add" is one of several spellings by the peer "torch".
      traffic: the bytes that must be read or written at least once.
      tolerance: the error allowed between contestants, relative to the largest result.
      reference: the right result, where no peer can be trusted to give it.
    """

    contestants: dict[str, Callable[[], Any]]
    traffic: int = 0
    tolerance: float = 1e-3
    reference: Callable[[], Any] | None = None


Cases = Iterator[tuple[str, Callable[[], Case]]]


def jitted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    """`options` are XLA's. On a GPU the call is only queued, as PyTorch's are."""
    compiled = jax.jit(function, compiler_options=options or None)
    on_device = jax.tree.map(jnp.asarray, arguments)
    if ON_GPU:
        return lambda: compiled(*on_device)
    return lambda: jax.block_until_ready(compiled(*on_device))


def tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == jnp.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def with_backward(function: Callable[..., Any], varied: int = 1) -> Callable[..., Any]:
    """Takes the cotangent, the arguments that are `varied`, and then the rest."""

    def run(cotangent: Any, *arguments: Any) -> Any:
        result, pull = jax.vjp(lambda *xs: function(*xs, *arguments[varied:]), *arguments[:varied])
        return result, pull(cotangent)

    return run


def torch_with_backward(
    function: Callable[..., Any], cotangent: Any, *xs: Any
) -> Callable[[], Any]:
    cotangent, xs = cotangent.detach(), [x.detach().requires_grad_() for x in xs]

    def run() -> Any:
        result = function(*xs)
        return result, torch.autograd.grad(result, xs, cotangent.view_as(result))

    return run


def _flat(result: Any) -> list[np.ndarray]:
    def to_numpy(x: Any) -> np.ndarray:
        if not isinstance(x, torch.Tensor):
            return np.asarray(x)
        x = x.detach().cpu()
        return (
            x.view(torch.int16).numpy().view(jnp.bfloat16)
            if x.dtype == torch.bfloat16
            else x.numpy()
        )

    return [to_numpy(x).ravel() for x in jax.tree.leaves(result)]


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    """Compares a chunk at a time, which keeps temporaries in the cache."""
    error = scale = np.float32(0)
    for start in range(0, len(ours), _CHUNK):
        a, b = (x[start : start + _CHUNK].astype(np.float32, copy=False) for x in (ours, theirs))
        if not np.isfinite(a).all():  # empty segments
            a, b = a[(kept := (a != b) | np.isfinite(a))], b[kept]
        error = np.maximum(error, abs(a - b).max(initial=0))
        scale = np.maximum(scale, abs(b).max(initial=0))
    return len(ours) == len(theirs) and np.isfinite(error) and error <= tolerance * scale


def agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Compares two trees of arrays or tensors."""
    return all(_agree(*pair, tolerance) for pair in zip(_flat(ours), _flat(theirs), strict=True))


def check(case: Case) -> tuple[list[str], int]:
    """The peers whose result differs from ours, and its bytes. Raises if ours is wrong."""
    ours = _flat(case.contestants[OURS]())

    def agrees(run: Callable[[], Any]) -> bool:
        return agree(ours, run(), case.tolerance)

    peers = {name: run for name, run in case.contestants.items() if name != OURS}
    differing = [name for name, run in peers.items() if not agrees(run)]
    if not (agrees(case.reference) if case.reference else len(differing) < len(peers)):
        raise AssertionError("Nothing confirms jaxscatter's result.")
    return differing, sum(x.nbytes for x in ours)


def _wait_until_idle() -> None:
    """PyTorch's and onnxruntime's threads spin after a call, and would slow the next contestant."""
    busy = 0 if ON_GPU else _PAUSE
    while busy > _PAUSE / 10:
        start = time.process_time()
        time.sleep(_PAUSE)
        busy = time.process_time() - start


def _device_seconds(run: Callable[[], Any], calls: int = 1) -> float:
    """Keeps the device's queue full, so that its time is measured and not the host's round trip."""
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    return elapsed / calls if elapsed >= _SHORTEST_SAMPLE else _device_seconds(run, 4 * calls)


def seconds(run: Callable[[], Any]) -> float:
    """The mean over enough calls to be measured."""
    if ON_GPU:
        return _device_seconds(run)
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SHORTEST_SAMPLE:
        run()
        calls += 1
    return elapsed / calls


def measure(case: Case, rounds: int) -> dict[str, float]:
    """Each peer's median seconds in its fastest spelling. Contestants take turns.

    A spelling that is far behind the fastest peer after two rounds keeps the better of those two.
    """
    samples: dict[str, list[float]] = {name: [] for name in case.contestants}
    running = list(samples)
    for number in range(rounds):
        for name in running:
            _wait_until_idle()
            samples[name].append(seconds(case.contestants[name]))
        if number == 1:
            limit = _FAR_BEHIND * min(min(samples[name]) for name in running if name != OURS)
            running = [name for name in running if name == OURS or min(samples[name]) < limit]
    best: dict[str, float] = {}
    for name, times in samples.items():
        peer = name.partition("/")[0]
        best[peer] = min(statistics.median_low(times), best.get(peer, np.inf))
    return best


def bandwidths() -> tuple[float, float]:
    """Bytes a second when every core reads 512 MB, and when they write it to new huge pages."""
    array = torch.ones(1 << 27)
    if ON_GPU:  # whose allocators keep their pages
        return array.nbytes / min(seconds(array.sum) for _ in range(7)), np.inf

    def fill_new_pages() -> None:
        pages = mmap.mmap(-1, array.nbytes, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(pages, dtype=array.dtype).fill_(1)

    read, write = (min(seconds(run) for _ in range(7)) for run in (array.sum, fill_new_pages))
    return array.nbytes / read, array.nbytes / write
