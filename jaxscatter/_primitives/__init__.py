"""The primitives. Importing this package registers their transformation rules."""

from jaxscatter._primitives import batching, derivatives, taylor
from jaxscatter._primitives.definitions import fused, gather, scatter

__all__ = ["batching", "derivatives", "fused", "gather", "scatter", "taylor"]
