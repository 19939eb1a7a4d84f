"""Comparing on a pool, where a difference between nodes must not pass for one between the sides."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtr, stdtrit
from scipy.stats import rankdata

from benchfleet.stats.effect import Effect, Sample, uncertainty, welch
from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.stats.runs import Floats, Ints
from benchfleet.stats.spikes import LEAST_NOISE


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
