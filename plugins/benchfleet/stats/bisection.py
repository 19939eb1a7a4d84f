"""Bisecting under noise: which commit to run next, and when the trials so far name the step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from benchfleet.stats.levels import Posterior, step_posterior
from benchfleet.suite.experiment import DEFAULT_CONFIDENCE_PCT

LEAST_STEP = math.log(1.01)
"""Ends that are closer than this don't differ."""
# One trial can be a stray, or have failed by chance.
_FEWEST_TRIALS = 2
_ENDS_MAY_BE_EQUAL = 0.2
# Ruling out a small second step at the full confidence would take half as many trials again.
_SECOND_STEP_IS_UNLIKELY = 0.15

Ending = Literal["found", "two_steps", "no_step", "end_fails"]


@dataclass(frozen=True)
class Step:
    """It came with one of the commits from `first` to `last`. All but the last of them fail."""

    first: int
    last: int
    probability: float
    size: float
    """The logarithm of the level after it over the level before."""


@dataclass(frozen=True)
class Search:
    """It has either an `ending` or a `next_commit`."""

    ending: Ending | None = None
    next_commit: int | None = None
    steps: list[Step] = field(default_factory=list)
    """The likeliest so far. Empty until the ends are known to differ."""
    probabilities: list[float] = field(default_factory=list)
    """For each commit, that it brought a step. Empty until both ends have been measured."""


def search(
    count: int,
    values: Mapping[int, Sequence[float]],
    failures: Mapping[int, int],
    confidence: float = DEFAULT_CONFIDENCE_PCT / 100,
) -> Search:
    """Commit 0 is the good end. `values` are logarithms, and `failures` count each commit's failed trials."""
    values = {commit: measured for commit, measured in values.items() if measured}
    broken = {commit: failed for commit, failed in failures.items() if failed and commit not in values}
    ends = (0, count - 1)
    if any(broken.get(end, 0) >= _FEWEST_TRIALS for end in ends):
        return Search("end_fails")
    next_end = min(ends, key=lambda end: len(values.get(end, ())))
    if len(values.get(next_end, ())) < _FEWEST_TRIALS:
        return Search(next_commit=next_end)

    known = step_posterior(values)
    widths = np.diff(known.tested)
    probabilities = [0.0, *np.repeat(known.in_gap / widths, widths).tolist()]
    if known.none > _ENDS_MAY_BE_EQUAL:
        if _chance_that_ends_agree(known, values) >= confidence:
            return Search("no_step", probabilities=probabilities)
        return Search(next_commit=next_end, probabilities=probabilities)

    steps = _likeliest_steps(known)
    is_narrowed = all(commit in broken for step in steps for commit in range(step.first, step.last))
    is_counted = known.two.sum() <= _SECOND_STEP_IS_UNLIKELY or known.two.sum() >= confidence
    if not (is_narrowed and is_counted and min(step.probability for step in steps) >= confidence):
        runnable = [commit for commit in range(count) if commit not in broken]
        return Search(None, runnable[int(known.doubt(runnable).argmax())], steps, probabilities)
    for commit in (commit for step in steps for commit in range(step.first - 1, step.last + 1)):
        if (broken.get(commit) or len(values[commit])) < _FEWEST_TRIALS:
            return Search(None, commit, steps, probabilities)
    return Search("found" if len(steps) == 1 else "two_steps", None, steps, probabilities)


def _chance_that_ends_agree(known: Posterior, values: Mapping[int, Sequence[float]]) -> float:
    good, bad = (len(values[known.tested[end]]) for end in (0, -1))
    return known.chance_within(known.levels[-2, -1] - known.levels[0, 1], LEAST_STEP, (good, bad))


def _likeliest_steps(known: Posterior) -> list[Step]:
    if known.two.sum() > known.one.sum():
        gaps = [int(gap) for gap in np.unravel_index(known.two.argmax(), known.two.shape)]
    else:
        gaps = [int(known.in_gap.argmax())]
    edges = [0, *(gap + 1 for gap in gaps), len(known.tested)]
    sizes = np.diff(known.levels[edges[:-1], edges[1:]])
    return [
        Step(known.tested[gap] + 1, known.tested[gap + 1], float(known.in_gap[gap]), float(size))
        for gap, size in zip(gaps, sizes, strict=True)
    ]
