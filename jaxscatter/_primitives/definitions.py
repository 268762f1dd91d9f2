"""The primitives and the functions that bind them. Indices are always the last arguments.

With `Indexing.check`, each behaves as if it stood between the guards of `guards`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import xla
from jax.typing import ArrayLike, DTypeLike

from jaxscatter._layout import Indexing, Shape
from jaxscatter._meshes import summed
from jaxscatter._primitives import shapes
from jaxscatter._reductions import Reduction
from jaxscatter._terms import Sided, Term


def define(name: str, shape_rule: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(shape_rule)
    return primitive


gather_p = define("jaxscatter_gather", shapes.gather_shape_rule)
scatter_p = define("jaxscatter_scatter", shapes.scatter_shape_rule)
fused_p = define("jaxscatter_fused", shapes.fused_shape_rule)


def bind(primitive: Primitive, *arguments: ArrayLike, **params: Any) -> Any:
    """Binds `primitive` with every argument varying over the same `shard_map` axes.

    Without that, the gradient of a replicated table read by sharded indices would miss its sum.
    """
    arguments = tuple(map(summed, arguments))
    varying = [jax.typeof(x).manual_axis_type.varying for x in arguments]
    union = frozenset().union(*varying)
    cast = [
        lax.pcast(x, tuple(sorted(union - own, key=str)), to="varying") if union - own else x
        for x, own in zip(arguments, varying, strict=True)
    ]
    return primitive.bind(*cast, **params)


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


def fused(
    term: Term,
    arguments: Sided,
    indices: Sequence[jax.Array],
    indexing: Indexing,
    shape: Shape,
    dtype: DTypeLike,
    *,
    reduction: Reduction | None = None,
    fill: bytes | None = None,
) -> jax.Array:
    """Evaluates `term` once for each value, reading tables and sources through their `indices`.

    With a `reduction`, the results are scattered into a table of its identity. Without one they
    are returned, with `fill` or zero where an index is out of range. This is a gather, a map and a
    scatter with no temporary between them. A mean counts the values whose indices are all in range.

    In a call with a source, values may have size 1 along a last lane axis. Such an argument is
    repeated, and such a result is the sum.
    """
    sides, arrays = zip(*arguments, strict=True)
    return bind(
        fused_p,
        *arrays,
        *indices,
        indexing=indexing,
        term=term,
        sides=sides,
        shape=shape,
        dtype=np.dtype(dtype),
        reduction=reduction,
        fill=fill,
    )


def full(shape: Shape, value: ArrayLike) -> jax.Array:
    """A constant array with the dtype of `value`. The CPU kernels never materialise it."""
    return jnp.broadcast_to(value, shape)
