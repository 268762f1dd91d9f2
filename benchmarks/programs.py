"""Whole programs, each beside the same program on JAX's built-ins."""

import itertools
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks.harness import JAX, OURS, Case, jitted
from benchmarks.inputs import Inputs
from benchmarks.kernels import Cases
from benchmarks.reductions import jax_recipes

_LIBRARIES = {
    OURS: SimpleNamespace(
        take=js.gather_slices,
        segment_sum=js.segment_sum,
        softmax=js.segment_softmax,
        deposit=partial(js.scatter_nd, reduction="add", mode="wrap"),
        write=js.scatter_slices,
    ),
    JAX: SimpleNamespace(
        take=lambda x, i: x[i],
        segment_sum=jax.ops.segment_sum,
        softmax=lambda x, ids, length: jax_recipes(ids, length).softmax(x),
        deposit=lambda mesh, i, u: mesh.at[tuple(jnp.moveaxis(i % len(mesh), -1, 0))].add(u),
        write=lambda x, i, u: x.at[i].set(u),
    ),
}


def _case(program: Callable[..., Any], *arguments: Any) -> Case:
    return Case(
        {name: jitted(partial(program, ops), *arguments) for name, ops in _LIBRARIES.items()}
    )


def _graph_step(inputs: Inputs, attention: bool) -> Case:
    nodes, edges, heads = inputs.vary(50_000, 500_000, 8)
    width = 8 * heads
    senders = inputs.random.integers(0, nodes, edges, np.int32)
    graph = (senders, inputs.indices((edges,), nodes), inputs.values((edges, 1)))
    parameters = [inputs.values((width, width)) / 8 for _ in range(2)]

    def layer(ops: Any, x: jax.Array, senders: Any, receivers: Any, weights: Any) -> jax.Array:
        if not attention:
            return ops.segment_sum(ops.take(x, senders) * weights, receivers, nodes)
        x = x.reshape(nodes, heads, 8)
        logits = ops.take(x[..., 0], senders) + ops.take(x[..., 1], receivers)
        weights = ops.softmax(jax.nn.leaky_relu(logits), receivers, nodes)[..., None]
        return ops.segment_sum(ops.take(x, senders) * weights, receivers, nodes).reshape(nodes, -1)

    def step(ops: Any, parameters: Any, x: jax.Array, graph: Any) -> Any:
        def loss(parameters: Any) -> jax.Array:
            hidden = jnp.tanh(layer(ops, x @ parameters[0], *graph))
            return jnp.mean(layer(ops, hidden @ parameters[1], *graph) ** 2)

        return jax.grad(loss)(parameters)

    return _case(step, parameters, inputs.values((nodes, width)), graph)


def _embedding_step(inputs: Inputs) -> Case:
    words, width, tokens = inputs.vary(50_000, 256, 32_768)

    def step(ops: Any, table: jax.Array, ids: jax.Array, target: jax.Array) -> jax.Array:
        return jax.grad(lambda table: jnp.sum((ops.take(table, ids) - target) ** 2))(table)

    ids = inputs.indices((tokens,), words)
    return _case(step, inputs.values((words, width)), ids, inputs.values((tokens, width)))


def _deposit_step(inputs: Inputs) -> Case:
    particles, side = inputs.vary(500_000, 128)
    cells = np.stack(np.unravel_index(inputs.indices((particles,), side**3), (side,) * 3), -1)
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.int32)

    def step(ops: Any, positions: jax.Array) -> jax.Array:
        indices = jnp.floor(positions).astype(np.int32)[:, None] + corners
        x, y, z = jnp.unstack(1 - abs(positions[:, None] - indices), axis=-1)
        return ops.deposit(jnp.zeros((side,) * 3), indices, x * y * z)

    return _case(step, (cells + inputs.random.random(cells.shape)).astype(np.float32))


def _cache_writes(inputs: Inputs, dtype: Any) -> Case:
    slots, width, steps = inputs.vary(8192, 256, 300)

    def write_all(ops: Any, cache: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda cache, x: (ops.write(cache, *x), None), cache, (ids, rows))[0]

    ids, rows = inputs.indices((steps, 4), slots), inputs.values((steps, 4, width), dtype)
    return _case(write_all, inputs.values((slots, width), dtype), ids, rows)


def programs(inputs: Inputs) -> Cases:
    yield "GCN step", partial(_graph_step, inputs, attention=False)
    yield "GAT step", partial(_graph_step, inputs, attention=True)
    yield "embedding step", partial(_embedding_step, inputs)
    yield "particle deposit", partial(_deposit_step, inputs)
    for dtype in (np.float32, jnp.bfloat16):
        yield f"cache writes {np.dtype(dtype)}", partial(_cache_writes, inputs, dtype)
