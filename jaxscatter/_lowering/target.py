"""Where a call will run, and which implementation it gets."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxscatter._cpu import abi
from jaxscatter._dtypes import kind
from jaxscatter._layout import Indexing, Layout
from jaxscatter._lowering.logs import Log
from jaxscatter._lowering.preferences import OLD_XLA, Preference

_WITH_FLOAT64 = frozenset(("cpu", "cuda", "rocm", "gpu"))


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
      on_one_gpu: whether the program is compiled for a single NVIDIA device.
      in_shards: whether it is split over an explicit mesh. Each shard then gets its own target.
      plain_graph: whether it should become few operations and no control flow, however slow.
      has_kernels: whether its parts can run on CPU kernels, though no single one runs it.
      can_raise: whether such parts can raise for a bad index.
    """

    native: bool
    ordered: bool
    reason: str
    has_float64: bool = True
    devices: int = 1
    exported: bool = False
    loses_tables: bool = False
    on_one_gpu: bool = False
    in_shards: bool = False
    plain_graph: bool = False
    has_kernels: bool = False
    can_raise: bool = False

    @property
    def why_no_kernel(self) -> str | None:
        return None if self.native else self.reason


Choice = tuple[str, Layout, Target]
CHOICES = Log[Choice]()  # the name, layout and target of each primitive that is lowered
_MAY_RAISE = contextvars.ContextVar("", default=True)


@contextlib.contextmanager
def without_raising() -> Iterator[None]:
    """Makes the programs that are lowered meanwhile mark a bad index, as those for a GPU do."""
    token = _MAY_RAISE.set(False)
    try:
        yield
    finally:
        _MAY_RAISE.reset(token)


def choose(
    ctx: Any,
    indexing: Indexing,
    layout: Layout,
    prefer: Callable[[], Preference],
    why_not: Callable[[], str | None] = lambda: None,
) -> Target:
    """`prefer` is asked only if a kernel could run, and `why_not` only if one is wanted."""
    chosen = _choose(ctx, indexing, prefer)
    if chosen.native and (reason := why_not()):
        chosen = Target(False, True, reason)
    CHOICES.add((ctx.primitive.name, layout, chosen))
    return chosen


def for_shards(ctx: Any, indexing: Indexing) -> Target:
    module = ctx.module_context
    ordered = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    ordered &= indexing.implementation not in ("xla", "gpu")
    machine = _has_float64(module), devices(module)
    return Target(False, ordered, "it is split into shards", *machine, in_shards=True)


def without_kernel(ctx: Any, reason: str) -> Target:
    module = ctx.module_context
    on_one_cpu = not _why_not_one_cpu(module)
    machine = _has_float64(module), devices(module)
    has_kernels = on_one_cpu and abi.is_compatible()
    return Target(
        False, on_one_cpu, reason, *machine, has_kernels=has_kernels, can_raise=can_raise(ctx)
    )


def can_raise(ctx: Any) -> bool:
    """Whether the program runs on a single CPU device, where it can call our handlers."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    shards = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else 1
    on_one_cpu = shards == 1 and _why_not_one_cpu(module) is None
    return on_one_cpu and _MAY_RAISE.get() and abi.is_compatible()


def miscompiles_rows(ctx: Any, layout: Layout) -> bool:
    """Whether XLA could fail to partition a gather of rows.

    It does on three mesh axes, if the result's users split its rows in a way that the indices are
    not split.
    """
    mesh = ctx.avals_out[0].sharding.mesh
    splitting = [name for name in mesh.auto_axes if mesh.shape[name] > 1]
    return len(splitting) >= 3 and layout.row != 1 and jax.config.jax_use_shardy_partitioner  # type: ignore[attr-defined]


def _has_float64(module: mlir.ModuleContext) -> bool:
    return _WITH_FLOAT64.issuperset(module.platforms)


def _choose(ctx: Any, indexing: Indexing, prefer: Callable[[], Preference]) -> Target:
    count, mesh = devices(ctx.module_context), ctx.avals_out[0].sharding.mesh
    loses_tables = OLD_XLA and count >= 4 and count not in mesh.shape.values()
    exported = ctx.module_context.lowering_parameters.for_export
    on_one_gpu = tuple(ctx.module_context.platforms) == ("cuda",) and count == 1 and not exported
    machine = _has_float64(ctx.module_context), count, exported, loses_tables, on_one_gpu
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
    preference = prefer()
    return Target(preference.native, True, preference.reason)


def _why_not_one_cpu(module: mlir.ModuleContext) -> str | None:
    if module.lowering_parameters.for_export:
        return "exported programs hold only StableHLO"
    if tuple(module.platforms) != ("cpu",):
        return f"the program is for {', '.join(module.platforms)} and not for the CPU"
    if devices(module) > 1:
        return "XLA partitions the program across devices (use explicit axes or jax.shard_map)"
    return None


def devices(module: mlir.ModuleContext) -> int:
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
