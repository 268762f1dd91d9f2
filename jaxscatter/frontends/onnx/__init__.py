"""ONNX's scatters and gathers in JAX, and jaxscatter's functions in ONNX.

Importing this package imports none of its optional dependencies.
"""

from jaxscatter.frontends.onnx._hook import register_jax2onnx, register_with_exporter
from jaxscatter.frontends.onnx._importing import import_node
from jaxscatter.frontends.onnx._runtime import register_jaxonnxruntime

__all__ = ["import_node", "register_jax2onnx", "register_jaxonnxruntime"]

register_with_exporter()
