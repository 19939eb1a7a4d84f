"""All the tqdm bars of a job, sorted into kinds: the bars of every epoch's training are one kind."""

from __future__ import annotations

import re
from collections import deque

from benchfleet.trial.parsers.base import Parser
from benchfleet.trial.parsers.lines import Line, without_colours
from benchfleet.trial.parsers.tqdm_bar import Bar, Drawing, read_drawing

_NUMBERS = re.compile(r"[-+]?\d[\d.e+-]*")
_MOST_KINDS = 200
_MOST_WAITING_WINDOWS = 5000


class BarKind:
    def __init__(self, first: Drawing, smoothed: bool) -> None:
        self.bar = Bar(first, smoothed)
        self.windows: deque[float] = deque(maxlen=_MOST_WAITING_WINDOWS)
        """The rates that have not been reported yet."""
        self.was_paused = False
        """Since the last that was."""


class BarParser(Parser):
    # To the reader, the `train: ` of a bar looks like a host's label. So ranks are told apart here.
    hears_every_rank = True

    def __init__(self) -> None:
        self.kinds: dict[object, BarKind] = {}
        self.are_smoothed = True
        self._latest: BarKind | None = None
        self._rank: str | None = None

    def wording(self, line: Line) -> str:
        if not (line.rank and (line.is_tagged or line.rank[0].isdecimal())):
            return without_colours(line.as_printed)
        if self._rank is None and read_drawing(line.text):
            self._rank = line.rank
        return line.text if self._rank in (None, line.rank) or not read_drawing(line.text) else ""

    def follow(self, drawing: Drawing) -> BarKind:
        key = _NUMBERS.sub("", drawing.label), drawing.unit, self.are_smoothed and drawing.total
        if (kind := self.kinds.pop(key, None)) is None:
            kind = BarKind(drawing, self.are_smoothed)
        elif _starts_again(kind.bar.last, drawing):
            kind.bar, kind.was_paused = Bar(drawing, self.are_smoothed), True
        self.kinds[key] = kind
        if len(self.kinds) > _MOST_KINDS:
            del self.kinds[next(iter(self.kinds))]
        if kind is not self._latest:
            self.pause()
        self._latest = kind
        if rate := kind.bar.add(drawing):
            kind.windows.append(rate)
        return kind

    def pause(self) -> None:
        if self._latest:
            self._latest.bar.pause()
            self._latest.was_paused = True


def _starts_again(last: Drawing, drawing: Drawing) -> bool:
    """A rank that shares the output may be a step or two behind."""
    done, last_done = drawing.done or 0, last.done or 0
    return done < last_done and (done <= last_done // 2 or drawing.label != last.label)
