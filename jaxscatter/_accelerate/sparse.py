"""The products of `jax.experimental.sparse`, as gathers and scatters.

They go by name, so that the module is not imported for programs that do not use it. A product with
BCSR is fast as it is, and its derivatives are products with BCOO.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxscatter._jaxprs import aval_of

NAMES = ("bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_extract")


def as_gathers(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A function of the equation's operands, or `None` for a layout that is left as it is."""
    if any(0 in aval_of(x).shape for x in equation.invars):
        return None
    if equation.primitive.name != "bcoo_dot_general":  # these are written in plain JAX
        return partial(equation.primitive.impl, **equation.params)
    data, indices, _ = map(aval_of, equation.invars)
    (own, other), (batch, other_batch) = equation.params["dimension_numbers"]
    shape, batches = equation.params["lhs_spinfo"].shape, indices.ndim - 2
    is_matrices = indices.shape[-1] == 2 and data.shape == indices.shape[:-1]
    is_stacked = data.shape[:-1] == tuple(shape[:batches]) and tuple(batch) in (
        (),
        tuple(range(batches)),
    )
    if not (is_matrices and is_stacked and len(own) == 1 and own[0] >= batches):
        return None
    column = own[0] - batches
    dtype = aval_of(equation.outvars[0]).dtype
    product: Callable[..., jax.Array] = partial(
        _product, column, shape[batches + 1 - column], dtype
    )
    for _ in range(batches):
        product = jax.vmap(product, (0, 0, 0 if batch else None))

    def run(data: jax.Array, indices: jax.Array, dense: jax.Array) -> jax.Array:
        first = [*other_batch, *other]
        return product(data, indices, jnp.moveaxis(dense, first, range(len(first))))

    return run


def _product(
    column: int, length: int, dtype: Any, data: jax.Array, indices: jax.Array, dense: jax.Array
) -> jax.Array:
    """An index past the end is padding, which reads zeros and writes nothing."""
    rows = dense.at[indices[:, column]].get(mode="fill", fill_value=0).astype(dtype)
    terms = lax.expand_dims(data, range(1, rows.ndim)).astype(dtype) * rows
    return (
        jnp.zeros((length, *dense.shape[1:]), dtype)
        .at[indices[:, 1 - column]]
        .add(terms, mode="drop")
    )
