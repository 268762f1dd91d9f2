"""Sums and statistics against float64, on ids that crowd a few positions of a large table."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType

import jaxscatter as js
from tests.support import (
    IMPLEMENTATIONS,
    Library,
    assert_close,
    assert_trees_close,
    cpu_mesh,
    fake_xla,
    lowered_text,
    on_both,
    placed,
    reference,
)
from tests.support.calls import CALLS

pytestmark = pytest.mark.sample(1)

SKEWS = ("one", "padding bin", "power law", "periodic", "runs")
# Adding 0.1 to itself in float32 is off by 1e-4 after 10,000 terms, and by 1e-3 after 100,000.
COUNT = 120_000


def skewed(random, skew, count, length):
    uniform, hot = random.integers(0, length, count), int(random.integers(length))
    return {
        "one": lambda: np.full(count, hot),
        "padding bin": lambda: np.where(random.random(count) < 0.8, length - 1, uniform),
        "power law": lambda: (random.zipf(1.3, count) * 7919) % length,
        "periodic": lambda: np.where(np.arange(count) % 2, hot, uniform),
        "runs": lambda: np.sort(random.integers(0, 3, count)) * (length // 3),
    }[skew]().astype(np.int32)


def tenths(random, shape, dtype=np.float32):
    """Nearly equal terms, whose rounding errors do not cancel."""
    values = np.where(random.random(shape) < 0.01, -0.3, 0.1)
    return (values * (1 + 1j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def summed(values, ids, length):
    total = np.zeros((length, *values.shape[ids.ndim :]), np.promote_types(values.dtype, float))
    np.add.at(total, ids, values)
    return total


def assert_sums(actual, values, ids, sign=1):
    error = abs(sign * np.asarray(actual) - summed(values, ids, len(actual)))
    assert (error <= 1e-4 * summed(abs(values), ids, len(actual))).all(), error.max()


class SumTest(parameterized.TestCase):
    @parameterized.product(implementation=(*IMPLEMENTATIONS, "gpu")[:3], seed=tuple(range(8)))
    @pytest.mark.sample(3)
    def test_skewed_ids(self, implementation, seed):
        random = np.random.default_rng(seed)
        row, length = (
            ((), 5000),
            ((), 700_000),
            ((3,), 200_000),
            ((16,), 2000),
            ((17,), 60_000),
            ((2, 8), 999),
            ((70,), 300),
            ((16,), 90_000),
        )[seed]
        values = tenths(random, (COUNT, *row), np.complex64 if seed == 5 else np.float32)
        options = {"implementation": implementation, "indices_are_sorted": seed in (3, 7)}
        total = jax.jit(partial(js.segment_sum, num_segments=length, **options))
        for skew in SKEWS:
            ids = skewed(random, skew, COUNT, length)
            assert_sums(total(values, ids), values, ids)

    @on_both(skew=("padding bin", "periodic"))
    def test_other_forms_and_gradients(self, implementation, skew):
        random, length, options = np.random.default_rng(0), 4096, {"implementation": implementation}
        ids, values = skewed(random, skew, COUNT, length), tenths(random, (COUNT, 16))
        zeros, ones = jnp.zeros((length, 16)), jnp.ones((length, 16))
        pairs, each = np.stack(np.divmod(ids, 64), -1), np.tile(ids[:, None], 16)
        edges = partial(js.gather_reduce, num_segments=length, weights=values, **options)
        for actual in (
            js.scatter_add(zeros, each, values, **options),
            js.scatter_add(zeros.T, each.T, values.T, axis=1, **options).T,
            -js.scatter_slices(
                zeros, ids.reshape(40, -1), values.reshape(40, -1, 16), reduction="sub", **options
            ),
            js.scatter_nd(
                zeros.reshape(64, 64, 16), pairs, values, reduction="add", **options
            ).reshape(-1, 16),
            jax.vjp(partial(js.gather_slices, indices=ids, **options), zeros)[1](values)[0],
            edges(ones, ids[::-1], ids),
            jax.vjp(lambda x: edges(x, ids, ids[::-1]), zeros)[1](ones)[0],
        ):
            assert_sums(actual, values, ids)

    @on_both(dtype=("f4", "c8"))
    def test_the_gradient_of_a_weight_on_a_long_row(self, implementation, dtype):
        rows = jnp.full((2, 10**6 + 3), 0.1, dtype)
        edges = partial(js.gather_reduce, rows, [0, 1], [0, 1], implementation=implementation)
        result, pull = jax.vjp(lambda w: edges(weights=w), jnp.ones(2, dtype))
        assert_close(*pull(jnp.ones_like(result)), [100_000.3] * 2, 1e-4)

    @parameterized.parameters(None, *IMPLEMENTATIONS)
    def test_small_terms_after_a_large_one(self, implementation):
        values = np.float32([1, *[5e-8] * 9000])
        for length in (20, 10**6, 10**7):  # the last is vast beside the updates
            ids = np.full(len(values), 7)
            assert_sums(
                js.segment_sum(values, ids, length, implementation=implementation), values, ids
            )

    @on_both()
    def test_special_values_and_dropped_updates(self, implementation):
        ids = np.tile(np.array([0, 1, 2, 3, 9, -9], np.int8), 900)
        values = np.tile(np.float32([-0.0, np.inf, 1, 1, np.nan, np.nan])[:, None], (900, 16))
        values[3] = np.nan
        options = {"reduction": "add", "mode": "drop", "implementation": implementation}
        actual = js.scatter_slices(jnp.full((6, 16), -0.0), ids, values, **options)[:, 0]
        assert_close(actual, [0, np.inf, 900, np.nan, 0, 0])
        assert_close(np.signbit(actual[::4]), [True, True])

    @parameterized.parameters(range(12))
    @pytest.mark.cpu
    @pytest.mark.sample(3)
    def test_spills_stay_in_bounds_under_every_schedule(self, seed):
        random = np.random.default_rng(seed)
        row, count = ((), (3,), (16,), (70,))[seed % 4], int(random.integers(1025, 1400))
        values = random.integers(-8, 9, (count, *row)).astype(np.float32)
        ids = (
            np.sort(random.integers(-1, 31, count)) if seed % 3 else random.integers(-1, 31, count)
        )
        options = {"implementation": "native", "indices_are_sorted": True}
        with (
            fake_xla.small_machine(random),
            fake_xla.Runtime(3, at_end=seed % 2).installed() as run,
        ):
            if seed < 8:
                actual = jax.jit(partial(js.segment_sum, num_segments=30, **options))(values, ids)
            else:
                each = np.broadcast_to(ids.reshape(-1, *[1] * len(row)), values.shape)
                options |= {"mode": "drop", "wrap_negative_indices": False}
                actual = jax.jit(partial(js.scatter_add, **options))(
                    jnp.zeros((30, *row)), each, values
                )
        assert_close(actual, summed(values, ids % 31, 31)[:30], 0)
        self.assertTrue(any(nest.spilling for plan, _ in run.plans for nest in plan.nests))

    @parameterized.product(axis_type=(AxisType.Auto, AxisType.Explicit), table=(None, "x"))
    @pytest.mark.cpu
    def test_on_a_mesh(self, axis_type, table):
        random, mesh = np.random.default_rng(0), cpu_mesh((4,), axis_type)
        ids, values = skewed(random, "padding bin", COUNT, 4096), tenths(random, (COUNT, 16))
        with jax.set_mesh(mesh):
            arguments = (
                placed(mesh, np.zeros((4096, 16), "f4"), table),
                *(placed(mesh, x, "x") for x in (ids, values)),
            )
            assert_sums(
                jax.jit(partial(js.scatter_slices, reduction="add"))(*arguments), values, ids
            )

    @parameterized.product(dtype=("f4", "c8"), symbolic=(False, True))
    @pytest.mark.cpu
    def test_an_artifact_without_64_bit_floats(self, dtype, symbolic):
        random = np.random.default_rng(0)
        ids, values = skewed(random, "padding bin", COUNT, 50), tenths(random, (COUNT,), dtype)
        shapes = jax.export.symbolic_args_specs((values, ids), "n") if symbolic else (values, ids)
        total = jax.jit(partial(js.segment_sum, num_segments=50))
        exported = jax.export.export(total, platforms=("cpu", "tpu"))(*shapes)
        self.assertNotIn("f64", exported.mlir_module())
        assert_sums(exported.call(values, ids), values, ids)
        assert_sums(
            exported.call(values[:9], ids[:9]) if symbolic else total(values[:9], ids[:9]),
            values[:9],
            ids[:9],
        )

    @parameterized.parameters("METAL", "neuron", "tpu")
    def test_no_float64_where_there_is_none(self, platform):
        for call in CALLS.values():
            self.assertNotIn(
                "f64", lowered_text(call.function, *call.arguments(e=2000), platform=platform)
            )
        call = CALLS["segment_sum"]
        self.assertIn("f64", lowered_text(call.function, *call.arguments(e=2000), platform="cuda"))

    @parameterized.parameters(
        "segment_max", "segment_prod", "gather_reduce max", "scatter_slices update"
    )
    @pytest.mark.exhaustive
    def test_a_tpu_gets_no_bit_cast_of_float64(self, name):
        call, mesh = CALLS[name], cpu_mesh((2,), AxisType.Explicit)
        arguments = [x.astype("f8") if x.dtype == "f4" else x for x in call.arguments(e=8)]
        both = jax.jit(jax.value_and_grad(lambda *xs: call.function(*xs).clip(-9, 9).sum()))
        with jax.enable_x64(True):
            specs = (["x" if axis == "e" else None for axis in axes] for axes in call.axes)
            sharded = [placed(mesh, x, *spec) for x, spec in zip(arguments, specs, strict=True)]
            texts = [jax.export.export(both, platforms=["tpu"])(*arguments).mlir_module()]
            with jax.set_mesh(mesh):
                texts.append(lowered_text(both, *sharded, platform="tpu"))
            for text in texts:
                self.assertNotRegex(text, r"bitcast_convert.*f64")

            # What a TPU would run gives the same results.
            expected = both(*arguments)
            jax.clear_caches()
            with mock.patch.object(
                jax.lax, "platform_dependent", lambda *xs, tpu, default: tpu(*xs)
            ):
                actual = jax.export.export(both)(*arguments).call(*arguments)
            jax.clear_caches()
        assert_trees_close(actual, expected)


class StatisticTest(parameterized.TestCase):
    @on_both(name=("mean", "var", "std", "softmax", "logsumexp"))
    def test_skewed_ids_with_gradients(self, implementation, name):
        random = np.random.default_rng(len(name))
        function = partial(
            getattr(js, f"segment_{name}"), num_segments=5000, implementation=implementation
        )
        run = jax.jit(lambda x, i: (function(x, i), jax.grad(lambda x: function(x, i).sum())(x)))
        for skew, (mean, spread) in zip(
            SKEWS, ((0.1, 0), (1.7e9, 1e3), (3, 1), (1e-30, 1e-33), (288, 1e-4)), strict=True
        ):
            if name in ("softmax", "logsumexp"):
                mean, spread = min(mean, 5), min(spread, 1)
            ids = skewed(random, skew, COUNT, 40) * 125
            x = random.normal(mean, spread, COUNT).astype(np.float32)
            actual, gradient = run(x, ids)
            expected = reference.segments(name, x, ids, 5000)
            tolerance = 1e-3 if name in ("var", "std") else 1e-4
            np.testing.assert_allclose(actual, expected, tolerance, np.finfo("f4").tiny)
            if name == "std" and spread:
                counts, exact = np.bincount(ids, minlength=5000)[ids], x.astype(float)
                centred = exact - reference.segments("mean", x, ids, 5000)[ids]
                standard = centred / np.where(expected[ids] > 0, expected[ids], 1)
                np.testing.assert_allclose(np.asarray(gradient) * counts, standard, 1e-3, 1e-3)

    @on_both(name=("var", "std"), count=(3, 999, 30_000))
    def test_equal_values_give_exactly_zero(self, implementation, name, count):
        values = np.float32([288.15, 0.1, -1.7e9, 3e38, 1e-37, 0, 1, 2**24 - 1])
        ids = np.random.default_rng(0).permutation(np.repeat(np.arange(8), count))
        function = partial(getattr(js, f"segment_{name}"), implementation=implementation)
        value, pull = jax.vjp(lambda x: function(x, ids, 31), values[ids])
        self.assertFalse(np.any(value) or np.any(pull(jnp.ones(31))[0]))

    @on_both(dtype=("f4", jnp.bfloat16, "f8", "c8"))
    def test_the_whole_range(self, implementation, dtype):
        info, options = jnp.finfo(dtype), {"implementation": implementation}
        sizes = np.ldexp(1.0, np.linspace(info.minexp + 1, info.maxexp - 2, 61).astype(int))
        x = (sizes[:, None] * [1, 3, 3, 1] * (1j if dtype == "c8" else 1)).astype(dtype).ravel()
        ids = np.repeat(np.arange(61), 4)
        with jax.enable_x64(dtype == "f8"):
            mean = js.segment_mean(x, ids, **options)
            edges = js.gather_reduce(x, np.arange(len(x)), ids, reduction="mean", **options)
            deviation, pull = jax.vjp(lambda x: js.segment_std(x, ids, **options), x)
            (gradient,) = pull(jnp.ones_like(deviation))
        for actual, expected in ((mean, 2), (edges, 2), (deviation, 1)):
            assert_close(
                abs(np.asarray(actual).astype(complex)) / sizes, np.full(61, expected), 1e-6
            )
        assert_close(abs(np.asarray(gradient)), np.full(len(x), 0.25), 1e-6)

    @on_both(include_self=(False, True))
    def test_a_mean_of_the_largest_values(self, implementation, include_self):
        largest, inf = np.finfo(np.float32).max, np.inf
        updates = np.float32([*[largest] * 7, largest, largest, -inf, inf, -inf, 1, 3])
        options = {"include_self": include_self, "implementation": implementation}
        actual = js.scatter_elements(
            np.float32([largest, largest, 0, 2, inf]),
            np.repeat([0, 1, 2, 3], [7, 3, 2, 2]),
            updates,
            reduction="mean",
            **options,
        )
        assert_close(actual, [largest, -inf, np.nan, 2, inf])

    @on_both()
    def test_complex_parts_of_different_sizes(self, implementation):
        x = np.complex64([1e30 + 1e-25j, 1e30 + 3e-25j, 0, 6e20 + 8e20j])
        actual = js.segment_std(x, [0, 0, 1, 1], implementation=implementation)
        np.testing.assert_allclose(actual, [1e-25, 5e20], 1e-6)


def _crowded(count, length):
    """Ids of which 80% are 0."""
    return jnp.where(jnp.arange(count) % 5 > 0, 0, jnp.arange(count) % length)


_TIMES = np.random.default_rng(0).normal(1.7e9, 1000, 2_000_000).astype(np.float32)

# Each with its right value and a relative tolerance.
INACCURACIES = {
    "hot_position": (
        lambda js: js.segment_sum(jnp.full(10**6, 0.1), np.zeros(10**6, np.int32), 100_000)[0],
        100_000,
        1e-5,
    ),
    "mean_of_a_padding_bin": (
        lambda js: js.segment_mean(
            jnp.ones(30_000_000), _crowded(30_000_000, 3 * 10**6), 3 * 10**6
        )[0],
        1,
        1e-5,
    ),
    "softmax_of_a_padding_bin": (
        lambda js: (
            24_000_010
            * js.segment_softmax(jnp.ones(30_000_000), _crowded(30_000_000, 3 * 10**6), 3 * 10**6)[
                0
            ]
        ),
        1,
        1e-5,
    ),
    "deviation_of_timestamps": (
        lambda js: js.segment_std(_TIMES, np.zeros(len(_TIMES), np.int32), 100_000)[0],
        _TIMES.astype(float).std(),
        1e-5,
    ),
    "large_deviation": (lambda js: js.segment_std([1e20, 3e20], [0, 0]), [1e20], 1e-6),
    "small_deviation": (lambda js: js.segment_std([1e-21, 3e-21], [0, 0]), [1e-21], 1e-6),
    "large_mean": (
        lambda js: js.scatter_elements(
            [3e38, 3e38], [0, 0, 1, 1, 1], [3e38, 3e38, 3e38, 3e38, -np.inf], reduction="mean"
        ),
        [3e38, -np.inf],
        1e-6,
    ),
}


class KnownValueTest(parameterized.TestCase):
    @parameterized.product(fault=list(INACCURACIES), implementation=IMPLEMENTATIONS)
    def test_inaccuracy(self, fault, implementation):
        compute, expected, tolerance = INACCURACIES[fault]
        np.testing.assert_allclose(compute(Library(implementation)), expected, tolerance)
