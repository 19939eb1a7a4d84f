"""How far two sets of trials differ in one metric, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit
from scipy.stats import mannwhitneyu

from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.stats.runs import Floats
from benchfleet.stats.spikes import LEAST_NOISE

MOST_TRIALS_FOR_EXACT_P = 60


@dataclass(frozen=True)
class Sample:
    """Values, and ways to group them (by night, by host) within which trials may share their luck."""

    values: Floats
    groupings: Sequence[NDArray[np.int64]] = ()


@dataclass(frozen=True)
class Effect:
    """`least_p` is the smallest p that ranks of so many trials can give. `t_test_p` has no such floor.

    There is no ratio if any value is 0 or less.
    """

    ratio: float | None
    low: float | None
    high: float | None
    p_value: float
    least_p: float
    a12: float
    t_test_p: float
    difference: float
    difference_margin: float

    @property
    def excludes_no_effect(self) -> bool:
        if self.low is None or self.high is None:
            return abs(self.difference) > self.difference_margin
        return not self.low <= 1 <= self.high


def effect(sample: Sample, baseline: Sample) -> Effect:
    """The ratio and the difference of the means with their 95% intervals, Mann-Whitney's p, and A12."""
    ours, theirs = sample.values, baseline.values
    ratio = low = high = None
    if min(ours.min(), theirs.min()) > 0:
        ratio = float(ours.mean() / theirs.mean())
        spread = math.exp(_margin(*(uncertainty(side, side.values.mean()) for side in (sample, baseline))))
        low, high, levels = ratio / spread, ratio * spread, (np.log(ours), np.log(theirs))
    else:
        size = max(np.abs(ours).max(), np.abs(theirs).max()) or 1
        levels = ours / size, theirs / size
    total = len(ours) + len(theirs)
    # Ties within one side leave the order of the two sides clear.
    exact = total <= MOST_TRIALS_FOR_EXACT_P and not np.isin(ours, theirs).any()
    test = mannwhitneyu(ours, theirs, method="exact" if exact else "asymptotic")
    least_p = 2 / math.comb(total, min(len(ours), len(theirs), MOST_TRIALS_FOR_EXACT_P))
    # With ties, the approximation can undercut what any order of so few trials could give.
    p_value = max(float(np.nan_to_num(test.pvalue, nan=1.0)), least_p)
    a12 = float(test.statistic) / (len(ours) * len(theirs))
    difference, margin = float(ours.mean() - theirs.mean()), _margin(*map(uncertainty, (sample, baseline)))
    return Effect(ratio, low, high, p_value, least_p, a12, _t_test_p(*levels), difference, margin)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust so that the chance of any false difference among all the tests stays at one test's."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return [min(float(value), 1.0) for value in adjusted]


def uncertainty(sample: Sample, unit: float = 1) -> tuple[float, int]:
    """The variance of the mean and its degrees of freedom, by the grouping that is least sure."""
    deviations = (sample.values - sample.values.mean()) / unit
    found = []
    for groups in (np.arange(len(deviations)), *sample.groupings):
        sums = np.bincount(np.unique(groups, return_inverse=True)[1], deviations)
        if len(sums) >= FEWEST_TRIALS:
            found.append(
                (float(sums @ sums) / len(deviations) ** 2 * len(sums) / (len(sums) - 1), len(sums) - 1)
            )
    return max(found)


def _margin(*sides: tuple[float, int]) -> float:
    error, freedom = welch(*sides)
    return float(stdtrit(freedom, 0.975)) * error


def welch(*sides: tuple[float, int]) -> tuple[float, float]:
    """The standard error of a difference, and its degrees of freedom."""
    variance = sum(variance for variance, _ in sides)
    if variance == 0:
        return 0.0, sum(freedom for _, freedom in sides)
    return math.sqrt(variance), 1 / sum((part / variance) ** 2 / freedom for part, freedom in sides)


def _t_test_p(ours: Floats, theirs: Floats) -> float:
    """Student's test is the stronger, and sides of one size keep it fair to unequal noise."""
    error, freedom = welch(
        *((max(side.var(ddof=1), LEAST_NOISE**2) / len(side), len(side) - 1) for side in (ours, theirs))
    )
    if len(ours) == len(theirs):
        freedom = 2 * (len(ours) - 1)
    return 2 * float(stdtr(freedom, -abs(ours.mean() - theirs.mean()) / error))
