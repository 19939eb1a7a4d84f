"""The terminal: rows on standard output, messages on standard error, and Ctrl-C."""

import json
import math
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any

import typer

from benchfleet.escaping import markdown_row, markdown_text, write_csv

# MERGED rows:
# Printing rows. Standard output has the rows and nothing else.


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the rows.")]


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def printable(text: str) -> str:
    """Names and notes must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]], format: Format) -> None:
    plain = ([_plain(value) for value in row] for row in rows)
    if format is Format.JSON:
        # A query can give two columns one name, and an object would keep only the last.
        keys = [name if name not in columns[:n] else f"{name}_{n + 1}" for n, name in enumerate(columns)]
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in plain], indent=1, default=str))
    elif format is Format.CSV:
        write_csv(sys.stdout, columns, plain)
    elif format is Format.MARKDOWN:
        _print_markdown(columns, list(plain))
    else:
        _print_table(columns, list(plain))


def _print_markdown(columns: Sequence[str], rows: list[list[Any]]) -> None:
    print(markdown_row(map(markdown_text, columns)))
    print(markdown_row("--:" if is_number else "---" for is_number in _numeric(columns, rows)))
    for row in rows:
        print(
            markdown_row(
                markdown_text(_cell(value)) if isinstance(value, str) else _cell(value) for value in row
            )
        )


def _numeric(columns: Sequence[str], rows: list[list[Any]]) -> list[bool]:
    return [any(isinstance(row[n], int | float) for row in rows) for n in range(len(columns))]


def _print_table(columns: Sequence[str], rows: list[list[Any]]) -> None:
    """Never wrapped or cut to the terminal's width: a number with its end missing is a wrong number."""
    lines = [[_cell(value) for value in row] for row in (columns, *rows)]
    widths = [max(len(line[n]) for line in lines) for n in range(len(columns))]
    numeric = _numeric(columns, rows)
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        print(
            "  ".join(
                cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells
            ).rstrip()
        )


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value.isoformat() if isinstance(value, datetime) else value


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"
    return "NULL" if value is None else printable(str(value)).replace("\n", "\\n")


# MERGED interrupts:
# Ctrl-C where it must not simply raise.


@contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    numbers = [
        n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN
    ]
    earlier = {number: signal.signal(number, lambda *_: action()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
