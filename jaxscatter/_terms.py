"""Terms: element-wise functions that are evaluated inside a scatter or gather.

A term is a hashable function of real scalars, written with the `lax` operations that
`_cpu.arithmetic` can translate. It sees narrow floats as float32.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxscatter._layout import Side

Term = Callable[..., jax.Array]
Sided = Sequence[tuple[Side, jax.Array]]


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


@dataclasses.dataclass(frozen=True)
class AmongWinners:
    """`payload` where `term` has the value of the first argument, and zero elsewhere.

    `term` takes the next `arity` arguments, and `payload` takes those and the rest.
    """

    term: Term
    arity: int
    payload: Term

    def __call__(self, best: jax.Array, *arguments: jax.Array) -> jax.Array:
        return if_winner(self.term(*arguments[: self.arity]), best, self.payload(*arguments))


def identity(x: jax.Array) -> jax.Array:
    return x


def one(x: jax.Array, *_: jax.Array) -> jax.Array:
    return jnp.ones_like(x, jnp.int32)


def matches(candidate: jax.Array, best: jax.Array) -> jax.Array:
    """Whether `candidate` won the minimum or maximum `best`. NaN always wins."""
    return lax.eq(candidate, best) | lax.ne(candidate, candidate)


def if_winner(candidate: jax.Array, best: jax.Array, payload: jax.Array) -> jax.Array:
    return lax.select(matches(candidate, best), payload, jnp.zeros_like(payload))
