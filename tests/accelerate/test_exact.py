"""Rows that are computed again may be rounded differently. No gradient may depend on their bits."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._lowering.backends import blocks
from tests.support.accelerated import BUDGET, assert_agree

pytestmark = pytest.mark.sample(4)
NODES, EDGES, WIDTH = 150, 301, 8


@pytest.fixture(autouse=True)
def each_stage_rounds_differently(monkeypatch):
    """XLA does so only now and then."""
    stages, run, tanh = itertools.count(1), blocks.run, jax.lax.tanh_p.bind

    def nudged(*arguments):
        factor = np.float32(1 + next(stages) * 2.0**-22)
        with monkeypatch.context() as patch:
            patch.setattr(jax.lax.tanh_p, "bind", lambda x, **params: tanh(x * factor, **params))
            return run(*arguments)

    monkeypatch.setattr(blocks, "run", nudged)


@jax.custom_vjp
def largest(rows):
    return rows.max(0)


largest.defvjp(
    lambda rows: (rows.max(0), (rows, rows.max(0))),
    lambda saved, g: (jnp.where(saved[0] == saved[1][None], g[None], 0),),
)

REDUCTIONS = {
    "jax.ops.segment_max": lambda rows, ids: jax.ops.segment_max(rows, ids, NODES).clip(-9),
    "js.segment_min": lambda rows, ids: js.segment_min(rows, ids, NODES, fill_value=0),
    "js.segment_std": lambda rows, ids: js.segment_std(rows, ids, NODES),
    "over all edges": lambda rows, _: rows.max(0),
    "a custom rule": lambda rows, _: largest(rows),
    "within stored rows": lambda rows, _: jnp.cumsum(rows.max(1)),
    "by hand": lambda rows, ids: jnp.where(
        rows >= jax.ops.segment_max(rows, ids, NODES)[ids], rows, 0
    ).sum(0),
}


def test_rows_that_are_returned_beside_their_maximum():
    def function(x, ids):
        rows = jnp.tanh(jnp.sin(jnp.cos(x[ids])))
        return rows, jax.ops.segment_max(rows, ids, NODES)

    arguments = jnp.ones((NODES, WIDTH)), jnp.arange(EDGES) % NODES
    assert "an extreme or a variance" in " ".join(
        repr(js.explain(js.accelerate(function, budget=BUDGET), *arguments)).split()
    )


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_gradients(name, where):
    def function(x, weights, senders, receivers):
        rows = jnp.tanh(jnp.sin(x[senders]) * jnp.cos(weights))
        return REDUCTIONS[name](rows, receivers)

    def gradient(f):
        return jax.grad(lambda *xs: jnp.sin(f(*xs) / 50).sum(), (0, 1))

    random = np.random.default_rng(0)
    floats = (random.standard_normal((n, WIDTH), "f4") for n in (NODES, EDGES))
    arguments = *floats, *random.integers(0, NODES, (2, EDGES), "i4")
    accelerate = partial(js.accelerate, budget=BUDGET)
    ours = accelerate(gradient(function)) if where == "inside" else gradient(accelerate(function))
    assert_agree(ours(*arguments), jax.jit(gradient(function))(*arguments), 1e-3)
