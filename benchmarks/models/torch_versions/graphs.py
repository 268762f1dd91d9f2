"""Message-passing networks."""

import torch
import torch.nn.functional as F

from benchmarks.models.layers import HEADS
from benchmarks.models.torch_versions.layers import degrees, dense, extreme, mlp
from benchmarks.models.torch_versions.spellings import USUAL
from benchmarks.models.torch_versions.version import Version


def network(layer, spellings=USUAL):
    def apply(ops, params, batch):
        x = dense(params["encoder"], batch["x"]) if "encoder" in params else batch["x"]
        extra = [batch["edge_features"]] if "edge_features" in batch else []
        for number, p in enumerate(params["layers"]):
            if number:
                x = F.layer_norm(x, x.shape[1:]).relu_()
            x = layer(ops, p, x, *batch["edges"], *extra)
        return x

    return Version(apply, spellings=spellings)


def segment_softmax(ops, logits, ids, count):
    weights = (logits - ops.take(extreme(logits.detach(), ids, count, "amax"), ids)).exp_()
    return weights / ops.take(ops.sum(weights, ids, count), ids)


def gcn(ops, p, x, senders, receivers):
    degree = degrees(receivers, len(x)) + 1
    scale = degree.rsqrt()
    weights = ops.take(scale, senders) * ops.take(scale, receivers)
    h = x @ p["w"]
    summed = ops.matrix(senders, receivers, weights, len(x))(h)
    return summed.addcdiv(h, degree[:, None]).add_(p["b"])


def gine(ops, p, x, senders, receivers, edge_features):
    messages = dense(p["edge"], edge_features).add_(ops.take(x, senders)).relu_()
    return mlp(p["mlp"], ops.sum(messages, receivers, len(x)).addcmul_(1 + p["eps"], x))


def gatv2(ops, p, x, senders, receivers):
    n = len(x)
    source = ops.take(dense(p["source"], x), senders)
    joined = F.leaky_relu_(ops.take(dense(p["target"], x), receivers).add_(source), 0.2)
    logits = (joined.unflatten(1, (HEADS, -1)) * p["attention"]).sum(-1)
    weights = segment_softmax(ops, logits, receivers, n)
    messages = source.unflatten(1, (HEADS, -1)) * weights[..., None]
    return dense(p["out"], ops.sum(messages.flatten(1), receivers, n))


def graph_transformer(ops, p, x, senders, receivers):
    n = len(x)
    q, k, v = ((x @ p[name]).view(n, HEADS, -1) for name in "qkv")
    logits = (ops.take(q, receivers) * ops.take(k, senders)).sum(-1) / q.shape[-1] ** 0.5
    weights = segment_softmax(ops, logits, receivers, n)
    heads = ops.matrix(senders, receivers, weights, n)(v)
    return x + dense(p["out"], heads.flatten(1))


def gated_convolution(ops, p, x, senders, receivers):
    key, query, value, skip = (dense(p[name], x) for name in ("key", "query", "value", "skip"))
    gates = ops.take(key, receivers).add_(ops.take(query, senders)).sigmoid_()
    return skip + ops.sum(gates * ops.take(value, senders), receivers, len(x))


def aggregations(ops, p, x, senders, receivers):
    n = len(x)
    messages = ops.take(dense(p["message"], x), senders)
    degree = degrees(receivers, n).clamp_(min=1)[:, None]
    mean = ops.sum(messages, receivers, n) / degree
    square = ops.sum(messages.square(), receivers, n) / degree
    deviation = (F.relu(square - mean.square()) + 1e-5).sqrt()
    least, most = (extreme(messages, receivers, n, kind) for kind in ("amin", "amax"))
    return dense(p["out"], torch.cat([x, mean, deviation, least, most], -1))


def edge_mlp(ops, p, x, senders, receivers):
    # One gather of both ends saves a concatenation.
    ends = ops.take(x, torch.stack([senders, receivers], 1).ravel()).view(len(senders), -1)
    return x + ops.sum(mlp(p, ends), receivers, len(x))


VERSIONS = {
    "gcn": network(gcn, (*USUAL, "bags", "csr")),
    "gine": network(gine),
    "gatv2": network(gatv2),
    "graph_transformer": network(graph_transformer, (*USUAL, "bags")),
    "gated_convolution": network(gated_convolution),
    "aggregations": network(aggregations),
    "edge_mlp": network(edge_mlp),
}
