"""Looks behind a kernel's arguments, since XLA cannot fuse anything into a custom call.

A kernel can broadcast, widen and weigh as it reads, so it gets the arrays from before that.
What is found here changes only the speed of a call, never its result.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxscatter._dtypes import kind

_WIDENED: Any = (jnp.bfloat16, "f2", "f4", "c8", "i1", "i2", "i4", "u1", "u2", "u4")
# XLA fuses none of these into a reader. It can fuse almost anything else.
_STORING = ("constant", "custom_call", "scatter", "while", "case", "dot_general", "convolution")
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


@dataclasses.dataclass(frozen=True)
class Origin:
    """An argument before its broadcasts and widening conversions.

    Attributes:
      aval: the type of `value`.
      shape: the shape to give `value`, with 1 on each axis that the argument repeats it along.
      writable: whether XLA could let a kernel overwrite the argument without copying it first.
    """

    value: Any
    aval: ShapedArray
    shape: tuple[int, ...]
    writable: bool


def find(value: Any, aval: ShapedArray) -> Origin:
    origin, dtype, stored = value, aval.dtype, aval.shape
    axes = list(range(aval.ndim))  # the argument's axis for each axis of `origin`
    while isinstance(origin, ir.OpResult):
        operation: Any = origin.owner.operation
        if operation.name == "stablehlo.broadcast_in_dim":
            moved = [axes[axis] for axis in operation.attributes["broadcast_dimensions"]]
            if moved != sorted(moved):
                break
            axes = moved
        elif operation.name == "stablehlo.convert" and (narrow := _widened_from(operation, dtype)):
            dtype = narrow
        else:
            break
        origin = operation.operands[0]
        stored = tuple(origin.type.shape)

    shape = [1] * aval.ndim
    for axis, size in zip(axes, stored, strict=True):
        shape[axis] = size
    whole = dtype == aval.dtype and math.prod(stored) == aval.size
    unsharded = aval.sharding.update(spec=[None] * len(stored))
    aval = aval.update(shape=stored, dtype=dtype, sharding=unsharded)
    return Origin(origin, aval, tuple(shape), whole and not _belongs_to_caller(origin))


def is_stored(value: Any) -> bool:
    """Whether `value` is sure to lie in memory. An inner function's argument may not."""
    if not isinstance(value, ir.OpResult):
        return _function_name(value) in (None, "main")
    operation = value.owner.operation
    if operation.name == "stablehlo.reshape":
        return is_stored(operation.operands[0])
    return operation.name.removeprefix("stablehlo.") in _STORING


def may_be_in_loop() -> bool:
    """Of the operation that is being lowered. An inner function may be called from a loop."""
    owner: Any = ir.InsertionPoint.current.block.owner.operation
    return owner.name != "func.func" or owner.attributes["sym_name"].value != "main"


def weighted(value: Any, aval: ShapedArray, inner: int) -> tuple[Any, Any] | None:
    """The factors of `value`, if it is rows over the last `inner` axes times one weight for each.

    Weights that vary within a row would cut it into pieces, which costs more than it saves.
    """
    if aval.dtype not in (np.float32, np.float64) or not isinstance(value, ir.OpResult):
        return None
    if value.owner.operation.name != "stablehlo.multiply":
        return None
    left, right = value.owner.operation.operands
    shape = min((find(factor, aval).shape for factor in (left, right)), key=math.prod)
    one_for_each_row = math.prod(shape[aval.ndim - inner :]) == 1 and math.prod(shape) < aval.size
    return (left, right) if one_for_each_row else None


def _widened_from(conversion: Any, wide: np.dtype) -> np.dtype | None:
    stored = conversion.operands[0].type.element_type
    for name in _WIDENED:
        narrow: np.dtype = np.dtype(name)
        exact = kind(narrow) == kind(wide) and narrow.itemsize < wide.itemsize
        if (
            exact
            and (narrow.kind, wide.kind) != ("i", "u")
            and mlir.dtype_to_ir_type(narrow) == stored
        ):
            return narrow
    return None


def _function_name(argument: Any) -> str | None:
    """`None` for the argument of a loop's body."""
    attributes = argument.owner.owner.operation.attributes
    return attributes["sym_name"].value if "sym_name" in attributes else None


def _belongs_to_caller(value: Any) -> bool:
    """Whether `value` is a constant, or an argument of the whole program that was not donated."""
    if isinstance(value, ir.OpResult):
        return value.owner.operation.name == "stablehlo.constant"
    if _function_name(value) != "main":
        return False
    attributes = value.owner.owner.operation.attributes
    own = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else ()
    return not any(name in own for name in _DONATED)
