"""Pieces that several models share."""

import torch
import torch.nn.functional as F

from benchmarks.models.torch_versions.spellings import spread


def dense(params, x):
    return torch.addmm(params["b"], x, params["w"])


def mlp(params, x, activation=F.relu_):
    for layer in params[:-1]:
        x = activation(dense(layer, x))
    return dense(params[-1], x)


def degrees(ids, count):
    return torch.zeros(count).index_add_(0, ids, torch.ones(len(ids)))


def extreme(rows, ids, count, kind):
    """An empty segment gives 0."""
    zeros = rows.new_zeros(count, *rows.shape[1:])
    return zeros.scatter_reduce_(0, spread(ids, rows), rows, kind, include_self=False)
