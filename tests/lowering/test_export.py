"""Exported programs, the persistent compilation cache, jet, and JAX's debugging aids."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental import checkify, jet

import jaxscatter as js
from tests.support import assert_close, assert_trees_close, on_both, output_of, start_python
from tests.support.calls import CALLS

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

# One for each way of composing the primitives.
KINDS = (
    "gather_nd",
    "scatter_slices update",
    "scatter_slices mean",
    "scatter_elements mul",
    "segment_max",
    "segment_std",
    "segment_logsumexp",
    "segment_softmax",
    "gather_reduce mean",
)

_WITHOUT_US = """
import pickle, sys
sys.modules["jaxscatter"] = None
import jax, jax.numpy as jnp

def run(blob, count, *arguments):
    call = jax.export.deserialize(blob).call
    result, pull = jax.vjp(lambda *xs: call(*xs, *arguments[count:]), *arguments[:count])
    return result, pull(jnp.cos(jnp.where(jnp.isfinite(result), result, 0)))

with open(sys.argv[1], "rb") as file:
    results = jax.device_get([jax.jit(run, static_argnums=(0, 1))(*x) for x in pickle.load(file)])
with open(sys.argv[1], "wb") as file:
    pickle.dump(results, file)
"""

_CACHED = """
import jax, numpy as np, jaxscatter as js
jax.monitoring.register_event_listener(lambda event, **_: print(event))
ids = np.arange(1 << 16) % 3
print(jax.jit(lambda i: js.segment_sum(i, i, 3, implementation="native"))(ids))
"""


@pytest.mark.exhaustive
def test_one_artifact_runs_without_the_package(tmp_path):
    jobs, expected = [], []
    deterministic = [("gather_slices", True), ("segment_prod", True)]
    for name, flag in [*((name, False) for name in KINDS), *deterministic]:
        call, function = CALLS[name], partial(CALLS[name].function, deterministic=flag)
        specs = jax.export.symbolic_args_specs(call.arguments(), [", ".join(x) for x in call.axes])
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*specs)
        assert "custom_call @jaxscatter" not in exported.mlir_module()
        arguments = call.arguments(padded=True, e=19)
        jobs.append((bytes(exported.serialize(vjp_order=1)), len(call.floats), *arguments))
        expected.append(call.marked(*arguments))
    (path := tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    output_of(start_python("-c", _WITHOUT_US, str(path)))
    assert_trees_close(pickle.loads(path.read_bytes()), expected, 1e-5)


@pytest.mark.cpu
def test_persistent_cache_finds_a_kernel(tmp_path):
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (output_of(start_python("-c", _CACHED, **environment)) for _ in range(2))
    assert "cache_misses" in first and "cache_hits" not in first
    assert "cache_hits" in second and "cache_misses" not in second
    assert first.endswith("[    0 21845 43690]\n") and second.endswith("[    0 21845 43690]\n")


def finite_sum(function, *arguments):
    result = function(*arguments)
    return jnp.where(jnp.isfinite(result), result, 0).sum()


class TransformTest(parameterized.TestCase):
    @parameterized.parameters(*KINDS)
    def test_jet(self, name):
        call = CALLS[name]
        x, *rest = call.arguments(e=8, f=2)
        a, b = x[::-1] / 4, x * x

        def curve(t):
            return call.function(x + a * t + b * t * t / 2, *rest)

        def slope(t):
            return jax.jvp(curve, (t,), (1.0,))[1]

        # Under `jit`, jet gives every argument a series, the indices too.
        function = jax.jit(call.function)
        _, series = jax.jit(lambda x: jet.jet(lambda x: function(x, *rest), (x,), ([a, b],)))(x)
        assert_trees_close(
            tuple(series), jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0), 1e-4
        )

    def test_jet_of_a_product_to_the_fourth_order(self):
        one, zero = jnp.ones(3), jnp.zeros(3)
        product = partial(js.segment_prod, segment_ids=[0, 0, 0])
        _, series = jax.jit(partial(jet.jet, product))(
            (jnp.array([0.0, 2, 3]),), ([one, zero, zero, zero],)
        )
        assert_close(jnp.concatenate(series), [6, 10, 6, 0], 1e-4)  # of t (t + 2) (t + 3)

    @parameterized.parameters(*KINDS)
    def test_debug_nans_raises_no_false_alarm(self, name):
        call = CALLS[name]
        x, *rest, ids = call.arguments(e=8, f=2)
        gradient = jax.grad(partial(finite_sum, partial(call.function, mode="strict")))
        # Op by op, as when it looks for a cause, and with indices that strict mode cannot read.
        with (
            jax.debug_nans(True),
            jax.disable_jit(name not in ("scatter_elements mul", "segment_std")),
        ):
            result = jax.vmap(lambda ids: gradient(x, *rest, ids))(ids[None])
        self.assertTrue(np.isfinite(result).all())

    def test_debug_nans_finds_a_lost_update(self):
        write = jax.jit(partial(js.scatter_add, updates=1, mode="checkify"))
        with jax.debug_nans(True), self.assertRaisesRegex(IndexError, "holds 5"):
            write(jnp.zeros(3), jnp.array([5]))

    @parameterized.parameters(*KINDS)
    def test_checkify_raises_no_false_alarm(self, name):
        call = CALLS[name]
        function = jax.value_and_grad(partial(finite_sum, partial(call.function, mode="checkify")))
        checked = jax.jit(checkify.checkify(function, checkify.all_checks))
        self.assertIsNone(checked(*call.arguments(e=8, f=2))[0].get())

    @on_both()
    def test_custom_vjp(self, implementation):
        options = {"implementation": implementation}

        @jax.custom_vjp
        def lookup(table, ids):
            return js.gather_slices(table, ids, **options)

        def mean_gradient(ids, cotangent):
            return js.segment_mean(cotangent, ids, 3, **options), None

        lookup.defvjp(lambda table, ids: (lookup(table, ids), ids), mean_gradient)
        gradient = jax.grad(lambda table, ids: (lookup(table, ids) * jnp.arange(3.0)).sum())
        actual = jax.jit(jax.vmap(gradient, (None, 0)))(
            jnp.ones(3), jnp.array([[0, 2, 2], [1, 1, 1]])
        )
        assert_close(actual, [[0, 0, 1.5], [0, 1, 0]])
