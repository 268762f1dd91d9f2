"""Checks and conversions of indices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

from jaxscatter import _ranges
from jaxscatter._dtypes import INT32_MAX
from jaxscatter._layout import Check, Indexing, Shape
from jaxscatter._ops import remedies
from jaxscatter._ops.forms import Form, as_length
from jaxscatter._ops.options import Options
from jaxscatter._ops.values import Array, from_python, holds_integers, is_traced

_MOST_INFERRED_SEGMENTS = 2**31


def as_indices(name: str, argument: str, indices: Any) -> Array:
    array = from_python(name, argument, indices)
    if holds_integers(array):
        return array
    if jnp.issubdtype(array.dtype, np.integer):  # narrower than a byte
        return array.astype(np.int8)
    if array.size == 0 and isinstance(indices, list | tuple | range):
        return array.astype(np.int32)
    if array.dtype == object and array.ndim == 0:
        raise TypeError(f"{name}: {argument} must be integers, but is a {type(indices).__name__}.")
    raise TypeError(
        f"{name}: {argument} must be integers, but has dtype {array.dtype}. "
        f"{remedies.for_non_integers(argument, array)}"
    )


def value_range(indices: Array, *, least: bool = True) -> tuple[int, int]:
    """The least, if it is wanted, and the greatest of concrete indices.

    Arrays on an accelerator are reduced there.
    """
    if isinstance(indices, jax.Array) and not _is_on_host(indices):
        with jax.ensure_compile_time_eval():
            return int(indices.min()) if least else 0, int(indices.max())
    host = np.asarray(indices)
    return int(host.min()) if least else 0, int(host.max())


def segment_count(name: str, num_segments: Any, ids: Array) -> Any:
    if num_segments is not None:
        return as_length(name, "num_segments", num_segments)
    if is_traced(ids):
        raise ValueError(
            f"{name}: num_segments cannot be inferred from traced segment_ids, because it sets "
            "the result's shape. Pass num_segments as a Python integer."
        )
    inferred = max(0, value_range(ids, least=False)[1] + 1) if ids.size else 0
    if inferred > _MOST_INFERRED_SEGMENTS:
        raise ValueError(
            f"{name}: the largest segment id implies num_segments={inferred}, past the limit "
            "of 2**31. If that id is padding, pass num_segments. Otherwise renumber the ids."
        )
    return inferred


def prepare(
    name: str, argument: str, indices: Array, form: Form, options: Options
) -> tuple[Array, Options]:
    """Does what can only be done to concrete indices, before `jit` narrows or traces them.

    Returns:
      Indices that are safe to pass to `jit`, and options without any check that has been made.
    """
    if is_traced(indices):
        return indices, options
    if options.is_strict and not any(map(jax.export.is_symbolic_dim, form.sizes)):
        _check_range(name, argument, indices, form, options)
        options = options._replace(mode="drop", pads=False)
    if indices.dtype.itemsize < 8 or (jax.config.jax_enable_x64 and indices.dtype != object):  # type: ignore[attr-defined]
        return indices, options

    host, room = np.asarray(indices), np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    low, high = value_range(host) if host.size else (0, 0)
    if low < room.min or high > room.max:
        if options.mode == "wrap":
            host = host % np.maximum(form.limits(host.ndim), 1).astype(host.dtype)
        else:  # the ends of the range are out of range for any axis, even after wrapping once
            host = np.clip(host, max(low, room.min), room.max)
    return np.asarray(host).astype(room.dtype), options


def report_to_checkify(name: str, indices: jax.Array, sizes: Shape, indexing: Indexing) -> None:
    if 0 in indices.shape:
        return
    # By reductions alone, which leave sharded indices where they are.
    in_range = ~_ranges.are_bad(indices, sizes, indexing)
    places = jnp.arange(in_range.size).reshape(in_range.shape)
    first = jnp.where(in_range, in_range.size, places).min()
    chosen = jnp.where((places == first)[..., None], lax.stop_gradient(indices), 0)
    checkify.debug_check(
        in_range.all(),
        f"{name}: index {{}} at flat position {{}} is out of range for axes of lengths {sizes}. "
        "If it is padding, pass mode='drop'.",
        chosen.sum(range(in_range.ndim), indices.dtype),
        first,
    )


def check_limits(name: str, sizes: Shape, updates: Any) -> None:
    for what, length in (
        *(("an indexed axis", size) for size in sizes),
        ("an index count", updates),
    ):
        if isinstance(length, int) and length > INT32_MAX and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            raise ValueError(
                f"{name}: {what} of {length} is past the limit of 2**31 - 1 that 32-bit positions "
                "can address. Set jax_enable_x64, or reshape the data to have shorter axes."
            )


def _is_on_host(array: jax.Array) -> bool:
    return array.is_fully_addressable and next(iter(array.devices())).platform == "cpu"


def _check_range(name: str, argument: str, indices: Array, form: Form, options: Options) -> None:
    if indices.size == 0 or not form.sizes:
        return
    pads, wraps = options.pads, options.wrap_negative_indices
    start, stop = _ranges.accepted(pads, wraps, min(form.sizes))
    low, high = value_range(indices, least=start is not None)
    if high < stop and (start is None or start <= low):
        return

    host = np.asarray(indices)
    sizes = np.broadcast_to(form.limits(host.ndim), host.shape)
    starts, stops = _ranges.accepted(pads, wraps, sizes)
    bad = np.asarray((host >= stops) | (starts is not None and host < starts))
    if bad.any():
        place = tuple(map(int, np.unravel_index(bad.argmax(), host.shape)))
        check = Check(name, (argument,), pads)
        before, after = _ranges.complaint(check, argument, wraps, int(sizes[place]))
        raise IndexError(f"{before}{host[place]} at position {place}{after}")
