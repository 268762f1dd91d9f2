"""What all the segment operations share."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxscatter import _primitives
from jaxscatter._dtypes import KINDS, kind
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._meshes import sharded_like, spans_devices
from jaxscatter._ops import canonical, forms, values
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.forms import Form
from jaxscatter._ops.options import Options, parse_options
from jaxscatter._ops.prepared import Segments
from jaxscatter._ops.staging import staged
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import count, mark_by_scatter
from jaxscatter._primitives.shortcuts import Shortcut
from jaxscatter._reductions import ADD, Reduction
from jaxscatter._terms import Term, identity

Pair = tuple[jax.Array, jax.Array]

_JAX_MODES = {
    None: "drop",
    lax.GatherScatterMode.FILL_OR_DROP: "drop",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Segment ids in the canonical form, with the steps that statistics are built from.

    Attributes:
      in_order: the `order` and `sorted_ids` of `Segments`, where they spare a sort.
    """

    name: str
    ids: jax.Array
    layout: Layout
    indexing: Indexing
    strict: bool
    in_order: Pair | None = None

    def count(self, table: jax.Array | None = None) -> jax.Array:
        return count(self.ids, self.layout, self.indexing, table)

    def reduce(self, data: jax.Array, reduction: Reduction) -> jax.Array:
        """An empty segment gets the reduction's identity."""
        row = canonical.reduction_for(self.name, reduction, data.dtype)
        start = full(self.layout.table, row.identity(data.dtype))
        return _primitives.scatter(start, data, self.ids, self.indexing, row, include_self=False)

    def add(self, data: jax.Array) -> jax.Array:
        if self.in_order is None or kind(data.dtype) != "float":
            return self.reduce(data, ADD)
        # As edges from each entry to its segment. A source needs a last lane axis.
        order, ids = (x.reshape(self.ids.shape)[..., None] for x in self.in_order)
        indexing = self.indexing.replace(
            inner=self.indexing.inner + 1, order="ascending", unique_sources=True
        )
        where = ([ids, order], indexing, (*self.layout.table, 1), data.dtype)
        total = _primitives.fused(identity, [("source", data[..., None])], *where, reduction=ADD)
        return total[..., 0]

    def reduce_term(
        self,
        term: Term,
        *arguments: tuple[Side, jax.Array],
        dtype: DTypeLike,
        reduction: Reduction = ADD,
    ) -> jax.Array:
        where = ([self.ids], self.indexing, self.layout.table)
        return _primitives.fused(term, arguments, *where, dtype, reduction=reduction)

    def map_term(
        self, term: Term, *arguments: tuple[Side, jax.Array], dtype: DTypeLike, padding: float
    ) -> jax.Array:
        fill = np.array(np.nan if self.strict else padding, dtype).tobytes()
        where = ([self.ids], self.indexing, self.layout.values)
        return _primitives.fused(term, arguments, *where, dtype, fill=fill)


@dataclasses.dataclass(frozen=True)
class Differentiated(Shortcut):
    """A step of a statistic that has a tangent of its own, cheaper than that of its parts."""

    name: str
    strict: bool

    @classmethod
    def of(cls, grouping: Grouping, data: jax.Array) -> jax.Array:
        unused = full(grouping.layout.table, np.zeros((), data.dtype))
        return cls(grouping.name, grouping.strict)(unused, data, grouping.ids, grouping.indexing)[0]

    @abc.abstractmethod
    def value(self, grouping: Grouping, data: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def with_tangent(self, grouping: Grouping, data: jax.Array, tangent: jax.Array) -> Pair: ...

    def compose(
        self, table: jax.Array, updates: jax.Array, indices: jax.Array, indexing: Indexing
    ) -> list[jax.Array]:
        return [self.value(self._grouping((table, updates, indices), indexing), updates)]

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array], indexing: Indexing
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        value, tangent = self.with_tangent(
            self._grouping(primals, indexing), primals[1], tangents[1]
        )
        return [value], [sharded_like(jax.typeof(value), tangent)]

    def _grouping(self, arguments: Sequence[jax.Array], indexing: Indexing) -> Grouping:
        layout = Layout.of(indexing, *(x.shape for x in arguments))
        return Grouping(self.name, arguments[2], layout, indexing, self.strict)


@dataclasses.dataclass(frozen=True, eq=False)
class Statistic:
    """A segment operation.

    Attributes:
      compute: takes a `Grouping`, the data and any further settings.
      dtype: the result's dtype from the data's.
      per_segment: whether the result has one entry for each segment, or the data's shape.
    """

    name: str
    compute: Callable[..., jax.Array]
    kinds: tuple[str, ...] = KINDS
    dtype: Callable[[np.dtype], np.dtype] = np.dtype
    per_segment: bool = True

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
        if fill_value is not None:
            fill_value = values.as_fill(name, fill_value, self.dtype(data.dtype))
        in_order = order_of(segment_ids) if options.deterministic and ids.ndim == 1 else None
        return _apply(data, ids, in_order, fill_value, self, form, options, settings)


def parse_segments(
    name: str, segment_ids: Any, num_segments: Any, keywords: Any
) -> tuple[values.Array, Any, Options]:
    """The ids, the number of segments and the options, from raw ids or `Segments`."""
    mode = keywords.get("mode")
    if isinstance(mode, lax.GatherScatterMode | None):
        mode = _JAX_MODES.get(mode, mode)
    options = parse_options(name, {"wrap_negative_indices": False, **keywords, "mode": mode})
    if options.wrap_negative_indices:
        raise ValueError(
            f"{name}: wrap_negative_indices must be False, because a negative segment id is "
            "padding. To count from the end, pass mode='wrap'."
        )
    if not isinstance(segment_ids, Segments):
        ids = index_checks.as_indices(name, "segment_ids", segment_ids)
        return ids, index_checks.segment_count(name, num_segments, ids), options

    length = segment_ids.num_segments
    if num_segments is not None and forms.as_length(name, "num_segments", num_segments) != length:
        raise ValueError(
            f"{name}: num_segments is {num_segments}, but segment_ids was prepared for {length} "
            "segments. Leave num_segments out."
        )
    ascending = segment_ids.order is None and segment_ids.ids.ndim == 1  # a batch does not ascend
    return segment_ids.ids, length, options._replace(ascending=ascending)


def order_of(segment_ids: Any) -> Pair | None:
    """The `order` and `sorted_ids` of `Segments` that have one. A batch has no one order."""
    prepared = segment_ids if isinstance(segment_ids, Segments) else None
    if prepared is None or prepared.order is None or prepared.sorted_ids is None:
        return None
    return (prepared.order, prepared.sorted_ids) if prepared.order.ndim == 1 else None


def finish(grouping: Grouping, result: jax.Array, fill: jax.Array | None) -> jax.Array:
    """Fills the empty segments, and marks a strict call that lost an entry."""
    if fill is not None:
        fill = values.broadcast(grouping.name, "fill_value", fill, result.shape, result.dtype)
        result = jnp.where(
            grouping.count(result) > 0, result, sharded_like(jax.typeof(result), fill)
        )
    if grouping.strict:
        result = mark_by_scatter(result, grouping.ids, grouping.layout, grouping.indexing)
    return result


@staged(4, 5, 6, 7)
def _apply(
    data: jax.Array,
    ids: jax.Array,
    in_order: Pair | None,
    fill: jax.Array | None,
    statistic: Statistic,
    form: Form,
    options: Options,
    settings: tuple[Any, ...],
) -> jax.Array:
    name = statistic.name
    ids, indexing = canonical.address(name, ids, form, options)
    table = (*data.shape[: form.outer], *form.sizes, *data.shape[data.ndim - form.inner :])
    layout = Layout.of(indexing, table, data.shape, ids.shape)
    in_order = None if indexing.mode != "drop" or spans_devices(data, ids) else in_order
    grouping = Grouping(name, ids, layout, indexing, options.is_strict, in_order)

    result = statistic.compute(grouping, data, *settings).astype(statistic.dtype(data.dtype))
    return canonical.placed(
        finish(grouping, result, fill) if statistic.per_segment else result, options
    )
