"""The primitives. Importing this package registers their transformation rules."""

from jaxscatter._primitives import batching, derivatives, edge_derivatives, taylor
from jaxscatter._primitives.definitions import gather, scatter

__all__ = ["batching", "derivatives", "edge_derivatives", "gather", "scatter", "taylor"]
