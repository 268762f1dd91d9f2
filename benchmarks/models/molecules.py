"""Potentials over a list of pairs. The nodes are atoms."""

import jax
import jax.numpy as jnp

from benchmarks.models.arrays import edge_list, labels, lattice, normal, uniform, weight
from benchmarks.models.layers import (
    cosine_cutoff,
    dense,
    dense_params,
    gaussians,
    mlp,
    mlp_params,
)
from benchmarks.models.program import Model, Program

SPECIES = 8
CUTOFF = 5.0
ATOMS_PER_MOLECULE = 32


def cloud(atoms):
    """Positions so close that nearly every pair is inside the cutoff, as in a neighbour list."""
    return normal(atoms, 3)


def lennard_jones(sizes):
    """The energy in a periodic box. Its gradient is minus the forces."""
    positions, box = lattice(sizes.nodes)

    def energy(positions, batch):
        i, j = batch["pairs"]
        offsets = positions[i] - positions[j]
        offsets -= box * jnp.round(offsets / box)
        squares = (offsets**2).sum(-1)
        sixth = 1 / squares**3
        return jnp.where(squares < 2.5**2, 4 * (sixth**2 - sixth), 0).sum()

    batch = {"pairs": edge_list(sizes.edges, sizes.nodes)}
    return Model(energy, positions, batch, lambda energy, _: energy, learns=False)


def force_matching(sizes):
    """Fits a Morse potential for each pair of species to forces: a gradient of a gradient."""

    def energy(positions, params, batch):
        i, j = batch["pairs"]
        kinds = batch["species"][i], batch["species"][j]
        distances = jnp.linalg.norm(positions[i] - positions[j], axis=-1)
        decay = jnp.exp(-params["stiffness"][kinds] * (distances - params["length"][kinds]))
        wells = params["depth"][kinds] * (decay**2 - 2 * decay)
        return jnp.sum(wells * cosine_cutoff(distances, CUTOFF))

    def forces(params, batch):
        return -jax.grad(energy)(batch["positions"], params, batch)

    names = "depth", "length", "stiffness"
    params = {name: uniform(SPECIES, SPECIES, low=0.5, high=1.2) for name in names}
    batch = {
        "positions": cloud(sizes.nodes),
        "species": labels(sizes.nodes, classes=SPECIES),
        "pairs": edge_list(sizes.edges, sizes.nodes),
        "target": normal(sizes.nodes, 3),
    }
    return Model(forces, params, batch)


def schnet(sizes):
    """Gives energies and forces, and is trained on both."""
    f, basis_size = sizes.features, 32
    molecules = -(-sizes.nodes // ATOMS_PER_MOLECULE)

    def shifted_softplus(x):
        return jax.nn.softplus(x) - jnp.log(2.0)

    def energies(positions, params, batch):
        senders, receivers = batch["pairs"]
        distances = jnp.linalg.norm(positions[senders] - positions[receivers], axis=-1)
        basis = gaussians(distances, CUTOFF, basis_size)
        envelope = cosine_cutoff(distances, CUTOFF)[:, None]
        x = params["embedding"][batch["species"]]
        for p in params["layers"]:
            filters = mlp(p["filter"], basis, shifted_softplus) * envelope
            summed = jax.ops.segment_sum((x @ p["in"])[senders] * filters, receivers, len(x))
            x += mlp(p["out"], summed, shifted_softplus)
        atomic = mlp(params["readout"], x, shifted_softplus)[:, 0]
        owners = jnp.arange(len(x)) // ATOMS_PER_MOLECULE
        each = jax.ops.segment_sum(atomic, owners, molecules)
        return each.sum(), each

    def apply(params, batch):
        gradient, each = jax.grad(energies, has_aux=True)(batch["positions"], params, batch)
        return each, -gradient

    def loss(output, batch):
        energy_error, force_error = output[0] - batch["energies"], output[1] - batch["forces"]
        return 0.01 * jnp.mean(energy_error**2) + jnp.mean(force_error**2)

    layer = {"filter": mlp_params(basis_size, f, f), "in": weight(f, f), "out": mlp_params(f, f, f)}
    params = {
        "embedding": normal(SPECIES, f),
        "layers": [layer] * sizes.layers,
        "readout": mlp_params(f, -(-f // 2), 1),
    }
    batch = {
        "positions": cloud(sizes.nodes),
        "species": labels(sizes.nodes, classes=SPECIES),
        "pairs": edge_list(sizes.edges, sizes.nodes),
        "energies": normal(molecules),
        "forces": normal(sizes.nodes, 3),
    }
    return Model(apply, params, batch, loss)


def egnn(sizes):
    """Updates features and positions from the same messages."""

    def apply(params, batch):
        senders, receivers = batch["pairs"]
        h, x = dense(params["encoder"], batch["features"]), batch["positions"]
        degree = jnp.zeros(len(x)).at[receivers].add(1)
        for p in params["layers"]:
            offsets = x[receivers] - x[senders]
            squares = jnp.sum(offsets**2, -1, keepdims=True)
            joined = jnp.concatenate([h[receivers], h[senders], squares], -1)
            messages = jax.nn.silu(mlp(p["edge"], joined, jax.nn.silu))
            pushes = offsets * jnp.tanh(mlp(p["position"], messages, jax.nn.silu))
            x += jax.ops.segment_sum(pushes, receivers, len(x)) / jnp.maximum(degree, 1)[:, None]
            summed = jax.ops.segment_sum(messages, receivers, len(x))
            h += mlp(p["node"], jnp.concatenate([h, summed], -1), jax.nn.silu)
        return h, x

    def loss(output, batch):
        return sum(jnp.mean((a - b) ** 2) for a, b in zip(output, batch["target"], strict=True))

    n, f = sizes.nodes, sizes.features
    layer = {
        "edge": mlp_params(2 * f + 1, f, f),
        "position": mlp_params(f, f, 1),
        "node": mlp_params(2 * f, f, f),
    }
    params = {"encoder": dense_params(SPECIES, f), "layers": [layer] * sizes.layers}
    batch = {
        "features": normal(n, SPECIES),
        "positions": cloud(n),
        "pairs": edge_list(sizes.edges, n),
        "target": (normal(n, f), normal(n, 3)),
    }
    return Model(apply, params, batch, loss)


PROGRAMS = [
    Program(build.__name__, "Molecules", build)
    for build in (lennard_jones, force_matching, schnet, egnn)
]
