"""Lowering of the primitives. `pipeline` explains how, and `rules` has each one's steps."""
