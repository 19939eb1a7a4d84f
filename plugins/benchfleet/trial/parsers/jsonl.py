"""benchfleet's own JSON lines."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchfleet.schema.event import REPORT_KEYS, Event, WorkOf
from benchfleet.schema.metrics import NAME_RULE, is_own_name
from benchfleet.trial.figures.peaks import known_precision
from benchfleet.trial.parsers.base import MAX_RANKS, Parser, Unreadable

_EVENT = TypeAdapter(Event)
_OBJECT_START = re.compile(r'\{\s*"')
_FIGURE_KEY = re.compile(r'"(phase|samples|throughput|final|accuracy|clock|converged|metrics)"\s*:')
_RANK = re.compile("[0-9]{1,6}")
_DECODER = json.JSONDecoder()


class JsonLines(Parser):
    """Reads JSON objects whose keys are the fields of `Report`."""

    marker = "{"
    hears_every_rank = True

    def __init__(self, work_of: WorkOf | None = None) -> None:
        self._work_of = work_of

    def parse(self, line: str) -> list[Event]:
        objects, unread = _objects(line.strip())
        reports = (report for report in map(_report, objects) if report.keys() - {"time", "rank"})
        events = events_of(reports, self._work_of)
        if lost_keys := _FIGURE_KEY.findall(unread):
            raise Unreadable("not JSON to the end of the line", lost_keys, events)
        return events


class MetricLines(JsonLines):
    """Reads only the key `metrics`, which a job can print among the lines of any other format."""

    marker = '"metrics"'

    def parse(self, line: str) -> list[Event]:
        reports = map(_report, _objects(line.strip())[0])
        return events_of({"metrics": report["metrics"]} for report in reports if "metrics" in report)


def events_of(reports: Iterable[Mapping[str, Any]], work_of: WorkOf | None = None) -> list[Event]:
    """Returns the events of printed keys and values. A bad value raises Unreadable, with the rest."""
    events: list[Event] = []
    problems: dict[str, str] = {}
    for report in reports:
        values = {key: _tolerated(key, value) for key, value in {"work_of": work_of, **report}.items()}
        if "metrics" in values:
            values["metrics"], problem = _own_metrics(values["metrics"])
            problems |= {"metrics": problem} if problem else {}
        try:
            event, bad = _EVENT.validate_python(values), {}
        except ValidationError as error:
            bad = {str(problem["loc"][0]): problem["msg"] for problem in error.errors()}
            event = _EVENT.validate_python({key: values[key] for key in values.keys() - bad})
        if impossible := _impossible(event):
            bad |= impossible
            event = _EVENT.validate_python({key: values[key] for key in values.keys() - bad})
        events.append(event)
        problems |= {key: f"{key} is {report[key]!r}: {cause}" for key, cause in bad.items()}
        if "throughput" in bad and event.final:
            problems["final"] = problems["throughput"]
    if problems:
        raise Unreadable(next(iter(problems.values())), problems, events)
    return events


def _objects(line: str) -> tuple[list[dict[str, Any]], str]:
    """Returns the line's objects and its other text. Processes that print at once can share a line."""
    objects, other_text, end = [], [], 0
    while start := _OBJECT_START.search(line, end):
        try:
            printed, object_end = _DECODER.raw_decode(line, start.start())
        except (ValueError, RecursionError):
            break
        objects.append(printed)
        other_text.append(line[end : start.start()])
        end = object_end
    rest = line[end:]
    # An object within a sentence or a list is being quoted, not reported.
    if objects and rest and (other_text[0] or rest[0] in ",]}"):
        return [], line
    return objects, "".join(other_text) + rest


def _report(printed: dict[str, Any]) -> dict[str, Any]:
    if isinstance(printed.get("time"), str):  # A structured logger's own date.
        del printed["time"]
    if not isinstance(printed.get("metrics", {}), dict):  # A configuration lists the names to compute.
        del printed["metrics"]
    return {key: value for key, value in printed.items() if key in REPORT_KEYS}


def _own_metrics(printed: Mapping[str, Any]) -> tuple[dict[str, float], str | None]:
    """Returns the metrics and the first problem. A bad value is NaN, so no earlier one stands in."""
    metrics, problem = {}, None
    for name, value in printed.items():
        if not is_own_name(name):
            problem = problem or f"{name[:30]!r}: {NAME_RULE}"
            continue
        try:
            metrics[name] = math.nan if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            metrics[name], problem = math.nan, problem or f"{name} is {value!r}, which is not a number"
    return metrics, problem


def _tolerated(key: str, value: Any) -> Any:
    if key == "epoch" and isinstance(value, (float, str)):  # Epoch 2.4 is a part of epoch 2.
        with suppress(ValueError, OverflowError):
            return int(float(value) // 1)
    if key == "rank":  # The word has other meanings, so any other value is not meant for us.
        return f"{int(value)}/" if _RANK.fullmatch(str(value)) and int(value) < MAX_RANKS else None
    if key == "framework_version" and isinstance(value, (int, float)):
        return str(value)
    if key == "compute_precision" and isinstance(value, str):
        return known_precision(value) or value
    return value


def _impossible(event: Event) -> dict[str, str]:
    counts = {"epoch": event.epoch, "step": event.step, "samples": event.samples}
    labels = {"throughput_unit": event.throughput_unit, "framework_version": event.framework_version}
    return {key: "out of range" for key, count in counts.items() if count and not 0 < count < 2**53} | {
        key: "too long, or not printable"
        for key, text in labels.items()
        if text and (len(text) > 200 or not text.isprintable())
    }
