"""Pieces of SVG, and how to set them beside and below each other."""

import html
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxscatter._explain.wording import printable

PAGE_WIDTH, MARGIN = 720, 16
CHARACTER_WIDTH = 7  # generous, since the reader's font is unknown
INK = "currentColor"
# Each has a contrast of 3:1 or more against both backgrounds.
BLUE, ORANGE, GREEN, RED, GREY = "#2f81f7", "#cc7a00", "#1a9e6b", "#e5484d", "#848d97"

# A notebook shows SVG as an image, which inherits no colours. So it brings its own background.
_DARK = (
    "@media(prefers-color-scheme:dark){"
    "svg.jaxscatter{color:#e6edf3}svg.jaxscatter>rect{fill:#161b22}}"
)


class Box(NamedTuple):
    """Markup that starts at the origin, and the room that it takes."""

    markup: str
    width: float
    height: float


def element(name: str, content: str = "", **attributes: Any) -> str:
    """`content` is markup. Attributes that are `None` are left out."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{name}{written}>{content}</{name}>" if content else f"<{name}{written}/>"


def _attribute(value: Any) -> str:
    return f"{round(value, 2):g}" if isinstance(value, float) else html.escape(str(value))


def escaped(words: str) -> str:
    return html.escape(printable(words), quote=False)


def text(words: str, x: float, y: float, **attributes: Any) -> str:
    return element("text", escaped(words), x=x, y=y, **attributes) if words else ""


def paragraph(words: str, **attributes: Any) -> Box:
    lines = textwrap.wrap(words, int(PAGE_WIDTH / 6.4))
    markup = "".join(text(line, 0, 13 + 17 * n, **attributes) for n, line in enumerate(lines))
    return Box(markup, PAGE_WIDTH, 17 * len(lines))


def heading(words: str) -> Box:
    return paragraph(words, font_size=14, font_weight="bold")


def flow(boxes: Iterable[Box], gap: float) -> Box:
    """Fills lines from the left, as words do."""
    markup, x, y, width, height = "", 0.0, 0.0, 0.0, 0.0
    for box in boxes:
        if x and x + box.width > PAGE_WIDTH:
            x, y = 0, height + gap
        markup += element("g", box.markup, transform=f"translate({x:g} {y:g})")
        width, height = max(width, x + box.width), max(height, y + box.height)
        x += box.width + gap
    return Box(markup, width, height)


def stack(boxes: Iterable[Box], gap: float) -> Box:
    return flow((box._replace(width=max(box.width, PAGE_WIDTH)) for box in boxes), gap)


def document(body: Box, title: str) -> str:
    width, height = round(body.width + 2 * MARGIN), round(body.height + 2 * MARGIN)
    parts = (
        element("title", escaped(title)),
        element("style", _DARK),
        element("rect", width=width, height=height, rx=8, fill="#fff"),
        element("g", body.markup, transform=f"translate({MARGIN} {MARGIN})", fill=INK),
    )
    return element(
        "svg",
        "".join(parts),
        xmlns="http://www.w3.org/2000/svg",
        class_="jaxscatter",
        role="img",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        style="max-width:100%;height:auto",
        color="#1f2328",
        font_family="Helvetica,Arial,sans-serif",
        font_size=12,
    )
