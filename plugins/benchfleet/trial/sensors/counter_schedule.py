"""When a GPU's energy counter ticks, and when to read it."""

from __future__ import annotations

from math import floor, inf

Window = tuple[float, float]
"""The earliest and the latest time that a tick can have."""

# An H200's ticks kept within 0.5 ms of a grid, which drifted from the host's clock by 7 parts in a million.
_JITTER_S = 0.0005
_DRIFT = 100e-6
_POLL_S = 0.004
_MARGIN_S = 0.0015
_GIVE_UP_AFTER_TICKS = 1.5
_TIMED_WITHIN_TICKS = 0.35
_TICKS_TO_PROVE_RHYTHM = 3
_RHYTHM_HOLDS_S = 0.5
"""For this long after a tick was timed, the next ones are taken on trust, with one reading each."""
# Enough to read every tick. Only a counter that is stuck or keeps no rhythm asks for more.
_READS_PER_S = 17
_READS_IN_HAND = 200


class Rhythm:
    """Predicts an energy counter's ticks. They are evenly spaced, so one that was seen places the others."""

    def __init__(self, tick_s: float) -> None:
        self.was_wrong = False
        """Whether the last tick that was seen came at a time that the earlier ones had ruled out."""
        self._tick_s = tick_s
        self._known: Window | None = None

    def next_tick(self, after_s: float) -> Window | None:
        """Returns the first tick that can come after this time, or None if it could come at any time."""
        if self._known is None:
            return None
        drift_s = _DRIFT * abs(after_s - self._known[1])
        earliest_s, latest_s = self._known[0] - drift_s, self._known[1] + drift_s
        if latest_s - earliest_s >= self._tick_s:
            return None
        shift_s = (floor((after_s - latest_s) / self._tick_s) + 1) * self._tick_s
        return earliest_s + shift_s, latest_s + shift_s

    def learn(self, seen: Window) -> Window:
        """Takes in a tick, and returns its window as narrowed by the ticks before it."""
        earliest_s, latest_s = seen[0] - _JITTER_S, seen[1] + _JITTER_S
        expected = self.next_tick(earliest_s)
        self.was_wrong = expected is not None and expected[0] > latest_s
        if expected is None or self.was_wrong:
            self._known = earliest_s, latest_s
        elif expected[0] + self._tick_s <= latest_s:  # Either of two expected ticks would fit.
            return seen
        else:
            self._known = max(earliest_s, expected[0]), min(latest_s, expected[1])
        return max(self._known[0], seen[0]), min(self._known[1], seen[1])


class CounterSchedule:
    """Says in `due_s` when to read a GPU's energy counter, which costs a second's other readings.

    The counter moves only at its ticks, and a phase's edge needs the tick on each side of it. So it is read
    at the edge, and then until it moves. Once its rhythm is known, that polling starts just before the tick.
    Between edges it is read seldom.
    """

    def __init__(self, interval_s: float, tick_s: float, now_s: float) -> None:
        self.due_s = now_s
        self._interval_s, self._tick_s = interval_s, tick_s
        self._rhythm = Rhythm(tick_s)
        self._read_s = self._timed_s = self._affordable_s = -inf
        self._read_j: float | None = None
        self._edge_s: float | None = None
        """The latest edge, until a tick after it has been seen."""
        self._has_tick_before = False
        self._ticks_on_beat = 0

    def edge(self, now_s: float) -> None:
        """Plans the readings for an edge that has just passed."""
        self._edge_s, next_tick = now_s, self._expected_tick(self._read_s)
        self._has_tick_before = next_tick is not None and now_s < next_tick[0] and self._read_j is not None
        self.due_s = max(self._next_poll_s(now_s) if self._has_tick_before else now_s, self._affordable_s)

    def read(self, at_s: float, energy_j: float | None) -> None:
        """Takes in a reading, and plans the next one."""
        has_moved = energy_j != self._read_j
        if has_moved and at_s - self._read_s < self._tick_s:
            self._learn_tick(at_s)
        if energy_j is None:
            self._edge_s = None
        elif self._edge_s is not None and self._has_tick_before:
            is_overdue = at_s > self._edge_s + _GIVE_UP_AFTER_TICKS * self._tick_s
            self._edge_s = None if has_moved or is_overdue else self._edge_s
        self._read_s, self._read_j, self._has_tick_before = at_s, energy_j, True
        self._affordable_s = max(self._affordable_s, at_s - _READS_IN_HAND / _READS_PER_S) + 1 / _READS_PER_S
        due_s = self._next_routine_s() if self._edge_s is None else self._next_poll_s(self._edge_s)
        self.due_s = max(due_s, self._affordable_s)

    def _learn_tick(self, seen_s: float) -> None:
        earliest_s, latest_s = self._rhythm.learn((self._read_s, seen_s))
        timed_within_s = _TIMED_WITHIN_TICKS * self._tick_s
        if self._rhythm.was_wrong:
            self._ticks_on_beat = 0
        elif latest_s - earliest_s < timed_within_s:
            self._ticks_on_beat += 1
        if seen_s - self._read_s < timed_within_s:
            self._timed_s = seen_s

    def _expected_tick(self, after_s: float) -> Window | None:
        return self._rhythm.next_tick(after_s) if self._ticks_on_beat >= _TICKS_TO_PROVE_RHYTHM else None

    def _next_routine_s(self) -> float:
        """Returns a time half-way between two ticks. Just after one, a reading can cost five times more."""
        due_s = self._read_s + self._interval_s
        tick = self._rhythm.next_tick(due_s - self._tick_s)
        return due_s if tick is None else (tick[0] + tick[1] + self._tick_s) / 2

    def _next_poll_s(self, edge_s: float) -> float:
        soonest_s, tick = self._read_s + _POLL_S, self._expected_tick(edge_s)
        if tick is None:
            return soonest_s
        is_trusted = tick[0] - self._timed_s < _RHYTHM_HOLDS_S
        return max(tick[1] + _MARGIN_S if is_trusted else tick[0] - _MARGIN_S, soonest_s)
