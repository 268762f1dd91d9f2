"""The Contended family: what a GPU's atomics do badly, with and without `implementation="gpu"`."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxscatter as js
from benchmarks.harness import JAX, ON_GPU, Case, Cases, jitted, tensor
from benchmarks.inputs import Inputs
from benchmarks.peers import contest
from benchmarks.reductions import jax_recipes, torch_recipes

# The statistic, the width of a row, the positions and the dtype.
_CASES = (
    ("sum", 1, 16, np.float32),
    ("sum", 1, 256, np.float32),
    ("sum", 128, 399, np.float32),
    ("sum", 128, 100_000, np.float32),
    ("sum", 128, 100_000, jnp.bfloat16),
    ("deterministic sum", 128, 100_000, np.float32),
    ("min", 128, 100_000, np.float32),
    ("argmax", 128, 100_000, np.float32),
    ("max+backward", 128, 100_000, np.float32),
)


def _case(
    inputs: Inputs, label: str, sizes: tuple[int, ...], dtype: Any, implementation: Any
) -> Case:
    count, width, length = sizes
    x, ids = inputs.values((count, width), dtype), inputs.indices((count,), length)
    name, deterministic = label.split()[-1].removesuffix("+backward"), "deterministic" in label
    options = {"deterministic": deterministic, "implementation": implementation}
    i = tensor(ids).long()

    def by(recipes: Any, x: Any) -> Any:
        return recipes.argmax(x) if name == "argmax" else recipes.reduce(x, name)

    def builtin(x: jax.Array, ids: jax.Array) -> jax.Array:
        return by(jax_recipes(ids, length), x)

    in_torch = {"scatter": partial(by, torch_recipes(i, length, False))}
    if name == "sum":
        in_torch["index"] = partial(by, torch_recipes(i, length, True))
    if deterministic:
        backward = torch.ops.aten.embedding_dense_backward
        in_torch = {"embedding": lambda x: backward(x, i, length, -1, False)}
    ours = partial(getattr(js, f"segment_{name}"), num_segments=length, **options)
    cotangent = inputs.values((length, width)) if "backward" in label else None
    traffic = (1 + ("backward" in label)) * (x.nbytes + length * x[0].nbytes + ids.nbytes)
    case = contest(ours, builtin, in_torch, (x, ids), traffic, cotangent)
    if deterministic and ON_GPU:
        case.contestants[JAX] = jitted(builtin, x, ids, xla_gpu_deterministic_ops=True)
    if dtype == jnp.bfloat16:  # the peers' sums stall
        case.tolerance, case.reference = (
            0.01,
            jitted(lambda x, i: builtin(x.astype("f4"), i), x, ids),
        )
    return case


def contended(inputs: Inputs) -> Cases:
    for (label, *sizes, dtype), implementation in itertools.product(_CASES, (None, "gpu")):
        sizes = inputs.vary(1 << 20, *sizes)
        where = "{}x{} / {}".format(*sizes)
        name = f"{label} {where} {np.dtype(dtype)}, implementation={implementation}"
        yield name, partial(_case, inputs, label, sizes, dtype, implementation)
