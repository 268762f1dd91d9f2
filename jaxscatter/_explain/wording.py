"""The words that the picture and the text share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscatter._dtypes import kind
from jaxscatter._explain.distribution import Distribution
from jaxscatter._explain.routes import Route
from jaxscatter._lowering.target import Choice

MOST_SHOWN_OF_A_ROW = 4


class Nouns(NamedTuple):
    """What a route calls an index with its value, that value, the index, and where it leads."""

    entry: str
    value: str
    key: str
    place: str


def nouns(route: Route, end: int = 0) -> Nouns:
    """For the table's end, which is 0, or the source's."""
    if route.source:
        return Nouns("edge", "message", *(("id", "segment"), ("source", "row"))[end])
    if route.by_segment:
        return Nouns("id", "data", "id", "segment")
    return Nouns("read" if route.reads else "update", "update", "index", "position")


def printable(words: str) -> str:
    """A terminal obeys control characters, and XML has no way at all to write most of them."""
    return "".join(x if x.isprintable() else " " for x in words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(x: Any) -> str:
    if kind(x.dtype) in ("bool", "integer"):
        return str(x)
    if kind(x.dtype) == "complex":
        return f"{complex(x):.3g}"
    return f"{float(x):.0f}" if 1e3 <= abs(float(x)) < 1e8 else f"{float(x):.4g}"


def numbers(row: np.ndarray) -> list[str]:
    """A row's first elements, and an ellipsis if there are more."""
    if len(row) <= MOST_SHOWN_OF_A_ROW:
        return list(map(number, row))
    return [*map(number, row[: MOST_SHOWN_OF_A_ROW - 1]), "..."]


def summary(route: Route, spread: Distribution) -> str:
    total, (entry, _, key, place) = spread.indices, nouns(route)
    sentences = [
        f"{counted(total, entry)} {'reaches' if total == 1 else 'reach'} {spread.reached:,} of "
        f"{counted(spread.positions, place)}."
    ]
    if spread.colliding:
        contested = counted(spread.contested, place)
        sentences.append(f"{spread.colliding:,} collide, at {contested}.")
    if spread.dropped:
        lane, first = np.unravel_index(
            np.argmax(route.ends[0].positions < 0), route.ends[0].positions.shape
        )
        ends = " to ".join(end.index_text(int(lane), int(first)) for end in route.ends[::-1])
        example = f"{'edge' if route.source else key} {ends}"
        sentences.append(
            f"1 is out of range: {example}."
            if spread.dropped == 1
            else f"{spread.dropped:,} are out of range, starting with {example}."
        )
        if route.refuses:
            sentences.append("Strict mode raises for that, or marks the result where it cannot.")
    return " ".join(sentences)


def load_summary(route: Route, end: int, spread: Distribution) -> str:
    if not spread.reached:
        return ""
    names, (lane, position) = nouns(route, end), spread.busiest
    subject = "indices" if names.key == "index" else f"{names.key}s"
    order = f"The {subject} are {'in' if spread.ascends else 'not in'} order."
    if spread.peak == 1:
        return f"{order} No two are the same."
    busiest = route.ends[end].position_text(position)
    within = f" of lane {route.lane_text(lane)}" if route.lanes > 1 else ""
    mean = (spread.indices - spread.dropped) / spread.positions
    return (
        f"{order} The busiest {names.place} is {busiest}{within}, with "
        f"{counted(spread.peak, names.entry)} against a mean of {rounded(mean)}."
    )


def titles(route: Route, end: int) -> tuple[str, str]:
    """For the charts of `Distribution.by_range` and `by_load`."""
    entry, _, _, place = nouns(route, end)
    return f"{entry.capitalize()}s by {place}", f"{place.capitalize()}s by number of {entry}s"


def load_text(loads: range) -> str:
    return f"{loads[0]:,}" if len(loads) == 1 else f"{loads[0]:,} to {loads[-1]:,}"


def rounded(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def implementations(choices: Sequence[Choice]) -> list[str]:
    """A sentence for each reason. It names the passes only if they differ."""
    sizes: dict[tuple[bool, str], set[int]] = {}
    for _, layout, target in choices:
        sizes.setdefault((target.native, target.reason), set()).add(math.prod(layout.values))
    sentences = []
    for (native, reason), own in sizes.items():
        listed = " or ".join(f"{size:,}" for size in sorted(own))
        what = "this" if len(sizes) == 1 else f"each pass over {listed} values"
        sentences.append(f"{'The CPU kernel' if native else 'XLA'} runs {what}, because {reason}.")
    return sentences
