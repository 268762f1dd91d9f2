"""Compiles programs for an H100 with no GPU present, and checks what XLA made of them.

Needs jax 0.12.2 and its CUDA wheels: `pip install ".[test]" "jax[cuda13]"`. Nothing is run.
"""

import dataclasses
import pathlib
import re
import tempfile

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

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
    text: str


def h100():
    card = " ".join(f"{field}: {value}" for field, value in _CARD.items())
    config = f'platform_name: "CUDA" gpu_device_info {{ {card} }} dnn_version_info {{ major: 9 }}'
    return topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")


def compile_for(device, function, *arguments, **options):
    """Each argument is a shape and a dtype. Data is donated, so that no copy is counted."""
    placed = [jax.ShapeDtypeStruct(*x, sharding=SingleDeviceSharding(device)) for x in arguments]
    with tempfile.TemporaryDirectory() as dump:
        compiled = (
            jax.jit(function, donate_argnums=0)
            .lower(*placed)
            .compile({"xla_dump_to": dump, "xla_dump_emitter_re": "ptx", **options})
        )
        ptx = "".join(path.read_text() for path in pathlib.Path(dump).glob("*.ptx"))
    assert ".entry" in ptx
    text = compiled.as_text()
    launches = re.findall(r" (?:fusion|custom-call|sort)\(", text[text.index("\nENTRY") :])
    swaps, atomics = (len(re.findall(x, ptx)) for x in (r"atom\S*\.cas", r"\s(?:atom|red)\."))
    temporary = compiled.memory_analysis().temp_size_in_bytes / MIB
    return Compiled(len(launches), swaps, atomics, temporary, text)
