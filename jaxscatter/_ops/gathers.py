"""The public gathers."""

from typing import Unpack

import jax

from jaxscatter._ops import canonical, forms
from jaxscatter._ops.options import IndexOptions
from jaxscatter._ops.values import Input


def gather_elements(
    data: Input,
    indices: Input,
    axis: int = 0,
    *,
    fill_value: Input | None = None,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Reads one element of `data` for each index, along `axis`. Also named `gather`.

    On axis 1 of a matrix, `result[i, j]` is `data[i, indices[i, j]]`. This is ONNX's GatherElements
    and `torch.gather`.

    Args:
      data: the array to read.
      indices: integers with the rank of `data`. Off `axis` they may be shorter than `data`, and
        then address its leading block. They never broadcast.
      axis: the axis that `indices` addresses.
      fill_value: what an index out of range reads. By default 0 with `mode="drop"`. With
        `mode="fill"` it is JAX's: NaN for floats, the minimum for signed integers, the maximum for
        unsigned ones and `True` for bool.
      **options: `mode`, `wrap_negative_indices`, `indices_are_sorted`, `unique_indices`,
        `deterministic`, `implementation` and `out_sharding`. See `help(jaxscatter)`.

    Returns:
      An array with the shape of `indices` and the dtype of `data`.

    Examples:
      >>> js.gather_elements([[1, 2, 3], [4, 5, 6]], [[2], [0]], axis=1)
      Array([[3],
             [4]], dtype=int32)
      >>> js.gather([3.0, 5.0], [1, 6], mode="drop")
      Array([5., 0.], dtype=float32)
    """
    arguments = (data, indices, fill_value, options)
    return canonical.gather("gather_elements", forms.elements, (axis,), *arguments)


gather = gather_elements


def gather_slices(
    data: Input,
    indices: Input,
    axis: int = 0,
    *,
    fill_value: Input | None = None,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Reads one whole slice of `data` for each index: an embedding lookup, or ONNX's Gather.

    Args:
      data: the array to read.
      indices: integers of any rank.
      axis, fill_value, **options: as in `gather_elements`.

    Returns:
      An array of shape `data.shape[:axis] + indices.shape + data.shape[axis + 1:]`.

    Examples:
      >>> js.gather_slices([[1, 2], [3, 4], [5, 6]], [2, 0])
      Array([[5, 6],
             [1, 2]], dtype=int32)
    """
    arguments = (data, indices, fill_value, options)
    return canonical.gather("gather_slices", forms.slices, (axis,), *arguments)


def gather_nd(
    data: Input,
    indices: Input,
    *,
    batch_dims: int = 0,
    index_axis: int = -1,
    fill_value: Input | None = None,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Reads `data` at index tuples, as ONNX's GatherND.

    Args:
      data: the array to read.
      indices: tuples of k coordinates, which address the k axes of `data` after the batch axes.
      batch_dims: how many leading axes `data` and the tuples share.
      index_axis: the axis of `indices` that holds the coordinates: -1 for ONNX and TensorFlow, and
        0 for TVM.
      fill_value, **options: as in `gather_elements`.

    Returns:
      An array with the shape of `indices` less `index_axis`, then `data.shape[batch_dims + k:]`.

    Examples:
      >>> js.gather_nd([[1, 2, 3], [4, 5, 6]], [[0, 1], [1, -1]])
      Array([2, 6], dtype=int32)
      >>> js.gather_nd([[1, 2, 3], [4, 5, 6]], [[2], [0]], batch_dims=1)
      Array([3, 4], dtype=int32)
    """
    arguments = (data, indices, fill_value, options)
    return canonical.gather("gather_nd", forms.tuples, (batch_dims, index_axis), *arguments)
