"""Checks and times the suite, and writes results.md and chart.png."""

import pathlib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
import torch
import tqdm
from absl import app, flags, logging

from benchmarks import (
    allocator,
    contended,
    fused,
    harness,
    kernels,
    programs,
    reductions,
    report,
    small,
)
from benchmarks.inputs import DISTRIBUTIONS, Inputs

SUITE = {
    "Elements": kernels.elements,
    "Scalars": kernels.scalars,
    "Rows": kernels.rows,
    "Reductions": reductions.reductions,
    "Dtypes": kernels.dtypes,
    "Batched": kernels.batched,
    "Fused": fused.fused,
    "Programs": programs.programs,
}
FAMILIES = SUITE | {"Small": small.small, "Eager": partial(small.small, eager=True)}
FAMILIES["Contended"] = contended.contended
_USUAL = [name for name in FAMILIES if name != "Contended" or harness.ON_GPU]
_NEW_PAGES_BYTES = 32 << 20  # from here glibc's malloc maps new pages for each result

flags.adopt_module_key_flags(allocator)
_FAMILIES = flags.DEFINE_list("families", _USUAL, "Which families to time.")
_DISTRIBUTIONS = flags.DEFINE_list("distributions", list(DISTRIBUTIONS), "How indices are drawn.")
_MATCH = flags.DEFINE_string("match", "", "Times only cases whose name has this pattern.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "How many turns each contestant takes.")
_SEED = flags.DEFINE_integer("seed", 0, "If not 0, draws each case's shape and distribution.")
_SCALE = flags.DEFINE_float("scale", 1, "Multiplies the number of updates.")
_OUTPUT = flags.DEFINE_string("output", "build/benchmarks", "Where the table and the chart go.")


def _for_gpu(name: str, inputs: Inputs, build: Callable[[], harness.Case]) -> harness.Case:
    """The case with only the peers that run on the GPU."""
    drawn, case = inputs.random.bit_generator.state, build()
    peers = harness.OURS, harness.JAX, harness.TORCH
    case.contestants = {x: run for x, run in case.contestants.items() if x.startswith(peers)}
    if name.startswith(("update", "cache")):  # the peers' overwrites race, except on the CPU
        inputs.random.bit_generator.state = drawn
        with jax.default_device(jax.devices("cpu")[0]):
            expected = build().contestants[harness.JAX]()
        case.reference = lambda: expected
    return case


def main(_: Sequence[str]) -> None:
    allocator.select()
    logging.set_verbosity(logging.WARNING)
    warnings.filterwarnings("ignore", "Sparse")
    torch._dynamo.config.recompile_limit = 100
    read, write = harness.bandwidths()
    seed, results = _SEED.value, []
    passes = [Inputs(x, seed, _SCALE.value) for x in (["drawn"] if seed else _DISTRIBUTIONS.value)]
    cases = [
        (family, name, inputs, build)
        for family in _FAMILIES.value
        for inputs in passes
        for name, build in FAMILIES[family](inputs)
        if re.search(_MATCH.value, name)
    ]
    for family, name, inputs, build in (bar := tqdm.tqdm(cases, unit="case")):
        bar.set_postfix_str(name)
        if seed:
            inputs.draw_distribution()
        case = _for_gpu(name, inputs, build) if harness.ON_GPU else build()
        differing, written = harness.check(case)
        floors = case.traffic / read, written / write * (written >= _NEW_PAGES_BYTES)
        times = harness.measure(case, _ROUNDS.value)
        results.append(report.Result(family, name, inputs.distribution, times, *floors, differing))
        bar.write(" | ".join(report.cells(results[-1])))
        del case
        jax.clear_caches()

    groups = {family: [x for x in results if x.family == family] for family in FAMILIES}
    groups["Whole suite"] = [x for x in results if x.family in SUITE]
    groups = {name: members for name, members in groups.items() if members}
    machine = (
        jax.devices()[0].device_kind if harness.ON_GPU else f"{torch.get_num_threads()} threads"
    )
    setting = (
        f"{machine}, {allocator.name()}, jax {jax.__version__}, torch {torch.__version__}, "
        f"numpy {np.__version__}, seed {seed}"
    )
    pages = "" if harness.ON_GPU else f", and new pages are written at {write / 1e9:.0f} GB/s"
    head = f"{setting}. Memory is read at {read / 1e9:.0f} GB/s{pages}.\n\n{report.summary(groups)}"
    output = pathlib.Path(_OUTPUT.value)
    output.mkdir(parents=True, exist_ok=True)
    table, chart = allocator.file_name("results", "md"), allocator.file_name("chart", "png")
    (output / table).write_text(f"{head}\nTimes are in ms.\n\n{report.cases(results)}")
    report.chart(groups, setting, output / chart)
    print(f"{head}\nWrote {table} and {chart} in {output}.")


if __name__ == "__main__":
    app.run(main)
