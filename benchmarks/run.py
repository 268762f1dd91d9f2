"""Times the suite and prints Markdown tables. A ratio is a peer's time over ours."""

import collections
import re
import statistics
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
import torch
from absl import app, flags

from benchmarks import harness, kernels, programs, reductions
from benchmarks.harness import JAX, OURS
from benchmarks.inputs import DISTRIBUTIONS, Inputs

SUITE = {
    "elements": kernels.elements,
    "scalars": kernels.scalars,
    "rows": kernels.rows,
    "reductions": reductions.reductions,
    "dtypes": kernels.dtypes,
    "batched": kernels.batched,
}
FAMILIES = SUITE | {
    "programs": programs.programs,
    "small": kernels.small,
    "eager": partial(kernels.small, eager=True),
}

_FAMILIES = flags.DEFINE_list("families", list(FAMILIES), "Which families to time.")
_DISTRIBUTIONS = flags.DEFINE_list("distributions", list(DISTRIBUTIONS), "How indices are drawn.")
_MATCH = flags.DEFINE_string("match", "", "Times only cases whose name has this pattern.")
_PEERS = flags.DEFINE_string("peers", "", "Times only peers whose name has this pattern.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "How many turns each contestant takes.")
_SEED = flags.DEFINE_integer("seed", 0, "If not 0, draws fresh shapes from this seed.")
_SCALE = flags.DEFINE_float("scale", 1, "Multiplies the update counts of scalars and rows.")


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _header(*cells: str) -> None:
    print()
    _row(*cells)
    _row(*["---"] * len(cells))


def _ratios(results: Sequence[dict[str, float]], peer: str | None) -> list[float]:
    """Against `peer`, or against the fastest one in each case."""
    ratios = []
    for times in results:
        theirs = [time for name, time in times.items() if name != OURS and peer in (name, None)]
        ratios += [min(theirs) / times[OURS]] if theirs else []
    return ratios


def _summarise(groups: dict[str, list[dict[str, float]]]) -> None:
    _header("Group", "Cases", "vs fastest", "worst", "vs JAX", "worst", "vs PyTorch", "worst")
    for group, results in groups.items():
        cells = []
        for peer in (None, JAX, "torch"):
            ratios = _ratios(results, peer)
            figures = (statistics.geometric_mean(ratios), min(ratios)) if ratios else ()
            cells += [f"{figure:.2f}" for figure in figures] or ["", ""]
        _row(group, len(results), *cells)


def main(_: Sequence[str]) -> None:
    bandwidth = harness.bandwidth()
    print(f"jax {jax.__version__}, torch {torch.__version__}, numpy {np.__version__}")
    print(f"{torch.get_num_threads()} threads, {bandwidth / 1e9:.0f} GB/s; times in ms")
    _header(
        "Family", "Case", "Indices", "Floor", "Ours", "JAX", "PyTorch", "Other", "Ratio", "Differ"
    )
    groups = collections.defaultdict(list)
    for family in _FAMILIES.value:
        for distribution in _DISTRIBUTIONS.value:
            for name, build in FAMILIES[family](Inputs(distribution, _SEED.value, _SCALE.value)):
                if not re.search(_MATCH.value, name):
                    continue
                case = build()
                wanted = re.compile(f"{OURS}|{_PEERS.value}")
                case.contestants = {n: f for n, f in case.contestants.items() if wanted.search(n)}
                differ = harness.disagreeing(case)
                times = harness.measure(case, _ROUNDS.value)

                shown = {peer: f"{1e3 * time:.3g}" for peer, time in times.items()}
                named = [shown.pop(peer, "") for peer in (OURS, JAX, "torch")]
                others = ", ".join(f"{peer} {time}" for peer, time in shown.items())
                floor = f"{1e3 * case.traffic / bandwidth:.2g}" if case.traffic else ""
                ratio = "".join(f"{ratio:.2f}" for ratio in _ratios([times], None))
                _row(family, name, distribution, floor, *named, others, ratio, " ".join(differ))

                groups[family].append(times)
                if family == "elements" and name.startswith("add "):
                    groups["elements, add alone"].append(times)
    groups["suite"] = [times for family in SUITE for times in groups.get(family, ())]
    _summarise(groups)


if __name__ == "__main__":
    app.run(main)
