"""Message-passing networks, trained to regress a row for each node."""

import jax
import jax.numpy as jnp

from benchmarks.models.arrays import edge_list, normal, weight
from benchmarks.models.layers import HEADS, dense, dense_params, head_size, mlp, mlp_params
from benchmarks.models.program import Model, Program

EDGE_FEATURES = 16


def network(layer, layer_params, sizes, encode=False, edge_features=False):
    """Stacks `layer`. One that gathers its input as it is needs `encode` to have a gradient."""
    nodes, features = sizes.nodes, sizes.features
    params = {"layers": [layer_params] * sizes.layers}
    batch = {
        "x": normal(nodes, features),
        "edges": edge_list(sizes.edges, nodes),
        "target": normal(nodes, features),
    }
    if encode:
        params["encoder"] = dense_params(features, features)
    if edge_features:
        batch["edge_features"] = normal(sizes.edges, EDGE_FEATURES)

    def apply(params, batch):
        x = dense(params["encoder"], batch["x"]) if encode else batch["x"]
        extra = [batch["edge_features"]] if edge_features else []
        for number, p in enumerate(params["layers"]):
            if number:
                x = jax.nn.relu(jax.nn.standardize(x))
            x = layer(p, x, *batch["edges"], *extra)
        return x

    return Model(apply, params, batch)


def segment_softmax(logits, ids, count):
    weights = jnp.exp(logits - jax.ops.segment_max(logits, ids, count)[ids])
    return weights / jax.ops.segment_sum(weights, ids, count)[ids]


def gcn(sizes):
    def layer(p, x, senders, receivers):
        degree = jnp.ones(len(x)).at[receivers].add(1)
        scale = jax.lax.rsqrt(degree)
        h = x @ p["w"]
        messages = h[senders] * (scale[senders] * scale[receivers])[:, None]
        return jax.ops.segment_sum(messages, receivers, len(x)) + h / degree[:, None] + p["b"]

    return network(layer, dense_params(sizes.features, sizes.features), sizes)


def gine(sizes):
    def layer(p, x, senders, receivers, edge_features):
        messages = jax.nn.relu(x[senders] + dense(p["edge"], edge_features))
        return mlp(p["mlp"], (1 + p["eps"]) * x + jax.ops.segment_sum(messages, receivers, len(x)))

    f = sizes.features
    params = {
        "edge": dense_params(EDGE_FEATURES, f),
        "eps": normal(scale=0.1),
        "mlp": mlp_params(f, f, f),
    }
    return network(layer, params, sizes, encode=True, edge_features=True)


def gatv2(sizes):
    def layer(p, x, senders, receivers):
        n = len(x)
        source = dense(p["source"], x).reshape(n, HEADS, -1)[senders]
        target = dense(p["target"], x).reshape(n, HEADS, -1)[receivers]
        logits = (jax.nn.leaky_relu(source + target, 0.2) * p["attention"]).sum(-1)
        weights = segment_softmax(logits, receivers, n)
        heads = jax.ops.segment_sum(source * weights[..., None], receivers, n)
        return dense(p["out"], heads.reshape(n, -1))

    f, d = sizes.features, head_size(sizes.features)
    params = {
        "source": dense_params(f, HEADS * d),
        "target": dense_params(f, HEADS * d),
        "attention": normal(HEADS, d, scale=d**-0.5),
        "out": dense_params(HEADS * d, f),
    }
    return network(layer, params, sizes)


def graph_transformer(sizes):
    def layer(p, x, senders, receivers):
        n = len(x)
        q, k, v = ((x @ p[name]).reshape(n, HEADS, -1) for name in "qkv")
        logits = jnp.einsum("ehd,ehd->eh", q[receivers], k[senders]) / q.shape[-1] ** 0.5
        weights = segment_softmax(logits, receivers, n)
        heads = jax.ops.segment_sum(weights[..., None] * v[senders], receivers, n)
        return x + dense(p["out"], heads.reshape(n, -1))

    f, width = sizes.features, HEADS * head_size(sizes.features)
    params = {name: weight(f, width) for name in "qkv"} | {"out": dense_params(width, f)}
    return network(layer, params, sizes)


def gated_convolution(sizes):
    def layer(p, x, senders, receivers):
        gates = jax.nn.sigmoid(dense(p["key"], x)[receivers] + dense(p["query"], x)[senders])
        return dense(p["skip"], x).at[receivers].add(gates * dense(p["value"], x)[senders])

    f = sizes.features
    params = {name: dense_params(f, f) for name in ("key", "query", "value", "skip")}
    return network(layer, params, sizes)


def aggregations(sizes):
    """The mean, deviation, minimum and maximum of the same messages."""

    def layer(p, x, senders, receivers):
        n = len(x)
        messages = dense(p["message"], x)[senders]
        degree = jax.ops.segment_sum(jnp.ones(len(receivers)), receivers, n)[:, None]
        mean = jax.ops.segment_sum(messages, receivers, n) / jnp.maximum(degree, 1)
        square = jax.ops.segment_sum(messages**2, receivers, n) / jnp.maximum(degree, 1)
        deviation = jnp.sqrt(jax.nn.relu(square - mean**2) + 1e-5)
        least = jnp.where(degree > 0, jax.ops.segment_min(messages, receivers, n), 0)
        most = jnp.where(degree > 0, jax.ops.segment_max(messages, receivers, n), 0)
        return dense(p["out"], jnp.concatenate([x, mean, deviation, least, most], -1))

    f = sizes.features
    return network(layer, {"message": dense_params(f, f), "out": dense_params(5 * f, f)}, sizes)


def edge_mlp(sizes):
    def layer(p, x, senders, receivers):
        messages = mlp(p, jnp.concatenate([x[senders], x[receivers]], -1))
        return x + jax.ops.segment_sum(messages, receivers, len(x))

    f = sizes.features
    return network(layer, mlp_params(2 * f, f, f), sizes, encode=True)


PROGRAMS = [
    Program(build.__name__, "Graphs", build)
    for build in (gcn, gine, gatv2, graph_transformer, gated_convolution, aggregations, edge_mlp)
]
