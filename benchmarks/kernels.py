"""Single scatters and gathers: the Elements, Scalars, Rows, Dtypes and Batched families."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch

import jaxscatter as js
from benchmarks.harness import JAX, OURS, Case, Cases, jitted, tensor, with_backward
from benchmarks.inputs import Inputs
from benchmarks.peers import contest, in_onnx

_add_rows = partial(js.scatter_slices, reduction="add")


def _both_ways(
    operations: Sequence[str], where: str, build: Callable[[str, bool], Case], floats: bool = True
) -> Cases:
    for operation, backward in itertools.product(operations, (False, True)[: 1 + floats]):
        yield f"{operation}{'+backward' * backward} {where}", partial(build, operation, backward)


def _elements(
    inputs: Inputs, shape: tuple[int, ...], axis: int, operation: str, backward: bool
) -> Case:
    data, updates = inputs.values(shape), inputs.values(shape)
    cotangent = inputs.values(shape) if backward else None
    indices = inputs.indices(shape, shape[axis], axis)
    d, i = tensor(data), tensor(indices).long()
    if operation == "gather":
        functions = partial(js.gather, axis=axis), partial(jnp.take_along_axis, axis=axis)
        traffic, in_torch = (
            (3 + 2 * backward) * data.nbytes,
            {"gather": lambda d: d.gather(axis, i)},
        )
        case = contest(*functions, in_torch, (data, indices), traffic, cotangent)
        if not backward:
            case.contestants["numpy"] = partial(np.take_along_axis, data, indices.astype(int), axis)
            case.contestants["onnxruntime"] = in_onnx("GatherElements", data, indices, axis=axis)
        return case

    def ours(updates: jax.Array, data: jax.Array, indices: jax.Array) -> jax.Array:
        return js.scatter_elements(data, indices, updates, axis, reduction=operation)

    def builtin(updates: jax.Array, data: jax.Array, indices: jax.Array) -> jax.Array:
        grid = list(jnp.indices(shape, sparse=True))
        grid[axis] = indices
        return getattr(data.at[tuple(grid)], operation.replace("update", "set"))(updates)

    def with_numpy() -> np.ndarray:
        grid, result = list(np.indices(shape, sparse=True)), data.copy()
        grid[axis] = indices
        flat = sum(index * (step // 4) for index, step in zip(grid, data.strides, strict=True))
        if operation == "update":
            result.ravel()[flat.ravel()] = updates.ravel()
        else:
            ufunc = np.add if operation == "add" else np.maximum
            ufunc.at(result.ravel(), flat.ravel(), updates.ravel())
        return result

    in_torch = {
        "add": {"scatter_add": lambda u: d.scatter_add(axis, i, u)},
        # PyTorch gives gradient to updates that were overwritten.
        "update": {} if backward else {"scatter": lambda u: d.scatter(axis, i, u)},
        "max": {"scatter_reduce": lambda u: d.scatter_reduce(axis, i, u, "amax")},
    }[operation]
    traffic = (4 + 2 * backward) * data.nbytes
    case = contest(ours, builtin, in_torch, (updates, data, indices), traffic, cotangent)
    if not backward:
        options = {"axis": axis, "reduction": operation.replace("update", "none")}
        case.contestants["numpy"] = with_numpy
        case.contestants["onnxruntime"] = in_onnx(
            "ScatterElements", data, indices, updates, **options
        )
    return case


def elements(inputs: Inputs) -> Cases:
    shapes = [((2048, 2048), 0), ((2048, 2048), 1), ((64, 128, 512), 1), ((32, 64, 32, 64), 3)]
    for shape, axis in shapes:
        shape = inputs.vary(*shape)
        where, build = (
            f"{'x'.join(map(str, shape))} axis {axis}",
            partial(_elements, inputs, shape, axis),
        )
        yield from _both_ways(("add", "update", "max", "gather"), where, build)


def _rows(
    inputs: Inputs,
    sizes: Sequence[int],
    dtype: Any,
    index_dtype: Any,
    operation: str,
    backward: bool,
) -> Case:
    count, *row, length = sizes
    data = inputs.values((length, *row), dtype)
    updates = inputs.values((count, *row), dtype) if operation == "add" or backward else None
    indices = inputs.indices((count,), length).astype(index_dtype)
    case = (_add if operation == "add" else _gather)(data, indices, updates, backward)
    if dtype == jnp.bfloat16:  # the peers' sums stall
        case.tolerance = 0.01
    return case


def _in_float32(function: Callable[..., Any], *arguments: np.ndarray) -> Callable[[], Any] | None:
    if arguments[0].dtype != jnp.bfloat16:
        return None
    return jitted(
        lambda *xs: function(*(x.astype(np.float32) for x in xs[:-1]), xs[-1]), *arguments
    )


def _add(data: np.ndarray, indices: np.ndarray, updates: Any, backward: bool) -> Case:
    d, i, (count, *row), length = tensor(data), tensor(indices).long(), updates.shape, len(data)
    expanded, wide = i.reshape(-1, *[1] * len(row)).expand(updates.shape), indices.astype(int)

    def builtin(updates: jax.Array, data: jax.Array, indices: jax.Array) -> jax.Array:
        return data.at[indices].add(updates)

    in_torch = {
        "index_add": lambda u: d.index_add(0, i, u),
        "scatter_add": lambda u: d.scatter_add(0, expanded, u),
    }
    arguments = (updates, data, indices)
    traffic = (2 + backward) * data.nbytes + (1 + backward) * updates.nbytes + indices.nbytes
    ours = lambda u, d, i: _add_rows(d, i, u)  # noqa: E731
    case = contest(ours, builtin, in_torch, arguments, traffic, data if backward else None)
    if backward:
        case.reference = _in_float32(with_backward(builtin), data, *arguments)
        return case
    case.reference = _in_float32(builtin, *arguments)

    def ufunc_at() -> np.ndarray:
        result = data.copy()
        np.add.at(result, wide, updates)
        return result

    def sparse_product() -> np.ndarray:
        ones, columns = np.ones(count, data.dtype), np.arange(count + 1, dtype=indices.dtype)
        return data + scipy.sparse.csc_array((ones, indices, columns), (length, count)) @ updates

    if not row:
        case.contestants["numpy/bincount"] = lambda: data + np.bincount(wide, updates, length)
        case.contestants["numpy/at"] = ufunc_at
    elif data.dtype != jnp.bfloat16:  # `add.at` on rows is many times slower than this
        case.contestants["scipy"] = sparse_product
    return case


def _gather(data: np.ndarray, indices: np.ndarray, cotangent: Any, backward: bool) -> Case:
    i, count = tensor(indices).long(), len(indices)
    traffic = (count + min(count, len(data))) * data[0].nbytes + indices.nbytes
    traffic += backward * (count + len(data)) * data[0].nbytes

    def builtin(data: jax.Array, indices: jax.Array) -> jax.Array:
        return data[indices]

    in_torch = {"index_select": lambda d: d.index_select(0, i)}
    case = contest(js.gather_slices, builtin, in_torch, (data, indices), traffic, cotangent)
    if backward:
        case.reference = _in_float32(with_backward(builtin), cotangent, data, indices)
        return case
    case.contestants["numpy"] = partial(np.take, data, indices.astype(int), 0)
    if data.dtype != jnp.bfloat16:
        case.contestants["onnxruntime"] = in_onnx("Gather", data, indices)
    return case


def _one_axis(
    inputs: Inputs, *sizes: int, dtype: Any = np.float32, index_dtype: Any = np.int32
) -> Cases:
    sizes = inputs.vary(*sizes)
    where = f"{'x'.join(map(str, sizes[:-1]))} / {sizes[-1]}"
    if (dtype, index_dtype) != (np.float32, np.int32):
        where += f" {np.dtype(dtype)} at {np.dtype(index_dtype)}"
    build = partial(_rows, inputs, sizes, dtype, index_dtype)
    if np.float64 is dtype or np.int64 is index_dtype:
        build = partial(_with_x64, build)
    yield from _both_ways(("add", "gather"), where, build, floats=dtype != np.int32)


def _with_x64(build: Callable[..., Case], *arguments: Any) -> Case:
    def in_x64(function: Callable[..., Any], *arguments: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arguments)

    case = in_x64(build, *arguments)
    case.contestants |= {name: partial(in_x64, case.contestants[name]) for name in (OURS, JAX)}
    return case


def _tuples(inputs: Inputs, count: int, side: int, operation: str, backward: bool) -> Case:
    mesh, updates = inputs.values((side,) * 3), inputs.values((count,))
    indices = np.stack(np.unravel_index(inputs.indices((count,), side**3), mesh.shape), -1)
    m, i, narrow = tensor(mesh), tensor(indices), indices.astype(np.int32)
    strides = np.array([side * side, side, 1])
    traffic = (1 + backward) * (mesh.nbytes + updates.nbytes) + narrow.nbytes

    def flat() -> torch.Tensor:
        return (i[:, 0] * side + i[:, 1]) * side + i[:, 2]

    if operation == "gather":
        in_torch = {"index": lambda m: m[tuple(i.T)], "flat": lambda m: m.ravel().gather(0, flat())}
        functions = js.gather_nd, lambda m, i: m[tuple(i.T)], in_torch
        case = contest(*functions, (mesh, narrow), traffic, updates if backward else None)
        others = {
            "numpy": lambda: mesh.take(indices @ strides),
            "onnxruntime": in_onnx("GatherND", mesh, indices),
        }
    else:
        case = contest(
            lambda u, m, i: js.scatter_nd(m, i, u, reduction="add"),
            lambda u, m, i: m.at[tuple(i.T)].add(u),
            {
                "index_put": lambda u: m.index_put(tuple(i.T), u, accumulate=True),
                "flat": lambda u: m.ravel().scatter_add(0, flat(), u),
            },
            (updates, mesh, narrow),
            traffic + mesh.nbytes,
            mesh if backward else None,
        )
        others = {
            "numpy": lambda: mesh.ravel() + np.bincount(indices @ strides, updates, mesh.size)
        }
    case.contestants |= {} if backward else others
    return case


def scalars(inputs: Inputs) -> Cases:
    for length in (256, 100_000, 10_000_000):
        yield from _one_axis(inputs, 4_000_000, length)
    count, side = inputs.vary(4_000_000, 128)
    where = f"{count} tuples / {side}^3"
    yield from _both_ways(("add", "gather"), where, partial(_tuples, inputs, count, side))


def rows(inputs: Inputs) -> Cases:
    yield from _one_axis(inputs, 1_000_000, 64, 100_000)
    yield from _one_axis(inputs, 200_000, 128, 10_000)
    yield from _one_axis(inputs, 1_000_000, 16, 50_000)
    yield from _one_axis(inputs, 1_000_000, 3, 50_000)
    yield from _one_axis(inputs, 16_384, 768, 50_000)
    yield from _one_axis(inputs, 40_960, 128, 399)


def dtypes(inputs: Inputs) -> Cases:
    for dtype in (jnp.bfloat16, np.int32, np.float64):
        yield from _one_axis(inputs, 1_000_000, 64, 100_000, dtype=dtype)
    yield from _one_axis(inputs, 1_000_000, 64, 100_000, index_dtype=np.int64)


def _batched(
    inputs: Inputs, sizes: Sequence[int], shared: bool, operation: str, backward: bool
) -> Case:
    count, batch, width, length = sizes
    data, updates = inputs.values((batch, length, width)), inputs.values((batch, count, width))
    indices = inputs.indices((count,) if shared else (batch, count), length, -1)
    d, i, axis = tensor(data), tensor(indices).long(), None if shared else 0
    expanded = i[..., None].expand(updates.shape)
    traffic = (1 + backward) * (data.nbytes + updates.nbytes) + indices.nbytes

    def flat() -> torch.Tensor:
        return (i + length * torch.arange(batch)[:, None]).ravel()

    if operation == "gather":
        functions, in_axes = (js.gather_slices, lambda d, i: d[i]), (0, axis)
        arguments, cotangent = (data, indices), updates
        in_torch = {
            "gather": lambda d: d.gather(1, expanded),
            "flat": lambda d: d.flatten(0, 1).index_select(0, flat()),
            "index_select": lambda d: d.index_select(1, i),
        }
    else:
        functions = lambda u, d, i: _add_rows(d, i, u), lambda u, d, i: d.at[i].add(u)
        arguments, cotangent, in_axes = (updates, data, indices), data, (0, 0, axis)
        traffic += data.nbytes
        in_torch = {
            "scatter_add": lambda u: d.scatter_add(1, expanded, u),
            "flat": lambda u: d.flatten(0, 1).index_add(0, flat(), u.flatten(0, 1)),
            "index_add": lambda u: d.index_add(1, i, u),
        }
    if not shared:  # the last spelling needs one list of indices
        in_torch.popitem()
    mapped = (jax.vmap(function, in_axes) for function in functions)
    return contest(*mapped, in_torch, arguments, traffic, cotangent if backward else None)


def batched(inputs: Inputs) -> Cases:
    count, batch, width, length = sizes = inputs.vary(20_000, 32, 16, 2_000)
    for shared in (True, False):
        where = f"{batch}x{count}x{width} / {length}, {'shared' if shared else 'own'} indices"
        yield from _both_ways(("add", "gather"), where, partial(_batched, inputs, sizes, shared))
