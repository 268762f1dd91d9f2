"""PyTorch's scatters and gathers, with its names, argument order and defaults, on JAX arrays.

Each function returns a new array. As in PyTorch, a negative index is out of range. Beyond
PyTorch's arguments, each takes `mode`, `deterministic` and `implementation`: see
`help(jaxscatter)`. As in PyTorch, `axis` is another name for `dim`.

Examples:
  >>> from jaxscatter.frontends import torch
  >>> torch.index_add(jnp.zeros(2), 0, [1, 1, -1], [1.0, 2.0, 4.0], mode="drop")
  Array([0., 3.], dtype=float32)
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._dtypes import kind
from jaxscatter._layout import Shape
from jaxscatter._ops.indices import as_indices
from jaxscatter._ops.options import ReductionName, as_flag
from jaxscatter._ops.values import Array, Input, as_data, as_dtype, from_python
from jaxscatter.frontends._torch_index import (
    Index,
    Options,
    as_axis,
    as_reduction,
    check_keywords,
    checked,
    with_length,
    without_repeats,
)

__all__ = [
    "gather",
    "index_add",
    "index_copy",
    "index_reduce",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
]

_Reductions = Mapping[str | None, ReductionName]
_SCATTER: _Reductions = {None: "update", "add": "add", "multiply": "mul"}
_INDEX_REDUCE: _Reductions = {"prod": "mul", "mean": "mean", "amax": "max", "amin": "min"}
_SCATTER_REDUCE: _Reductions = {"sum": "add", **_INDEX_REDUCE, "max": "max", "min": "min"}
_NUMPY_NAMES = {"axis": "dim", "x": "input", "a": "input", "x1": "input"}


class _Keywords(Options, total=False):
    out: None


def _with_numpy_names[**P](function: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """PyTorch's argument parser takes these for every function, though no signature shows them."""

    @functools.wraps(function)
    def renaming(*arguments: P.args, **keywords: P.kwargs) -> jax.Array:
        for alias, own in _NUMPY_NAMES.items():
            if alias in keywords:
                if own in keywords:
                    raise TypeError(f"{function.__name__}: pass {own} or {alias}, and not both.")
                keywords[own] = keywords.pop(alias)
        return function(*arguments, **keywords)

    return renaming


@_with_numpy_names
def scatter(
    input: Input,
    dim: int,
    index: Input,
    src: Input | None = None,
    *,
    value: Input | None = None,
    reduce: str | None = None,
    **options: Unpack[_Keywords],
) -> jax.Array:
    """Writes each element of `src` into `input`, at the position along `dim` that `index` gives.

    Args:
      input: the array to start from.
      dim: the axis that `index` addresses.
      index: integers with the rank of `input`. They may be shorter than `input` on the other axes,
        and never broadcast.
      src: an array at least as large as `index`, whose leading block is used, or a scalar.
      value: a scalar, in place of `src`. A Python number is converted to the dtype of `input`.
      reduce: "add" or "multiply". With `None`, the last of any duplicates wins.
      **options: `mode`, `deterministic` and `implementation`. `out` must be `None`.

    Returns:
      An array with the shape and dtype of `input`.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.scatter(jnp.zeros((2, 3)), 1, [[2], [0]], 1)
      Array([[0., 0., 1.],
             [1., 0., 0.]], dtype=float32)
    """
    if (src is None) == (value is None):
        raise TypeError("scatter: pass either src or value, and not both.")
    if value is not None and from_python("scatter", "value", value).ndim:
        raise ValueError("scatter: value must be a scalar. Pass an array as src.")
    reduction = as_reduction("scatter", reduce, _SCATTER)
    updates = ("src", src) if value is None else ("value", value)
    return _scatter_elements("scatter", input, dim, index, *updates, reduction, True, options)


@_with_numpy_names
def scatter_add(
    input: Input, dim: int, index: Input, src: Input, **options: Unpack[_Keywords]
) -> jax.Array:
    """Adds each element of `src` to `input`. The arguments are those of `scatter`.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.scatter_add(jnp.zeros(3), 0, [0, 2, 2], [1.0, 2.0, 3.0, 99.0])
      Array([1., 0., 5.], dtype=float32)
    """
    return _scatter_elements("scatter_add", input, dim, index, "src", src, "add", True, options)


@_with_numpy_names
def scatter_reduce(
    input: Input,
    dim: int,
    index: Input,
    src: Input,
    reduce: str,
    *,
    include_self: bool = True,
    **options: Unpack[_Keywords],
) -> jax.Array:
    """Reduces the elements of `src` into `input`.

    Args:
      input, dim, index, src, **options: as in `scatter`.
      reduce: "sum", "prod", "mean", "amax" or "amin". The mean of integers rounds down.
      include_self: if false, a position that receives elements ignores its old value.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.scatter_reduce([9.0, 9.0], 0, [0, 0], [1.0, 2.0], "amax", include_self=False)
      Array([2., 9.], dtype=float32)
    """
    name = "scatter_reduce"
    how = as_reduction(name, reduce, _SCATTER_REDUCE), as_flag(name, "include_self", include_self)
    return _scatter_elements(name, input, dim, index, "src", src, *how, options)


@_with_numpy_names
def gather(
    input: Input, dim: int, index: Input, *, sparse_grad: bool = False, **options: Unpack[_Keywords]
) -> jax.Array:
    """Reads one element of `input` for each index, along `dim`.

    Args:
      input, dim, index, **options: as in `scatter`.
      sparse_grad: has no effect, since gradients in JAX are dense.

    Returns:
      An array with the shape of `index`.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.gather([[1, 2], [3, 4]], 1, [[0, 0], [1, 0]])
      Array([[1, 1],
             [4, 3]], dtype=int32)
    """
    data, axis, positions, keywords = _parse("gather", input, dim, index, options)
    if positions.size == 0:  # PyTorch then ignores its shape
        return jnp.zeros(positions.shape, data.dtype)
    where = _element_index("gather", data, axis, positions, keywords)
    return where.gather(_with_axis(data)).reshape(positions.shape)


@_with_numpy_names
def index_add(
    input: Input,
    dim: int,
    index: Input,
    source: Input,
    *,
    alpha: Input = 1,
    **options: Unpack[_Keywords],
) -> jax.Array:
    """Adds `alpha` times each slice of `source` to the slice of `input` that `index` names.

    Args:
      input, dim, **options: as in `scatter`.
      index: a vector of integers.
      source: has the shape of `input`, but with one slice along `dim` for each index.
      alpha: a scalar, which may be traced. A Python number is converted to the dtype of `input`.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.index_add(jnp.zeros((2, 2)), 0, [1, 1], [[1.0, 2.0], [3.0, 4.0]], alpha=2)
      Array([[ 0.,  0.],
             [ 8., 12.]], dtype=float32)
    """
    return _scatter_slices("index_add", input, dim, index, source, "add", True, options, alpha)


@_with_numpy_names
def index_reduce(
    input: Input,
    dim: int,
    index: Input,
    source: Input,
    reduce: str,
    *,
    include_self: bool = True,
    **options: Unpack[_Keywords],
) -> jax.Array:
    """Reduces the slices of `source` into the slices of `input` that `index` names.

    Args:
      input, dim, index, source, **options: as in `index_add`.
      reduce: "prod", "mean", "amax" or "amin". The mean of integers rounds down.
      include_self: if false, a slice that receives others ignores its old value.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.index_reduce([3.0, 3.0], 0, [0, 0], [1.0, 2.0], "mean")
      Array([2., 3.], dtype=float32)
    """
    name = "index_reduce"
    how = as_reduction(name, reduce, _INDEX_REDUCE), as_flag(name, "include_self", include_self)
    return _scatter_slices(name, input, dim, index, source, *how, options)


@_with_numpy_names
def index_copy(
    input: Input, dim: int, index: Input, source: Input, **options: Unpack[_Keywords]
) -> jax.Array:
    """Writes the slices of `source` into `input`. The last of any duplicates wins.

    The arguments are those of `index_add`.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.index_copy(jnp.zeros(3), 0, [2, 0], [1.0, 2.0])
      Array([2., 0., 1.], dtype=float32)
    """
    return _scatter_slices("index_copy", input, dim, index, source, "update", True, options)


@_with_numpy_names
def index_select(input: Input, dim: int, index: Input, **options: Unpack[_Keywords]) -> jax.Array:
    """Reads the slices of `input` along `dim` that the vector `index` names.

    The result has the rank of `input`, even if `index` is a scalar.

    Examples:
      >>> from jaxscatter.frontends import torch
      >>> torch.index_select([[1, 2, 3], [4, 5, 6]], 1, [2, 0])
      Array([[3, 1],
             [6, 4]], dtype=int32)
    """
    name = "index_select"
    data, axis, positions, keywords = _parse(name, input, dim, index, options)
    if data.ndim == 0 and positions.size != 1:
        raise ValueError(
            f"{name}: input is a scalar, so index must hold one value, but has shape "
            f"{positions.shape}. Reshape input to (1,) to repeat it."
        )
    result = _slice_index(name, data, axis, positions, keywords).gather(_with_axis(data))
    return result if data.ndim else result.reshape(())


def _parse(
    name: str, input: Input, dim: int, index: Input, options: Mapping[str, Any]
) -> tuple[Array, int, Array, dict[str, Any]]:
    keywords = dict(options)
    if keywords.pop("out", None) is not None:
        raise TypeError(
            f"{name}: out must be None, since JAX arrays are immutable. Use the result."
        )
    check_keywords(name, keywords, Options)
    data = as_data(name, input, "input")
    return data, as_axis(name, dim, "input", data.shape), as_indices(name, "index", index), keywords


def _with_axis(x: Array) -> Array:
    """PyTorch treats a scalar as a vector of length 1."""
    return x if x.ndim else x.reshape(1)


def _in_dtype(name: str, argument: str, x: Any, dtype: Any) -> Array:
    """PyTorch converts a Python number to any dtype, as in a mask that is filled with 1."""
    unsigned = jnp.issubdtype(dtype, np.unsignedinteger)
    if unsigned and isinstance(x, int | np.integer) and -jnp.iinfo(dtype).max <= int(x) < 0:
        x = int(x) + jnp.iinfo(dtype).max + 1  # PyTorch wraps these, and refuses any below
    if isinstance(x, int | float | np.integer | np.floating) and math.isfinite(x):
        x = {"bool": bool(x), "integer": int(x)}.get(kind(dtype), x)
    return as_dtype(name, argument, x, dtype)


def _element_index(
    name: str, data: Array, axis: int, index: Array, keywords: Mapping[str, Any]
) -> Index:
    shape, positions = data.shape or (1,), _with_axis(index)
    lanes = with_length(positions.shape, axis, shape[axis])
    if positions.ndim != len(shape) or not _fits(lanes, shape):
        raise ValueError(
            f"{name}: index has shape {index.shape}, but must have the rank of input {data.shape}, "
            f"and be no longer on any axis but dim {axis}. For one index for each whole slice, use "
            "index_select, index_add, index_reduce or index_copy."
        )
    covers_input = lanes == shape
    if covers_input:  # otherwise a length of 1 means the first lane alone
        positions = without_repeats(positions, axis)
    positions, keywords = checked(name, positions, shape[axis], keywords)
    where = Index(positions, tuple(range(len(shape))), axis, keywords)
    return where.squeezed(shape) if covers_input else where


def _slice_index(
    name: str, data: Array, axis: int, index: Array, keywords: Mapping[str, Any]
) -> Index:
    if index.ndim > 1:
        raise ValueError(
            f"{name}: index must be a vector, but has shape {index.shape}. Flatten it, or use "
            "jaxscatter.gather_slices or scatter_slices, which take any rank."
        )
    positions, keywords = checked(name, _with_axis(index), (data.shape or (1,))[axis], keywords)
    return Index(positions, (axis,), axis, keywords)


def _fits(inner: Shape, outer: Shape) -> bool:
    return len(inner) == len(outer) and all(a <= b for a, b in zip(inner, outer, strict=True))


def _scatter_elements(
    name: str,
    input: Input,
    dim: int,
    index: Input,
    argument: str,
    src: Any,
    reduction: ReductionName,
    include_self: bool,
    options: Mapping[str, Any],
) -> jax.Array:
    data, axis, positions, keywords = _parse(name, input, dim, index, options)
    updates = _in_dtype(name, argument, src, data.dtype)
    if positions.size == 0:  # PyTorch then ignores the shapes
        return jnp.asarray(data)
    where, block = _element_index(name, data, axis, positions, keywords), positions.shape or (1,)
    if updates.ndim and updates.shape != block:
        if not _fits(block, updates.shape):
            raise ValueError(
                f"{name}: src has shape {updates.shape}, but must have the rank of index "
                f"{positions.shape} and be at least as long on every axis. It does not broadcast."
            )
        updates = updates[tuple(map(slice, block))]
    return where.scatter(_with_axis(data), updates, reduction, include_self).reshape(data.shape)


def _scatter_slices(
    name: str,
    input: Input,
    dim: int,
    index: Input,
    source: Input,
    reduction: ReductionName,
    include_self: bool,
    options: Mapping[str, Any],
    alpha: Any = 1,
) -> jax.Array:
    data, axis, positions, keywords = _parse(name, input, dim, index, options)
    where = _slice_index(name, data, axis, positions, keywords)
    updates = as_dtype(name, "source", source, data.dtype)
    expected = with_length(data.shape, axis, positions.size)
    if (updates.shape or (1,)) != expected:
        raise ValueError(
            f"{name}: source has shape {updates.shape}, but must have shape {expected}: that of "
            f"input, with one slice along dim {axis} for each index."
        )
    if not (isinstance(alpha, int | float) and alpha == 1):
        scale = _in_dtype(name, "alpha", alpha, data.dtype)
        if scale.ndim:
            raise ValueError(f"{name}: alpha must be a scalar, but has shape {scale.shape}.")
        updates = jnp.asarray(updates, data.dtype) * jnp.asarray(scale, data.dtype)
    return where.scatter(_with_axis(data), updates, reduction, include_self).reshape(data.shape)
