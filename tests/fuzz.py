"""Checks kernels, XLA and the reference loop against each other, with guarded memory.

The long run: `python -m tests.fuzz --programs 2000 --inputs 50`.
"""

import collections
import faulthandler
from functools import partial

import jax
import numpy as np
from absl import app, flags

from tests.support import ON_CPU, fake_xla
from tests.support.problems import Edges, Problem

# Unconstrained draws seldom reach tiles, ranges or copies of the table.
_DRAWS = (
    *[Problem.draw] * 3,
    partial(Problem.draw, form="elements", rank=3),
    partial(Problem.draw, rank=1, budget=30, updates=900),
    Edges.draw,
    Edges.draw,
)


def run(seeds, inputs):
    """Returns how many inputs reached each way of scheduling."""
    reached = collections.Counter()
    for seed in seeds:
        random, runtime = np.random.default_rng(seed), fake_xla.Runtime()
        with jax.enable_x64(True), fake_xla.small_machine(random), runtime.installed():
            check = _DRAWS[seed % len(_DRAWS)](random).checker(random, ON_CPU)
            for _ in range(inputs):
                runtime.threads = int(random.choice([0, 1, 2, 5]))
                runtime.at_end, runtime.late = random.random(2) < (0.5, 0.2)
                try:
                    check()
                except Exception as error:
                    error.add_note(f"The seed was {seed}.")
                    raise
                reached.update({"cases", *_schedules(runtime.plans)})
                runtime.plans.clear()
        if seed % 100 == 99:
            jax.clear_caches()
    return reached


def _schedules(plans):
    for plan, kernels in plans:
        axes = [axis for nest in plan.nests for axis in nest.axes]
        found = {
            "one task": plan.tasks == 1,
            "many tasks": plan.tasks > 1,
            "tiles": plan.tile_bytes > 64,
            "copies": any(any(axis.jumps.values()) for axis in axes),
            "owners": any(kernel.loop == "owned" for kernel in kernels),
            "rows": any(kernel.width != 1 and kernel.coordinates for kernel in kernels),
            "ranges": any(kernel.loop == "bounds" for kernel in kernels),
            "held rows": any(kernel.holds for kernel in kernels),
            "past the cache": any(kernel.bypasses_cache for kernel in kernels),
            "prefetching": any(kernel.lookahead for kernel in kernels),
        }
        yield from (name for name, present in found.items() if present)


if __name__ == "__main__":
    first = flags.DEFINE_integer("seed", 0, "The first program's seed.")
    programs = flags.DEFINE_integer("programs", 2000, "How many calls to draw and compile.")
    inputs = flags.DEFINE_integer("inputs", 50, "How many inputs to draw for each.")
    faulthandler.enable()
    app.run(lambda _: print(run(range(first.value, first.value + programs.value), inputs.value)))
