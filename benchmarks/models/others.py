"""Programs from five more fields, written as is usual in each and tuned for no compiler."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from benchmarks.models.arrays import floats, indices, integers, labels, normal, uniform, weight
from benchmarks.models.layers import dense, dense_params, mlp, mlp_params
from benchmarks.models.program import Model, Program, Sizes


def hash_grid(sizes):
    """Instant NGP's encoding and a small network, fitted to colours at points of the unit cube.

    The nodes are the rows of each level's table, and each point has 8 edges.
    """
    rows, points, width = sizes.nodes, -(-sizes.edges // 8), sizes.features
    resolutions = np.geomspace(16, 512, 8).round().astype(int).tolist()
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.uint32)
    primes = np.array([1, 2_654_435_761, 805_459_861], np.uint32)

    def encode(table, resolution, positions):
        scaled = positions * resolution
        cells = jnp.floor(scaled)
        vertices = cells.astype(jnp.uint32)[:, None] + corners
        side = resolution + 1
        if side**3 <= rows:  # a coarse level fits with no collisions
            slots = vertices[..., 0] + side * (vertices[..., 1] + side * vertices[..., 2])
        else:
            mixed = vertices * primes
            slots = (mixed[..., 0] ^ mixed[..., 1] ^ mixed[..., 2]) % rows
        offsets = (scaled - cells)[:, None]
        weights = jnp.where(corners == 1, offsets, 1 - offsets).prod(-1)
        return (table[slots] * weights[..., None]).sum(1)

    def colours(params, batch):
        levels = [
            encode(table, resolution, batch["positions"])
            for table, resolution in zip(params["tables"], resolutions, strict=True)
        ]
        return jax.nn.sigmoid(mlp(params["mlp"], jnp.concatenate(levels, -1)))

    def draw_positions(inputs):
        side = 64
        cells = np.stack(np.unravel_index(inputs.indices((points,), side**3), (side,) * 3), -1)
        return (cells + inputs.random.uniform(0.01, 0.99, cells.shape)) / side

    params = {
        "tables": [normal(min(rows, (r + 1) ** 3), 2) for r in resolutions],
        "mlp": mlp_params(2 * len(resolutions), width, width, 3),
    }
    batch = {"positions": floats((points, 3), draw_positions), "target": uniform(points, 3)}
    return Model(colours, params, batch)


def bundle_adjustment(sizes):
    """Reprojection errors under a robust loss, for cameras with radial distortion.

    The nodes are landmarks, with a camera for every 128, and the edges are observations.
    """
    landmarks, observations = sizes.nodes, sizes.edges
    cameras = max(3, landmarks // 128)

    def rotate(rotation, point):
        angle = jnp.sqrt(rotation @ rotation + 1e-12)
        axis, cos, sin = rotation / angle, jnp.cos(angle), jnp.sin(angle)
        return cos * point + sin * jnp.cross(axis, point) + (1 - cos) * (axis @ point) * axis

    def project(camera, point):
        rotation, translation, (focal, k1, k2) = camera[:3], camera[3:6], camera[6:]
        local = rotate(rotation, point) + translation
        image = -local[:2] / local[2]
        square = image @ image
        return focal * (1 + square * (k1 + k2 * square)) * image

    def residuals(state, batch):
        seen_by, seen = state["cameras"][batch["camera"]], state["points"][batch["point"]]
        return jax.vmap(project)(seen_by, seen) - batch["observed"]

    def cauchy(residuals, _):
        return jnp.log1p((residuals**2).sum(-1)).mean()

    def draw_cameras(inputs):
        # Far enough back that every landmark is in front of every camera.
        centre = np.array([0, 0, 0, 0, 0, -4, 2, 0, 0])
        spread = np.array([1, 1, 1, 0.5, 0.5, 0.5, 0.2, 0.1, 0.01])
        return centre + spread * inputs.random.uniform(-1, 1, (cameras, 9))

    def draw_camera(inputs):
        # Observations are listed by landmark, so only the landmarks can be sorted.
        return inputs.random.permutation(inputs.indices((observations,), cameras))

    state = {
        "cameras": floats((cameras, 9), draw_cameras),
        "points": uniform(landmarks, 3, low=-1),
    }
    batch = {
        "camera": integers((observations,), draw_camera),
        "point": indices(observations, length=landmarks),
        "observed": normal(observations, 2, scale=0.5),
    }
    return Model(residuals, state, batch, cauchy, learns=False)


def point_convolution(sizes):
    """KPConv's residual blocks, which segment a cloud. Each edge is a place in a neighbour list."""
    points, f, classes = sizes.nodes, sizes.features, 13
    neighbours, narrow = -(-sizes.edges // points), -(-f // 2)
    directions = np.array([*np.eye(3), *-np.eye(3), *itertools.product((-1, 1), repeat=3)])
    shell = 0.6 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    kernel_points = np.concatenate([np.zeros((1, 3)), shell]).astype(np.float32)
    extent = 0.5

    def convolve(kernel, x, positions, lists):
        # Short lists are padded with one more point, which is far away and has no features.
        padded = jnp.concatenate([positions, jnp.full((1, 3), 1e6)])
        x = jnp.concatenate([x, jnp.zeros_like(x[:1])])
        offsets = padded[lists] - positions[:, None]
        distances = jnp.linalg.norm(offsets[:, :, None] - kernel_points, axis=-1)
        influence = jnp.maximum(1 - distances / extent, 0)
        weighted = jnp.einsum("nkp,nkc->npc", influence, x[lists])
        count = (lists < points).sum(1, keepdims=True).astype(x.dtype)
        return jnp.einsum("npc,pcd->nd", weighted, kernel) / jnp.maximum(count, 1)

    def activate(x):
        return jax.nn.leaky_relu(jax.nn.standardize(x, axis=0), 0.1)

    def logits(params, batch):
        x = activate(batch["colours"] @ params["encoder"])
        for p in params["blocks"]:
            h = activate(x @ p["down"])
            h = activate(convolve(p["kernel"], h, batch["positions"], batch["neighbours"]))
            x = jax.nn.leaky_relu(x + dense(p["up"], h), 0.1)
        return dense(params["head"], x)

    def cross_entropy(logits, batch):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["labels"][:, None], 1).mean()

    def draw_neighbours(inputs):
        lengths = inputs.random.integers(-(-neighbours // 2), neighbours + 1, (points, 1))
        drawn = inputs.indices((points, neighbours), points)
        return np.where(np.arange(neighbours) < lengths, drawn, points)

    block = {
        "down": weight(f, narrow),
        "kernel": weight(len(kernel_points), narrow, narrow),
        "up": dense_params(narrow, f),
    }
    params = {
        "encoder": weight(3, f),
        "blocks": [block] * sizes.layers,
        "head": dense_params(f, classes),
    }
    batch = {
        # The cloud is as small as a neighbourhood, so that any drawn neighbour is in reach.
        "positions": uniform(points, 3, high=0.7),
        "colours": normal(points, 3),
        "neighbours": integers((points, neighbours), draw_neighbours),
        "labels": labels(points, classes=classes),
    }
    return Model(logits, params, batch, cross_entropy)


def knowledge_graph(sizes):
    """RotatE with self-adversarial negatives.

    The nodes are entities, and each triple has 64 edges: its tail, and 63 corrupted ones.
    """
    entities, f, candidates = sizes.nodes, sizes.features, 64
    triples, relations, margin = -(-sizes.edges // candidates), max(3, entities // 128), 9.0

    def scores(params, batch):
        tails = jnp.concatenate([batch["tails"][:, None], batch["negatives"]], 1)
        head_re, head_im = jnp.split(params["entities"][batch["heads"]][:, None], 2, -1)
        tail_re, tail_im = jnp.split(params["entities"][tails], 2, -1)
        phases = params["phases"][batch["relations"]][:, None]
        cos, sin = jnp.cos(phases), jnp.sin(phases)
        re = head_re * cos - head_im * sin - tail_re
        im = head_re * sin + head_im * cos - tail_im
        return margin - jnp.sqrt(re**2 + im**2 + 1e-12).sum(-1)

    def self_adversarial(scores, _):
        positive, negative = scores[:, 0], scores[:, 1:]
        weights = jax.lax.stop_gradient(jax.nn.softmax(negative))
        corrupted = (weights * jax.nn.log_sigmoid(-negative)).sum(1)
        return -(jax.nn.log_sigmoid(positive) + corrupted).mean() / 2

    def shuffled(length):
        # Triples are listed by head, so only the heads can be sorted.
        return integers(
            (triples,), lambda inputs: inputs.random.permutation(inputs.indices((triples,), length))
        )

    bound = (margin + 2) / f  # keeps the distances near the margin at any width
    params = {
        "entities": uniform(entities, 2 * f, low=-bound, high=bound),
        "phases": uniform(relations, f, low=-np.pi, high=np.pi),
    }
    batch = {
        "heads": indices(triples, length=entities),
        "relations": shuffled(relations),
        "tails": shuffled(entities),
        "negatives": indices(triples, candidates - 1, length=entities),
    }
    return Model(scores, params, batch, self_adversarial)


def tomography(sizes):
    """Fan-beam projection of a slice, for a Poisson likelihood with a total-variation prior.

    The nodes are pixels, and the edges are samples along a batch of the scan's rays.
    """
    side = max(4, round(sizes.nodes**0.5))
    rays, views, detectors = -(-sizes.edges // side), 2 * side, side
    orbit, photons = 3.0, 100.0  # the slice spans -1 to 1

    def line_integral(image, ray):
        view, detector = (x.astype(image.dtype) for x in jnp.divmod(ray, detectors))
        angle = 2 * jnp.pi * view / views
        heading = angle + (2 * (detector + 0.5) / detectors - 1) * np.arcsin(1 / orbit).item()
        source = -orbit * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        direction = jnp.stack([jnp.cos(heading), jnp.sin(heading)])
        depths, step = jnp.linspace(orbit - 1, orbit + 1, side), 2 / (side - 1)
        samples = source[:, None] + direction[:, None] * depths
        return map_coordinates(image, list((samples + 1) / step), order=1).sum() * step

    def project(image, batch):
        integrals = jax.vmap(line_integral, (None, 0))(image, batch["rays"])
        down, across = jnp.diff(image, axis=0)[:, :-1], jnp.diff(image, axis=1)[:-1]
        return integrals, jnp.sqrt(down**2 + across**2 + 1e-6).mean()

    def penalised_likelihood(output, batch):
        integrals, variation = output
        misfit = photons * jnp.exp(-integrals) + batch["counts"] * integrals
        return misfit.mean() + 0.1 * variation

    batch = {
        "rays": indices(rays, length=views * detectors),
        "counts": floats((rays,), lambda inputs: inputs.random.poisson(photons / 2, rays)),
    }
    return Model(project, uniform(side, side), batch, penalised_likelihood, learns=False)


_FIELD = "Others"
PROGRAMS = [
    Program("hash_grid", _FIELD, hash_grid, Sizes(nodes=1 << 19, edges=1 << 20)),
    Program("bundle_adjustment", _FIELD, bundle_adjustment, Sizes(nodes=131_072, edges=1 << 20)),
    # On skewed indices, jit's gradient is 2e-3 off the one in float64.
    Program("point_convolution", _FIELD, point_convolution, Sizes(nodes=16_384), tolerance=1e-2),
    Program("knowledge_graph", _FIELD, knowledge_graph, Sizes(edges=131_072)),
    Program("tomography", _FIELD, tomography, Sizes(nodes=512**2, edges=1 << 22)),
]
