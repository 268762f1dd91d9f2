"""Checks arrays of more than 2**31 elements. Too large for CI: run `python -m tests.huge`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

import jaxscatter as js
from tests.support import IMPLEMENTATIONS, assert_close

ROWS, WIDTH = 2**16 + 3, 2**15


def check(implementation):
    options = {"implementation": implementation}
    data = jnp.zeros((ROWS, WIDTH), np.int8)
    data = js.scatter_slices(data, [-1, 0, -1], 2, reduction="add", **options)
    data = js.scatter_add(data, np.full((ROWS, 2), -1), 3, axis=1, **options)
    assert_close(
        js.gather_nd(data, [[-1, 0], [-1, -1], [-2, -1], [0, 0]], **options), [4, 10, 6, 2]
    )

    backwards = js.gather_slices(data, np.arange(ROWS)[::-1], **options)
    assert_close(np.asarray(backwards)[[0, 1, -1], -2:], [[4, 10], [0, 6], [2, 8]])
    del backwards
    peaks = js.segment_max(data, np.arange(ROWS) // (ROWS - 1), **options)
    assert_close(peaks[:, -2:], [[2, 8], [4, 10]])

    with jax.enable_x64(True):
        flat, far = jnp.zeros(ROWS * WIDTH, np.int8), np.array([2**31 + 5, -1])
        flat = jax.jit(partial(js.scatter_add, **options), donate_argnums=0)(flat, far, 7)
        assert_close(np.asarray(flat)[[5, *far]], [0, 7, 7])
        assert_close(js.gather(flat, far, **options), [7, 7])


def main(_):
    for implementation in IMPLEMENTATIONS:
        check(implementation)
        print(f"{implementation}: right on {ROWS * WIDTH} elements")


if __name__ == "__main__":
    app.run(main)
