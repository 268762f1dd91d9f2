"""The graph and the training loop that the examples share.

The default graph joins each of scikit-learn's 1,797 handwritten digits (from the UCI set of
E. Alpaydin and C. Kaynak) to its nearest neighbours, and ten digits of each class are labelled.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags, logging

import jaxscatter as js

_GRAPH = flags.DEFINE_string(
    "graph",
    None,
    "An .npz file with features (nodes x words), labels, senders and receivers (both directions, "
    "no self-loops), and the node ids train, validation and test.",
)
_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=2)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the dropout.")

LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 0.01, 5e-4, 0.5


class Graph(NamedTuple):
    """Edges are in order of their receivers, and include a loop at each node."""

    features: jax.Array
    senders: jax.Array
    receivers: js.Segments
    labels: jax.Array
    splits: dict[str, jax.Array]


# Gives each node's logits from the weights, the inputs and two dropout keys.
Model = Callable[[Any, Any, Sequence[Any]], jax.Array]


def digits_graph(neighbours: int) -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits
    from sklearn.neighbors import kneighbors_graph

    pixels, labels = load_digits(return_X_y=True)
    nearest = kneighbors_graph(pixels, n_neighbors=neighbours)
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


def load(neighbours: int = 10) -> Graph:
    """Each node's features are scaled to sum to 1. `neighbours` is for the default graph."""
    logging.set_verbosity(logging.WARNING)
    stored = dict(np.load(_GRAPH.value)) if _GRAPH.value else digits_graph(neighbours)
    features = stored["features"].astype(np.float32)
    features /= np.maximum(abs(features).sum(1, keepdims=True), 1e-12)
    nodes, words = features.shape
    print(f"{nodes} nodes, {len(stored['senders'])} edges, {words} features")
    senders, receivers = (np.append(stored[x], np.arange(nodes)) for x in ("senders", "receivers"))
    senders = senders[np.argsort(receivers, kind="stable")]
    segments = js.Segments.from_lengths(np.bincount(receivers))
    splits = {name: stored[name] for name in ("train", "validation", "test")}
    return jax.tree.map(jnp.asarray, Graph(features, senders, segments, stored["labels"], splits))


def dropout(x: jax.Array, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, DROPOUT, x.shape), 0, x / (1 - DROPOUT))


def train(name: str, model: Model, shapes: Sequence[Any], inputs: Any, graph: Graph) -> None:
    """Reports the test accuracy at the step of Adam with the best validation accuracy."""
    key, *keys = jax.random.split(jax.random.key(_SEED.value), 1 + len(shapes))

    def loss(weights: Any, inputs: Any, step: int) -> jax.Array:
        keys, nodes = jax.random.split(jax.random.fold_in(key, step)), graph.splits["train"]
        scores = jax.nn.log_softmax(model(weights, inputs, keys)[nodes])
        likelihood = jnp.take_along_axis(scores, graph.labels[nodes, None], axis=1)
        return WEIGHT_DECAY / 2 * jnp.sum(weights[0] ** 2) - likelihood.mean()

    @jax.jit
    def adam_step(state: Any, inputs: Any, step: int) -> Any:
        def update(weight: Any, mean: Any, square: Any, gradient: Any) -> Any:
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            rate = LEARNING_RATE * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            return weight - rate * mean / (jnp.sqrt(square) + 1e-8), mean, square

        gradients = jax.grad(loss)(state[0], inputs, step)
        return tuple(zip(*map(update, *state, gradients), strict=True))

    @jax.jit
    def accuracies(weights: Any, inputs: Any) -> dict[str, jax.Array]:
        right = model(weights, inputs, (None, None)).argmax(1) == graph.labels
        return {name: right[nodes].mean() for name, nodes in graph.splits.items()}

    weights = tuple(map(jax.nn.initializers.glorot_uniform(), keys, shapes))
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state, seconds, history = (weights, zeros, zeros), [], []
    for step in range(1, _STEPS.value + 1):
        start = time.perf_counter()
        state = jax.block_until_ready(adam_step(state, inputs, step))
        seconds.append(time.perf_counter() - start)
        history.append(jax.device_get(accuracies(state[0], inputs)))
    best = max(history, key=lambda scores: scores["validation"])
    kernels = adam_step.lower(state, inputs, 1).as_text().count("call @jaxscatter_")
    print(
        f"{name:14} test accuracy {best['test']:.1%}, step {1e3 * statistics.median(seconds):.2f} "
        f"ms, {kernels} CPU kernel calls"
    )
