"""Where a call will run, and which implementation it gets."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax.interpreters import mlir

from jaxscatter._cpu import abi
from jaxscatter._dtypes import is_narrow_float, kind
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering import origins

# Below these element counts a kernel saves less than it costs to compile and to lose fusion.
SMALLEST_NATIVE_WORK = 1 << 15
SMALLEST_NATIVE_COPY = 1 << 20
# XLA converts a whole table of floats with fewer bytes than this at each scatter.
_NARROWEST_IN_PLACE = 4 if jaxlib.version.__version_info__ < (0, 12, 2) else 2


@dataclasses.dataclass(frozen=True)
class Target:
    """How a call will run.

    Attributes:
      native: whether the CPU kernel runs it.
      ordered: whether its updates are applied in row-major order. StableHLO leaves the order open,
        so XLA is trusted only by default and on one CPU, where its scatter is a single loop.
      reason: why it gets that implementation, as a clause that can follow "because".
      has_float64: whether every platform that the program is for has it in hardware.
    """

    native: bool
    ordered: bool
    reason: str
    has_float64: bool = True


Choice = tuple[str, Layout, Target]
_CHOICES: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def recorded() -> Iterator[list[Choice]]:
    """Lists the name, layout and target of each primitive that is lowered meanwhile."""
    choices: list[Choice] = []
    token = _CHOICES.set(choices)
    try:
        yield choices
    finally:
        _CHOICES.reset(token)


def choose(ctx: Any, indexing: Indexing, layout: Layout, table: Any = None) -> Target:
    """`table` is the lowered value of the table that a scatter updates."""
    chosen = _choose(ctx, indexing, layout, table)
    if (choices := _CHOICES.get()) is not None:
        choices.append((ctx.primitive.name, layout, chosen))
    return chosen


def _choose(ctx: Any, indexing: Indexing, layout: Layout, table: Any) -> Target:
    has_float64 = "tpu" not in ctx.module_context.platforms
    if indexing.implementation == "xla":
        return Target(False, False, 'implementation="xla" asks for it', has_float64)
    elsewhere = _why_not_one_cpu(ctx.module_context)
    obstacle = elsewhere or _why_no_kernel([aval.dtype for aval in ctx.avals_in])
    if indexing.implementation == "native":
        if obstacle:
            raise ValueError(
                f'jaxscatter: implementation="native" cannot run here, because {obstacle}. '
                "Pass implementation=None to use the CPU kernel only where it can run."
            )
        return Target(True, True, 'implementation="native" asks for it')
    if obstacle:
        return Target(False, not elsewhere, obstacle, has_float64)
    if math.prod(layout.values) >= SMALLEST_NATIVE_WORK:
        return Target(True, True, f"it has at least {SMALLEST_NATIVE_WORK:,} values")
    if table is not None and _is_slow_in_xla(table, ctx.avals_in[0]):
        return Target(True, True, "XLA would make a pass over large data for a few updates")
    return Target(False, True, f"it has fewer than {SMALLEST_NATIVE_WORK:,} values")


def _is_slow_in_xla(table: Any, aval: Any) -> bool:
    """Whether XLA's pass over the whole table would outweigh a few updates."""
    if is_narrow_float(aval.dtype) and aval.dtype.itemsize < _NARROWEST_IN_PLACE:
        return aval.size >= SMALLEST_NATIVE_WORK
    return aval.size >= SMALLEST_NATIVE_COPY and not origins.find(table, aval).writable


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
        info: Any = {"integer": jnp.iinfo, "float": jnp.finfo}.get(kind(dtype))
        if info and info(dtype).bits < 8:
            return f"{dtype} is narrower than a byte"
    return None if abi.is_compatible() else "this jaxlib has an unknown major version of XLA's FFI"
