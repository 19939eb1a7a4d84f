"""What `ab`, or the rerun of a night, has found: rows as `compare`'s, and the same in words."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from benchfleet.campaign.experiments.ab import CaseTest, case_tests
from benchfleet.campaign.experiments.confirm import ELSEWHERE, moved_repositories
from benchfleet.campaign.experiments.readings import commonest_reason, experiment_of
from benchfleet.results.messages import listed
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Conclusion, Reading
from benchfleet.stats.compare.outcomes import Comparison, Outcome
from benchfleet.stats.sequential.sequential_test import estimate, p_value
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case

COMPARISON_ROWS = TypeAdapter(list[Comparison])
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
    if experiment.kind == "confirm":
        baselines = [trial for trial, place in zip(trials, places, strict=True) if place.side == 0]
        conclusion, summary = _confirm_summary(campaign, conclusion, rows[0], baselines)
    else:
        summary = _ab_summary(campaign, conclusion, rows)
    return conclusion, summary, COMPARISON_ROWS.dump_python(rows, mode="json")


def _ab_summary(campaign: Campaign, conclusion: Conclusion, rows: Sequence[Comparison]) -> str:
    experiment = experiment_of(campaign)
    baseline, value = (f"{experiment.varied}={side.name}" for side in experiment.sides)
    than = f"worse than {baseline} by more than {experiment.threshold_pct:g}%"
    titles = {
        "passed": f"Passed: {value} is not {than}",
        "worse": f"Failed: {value} is {than}",
        "crashes": f"Failed: {value} crashes, and {baseline} runs",
        "undecided": f"Can't tell whether {value} is {than}",
    }
    ordered = sorted(rows, key=lambda row: (row.outcome != "worse", row.outcome != "not enough data"))
    lines = [f"{case_name(None, row.job, row.parameters)}: {row.reason}." for row in ordered]
    return listed(titles[conclusion], lines, "see the rows")


def _confirm_summary(
    campaign: Campaign, conclusion: Conclusion, row: Comparison, baselines: Sequence[Measurement]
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
) -> Comparison:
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
    return Comparison(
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
        return "worse", f"it crashes ({test.why})"
    if test.standing == "hopeless" or not test.pairs:
        return "not enough data", test.why or why_ended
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
    evidence += f"; {test.conversion}" if test.conversion else ""
    move = f"{metric.name} is {middle:{style}}{start} ({evidence})"
    if test.standing == "worse":
        return "worse", f"{move}, past the threshold of {threshold_pct:.3g}%"
    if test.standing == "passed":
        if metric.negligible and abs(middle * scale) <= metric.negligible:
            return "no clear difference", f"{move}, negligible at under {metric.negligible:g} {metric.unit}"
        is_better = all(metric.is_worse(-bound) for bound in bounds)
        return "better" if is_better else "no clear difference", f"{move}, not worse than the threshold"
    left_out = f"; {len(test.left_out)} more were left out ({commonest_reason(test.left_out)})"
    return "not enough data", f"{move}, and {why_ended}{left_out * bool(test.left_out)}"
