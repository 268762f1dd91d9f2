"""What all the segment operations share."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxscatter import _primitives
from jaxscatter._dtypes import KINDS, kind
from jaxscatter._layout import Indexing, Layout, Side
from jaxscatter._ops import canonical, forms, values
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.forms import Form
from jaxscatter._ops.options import Options, parse_options
from jaxscatter._positions import mark_lost
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import count
from jaxscatter._reductions import ADD, Reduction
from jaxscatter._terms import Term

_JAX_MODES = {
    None: "drop",
    lax.GatherScatterMode.FILL_OR_DROP: "drop",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}
_MOST_INFERRED_SEGMENTS = 2**31


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["ids"],
    meta_fields=["name", "layout", "indexing", "strict"],
)
@dataclasses.dataclass(frozen=True)
class Grouping:
    """Segment ids in the canonical form, with the steps that statistics are built from."""

    name: str
    ids: jax.Array
    layout: Layout
    indexing: Indexing
    strict: bool

    def count(self) -> jax.Array:
        return count(self.ids, self.layout, self.indexing)

    def reduce(self, data: jax.Array, reduction: Reduction) -> jax.Array:
        """An empty segment gets the reduction's identity."""
        row = canonical.reduction_for(self.name, reduction, data.dtype)
        start = full(self.layout.table, row.identity(data.dtype))
        return _primitives.scatter(start, data, self.ids, self.indexing, row, include_self=False)

    def reduce_term(
        self,
        term: Term,
        *arguments: tuple[Side, jax.Array],
        dtype: DTypeLike,
        reduction: Reduction = ADD,
    ) -> jax.Array:
        where = (self.ids, self.indexing, self.layout.table)
        return _primitives.fused(term, arguments, *where, dtype, reduction=reduction)

    def map_term(
        self, term: Term, *arguments: tuple[Side, jax.Array], dtype: DTypeLike, padding: float
    ) -> jax.Array:
        fill = np.array(np.nan if self.strict else padding, dtype).tobytes()
        where = (self.ids, self.indexing, self.layout.values)
        return _primitives.fused(term, arguments, *where, dtype, fill=fill)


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
        unique_indices: bool,
        axis: Any,
        keywords: Any,
        fill_value: Any = None,
        settings: tuple[Any, ...] = (),
    ) -> jax.Array:
        name = self.name
        mode = keywords.get("mode")
        if isinstance(mode, lax.GatherScatterMode | None):
            mode = _JAX_MODES.get(mode, mode)
        defaults = {"wrap_negative_indices": False, "unique_indices": unique_indices}
        options = parse_options(name, {**defaults, **keywords, "mode": mode})
        if options.wrap_negative_indices:
            raise ValueError(
                f"{name}: wrap_negative_indices must be False, because a negative segment id is "
                "padding. To count from the end, pass mode='wrap'."
            )

        ids = index_checks.as_indices(name, "segment_ids", segment_ids)
        data = values.as_data(name, data)
        if kind(data.dtype) not in self.kinds:
            raise TypeError(
                f"{name}: data has dtype {data.dtype}, but must be one of these kinds: "
                f"{', '.join(self.kinds)}. Cast it with .astype() first."
            )
        form = forms.segments(name, data.shape, ids.shape, axis, _length(name, num_segments, ids))
        ids, options = index_checks.prepare(name, "segment_ids", ids, form, options)
        if fill_value is not None:
            fill_value = values.as_fill(name, fill_value, self.dtype(data.dtype))
        return _apply(data, ids, fill_value, self, form, options, settings)


def _length(name: str, num_segments: Any, ids: values.Array) -> Any:
    if num_segments is None:
        if values.is_traced(ids):
            raise ValueError(
                f"{name}: num_segments cannot be inferred from traced segment_ids, because it sets "
                "the result's shape. Pass num_segments as a Python integer."
            )
        inferred = max(0, index_checks.value_range(ids)[1] + 1) if ids.size else 0
        if inferred > _MOST_INFERRED_SEGMENTS:
            raise ValueError(
                f"{name}: the largest segment id implies num_segments={inferred}, past the limit "
                "of 2**31. If that id is padding, pass num_segments. Otherwise renumber the ids."
            )
        return inferred
    if jax.export.is_symbolic_dim(num_segments):
        return num_segments
    length = forms.as_integer(name, "num_segments", num_segments)
    if length < 0:
        raise ValueError(f"{name}: num_segments must not be negative, but is {length}.")
    return length


@partial(jax.jit, static_argnums=(3, 4, 5, 6), inline=True)
def _apply(
    data: jax.Array,
    ids: jax.Array,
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
    grouping = Grouping(name, ids, layout, indexing, options.is_strict)

    result = statistic.compute(grouping, data, *settings).astype(statistic.dtype(data.dtype))
    if fill is not None:
        fill = values.broadcast(name, "fill_value", fill, table, result.dtype)
        result = jnp.where(grouping.count() > 0, result, fill)
    if options.is_strict and statistic.per_segment:
        result = mark_lost(result, ids, layout, indexing)
    return result
