"""What a stage is given, and what it keeps for later ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._accelerate import tall_products
from jaxscatter._accelerate.fusion import PLANS
from jaxscatter._lowering.backends import tiled
from tests.support.accelerated import BUDGET, assert_agree

NODES, EDGES = 37, 1100


def plan_of(function, *arguments):
    """Once its results have agreed with those of `jit`."""
    with PLANS.recorded() as plans:
        actual = js.accelerate(function, budget=BUDGET)(*arguments)
    assert_agree(actual, jax.jit(function)(*arguments))
    (plan,) = plans
    return plan


def graph(*row):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (NODES, *row)).astype("f4")
    return x, *random.integers(0, NODES, (2, EDGES), "i4")


@pytest.mark.parametrize(
    ("heads", "width", "kept"), [(2, 16, 2), (8, 4, 0), (1, 16, 0), (17, 8, 0)]
)
def test_attention_keeps_its_logits_and_their_cotangent_if_those_are_short(heads, width, kept):
    def loss(x, senders, receivers):
        logits = (x[senders] * x[receivers]).sum(-1)
        peaks = jax.ops.segment_max(jax.lax.stop_gradient(logits), receivers, NODES)
        weights = jnp.exp(logits - peaks[receivers])
        weights /= jax.ops.segment_sum(weights, receivers, NODES)[receivers]
        return (jax.ops.segment_sum(weights[..., None] * x[senders], receivers, NODES) ** 2).sum()

    plan = plan_of(jax.grad(loss), *graph(heads, width))
    assert [x.aval.shape for x in plan.schedule.summaries] == [(EDGES, heads)] * kept


def test_a_divisor_is_a_constant_of_the_body():
    def function(x, senders, receivers):
        return jax.ops.segment_sum(x[(senders - receivers) % 7], receivers // 3, NODES)

    (stage,) = plan_of(function, *graph(3)).fused.values()
    assert all(x.size > 1 for x in stage.avals)


def test_a_float_constant_has_one_value():
    def function(x, senders, receivers):
        cap = jnp.log10(1e5)
        capped = jnp.minimum(9 * x, cap)
        rows = jnp.where(capped[senders] >= cap, capped[receivers], 0)
        return jax.ops.segment_sum(rows * jnp.ceil(cap), receivers, NODES)

    assert plan_of(function, *graph(16)).fused


@pytest.mark.cpu
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_dense_layers_gradient_gets_a_loop(batch, monkeypatch):
    monkeypatch.setattr(tall_products, "OLD_XLA", False)
    count, random = tall_products.FEWEST_ROWS + 5, np.random.default_rng(1)
    features = random.uniform(-1, 1, (*batch, count, 19)).astype("f4")
    matrix = random.uniform(-1, 1, (*batch, 19, 17)).astype("f4")

    def loss(matrix, features, x, senders, receivers):
        rows = jax.ops.segment_sum(x[senders] * x[receivers], receivers, NODES)
        return jnp.sin(features @ matrix + rows.mean()).sum()

    with tiled.OUTCOMES.recorded() as outcomes:
        plan_of(jax.grad(loss), matrix, features, *graph(17))
    assert (count, count) in [(edges, block) for (_, edges), block in outcomes]
