"""A gated graph network in plain JAX, which classifies nodes."""

from typing import Any

import jax
import jax.numpy as jnp


def initialise(key: jax.Array, features: int, hidden: int, classes: int, layers: int = 2) -> Any:
    draw = jax.nn.initializers.lecun_normal()
    first, last, *keys = jax.random.split(key, 2 + layers)
    return {
        "encoder": draw(first, (features, hidden)),
        "layers": [draw(key, (hidden, 4 * hidden)) for key in keys],
        "decoder": draw(last, (hidden, classes)),
    }


def layer(weights: jax.Array, x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    key, query, value, skip = jnp.split(jax.nn.standardize(x) @ weights, 4, axis=1)
    messages = jax.nn.sigmoid(key[receivers] + query[senders]) * value[senders]
    degrees = jax.ops.segment_sum(jnp.ones(len(receivers)), receivers, len(x))
    summed = jax.ops.segment_sum(messages, receivers, len(x))
    return jax.nn.relu(skip + summed / jnp.maximum(degrees, 1)[:, None])


def loss(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
    """The cross-entropy of the labelled nodes."""
    x = batch["features"] @ weights["encoder"]
    for each in weights["layers"]:
        x = layer(each, x, batch["senders"], batch["receivers"])
    scores = jax.nn.log_softmax(x[batch["labelled"]] @ weights["decoder"])
    return -jnp.take_along_axis(scores, batch["labels"][:, None], axis=1).mean()
