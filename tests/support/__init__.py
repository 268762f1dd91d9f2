"""Helpers that several test modules share."""

import math
import os
import pathlib
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import NamedSharding, PartitionSpec

import jaxscatter as js

ON_CPU = ("xla", "native")
ON_GPU = jax.default_backend() == "gpu"
IMPLEMENTATIONS = ("xla", "gpu") if ON_GPU else ON_CPU
REDUCTIONS = ("update", "add", "sub", "mul", "mean", "min", "max")
ROOT = pathlib.Path(__file__).parents[2]


class Library:
    """The package's functions, on one implementation."""

    def __init__(self, implementation):
        self.implementation = implementation

    def __getattr__(self, name):
        return partial(getattr(js, name), implementation=self.implementation)


def on_both(**axes):
    """Runs a test on each implementation, for every combination of `axes`."""
    return parameterized.product(implementation=IMPLEMENTATIONS, **axes)


def assert_close(actual, expected, tolerance=None, message=""):
    """Integers must be equal, and floats within a few roundings of the actual dtype."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, message
    if not jnp.issubdtype(actual.dtype, np.inexact):
        np.testing.assert_array_equal(actual, expected, message)
        return
    if tolerance is None:
        tolerance = float(jnp.finfo(actual.dtype).eps) * (1 if actual.itemsize < 4 else 32)
    wide = complex if "c" in (actual.dtype.kind, expected.dtype.kind) else float
    actual, expected = actual.astype(wide), expected.astype(wide)
    if wide is complex:  # which part of a complex number is infinite or NaN is not specified
        actual, expected = (np.where(np.isfinite(x), x, np.nan) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=message)


def assert_trees_close(actual, expected, tolerance=None):
    jax.tree.map(lambda a, b: assert_close(a, b, tolerance), actual, expected)


def assert_refused(function, *arguments, match="out of range"):
    """For an error in a running program. JAX's fast path makes it a ValueError."""
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"OUT_OF_RANGE: .*{match}"):
        jax.block_until_ready(function(*arguments))


def lowered_text(function, *arguments, platform="cpu"):
    """Without the hashes in the kernels' names, which can spell a dtype such as f64."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    return re.sub(r"(@jaxscatter\S*[._])[0-9a-f]{32}", r"\1", text)


def uses_kernel(text):
    return "custom_call @jaxscatter_" in text


def placed(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def cpu_mesh(shape, *axis_types):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], axis_types, devices=devices)


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
