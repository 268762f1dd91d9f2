"""No value depends on a lowering rule seeing how its arguments were made."""

import pytest

from tests.support import output_of, start_python

pytestmark = [pytest.mark.cpu, pytest.mark.sample(1), pytest.mark.unoptimised]

# JAX keeps a primitive uncached once it was registered so, hence the new process.
WITH_CACHED_RULES = """
import sys
from functools import partial
import jax, jax.numpy as jnp
from jax.interpreters import mlir

register = mlir.register_lowering
mlir.register_lowering = lambda *args, cacheable=True, **options: register(*args, **options)
import jaxscatter as js
from tests.support import assert_refused, assert_trees_close
from tests.support.calls import CALLS

total = jax.jit(lambda x, ids: js.segment_sum(x.astype("f4"), ids, 3, implementation="native"))
blind = total.lower(jnp.ones(5, jnp.bfloat16), jnp.arange(5)).compile()
assert "f32[5]" in blind.as_text()


def twice(call, implementation, *arguments):
    run = partial(call.with_gradients, implementation=implementation)
    ones = [jnp.ones_like(x) if x.dtype == "f4" else x for x in arguments]
    return run(*ones), run(*arguments), arguments


for call in (CALLS[name] for name in sys.argv[1:]):
    ours, expected = (jax.jit(partial(twice, call, x)) for x in ("native", "xla"))
    assert_trees_close(ours(*call.arguments()), expected(*call.arguments()), 1e-4)
    assert_refused(ours, *(x if x.dtype == "f4" else x + 99 for x in call.arguments()))
    print("same")
"""


@pytest.mark.parametrize(
    "names",
    [
        ("gather_slices", "scatter_slices max"),
        ("scatter_elements update", "segment_prod"),
        ("segment_softmax", "gather_reduce mean"),
    ],
)
def test_cached_rules_give_the_same_values(names):
    assert output_of(start_python("-c", WITH_CACHED_RULES, *names)).split() == ["same"] * 2
