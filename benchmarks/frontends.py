"""Times the PyTorch and torch_scatter front ends beside the direct calls, under `jit`.

Run `python -m benchmarks.frontends`. A direct call has the front end's range check, so that any
gap is the translation's. Where both compile to the same program, a gap is noise.
"""

import argparse
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks import harness
from jaxscatter.frontends import torch, torch_scatter

TARGET = 1.1
SIZES = {"small": (600, 16, 150), "large": (200_000, 64, 20_000)}  # updates, width, positions
_CHECKED: Any = {"mode": "strict", "wrap_negative_indices": False}

Pair = tuple[str, Callable[..., Any], Callable[..., Any], tuple[np.ndarray, ...]]


def _torch(x: np.ndarray, src: np.ndarray, rows: np.ndarray, index: np.ndarray) -> Iterator[Pair]:
    elements, slices = (partial(f, **_CHECKED) for f in (js.scatter_elements, js.scatter_slices))
    for name, extra, reduction in (
        ("scatter", (), "update"),
        ("scatter_add", (), "add"),
        ("scatter_reduce", ("amax",), "max"),
        ("index_copy", (), "update"),
        ("index_add", (), "add"),
        ("index_reduce", ("mean",), "mean"),
    ):

        def front_end(x: Any, i: Any, src: Any, name: str = name, extra: Any = extra) -> jax.Array:
            return getattr(torch, name)(x, 0, i, src, *extra)

        direct, i = (slices, rows) if name.startswith("index") else (elements, index)
        yield name, front_end, partial(direct, reduction=reduction), (x, i, src)

    def expanded(i: jax.Array) -> jax.Array:
        return jnp.broadcast_to(i[:, None], src.shape)

    read = partial(js.gather_slices, **_CHECKED)
    yield "gather", lambda x, i: torch.gather(x, 0, i), partial(js.gather, **_CHECKED), (x, index)
    yield "index_select", lambda x, i: torch.index_select(x, 0, i), read, (x, rows)
    yield "gather, expanded", lambda x, i: torch.gather(x, 0, expanded(i)), read, (x, rows)
    for name, reduce, reduction in (("sum", "sum", "add"), ("max", "amax", "max"), ("mean",) * 3):
        yield (
            f"scatter_reduce {name}, expanded",
            lambda x, i, src, reduce=reduce: torch.scatter_reduce(x, 0, expanded(i), src, reduce),
            partial(slices, reduction=reduction),
            (x, rows, src),
        )


def _torch_scatter(x: np.ndarray, src: np.ndarray, rows: np.ndarray) -> Iterator[Pair]:
    size, total = len(x), len(src)

    def segments(function: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
        return partial(function, num_segments=size, mode="strict", **keywords)

    def with_places(src: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = segments(js.segment_argmax, fill_value=total)(src, i)
        return segments(js.segment_max, fill_value=0)(src, i), places

    for name, direct in {
        "scatter_sum": segments(js.segment_sum),
        "scatter_mul": segments(js.segment_prod),
        "scatter_mean": segments(js.segment_mean),
        "scatter_max": with_places,
        "scatter_std": segments(js.segment_std, ddof=1),
        "scatter_logsumexp": segments(js.segment_logsumexp, fill_value=0),
        "scatter_softmax": segments(js.segment_softmax),
        "scatter_log_softmax": segments(js.segment_log_softmax),
    }.items():
        yield name, partial(getattr(torch_scatter, name), dim=0, dim_size=size), direct, (src, rows)

    ids = np.sort(rows)
    indptr = np.searchsorted(ids, np.arange(size + 1)).astype(np.int32)
    prepared = partial(js.Segments.from_offsets, total=total)
    coo = partial(torch_scatter.segment_coo, dim_size=size, reduce="min")
    yield "segment_coo", coo, segments(js.segment_min, fill_value=0), (src, ids)
    yield "gather_coo", torch_scatter.gather_coo, partial(js.gather_slices, **_CHECKED), (x, ids)
    yield (
        "segment_csr",
        torch_scatter.segment_csr,
        lambda src, indptr: js.segment_sum(src, prepared(indptr)),
        (src, indptr),
    )
    padded: Any = {"mode": "drop", "wrap_negative_indices": False}
    yield (
        "gather_csr",
        torch_scatter.gather_csr,
        lambda x, indptr, out: js.gather_slices(x, prepared(indptr).ids, fill_value=out, **padded),
        (x, indptr, src),
    )


def _pairs(updates: int, width: int, positions: int) -> Iterator[Pair]:
    rng = np.random.default_rng(0)
    x, src = (rng.standard_normal((n, width), np.float32) for n in (positions, updates))
    rows, index = (
        rng.integers(positions, size=shape, dtype=np.int32) for shape in (updates, src.shape)
    )
    for library, pairs in (
        ("torch", _torch(x, src, rows, index)),
        ("torch_scatter", _torch_scatter(x, src, rows)),
    ):
        yield from ((f"{library}.{name}", *rest) for name, *rest in pairs)


def _instructions(function: Callable[..., Any], arguments: tuple[np.ndarray, ...]) -> list[Any]:
    """The type and operation of each instruction in the compiled program."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return sorted(re.findall(r" = (.*?) ([\w-]+)\(", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    ratios = []
    print(f"{'Call':<44} {'Front end':>12} {'Direct':>12}  Ratio  Instructions")
    for size in options.sizes:
        for name, front_end, direct, arguments in _pairs(*SIZES[size]):
            functions = {harness.OURS: front_end, "direct": direct}
            case = harness.Case(
                {key: harness.jitted(f, *arguments) for key, f in functions.items()}
            )
            harness.check(case)
            ours, theirs = harness.measure(case, options.rounds).values()
            programs = [_instructions(f, arguments) for f in functions.values()]
            counts = (
                "same"
                if programs[0] == programs[1]
                else "{} against {}".format(*map(len, programs))
            )
            ratios.append(ours / theirs)
            times = f"{ours * 1e6:>9.1f} us {theirs * 1e6:>9.1f} us"
            print(f"{f'{name}, {size}':<44} {times}  {ratios[-1]:5.2f}  {counts}", flush=True)
    print(
        f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}. "
        f"{sum(ratio > TARGET for ratio in ratios)} of {len(ratios)} are above {TARGET}."
    )


if __name__ == "__main__":
    main()
