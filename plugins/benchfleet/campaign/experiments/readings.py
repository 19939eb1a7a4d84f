"""What an experiment takes from each trial: its values, or why it has none to use."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Finding, verdict_of
from benchfleet.schema.metrics import Metric, judged_metrics, metric_named, value_in_summary
from benchfleet.schema.outcome import JobFault, OtherFault, Reading
from benchfleet.stats.compare.throughput_units import (
    RATE_COLUMNS,
    Converted,
    NoCommonUnit,
    in_one_unit,
    why_samples_differ,
)
from benchfleet.stats.nights import is_usable
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import DEFAULT_METRICS, Experiment
from benchfleet.suite.suite import Suite

WORK_COLUMNS = {"samples_per_step": "samples", "tokens_per_step": "tokens", "flops_per_step": "FLOPs"}
_KEPT_AT_EACH_END = 150
_GUIDE_TUNING, _LARGE_PART_PCT = ("compile_s", "data_wait_pct", "steps"), 2
_TIMES_AS_LONG_IS_A_HANG, _SHORTEST_HANG_S = 10, 5
# The system's own words, which reach the reason from benchfleet, from a build or from the job.
_HOST_SIGNS = re.compile(
    r"No space left on device|Disk quota exceeded|Input/output error|Stale file handle|GPU \d+ was lost", re.I
)
_SIGNS_BEFORE_THE_JOB: dict[JobFault | OtherFault, str] = {
    "doesn't exist": r"; give a branch, a tag or a commit|manifest unknown",
    "can't be fetched": (
        r"name resolution|Could not resolve host|Name or service not known|Network is unreachable"
        r"|NewConnectionError|(Read|Connect)TimeoutError|too many 5\d\d error"
        r"|Docker could not (pull|look up)|resource \S+: (fetching|asking|`git|`\S+ --quiet pull) "
    ),
    "doesn't build": r"resource \S+: (the build failed|`)|[Dd]ockerfile parse error",
    "doesn't start": r"command can't start|executable file not found|`before` command|batch size",
}
"""What shows in the reason of a trial whose job never started. Any other such failure is the host's."""


def experiment_of(campaign: Campaign) -> Experiment:
    """Returns the experiment of a campaign that is known to be one."""
    assert campaign.experiment is not None
    return campaign.experiment


def directed_metric(suite: Suite, name: str) -> Metric:
    """Returns the metric with the suite's unit and direction. Raises BadInput if it has no direction."""
    [metric] = judged_metrics([name], suite.metrics)
    if metric.name == "learning":  # Experiments judge it by whether it differs, and any difference is worse.
        return replace(metric, better="lower")
    declared = suite.metrics.get(metric.label if metric.is_own else name)
    if declared:
        metric = replace(metric, better=metric.better or declared.better, unit=declared.unit or metric.unit)
    if metric.better is None:
        raise BadInput(f"metric: which way is better for {name}? Say so in the suite's `metrics`")
    return metric


def reading_of(experiment: Experiment, position: int, summary: Mapping[str, Any] | None) -> Reading:
    """Returns what an experiment needs of one trial, from the summary of its measurement.

    Before validation, the summary has only the host's findings.
    """
    if summary is None:
        return Reading(position=position, fault="was stopped", why_unusable="it gave no measurement")
    status, findings = summary["status"], [Finding(**finding) for finding in summary["findings"]]
    why = None
    if status != "succeeded":
        why = f"{status or 'unreadable'}: {summary['status_reason'] or 'no reason was recorded'}"
    elif not is_usable(status, verdict_of(findings)):
        worst = next(finding for finding in findings if finding.verdict == verdict_of(findings))
        why = f"{worst.code}: {worst.evidence}"
    if why and len(why := " ".join(why.split()).rstrip(".")) > 2 * _KEPT_AT_EACH_END:
        why = f"{why[:_KEPT_AT_EACH_END]} … {why[-_KEPT_AT_EACH_END:]}"  # A build's error comes last.
    names = [*_metric_names(experiment), *(_GUIDE_TUNING if experiment.tune else ())]
    values = {metric_named(name).name: value_in_summary(summary, name) for name in names}
    parts = summary.get("step_parts", ())
    large_parts = (part for part in parts if part["share_pct"] >= _LARGE_PART_PCT)
    is_timed = position >= experiment.learning_rounds * experiment.width
    return Reading(
        position=position,
        has_diverged=any(finding.code == "loss_diverged" for finding in findings),
        fault=_fault_of(summary, findings),
        started_at=summary["started_at"],
        ran_s=summary["duration_s"],
        values={name: value for name, value in values.items() if value is not None},
        unit=summary["throughput_unit"],
        rate={name: summary[name] for name in RATE_COLUMNS if summary.get(name) is not None},
        why_unusable=why,
        nodes=summary["nodes"],
        gpus=summary["gpu_uuids"],
        # A learning run's few steps need not be like the steady ones.
        work={name: summary[name] for name in WORK_COLUMNS if summary.get(name) and is_timed},
        learning=summary.get("learning_record"),
        loss_curve=summary.get("loss_curve", {}),
        available_speedups=[
            one["name"] for one in summary.get("speedups", ()) if one["state"] == "available"
        ],
        suggested_speedups=sorted({name for part in large_parts for name in part["speedups"]}),
        is_profiled=any(part["kind"] in ("operator", "precision", "elementwise") for part in parts),
        gpu_idle_pct=sum(part["share_pct"] for part in parts if part["kind"] == "gpu_idle"),
        epoch_start_s=sum(part["time_s"] for part in parts if part["kind"] == "epoch"),
    )


def _fault_of(summary: Mapping[str, Any], findings: Sequence[Finding]) -> JobFault | OtherFault | None:
    """Returns how a trial failed, which tells whose doing that was, or None if it didn't."""
    status, reason = summary["status"], summary["status_reason"] or ""
    codes = {finding.code for finding in findings if finding.verdict != "trusted"}
    if status == "succeeded":
        return "diverges" if "loss_diverged" in codes else None
    if status == "cancelled":
        return "was stopped"
    if status is None or _HOST_SIGNS.search(reason) or "stranger_on_gpu" in codes:
        return "meets a fault of its host"
    if status != "failed":
        return "hangs" if status == "timed_out" else "runs out of memory"
    if summary["started_at"]:
        return "crashes"
    shown = (fault for fault, sign in _SIGNS_BEFORE_THE_JOB.items() if re.search(sign, reason))
    return next(shown, "meets a fault of its host")


def why_hung(reading: Reading, others: Iterable[Reading]) -> str | None:
    """Returns the evidence that a trial hung until it was stopped, as one does if its job has no timeout."""
    longest_s = max((other.ran_s for other in others if other.ran_s and not other.fault), default=None)
    if reading.fault != "was stopped" or not (reading.ran_s and longest_s):
        return None
    if reading.ran_s < max(_TIMES_AS_LONG_IS_A_HANG * longest_s, _SHORTEST_HANG_S):
        return None
    return (
        f"hangs (it was stopped after {reading.ran_s:.0f} s, and no other trial took over {longest_s:.3g} s)"
    )


def patience(campaign: Campaign, trials: int) -> int:
    """Returns after how many fruitless trials to give up: so many a run, so that resuming tries again."""
    return trials * max(len(campaign.runs), 1)


def fault_in_words(failed: Sequence[Reading]) -> str:
    """Returns what to say of the side of these failed trials: their commonest fault, with a reason."""
    [(fault, _)] = Counter(reading.fault for reading in failed).most_common(1)
    return f"{fault} ({commonest_reason(r.why_unusable for r in failed if r.fault == fault)})"


def metric_for(campaign: Campaign, baseline: Iterable[Reading]) -> Metric:
    """Returns the metric that was asked for, or else the first usual one that the baseline measured."""
    names = _metric_names(experiment_of(campaign))
    given = {name for reading in baseline if not reading.fault for name in reading.values}
    return directed_metric(campaign.suite, next((name for name in names if name in given), names[-1]))


def _why_no_value(reading: Reading, metric: Metric) -> str | None:
    return reading.why_unusable or (None if metric.name in reading.values else f"no {metric.name}")


def why_no_logarithm(reading: Reading, metric: Metric) -> str | None:
    """Returns why a trial has no value above 0 for this metric, or None if it has one."""
    is_positive = reading.values.get(metric.name, 0) > 0
    return reading.why_unusable or (None if is_positive else f"no {metric.name} above 0")


def paired_values(first: Reading, second: Reading, metric: Metric) -> Converted | str:
    """Returns the two trials' values in one unit, or else why they can't be compared."""
    if why := (
        _why_no_value(first, metric)
        or _why_no_value(second, metric)
        or why_elsewhere(first, second)
        or why_samples_differ(metric.name, (first.unit, second.unit))
    ):
        return why
    if metric.name != "throughput":
        return Converted(metric.unit, [first.values[metric.name], second.values[metric.name]])
    try:
        return in_one_unit([_rate(first), _rate(second)])
    except NoCommonUnit as error:
        return str(error)


def _rate(reading: Reading) -> dict[str, Any]:
    throughput = {"throughput": reading.values["throughput"], "throughput_unit": reading.unit}
    return dict.fromkeys(RATE_COLUMNS) | reading.rate | throughput


def why_elsewhere(first: Reading, second: Reading) -> str | None:
    """Returns why two trials can't be compared, if that is because they ran on different hardware.

    Sides may ask for different numbers of GPUs or nodes, as long as one has all of the other's.
    """
    for ours, theirs in ((first.nodes, second.nodes), (first.gpus, second.gpus)):
        fewer, more = sorted((set(names.split(",")) if names else set() for names in (ours, theirs)), key=len)
        if not fewer <= more:
            return "they ran on different nodes or GPUs"
    return None


def commonest_reason(reasons: Iterable[str | None]) -> str | None:
    """Returns one reason of the commonest kind, or None if there are none.

    A reason's kind is what stands before its colon, since the evidence after it has figures.
    """
    given = list(filter(None, reasons))
    kinds = Counter(reason.partition(":")[0] for reason in given)
    return max(given, key=lambda reason: kinds[reason.partition(":")[0]], default=None)


def _metric_names(experiment: Experiment) -> Sequence[str]:
    return [experiment.metric] if experiment.metric else DEFAULT_METRICS
