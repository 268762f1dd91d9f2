"""Inputs on which other libraries have gone wrong."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from tests.support import IMPLEMENTATIONS, ON_CPU, assert_close, assert_refused

inf, nan = np.inf, np.nan


def grad(function, x, dtype=np.float32):
    return jax.grad(lambda x: function(x).sum().astype(np.float32))(jnp.array(x, dtype))


def jvp(function, x, tangent):
    return jax.jvp(function, (jnp.array(x, np.float32),), (jnp.array(tangent, np.float32),))[1]


def zeros(count):
    return np.zeros(count, np.int32)


class Library:
    """The package's functions, on one implementation."""

    def __init__(self, implementation):
        self.implementation = implementation

    def __getattr__(self, name):
        return partial(getattr(js, name), implementation=self.implementation)


FAULTS = {
    "product_gradient": (
        lambda js: grad(lambda x: js.segment_prod(x, [0, 0, 0, 1]), [2, 5, 3, 7]),
        [15, 6, 10, 1],
    ),
    "product_gradient_with_zero": (
        lambda js: grad(lambda x: js.segment_prod(x, [0, 0, 0]), [4, 0, 6]),
        [0, 24, 0],
    ),
    "product_jvp": (lambda js: jvp(lambda x: js.segment_prod(x, [0, 0]), [3, 5], [1, 1]), [8]),
    "tie_with_an_excluded_value": (
        lambda js: grad(
            partial(js.scatter_elements, [0.0], [0, 0], reduction="max", include_self=False),
            [0, -4],
        ),
        [1, 0],
    ),
    "overwritten_updates": (
        lambda js: grad(partial(js.scatter_elements, jnp.zeros(3), [1, 1, 1]), [4, 5, 6]),
        [0, 0, 1],
    ),
    "bfloat16_sum": (lambda js: js.segment_sum(jnp.ones(600, jnp.bfloat16), zeros(600)), [600]),
    "float16_sum": (lambda js: js.segment_sum(jnp.ones(3000, jnp.float16), zeros(3000)), [3000]),
    "bfloat16_gather_gradient": (
        lambda js: grad(lambda x: js.gather_slices(x, zeros(600)), [[1, 1]], jnp.bfloat16),
        [[600, 600]],
    ),
    "bfloat16_mean": (
        lambda js: js.segment_mean(np.repeat([1, 3], 256).astype(jnp.bfloat16), zeros(512)),
        [2],
    ),
    "float32_count": (
        lambda js: js.segment_sum(jnp.ones(2**25), zeros(2**25), 1000)[:2],
        [33554432, 0],
    ),
    "float32_tenths": (
        lambda js: js.segment_sum(jnp.full(10**7, 0.1), zeros(10**7), 4),
        [1e6, 0, 0, 0],
    ),
    "mean_with_the_old_value": (
        lambda js: js.scatter_elements([0.0], [0, 0, 0], [3, 6, 9], reduction="mean"),
        [4.5],
    ),
    "narrow_index": (
        lambda js: js.scatter_add(jnp.zeros(270), jnp.array([150], np.uint8), 1),
        np.eye(270)[150],
    ),
    "wide_index": (
        lambda js: js.scatter_add(jnp.zeros(3), np.array([2**32 + 1]), 5, mode="drop"),
        [0, 0, 0],
    ),
    "traced_index_out_of_range": (
        lambda js: jax.vmap(js.gather, (None, 0))(jnp.array([3.0, 5, 8]), jnp.array([[6]])),
        [[nan]],
    ),
    "negative_coordinate": (
        lambda js: js.scatter_nd(jnp.zeros((2, 3)), [[1, -1]], 1),
        [[0, 0, 0], [0, 0, 1]],
    ),
    "indices_do_not_broadcast": (
        lambda js: js.scatter_elements(jnp.zeros((2, 3)), [[2]], 7, axis=1),
        [[0, 0, 7], [0, 0, 0]],
    ),
    "indices_smaller_than_data": (
        lambda js: js.gather(jnp.arange(9).reshape(3, 3), [[2], [0]], axis=1),
        [[2], [3]],
    ),
    "ids_of_two_axes": (lambda js: js.segment_sum(jnp.ones((2, 2)), [[0, 1], [1, 1]], 2), [1, 3]),
    "nan_in_any_order": (
        lambda js: js.scatter_elements([0.0, 0], [0, 0, 1, 1], [nan, 4, 4, nan], reduction="max"),
        [nan, nan],
    ),
    "softmax_padding": (lambda js: js.segment_softmax([0.0, 0, 3], [0, 0, -1], 2), [0.5, 0.5, 0]),
    "softmax_padding_gradient": (
        lambda js: grad(lambda x: js.segment_softmax(x, [0, 0, -1], 2), [0, 0, 3]),
        [0, 0, 0],
    ),
    "logsumexp_infinities": (
        lambda js: js.segment_logsumexp([-inf, -inf, inf, 2, 1000, 1000], [0, 0, 1, 1, 2, 2], 4),
        [-inf, inf, 1000 + np.log(2), -inf],
    ),
    "mean_jvp_of_an_empty_segment": (
        lambda js: jvp(lambda x: js.segment_mean(x, [0, 0, 2]), [1, 1, 1], [2, 4, 6]),
        [3, 0, 6],
    ),
    "gradient_of_a_padded_weight": (
        lambda js: grad(
            lambda w: js.segment_sum(
                js.gather_slices(jnp.ones((2, 3)), [0, 2], mode="drop") * w[:, None], [1, 2], 2
            ),
            [1, 1],
        ),
        [3, 0],
    ),
    "gather_of_an_empty_argmin": (
        lambda js: js.gather_slices([10, 20], js.segment_argmin([1, 2], [0, 0], 3), mode="drop"),
        [10, 0, 0],
    ),
    "bool_sum": (lambda js: js.segment_sum([True] * 3, [0, 0, 0]), [3]),
    "scalar_data": (lambda js: js.segment_sum(1.0, [0, 0, 1], 2), [2, 1]),
    "deviation_of_equal_values": (
        lambda js: js.segment_std(jnp.full(30_000, 288.15), zeros(30_000), 31)[0],
        0,
    ),
    "gradient_of_that_deviation": (
        lambda js: abs(
            grad(lambda x: js.segment_std(x, zeros(30_000), 31), [288.15] * 30_000)
        ).max(),
        0,
    ),
}


def _crowded(count, length):
    """Ids of which 80% are 0."""
    return jnp.where(jnp.arange(count) % 5 > 0, 0, jnp.arange(count) % length)


_TIMES = np.random.default_rng(0).normal(1.7e9, 1000, 2_000_000).astype(np.float32)

# Each with its right value and a relative tolerance.
INACCURACIES = {
    "hot_position": (
        lambda js: js.segment_sum(jnp.full(10**6, 0.1), zeros(10**6), 100_000)[0],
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
        lambda js: js.segment_std(_TIMES, zeros(len(_TIMES)), 100_000)[0],
        _TIMES.astype(float).std(),
        1e-5,
    ),
    "large_deviation": (lambda js: js.segment_std([1e20, 3e20], [0, 0]), [1e20], 1e-6),
    "small_deviation": (lambda js: js.segment_std([1e-21, 3e-21], [0, 0]), [1e-21], 1e-6),
    "large_mean": (
        lambda js: js.scatter_elements(
            [3e38, 3e38], [0, 0, 1, 1, 1], [3e38, 3e38, 3e38, 3e38, -inf], reduction="mean"
        ),
        [3e38, -inf],
        1e-6,
    ),
}


def _write_in_turn(js, positions):
    def write(table, position):
        return js.scatter_slices(table, position, 1), None

    return jax.lax.scan(write, jnp.zeros(3, int), positions)[0]


# Functions of indices that are bad, whether those are traced or not.
BAD_INDICES = {
    "marks_that_cancel": (lambda js, i: js.gather([5, 6, 7], i).sum(), [1, 9, 9]),
    "bool_scatter": (lambda js, i: js.scatter_elements(jnp.zeros(3, bool), i, True), [1, 7]),
    "gradient": (lambda js, i: grad(lambda d: js.gather(d, i) ** 2, [0, 1, 2]), [1, 7]),
    "large_segment_id": (lambda js, i: js.segment_sum([1, 2, 4, 8], i, 3), [0, 1, 2, 5]),
    "large_source": (lambda js, i: js.gather_reduce(jnp.ones((4, 2)), i, [0, 0]), [0, 99]),
}


class ReportedFaultTest(parameterized.TestCase):
    @parameterized.product(fault=list(FAULTS), implementation=IMPLEMENTATIONS)
    def test_fault(self, fault, implementation):
        compute, expected = FAULTS[fault]
        assert_close(compute(Library(implementation)), expected, 1e-7)

    @parameterized.product(fault=list(INACCURACIES), implementation=IMPLEMENTATIONS)
    def test_inaccuracy(self, fault, implementation):
        compute, expected, tolerance = INACCURACIES[fault]
        np.testing.assert_allclose(compute(Library(implementation)), expected, tolerance)

    @parameterized.product(fault=list(BAD_INDICES), implementation=ON_CPU)
    @pytest.mark.cpu
    def test_bad_index(self, fault, implementation):
        function, indices = BAD_INDICES[fault]
        with self.assertRaises(IndexError):
            function(Library(implementation), indices)
        assert_refused(jax.jit(partial(function, Library(implementation))), jnp.array(indices))

    @parameterized.parameters(*ON_CPU)
    @pytest.mark.cpu
    def test_a_mark_that_a_later_step_would_overwrite(self, implementation):
        assert_refused(_write_in_turn, Library(implementation), jnp.array([1, 7, 0]))


class RemedyTest(parameterized.TestCase):
    """Each refusal names a remedy, and following it gives the right value."""

    def test_masked_data(self):
        data, ids = np.ma.masked_equal([1, 3, -9999.0], -9999), np.zeros(3, int)
        for masked in (data, [data]):
            with self.assertRaisesRegex(TypeError, r"np.where\(np.ma.getmaskarray\(x\), -1, ids"):
                js.segment_mean(masked, ids, axis=-1)
        unmasked = np.where(np.ma.getmaskarray(data), -1, ids.astype(int))
        assert_close(js.segment_mean(data.filled(0), unmasked), [2])
        with self.assertRaisesRegex(TypeError, "one column at a time"):
            js.segment_mean(np.ma.masked_equal([[1, 2], [3, 4]], 4), [0, 1])
        assert_close(js.segment_mean(data[:2], ids[:2]), [2])  # nothing in it is masked

    def test_every_argument_refuses_a_mask(self):
        masked, plain = np.ma.masked_equal([0, 1], 1), [0, 1]
        for call in (
            lambda: js.gather(masked, plain),
            lambda: js.gather(plain, masked),
            lambda: js.gather(plain, plain, mode="drop", fill_value=masked),
            lambda: js.scatter_add(plain, plain, masked),
            lambda: js.scatter_add([0.0], [0], np.ma.masked),
            lambda: js.segment_count(masked),
            lambda: js.gather_reduce(plain, masked, plain),
            lambda: js.gather_reduce(plain, plain, plain, weights=masked),
            lambda: js.Segments.from_lengths(masked),
        ):
            with self.assertRaisesRegex(TypeError, "has masked entries"):
                call()

    def test_missing_indices_are_skipped_and_negative_ones_kept(self):
        floats = np.float32([-1, nan, 1])
        masked = np.ma.masked_equal(np.int8([-1, 9, 1]), 9)
        for x, remedy in (
            (floats, "np.nan_to_num(np.float64(x), nan=2**31 - 1).astype(int)"),
            (masked, "x.astype(int).filled(2**31 - 1)"),
        ):
            with self.assertRaisesRegex(TypeError, re.escape(remedy)):
                js.gather([1, 2, 3], x)
            assert_close(js.gather([1, 2, 3], eval(remedy), mode="drop"), [3, 0, 2])

    def test_tuples_of_arrays(self):
        indices = np.array([0, 2]), jnp.array([1, 0])
        with self.assertRaisesRegex(TypeError, "indices is a tuple of arrays.*jnp.stack"):
            js.scatter_nd(jnp.zeros((3, 3)), indices, [5, 7])
        with self.assertRaisesRegex(TypeError, "data is a tuple of arrays.*jax.tree.map"):
            jax.jit(lambda pair: js.segment_sum(pair, [0, 0]))(indices)
        for others in (([0, 2], [1, 0]), (range(2), [1, 0])):
            with self.assertRaisesRegex(TypeError, "indices is a tuple of arrays"):
                js.gather_nd(jnp.zeros((3, 3)), others)
        with self.assertRaisesRegex(TypeError, "the array that it holds"):
            js.gather_slices([1, 2], np.nonzero([0, 1]))
        stacked = jnp.stack(jnp.broadcast_arrays(*indices), axis=-1)
        assert_close(js.scatter_nd(jnp.zeros((3, 3)), stacked, [5, 7])[indices], [5, 7])
        assert_close(js.gather_nd(np.eye(3), (jnp.array(1), np.int8(1))), 1)  # one point

    @parameterized.parameters(
        ([0.0, 1], r"whole numbers, so use \.astype\(int\)"),
        ([0, nan], r"np.nan_to_num\(x, nan=-1\)"),
        ([0.5, 1], "pandas.factorize"),
        ([0, inf], "pandas.factorize"),
        (np.array(["a", nan], object), "pandas.factorize"),
        (["a", "b"], "pandas.factorize"),
        ([True, False], "one segment of False"),
    )
    def test_ids_that_are_not_integers(self, ids, remedy):
        with self.assertRaisesRegex(TypeError, remedy):
            js.segment_sum([1, 2], ids)
