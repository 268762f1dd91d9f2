"""The range check: it raises where that is possible, and marks the result elsewhere.

Only a program on one CPU device can raise. On several, the shard that raised would leave the others
waiting, and an accelerator or an exported program would need a call to the host.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxscatter import _primitives, _ranges
from jaxscatter._dtypes import has_nan, mark_of
from jaxscatter._layout import Check, Indexing, Layout, Side
from jaxscatter._lowering import gates, origins
from jaxscatter._lowering.preferences import SMALLEST_NATIVE_WORK
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._meshes import sharded_like
from jaxscatter._positions import keep, resolve
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.edges import Edges, edge_p
from jaxscatter._primitives.guards import Guard
from jaxscatter._program import Program
from jaxscatter._reductions import UPDATE

_FEW_INDICES = 32  # which a loop of XLA's checks in less time than it takes to call our handler


def raises(check: Check, dtype: np.dtype, can_raise: bool) -> bool:
    """Under `vmap` a bad lane's result may be thrown away, so NaN is used where there is one."""
    return can_raise and check.raises and not (check.batched and has_nan(dtype))


def apart(
    primitive: Primitive, layout: Layout, side: Side, *arrays: jax.Array, **params: Any
) -> jax.Array:
    """A checked call whose result is on `side`, as an unchecked one and a guard."""
    indexing = params["indexing"]
    guard = Guard.of(arrays[-1], layout, indexing)
    return guard.result(
        side, primitive.bind(*arrays, **params | {"indexing": indexing.unchecked()})
    )


def edges_apart(program: Program, *operands: jax.Array) -> list[jax.Array]:
    """The same for an elementwise program. A tally is only used beside its extreme."""
    guard = Edges.of_program(program, operands).guard
    results = edge_p.bind(*operands, program=program.with_indexing(check=None))
    return [
        guard.result("values" if write.index is None else "table", x) if write.among is None else x
        for write, x in zip(program.writes, results, strict=True)
    ]


def marked_by_fill(
    indexing: Indexing, fill: bytes | None, dtype: np.dtype, can_raise: bool
) -> tuple[Indexing, bytes | None]:
    """A gather's indexing and fill value, without the check if the fill can serve as its mark."""
    check = indexing.check
    if check is None or check.pads or raises(check, dtype, can_raise):
        return indexing, fill
    return indexing.unchecked(), mark_of(dtype).tobytes() if has_nan(dtype) else fill


def can_carry_mark(call: Scatter, can_raise: bool) -> bool:
    """Not before a kernel or a sort, for which the marked updates would have to be stored."""
    plain = not (can_raise or call.indexing.unique or call.target.native or call.target.in_shards)
    return plain and has_nan(call.dtype) and call.reduction is not UPDATE and not call.would_race


def carrying_mark(
    call: Scatter, table: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    """Sends NaN to position 0 for each bad update, which needs no second pass and no collective."""
    bad = _ranges.are_bad(indices, call.layout.sizes, call.indexing)
    coordinates = jnp.where(
        bad[..., None], 0, resolve(indices, call.layout.sizes, call.indexing)[0]
    )
    updates = jnp.where(bad, mark_of(call.dtype), updates)
    return call.replace(indexing=call.indexing.resolved()).bind(table, updates, coordinates)


def enforce(
    guard: Guard,
    side: Side,
    x: jax.Array,
    can_raise: bool,
    mark: np.ndarray | None = None,
    report: jax.Array | None = None,
) -> jax.Array:
    """What an active guard does. A kernel's `report` of 0 spares a look at the indices."""
    assert guard.indexing.check
    if any(0 in indices.shape for indices in guard.indices):
        return x
    if raises(guard.indexing.check, x.dtype, can_raise):
        check = partial(raise_if_bad, guard, report)
        are_few = report is None and all(own.size <= _FEW_INDICES for own in guard.indices)
        if are_few and origins.may_be_in_loop():
            jax.lax.cond(are_bad(guard).any(), check, lambda: None)
        else:
            check()
        return x
    if 0 in x.shape + guard.shape:
        return x
    place = partial(_marked, guard, side, mark_of(x.dtype) if mark is None else mark)
    if not can_raise or x.size < SMALLEST_NATIVE_WORK:
        return place(x)

    # On a CPU, the mark would be a pass of its own over the result.
    def if_bad(x: jax.Array) -> jax.Array:
        return gates.when(are_bad(guard).any(), place, x)

    return if_bad(x) if report is None else gates.when(report != 0, if_bad, x)


def are_bad(guard: Guard) -> jax.Array:
    """Whether each value has a bad index, among those that it has."""
    each = map(partial(_ranges.are_bad, indexing=guard.indexing), guard.indices, guard.sizes)
    return reduce(lambda a, b: a | sharded_like(jax.typeof(a), b), each)


def _marked(guard: Guard, side: Side, mark: np.ndarray, x: jax.Array) -> jax.Array:
    bad, aval = are_bad(guard), jax.typeof(x)
    if side == "values":
        return jnp.where(sharded_like(aval, bad), mark, x)
    # By a scatter. To slice it, XLA would gather a sharded table, and copy any table on a GPU.
    layout = Layout(guard.indexing.outer, guard.indexing.inner, x.shape, guard.shape, bad.shape)
    lost = bad.any(tuple(layout.update_axes))
    origin = keep(lost, jnp.zeros((1,) * lost.ndim + (len(layout.sizes),), np.int32))
    marks = full(layout.with_middle(layout.values, ()), mark)
    indexing = guard.indexing.resolved(unique=True).for_xla_to_partition()
    return sharded_like(aval, _primitives.scatter(x, marks, origin, indexing, UPDATE))


def raise_if_bad(guard: Guard, report: jax.Array | None = None) -> None:
    from jaxscatter._cpu import range_check  # imports LLVM

    check, wraps = guard.indexing.check, guard.indexing.wrap_negative
    assert check
    for argument, indices, sizes in zip(check.arguments, guard.indices, guard.sizes, strict=True):
        limits = [
            (*_ranges.accepted(check.pads, wraps, n), _ranges.complaint(check, argument, wraps, n))
            for n in sizes
        ]
        table = range_check.encode(indices.dtype, indices.size // len(sizes), limits)
        name = range_check.target_name(indices.dtype, len(sizes))
        reports = () if report is None else (report,)
        jax.ffi.ffi_call(name, (), has_side_effect=True)(indices.ravel(), *reports, table)
