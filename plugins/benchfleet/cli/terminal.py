"""The terminal: rows on standard output, messages on standard error, and Ctrl-C."""

import json
import math
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from itertools import zip_longest
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import typer

from benchfleet.escaping import markdown_row, markdown_text, write_csv

_BRIEF_WIDTH = 100
_NARROWEST_WRAPPED_COLUMN = 12
_GAP = "  "
_FIGURE = re.compile(r"[-+]?\d[\d.,]*(e[-+]\d+)?%?( to \S+)?( \S+| per s)?")


class Format(StrEnum):
    """The values of `--format`."""

    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"


FormatOption = Annotated[
    Format, typer.Option("--format", help="How to print the rows. `csv` and `json` have every column.")
]


class Brief(NamedTuple):
    """What a terminal shows of one row of a wide answer."""

    cells: dict[str, Any]
    """By the column's title. A column that is None in every row is left out."""
    heading: str = ""
    """Rows with the same heading are printed together under it."""
    notes: Sequence[str | None] = ()
    """Sentences that are too long for a cell. They follow the heading's last row."""


def say(text: str) -> None:
    """Prints a message on standard error, so that standard output has only the rows."""
    print(printable(text), file=sys.stderr)


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that no name can steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def quantity(value: float | str | None, unit: str | None = None) -> str | None:
    """Returns a number for a brief row, to at least four digits and with its unit. None stays None."""
    if value is None or isinstance(value, str):
        return value
    digits = f"{value:,.0f}" if 999.95 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{digits} {unit}" if unit else digits


def print_rows(
    columns: Sequence[str],
    rows: Iterable[Sequence[Any]],
    format: Format,
    brief: Callable[[Any], Brief] | None = None,
) -> None:
    """Prints rows on standard output. CSV and JSON always have every column.

    With `brief`, a table has only the cells that this function makes of each row, and fits 100 columns.
    It is given the row's columns as attributes. Markdown then leaves out the columns that are all NULL.
    """
    plain_rows = ([_plain(value) for value in row] for row in rows)
    if format is Format.JSON:
        # A query can give two columns one name, and an object would keep only the last.
        keys = [name if name not in columns[:n] else f"{name}_{n + 1}" for n, name in enumerate(columns)]
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in plain_rows], indent=1, default=str))
    elif format is Format.CSV:
        write_csv(sys.stdout, columns, plain_rows)
    elif format is Format.MARKDOWN:
        table = list(plain_rows)
        _print_markdown(*(_without_empty_columns(columns, table) if brief and table else (columns, table)))
    elif brief:
        _print_briefs([brief(SimpleNamespace(**dict(zip(columns, row, strict=True)))) for row in plain_rows])
    else:
        _print_table(columns, list(plain_rows))


@contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` on Ctrl-C, `kill` or a hang-up inside the block, in place of raising."""
    numbers = [
        n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN
    ]
    earlier = {number: signal.signal(number, lambda *_: action()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _print_markdown(columns: Sequence[str], rows: list[list[Any]]) -> None:
    print(markdown_row(map(markdown_text, columns)))
    print(markdown_row("--:" if is_number else "---" for is_number in _numeric(columns, rows)))
    for row in rows:
        print(
            markdown_row(
                markdown_text(_cell(value)) if isinstance(value, str) else _cell(value) for value in row
            )
        )


def _print_table(columns: Sequence[str], rows: list[list[Any]]) -> None:
    """Prints every cell whole, however wide: a number with its end missing is a wrong number."""
    lines = [[_cell(value) for value in row] for row in (columns, *rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    numeric = _numeric(columns, rows)
    for line in lines:
        print(_aligned(line, widths, numeric))


def _print_briefs(briefs: list[Brief]) -> None:
    if not briefs:
        say("No rows.")
        return
    titles, rows = _without_empty_columns(list(briefs[0].cells), [[*one.cells.values()] for one in briefs])
    lines = [["-" if value is None else _cell(value) for value in row] for row in rows]
    numeric = [
        all(cell == "-" or _FIGURE.fullmatch(cell) for cell in cells) for cells in zip(*lines, strict=True)
    ]
    indent = _GAP if briefs[0].heading else ""
    widths = _fitted_widths([titles, *lines], numeric, _BRIEF_WIDTH - len(indent))

    def print_line(cells: Sequence[str]) -> None:
        wrapped = (_wrapped(cell, width) for cell, width in zip(cells, widths, strict=True))
        for parts in zip_longest(*wrapped, fillvalue=""):
            print(indent + _aligned(parts, widths, numeric))

    print_line(titles)
    print_line(["-" * width for width in widths])
    groups: dict[str, list[tuple[Brief, list[str]]]] = {}
    for one, line in zip(briefs, lines, strict=True):
        groups.setdefault(one.heading, []).append((one, line))
    for heading, group in groups.items():
        _print_paragraph(heading, "")
        for cells in dict.fromkeys(tuple(line) for _, line in group):  # Some rows differ only in their notes.
            print_line(cells)
        names_by_note: dict[str, list[str]] = {}
        for one, line in group:
            for note in filter(None, one.notes):
                names_by_note.setdefault(note, []).append(line[0])
        for note, names in names_by_note.items():
            is_of_all = set(names) == {line[0] for _, line in group}
            about = "" if is_of_all else f"{', '.join(dict.fromkeys(names))}: "
            _print_paragraph(f"* {about}{note}", indent)


def _fitted_widths(lines: list[list[str]], numeric: list[bool], room: int) -> list[int]:
    """Returns widths that fit, by narrowing columns of text. A word is broken only if nothing else helps."""
    columns = list(zip(*lines, strict=True))
    widths = [min(max(map(len, cells)), room) for cells in columns]
    longest_words = [max(map(len, " ".join(cells).split())) for cells in columns]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room:
        wide = [n for n, width in enumerate(widths) if width > _NARROWEST_WRAPPED_COLUMN and not numeric[n]]
        if not wide:
            break
        widths[max(wide, key=lambda n: (widths[n] > longest_words[n], widths[n]))] -= 1
    return widths


def _print_paragraph(text: str, indent: str) -> None:
    for number, line in enumerate(_wrapped(_cell(text), _BRIEF_WIDTH - len(indent + _GAP))):
        print(indent + (_GAP if number else "") + line)


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False)


def _aligned(cells: Sequence[str], widths: list[int], numeric: list[bool]) -> str:
    columns = zip(cells, widths, numeric, strict=True)
    padded = (cell.rjust(width) if is_number else cell.ljust(width) for cell, width, is_number in columns)
    return _GAP.join(padded).rstrip()


def _without_empty_columns(
    columns: Sequence[str], rows: list[list[Any]]
) -> tuple[list[str], list[list[Any]]]:
    kept = [n for n in range(len(columns)) if any(row[n] is not None for row in rows)]
    return [columns[n] for n in kept], [[row[n] for n in kept] for row in rows]


def _numeric(columns: Sequence[str], rows: list[list[Any]]) -> list[bool]:
    return [any(isinstance(row[n], int | float) for row in rows) for n in range(len(columns))]


def _plain(value: Any) -> Any:
    """Returns a value that JSON can hold."""
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value.isoformat() if isinstance(value, datetime) else value


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"
    return "NULL" if value is None else printable(str(value)).replace("\n", "\\n")
