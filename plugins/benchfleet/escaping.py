"""Markdown and CSV in which users' text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import IO, Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN = re.compile(r"(?:[^\W_]|[ ,.%=+/()'-]|(?<=[^\W_])_(?=[^\W_]))*")


def markdown_code(text: str) -> str:
    """Returns the text as a code span, in which it can't mention anyone, link or add HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def markdown_text(text: str) -> str:
    """Returns the text itself if Markdown would show it unchanged, and otherwise as a code span."""
    return text if _PLAIN.fullmatch(text) and "www." not in text.lower() else markdown_code(text)


def markdown_row(cells: Iterable[str]) -> str:
    """Returns one row of a Markdown table."""
    # A table is cut into cells before its code spans are read.
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes a header and rows, with a quote before any text that a spreadsheet would run as a formula."""
    csv.writer(file).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
        for row in chain([columns], rows)
    )
