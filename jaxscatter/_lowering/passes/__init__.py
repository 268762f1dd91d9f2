"""Passes. Each rewrites a call as simpler calls of the primitives, which are lowered in turn."""
