"""A bisection of a row of commits: the commit to run next, and what the trials so far say."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from benchfleet.campaign.experiments.readings import (
    commonest_reason,
    experiment_of,
    is_fruitless,
    metric_for,
    why_elsewhere,
    why_no_logarithm,
)
from benchfleet.schema.outcome import BisectRow, Conclusion, Reading
from benchfleet.stats.sequential.bisection import LEAST_STEP, Search, Step, search
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import GridCell, Side

# A commit that runs, but gives no usable value so many times, is skipped like one that fails.
_TRIES = 3


class Bisection:
    """The state of a `bisect` campaign, given the trials that have ended."""

    def __init__(self, campaign: Campaign, readings: Sequence[Reading]) -> None:
        self._campaign, self._experiment = campaign, experiment_of(campaign)
        placed = [(self._experiment.place(reading.position), reading) for reading in readings]
        self._trials = Counter(place.side for place, _ in placed)
        self._counted = [
            (p.side, reading) for p, reading in placed if p.round >= campaign.suite.warmup_trials
        ]
        self._metric = metric = metric_for(
            campaign, (reading for side, reading in self._counted if side == 0)
        )
        usable = [(side, reading) for side, reading in self._counted if not why_no_logarithm(reading, metric)]
        self._values: dict[int, list[float]] = {}
        for side, reading in usable:
            # Other GPUs have other levels, so the search starts again if a pool moves it.
            latest = usable[-1][1]
            is_same_unit = metric.name != "throughput" or reading.unit == latest.unit
            if is_same_unit and not why_elsewhere(reading, latest):
                self._values.setdefault(side, []).append(math.log(reading.values[metric.name]))
        self._is_fruitless = is_fruitless([reading for _, reading in self._counted], metric)

    def next_positions(self) -> list[int]:
        """Returns the position of the next trial, or nothing once there is an answer or no budget."""
        if self._is_fruitless or self._trials.total() >= self._experiment.max_trials:
            return []
        commit = self._search().next_commit
        return (
            [] if commit is None else [self._experiment.position(GridCell(self._trials[commit], 0, commit))]
        )

    def conclude(self, why_ended: str) -> tuple[Conclusion, str, list[dict[str, Any]]]:
        """Returns the conclusion, its summary in words, and a row for each commit, the likeliest first."""
        state, sides, case = self._search(), self._experiment.sides, self._campaign.cases[0]
        chances: Sequence[float | None] = state.probabilities or [None] * len(sides)
        rows = [
            BisectRow(commit=side.name, probability=chances[index], trials=self._trials[index])
            for index, side in enumerate(sides)
        ]
        rows.sort(key=lambda row: -(row.probability or 0))
        conclusion, words = self._in_words(state, why_ended)
        name = case_name(case.suite.name, case.job.name, canonical_json(case.parameters))
        ends = f"{self._experiment.varied} from {sides[0].name[:12]} to {sides[-1].name[:12]}"
        summary = f"Bisected {ends} for {name} on {next(iter(self._campaign.hosts))}. {words}"
        if skipped := [side.name[:12] for index, side in enumerate(sides) if self._is_skipped(index)]:
            summary += f" Skipped, as they don't run: {', '.join(skipped[:10])}{', …' * (len(skipped) > 10)}."
        return conclusion, summary, [row.model_dump() for row in rows]

    def _search(self) -> Search:
        failures = Counter(side for side, reading in self._counted if reading.failed)
        empty = Counter(s for s, r in self._counted if not r.failed and why_no_logarithm(r, self._metric))
        failures.update({side: count for side, count in empty.items() if count >= _TRIES})
        confidence = self._experiment.confidence_pct / 100
        return search(len(self._experiment.sides), self._values, failures, confidence)

    def _is_skipped(self, commit: int) -> bool:
        failed = [reading.failed for side, reading in self._counted if side == commit]
        return bool(failed) and all(failed)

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
        if state.ending == "end_fails" or self._is_fruitless:
            end = max((0, last), key=lambda end: (end not in self._values, self._trials[end]))
            why = commonest_reason(
                why_no_logarithm(reading, self._metric) for side, reading in self._counted if side == end
            )
            return "undecided", f"Can't tell: the {'bad' if end else 'good'} end has no usable trial ({why})."
        if steps:
            return "undecided", f"Can't tell, as {why_ended}. The likeliest so far: {steps}."
        apart = ""
        if {0, last} <= self._values.keys():
            difference = math.expm1(median(self._values[last]) - median(self._values[0]))
            apart = f" No step stands out: {self._metric.name} is {difference:+.1%} at the bad end."
        return "undecided", f"Can't tell whether the ends differ, as {why_ended}.{apart}"

    def _step_in_words(self, step: Step) -> str:
        sides, way = self._experiment.sides, "worse" if self._metric.is_worse(step.size) else "better"
        where = _named(sides[step.last])
        if step.first < step.last:
            where = (
                f"one of the {step.last - step.first + 1} commits from {_named(sides[step.first])} to {where}"
            )
        # Rounding must not make it look certain.
        chance = min(step.probability, 0.999)
        move = f"{self._metric.name} moves {math.expm1(step.size):+.1%} ({way})"
        return f"{move} at {where}, with probability {chance:.1%}"


def _named(commit: Side) -> str:
    return f"{commit.name[:12]} ({commit.title})"
