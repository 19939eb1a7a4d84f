"""How far two sets of trials differ in one metric, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtr, stdtrit
from scipy.stats import mannwhitneyu, rankdata

from benchfleet.stats.groups import Floats, Ints
from benchfleet.stats.history.levels import LEAST_NOISE
from benchfleet.stats.nights import FEWEST_TRIALS

# MERGED effect:
# How far two sets of trials differ in one metric, and how sure that is.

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


# MERGED node_pairs:
# Comparing on a pool, where a difference between nodes must not pass for one between the sides.


class Sides(NamedTuple):
    """Rows of the trials to compare."""

    ours: Ints
    theirs: Ints
    shared_nodes: int
    """How many nodes they are paired on, or 0."""


def on_shared_nodes(nodes: Ints, ours: Ints, theirs: Ints) -> Sides:
    """Only the trials on nodes that ran both sides, if those are enough. Off pools, `nodes` are -1."""
    shared = np.setdiff1d(np.intersect1d(nodes[ours], nodes[theirs]), [-1])
    paired = [rows[np.isin(nodes[rows], shared)] for rows in (ours, theirs)]
    is_enough = min(map(len, paired)) >= FEWEST_TRIALS
    return Sides(paired[0], paired[1], len(shared)) if is_enough else Sides(ours, theirs, 0)


def is_confounded(nodes: Ints, sides: Sides, names: NDArray[Any]) -> bool:
    """Whether a side ran on too few nodes of its own for its interval to know how far nodes differ."""
    if len({str(names[rows[0]]).count(",") for rows in (sides.ours, sides.theirs)}) > 1:
        return False  # Jobs of different sizes can't have the same nodes.
    ours, theirs = set(nodes[sides.ours].tolist()), set(nodes[sides.theirs].tolist())
    return not sides.shared_nodes and ours != theirs and min(len(ours), len(theirs)) < FEWEST_TRIALS


def paired_effect(sample: Sample, baseline: Sample, nodes: tuple[Ints, Ints]) -> tuple[float, float, Effect]:
    """Each side's mean, with the same weight for a node on both, and the effect within nodes."""
    sides, numbers = (sample, baseline), [np.unique(own, return_inverse=True)[1] for own in nodes]
    counts = [np.bincount(own) for own in numbers]
    weights = 1 / (1 / counts[0] + 1 / counts[1])
    means = [np.bincount(own, side.values) / n for own, side, n in zip(numbers, sides, counts, strict=True)]
    mean, baseline_mean = (float(np.average(own, weights=weights)) for own in means)
    has_ratio = min(sample.values.min(), baseline.values.min()) > 0
    size = max(abs(mean), abs(baseline_mean)) or 1
    levels = [np.log(side.values) if has_ratio else side.values / size for side in sides]
    error, freedom = _error(sides, levels, numbers, weights)
    margin = float(stdtrit(freedom, 0.975)) * error
    ratio = low = high = None
    if has_ratio:
        ratio = mean / baseline_mean
        low, high = ratio / math.exp(margin), ratio * math.exp(margin)
    move = math.log(ratio) if ratio else (mean - baseline_mean) / size
    t_test_p = 2 * float(stdtr(freedom, -abs(move) / max(error, LEAST_NOISE)))
    p_value, least_p, a12 = _ranks_within_nodes(levels, numbers)
    difference = mean - baseline_mean
    return (
        mean,
        baseline_mean,
        Effect(ratio, low, high, p_value, least_p, a12, t_test_p, difference, margin * size),
    )


def _error(
    sides: tuple[Sample, Sample], levels: list[Floats], numbers: list[Ints], weights: Floats
) -> tuple[float, float]:
    """The standard error of the difference and its degrees of freedom, by whichever way is least sure."""
    means = [np.bincount(own, side) / np.bincount(own) for own, side in zip(numbers, levels, strict=True)]
    differences, found = means[0] - means[1], []
    if (freedom := len(levels[0]) + len(levels[1]) - 2 * len(weights)) > 0:
        squares = sum(
            ((side - mean[own]) ** 2).sum() for side, mean, own in zip(levels, means, numbers, strict=True)
        )
        found.append((math.sqrt(squares / freedom / weights.sum()), float(freedom)))
    if len(weights) >= FEWEST_TRIALS:
        squares = weights @ (differences - np.average(differences, weights=weights)) ** 2
        found.append((math.sqrt(squares / (len(weights) - 1) / weights.sum()), len(weights) - 1.0))
    # Trials of one night still share their luck.
    offsets = (means[0] + means[1]) / 2
    net = (Sample(levels[n] - offsets[numbers[n]], sides[n].groupings) for n in range(2))
    return max(*found, welch(*map(uncertainty, net)))


def _ranks_within_nodes(levels: list[Floats], numbers: list[Ints]) -> tuple[float, float, float]:
    """Mann-Whitney's statistic summed over nodes: its p, the least p that it could have, and A12."""
    wins = pairs = variance = log_orders = 0.0
    for node in range(numbers[0].max() + 1):
        ours, theirs = (side[own == node] for side, own in zip(levels, numbers, strict=True))
        wins += rankdata(np.append(ours, theirs))[: len(ours)].sum() - len(ours) * (len(ours) + 1) / 2
        pairs += len(ours) * len(theirs)
        variance += len(ours) * len(theirs) * (len(ours) + len(theirs) + 1) / 12
        log_orders += math.log(math.comb(len(ours) + len(theirs), len(ours)))
    p_value, least_p = (
        max(
            min(2 * float(ndtr((0.5 - abs(count - pairs / 2)) / math.sqrt(variance))), 1),
            2 * math.exp(-log_orders),
        )
        for count in (wins, pairs)
    )
    return p_value, least_p, float(wins / pairs)
