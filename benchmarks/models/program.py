"""Turns a model into a forward pass or a training step, with arguments or only their shapes."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.models.arrays import Drawn

# At a usual rate, comparing the new parameters would say nothing about the gradient.
_LEARNING_RATE = Drawn(jax.ShapeDtypeStruct((), np.float32), lambda _: 2.0**20)

Call = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A graph's sizes. Other programs say what they take them for, and ignore the rest."""

    nodes: int = 32_768
    edges: int = 524_288
    features: int = 64
    layers: int = 1


def squared_error(output: jax.Array, batch: Any) -> jax.Array:
    return jnp.mean((output - batch["target"]) ** 2)


@dataclasses.dataclass(frozen=True)
class Model:
    """A program at one size.

    Attributes:
      apply: takes `params` and `batch`.
      params: what is differentiated, as a tree of `Drawn`.
      batch: the other inputs, likewise.
      loss: takes the output of `apply`, and `batch`.
      learns: if false, `params` is a physical state, and a step ends with its gradient.
    """

    apply: Callable[[Any, Any], Any]
    params: Any
    batch: Any
    loss: Callable[[Any, Any], jax.Array] = squared_error
    learns: bool = True

    def call(self, training: bool) -> Call:
        # The models broadcast as JAX does by default, whatever the process has set.
        @jax.numpy_rank_promotion("allow")
        def forward(params, batch):
            return self.apply(params, batch)

        @jax.numpy_rank_promotion("allow")
        def gradient(params, batch):
            return jax.value_and_grad(lambda p: self.loss(self.apply(p, batch), batch))(params)

        def step(params, batch, learning_rate):
            loss, grads = gradient(params, batch)
            return loss, jax.tree.map(lambda p, g: p - learning_rate * g, params, grads)

        if training and self.learns:
            return step, (self.params, self.batch, _LEARNING_RATE)
        return gradient if training else forward, (self.params, self.batch)


@dataclasses.dataclass(frozen=True)
class Program:
    """A model at any size. The methods' keywords replace fields of `sizes`.

    Attributes:
      needs: the optional module that it imports.
      tolerance: the rounding error to allow in each result, relative to its largest element.
    """

    name: str
    field: str
    build: Callable[[Sizes], Model]
    sizes: Sizes = dataclasses.field(default_factory=Sizes)
    needs: str | None = None
    tolerance: float = 1e-3

    def missing(self) -> str | None:
        """Why the program cannot run here, if it cannot."""
        try:
            if self.needs:
                importlib.import_module(self.needs)
        except ImportError as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == self.needs
            return f"{self.needs} " + ("is not installed" if absent else f"fails: {error}")
        return None

    def abstract(self, training: bool = False, **sizes: int) -> Call:
        """The function, and a `ShapeDtypeStruct` for each of its arrays. Allocates none."""
        function, arguments = self._call(training, sizes)
        return function, jax.tree.map(lambda x: x.like, arguments)

    def concrete(
        self, training: bool = False, inputs: Inputs | str = "uniform", **sizes: int
    ) -> Call:
        """The function and its arguments. `inputs` may be the name of a distribution."""
        inputs = Inputs(inputs) if isinstance(inputs, str) else inputs
        function, arguments = self._call(training, sizes)
        return function, jax.tree.map(lambda x: x.on_device(inputs), arguments)

    def _call(self, training: bool, sizes: dict[str, int]) -> Call:
        return self.build(dataclasses.replace(self.sizes, **sizes)).call(training)
