"""The Reductions family: segment statistics beside their usual recipes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxscatter as js
from benchmarks.harness import Case, Cases, jitted, tensor, with_backward
from benchmarks.inputs import Inputs
from benchmarks.peers import contest


class Recipes:
    """The statistics from a peer's own operations, in the spelling of `library`."""

    def __init__(self, library: Any, reduce: Callable[..., Any], ids: Any, constant: Callable):
        self.library, self.reduce, self.ids, self.constant = library, reduce, ids, constant

    def mean(self, x: Any) -> Any:
        return self.reduce(x, "sum") / self.reduce(self.library.ones_like(x[:, :1]), "sum").clip(1)

    def max(self, x: Any) -> Any:
        return self.reduce(x, "max")

    def prod(self, x: Any) -> Any:
        return self.reduce(x, "prod")

    def update(self, x: Any) -> Any:
        return self.reduce(x, "update")

    def argmax(self, x: Any) -> Any:
        places = self.library.arange(len(x), dtype=self.library.int32)[:, None]
        first = self.reduce(self.library.where(x == self.max(x)[self.ids], places, len(x)), "min")
        return self.library.where(first < len(x), first, -(2**31))

    def std(self, x: Any) -> Any:
        return self.library.sqrt(self.mean((x - self.mean(x)[self.ids]) ** 2) + 1e-30)

    def _exponentials(self, x: Any) -> tuple[Any, Any, Any]:
        peak = self.max(self.constant(x))
        weights = self.library.exp(x - peak[self.ids])
        return peak, weights, self.reduce(weights, "sum")

    def softmax(self, x: Any) -> Any:
        _, weights, total = self._exponentials(x)
        return weights / total[self.ids]

    def logsumexp(self, x: Any) -> Any:
        peak, _, total = self._exponentials(x)
        return peak + self.library.log(total)


def jax_recipes(ids: jax.Array, length: int) -> Recipes:
    def reduce(x: jax.Array, name: str) -> jax.Array:
        if name == "update":
            return jnp.zeros((length, x.shape[1])).at[ids].set(x)
        return getattr(jax.ops, f"segment_{name}")(x, ids, length)

    return Recipes(jnp, reduce, ids, jax.lax.stop_gradient)


def torch_recipes(ids: torch.Tensor, length: int, by_rows: bool) -> Recipes:
    starts = {"sum": 0, "prod": 1, "max": -torch.inf, "min": torch.inf, "update": 0}

    def reduce(x: torch.Tensor, name: str) -> torch.Tensor:
        start = starts[name] if x.is_floating_point() else 2**31 - 1  # the positions of `argmax`
        table, expanded = x.new_full((length, x.shape[1]), start), ids[:, None].expand_as(x)
        if name == "update":
            return table.index_copy_(0, ids, x) if by_rows else table.scatter_(0, expanded, x)
        if name == "sum" and by_rows:
            return table.index_add_(0, ids, x)
        return table.scatter_reduce_(0, expanded, x, f"a{name}" if name in ("min", "max") else name)

    return Recipes(torch, reduce, ids, torch.Tensor.detach)


def _statistic(inputs: Inputs, name: str, sizes: tuple[int, ...], backward: bool) -> Case:
    count, width, length = sizes
    x, ids = inputs.values((count, width)), inputs.indices((count,), length)
    if name == "prod":
        x = 1 + x / 1000

    def ours(x: jax.Array, ids: jax.Array) -> jax.Array:
        if name == "update":
            return js.scatter_slices(jnp.zeros((length, width)), ids, x)
        return getattr(js, f"segment_{name}")(x, ids, length)

    def builtin(x: jax.Array, ids: jax.Array) -> jax.Array:
        return getattr(jax_recipes(ids, length), name)(x)

    spellings = {"scatter": False} | ({} if name in ("max", "prod", "argmax") else {"index": True})
    if name == "update" and backward:  # PyTorch gives gradient to updates that were overwritten
        spellings = {}
    in_torch = {
        spelling: getattr(torch_recipes(tensor(ids).long(), length, by_rows), name)
        for spelling, by_rows in spellings.items()
    }
    rows = count if name == "softmax" else length
    traffic = (x.nbytes + 4 * rows * width + ids.nbytes) * (1 + backward)
    if name == "update":  # only the winners need be read
        traffic -= x.nbytes - 4 * rows * width
    cotangent = inputs.values((rows, width)) if backward else None
    has_builtin = not (name == "prod" and backward)
    case = contest(ours, builtin if has_builtin else None, in_torch, (x, ids), traffic, cotangent)

    def in_float64() -> Any:
        with jax.enable_x64(True):
            return jitted(with_backward(builtin), cotangent.astype(float), x.astype(float), ids)()

    if name == "std" and backward:  # the recipe cancels where a segment's values are close
        case.reference = in_float64
    return case


def reductions(inputs: Inputs) -> Cases:
    for name in ("mean", "max", "argmax", "prod", "std", "update", "softmax", "logsumexp"):
        width = 8 if name in ("softmax", "logsumexp") else 64
        sizes = inputs.vary(1_000_000, width, 100_000)
        where = "{}x{} / {}".format(*sizes)
        yield f"{name} {where}", partial(_statistic, inputs, name, sizes, False)
        if name != "argmax":
            yield f"{name}+backward {where}", partial(_statistic, inputs, name, sizes, True)
