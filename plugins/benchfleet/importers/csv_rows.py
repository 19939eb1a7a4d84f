"""The rows of a CSV file, as the fields of trials."""

import json
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from benchfleet.errors import suggest
from benchfleet.importers.base import BadFile, ImportOptions, Messages
from benchfleet.importers.csv_cells import NO_VALUE, date_order_of, decimal_mark_of, read_number, read_time
from benchfleet.importers.csv_table import REQUIRED, Table, is_garbled, wrong_encoding
from benchfleet.schema.measurement import EnergyMethod, Result, Status, Verdict
from benchfleet.schema.metrics import LARGEST_OWN_VALUE, METRICS, MOST_OWN_METRICS, is_own_name
from benchfleet.suite.base import canonical_json

_SET_BY_THE_IMPORT = ("case_id", "history_id", "timeout_variables", "source", "raw_uri", "airflow_path")
_TYPES = {name: get_args(field.annotation) for name, field in Result.model_fields.items()}
_NUMBERS = {name for name, types in _TYPES.items() if int in types or float in types}
_KEYWORDS: dict[str, dict[str, Any]] = {
    "mode": {"train": "train", "training": "train", "inference": "inference", "infer": "inference"},
    "converged": {"true": True, "t": True, "yes": True, "1": True}
    | {"false": False, "f": False, "no": False, "0": False},
    "status": {word: word for word in get_args(Status)},
    "verdict": {word: word for word in get_args(Verdict)},
    "gpu_energy_method": {word: word for word in get_args(EnergyMethod)},
    "throughput_method": {word: word for word in get_args(_TYPES["throughput_method"][0])},
}
_OWN = "metrics_"  # How a header's `metrics.` is read.
_MOST_ROWS_NAMED = 20


def read_rows(path: Path, options: ImportOptions, messages: Messages) -> Iterator[dict[str, Any]]:
    """A bad row becomes a problem, and the others still load."""
    table = Table.find(path, options.encoding)
    known = _known_columns(table, messages)
    mark, order = _conventions(table, known)
    readers = {
        index: (name, _reader(name, options.decimal_mark or mark, options.date_order or order, options))
        for index, name in known.items()
    }
    rows = bad_rows = 0
    for number, cells in table.rows():
        rows += 1
        try:
            yield _fields(cells, table, readers)
        except ValueError as error:
            bad_rows += 1
            if bad_rows <= _MOST_ROWS_NAMED:
                messages.problems.append(str(BadFile(path, number, error)))
    if bad_rows > _MOST_ROWS_NAMED:
        messages.problems.append(f"{path}: {bad_rows - _MOST_ROWS_NAMED:,} more bad rows")
    if not rows:
        raise BadFile(path, table.header_line, "there are no rows below the header")


def _known_columns(table: Table, messages: Messages) -> dict[int, str]:
    known: dict[int, str] = {}
    for index, name in enumerate(table.columns):
        if name in known.values():
            raise BadFile(table.path, table.header_line, f"two columns are named {name}")
        if (name in _TYPES and name not in _SET_BY_THE_IMPORT) or _is_own(name):
            known[index] = name
        elif name and name not in _TYPES:
            hint = suggest(name, _TYPES)
            hint = f"; {hint}" if hint.endswith("?") else ""
            messages.notice(f"{table.path}: {name!r} is not a column of results, and was not read{hint}")
    if "nodes" in known.values() and _holds_counts(table, index := table.columns.index("nodes")):
        del known[index]
        messages.notice(f"{table.path}: 'nodes' has no names, and was not read; a count goes in 'node_count'")
    if (own_count := sum(map(_is_own, known.values()))) > MOST_OWN_METRICS:
        raise BadFile(
            table.path, table.header_line, f"{own_count} metrics are past the limit of {MOST_OWN_METRICS}"
        )
    if set(METRICS).isdisjoint(known.values()) and not own_count:
        raise BadFile(
            table.path, table.header_line, "no column is a metric, such as duration_s or throughput"
        )
    return known


def _holds_counts(table: Table, index: int) -> bool:
    values = (cells[index] for _, cells in table.rows() if index < len(cells) and cells[index])
    first = next(values, "")
    return all(value.removesuffix(".0").isdecimal() for value in chain([first], values))


def _is_own(column: str) -> bool:
    return column.startswith(_OWN) and is_own_name(column.removeprefix(_OWN))


def _conventions(table: Table, known: dict[int, str]) -> tuple[str | None, str | None]:
    """The decimal mark and the order of dates, where the file's own values prove them."""
    numbers = [index for index, name in known.items() if name in _NUMBERS or _is_own(name)]
    started_at = table.columns.index("started_at")
    marks: set[str | None] = set()
    orders: set[str | None] = set()
    has_commas = False
    for _, cells in table.rows():
        if len(cells) < len(table.columns):
            continue
        orders.add(date_order_of(cells[started_at]))
        for index in numbers:
            has_commas |= "," in cells[index]
            if "," in cells[index] or ("." not in marks and "." in cells[index]):
                marks.add(decimal_mark_of(cells[index]))
    marks.discard(None)
    orders.discard(None)
    # Semicolons are what spreadsheets use where 1.234 means thousands.
    if not marks and not has_commas and table.separator != ";":
        marks.add(".")
    return marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None


def _reader(name: str, mark: str | None, order: str | None, options: ImportOptions) -> Callable[[str], Any]:
    if name == "started_at":
        return lambda text: read_time(text, order, options.timezone)
    if name == "nodes":
        return _nodes
    if name in _KEYWORDS:
        return partial(_keyword, _KEYWORDS[name])
    if _is_own(name):
        return partial(_own_value, file_mark=mark)
    if name in _NUMBERS:
        return partial(_whole_number if int in _TYPES[name] else read_number, file_mark=mark)
    return _json_object if name in ("parameters", "derived", "tuning") else _text


def _fields(
    cells: list[str], table: Table, readers: dict[int, tuple[str, Callable[[str], Any]]]
) -> dict[str, Any]:
    width = len(table.columns)
    if len(cells) < width or any(cells[width:]):
        raise ValueError(f"the row has {len(cells)} values for {width} columns")
    fields: dict[str, Any] = {}
    for index, (name, read) in readers.items():
        text = cells[index]
        if text and (read is _text or text.lower() not in NO_VALUE):
            try:
                fields[name] = read(text)
            except (ValueError, OverflowError) as error:
                cause = wrong_encoding(table.encoding) if is_garbled(text) else error
                raise ValueError(f"{name} is {text[:60]!r}: {cause}") from None
    for name in REQUIRED:
        if name not in fields:
            raise ValueError(f"{name} is empty")
    if own := [name for name in fields if name.startswith(_OWN)]:
        fields["metrics"] = {name.removeprefix(_OWN): fields.pop(name) for name in own}
    return fields


def _keyword(words: dict[str, Any], text: str) -> Any:
    if (word := text.lower().replace(" ", "_")) not in words:
        raise ValueError(suggest(word, words))
    return words[word]


def _own_value(text: str, file_mark: str | None) -> float:
    if abs(value := read_number(text, file_mark)) > LARGEST_OWN_VALUE:
        raise ValueError(f"expected a number within ±{LARGEST_OWN_VALUE:g}")
    return value


def _whole_number(text: str, file_mark: str | None) -> int:
    number = int(text) if text.isdecimal() else read_number(text, file_mark)
    if not 0 <= number < 2**63 or number != int(number):
        raise ValueError("expected a whole number, from 0")
    return int(number)


def _json_object(text: str) -> str:
    if not isinstance(content := json.loads(_text(text)), dict):
        raise ValueError("expected a JSON object")
    return canonical_json(content)


def _nodes(text: str) -> str:
    if not all(names := [name.strip() for name in _text(text).split(",")]):
        raise ValueError("expected names, joined by commas")
    return ",".join(names)


def _text(text: str) -> str:
    if is_garbled(text):
        raise ValueError("expected text")
    return unicodedata.normalize("NFC", text)
