"""Reading events from a job's output as it comes, and placing each on the monotonic clock."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet.clock import Clock
from benchfleet.schema.event import Event
from benchfleet.schema.raw_format import EVENTS_FILE, JOB_SAMPLES
from benchfleet.schema.record import LostValues, ParseStats
from benchfleet.suite.job import ParserName
from benchfleet.trial.figures.job_report import EventLog, JobReport
from benchfleet.trial.parsers.base import EventReader, Line, Parser, Unreadable
from benchfleet.trial.parsers.jsonl import JsonLines, MetricLines
from benchfleet.trial.parsers.regex import Regex
from benchfleet.trial.parsers.registry import AutoParser, is_named, is_surely_jsonl, recognise_parser
from benchfleet.trial.sensors.sampler import Spool

_LIMIT_BYTES = 2**20
_OVERHEAD_BYTES = 100  # Of each piece.
_JOB_COLUMNS = ("t_s", "epoch", "step", "samples", "throughput", "loss", "accuracy")
_LABELS = ("throughput_unit", "framework_version", "rank")
_CLOCK_SLACK_S = 0.005
_FILE_TIME_SLACK_S = 60  # A file server has a clock of its own.
_SHORTEST_ROW_INTERVAL_S = 0.01


class OutputListener:
    """The parser's driver, which turns a job's output into events, a report and the rows of its samples.

    It gets the output unmasked, since a mask can fall on a number. `mask` is for the lines that it quotes,
    and `mask_label` for the unit and the version that a job reports.
    """

    def __init__(
        self,
        parser: Parser | AutoParser,
        progress: JobReport,
        folder: Path,
        clock: Clock,
        mask: Callable[[str], str] = str,
        mask_label: Callable[[str], str] = str,
        limit_bytes: float = math.inf,
    ) -> None:
        self._parser, self.progress, self._clock = parser, progress, clock
        self._readers = [] if isinstance(parser, AutoParser) else _readers(parser)
        self._backlog = _Backlog()
        self._spool = Spool(folder / JOB_SAMPLES, _JOB_COLUMNS)
        self._events = EventLog(folder / EVENTS_FILE, limit_bytes)
        self._mask, self._mask_label = mask, mask_label
        self._started_s = clock.monotonic_s()
        self._first_offset_s = clock.unix_s() - self._started_s
        self._last_row_s = -math.inf
        self._unwritten_samples: float | None = None
        self.heard = ParseStats()

    def hear(self, lines: bytes) -> None:
        """Parses whole lines that the job has just printed."""
        self._take(lines, self._clock.monotonic_s())
        with suppress(OSError):  # The sampler reports a full disk. Output must still be read.
            self._spool.flush()

    def read_file(self, path: Path) -> None:
        """Parses a file that the job wrote in place of printing, unless it is older than the job."""
        if path.stat().st_mtime < self._started_s + self._first_offset_s - _FILE_TIME_SLACK_S:
            self.note_unreadable(f"{path}: it was last written before the job started")
            return
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            while text := file.readline(2**20):
                self._take(text.encode(), None)

    def close(self) -> None:
        """Takes the parser's last events, notes a parser that would do better, and closes the files."""
        if isinstance(self._parser, AutoParser):
            self._read_backlog(self._parser.become(self._backlog.likely_parser()))
        assert isinstance(self._parser, Parser)
        self.heard.is_free_form = isinstance(self._parser, (JsonLines, Regex))
        for event in self._parser.finish():
            self._add(event, self._backlog.pieces[-1][1] if self._backlog.pieces else None)
        if not self.progress.throughput(duration_s=1) and (name := self._backlog.likely_parser()):
            self.heard.better_parser = None if name == "mlperf" or is_named(self._parser, name) else name
        self._spool.close()
        self._events.close()
        self.heard.events_are_cut = self._events.is_cut

    def _take(self, lines: bytes, arrived_s: float | None) -> None:
        self._backlog.add(lines, arrived_s)
        if not isinstance(self._parser, AutoParser):
            self._read(lines, arrived_s)
        # A later line can outrank an earlier one, so the choice waits for as long as it can.
        elif (self._backlog.is_full or is_surely_jsonl(lines)) and (name := self._backlog.likely_parser()):
            self._read_backlog(self._parser.become(name))

    def _read_backlog(self, parser: Parser) -> None:
        self._parser, self._readers = parser, _readers(parser)
        for piece in self._backlog.pieces:
            self._read(*piece)

    def _read(self, lines: bytes, arrived_s: float | None) -> None:
        for reader in (reader for reader in self._readers if reader.marker in lines):
            for line in reader.lines(lines.decode(errors="replace")):
                self._parse(reader, line, arrived_s)

    def _add(self, reported: Event, arrived_s: float | None) -> None:
        event = self._masked(reported)
        job_time_s = self._job_time(event, arrived_s)
        at_s = arrived_s if job_time_s is None else job_time_s
        self.progress.add(event, at_s, timed_by_job=job_time_s is not None)
        self._events.add(event, at_s, timed_by_job=job_time_s is not None)
        if at_s is not None:
            self._spool_row(event, at_s)

    def _parse(self, reader: EventReader, line: Line, arrived_s: float | None) -> None:
        try:
            for event in reader.events(line):
                self._add(event, arrived_s)
        except Exception as error:  # Whatever a line does to a parser, a job whose output isn't read hangs.
            what = f"{self._mask(line.as_printed)[:120]!r}: {self._mask(str(error))[:120]}"
            self.note_unreadable(what)
            for key in sorted(error.lost_keys) if isinstance(error, Unreadable) else ["unknown"]:
                self.heard.lost.setdefault(key, LostValues(first=what)).count += 1

    def note_unreadable(self, what: str) -> None:
        """Counts a line or a file that could not be read, and keeps the first one's description."""
        self.heard.unreadable_lines += 1
        self.heard.first_unreadable = self.heard.first_unreadable or what

    def _masked(self, event: Event) -> Event:
        labels: dict[str, Any] = {
            name: masked
            for name in _LABELS
            if (text := getattr(event, name)) and (masked := self._mask_label(text)) != text
        }
        return replace(event, **labels) if labels else event

    def _job_time(self, event: Event, arrived_s: float | None) -> float | None:
        """Returns the job's own stamp as monotonic time. One outside the job so far is another clock's."""
        now_s = arrived_s or self._clock.monotonic_s()
        candidates = [] if event.monotonic_s is None else [event.monotonic_s]
        if event.time is not None:
            # If the wall clock has stepped, the event was stamped either before the step or after it.
            offset_s = self._clock.unix_s() - self._clock.monotonic_s()
            candidates += sorted((event.time - offset_s, event.time - self._first_offset_s), reverse=True)
        earliest_s, latest_s = self._started_s - _CLOCK_SLACK_S, now_s + _CLOCK_SLACK_S
        return next((at_s for at_s in candidates if earliest_s <= at_s <= latest_s), None)

    def _spool_row(self, event: Event, at_s: float) -> None:
        if event.samples is not None:
            self._unwritten_samples = (self._unwritten_samples or 0) + event.samples
        values = (self._unwritten_samples, event.throughput, event.loss, event.accuracy)
        is_due = at_s - self._last_row_s >= _SHORTEST_ROW_INTERVAL_S or event.accuracy is not None
        if is_due and any(value is not None for value in values):
            self._last_row_s, self._unwritten_samples = at_s, None
            with suppress(OSError):
                self._spool.add(at_s, event.epoch, event.step, *values)


class _Backlog:
    """The latest of a job's output, and when each piece came, to recognise its format and then read it."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[bytes, float | None]] = deque()
        self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._size_bytes > _LIMIT_BYTES

    def add(self, lines: bytes, arrived_s: float | None) -> None:
        if self.is_full:
            while self._size_bytes > _LIMIT_BYTES // 2:
                self._size_bytes -= len(self.pieces.popleft()[0]) + _OVERHEAD_BYTES
        self.pieces.append((lines, arrived_s))
        self._size_bytes += len(lines) + _OVERHEAD_BYTES

    def likely_parser(self) -> ParserName | None:
        return recognise_parser(b"".join(lines for lines, _ in self.pieces).decode(errors="replace"))


def _readers(parser: Parser) -> list[EventReader]:
    return (
        [EventReader(parser)]
        if isinstance(parser, JsonLines)
        else [EventReader(parser), EventReader(MetricLines())]
    )
