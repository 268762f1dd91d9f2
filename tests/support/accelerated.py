"""What the tests of `accelerate` share."""

import math
import re

import jax
import numpy as np

BUDGET = 2048  # bytes, so that small chains run in blocks


def assert_agree(actual, expected, tolerance=1e-4):
    """Sums may be reordered, so each array's error is judged against its largest element."""

    def compare(path, a, b):
        where = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), where
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert np.isfinite(b).all(), where
        np.testing.assert_allclose(a, b, 0, tolerance * abs(b).max(initial=0), err_msg=where)

    jax.tree.map_with_path(compare, actual, expected)


def largest_array(compiled):
    """The most elements of any array in a compiled program, inside fusions too."""
    shapes = re.findall(r"\b(?:pred|[a-z]+\d+)\[([\d,]+)\]", compiled.as_text())
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def loops(function, *arguments, platform="cpu"):
    lowered = function.trace(*arguments).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("stablehlo.while")
