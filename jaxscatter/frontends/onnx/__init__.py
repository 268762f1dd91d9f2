"""ONNX's scatters and gathers in JAX, and jaxscatter's functions in ONNX.

Importing this package imports none of its optional dependencies.
"""

from jaxscatter.frontends.onnx._exporting import to_onnx
from jaxscatter.frontends.onnx._importing import import_node
from jaxscatter.frontends.onnx._runtime import register_jaxonnxruntime

__all__ = ["import_node", "register_jaxonnxruntime", "to_onnx"]
