"""Reading a CSV file's rows as trials' fields. A number or date that could mean two things is refused."""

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

_NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "[n/a]", "null", "none", "-"})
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
_REQUIRED = ("job", "started_at")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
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
_METRIC_PREFIX = "metrics_"  # A header's `metrics.NAME`, as `_column_name` spells it.
_MOST_ROWS_NAMED = 20


def read_rows(path: Path, options: ImportOptions, messages: Messages) -> Iterator[dict[str, Any]]:
    """Yields each row's values by column of `results`. A bad row becomes a problem, and is passed over."""
    table = _Table.find(path, options.encoding)
    names = _columns_to_read(table, messages)
    mark, order = _conventions(table, names)
    readers = {
        index: (name, _reader(name, options.decimal_mark or mark, options.date_order or order, options))
        for index, name in names.items()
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
        raise table.bad_header("there are no rows below the header")


@dataclass(frozen=True)
class _Table:
    """The table in a CSV file: its separator, the line of its header, and its columns."""

    path: Path
    encoding: str | None
    separator: str
    header_line: int
    columns: list[str]

    @classmethod
    def find(cls, path: Path, encoding: str | None) -> Self:
        """Returns the table whose header has the required columns. Raises BadFile if there is none."""
        try:
            with _open(path, encoding) as file:
                top = list(islice(file, _HEADER_WITHIN_LINES))
        except UnicodeError:
            raise BadFile(path, 1, _wrong_encoding(encoding)) from None
        if "\0" in "".join(top[:1]):
            raise BadFile(path, 1, _wrong_encoding(encoding))
        cut_lines = [line[: csv.field_size_limit()] for line in top]
        candidates = [
            cls(path, encoding, separator, number, [_column_name(cell) for cell in cells])
            for number, line in enumerate(cut_lines, 1)
            for separator in _SEPARATORS
            for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        ]
        if not candidates:
            raise BadFile(path, 1, "the file is empty")
        table = max(candidates, key=lambda table: len(set(_REQUIRED) & set(table.columns)))
        if missing := [name for name in _REQUIRED if name not in table.columns]:
            cause = f"the header has no column {' or '.join(missing)}"
            if encoding or _is_garbled("".join(top)):
                cause += f", or {_wrong_encoding(encoding)}"
            raise table.bad_header(cause)
        while not table.columns[-1]:
            table.columns.pop()
        return table

    def bad_header(self, cause: str) -> BadFile:
        """Returns an error that points at the header's line."""
        return BadFile(self.path, self.header_line, cause)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row that isn't empty, with the line that it starts on."""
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


def _is_garbled(text: str) -> bool:
    return "\N{REPLACEMENT CHARACTER}" in text or "\0" in text


def _wrong_encoding(encoding: str | None) -> str:
    return f"this is not {encoding or 'UTF-8'} text; give the file's --encoding, such as cp1252 or utf-16"


def _open(path: Path, encoding: str | None) -> TextIO:
    return path.open(encoding=encoding or "utf-8-sig", errors="replace", newline="")


def _column_name(cell: str) -> str:
    return re.sub(r"\W+", "_", cell.lower()).strip("_")


def _columns_to_read(table: _Table, messages: Messages) -> dict[int, str]:
    names: dict[int, str] = {}
    for index, name in enumerate(table.columns):
        if name in names.values():
            raise table.bad_header(f"two columns are named {name}")
        if (name in _TYPES and name not in _SET_BY_THE_IMPORT) or _is_job_metric(name):
            names[index] = name
        elif name and name not in _TYPES:
            hint = suggest(name, _TYPES)
            hint = f"; {hint}" if hint.endswith("?") else ""
            messages.notice(f"{table.path}: {name!r} is not a column of results, and was not read{hint}")
    if "nodes" in names.values() and _holds_counts(table, index := table.columns.index("nodes")):
        del names[index]
        messages.notice(f"{table.path}: 'nodes' has no names, and was not read; a count goes in 'node_count'")
    if (job_metrics := sum(map(_is_job_metric, names.values()))) > MOST_OWN_METRICS:
        raise table.bad_header(f"{job_metrics} metrics are past the limit of {MOST_OWN_METRICS}")
    if set(METRICS).isdisjoint(names.values()) and not job_metrics:
        raise table.bad_header("no column is a metric, such as duration_s or throughput")
    return names


def _holds_counts(table: _Table, index: int) -> bool:
    values = (cells[index] for _, cells in table.rows() if index < len(cells) and cells[index])
    first = next(values, "")
    return all(value.removesuffix(".0").isdecimal() for value in chain([first], values))


def _is_job_metric(column: str) -> bool:
    return column.startswith(_METRIC_PREFIX) and is_own_name(column.removeprefix(_METRIC_PREFIX))


def _conventions(table: _Table, names: dict[int, str]) -> tuple[str | None, str | None]:
    """Returns the file's decimal mark and order of dates, each None unless its own values prove it."""
    numbers = [index for index, name in names.items() if name in _NUMBERS or _is_job_metric(name)]
    started_at = table.columns.index("started_at")
    marks: set[str | None] = set()
    orders: set[str | None] = set()
    has_commas = False
    for _, cells in table.rows():
        if len(cells) < len(table.columns):
            continue
        orders.add(_date_order_of(cells[started_at]))
        for index in numbers:
            has_commas |= "," in cells[index]
            if "," in cells[index] or ("." not in marks and "." in cells[index]):
                marks.add(_decimal_mark_of(cells[index]))
    marks.discard(None)
    orders.discard(None)
    # Semicolons are what spreadsheets use where 1.234 means thousands.
    if not marks and not has_commas and table.separator != ";":
        marks.add(".")
    return marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None


def _reader(name: str, mark: str | None, order: str | None, options: ImportOptions) -> Callable[[str], Any]:
    if name == "started_at":
        return lambda text: _time(text, order, options.timezone)
    if name == "nodes":
        return _nodes
    if name in _KEYWORDS:
        return partial(_keyword, _KEYWORDS[name])
    if _is_job_metric(name):
        return partial(_job_metric, file_mark=mark)
    if name in _NUMBERS:
        return partial(_whole_number if int in _TYPES[name] else _number, file_mark=mark)
    return _json_object if name in ("parameters", "derived", "tuning") else _text


def _fields(
    cells: list[str], table: _Table, readers: dict[int, tuple[str, Callable[[str], Any]]]
) -> dict[str, Any]:
    width = len(table.columns)
    if len(cells) < width or any(cells[width:]):
        raise ValueError(f"the row has {len(cells)} values for {width} columns")
    fields: dict[str, Any] = {}
    for index, (name, read) in readers.items():
        text = cells[index]
        if text and (read is _text or text.lower() not in _NO_VALUE):
            try:
                fields[name] = read(text)
            except (ValueError, OverflowError) as error:
                cause = _wrong_encoding(table.encoding) if _is_garbled(text) else error
                raise ValueError(f"{name} is {text[:60]!r}: {cause}") from None
    for name in _REQUIRED:
        if name not in fields:
            raise ValueError(f"{name} is empty")
    if job_metrics := [name for name in fields if name.startswith(_METRIC_PREFIX)]:
        fields["metrics"] = {name.removeprefix(_METRIC_PREFIX): fields.pop(name) for name in job_metrics}
    return fields


def _keyword(words: dict[str, Any], text: str) -> Any:
    if (word := text.lower().replace(" ", "_")) not in words:
        raise ValueError(suggest(word, words))
    return words[word]


def _job_metric(text: str, file_mark: str | None) -> float:
    if abs(value := _number(text, file_mark)) > LARGEST_OWN_VALUE:
        raise ValueError(f"expected a number within ±{LARGEST_OWN_VALUE:g}")
    return value


def _whole_number(text: str, file_mark: str | None) -> int:
    number = int(text) if text.isdecimal() else _number(text, file_mark)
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
    if _is_garbled(text):
        raise ValueError("expected text")
    return unicodedata.normalize("NFC", text)


def _decimal_mark_of(text: str) -> str | None:
    """Returns the decimal mark that this number proves, if it proves one."""
    marks = [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(_SPACES.sub("", text))]
    return marks[0] if len(marks) == 1 else None


def _number(text: str, file_mark: str | None) -> float:
    if file_mark == "." and "_" not in text:
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
    digits = _SPACES.sub("", text)
    mark = _decimal_mark_of(digits) or file_mark
    if mark is None and _EITHER_MARK.fullmatch(digits):
        raise ValueError("that could be thousands or decimals; give --decimal point or --decimal comma")
    mark = mark or "."
    if _WITH_MARK[mark].fullmatch(digits):
        with suppress(ValueError):
            number = float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
            if math.isfinite(number):
                return number
    raise ValueError("expected a finite number, without a unit")


def _date_order_of(text: str) -> str | None:
    """Returns the order of day and month that this date proves, if it proves one."""
    if not (parts := _YEAR_LAST.match(text)):
        return None
    if int(parts[3]) > 12:
        return "mdy"
    return "dmy" if int(parts[1]) > 12 or parts[2] == "." else None


def _time(text: str, file_order: str | None, timezone: tzinfo) -> datetime:
    if text[4:5] == "-" or _COMPACT_ISO.fullmatch(text):
        with suppress(ValueError):
            return in_utc(datetime.fromisoformat(text), timezone)
    if re.fullmatch(r"\d{10}(\.\d+)?", text):
        return datetime.fromtimestamp(float(text), UTC)
    if (parts := _DATE_AND_TIME.fullmatch(text)) and (day := _date(parts[1], file_order)):
        hour = int(parts[2] or 0)
        if parts[4]:
            hour = hour % 12 + 12 * (parts[4].upper() == "PM")
        zone = "Z" if (parts[5] or "").isalpha() else parts[5] or ""
        time_of_day = time.fromisoformat(f"{hour:02}{parts[3] or ':00'}{zone}")
        return in_utc(datetime.combine(day, time_of_day), timezone)
    raise ValueError("expected a date and time such as 2024-01-31 02:00:00")


def _date(text: str, file_order: str | None) -> date | None:
    if parts := _YEAR_LAST.fullmatch(text):
        first, second = int(parts[1]), int(parts[3])
        order = file_order or _date_order_of(text)
        if order is None and first != second:
            raise ValueError("the day or the month could be first; give --date-order dmy or --date-order mdy")
        day, month = (first, second) if order == "dmy" else (second, first)
        return date(int(parts[4]), month, day)
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(re.sub(r"[\s/.,-]+", " ", text), form).replace(tzinfo=UTC).date()
    return None
