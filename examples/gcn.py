"""Trains a two-layer graph convolutional network, on jaxscatter and on JAX's built-ins.

The model and its settings follow Kipf and Welling (ICLR 2017).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import training
from absl import app, flags

import jaxscatter as js

flags.adopt_module_key_flags(training)
_HIDDEN = flags.DEFINE_integer("hidden", 16, "Width of the hidden layer.", lower_bound=1)


class Sparse(NamedTuple):
    """A matrix as a list of its entries, row by row. Both the graph and the features are one."""

    rows: js.Segments
    columns: jax.Array
    weights: jax.Array


def with_jaxscatter(matrix: Sparse, x: jax.Array) -> jax.Array:
    return js.gather_reduce(x, matrix.columns, matrix.rows, weights=matrix.weights)


def with_builtins(matrix: Sparse, x: jax.Array) -> jax.Array:
    messages = x[matrix.columns] * matrix.weights[:, None]
    return jax.ops.segment_sum(messages, matrix.rows.ids, matrix.rows.num_segments, True)


def matrices(graph: training.Graph) -> tuple[Sparse, Sparse]:
    """The adjacency, with each edge scaled by its ends' degrees, and the features."""
    degrees = js.segment_count(graph.receivers)
    scales = degrees[graph.senders] ** -0.5 * degrees[graph.receivers.ids] ** -0.5
    nodes, words = jnp.nonzero(graph.features)
    rows = js.Segments.from_ids(nodes, len(degrees))
    return Sparse(graph.receivers, graph.senders, scales), Sparse(
        rows, words, graph.features[nodes, words]
    )


def logits(product: Callable[..., jax.Array], weights: Any, inputs: Any, keys: Any) -> jax.Array:
    adjacency, features = inputs
    features = features._replace(weights=training.dropout(features.weights, keys[0]))
    hidden = jax.nn.relu(product(adjacency, product(features, weights[0])))
    return product(adjacency, training.dropout(hidden, keys[1]) @ weights[1])


def main(_: Sequence[str]) -> None:
    graph = training.load()
    shapes = (graph.features.shape[1], _HIDDEN.value), (_HIDDEN.value, int(graph.labels.max()) + 1)
    inputs = matrices(graph)
    for name, product in (("jaxscatter", with_jaxscatter), ("JAX built-ins", with_builtins)):
        training.train(name, partial(logits, product), shapes, inputs, graph)


if __name__ == "__main__":
    app.run(main)
