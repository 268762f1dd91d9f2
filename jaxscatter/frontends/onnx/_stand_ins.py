"""Replacements for the JAX operations that jax2onnx refuses or onnxruntime cannot run.

They apply only inside this package's modules and only during an export. jax2onnx keeps what is
traced meanwhile apart in the caches of `jit`.
"""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxscatter._layout import Shape
from jaxscatter._ops import indices
from jaxscatter._primitives import duplicates, product
from jaxscatter.frontends.onnx._nodes import selected_as

# While it traces, jax2onnx swaps much of `jax.numpy` for versions that differ in corners: its
# `where` cannot be differentiated beside integers. This copy is made before that.
jnp: Any = SimpleNamespace(**vars(jax.numpy))


def _where(condition: Any, x: Any, y: Any) -> jax.Array:
    """Unlike `_nodes.where`, this can be batched and differentiated."""
    dtype = jnp.result_type(x, y)
    if selected_as(dtype) == dtype:
        return jnp.where(condition, x, y)
    with jax.enable_x64(True):
        x, y = (jnp.asarray(each, dtype).astype(selected_as(dtype)) for each in (x, y))
        return jnp.where(condition, x, y).astype(dtype)


def _broadcast_to(x: Any, shape: Shape, **options: Any) -> jax.Array:
    """onnxruntime cannot expand bfloat16, nor jax2onnx to a length that no array has yet."""
    x = jnp.asarray(x)
    for size in shape:
        if jax.export.is_symbolic_dim(size) and not str(size).isidentifier():
            lax.broadcasted_iota(np.int32, (size,), 0)
    if x.dtype != jnp.bfloat16 or x.shape == shape:
        return jnp.broadcast_to(x, shape, **options)
    return jnp.broadcast_to(x.astype(np.float32), shape, **options).astype(x.dtype)


def _divmod(x: jax.Array, divisor: Any) -> tuple[jax.Array, jax.Array]:
    """For integers and positive divisors. jax2onnx's remainder refuses symbolic shapes."""
    x, divisor = jnp.broadcast_arrays(x, jnp.asarray(divisor, x.dtype))
    truncated = lax.div(x, divisor)
    quotient = truncated - (x < truncated * divisor).astype(x.dtype)
    return quotient, x - quotient * divisor


def _doubling_scan(combine: Callable[[Any, Any], Any], items: Any, reverse: bool, axis: int) -> Any:
    """`lax.associative_scan` in steps that each combine every item with one twice as far back."""
    length = jax.tree.leaves(items)[0].shape[axis]

    def part(items: Any, start: int, stop: int) -> Any:
        if reverse:
            start, stop = length - stop, length - start
        return jax.tree.map(lambda x: lax.slice_in_dim(x, start, stop, axis=axis), items)

    def join(*parts: jax.Array) -> jax.Array:
        return lax.concatenate(parts[::-1] if reverse else parts, axis)

    for level in range((length - 1).bit_length()):
        step = 2**level
        combined = combine(part(items, 0, length - step), part(items, step, length))
        items = jax.tree.map(join, part(items, 0, step), combined)
    return items


def stand_ins() -> list[tuple[ModuleType, str, Any]]:
    """Each module, the name to replace in it, and the replacement."""
    names = [name for name in list(sys.modules) if name.startswith("jaxscatter.")]
    ours = [sys.modules[name] for name in names]
    return [
        *((module, "jnp", _JNP) for module in ours if getattr(module, "jnp", None) is jax.numpy),
        (duplicates, "lax", _LAX),  # JAX's scan pads between elements
        (indices, "report_to_checkify", lambda *_: None),  # does nothing outside `checkify` anyway
        (product, "_power_of_two", product.power_of_two_from_table),  # bit casts need opset 26
        (product, "_exponent", product.exponent_from_logarithm),
    ]


_OWN = {
    "where": _where,
    "broadcast_to": _broadcast_to,
    "divmod": _divmod,
    "remainder": lambda x, divisor: _divmod(x, divisor)[1],
    "right_shift": lambda x, bits: _divmod(x, 2**bits)[0],  # ONNX shifts only unsigned integers
    # With `x` first. jax2onnx gives a maximum of two one-element constants the first one's rank.
    "clip": lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high),
}
_JNP = SimpleNamespace(**vars(jnp) | _OWN)
_LAX = SimpleNamespace(**vars(lax) | {"associative_scan": _doubling_scan})
