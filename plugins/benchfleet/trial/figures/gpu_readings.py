"""A GPU's raw readings as a curve of power and as the ticks of its energy counter."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, tee
from math import inf, sqrt
from statistics import median_low
from typing import NamedTuple, TypeVar

from benchfleet.trial.sensors.counter_schedule import Rhythm, Window
from benchfleet.trial.sensors.sampler import SETTLE_S

Item = TypeVar("Item")
Reading = tuple[float, float]
PEAK_W = 1500.0
"""What a card is taken to be able to draw while no reading shows it."""
_IMPOSSIBLE_W = 5000.0
_STUCK_AFTER_S = 0.9
_LEAST_W = 1.0
_MOST_MISSES_PER_TIMED_TICK = 0.3
_LAG_TICKS = 0.04
"""A tick counts the energy up to a moment before it: 4 ms on an H200."""


class Spread:
    """The count, range and standard deviation of some power readings."""

    __slots__ = ("_squares", "_sum_w", "count", "highest_w", "lowest_w")

    def __init__(self) -> None:
        self.count, self.lowest_w, self.highest_w = 0, inf, 0.0
        self._sum_w = self._squares = 0.0

    def add(self, watts: float) -> None:
        """Takes in a reading."""
        self.count += 1
        self.lowest_w, self.highest_w = min(self.lowest_w, watts), max(self.highest_w, watts)
        self._sum_w += watts
        self._squares += watts**2

    @property
    def deviation_w(self) -> float:
        """The population standard deviation."""
        return sqrt(max(self._squares / self.count - (self._sum_w / self.count) ** 2, 0)) if self.count else 0


class PowerCurve:
    """A GPU's power integrated up to each of `times_s`, in `work_j`, by the trapezoidal rule.

    Power is linear between readings, but steps at an edge.
    """

    def __init__(self, readings: Iterable[Reading], edges_s: Sequence[float], times_s: list[float]) -> None:
        self.edges_s = edges_s
        self.overall = Spread()
        self.stretches = [Spread() for _ in range(len(edges_s) + 1)]
        """Before the first edge, between each two, and after the last."""
        self.longest_gap_s = 0.0
        self.work_j: dict[float, float] = {}
        remaining_s = iter(times_s)
        at_s, total_j = next(remaining_s, None), 0.0
        for (left_s, left_w), (right_s, right_w) in pairwise(self._knots(readings, times_s[0], times_s[-1])):
            while at_s is not None and at_s <= right_s:
                span_s = at_s - left_s
                slope = (right_w - left_w) / (right_s - left_s) if right_s > left_s else 0
                self.work_j[at_s] = total_j + span_s * (left_w + slope * span_s / 2)
                at_s = next(remaining_s, None)
            total_j += (right_s - left_s) * (left_w + right_w) / 2

    def stretch_at(self, at_s: float) -> int:
        """Returns the index in `stretches` of this time."""
        return bisect_right(self.edges_s, at_s)

    def _knots(self, readings: Iterable[Reading], first_s: float, last_s: float) -> Iterator[Reading]:
        edges_s = self.edges_s
        passed = 0
        last: Reading | None = None
        for at_s, watts in self._settled(readings):
            if last is None:
                yield min(first_s, at_s), watts
            elif passed < len(edges_s) and edges_s[passed] <= at_s:
                yield from ((edges_s[passed], last[1]), (edges_s[passed], watts))
            passed = bisect_right(edges_s, at_s, passed)
            yield (last := (at_s, watts))
        if last is None:  # Without power readings, time shares the energy out.
            yield (last := (first_s, 1.0))
        yield max(last_s, last[0]), last[1]

    def _settled(self, readings: Iterable[Reading]) -> Iterator[Reading]:
        """Drops readings taken just after an edge: the sensor lags, so they describe the previous phase."""
        edges_s = self.edges_s
        seen_s, end_s = edges_s[0], edges_s[-1]
        for at_s, watts in readings:
            if not 0 < watts < _IMPOSSIBLE_W:
                continue
            self.overall.add(watts)
            self.longest_gap_s = max(self.longest_gap_s, min(at_s, end_s) - seen_s)
            seen_s = max(seen_s, at_s)
            after = self.stretch_at(at_s)
            if after == 0 or not 0 < at_s - edges_s[after - 1] < SETTLE_S:
                self.stretches[after].add(watts)
                yield at_s, watts
            elif after < len(edges_s) and edges_s[after] - edges_s[after - 1] < 1.5 * SETTLE_S:
                yield at_s, watts  # A phase this short may have no other.
        self.longest_gap_s = max(self.longest_gap_s, end_s - seen_s)


class Tick(NamedTuple):
    """A value of the energy counter, and the window of time in which the counter took it."""

    earliest_s: float
    latest_s: float
    value_j: float

    @property
    def at_s(self) -> float:
        """The middle of the window."""
        return (self.earliest_s + self.latest_s) / 2


class CounterTicks(NamedTuple):
    """An energy counter's ticks, or the fault that makes it unusable."""

    ticks: Sequence[Tick] = ()
    still_s: float = 0
    """The longest time that the counter was seen to keep a value."""
    fault: str | None = None


class _HeldValue(NamedTuple):
    first_s: float
    last_s: float
    value_j: float


def counter_ticks(readings: Iterable[Reading], tick_s: float) -> CounterTicks:
    """Returns when an energy counter took each value, or a fault if it fell or stood still.

    `tick_s` is the time expected between its updates.
    """
    seen: list[_HeldValue] = []
    still_s = 0.0
    for value_j, same in groupby(readings, key=lambda reading: reading[1]):
        times_s = [at_s for at_s, _ in same]
        if seen and value_j < seen[-1].value_j:
            fault = f"The energy counter fell from {seen[-1].value_j:.0f} J to {value_j:.0f} J."
            return CounterTicks(fault=fault)
        if (still_s := max(still_s, times_s[-1] - times_s[0])) > _STUCK_AFTER_S:
            return CounterTicks(fault=f"The energy counter stood still for {still_s:.1f} s.")
        seen.append(_HeldValue(times_s[0], times_s[-1], value_j))
    windows = _rhythm_windows(seen, tick_s) or list(_observed_windows(seen, max(tick_s, 1.1 * still_s)))
    lag_s = _LAG_TICKS * tick_s
    ticks = [Tick(start - lag_s, end - lag_s, held.value_j) for (start, end), held in zip(windows, seen)]
    return CounterTicks(ticks, still_s)


def impossible_rise(ticks: Sequence[Tick], highest_w: float, unseen_s: float) -> str | None:
    """Returns the fault of a counter that jumped or hardly rose, or None.

    `highest_w` is the highest power reading, and `unseen_s` the longest time without one.
    """
    if len(ticks) < 2:
        return None
    rises = [(b.value_j - a.value_j, max(b.latest_s - a.earliest_s, 1e-3)) for a, b in pairwise(ticks)]
    # A counter that is always far above the power readings disagrees with them, but has not jumped.
    usual_w = max(highest_w, median_low(rise_j / seconds for rise_j, seconds in rises))
    for rise_j, seconds in rises:
        if rise_j > min(2 * usual_w, _IMPOSSIBLE_W) * seconds + PEAK_W * min(unseen_s, max(seconds, 0.1)):
            return f"The energy counter jumped by {rise_j:,.0f} J in {seconds:.1f} s."
    rise_j, seconds = ticks[-1].value_j - ticks[0].value_j, ticks[-1].earliest_s - ticks[0].latest_s
    if rise_j < _LEAST_W * seconds:
        return f"The energy counter rose by only {rise_j:.2g} J in {seconds:.1f} s."
    return None


def _observed_windows(seen: Sequence[_HeldValue], tick_s: float) -> Iterator[Window]:
    """Yields each value's window: after the reading before, and within a tick of its last reading."""
    previous_s = -inf
    for first_s, last_s, _ in seen:
        yield min(max(previous_s, last_s - tick_s), first_s), first_s
        previous_s = last_s


def _rhythm_windows(seen: Sequence[_HeldValue], tick_s: float) -> list[Window] | None:
    """Returns narrower windows from the ticks' rhythm, or None for a card that doesn't keep one."""
    windows = list(_observed_windows(seen, tick_s))
    timed = sum(latest_s - earliest_s < tick_s / 3 for earliest_s, latest_s in windows)
    misses = 0
    for _ in ("forwards", "backwards"):  # Each pass narrows the windows, and then reverses time.
        rhythm = Rhythm(tick_s)
        for index, window in enumerate(windows):
            earliest_s, latest_s = rhythm.learn(window)
            windows[index] = -latest_s, -earliest_s
            misses += rhythm.was_wrong
        windows.reverse()
    return windows if misses <= _MOST_MISSES_PER_TIMED_TICK * timed else None


def pairwise(items: Iterable[Item]) -> Iterator[tuple[Item, Item]]:
    """Returns each item with the next, as `itertools.pairwise` does from Python 3.10."""
    earlier, later = tee(items)
    next(later, None)
    return zip(earlier, later)
