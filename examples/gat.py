"""Trains a two-layer graph attention network, on jaxscatter and on JAX's built-ins.

The layers are those of Veličković and others (ICLR 2018), with no dropout of the attention.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import training
from absl import app, flags

import jaxscatter as js

flags.adopt_module_key_flags(training)
_HEADS = flags.DEFINE_integer("heads", 8, "Attention heads in the hidden layer.", lower_bound=1)
_HIDDEN = flags.DEFINE_integer("hidden", 8, "Width of each of those heads.", lower_bound=1)


def with_jaxscatter(graph: training.Graph, x: jax.Array, scores: jax.Array) -> jax.Array:
    """`x` is nodes x heads x width. `scores` are each node's, as a sender and as a receiver."""
    sent = js.gather_slices(scores[0], graph.senders)
    ends = sent + js.gather_slices(scores[1], graph.receivers.ids, mode="drop")  # for padded edges
    attention = js.segment_softmax(jax.nn.leaky_relu(ends, 0.2), graph.receivers)
    return js.gather_reduce(x, graph.senders, graph.receivers, weights=attention)


def with_builtins(graph: training.Graph, x: jax.Array, scores: jax.Array) -> jax.Array:
    ids = graph.receivers.ids
    ends = jax.nn.leaky_relu(scores[0][graph.senders] + scores[1][ids], 0.2)
    peaks = jax.ops.segment_max(jax.lax.stop_gradient(ends), ids, len(x), True)
    attention = jnp.exp(ends - peaks[ids])
    attention /= jax.ops.segment_sum(attention, ids, len(x), True)[ids]
    return jax.ops.segment_sum(x[graph.senders] * attention[..., None], ids, len(x), True)


def logits(
    attend: Callable[..., jax.Array], weights: Any, graph: training.Graph, keys: Any
) -> jax.Array:
    def layer(x: jax.Array, projection: jax.Array, scoring: jax.Array, key: Any) -> jax.Array:
        x = (training.dropout(x, key) @ projection).reshape(len(x), *scoring.shape[1:])
        return attend(graph, x, jnp.einsum("nhw,ehw->enh", x, scoring)).reshape(len(x), -1)

    hidden = jax.nn.elu(layer(graph.features, *weights[:2], keys[0]))
    return layer(hidden, *weights[2:], keys[1])


def shapes(graph: training.Graph) -> tuple[tuple[int, ...], ...]:
    """Those of the weights."""
    heads, width = _HEADS.value, _HIDDEN.value
    words, classes = graph.features.shape[1], int(graph.labels.max()) + 1
    return (words, heads * width), (2, heads, width), (heads * width, classes), (2, 1, classes)


def main(_: Sequence[str]) -> None:
    graph = training.load()
    for name, attend in (("jaxscatter", with_jaxscatter), ("JAX built-ins", with_builtins)):
        training.train(name, partial(logits, attend), shapes(graph), graph, graph)


if __name__ == "__main__":
    app.run(main)
