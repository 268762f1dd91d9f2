"""The shape rules of the public forms, and how each maps to the canonical one."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._layout import Shape


class Form(NamedTuple):
    """A call's shapes in the terms of `_layout`.

    Attributes:
      sizes: the lengths of the indexed axes. There are none for tuples of no coordinates.
      values: the shape of the updates, or of what is gathered.
      leading: how many axes of the values come before those of the indices.
      coordinate_axis: the axis of the indices that holds tuples, if they are tuples.
    """

    outer: int
    inner: int
    sizes: Shape
    values: Shape
    leading: int = 0
    coordinate_axis: int | None = None

    def limits(self, rank: int) -> np.ndarray:
        """`sizes`, shaped to broadcast against the caller's indices."""
        shape = [-1 if axis == self.coordinate_axis else 1 for axis in range(rank)]
        return np.array(self.sizes, np.int64).reshape(shape)

    def canonical_indices(self, indices: jax.Array) -> jax.Array:
        if self.coordinate_axis is None:
            indices = lax.expand_dims(indices, [-1])
        else:
            indices = jnp.moveaxis(indices, self.coordinate_axis, -1)
        if not self.sizes:
            indices = jnp.zeros((*indices.shape[:-1], 1), np.int32)
        trailing = range(self.leading + indices.ndim - 1, len(self.values))
        return lax.expand_dims(indices, [*range(self.leading), *trailing])


def as_integer(name: str, argument: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name}: {argument} must be a Python integer, but is {value!r}. Under jit, close over "
            "it or list it in static_argnames."
        ) from None


def as_length(name: str, argument: str, value: Any) -> Any:
    if jax.export.is_symbolic_dim(value):
        return value
    length = as_integer(name, argument, value)
    if length < 0:
        raise ValueError(f"{name}: {argument} must not be negative, but is {length}.")
    return length


def as_real(name: str, argument: str, value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        raise TypeError(f"{name}: {argument} must be a Python number, but is {value!r}.") from None


def _axis(name: str, argument: str, axis: Any, owner: str, shape: Shape) -> int:
    axis, rank = as_integer(name, argument, axis), len(shape)
    if rank == 0:
        raise ValueError(f"{name}: {owner} is a scalar, but needs an axis. Reshape it to (1,).")
    if not -rank <= axis < rank:
        raise ValueError(
            f"{name}: {argument} is {axis}, but {owner} has shape {shape}, so it must be in "
            f"[{-rank}, {rank - 1}]."
        )
    return axis % rank


def elements(name: str, data: Shape, indices: Shape, axis: Any) -> Form:
    axis = _axis(name, "axis", axis, "data", data)
    if len(indices) != len(data):
        raise ValueError(
            f"{name}: indices must have the rank of data, but has shape {indices} against {data}. "
            "For one index for each whole slice, use scatter_slices or gather_slices."
        )
    for other, (own, size) in enumerate(zip(indices, data, strict=True)):
        if other != axis and own > size:
            raise ValueError(
                f"{name}: indices has shape {indices}, which is longer than data's {data} on axis "
                f"{other}. It may be longer only on axis {axis}: slice it, or check `axis`."
            )
    return Form(axis, len(data) - axis - 1, (data[axis],), indices)


def slices(name: str, data: Shape, indices: Shape, axis: Any) -> Form:
    axis = _axis(name, "axis", axis, "data", data)
    values = data[:axis] + indices + data[axis + 1 :]
    return Form(axis, len(data) - axis - 1, (data[axis],), values, leading=axis)


def tuples(name: str, data: Shape, indices: Shape, batch_dims: Any, index_axis: Any) -> Form:
    index_axis = _axis(name, "index_axis", index_axis, "indices", indices)
    batch = as_integer(name, "batch_dims", batch_dims)
    coordinates, rest = indices[index_axis], indices[:index_axis] + indices[index_axis + 1 :]
    if not 0 <= batch <= min(len(data), len(rest)):
        raise ValueError(
            f"{name}: batch_dims is {batch}, but must be in [0, {min(len(data), len(rest))}] for "
            f"data of shape {data} and indices of shape {indices}."
        )
    if rest[:batch] != data[:batch]:
        raise ValueError(
            f"{name}: with batch_dims={batch}, indices and data must have the same batch shape, "
            f"but have {rest[:batch]} and {data[:batch]}. Broadcast one to the other."
        )
    if coordinates > len(data) - batch:
        raise ValueError(
            f"{name}: indices of shape {indices} holds tuples of {coordinates} coordinates, but "
            f"data of shape {data} has only {len(data) - batch} axes to index. If the coordinates "
            "lie along another axis, pass it as index_axis."
        )
    end = batch + coordinates
    return Form(batch, len(data) - end, data[batch:end], rest + data[end:], 0, index_axis)


def segments(name: str, data: Shape, ids: Shape, axis: Any, num_segments: Any) -> Form:
    """The values' shape is that which `data` is broadcast to."""
    is_first = as_integer(name, "axis", axis) == 0
    axis = 0 if is_first else _axis(name, "axis", axis, "data", data)
    stop = axis + len(ids)
    covered, values = data[axis:stop], (*data[:axis], *ids, *data[stop:])
    # As in `jax.ops`, a row has all the axes of data but the first, and data broadcasts from there.
    as_in_jax = (*ids, *data[1:])
    if covered != ids and is_first and broadcasts(data, as_in_jax):
        return Form(0, len(as_in_jax) - len(ids), (num_segments,), as_in_jax)
    if len(covered) != len(ids) or not broadcasts(covered, ids):
        raise ValueError(
            f"{name}: segment_ids has shape {ids}, but must match the axes of data {data} that "
            f"start at axis {axis}. Give one id for each entry along those axes, or check `axis`."
        )
    return Form(axis, len(data) - stop, (num_segments,), values, leading=axis)


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(own in (1, size) for own, size in pairs)
