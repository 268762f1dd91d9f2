"""Inputs of up to 10,000 elements, jitted and eager."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxscatter as js
from benchmarks.harness import JAX, OURS, Case, Cases
from benchmarks.inputs import Inputs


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
