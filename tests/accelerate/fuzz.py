"""Compares `accelerate(f)` with `jax.jit(f)` on random programs.

    python -m tests.accelerate.fuzz --programs 20000 --seed 0

Program k has the seed `seed + k`, so `--seed N --programs 1` repeats one, on the same JAX.
"""

import argparse
import collections
import contextlib
import dataclasses
import faulthandler
import functools
import gc
import math
import sys
import time
import traceback
from random import Random
from unittest import mock

import jax

import jaxscatter as js
from jaxscatter._lowering.backends import tiled
from tests.accelerate.builder import NARROW, Unsuitable
from tests.accelerate.cases import draw_case, draw_layers, settings
from tests.accelerate.compare import difference, rounding_error
from tests.support.tiles import at_any_size

PROGRAMS_BETWEEN_CLEARING = 250  # live executables use up the process's memory maps
MOST_DRAWS = 50


@dataclasses.dataclass
class Summary:
    programs: int = 0
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    features: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    transformations: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    events: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def __str__(self):
        lines = []
        for title in "features", "transformations", "events":
            counts = sorted(getattr(self, title).items())
            lines += [f"Programs by {title}:", *(f"{n:8}  {name}" for name, n in counts)]
        kinds = collections.defaultdict(list)
        for seed, report in self.failures.items():
            kinds[report.splitlines()[0].split(": ")[1]].append(seed)
        lines += [f"Failed with {kind}: {seeds}" for kind, seeds in kinds.items()]
        return "\n".join([*lines, f"{self.programs} programs, {len(self.failures)} failed"])


def accepted_case(random, x64, summary):
    """A case that JAX can run, and its results."""
    layers, refusal = draw_layers(random), None
    for _ in range(MOST_DRAWS):
        try:
            case = draw_case(random, layers, x64)
        except Unsuitable:
            continue
        try:
            return case, case.run(jax.jit)
        except Exception as error:
            refusal = error
            summary.events[f"redrawn after {type(error).__name__}: {str(error)[:60]!r}"] += 1
    raise RuntimeError(f"JAX refused {MOST_DRAWS} draws in a row") from refusal


def excuse(case, actual, expected, accelerated):
    """Why a difference is JAX's own. These runs are too slow to make for every program."""
    if case.program.dtypes.intersection(NARROW):
        slack = 4 * rounding_error(expected, case.widened().run(jax.jit))
        if not difference(case, actual, expected, slack):
            return "passed within the reference's own rounding error"
    # XLA simplifies some products with NaN, depending on what it sees at once.
    if not difference(case, actual, case.run(lambda f, **_: f, jit=False)):
        return "passed by agreeing with JAX without jit"
    if not difference(case, *(case.run(f, simplifies=False) for f in (accelerated, jax.jit))):
        return "passed without XLA's algebraic simplifier"
    # Unoptimised code fuses a multiply and an add in only some copies of one expression.
    usual = dataclasses.replace(case, optimised=True)
    if not case.optimised and not difference(case, usual.run(accelerated), usual.run(jax.jit)):
        return "passed with XLA's default options"
    # `jnp.take` cuts an index to 32 bits before it checks the range, though its gradient does not.
    if jax.config.jax_enable_x64 and "jnp.take(" in case.program.text:
        near = case.saturated()
        if not difference(case, near.run(accelerated), near.run(jax.jit)):
            return "passed with indices that fit in 32 bits"
    # In a loop, jax 0.10.2 loses a custom derivative at second order. Without jit it unrolls loops.
    with jax.disable_jit(), contextlib.suppress(ValueError):  # it cannot unroll an empty one
        if not difference(case, actual, case.run(lambda f, **_: f, jit=False)):
            return "passed by agreeing with JAX's unrolled loops"
    return None


def check(seed, accelerate, summary, show=False):
    random = Random(seed)
    x64 = random.random() < 0.12
    # The programs are small, so most would never get a generated loop.
    with (
        settings(x64),
        mock.patch.object(tiled, "FEWEST_EDGES", 16 if seed % 8 else math.inf),
        at_any_size() if seed % 3 else contextlib.nullcontext(),
    ):
        case, expected = accepted_case(random, x64, summary)
        if show:
            print(f"seed {seed}, {x64=}\n{case}\n", flush=True)
        accelerated = functools.partial(accelerate, **case.keywords)
        try:
            actual = case.run(accelerated)
        except Exception as error:
            problem = f"{type(error).__name__}\n{traceback.format_exc(limit=-12)}"
        else:
            problem = difference(case, actual, expected)
            if problem and (reason := excuse(case, actual, expected, accelerated)):
                summary.events[reason] += 1
                problem = None
    summary.programs += 1
    summary.transformations[case.transformation] += 1
    summary.features.update(case.program.features)
    summary.features[f"budget: {case.keywords.get('budget', 'default')}"] += 1
    summary.features.update(["x64"] * x64 + ["fully optimised"] * case.optimised)
    if problem:
        command = f"python -m tests.accelerate.fuzz --seed {seed} --programs 1"
        summary.failures[seed] = f"seed {seed}: {problem}\n{x64=}, {case}\nRepeat with: {command}\n"


def run(seeds, accelerate, show=False):
    """Checks a program for each seed, and prints failures as they come."""
    summary, start = Summary(), time.process_time()
    for seed in seeds:
        check(seed, accelerate, summary, show)
        if seed in summary.failures:
            print(summary.failures[seed], flush=True)
        if summary.programs % PROGRAMS_BETWEEN_CLEARING == 0:
            jax.clear_caches()
            cost = (time.process_time() - start) / summary.programs
            print(f"to seed {seed}: {len(summary.failures)} failed, {cost:.3f} s each", flush=True)
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument("--show", action="store_true", help="print each program, to find a crash")
    options = parser.parse_args()
    faulthandler.enable()
    # These only cost time here.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    gc.set_threshold(200_000)
    seeds = range(options.seed, options.seed + options.programs)
    summary = run(seeds, js.accelerate, options.show)
    print(summary)
    return bool(summary.failures)


if __name__ == "__main__":
    sys.exit(main())
