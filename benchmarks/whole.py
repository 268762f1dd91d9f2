"""Checks and times whole programs under `accelerate` beside their peers, and writes whole.md."""

import dataclasses
import itertools
import pathlib
import re
import statistics
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from absl import app, flags, logging

import jaxscatter as js
from benchmarks import allocator, harness, report
from benchmarks.harness import JAX, OURS, TORCH
from benchmarks.inputs import DISTRIBUTIONS, Inputs
from benchmarks.models import PROGRAMS, Program, Sizes
from benchmarks.models.torch_versions import VERSIONS, tensors
from jaxscatter._cpu import schedule
from jaxscatter._lowering.backends import native

_MIB = 1 << 20
_LARGE = 16 * _MIB  # the memory mean covers steps with more temporaries than this under jit
_GPU_TOLERANCE = 1e-2  # matrix products are in TensorFloat-32 by default
_FORWARD, _TRAINING = _PASSES = "forward", "training"
_COMPILE = "compile"
_IN_TORCH = {TORCH: "eager PyTorch", _COMPILE: "torch.compile"}

flags.adopt_module_key_flags(allocator)
_MATCH = flags.DEFINE_string("match", "", "Runs cases whose 'Field name pass' has this pattern.")
_DISTRIBUTIONS = flags.DEFINE_list("distributions", list(DISTRIBUTIONS), "How indices are drawn.")
_PEERS = flags.DEFINE_list("peers", [JAX], "jax, and any of torch (eager) and compile (PyTorch's).")
flags.register_validator(
    _PEERS,
    lambda x: JAX in x and {*x} <= {JAX, *_IN_TORCH},
    "takes jax, and may add torch, compile",
)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "How many turns each contestant takes.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "If not 0, draws each case's shape and distribution.")
_SCALE = flags.DEFINE_float("scale", 1, "Multiplies the number of edges.")
_MEMORY_ONLY = flags.DEFINE_bool("memory_only", False, "Only compiles, and allocates no input.")
_OUTPUT = flags.DEFINE_string("output", "build/benchmarks", "Where the table goes.")
_SIZES = {
    x.name: flags.DEFINE_integer(x.name, None, f"Sets every program's {x.name}.", lower_bound=1)
    for x in dataclasses.fields(Sizes)
}

_HEADER = [
    *("Field", "Program", "Pass", "Indices", "Nodes, edges, features"),
    *("jit ms", "Ours ms", "Ratio"),
    *("jit MiB", "Ours MiB", "Ratio"),
    *("jit compiles, s", "Ours, s", "Ours over jit"),
]


def _torch_peers() -> list[str]:
    return [peer for peer in _IN_TORCH if peer in _PEERS.value and not _MEMORY_ONLY.value]


def _over_torch() -> str:
    names = [_IN_TORCH[peer] for peer in _torch_peers()]
    return f"Over {'the faster of ' * (len(names) > 1)}{' and '.join(names)}"


def _header() -> list[str]:
    times = [f"{_IN_TORCH[peer]} ms" for peer in _torch_peers()]
    return [*_HEADER, *times, _over_torch()] if times else _HEADER


@dataclasses.dataclass
class Result:
    """One case's figures, each by contestant. `times` is empty if it was not run, or was wrong.

    `left_out` has the reason for each of PyTorch's spellings that was not timed.
    """

    program: Program
    kind: str
    distribution: str
    sizes: dict[str, int]
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    temporaries: dict[str, int] = dataclasses.field(default_factory=dict)
    compiling: dict[str, float] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    wrong: bool = False

    @property
    def speed(self) -> float:
        return self.times[JAX] / self.times[OURS]

    @property
    def speed_over_torch(self) -> float | None:
        theirs = [self.times[peer] for peer in _IN_TORCH if peer in self.times]
        return min(theirs) / self.times[OURS] if theirs else None

    @property
    def saving(self) -> float:
        """Less than 1 MiB counts as 1 MiB, so that a case with almost none cannot carry a mean."""
        return max(self.temporaries[JAX], _MIB) / max(self.temporaries[OURS], _MIB)

    @property
    def compile_cost(self) -> float:
        return self.compiling[OURS] / self.compiling[JAX]

    def cells(self) -> list[str]:
        def figures(values: dict[str, Any], unit: float, ratio: float) -> list[str]:
            return [f"{x:.2f}" for x in (values[JAX] / unit, values[OURS] / unit, ratio)]

        untimed = ["", "", "wrong" if self.wrong else ""]
        in_torch = [1e3 * self.times.get(peer, 0) for peer in _torch_peers()]
        in_torch += [self.speed_over_torch] if in_torch else []
        return [
            *(self.program.field, self.program.name, self.kind, self.distribution),
            ", ".join(str(self.sizes[name]) for name in ("nodes", "edges", "features")),
            *(figures(self.times, 1e-3, self.speed) if self.times else untimed),
            *figures(self.temporaries, _MIB, self.saving),
            *figures(self.compiling, 1, self.compile_cost),
            *(f"{x:.2f}" if x else "" for x in in_torch),
        ]


def _sizes(program: Program, inputs: Inputs) -> dict[str, int]:
    given = {name: flag.value for name, flag in _SIZES.items() if flag.value}
    sizes = dataclasses.asdict(program.sizes) | given
    names = "edges", "nodes", "features"
    # The last number seeds the draw, or programs of one size would all get the same shape.
    *varied, _ = inputs.vary(*map(sizes.get, names), zlib.crc32(program.name.encode()))
    return sizes | dict(zip(names, varied, strict=True))


def _runner(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[[], Any]:
    """On a GPU the call is only queued, as the harness expects."""
    if harness.ON_GPU:
        return lambda: function(*arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def _add_torch(case: harness.Case, result: Result, arguments: Sequence[Any]) -> None:
    """Adds each spelling that runs and gives our result, and notes the others in `result`."""
    version, arguments = VERSIONS[result.program.name], tensors(arguments)
    sizes, training = Sizes(**result.sizes), result.kind == _TRAINING
    ours = case.contestants[OURS]()
    if _COMPILE in _torch_peers():
        torch.compiler.reset()  # past its limit of recompilations, it would run them eagerly
    for peer, spelling in itertools.product(_torch_peers(), version.spellings):
        name = f"{peer}/{spelling}"
        run = partial(version.call(spelling, sizes, training, peer == _COMPILE), *arguments)
        try:
            theirs = run()
        except Exception as error:  # the compiler's failures have no common class
            if peer != _COMPILE:
                raise
            reason = str(error).strip().partition("\n")[0]
            result.left_out[name] = f"it raises {type(error).__name__}: {reason}"
            continue
        if harness.agree(ours, theirs, case.tolerance):
            case.contestants[name] = run
        else:
            result.left_out[name] = "its result differs"


def _run(program: Program, kind: str, inputs: Inputs | None, sizes: dict[str, int]) -> Result:
    """Without `inputs` it only compiles."""
    result = Result(program, kind, inputs.distribution if inputs else "", sizes)
    if inputs:
        function, arguments = program.concrete(kind == _TRAINING, inputs, **sizes)
    else:
        function, arguments = program.abstract(kind == _TRAINING, **sizes)
    contestants = {}
    for name, wrap in {JAX: jax.jit, OURS: js.accelerate}.items():
        jax.clear_caches()  # or the second would reuse the first's traces
        start = time.perf_counter()
        wrapped = wrap(function)
        with mock.patch.object(native, "launch", wraps=native.launch) as launch:
            compiled = wrapped.lower(*arguments).compile()
        result.compiling[name] = time.perf_counter() - start
        scratch = max((call.args[0].tile_bytes for call in launch.call_args_list), default=0)
        temporaries = compiled.memory_analysis().temp_size_in_bytes
        result.temporaries[name] = temporaries + scratch * schedule.thread_count()
        contestants[name] = _runner(wrapped, arguments)
    if inputs:
        tolerance = max(program.tolerance, _GPU_TOLERANCE * harness.ON_GPU)
        case = harness.Case(contestants, tolerance=tolerance)
        try:
            harness.check(case)
        except AssertionError:
            result.wrong = True
        else:
            if _torch_peers() and program.name in VERSIONS:
                _add_torch(case, result, arguments)
            result.times = harness.measure(case, _ROUNDS.value)
    return result


def _is_large(result: Result) -> bool:
    return result.temporaries[JAX] > _LARGE


def _summary(results: Sequence[Result]) -> str:
    def figure(ratios: Sequence[float], worst: Callable[..., float] = min) -> str:
        return f"{statistics.geometric_mean(ratios):.2f} ({worst(ratios):.2f})" if ratios else ""

    groups: dict[str, list[Result]] = {}
    for key in (lambda x: x.program.field, lambda x: f"All {x.kind}", lambda _: "All"):
        for result in results:
            groups.setdefault(key(result), []).append(result)
    rows = [
        [
            name,
            len(group),
            figure([x.speed for x in group if x.times]),
            figure([x.saving for x in group if x.kind == _TRAINING and _is_large(x)]),
            figure([x.compile_cost for x in group], max),
        ]
        for name, group in groups.items()
    ]
    header = ["Programs", "Cases", "Faster by", "Less memory by", "Compiling, over jit"]
    if _torch_peers():
        header += ["Cases in PyTorch", _over_torch()]
        for row, group in zip(rows, groups.values(), strict=True):
            ratios = [x.speed_over_torch for x in group if x.speed_over_torch]
            row += [len(ratios), figure(ratios)]
    text = (
        f"{report.table(header, rows)}\nMeans are geometric, with the worst case in brackets. "
        f"The memory mean covers training steps with over {_LARGE // _MIB} MiB of XLA temporaries "
        "under jit, and counts less than 1 MiB as 1 MiB.\n"
    )
    if growth := [x.temporaries[OURS] - x.temporaries[JAX] for x in results if not _is_large(x)]:
        text += f"Cases with less grow by at most {max(0, *growth) / _MIB:.2f} MiB.\n"
    return text


def _left_out(results: Sequence[Result]) -> str:
    notes = [
        f"Left out {name} for {x.program.name} {x.kind} on {x.distribution}: {reason}."
        for x in results
        for name, reason in x.left_out.items()
    ]
    absent = dict.fromkeys(x.program.name for x in results if x.program.name not in VERSIONS)
    if absent and _torch_peers():
        notes.append(f"No PyTorch version: {', '.join(absent)}.")
    return "".join(f"\n{note}\n" for note in notes)


def _setting() -> str:
    machine = (
        jax.devices()[0].device_kind if harness.ON_GPU else f"{torch.get_num_threads()} threads"
    )
    return (
        f"{machine}, {allocator.name()}, jax {jax.__version__}, torch {torch.__version__}, "
        f"seed {_SEED.value}, scale {_SCALE.value:g}."
    )


def main(_: Sequence[str]) -> int:
    allocator.select()
    logging.set_verbosity(logging.WARNING)
    warnings.filterwarnings("ignore", "Sparse")
    seed, memory_only = _SEED.value, _MEMORY_ONLY.value
    cases = [
        (program, kind)
        for program in PROGRAMS.values()
        for kind in _PASSES
        if re.search(_MATCH.value, f"{program.field} {program.name} {kind}")
    ]
    if not cases:
        raise app.UsageError(f"--match selects nothing. The programs: {', '.join(PROGRAMS)}.")
    # What is compiled does not depend on the indices' values.
    distributions = ["drawn"] if seed or memory_only else _DISTRIBUTIONS.value
    results, skipped = [], {}
    print(report.table(_header(), []), end="", flush=True)
    for program, kind in cases:
        if reason := program.missing():
            skipped[program.name] = reason
            continue
        for distribution in distributions:
            inputs = Inputs(distribution, seed, _SCALE.value)
            if seed:  # a case draws the same whichever others are selected
                inputs.random = np.random.default_rng([seed, *f"{program.name} {kind}".encode()])
                inputs.draw_distribution()
            sizes = _sizes(program, inputs)
            results.append(_run(program, kind, None if memory_only else inputs, sizes))
            print(f"| {' | '.join(results[-1].cells())} |", flush=True)

    wrong = [f"{x.program.name} {x.kind} on {x.distribution}" for x in results if x.wrong]
    head = f"{_setting()}\n\n{_summary(results)}{_left_out(results)}"
    head += "".join(f"\nSkipped {name}: {reason}.\n" for name, reason in skipped.items())
    head += "".join(f"\nWrong: {name} differs from jit, and was not timed.\n" for name in wrong)
    output = pathlib.Path(_OUTPUT.value)
    output.mkdir(parents=True, exist_ok=True)
    table = report.table(_header(), [x.cells() for x in results])
    file_name = allocator.file_name("whole", "md")
    (output / file_name).write_text(f"{head}\n{table}")
    print(f"\n{head}\nWrote {file_name} in {output}.")
    return 1 if wrong else 0


if __name__ == "__main__":
    app.run(main)
