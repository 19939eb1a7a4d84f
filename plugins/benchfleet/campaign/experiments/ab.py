"""Two sides in pairs: which pair to run next, and where each case stands."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from benchfleet.campaign.experiments.readings import commonest, experiment_of, metric_for, paired
from benchfleet.schema.metrics import Metric
from benchfleet.schema.outcome import Reading
from benchfleet.stats.sequential.sequential_test import FEWEST_PAIRS, side_of
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import GridCell

Standing = Literal["open", "passed", "worse", "crashes", "hopeless"]
# A baseline that has failed so often, and never run, is broken.
_BASELINE_FAILURES = 2


@dataclass
class Contest:
    """One case's two sides."""

    metric: Metric
    threshold: float
    """A logarithm, and positive, as a difference for the worse is."""
    rounds: int
    """Warm-up rounds count."""
    pairs: list[tuple[float, float]] = field(default_factory=list)
    """The usable ones, with the baseline's value first."""
    left_out: list[str] = field(default_factory=list)
    """A reason for each of the others."""
    unit: str | None = None
    conversion: str | None = None
    """In words, where the sides' throughputs had different units."""
    standing: Standing = "open"
    why: str | None = None
    """For `crashes` and `hopeless`."""

    @property
    def has_ratios(self) -> bool:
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
    """A pair of the open case that has had the fewest, in random order. Empty once there is an answer."""
    experiment, found = experiment_of(campaign), contests(campaign, readings)
    waiting = [
        (contest.rounds, case)
        for case, contest in enumerate(found)
        if contest.standing == "open" and 2 * (contest.rounds + 1) <= experiment.max_trials
    ]
    if not waiting or any(contest.standing in ("worse", "crashes") for contest in found):
        return []
    number, case = min(waiting)
    sides = random.Random(f"{campaign.seed}/{case}/{number}").sample([0, 1], 2)
    return [experiment.position(GridCell(number, case, side)) for side in sides]


def contests(campaign: Campaign, readings: Sequence[Reading]) -> list[Contest]:
    experiment = experiment_of(campaign)
    by_case: list[dict[int, dict[int, Reading]]] = [{} for _ in experiment.case_ids]
    for reading in readings:
        place = experiment.place(reading.position)
        by_case[place.case].setdefault(place.round, {})[place.side] = reading
    return [_contest(campaign, rounds) for rounds in by_case]


def _contest(campaign: Campaign, rounds: dict[int, dict[int, Reading]]) -> Contest:
    experiment, warmups = experiment_of(campaign), campaign.suite.warmup_trials
    pairs = [(pair[0], pair[1]) for number, pair in rounds.items() if number >= warmups and len(pair) == 2]
    baselines, others = [first for first, _ in pairs], [second for _, second in pairs]
    metric = metric_for(campaign, baselines)
    sign = metric.worse_sign
    contest = Contest(metric, sign * math.log1p(sign * experiment.threshold_pct / 100), len(rounds))
    for first, second in pairs:
        if isinstance(pair := paired(first, second, metric), str):
            contest.left_out.append(pair)
        else:
            contest.pairs.append((pair.values[0], pair.values[1]))
            contest.unit, contest.conversion = pair.unit, pair.remark

    failures, other_failures = ([r.why_unusable for r in side if r.failed] for side in (baselines, others))
    baseline_runs = any(reading.values and not reading.failed for reading in baselines)
    # Where the baseline fails now and then too, a few failures are not the other side's doing.
    if baseline_runs and len(other_failures) > 3 * len(failures):
        contest.standing, contest.why = "crashes", commonest(other_failures)
    elif side := side_of(contest.differences, contest.threshold, len(experiment.case_ids)):
        contest.standing = "worse" if side == "above" else "passed"
    elif not baseline_runs and len(failures) >= _BASELINE_FAILURES:
        contest.standing, contest.why = "hopeless", f"the baseline doesn't run ({commonest(failures)})"
    elif not contest.pairs and len(pairs) >= FEWEST_PAIRS:
        contest.standing, contest.why = "hopeless", f"no pair is usable ({commonest(contest.left_out)})"
    return contest
