"""Other people's code, called unchanged. Each library is imported when its program is built."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.arrays import edge_list, integers, lattice, normal, uniform
from benchmarks.models.graphs import EDGE_FEATURES, network
from benchmarks.models.layers import dense, dense_params, gaussians, mlp, mlp_params
from benchmarks.models.molecules import CUTOFF, cloud
from benchmarks.models.program import Model, Program


def jraph_network(sizes):
    """A `GraphNetwork` with an MLP on the edges and another on the nodes."""
    import jraph

    def layer(p, x, senders, receivers, edge_features):
        def update_edges(edges, sent, received, _):
            return mlp(p["edge"], jnp.concatenate([edges, sent, received], -1))

        def update_nodes(nodes, _, received, __):
            return mlp(p["node"], jnp.concatenate([nodes, received], -1))

        graph = jraph.GraphsTuple(
            nodes=x,
            edges=edge_features,
            senders=senders,
            receivers=receivers,
            globals=None,
            n_node=jnp.array([len(x)]),
            n_edge=jnp.array([len(senders)]),
        )
        return jraph.GraphNetwork(update_edges, update_nodes)(graph).nodes

    f = sizes.features
    params = {"edge": mlp_params(EDGE_FEATURES + 2 * f, f, f), "node": mlp_params(2 * f, f, f)}
    return network(layer, params, sizes, encode=True, edge_features=True)


def e3nn_convolution(sizes):
    """A tensor-product convolution, with a scalar and a vector for every 8 features."""
    import e3nn_jax as e3nn

    channels, basis_size = -(-sizes.features // 8), 8
    irreps = e3nn.Irreps(f"{channels}x0e + {channels}x1o")
    harmonics = e3nn.Irreps.spherical_harmonics(2)
    products = e3nn.tensor_product(irreps, harmonics, filter_ir_out=["0e", "1o"])
    before, after = e3nn.FunctionalLinear(irreps, irreps), e3nn.FunctionalLinear(products, irreps)

    @jax.numpy_dtype_promotion("standard")
    def apply(params, batch):
        senders, receivers = batch["pairs"]
        offsets = batch["positions"][receivers] - batch["positions"][senders]
        directions = e3nn.spherical_harmonics(harmonics, e3nn.IrrepsArray("1o", offsets), True)
        basis = gaussians(jnp.linalg.norm(offsets, axis=-1), CUTOFF, basis_size)
        x = e3nn.IrrepsArray(irreps, batch["x"])
        for p in params:
            x = jax.vmap(before, (None, 0))(p["before"], x)
            messages = e3nn.tensor_product(x[senders], directions, filter_ir_out=["0e", "1o"])
            messages = messages * mlp(p["radial"], basis, jax.nn.silu)
            summed = e3nn.scatter_sum(messages, dst=receivers, output_size=sizes.nodes)
            x = jax.vmap(after, (None, 0))(p["after"], summed / (sizes.edges / sizes.nodes) ** 0.5)
        return x.array

    layer = {
        "before": normal(before.num_weights),
        "radial": mlp_params(basis_size, 16, products.num_irreps),
        "after": normal(after.num_weights),
    }
    batch = {
        "x": normal(sizes.nodes, irreps.dim),
        "positions": cloud(sizes.nodes),
        "pairs": edge_list(sizes.edges, sizes.nodes),
        "target": normal(sizes.nodes, irreps.dim),
    }
    return Model(apply, [layer] * sizes.layers, batch)


def jax_md_energy(sizes):
    """Lennard-Jones over a sparse neighbour list, a fifth of which is padding, as by default."""
    from jax_md import energy, partition, space

    positions, box = lattice(sizes.nodes)
    displacement, _ = space.periodic(box)
    _, energy_of = energy.lennard_jones_neighbor_list(displacement, box, format=partition.Sparse)
    pairs = edge_list(sizes.edges, sizes.nodes)

    def draw_padded(inputs):
        padded = np.stack(pairs.draw(inputs)[::-1])
        padded[:, sizes.edges * 4 // 5 :] = sizes.nodes
        return padded

    @jax.numpy_dtype_promotion("standard")
    def apply(positions, batch):
        # Built directly, since a search could not give each distribution of indices.
        neighbours = partition.NeighborList(
            idx=batch["pairs"],
            reference_position=positions,
            error=None,
            cell_list_capacity=None,
            max_occupancy=sizes.edges,
            format=partition.Sparse,
            cell_size=None,
            cell_list_fn=None,
            update_fn=None,
        )
        return energy_of(positions, neighbor=neighbours)

    batch = {"pairs": integers((2, sizes.edges), draw_padded)}
    return Model(apply, positions, batch, lambda energy, _: energy, learns=False)


def sparse_product(sizes):
    """A graph convolution as a `BCOO` product, whose entries are learned too."""
    from jax.experimental import sparse

    n, f = sizes.nodes, sizes.features
    edges = edge_list(sizes.edges, n)

    def apply(params, batch):
        matrix = sparse.BCOO((params["entries"], batch["coordinates"]), shape=(n, n))
        x = batch["x"]
        for p in params["layers"]:
            x = jax.nn.relu(matrix @ dense(p, x))
        return x

    params = {
        "entries": uniform(sizes.edges, high=2 * n / sizes.edges),
        "layers": [dense_params(f, f)] * sizes.layers,
    }
    batch = {
        "coordinates": integers((sizes.edges, 2), lambda x: np.stack(edges.draw(x)[::-1], -1)),
        "x": normal(n, f),
        "target": normal(n, f),
    }
    return Model(apply, params, batch)


_FIELD = "Libraries"
PROGRAMS = [
    Program("jraph", _FIELD, jraph_network, needs="jraph"),
    Program("e3nn", _FIELD, e3nn_convolution, needs="e3nn_jax"),
    Program("jax_md", _FIELD, jax_md_energy, needs="jax_md"),
    Program("sparse", _FIELD, sparse_product),
]
