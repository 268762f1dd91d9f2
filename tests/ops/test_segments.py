"""Segment operations: values, derivatives, and a graph attention layer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from tests.support import IMPLEMENTATIONS, assert_close, assert_trees_close, on_both, reference
from tests.support.segments import NAMES, SMOOTH, segment
from tests.support.transforms import all_derivatives

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

inf, nan = np.inf, np.nan


class ValueTest(parameterized.TestCase):
    @on_both(name=NAMES)
    def test_axes_and_ids_of_any_rank(self, implementation, name):
        random = np.random.default_rng(0)
        layouts = [
            ((23,), 0, 1),
            ((9, 19), 0, 1),
            ((2, 3, 4, 3), -3, 2),
            ((3, 8), 1, 1),
            ((0, 2), 0, 1),
        ]
        for shape, axis, rank in layouts:
            data = (random.integers(-6, 7, shape) / 4).astype(np.float32)
            ids = random.choice([-1, 0, 0, 1, 3, 4], shape[axis:][:rank])
            actual = segment(name, implementation)(data, ids, 4, axis=axis)
            assert_close(actual, reference.segments(name, data, ids, 4, axis))

    @on_both(name=NAMES)
    @pytest.mark.sample(12)
    def test_infinities_and_nan(self, implementation, name):
        groups = [[-inf, -inf], [inf, 2], [inf, inf], [1, nan], [nan, 1], [-inf, 1], [-90, 1e4]]
        data, ids = np.array(groups, np.float32), np.indices((len(groups), 2))[0]
        expected = reference.segments(name, data, ids, len(groups))
        assert_close(segment(name, implementation)(data, ids), expected)

    @on_both(dtype=(jnp.bfloat16, np.float16, jnp.float8_e5m2, np.float64, np.int8, np.bool_))
    def test_dtypes(self, implementation, dtype):
        random = np.random.default_rng(0)
        data, ids = random.integers(-3, 4, (700, 3)).astype(dtype), random.integers(0, 2, 700)
        for name in ("mean", "std", "argmax", "logsumexp", "softmax"):
            with jax.enable_x64(dtype == np.float64):
                actual = segment(name, implementation)(data, ids)
            if name != "argmax":
                self.assertEqual(actual.dtype, dtype if reference.is_inexact(dtype) else np.float32)
            assert_close(actual, reference.segments(name, data, ids, 2))

    @on_both(dtype=(np.float32, np.float64))
    def test_softmax_keeps_relative_precision(self, implementation, dtype):
        data = np.linspace(0.95 * np.log(np.finfo(dtype).tiny), 0, 999, dtype=dtype)
        ids = np.zeros(len(data), int)
        with jax.enable_x64(dtype == np.float64):
            actual = segment("softmax", implementation)(data, ids)
        expected = np.exp(data.astype(float)) / np.exp(data.astype(float)).sum()
        np.testing.assert_allclose(actual[50:], expected[50:], 8 * np.finfo(dtype).eps)

    @on_both(ddof=(0, 1, 2))
    def test_variance_does_not_cancel(self, implementation, ddof):
        ids = np.repeat([0, 1, 2], [900, 2, 1])
        noise = np.random.default_rng(0).integers(0, 4, len(ids))
        for data in (
            np.float32(1e7 + noise),
            np.int32(2**31 - 4 + noise),
            np.complex64(1e7j + noise),
        ):
            actual = segment("var", implementation)(data, ids, 4, ddof=ddof)
            assert_close(actual, reference.segments("var", data, ids, 4, ddof=ddof).real, 1e-5)

    @on_both()
    def test_variance_of_outliers_and_of_equal_values(self, implementation):
        data = np.float32(1e3 + np.random.default_rng(0).normal(size=10**6))
        data[0] = 0
        variance = segment("var", implementation)
        assert_close(
            variance(data, np.zeros(len(data), int), 10**5)[0], data.astype(float).var(), 0.01
        )
        ids = np.repeat(np.arange(120), np.arange(1, 121))
        assert_close(
            variance(jnp.full((len(ids), 3), jnp.array([[0.1, 3e38, -7.7]])), ids),
            np.zeros((120, 3)),
            0,
        )

    @on_both()
    def test_signed_zeros(self, implementation):
        zeros, ids = jnp.array([-0.0, 0.0, 0.0, -0.0]), [0, 0, 1, 1]
        self.assertFalse(np.signbit(segment("max", implementation)(zeros, ids)).any())
        self.assertTrue(np.signbit(segment("min", implementation)(zeros, ids)).all())

    @on_both()
    def test_fill_value_goes_by_count(self, implementation):
        for name, value in (
            ("sum", 0),
            ("prod", 1),
            ("max", -inf),
            ("logsumexp", -inf),
            ("std", 0),
        ):
            actual = segment(name, implementation)([float(value)], [1], fill_value=7)
            assert_close(actual, [7, value])
        assert_close(segment("argmax", implementation)([5], [1], fill_value=9), [9, 0])

    @on_both()
    def test_count_and_modes(self, implementation):
        count, ids = segment("count", implementation), jnp.array([[2, -1], [2, 4]])
        for mode, expected in (("drop", [0, 0, 2]), ("clip", [1, 0, 3]), ("wrap", [0, 1, 3])):
            assert_close(count(ids, 3, mode=mode), expected)
        with self.assertRaisesRegex(IndexError, r"-1 at position \(0, 1\)"):
            count(ids, 3, mode="strict")
        for name, expected in (("mean", [nan, 0, 1]), ("softmax", [[0.5, nan], [0.5, nan]])):
            strict = partial(segment(name, implementation), num_segments=3, mode="checkify")
            assert_close(jax.jit(strict)(jnp.ones((2, 2)), ids), expected)

    @parameterized.parameters("sum", "prod", "min", "max")
    def test_calls_written_for_jax_ops(self, name):
        ours, theirs = getattr(js, f"segment_{name}"), getattr(jax.ops, f"segment_{name}")
        data, ids = jnp.arange(1, 6), jnp.array([0, 0, 2, 3, 5])
        calls = [
            ((data, ids), {}),
            ((data.astype(np.float16), ids, ids.max() + 2, True, False), {}),
            ((data, ids - 1, 3, False, False, None, "clip"), {}),
            ((), {"data": data, "segment_ids": ids, "num_segments": 5, "bucket_size": 2}),
            ((data, ids, 3), {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP}),
            ((2.0, ids), {}),
            ((data[None], ids), {}),
            ((data[:1], ids.reshape(5, 1)), {}),
            ((data[:2], jnp.array([[0, 1], [1, 1], [2, 0]])), {}),
            ((jnp.arange(6).reshape(2, 3), jnp.array([[0, 1], [1, 1]])), {}),
        ]
        for arguments, keywords in calls:
            actual, expected = ours(*arguments, **keywords), theirs(*arguments, **keywords)
            self.assertEqual(actual.dtype, expected.dtype)
            assert_close(actual, expected)

    @on_both()
    def test_dtype_of_sums_and_products(self, implementation):
        for name, data, dtype in (
            ("sum", np.int8([100, 100]), np.int32),
            ("sum", np.array([True, True]), None),
            ("sum", np.array([True, True]), bool),
            ("sum", np.float16([6e4, 6e4]), float),
            ("prod", np.uint8([200, 200]), "f4"),
        ):
            actual = segment(name, implementation)(data, [0, 0], 2, dtype=dtype, fill_value=1)
            expected = getattr(jnp, name)(data, dtype=dtype)
            self.assertEqual(actual.dtype, expected.dtype)
            assert_close(actual, [expected, 1])
        with self.assertRaisesRegex(TypeError, "imaginary part"):
            js.segment_sum([1j], [0], dtype=float)
        with self.assertRaisesRegex(TypeError, "dtype must be"):
            js.segment_sum([1], [0], dtype="text")

    @on_both(name=NAMES)
    def test_vmap(self, implementation, name):
        random = np.random.default_rng(0)
        data, ids = random.normal(size=(2, 7, 3)).astype(np.float32), random.integers(-1, 3, (2, 7))
        function = partial(segment(name, implementation), num_segments=3)
        actual = jax.jit(jax.vmap(jax.vmap(function, (0, None)), (None, 0)))(data, ids)
        assert_close(actual, [[reference.segments(name, x, i, 3) for x in data] for i in ids])


def dense(name, ids, x):
    """The statistic of the segments 0 and 2, one at a time."""
    function = getattr(jax.nn if "soft" in name or "log" in name else jnp, name)
    result = jnp.zeros(x.shape if "soft" in name else (3, x.shape[1]))
    for number in (0, 2):
        members = np.flatnonzero(ids == number)
        result = result.at[members if "soft" in name else number].set(function(x[members], axis=0))
    return result


class DerivativeTest(parameterized.TestCase):
    @parameterized.parameters(*SMOOTH)
    def test_against_dense_with_padding(self, name):
        ids = np.array([2, 0, -1, 0, 2, 3, 0])
        x = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)
        x[2], x[5] = nan, inf
        shown = ((ids == 0) | (ids == 2) if "soft" in name else np.array([1, 0, 1]) > 0)[:, None]
        expected = all_derivatives(partial(dense, name, ids), x)
        for implementation in IMPLEMENTATIONS:
            function = partial(segment(name, implementation), segment_ids=ids, num_segments=3)
            actual = all_derivatives(lambda x: jnp.where(shown, function(x), 0), x)  # noqa: B023
            assert_trees_close(actual, expected, 1e-4)

    @on_both(name=SMOOTH)
    def test_finite_at_singular_points(self, implementation, name):
        x, ids = jnp.array([3.0, 3, 0, 1e4, -1e4, 0, 0]), np.array([0, 0, 1, 2, 2, 4, 4])
        function = partial(segment(name, implementation), segment_ids=ids)
        for jacobian in jax.jit(lambda x: (jax.jacfwd(function)(x), jax.jacrev(function)(x)))(x):
            self.assertTrue(np.isfinite(jacobian).all())

    @on_both(name=("softmax", "log_softmax"), derivative=(jax.jacfwd, jax.jacrev))
    def test_narrow_floats_round_once(self, implementation, name, derivative):
        x = jnp.array([7, 0, 1], jnp.bfloat16)
        actual = derivative(partial(segment(name, implementation), segment_ids=[0, 0, 0]))(x)
        expected = derivative(getattr(jax.nn, name))(x.astype(np.float32))
        np.testing.assert_allclose(np.asarray(actual, np.float32), expected, 2**-8)

    @on_both(mode=("drop", None))
    def test_softmax_ignores_the_tangents_of_padding(self, implementation, mode):
        softmax = partial(segment("softmax", implementation), num_segments=1, mode=mode)

        @jax.jit
        def both_ways(x, ids):
            function = partial(softmax, segment_ids=ids)
            return jax.jvp(function, (0 * x,), (x,))[1], jax.vjp(function, 0 * x)[1](x)[0]

        for derivative in both_ways(jnp.array([4, nan, 0]), jnp.array([0, 1, 0])):
            assert_close(derivative, [1, 0, -1])

    @on_both()
    def test_masked_logits(self, implementation):
        x, ids = jnp.array([-inf, -inf, -inf, 0, 0]), [0, 0, 1, 1, 1]
        softmax = partial(segment("softmax", implementation), segment_ids=ids)
        logsumexp = partial(segment("logsumexp", implementation), segment_ids=ids)
        assert_close(jax.vjp(softmax, x)[1](jnp.arange(5.0))[0], [0, 0, 0, -0.25, 0.25])
        assert_close(jax.vjp(logsumexp, x)[1](jnp.ones(2))[0], [0, 0, 0, 0.5, 0.5])

    @on_both()
    def test_graph_attention_in_bfloat16(self, implementation):
        """Node 0 has 400 edges, the last node has none, and padding names the node after that."""
        nodes, random = 9, np.random.default_rng(0)
        senders = np.append(random.integers(0, nodes, 430), [nodes] * 5)
        receivers = np.concatenate([[0] * 400, random.integers(1, nodes - 1, 30), [nodes] * 5])
        arguments = [random.normal(size=(nodes, 2, n)).astype(jnp.bfloat16) for n in (4, 1)]
        options = {"implementation": implementation}
        take = partial(js.gather_slices, mode="drop", **options)

        def layer(features, scores):
            logits = jax.nn.leaky_relu(take(scores, senders) + take(scores, receivers), 0.25)
            weights = js.segment_softmax(logits, receivers, nodes, **options)
            return js.segment_sum(weights * take(features, senders), receivers, nodes, **options)

        edges = np.zeros((nodes, nodes, 1, 1), np.float32)
        np.add.at(edges, (receivers[:-5], senders[:-5]), 1)

        def dense_layer(features, scores):
            weights = edges * jnp.exp(jax.nn.leaky_relu(scores[:, None] + scores[None], 0.25))
            return (weights * features[None]).sum(1) / jnp.maximum(weights.sum(1), 1e-30**0.5)

        def value_and_gradients(function, *arguments):
            value, pull = jax.vjp(function, *arguments)
            return value, pull(jnp.ones_like(value))

        actual = jax.jit(partial(value_and_gradients, layer))(*arguments)
        self.assertEqual({x.dtype for x in jax.tree.leaves(actual)}, {np.dtype(jnp.bfloat16)})
        wide = [x.astype(np.float32) for x in arguments]
        assert_trees_close(actual, jax.jit(partial(value_and_gradients, dense_layer))(*wide), 0.02)
