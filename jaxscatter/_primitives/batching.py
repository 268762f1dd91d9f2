"""The batching rule. A batch becomes one more axis of the same call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxscatter._layout import Side
from jaxscatter._primitives.definitions import bind, fused_p, gather_p, scatter_p


def _batch(
    primitive: Primitive,
    fixed_sides: tuple[Side, ...] | None,
    axis_data: Any,
    arguments: Sequence[jax.Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return primitive.bind(*arguments, **params), None

    *arrays, indices = arguments
    sided = list(zip(fixed_sides or params["sides"], arrays, dims, strict=False))
    indexing = params["indexing"]
    shares_table = params.get("reduction") is None and all(
        dim is None for side, _, dim in sided if side == "table"
    )
    if shares_table:
        # The batch is just more reads, so the table and its cotangent are never copied.
        axis, indexing = indexing.outer, indexing.replace(unique=False)
    else:
        axis, indexing = 0, indexing.replace(outer=indexing.outer + 1)

    def place(x: jax.Array, dim: int | None) -> jax.Array:
        x = batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)
        return jax.numpy.moveaxis(x, 0, axis)

    arrays = [x if shares_table and side == "table" else place(x, dim) for side, x, dim in sided]
    indices = lax.expand_dims(indices, [axis]) if dims[-1] is None else place(indices, dims[-1])
    if "shape" in params:
        params["shape"] = (*params["shape"][:axis], axis_data.size, *params["shape"][axis:])
    return bind(primitive, *arrays, indices, **{**params, "indexing": indexing}), axis


batching.fancy_primitive_batchers[gather_p] = partial(_batch, gather_p, ("table",))
batching.fancy_primitive_batchers[scatter_p] = partial(_batch, scatter_p, ("table", "values"))
batching.fancy_primitive_batchers[fused_p] = partial(_batch, fused_p, None)
