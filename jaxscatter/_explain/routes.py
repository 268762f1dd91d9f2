"""Where each index leads, and what becomes of the value that it carries."""

import dataclasses
import math
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxscatter._layout import Layout, Shape

# A route is drawn if it stays within all of these, and charted otherwise.
MOST_COLUMNS, MOST_LANES, MOST_INDICES, MOST_ELEMENTS = 20, 8, 64, 1 << 20
_EXTREMES = {"min": np.min, "max": np.max, "argmin": np.min, "argmax": np.max}


@dataclasses.dataclass(frozen=True)
class End:
    """The indices into one table.

    Attributes:
      indices: as they were given, with shape `(lanes, entries, coordinates)`.
      positions: flat, with shape `(lanes, entries)`, and negative for an entry that is dropped.
    """

    sizes: Shape
    indices: np.ndarray
    positions: np.ndarray

    def index_text(self, lane: int, entry: int) -> str:
        return _coordinates_text(self.indices[lane, entry])

    def position_text(self, position: int) -> str:
        return _coordinates_text(np.unravel_index(position, self.sizes))


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["indices", "coordinates", "arrays"],
    meta_fields=["title", "reduction", "layout", "source", "refuses", "by_segment"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """A scatter, a gather, or a gather that feeds a scatter.

    Lanes that share their indices are kept together as one row, so `lanes` counts only the others.

    Attributes:
      reduction: its name, or the segment statistic's. `None` for a gather.
      source: the shape of a second table that the values are read from, if there is one.
      indices: the table's canonical indices, and then the source's if there is one.
      coordinates: the same after the mode has been applied, and -1 where out of range.
      arrays: whichever are known of "values", "table", "result", "source" and "weights".
      refuses: whether strict mode refuses each index that is out of range.
      by_segment: whether the caller knows the indices as segment ids.
    """

    title: str
    reduction: str | None
    layout: Layout
    source: Shape
    indices: list[np.ndarray]
    coordinates: list[np.ndarray]
    arrays: dict[str, np.ndarray]
    refuses: bool
    by_segment: bool = False

    @property
    def reads(self) -> bool:
        return self.reduction is None

    @property
    def result_per_entry(self) -> bool:
        return self.reduction in (None, "softmax", "log_softmax")

    @property
    def lanes(self) -> int:
        return math.prod(self.layout.values[axis] for axis in self._separate_axes)

    @property
    def is_small(self) -> bool:
        layout = self.layout
        return (
            not layout.is_empty
            and 0 not in self.source
            and layout.updates <= MOST_COLUMNS
            and self.lanes <= min(MOST_LANES, MOST_INDICES // layout.updates)
            and max(map(math.prod, (layout.table, layout.values, self.source))) <= MOST_ELEMENTS
        )

    @cached_property
    def ends(self) -> list[End]:
        """The table's end, and then the source's. An entry with one end dropped loses both."""
        shape = self.layout.per_index().values
        count = len(self.layout.sizes)

        def by_lane(x: np.ndarray) -> np.ndarray:
            columns = [self._by_lane(np.broadcast_to(x[..., k], shape)) for k in range(count)]
            return np.concatenate(columns, -1) if count > 1 else columns[0]

        sizes = [self.layout.sizes, self.layout.middle(self.source)][: len(self.indices)]
        flat = [_flat(by_lane(x), own) for x, own in zip(self.coordinates, sizes, strict=True)]
        if len(flat) > 1:
            flat = [np.where(np.minimum(*flat) < 0, -1, own) for own in flat]
        return list(map(End, sizes, map(by_lane, self.indices), flat))

    @cached_property
    def rows(self) -> dict[str, np.ndarray]:
        """`arrays`, each with shape `(lanes, entries or positions, width)`."""
        rows = {name: self._by_lane(array) for name, array in self.arrays.items()}
        if "source" in rows:
            sources = np.maximum(self.ends[1].positions, 0)[..., None]
            rows["values"] = np.take_along_axis(rows["source"], sources, 1)
            with np.errstate(all="ignore"):
                rows["values"] = rows["values"] * rows.get("weights", np.True_)
        return rows

    @cached_property
    def fates(self) -> np.ndarray:
        """For each element of each entry: alone, collides, wins, loses or dropped."""
        positions, values = self.ends[0].positions, self.rows.get("values")
        width = 1 if values is None else values.shape[-1]
        fates = np.full((*positions.shape, width), "dropped", object)
        for lane, own in enumerate(positions):
            for position in np.unique(own[own >= 0]):
                rivals = np.flatnonzero(own == position)
                fates[lane, rivals] = self._contest(lane, position, rivals)
        return fates

    def lane_text(self, lane: int) -> str:
        """The part of the table that a lane addresses, as a subscript."""
        axes = self._separate_axes
        place = np.unravel_index(lane, [self.layout.values[axis] for axis in axes])
        known = dict(zip(axes, place, strict=True))
        rank = len(self.layout.table)
        parts = (known.get(axis, known.get(axis - rank, ":")) for axis in range(rank))
        return f"[{', '.join(map(str, parts))}]" if axes else ""

    @property
    def _separate_axes(self) -> list[int]:
        grouped = self.layout.per_index()
        return [axis for axis in self.layout.lanes if grouped.table[axis] != 1]

    def _by_lane(self, array: np.ndarray) -> np.ndarray:
        layout, separate = self.layout, self._separate_axes
        for axis in separate:  # the values may cover only the table's leading block
            array = array[(slice(None),) * (axis % array.ndim) + (slice(layout.values[axis]),)]
        shared = [axis for axis in layout.lanes if axis not in separate]
        groups = separate, range(layout.outer, array.ndim - layout.inner), shared
        shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(shape)

    def _contest(self, lane: int, position: int, rivals: np.ndarray) -> np.ndarray | str:
        if self.reduction == "update" and len(rivals) > 1:
            return np.where(rivals == rivals[-1], "wins", "loses")[:, None]
        if self.reduction in _EXTREMES and "values" in self.rows:
            field = self.rows["values"][lane, rivals]
            if "table" in self.rows:
                field = np.vstack([field, self.rows["table"][lane, position]])
            with np.errstate(invalid="ignore"):
                won = (field == _EXTREMES[self.reduction](field, 0)) | (field != field)
            if self.reduction.startswith("arg"):
                won &= won.cumsum(0) == 1
            if len(field) > 1:
                return np.where(won[: len(rivals)], "wins", "loses")
        return "collides" if len(rivals) > 1 else "alone"


def overall(fates: np.ndarray) -> str:
    """The fate of a whole entry. A row wins if any of its elements does."""
    return "wins" if "wins" in fates else fates[0]


def _coordinates_text(coordinates: Any) -> str:
    joined = ",".join(map(str, coordinates))
    return f"({joined})" if len(coordinates) > 1 else joined


def _flat(coordinates: np.ndarray, sizes: Shape) -> np.ndarray:
    if len(sizes) == 1:
        return coordinates[..., 0]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return coordinates @ np.array(strides, np.int64)
