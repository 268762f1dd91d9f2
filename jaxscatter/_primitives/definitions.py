"""The gather and scatter primitives, and the functions that bind them.

With `Indexing.check`, each behaves as if it stood between the guards of `guards`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import xla
from jax.typing import ArrayLike

from jaxscatter._layout import Indexing, Shape
from jaxscatter._meshes import bind
from jaxscatter._primitives import shapes
from jaxscatter._reductions import Reduction


def define(name: str, shape_rule: Any, *, multiple_results: bool = False) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(shape_rule)
    return primitive


gather_p = define("jaxscatter_gather", shapes.gather_shape_rule)
scatter_p = define("jaxscatter_scatter", shapes.scatter_shape_rule)


def gather(
    table: jax.Array,
    indices: jax.Array,
    indexing: Indexing,
    shape: Shape,
    fill: bytes | None = None,
) -> jax.Array:
    """Reads values of the given `shape`. An index out of range reads `fill`, or zero."""
    return bind(gather_p, table, indices, indexing=indexing, shape=shape, fill=fill)


def scatter(
    table: jax.Array,
    updates: jax.Array,
    indices: jax.Array,
    indexing: Indexing,
    reduction: Reduction,
    *,
    include_self: bool = True,
) -> jax.Array:
    """Folds `updates` into `table`. An index out of range is dropped.

    Args:
      include_self: if false, the caller has put the reduction's identity wherever an update lands,
        and that value takes no part in a mean's count or in a tie.
    """
    params = {"reduction": reduction, "include_self": include_self}
    return bind(scatter_p, table, updates, indices, indexing=indexing, **params)


def full(shape: Shape, value: ArrayLike) -> jax.Array:
    """A constant array with the dtype of `value`. The CPU kernels never materialise it."""
    return jnp.broadcast_to(value, shape)
