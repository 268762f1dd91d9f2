"""The Fused family: `gather_reduce` beside sparse products and embedding bags.

With raw ids, any sort or conversion is timed. With `Segments`, every contestant is given the edges
in order and their offsets.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.sparse
import torch

import jaxscatter as js
from benchmarks.harness import Case, Cases, tensor
from benchmarks.inputs import Inputs
from benchmarks.peers import contest


def _bags(sources: torch.Tensor, offsets: torch.Tensor, heads: int) -> Callable[..., Any]:
    """`embedding_bag` has one weight for each edge, so each head gets bags of its own."""
    if heads:
        each = torch.arange(heads, dtype=sources.dtype)[:, None]
        sources, offsets = (sources * heads + each).ravel(), (offsets + each * len(sources)).ravel()

    def run(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        rows, weights = (x.flatten(0, 1), w.T.flatten()) if heads else (x, w)
        bags = torch.nn.functional.embedding_bag(
            sources, rows, offsets, mode="sum", per_sample_weights=weights
        )
        return bags.view(heads, len(x), -1).transpose(0, 1).contiguous() if heads else bags

    return run


def _case(inputs: Inputs, sizes: tuple[int, ...], prepared: bool, backward: bool) -> Case:
    edges, *row, nodes = sizes
    x, w = inputs.values((nodes, *row)), inputs.values((edges, *row[:-1]))
    sources, ids = (
        inputs.random.integers(0, nodes, edges, np.int32),
        inputs.indices((edges,), nodes),
    )
    ids = np.sort(ids) if prepared else ids
    offsets = np.append(0, np.cumsum(np.bincount(ids, minlength=nodes))).astype(np.int32)
    s, i, o, heads = tensor(sources).long(), tensor(ids).long(), tensor(offsets), sum(row[:-1])

    def ours(x: Any, w: Any, sources: Any, ids: Any, segments: Any) -> jax.Array:
        return js.gather_reduce(x, sources, segments if prepared else ids, nodes, weights=w)

    def builtin(x: Any, w: Any, sources: Any, ids: Any, _: Any) -> jax.Array:
        return jax.ops.segment_sum(x[sources] * w[..., None], ids, nodes, prepared)

    def messages(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, s) * w[..., None]

    def sort_and_bag(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        order, counts = i.argsort(stable=True), i.bincount(minlength=nodes)
        return _bags(s[order], counts.cumsum(0) - counts, heads)(x, w.index_select(0, order))

    in_torch = {"index_add": lambda x, w: torch.zeros_like(x).index_add_(0, i, messages(x, w))}
    if prepared:
        in_torch["embedding_bag"] = _bags(s.int(), o[:-1], heads)
        in_torch["segment_reduce"] = lambda x, w: torch.segment_reduce(
            messages(x, w), "sum", offsets=o
        )
    else:
        in_torch["embedding_bag"] = sort_and_bag

    others = {}
    if not (heads or backward):
        shape, columns, pairs = (nodes, nodes), s.int(), torch.stack([i, s])
        if prepared:
            in_torch["sparse"] = lambda x, w: torch.sparse_csr_tensor(o, columns, w, shape) @ x
            others["scipy"] = lambda: scipy.sparse.csr_array((w, sources, offsets), shape) @ x
        else:
            in_torch["sparse"] = lambda x, w: torch.sparse_coo_tensor(pairs, w, shape) @ x
            others["scipy"] = lambda: scipy.sparse.coo_array((w, (ids, sources)), shape) @ x

    arguments = (x, w, sources, ids, js.Segments.from_offsets(offsets))
    traffic = (1 + backward) * (2 * x.nbytes + w.nbytes) + sources.nbytes + ids.nbytes
    cotangent = inputs.values(x.shape) if backward else None
    case = contest(ours, builtin, in_torch, arguments, traffic, cotangent, varied=2)
    case.contestants |= others
    return case


def fused(inputs: Inputs) -> Cases:
    for row, prepared, backward in itertools.product([(64,), (16,), (8, 8)], *[(False, True)] * 2):
        sizes = inputs.vary(1_000_000, *row, 100_000)
        where = f"{'x'.join(map(str, sizes[:-1]))} / {sizes[-1]}"
        where += ", Segments" if prepared else ", raw ids"
        build = partial(_case, inputs, sizes, prepared, backward)
        yield f"gather_reduce{'+backward' * backward} {where}", build
