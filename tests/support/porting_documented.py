"""What other frameworks' manuals say that their functions do, as plain loops under their names."""

import operator
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.support import torch_scatter_reference

_COMBINE = {
    "update": lambda _, new: new,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": np.minimum,
    "max": np.maximum,
}
_LARGEST = np.finfo(np.float32).max


def _scatter_elements(data, indices, updates, axis=0, reduction="update"):
    result = data.copy()
    for place in np.ndindex(indices.shape):
        target = (*place[:axis], indices[place], *place[axis + 1 :])
        result[target] = _COMBINE[reduction](result[target], updates[place])
    return result


def _scatter_nd(data, indices, updates, reduction="update"):
    result = data.copy()
    for place in np.ndindex(indices.shape[:-1]):
        target = tuple(indices[place])
        result[target] = _COMBINE[reduction](result[target], updates[place])
    return result


def _gather_nd(data, indices, batch_dims=0):
    if indices.ndim == 1:
        return data[tuple(indices)]
    if batch_dims:
        return np.stack([_gather_nd(*xs, batch_dims - 1) for xs in zip(data, indices, strict=True)])
    return np.stack([_gather_nd(data, each) for each in indices])


def _segments(reduce, empty):
    def run(data, ids, count, constant=empty):
        groups = (data[ids == segment] for segment in range(count))
        return np.stack(
            [reduce(x, 0) if len(x) else np.full(x.shape[1:], constant) for x in groups]
        )

    return run


def _within_segments(function):
    def run(data, ids, _):
        result = np.empty_like(data)
        for segment in set(ids):
            result[ids == segment] = function(data[ids == segment])
        return result

    return run


def _paddle_scatter(x, index, updates, overwrite=True):
    start = x if overwrite else _scatter_nd(x, index[:, None], 0 * updates)
    return _scatter_nd(start, index[:, None], updates, "update" if overwrite else "add")


_softmax = _within_segments(lambda x: np.exp(x) / np.exp(x).sum(0))

LIBRARIES = {
    "torch_scatter": torch_scatter_reference,
    "jraph": SimpleNamespace(
        segment_sum=_segments(np.sum, 0),
        segment_mean=_segments(np.mean, 0),
        segment_variance=_segments(np.var, 0),
        segment_min=_segments(np.min, np.inf),
        segment_max=_segments(np.max, -np.inf),
        segment_min_or_constant=_segments(np.min, 0),
        segment_max_or_constant=_segments(np.max, 0),
        segment_softmax=_softmax,
        partition_softmax=lambda x, sizes, _: _softmax(x, np.arange(len(sizes)).repeat(sizes), _),
        segment_normalize=_within_segments(lambda x: (x - x.mean(0)) / x.std(0).clip(1e-4)),
    ),
    "tf": SimpleNamespace(
        scatter_nd=lambda t, u, shape: _scatter_nd(np.zeros(shape), t, u, "add"),
        gather_nd=_gather_nd,
        **{f"tensor_scatter_nd_{name}": partial(_scatter_nd, reduction=name) for name in _COMBINE},
        math=SimpleNamespace(
            unsorted_segment_sum=_segments(np.sum, 0),
            unsorted_segment_prod=_segments(np.prod, 1),
            unsorted_segment_mean=_segments(np.mean, 0),
            unsorted_segment_min=_segments(np.min, _LARGEST),
            unsorted_segment_max=_segments(np.max, -_LARGEST),
            unsorted_segment_sqrt_n=_segments(lambda x, axis: x.sum(axis) / len(x) ** 0.5, 0),
        ),
    ),
    "relay": SimpleNamespace(
        scatter=_scatter_elements, scatter_add=partial(_scatter_elements, reduction="add")
    ),
    "topi": SimpleNamespace(
        scatter_elements=_scatter_elements,
        scatter_nd=lambda x, c, u, mode: _scatter_nd(x, np.moveaxis(c, 0, -1), u, mode),
        gather_nd=lambda x, c: _gather_nd(x, np.moveaxis(c, 0, -1)),
    ),
    "relax": SimpleNamespace(
        op=SimpleNamespace(
            scatter_elements=_scatter_elements, scatter_nd=_scatter_nd, gather_nd=_gather_nd
        )
    ),
    "paddle": SimpleNamespace(
        scatter=_paddle_scatter, scatter_nd_add=partial(_scatter_nd, reduction="add")
    ),
    "net": SimpleNamespace(Scatter=lambda inputs, _, axis=1: _scatter_elements(*inputs, axis)),
}
