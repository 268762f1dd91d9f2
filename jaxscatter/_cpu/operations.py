"""The operations that a kernel's body may hold. What is not in this table is declined."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxscatter._cpu import elementary
from jaxscatter._dtypes import arithmetic_dtype, is_narrow_float, kind

_BITS = ("bool", "integer")
_NUMBERS = ("integer", "float", "complex")
_ORDERED = ("bool", "integer", "float")
_COMPARISONS = ("eq", "ne", "lt", "gt", "le", "ge")
_ALL = (*_ORDERED, "complex")

# The kinds of dtype on which `arithmetic` computes exactly what JAX does, or to rounding.
KINDS = {
    **dict.fromkeys(("add", "add_any", "sub", "mul", "neg"), _NUMBERS),
    **dict.fromkeys((*_COMPARISONS, "min", "max"), _ORDERED),
    **dict.fromkeys(("and", "or", "xor", "not"), _BITS),
    **dict.fromkeys(("abs", "div"), ("integer", "float")),
    **dict.fromkeys(("exp", "sqrt", "floor", "ceil", "round"), ("float",)),
    **dict.fromkeys(
        ("rem", "shift_left", "shift_right_logical", "shift_right_arithmetic"), ("integer",)
    ),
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


def why_not_on_rows(equation: Any) -> str | None:
    """For an element-wise equation in a tile, which holds no complex numbers."""
    name, dtypes = equation.primitive.name, [x.aval.dtype for x in equation.invars]
    if name == "select_n" and (len(dtypes) != 3 or dtypes[0].kind != "b"):
        return "the kernels select only by a bool"
    if name == "convert_element_type":
        return None
    if (
        name == "bitcast_convert_type"
        and dtypes[0].itemsize == equation.outvars[0].aval.dtype.itemsize
    ):
        return None
    if dtypes and kind(dtypes[-1]) in KINDS.get(name, ()):
        same = name == "select_n" or len(set(dtypes)) == 1
        result = np.dtype(bool) if name in _COMPARISONS else dtypes[-1]
        if same and equation.outvars[0].aval.dtype == result:
            return None
    if dtypes and elementary.definition(name, arithmetic_dtype(dtypes[0])):
        return None
    return f"the kernels have no `{name}` for {dtypes[0] if dtypes else 'rows'}"


def cost(name: str, dtype: np.dtype) -> int:
    """About how many instructions an operation takes."""
    is_long = name not in ("integer_pow", "square") and elementary.definition(name, dtype)
    return 16 if is_long or name == "exp" else 1


def _converts(source: np.dtype, target: np.dtype) -> bool:
    if any(is_narrow_float(x) and x.itemsize == 1 for x in (source, target)):
        return False
    return kind(source) == kind(target) or (source.kind, target.kind) == ("i", "f")
