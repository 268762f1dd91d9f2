"""A short run of the random programs. `python -m tests.accelerate.fuzz` makes a long one."""

import pytest

import jaxscatter as js
from tests.accelerate import fuzz


@pytest.mark.sample(1)
@pytest.mark.parametrize("first", range(0, 48, 12))
def test_accelerate_agrees_with_jit(first):
    summary = fuzz.run(range(first, first + 12), js.accelerate)
    assert not summary.failures, "\n".join(summary.failures.values())
