"""The batching rule in the canonical form. A batch becomes one more axis of the same call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxscatter._layout import Side
from jaxscatter._meshes import bind
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.guards import OWN_LANES, guard_p
from jaxscatter._primitives.product import slopes_p


def _batch(
    primitive: Primitive,
    fixed_sides: tuple[Side, ...] | None,
    axis_data: Any,
    arguments: Sequence[jax.Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[Any, Any]:
    def along(result: Any, axis: int | None) -> tuple[Any, Any]:
        return result, [axis] * len(result) if primitive.multiple_results else axis

    if all(dim is None for dim in dims):
        return along(primitive.bind(*arguments, **params), None)

    sides, indexing = fixed_sides or params["sides"], params["indexing"]
    pairs = list(zip(arguments, dims, strict=True))
    sided, indices = list(zip(sides, pairs, strict=False)), pairs[len(sides) :]
    if axis_data.name != OWN_LANES and any(dim is not None for _, dim in indices):
        indexing = indexing.batched()
    guards_table = primitive is guard_p and sided[0][0] != "values"
    reads = primitive is gather_p or (guards_table and not params["active"])
    shares_tables = reads and all(dim is None for side, (_, dim) in sided if side != "values")
    if shares_tables:
        # The batch is just more reads, so the table and its cotangent are never copied.
        axis, indexing = indexing.outer, indexing.without_promises()
    else:
        axis, indexing = 0, indexing.replace(outer=indexing.outer + 1)

    def place(x: jax.Array, dim: int | None) -> jax.Array:
        x = batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)
        return jax.numpy.moveaxis(x, 0, axis)

    arrays = [
        x if shares_tables and side != "values" else place(x, dim) for side, (x, dim) in sided
    ]
    arrays += [lax.expand_dims(x, [axis]) if dim is None else place(x, dim) for x, dim in indices]
    if "shape" in params:
        params["shape"] = (*params["shape"][:axis], axis_data.size, *params["shape"][axis:])
    result = bind(primitive, *arrays, **{**params, "indexing": indexing})
    return along(result, None if guards_table and shares_tables else axis)


batching.fancy_primitive_batchers[gather_p] = partial(_batch, gather_p, ("table",))
batching.fancy_primitive_batchers[scatter_p] = partial(_batch, scatter_p, ("table", "values"))
batching.fancy_primitive_batchers[guard_p] = partial(_batch, guard_p, None)
batching.fancy_primitive_batchers[slopes_p] = partial(_batch, slopes_p, ("table", "values"))
