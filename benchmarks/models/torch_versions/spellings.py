"""PyTorch's ways to gather and sum rows. Which is fastest depends on the sizes and the threads."""

import torch
import torch.nn.functional as F


def spread(ids, rows):
    """One index for each element of `rows`, as a view: PyTorch has faster kernels for those."""
    return ids.view(-1, *[1] * (rows.dim() - 1)).expand(-1, *rows.shape[1:])


def _grouped(senders, receivers, weights, count, is_sorted):
    """The senders and weights in order of their receivers, and the `count + 1` offsets."""
    if not is_sorted:
        receivers, order = receivers.sort(stable=True)
        senders, weights = senders.index_select(0, order), weights.index_select(0, order)
    return senders, weights, torch.searchsorted(receivers, torch.arange(count + 1))


class IndexAdd:
    def take(self, x, ids):
        return x.index_select(0, ids)

    def sum(self, rows, ids, count):
        return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, ids, rows)

    def matrix(self, senders, receivers, weights, count, is_sorted=False):
        """A function that sums the senders' weighted rows. `weights` may have an axis of heads."""

        def product(x):
            scales = weights[..., None] if x.dim() > 1 else weights
            return self.sum(self.take(x, senders) * scales, receivers, count)

        return product


class ScatterAdd(IndexAdd):
    def take(self, x, ids):
        """`gather` is only there for its gradient, which is a `scatter_add`."""
        return x.gather(0, spread(ids, x)) if x.requires_grad else x.index_select(0, ids)

    def sum(self, rows, ids, count):
        return rows.new_zeros(count, *rows.shape[1:]).scatter_add_(0, spread(ids, rows), rows)


class Bags(ScatterAdd):
    def matrix(self, senders, receivers, weights, count, is_sorted=False):
        ids, weights, offsets = _grouped(senders, receivers, weights, count, is_sorted)
        starts, heads = offsets[:-1], weights[0].numel()
        if heads > 1:  # an id has only one weight, so each head gets bags of its own
            each = torch.arange(heads)[:, None]
            ids, starts = (ids * heads + each).ravel(), (starts + each * len(ids)).ravel()
            weights = weights.T.flatten()

        def product(x):
            table = x.view(len(x) * heads, -1)
            bags = F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=weights)
            return bags.view(heads, count, -1).transpose(0, 1).reshape(count, *x.shape[1:])

        return product


class Csr(Bags):
    def matrix(self, senders, receivers, weights, count, is_sorted=False):
        if weights.requires_grad:  # a sparse product's gradient in its matrix would be dense
            return super().matrix(senders, receivers, weights, count, is_sorted)
        columns, weights, offsets = _grouped(senders, receivers, weights, count, is_sorted)
        shape = count, count
        matrix = torch.sparse_csr_tensor(offsets, columns, weights, shape, check_invariants=False)
        return lambda x: matrix @ x


class SparseGradient(IndexAdd):
    def take(self, x, ids):
        return F.embedding(ids, x, sparse=True)


SPELLINGS = {
    "index_add": IndexAdd(),
    "scatter_add": ScatterAdd(),
    "bags": Bags(),
    "csr": Csr(),
    "sparse_gradient": SparseGradient(),
}
USUAL = "index_add", "scatter_add"
