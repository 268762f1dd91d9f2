"""The functions of torch_scatter, with its names, argument order and defaults, on JAX arrays.

Each function returns a new array: `out` gives the values to start from, and is not modified. With a
traced index, pass `dim_size` or `out`. Beyond torch_scatter's arguments, each function takes
`deterministic` and `implementation`, and `mode` if it has an `index`: see `help(jaxscatter)`.

Examples:
  >>> from jaxscatter.frontends import torch_scatter
  >>> torch_scatter.scatter_sum([1.0, 2.0, 4.0], [1, 1, -1], dim_size=2, mode="drop")
  Array([0., 3.], dtype=float32)
"""

from collections.abc import Mapping
from typing import Unpack

import jax

import jaxscatter as js
from jaxscatter._ops.options import ExecutionOptions, ReductionName, as_flag
from jaxscatter._ops.values import Input
from jaxscatter.frontends._torch_groups import (
    by_index,
    by_indptr,
    expanded,
    read_by_index,
    read_by_indptr,
)
from jaxscatter.frontends._torch_index import Options, as_reduction

__all__ = [
    "broadcast",
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

_Reductions = Mapping[str, ReductionName]
_SEGMENT: _Reductions = {"sum": "add", "add": "add", "mean": "mean", "min": "min", "max": "max"}
_SCATTER: _Reductions = {**_SEGMENT, "mul": "mul"}


def scatter(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    **options: Unpack[Options],
) -> jax.Array:
    """Reduces the entries of `src` into the slots along `dim` that `index` names.

    Args:
      src: the array to reduce.
      index: integers that broadcast to `src`. A vector lies along `dim`, and any other rank along
        the leading axes.
      dim: the axis to reduce.
      out: values for the slots to start from, which take part in the reduction.
      dim_size: the number of slots, if there is no `out`. By default the largest index plus one.
      reduce: "sum", "add", "mul", "mean", "min" or "max".
      **options: `mode`, `deterministic` and `implementation`.

    Returns:
      An array like `src`, with the slots along `dim`. An empty slot keeps its value in `out`.
      Without `out` it is 0, or 1 for "mul".

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter([[1, 2], [3, 4], [5, 0]], [0, 2, 2], dim=0, reduce="max")
      Array([[1, 2],
             [0, 0],
             [5, 4]], dtype=int32)
    """
    reduction = as_reduction("scatter", reduce, _SCATTER)
    groups = by_index("scatter", src, index, dim, out, dim_size, options)
    return groups.mean() if reduction == "mean" else groups.reduce(reduction)


def scatter_sum(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> jax.Array:
    """`scatter` with `reduce="sum"`. Also named `scatter_add`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_sum([1.0, 2.0, 4.0], [0, 0, 2])
      Array([3., 0., 4.], dtype=float32)
    """
    return by_index("scatter_sum", src, index, dim, out, dim_size, options).reduce("add")


scatter_add = scatter_sum


def scatter_mul(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> jax.Array:
    """`scatter` with `reduce="mul"`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_mul([1.0, 2.0, 4.0], [0, 0, 2])
      Array([2., 1., 4.], dtype=float32)
    """
    return by_index("scatter_mul", src, index, dim, out, dim_size, options).reduce("mul")


def scatter_mean(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> jax.Array:
    """`scatter` with `reduce="mean"`. Integers round down, and `out` is summed but not counted.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_mean([1.0, 2.0, 4.0], [0, 0, 2])
      Array([1.5, 0. , 4. ], dtype=float32)
    """
    return by_index("scatter_mean", src, index, dim, out, dim_size, options).mean()


def scatter_min(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> tuple[jax.Array, jax.Array]:
    """The minimum of each slot, and the position along `dim` where it first occurs.

    The position is the length of `dim` for a slot that is empty, or where nothing beats `out`.
    The arguments are those of `scatter`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_min([1.0, 2.0, 4.0], [0, 0, 2])
      (Array([1., 0., 4.], dtype=float32), Array([0, 3, 2], dtype=int32))
    """
    return by_index("scatter_min", src, index, dim, out, dim_size, options).extreme("min")


def scatter_max(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> tuple[jax.Array, jax.Array]:
    """The maximum of each slot and its position, as in `scatter_min`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_max([1.0, 2.0, 4.0], [0, 0, 2])
      (Array([2., 0., 4.], dtype=float32), Array([1, 3, 2], dtype=int32))
    """
    return by_index("scatter_max", src, index, dim, out, dim_size, options).extreme("max")


def scatter_std(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
    **options: Unpack[Options],
) -> jax.Array:
    """The standard deviation of each slot, or 0 if it has fewer than two entries.

    `unbiased` divides by one less than the count, and `out` is added to the sum of squares. See
    `scatter` for the rest.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_std([1.0, 5.0, 4.0], [0, 0, 2], unbiased=False)
      Array([2., 0., 0.], dtype=float32)
    """
    groups = by_index("scatter_std", src, index, dim, out, dim_size, options)
    return groups.deviation(int(as_flag("scatter_std", "unbiased", unbiased)))


def scatter_logsumexp(
    src: Input,
    index: Input,
    dim: int = -1,
    out: Input | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
    **options: Unpack[Options],
) -> jax.Array:
    """`log(sum(exp(src)))` over each slot, or 0 if it is empty. `out` is one more term.

    `eps` has no effect, since the result is exact without it. See `scatter` for the rest.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_logsumexp([1000.0, 0.0, 4.0], [0, 0, 2])
      Array([1000.,    0.,    4.], dtype=float32)
    """
    groups = by_index("scatter_logsumexp", src, index, dim, out, dim_size, options)
    # In one reduction, since a rounded partial result would misweigh the slopes of large terms.
    return groups.with_out_as_entries().statistic(js.segment_logsumexp, fill_value=0)


def scatter_softmax(
    src: Input, index: Input, dim: int = -1, dim_size: int | None = None, **options: Unpack[Options]
) -> jax.Array:
    """The softmax within each slot, with the shape of `src`. See `scatter` for the arguments.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_softmax([1.0, 1.0, 4.0], [0, 0, 2])
      Array([0.5, 0.5, 1. ], dtype=float32)
    """
    groups = by_index("scatter_softmax", src, index, dim, None, dim_size, options)
    return groups.statistic(js.segment_softmax)


def scatter_log_softmax(
    src: Input,
    index: Input,
    dim: int = -1,
    eps: float = 1e-12,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> jax.Array:
    """The logarithm of `scatter_softmax`. `eps` has no effect, since none is needed.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.scatter_log_softmax([0.0, -200.0, 4.0], [0, 0, 2])
      Array([   0., -200.,    0.], dtype=float32)
    """
    groups = by_index("scatter_log_softmax", src, index, dim, None, dim_size, options)
    return groups.statistic(js.segment_log_softmax)


def segment_coo(
    src: Input,
    index: Input,
    out: Input | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    **options: Unpack[Options],
) -> jax.Array:
    """`scatter` along the last axis of `index`, which need not be sorted.

    `reduce` is "sum", "add", "mean", "min" or "max". The mean of integers rounds toward zero.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_coo([1.0, 2.0, 4.0], [0, 0, 2], reduce="mean")
      Array([1.5, 0. , 4. ], dtype=float32)
    """
    reduction = as_reduction("segment_coo", reduce, _SEGMENT)
    groups = by_index("segment_coo", src, index, None, out, dim_size, options)
    return groups.mean(toward_zero=True) if reduction == "mean" else groups.reduce(reduction)


def segment_sum_coo(
    src: Input,
    index: Input,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> jax.Array:
    """`segment_coo` with `reduce="sum"`. Also named `segment_add_coo`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_sum_coo([1.0, 2.0, 4.0], [0, 0, 2])
      Array([3., 0., 4.], dtype=float32)
    """
    return by_index("segment_sum_coo", src, index, None, out, dim_size, options).reduce("add")


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Input,
    index: Input,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> jax.Array:
    """`segment_coo` with `reduce="mean"`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_mean_coo([1.0, 2.0, 4.0], [0, 0, 2])
      Array([1.5, 0. , 4. ], dtype=float32)
    """
    return by_index("segment_mean_coo", src, index, None, out, dim_size, options).mean(
        toward_zero=True
    )


def segment_min_coo(
    src: Input,
    index: Input,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> tuple[jax.Array, jax.Array]:
    """`segment_coo` with `reduce="min"`, and the positions as in `scatter_min`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_min_coo([1.0, 2.0, 4.0], [0, 0, 2])
      (Array([1., 0., 4.], dtype=float32), Array([0, 3, 2], dtype=int32))
    """
    return by_index("segment_min_coo", src, index, None, out, dim_size, options).extreme("min")


def segment_max_coo(
    src: Input,
    index: Input,
    out: Input | None = None,
    dim_size: int | None = None,
    **options: Unpack[Options],
) -> tuple[jax.Array, jax.Array]:
    """`segment_coo` with `reduce="max"`, and the positions as in `scatter_max`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_max_coo([1.0, 2.0, 4.0], [0, 0, 2])
      (Array([2., 0., 4.], dtype=float32), Array([1, 3, 2], dtype=int32))
    """
    return by_index("segment_max_coo", src, index, None, out, dim_size, options).extreme("max")


def segment_csr(
    src: Input,
    indptr: Input,
    out: Input | None = None,
    reduce: str = "sum",
    **options: Unpack[ExecutionOptions],
) -> jax.Array:
    """Reduces the entries of `src` from each offset in `indptr` up to the next.

    Args:
      src: the array to reduce, along the axis that is the last of `indptr`.
      indptr: ascending offsets. Any leading axes broadcast to those of `src`.
      out: must have the result's shape. Its values are not used.
      reduce: as in `segment_coo`. An empty segment gives 0.
      **options: `deterministic` and `implementation`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_csr([1.0, 2.0, 4.0], [0, 2, 2, 3])
      Array([3., 0., 4.], dtype=float32)
    """
    reduction = as_reduction("segment_csr", reduce, _SEGMENT)
    groups = by_indptr("segment_csr", src, indptr, out, options)
    return groups.mean(toward_zero=True) if reduction == "mean" else groups.reduce(reduction)


def segment_sum_csr(
    src: Input, indptr: Input, out: Input | None = None, **options: Unpack[ExecutionOptions]
) -> jax.Array:
    """`segment_csr` with `reduce="sum"`. Also named `segment_add_csr`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_sum_csr([1.0, 2.0, 4.0], [0, 2, 2, 3])
      Array([3., 0., 4.], dtype=float32)
    """
    return by_indptr("segment_sum_csr", src, indptr, out, options).reduce("add")


segment_add_csr = segment_sum_csr


def segment_mean_csr(
    src: Input, indptr: Input, out: Input | None = None, **options: Unpack[ExecutionOptions]
) -> jax.Array:
    """`segment_csr` with `reduce="mean"`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_mean_csr([1.0, 2.0, 4.0], [0, 2, 2, 3])
      Array([1.5, 0. , 4. ], dtype=float32)
    """
    return by_indptr("segment_mean_csr", src, indptr, out, options).mean(toward_zero=True)


def segment_min_csr(
    src: Input, indptr: Input, out: Input | None = None, **options: Unpack[ExecutionOptions]
) -> tuple[jax.Array, jax.Array]:
    """`segment_csr` with `reduce="min"`, and the positions as in `scatter_min`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_min_csr([1.0, 2.0, 4.0], [0, 2, 2, 3])
      (Array([1., 0., 4.], dtype=float32), Array([0, 3, 2], dtype=int32))
    """
    return by_indptr("segment_min_csr", src, indptr, out, options).extreme("min")


def segment_max_csr(
    src: Input, indptr: Input, out: Input | None = None, **options: Unpack[ExecutionOptions]
) -> tuple[jax.Array, jax.Array]:
    """`segment_csr` with `reduce="max"`, and the positions as in `scatter_max`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.segment_max_csr([1.0, 2.0, 4.0], [0, 2, 2, 3])
      (Array([2., 0., 4.], dtype=float32), Array([1, 3, 2], dtype=int32))
    """
    return by_indptr("segment_max_csr", src, indptr, out, options).extreme("max")


def gather_coo(
    src: Input, index: Input, out: Input | None = None, **options: Unpack[Options]
) -> jax.Array:
    """Reads a slice of `src` for each index: the transpose of the sum in `segment_coo`.

    `out` must have the result's shape, and its values are not used.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.gather_coo([3.0, 0.0, 4.0], [0, 0, 2])
      Array([3., 3., 4.], dtype=float32)
    """
    return read_by_index("gather_coo", src, index, out, options)


def gather_csr(
    src: Input, indptr: Input, out: Input | None = None, **options: Unpack[ExecutionOptions]
) -> jax.Array:
    """Repeats each slice of `src` over its segment: the transpose of the sum in `segment_csr`.

    `out` sets the result's length, so a traced `indptr` needs it. Entries in no segment keep their
    value in `out`, or else are 0.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.gather_csr([3.0, 0.0, 4.0], [0, 2, 2, 3])
      Array([3., 3., 4.], dtype=float32)
    """
    return read_by_indptr("gather_csr", src, indptr, out, options)


def broadcast(src: Input, other: Input, dim: int) -> jax.Array:
    """Expands `src` to the shape of `other`, as `scatter` does an index: `utils.broadcast`.

    Examples:
      >>> from jaxscatter.frontends import torch_scatter
      >>> torch_scatter.broadcast([4, 5], jnp.zeros((2, 3)), 0)
      Array([[4, 4, 4],
             [5, 5, 5]], dtype=int32)
    """
    return expanded("broadcast", src, other, dim)
