"""The lowering of a guard, and of a kernel's report that an index was out of range."""

from typing import Any

import jax

from jaxscatter._dtypes import decode_fill
from jaxscatter._layout import Side
from jaxscatter._lowering.passes import strict
from jaxscatter._lowering.pipeline import Site, register
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.guards import Guard, guard_p


def reported(
    site: Site, guard: Guard, side: Side, result: jax.Array, report: jax.Array | None = None
) -> jax.Array:
    """A kernel's result, once its report has been acted on."""
    if report is None:
        return result
    each = zip(guard.indices, guard.sizes, strict=True)
    indices = [full((*x.shape[:-1], len(sizes)), x) for x, sizes in each]  # `origins` cut them
    guard = Guard(indices, guard.sizes, guard.shape, guard.indexing)
    return strict.enforce(guard, side, result, site.can_raise, report=report)


def _lower(
    ctx: Any, *values: Any, sides: tuple[Side], active: bool, mark: bytes | None, **params: Any
) -> Any:
    site = Site(ctx, values)
    if len(values) == 2:
        site = site.with_shared_indices(1, params["indexing"])

    def enforce(x: jax.Array, *indices: jax.Array) -> jax.Array:
        scalar = None if mark is None else decode_fill(mark, x.dtype)
        return strict.enforce(Guard(indices, **params), *sides, x, site.can_raise, scalar)

    return site.lower(enforce, typed=True) if active else [values[0]]


register(guard_p, _lower)
