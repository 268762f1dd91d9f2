"""One call of each kind, on arrays whose axes have names, for the tests of transformations.

The axes are batch, node (the indexed one), edge and feature.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from jaxscatter._lowering import target

SIZES = {"b": 2, "n": 12, "e": 40, "f": 6, "1": 1}


@dataclasses.dataclass
class Call:
    """`function` takes arrays of floats with the axes `floats`, and then arrays of indices."""

    function: Callable
    floats: tuple
    indices: tuple

    @property
    def axes(self):
        return self.floats + self.indices

    def arguments(self, padded=False, **sizes):
        """Values tie often, and their products are exact. `padded` adds padding and bad indices."""
        random, sizes = np.random.default_rng(0), SIZES | sizes
        shapes = {axes: [sizes[axis] for axis in axes] for axes in self.axes}
        floats = [random.choice([1, -1, 2, 0.5, -0.5], shapes[axes]) for axes in self.floats]
        ends = [random.integers(0, sizes["n"] + 2 * padded, shapes[axes]) for axes in self.indices]
        return [*map(np.float32, floats), *map(np.int32, ends)]

    def marked(self, *arguments, **options):
        """`with_gradients` on one device, which marks a bad index as several devices do."""
        with target.without_raising():
            return jax.device_get(jax.jit(partial(self.with_gradients, **options))(*arguments))

    def with_gradients(self, *arguments, function=None, **options):
        count, function = len(self.floats), partial(function or self.function, **options)
        result, pull = jax.vjp(lambda *xs: function(*xs, *arguments[count:]), *arguments[:count])
        if result.dtype != np.float32:
            return result
        return result, pull(jnp.cos(jnp.where(jnp.isfinite(result), result, 0)))


def _scatter(function, reduction, data, updates, indices, **options):
    return function(
        data, indices, updates, reduction=reduction, include_self=reduction != "mean", **options
    )


def _segments(name, data, ids, **options):
    return getattr(js, f"segment_{name}")(data, ids, SIZES["n"], axis=1, **options)


def _messages(reduction, data, weights, sources, ids, **options):
    options |= {"weights": weights, "reduction": reduction}
    return js.gather_reduce(data, sources, ids, data.shape[0], **options)


_SLICES, _ELEMENTS = (partial(f, axis=1) for f in (js.scatter_slices, js.scatter_elements))
_STATISTICS = "sum prod min max mean var std argmin argmax logsumexp softmax log_softmax"

CALLS = {
    "gather_slices": Call(partial(js.gather_slices, axis=1), ("bnf",), ("e",)),
    "gather_elements": Call(partial(js.gather_elements, axis=1), ("bnf",), ("bef",)),
    "gather_nd": Call(
        partial(js.gather_nd, batch_dims=1, fill_value=np.zeros(1, "f4")), ("bnf",), ("be1",)
    ),
    **{
        f"scatter_slices {x}": Call(partial(_scatter, _SLICES, x), ("bnf", "bef"), ("e",))
        for x in ("update", "sub", "mean", "max")
    },
    **{
        f"scatter_elements {x}": Call(partial(_scatter, _ELEMENTS, x), ("bnf", "bef"), ("bef",))
        for x in ("update", "add", "mul")
    },
    "scatter_nd min": Call(
        partial(_scatter, partial(js.scatter_nd, batch_dims=1), "min"), ("bnf", "bef"), ("be1",)
    ),
    **{f"segment_{x}": Call(partial(_segments, x), ("bef",), ("e",)) for x in _STATISTICS.split()},
    "segment_count": Call(partial(js.segment_count, num_segments=SIZES["n"]), (), ("e",)),
    **{
        f"gather_reduce {x}": Call(partial(_messages, x), ("nbf", "eb"), ("e", "e"))
        for x in ("add", "mean", "max")
    },
}
# The rest share their primitives and rules with one of these.
MAIN = [name for name in CALLS if not name.endswith(("_min", "_var", "argmin", "log_softmax"))]
