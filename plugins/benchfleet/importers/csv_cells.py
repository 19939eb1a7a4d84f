"""Numbers and times as people and spreadsheets write them. What could mean two things is refused."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, tzinfo

from benchfleet.clock import in_utc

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
