"""Simulations."""

import itertools
import math

import torch

from benchmarks.models.simulation import mesh_side
from benchmarks.models.torch_versions.spellings import USUAL
from benchmarks.models.torch_versions.version import Version

_CORNERS = list(itertools.product((0, 1), repeat=3))


def small_products(a, b):
    """Compiled, a sum of products fuses with its neighbours, and `bmm` does not."""
    if torch.compiler.is_compiling():
        return (a[..., None] * b[:, None]).sum(2)
    return torch.bmm(a, b)


def particle_mesh(ops, positions, batch, side):
    cells = positions.detach().floor()[:, None] + torch.tensor(_CORNERS)
    x, y, z = (1 - (positions[:, None] - cells).abs()).unbind(-1)
    weights = x * y * z
    i, j, k = (cells.long() % side).unbind(-1)
    flat = ((i * side + j) * side + k).ravel()
    density = ops.sum((weights * batch["masses"][:, None]).ravel(), flat, side**3)

    shape, waves = (side,) * 3, 2 * math.pi * torch.fft.fftfreq(side)
    squares = waves[:, None, None] ** 2 + waves[:, None] ** 2 + waves[: side // 2 + 1] ** 2
    green = torch.where(squares > 0, -1 / squares, 0)
    potential = torch.fft.irfftn(torch.fft.rfftn(density.view(shape)) * green, shape)
    field = torch.stack([(potential.roll(1, a) - potential.roll(-1, a)) / 2 for a in range(3)], -1)
    felt = ops.take(field.view(-1, 3), flat).view(*weights.shape, 3)
    return small_products(weights[:, None], felt)[:, 0]


def finite_elements(ops, state, batch):
    corners, shape_gradients = batch["cells"].ravel(), batch["shape_gradients"]
    displacements = ops.take(state["displacements"], corners).view_as(shape_gradients)
    gradient = small_products(displacements.mT, shape_gradients)
    dilation = gradient.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]
    stress = 0.77 / 2 * (gradient + gradient.mT) + 0.58 * dilation * torch.eye(3)
    stress = stress * (state["moduli"] * batch["volumes"])[:, None, None]
    local = small_products(shape_gradients, stress)  # which is symmetric
    return ops.sum(local.flatten(0, 1), corners, len(state["displacements"]))


def pagerank(ops, weights, batch):
    (senders, receivers), n, damping = batch["edges"], len(batch["target"]), 0.85
    leaving = ops.sum(weights, senders, n)
    follow = ops.matrix(senders, receivers, weights / ops.take(leaving, senders), n)
    rank, is_dangling = torch.ones(n), leaving == 0
    for _ in range(10):
        dangling = torch.where(is_dangling, rank, 0).mean()
        rank = 1 - damping + damping * (follow(rank) + dangling)
    return rank


VERSIONS = {
    "particle_mesh": Version(particle_mesh, constants=lambda sizes: (mesh_side(sizes),)),
    "finite_elements": Version(finite_elements),
    "pagerank": Version(pagerank, spellings=(*USUAL, "bags", "csr")),
}
