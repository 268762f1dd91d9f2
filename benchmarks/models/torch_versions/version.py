"""Turns a PyTorch model into a forward pass or a training step, as `Model.call` does for JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.models.program import Sizes
from benchmarks.models.torch_versions.spellings import SPELLINGS, USUAL


def tensors(arguments: Any) -> Any:
    """A copy of a tree of arrays, with the int64 indices that PyTorch prefers."""

    def convert(array: jax.Array) -> torch.Tensor:
        x = torch.tensor(np.asarray(array))
        return x if x.is_floating_point() else x.long()

    return jax.tree.map(convert, arguments)


def squared_error(output: torch.Tensor, batch: Any) -> torch.Tensor:
    return F.mse_loss(output, batch["target"])


@dataclasses.dataclass(frozen=True)
class Version:
    """A program in PyTorch.

    Attributes:
      apply: takes a value of `SPELLINGS`, `params`, `batch` and the `constants`.
      loss: takes the output of `apply`, and `batch`.
      spellings: the keys of `SPELLINGS` that are worth timing.
      constants: gives what the arguments' shapes do not tell.
    """

    apply: Callable[..., Any]
    loss: Callable[[Any, Any], torch.Tensor] = squared_error
    spellings: tuple[str, ...] = USUAL
    constants: Callable[[Sizes], tuple[Any, ...]] = lambda _: ()

    def call(
        self, spelling: str, sizes: Sizes, training: bool, compiled: bool = False
    ) -> Callable[..., Any]:
        """A step that is given no learning rate ends with its gradient."""
        ops, constants = SPELLINGS[spelling], self.constants(sizes)

        def forward(params, batch):
            output = self.apply(ops, params, batch, *constants)
            return self.loss(output, batch) if training else output

        # This compiles the backward pass too. The update is one pass over each parameter already.
        run = torch.compile(forward, dynamic=False) if compiled else forward

        def step(params, batch, learning_rate=None):
            leaves, tree = jax.tree.flatten(params)
            varied = [x.detach().requires_grad_() for x in leaves]
            loss = run(tree.unflatten(varied), batch)
            results = torch.autograd.grad(loss, varied, materialize_grads=True)
            if learning_rate is not None:
                rate = float(learning_rate)
                results = [p.add(g, alpha=-rate) for p, g in zip(leaves, results, strict=True)]
            return loss.detach(), tree.unflatten(results)

        return step if training else run
