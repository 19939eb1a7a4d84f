"""An A/B experiment, which runs two sides in pairs: the pair to run next, and where each case stands."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from benchfleet.campaign.experiments.readings import (
    commonest_reason,
    experiment_of,
    metric_for,
    paired_values,
)
from benchfleet.schema.metrics import Metric
from benchfleet.schema.outcome import Reading
from benchfleet.stats.sequential.sequential_test import FEWEST_PAIRS, side_of
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import GridCell

Standing = Literal["open", "passed", "worse", "crashes", "hopeless"]
# A baseline that has failed so often, and never run, is broken.
_BASELINE_FAILURES = 2


@dataclass
class CaseTest:
    """The sequential test of one case's two sides: its pairs of trials so far, and where it stands."""

    metric: Metric
    threshold: float
    """How much worse side B may be, as a positive logarithm."""
    rounds: int
    """How many pairs have run, warm-up included."""
    pairs: list[tuple[float, float]] = field(default_factory=list)
    """The values of the usable pairs, with the baseline's value first."""
    left_out: list[str] = field(default_factory=list)
    """A reason for each pair that is not usable."""
    unit: str | None = None
    conversion: str | None = None
    """How the throughputs were converted, if the sides had different units."""
    standing: Standing = "open"
    why: str | None = None
    """The reason for the standing `crashes` or `hopeless`."""

    @property
    def has_ratios(self) -> bool:
        """Whether every value is above 0, so that the pairs can be compared by their ratios."""
        return all(min(pair) > 0 for pair in self.pairs)

    @property
    def differences(self) -> list[float]:
        """How much worse each pair is, on the scale of `threshold`."""
        if self.has_ratios and not self.metric.negligible:
            return [self.metric.worse_sign * math.log(value / baseline) for baseline, value in self.pairs]
        return [self.threshold + self._excess(*pair) for pair in self.pairs]

    def _excess(self, baseline: float, value: float) -> float:
        """Returns how far a pair is past what is allowed, as a share of its larger value.

        For two close positive values, that is about their logarithms' distance from the threshold.
        """
        sign, negligible = self.metric.worse_sign, self.metric.negligible
        allowed = max(abs(baseline * math.expm1(sign * self.threshold)), negligible)
        size = max(abs(baseline), abs(value), negligible)
        # Zero against zero leaves no room for a percentage, and is plainly no worse.
        return (sign * (value - baseline) - allowed) / size if size else -1


def next_positions(campaign: Campaign, readings: Sequence[Reading]) -> list[int]:
    """Returns the next pair in random order, or nothing once there is an answer or no budget.

    The pair is of the open case that has had the fewest.
    """
    experiment, tests = experiment_of(campaign), case_tests(campaign, readings)
    waiting = [
        (test.rounds, case)
        for case, test in enumerate(tests)
        if test.standing == "open" and 2 * (test.rounds + 1) <= experiment.max_trials
    ]
    if not waiting or any(test.standing in ("worse", "crashes") for test in tests):
        return []
    number, case = min(waiting)
    sides = random.Random(f"{campaign.seed}/{case}/{number}").sample([0, 1], 2)
    return [experiment.position(GridCell(number, case, side)) for side in sides]


def case_tests(campaign: Campaign, readings: Sequence[Reading]) -> list[CaseTest]:
    """Returns the test of each of the experiment's cases, given the trials that have ended."""
    experiment = experiment_of(campaign)
    by_case: list[dict[int, dict[int, Reading]]] = [{} for _ in experiment.case_ids]
    for reading in readings:
        place = experiment.place(reading.position)
        by_case[place.case].setdefault(place.round, {})[place.side] = reading
    return [_case_test(campaign, rounds) for rounds in by_case]


def _case_test(campaign: Campaign, rounds: dict[int, dict[int, Reading]]) -> CaseTest:
    experiment, warmups = experiment_of(campaign), campaign.suite.warmup_trials
    pairs = [(pair[0], pair[1]) for number, pair in rounds.items() if number >= warmups and len(pair) == 2]
    baselines, others = [first for first, _ in pairs], [second for _, second in pairs]
    metric = metric_for(campaign, baselines)
    sign = metric.worse_sign
    test = CaseTest(metric, sign * math.log1p(sign * experiment.threshold_pct / 100), len(rounds))
    for first, second in pairs:
        if isinstance(pair := paired_values(first, second, metric), str):
            test.left_out.append(pair)
        else:
            test.pairs.append((pair.values[0], pair.values[1]))
            test.unit, test.conversion = pair.unit, pair.remark

    failures, other_failures = ([r.why_unusable for r in side if r.failed] for side in (baselines, others))
    baseline_runs = any(reading.values and not reading.failed for reading in baselines)
    # Where the baseline fails now and then too, a few failures are not the other side's doing.
    if baseline_runs and len(other_failures) > 3 * len(failures):
        test.standing, test.why = "crashes", commonest_reason(other_failures)
    elif side := side_of(test.differences, test.threshold, len(experiment.case_ids)):
        test.standing = "worse" if side == "above" else "passed"
    elif not baseline_runs and len(failures) >= _BASELINE_FAILURES:
        test.standing, test.why = "hopeless", f"the baseline doesn't run ({commonest_reason(failures)})"
    elif not test.pairs and len(pairs) >= FEWEST_PAIRS:
        test.standing, test.why = "hopeless", f"no pair is usable ({commonest_reason(test.left_out)})"
    return test
