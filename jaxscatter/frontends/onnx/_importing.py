"""ONNX nodes as calls of the public functions."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxscatter._ops.forms import as_integer
from jaxscatter._ops.gathers import gather_elements, gather_nd, gather_slices
from jaxscatter._ops.scatters import scatter_elements, scatter_nd
from jaxscatter.frontends.onnx._extras import needs
from jaxscatter.frontends.onnx._tensor_scatter import tensor_scatter

if TYPE_CHECKING:
    import onnx

NEWEST_OPSET = 29
# The opset that introduced each value of a string attribute.
REDUCTION_OPSETS = {"none": 1, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}
_CHOICES = {"reduction": REDUCTION_OPSETS, "mode": {"linear": 24, "circular": 24}}


class Operator(NamedTuple):
    """An ONNX operator.

    Attributes:
      function: takes its inputs by position and its attributes by name, with ONNX's defaults.
      attributes: the opset from which each may be set.
    """

    function: Callable[..., jax.Array]
    opsets: range
    attributes: dict[str, int]


def _since(opset: int) -> range:
    return range(opset, NEWEST_OPSET + 1)


OPERATORS = {
    "Gather": Operator(gather_slices, _since(1), {"axis": 1}),
    "GatherElements": Operator(gather_elements, _since(11), {"axis": 11}),
    "GatherND": Operator(gather_nd, _since(11), {"batch_dims": 12}),
    "Scatter": Operator(scatter_elements, range(9, 11), {"axis": 9}),
    "ScatterElements": Operator(scatter_elements, _since(11), {"axis": 11, "reduction": 11}),
    "ScatterND": Operator(scatter_nd, _since(11), {"reduction": 11}),
    "TensorScatter": Operator(tensor_scatter, _since(24), {"axis": 24, "mode": 24}),
}


def import_node(node: onnx.NodeProto, opset: int) -> Callable[..., jax.Array]:
    """A JAX function of the node's inputs, which can be jitted, batched and differentiated.

    An index out of range is treated as with `mode="strict"`.

    Args:
      node: a Gather, GatherElements, GatherND, Scatter, ScatterElements, ScatterND or
        TensorScatter node.
      opset: the model's version of the default operator set.

    Raises:
      ValueError: if `opset` lacks the operator, one of its attributes or its reduction.
    """
    with needs("onnx", "import_node"):
        import onnx
    if not isinstance(node, onnx.NodeProto):
        raise TypeError(
            f"import_node: node must be an onnx.NodeProto, but is a {type(node).__name__}. Pass "
            "one of model.graph.node, or see register_jaxonnxruntime for a whole model."
        )
    opset = as_integer("import_node", "opset", opset)
    operator = _operator(node.domain, node.op_type, opset)
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    for name, value in attributes.items():
        if name not in operator.attributes or opset < operator.attributes[name]:
            raise ValueError(
                f"import_node: {node.op_type} has no attribute '{name}' in opset {opset}."
            )
        if name in _CHOICES:
            attributes[name] = _choice(node.op_type, name, value, opset)
    return partial(operator.function, **attributes)


def _operator(domain: str, op_type: str, opset: int) -> Operator:
    if domain not in ("", "ai.onnx") or op_type not in OPERATORS:
        raise ValueError(
            f"import_node: the node is a {'.'.join(filter(None, (domain, op_type)))}, but must be "
            f"one of {', '.join(OPERATORS)} in ONNX's default domain."
        )
    opsets = OPERATORS[op_type].opsets
    if opset not in opsets:
        successor = " ScatterElements replaces it." if op_type == "Scatter" and opset > 10 else ""
        raise ValueError(
            f"import_node: opset is {opset}, but {op_type} is known in opsets {opsets[0]} to "
            f"{opsets[-1]}.{successor}"
        )
    return OPERATORS[op_type]


def _choice(op_type: str, attribute: str, value: Any, opset: int) -> str:
    choices, text = _CHOICES[attribute], value.decode() if isinstance(value, bytes) else str(value)
    available = [choice for choice, since in choices.items() if since <= opset]
    if text not in available:
        later = f" It needs opset {choices[text]}." if text in choices else ""
        raise ValueError(
            f"import_node: {op_type} has {attribute}={text!r}, but opset {opset} has only "
            f"{', '.join(map(repr, available))}.{later}"
        )
    return "update" if text == "none" else text
