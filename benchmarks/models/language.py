"""Language models and recommenders. The nodes are a table's rows, and the edges its lookups."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.arrays import indices, integers, labels, normal, uniform, weight
from benchmarks.models.layers import HEADS, head_size, mlp, mlp_params
from benchmarks.models.program import Model, Program, Sizes


def logistic_loss(logits, batch):
    return jnp.mean(jax.nn.softplus(logits) - logits * batch["labels"].astype(logits.dtype))


def embedding_bags(sizes):
    """Predicts a click from a weighted bag of 32 ids on average."""
    lookups, f, bags = sizes.edges, sizes.features, -(-sizes.edges // 32)

    def apply(params, batch):
        rows = jnp.take(params["table"], batch["ids"], axis=0) * batch["weights"][:, None]
        pooled = jax.ops.segment_sum(rows, batch["bags"], bags, indices_are_sorted=True)
        return mlp(params["head"], pooled)[:, 0]

    params = {"table": normal(sizes.nodes, f, scale=0.3), "head": mlp_params(f, f, 1)}
    batch = {
        "ids": indices(lookups, length=sizes.nodes),
        "bags": integers((lookups,), lambda x: np.sort(x.random.integers(0, bags, lookups))),
        "weights": uniform(lookups),
        "labels": labels(bags, classes=2),
    }
    return Model(apply, params, batch, logistic_loss)


def experts(sizes):
    """Sends each token to 2 of 16 experts, which drop what exceeds their capacity.

    The choices are an input, so that they follow the distribution. The gates are learned.
    """
    count, chosen, f = 16, 2, sizes.features
    tokens = -(-sizes.edges // chosen)
    capacity = math.ceil(1.25 * tokens * chosen / count)

    def apply(params, batch):
        x, choices = batch["x"], batch["choices"]
        gates = jax.nn.softmax(jnp.take_along_axis(x @ params["router"], choices, axis=1))
        expert = choices.reshape(-1)
        arrivals = jnp.cumsum(jax.nn.one_hot(expert, count, dtype=jnp.int32), axis=0)
        slot = jnp.take_along_axis(arrivals, expert[:, None], axis=1)[:, 0] - 1
        token = jnp.arange(tokens * chosen) // chosen

        buffers = jnp.zeros((count, capacity, f)).at[expert, slot].set(x[token], mode="drop")
        hidden = jax.nn.gelu(jnp.einsum("ecd,edh->ech", buffers, params["up"]))
        outputs = jnp.einsum("ech,ehd->ecd", hidden, params["down"])
        returned = outputs.at[expert, slot].get(mode="fill", fill_value=0)
        return x.at[token].add(returned * gates.reshape(-1, 1))

    params = {
        "router": weight(f, count),
        "up": weight(count, f, 2 * f),
        "down": weight(count, 2 * f, f),
    }
    batch = {
        "x": normal(tokens, f),
        "choices": indices(tokens, chosen, length=count),
        "target": normal(tokens, f),
    }
    return Model(apply, params, batch)


def paged_cache(sizes):
    """Decodes 16 tokens in a `scan`. Each is written to a paged cache, and attends to its pages.

    Sequences may share pages, except for the last two of each, where the writes go.
    """
    steps, page_size, own = 16, 16, 2
    f, d = sizes.features, head_size(sizes.features)
    sequences = max(2, round(math.sqrt(sizes.edges / steps / 32)))
    prefix = max(1, sizes.edges // (steps * sequences * page_size) - own)
    shared = -(-sizes.nodes // page_size)

    def apply(params, batch):
        table = batch["page_table"]

        def decode(carry, x):
            keys, values, position = carry
            q, k, v = ((x @ params[name]).reshape(sequences, HEADS, d) for name in "qkv")
            page = table[jnp.arange(sequences), position // page_size]
            keys = keys.at[page, position % page_size].set(k)
            values = values.at[page, position % page_size].set(v)
            past_keys = keys[table].reshape(sequences, -1, HEADS, d)
            past_values = values[table].reshape(sequences, -1, HEADS, d)
            logits = jnp.einsum("bhd,bthd->bht", q, past_keys) / d**0.5
            visible = jnp.arange(logits.shape[-1]) <= position[:, None, None]
            weights = jax.nn.softmax(jnp.where(visible, logits, -jnp.inf))
            heads = jnp.einsum("bht,bthd->bhd", weights, past_values)
            return (keys, values, position + 1), heads.reshape(sequences, -1) @ params["out"]

        start = batch["keys"], batch["values"], batch["lengths"]
        (keys, values, _), outputs = jax.lax.scan(decode, start, batch["x"])
        return outputs, keys, values

    def draw_table(inputs):
        private = shared + np.arange(sequences * own).reshape(sequences, own)
        return np.concatenate([inputs.indices((sequences, prefix), shared, axis=1), private], 1)

    def draw_lengths(inputs):
        return prefix * page_size + inputs.random.integers(0, page_size, sequences)

    cache = normal(shared + sequences * own, page_size, HEADS, d)
    params = {name: weight(f, HEADS * d) for name in "qkv"} | {"out": weight(HEADS * d, f)}
    batch = {
        "keys": cache,
        "values": cache,
        "page_table": integers((sequences, prefix + own), draw_table),
        "lengths": integers((sequences,), draw_lengths),
        "x": normal(steps, sequences, f),
        "target": normal(steps, sequences, f),
    }
    return Model(apply, params, batch, lambda y, batch: jnp.mean((y[0] - batch["target"]) ** 2))


def cast_table(sizes):
    """Looks up a few rows of a float32 table in bfloat16, as mixed-precision embeddings do."""
    lookups, f = sizes.edges, sizes.features

    def apply(table, batch):
        return table.astype(jnp.bfloat16)[batch["ids"]]

    def loss(rows, batch):
        return logistic_loss(jnp.sum(rows.astype(jnp.float32) * batch["context"], -1), batch)

    batch = {
        "ids": indices(lookups, length=sizes.nodes),
        "context": normal(lookups, f),
        "labels": labels(lookups, classes=2),
    }
    return Model(apply, normal(sizes.nodes, f, scale=0.02), batch, loss)


_FIELD = "Language"
PROGRAMS = [
    Program("embedding_bags", _FIELD, embedding_bags),
    Program("experts", _FIELD, experts, Sizes(edges=131_072)),
    Program("paged_cache", _FIELD, paged_cache),
    # JAX sums this gradient in bfloat16.
    Program("cast_table", _FIELD, cast_table, Sizes(131_072, 16_384, 128), tolerance=0.1),
]
