"""The results as a Markdown table and a chart. A ratio is a peer's time over ours."""

import dataclasses
import pathlib
import statistics
from collections.abc import Mapping, Sequence

import matplotlib.figure
import numpy as np

from benchmarks.harness import JAX, OURS, TORCH

_PEERS = {
    JAX: "JAX",
    TORCH: "PyTorch",
    "numpy": "NumPy",
    "scipy": "SciPy",
    "onnxruntime": "onnxruntime",
}


@dataclasses.dataclass(frozen=True)
class Result:
    """One case's seconds.

    Attributes:
      floor: the time to move the case's bytes once.
      new_pages: the time to write nothing but its result, if that needs new pages.
      differing: the spellings whose result is not ours.
    """

    family: str
    name: str
    distribution: str
    times: dict[str, float]
    floor: float
    new_pages: float
    differing: list[str]

    def ratio(self, peer: str | None = None) -> float | None:
        """Against `peer`, or against the fastest one."""
        theirs = [
            time for name, time in self.times.items() if name != OURS and peer in (name, None)
        ]
        return min(theirs) / self.times[OURS] if theirs else None


Groups = Mapping[str, Sequence[Result]]


def _ratios(results: Sequence[Result], peer: str | None = None) -> list[float]:
    return [ratio for result in results if (ratio := result.ratio(peer))]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def cells(result: Result) -> list[str]:
    times = [result.floor, result.new_pages, *map(result.times.get, (OURS, *_PEERS))]
    shown = [
        np.format_float_positional(1e3 * t, 3, fractional=False, trim="-") if t else ""
        for t in times
    ]
    names = [result.family, result.name, result.distribution]
    return [*names, *shown, f"{result.ratio():.2f}", " ".join(result.differing)]


def cases(results: Sequence[Result]) -> str:
    times = ["Floor", "New pages", "Ours", *_PEERS.values()]
    return table(
        ["Family", "Case", "Indices", *times, "Ratio", "Differs"], list(map(cells, results))
    )


def summary(groups: Groups) -> str:
    def figure(ratios: Sequence[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    rows = [
        [name, len(results), *(figure(_ratios(results, peer)) for peer in (None, JAX, TORCH))]
        for name, results in groups.items()
    ]
    return table(["Family", "Cases", "vs the fastest peer", "vs JAX", "vs PyTorch"], rows)


def chart(groups: Groups, title: str, path: pathlib.Path) -> None:
    """Each family's times over ours: a dot for each case, and a mark at the geometric mean."""
    figure = matplotlib.figure.Figure((9, 1.3 + 0.62 * len(groups)), layout="constrained")
    axes = figure.subplots()
    series = [
        (None, "Fastest peer", "black"),
        *((x, _PEERS[x], f"C{n}") for n, x in enumerate(_PEERS)),
    ]
    for place, results in enumerate(groups.values()):
        rows = [(_ratios(results, peer), label, colour) for peer, label, colour in series]
        rows.append(([x.floor / x.times[OURS] for x in results if x.floor], "Floor", "grey"))
        for offset, (ratios, label, colour) in zip(
            np.linspace(-0.3, 0.36, len(rows)), rows, strict=True
        ):
            if ratios:
                mean, height = statistics.geometric_mean(ratios), place + offset
                axes.plot(ratios, [height] * len(ratios), ".", color=colour, alpha=0.3, ms=3)
                axes.plot(mean, height, "D", color=colour, ms=5, label=label)
        ratio = statistics.geometric_mean(_ratios(results))
        axes.text(1.01, place, f"{ratio:.1f}x", transform=axes.get_yaxis_transform(), va="center")
        axes.axhline(place + 0.53, color="0.9", lw=1)
    axes.axvline(1, color="black", lw=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(ylim=(len(groups) - 0.47, -0.47), title=title)
    axes.set_xlabel("Time over jaxscatter's. Dots are cases, and diamonds their geometric mean.")
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False
    )
    figure.savefig(path, dpi=110)
