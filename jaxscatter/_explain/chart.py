"""Charts a large route: where its indices lead, and how many lead to one position."""

import math
import statistics

from jaxscatter._explain import svg, wording
from jaxscatter._explain.distribution import Distribution
from jaxscatter._explain.routes import Route

_TOP, _PLOT_HEIGHT, _BAR_PITCH = 26, 110, 17
_MOST_LINEAR_SKEW = 30  # beyond this, the tallest bar would flatten the others


def draw(route: Route, end: int, spread: Distribution) -> svg.Box:
    if not spread.reached:
        return svg.Box("", 0, 0)
    first, second = wording.titles(route, end)
    return svg.flow([_ranges(first, route, end, spread), _loads(second, spread)], 30)


def _ranges(title: str, route: Route, end: int, spread: Distribution) -> svg.Box:
    """Shows means, since the ranges may differ in length."""
    title = title if len(spread.by_range) == spread.positions else f"{title} (local mean)"
    means = [count / len(own) / route.lanes for own, count in spread.by_range.items()]
    peak, least = max(means), min(filter(None, means))
    heights, bottom = means, 0.0
    if peak > _MOST_LINEAR_SKEW * statistics.median(filter(None, means)):
        title, bottom = f"{title}, on a log scale", 10.0 ** math.floor(math.log10(least / 2))
        heights = [math.log(mean / bottom) if mean else 0 for mean in means]

    labels, width, floor = list(map(wording.rounded, (peak, bottom))), 370, _TOP + _PLOT_HEIGHT
    left = svg.CHARACTER_WIDTH * max(map(len, labels)) + 6
    pitch, bars = (width - left) / len(means), ""
    for place, height in enumerate(heights):
        length = _length(height, max(heights), _PLOT_HEIGHT)
        bars += f"M{left + pitch * place:.1f} {floor}v-{length:.1f}h{0.85 * pitch:.1f}V{floor}z"
    own, noun = route.ends[end], wording.nouns(route, end).place
    parts = (
        svg.text(title, 0, 12, font_weight="bold"),
        svg.element("path", d=bars, fill=svg.BLUE),
        svg.element("path", d=f"M{left - 2} {_TOP}V{floor}H{width}", fill="none", stroke=svg.GREY),
        svg.text(labels[0], left - 6, _TOP + 8, text_anchor="end"),
        svg.text(labels[1], left - 6, floor, text_anchor="end"),
        svg.text(own.position_text(0), left, floor + 15),
        svg.text(noun, (left + width) / 2, floor + 15, text_anchor="middle", opacity=0.7),
        svg.text(own.position_text(math.prod(own.sizes) - 1), width, floor + 15, text_anchor="end"),
    )
    return svg.Box("".join(parts), width, floor + 18)


def _loads(title: str, spread: Distribution) -> svg.Box:
    """Bars for no index, for one and for more have the colours that a drawing gives those."""
    width, peak = 320, max(spread.by_load.values())
    left = svg.CHARACTER_WIDTH * max(len(wording.load_text(loads)) for loads in spread.by_load) + 6
    room = width - left - svg.CHARACTER_WIDTH * len(f"{peak:,}") - 6
    markup, y = svg.text(title, 0, 12, font_weight="bold"), _TOP
    for loads, count in spread.by_load.items():
        length = _length(count, peak, room)
        colour = (svg.GREY, svg.BLUE, svg.ORANGE)[min(loads[0], 2)]
        markup += svg.text(wording.load_text(loads), left - 6, y + 10, text_anchor="end")
        markup += svg.element("rect", x=left, y=y, width=length, height=12, fill=colour)
        markup += svg.text(f"{count:,}", left + length + 5, y + 10, opacity=0.7)
        y += _BAR_PITCH
    return svg.Box(markup, width, y)


def _length(count: float, peak: float, room: float) -> float:
    """Even the least count shows."""
    return max(room * count / peak, 1.0) if count else 0.0
