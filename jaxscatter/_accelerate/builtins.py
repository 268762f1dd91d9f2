"""JAX's gathers and scatters in the canonical form, with JAX's rules for indices out of range.

`PROMISE_IN_BOUNDS` is often untrue. XLA then clamps a read and drops a write, and so do we.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxscatter._dtypes import default_fill, is_narrow_float, kind
from jaxscatter._jaxprs import aval_of
from jaxscatter._layout import Indexing, Shape
from jaxscatter._meshes import is_automatic, sharded_like, splits
from jaxscatter._primitives import gather, scatter
from jaxscatter._reductions import ADD, MAX, MIN, MUL, ON_BOOL, SUB, UPDATE

_REDUCTIONS = {
    "scatter": UPDATE,
    "scatter-add": ADD,
    "scatter-sub": SUB,
    "scatter-mul": MUL,
    "scatter-min": MIN,
    "scatter-max": MAX,
}
NAMES = ("gather", *_REDUCTIONS)
_Mode = lax.GatherScatterMode


@dataclasses.dataclass(frozen=True)
class _Form:
    """How XLA's arrays become canonical ones.

    Attributes:
      order: for each axis of the canonical values, that of XLA's values, or `None` for a new one.
      index_order: the same for the indices, without their last axis.
      columns: which coordinate addresses each indexed axis.
    """

    outer: int
    inner: int
    order: list[int | None]
    index_order: list[int | None]
    columns: list[int]

    @classmethod
    def of(cls, numbers: Any, table: Shape, values: Shape) -> _Form | None:
        window, collapsed, indexed, table_batching, index_batching = numbers
        if not indexed or max(indexed) - min(indexed) >= len(indexed):
            return None
        sliced = (n for n in range(len(table)) if n not in (*collapsed, *table_batching))
        windows = dict(zip(sliced, window, strict=True))  # from an axis of the table to the values'
        if any(values[windows[n]] != 1 for n in indexed if n in windows):
            return None
        listed = [n for n in range(len(values)) if n not in window]  # for each axis of the indices
        batching = dict(zip(table_batching, index_batching, strict=True))

        def lane(axis: int) -> tuple[int | None, int | None]:
            return (
                (listed[batching[axis]], batching[axis])
                if axis in batching
                else (windows.get(axis), None)
            )

        outer, inner = range(min(indexed)), range(max(indexed) + 1, len(table))
        updates = [(axis, n) for n, axis in enumerate(listed) if n not in index_batching]
        pairs = [*map(lane, outer), *updates, *map(lane, inner)]
        order, index_order = [x for x, _ in pairs], [x for _, x in pairs]
        return cls(len(outer), len(inner), order, index_order, np.argsort(indexed).tolist())

    def indices(self, x: jax.Array) -> jax.Array:
        if self.columns != sorted(self.columns):
            x = jnp.stack([x[..., column] for column in self.columns], -1)
        return _arranged(x, [*self.index_order, x.ndim - 1])

    def shape(self, values: Shape) -> Shape:
        return tuple(1 if axis is None else values[axis] for axis in self.order)

    def restored(self, x: jax.Array, rank: int) -> jax.Array:
        """XLA's values, from canonical ones."""
        return _arranged(x, [self.order.index(n) if n in self.order else None for n in range(rank)])


def _arranged(x: jax.Array, order: Sequence[int | None]) -> jax.Array:
    """The axes in `order`, with a new one for each `None`. Those left out have size 1."""
    kept = [axis for axis in order if axis is not None]
    x = lax.squeeze(x, [axis for axis in range(x.ndim) if axis not in kept])
    x = lax.transpose(x, [sorted(kept).index(axis) for axis in kept])
    return lax.expand_dims(x, [n for n, axis in enumerate(order) if axis is None])


def in_canonical_form(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A function of the equation's operands, or `None` if it is best left to XLA."""
    name, params, result = equation.primitive.name, equation.params, aval_of(equation.outvars[0])
    table, indices, *updates = avals = list(map(aval_of, equation.invars))
    values = updates[0] if updates else result
    if not all(map(_is_plain, (*avals, result))) or params["mode"] == _Mode.ONE_HOT:
        return None
    # XLA has its own ways with a sharded table, and ours could add collectives.
    if any(splits(table)) or (updates and any(splits(result))):
        return None
    form = _Form.of(params["dimension_numbers"], table.shape, values.shape)
    if form is None:
        return None
    clips = params["mode"] == _Mode.CLIP or (not updates and params["mode"] != _Mode.FILL_OR_DROP)
    indexing = Indexing(form.outer, form.inner, "clip" if clips else "drop", lenient=True)

    def read(table: jax.Array, indices: jax.Array) -> jax.Array:
        own = params["fill_value"]
        fill = default_fill(table.dtype) if own is None else np.asarray(own).astype(table.dtype)
        shape = form.shape(values.shape)
        found = gather(
            table, form.indices(indices), indexing, shape, None if clips else fill.tobytes()
        )
        return sharded_like(result, form.restored(found, values.ndim))

    if not updates:
        return (
            read
            if splits(indices)[:-1].count(()) == indices.ndim - 1 or any(splits(result))
            else None
        )

    reduction = _REDUCTIONS[name]
    applies_function = reduction is UPDATE and params["update_jaxpr"] is not None
    is_split = any(splits(values)) or any(splits(indices))
    if (
        applies_function
        or kind(table.dtype) not in reduction.kinds
        or (is_split and reduction in (UPDATE, MUL, SUB))
    ):
        return None

    if is_narrow_float(table.dtype) and reduction.rounds and table.size > values.size:
        return None  # a table of wide accumulators would be larger than the rows

    def write(table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        updates, row = _arranged(updates, form.order), reduction
        if row is SUB:
            updates, row = lax.neg(updates), ADD
        row = ON_BOOL.get(row, row) if table.dtype == bool else row
        return sharded_like(result, scatter(table, updates, form.indices(indices), indexing, row))

    return write


def _is_plain(aval: Any) -> bool:
    spec = aval.sharding.spec
    if kind(aval.dtype) in ("key", "other") or spec.reduced or spec.unreduced or is_automatic(aval):
        return False
    narrowest = 16 if kind(aval.dtype) == "float" else 8
    has_arithmetic = aval.dtype == bool or jax.dtypes.itemsize_bits(aval.dtype) >= narrowest
    return has_arithmetic and all(isinstance(size, int) and size > 0 for size in aval.shape)
