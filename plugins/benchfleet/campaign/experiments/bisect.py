"""A bisection of a row of commits, or of a variable's values: which to run next, and what the trials say."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

from benchfleet.campaign.experiments.readings import (
    commonest_reason,
    experiment_of,
    metric_for,
    patience,
    why_elsewhere,
    why_hung,
    why_no_logarithm,
)
from benchfleet.campaign.experiments.sameness import LearningCheck
from benchfleet.schema.outcome import Conclusion, Reading
from benchfleet.stats.sequential.bisection import LEAST_STEP, Search, Step, checked_search, search
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import GridCell, Side

# A side that gives no usable value so many times is skipped like one whose job fails.
_TRIES = 3
# After so many trials in a row that tell nothing, the fault is not with their sides.
_FRUITLESS_TRIALS = 6
# The search takes a verdict on learning as these logarithms. Unlike a time, a verdict is no stray.
_AS_TRIALS = {"identical": [0.0] * 3, "within noise": [0.0] * 3, "differs": [0.1] * 3}


def bisection_of(campaign: Campaign, readings: Sequence[Reading]) -> "Bisection":
    """Returns the state of a `bisect` campaign, of the class that its metric needs."""
    kind = LearningBisection if experiment_of(campaign).metric == "learning" else Bisection
    return kind(campaign, readings)


class Bisection:
    """The state of a `bisect` campaign, given the trials that have ended."""

    _WHY_SKIPPED = "they don't run"

    def __init__(self, campaign: Campaign, readings: Sequence[Reading]) -> None:
        self._campaign, self._experiment = campaign, experiment_of(campaign)
        placed = [(self._experiment.place(reading.position), reading) for reading in readings]
        self._was_prevented = bool(readings) and readings[-1].was_prevented
        self._hung = {place.side: why for place, r in placed[-1:] if (why := why_hung(r, readings))}
        self._trials = Counter(place.side for place, _ in placed)
        self._counted = [
            (p.side, reading) for p, reading in placed if p.round >= campaign.suite.warmup_trials
        ]
        self._metric = metric = metric_for(
            campaign, (reading for side, reading in self._counted if side == 0)
        )
        usable = [(side, reading) for side, reading in self._counted if not why_no_logarithm(reading, metric)]
        self._measured: list[tuple[int, float]] = []
        for side, reading in usable:
            # Other GPUs have other levels, so the search starts again if a pool moves it.
            latest = usable[-1][1]
            is_same_unit = metric.name != "throughput" or reading.unit == latest.unit
            if is_same_unit and not why_elsewhere(reading, latest):
                self._measured.append((side, math.log(reading.values[metric.name])))
        self._values: dict[int, list[float]] = {}
        for side, value in self._measured:
            self._values.setdefault(side, []).append(value)
        self._failures = Counter(side for side, reading in self._counted if reading.job_failed)
        self._failures.update(self._fruitless_sides())

    def next_positions(self) -> list[int]:
        """Returns the position of the next trial, or nothing once there is an answer or no budget."""
        if self._why_given_up() or self._trials.total() >= self._experiment.max_trials:
            return []
        if (side := self._search().next_commit) is None:
            return []
        if self._was_prevented:
            side = 0  # The good end shows whether the fault is the host's, or comes with that side.
        return [self._experiment.position(GridCell(self._trials[side], 0, side))]

    def conclude(self, why_ended: str) -> tuple[Conclusion, str, list[dict[str, Any]]]:
        """Returns the conclusion, its summary in words, and a row for each side, the likeliest first."""
        state, sides, cases = self._search(), self._experiment.sides, self._campaign.cases
        chances: Sequence[float | None] = state.probabilities or [None] * len(sides)
        rows: list[dict[str, Any]] = [
            {
                self._experiment.side_noun: side.name,
                "probability": chances[index],
                "trials": self._trials[index],
            }
            for index, side in enumerate(sides)
        ]
        rows.sort(key=lambda row: -(row["probability"] or 0))
        conclusion, words = self._in_words(state, why_ended)
        shared = {
            name: value for name, value in cases[0].parameters.items() if cases[-1].parameters[name] == value
        }
        name = case_name(self._campaign.suite.name, cases[0].job.name, canonical_json(shared))
        ends = f"{self._experiment.varied} from {sides[0].short_name} to {sides[-1].short_name}"
        summary = f"Bisected {ends} for {name} on {next(iter(self._campaign.hosts))}. {words}"
        if skipped := [side.short_name for index, side in enumerate(sides) if self._is_skipped(index)]:
            summary += (
                f" Skipped, as {self._WHY_SKIPPED}: {', '.join(skipped[:10])}{', …' * (len(skipped) > 10)}."
            )
        return conclusion, summary, rows

    def _search(self) -> Search:
        confidence = self._experiment.confidence_pct / 100
        return checked_search(len(self._experiment.sides), self._measured, self._failures, confidence)

    def _fruitless_sides(self) -> dict[int, int]:
        """Returns the counts of the sides that too often gave no usable value without their job failing.

        Of the trials that a host fails in a row, only the first counts against its side.
        """
        counts = Counter(
            side
            for (_, before), (side, reading) in pairwise([(0, Reading(position=0)), *self._counted])
            if why_no_logarithm(reading, self._metric) and not (reading.job_failed or before.was_prevented)
        )
        return {side: count for side, count in counts.items() if count >= patience(self._campaign, _TRIES)}

    def _why_given_up(self) -> str | None:
        most = patience(self._campaign, _FRUITLESS_TRIALS)
        readings = [reading for _, reading in self._counted if not reading.job_failed][-most:]
        reasons = [why_no_logarithm(reading, self._metric) for reading in readings]
        if len(readings) < most or not all(reasons):
            return None
        # Two sides in a row may lack the metric, so once there are values only a host's faults end it.
        if self._values and not all(reading.was_prevented for reading in readings):
            return None
        return f"its last {most} trials gave no usable value ({commonest_reason(reasons)})"

    def _is_skipped(self, side: int) -> bool:
        return side in self._failures and side not in self._values

    def _in_words(self, state: Search, why_ended: str) -> tuple[Conclusion, str]:
        steps = "; and ".join(self._step_in_words(step) for step in state.steps)
        if state.ending == "found":
            return "found", f"Found it: {steps}."
        if state.ending == "two_steps":
            return "two_steps", f"There are two steps: {steps}."
        if state.ending == "no_step":
            return (
                "no_step",
                f"There is no step: the ends are within {math.expm1(LEAST_STEP):.0%} of each other.",
            )
        last = len(self._experiment.sides) - 1
        if state.ending == "end_fails":
            end = max((0, last), key=lambda end: (end not in self._values, self._failures[end]))
            why = commonest_reason(
                why_no_logarithm(reading, self._metric) for side, reading in self._counted if side == end
            )
            return "undecided", f"Can't tell: the {'bad' if end else 'good'} end has no usable trial ({why})."
        why_ended = self._why_given_up() or why_ended
        for side, why in self._hung.items():
            why_ended = f"{_named(self._experiment.sides[side])} {why}, and only a timeout_s would skip it"
        if steps:
            return "undecided", f"Can't tell, as {why_ended}. The likeliest so far: {steps}."
        apart = ""
        if {0, last} <= self._values.keys():
            difference = math.expm1(median(self._values[last]) - median(self._values[0]))
            apart = f" No step stands out: {self._metric.name} is {difference:+.1%} at the bad end."
        return "undecided", f"Can't tell whether the ends differ, as {why_ended}.{apart}"

    def _step_in_words(self, step: Step) -> str:
        sides = self._experiment.sides
        where = _named(sides[step.last])
        if step.first < step.last:
            several = f"{step.last - step.first + 1} {self._experiment.side_noun}s"
            where = f"one of the {several} from {_named(sides[step.first])} to {where}"
        # Rounding must not make it look certain.
        chance = min(step.probability, 0.999)
        words = f"{self._move_in_words(step)} at {where}, with probability {chance:.1%}"
        if step.first == step.last and (merged := sides[step.last].merged):
            start, tips = sides[step.last - 1].short_name, [commit[:12] for commit in merged]
            inside = ", or ".join(f"from `git merge-base {start} {tip}` to {tip}" for tip in tips)
            words += f". That is a merge: to look among the commits that it brings, bisect {inside}"
        return words

    def _move_in_words(self, step: Step) -> str:
        way = "worse" if self._metric.is_worse(step.size) else "better"
        return f"{self._metric.name} moves {math.expm1(step.size):+.1%} ({way})"


class LearningBisection(Bisection):
    """A bisection of whether each side learns as the good end does, by the comparison that `ab` makes.

    A side that only rounds in another way, or draws other random numbers, is then not blamed.
    """

    _WHY_SKIPPED = "their learning can't be judged"

    def __init__(self, campaign: Campaign, readings: Sequence[Reading]) -> None:
        super().__init__(campaign, readings)
        self._readings, self._last = readings, len(self._experiment.sides) - 1
        self._values, self._failures = {}, Counter()
        for side in filter(None, self._trials):
            if (verdict := self._check(side).comparison.verdict) in _AS_TRIALS:
                self._values |= {0: _AS_TRIALS["identical"], side: _AS_TRIALS[verdict]}
            elif not self._positions_to_judge(side):
                self._failures[side] = _TRIES

    def next_positions(self) -> list[int]:
        """Returns the positions of the trials that judge the next side, or nothing at the end."""
        side = self._search().next_commit
        if side is None or self._trials.total() >= self._experiment.max_trials:
            return []
        return self._positions_to_judge(side or self._last)

    def _check(self, side: int) -> LearningCheck:
        return LearningCheck(self._campaign, self._readings, 0, side)

    def _positions_to_judge(self, side: int) -> list[int]:
        """Returns the learning runs that a side's verdict needs, or for a job that has none a timed trial."""
        if (check := self._check(side)).has_runs:
            return check.next_positions()
        # The good end's second trial shows its noise.
        for each, needed in ((0, 2), (side, 1)):
            if len(check.records(each)) < needed and self._trials[each] < patience(self._campaign, _TRIES):
                return [self._experiment.position(GridCell(self._trials[each], 0, each))]
        return []

    def _search(self) -> Search:
        return search(self._last + 1, self._values, self._failures, self._experiment.confidence_pct / 100)

    def _why_given_up(self) -> None:
        """Returns None: ends that can't be compared end the search, and any other side is skipped."""

    def _in_words(self, state: Search, why_ended: str) -> tuple[Conclusion, str]:
        if state.steps:
            conclusion, words = super()._in_words(state, why_ended)
            reason = self._check(max(state.steps, key=lambda step: step.size).last).comparison.reason
            return conclusion, f"{words} Against the good end: {reason}."
        reason = self._check(self._last).comparison.reason
        if state.ending == "no_step":
            return "no_step", f"There is no step: the bad end learns as the good one does, and {reason}."
        return "undecided", f"Can't tell whether the ends differ, as {reason if state.ending else why_ended}."

    def _move_in_words(self, step: Step) -> str:
        return "learning changes" if step.size > 0 else "learning is as it was again"


def _named(side: Side) -> str:
    return side.short_name + f" ({side.title})" * bool(side.title)
