"""Whole programs, each written once and run on jaxscatter, JAX's built-ins and PyTorch."""

import itertools
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxscatter as js
from benchmarks.harness import JAX, OURS, Case, Cases, jitted, tensor
from benchmarks.inputs import Inputs
from benchmarks.reductions import jax_recipes, torch_recipes


def _scan_writes(write: Callable[..., Any], cache: Any, ids: Any, rows: Any) -> Any:
    return jax.lax.scan(lambda cache, x: (write(cache, *x), None), cache, (ids, rows))[0]


def _loop_writes(cache: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    cache = cache.clone()
    for step in zip(ids, rows, strict=True):
        cache.index_copy_(0, *step)
    return cache


def _torch_deposit(side: int, indices: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
    x, y, z = (indices % side).unbind(-1)
    flat = ((x * side + y) * side + z).ravel()
    return torch.zeros(side**3).scatter_add_(0, flat, updates.ravel())


_IN_JAX = {"xp": jnp, "floor": lambda x: jnp.floor(x).astype(np.int32)}
_LIBRARIES = {
    OURS: SimpleNamespace(
        take=js.gather_slices,
        propagate=lambda x, s, i, w: js.gather_reduce(x, s, i, len(x), weights=w),
        softmax=js.segment_softmax,
        deposit=lambda n, i, u: js.scatter_nd(
            jnp.zeros((n,) * 3), i, u, reduction="add", mode="wrap"
        ),
        write_all=partial(_scan_writes, js.scatter_slices),
        **_IN_JAX,
    ),
    JAX: SimpleNamespace(
        take=lambda x, i: x[i],
        propagate=lambda x, s, i, w: jax.ops.segment_sum(x[s] * w[..., None], i, len(x)),
        softmax=lambda x, ids, length: jax_recipes(ids, length).softmax(x),
        deposit=lambda n, i, u: jnp.zeros((n,) * 3).at[tuple(jnp.moveaxis(i % n, -1, 0))].add(u),
        write_all=partial(_scan_writes, lambda x, i, u: x.at[i].set(u)),
        **_IN_JAX,
    ),
}
_TORCH = SimpleNamespace(
    take=lambda x, i: x.index_select(0, i),
    propagate=lambda x, s, i, w: torch.zeros_like(x).index_add_(
        0, i, x.index_select(0, s) * w[..., None]
    ),
    softmax=lambda x, ids, length: torch_recipes(ids, length, False).softmax(x),
    deposit=_torch_deposit,
    write_all=_loop_writes,
    xp=torch,
    floor=lambda x: x.floor().long(),
)


def _case(
    program: Callable[..., Any], *arguments: Any, varied: int = 0, compiles: bool = True
) -> Case:
    """With arguments that are `varied`, `program` is a loss and the case takes its gradient."""
    contestants = {}
    for name, library in _LIBRARIES.items():
        function = partial(program, library)
        function = jax.grad(function, tuple(range(varied))) if varied else function
        contestants[name] = jitted(function, *arguments)

    tensors = [tensor(x).long() if x.dtype == np.int32 else tensor(x) for x in arguments]
    parameters = [x.requires_grad_() for x in tensors[:varied]]

    def in_torch(function: Callable[..., Any]) -> Any:
        result = function(_TORCH, *tensors)
        return torch.autograd.grad(result, parameters) if varied else result

    contestants["torch/eager"] = partial(in_torch, program)
    if compiles:
        contestants["torch/compile"] = partial(in_torch, torch.compile(program, dynamic=False))
    return Case(contestants)


def _convolve(ops: Any, x: Any, senders: Any, receivers: Any, weights: Any) -> Any:
    return ops.propagate(x, senders, receivers, weights)


def _attend(ops: Any, x: Any, senders: Any, receivers: Any) -> Any:
    x = x.reshape(len(x), -1, 8)
    logits = ops.take(x[..., 0], senders) + ops.take(x[..., 1], receivers)
    weights = ops.softmax(ops.xp.where(logits > 0, logits, 0.2 * logits), receivers, len(x))
    return ops.propagate(x, senders, receivers, weights).reshape(len(x), -1)


def _graph_step(inputs: Inputs, layer: Callable[..., Any]) -> Case:
    edges, nodes, heads = inputs.vary(500_000, 50_000, 8)
    width = 8 * heads
    graph = [inputs.random.integers(0, nodes, edges, np.int32), inputs.indices((edges,), nodes)]
    graph += [inputs.values((edges,))] if layer is _convolve else []

    def loss(ops: Any, first: Any, second: Any, x: Any, *graph: Any) -> Any:
        hidden = ops.xp.tanh(layer(ops, x @ first, *graph))
        return (layer(ops, hidden @ second, *graph) ** 2).mean()

    parameters = [inputs.values((width, width)) / 8 for _ in range(2)]
    return _case(loss, *parameters, inputs.values((nodes, width)), *graph, varied=2)


def _embedding_step(inputs: Inputs) -> Case:
    tokens, words, width = inputs.vary(32_768, 50_000, 256)

    def loss(ops: Any, table: Any, ids: Any, target: Any) -> Any:
        return ((ops.take(table, ids) - target) ** 2).sum()

    ids, target = inputs.indices((tokens,), words), inputs.values((tokens, width))
    return _case(loss, inputs.values((words, width)), ids, target, varied=1)


def _deposit_step(inputs: Inputs) -> Case:
    particles, side = inputs.vary(500_000, 128)
    cells = np.stack(np.unravel_index(inputs.indices((particles,), side**3), (side,) * 3), -1)

    def step(ops: Any, positions: Any, corners: Any) -> Any:
        indices = ops.floor(positions)[:, None] + corners
        shares = 1 - abs(positions[:, None] - indices)
        return ops.deposit(side, indices, shares[..., 0] * shares[..., 1] * shares[..., 2])

    positions = (cells + inputs.random.random(cells.shape)).astype(np.float32)
    return _case(step, positions, np.array(list(itertools.product((0, 1), repeat=3)), np.int32))


def _cache_writes(inputs: Inputs, dtype: Any) -> Case:
    steps, slots, width = inputs.vary(300, 8192, 256)
    ids, rows = inputs.indices((steps, 4), slots), inputs.values((steps, 4, width), dtype)
    arguments = inputs.values((slots, width), dtype), ids, rows
    # `torch.compile` would unroll the loop.
    return _case(lambda ops, *arguments: ops.write_all(*arguments), *arguments, compiles=False)


def programs(inputs: Inputs) -> Cases:
    yield "GCN step", partial(_graph_step, inputs, _convolve)
    yield "GAT step", partial(_graph_step, inputs, _attend)
    yield "embedding step", partial(_embedding_step, inputs)
    yield "particle deposit", partial(_deposit_step, inputs)
    for dtype in (np.float32, jnp.bfloat16):
        yield f"cache writes {np.dtype(dtype)}", partial(_cache_writes, inputs, dtype)
