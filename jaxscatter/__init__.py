"""Scatter, gather and segment operations for JAX, with exact derivatives and fast CPU kernels.

There are three ways to index: one index for each element (`scatter_elements`, `gather_elements`),
one for each slice (`scatter_slices`, `gather_slices` and the `segment_*` functions), and index
tuples (`scatter_nd`, `gather_nd`). `gather_reduce` gathers, weighs and reduces in one pass, and
`Segments` prepares ids for reuse. `accelerate` takes the place of `jax.jit`, and fuses the gathers
and scatters of a whole function, JAX's own included. The other functions share these keywords:

    mode: what an index out of range does.
        "strict" (the default) raises. Where compiled code cannot, as on a GPU, the result and its
        derivatives hold NaN. Segment ids are strict too by default, except for padding: a negative
        id, or `num_segments` itself.
        "drop" or "fill" ignores it, and a gather reads 0 or JAX's fill value. "clip" moves it to
        the nearest position, and "wrap" takes it modulo the axis. "checkify" marks the result and
        reports to `jax.experimental.checkify`. "promise_in_bounds" leaves the result unspecified,
        but memory safe.
    wrap_negative_indices: whether -1 is the last position. True, but never for segment ids.
    indices_are_sorted, unique_indices: promises that may speed a call up. No derivative needs them.
    deterministic: whether every run must give the same bits on a GPU, as it does on the CPU.
    implementation: "xla" for plain StableHLO, "native" for the CPU kernel, or None for the faster.
        "gpu" is StableHLO with algorithms that spare a GPU's atomics.
    out_sharding: the sharding of the result, on a mesh with explicit axes.

Examples:
  >>> js.scatter_add(jnp.zeros(3), [0, 2, 7], 1.0, mode="drop")
  Array([1., 0., 1.], dtype=float32)
"""

from jaxscatter._accelerate import accelerate
from jaxscatter._explain import explain
from jaxscatter._lowering import rules as _rules  # noqa: F401 (registers them)
from jaxscatter._ops.gathers import gather, gather_elements, gather_nd, gather_slices
from jaxscatter._ops.messages import gather_reduce
from jaxscatter._ops.prepared import Segments
from jaxscatter._ops.scatters import scatter_add, scatter_elements, scatter_nd, scatter_slices
from jaxscatter._ops.segments import (
    segment_argmax,
    segment_argmin,
    segment_count,
    segment_log_softmax,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_std,
    segment_sum,
    segment_var,
)

__all__ = [
    "Segments",
    "accelerate",
    "explain",
    "gather",
    "gather_elements",
    "gather_nd",
    "gather_reduce",
    "gather_slices",
    "scatter_add",
    "scatter_elements",
    "scatter_nd",
    "scatter_slices",
    "segment_argmax",
    "segment_argmin",
    "segment_count",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_var",
]
