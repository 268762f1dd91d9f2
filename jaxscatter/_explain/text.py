"""A route as lines for a terminal. They are ASCII, so that any encoding can print them."""

import math
from collections.abc import Sequence

from jaxscatter._explain import wording
from jaxscatter._explain.distribution import Distribution
from jaxscatter._explain.routes import Route, overall

_LONGEST_BAR, _MOST_RANGES = 40, 8


def table(route: Route) -> list[str]:
    """A line for each index."""
    lines = [
        _line(route, lane, entry)
        for lane in range(route.lanes)
        for entry in range(route.layout.updates)
    ]
    return _aligned([list(lines[0]), *(list(line.values()) for line in lines)])


def _line(route: Route, lane: int, entry: int) -> dict[str, str]:
    end, names = route.ends[0], wording.nouns(route)
    position = end.positions[lane, entry]
    line = {"lane": route.lane_text(lane)} if route.lane_text(lane) else {}

    def add(heading: str, array: str, place: int) -> None:
        if array in route.rows:
            row = wording.numbers(route.rows[array][lane, place]) if place >= 0 else [""]
            line[heading] = row[0] if len(row) == 1 else f"[{' '.join(row)}]"

    if route.source:
        line["source"] = route.ends[1].index_text(lane, entry)
    line[names.key] = end.index_text(lane, entry)
    add("weight", "weights", entry)
    add(names.value, "values", -1 if route.source and position < 0 else entry)
    line[names.place] = end.position_text(position) if position >= 0 else ""
    if not route.reads:
        add("before", "table", position)
    add("result", "result", entry if route.result_per_entry else position)
    fate = overall(route.fates[lane, entry])
    if fate == "wins" and "loses" in route.fates[lane, entry]:
        fate = "wins in part"
    return line | {"": "" if fate == "alone" else fate}


def charts(route: Route, end: int, spread: Distribution) -> list[str]:
    """Bars for where the indices lead, and for how many lead to one position."""
    if not spread.reached:
        return []
    ranges, by_range = list(spread.by_range), {}
    step = math.ceil(len(ranges) / _MOST_RANGES)
    for merged in (ranges[first : first + step] for first in range(0, len(ranges), step)):
        ends = map(route.ends[end].position_text, sorted({merged[0][0], merged[-1][-1]}))
        by_range[" to ".join(ends)] = sum(spread.by_range[each] for each in merged)
    by_load = {wording.load_text(loads): count for loads, count in spread.by_load.items()}
    first, second = wording.titles(route, end)
    return [*_bars(first, by_range), *_bars(second, by_load)]


def _bars(title: str, counts: dict[str, int]) -> list[str]:
    peak = max(counts.values())
    rows = [(x, f"{n:,}", "#" * math.ceil(_LONGEST_BAR * n / peak)) for x, n in counts.items()]
    return [f"{title}:", *_aligned(rows)]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
