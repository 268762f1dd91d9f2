"""Element-wise work that moves from the edges to the tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._accelerate.fusion import PLANS
from jaxscatter._jaxprs import aval_of
from tests.support.accelerated import BUDGET, assert_agree

NODES, EDGES, WIDTH = 23, 1301, 5
READS = {
    "clamped": lambda x, ids: x[ids],
    "filled": lambda x, ids: x.at[ids].get(mode="fill", fill_value=2),
    "wrapped": lambda x, ids: js.gather_slices(x, ids, mode="wrap"),
    "in lanes": lambda x, ids: x.T.at[:, ids].get(mode="fill", fill_value=-3).T,
}


def arguments():
    random = np.random.default_rng(0)
    x, y = random.uniform(-1, 1, (2, NODES, WIDTH)).astype("f4")
    return x, y, *random.integers(-NODES - 3, NODES + 3, (2, EDGES), "i4")


def run_beside_jit(function, *given):
    """The names of the operations that still have every edge, once the results have agreed."""
    with PLANS.recorded() as plans:
        actual = js.accelerate(function, budget=BUDGET)(*given)
    assert_agree(actual, jax.jit(function)(*given))
    steps = (x for plan in plans for x in plan.jaxpr.eqns)
    return [x.primitive.name for x in steps if aval_of(x.outvars[0]).size >= EDGES * WIDTH]


@pytest.mark.parametrize("read", READS)
def test_a_costly_function_of_two_tables(read):
    def function(x, y, senders, receivers):
        rows = jnp.tanh(READS[read](x, senders) * READS[read](y, senders) + x[:1]) / 3
        return jax.ops.segment_sum(rows, receivers, NODES)

    left = run_beside_jit(function, *arguments())
    assert ("tanh" in left) == (read == "in lanes")  # there, a transpose comes between


def test_outer_lanes():
    def function(x, _, senders, receivers):
        rows = jnp.exp(x.T.at[:, senders].get(mode="fill", fill_value=-3) * x.T[:, :1])
        return jnp.zeros((WIDTH, NODES)).at[:, receivers].add(rows)

    assert "exp" not in run_beside_jit(function, *arguments())


def test_a_shared_operand_may_widen_the_rows():
    def function(x, y, senders, receivers):
        rows = jnp.tanh(jnp.exp(x[:, :1][senders]) * y[:1])
        return jax.ops.segment_sum(rows, receivers, NODES)

    assert "tanh" in run_beside_jit(function, *arguments())


def test_a_row_that_no_edge_reads_may_hold_nan():
    x, _, senders, receivers = arguments()
    x[0], senders = np.nan, senders % (NODES - 1) + 1

    def loss(scale, x):
        return (jax.ops.segment_sum(jnp.exp(x[senders] * scale), receivers, NODES) ** 2).sum()

    assert "exp" not in run_beside_jit(jax.grad(loss, (0, 1)), np.float32(0.5), x)


def test_the_gradient_of_a_maximum_divides_on_the_table():
    def loss(x, _, senders, receivers):
        return jnp.maximum(jax.ops.segment_max(x[senders], receivers, NODES), -1).sum()

    assert "div" not in run_beside_jit(jax.grad(loss), *arguments())


@pytest.mark.parametrize(
    "rows",
    [lambda x, y, i, j: jnp.tanh(x[i] + y[j]), lambda x, y, i, j: jnp.maximum(x[i], 0) + y[j]],
    ids=["two indices", "cheap"],
)
def test_what_would_not_gain_stays(rows):
    def function(x, y, i, j):
        return jax.ops.segment_sum(rows(x, y, i, j), j, NODES)

    assert {"tanh", "max"} & {*run_beside_jit(function, *arguments())}


def test_a_bad_index_of_ours_is_still_found():
    x, _, senders, receivers = arguments()

    @js.accelerate(budget=BUDGET)
    def function(x, senders):
        return jax.ops.segment_sum(jnp.tanh(js.gather_slices(x, senders)), receivers, NODES)

    if jax.default_backend() == "cpu":
        with pytest.raises(jax.errors.JaxRuntimeError, match="gather_slices"):
            function(x, senders).block_until_ready()
    else:
        assert np.isnan(function(x, senders)).any()
