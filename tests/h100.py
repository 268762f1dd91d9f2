"""Compiles programs for an H100 with no GPU present, and checks what XLA made of them.

Needs jax 0.12.2 and its CUDA wheels: `pip install ".[test]" "jax[cuda13]"`. Then
`python -m tests.h100` prints a table. Nothing is run.
"""

import dataclasses
import pathlib
import re
import tempfile
import warnings
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import make_single_device_sharding

import jaxscatter as js
from benchmarks.models import PROGRAMS

MIB = 1 << 20
UPDATES, WIDTH, POSITIONS = 1 << 20, 128, 100_000
ROWS_MIB = UPDATES * WIDTH * 4 // MIB

_CARD = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * MIB,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("block", "core")},
    **{f"thread_dim_limit_{x}": n for x, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{x}": 2**n - 1 for x, n in zip("xyz", (31, 16, 16), strict=True)},
    **{f"{x}_version": '"13.0.0"' for x in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
    "cub_version": '"3.1.2"',
}


@dataclasses.dataclass
class Compiled:
    kernels: int
    swaps: int
    atomics: int
    temporary_mib: float
    readers: int  # of the last argument, which holds the updates


def h100():
    card = " ".join(f"{field}: {value}" for field, value in _CARD.items())
    config = f'platform_name: "CUDA" gpu_device_info {{ {card} }} dnn_version_info {{ major: 9 }}'
    return topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")


def compile_for(device, function, *arguments, **options):
    """Each argument is a shape and a dtype. Data is donated, so that no copy is counted."""
    placed = [
        jax.ShapeDtypeStruct(*x, sharding=make_single_device_sharding(device)) for x in arguments
    ]
    with tempfile.TemporaryDirectory() as dump:
        compiled = (
            jax.jit(function, donate_argnums=0)
            .lower(*placed)
            .compile({"xla_dump_to": dump, "xla_dump_emitter_re": "ptx", **options})
        )
        ptx = "".join(path.read_text() for path in pathlib.Path(dump).glob("*.ptx"))
    assert ".entry" in ptx
    text = compiled.as_text()
    entry = text[text.index("\nENTRY") :]
    launches = re.findall(r" (?:fusion|custom-call|sort)\(", entry)
    last = re.search(rf"(%\S+) = \S+ parameter\({len(arguments) - 1}\)", entry)
    readers = len(re.findall(rf"{re.escape(last[1])}[,)]", entry)) if last else 0
    swaps, atomics = (len(re.findall(x, ptx)) for x in (r"atom\S*\.cas", r"\s(?:atom|red)\."))
    temporary = compiled.memory_analysis().temp_size_in_bytes / MIB
    return Compiled(len(launches), swaps, atomics, temporary, readers)


def _rows(dtype="f4", positions=POSITIONS, row=(WIDTH,)):
    return ((positions, *row), dtype), ((UPDATES,), "i4"), ((UPDATES, *row), dtype)


def _scatter(reduction, **options):
    return partial(js.scatter_slices, reduction=reduction, **options)


def _segments(name, **options):
    return lambda table, ids, x: getattr(js, f"segment_{name}")(x, ids, len(table), **options)


def _with_backward(function):
    def run(table, ids, x):
        result, pull = jax.vjp(partial(function, table, ids), x)
        return result, pull(table)

    return run


def _lookup_gradient(table, ids, x):
    return jax.linear_transpose(partial(js.gather_slices, indices=ids, deterministic=True), table)(
        x
    )


def _messages(table, ids, x):
    return js.gather_reduce(table, ids[::-1], ids, len(table), weights=x[:, 0], deterministic=True)


def _builtin(name):
    return lambda table, ids, x: getattr(table.at[ids], name)(x)


GPU, ORDERED, BF16 = {"implementation": "gpu"}, {"deterministic": True}, jnp.bfloat16
TENTH = 330  # of the temporaries of XLA's deterministic mode

# The function, its arguments, and the most kernels, atomics and MiB of temporaries. None may swap.
OURS = {
    "add, scalars": (_scatter("add"), _rows(row=()), 3, 1, 1),
    "add": (_scatter("add"), _rows(), 17, 9, 64),
    "add, into 2^20 rows": (_scatter("add"), _rows(positions=UPDATES), 18, 10, 16),
    "mean": (_segments("mean"), _rows(), 6, 5, 100),
    "add, int32": (_scatter("add"), _rows("i4"), 6, 4, 1),
    "add, bfloat16": (_scatter("add"), _rows(BF16), 18, 9, 105),
    "update": (_scatter("update"), _rows(), 8, 1, 8),
    "update, bfloat16": (_scatter("update"), _rows(BF16), 8, 1, 8),
    "add, deterministic": (_scatter("add", **ORDERED), _rows(), 45, 0, TENTH),
    "add, deterministic, bfloat16": (_scatter("add", **ORDERED), _rows(BF16), 45, 0, TENTH),
    "gradient of a gather, deterministic": (_lookup_gradient, _rows(), 45, 0, TENTH),
    "gather_reduce, deterministic": (_messages, _rows(), 45, 0, TENTH),
    "add, 16 bins": (_scatter("add"), _rows(positions=16, row=()), 5, 0, 9),
    "add, 256 bins": (_scatter("add"), _rows(positions=256, row=()), 6, 1, 1),
    'add, hot int32 rows, "gpu"': (_scatter("add", **GPU), _rows("i4"), 14, 12, 16),
    "min": (_scatter("min"), _rows(), 11, 12, 70),
    'max, bfloat16, "gpu"': (_scatter("max", **GPU), _rows(BF16), 12, 12, 80),
    'max and backward, "gpu"': (_with_backward(_segments("max", **GPU)), _rows(), 16, 12, 200),
}
# These show that the counts can tell: a minimum must swap, and the last must be large.
BUILTINS = {
    "JAX's add, bfloat16": (_builtin("add"), _rows(BF16), {}),
    "JAX's min": (_builtin("min"), _rows(), {}),
    "JAX's add": (_builtin("add"), _rows(), {}),
    "JAX's add, deterministic": (_builtin("add"), _rows(), {"xla_gpu_deterministic_ops": True}),
}


def whole_programs(device):
    """Training steps at 16M edges x 128 must need a tenth of `jit`'s temporaries."""
    for name in ("gatv2", "schnet", "edge_mlp"):
        step, shapes = PROGRAMS[name].abstract(True, nodes=1 << 18, edges=1 << 24, features=128)
        sharding = make_single_device_sharding(device)
        shapes = jax.tree.map(lambda x, own=sharding: x.update(sharding=own), shapes)
        theirs, ours = (
            wrap(step).lower(*shapes).compile().memory_analysis().temp_size_in_bytes / MIB
            for wrap in (jax.jit, js.accelerate)
        )
        print(f"| {name} step: jit; accelerate | | | {theirs:.0f}; {ours:.0f} |", flush=True)
        assert 10 * ours <= theirs


def main():
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", "Some donated buffers")
    (device,) = h100().devices
    print("| Program | Kernels | Compare-and-swap | Temporaries, MiB |\n|---|---|---|---|")

    def compiled(name, function, arguments, **options):
        x = compile_for(device, function, *arguments, **options)
        print(f"| {name} | {x.kernels} | {x.swaps} | {x.temporary_mib:.0f} |", flush=True)
        return x

    _, least, _, ordered = (
        compiled(name, f, x, **options) for name, (f, x, options) in BUILTINS.items()
    )
    assert least.swaps and ordered.temporary_mib > ROWS_MIB
    whole_programs(device)
    for name, (function, arguments, kernels, atomics, mib) in OURS.items():
        x = compiled(name, function, arguments)
        assert (
            not x.swaps and x.kernels <= kernels and x.atomics <= atomics and x.temporary_mib <= mib
        ), x
        assert name != "add" or x.readers == 1, x


if __name__ == "__main__":
    main()
