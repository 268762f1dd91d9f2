"""Lowering of the primitives. Importing this package registers the rules."""

from jaxscatter._lowering import rules

__all__ = ["rules"]
