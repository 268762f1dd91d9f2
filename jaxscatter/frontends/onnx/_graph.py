"""What the graph that jax2onnx has built so far says about a value, and repairs to it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

_SEEN = "jaxscatter_seen"
_BROADCAST = "bcast_reshape_out"
_KEEP_ORDER = ("Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def without_detour(value: ir.Value) -> ir.Value:
    """The same tensor from before any reshapes that cancel, as those to the canonical form do."""
    if value.shape is None or value.shape.has_unknown_dim():
        return value
    return [source for source in _sources(value) if source.shape == value.shape][-1]


def constant(value: ir.Value) -> np.ndarray | None:
    """The elements of `value`, if it is a constant that has at most been reshaped."""
    *_, source = _sources(value)
    tensor = None if source.is_graph_input() else ir.convenience.get_const_tensor(source)
    if tensor is None or value.shape is None or not value.shape.is_static():
        return None
    shape = value.shape.numpy()
    return tensor.numpy().reshape(shape) if tensor.size == np.prod(shape) else None


def new_reshapes(graph: ir.Graph) -> list[ir.Node]:
    """The reshapes that were added since the last call."""
    added = list(itertools.takewhile(lambda node: _SEEN not in node.meta, reversed(graph)))
    for node in added:
        node.meta[_SEEN] = True
    return [node for node in added if node.op_type == "Reshape"]


def allow_zero(reshape: ir.Node) -> None:
    """If jax2onnx reshapes to broadcast, it lets a length of 0 mean "as in the input"."""
    if _BROADCAST in (reshape.outputs[0].name or ""):
        reshape.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)


def pin(reshape: ir.Node, builder: Any) -> None:
    """jax2onnx takes any symbol to equal any length, and then cancels reshapes that it must not.

    An example is (B, T) to (B*T,) to (B*T, 1). A second reader prevents that, and is later removed
    as unused.
    """
    (result,) = reshape.outputs
    if result.shape is None or not result.shape.is_static():
        builder.op("Identity", [result])


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """`value`, and then those that it is reshaped or repeated from."""
    yield value
    node = value.producer()
    if node is None or node.domain or (source := next(iter(node.inputs), None)) is None:
        return
    order = list(node.attributes.get_ints("perm") or ()) if node.op_type == "Transpose" else []
    if node.op_type in _KEEP_ORDER or (order and order == sorted(order)):
        yield from _sources(source)
