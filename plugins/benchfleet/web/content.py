"""What a page is made of, all plain text and numbers, and how it becomes HTML or CSV."""

import html
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlencode

import jinja2

from benchfleet.escaping import write_csv

Tone = Literal["bad", "warning", "good", "plain"]


@dataclass(frozen=True)
class Link:
    """The address of a page. It is relative, and all pages lie side by side, so any base URL works."""

    path: str
    query: tuple[tuple[str, str], ...] = ()

    @classmethod
    def to(cls, path: str, **query: str | None) -> Self:
        """Returns the link to a page with those of these parameters that are not None."""
        return cls(path, tuple((name, value) for name, value in query.items() if value is not None))

    @property
    def url(self) -> str:
        """The relative URL."""
        return (self.path or "./") + (f"?{urlencode(self.query)}" if self.query else "")

    @property
    def is_airflow(self) -> bool:
        """Whether it leads out of the results pages, to one of Airflow's own."""
        return self.path.startswith("../")


@dataclass(frozen=True)
class Choice:
    """A field of a form. Without `options` it is typed in an `Action`, and otherwise carried along unseen."""

    name: str
    label: str
    chosen: str = ""
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Action:
    """A button that sends `body` and its `fields` as JSON, with the visitor's login."""

    label: str
    method: str
    url: str
    body: Mapping[str, Any]
    fields: Sequence[Choice] = ()
    then: Link | None = None
    """The page to show next, if it is not this one again."""
    folded_under: str | None = None


@dataclass(frozen=True)
class Cell:
    """One value in a table or on a tile. CSV gets the unrounded `value`, and `why` explains a missing one."""

    text: str
    value: float | str | None = None
    link: Link | None = None
    tone: Tone | None = None
    detail: str | None = None
    why: str | None = None
    interval: tuple[float, float] | None = None
    is_prose: bool = False
    """Words between backticks are code, as they always are in `detail` and `why`."""
    more: Mapping[str, Link] = field(default_factory=dict)
    """Links that follow its text, by their own."""
    action: Action | None = None

    @property
    def is_number(self) -> bool:
        """Whether it is aligned as a number."""
        return isinstance(self.value, int | float)


Columns = dict[str, Callable[[Any], Cell | str | None]]
"""Each heading of a table, and the function that makes an item's cell under it."""


@dataclass(frozen=True)
class Table:
    """A table with one row for each item. Its `name` is that of its CSV file."""

    name: str
    title: str
    items: Sequence[Any]
    columns: Columns
    caption: str | None = None
    most_shown: int = 50
    folded: bool = False
    half_width: bool = False

    def rows(self, most: int | None = None) -> Iterator[list[Cell]]:
        """Yields the cells of the first `most` items, so that none is made for a row that isn't shown."""
        for item in self.items[:most]:
            cells = (cell_of(item) for cell_of in self.columns.values())
            yield [cell if isinstance(cell, Cell) else Cell(cell or "") for cell in cells]


@dataclass(frozen=True)
class Chart:
    """A figure for plotly.js, with its title and caption."""

    title: str
    figure: dict[str, Any]
    caption: str | None = None
    half_width: bool = False
    least_width_px: int = 0
    """On a narrower screen it scrolls within its card."""


@dataclass(frozen=True)
class Tiles:
    """A row of headline figures, by their labels."""

    cells: Mapping[str, Cell]


@dataclass(frozen=True)
class Notice:
    """A sentence that stands by itself. Words between backticks are shown as code."""

    text: str
    tone: Tone = "plain"
    is_cut: bool = False
    """It says what the page leaves out, which the page's CSV files must say too."""
    link: Link | None = None


@dataclass(frozen=True)
class Log:
    """Preformatted text, such as a job's output."""

    title: str
    text: str
    folded: bool = True


Block = Table | Chart | Tiles | Notice | Log | Action


@dataclass(frozen=True)
class Page:
    """A page's blocks from top to bottom, and what stands above them."""

    title: str
    blocks: Sequence[Block]
    subtitle: str | None = None
    links: Mapping[str, Link] = field(default_factory=dict)
    choices: Sequence[Choice] = ()
    has_filters: bool = True
    is_live: bool = False
    """It fetches itself again every few seconds."""


EMPTY_PAGE = Page(
    "No results yet",
    [
        Notice("Trigger a suite from Airflow's Dags page, or run `benchfleet run demo`."),
        Notice("Without a GPU, `benchfleet sample` loads a real one's trials and simulated nights."),
        Notice("`benchfleet import` loads results that you already have."),
    ],
    has_filters=False,
)


# These can be told apart on light and dark backgrounds alike.
_COLOURS = ("#3b82f6", "#f08c00", "#12a594", "#d6409f", "#8e6bd9", "#8a9a1b", "#00a2c7", "#ad7f58")
GREY = "#8b93a1"
TONE_COLOURS = {"bad": "#e5484d", "warning": "#d99a00", "good": "#30a46c", "plain": GREY}
Trace = dict[str, Any]


def colour(number: int) -> str:
    """Returns the colour of a chart's line or side, by its number."""
    return _COLOURS[number % len(_COLOURS)]


def label_text(*lines: object) -> str:
    """Returns lines as a chart's label, escaped because Plotly reads some HTML in every label."""
    return "<br>".join(html.escape(str(line), quote=False) for line in lines)


def shortened(text: str, most: int) -> str:
    """Returns the text cut to `most` characters, with an ellipsis if any are lost."""
    return text if len(text) <= most else f"{text[: most - 1]}…"


def chart_numbers(values: Iterable[float]) -> list[float | None]:
    """Returns values rounded for a chart's JSON. NaN becomes a gap in the line, and never 0."""
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]


def full_height(kind: str, x0: object, x1: object, **options: Any) -> dict[str, Any]:
    """Returns a line or a rectangle that reaches from a chart's bottom to its top."""
    return {"type": kind, "x0": x0, "x1": x1, "yref": "paper", "y0": 0, "y1": 1, **options}


def axis(*title: str, **options: Any) -> dict[str, Any]:
    """Returns an axis with a title of one or more lines."""
    return {"title": {"text": label_text(*title)}, **options}


def figure(traces: Iterable[Trace], height_px: int, **layout: Any) -> dict[str, Any]:
    """Returns a figure for plotly.js. `static/charts.js` adds the colours of the theme."""
    return {"data": list(traces), "layout": {"height": height_px, **layout}}


_HERE = Path(__file__).parent
STATIC = {path.name: path for path in (_HERE / "static").iterdir()} | {
    "plotly.min.js": Path(str(files("plotly") / "package_data" / "plotly.min.js"))
}

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["kind"] = lambda block: type(block).__name__
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def render_html(template: str, url_of: Callable[[Link], str | None], **values: Any) -> str:
    """Returns a template filled in. A link for which `url_of` gives None is shown as its text."""
    return _templates.get_template(template).render(url_of=url_of, **values)


def csv_bytes(table: Table, page: Page, most_rows: int | None = None) -> bytes:
    """Returns a table as CSV, in UTF-8 with the byte order mark that Excel needs.

    A missing value is empty. The column `Notes` has its reason, the small print, and in the first row what
    the page leaves out. The ends of the intervals come last.
    """
    file, headings, rows = io.StringIO(), list(table.columns), list(table.rows(most_rows))
    with_interval = sorted({n for row in rows for n, cell in enumerate(row) if cell.interval})
    cuts = [block.text for block in page.blocks if isinstance(block, Notice) and block.is_cut]
    if len(rows) < len(table.items):
        cuts.append(f"Only the first {len(rows):,} of {len(table.items):,} rows.")

    def line(row: list[Cell]) -> list[Any]:
        values = [None if cell.why else cell.text if cell.value is None else cell.value for cell in row]
        notes = [f"{headings[n]}: {note}" for n, cell in enumerate(row) if (note := cell.why or cell.detail)]
        ends = [end for n in with_interval for end in row[n].interval or (None, None)]
        return [*values, " | ".join(cuts + notes if row is rows[0] else notes), *ends]

    end_headings = [f"{headings[n]}, {end}" for n in with_interval for end in ("95% low", "95% high")]
    write_csv(file, [*headings, "Notes", *end_headings], map(line, rows))
    return file.getvalue().encode("utf-8-sig")
