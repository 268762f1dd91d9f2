"""The lowering of a sealed call, which is that of its jaxpr."""

from jax.interpreters import mlir

from jaxscatter._lowering.pipeline import register
from jaxscatter._primitives.sealed import sealed_p, unsealed

register(sealed_p, mlir.lower_fun(unsealed, multiple_results=False))
