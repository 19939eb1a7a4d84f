"""What parsers share: lines without launchers' labels, the base class, the reader, and windows of steps."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchfleet.schema.event import Event

_TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_REDRAW = re.compile(r"[\r\x08]+")
_DATE = r"\[?[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d [\d:]{8} \d{4}\]?"
# Open MPI's `[1,0]<stdout>:` and Horovod's `[0]<stdout>:`, with a date, or a host and PID, if asked for.
_MPI = rf"(?:{_DATE})?\[(?:[\w@.-]+,)?(\d+)\](?:\[[\w.-]+:\w+\])?<std(?:out|err)>:"
# torchrun's `[default0]:` has the name of the role, and PyTorch's own logging says `[rank0]:`.
_TAG = re.compile(rf"{_MPI} ?|\[([A-Za-z_]+\d+)\]: ?")
# These launchers also tag text that doesn't start a line, when they read a part of one.
_TAG_WITHIN = re.compile(rf"{_MPI}|\[((?:default|rank)\d+)\]:")
# srun's ` 0: `, MPICH's `[0] `, and the `host: ` of pdsh, through which DeepSpeed launches.
_LABEL = re.compile(r" *(\d{1,6}): |\[(\d{1,6})\] |((?:[a-z]|(?=[\w.-]{0,62}\d))[\w.-]{1,63}): ")
MAX_RANKS = 20_000
NUMBER = r"-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)"
"""The pattern of a float as Python prints it."""
ONLY_WINDOW = "The job's only window of steps includes its start-up."


class Line(NamedTuple):
    """One line or redraw of a job's output. Its `text` has no colours and no launcher's labels."""

    text: str
    as_printed: str
    rank: str | None
    """Each label followed by `/`, from the outermost launcher in."""
    is_tagged: bool
    """Whether it has a tag such as `[rank0]:`, which only a launcher writes. A job can print `0: ` too."""


class Unreadable(ValueError):
    """A line that was read only in part: it gave `events`, and its `lost_keys` were left out."""

    def __init__(self, cause: str, lost_keys: Iterable[str], events: Sequence[Event] = ()) -> None:
        super().__init__(cause)
        self.lost_keys, self.events = frozenset(lost_keys), events


class Parser(ABC):
    """Turns one job's output into events, a line at a time, in bounded memory."""

    marker = ""
    """Only lines that hold this text are parsed, so that other output costs next to nothing."""
    hears_every_rank = False
    """Ranks mostly print the same figures, so by default a parser hears only the first that reports."""

    @abstractmethod
    def parse(self, line: str) -> Sequence[Event]:
        """Returns the events in a line, which comes as `wording` gives it.

        Raises ValueError for a line that is meant for this parser and can't be understood. That makes the
        trial suspect, unless it is an `Unreadable` whose lost keys can't bias a figure.
        """

    def finish(self) -> Sequence[Event]:
        """Returns the events that could be told only once the output had ended."""
        return ()

    def wording(self, line: Line) -> str:
        """Returns the form of the line that `parse` gets."""
        return line.text


class EventReader:
    """Feeds output to a parser, and gives each event its rank. Measuring and importing both use it."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self.lines = parser, _LineSplitter(parser.marker).split
        self.marker = parser.marker.encode()
        self._first_rank: str | None = None
        self._ranks: set[str] = set()
        self._labels_take_turns = self._has_rank_0 = self._has_unround_rank = False

    def events(self, line: Line) -> Iterator[Event]:
        """Yields a line's events. It raises as `Parser.parse` does, after those that could be read."""
        if not self._parser.hears_every_rank and not self._is_first_rank(line.rank):
            return
        try:
            events = self._parser.parse(self._parser.wording(line))
        except Unreadable as error:
            yield from (self._with_rank(event, line) for event in error.events)
            raise
        yield from (self._with_rank(event, line) for event in events)

    def _is_first_rank(self, rank: str | None) -> bool:
        """Returns whether the label is the first rank's. PyTorch adds its own to some of a rank's lines."""
        first = self._first_rank
        return rank is None or first is None or rank.startswith(first) or first.startswith(rank)

    def _with_rank(self, event: Event, line: Line) -> Event:
        # A parameter server prints its version and never trains, so that doesn't make it the rank to follow.
        version = event.framework_version
        if event.rank or line.rank is None or (version and event == Event(framework_version=version)):
            return event
        self._first_rank = self._first_rank or line.rank
        # `train: ` and `eval: ` take turns too, but the hosts of a cluster are numbered.
        if not self._parser.hears_every_rank or not re.search(r"\d", line.rank):
            return event
        if len(self._ranks) < MAX_RANKS:
            self._ranks.add(line.rank)
        # A label that never comes back after another is the job's own count, of epochs or steps.
        self._labels_take_turns |= line.rank == self._first_rank and len(self._ranks) > 1
        may_be_rank = self._may_be_rank(line.rank)
        is_rank = line.rank in self._ranks and (line.is_tagged or (may_be_rank and self._labels_take_turns))
        return replace(event, rank=line.rank) if is_rank else event

    def _may_be_rank(self, label: str) -> bool:
        """Returns whether a label can be a rank. Ranks start at 0, and aren't all round as steps are."""
        if not (number := label.rstrip("/")).isdecimal():
            return True
        self._has_rank_0 |= int(number) == 0
        self._has_unround_rank |= int(number) % 5 != 0
        return self._has_rank_0 and self._has_unround_rank


class _LineSplitter:
    """Splits output into lines and redraws. A label holds for every redraw up to its line's end."""

    def __init__(self, marker: str) -> None:
        self._marker = marker
        self._rank: str | None = None
        self._is_tagged = False

    def split(self, output: str) -> Iterator[Line]:
        """Yields the lines that have the marker. `output` must end where a line or a redraw does."""
        for number, line in enumerate(output.split("\n")):
            if number:
                self._rank, self._is_tagged = None, False
            if self._marker in line:
                for drawn in filter(None, _REDRAW.split(line)):
                    yield from (part for part in self._parts(drawn) if self._marker in part.text)

    def _parts(self, printed: str) -> Iterator[Line]:
        text = self._take_labels(without_colours(printed))
        if not self._is_tagged or not _TAG_WITHIN.search(text):
            yield Line(text, printed, self._rank, self._is_tagged)
            return
        outer, current_tag = re.findall(r"(.*/|)([^/]+)/$", self._rank or "")[0]
        part, *rest = _TAG_WITHIN.split(text)
        for mpi_rank, torch_rank, more in zip(rest[::3], rest[1::3], rest[2::3]):
            if (tag := mpi_rank or torch_rank) != current_tag:
                yield Line(part, part, self._rank, True)
                part, current_tag, self._rank = "", tag, f"{outer}{tag}/"
            part += more
        yield Line(part, part, self._rank, True)

    def _take_labels(self, text: str) -> str:
        labels, is_tagged = "", False
        if label := _LABEL.match(text):
            labels, text = f"{label[1] or label[2] or label[3]}/", text[label.end() :]
        while tag := _TAG.match(text):
            labels, text, is_tagged = f"{labels}{tag[1] or tag[2]}/", text[tag.end() :], True
        if labels:
            self._rank, self._is_tagged = labels, is_tagged
        return text


class StepWindows:
    """Filters a log that has one line for each window of steps.

    It leaves out the start-up, a ramp of the batch, and the copies of a line that other ranks print.
    """

    def __init__(self) -> None:
        self._step = self._earlier_step = 0
        self._ramp = _Ramp()

    def add(
        self, event: Event, includes_start_up: bool = False, batch: float = 0, batch_error: float = 0
    ) -> list[Event]:
        """Returns the events for a window, whose `event` has a step.

        `batch` is the samples or tokens of its last step, to within `batch_error`. It is 0 if not known.
        """
        step, last_step = event.step or 0, self._step
        if last_step and self._earlier_step <= step <= last_step:
            return [Event(loss=event.loss)] if step == last_step else []
        self._step, self._earlier_step = step, last_step if step > last_step else 0
        restart = f"Step {step} came after step {last_step}." if step < last_step else None
        has_grown = self._ramp.add(batch, batch_error, steps=max(step - last_step, 0) if last_step else 0)
        if not last_step or restart or includes_start_up:
            first = Event(step=step, loss=event.loss, restart=restart, caveat=ONLY_WINDOW)
            return [replace(first, throughput=event.throughput, throughput_unit=event.throughput_unit)]
        if has_grown:  # The log's rate is the larger batch over the mean time of steps of both sizes.
            return [Event(step=step, loss=event.loss, resumes=True)]
        ends_ramp_stage, self._ramp.is_untimed = self._ramp.is_untimed, False
        return [replace(event, supersedes=ends_ramp_stage)]

    def finish(self, reached_full_batch: bool | None = None) -> list[Event]:
        """Returns the doubt about a ramp, if any. `reached_full_batch` is None if the log doesn't say."""
        ramp = self._ramp
        if reached_full_batch is False:
            return [Event(unfinished_ramp="The log ends before the batch has reached its full size.")]
        if ramp.is_untimed:
            return [Event(unfinished_ramp="The batch grew in the log's last window of steps.")]
        if reached_full_batch is None and not ramp.has_levelled_off:
            return [Event(unfinished_ramp="The batch has been growing, and its last size may not be full.")]
        return []


class _Ramp:
    """Follows the largest batch so far. A stage is the steps from one growth to the next."""

    def __init__(self) -> None:
        self.is_untimed = False
        """The batch has grown, and no whole window of its new size has come yet."""
        self._largest = 0.0
        self._stage_work = self._longest_earlier_stage_work = 0.0

    @property
    def has_levelled_off(self) -> bool:
        """Whether this stage has outlasted those before. A ramp's stages mostly train on equally much."""
        return self._stage_work >= 1.5 * self._longest_earlier_stage_work

    def add(self, batch: float, error: float, steps: int) -> bool:
        """Returns whether the batch grew in this window."""
        has_grown = 0 < self._largest < batch - error
        if has_grown:
            # The stage may have lasted through most of this window too.
            ended_work = self._stage_work + self._largest * steps
            self._longest_earlier_stage_work = max(self._longest_earlier_stage_work, ended_work)
            self._stage_work, self.is_untimed = 0.0, True
        self._largest = max(self._largest, batch + error)
        self._stage_work += batch * steps
        return has_grown


def without_colours(text: str) -> str:
    """Returns the text without the terminal's escape codes."""
    return _TERMINAL_CODE.sub("", text)


def clock_seconds(clock: str) -> int:
    """Returns the seconds of a progress bar's clock, such as `1:02:03`."""
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
