"""Single operations: the Elements, Scalars, Rows, Dtypes, Batched and Small families."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import scipy.sparse
import torch

import jaxscatter as js
from benchmarks.harness import JAX, OURS, Case, jitted, tensor
from benchmarks.inputs import Inputs

Cases = Iterator[tuple[str, Callable[[], Case]]]


def _onnx(operator: str, *arrays: np.ndarray, **attributes: Any) -> Callable[[], Any]:
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    typed = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None
        )
        for name, x in feeds.items()
    ]
    node = onnx.helper.make_node(operator, list(feeds), ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "case", typed, [onnx.ValueInfoProto(name="y")])
    opset = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, opset_imports=opset, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: session.run(None, feeds)


def with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the cotangent first and the differentiated argument second."""

    def run(cotangent: Any, x: Any, *rest: Any) -> Any:
        result, pull = jax.vjp(lambda x: function(x, *rest), x)
        return result, pull(cotangent)

    return run


def torch_with_backward(function: Callable[..., Any], cotangent: Any, x: Any) -> Callable[[], Any]:
    cotangent, x = tensor(cotangent), tensor(x).requires_grad_()

    def run() -> Any:
        result = function(x)
        return result, torch.autograd.grad(result, x, cotangent)

    return run


def _at_elements(data: jax.Array, indices: jax.Array, axis: int) -> Any:
    grid = list(jnp.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return data.at[tuple(grid)]


def _elements(inputs: Inputs, shape: tuple[int, ...], axis: int, operation: str) -> Case:
    data, updates = inputs.values(shape), inputs.values(shape)
    indices = inputs.indices(shape, shape[axis], axis)
    d, i, u = tensor(data), tensor(indices).long(), tensor(updates)
    if operation == "gather":
        contestants = {
            OURS: jitted(partial(js.gather, axis=axis), data, indices),
            JAX: jitted(partial(jnp.take_along_axis, axis=axis), data, indices),
            "torch": lambda: torch.gather(d, axis, i),
            "numpy": partial(np.take_along_axis, data, i.numpy(), axis),
            "onnxruntime": _onnx("GatherElements", data, indices, axis=axis),
        }
        return Case(contestants, 3 * data.nbytes)

    def builtin(data: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return getattr(_at_elements(data, indices, axis), operation.replace("update", "set"))(
            updates
        )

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

    ours = partial(js.scatter_elements, axis=axis, reduction=operation)
    in_onnx = operation.replace("update", "none")
    contestants = {
        OURS: jitted(ours, data, indices, updates),
        JAX: jitted(builtin, data, indices, updates),
        "torch": {
            "add": lambda: d.scatter_add(axis, i, u),
            "update": lambda: d.scatter(axis, i, u),
            "max": lambda: d.scatter_reduce(axis, i, u, "amax"),
        }[operation],
        "numpy": with_numpy,
        "onnxruntime": _onnx(
            "ScatterElements", data, indices, updates, axis=axis, reduction=in_onnx
        ),
    }
    return Case(contestants, 4 * data.nbytes)


def _elements_backward(inputs: Inputs, shape: tuple[int, ...], axis: int) -> Case:
    data, updates, cotangent = (inputs.values(shape) for _ in range(3))
    indices = inputs.indices(shape, shape[axis], axis)
    d, i, arguments = tensor(data), tensor(indices).long(), (cotangent, updates, data, indices)
    contestants = {
        OURS: jitted(with_backward(lambda u, d, i: js.scatter_add(d, i, u, axis)), *arguments),
        JAX: jitted(with_backward(lambda u, d, i: _at_elements(d, i, axis).add(u)), *arguments),
        "torch": torch_with_backward(lambda u: d.scatter_add(axis, i, u), cotangent, updates),
    }
    return Case(contestants, 7 * data.nbytes)


def elements(inputs: Inputs) -> Cases:
    shapes = [((2048, 2048), 0), ((2048, 2048), 1), ((64, 128, 512), 1), ((32, 64, 32, 64), 3)]
    for shape, axis in shapes:
        shape = inputs.vary(*shape)
        where = f"{'x'.join(map(str, shape))} axis {axis}"
        for operation in ("add", "update", "max", "gather"):
            yield f"{operation} {where}", partial(_elements, inputs, shape, axis, operation)
        yield f"add+backward {where}", partial(_elements_backward, inputs, shape, axis)


def _rows_add(
    inputs: Inputs, count: int, row: tuple[int, ...], length: int, dtype: Any, index_dtype: Any
) -> Case:
    data, updates = inputs.values((length, *row), dtype), inputs.values((count, *row), dtype)
    indices = inputs.indices((count,), length).astype(index_dtype)
    d, i, u = tensor(data), tensor(indices).long(), tensor(updates)
    expanded, wide = i.reshape(-1, *[1] * len(row)).expand_as(u), i.numpy()
    ours = partial(js.scatter_slices, reduction="add")
    contestants = {
        OURS: jitted(ours, data, indices, updates),
        JAX: jitted(lambda d, i, u: d.at[i].add(u), data, indices, updates),
        "torch/index_add": lambda: d.index_add(0, i, u),
        "torch/scatter_add": lambda: d.scatter_add(0, expanded, u),
    }

    def ufunc_at() -> np.ndarray:
        result = data.copy()
        np.add.at(result, wide, updates)
        return result

    def sparse_product() -> np.ndarray:
        ones, columns = np.ones(count, dtype), np.arange(count + 1, dtype=indices.dtype)
        return data + scipy.sparse.csc_array((ones, indices, columns), (length, count)) @ updates

    if not row:
        contestants["numpy/bincount"] = lambda: data + np.bincount(wide, updates, length)
        contestants["numpy/at"] = ufunc_at
    elif dtype != jnp.bfloat16:  # `add.at` on rows is many times slower than this
        contestants["scipy"] = sparse_product
    traffic = 2 * data.nbytes + updates.nbytes + indices.nbytes
    return Case(contestants, traffic, 0.05 if dtype == jnp.bfloat16 else 1e-3)


def _rows_gather(
    inputs: Inputs, count: int, row: tuple[int, ...], length: int, dtype: Any, index_dtype: Any
) -> Case:
    data = inputs.values((length, *row), dtype)
    indices = inputs.indices((count,), length).astype(index_dtype)
    d, i = tensor(data), tensor(indices).long()
    contestants = {
        OURS: jitted(js.gather_slices, data, indices),
        JAX: jitted(lambda d, i: d[i], data, indices),
        "torch": lambda: d.index_select(0, i),
        "numpy": partial(np.take, data, i.numpy(), 0),
    }
    if dtype != jnp.bfloat16:
        contestants["onnxruntime"] = _onnx("Gather", data, indices)
    return Case(contestants, (count + min(count, length)) * data[0].nbytes + indices.nbytes)


def _rows_backward(inputs: Inputs, count: int, row: tuple[int, ...], length: int) -> Case:
    data, cotangent = inputs.values((length, *row)), inputs.values((count, *row))
    indices = inputs.indices((count,), length)
    i = tensor(indices).long()
    contestants = {
        OURS: jitted(with_backward(js.gather_slices), cotangent, data, indices),
        JAX: jitted(with_backward(lambda d, i: d[i]), cotangent, data, indices),
        "torch": torch_with_backward(lambda d: d.index_select(0, i), cotangent, data),
    }
    return Case(contestants, 2 * (data.nbytes + cotangent.nbytes + indices.nbytes))


def _one_axis(
    inputs: Inputs, *sizes: int, dtype: Any = np.float32, index_dtype: Any = np.int32
) -> Cases:
    count, *row, length = inputs.vary(*sizes)
    shapes = (int(count * inputs.scale), tuple(row), length)
    where = f"{'x'.join(map(str, (shapes[0], *row)))} / {length}"
    if (dtype, index_dtype) == (np.float32, np.int32):
        yield f"gather+backward {where}", partial(_rows_backward, inputs, *shapes)
    else:
        where += f" {np.dtype(dtype)} at {np.dtype(index_dtype)}"
    yield f"add {where}", partial(_rows_add, inputs, *shapes, dtype, index_dtype)
    yield f"gather {where}", partial(_rows_gather, inputs, *shapes, dtype, index_dtype)


def _tuples(inputs: Inputs, count: int, side: int, operation: str) -> Case:
    mesh, updates = inputs.values((side,) * 3), inputs.values((count,))
    indices = np.stack(np.unravel_index(inputs.indices((count,), side**3), mesh.shape), -1)
    m, i, u, narrow = tensor(mesh), tensor(indices), tensor(updates), indices.astype(np.int32)
    strides = np.array([side * side, side, 1])

    def flat() -> torch.Tensor:
        return (i[:, 0] * side + i[:, 1]) * side + i[:, 2]

    if operation == "gather":
        contestants = {
            OURS: jitted(js.gather_nd, mesh, narrow),
            JAX: jitted(lambda m, i: m[tuple(i.T)], mesh, narrow),
            "torch": lambda: m[tuple(i.T)],
            "numpy": lambda: mesh.take(indices @ strides),
            "onnxruntime": _onnx("GatherND", mesh, indices),
        }
    else:
        contestants = {
            OURS: jitted(partial(js.scatter_nd, reduction="add"), mesh, narrow, updates),
            JAX: jitted(lambda m, i, u: m.at[tuple(i.T)].add(u), mesh, narrow, updates),
            "torch/index_put": lambda: m.index_put(tuple(i.T), u, accumulate=True),
            "torch/flat": lambda: m.ravel().scatter_add(0, flat(), u),
            "numpy": lambda: mesh.ravel() + np.bincount(indices @ strides, updates, mesh.size),
        }
    return Case(
        contestants, (1 + (operation == "add")) * mesh.nbytes + narrow.nbytes + updates.nbytes
    )


def scalars(inputs: Inputs) -> Cases:
    for length in (256, 100_000, 10_000_000):
        yield from _one_axis(inputs, 4_000_000, length)
    count, side = inputs.vary(int(4_000_000 * inputs.scale), 128)
    for operation in ("add", "gather"):
        yield (
            f"{operation} {count} tuples / {side}^3",
            partial(_tuples, inputs, count, side, operation),
        )


def rows(inputs: Inputs) -> Cases:
    yield from _one_axis(inputs, 1_000_000, 64, 100_000)
    yield from _one_axis(inputs, 200_000, 128, 10_000)
    yield from _one_axis(inputs, 1_000_000, 16, 50_000)
    yield from _one_axis(inputs, 1_000_000, 3, 50_000)
    yield from _one_axis(inputs, 16_384, 768, 50_000)
    yield from _one_axis(inputs, 40_960, 128, 399)


def dtypes(inputs: Inputs) -> Cases:
    for dtype in (jnp.bfloat16, np.int32):
        yield from _one_axis(inputs, 1_000_000, 64, 100_000, dtype=dtype)
    with jax.enable_x64(True):
        yield from _one_axis(inputs, 1_000_000, 64, 100_000, dtype=np.float64)
        yield from _one_axis(inputs, 1_000_000, 64, 100_000, index_dtype=np.int64)


def _batched(inputs: Inputs, shared: bool, operation: str) -> Case:
    batch, count, width, length = inputs.vary(32, 20_000, 16, 2_000)
    data, updates = inputs.values((batch, length, width)), inputs.values((batch, count, width))
    indices = inputs.indices((count,) if shared else (batch, count), length, -1)
    d, i, u, axis = tensor(data), tensor(indices).long(), tensor(updates), None if shared else 0
    expanded = i[..., None].expand_as(u)
    if operation == "gather":
        ours, builtin = js.gather_slices, lambda d, i: d[i]
        arguments, in_axes = (data, indices), (0, axis)
        peers = [lambda: d.gather(1, expanded), lambda: d.index_select(1, i)]
    else:
        ours, builtin = partial(js.scatter_slices, reduction="add"), lambda d, i, u: d.at[i].add(u)
        arguments, in_axes = (data, indices, updates), (0, axis, 0)
        peers = [lambda: d.scatter_add(1, expanded, u), lambda: d.index_add(1, i, u)]
    contestants = {
        OURS: jitted(jax.vmap(ours, in_axes), *arguments),
        JAX: jitted(jax.vmap(builtin, in_axes), *arguments),
        **{f"torch/{number}": peer for number, peer in enumerate(peers[: 1 + shared])},
    }
    return Case(contestants, (1 + (operation == "add")) * data.nbytes + updates.nbytes)


def batched(inputs: Inputs) -> Cases:
    for operation in ("add", "gather"):
        yield f"{operation} shared indices", partial(_batched, inputs, True, operation)
        yield f"{operation} own indices", partial(_batched, inputs, False, operation)


def _small(inputs: Inputs, shape: tuple[int, ...], operation: str, eager: bool) -> Case:
    length = max(2, shape[0] // 4)
    data, updates = inputs.values((length, *shape[1:])), inputs.values(shape)
    arguments = tuple(map(jnp.asarray, (data, inputs.indices(shape[:1], length), updates)))
    scatter = partial(js.scatter_slices, reduction=operation)
    functions = {
        "add": (scatter, lambda d, i, u: d.at[i].add(u)),
        "update": (scatter, lambda d, i, u: d.at[i].set(u)),
        "max": (scatter, lambda d, i, u: d.at[i].max(u)),
        "gather": (lambda d, i, _: js.gather_slices(d, i), lambda d, i, _: d[i]),
    }[operation]

    def call(function: Callable[..., jax.Array]) -> Callable[[], Any]:
        function = function if eager else jax.jit(function)
        return lambda: function(*arguments).block_until_ready()

    return Case(dict(zip((OURS, JAX), map(call, functions), strict=True)))


def small(inputs: Inputs, eager: bool = False) -> Cases:
    for shape in ((100,), (10_000,), (600, 16)):
        shape = inputs.vary(*shape)
        for operation in ("add", "update", "max", "gather"):
            name = f"{operation} {'x'.join(map(str, shape))}"
            yield name, partial(_small, inputs, shape, operation, eager)
