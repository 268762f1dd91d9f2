"""Ways to differentiate and to batch a function under test."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def all_derivatives(function, *arguments):
    """The value, the Jacobian in both modes, and a Hessian in three. Each is a `vmap`."""
    numbers = tuple(range(len(arguments)))
    forward, reverse = partial(jax.jacfwd, argnums=numbers), partial(jax.jacrev, argnums=numbers)

    def loss(*arguments):
        return jnp.sin(function(*arguments)).sum()

    first = function, forward(function), reverse(function)
    second = forward(reverse(loss)), reverse(reverse(loss)), reverse(forward(loss))
    return jax.jit(lambda *arguments: [f(*arguments) for f in first + second])(*arguments)


def looped(function, mapped):
    def run(*arrays):
        rows = [[x[i] if m else x for x, m in zip(arrays, mapped, strict=True)] for i in range(3)]
        return np.stack([function(*row) for row in rows])

    return run


def subsets(count):
    return [mapped for mapped in itertools.product((False, True), repeat=count) if any(mapped)]


def grad(function, x, dtype=np.float32):
    return jax.grad(lambda x: function(x).sum().astype(np.float32))(jnp.array(x, dtype))
