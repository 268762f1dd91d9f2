"""An index as PyTorch means it, and the public function that applies it with the least work."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxscatter as js
from jaxscatter._layout import Shape
from jaxscatter._ops import forms
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.options import ExecutionOptions, Mode, ReductionName, parse_options
from jaxscatter._ops.values import Array, is_traced
from jaxscatter._primitives.guards import OWN_LANES, Guard


class Options(ExecutionOptions, total=False):
    mode: Mode


def check_keywords(name: str, given: Mapping[str, Any], allowed: type) -> None:
    for keyword in given:
        if keyword not in allowed.__annotations__:
            raise TypeError(f"{name}() got an unexpected keyword argument '{keyword}'")


def as_axis(name: str, dim: Any, owner: str, shape: Shape) -> int:
    """A scalar counts as having one axis, as in PyTorch."""
    dim, rank = forms.as_integer(name, "dim", dim), max(len(shape), 1)
    if not -rank <= dim < rank:
        raise ValueError(
            f"{name}: dim is {dim}, but {owner} has shape {shape}, so it must be in "
            f"[{-rank}, {rank - 1}]."
        )
    return dim % rank


def as_reduction(name: str, reduce: Any, known: Mapping[Any, ReductionName]) -> ReductionName:
    if reduce not in list(known):
        listed = ", ".join(map(repr, known))
        raise ValueError(f"{name}: reduce must be one of {listed}, but is {reduce!r}.")
    return known[reduce]


def with_length(shape: Shape, axis: int, length: Any) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def checked(
    name: str, index: Array, length: Any, keywords: Mapping[str, Any]
) -> tuple[Array, dict[str, Any]]:
    """Checks a concrete index while it is still concrete and still has the caller's name for it.

    Returns:
      The index, and the keywords to apply it with.
    """
    check_keywords(name, keywords, Options)
    keywords = {**keywords, "wrap_negative_indices": False}
    form = forms.Form(0, 0, (length,), index.shape)
    index, options = index_checks.prepare(name, "index", index, form, parse_options(name, keywords))
    return index, {**keywords, "mode": options.mode}


def without_repeats(index: Array, axis: int) -> Array:
    """Cuts a concrete index to length 1 on each other axis that it was broadcast along.

    A traced one is left to `_lowering.origins`, and one on an accelerator is not worth fetching.
    """
    if index.ndim < 2 or index.size == 0 or is_traced(index):
        return index
    if isinstance(index, jax.Array) and [each.platform for each in index.devices()] != ["cpu"]:
        return index
    host = np.asarray(index)
    for lane in reversed(range(host.ndim)):
        if lane != axis and _repeats(np.moveaxis(host, lane, -1)):
            host = host[(slice(None),) * lane + (slice(1),)]
    return index if host.shape == index.shape else host


def _repeats(rows: np.ndarray) -> bool:
    if rows.strides[-1] == 0:
        return True
    first = rows[(0,) * (rows.ndim - 1)]  # nearly always enough to say no
    return bool((first == first[0]).all() and (rows == rows[..., :1]).all())


@dataclasses.dataclass(frozen=True)
class Index:
    """Positions along one axis of some data, stored once for all the lanes that share them.

    Attributes:
      spans: the data's axis for each axis of `positions`. It ascends, and includes `axis`.
      keywords: the options for the public functions.
      guard: a check that those options do not make.
    """

    positions: Array
    spans: tuple[int, ...]
    axis: int
    keywords: Mapping[str, Any]
    guard: Guard | None = None

    def squeezed(self, shape: Shape) -> Index:
        """Drops the axes along which `positions` broadcasts to data of this shape."""
        sizes = zip(self.spans, self.positions.shape, strict=True)
        shared = [lane for lane, size in sizes if lane != self.axis and size == 1]
        if len(self.spans) == len(shape) and all(shape[lane] == 1 for lane in shared):
            return self  # a reshape would gain nothing, and hide a traced broadcast
        positions = self.positions.squeeze(tuple(map(self.spans.index, shared)))
        spans = tuple(lane for lane in self.spans if lane not in shared)
        return dataclasses.replace(self, positions=positions, spans=spans)

    def per_lane(self, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
        """Maps `function(positions, axis, *arrays)`, which takes a vector, over the other spans."""
        lanes = [lane for lane in self.spans if lane != self.axis]
        axis = self.axis - self.spans.index(self.axis)

        def mapped(positions: Array, *arrays: Any) -> jax.Array:
            return function(positions, axis, *arrays)

        for outer, lane in reversed(list(enumerate(lanes))):
            own = [lane - outer if np.ndim(x) else None for x in arrays]
            mapped = jax.vmap(mapped, (int(lane > self.axis), *own), lane - outer, OWN_LANES)
        return self._guarded(partial(mapped, self.positions), *arrays)

    def _guarded(self, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
        if self.guard is None:
            return function(*arrays)
        guarded = (self.guard.argument("table", x) if np.ndim(x) else x for x in arrays)
        return self.guard.result("table", function(*guarded))

    def scatter(
        self, data: Array, updates: Any, reduction: ReductionName, include_self: bool = True
    ) -> jax.Array:
        keywords: Any = {**self.keywords, "reduction": reduction, "include_self": include_self}
        if len(self.spans) == data.ndim:
            return self._guarded(
                lambda old, new: js.scatter_elements(
                    old, self.positions, new, self.axis, **keywords
                ),
                data,
                updates,
            )
        return self.per_lane(
            lambda rows, axis, data, new: js.scatter_slices(data, rows, new, axis, **keywords),
            data,
            updates,
        )

    def gather(self, data: Array) -> jax.Array:
        if len(self.spans) == data.ndim:
            return js.gather_elements(data, self.positions, self.axis, **self.keywords)
        return self.per_lane(
            lambda rows, axis, data: js.gather_slices(data, rows, axis, **self.keywords), data
        )
