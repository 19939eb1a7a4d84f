"""Reading the rows of a CSV file as the fields of trials."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, tzinfo
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TextIO, get_args

from benchfleet.clock import in_utc
from benchfleet.errors import suggest
from benchfleet.importers.base import BadFile, ImportOptions, Messages
from benchfleet.schema.measurement import EnergyMethod, Result, Status, Verdict
from benchfleet.schema.metrics import LARGEST_OWN_VALUE, METRICS, MOST_OWN_METRICS, is_own_name
from benchfleet.suite.base import canonical_json

# MERGED csv_cells:
# Numbers and times as people and spreadsheets write them. What could mean two things is refused.

NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "[n/a]", "null", "none", "-"})
_SPACES = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_WITH_MARK = {
    ".": re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?"),
}
_COMPACT_ISO = re.compile(r"\d{8}([T ].+)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4})(?!\d)")
_DATE_AND_TIME = re.compile(
    r"(.+?)(?:(?:,? +|T)(\d{1,2})(:[\d:.]+) ?([AP]M)? ?(Z|UTC|GMT|[-+][\d:]+)?)?", re.I
)
_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def decimal_mark_of(text: str) -> str | None:
    """The mark that this number proves, if it proves one."""
    marks = [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(_SPACES.sub("", text))]
    return marks[0] if len(marks) == 1 else None


def read_number(text: str, file_mark: str | None) -> float:
    if file_mark == "." and "_" not in text:
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
    digits = _SPACES.sub("", text)
    mark = decimal_mark_of(digits) or file_mark
    if mark is None and _EITHER_MARK.fullmatch(digits):
        raise ValueError("that could be thousands or decimals; give --decimal point or --decimal comma")
    mark = mark or "."
    if _WITH_MARK[mark].fullmatch(digits):
        with suppress(ValueError):
            number = float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
            if math.isfinite(number):
                return number
    raise ValueError("expected a finite number, without a unit")


def date_order_of(text: str) -> str | None:
    """The order that this date proves, if it proves one."""
    if not (parts := _YEAR_LAST.match(text)):
        return None
    if int(parts[3]) > 12:
        return "mdy"
    return "dmy" if int(parts[1]) > 12 or parts[2] == "." else None


def read_time(text: str, file_order: str | None, timezone: tzinfo) -> datetime:
    if text[4:5] == "-" or _COMPACT_ISO.fullmatch(text):
        with suppress(ValueError):
            return in_utc(datetime.fromisoformat(text), timezone)
    if re.fullmatch(r"\d{10}(\.\d+)?", text):
        return datetime.fromtimestamp(float(text), UTC)
    if (parts := _DATE_AND_TIME.fullmatch(text)) and (day := _read_date(parts[1], file_order)):
        hour = int(parts[2] or 0)
        if parts[4]:
            hour = hour % 12 + 12 * (parts[4].upper() == "PM")
        zone = "Z" if (parts[5] or "").isalpha() else parts[5] or ""
        return in_utc(
            datetime.combine(day, time.fromisoformat(f"{hour:02}{parts[3] or ':00'}{zone}")), timezone
        )
    raise ValueError("expected a date and time such as 2024-01-31 02:00:00")


def _read_date(text: str, file_order: str | None) -> date | None:
    if parts := _YEAR_LAST.fullmatch(text):
        first, second = int(parts[1]), int(parts[3])
        order = file_order or date_order_of(text)
        if order is None and first != second:
            raise ValueError("the day or the month could be first; give --date-order dmy or --date-order mdy")
        day, month = (first, second) if order == "dmy" else (second, first)
        return date(int(parts[4]), month, day)
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(re.sub(r"[\s/.,-]+", " ", text), form).replace(tzinfo=UTC).date()
    return None


# MERGED csv_table:
# Finding the table in a CSV file: its separator, its header and its rows.

REQUIRED = ("job", "started_at")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class Table:
    path: Path
    encoding: str | None
    separator: str
    header_line: int
    columns: list[str]

    @classmethod
    def find(cls, path: Path, encoding: str | None) -> Self:
        try:
            with _open(path, encoding) as file:
                top = list(islice(file, _HEADER_WITHIN_LINES))
        except UnicodeError:
            raise BadFile(path, 1, wrong_encoding(encoding)) from None
        if "\0" in "".join(top[:1]):
            raise BadFile(path, 1, wrong_encoding(encoding))
        candidates = [
            cls(path, encoding, separator, number, [_column_name(cell) for cell in cells])
            for number, line in enumerate(top, 1)
            for separator in _SEPARATORS
            for cells in csv.reader(
                [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
            )
        ]
        if not candidates:
            raise BadFile(path, 1, "the file is empty")
        table = max(candidates, key=lambda table: len(set(REQUIRED) & set(table.columns)))
        if missing := [name for name in REQUIRED if name not in table.columns]:
            cause = f"the header has no column {' or '.join(missing)}"
            if encoding or is_garbled("".join(top)):
                cause += f", or {wrong_encoding(encoding)}"
            raise BadFile(path, table.header_line, cause)
        while not table.columns[-1]:
            table.columns.pop()
        return table

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that isn't empty, with the line that it starts on."""
        with _open(self.path, self.encoding) as file:
            lines = islice(file, self.header_line, None)
            reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
            number = self.header_line + 1
            try:
                for cells in reader:
                    if any(stripped := [cell.strip() for cell in cells]):
                        yield number, stripped
                    number = self.header_line + reader.line_num + 1
            except csv.Error as error:
                raise BadFile(self.path, number, f"{error}; check the quotes in this row") from None


def is_garbled(text: str) -> bool:
    return "\N{REPLACEMENT CHARACTER}" in text or "\0" in text


def wrong_encoding(encoding: str | None) -> str:
    return f"this is not {encoding or 'UTF-8'} text; give the file's --encoding, such as cp1252 or utf-16"


def _open(path: Path, encoding: str | None) -> TextIO:
    return path.open(encoding=encoding or "utf-8-sig", errors="replace", newline="")


def _column_name(cell: str) -> str:
    return re.sub(r"\W+", "_", cell.lower()).strip("_")


# MERGED csv_rows:
# The rows of a CSV file, as the fields of trials.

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
