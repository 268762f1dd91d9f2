"""Draws a small route: tiers of cells, and an arrow between them for each index."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxscatter._explain import svg, wording
from jaxscatter._explain.routes import MOST_COLUMNS, Route, overall

_CELL_HEIGHT, _CAPTION_HEIGHT, _ARROW_HEIGHT, _LABEL_WIDTH, _GAP = 22, 17, 56, 62, 5


class _Style(NamedTuple):
    """Colour is never the only cue."""

    colour: str
    meaning: str
    tint: float = 0.18
    weight: float = 1.2
    dashes: str | None = None


_STYLES = {
    "alone": _Style(svg.BLUE, "no collision"),
    "collides": _Style(svg.ORANGE, "collision", weight=2),
    "wins": _Style(svg.GREEN, "wins", 0.28, 2.6),
    "loses": _Style(svg.GREY, "loses", 0.08, dashes="4 3"),
    "dropped": _Style(svg.RED, "out of range, so dropped", 0.12, dashes="2 2"),
    "read": _Style(svg.GREY, ""),
    "idle": _Style(svg.GREY, "", 0, 0.7),
}


@dataclasses.dataclass(frozen=True)
class _Band:
    """One labelled strip. Each column has a stack of texts, and their fates if they are cells."""

    label: str
    texts: Sequence[Sequence[str]]
    fates: Sequence[Sequence[str]] | None = None


@dataclasses.dataclass(frozen=True)
class _Tier:
    """Bands that share their columns. `columns` gives each entry's, or `None` if it has none."""

    bands: list[_Band]
    columns: Sequence[int | None]

    def flipped(self) -> _Tier:
        return _Tier(self.bands[::-1], self.columns)


def draw(route: Route) -> svg.Box:
    lanes = [_tiers(route, lane) for lane in range(route.lanes)]
    panels = svg.flow((_panel(route, lane, tiers) for lane, tiers in enumerate(lanes)), 22)
    bands = [band for tiers in lanes for tier in tiers for band in tier.bands]
    used = {fate for band in bands for column in band.fates or () for fate in column}
    return svg.stack([panels, _legend(used)], 12)


def _tiers(route: Route, lane: int) -> list[_Tier]:
    names, entries = wording.nouns(route), range(route.layout.updates)
    index, values = _indices(route, lane, 0), _entries(route, lane, names.value, "values")
    if route.reads:
        result = _entries(route, lane, "result", "result")
        return [_table(route, lane, 0, data="table").flipped(), _Tier([result, index], entries)]
    if route.result_per_entry:
        result, table = _entries(route, lane, "result", "result"), _table(route, lane, 0, blank="")
        blank, places = table.bands
        named = _Tier([dataclasses.replace(places, fates=blank.fates)], table.columns)
        return [_Tier([index, values], entries), named, _Tier([result], entries)]
    before = {"before": "table"} if "table" in route.rows else {}
    table = _table(route, lane, 0, result="result", **before)
    if not route.source:
        return [_Tier([index, values], entries), table]
    edges = _Tier([_indices(route, lane, 1), *_weights(route, lane), values, index], entries)
    return [_table(route, lane, 1, data="source").flipped(), edges, table]


def _texts(route: Route, lane: int, array: str, places: Sequence[int]) -> list[list[str]]:
    """An array that is not known gets blank cells."""
    rows = route.rows.get(array)
    return [[""] if rows is None else wording.numbers(rows[lane, place]) for place in places]


def _indices(route: Route, lane: int, end: int) -> _Band:
    texts = [[route.ends[end].index_text(lane, entry)] for entry in range(route.layout.updates)]
    return _Band(wording.nouns(route, end).key, texts)


def _entries(route: Route, lane: int, label: str, array: str) -> _Band:
    texts, fates = _texts(route, lane, array, range(route.layout.updates)), []
    for column, own in zip(texts, route.fates[lane], strict=True):
        own = np.resize(own, max(len(own), len(column)))
        last = len(column) - 1  # which may be an ellipsis, and stand for the rest of the row
        fates.append([*own[:last], overall(own[last:])])
        if route.source and own[0] == "dropped":
            column[:] = [""] * len(column)  # such an edge has no message
    return _Band(label, texts, fates)


def _weights(route: Route, lane: int) -> list[_Band]:
    if "weights" not in route.rows:
        return []
    texts = _texts(route, lane, "weights", range(route.layout.updates))
    is_one_each = (route.rows["weights"] == route.rows["weights"][..., :1]).all()
    return [_Band("weight", [column[:1] for column in texts] if is_one_each else texts)]


def _table(route: Route, lane: int, end: int, **arrays: str) -> _Tier:
    """A band for each array, of which the first is coloured by load, and one for the positions."""
    own, length = route.ends[end].positions[lane].tolist(), math.prod(route.ends[end].sizes)
    # Of a long table, only what is reached and the position that strict mode marks.
    places = (
        list(range(length)) if length <= MOST_COLUMNS else sorted({0, *(max(x, 0) for x in own)})
    )
    by_load = ("idle", "read", "read") if end else ("idle", "alone", "collides")
    fates, bands = [by_load[min(own.count(place), 2)] for place in places], []
    for label, array in arrays.items():
        texts = _texts(route, lane, array, places)
        bands.append(_Band(label, texts, [[fate] * len(texts[0]) for fate in fates]))
        fates = ["idle"] * len(places)
    labels = [[route.ends[end].position_text(place)] for place in places]
    bands.append(_Band(wording.nouns(route, end).place, labels))
    return _Tier(bands, [places.index(place) if place >= 0 else None for place in own])


def _panel(route: Route, lane: int, tiers: list[_Tier]) -> svg.Box:
    texts = [x for tier in tiers for band in tier.bands for column in band.texts for x in column]
    pitch = max(36, svg.CHARACTER_WIDTH * max(map(len, texts)) + 8 + _GAP)
    most = max(len(tier.bands[0].texts) for tier in tiers)
    fates = [overall(own) for own in route.fates[lane]]
    winners_last = sorted(range(len(fates)), key=lambda entry: fates[entry] == "wins")
    drop = max(_ARROW_HEIGHT, pitch * most // 7)  # long arrows would tangle if they lay flat

    markup, y, above = "", 0.0, None
    if route.lane_text(lane):
        markup += svg.text(
            f"lane {route.lane_text(lane)}", 0, 11, font_weight="bold", text_anchor="start"
        )
        y += 20
    for tier in tiers:
        left = _LABEL_WIDTH + pitch * (most - len(tier.bands[0].texts) + 1) / 2
        centres = [None if column is None else left + pitch * column for column in tier.columns]
        if above is not None:
            for entry in winners_last:
                markup += _arrow(above[entry], centres[entry], y, drop, fates[entry])
            y += drop
        for previous, band in zip([None, *tier.bands], tier.bands, strict=False):
            y += _GAP if previous and previous.fates and band.fates else 0
            drawn = _band(band, left, y, pitch)
            markup, y = markup + drawn.markup, y + drawn.height
        above = centres
    return svg.Box(svg.element("g", markup, text_anchor="middle"), _LABEL_WIDTH + pitch * most, y)


def _band(band: _Band, left: float, top: float, pitch: int) -> svg.Box:
    step = _CELL_HEIGHT if band.fates else _CAPTION_HEIGHT
    height = step * len(band.texts[0])
    markup = svg.text(band.label, 0, top + height / 2 + 4, text_anchor="start", opacity=0.7)
    for column, texts in enumerate(band.texts):
        for row, words in enumerate(texts):
            x, y = left + pitch * column, top + step * row
            fate = band.fates[column][row] if band.fates else None
            if fate:
                markup += _cell(x - (pitch - _GAP) / 2, y + 1, pitch - _GAP, step - 2, fate)
            markup += svg.text(
                words,
                x,
                y + step / 2 + 4,
                font_weight="bold" if fate == "wins" else None,
                opacity=0.7 if fate in ("idle", "loses") else None,
            )
    return svg.Box(markup, pitch * len(band.texts), height + 3)


def _stroke(fate: str) -> dict[str, object]:
    style = _STYLES[fate]
    return {"stroke": style.colour, "stroke_width": style.weight, "stroke_dasharray": style.dashes}


def _cell(x: float, y: float, width: float, height: float, fate: str) -> str:
    paint = {"fill": _STYLES[fate].colour, "fill_opacity": _STYLES[fate].tint, **_stroke(fate)}
    return svg.element("rect", "", x=x, y=y, width=width, height=height, rx=3, **paint)


def _arrow(start: float | None, stop: float | None, top: float, drop: int, fate: str) -> str:
    """A dropped entry has only one end, and a cross in place of the other."""
    bottom, middle = top + drop - 7, top + drop / 2 - 3
    if start is None or stop is None:
        x, y, reach = (start, top - 1, 12) if stop is None else (stop, bottom + 6, -12)
        cross = f"M{x:g} {y:g}v{reach}m-4 {reach / 2 - 4:g}l8 8m0-8l-8 8"
        return svg.element("path", class_=fate, d=cross, stroke=svg.RED, stroke_width=1.8)
    curve = f"M{start:g} {top - 1:g}C{start:g} {middle:g} {stop:g} {middle:g} {stop:g} {bottom:g}"
    head = svg.element("path", d=f"M{stop:g} {bottom + 6:g}l-4-7h8z", fill=_STYLES[fate].colour)
    return svg.element("path", "", class_=fate, d=curve, fill="none", **_stroke(fate)) + head


def _legend(present: set[str]) -> svg.Box:
    keys = (
        svg.Box(
            _cell(1, 1, 14, 12, fate) + svg.text(style.meaning, 21, 11),
            21 + 6 * len(style.meaning),
            14,
        )
        for fate, style in _STYLES.items()
        if fate in present and style.meaning
    )
    return svg.flow(keys, 14)
