"""A user's regular expression, whose named groups are keys of benchfleet's JSON lines, or metrics."""

from __future__ import annotations

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from benchfleet.errors import BadInput
from benchfleet.schema.event import REPORT_KEYS, Event, WorkOf
from benchfleet.schema.metrics import MOST_OWN_METRICS, NAME_RULE, is_own_name
from benchfleet.trial.parsers.base import Line, Parser, without_colours
from benchfleet.trial.parsers.jsonl import events_of

_KEYS = REPORT_KEYS - {"metrics"}
# Enough for one slip of the finger, while `val_loss` is not taken for `loss`.
_MISSPELT_LIKENESS = 0.85
_COUNTS = ("throughput", "samples", "step")
_NUMBERS = (*_COUNTS, "loss", "accuracy")
_NUMBER = re.compile(
    r"\d{1,3}(?:\.\d{3})+,\d\d?\b|\d+(?:,\d+)*(?:\.\d+)?(?:[eE][-+]?\d+|[kKM](?![A-Za-z]))?",
)
_WITH_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_SCALED = re.compile(r"(\d+(?:\.\d+)?) ?([kKM])")
_MINUS = re.compile(r"(?<![\w.-])-")
_NOT_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6}


class Regex(Parser):
    """Reads each match of the pattern as one report. `declared` names are never taken for misspelt keys."""

    hears_every_rank = True

    def __init__(
        self,
        pattern: str,
        throughput_unit: str | None = None,
        declared: Collection[str] = (),
        work_of: WorkOf | None = None,
    ) -> None:
        self._pattern, self._throughput_unit, self._work_of = re.compile(pattern), throughput_unit, work_of
        if not self._pattern.groupindex:
            raise BadInput("parser.pattern has no named group; add one, such as (?P<throughput>[0-9.]+)")
        self._metric_names = [name for name in self._pattern.groupindex if name not in _KEYS]
        if (count := len(self._metric_names)) > MOST_OWN_METRICS:
            raise BadInput(f"parser.pattern has {count} metrics, and the limit is {MOST_OWN_METRICS}")
        for name in (name for name in self._metric_names if name not in declared):
            if not is_own_name(name):
                raise BadInput(f"parser.pattern has the group {name!r}, but {NAME_RULE}")
            if close := get_close_matches(name, _KEYS, 1, _MISSPELT_LIKENESS):
                raise BadInput(
                    f"parser.pattern has the unknown group {name!r}; did you mean {close[0]!r}? "
                    "If it is a metric of your own, rename it or declare it in the suite's `metrics`"
                )

    def wording(self, line: Line) -> str:
        """Returns the form that the pattern matches, as it may name a rank's label or colour codes."""
        if line.text == line.as_printed:
            return line.text
        forms = (without_colours(line.as_printed), line.text)
        matching = (form for form in forms if self._pattern.search(form) or self._diverged_losses(form))
        return next(matching, line.as_printed)

    def parse(self, line: str) -> list[Event]:
        reports = [*filter(None, map(self._report, self._pattern.finditer(line)))]
        return events_of([*reports, *self._diverged_losses(line)], self._work_of)

    def _diverged_losses(self, line: str) -> list[dict[str, Any]]:
        """Returns a report of each `nan` or `inf` where the loss would be, which `[0-9.]+` can't match."""
        if "loss" not in self._pattern.groupindex or not _NOT_FINITE.search(line):
            return []
        # The stand-in is as long as those words, so positions in the line stay the same.
        matches = self._pattern.finditer(_NOT_FINITE.sub("0.0", line))
        diverged = (
            match for match in matches if match["loss"] and _NOT_FINITE.match(line, match.start("loss"))
        )
        return [{"loss": "nan", "rank": match.groupdict().get("rank")} for match in diverged]

    def _report(self, match: re.Match[str]) -> dict[str, Any]:
        report: dict[str, Any] = {name: text.strip() for name, text in match.groupdict().items() if text}
        if captured := [name for name in self._metric_names if report.pop(name, None)]:
            report["metrics"] = {name: _signed_number(match, name) for name in captured}
        for name in report.keys() & _NUMBERS:
            text = _whole_number(match, *match.span(name))
            report[name] = _count(text) if name in _COUNTS else text
        for flag in report.keys() & {"final", "converged"}:
            report[flag] = report[flag].lower() not in ("false", "no", "0")
        if "throughput" in report:
            report.setdefault("throughput_unit", self._throughput_unit)
            _turn_into_rate(report)
        return report


def _signed_number(match: re.Match[str], name: str) -> str | float:
    """Returns a group's number with its sign: `.*?([0-9.]+)` takes only the 3.2 of `reward: -3.2`."""
    start, end = match.span(name)
    start += len(match[name]) - len(match[name].lstrip(" +-"))
    size = _count(_whole_number(match, start, end))
    is_captured = "-" in match.string[match.start(name) : start]
    # A pattern that spells out the hyphen means it, as between the columns of a table.
    is_dropped = (
        start > 0 and _MINUS.match(match.string, start - 1) and f"-(?P<{name}>" not in match.re.pattern
    )
    return f"-{size}" if is_captured or is_dropped else size


def _whole_number(match: re.Match[str], start: int, end: int) -> str:
    """Returns the whole number around a span: `[0-9.]+` takes only the 800 of `5,800 tok/s`."""
    text = match.string[start:end].strip().rstrip(",.")
    word_start = match.string.rfind(" ", 0, start) + 1
    number = next((n for n in _NUMBER.finditer(match.string, word_start) if n.end() > start), None)
    if number is None or number.start() > start or number.end() < end or number.span() == (start, end):
        return text
    matched_besides = match.string[max(number.start(), match.start()) : start]
    matched_besides += match.string[end : min(number.end(), match.end())]
    # A pattern that spells out the comma or the suffix means it, as between the columns of a table.
    is_meant = any(mark in matched_besides and mark in match.re.pattern for mark in ",kKM")
    return text if is_meant else number[0]


def _count(text: str) -> str | float:
    """Returns a count without thousands' commas or a `k` or `M`. Validation refuses other commas."""
    if _WITH_THOUSANDS.fullmatch(text):
        return text.replace(",", "")
    scaled = _SCALED.fullmatch(text)
    return round(float(scaled[1]) * _SCALES[scaled[2]], 6) if scaled else text


def _turn_into_rate(report: dict[str, Any]) -> None:
    """Inverts a throughput in `s/it`, which tqdm prints when it is slower than one a second."""
    unit, seconds = report["throughput_unit"] or "", str(report["throughput"])
    if unit.startswith("s/") and re.fullmatch(r"\d+(\.\d+)?", seconds) and float(seconds):
        report |= {"throughput": 1 / float(seconds), "throughput_unit": f"{unit[2:]}/s"}
