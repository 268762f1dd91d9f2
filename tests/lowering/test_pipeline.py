"""No value depends on a lowering rule seeing how its arguments were made."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

from jaxscatter._lowering import origins
from jaxscatter._lowering.pipeline import register
from jaxscatter._lowering.rules import edges, gathers, scatters, sweeps
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.edges import edge_p
from jaxscatter._primitives.product import slopes_p
from tests.support import assert_refused, assert_trees_close
from tests.support.calls import CALLS, MAIN

pytestmark = [pytest.mark.cpu, pytest.mark.sample(2)]
RULES = {
    gather_p: gathers.PIPELINE,
    scatter_p: scatters.PIPELINE,
    edge_p: edges.PIPELINE,
    slopes_p: sweeps.SLOPES,
}


@pytest.fixture
def cached_rules(monkeypatch):
    """Gives the origins that the rules then find."""
    found, find = [], origins.find
    monkeypatch.setattr(
        origins, "find", lambda *pair: found.append((pair[0], find(*pair))) or found[-1][1]
    )
    for primitive, rule in RULES.items():
        mlir.register_lowering(primitive, rule, cacheable=True)
    yield found
    for primitive, rule in RULES.items():
        register(primitive, rule)


@pytest.mark.parametrize("name", MAIN)
def test_cached_rules_give_the_same_values(name, cached_rules):
    call = CALLS[name]

    def twice(implementation, *arguments):
        run = partial(call.with_gradients, implementation=implementation)
        ones = [jnp.ones_like(x) if x.dtype == "f4" else x for x in arguments]
        return run(*ones), run(*arguments), arguments

    ours, expected = (jax.jit(partial(twice, x)) for x in ("native", "xla"))
    assert_trees_close(ours(*call.arguments()), expected(*call.arguments()), 1e-4)
    assert cached_rules and all(
        origin.value == value for value, origin in cached_rules if origin.aval.dtype == "f4"
    )
    assert_refused(ours, *(x if x.dtype == "f4" else x + 99 for x in call.arguments()))
