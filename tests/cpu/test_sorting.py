"""The counting sort, against NumPy's stable one."""

from unittest import mock

import jax
import numpy as np
import pytest

from jaxscatter._cpu import schedule
from jaxscatter._lowering.backends import sweeps
from tests.support.fake_xla import Runtime

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("length", "values", "dtype", "threads"),
    [(1, 1, "i4", 2), (70, 999, "u2", 2), (200_003, 37, "u2", 5), (99_001, 20_000, "i4", 64)],
)
def test_it_is_stable_and_stays_in_bounds(length, values, dtype, threads):
    keys = np.random.default_rng(0).integers(0, values, length).astype(dtype)
    with (
        jax.enable_x64(),
        mock.patch.object(schedule, "thread_count", lambda: threads),
        Runtime(threads).installed(),
    ):
        order, offsets, in_order = sweeps.counting_sort(keys, values, gives_keys=True)
    np.testing.assert_array_equal(in_order, np.sort(keys))
    np.testing.assert_array_equal(order, np.argsort(keys, stable=True))
    np.testing.assert_array_equal(offsets, np.searchsorted(np.sort(keys), np.arange(values + 1)))
