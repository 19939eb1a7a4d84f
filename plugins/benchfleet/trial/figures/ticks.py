"""When a GPU's energy counter took each value that was read, and what is wrong with it, if anything."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import inf
from statistics import median_low
from typing import NamedTuple

from benchfleet.trial.figures.pairs import pairwise
from benchfleet.trial.figures.power import IMPOSSIBLE_W, PEAK_W, Reading
from benchfleet.trial.sensors.rhythm import Rhythm, Window

_STUCK_AFTER_S = 0.9
_LEAST_W = 1.0
_MOST_MISSES_PER_TIMED_TICK = 0.3
_LAG_TICKS = 0.04
"""A tick counts the energy up to a moment before it: 4 ms on an H200."""


class Tick(NamedTuple):
    earliest_s: float
    latest_s: float
    value_j: float

    @property
    def at_s(self) -> float:
        return (self.earliest_s + self.latest_s) / 2


class CounterTicks(NamedTuple):
    ticks: Sequence[Tick] = ()
    still_s: float = 0
    """The longest that it was seen to keep a value."""
    fault: str | None = None


class _Seen(NamedTuple):
    first_s: float
    last_s: float
    value_j: float


def counter_of(readings: Iterable[Reading], tick_s: float) -> CounterTicks:
    seen: list[_Seen] = []
    still_s = 0.0
    for value_j, same in groupby(readings, key=lambda reading: reading[1]):
        times_s = [at_s for at_s, _ in same]
        if seen and value_j < seen[-1].value_j:
            return CounterTicks(
                fault=f"The energy counter fell from {seen[-1].value_j:.0f} J to {value_j:.0f} J."
            )
        if (still_s := max(still_s, times_s[-1] - times_s[0])) > _STUCK_AFTER_S:
            return CounterTicks(fault=f"The energy counter stood still for {still_s:.1f} s.")
        seen.append(_Seen(times_s[0], times_s[-1], value_j))
    windows = _on_the_beat(seen, tick_s) or list(_as_seen(seen, max(tick_s, 1.1 * still_s)))
    lag_s = _LAG_TICKS * tick_s
    ticks = [
        Tick(window[0] - lag_s, window[1] - lag_s, value.value_j) for window, value in zip(windows, seen)
    ]
    return CounterTicks(ticks, still_s)


def impossible_rise(ticks: Sequence[Tick], highest_w: float, unseen_s: float) -> str | None:
    """`highest_w` is the highest power reading, and `unseen_s` the longest time without one."""
    if len(ticks) < 2:
        return None
    rises = [(b.value_j - a.value_j, max(b.latest_s - a.earliest_s, 1e-3)) for a, b in pairwise(ticks)]
    # A counter that is always far above the power readings disagrees with them, but has not jumped.
    usual_w = max(highest_w, median_low(rise_j / seconds for rise_j, seconds in rises))
    for rise_j, seconds in rises:
        if rise_j > min(2 * usual_w, IMPOSSIBLE_W) * seconds + PEAK_W * min(unseen_s, max(seconds, 0.1)):
            return f"The energy counter jumped by {rise_j:,.0f} J in {seconds:.1f} s."
    rise_j, seconds = ticks[-1].value_j - ticks[0].value_j, ticks[-1].earliest_s - ticks[0].latest_s
    if rise_j < _LEAST_W * seconds:
        return f"The energy counter rose by only {rise_j:.2g} J in {seconds:.1f} s."
    return None


def _as_seen(seen: Sequence[_Seen], tick_s: float) -> Iterator[Window]:
    """The counter took a value after the reading before it, and at most a tick before it last showed it."""
    previous_s = -inf
    for first_s, last_s, _ in seen:
        yield min(max(previous_s, last_s - tick_s), first_s), first_s
        previous_s = last_s


def _on_the_beat(seen: Sequence[_Seen], tick_s: float) -> list[Window] | None:
    """Narrower windows, from the rhythm of the ticks. None for a card that doesn't keep that rhythm."""
    windows = list(_as_seen(seen, tick_s))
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
