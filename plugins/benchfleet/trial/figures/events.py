"""`events.jsonl`: what a job reported and when, one event a line."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from benchfleet.schema.event import Event
from benchfleet.schema.raw_format import EVENTS_FILE, PROBE_FILE, DamagedFile, sha256_of
from benchfleet.schema.record import Record
from benchfleet.trial.figures.progress import JobReport
from benchfleet.trial.probe.ranks import read_ranks

_DEFAULTS = vars(Event())


class EventLog:
    def __init__(self, path: Path, limit_bytes: float) -> None:
        self._file, self._left_bytes = path.open("w", encoding="ascii"), limit_bytes
        self.is_cut = False

    def add(self, event: Event, at_s: float | None, timed_by_job: bool) -> None:
        if self.is_cut:
            return
        reported = {name: value for name, value in vars(event).items() if value is not _DEFAULTS[name]}
        line = json.dumps([at_s, timed_by_job, reported]) + "\n"
        self._left_bytes -= len(line)
        self.is_cut = True
        with suppress(OSError):  # The job's output must still be read.
            if self._left_bytes >= 0:
                self._file.write(line)
                self.is_cut = False

    def close(self) -> None:
        try:
            self._file.close()
        except OSError:
            self.is_cut = True


def read_job_report(path_of: Callable[[str], Path], record: Record) -> JobReport | None:
    """None if the host could not keep all of the job's events."""
    if record.heard.events_are_cut:
        return None
    if record.events_sha256 not in (None, sha256_of(path := path_of(EVENTS_FILE))):
        raise DamagedFile(f"the checksum of {path.name} differs")
    with path.open(encoding="ascii") as lines:
        progress = replay_events(lines, record.described.target_accuracy)
    progress.ranks = read_ranks(path_of(PROBE_FILE), record)
    return progress


def replay_events(lines: Iterable[str], target_accuracy: float | None) -> JobReport:
    progress = JobReport(target_accuracy)
    for at_s, timed_by_job, reported in map(json.loads, lines):
        progress.add(Event(**reported), at_s, timed_by_job)
    return progress
