"""What a page is made of, as plain text, numbers and figures for plotly.js. Only `render.py` makes HTML or
CSV of it.
"""

import html
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import urlencode

# MERGED content:
# What a page is made of. All of it is plain text and numbers: only rendering makes HTML or CSV.

Tone = Literal["bad", "warning", "good", "plain"]


@dataclass(frozen=True)
class Link:
    """The path is relative, and all pages lie side by side, so links work under any base URL."""

    path: str
    query: tuple[tuple[str, str], ...] = ()

    @classmethod
    def to(cls, path: str, **query: str | None) -> Self:
        return cls(path, tuple((name, value) for name, value in query.items() if value is not None))

    @property
    def url(self) -> str:
        return (self.path or "./") + (f"?{urlencode(self.query)}" if self.query else "")

    @property
    def is_airflow(self) -> bool:
        return self.path.startswith("../")


@dataclass(frozen=True)
class Cell:
    """CSV gets `value` where there is one, so that it isn't rounded. `why` explains a missing value."""

    text: str
    value: float | str | None = None
    link: Link | None = None
    tone: Tone | None = None
    detail: str | None = None
    why: str | None = None
    interval: tuple[float, float] | None = None
    is_prose: bool = False
    """Words between backticks are code, as they always are in `detail` and `why`."""

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, int | float)


@dataclass(frozen=True)
class Table:
    """Cells are made only for the rows that are shown or exported."""

    name: str
    title: str
    items: Sequence[Any]
    columns: Mapping[str, Callable[[Any], Cell | str | None]]
    caption: str | None = None
    most_shown: int = 50
    folded: bool = False
    half_width: bool = False

    def rows(self, most: int | None = None) -> Iterator[list[Cell]]:
        for item in self.items[:most]:
            cells = (cell_of(item) for cell_of in self.columns.values())
            yield [cell if isinstance(cell, Cell) else Cell(cell or "") for cell in cells]


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]
    caption: str | None = None
    half_width: bool = False
    least_width_px: int = 0
    """On a narrower screen it scrolls within its card."""


@dataclass(frozen=True)
class Tiles:
    cells: Mapping[str, Cell]


@dataclass(frozen=True)
class Notice:
    text: str
    tone: Tone = "plain"
    is_cut: bool = False
    """It says what the page leaves out, which the page's CSV files must say too."""
    link: Link | None = None


@dataclass(frozen=True)
class Log:
    title: str
    text: str
    folded: bool = True


@dataclass(frozen=True)
class Action:
    """A button that calls Airflow's API as the visitor, so Airflow checks and records it."""

    label: str
    method: str
    api_path: str
    body: Mapping[str, Any]
    then: Link


@dataclass(frozen=True)
class Choice:
    """A field of the page's form. Without `options` it is carried along unseen."""

    name: str
    label: str
    chosen: str
    options: Mapping[str, str] = field(default_factory=dict)


Block = Table | Chart | Tiles | Notice | Log


@dataclass(frozen=True)
class Page:
    title: str
    blocks: Sequence[Block]
    subtitle: str | None = None
    links: Mapping[str, Link] = field(default_factory=dict)
    choices: Sequence[Choice] = ()
    has_filters: bool = True
    actions: Sequence[Action] = ()
    is_live: bool = False
    """It fetches itself again every few seconds."""


# MERGED figure:
# What all figures share. `static/charts.js` adds the colours of the theme.

# Told apart on light and dark backgrounds alike.
_COLOURS = ("#3b82f6", "#f08c00", "#12a594", "#d6409f", "#8e6bd9", "#8a9a1b", "#00a2c7", "#ad7f58")
GREY = "#8b93a1"
TONE_COLOURS = {"bad": "#e5484d", "warning": "#d99a00", "good": "#30a46c", "plain": GREY}
Trace = dict[str, Any]


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def plain(*lines: object) -> str:
    """Plotly reads some HTML in every label."""
    return "<br>".join(html.escape(str(line), quote=False) for line in lines)


def short(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def numbers(values: Iterable[float]) -> list[float | None]:
    """NULL is a gap in a line, and never 0."""
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]


def axis(*title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": plain(*title)}, **options}


def figure(traces: Iterable[Trace], height_px: int, **layout: Any) -> dict[str, Any]:
    return {"data": list(traces), "layout": {"height": height_px, **layout}}
