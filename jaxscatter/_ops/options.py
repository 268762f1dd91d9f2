"""Keyword options: their names, their checks, and what they mean to the primitives."""

import difflib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxscatter._layout import Check, Indexing
from jaxscatter._reductions import REDUCTIONS, Reduction

Mode = Literal["strict", "drop", "fill", "clip", "wrap", "checkify", "promise_in_bounds"]
SegmentMode = Mode | lax.GatherScatterMode | None
ReductionName = Literal["update", "add", "sub", "mul", "mean", "min", "max"]

_PRIMITIVE_MODES: dict[str, Literal["drop", "clip", "wrap"]] = {
    "strict": "drop",
    "drop": "drop",
    "fill": "drop",
    "clip": "clip",
    "wrap": "wrap",
    "checkify": "drop",
    "promise_in_bounds": "drop",
}
_JAX_MODES = {
    lax.GatherScatterMode.FILL_OR_DROP: "drop",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}
_OTHER_SPELLINGS = {
    "add": ("sum", "plus"),
    "sub": ("subtract",),
    "mul": ("prod", "product", "multiply"),
    "mean": ("avg", "average"),
    "min": ("amin", "minimum"),
    "max": ("amax", "maximum"),
    "update": ("none", "set", "assign", "replace", "overwrite"),
}
_SPELLINGS = {other: name for name, others in _OTHER_SPELLINGS.items() for other in (name, *others)}


class ExecutionOptions(TypedDict, total=False):
    deterministic: bool
    implementation: Literal["xla", "native", "gpu"] | None


class ResultOptions(ExecutionOptions, total=False):
    out_sharding: NamedSharding | PartitionSpec | None


class IndexOptions(ResultOptions, total=False):
    mode: Mode
    wrap_negative_indices: bool
    indices_are_sorted: bool
    unique_indices: bool


class Options(NamedTuple):
    """Checked `IndexOptions`, and whether strict mode accepts a segment function's padding."""

    mode: str = "strict"
    wrap_negative_indices: bool = True
    indices_are_sorted: bool = False
    unique_indices: bool = False
    deterministic: bool = False
    implementation: str | None = None
    out_sharding: NamedSharding | PartitionSpec | None = None
    pads: bool = False

    @property
    def is_strict(self) -> bool:
        return self.mode in ("strict", "checkify")

    def check(self, name: str, *arguments: str) -> Check | None:
        return Check(name, arguments, self.pads, self.mode == "strict") if self.is_strict else None

    def indexing(self, outer: int, inner: int, check: Check | None) -> Indexing:
        mode = _PRIMITIVE_MODES[self.mode]
        keeps_order = self.indices_are_sorted and mode == "drop" and not self.wrap_negative_indices
        return Indexing(
            outer,
            inner,
            mode,
            wrap_negative=self.wrap_negative_indices,
            unique=self.unique_indices and mode == "drop",  # the others make duplicates
            order="promised" if keeps_order else "any",
            deterministic=self.deterministic,
            implementation=self.implementation,
            in_bounds=self.mode == "promise_in_bounds",
            check=check,
        )


def as_flag(name: str, argument: str, value: Any) -> bool:
    try:
        return bool(value)
    except TypeError, ValueError:
        raise TypeError(
            f"{name}: {argument} must be True or False, but is {value!r}. Under jit, close over it "
            "or list it in static_argnames."
        ) from None


def parse_options(name: str, given: Any) -> Options:
    checked: dict[str, Any] = {}
    for keyword, value in given.items():
        if keyword not in IndexOptions.__annotations__:
            raise TypeError(f"{name}() got an unexpected keyword argument '{keyword}'")
        is_flag = IndexOptions.__annotations__[keyword] is bool
        checked[keyword] = as_flag(name, keyword, value) if is_flag else value
    options = Options(**checked)
    if not isinstance(options.mode, str) or options.mode not in _PRIMITIVE_MODES:
        meant = _SPELLINGS.get(str(options.mode))
        remedy = (
            f" To combine updates that way, pass reduction='{meant}'."
            if meant and name.startswith("scatter")
            else ""
        )
        raise ValueError(
            f"{name}: mode must be one of {_listed(_PRIMITIVE_MODES)}, but is {options.mode!r}. "
            f"It says what an index out of range does.{remedy}"
        )
    if options.implementation not in (None, "xla", "native", "gpu"):
        raise ValueError(
            f"{name}: implementation must be None, 'xla', 'native' or 'gpu', "
            f"but is {options.implementation!r}."
        )
    if not isinstance(options.out_sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"{name}: out_sharding must be a PartitionSpec or a NamedSharding, "
            f"but is {options.out_sharding!r}."
        )
    return options


def parse_segment_options(name: str, given: Any) -> Options:
    """With no `mode`, the check is strict but for padding."""
    mode = given.get("mode")
    pads = mode is None
    if isinstance(mode, lax.GatherScatterMode | None):
        mode = "strict" if mode is None else _JAX_MODES.get(mode, mode)
    options = parse_options(name, {"wrap_negative_indices": False, **given, "mode": mode})
    if options.wrap_negative_indices:
        raise ValueError(
            f"{name}: wrap_negative_indices must be False, because a negative segment id is "
            "padding. To count from the end, pass mode='wrap'."
        )
    return options._replace(pads=pads)


def parse_reduction(
    name: str, reduction: object, allowed: Sequence[Reduction] = tuple(REDUCTIONS.values())
) -> Reduction:
    rows = {row.name: row for row in allowed}
    if isinstance(reduction, str) and reduction in rows:
        return rows[reduction]
    spellings = [spelling for spelling, meant in _SPELLINGS.items() if meant in rows]
    close = difflib.get_close_matches(str(reduction).lower(), spellings, n=1)
    remedy = f" Did you mean '{_SPELLINGS[close[0]]}'?" if close else ""
    raise ValueError(
        f"{name}: reduction must be one of {_listed(rows)}, but is {reduction!r}.{remedy}"
    )


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names))
