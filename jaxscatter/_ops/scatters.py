"""The public scatters."""

from typing import Unpack

import jax

from jaxscatter._ops import canonical, forms
from jaxscatter._ops.options import IndexOptions, ReductionName
from jaxscatter._ops.values import Input


def scatter_elements(
    data: Input,
    indices: Input,
    updates: Input,
    axis: int = 0,
    *,
    reduction: ReductionName = "update",
    include_self: bool = True,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Folds each element of `updates` into `data`, at the position along `axis` that it is given.

    On axis 1 of a matrix, `updates[i, j]` goes to `data[i, indices[i, j]]`. This is ONNX's
    ScatterElements and `torch.scatter_reduce`.

    Args:
      data: the array to start from. It is not modified.
      indices: integers with the rank of `data`. Off `axis` they may be shorter than `data`, and
        then address its leading block. They never broadcast.
      updates: broadcasts to the shape of `indices`.
      axis: the axis that `indices` addresses.
      reduction: "update" (the last duplicate wins), "add", "sub", "mul", "mean", "min" or "max".
      include_self: if false, a position that receives updates ignores its old value.
      **options: `mode`, `wrap_negative_indices`, `indices_are_sorted`, `unique_indices`,
        `deterministic`, `implementation` and `out_sharding`. See `help(jaxscatter)`.

    Returns:
      An array with the shape and dtype of `data`.

    Examples:
      >>> js.scatter_elements(jnp.zeros((2, 3), int), [[2, 2], [0, 1]], [[1, 2], [3, 4]], axis=1)
      Array([[0, 0, 2],
             [3, 4, 0]], dtype=int32)
      >>> js.scatter_elements([9.0, 9.0], [0, 0], [1.0, 2.0], reduction="mean", include_self=False)
      Array([1.5, 9. ], dtype=float32)
    """
    arguments = (data, indices, updates, reduction, include_self, options)
    return canonical.scatter("scatter_elements", forms.elements, (axis,), *arguments)


def scatter_add(
    data: Input,
    indices: Input,
    updates: Input,
    axis: int = 0,
    *,
    include_self: bool = True,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """`scatter_elements` with `reduction="add"`, as `torch.scatter_add`.

    Examples:
      >>> js.scatter_add(jnp.zeros(3), [0, 2, 2, -1], [1.0, 2.0, 3.0, 4.0])
      Array([1., 0., 9.], dtype=float32)
    """
    arguments = (data, indices, updates, "add", include_self, options)
    return canonical.scatter("scatter_add", forms.elements, (axis,), *arguments)


def scatter_slices(
    data: Input,
    indices: Input,
    updates: Input,
    axis: int = 0,
    *,
    reduction: ReductionName = "update",
    include_self: bool = True,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Folds whole slices of `updates` into `data`, with one index for each slice.

    On axis 0, `updates[e]` goes to `data[indices[e]]`. With "add" this is `torch.index_add`.

    Args:
      data: the array to start from. It is not modified.
      indices: integers of any rank.
      updates: broadcasts to `data.shape[:axis] + indices.shape + data.shape[axis + 1:]`.
      axis, reduction, include_self, **options: as in `scatter_elements`.

    Returns:
      An array with the shape and dtype of `data`.

    Examples:
      >>> js.scatter_slices(jnp.zeros((3, 2), int), [2, 2], [[1, 2], [3, 4]], reduction="add")
      Array([[0, 0],
             [0, 0],
             [4, 6]], dtype=int32)
    """
    arguments = (data, indices, updates, reduction, include_self, options)
    return canonical.scatter("scatter_slices", forms.slices, (axis,), *arguments)


def scatter_nd(
    data: Input,
    indices: Input,
    updates: Input,
    *,
    reduction: ReductionName = "update",
    include_self: bool = True,
    batch_dims: int = 0,
    index_axis: int = -1,
    **options: Unpack[IndexOptions],
) -> jax.Array:
    """Folds `updates` into `data` at index tuples, as ONNX's ScatterND.

    Args:
      data: the array to start from. It is not modified.
      indices: tuples of coordinates, as in `gather_nd`.
      updates: broadcasts to the shape that `gather_nd` returns.
      batch_dims, index_axis: as in `gather_nd`.
      reduction, include_self, **options: as in `scatter_elements`.

    Returns:
      An array with the shape and dtype of `data`.

    Examples:
      >>> js.scatter_nd(jnp.zeros((2, 3), int), [[0, 1], [1, -1]], [5, 7])
      Array([[0, 5, 0],
             [0, 0, 7]], dtype=int32)
    """
    arguments = (data, indices, updates, reduction, include_self, options)
    return canonical.scatter("scatter_nd", forms.tuples, (batch_dims, index_axis), *arguments)
