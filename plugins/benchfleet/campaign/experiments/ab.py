"""An A/B experiment: the trials to run next, and what has been found.

It asks whether B does the same work, whether it learns the same, and in pairs of trials whether it is slower.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from statistics import fmean
from typing import Any, Literal

from pydantic import TypeAdapter

from benchfleet.campaign.experiments.confirm import ELSEWHERE, moved_repositories
from benchfleet.campaign.experiments.readings import (
    commonest_reason,
    experiment_of,
    fault_in_words,
    metric_for,
    paired_values,
    patience,
    why_hung,
)
from benchfleet.campaign.experiments.sameness import (
    LearningCheck,
    runs_other_code,
    work_compared,
    work_difference,
)
from benchfleet.results.messages import listed, worst_first
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.metrics import Metric
from benchfleet.schema.outcome import Conclusion, Reading
from benchfleet.stats.compare.outcomes import AbComparison, Outcome
from benchfleet.stats.sequential.sequential_test import FEWEST_PAIRS, estimate, p_value, side_of
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.experiment import GridCell

Standing = Literal["open", "passed", "worse", "crashes", "changed", "hopeless"]
# One failure can be chance, such as a port that was taken.
_FEWEST_FAILURES = 2
# A side that fails because it has changed is timed only to see whether it may be worse as well.
_PAIRS_OF_A_CHANGED_SIDE = 2


@dataclass
class CaseTest:
    """The sequential test of one case's two sides: its pairs of trials so far, and where it stands."""

    metric: Metric
    threshold: float
    """How much worse side B may be, as a positive logarithm."""
    rounds: int
    """How many pairs have run, warm-up included."""
    learning: LearningCheck
    sides: tuple[list[Reading], list[Reading]]
    """All the trials of each side, with its warm-ups and learning runs."""
    pairs: list[tuple[float, float]] = field(default_factory=list)
    """The values of the usable pairs, with the baseline's value first."""
    left_out: list[str] = field(default_factory=list)
    """A reason for each pair that is not usable."""
    unit: str | None = None
    conversion: str | None = None
    """How the throughputs were converted, if the sides had different units."""
    standing: Standing = "open"
    why: str | None = None
    """What a side does, for the standing `crashes` or `hopeless`, or what side B did in too few trials."""

    @property
    def needs_no_pairs(self) -> bool:
        """Whether its learning runs are all that it needs."""
        return self.metric.name == "learning" and self.learning.has_runs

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
    """Returns the next trials, or nothing once there is an answer or no budget.

    Learning runs come first. Then come pairs in random order, each of the open case that has had the fewest.
    """
    experiment, tests = experiment_of(campaign), case_tests(campaign, readings)
    learning_runs = [position for test in tests for position in test.learning.next_positions()]
    waiting = [
        (test.rounds, case)
        for case, test in enumerate(tests)
        if test.standing == "open"
        and not test.needs_no_pairs
        and 2 * (test.rounds + 1) <= experiment.max_trials
    ]
    if not waiting or any(test.standing in ("worse", "crashes") for test in tests):
        return learning_runs
    number, case = min(waiting)
    sides = random.Random(f"{campaign.seed}/{case}/{number}").sample([0, 1], 2)
    return [*learning_runs, *(experiment.position(GridCell(number, case, side)) for side in sides)]


def case_tests(campaign: Campaign, readings: Sequence[Reading]) -> list[CaseTest]:
    """Returns the test of each of the experiment's cases, given the trials that have ended."""
    experiment = experiment_of(campaign)
    by_case: list[dict[int, dict[int, Reading]]] = [{} for _ in experiment.case_ids]
    for reading in readings:
        place = experiment.place(reading.position)
        by_case[place.case].setdefault(place.round, {})[place.side] = reading
    return [_case_test(campaign, case, rounds) for case, rounds in enumerate(by_case)]


def _case_test(campaign: Campaign, case: int, all_rounds: dict[int, dict[int, Reading]]) -> CaseTest:
    experiment, warmups = experiment_of(campaign), campaign.suite.warmup_trials
    rounds = {number: pair for number, pair in all_rounds.items() if number >= 0}
    baseline, other = ([pair[side] for pair in all_rounds.values() if side in pair] for side in (0, 1))
    learning = LearningCheck(campaign, [*baseline, *other], case, 1)
    pairs = [(pair[0], pair[1]) for number, pair in rounds.items() if number >= warmups and len(pair) == 2]
    metric = metric_for(campaign, (first for first, _ in pairs))
    sign = metric.worse_sign
    threshold = sign * math.log1p(sign * experiment.threshold_pct / 100)
    test = CaseTest(metric, threshold, len(rounds), learning, (baseline, other))
    for first, second in pairs if metric.name != "learning" else ():
        if isinstance(pair := paired_values(first, second, metric), str):
            test.left_out.append(pair)
        else:
            test.pairs.append((pair.values[0], pair.values[1]))
            test.unit, test.conversion = pair.unit, pair.remark

    sides = [[pair[side] for pair in rounds.values() if side in pair] for side in (0, 1)]
    if metric.name == "learning":
        test.standing, test.why = _standing_of_learning(test, len(pairs))
    else:
        test.standing, test.why = _standing(campaign, test, pairs, sides)
    if test.standing == "open" and _fails_as_changed(campaign, case, test):
        test.standing = "changed"
    if _only_b_diverges(test):
        test.standing, test.why = "crashes", "diverges (its last loss was not a finite number)"
    return test


def _fails_as_changed(campaign: Campaign, case: int, test: CaseTest) -> bool:
    """Returns whether side B fails for its learning, and doesn't look worse too, so that timing can stop."""
    learning = test.learning
    return (
        learning.has_runs
        and learning.comparison.verdict == "differs"
        and not experiment_of(campaign).allows_changed
        and len(test.pairs) >= _PAIRS_OF_A_CHANGED_SIDE
        and max(test.differences) < test.threshold
        and runs_other_code(*campaign.sides_of_cases[case])
    )


def _only_b_diverges(test: CaseTest) -> bool:
    """Returns whether side B has diverged, while side A runs and never has."""
    diverged, other_diverged = (sum(reading.has_diverged for reading in side) for side in test.sides)
    # Side A gets the chance to diverge too, unless B has already done so twice.
    is_due = other_diverged >= _FEWEST_FAILURES or test.standing != "open"
    baseline_runs = any(not reading.fault for reading in test.sides[0])
    return other_diverged > 0 and not diverged and is_due and baseline_runs


def _standing_of_learning(test: CaseTest, pair_count: int) -> tuple[Standing, str | None]:
    """Returns a test's `standing` and `why` where learning is the metric, and so speed is not asked about."""
    learning = test.learning
    if learning.next_positions() or not (learning.has_runs or pair_count >= FEWEST_PAIRS):
        return "open", None
    standings: dict[str, Standing] = {"differs": "worse", "unjudged": "hopeless"}
    verdict, reason = learning.comparison.verdict, learning.comparison.reason
    return standings.get(verdict, "passed"), f"learning {'is ' * (verdict != 'differs')}{verdict} ({reason})"


def _standing(
    campaign: Campaign,
    test: CaseTest,
    pairs: Sequence[tuple[Reading, Reading]],
    sides: Sequence[Sequence[Reading]],
) -> tuple[Standing, str | None]:
    """Returns a test's `standing` and `why`. Unlike `pairs`, `sides` has warm-ups and unpaired trials too."""
    experiment, every = experiment_of(campaign), [*sides[0], *sides[1]]
    hung, other_hung = (next(filter(None, (why_hung(r, every) for r in side)), None) for side in sides)
    failures, other_failures = ([pair[side] for pair in pairs if pair[side].job_failed] for side in (0, 1))
    baseline_runs = any(reading.values and not reading.fault for reading in sides[0])
    # Where the baseline fails now and then too, a few failures are not the other side's doing.
    fails_more = baseline_runs and len(other_failures) > 3 * len(failures)
    if (baseline_runs and other_hung) or (fails_more and len(other_failures) >= _FEWEST_FAILURES):
        return "crashes", other_hung or fault_in_words(other_failures)
    once = f"in one trial it {fault_in_words(other_failures)}" if fails_more else None
    side = side_of(test.differences, test.threshold, len(experiment.case_ids))
    # A failure that was no chance gets time to show again.
    if side == "above" or (side and not (once and len(test.pairs) < 3 * FEWEST_PAIRS)):
        return "worse" if side == "above" else "passed", once
    if hung or (not baseline_runs and len(failures) >= patience(campaign, _FEWEST_FAILURES)):
        return "hopeless", f"the baseline doesn't run, as it {hung or fault_in_words(failures)}"
    most = patience(campaign, FEWEST_PAIRS)
    for name, readings in zip(("the baseline", "it"), sides, strict=True):
        missing = [reading for reading in readings if reading.fault == "doesn't exist"]
        if len(missing) >= patience(campaign, _FEWEST_FAILURES):
            return "hopeless", f"{name} {fault_in_words(missing)}"
        if len(readings) >= most and all(reading.was_prevented for reading in readings[-most:]):
            return "hopeless", f"{name} {fault_in_words(readings[-most:])}"
    if not test.pairs and len(pairs) >= most:
        return "hopeless", f"no pair is usable ({commonest_reason(test.left_out)})"
    return "open", once


COMPARISON_ROWS = TypeAdapter(list[AbComparison])
_RATIOS = ("ratio", "ratio_low", "ratio_high")
_DIFFERENCES = ("difference", "difference_low", "difference_high")
_LABELS = ("model", "framework", "mode", "precision", "batch_size", "gpu_count", "wrapper", "gpu_name")


def conclude(
    campaign: Campaign, readings: Sequence[Reading], trials: Sequence[Measurement], why_ended: str
) -> tuple[Conclusion, str, list[dict[str, Any]]]:
    """Returns the experiment's conclusion, its summary in words, and a row for each case.

    `trials` go with `readings`. `why_ended` is what to say of a case that is still open.
    """
    experiment, tests = experiment_of(campaign), case_tests(campaign, readings)
    standings = {test.standing for test in tests}
    failure = next((name for name in ("crashes", "worse") if name in standings), None)
    places = [experiment.place(reading.position) for reading in readings]
    rows = []
    for index, (test, cases) in enumerate(zip(tests, campaign.sides_of_cases, strict=True)):
        case_trials = [trial for trial, place in zip(trials, places, strict=True) if place.case == index]
        rows.append(
            _row(campaign, test, cases, case_trials, "another case failed first" if failure else why_ended)
        )
    conclusion: Conclusion = failure or ("passed" if standings == {"passed"} else "undecided")
    if not failure and any(row.outcome == "changed" for row in rows):
        # A side that is allowed to change must still be shown to be no worse.
        conclusion = conclusion if conclusion == "undecided" and experiment.allows_changed else "changed"
    if experiment.kind == "confirm":
        baselines = [trial for trial, place in zip(trials, places, strict=True) if place.side == 0]
        conclusion, summary = _confirm_summary(campaign, conclusion, rows[0], baselines)
    else:
        summary = _ab_summary(campaign, conclusion, rows, tests)
    return conclusion, summary, COMPARISON_ROWS.dump_python(rows, mode="json")


def _ab_summary(
    campaign: Campaign, conclusion: Conclusion, rows: Sequence[AbComparison], tests: Sequence[CaseTest]
) -> str:
    experiment = experiment_of(campaign)
    fault = next((test.why for test in tests if test.standing == "crashes"), None) or ""
    baseline, value = (f"{experiment.varied}={side.name}" for side in experiment.sides)
    than = f"worse than {baseline} by more than {experiment.threshold_pct:g}%"
    titles = {
        "passed": f"Passed: {value} is not {than}",
        "worse": f"Failed: {value} is {than}",
        "crashes": f"Failed: {value} {fault.partition(' (')[0]}, and {baseline} runs",
        "undecided": f"Can't tell whether {value} is {than}",
        "changed": f"Passed: {value} changes the training, as allowed, and is not {than}"
        if experiment.allows_changed
        else f"Failed: {value} doesn't train as {baseline} does",
    }
    lines = []
    for row in worst_first(rows):
        line = f"{case_name(None, row.job, row.parameters)}: {row.reason}."
        if row.metric != "learning":
            line += f"\n  Work: {row.work_in_words}.\n  Learning: {row.learning_in_words}."
        lines.append(line)
    return listed(titles[conclusion], lines, "see the rows")


def _confirm_summary(
    campaign: Campaign, conclusion: Conclusion, row: AbComparison, baselines: Sequence[Measurement]
) -> tuple[Conclusion, str]:
    """Returns the conclusion and the summary of a night's rerun: whether the code made it worse."""
    good, bad = experiment_of(campaign).sides
    rerun = (
        f"{case_name(row.suite, row.job, row.parameters)} on {row.host} looked worse in {bad.name}. "
        f"With its environment against that of {good.name}, {row.reason}."
    )
    commits = [
        f"{name} {good.pins[name]['commit'][:12]} -> {bad.pins[name]['commit'][:12]}"
        for name in moved_repositories(good, bad)
    ]
    if conclusion == "worse":
        return "confirmed", f"Confirmed, in the code: {rerun}" + (
            f" Commits: {', '.join(commits)}." * bool(commits)
        )
    ran = [trial for trial in baselines if trial.status == "succeeded"]
    unlike = [name for name, was in good.environment.items() if any(getattr(t, name) != was for t in ran)]
    if conclusion == "passed" and not unlike:
        return "not_in_code", f"Not in the code: {rerun} {ELSEWHERE}."
    caveat = f" The good night could not be rebuilt: {', '.join(unlike)} came out otherwise." * bool(unlike)
    return "undecided", f"Can't tell whether it is in the code: {rerun}{caveat}"


def _row(
    campaign: Campaign, test: CaseTest, cases: Sequence[Case], trials: Sequence[Measurement], why_ended: str
) -> AbComparison:
    experiment, figures = experiment_of(campaign), _figures(test)
    ran = [trial for trial in trials if trial.status == "succeeded"]
    seen = {name: {getattr(trial, name) for trial in ran} for name in _LABELS}
    labels: dict[str, Any] = {
        name: values.pop() if len(values) == 1 else None for name, values in seen.items()
    }
    shared = {
        name: value for name, value in cases[0].parameters.items() if cases[1].parameters[name] == value
    }
    if (p := figures.get("p_value")) is not None:
        figures["p_adjusted"] = min(1, p * len(experiment.case_ids))
    outcome, reason = _in_words(test, figures, experiment.threshold_pct, why_ended)
    learning, work = test.learning.comparison, work_difference(*test.sides)
    may_be_changed = outcome != "worse" and not (outcome == "not enough data" and experiment.allows_changed)
    if may_be_changed and (work or learning.verdict == "differs") and runs_other_code(*cases):
        outcome = "changed"
    curves = [record for side in (0, 1) for record in test.learning.records(side)[:1]]
    return AbComparison(
        suite=campaign.suite.name,
        job=cases[0].job.name,
        host=next(iter(campaign.hosts)),
        parameters=canonical_json(shared),
        by=experiment.varied,
        baseline=experiment.sides[0].name,
        value=experiment.sides[1].name,
        metric=test.metric.name,
        unit=test.unit,
        outcome=outcome,
        reason=reason,
        trials=len(test.pairs),
        baseline_trials=len(test.pairs),
        trials_left_out=2 * len(test.left_out),
        trials_unstable=0,
        also_differs=(),
        definition=test.metric,
        learning=learning.verdict,
        learning_reason=learning.reason,
        work_difference=work,
        work_compared=work_compared(*test.sides),
        curves=tuple(curve.model_copy(update={"model": None}) for curve in curves if len(curves) == 2),
        **labels,
        **figures,
    )


def _figures(test: CaseTest) -> dict[str, Any]:
    if not test.pairs:
        return {}
    baselines, values = zip(*test.pairs, strict=True)
    return _move(test) | {
        "mean": fmean(values),
        "baseline_mean": fmean(baselines),
        "p_value": p_value(test.differences, test.threshold),
        "a12": fmean((value > other) + (value == other) / 2 for value in values for other in baselines),
    }


def _move(test: CaseTest) -> dict[str, Any]:
    """Returns the pairs' median ratio with its bounds, or their median difference if a value is 0 or less."""
    if test.has_ratios:
        median = estimate([math.log(value / baseline) for baseline, value in test.pairs])
        return {
            name: None if logarithm is None else math.exp(logarithm)
            for name, logarithm in zip(_RATIOS, astuple(median), strict=True)
        }
    size = max(abs(value) for pair in test.pairs for value in pair)
    median = estimate([(value - baseline) / (size or 1) for baseline, value in test.pairs])
    # Adding 0 turns a negative zero into a plain one.
    return {
        name: None if share is None else share * size + 0
        for name, share in zip(_DIFFERENCES, astuple(median), strict=True)
    }


def _in_words(
    test: CaseTest, figures: dict[str, Any], threshold_pct: float, why_ended: str
) -> tuple[Outcome, str]:
    if test.standing == "crashes":
        return "worse", f"it {test.why}"
    if test.standing == "hopeless":
        return "not enough data", test.why or why_ended
    if test.metric.name == "learning" and test.why:
        return "worse" if test.standing == "worse" else "no clear difference", test.why
    left_out = f" ({commonest_reason(test.left_out)})"
    if not test.pairs:
        return "not enough data", why_ended + f", with no usable pair{left_out}" * bool(test.left_out)
    metric, baseline = test.metric, figures["baseline_mean"]
    if test.has_ratios:
        middle, *bounds = (figures[name] - 1 for name in _RATIOS if figures[name] is not None)
        style, scale, start = "+.1%", baseline, ""
    else:
        middle, *bounds = (figures[name] for name in _DIFFERENCES if figures[name] is not None)
        style, scale, start = "+.4g", 1, f" from {baseline:.4g}"
    interval = " to ".join(f"{bound:{style}}" for bound in bounds)
    pairs = f"{len(test.pairs)} pair{'s' * (len(test.pairs) > 1)}"
    evidence = f"{interval}, {pairs}" if bounds else pairs
    evidence = "; ".join(filter(None, (evidence, test.conversion, test.why)))
    move = f"{metric.name} is {middle:{style}}{start} ({evidence})"
    if test.standing == "worse":
        return "worse", f"{move}, past the threshold of {threshold_pct:.3g}%"
    if test.standing == "passed":
        if metric.negligible and abs(middle * scale) <= metric.negligible:
            return "no clear difference", f"{move}, negligible at under {metric.negligible:g} {metric.unit}"
        is_better = all(metric.is_worse(-bound) for bound in bounds)
        return "better" if is_better else "no clear difference", f"{move}, not worse than the threshold"
    if test.standing == "changed":
        return "changed", f"{move}, and it was timed no further"
    left_out = f"; {len(test.left_out)} more were left out{left_out}"
    return "not enough data", f"{move}, and {why_ended}{left_out * bool(test.left_out)}"
