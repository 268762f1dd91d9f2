"""torch_scatter's rules for grouping `src`: how an index broadcasts, and what `out` means."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from jaxscatter._dtypes import (
    INT32_MAX,
    default_fill,
    exact_quotient,
    float_dtype,
    is_inexact,
    widen,
)
from jaxscatter._layout import Check, Indexing, Shape
from jaxscatter._meshes import sharded_like
from jaxscatter._ops.forms import as_length
from jaxscatter._ops.indices import as_indices, check_limits, value_range
from jaxscatter._ops.options import ExecutionOptions, ReductionName, parse_options
from jaxscatter._ops.values import Array, Input, as_data, as_dtype, is_traced, unsharded
from jaxscatter._primitives.guards import OWN_LANES, Guard
from jaxscatter.frontends import _torch_starts as starts
from jaxscatter.frontends._torch_index import (
    Index,
    as_axis,
    check_keywords,
    checked,
    with_length,
    without_repeats,
)

_EXTREMES: dict[str, Callable[..., jax.Array]] = {"min": js.segment_min, "max": js.segment_max}


@dataclasses.dataclass(frozen=True)
class Groups:
    """The entries of `src`, each bound for one of `size` slots along `index.axis`.

    Attributes:
      out: what the slots start as, if the caller says.
      segments: the index once more, where it is known to ascend.
    """

    src: Array
    index: Index
    size: int
    out: Array | None = None
    segments: js.Segments | None = None

    @property
    def shape(self) -> Shape:
        return with_length(self.src.shape, self.index.axis, self.size)

    @property
    def has_rows(self) -> bool:
        """Whether the index suits the `segment_*` functions better than `scatter_elements`."""
        return len(self.index.spans) < self.src.ndim or self.src.ndim == 1

    def statistic(self, function: Callable[..., jax.Array], **settings: Any) -> jax.Array:
        """One of the `segment_*` functions, which ignores `out`."""
        keywords = {**self.index.keywords, **settings}

        def in_lane(ids: Array, axis: int, src: Array) -> jax.Array:
            return function(src, self.segments or ids, self.size, axis=axis, **keywords)

        return self.index.per_lane(in_lane, self.src)

    def count(self) -> jax.Array:
        """How many entries each slot has. It broadcasts against the slots."""
        shape = [size if axis in self.index.spans else 1 for axis, size in enumerate(self.shape)]
        return self.index.scatter(jnp.zeros(shape, int), 1, "add")

    def reduce(self, reduction: ReductionName) -> jax.Array:
        """An empty slot keeps `out`, or else is 1 for a product and 0 for the rest."""
        if self.out is not None:
            return self.index.scatter(self.out, self.src, reduction)
        if reduction in _EXTREMES and self.has_rows:
            return self.statistic(_EXTREMES[reduction], fill_value=0)
        # Otherwise a scatter checks the range for less, and its sum of bools is PyTorch's `or`.
        if reduction == "add" and self.segments and self.src.dtype != bool:
            return self.statistic(js.segment_sum)
        start = jnp.full(self.shape, reduction == "mul", self.src.dtype)
        return self.index.scatter(start, self.src, reduction, reduction in ("add", "mul"))

    def mean(self, *, toward_zero: bool = False) -> jax.Array:
        """`out` joins the sum but not the count. Integers round down, or else `toward_zero`."""
        if self.out is not None:
            return self._mean_from(jnp.asarray(self.out), toward_zero)
        if is_inexact(self.src.dtype) and self.has_rows:
            return self.statistic(js.segment_mean)
        mean = self.reduce("mean")
        if not (toward_zero and jnp.issubdtype(mean.dtype, np.signedinteger)):
            return mean
        # ~x is -x - 1, so this rounds up, and cannot overflow as -x can.
        rounded_up = ~dataclasses.replace(self, src=~self.src).reduce("mean")
        return jnp.where((mean < 0) & (rounded_up <= 0), rounded_up, mean)  # keeps a strict mark

    def _mean_from(self, out: jax.Array, toward_zero: bool) -> jax.Array:
        dtype, inexact = out.dtype, is_inexact(out.dtype)
        out = widen(out.astype(int) if out.itemsize < 4 and not inexact else out)  # for the count
        alone = dataclasses.replace(self, src=jnp.asarray(self.src, out.dtype), out=None)
        count = self.count()
        divisor = jnp.broadcast_to(jnp.maximum(count, 1).astype(out.dtype), out.shape)
        if inexact:
            return (alone.mean() + exact_quotient(out, divisor)).astype(dtype)
        mean = starts.integer_mean(alone.mean(), alone.reduce("add"), out, divisor, toward_zero)
        # The arithmetic loses strict mode's mark, but the count has one too.
        return jnp.where(count < 0, default_fill(dtype), mean.astype(dtype))

    def deviation(self, ddof: int) -> jax.Array:
        """`out` joins the sum of squares."""
        if self.out is None:
            return self.statistic(js.segment_std, ddof=ddof)
        wide = dataclasses.replace(self, src=widen(jnp.asarray(self.src)))
        own = wide.statistic(js.segment_std, ddof=ddof)
        freedom = jnp.maximum(self.count() - ddof, 1).astype(own.dtype)
        squares = jnp.asarray(self.out, own.dtype)
        if is_inexact(self.src.dtype):
            # Adds 0, for the second derivative that equal values have and their deviation lacks.
            steps = dataclasses.replace(self, src=wide.src - jax.lax.stop_gradient(wide.src))
            variance = steps.statistic(js.segment_var, ddof=ddof)
            squares += jnp.where(own == 0, variance * freedom, 0.0)
        return starts.deviation(own, squares, freedom).astype(float_dtype(self.out.dtype))

    def with_out_as_entries(self) -> Groups:
        """Each slot gets its value in `out` as one more entry."""
        if self.out is None:
            return self
        axis, ids = self.index.axis, jnp.asarray(self.index.positions)
        along = self.index.spans.index(axis)
        ids = ids.astype(np.int32) if ids.itemsize < 4 else ids
        slots = jax.lax.broadcasted_iota(ids.dtype, with_length(ids.shape, along, self.size), along)
        index = dataclasses.replace(self.index, positions=_joined(ids, slots, along))
        return Groups(_joined(self.src, self.out, axis), index, self.size)

    def extreme(self, reduction: ReductionName) -> tuple[jax.Array, jax.Array]:
        """The minima or maxima, and where each first occurs, or else the length of `src`."""
        best = self.reduce(reduction)
        find = js.segment_argmin if reduction == "min" else js.segment_argmax
        place = self.statistic(find, fill_value=-1)  # the default would pass for strict mode's mark
        no_winner = place == -1
        if self.out is not None:
            no_winner |= (best == self.out) | jnp.isnan(self.out)
        return best, jnp.where(no_winner, self.src.shape[self.index.axis], place)


def by_index(
    name: str,
    src: Input,
    index: Input,
    dim: int | None,
    out: Input | None,
    dim_size: int | None,
    options: Mapping[str, Any],
) -> Groups:
    """With `dim=None`, the last axis of `index` is the one to reduce."""
    data, start = _as_src_and_out(name, src, out)
    positions = as_indices(name, "index", index)
    if dim is None:
        axis = _last_axis(name, "index", positions, data)
    else:
        axis = as_axis(name, dim, "src", data.shape)
    if positions.ndim == 0:
        positions = positions.reshape(1)
    elif 1 < positions.ndim <= axis:
        positions = positions.reshape(*positions.shape, *[1] * (axis + 1 - positions.ndim))
    spans = (axis,) if positions.ndim == 1 else tuple(range(positions.ndim))
    _check_broadcast(name, "index", positions, spans, data.shape)
    positions = without_repeats(positions, spans.index(axis))

    if start is not None:
        size = _length_of_out(name, start, data.shape, axis)
    elif dim_size is not None:
        size = as_length(name, "dim_size", dim_size)
    else:
        size = _inferred_dim_size(name, positions)
    check_limits(name, (size,), data.shape[axis])  # before the slots are allocated
    positions, keywords = checked(name, positions, size, options)
    every_entry = with_length(positions.shape, spans.index(axis), data.shape[axis])
    if positions.shape != every_entry:
        positions = jnp.broadcast_to(positions, every_entry)
    return Groups(data, Index(positions, spans, axis, keywords).squeezed(data.shape), size, start)


def by_indptr(
    name: str, src: Input, indptr: Input, out: Input | None, options: Mapping[str, Any]
) -> Groups:
    """`out` is only a destination here, so nothing of it remains but its dtype."""
    data, start = _as_src_and_out(name, src, out)
    offsets = as_indices(name, "indptr", indptr)
    axis = _last_axis(name, "indptr", offsets, data)
    index, segments = _expand(name, offsets, data.shape, data.shape[axis], options)
    groups = Groups(data, index, max(offsets.shape[-1] - 1, 0), None, segments)
    if start is not None:
        _check_out(name, start, groups.shape)
    return groups


def read_by_index(
    name: str, src: Input, index: Input, out: Input | None, options: Mapping[str, Any]
) -> jax.Array:
    data, start = _as_src_and_out(name, src, out)
    positions = as_indices(name, "index", index)
    axis = _last_axis(name, "index", positions, data)
    if start is not None:
        _check_out(name, start, with_length(data.shape, axis, positions.shape[-1]))
    positions, keywords = checked(name, positions, data.shape[axis], options)
    where = Index(positions, tuple(range(axis + 1)), axis, keywords)
    return where.squeezed(data.shape).gather(data)


def read_by_indptr(
    name: str, src: Input, indptr: Input, out: Input | None, options: Mapping[str, Any]
) -> jax.Array:
    data, start = _as_src_and_out(name, src, out)
    offsets = as_indices(name, "indptr", indptr)
    axis = _last_axis(name, "indptr", offsets, data)
    if data.shape[axis] != max(offsets.shape[-1] - 1, 0):
        raise ValueError(
            f"{name}: indptr has shape {offsets.shape}, but must hold one offset more than the "
            f"{data.shape[axis]} slices that src {data.shape} has along axis {axis}."
        )
    if start is not None:
        total = _length_of_out(name, start, data.shape, axis)
    elif is_traced(offsets):
        raise ValueError(
            f"{name}: the result's length cannot be inferred from a traced indptr. Pass an array "
            "of the result's shape as out."
        )
    else:
        total = max(_largest(offsets), 0)
    where, _ = _expand(name, offsets, data.shape, total, options)

    def in_lane(ids: Array, axis: int, data: Array, fill: Any) -> jax.Array:
        return js.gather_slices(data, ids, axis, fill_value=fill, **where.keywords)

    return where.per_lane(in_lane, data, 0 if start is None else start)


def expanded(name: str, src: Input, other: Input, dim: int) -> jax.Array:
    data, shape = as_data(name, src, "src"), as_data(name, other, "other").shape
    axis = as_axis(name, dim, "other", shape)
    spans = (axis,) if data.ndim == 1 else tuple(range(data.ndim))
    if not _broadcasts(data, spans, shape):
        raise ValueError(
            f"{name}: src has shape {data.shape}, which does not broadcast to axes {spans} of "
            f"other {shape}. A vector lies along dim, and anything else along the leading axes."
        )
    return jax.lax.broadcast_in_dim(data, shape, spans)


def _expand(
    name: str, indptr: Array, shape: Shape, total: int, options: Mapping[str, Any]
) -> tuple[Index, js.Segments | None]:
    """The segment of each of `total` entries, and `Segments` too if all lanes share them."""
    check_keywords(name, options, ExecutionOptions)
    parse_options(name, options)
    if indptr.shape[-1] == 0:
        indptr = np.zeros((*indptr.shape[:-1], 1), np.int32)
    if not is_traced(indptr):
        _check_indptr(name, np.asarray(indptr), total)
    keywords = {**options, "mode": "drop", "wrap_negative_indices": False}
    ends = Index(indptr, tuple(range(indptr.ndim)), indptr.ndim - 1, keywords).squeezed(shape)
    prepare: Callable[[Array], js.Segments] = partial(js.Segments.from_offsets, total=total)
    for _ in ends.spans[1:]:
        prepare = jax.vmap(prepare, axis_name=OWN_LANES)
    segments = prepare(ends.positions)
    index = dataclasses.replace(ends, positions=segments.ids)
    if is_traced(indptr) and total != 0:
        # Where bad offsets cannot raise they make the first id bad, which "drop" would overlook.
        firsts, check = segments.ids[..., :1], Check(name, ("indptr",), pads=True)
        sizes = ((segments.num_segments,),)
        guard = Guard([firsts], sizes, firsts.shape[:-1], Indexing(0, 0, check=check))
        index = dataclasses.replace(index, guard=guard)
    return index, segments if len(ends.spans) == 1 else None


def _joined(first: Array, second: Array, axis: int) -> jax.Array:
    whole = unsharded(jnp.asarray(first), [axis])
    return jnp.concatenate([whole, sharded_like(jax.typeof(whole), jnp.asarray(second))], axis)


def _last_axis(name: str, argument: str, index: Array, src: Array) -> int:
    """The axis of `src` that the last one of `index` addresses. Those before it broadcast."""
    if not 1 <= index.ndim <= src.ndim:
        raise ValueError(
            f"{name}: {argument} has shape {index.shape}, but must have at least one axis, and no "
            f"more than src {src.shape}."
        )
    axis = index.ndim - 1
    _check_broadcast(name, argument, index, tuple(range(index.ndim)), src.shape, free=axis)
    return axis


def _check_out(name: str, out: Array, expected: Shape) -> None:
    if out.shape != expected:
        raise ValueError(f"{name}: out has shape {out.shape}, but must have shape {expected}.")


def _largest(index: Array) -> int:
    """Of a concrete index, or -1 if it holds nothing but padding."""
    return max(value_range(index, least=False)[1], -1) if index.size else -1


def _inferred_dim_size(name: str, index: Array) -> int:
    if is_traced(index):
        raise ValueError(
            f"{name}: dim_size cannot be inferred from a traced index, because it sets a shape. "
            "Pass dim_size as a Python integer."
        )
    if (largest := _largest(index)) > INT32_MAX:
        raise ValueError(
            f"{name}: index holds {largest}, which implies a dim_size past the limit of 2**31. If "
            'it is padding, pass dim_size and mode="drop". Otherwise renumber the indices.'
        )
    return largest + 1


def _length_of_out(name: str, out: Array, src: Shape, axis: int) -> int:
    if out.ndim != len(src) or out.shape != with_length(src, axis, out.shape[axis]):
        raise ValueError(
            f"{name}: out has shape {out.shape}, but must match src {src} except on axis {axis}."
        )
    return out.shape[axis]


def _as_src_and_out(name: str, src: Input, out: Input | None) -> tuple[Array, Array | None]:
    if out is None:
        data, start = as_data(name, src, "src"), None
    else:
        start = as_data(name, out, "out")
        data = jnp.asarray(as_dtype(name, "src", src, start.dtype), start.dtype)
    if data.ndim == 0:
        raise ValueError(f"{name}: src is a scalar, but needs an axis. Reshape it to (1,).")
    return data, start


def _broadcasts(x: Array, spans: tuple[int, ...], shape: Shape, free: int = -1) -> bool:
    sizes = zip(spans, x.shape, strict=True)
    return x.ndim <= len(shape) and all(n in (1, shape[axis]) or axis == free for axis, n in sizes)


def _check_broadcast(
    name: str, argument: str, index: Array, spans: tuple[int, ...], shape: Shape, free: int = -1
) -> None:
    if not _broadcasts(index, spans, shape, free):
        raise ValueError(
            f"{name}: {argument} has shape {index.shape}, which does not broadcast to axes {spans} "
            f"of src {shape}. A vector lies along the reduced axis, and anything else along the "
            "leading axes. Check the shapes, and dim, which is -1 by default."
        )


def _check_indptr(name: str, indptr: np.ndarray, total: Any) -> None:
    bad = (indptr < 0) | (indptr > total)
    bad[..., 1:] |= indptr[..., 1:] < indptr[..., :-1]
    if bad.any():
        place = tuple(map(int, np.argwhere(bad)[0]))
        raise ValueError(
            f"{name}: indptr holds {indptr[place]} at position {place}, but must never decrease, "
            f"and must stay within [0, {total}], the number of entries."
        )
