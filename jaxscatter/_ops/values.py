"""Checks and conversions of data, updates and fill values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import KINDS, kind
from jaxscatter._layout import Check, Indexing, Shape
from jaxscatter._meshes import as_spec, sharded_like, splits
from jaxscatter._ops import remedies
from jaxscatter._ops.forms import broadcasts
from jaxscatter._primitives.guards import Guard

Array = jax.Array | np.ndarray
Input = jax.typing.ArrayLike | Sequence[Any]


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def unsharded(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """On explicit mesh axes, JAX refuses to merge or scan `axes` unless they are whole."""
    aval = jax.typeof(x)
    spec = as_spec([() if n in axes else names for n, names in enumerate(splits(aval))])
    return sharded_like(aval.update(sharding=aval.sharding.update(spec=spec)), x)


def flatten(x: jax.Array, start: int, stop: int) -> jax.Array:
    """Makes one axis of those from `start` up to `stop`, even if there are none."""
    shape = (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
    return unsharded(x, range(start + 1, stop)).reshape(shape)


def from_python(name: str, argument: str, x: Any) -> Array:
    """Makes an array of a nested list, a scalar or another library's array.

    Python integers keep their exact values, as objects if no dtype holds them all.
    """
    if isinstance(x, jax.Array):
        return x
    if not isinstance(x, np.ndarray | np.generic | int | float) or np.ma.isMaskedArray(x):
        _refuse_ambiguous(name, argument, x)
    try:
        array = np.asarray(x)
    except TypeError as error:  # tracers and PRNG keys have no NumPy form
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
            raise TypeError(f"{name}: {argument} cannot be read as an array. {error}") from None
        for leaf in jax.tree.leaves(x):
            as_data(name, leaf, argument)  # refuses what `jnp.asarray` would wrap around
        return jnp.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name}: {argument} must be rectangular. {error}") from None
    if _is_python(x) and array.dtype == float and np.any(abs(array) >= 2.0**63):
        exact = np.asarray(x, object)
        array = exact if holds_integers(exact) else array
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _refuse_ambiguous(name: str, argument: str, x: Any) -> None:
    """NumPy would drop a mask, and stack a tuple of arrays along a new first axis."""
    # In x[[0, 1], [2, 2]] each list is one coordinate, where an array of the two has two points.
    like_arrays = (list, range) if name.endswith("_nd") and argument == "indices" else ()
    if isinstance(x, tuple) and any(getattr(y, "ndim", 0) or isinstance(y, like_arrays) for y in x):
        remedy = remedies.for_tuple(argument, x)
        raise TypeError(f"{name}: {argument} is a tuple of arrays, which is ambiguous. {remedy}")
    if _has_masked_entry(x):
        remedy = remedies.for_mask(name, argument, x)
        raise TypeError(
            f"{name}: {argument} has masked entries, and JAX would drop the mask. {remedy}"
        )


def _has_masked_entry(x: Any) -> bool:
    if not isinstance(x, list | tuple):
        return np.ma.isMaskedArray(x) and np.ma.is_masked(x)
    # Comparing types first keeps a long list of numbers cheap.
    nested = any(issubclass(each, list | tuple | np.ma.MaskedArray) for each in set(map(type, x)))
    return nested and any(map(_has_masked_entry, x))


def holds_integers(array: Array) -> bool:
    if array.dtype == object:
        return all(isinstance(x, int | np.integer) for x in array.flat)  # type: ignore[union-attr]
    return array.dtype.kind in "iu" if isinstance(array.dtype, np.dtype) else False


def as_data(name: str, data: Any, argument: str = "data") -> Array:
    if isinstance(data, jax.Array):
        return data
    array = from_python(name, argument, data)
    if kind(array.dtype) == "other":
        raise TypeError(
            f"{name}: {argument} must be an array of numbers, but has dtype {array.dtype}."
        )
    return _narrowed(name, argument, array, jax.dtypes.canonicalize_dtype(array.dtype))


def as_dtype(name: str, argument: str, x: Any, dtype: Any) -> Array:
    """Checks that `x` may be cast to `dtype`. Host arrays are cast here, and JAX's are not."""
    array = from_python(name, argument, x)
    if array.dtype == dtype:
        return array
    source, target = "integer" if holds_integers(array) else kind(array.dtype), kind(dtype)
    if _is_python(x) and array.size == 0 and target in KINDS:
        return array.astype(dtype)
    if source not in KINDS or target not in KINDS or KINDS.index(source) > KINDS.index(target):
        raise TypeError(
            f"{name}: {argument} of dtype {array.dtype} cannot be cast to {dtype} without losing "
            f"information. Cast data to {array.dtype} first."
            if source in KINDS and target in KINDS
            else f"{name}: {argument} has dtype {array.dtype}, but must be {dtype} as data is."
        )

    weak = _is_python(x) or getattr(x, "weak_type", False)
    if source == target == "integer" and not weak:
        own, room = jnp.iinfo(jax.dtypes.canonicalize_dtype(array.dtype)), jnp.iinfo(dtype)
        if own.min < room.min or own.max > room.max:
            raise TypeError(
                f"{name}: {argument} has dtype {array.dtype}, which {dtype} cannot hold. "
                f"Cast data to a dtype that holds both, or {argument} to {dtype} if all its values "
                "fit in that."
            )
    by_value = weak and (array.size == 1 or target == "integer")
    if source == target == "integer" and weak and is_traced(array):
        return _checked_to_fit(name, argument, array, dtype)
    if is_traced(array) or (isinstance(array, jax.Array) and not by_value):
        return array
    return _narrowed(name, argument, np.asarray(array), dtype, check_floats=weak)


def as_fill(name: str, fill_value: Any, dtype: Any) -> Array:
    """Like `as_dtype`, but any scalar that `dtype` holds exactly will do."""
    if isinstance(fill_value, int | float | np.number) and kind(dtype) in ("bool", "integer"):
        if float(np.real(fill_value)).is_integer() and np.imag(fill_value) == 0:
            fill_value = int(np.real(fill_value))
        if kind(dtype) == "bool" and fill_value in (0, 1):
            fill_value = bool(fill_value)
    return as_dtype(name, "fill_value", fill_value, dtype)


def broadcast(name: str, argument: str, x: Array, shape: Shape, dtype: Any) -> jax.Array:
    if not broadcasts(x.shape, shape):
        raise ValueError(
            f"{name}: {argument} has shape {x.shape}, which does not broadcast to {shape}, the "
            f"shape that the indices select. Reshape or slice {argument} to fit it."
        )
    return jnp.broadcast_to(x if kind(dtype) == "key" else jnp.asarray(x).astype(dtype), shape)


def on_key_data(function: Callable[..., jax.Array], *keys: jax.Array) -> jax.Array:
    """Applies `function` to the words of PRNG keys, which lie along one more axis."""
    result = function(*map(jax.random.key_data, keys))
    return jax.random.wrap_key_data(result, impl=jax.random.key_impl(keys[0]))


def _checked_to_fit(name: str, argument: str, x: Any, dtype: np.dtype) -> jax.Array:
    """A Python integer that has been through `jit` is checked as an index is, by its value."""
    own, room = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    if room.min <= own.min and own.max <= room.max:
        return x
    remedy = f"It does not fit in {dtype}, so cast data to a dtype that holds it."
    check = Check(name, (argument,), remedy=remedy)
    indexing = Indexing(0, 0, wrap_negative=room.min < 0, check=check)
    guard = Guard([x[..., None]], ((min(room.max, own.max) + 1,),), x.shape, indexing)
    return guard.result("values", x.astype(dtype))


def _is_python(x: Any) -> bool:
    return isinstance(x, list | tuple | range | int | float | complex) and not isinstance(
        x, np.generic
    )


def _narrowed(
    name: str, argument: str, array: Any, dtype: np.dtype, check_floats: bool = False
) -> Array:
    """Casts a host array, and refuses values that do not fit."""
    if array.dtype == dtype or isinstance(array, jax.Array):
        return array
    if kind(dtype) == "integer":
        room = jnp.iinfo(dtype)
        ends = (int(array.min()), int(array.max())) if array.size else ()
        misfits = [end for end in ends if not room.min <= end <= room.max]
        cast = array if misfits else array.astype(dtype)
    else:
        array = array.astype(float) if array.dtype == object else array
        with np.errstate(over="ignore"):
            cast = array.astype(dtype)
        misfits = array[np.isfinite(array) & ~np.isfinite(cast)].tolist() if check_floats else []
    if misfits:
        raise OverflowError(
            f"{name}: {argument} holds {misfits[0]}, which does not fit in {dtype}. Use a wider "
            "dtype, with jax_enable_x64 if it needs 64 bits."
        )
    return cast
