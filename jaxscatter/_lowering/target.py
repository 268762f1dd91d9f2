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
OLD_XLA = jaxlib.version.__version_info__ < (0, 12, 2)
# XLA converts a whole table of floats with fewer bytes than this at each scatter.
_NARROWEST_IN_PLACE = 4 if OLD_XLA else 2


@dataclasses.dataclass(frozen=True)
class Target:
    """How a call will run.

    Attributes:
      native: whether the CPU kernel runs it.
      ordered: whether its updates are applied in row-major order. StableHLO leaves the order open,
        so XLA is trusted only by default and on one CPU, where its scatter is a single loop.
      reason: why it gets that implementation, as a clause that can follow "because".
      has_float64: whether every platform that the program is for has it in hardware.
      devices: how many XLA may spread it over.
      exported: whether it is for an artifact, which may yet be called on sharded arrays.
      loses_tables: whether XLA may drop a table's old values when it splits a scatter, as old
        versions do on a mesh of several axes if the arguments' shardings conflict.
    """

    native: bool
    ordered: bool
    reason: str
    has_float64: bool = True
    devices: int = 1
    exported: bool = False
    loses_tables: bool = False

    @property
    def is_one_cpu(self) -> bool:
        return self.ordered and self.devices == 1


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


def for_shards(ctx: Any, indexing: Indexing) -> Target:
    """The target of a call that is split over an explicit mesh. Each shard then gets its own."""
    module = ctx.module_context
    ordered = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    ordered &= indexing.implementation not in ("xla", "gpu")
    return Target(
        False, ordered, "it is split into shards", "tpu" not in module.platforms, _devices(module)
    )


def _choose(ctx: Any, indexing: Indexing, layout: Layout, table: Any) -> Target:
    devices, mesh = _devices(ctx.module_context), ctx.avals_out[0].sharding.mesh
    loses_tables = OLD_XLA and devices >= 4 and devices not in mesh.shape.values()
    exported = ctx.module_context.lowering_parameters.for_export
    machine = "tpu" not in ctx.module_context.platforms, devices, exported, loses_tables
    if indexing.implementation in ("xla", "gpu"):
        return Target(
            False, False, f'implementation="{indexing.implementation}" asks for it', *machine
        )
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
        return Target(False, not elsewhere, obstacle, *machine)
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
    if _devices(module) > 1:
        return "XLA partitions the program across devices (use explicit axes or jax.shard_map)"
    return None


def _devices(module: mlir.ModuleContext) -> int:
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def _why_no_kernel(dtypes: Sequence[np.dtype]) -> str | None:
    for dtype in dtypes:
        info: Any = {"integer": jnp.iinfo, "float": jnp.finfo}.get(kind(dtype))
        if info and info(dtype).bits < 8:
            return f"{dtype} is narrower than a byte"
    return None if abi.is_compatible() else "this jaxlib rejects the kernels' version of XLA's FFI"
