"""Replacements for the equations of JAX that jax2onnx gets wrong or onnxruntime cannot run.

They apply to the whole program, since `vmap` and `grad` leave no border around our part of it. So
each keeps the primitive's meaning, and is used only where it is needed. It must be legal itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxscatter.frontends.onnx import _bit_casts as bit_casts
from jaxscatter.frontends.onnx._nodes import SELECTED_AS, pad, where

_BIT_CAST_OPSET = 26


class _Call(NamedTuple):
    """The types of an equation's arguments and first result, and what else decides its fate."""

    arguments: list[Any]
    result: Any
    params: dict[str, Any]
    opset: int


def _is_symbolic(call: _Call) -> bool:
    return any(map(jax.export.is_symbolic_dim, call.result.shape))


def _lacks_where(call: _Call) -> bool:
    return call.result.dtype.name in SELECTED_AS


def _select(which: jax.Array, no: jax.Array, yes: jax.Array) -> jax.Array:
    return where(which, yes, no)


def _where(condition: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    dtype = jnp.result_type(x, y)
    return where(condition.astype(bool), x.astype(dtype), y.astype(dtype))


def _broadcast(x: jax.Array, **params: Any) -> jax.Array:
    """onnxruntime cannot expand bfloat16. A symbolic length needs only the plugin's precautions."""
    wide = x.astype(np.float32) if x.dtype == jnp.bfloat16 else x
    return lax.broadcast_in_dim_p.bind(wide, **params).astype(x.dtype)


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    """jax2onnx's refuses symbolic shapes, and gives the result the shape of `x`."""
    return lax.sub(x, lax.mul(lax.div(x, y), y))


def _shift_left(x: jax.Array, count: jax.Array) -> jax.Array:
    """ONNX shifts only unsigned integers."""
    unsigned = f"u{x.dtype.itemsize}"
    return lax.shift_left(x.astype(unsigned), count.astype(unsigned)).astype(x.dtype)


def _pad(x: jax.Array, value: jax.Array, *, padding_config: Any) -> jax.Array:
    """ONNX pads only at the ends, so the gaps of `lax.associative_scan` go along a new axis."""
    lows, highs, gaps = zip(*padding_config, strict=True)
    for axis, gap in enumerate(gaps):
        if gap and (length := x.shape[axis]) != 0:
            x = lax.expand_dims(x, [axis + 1])
            x = pad(x, value, [0] * x.ndim, [gap * (n == axis + 1) for n in range(x.ndim)])
            x = lax.collapse(x, axis, axis + 2)
            x = lax.slice_in_dim(x, 0, length * (gap + 1) - gap, axis=axis)
    return pad(x, value, lows, highs)


def _loses_rank(call: _Call) -> bool:
    """jax2onnx gives an extreme of two one-element constants the first one's rank."""
    return call.arguments[0].ndim < call.result.ndim and set(call.result.shape) == {1}


_REPLACEMENTS: dict[str, tuple[Callable[[_Call], bool], Callable[..., jax.Array]]] = {
    "bitcast_convert_type": (
        lambda call: (
            call.opset < _BIT_CAST_OPSET
            and {call.arguments[0].dtype.name, call.result.dtype.name} in bit_casts.PAIRS
        ),
        bit_casts.convert,
    ),
    "broadcast_in_dim": (
        lambda call: _is_symbolic(call) or call.result.dtype == jnp.bfloat16,
        _broadcast,
    ),
    "jax.numpy.where": (_lacks_where, _where),  # a primitive of jax2onnx's
    "max": (_loses_rank, lambda x, y: lax.max(y, x)),
    "min": (_loses_rank, lambda x, y: lax.min(y, x)),
    "pad": (
        lambda call: any(gap for *_, gap in call.params["padding_config"]),
        _pad,
    ),
    "rem": (lambda call: jnp.issubdtype(call.result.dtype, np.integer), _remainder),
    "select_n": (
        lambda call: (
            _lacks_where(call) and len(call.arguments) == 3 and call.arguments[0].dtype == bool
        ),
        _select,
    ),
    "shift_left": (lambda call: call.result.dtype.kind == "i", _shift_left),
}


def replacement_for(eqn: JaxprEqn, opset: int) -> Callable[..., jax.Array] | None:
    """The function of the equation's arguments that is exported in its place, if it needs one."""
    if eqn.primitive.name not in _REPLACEMENTS:
        return None
    is_needed, replacement = _REPLACEMENTS[eqn.primitive.name]
    call = _Call([var.aval for var in eqn.invars], eqn.outvars[0].aval, eqn.params, opset)
    return partial(replacement, **eqn.params) if is_needed(call) else None
