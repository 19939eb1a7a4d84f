"""How likely it is that a row of commits has no step, one or two, and where, given noisy trials of a few.

The levels and the noise are unknown, and are integrated out. Any trial may be a stray that tells nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchfleet.stats.runs import Floats, Ints

_PRIOR_OF_STEPS = (0.3, 0.55, 0.15)
"""Of none, one and two."""
_NOISES = np.geomspace(0.001, 0.3, 15)
# Levels, and strays, are taken to be spread evenly over this many units of the metric's logarithm.
_SPREAD = 0.4
_STRAY_SHARE = 0.03
_POINTS_PER_NOISE = 3
_NEAR_POINTS = np.arange(-2 * _POINTS_PER_NOISE, 2 * _POINTS_PER_NOISE + 1)


@dataclass(frozen=True)
class Posterior:
    """Gap `g` has the commits after `tested[g]`, up to and with `tested[g + 1]`."""

    tested: list[int]
    none: float
    one: Floats
    """The chance that the only step is in each gap."""
    two: Floats
    """The same for each first and second gap."""
    levels: Floats
    """`levels[i, j]` is the level of `tested[i:j]`, if no step lies among them."""
    noises: Floats
    """The chance of each of the sizes of noise."""

    @property
    def in_gap(self) -> Floats:
        """The chance of a step in each gap."""
        chances: Floats = self.one + self.two.sum(0) + self.two.sum(1)
        return chances

    def doubt(self, commits: Sequence[int]) -> Floats:
        """How much the hypotheses disagree about each commit's level, and so what its next trial tells."""
        count = len(self.tested)
        first, second, place = np.ogrid[1:count, 1:count, :count]
        levels = self.levels - self.levels[0, count]
        with_one = np.where(place < first, levels[0, first], levels[first, count])[:, 0]
        later = np.where(place < second, levels[first, second], levels[second, count])
        with_two = np.where(place < first, levels[0, first], later)
        mean, square = (
            np.interp(
                commits, self.tested, self.one @ with_one**power + np.tensordot(self.two, with_two**power)
            )
            for power in (1, 2)
        )
        variance: Floats = square - mean**2
        return variance

    def chance_within(self, difference: float, limit: float, counts: tuple[int, int]) -> float:
        """That two levels lie within `limit`, if so many trials of each put them `difference` apart."""
        errors = _NOISES * math.sqrt(2 * sum(1 / count for count in counts))
        within = [
            (math.erf((limit - difference) / e) + math.erf((limit + difference) / e)) / 2 for e in errors
        ]
        return float(self.noises @ within)


def step_posterior(values: Mapping[int, Sequence[float]]) -> Posterior:
    """`values` has the logarithms that were measured at each commit's index, both ends included."""
    tested = sorted(values)
    count, widths = len(tested), np.diff(tested) / (tested[-1] - tested[0])
    trials = np.concatenate([values[commit] for commit in tested])
    edges = np.cumsum([0, *(len(values[commit]) for commit in tested)])
    starts, stops = np.triu_indices(count + 1, 1)
    shape = len(_NOISES), count + 1, count + 1
    evidence, levels = np.full(shape, -np.inf), np.zeros(shape)
    for index, noise in enumerate(_NOISES):
        fit = _fit_stretches(trials, edges[starts], edges[stops], noise)
        evidence[index, starts, stops], levels[index, starts, stops] = fit

    before, after = evidence[:, 0, 1:count], evidence[:, 1:count, count]
    # Two steps in one gap look like one until the gap is split.
    of_one = _PRIOR_OF_STEPS[1] * widths + _PRIOR_OF_STEPS[2] * widths**2
    of_two = 2 * _PRIOR_OF_STEPS[2] * np.outer(widths, widths)
    logs = (
        evidence[:, 0, count] + math.log(_PRIOR_OF_STEPS[0]),
        before + after + np.log(of_one),
        before[:, :, None] + evidence[:, 1:count, 1:count] + after[:, None, :] + np.log(of_two),
    )
    highest = max(part.max() for part in logs)
    none, one, two = (np.exp(part - highest) for part in logs)
    noises = none + one.sum(1) + two.sum((1, 2))
    total = noises.sum()
    return Posterior(
        tested,
        float(none.sum() / total),
        one.sum(0) / total,
        two.sum(0) / total,
        np.tensordot(noises / total, levels, 1),
        noises / total,
    )


def _fit_stretches(trials: Floats, starts: Ints, stops: Ints, noise: float) -> tuple[Floats, Floats]:
    """For each stretch of the trials: the log likelihood that it has one level, and that level's mean."""
    spacing = noise / _POINTS_PER_NOISE
    # Levels that are far from every trial add nothing to the integral.
    points = spacing * np.unique(np.round(trials / spacing)[:, None] + _NEAR_POINTS)
    density = _exp(-0.5 * ((trials[:, None] - points) / noise) ** 2) / (noise * math.sqrt(2 * math.pi))
    running = np.zeros((len(trials) + 1, len(points)))
    np.log((1 - _STRAY_SHARE) * density + _STRAY_SHARE / _SPREAD).cumsum(0, out=running[1:])
    logs = running[stops] - running[starts]
    highest = logs.max(1)
    weights = _exp(logs - highest[:, None])
    totals = weights.sum(1)
    return highest + np.log(totals * spacing / _SPREAD), weights @ points / totals


def _exp(logs: Floats) -> Floats:
    """What would underflow is slow to work out, and adds nothing."""
    return np.exp(np.maximum(logs, -50))
