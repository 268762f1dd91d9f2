"""Statistics whose kernels take the edges in the order of their positions."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._cpu import schedule
from tests.support import assert_close, fake_xla, reference

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("name", "row", "dtype"),
    [("std", (37,), "i4"), ("logsumexp", (3, 11), "i2"), ("softmax", (32,), "i4")],
)
def test_they_match_the_reference_with_padding_and_a_hot_segment(name, row, dtype, monkeypatch):
    monkeypatch.setattr(schedule, "UNCACHED_BYTES", 0)
    random, length = np.random.default_rng(0), 1100
    ids = np.where(random.random(6000) < 0.3, 7, random.integers(-1, length + 1, 6000)).astype(
        dtype
    )
    data = random.uniform(0.5, 1.5, (len(ids), *row)).astype("f4")
    data[(ids < 0) | (ids == length)] = np.nan
    function, runtime = (
        partial(getattr(js, f"segment_{name}"), num_segments=length),
        fake_xla.Runtime(3),
    )
    with runtime.installed():
        actual = jax.block_until_ready(jax.jit(function)(data, ids))
    assert_close(actual, reference.segments(name, data, ids, length, 0), 1e-5)
    assert any(getattr(x, "loop", "") == "bounds" for _, kernels in runtime.plans for x in kernels)
