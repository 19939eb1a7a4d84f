"""The throughputs that a job printed, in bounded memory."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

_MAX_DISTINCT_VALUES = 20_000
_FIRST_ROUNDING_DIGITS = 6


@dataclass(frozen=True)
class Throughput:
    value: float
    method: Literal["reported", "reported_median", "samples_over_time"]
    unit: str | None = None
    outlier_ratio: float | None = None
    caveat: str | None = None
    """What it includes besides training."""


class RateSeries:
    """Every value counts towards the median. Keeping one in N would lock onto steps that recur.

    When there are too many different values, they are rounded to fewer digits.
    """

    def __init__(self) -> None:
        self.count = 0
        self.units: list[str] = []
        """The first two that were named."""
        self.highest = -math.inf
        self._counts: Counter[float] = Counter()
        self._digits: int | None = None

    def add(self, value: float, unit: str | None) -> None:
        self.count, self.highest = self.count + 1, max(self.highest, value)
        if unit and unit not in self.units and len(self.units) < 2:
            self.units.append(unit)
        self._counts[self._rounded(value)] += 1
        while len(self._counts) > _MAX_DISTINCT_VALUES:
            self._digits = self._digits - 1 if self._digits else _FIRST_ROUNDING_DIGITS
            finer, self._counts = self._counts, Counter()
            for kept, count in finer.items():
                self._counts[self._rounded(kept)] += count

    @property
    def median(self) -> float:
        values = sorted(self._counts)
        ranks = list(accumulate(self._counts[value] for value in values))
        low, high = (
            next(value for value, rank in zip(values, ranks) if rank > middle)
            for middle in ((self.count - 1) // 2, self.count // 2)
        )
        return low / 2 + high / 2

    def outlier_ratio(self, final: float = 0) -> float | None:
        """Only upwards: a step that compiles or waits for data really can be a hundred times slower."""
        if self.count < 3 or (median := self.median) <= 0:
            return None
        return min(max(self.highest, final) / median, 1e300)

    def _rounded(self, value: float) -> float:
        return float(f"{value:.{self._digits}g}") if self._digits else value
