"""Numbering the kinds of step, and choosing the steps whose FLOPs are counted."""

from __future__ import annotations

import math
from collections import Counter

from .log import Log
from .steps import RARE_KIND, Extent, FlopCount, OpenStep

MOST_COUNTS = 12
_MOST_KINDS = 64
_STEPS_PER_COUNT = 7
# A model can change within, as when its layers are unfrozen, and still be given the same shapes.
_RECOUNTS = (60, 600, 6_000, 60_000)
_NEGLIGIBLE_SHARE = 0.02


class Kinds:
    """The kinds of step so far, each of which makes the same calls with the same shapes, and their FLOPs.

    Counting can slow a step, and must begin before the step shows its kind. So the second and third steps are
    counted, which are warm-up anyway, and those in `_RECOUNTS`. A kind that has no count is expected again
    after as many steps as last lay between two of it.
    """

    def __init__(self, log: Log, is_counting: bool) -> None:
        self._log, self._is_counting = log, is_counting
        self._numbers: dict[tuple[str, int], int] = {}
        self._last_seen: dict[int, int] = {}
        self._expected: dict[int, int] = {}
        self._uncounted: Counter[int] = Counter()
        self._flops: dict[int, float] = {}
        self._counts = self._last_counted = self._last_uncounted = 0
        self._varies_within_a_kind = False

    def add(self, seen: OpenStep, stage: str, number: int, steps: int) -> int:
        """Returns the kind of a step that has ended, and logs its FLOPs if they were counted."""
        if (kind := self._numbers.get((stage, seen.signature))) is None:
            kind = len(self._numbers) if len(self._numbers) < _MOST_KINDS else RARE_KIND
            if kind != RARE_KIND:
                self._numbers[stage, seen.signature] = kind
        if seen.flops is not None:
            self._last_counted = number
            self._add_count(kind, seen, steps)
        elif kind not in self._flops and number > 1:
            self._uncounted[kind] += steps
            if kind in self._last_seen:
                self._expected[kind] = 2 * number - self._last_seen[kind]
            elif self._last_uncounted == number - 1:  # New kinds keep coming, so any step will do.
                self._expected[kind] = number + 1
            self._last_seen[kind] = self._last_uncounted = number
        return kind

    def is_due(self, number: int) -> bool:
        """Returns whether the step with this number should be counted, in the midst of the measured steps."""
        if number <= 3:
            return number > 1 and self._can_count()
        is_wanted = self._varies_within_a_kind or number in _RECOUNTS or number in self._expected.values()
        return is_wanted and self._counts < 2 + number // _STEPS_PER_COUNT and self._can_count()

    def lack_counts(self, steps: int) -> bool:
        """Returns whether more counts would make the FLOPs of this many steps better known."""
        has_gaps = not self._counts or sum(self._uncounted.values()) > _NEGLIGIBLE_SHARE * steps
        is_stale = steps > self._last_counted + 2 * _STEPS_PER_COUNT
        return (has_gaps or is_stale or self._varies_within_a_kind) and self._can_count()

    def _can_count(self) -> bool:
        return self._is_counting and self._counts < MOST_COUNTS and "flops" not in self._log.unknown

    def _add_count(self, kind: int, seen: OpenStep, steps: int) -> None:
        is_new = kind != RARE_KIND and kind not in self._flops
        if (
            self._counts >= MOST_COUNTS and not is_new
        ):  # A source that knows them for free tells every step's.
            return
        flops = {precision: count / steps for precision, count in (seen.flops or {}).items()}
        total = sum(flops.values())
        if kind in self._flops and not math.isclose(total, self._flops[kind], rel_tol=0.01):
            self._varies_within_a_kind = True
        if kind != RARE_KIND:
            self._flops[kind] = total
            self._uncounted.pop(kind, None)
            self._expected.pop(kind, None)
        self._counts += 1
        extent = Extent(seen.calls / steps, seen.elements / steps, seen.pairs / steps)
        self._log.write({"counted": FlopCount(kind, flops, extent)})
