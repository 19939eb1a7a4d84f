"""Read text files and tables as users save them."""

import csv
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from trainer.errors import BadInputError


def read_lines(path: Path) -> Iterator[str]:
    try:
        # A stray byte becomes part of a rare word, which is no reason to refuse a corpus.
        with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
            yield from file
    except OSError as error:
        raise BadInputError(f"can't read {path}: {error.strerror}") from error


def read_columns(path: Path, *columns: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and its values in the given columns, each of which has several spellings."""
    lines = read_lines(path)
    first_line = next(lines, "")
    reader = csv.reader(chain([first_line], lines), delimiter=max(",;\t", key=first_line.count))
    try:
        header = [name.strip().lower().replace("_", "") for name in next(reader, [])]
        positions = [find_column(path, header, spellings) for spellings in columns]
        for row in reader:
            if not any(row):
                continue
            if len(row) <= max(positions):
                raise BadInputError(f"{path}, line {reader.line_num}: {len(row)} of {len(header)} columns")
            yield reader.line_num, [row[position].strip() for position in positions]
    except csv.Error as error:
        raise BadInputError(f"{path}, line {reader.line_num}: {error}") from error


def find_column(path: Path, header: list[str], spellings: tuple[str, ...]) -> int:
    for spelling in spellings:
        if spelling.lower() in header:
            return header.index(spelling.lower())
    raise BadInputError(f"{path}: the first line names no column {' or '.join(spellings)}")
