"""Language models and recommenders."""

import math

import torch
import torch.nn.functional as F

from benchmarks.models.layers import HEADS
from benchmarks.models.torch_versions.layers import mlp
from benchmarks.models.torch_versions.spellings import USUAL
from benchmarks.models.torch_versions.version import Version


def logistic_loss(logits, batch):
    return F.binary_cross_entropy_with_logits(logits, batch["labels"].float())


def embedding_bags(ops, params, batch):
    ids, bags, weights = batch["ids"], batch["bags"], batch["weights"]
    pooled = ops.matrix(ids, bags, weights, len(batch["labels"]), is_sorted=True)(params["table"])
    return mlp(params["head"], pooled)[:, 0]


def experts(ops, params, batch):
    x, choices = batch["x"], batch["choices"]
    (tokens, chosen), count = choices.shape, len(params["up"])
    capacity = math.ceil(1.25 * tokens * chosen / count)
    gates = (x @ params["router"]).gather(1, choices).softmax(-1)
    expert = choices.ravel()
    arrivals = (expert == torch.arange(count)[:, None]).cumsum(1, dtype=torch.int32)
    slot = arrivals.gather(0, expert[None])[0] - 1
    place, kept = expert * capacity + slot, slot < capacity

    # Each slot fetches its token, so rows move only once. An unused slot's output has no weight.
    owners = choices.new_zeros(count * capacity + 1)
    owners.scatter_(0, place.where(kept, count * capacity), torch.arange(len(expert)) // chosen)
    buffers = ops.take(x, owners[:-1]).view(count, capacity, -1)
    outputs = F.gelu(buffers @ params["up"], approximate="tanh") @ params["down"]
    returned = ops.take(outputs.flatten(0, 1), place * kept).view(tokens, chosen, -1)
    return x + (returned * (gates * kept.view_as(gates))[..., None]).sum(1)


def paged_cache(ops, params, batch):
    table, keys, values = batch["page_table"], batch["keys"].clone(), batch["values"].clone()
    sequences, (_, page_size, _, d) = len(table), keys.shape
    places, outputs = torch.arange(table.shape[1] * page_size), []

    def past(cache):
        return ops.take(cache, table.ravel()).view(sequences, -1, HEADS, d).transpose(1, 2)

    for step, x in enumerate(batch["x"]):
        q, k, v = ((x @ params[name]).view(sequences, HEADS, d) for name in "qkv")
        position = batch["lengths"][:, None] + step
        slot = table.gather(1, position // page_size)[:, 0], position[:, 0] % page_size
        keys[slot], values[slot] = k, v
        visible = (places <= position)[:, None, None]
        heads = F.scaled_dot_product_attention(q[:, :, None], past(keys), past(values), visible)
        outputs.append(heads.flatten(1) @ params["out"])
    return torch.stack(outputs), keys, values


def paged_cache_loss(output, batch):
    return F.mse_loss(output[0], batch["target"])


def cast_table(ops, table, batch):
    """Casts the rows and not the table, as PyTorch's mixed precision does."""
    return ops.take(table, batch["ids"]).bfloat16()


def cast_table_loss(rows, batch):
    return logistic_loss((rows.float() * batch["context"]).sum(-1), batch)


VERSIONS = {
    "embedding_bags": Version(embedding_bags, logistic_loss, (*USUAL, "bags")),
    "experts": Version(experts),
    # `gather` would save the cache for its gradient, and so forbid the writes in place.
    "paged_cache": Version(paged_cache, paged_cache_loss, ("index_add",)),
    "cast_table": Version(cast_table, cast_table_loss, (*USUAL, "sparse_gradient")),
}
