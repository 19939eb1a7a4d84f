"""Turning a page into HTML, and a table into CSV."""

import io
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from benchfleet.escaping import write_csv
from benchfleet.web.content import Cell, Link, Notice, Page, Table

_HERE = Path(__file__).parent
STATIC = {path.name: path for path in (_HERE / "static").iterdir()} | {
    "plotly.min.js": Path(str(files("plotly") / "package_data" / "plotly.min.js"))
}
EMPTY = Page(
    "No results yet",
    [
        Notice("Trigger a suite from Airflow's Dags page, or run `benchfleet run demo`."),
        Notice("Without a GPU, `benchfleet sample` loads a real one's trials and simulated nights."),
        Notice("`benchfleet import` loads results that you already have."),
    ],
    has_filters=False,
)

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["kind"] = lambda block: type(block).__name__
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def html(
    template: str,
    url_of: Callable[[Link], str | None],
    csv_url_of: Callable[[Table, Page], str],
    **values: Any,
) -> str:
    """A link without a URL is shown as its text."""
    return _templates.get_template(template).render(url_of=url_of, csv_url_of=csv_url_of, **values)


def csv_text(table: Table, page: Page, most_rows: int | None = None) -> str:
    """A missing value is empty. `Notes` has its reason, the small print, and in the first row what is cut.

    The ends of the intervals follow it.
    """
    file, headings, rows = io.StringIO(), list(table.columns), list(table.rows(most_rows))
    bounded = sorted({n for row in rows for n, cell in enumerate(row) if cell.interval})
    cuts = [block.text for block in page.blocks if isinstance(block, Notice) and block.is_cut]
    if len(rows) < len(table.items):
        cuts.append(f"Only the first {len(rows):,} of {len(table.items):,} rows.")
    values = (
        [
            *map(_csv_value, row),
            " | ".join([*(cuts if row is rows[0] else ()), *_notes(headings, row)]),
            *(end for n in bounded for end in row[n].interval or (None, None)),
        ]
        for row in rows
    )
    ends = [f"{headings[n]}, {end}" for n in bounded for end in ("95% low", "95% high")]
    write_csv(file, [*headings, "Notes", *ends], values)
    return file.getvalue()


def _csv_value(cell: Cell) -> float | str | None:
    return None if cell.why else cell.text if cell.value is None else cell.value


def _notes(headings: Sequence[str], row: Iterable[Cell]) -> list[str]:
    notes = zip(headings, (cell.why or cell.detail for cell in row), strict=True)
    return [f"{heading}: {note}" for heading, note in notes if note]
