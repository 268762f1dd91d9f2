"""What jraph's network and the `BCOO` product compute, in plain PyTorch."""

import torch

from benchmarks.models.torch_versions.graphs import network
from benchmarks.models.torch_versions.layers import dense, mlp
from benchmarks.models.torch_versions.spellings import USUAL
from benchmarks.models.torch_versions.version import Version


def jraph_layer(ops, p, x, senders, receivers, edge_features):
    joined = torch.cat([edge_features, ops.take(x, senders), ops.take(x, receivers)], -1)
    received = ops.sum(mlp(p["edge"], joined), receivers, len(x))
    return mlp(p["node"], torch.cat([x, received], -1))


def sparse_product(ops, params, batch):
    x, (rows, columns) = batch["x"], batch["coordinates"].T.contiguous()
    product = ops.matrix(columns, rows, params["entries"], len(x))
    for p in params["layers"]:
        x = product(dense(p, x)).relu()
    return x


VERSIONS = {
    "jraph": network(jraph_layer),
    "sparse": Version(sparse_product, spellings=(*USUAL, "bags", "csr")),
}
