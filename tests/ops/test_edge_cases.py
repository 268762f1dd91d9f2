"""Calls whose right answer is known, and easy to get wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from tests.support import IMPLEMENTATIONS, Library, assert_close
from tests.support.transforms import grad

inf, nan = np.inf, np.nan


def jvp(function, x, tangent):
    return jax.jvp(function, (jnp.array(x, np.float32),), (jnp.array(tangent, np.float32),))[1]


def zeros(count):
    return np.zeros(count, np.int32)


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


class EdgeCaseTest(parameterized.TestCase):
    @parameterized.product(fault=list(FAULTS), implementation=IMPLEMENTATIONS)
    @pytest.mark.sample(16)
    def test_fault(self, fault, implementation):
        compute, expected = FAULTS[fault]
        assert_close(compute(Library(implementation)), expected, 1e-7)
