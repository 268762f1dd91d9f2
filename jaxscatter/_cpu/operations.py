"""The operations that a kernel's body may hold. What is not in this table is declined."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxscatter._dtypes import is_narrow_float, kind

_BITS = ("bool", "integer")
_NUMBERS = ("integer", "float", "complex")
_ORDERED = ("bool", "integer", "float")
_ALL = (*_ORDERED, "complex")

# The kinds of dtype on which `arithmetic` computes exactly what JAX does, or to rounding. It also
# has shifts and bit casts for our own steps, which stay within the ranges that those are right for.
KINDS = {
    **dict.fromkeys(("add", "add_any", "sub", "mul", "neg"), _NUMBERS),
    **dict.fromkeys(("eq", "ne", "lt", "gt", "min", "max"), _ORDERED),
    **dict.fromkeys(("and", "or", "xor"), _BITS),
    **dict.fromkeys(("div", "exp"), ("float",)),
    **dict.fromkeys(("broadcast_in_dim", "stop_gradient", "select_n"), _ALL),
}


def why_not(jaxpr: Any, conversions: Iterable[tuple[np.dtype, np.dtype]]) -> str | None:
    """For a jaxpr without calls, whose inputs and outputs need `conversions`."""
    conversions = list(conversions)
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [x.aval for x in equation.invars]
        if any(x.aval.shape for x in (*equation.invars, *equation.outvars)):
            return f"its `{name}` works on more than single numbers"
        if name == "convert_element_type":
            conversions.append((inputs[0].dtype, equation.outvars[0].aval.dtype))
        elif name == "select_n" and (len(inputs) != 3 or inputs[0].dtype != bool):
            return "the kernels select only by a bool"
        elif name not in KINDS:
            return f"the kernels have no `{name}`"
        elif kind(inputs[-1].dtype) not in KINDS[name] or is_narrow_float(inputs[-1].dtype):
            return f"the kernels have no `{name}` for {inputs[-1].dtype}"
    for source, target in conversions:
        if not _converts(source, target):
            return f"the kernels cannot convert {source} to {target} for arithmetic"
    return None


def _converts(source: np.dtype, target: np.dtype) -> bool:
    if any(is_narrow_float(x) and x.itemsize == 1 for x in (source, target)):
        return False
    return kind(source) == kind(target) or (source.kind, target.kind) == ("i", "f")
