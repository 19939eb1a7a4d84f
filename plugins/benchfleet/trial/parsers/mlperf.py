"""MLPerf's three line formats: `:::MLPv0.5.0`, `:::MLL` and `:::MLLOG`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser

_START = re.compile(
    r":::ML(?:LOG |L (?P<time>\S+) (?P<key>\w+): ?"
    r"|Pv0\.5\.0 (?P<benchmark>\S+) (?P<first_time>\S+) \(.*?\) (?P<first_key>\w+)(?P<has_value>: )?)"
)
# Ranks write over each other's lines, so damage matters only in the entries that results come from.
_NEEDED = re.compile(r"\b(run_start|run_stop|power_reading|power_measurement_start|conversion_eff)\b")
# The ranks of one attempt wait for each other before run_start.
_LONGEST_RANK_LAG_S = 60
_LONGEST_CLOCK_SKEW_S = 5


@dataclass(frozen=True)
class Entry:
    """One entry of an MLPerf log, in any of the three formats."""

    time: float | None
    """Unix seconds."""
    key: str
    value: Any
    metadata: dict[str, Any]


def read_entries(line: str) -> Iterator[Entry]:
    """Yields a line's entries. Raises ValueError if one that results come from is damaged."""
    for text in re.split(r"(?=:::ML)", line)[1:]:
        try:
            yield _entry(text)
        except (ValueError, KeyError, TypeError):
            if needed := _NEEDED.search(text):
                raise ValueError(f"the {needed[1]} entry is damaged or cut short") from None


def _entry(text: str) -> Entry:
    if not (start := _START.match(text)):
        raise ValueError("no entry")
    has_body = start["has_value"] or not start["benchmark"]
    body: Any = json.JSONDecoder().raw_decode(text, start.end())[0] if has_body else None
    if start["benchmark"]:
        details = body if isinstance(body, dict) else {}
        metadata = details | {"benchmark": start["benchmark"]}
        return Entry(float(start["first_time"]), start["first_key"], details.get("value", body), metadata)
    value = body["value"]
    metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
    if start["key"]:
        return Entry(float(start["time"]), start["key"], value, metadata)
    time_ms = body["time_ms"]
    return Entry(time_ms / 1000 if is_number(time_ms) else None, body["key"], value, metadata)


def is_number(value: Any) -> bool:
    """Returns whether a JSON value is a number, which a boolean is not."""
    return type(value) in (int, float)


class MlPerf(Parser):
    """Reads a run's clock and accuracy, but no throughput: logs don't say if theirs is of one GPU or all."""

    marker = ":::ML"
    hears_every_rank = True  # One rank can log the start, and another the evaluations.

    def __init__(self) -> None:
        self._started_at: float | None = None
        self._stopped = False
        self._accuracy: float | None = None
        self.target_accuracy: float | None = None

    def parse(self, line: str) -> list[Event]:
        return [event for entry in read_entries(line) for event in self.events_of(entry)]

    def events_of(self, entry: Entry) -> list[Event]:
        """Returns the events of one entry."""
        events = []
        if self._starts_again(entry):
            self._started_at, self._accuracy, self._stopped = None, None, False
            events.append(Event(phase="setup", restart=f"Another attempt's {entry.key} follows run_start."))
        return [*events, event] if (event := self._event_of(entry)) else events

    def _starts_again(self, entry: Entry) -> bool:
        """Returns whether the entry is a later attempt's. Times decide, as lines can be written late."""
        if self._started_at is None or entry.time is None:
            return False
        has_run = self._stopped or self._accuracy is not None
        lag_s = entry.time - self._started_at
        if entry.key == "init_start":
            return lag_s > _LONGEST_CLOCK_SKEW_S
        longest_lag_s = _LONGEST_CLOCK_SKEW_S if has_run else _LONGEST_RANK_LAG_S
        return entry.key == "run_start" and lag_s > longest_lag_s

    def _event_of(self, entry: Entry) -> Event | None:
        if self._stopped:  # Other ranks repeat run_stop, and evaluations go on after it.
            return None
        if entry.key in ("run_start", "run_stop") and entry.time is None:
            raise ValueError(f"{entry.key} has no time")
        if entry.key == "run_start" and self._started_at is None:
            self._started_at = entry.time
            return Event(phase="train", clock="start", time=entry.time)
        if entry.key == "run_stop":
            self._stopped = True
            return Event(phase="teardown", clock="stop", converged=self._converged(entry), time=entry.time)
        if entry.key == "eval_target" and is_number(entry.value):
            self.target_accuracy = entry.value
        if entry.key == "eval_accuracy" and is_number(entry.value):
            self._accuracy = entry.value
            epoch: Any = entry.metadata.get("epoch_num", entry.metadata.get("epoch"))
            epoch = int(epoch) if is_number(epoch) and 0 <= epoch < 2**53 else None
            return Event(epoch=epoch, accuracy=entry.value, held_out=True, time=entry.time)
        return None

    def _converged(self, stop: Entry) -> bool:
        if "status" in stop.metadata:
            return str(stop.metadata["status"]).lower() == "success"
        if "success" in stop.metadata:
            return str(stop.metadata["success"]).lower() == "true"
        # Some early logs give run_stop no outcome, and write it only on success.
        if self.target_accuracy is None or self._accuracy is None:
            return True
        return self._accuracy >= self.target_accuracy
