"""Markdown and CSV in which users' text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import IO, Any

# MERGED markdown:
# Markdown in which users' text stays text.

_PLAIN = re.compile(r"(?:[^\W_]|[ ,.%=+/()'-]|(?<=[^\W_])_(?=[^\W_]))*")


def markdown_code(text: str) -> str:
    """In a code span, a branch's name or a job's error can't mention anyone, link or add HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def markdown_text(text: str) -> str:
    return text if _PLAIN.fullmatch(text) and "www." not in text.lower() else markdown_code(text)


def markdown_row(cells: Iterable[str]) -> str:
    # A table is cut into cells before its code spans are read.
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


# MERGED spreadsheet:
# CSV in which users' text stays text.

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(file).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
        for row in chain([columns], rows)
    )
