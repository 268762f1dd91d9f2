"""Where a call will run, and which implementation it gets."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxscatter._cpu import abi
from jaxscatter._dtypes import kind
from jaxscatter._layout import Indexing, Layout

# Below these element counts a kernel saves less than it costs to compile and to lose fusion.
SMALLEST_NATIVE_VALUES = 1 << 15
SMALLEST_NATIVE_TABLE = 1 << 15


@dataclasses.dataclass(frozen=True)
class Target:
    """Attributes:
    native: whether the CPU kernel runs the call.
    ordered: whether updates are applied one by one in row-major order. StableHLO leaves the order
      open, so this holds for XLA only where it is left to us and runs its one CPU loop.
    """

    native: bool
    ordered: bool


def choose(
    ctx: mlir.LoweringRuleContext, indexing: Indexing, layout: Layout, writes_table: bool
) -> Target:
    if indexing.implementation == "xla":
        return Target(native=False, ordered=False)
    elsewhere = _why_not_one_cpu(ctx.module_context)
    obstacle = elsewhere or _why_no_kernel([aval.dtype for aval in ctx.avals_in])  # type: ignore
    if indexing.implementation == "native":
        if obstacle:
            raise ValueError(
                f'jaxscatter: implementation="native" cannot run here, because {obstacle}. '
                "Pass implementation=None to use the CPU kernel only where it can run."
            )
        return Target(native=True, ordered=True)
    native = not obstacle and (
        math.prod(layout.values) >= SMALLEST_NATIVE_VALUES
        or (writes_table and math.prod(layout.table) >= SMALLEST_NATIVE_TABLE)
    )
    return Target(native, ordered=not elsewhere)


def _why_not_one_cpu(module: mlir.ModuleContext) -> str | None:
    if module.lowering_parameters.for_export:
        return "exported programs hold only StableHLO"
    if tuple(module.platforms) != ("cpu",):
        return f"the program is for {', '.join(module.platforms)} and not for the CPU"
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = math.prod(
            n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes
        )
    else:
        devices = axes.num_devices
    if devices > 1:
        return "XLA partitions the program across devices (use jax.shard_map over all mesh axes)"
    return None


def _why_no_kernel(dtypes: Sequence[np.dtype]) -> str | None:
    for dtype in dtypes:
        info = {"integer": jnp.iinfo, "float": jnp.finfo}.get(kind(dtype))
        if info and info(dtype).bits < 8:
            return f"{dtype} is narrower than a byte"
    return None if abi.is_compatible() else "this jaxlib has an unknown major version of XLA's FFI"
