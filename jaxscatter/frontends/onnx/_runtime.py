"""The operators as jaxonnxruntime handlers."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxscatter.frontends.onnx._extras import needs
from jaxscatter.frontends.onnx._importing import OPERATORS, import_node


def register_jaxonnxruntime() -> None:
    """Makes jaxonnxruntime run every operator of `import_node` with jaxscatter.

    That adds the scatters and GatherND, and replaces its own Gather and GatherElements, in the
    models that it converts from then on. Further calls do nothing.
    """
    with needs("onnx", "register_jaxonnxruntime"):
        # The last handler to be defined wins, so the built-in ones must come first.
        from jaxonnxruntime import onnx_ops  # noqa: F401
        from jaxonnxruntime.core import handler
    _define_handlers(handler)


@functools.cache  # also keeps the classes alive: jaxonnxruntime finds them by weak references
def _define_handlers(handler: Any) -> list[type]:
    members = {"handle": classmethod(_handle)}
    return [handler.register_op(op)(type(op, (handler.Handler,), members)) for op in OPERATORS]


def _handle(cls: Any, node: Any, inputs: Any) -> Callable[..., jax.Array]:
    return import_node(node.node_proto, cls.SINCE_VERSION)
