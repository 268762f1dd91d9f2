"""Helpers for the tests of the PyTorch and torch_scatter front ends."""

import jax
import numpy as np

from tests.support import assert_close


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def integers(below, *shape):
    return np.random.default_rng((below, *shape)).integers(below, size=shape)


def assert_same(actual, expected):
    """The values, the shapes and the dtypes, as far as x64 allows."""
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert isinstance(ours, jax.Array)
        assert ours.dtype == jax.dtypes.canonicalize_dtype(theirs.dtype)
        assert_close(ours, theirs, 1e-5)


def _on_arrays(convert, tree):
    return jax.tree.map(lambda x: convert(x) if isinstance(x, np.ndarray) else x, tree)


def call_torch(function, arguments, keywords):
    import torch

    arguments, keywords = _on_arrays(lambda x: torch.tensor(x.copy()), (arguments, keywords))
    return jax.tree.map(torch.Tensor.numpy, function(*arguments, **keywords))


def call_exported(function, *arguments):
    """An exported program cannot raise, so it marks the result of a bad index."""
    return jax.export.export(jax.jit(function))(*arguments).call(*arguments)


def call_jitted(calls):
    """Runs each (function, arguments, keywords) in one program, with every array traced."""
    inputs = [call[1:] for call in calls]

    def run(arrays):
        traced = iter(arrays)
        pairs = zip(calls, _on_arrays(lambda _: next(traced), inputs), strict=True)
        return [call[0](*arguments, **keywords) for call, (arguments, keywords) in pairs]

    return jax.jit(run)([x for x in jax.tree.leaves(inputs) if isinstance(x, np.ndarray)])
