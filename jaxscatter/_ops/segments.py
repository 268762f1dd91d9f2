"""The public segment operations. Their positional arguments are those of `jax.ops.segment_sum`."""

from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxscatter._ops import statistics
from jaxscatter._ops.forms import as_real
from jaxscatter._ops.grouping import parse_segments
from jaxscatter._ops.options import ExecutionOptions, ResultOptions, SegmentMode
from jaxscatter._ops.prepared import Segments
from jaxscatter._ops.values import Input


class SegmentOptions(ResultOptions, total=False):
    mode: SegmentMode


def segment_sum(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[ExecutionOptions],
) -> jax.Array:
    """Adds up the entries of `data` that share a segment id.

    Args:
      data: the array to reduce. It may broadcast against the ids, as in `jax.ops`.
      segment_ids: integers that match the axes of `data` from `axis` on. Those axes become one of
        length `num_segments`. An id that is negative or equals `num_segments` is padding, and has
        no effect on any value or derivative. `Segments` are accepted too.
      num_segments: by default one more than the largest id. Traced ids need it, unless they come
        as `Segments`.
      indices_are_sorted, unique_indices: promises. See `help(jaxscatter)`.
      bucket_size: accepted as in `jax.ops`. It has no effect, since long sums are always accurate.
      mode: what an id out of range does. By default any but padding is an error. "drop" ignores
        them all, and "strict" refuses padding too.
      out_sharding: the sharding of the result, on a mesh with explicit axes.
      axis: the first axis that `segment_ids` covers.
      fill_value: the result for an empty segment. By default 0.
      dtype: what to cast `data` to first, as in `jnp.sum`.
      **options: `deterministic` and `implementation`. See `help(jaxscatter)`.

    Returns:
      An array with the dtype of `data`, except that bools are counted.

    Examples:
      >>> js.segment_sum([1.0, 2.0, 4.0, 8.0], [0, 0, 2, -1], 3)
      Array([3., 0., 4.], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    keywords = {**options, "mode": mode, "out_sharding": out_sharding}
    return statistics.SUM(*arguments, keywords, fill_value, cast_to=dtype)


def segment_prod(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[ExecutionOptions],
) -> jax.Array:
    """The product of each segment, or 1 if it is empty.

    The arguments are those of `segment_sum`.

    Examples:
      >>> jax.grad(lambda x: js.segment_prod(x, [0, 0, 0]).sum())(jnp.array([4.0, 0.0, 6.0]))
      Array([ 0., 24.,  0.], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    keywords = {**options, "mode": mode, "out_sharding": out_sharding}
    return statistics.PROD(*arguments, keywords, fill_value, cast_to=dtype)


def segment_min(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    **options: Unpack[ExecutionOptions],
) -> jax.Array:
    """The minimum of each segment, or the dtype's highest value if it is empty. NaN wins.

    The arguments are those of `segment_sum`.

    Examples:
      >>> js.segment_min([3.0, 1.0, 2.0], [0, 0, 2])
      Array([ 1., inf,  2.], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    keywords = {**options, "mode": mode, "out_sharding": out_sharding}
    return statistics.MINIMUM(*arguments, keywords, fill_value)


def segment_max(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    **options: Unpack[ExecutionOptions],
) -> jax.Array:
    """The maximum of each segment, or the dtype's lowest value if it is empty. NaN wins.

    The arguments are those of `segment_sum`.

    Examples:
      >>> js.segment_max([3.0, 1.0, 2.0], [0, 0, 2], fill_value=0)
      Array([3., 0., 2.], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    keywords = {**options, "mode": mode, "out_sharding": out_sharding}
    return statistics.MAXIMUM(*arguments, keywords, fill_value)


def segment_mean(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The mean of each segment, or 0 if it is empty. Integers give floats.

    The arguments are those of `segment_sum`.

    Examples:
      >>> js.segment_mean([1, 2, 7], [0, 0, 2])
      Array([1.5, 0. , 7. ], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.AVERAGE(*arguments, options, fill_value)


def segment_var(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    ddof: float = 0,
    fill_value: Input | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The variance of each segment, or 0 if it has no more than `ddof` entries.

    The sum of squares is divided by the count less `ddof`. See `segment_sum` for the rest.

    Examples:
      >>> js.segment_var([1e6 + 1, 1e6 + 3, 5.0], [0, 0, 1], ddof=1)
      Array([2., 0.], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.VAR(*arguments, options, fill_value, (as_real("segment_var", "ddof", ddof),))


def segment_std(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    ddof: float = 0,
    fill_value: Input | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The square root of `segment_var`. Where that is 0, so is the derivative.

    Examples:
      >>> js.segment_std([1.0, 5.0, 7.0], [0, 0, 1])
      Array([2., 0.], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.STD(*arguments, options, fill_value, (as_real("segment_std", "ddof", ddof),))


def segment_argmin(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The position along `axis` of each segment's first minimum.

    An empty segment gives the dtype's most negative integer, which no gather takes for a position.
    With ids of several axes, positions count in row-major order. See `segment_sum` for the rest.

    Examples:
      >>> js.segment_argmin([3.0, 1.0, 1.0, 2.0], [0, 0, 0, 2])
      Array([          1, -2147483648,           3], dtype=int32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.ARGMIN(*arguments, options, fill_value)


def segment_argmax(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The position along `axis` of each segment's first maximum, as in `segment_argmin`.

    Examples:
      >>> js.segment_argmax([3.0, 1.0, 3.0, 2.0], [0, 0, 0, 2], fill_value=-1)
      Array([ 0, -1,  3], dtype=int32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.ARGMAX(*arguments, options, fill_value)


def segment_logsumexp(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    fill_value: Input | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """`log(sum(exp(data)))` over each segment without overflow, or -inf if it is empty.

    The arguments are those of `segment_sum`.

    Examples:
      >>> js.segment_logsumexp([1000.0, -jnp.inf, jnp.inf], [0, 0, 2])
      Array([1000.,  -inf,   inf], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.LOGSUMEXP(*arguments, options, fill_value)


def segment_softmax(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The softmax within each segment, with the shape of `data`.

    Padding, and a segment that is all -inf, get weight 0. See `segment_sum` for the arguments.

    Examples:
      >>> js.segment_softmax([0.0, 0.0, 3.0], [0, 0, -1], 2)
      Array([0.5, 0.5, 0. ], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.SOFTMAX(*arguments, options)


def segment_log_softmax(
    data: Input,
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """The logarithm of `segment_softmax`, computed without underflow.

    Examples:
      >>> js.segment_log_softmax([0.0, -200.0, 3.0], [0, 0, -1], 1)
      Array([   0., -200.,  -inf], dtype=float32)
    """
    arguments = (data, segment_ids, num_segments, indices_are_sorted, unique_indices, axis)
    return statistics.LOG_SOFTMAX(*arguments, options)


def segment_count(
    segment_ids: Input | Segments,
    num_segments: int | None = None,
    **options: Unpack[SegmentOptions],
) -> jax.Array:
    """How many of the ids, which may have any shape, name each segment.

    Examples:
      >>> js.segment_count([0, 2, 2, -1], 4)
      Array([1, 0, 2, 0], dtype=int32)
    """
    ids, length, checked = parse_segments("segment_count", segment_ids, num_segments, options)
    ids = ids if ids.ndim else ids[None]
    unused = ids if isinstance(ids, jax.Array) else np.empty(ids.shape, bool)
    promises = checked.indices_are_sorted, checked.unique_indices
    return statistics.COUNT(unused, ids, length, *promises, 0, dict(options))
