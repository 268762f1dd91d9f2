"""Potentials over a list of pairs."""

import math

import torch
import torch.nn.functional as F

from benchmarks.models.arrays import lattice
from benchmarks.models.molecules import ATOMS_PER_MOLECULE, CUTOFF, SPECIES
from benchmarks.models.torch_versions.layers import degrees, dense, mlp
from benchmarks.models.torch_versions.version import Version


def with_forces(energies, positions, training):
    """The result of `energies`, and minus the gradient of its sum."""

    def total(positions):
        each = energies(positions)
        return each.sum(), each

    # Only `torch.func` compiles to a second order, but it always records the backward pass.
    if torch.compiler.is_compiling():
        gradient, each = torch.func.grad(total, has_aux=True)(positions)
        return each, -gradient
    positions = positions.detach().requires_grad_()
    energy, each = total(positions)
    (gradient,) = torch.autograd.grad(energy, positions, create_graph=training)
    return each, -gradient


def pair_distances(ops, positions, i, j):
    return torch.linalg.vector_norm(ops.take(positions, i) - ops.take(positions, j), dim=-1)


def gaussians(distances, count):
    centres = torch.linspace(0, CUTOFF, count)
    return ((distances[:, None] - centres).square() * (-0.5 * (count / CUTOFF) ** 2)).exp_()


def cosine_cutoff(distances):
    return torch.where(distances < CUTOFF, 0.5 * ((math.pi / CUTOFF * distances).cos() + 1), 0)


def lennard_jones(ops, positions, batch, box):
    i, j = batch["pairs"]
    offsets = ops.take(positions, i) - ops.take(positions, j)
    offsets = offsets.sub((offsets.detach() / box).round_(), alpha=box)
    squares = offsets.square().sum(-1)
    sixth = squares.reciprocal() ** 3
    return 4 * torch.where(squares < 2.5**2, sixth.square() - sixth, 0).sum()


def force_matching(ops, params, batch):
    i, j = batch["pairs"]
    kinds = ops.take(batch["species"], i) * SPECIES + ops.take(batch["species"], j)
    names = "depth", "length", "stiffness"
    depth, length, stiffness = (ops.take(params[name].ravel(), kinds) for name in names)

    def energies(positions):
        distances = pair_distances(ops, positions, i, j)
        decay = (stiffness * (length - distances)).exp_()
        return depth * decay * (decay - 2) * cosine_cutoff(distances)

    return with_forces(energies, batch["positions"], depth.requires_grad)[1]


def schnet(ops, params, batch):
    senders, receivers = batch["pairs"]

    def shifted_softplus(x):
        return F.softplus(x) - math.log(2)

    def energies(positions):
        distances = pair_distances(ops, positions, senders, receivers)
        basis = gaussians(distances, len(params["layers"][0]["filter"][0]["w"]))
        envelope = cosine_cutoff(distances)[:, None]
        x = ops.take(params["embedding"], batch["species"])
        for p in params["layers"]:
            filters = mlp(p["filter"], basis, shifted_softplus) * envelope
            summed = ops.sum(ops.take(x @ p["in"], senders) * filters, receivers, len(x))
            x = x + mlp(p["out"], summed, shifted_softplus)
        atomic = mlp(params["readout"], x, shifted_softplus)[:, 0]
        owners = torch.arange(len(x)) // ATOMS_PER_MOLECULE
        return ops.sum(atomic, owners, len(batch["energies"]))

    return with_forces(energies, batch["positions"], params["embedding"].requires_grad)


def schnet_loss(output, batch):
    return 0.01 * F.mse_loss(output[0], batch["energies"]) + F.mse_loss(output[1], batch["forces"])


def egnn(ops, params, batch):
    senders, receivers = batch["pairs"]
    h, x = dense(params["encoder"], batch["features"]), batch["positions"]
    degree = degrees(receivers, len(x)).clamp_(min=1)[:, None]
    for p in params["layers"]:
        offsets = ops.take(x, receivers) - ops.take(x, senders)
        squares = offsets.square().sum(-1, keepdim=True)
        joined = torch.cat([ops.take(h, receivers), ops.take(h, senders), squares], -1)
        messages = F.silu(mlp(p["edge"], joined, F.silu))
        pushes = offsets * mlp(p["position"], messages, F.silu).tanh_()
        x = x + ops.sum(pushes, receivers, len(x)) / degree
        summed = ops.sum(messages, receivers, len(x))
        h = h + mlp(p["node"], torch.cat([h, summed], -1), F.silu)
    return h, x


def egnn_loss(output, batch):
    return sum(F.mse_loss(a, b) for a, b in zip(output, batch["target"], strict=True))


VERSIONS = {
    "lennard_jones": Version(
        lennard_jones, lambda energy, _: energy, constants=lambda sizes: lattice(sizes.nodes)[1:]
    ),
    "force_matching": Version(force_matching),
    "schnet": Version(schnet, schnet_loss),
    "egnn": Version(egnn, egnn_loss),
}
