"""ONNX's TensorScatter, the update of a key-value cache."""

from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._ops.indices import as_indices
from jaxscatter._ops.scatters import scatter_nd, scatter_slices
from jaxscatter._ops.values import Input, as_data, from_python, is_traced

_NAME = "TensorScatter"
_IN_RANGE: Final = "promise_in_bounds"


def tensor_scatter(
    past_cache: Input,
    update: Input,
    write_indices: Input | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> jax.Array:
    """Writes each sample's `update` along `axis`, starting at its write index."""
    cache, update = as_data(_NAME, past_cache, "past_cache"), from_python(_NAME, "update", update)
    axis = _sequence_axis(cache.shape, update.shape, axis)
    count, length = update.shape[axis], max(cache.shape[axis], 1)
    if write_indices is None:
        return scatter_slices(
            cache, jnp.arange(count), update, axis, mode=_IN_RANGE, unique_indices=True
        )

    starts: Any = as_indices(_NAME, "write_indices", write_indices)
    if starts.shape != cache.shape[:1]:
        raise ValueError(
            f"{_NAME}: write_indices has shape {starts.shape}, but must be {cache.shape[:1]}: one "
            "index for each sample of past_cache."
        )
    if mode == "linear" and count and not is_traced(starts):
        _check_room(np.asarray(starts), count, cache.shape[axis])
    # Concrete indices stay on the host, where they are exact.
    xp: Any = jnp if is_traced(starts) else np
    starts = xp.asarray(starts).astype(int).reshape(cache.shape[0], *(1,) * axis)
    steps = xp.arange(count, dtype=starts.dtype).reshape(*(1,) * axis, count)
    positions = starts + steps
    if mode == "circular":  # reduced first, so that the sum cannot overflow
        positions = xp.remainder(xp.remainder(starts, length) + steps, length)
    return scatter_nd(
        cache,
        xp.broadcast_to(positions, update.shape[: axis + 1])[..., None],
        update,
        batch_dims=axis,
        mode=_IN_RANGE if mode == "circular" else "strict",
        wrap_negative_indices=False,
        unique_indices=True,
    )


def _check_room(starts: np.ndarray, count: int, length: int) -> None:
    for sample, start in enumerate(starts.tolist()):
        if not 0 <= start <= length - count:
            raise IndexError(
                f"{_NAME}: write_indices holds {start} for sample {sample}, but must be in "
                f"[0, {length - count}] for an update of length {count} to fit in a cache of "
                f'length {length}. A node with mode="circular" wraps around.'
            )


def _sequence_axis(cache: tuple[int, ...], update: tuple[int, ...], axis: int) -> int:
    if not 0 < abs(axis) < len(cache):
        raise ValueError(
            f"{_NAME}: axis is {axis}, but must name an axis of past_cache {cache} other than the "
            "first, which is the batch."
        )
    axis %= len(cache)
    others = [(*shape[:axis], *shape[axis + 1 :]) for shape in (cache, update)]
    if len(update) != len(cache) or others[0] != others[1] or update[axis] > cache[axis]:
        raise ValueError(
            f"{_NAME}: update has shape {update}, but must have that of past_cache, {cache}, "
            f"except that it may be shorter on axis {axis}."
        )
    return axis
