"""The `jit` that public functions run their traced part under."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

# A lowering rule can see how its arguments were made only if the call is inlined while tracing.
# That is what `inline=True` means until JAX has `Inline`.
_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def staged(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """Makes an eager call one dispatch, and leaves no trace in a caller's program."""
    return partial(jax.jit, static_argnums=static_argnums, inline=_WHILE_TRACING)
