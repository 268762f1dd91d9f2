"""A primitive that stands for one ONNX node, so that export rules can be written in JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxscatter._layout import Shape

# onnxruntime's Where lacks these dtypes. A cast to the other one and back keeps every value.
SELECTED_AS = {
    "bool": np.uint8,
    "int16": np.int32,
    "uint16": np.int32,
    "uint64": np.int64,
    "bfloat16": np.float32,
}

node_p = Primitive("jaxscatter_onnx_node")
node_p.multiple_results = True
node_p.def_abstract_eval(lambda *_, results, **__: results)


def node(
    op_type: str, *inputs: ArrayLike, shape: Shape, dtype: Any, **attributes: Any
) -> jax.Array:
    """The result of an ONNX node. It can be traced and exported, and nothing else."""
    results, named = (ShapedArray(shape, dtype),), tuple(attributes.items())
    return node_p.bind(*inputs, op_type=op_type, attributes=named, results=results)[0]


def stable_sort(keys: jax.Array, axis: int) -> list[jax.Array]:
    """`jnp.sort` and `argsort`. The axis may be symbolic. TopK breaks ties by position."""
    results = ShapedArray(keys.shape, keys.dtype), ShapedArray(keys.shape, np.int64)
    count, named = jnp.array([keys.shape[axis]], np.int64), (("axis", axis), ("largest", 0))
    return node_p.bind(keys, count, op_type="TopK", attributes=named, results=results)


def pad(x: jax.Array, value: ArrayLike, lows: Sequence[Any], highs: Sequence[Any]) -> jax.Array:
    """`lax.pad` at the ends of axes that may be symbolic."""
    shape = tuple(map(sum, zip(lows, x.shape, highs, strict=True)))
    return node("Pad", x, jnp.array([*lows, *highs], np.int64), value, shape=shape, dtype=x.dtype)


def where(condition: jax.Array, x: Any, y: Any) -> jax.Array:
    """`jnp.where` for two arrays of one dtype, as a node that broadcasts them itself."""
    shape = jnp.broadcast_shapes(condition.shape, x.shape, y.shape)
    dtype = np.dtype(SELECTED_AS.get(x.dtype.name, x.dtype))
    chosen = node("Where", condition, x.astype(dtype), y.astype(dtype), shape=shape, dtype=dtype)
    return chosen.astype(x.dtype)
