"""Describes the models' arguments, so that their shapes are known before they are drawn."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.inputs import Inputs


@dataclasses.dataclass(frozen=True)
class Drawn:
    """`like` is a `ShapeDtypeStruct`, or a tree of them for arrays that are drawn together."""

    like: Any
    draw: Callable[[Inputs], Any]

    def on_device(self, inputs: Inputs) -> Any:
        def place(like: jax.ShapeDtypeStruct, values: Any) -> jax.Array:
            return jnp.asarray(np.asarray(values, like.dtype).reshape(like.shape))

        return jax.tree.map(place, self.like, self.draw(inputs))


def floats(shape: tuple[int, ...], draw: Callable[[Inputs], Any]) -> Drawn:
    return Drawn(jax.ShapeDtypeStruct(shape, np.float32), draw)


def integers(shape: tuple[int, ...], draw: Callable[[Inputs], Any]) -> Drawn:
    return Drawn(jax.ShapeDtypeStruct(shape, np.int32), draw)


def normal(*shape: int, scale: float = 1) -> Drawn:
    return floats(shape, lambda inputs: inputs.values(shape) * np.float32(scale))


def uniform(*shape: int, low: float = 0, high: float = 1) -> Drawn:
    return floats(shape, lambda inputs: inputs.random.uniform(low, high, shape))


def weight(*shape: int) -> Drawn:
    return normal(*shape, scale=shape[-2] ** -0.5)


def labels(*shape: int, classes: int) -> Drawn:
    """Uniform under every distribution."""
    return integers(shape, lambda inputs: inputs.random.integers(0, classes, shape))


def indices(*shape: int, length: int) -> Drawn:
    return integers(shape, lambda inputs: inputs.indices(shape, length))


def edge_list(edges: int, nodes: int) -> Drawn:
    """Senders and receivers, with no self-loop. A sorted list is sorted by receiver only."""

    def draw(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        receivers = inputs.indices((edges,), nodes)
        senders = inputs.random.permutation(inputs.indices((edges,), nodes))
        return (senders + (senders == receivers)) % nodes, receivers

    return Drawn((jax.ShapeDtypeStruct((edges,), np.int32),) * 2, draw)


def lattice(atoms: int, spacing: float = 1.1) -> tuple[Drawn, float]:
    """Positions near the sites of a cubic lattice, so that no two collide, and the box's side."""
    side = math.ceil(atoms ** (1 / 3))

    def draw(inputs: Inputs) -> np.ndarray:
        sites = np.stack(np.unravel_index(np.arange(atoms), (side,) * 3), -1)
        return (sites + inputs.random.uniform(0.43, 0.57, sites.shape)) * spacing

    return floats((atoms, 3), draw), side * spacing
