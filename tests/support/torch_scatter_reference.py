"""torch_scatter's behaviour as plain loops. The tests also check it against the real library."""

import math
from functools import partial

import numpy as np


def _slots(src, index, dim, size):
    """Each slot's place in the result, and the places of its entries in `src`."""
    dim %= src.ndim
    index = index.reshape((1,) * dim + index.shape) if index.ndim == 1 else index
    index = np.broadcast_to(index.reshape(index.shape + (1,) * (src.ndim - index.ndim)), src.shape)
    size = index.max(initial=-1) + 1 if size is None else size
    shape = (*src.shape[:dim], size, *src.shape[dim + 1 :])
    slots = {slot: [] for slot in np.ndindex(shape)}
    for place in np.ndindex(src.shape):
        slots.get((*place[:dim], index[place], *place[dim + 1 :]), []).append(place)
    return shape, slots


def _each_slot(function, src, index, dim=-1, out=None, dim_size=None, dtype=None):
    """`function` takes a slot's values, its value in `out` as a list, and the values' positions."""
    shape, slots = _slots(src, index, dim, dim_size if out is None else out.shape[dim])
    result = np.empty(shape, dtype or src.dtype)
    for slot, places in slots.items():
        old = [] if out is None else [out[slot].item()]
        result[slot] = function([src[p].item() for p in places], old, [p[dim] for p in places])
    return result


_REDUCE = {
    "sum": lambda xs, old, _: sum(old + xs),
    "mul": lambda xs, old, _: math.prod(old + xs),
    "mean": lambda xs, old, _: sum(old + xs) / max(len(xs), 1),  # a cast to integers truncates
    "min": lambda xs, old, _: min(old + xs, default=0),
    "max": lambda xs, old, _: max(old + xs, default=0),
}


def scatter(src, index, dim=-1, out=None, dim_size=None, reduce="sum"):
    function = _REDUCE[reduce.replace("add", "sum")]
    if reduce == "mean" and src.dtype.kind == "i":
        return _each_slot(lambda *slot: math.floor(function(*slot)), src, index, dim, out, dim_size)
    return _each_slot(function, src, index, dim, out, dim_size)


scatter_sum = scatter_add = scatter
scatter_mul, scatter_mean = partial(scatter, reduce="mul"), partial(scatter, reduce="mean")


def _extreme(reduce, src, index, dim=-1, out=None, dim_size=None):
    def winner(xs, old, positions):
        best = _REDUCE[reduce](xs, old, positions)
        return positions[xs.index(best)] if xs and best not in old else src.shape[dim]

    arguments = (src, index, dim, out, dim_size)
    return scatter(*arguments, reduce), _each_slot(winner, *arguments, np.int64)


scatter_min, scatter_max = partial(_extreme, "min"), partial(_extreme, "max")


def scatter_std(src, index, dim=-1, out=None, dim_size=None, unbiased=True):
    def deviation(xs, old, _):
        squares = [(x - np.mean(xs)) ** 2 for x in xs]
        return math.sqrt(sum(old + squares) / max(len(xs) - unbiased, 1))

    return _each_slot(deviation, src, index, dim, out, dim_size)


def scatter_logsumexp(src, index, dim=-1, out=None, dim_size=None):
    def total(xs, old, _):
        return np.logaddexp.reduce(old + xs) if old + xs else 0

    return _each_slot(total, src, index, dim, out, dim_size)


def scatter_log_softmax(src, index, dim=-1, eps=None, dim_size=None):
    result = src.copy()
    for places in _slots(src, index, dim, dim_size)[1].values():
        for place in places:
            result[place] -= np.logaddexp.reduce([src[p] for p in places])
    return result


def scatter_softmax(src, index, dim=-1, dim_size=None):
    return np.exp(scatter_log_softmax(src, index, dim, None, dim_size))


def segment_coo(src, index, out=None, dim_size=None, reduce="sum"):
    return _each_slot(_REDUCE[reduce], src, index, index.ndim - 1, out, dim_size)


def _ids(indptr, total):
    return (indptr[..., None, :] <= np.arange(total)[:, None]).sum(-1) - 1


def segment_csr(src, indptr, out=None, reduce="sum"):
    ids = _ids(indptr, src.shape[indptr.ndim - 1])
    return segment_coo(src, ids, None, indptr.shape[-1] - 1, reduce)


segment_sum_coo = segment_add_coo = segment_coo
segment_sum_csr = segment_add_csr = segment_csr
segment_mean_coo = partial(segment_coo, reduce="mean")
segment_mean_csr = partial(segment_csr, reduce="mean")


def _extreme_coo(reduce, src, index, out=None, dim_size=None):
    return _extreme(reduce, src, index, index.ndim - 1, out, dim_size)


def _extreme_csr(reduce, src, indptr, out=None):
    ids = _ids(indptr, src.shape[indptr.ndim - 1])
    return _extreme_coo(reduce, src, ids, None, indptr.shape[-1] - 1)


segment_min_coo, segment_max_coo = partial(_extreme_coo, "min"), partial(_extreme_coo, "max")
segment_min_csr, segment_max_csr = partial(_extreme_csr, "min"), partial(_extreme_csr, "max")


def broadcast(src, other, dim):
    result = np.empty(other.shape, src.dtype)
    for place in np.ndindex(other.shape):
        own = (place[dim],) if src.ndim == 1 else place[: src.ndim]
        result[place] = src[tuple(i % n for i, n in zip(own, src.shape, strict=True))]
    return result


def _gather(src, index, out):
    dim = index.ndim - 1
    if out is None:
        out = np.zeros((*src.shape[:dim], index.shape[-1], *src.shape[dim + 1 :]), src.dtype)
    result = out.copy()
    for slot, places in _slots(out, index, dim, src.shape[dim])[1].items():
        for place in places:
            result[place] = src[slot]
    return result


def gather_coo(src, index, out=None):
    return _gather(src, index, out)


def gather_csr(src, indptr, out=None):
    total = indptr.max() if out is None else out.shape[indptr.ndim - 1]
    return _gather(src, _ids(indptr, total), out)
