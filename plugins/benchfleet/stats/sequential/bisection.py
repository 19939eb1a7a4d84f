"""Bayesian bisection under noise: which commit to run next, and when the trials so far name the step.

A row of commits has no step, one or two. The levels and the noise are unknown, and are integrated out. Any
trial may be an outlier that tells nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from benchfleet.stats.groups import Floats, Ints
from benchfleet.suite.experiment import DEFAULT_CONFIDENCE_PCT

_PRIOR_OF_STEPS = (0.3, 0.55, 0.15)
"""The prior probabilities of no step, one step and two."""
_NOISES = np.geomspace(0.001, 0.3, 15)
# Levels, and outliers, are taken to be spread evenly over this many units of the metric's logarithm.
_SPREAD = 0.4
_OUTLIER_SHARE = 0.03
_POINTS_PER_NOISE = 3
_NEAR_POINTS = np.arange(-2 * _POINTS_PER_NOISE, 2 * _POINTS_PER_NOISE + 1)
LEAST_STEP = math.log(1.01)
"""Ends whose logarithms are closer than this don't differ."""
# One trial can be an outlier, or have failed by chance.
_FEWEST_TRIALS = 2
_ENDS_MAY_BE_EQUAL = 0.2
# Ruling out a small second step at the full confidence would take half as many trials again.
_SECOND_STEP_IS_UNLIKELY = 0.15
_LEAST_SHARE = 0.5
"""How much of a step must show again in consecutive trials."""

SearchEnding = Literal["found", "two_steps", "no_step", "end_fails"]


@dataclass(frozen=True)
class Step:
    """A step in the metric that came with one of the commits from `first` to `last`.

    Once the search has ended, those before `last` are commits that don't run.
    """

    first: int
    last: int
    probability: float
    size: float
    """The logarithm of the level after it over the level before."""


@dataclass(frozen=True)
class Search:
    """The state of a bisection, which has either an `ending` or a `next_commit`."""

    ending: SearchEnding | None = None
    next_commit: int | None = None
    steps: list[Step] = field(default_factory=list)
    """The likeliest so far. Empty until the ends are known to differ."""
    probabilities: list[float] = field(default_factory=list)
    """For each commit, that it brought a step. Empty until both ends have been measured."""


def checked_search(
    count: int,
    measured: Sequence[tuple[int, float]],
    failures: Mapping[int, int],
    confidence: float = DEFAULT_CONFIDENCE_PCT / 100,
) -> Search:
    """Returns the state of a `search` that ends only once each step shows again: before, after and before.

    `measured` has each trial's commit and logarithm, in the order that they ran. Trials that lie far apart
    can differ because the host has drifted, but no one drift can fake both moves of three in a row.
    """
    values: dict[int, list[float]] = {}
    for commit, value in measured:
        values.setdefault(commit, []).append(value)
    state = search(count, values, failures, confidence)
    if state.ending not in ("found", "two_steps"):
        return state
    order = tuple(commit for step in state.steps for commit in (step.first - 1, step.last, step.first - 1))
    commits, logs = zip(*measured[-len(order) :], strict=True)
    if commits == order and all(
        (logs[3 * number + 1] - logs[3 * number + place]) / step.size > _LEAST_SHARE
        for number, step in enumerate(state.steps)
        for place in (0, 2)
    ):
        return state
    done = max(n for n in range(len(order)) if commits[len(commits) - n :] == order[:n])
    return replace(state, ending=None, next_commit=order[done])


def search(
    count: int,
    values: Mapping[int, Sequence[float]],
    failures: Mapping[int, int],
    confidence: float = DEFAULT_CONFIDENCE_PCT / 100,
) -> Search:
    """Returns what the trials so far say about a row of `count` commits, of which 0 is the good end.

    `values` has the logarithms of each commit's figures, and `failures` counts its failed trials.
    """
    values = {commit: measured for commit, measured in values.items() if measured}
    broken = {commit: failed for commit, failed in failures.items() if failed and commit not in values}
    ends = (0, count - 1)
    if any(broken.get(end, 0) >= _FEWEST_TRIALS for end in ends):
        return Search("end_fails")
    next_end = min(ends, key=lambda end: len(values.get(end, ())))
    if len(values.get(next_end, ())) < _FEWEST_TRIALS:
        return Search(next_commit=next_end)

    posterior = _step_posterior(values)
    widths = np.diff(posterior.tested)
    probabilities = [0.0, *np.repeat(posterior.in_gap / widths, widths).tolist()]
    if posterior.none > _ENDS_MAY_BE_EQUAL:
        if _chance_that_ends_agree(posterior, values) >= confidence:
            return Search("no_step", probabilities=probabilities)
        return Search(next_commit=next_end, probabilities=probabilities)

    steps = _likeliest_steps(posterior)
    is_narrowed = all(commit in broken for step in steps for commit in range(step.first, step.last))
    is_counted = posterior.two.sum() <= _SECOND_STEP_IS_UNLIKELY or posterior.two.sum() >= confidence
    if not (is_narrowed and is_counted and min(step.probability for step in steps) >= confidence):
        runnable = [commit for commit in range(count) if commit not in broken]
        return Search(None, runnable[int(posterior.level_variances(runnable).argmax())], steps, probabilities)
    for commit in (commit for step in steps for commit in range(step.first - 1, step.last + 1)):
        if (broken.get(commit) or len(values[commit])) < _FEWEST_TRIALS:
            return Search(None, commit, steps, probabilities)
    return Search("found" if len(steps) == 1 else "two_steps", None, steps, probabilities)


@dataclass(frozen=True)
class _Posterior:
    """The probability of each place for the steps, given the trials.

    The places are gaps between tested commits. Gap `g` has the commits after `tested[g]`, up to and including
    `tested[g + 1]`.
    """

    tested: list[int]
    none: float
    """The chance that there is no step."""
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

    def level_variances(self, commits: Sequence[int]) -> Floats:
        """Returns the posterior variance of each commit's level. A trial tells most where it is largest."""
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
        """Returns the chance that two levels lie within `limit`, given their trials' `difference`."""
        errors = _NOISES * math.sqrt(2 * sum(1 / count for count in counts))
        within = [
            (math.erf((limit - difference) / e) + math.erf((limit + difference) / e)) / 2 for e in errors
        ]
        return float(self.noises @ within)


def _step_posterior(values: Mapping[int, Sequence[float]]) -> _Posterior:
    """Returns the posterior, given the logarithms that were measured at each commit, both ends included."""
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
    return _Posterior(
        tested,
        float(none.sum() / total),
        one.sum(0) / total,
        two.sum(0) / total,
        np.tensordot(noises / total, levels, 1),
        noises / total,
    )


def _fit_stretches(trials: Floats, starts: Ints, stops: Ints, noise: float) -> tuple[Floats, Floats]:
    """Returns, for each stretch of the trials, the log likelihood that it has one level, and that level."""
    spacing = noise / _POINTS_PER_NOISE
    # Levels that are far from every trial add nothing to the integral.
    points = spacing * np.unique(np.round(trials / spacing)[:, None] + _NEAR_POINTS)
    density = _exp(-0.5 * ((trials[:, None] - points) / noise) ** 2) / (noise * math.sqrt(2 * math.pi))
    running = np.zeros((len(trials) + 1, len(points)))
    np.log((1 - _OUTLIER_SHARE) * density + _OUTLIER_SHARE / _SPREAD).cumsum(0, out=running[1:])
    logs = running[stops] - running[starts]
    highest = logs.max(1)
    weights = _exp(logs - highest[:, None])
    totals = weights.sum(1)
    return highest + np.log(totals * spacing / _SPREAD), weights @ points / totals


def _exp(logs: Floats) -> Floats:
    """Returns the exponentials, with a floor: what would underflow is slow to work out, and adds nothing."""
    return np.exp(np.maximum(logs, -50))


def _chance_that_ends_agree(posterior: _Posterior, values: Mapping[int, Sequence[float]]) -> float:
    good, bad = (len(values[posterior.tested[end]]) for end in (0, -1))
    return posterior.chance_within(posterior.levels[-2, -1] - posterior.levels[0, 1], LEAST_STEP, (good, bad))


def _likeliest_steps(posterior: _Posterior) -> list[Step]:
    if posterior.two.sum() > posterior.one.sum():
        gaps = [int(gap) for gap in np.unravel_index(posterior.two.argmax(), posterior.two.shape)]
    else:
        gaps = [int(posterior.in_gap.argmax())]
    edges = [0, *(gap + 1 for gap in gaps), len(posterior.tested)]
    sizes = np.diff(posterior.levels[edges[:-1], edges[1:]])
    return [
        Step(posterior.tested[gap] + 1, posterior.tested[gap + 1], float(posterior.in_gap[gap]), float(size))
        for gap, size in zip(gaps, sizes, strict=True)
    ]
