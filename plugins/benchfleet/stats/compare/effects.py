"""How far two sets of trials differ in one metric, and how sure that is.

On a pool the sides are paired by node, so that a difference between nodes doesn't pass for one between the
sides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtr, stdtrit
from scipy.stats import mannwhitneyu, rankdata

from benchfleet.stats.groups import Floats, Ints
from benchfleet.stats.history.levels import LEAST_NOISE
from benchfleet.stats.nights import FEWEST_TRIALS

_MOST_TRIALS_FOR_EXACT_P = 60


@dataclass(frozen=True)
class Sample:
    """One side's values, with the groups (nights, hosts, nodes) within which their noise may be shared."""

    values: Floats
    groupings: Sequence[NDArray[np.int64]] = ()


@dataclass(frozen=True)
class Effect:
    """The ratio and the difference of two sides' means, with their 95% intervals and their tests.

    There is no ratio if any value is 0 or less. `p_value` is of the Mann-Whitney U test, and `least_p` is the
    smallest that so many trials can give. `t_test_p` has no such floor. `a12` is Vargha and Delaney's A: the
    chance that a trial's value exceeds one of the baseline's.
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
    interval_p: float
    """The p-value that goes with the intervals, and so allows for trials that share their noise."""
    unjudged: str | None = None
    """Why a difference that the trials show may be none."""

    @property
    def excludes_no_effect(self) -> bool:
        """Whether the interval leaves out a ratio of 1, or else a difference of 0."""
        if self.low is None or self.high is None:
            return abs(self.difference) > self.difference_margin
        return not self.low <= 1 <= self.high


class SideRows(NamedTuple):
    """The rows of the trials to compare: `ours` are set against `theirs`, the baseline's."""

    ours: Ints
    theirs: Ints
    shared_nodes: int
    """How many nodes they are paired on, or 0."""


def effect(sample: Sample, baseline: Sample) -> Effect:
    """Returns the effect of `sample` against `baseline`, with intervals from Welch's t-test."""
    ours, theirs = sample.values, baseline.values
    ratio = low = high = None
    if min(ours.min(), theirs.min()) > 0:
        ratio = float(ours.mean() / theirs.mean())
        spread = math.exp(
            _margin(*(_variance_of_mean(side, side.values.mean()) for side in (sample, baseline)))
        )
        low, high, levels = ratio / spread, ratio * spread, (np.log(ours), np.log(theirs))
    else:
        size = max(np.abs(ours).max(), np.abs(theirs).max()) or 1
        levels = ours / size, theirs / size
    total = len(ours) + len(theirs)
    # Ties within one side leave the order of the two sides clear.
    exact = total <= _MOST_TRIALS_FOR_EXACT_P and not np.isin(ours, theirs).any()
    test = mannwhitneyu(ours, theirs, method="exact" if exact else "asymptotic")
    least_p = 2 / math.comb(total, min(len(ours), len(theirs), _MOST_TRIALS_FOR_EXACT_P))
    # With ties, the approximation can undercut what any order of so few trials could give.
    p_value = max(float(np.nan_to_num(test.pvalue, nan=1.0)), least_p)
    a12 = float(test.statistic) / (len(ours) * len(theirs))
    difference, variances = (
        float(ours.mean() - theirs.mean()),
        list(map(_variance_of_mean, (sample, baseline))),
    )
    tests = p_value, least_p, a12, _t_test_p(*levels)
    return Effect(
        ratio, low, high, *tests, difference, _margin(*variances), _p(difference, *_welch(*variances))
    )


def across_nights(effect: Effect, baseline_mean: float, error: float, freedom: float) -> Effect:
    """Returns the effect of sides that ran on different nights, whose trials are not independent.

    `error` is the standard error that the noise between nights gives the difference. The intervals are at
    least that wide, and no p-value is smaller than theirs.
    """
    sigmas, move = float(stdtrit(freedom, 0.975)), effect.difference
    if effect.ratio and effect.low and effect.high:
        spread, move = math.exp(sigmas * error / baseline_mean), math.log(effect.ratio) * baseline_mean
        low, high = min(effect.low, effect.ratio / spread), max(effect.high, effect.ratio * spread)
        effect = replace(effect, low=low, high=high)
    least_p = max(effect.interval_p, _p(move, error, freedom))
    return replace(
        effect,
        p_value=max(effect.p_value, least_p),
        t_test_p=max(effect.t_test_p, least_p),
        difference_margin=max(effect.difference_margin, sigmas * error),
    )


def paired_effect(sample: Sample, baseline: Sample, nodes: tuple[Ints, Ints]) -> tuple[float, float, Effect]:
    """Returns both sides' means, in which a node has the same weight, and the effect within nodes."""
    sides, numbers = (sample, baseline), [np.unique(side, return_inverse=True)[1] for side in nodes]
    counts = [np.bincount(side) for side in numbers]
    weights = 1 / (1 / counts[0] + 1 / counts[1])
    means = [np.bincount(numbers[n], sides[n].values) / counts[n] for n in range(2)]
    mean, baseline_mean = (float(np.average(by_node, weights=weights)) for by_node in means)
    has_ratio = min(sample.values.min(), baseline.values.min()) > 0
    size = max(abs(mean), abs(baseline_mean)) or 1
    levels = [np.log(side.values) if has_ratio else side.values / size for side in sides]
    error, freedom = _paired_error(sides, levels, numbers, weights)
    margin = float(stdtrit(freedom, 0.975)) * error
    ratio = low = high = None
    if has_ratio:
        ratio = mean / baseline_mean
        low, high = ratio / math.exp(margin), ratio * math.exp(margin)
    move = math.log(ratio) if ratio else (mean - baseline_mean) / size
    t_test_p = _p(move, max(error, LEAST_NOISE), freedom)
    p_value, least_p, a12 = _ranks_within_nodes(levels, numbers)
    difference = mean - baseline_mean
    paired = Effect(ratio, low, high, p_value, least_p, a12, t_test_p, difference, margin * size, t_test_p)
    return mean, baseline_mean, paired


def on_shared_nodes(nodes: Ints, ours: Ints, theirs: Ints) -> SideRows:
    """Returns the trials on nodes that ran both sides, or all trials if those are too few.

    `nodes` has each trial's node as a number, which is -1 off pools.
    """
    shared = np.setdiff1d(np.intersect1d(nodes[ours], nodes[theirs]), [-1])
    paired = [rows[np.isin(nodes[rows], shared)] for rows in (ours, theirs)]
    is_enough = min(map(len, paired)) >= FEWEST_TRIALS
    return SideRows(paired[0], paired[1], len(shared)) if is_enough else SideRows(ours, theirs, 0)


def is_confounded(nodes: Ints, sides: SideRows, names: NDArray[Any]) -> bool:
    """Whether the sides ran on different nodes, and on too few to estimate how far nodes differ."""
    if len({str(names[rows[0]]).count(",") for rows in (sides.ours, sides.theirs)}) > 1:
        return False  # Jobs of different sizes can't have the same nodes.
    ours, theirs = set(nodes[sides.ours].tolist()), set(nodes[sides.theirs].tolist())
    return not sides.shared_nodes and ours != theirs and min(len(ours), len(theirs)) < FEWEST_TRIALS


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values adjusted by the Holm-Bonferroni method, so that all tests share one error rate."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return [min(float(value), 1.0) for value in adjusted]


def _variance_of_mean(sample: Sample, unit: float = 1) -> tuple[float, int]:
    """Returns the cluster-robust variance of the mean and its degrees of freedom.

    Of the sample's groupings, the one that gives the largest variance is used.
    """
    deviations = (sample.values - sample.values.mean()) / unit
    estimates = []
    for groups in (np.arange(len(deviations)), *sample.groupings):
        sums = np.bincount(np.unique(groups, return_inverse=True)[1], deviations)
        if len(sums) >= FEWEST_TRIALS:
            estimates.append(
                (float(sums @ sums) / len(deviations) ** 2 * len(sums) / (len(sums) - 1), len(sums) - 1)
            )
    return max(estimates)


def _margin(*sides: tuple[float, int]) -> float:
    error, freedom = _welch(*sides)
    return float(stdtrit(freedom, 0.975)) * error


def _p(move: float, error: float, freedom: float) -> float:
    """Returns the two-sided p-value of a t-test, or 0 where there is no noise to explain anything."""
    return 2 * float(stdtr(freedom, -abs(move) / error)) if error else 0.0


def _welch(*sides: tuple[float, int]) -> tuple[float, float]:
    """Returns the standard error of a difference, and its Welch-Satterthwaite degrees of freedom."""
    variance = sum(variance for variance, _ in sides)
    if variance == 0:
        return 0.0, sum(freedom for _, freedom in sides)
    return math.sqrt(variance), 1 / sum((part / variance) ** 2 / freedom for part, freedom in sides)


def _t_test_p(ours: Floats, theirs: Floats) -> float:
    """Returns the p-value of Welch's t-test, or of Student's if the sides have one size.

    Student's has more power, and with equal sizes it is robust to unequal noise.
    """
    error, freedom = _welch(
        *((max(side.var(ddof=1), LEAST_NOISE**2) / len(side), len(side) - 1) for side in (ours, theirs))
    )
    if len(ours) == len(theirs):
        freedom = 2 * (len(ours) - 1)
    return _p(ours.mean() - theirs.mean(), error, freedom)


def _paired_error(
    sides: tuple[Sample, Sample], levels: list[Floats], numbers: list[Ints], weights: Floats
) -> tuple[float, float]:
    """Returns the paired difference's standard error and degrees of freedom: the largest of three estimates.

    They come from the noise within nodes, from how the difference varies between nodes, and from nights.
    """
    means = [np.bincount(numbers[n], levels[n]) / np.bincount(numbers[n]) for n in range(2)]
    differences, estimates = means[0] - means[1], []
    if (freedom := len(levels[0]) + len(levels[1]) - 2 * len(weights)) > 0:
        squares = sum(((levels[n] - means[n][numbers[n]]) ** 2).sum() for n in range(2))
        estimates.append((math.sqrt(squares / freedom / weights.sum()), float(freedom)))
    if len(weights) >= FEWEST_TRIALS:
        squares = weights @ (differences - np.average(differences, weights=weights)) ** 2
        estimates.append((math.sqrt(squares / (len(weights) - 1) / weights.sum()), len(weights) - 1.0))
    # Without the nodes' offsets, trials of one night still share some of their noise.
    offsets = (means[0] + means[1]) / 2
    net = (Sample(levels[n] - offsets[numbers[n]], sides[n].groupings) for n in range(2))
    return max(*estimates, _welch(*map(_variance_of_mean, net)))


def _ranks_within_nodes(levels: list[Floats], numbers: list[Ints]) -> tuple[float, float, float]:
    """Returns the p-value, its floor and A12 of a Mann-Whitney U test that is stratified by node."""
    wins = pairs = variance = log_orders = 0.0
    for node in range(numbers[0].max() + 1):
        ours, theirs = (levels[n][numbers[n] == node] for n in range(2))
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
