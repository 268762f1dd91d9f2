"""Matrix products that move from the edges to the tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._accelerate.fusion import PLANS
from jaxscatter._jaxprs import aval_of
from tests.support.accelerated import BUDGET, assert_agree

pytestmark = pytest.mark.sample(2)

NODES, EDGES, WIDTH = 23, 301, 18
READS = {
    "clamped": lambda x, ids: x[ids],
    "filled": lambda x, ids: x.at[ids].get(mode="fill", fill_value=2),
    "ours": lambda x, ids: js.gather_slices(x, ids, mode="drop"),
}


def arguments(shape=(EDGES,), low=-NODES - 3, high=NODES + 3):
    random = np.random.default_rng(0)
    shapes = (NODES, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, WIDTH), (1, WIDTH)
    floats = [random.uniform(-1, 1, x).astype("f4") for x in shapes]
    return floats, *random.integers(low, high, (2, *shape), "i4")


def layer(read, floats, senders, receivers):
    x, first, second, bias = floats
    hidden = jnp.tanh(jnp.concatenate([read(x, senders), read(x, receivers)], -1) @ first)
    messages = hidden @ second + bias.reshape((1,) * senders.ndim + (-1,))
    return (x.at[receivers].add(messages, mode="drop") ** 2).sum()


def run(function, *given):
    """Its results under `accelerate` and `jit`, and how many products still have every edge."""
    with PLANS.recorded() as plans:
        actual = js.accelerate(function, budget=BUDGET)(*given)
    products = [x for plan in plans for x in plan.jaxpr.eqns if x.primitive.name == "dot_general"]
    left = sum(any(aval_of(x).size >= EDGES * WIDTH for x in step.invars) for step in products)
    return actual, jax.jit(function)(*given), left


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("shape", [(EDGES,), (43, 7)])
def test_no_product_is_left_on_the_edges(read, shape):
    step = jax.value_and_grad(lambda *given: layer(READS[read], *given))
    actual, expected, left = run(step, *arguments(shape))
    assert_agree(actual, expected)
    assert left == 0


def test_a_row_that_no_edge_reads_may_hold_nan():
    (x, _, matrix, _), senders, receivers = arguments(low=1, high=NODES - 1)
    x[[0, -1]] = np.nan

    def loss(matrix, x):
        return jax.ops.segment_sum(jnp.tanh(x[senders] @ matrix), receivers, NODES).sum()

    actual, expected, left = run(jax.value_and_grad(loss, (0, 1)), matrix, x)
    assert_agree(actual, expected)
    assert left == 0


@pytest.mark.parametrize("read", READS)
def test_an_infinite_weight_reaches_only_what_it_would(read):
    (x, _, matrix, _), senders, receivers = arguments()
    matrix[0, 0], receivers = np.inf, receivers % (NODES - 5)

    def function(x, matrix):
        rows = READS[read](x, senders)
        return [
            jax.ops.segment_sum(f(rows), receivers, NODES)
            for f in (lambda r: jnp.sin(r @ matrix), lambda r: jnp.cos(r) @ matrix)
        ]

    actual, expected, left = run(function, x, matrix)
    # Whether infinities of both signs meet depends on the order of the sum.
    np.testing.assert_allclose(
        *(np.nan_to_num(x, nan=9, posinf=9, neginf=9) for x in (actual, expected)), 1e-3, 1e-4
    )
    assert left == 0


@pytest.mark.cpu
def test_a_bad_index_still_raises():
    (x, _, matrix, _), senders, _ = arguments(low=0, high=NODES)
    fused = js.accelerate(
        lambda x, ids: jnp.sin(js.gather_slices(x, ids) @ matrix).sum(0), budget=BUDGET
    )
    assert_agree(fused(x, senders), np.sin(x[senders] @ matrix).sum(0))
    with pytest.raises(Exception, match="77"):
        jax.block_until_ready(fused(x, np.append(senders[1:], np.int32(77))))


def test_a_hot_position_costs_a_matrix_no_accuracy():
    x, ids = np.ones((2000, 16), "f4"), np.zeros(1 << 20, "i4")

    def gradient(x, ids, scale):
        return x[ids].T @ jnp.sqrt(x[ids + 1] * scale)

    actual = js.accelerate(gradient)(x, ids, np.float32(0.01))
    np.testing.assert_allclose(actual, 0.1 * len(ids), 1e-5)


def test_narrow_floats_keep_their_products():
    floats, *ids = arguments()
    floats = [x.astype(jnp.bfloat16) for x in floats]
    assert run(lambda *given: layer(READS["clamped"], *given), floats, *ids)[2] == 2
