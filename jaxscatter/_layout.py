"""The canonical form that every scatter and gather reduces to.

A *table* is read or written through *indices*. What is read from it or written to it are *values*:

    table     outer lanes + k indexed axes + inner lanes
    values    outer lanes + update axes    + inner lanes
    indices   outer lanes + update axes    + inner lanes + (k,)

Each lane is a problem of its own. Along a lane axis the values may be shorter than the table, and
then cover its leading block. Indices have size 1 on any axis along which they do not vary.
"""

import dataclasses
import itertools
import math
from typing import Any, Literal

Shape = tuple[Any, ...]  # dimensions are symbolic under `jax.export`
Side = Literal["table", "values"]
# No caller is trusted: "promised" becomes "ascending" only behind a check in the running program.
Order = Literal["any", "promised", "ascending"]


@dataclasses.dataclass(frozen=True)
class Check:
    """A demand that a call's indices be valid, with what its error message needs.

    Attributes:
      function: the public function that was called.
      arguments: the caller's name for each array of indices.
      pads: whether a negative index, or one that equals the length, is valid as padding.
      raises: whether a bad index raises where it can. If not, it only marks the result.
      batched: whether `vmap` gave the indices a batch, some of whose results may be thrown away.
      remedy: what to do about a bad number that is no index, so that no mode applies to it.
    """

    function: str
    arguments: tuple[str, ...]
    pads: bool = False
    raises: bool = True
    batched: bool = False
    remedy: str = ""


@dataclasses.dataclass(frozen=True)
class Indexing:
    """How indices address a table: the parameter that all the primitives share."""

    outer: int
    inner: int
    mode: Literal["drop", "clip", "wrap"] = "drop"
    wrap_negative: bool = False
    unique: bool = False
    order: Order = "any"
    deterministic: bool = False
    implementation: str | None = None
    in_bounds: bool = False  # a promise that only ONNX export uses: its runtimes check the range
    most_at_one_position: int | None = None  # a promise of our own rewrites of long sums
    lenient: bool = False  # as JAX is: any duplicate may win, and a long sum is a plain one
    check: Check | None = None

    def replace(self, **changes: Any) -> Indexing:
        return dataclasses.replace(self, **changes)

    def unchecked(self) -> Indexing:
        """For the steps of a call whose indices are checked elsewhere."""
        return self.replace(check=None)

    def resolved(self, *, unique: bool = False) -> Indexing:
        """For indices of our own making, which are in range or meant to be dropped."""
        changes = {"mode": "drop", "wrap_negative": False, "unique": unique, "in_bounds": False}
        return self.without_promises().unchecked().replace(**changes)

    def without_promises(self) -> Indexing:
        return self.replace(unique=False, order="any", most_at_one_position=None)

    def for_xla_to_partition(self) -> Indexing:
        """For steps that leave an explicit mesh to XLA, where no kernel can be insisted on."""
        return self.replace(implementation=None) if self.implementation == "native" else self

    def batched(self) -> Indexing:
        """For indices that a caller's `vmap` has given a batch."""
        return self.replace(check=self.check and dataclasses.replace(self.check, batched=True))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of one operation. `indices` leaves out the axis of coordinates."""

    outer: int
    inner: int
    table: Shape
    values: Shape
    indices: Shape

    @classmethod
    def of(cls, indexing: Indexing, table: Shape, values: Shape, indices: Shape) -> Layout:
        return cls(indexing.outer, indexing.inner, table, values, indices[:-1])

    def middle(self, shape: Shape) -> Shape:
        """The part of `shape` between the lanes."""
        return shape[self.outer : len(shape) - self.inner]

    def with_middle(self, shape: Shape, middle: Shape) -> Shape:
        return (*shape[: self.outer], *middle, *shape[len(shape) - self.inner :])

    def shape(self, side: Side) -> Shape:
        return getattr(self, side)

    @property
    def sizes(self) -> Shape:
        """The lengths of the indexed axes."""
        return self.middle(self.table)

    @property
    def positions(self) -> Any:
        """How many positions a lane has."""
        return math.prod(self.sizes)

    @property
    def updates(self) -> Any:
        """How many values a lane has."""
        return math.prod(self.middle(self.values))

    @property
    def row(self) -> Any:
        """How many values share each index."""
        return math.prod(self.values) // math.prod(self.per_index().values)

    @property
    def contiguous_row(self) -> Any:
        """How many of the values that share an index lie side by side."""
        shared = itertools.takewhile(
            lambda axis: self.indices[axis] == 1, range(-1, ~self.inner, -1)
        )
        return math.prod(self.values[axis] for axis in shared)

    @property
    def update_axes(self) -> range:
        return range(self.outer, len(self.values) - self.inner)

    @property
    def lanes(self) -> tuple[int, ...]:
        """The lane axes. Inner ones count from the end, so they suit every one of the shapes."""
        return (*range(self.outer), *range(-self.inner, 0))

    @property
    def covers_table(self) -> bool:
        return all(self.values[axis] == self.table[axis] for axis in self.lanes)

    @property
    def is_empty(self) -> bool:
        return 0 in self.table + self.values

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.table + self.values)

    def per_index(self) -> Layout:
        """This layout with a single lane wherever all the table's lanes share their indices."""
        table, values = list(self.table), list(self.values)
        for axis in self.lanes:
            if self.indices[axis] == 1 and values[axis] == table[axis]:
                table[axis] = values[axis] = 1
        return dataclasses.replace(self, table=tuple(table), values=tuple(values))
