"""What all the segment operations share."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxscatter import _primitives
from jaxscatter._dtypes import KINDS, is_inexact, kind
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._meshes import sharded_like, spans_devices
from jaxscatter._ops import canonical, forms, values
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.forms import Form
from jaxscatter._ops.options import Options, parse_segment_options
from jaxscatter._ops.prepared import Segments, order_of, verified
from jaxscatter._ops.staging import staged
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import count, touches_little
from jaxscatter._primitives.edges import TABLE, Argument, Edges
from jaxscatter._primitives.guards import Guard
from jaxscatter._primitives.sealed import sealed
from jaxscatter._program import Write
from jaxscatter._reductions import ADD, UPDATE, Reduction

Pair = tuple[jax.Array, jax.Array]
Term = Callable[..., jax.Array]  # a function of single numbers, which gets narrow floats as float32


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["ids", "order"],
    meta_fields=["name", "layout", "indexing"],
)
@dataclasses.dataclass(frozen=True)
class Grouping:
    """Segment ids in the canonical form, with the steps that statistics are built from.

    Attributes:
      order: that of `Segments`, where it may spare a sort.
    """

    name: str
    ids: jax.Array
    layout: Layout
    indexing: Indexing
    order: jax.Array | None = None

    def count(self, table: jax.Array | None = None) -> jax.Array:
        return count(self.ids, self.layout, self.indexing, table)

    def reduce(self, data: jax.Array, reduction: Reduction) -> jax.Array:
        """An empty segment gets the reduction's identity."""
        row = canonical.reduction_for(self.name, reduction, data.dtype)
        start = full(self.layout.table, row.identity(data.dtype))
        return _primitives.scatter(start, data, self.ids, self.indexing, row, include_self=False)

    def add(self, data: jax.Array) -> jax.Array:
        if self.order is None or kind(data.dtype) != "float":
            return self.reduce(data, ADD)
        # As edges from each entry to its segment.
        in_order = verified(self.order, self.ids.ravel(), *self.layout.sizes)
        order, ids = (x.reshape(self.ids.shape) for x in in_order)
        edges = Edges.of(ids, self.layout, self.indexing.replace(order="promised"))
        edges = edges.also(order, (self.layout.updates,), self.indexing.resolved(unique=True))
        total = Write(self.layout.table, data.dtype, ADD, TABLE)
        return edges.run(lambda x: x, [(1, data)], total)[0]

    def reduce_term(
        self, term: Term, *arguments: Argument, dtype: np.dtype, reduction: Reduction = ADD
    ) -> jax.Array:
        return self._run(term, arguments, Write(self.layout.table, dtype, reduction, TABLE))

    def map_term(
        self, term: Term, *arguments: Argument, dtype: np.dtype, padding: float
    ) -> jax.Array:
        fill = np.array(padding, dtype).tobytes()
        return self._run(term, arguments, Write(self.layout.values, dtype, fill=fill))

    def _run(self, term: Term, arguments: Sequence[Argument], write: Write) -> jax.Array:
        return Edges.of(self.ids, self.layout, self.indexing).run(term, arguments, write)[0]


def with_tangent(
    value: Callable[[Grouping, jax.Array], jax.Array],
    both: Callable[[Grouping, jax.Array, jax.Array], Pair],
) -> Callable[[Grouping, jax.Array], jax.Array]:
    """A statistic whose tangent, which `both` gives after its value, is cheaper than its parts'."""

    def jvp(primals: tuple[Grouping, jax.Array], tangents: Any) -> Pair:
        result, tangent = both(*primals, tangents[1])
        return result, sharded_like(jax.typeof(result), tangent)

    function = jax.custom_jvp(value)
    function.defjvp(jvp)
    return partial(sealed, function)


def _recomputed(compute: Callable[[Grouping, jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    """Its backward pass computes the tables again, so that no loop keeps them."""

    def both(grouping: Grouping, data: jax.Array, tangent: jax.Array) -> Pair:
        return jax.jvp(jax.checkpoint(partial(compute, grouping)), (data,), (tangent,))

    return with_tangent(compute, both)  # `jet` has no rule for a checkpoint


@dataclasses.dataclass(frozen=True, eq=False)
class Statistic:
    """A segment operation.

    Attributes:
      compute: takes a `Grouping`, the data and any further settings.
      dtype: the result's dtype from the data's.
      side: "table" if the result has an entry for each segment, or "values" for the data's shape.
      is_one_scatter: whether `compute` is a single call, which can check the ids as it goes.
      keeps_tables: whether its backward pass needs arrays with an entry for each segment.
    """

    name: str
    compute: Callable[..., jax.Array]
    kinds: tuple[str, ...] = KINDS
    dtype: Callable[[np.dtype], np.dtype] = np.dtype
    side: Side = "table"
    is_one_scatter: bool = False
    keeps_tables: bool = False

    def __call__(
        self,
        data: Any,
        segment_ids: Any,
        num_segments: Any,
        indices_are_sorted: bool,
        unique_indices: bool,
        axis: Any,
        keywords: Any,
        fill_value: Any = None,
        settings: tuple[Any, ...] = (),
        cast_to: DTypeLike | None = None,
    ) -> jax.Array:
        name = self.name
        promises = {"indices_are_sorted": indices_are_sorted, "unique_indices": unique_indices}
        ids, length, options = parse_segments(name, segment_ids, num_segments, promises | keywords)
        data = values.as_data(name, data)
        if kind(data.dtype) not in self.kinds:
            raise TypeError(
                f"{name}: data has dtype {data.dtype}, but must be one of these kinds: "
                f"{', '.join(self.kinds)}. Cast it with .astype() first."
            )
        form = forms.segments(name, data.shape, ids.shape, axis, length)
        ids, options = index_checks.prepare(name, "segment_ids", ids, form, options)
        dtype = self.dtype(data.dtype) if cast_to is None else _as_cast(name, data.dtype, cast_to)
        if fill_value is not None:
            fill_value = values.as_fill(name, fill_value, dtype)
        order = order_of(segment_ids) if options.deterministic and ids.ndim == 1 else None
        return _apply(data, ids, order, fill_value, self, form, options, settings, cast_to)


def _as_cast(name: str, source: np.dtype, dtype: Any) -> np.dtype:
    try:
        target = jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        target = np.dtype(object)
    if kind(target) not in KINDS:
        raise TypeError(f"{name}: dtype must be a dtype of numbers, but is {dtype!r}.")
    if kind(source) == "complex" != kind(target):
        raise TypeError(
            f"{name}: dtype={target} would discard the imaginary part of data. Pass a complex "
            "dtype, or data.real."
        )
    return target


def parse_segments(
    name: str, segment_ids: Any, num_segments: Any, keywords: Any
) -> tuple[values.Array, Any, Options]:
    """The ids, the number of segments and the options, from raw ids or `Segments`."""
    options = parse_segment_options(name, keywords)
    if not isinstance(segment_ids, Segments):
        ids = index_checks.as_indices(name, "segment_ids", segment_ids)
        return ids, index_checks.segment_count(name, num_segments, ids), options

    ids = index_checks.as_indices(name, "segment_ids.ids", segment_ids.ids)
    length = forms.as_length(name, "segment_ids.num_segments", segment_ids.num_segments)
    if num_segments is not None and forms.as_length(name, "num_segments", num_segments) != length:
        raise ValueError(
            f"{name}: num_segments is {num_segments}, but segment_ids was prepared for {length} "
            "segments. Leave num_segments out."
        )
    # Sorted ids are common in either form, and the promise is checked before it is relied on.
    return ids, length, options._replace(indices_are_sorted=True)


def as_table(name: str, fill: jax.Array, result: jax.Array, guard: Guard) -> jax.Array:
    """A fill value with the type of the `result` whose empty segments it is for."""
    fill = values.broadcast(name, "fill_value", fill, result.shape, result.dtype)
    return guard.argument("table", sharded_like(jax.typeof(result), fill))


@staged(4, 5, 6, 7, 8)
def _apply(
    data: jax.Array,
    ids: jax.Array,
    order: jax.Array | None,
    fill: jax.Array | None,
    statistic: Statistic,
    form: Form,
    options: Options,
    settings: tuple[Any, ...],
    cast_to: DTypeLike | None,
) -> jax.Array:
    name = statistic.name
    ids, indexing = canonical.address(name, "segment_ids", ids, form, options)
    data = data if cast_to is None else data.astype(cast_to)
    dtype = statistic.dtype(data.dtype) if cast_to is None else data.dtype
    data = jnp.broadcast_to(data.astype(dtype) if statistic.is_one_scatter else data, form.values)
    table = (*data.shape[: form.outer], *form.sizes, *data.shape[data.ndim - form.inner :])
    layout = Layout.of(indexing, table, data.shape, ids.shape)
    order = None if indexing.mode != "drop" or spans_devices(data, ids) else order

    checks_itself = statistic.is_one_scatter and fill is None and order is None
    grouping = Grouping(
        name, ids, layout, indexing if checks_itself else indexing.unchecked(), order
    )
    guard = Guard.of(ids, layout, indexing.unchecked() if checks_itself else indexing)
    data = guard.argument("values", data)
    is_sparse = touches_little(layout, indexing) and not spans_devices(data, ids)

    def compute(grouping: Grouping, data: jax.Array) -> jax.Array:
        return statistic.compute(grouping, data, *settings).astype(dtype)

    recomputes = is_sparse and statistic.keeps_tables and is_inexact(data.dtype)
    result = (_recomputed(compute) if recomputes else compute)(grouping, data)

    if fill is not None:
        fill = as_table(name, fill, result, guard)
        if is_sparse:  # so that no mask of the empty segments is kept for the backward pass
            found = _primitives.gather(result, ids, grouping.indexing, layout.values)
            result = _primitives.scatter(fill, found, ids, grouping.indexing, UPDATE)
        else:
            result = jnp.where(grouping.count(result) > 0, result, fill)
    return canonical.placed(guard.result(statistic.side, result), options)
