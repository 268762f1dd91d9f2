"""Simulations. They learn nothing, so a step is the gradient that an optimiser would ask for."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.arrays import edge_list, floats, integers, normal, uniform
from benchmarks.models.program import Model, Program, Sizes


def mesh_side(sizes):
    return max(3, round(sizes.nodes ** (1 / 3)))


def particle_mesh(sizes):
    """Cloud-in-cell gravity. The nodes are cells, and each particle has 8 edges."""
    side, particles = mesh_side(sizes), -(-sizes.edges // 8)
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.int32)

    def accelerations(positions, batch):
        cells = jnp.floor(positions).astype(jnp.int32)[:, None] + corners
        weights = 1 - jnp.abs(positions[:, None] - cells.astype(positions.dtype))
        weights = weights[..., 0] * weights[..., 1] * weights[..., 2]
        i, j, k = jnp.moveaxis(cells % side, -1, 0)
        density = jnp.zeros((side,) * 3).at[i, j, k].add(weights * batch["masses"][:, None])

        waves = 2 * jnp.pi * jnp.fft.fftfreq(side)
        squares = waves[:, None, None] ** 2 + waves[:, None] ** 2 + waves[: side // 2 + 1] ** 2
        green = jnp.where(squares > 0, -1 / squares, 0).astype(jnp.complex64)
        potential = jnp.fft.irfftn(jnp.fft.rfftn(density) * green, density.shape)
        field = jnp.stack(
            [(jnp.roll(potential, 1, a) - jnp.roll(potential, -1, a)) / 2 for a in range(3)], -1
        )
        return (field[i, j, k] * weights[..., None]).sum(1)

    def draw_positions(inputs):
        cells = np.unravel_index(inputs.indices((particles,), side**3), (side,) * 3)
        return np.stack(cells, -1) + inputs.random.uniform(0.01, 0.99, (particles, 3))

    batch = {"masses": uniform(particles, low=0.5, high=1.5), "target": normal(particles, 3)}
    return Model(accelerations, floats((particles, 3), draw_positions), batch, learns=False)


def finite_elements(sizes):
    """Applies the stiffness of linear elasticity with no matrix. Each tetrahedron has 4 edges."""
    nodes, elements = sizes.nodes, -(-sizes.edges // 4)

    def internal_forces(state, batch):
        cells, shape_gradients = batch["cells"], batch["shape_gradients"]
        gradient = jnp.einsum("eai,eaj->eij", state["displacements"][cells], shape_gradients)
        strain = (gradient + gradient.swapaxes(1, 2)) / 2
        dilation = jnp.trace(strain, axis1=1, axis2=2)[:, None, None]
        stress = state["moduli"][:, None, None] * (0.77 * strain + 0.58 * dilation * jnp.eye(3))
        local = jnp.einsum("eij,eaj,e->eai", stress, shape_gradients, batch["volumes"])
        return jnp.zeros((nodes, 3)).at[cells].add(local)

    def draw_cells(inputs):
        first, *others = inputs.indices((elements, 4), nodes).T
        return np.stack([first, *map(inputs.random.permutation, others)], -1)

    state = {"displacements": normal(nodes, 3), "moduli": uniform(elements, low=0.5, high=1.5)}
    batch = {
        "cells": integers((elements, 4), draw_cells),
        "shape_gradients": normal(elements, 4, 3),
        "volumes": uniform(elements, low=0.1, high=0.2),
        "target": normal(nodes, 3),
    }
    return Model(internal_forces, state, batch, learns=False)


def pagerank(sizes):
    """Ten iterations, differentiated in the links' weights. The ranks' mean is 1."""
    n, damping = sizes.nodes, 0.85

    def ranks(weights, batch):
        senders, receivers = batch["edges"]
        leaving = jax.ops.segment_sum(weights, senders, n)
        shares = weights / leaving[senders]

        def iterate(_, rank):
            arriving = jax.ops.segment_sum(rank[senders] * shares, receivers, n)
            dangling = jnp.where(leaving == 0, rank, 0).mean()
            return 1 - damping + damping * (arriving + dangling)

        return jax.lax.fori_loop(0, 10, iterate, jnp.ones(n))

    batch = {"edges": edge_list(sizes.edges, n), "target": uniform(n, high=2)}
    return Model(ranks, uniform(sizes.edges, low=0.5, high=1.5), batch, learns=False)


PROGRAMS = [
    Program("particle_mesh", "Simulation", particle_mesh, Sizes(nodes=64**3, edges=1 << 21)),
    Program("finite_elements", "Simulation", finite_elements, Sizes(edges=1 << 20)),
    Program("pagerank", "Simulation", pagerank),
]
