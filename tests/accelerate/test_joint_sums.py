"""Several sums for one small table become one scatter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import primitives

import jaxscatter as js
from jaxscatter._accelerate.fusion import PLANS
from jaxscatter._primitives.definitions import scatter_p
from tests.support.accelerated import assert_agree


@pytest.mark.parametrize(
    ("width", "budget", "scatters"), [(3, 1024, 1), (3, 256, 3), (17, 4096, 3)]
)
def test_a_gradient_through_three_indices(width, budget, scatters):
    random = np.random.default_rng(0)
    x, ids = (
        random.uniform(-1, 1, (9, width)).astype("f4"),
        random.integers(-11, 11, (3, 500), "i4"),
    )

    def energy(x, i, j, k):
        return jnp.sin(x[i] - x[j] * x[k]).sum() + (x**2).sum()

    with PLANS.recorded() as plans:
        actual = js.accelerate(jax.grad(energy), budget=budget)(x, *ids)
    assert_agree(actual, jax.grad(energy)(jnp.asarray(x), *ids))
    assert sum(x.primitive is scatter_p for plan in plans for x in plan.jaxpr.eqns) == scatters


def test_a_very_long_sum_of_cotangents():
    def total(x):
        return functools.reduce(primitives.add_jaxvals_p.bind, [x[np.array([1, 0])]] * 1500)

    lowered = js.accelerate(total).lower(np.ones(2, "f4"))
    assert lowered.as_text().count("stablehlo.add") >= 1499
