"""A job's tqdm bars, and the rates that their drawings show.

The rate that tqdm draws is smoothed, or is the mean since the bar began, so it remembers start-up and
validation. Either can be worked back to the time of each drawing, and rates are taken between those times.
"""

from __future__ import annotations

import re
from collections import deque
from typing import NamedTuple

from benchfleet.trial.parsers.base import Line, Parser, clock_seconds, without_colours

_CLOCK_AND_RATE = re.compile(
    r" \[(\d+(?::\d\d)+)(?:<[\d:?]+)?, +(\?|[\d.]+[kMGT]?) ?"
    r"(?:s/([^,\]]{1,20})|([^,\]/]{1,20})/s)"
    # tqdm cuts a line that is too long for its terminal or its `ncols`. Then the last score may not be whole.
    r"(?:(?:, (.{0,1000}))?\]|(?:, (.{0,1000}))?,[^,]*$)"
)
_COUNT = re.compile(r"(?<![\w./])(\d+)(?:/(\d+|\?)|[A-Za-z ]+)$")
_PERCENT = re.compile(r"\d{0,3}%?\s*$")
_SMOOTHING = 0.3
_WARM_UP_STEPS = 2
_MOST_ERROR = 0.02
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 0.2, 10.0
_NUMBERS = re.compile(r"[-+]?\d[\d.e+-]*")
_MOST_KINDS = 200
_MOST_WAITING_WINDOWS = 5000


class Drawing(NamedTuple):
    """What one drawing of a tqdm bar shows."""

    label: str
    done: int | None
    """None where it is rounded, as in `1.2k`."""
    total: int | None
    whole_seconds: int
    rate: float | None
    rate_error: float
    """What rounding can have changed, as a share of the rate."""
    unit: str
    postfix: str


def read_drawing(line: str) -> Drawing | None:
    """Returns the drawing in a line, or None."""
    if not (end := _CLOCK_AND_RATE.search(line)):
        return None
    clock, figure, slow_unit, unit, postfix, cut_postfix = end.groups()
    start = line[: end.start()][-500:]
    count = _COUNT.search(start)
    label = _PERCENT.sub("", start[: count.start() if count else None].partition("|")[0])
    value = float(figure) if re.fullmatch(r"\d+\.\d\d", figure) else 0
    return Drawing(
        label=label.strip(": "),
        done=int(count[1]) if count else None,
        total=int(count[2]) if count and count[2] not in (None, "?") else None,
        whole_seconds=clock_seconds(clock),
        rate=(1 / value if slow_unit else value) if value else None,
        rate_error=0.005 / value if value else 0,
        unit=(slow_unit or unit).strip(),
        postfix=postfix or cut_postfix or "",
    )


class _Moment(NamedTuple):
    done: int
    at_s: float
    error_s: float
    """The error of this moment alone."""
    drift_s: float
    """The error that has added up since the bar began."""


class _Bar:
    """Follows one bar from its first drawing. If it is not `smoothed`, its rate is the mean so far."""

    def __init__(self, first: Drawing, smoothed: bool) -> None:
        self.last = first
        """The latest drawing that showed progress."""
        self._initial = (first.done or 0) if first.rate is None else 0
        self._may_be_smoothed, self._may_be_mean = smoothed, True
        self._smoothed_steps = self._smoothed_s = 0.0
        self._smoothed = _Moment(self._initial, 0, 0, 0)
        self._warm_s: float | None = None
        self._opened: _Moment | None = None

    def pause(self) -> None:
        """Drops the open window, because something else has run since the last drawing."""
        self._opened = None

    def add(self, drawing: Drawing) -> float | None:
        """Returns the rate of the window that this drawing closes, if it closes one."""
        last = self.last
        is_redrawn = (drawing.rate, drawing.whole_seconds) == (last.rate, last.whole_seconds)
        if drawing.done is None or drawing.done <= (last.done or 0) or (is_redrawn and self._may_be_smoothed):
            return None
        self.last = drawing
        now = self._moment(drawing, drawing.done)
        if now is None or now.done - self._initial < _WARM_UP_STEPS:
            return None
        self._warm_s = now.at_s if self._warm_s is None else self._warm_s
        opened = self._opened = self._opened or now
        window_s = now.at_s - opened.at_s
        error_s = now.error_s + opened.error_s + now.drift_s - opened.drift_s
        # Long windows take in the stalls that recur, and short ones let a short run have any.
        least_s = min(max((now.at_s - self._warm_s) / 4, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
        if window_s < max(least_s, error_s / _MOST_ERROR):
            return None
        self._opened = now
        return (now.done - opened.done) / window_s

    def _moment(self, drawing: Drawing, done: int) -> _Moment | None:
        """Returns the drawing's time, by the most precise method that the bar's clock never contradicted."""
        by_clock = _Moment(done, drawing.whole_seconds + 0.5, 0.5, 0)
        if drawing.rate is None:
            self._may_be_smoothed = False
            return by_clock
        mean_s = (done - self._initial) / drawing.rate
        by_mean = _Moment(done, mean_s, mean_s * drawing.rate_error, 0)
        self._may_be_mean &= _agree(by_mean, by_clock)
        if self._may_be_smoothed:
            if done == drawing.total:  # A bar that closes draws its mean instead.
                return None
            if _agree(unsmoothed := self._unsmoothed(done, drawing.rate, drawing.rate_error), by_clock):
                return unsmoothed
            self._may_be_smoothed, self._opened = False, None
        return by_mean if self._may_be_mean and by_mean.error_s < by_clock.error_s else by_clock

    def _unsmoothed(self, done: int, rate: float, rate_error: float) -> _Moment:
        """Returns the drawing's time by undoing tqdm's exponential moving averages of steps and seconds."""
        before, kept = self._smoothed, 1 - _SMOOTHING
        self._smoothed_steps = _SMOOTHING * (done - before.done) + kept * self._smoothed_steps
        smoothed_s = self._smoothed_steps / rate
        took_s, self._smoothed_s = (smoothed_s - kept * self._smoothed_s) / _SMOOTHING, smoothed_s
        error_s = smoothed_s * rate_error
        at_s, drift_s = before.at_s + took_s, before.drift_s + error_s
        self._smoothed = _Moment(done, at_s, error_s * kept / _SMOOTHING, drift_s)
        return self._smoothed


class BarKind:
    """The bars that have the same label and unit, such as every epoch's bar of training."""

    def __init__(self, first: Drawing, smoothed: bool) -> None:
        self.bar = _Bar(first, smoothed)
        self.windows: deque[float] = deque(maxlen=_MOST_WAITING_WINDOWS)
        """The rates that have not been reported yet."""
        self.was_paused = False
        """Whether something else has run since the last rate that was reported."""

    def take_window(self) -> tuple[float, bool]:
        """Returns the oldest rate that has not been reported, and whether a pause came before it."""
        was_paused, self.was_paused = self.was_paused, False
        return self.windows.popleft(), was_paused


class BarParser(Parser):
    """A parser that sorts one rank's tqdm bars into kinds."""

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
        """Takes in a drawing, and returns its kind."""
        key = _NUMBERS.sub("", drawing.label), drawing.unit, self.are_smoothed and drawing.total
        if (kind := self.kinds.pop(key, None)) is None:
            kind = BarKind(drawing, self.are_smoothed)
        elif _starts_again(kind.bar.last, drawing):
            kind.bar, kind.was_paused = _Bar(drawing, self.are_smoothed), True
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
        """Notes that something other than the latest bar has run."""
        if self._latest:
            self._latest.bar.pause()
            self._latest.was_paused = True


def _starts_again(last: Drawing, drawing: Drawing) -> bool:
    """A rank that shares the output may be a step or two behind."""
    done, last_done = drawing.done or 0, last.done or 0
    return done < last_done and (done <= last_done // 2 or drawing.label != last.label)


def _agree(one: _Moment, other: _Moment) -> bool:
    slack_s = 0.1  # tqdm reads its clock again to draw.
    return abs(one.at_s - other.at_s) <= one.error_s + one.drift_s + other.error_s + slack_s
