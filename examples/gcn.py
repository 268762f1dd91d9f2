"""Trains a two-layer graph convolutional network, on jaxscatter and on JAX's built-ins.

The model and its settings follow Kipf and Welling (ICLR 2017). The default graph joins each of
scikit-learn's 1,797 handwritten digits (from the UCI set of E. Alpaydin and C. Kaynak) to its
nearest neighbours, and ten digits of each class are labelled.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxscatter as js

_GRAPH = flags.DEFINE_string(
    "graph",
    None,
    "An .npz file with features (nodes x words), labels, senders and receivers (both directions, "
    "no self-loops), and the node ids train, validation and test.",
)
_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=2)
_HIDDEN = flags.DEFINE_integer("hidden", 16, "Width of the hidden layer.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the dropout.")

LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 0.01, 5e-4, 0.5


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["rows", "columns", "weights"],
    meta_fields=["height"],
)
@dataclasses.dataclass(frozen=True)
class Sparse:
    """A matrix as a list of its entries. Both the graph and the features are one."""

    rows: jax.Array
    columns: jax.Array
    weights: jax.Array
    height: int


Product = Callable[[Sparse, jax.Array], jax.Array]


def with_jaxscatter(matrix: Sparse, x: jax.Array) -> jax.Array:
    messages = js.gather_slices(x, matrix.columns) * matrix.weights[:, None]
    zeros = jnp.zeros((matrix.height, x.shape[1]))
    return js.scatter_slices(zeros, matrix.rows, messages, reduction="add")


def with_builtins(matrix: Sparse, x: jax.Array) -> jax.Array:
    messages = x[matrix.columns] * matrix.weights[:, None]
    return jnp.zeros((matrix.height, x.shape[1])).at[matrix.rows].add(messages)


def digits_graph() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits
    from sklearn.neighbors import kneighbors_graph

    pixels, labels = load_digits(return_X_y=True)
    nearest = kneighbors_graph(pixels, n_neighbors=10)
    senders, receivers = (nearest + nearest.T).nonzero()
    order = np.random.default_rng(0).permutation(len(labels))
    train = np.concatenate([order[labels[order] == digit][:10] for digit in range(10)])
    rest = order[~np.isin(order, train)]
    splits = {"train": train, "validation": rest[:500], "test": rest[500:]}
    return {
        "features": pixels,
        "labels": labels,
        "senders": senders,
        "receivers": receivers,
    } | splits


class Problem(NamedTuple):
    adjacency: Sparse
    features: Sparse
    labels: jax.Array
    splits: dict[str, jax.Array]


def prepare(graph: Mapping[str, np.ndarray]) -> Problem:
    """Adds self-loops, scales each edge by its ends' degrees, and makes features sum to 1."""
    features = graph["features"].astype(np.float32)
    features /= np.maximum(abs(features).sum(1, keepdims=True), 1e-12)
    nodes = len(features)
    senders, receivers = (
        np.append(graph[end], np.arange(nodes)) for end in ("senders", "receivers")
    )
    degrees = np.bincount(receivers)
    adjacency = Sparse(receivers, senders, (degrees[senders] * degrees[receivers]) ** -0.5, nodes)
    entries = features.nonzero()
    splits = {name: graph[name] for name in ("train", "validation", "test")}
    problem = Problem(
        adjacency, Sparse(*entries, features[entries], nodes), graph["labels"], splits
    )
    return jax.tree.map(jnp.asarray, problem)


def dropout(x: jax.Array, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, DROPOUT, x.shape), 0, x / (1 - DROPOUT))


def logits(product: Product, weights: Any, problem: Problem, keys: Any = (None, None)) -> jax.Array:
    features = problem.features
    features = dataclasses.replace(features, weights=dropout(features.weights, keys[0]))
    hidden = jax.nn.relu(product(problem.adjacency, product(features, weights[0])))
    return product(problem.adjacency, dropout(hidden, keys[1]) @ weights[1])


@partial(jax.jit, static_argnums=0)
def adam_step(product: Product, state: Any, problem: Problem, key: jax.Array, step: int) -> Any:
    def loss(weights: Any) -> jax.Array:
        keys, train = jax.random.split(jax.random.fold_in(key, step)), problem.splits["train"]
        scores = jax.nn.log_softmax(logits(product, weights, problem, keys)[train])
        likelihood = jnp.take_along_axis(scores, problem.labels[train, None], axis=1)
        return WEIGHT_DECAY / 2 * jnp.sum(weights[0] ** 2) - likelihood.mean()

    def update(weight: Any, mean: Any, square: Any, gradient: Any) -> Any:
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        rate = LEARNING_RATE * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        return weight - rate * mean / (jnp.sqrt(square) + 1e-8), mean, square

    return tuple(zip(*map(update, *state, jax.grad(loss)(state[0])), strict=True))


@partial(jax.jit, static_argnums=0)
def accuracies(product: Product, weights: Any, problem: Problem) -> dict[str, jax.Array]:
    right = logits(product, weights, problem).argmax(1) == problem.labels
    return {name: right[nodes].mean() for name, nodes in problem.splits.items()}


def train(name: str, product: Product, problem: Problem, words: int) -> None:
    """Reports the test accuracy at the step with the best validation accuracy."""
    key, *keys = jax.random.split(jax.random.key(_SEED.value), 3)
    shapes = (words, _HIDDEN.value), (_HIDDEN.value, int(problem.labels.max()) + 1)
    weights = tuple(map(jax.nn.initializers.glorot_uniform(), keys, shapes))
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state, seconds, history = (weights, zeros, zeros), [], []
    for step in range(1, _STEPS.value + 1):
        start = time.perf_counter()
        state = jax.block_until_ready(adam_step(product, state, problem, key, step))
        seconds.append(time.perf_counter() - start)
        history.append(jax.device_get(accuracies(product, state[0], problem)))
    best = max(history, key=lambda scores: scores["validation"])
    kernels = adam_step.lower(product, state, problem, key, 1).as_text().count("call @jaxscatter_")
    print(
        f"{name:14} test accuracy {best['test']:.1%}, step {1e3 * statistics.median(seconds):.2f} "
        f"ms, {kernels} CPU kernel calls"
    )


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    graph = dict(np.load(_GRAPH.value)) if _GRAPH.value else digits_graph()
    nodes, words = graph["features"].shape
    print(f"{nodes} nodes, {len(graph['senders'])} edges, {words} features")
    problem = prepare(graph)
    train("jaxscatter", with_jaxscatter, problem, words)
    train("JAX built-ins", with_builtins, problem, words)


if __name__ == "__main__":
    app.run(main)
