"""Terms: element-wise functions that are evaluated inside a scatter or gather.

A term is a hashable function of real scalars, written with the `lax` operations that
`_cpu.arithmetic` can translate. It sees narrow floats as float32.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Term = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Derivative:
    """The tangent of `term` along one argument, as a term that takes the tangent last."""

    term: Term
    argument: int

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        *primals, tangent = arguments
        before, after = primals[: self.argument], primals[self.argument + 1 :]
        varied = primals[self.argument]
        return jax.jvp(lambda x: self.term(*before, x, *after), (varied,), (tangent,))[1]


def matches(candidate: jax.Array, best: jax.Array) -> jax.Array:
    """Whether `candidate` won the minimum or maximum `best`. NaN always wins."""
    return lax.eq(candidate, best) | lax.ne(candidate, candidate)


def if_winner(candidate: jax.Array, best: jax.Array, payload: jax.Array) -> jax.Array:
    return lax.select(matches(candidate, best), payload, jnp.zeros_like(payload))
