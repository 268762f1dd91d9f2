"""Other libraries' models, called unchanged, give the same results under `accelerate`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import jaxscatter as js
from tests.support.accelerated import BUDGET, assert_agree

pytestmark = pytest.mark.unoptimised

NODES, EDGES, WIDTH = 23, 211, 8


def accelerate(function):
    return js.accelerate(function, budget=BUDGET)


def normal(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return jnp.asarray(values, jnp.float32)


def edge_list(nodes=NODES, edges=EDGES, seed=0):
    """Some edges repeat, none is a loop, and the last node receives none."""
    random = np.random.default_rng(seed)
    receivers = random.integers(0, nodes - 1, edges, np.int32)
    senders = (receivers + random.integers(1, nodes, edges, np.int32)) % nodes
    return jnp.asarray(senders), jnp.asarray(receivers)


def check(function, *arguments):
    """Compares values, and gradients in the first argument taken inside and outside."""

    def with_gradient(f):
        def run(first, *rest):
            value, pull = jax.vjp(lambda x: f(x, *rest), first)
            return value, pull(jax.tree.map(lambda y: normal(*y.shape, seed=1), value))

        return run

    expected = jax.jit(with_gradient(function))(*arguments)
    assert_agree(accelerate(function)(*arguments), expected[0])
    assert_agree(accelerate(with_gradient(function))(*arguments), expected)
    assert_agree(jax.jit(with_gradient(accelerate(function)))(*arguments), expected)


@pytest.fixture
def default_promotion():
    """For libraries that rely on JAX's usual rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class TestJraph:
    @pytest.fixture
    def jraph(self):
        return pytest.importorskip("jraph")

    @pytest.fixture
    def graph(self, jraph):
        """Two graphs, and a third that holds the padding."""

        def one(nodes, edges):
            senders, receivers = edge_list(nodes, edges)
            return jraph.GraphsTuple(
                nodes=normal(nodes, WIDTH),
                edges=normal(edges, 3),
                senders=senders,
                receivers=receivers,
                globals=normal(1, 2, seed=nodes),
                n_node=np.array([nodes], np.int32),
                n_edge=np.array([edges], np.int32),
            )

        return jraph.pad_with_graphs(jraph.batch_np([one(NODES, EDGES), one(7, 30)]), 37, 300, 3)

    def test_graph_network(self, jraph, graph):
        def model(params, graph):
            def update(name):
                return jraph.concatenated_args(lambda x: jnp.tanh(x @ params[name]))

            network = jraph.GraphNetwork(
                update("edge"),
                update("node"),
                update("global"),
                aggregate_edges_for_globals_fn=jraph.segment_mean,
            )
            graph = network(graph._replace(nodes=graph.nodes @ params["encoder"]))
            return graph.nodes, graph.globals

        rows = {"encoder": WIDTH, "edge": 2 * WIDTH + 5, "node": 3 * WIDTH + 2}
        rows["global"] = 2 * WIDTH + 2
        check(model, {name: normal(n, WIDTH) / n for name, n in rows.items()}, graph)

    def test_gat(self, jraph, graph):
        def model(params, graph):
            def logits(sent, received, _):
                return jnp.tanh(jnp.concatenate([sent, received], -1) @ params["logit"])

            def heads(x):
                return (x @ params["query"]).reshape(len(x), 2, -1)

            return jraph.GAT(heads, logits)(graph).nodes

        check(model, {"query": normal(WIDTH, WIDTH) / 3, "logit": normal(WIDTH, 1)}, graph)

    @pytest.mark.usefixtures("default_promotion")
    def test_graph_convolution(self, jraph, graph):
        def model(w, graph):
            return jraph.GraphConvolution(lambda x: x @ w, add_self_edges=True)(graph).nodes

        check(model, normal(WIDTH, WIDTH), graph)

    def test_maximum(self, jraph, graph):
        def model(w, graph):
            def most(*arguments):
                return jraph.segment_max_or_constant(*arguments, constant=0.0)

            layer = jraph.GraphConvolution(lambda x: x @ w, most, symmetric_normalization=False)
            return layer(graph).nodes

        check(model, normal(WIDTH, WIDTH), graph)


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.exhaustive
def test_e3nn_energy_and_forces():
    e3nn = pytest.importorskip("e3nn_jax")

    def energy(positions, features, senders, receivers):
        positions = e3nn.IrrepsArray("1o", positions)
        offsets = positions[receivers] - positions[senders]
        harmonics = e3nn.spherical_harmonics([0, 1], offsets, normalize=True)
        sent = e3nn.IrrepsArray("2x0e + 2x1o", features)[senders]
        messages = e3nn.tensor_product(sent, harmonics, filter_ir_out=["0e", "1o"])
        messages = messages * jnp.exp(-e3nn.norm(offsets).array)
        summed = e3nn.scatter_sum(messages, dst=receivers, output_size=NODES)
        return e3nn.norm(summed, squared=True).array.sum()

    def model(state, *edges):
        return jax.value_and_grad(energy)(*state, *edges)

    check(model, (normal(NODES, 3), normal(NODES, 8)), *edge_list())


# jax-md asks for float64 sums whether or not they are enabled.
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype:UserWarning")
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("layout", ["Dense", "Sparse"])
def test_jax_md_energy_and_forces(layout):
    # On the newest JAX it installs, but fails to import.
    jax_md = pytest.importorskip("jax_md", exc_type=ImportError)
    side, spacing = 4, 1.3
    sites = np.indices((side,) * 3, np.float32).reshape(3, -1).T
    positions = (sites + 0.5 + 0.05 * normal(side**3, 3)) * spacing
    displacement, _ = jax_md.space.periodic(side * spacing)
    search, energy = jax_md.energy.lennard_jones_neighbor_list(
        displacement,
        side * spacing,
        r_onset=1.5,
        r_cutoff=1.9,
        dr_threshold=0.1,
        disable_cell_list=True,
        format=jax_md.partition.NeighborListFormat[layout],
    )
    neighbours = search.allocate(positions)
    assert (neighbours.idx == len(positions)).any()  # padding, which is out of range

    def model(positions, neighbours):
        forces = jax_md.quantity.force(energy)(positions, neighbor=neighbours)
        return energy(positions, neighbor=neighbours), forces

    check(model, positions, neighbours)


class TestSparse:
    ROWS, COLUMNS = 19, 29

    def dense(self, *batch):
        values = np.asarray(normal(*batch, self.ROWS, self.COLUMNS))
        return values * (abs(values) > 1)

    def matrix(self, layout, *batch, padding=0):
        """A batch is padded anyway, to its fullest matrix."""
        dense = self.dense(*batch)
        stored = int(np.count_nonzero(dense, axis=(-2, -1)).max()) + padding
        convert = partial(getattr(sparse, layout).fromdense, nse=stored, n_batch=len(batch))
        return jax.jit(convert)(dense)

    @staticmethod
    def holding(matrix, data):
        pointers = [matrix.indptr] if isinstance(matrix, sparse.BCSR) else []
        return type(matrix)((data, matrix.indices, *pointers), shape=matrix.shape)

    def check_product(self, product, matrix, x):
        check(lambda v, m: product(self.holding(m, v[0]), v[1]), (matrix.data, x), matrix)

    @pytest.mark.parametrize("layout", ["BCOO", "BCSR"])
    @pytest.mark.parametrize(
        ("padding", "width"), [(0, ()), (17, (WIDTH,))], ids=["vector", "padded"]
    )
    def test_product(self, layout, padding, width):
        matrix = self.matrix(layout, padding=padding)
        self.check_product(lambda m, x: jnp.tanh(m @ x), matrix, normal(self.COLUMNS, *width))

    @pytest.mark.parametrize("layout", ["BCOO", "BCSR"])
    def test_batched_product(self, layout):
        self.check_product(lambda m, x: m @ x, self.matrix(layout, 3), normal(self.COLUMNS, WIDTH))

    def test_mapped_product(self):
        x = normal(3, self.COLUMNS, WIDTH)
        self.check_product(jax.vmap(lambda m, x: m @ x), self.matrix("BCOO", 3), x)

    def test_product_from_the_left(self):
        matrix = self.matrix("BCOO", padding=5)
        self.check_product(lambda m, x: x @ m, matrix, normal(WIDTH, self.ROWS))

    def test_unsorted_duplicates(self):
        matrix = sparse.BCOO((normal(EDGES), jnp.stack(edge_list(), -1)), shape=(NODES, NODES))
        self.check_product(lambda m, x: m.T @ (m @ x), matrix, normal(NODES, WIDTH))

    def test_sampled_product(self):
        def sampled(factors, indices):
            contracted = ((1,), (1,)), ((), ())
            return sparse.bcoo_dot_general_sampled(*factors, indices, dimension_numbers=contracted)

        factors = normal(self.ROWS, WIDTH), normal(self.COLUMNS, WIDTH)
        check(sampled, factors, self.matrix("BCOO", padding=17).indices)


def check_training(loss, params, *batch):
    """Two steps, with the step accelerated and with only its loss. `loss` takes a key last."""
    optax = pytest.importorskip("optax")
    # Not Adam, which would magnify the rounding in a gradient near 0. The state holds gradients.
    optimiser = optax.chain(optax.clip_by_global_norm(10.0), optax.sgd(0.1, momentum=0.9))

    def train(wrap_step, loss):
        @wrap_step
        def step(params, state, key, *batch):
            value, grads = jax.value_and_grad(loss)(params, *batch, key)
            updates, state = optimiser.update(grads, state, params)
            return optax.apply_updates(params, updates), state, value

        carried = params, optimiser.init(params)
        for key in jax.random.split(jax.random.key(1)):
            *carried, value = step(*carried, key, *batch)
        return carried, value

    expected = train(jax.jit, loss)
    assert_agree(train(accelerate, loss), expected)
    assert_agree(train(jax.jit, accelerate(loss)), expected)


def node_classification():
    return jnp.arange(NODES) % 5, *edge_list(), jnp.arange(NODES) % 3


@pytest.mark.usefixtures("default_promotion")
def test_flax_training_step():
    nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")

    class Network(nn.Module):
        @nn.compact
        def __call__(self, kinds, senders, receivers):
            x = nn.Embed(5, WIDTH)(kinds)
            messages = nn.gelu(nn.Dense(WIDTH)(jnp.concatenate([x[senders], x[receivers]], -1)))
            messages = nn.Dropout(0.3, deterministic=False)(nn.LayerNorm()(messages))
            return nn.Dense(3)(x + jax.ops.segment_sum(messages, receivers, len(x)) / 10)

    def loss(params, kinds, senders, receivers, labels, key):
        logits = Network().apply(params, kinds, senders, receivers, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    batch = node_classification()
    check_training(loss, jax.jit(Network().init)(jax.random.key(0), *batch[:3]), *batch)


def test_flax_modules_as_arguments():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    senders, receivers = edge_list()

    def step(model, x):
        def loss(model):
            return (jax.ops.segment_sum(model(x[senders]), receivers, NODES) ** 2).mean()

        return nnx.grad(loss)(model), model

    def results(wrap):
        layers = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)), nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
        return jax.tree.leaves(wrap(step)(nnx.Sequential(*layers), normal(NODES, WIDTH)))

    assert_agree(results(accelerate), results(jax.jit), 1e-3)


@pytest.mark.exhaustive
def test_equinox_training_step():
    eqx, optax = pytest.importorskip("equinox"), pytest.importorskip("optax")

    class Network(eqx.Module):
        embedding: eqx.nn.Embedding
        message: eqx.nn.MLP
        dropout: eqx.nn.Dropout
        readout: eqx.nn.Linear

        def __call__(self, kinds, senders, receivers, key):
            x = jax.vmap(self.embedding)(kinds)

            def message(sender, receiver, key):
                return self.dropout(self.message(x[sender] - x[receiver]), key=key)

            messages = jax.vmap(message)(senders, receivers, jax.random.split(key, len(senders)))
            return jax.vmap(self.readout)(x.at[receivers].add(messages))

    keys = jax.random.split(jax.random.key(0), 3)
    network = Network(
        eqx.nn.Embedding(5, WIDTH, key=keys[0]),
        eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, jax.nn.silu, key=keys[1]),
        eqx.nn.Dropout(0.3),
        eqx.nn.Linear(WIDTH, 3, key=keys[2]),
    )
    params, static = eqx.partition(network, eqx.is_array)

    def loss(params, kinds, senders, receivers, labels, key):
        logits = eqx.combine(params, static)(kinds, senders, receivers, key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    check_training(loss, params, *node_classification())
