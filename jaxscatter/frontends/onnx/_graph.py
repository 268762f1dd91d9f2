"""What the graph that jax2onnx has built so far says about a value."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

_SEEN = "jaxscatter_seen"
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


def new_symbolic_reshapes(graph: ir.Graph) -> list[ir.Value]:
    """The results of the reshapes of symbolic shapes that were added since the last call."""
    added = list(itertools.takewhile(lambda node: _SEEN not in node.meta, reversed(graph)))
    for node in added:
        node.meta[_SEEN] = True
    results = [node.outputs[0] for node in added if node.op_type == "Reshape"]
    return [value for value in results if value.shape is None or not value.shape.is_static()]


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """`value`, and then those that it is reshaped or repeated from."""
    yield value
    node = value.producer()
    if node is None or node.domain or (source := next(iter(node.inputs), None)) is None:
        return
    order = list(node.attributes.get_ints("perm") or ()) if node.op_type == "Transpose" else []
    if node.op_type in _KEEP_ORDER or (order and order == sorted(order)):
        yield from _sources(source)
