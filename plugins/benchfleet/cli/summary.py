"""What a campaign found, from the warehouse."""

import json
from itertools import groupby
from statistics import median
from typing import Any

import sqlalchemy as sa

from benchfleet.cli.plan import joined
from benchfleet.cli.rows import Format, print_rows, say
from benchfleet.errors import BadInput
from benchfleet.results.failures import group_findings
from benchfleet.results.filters import Filter
from benchfleet.results.messages import on_machine
from benchfleet.results.results import Results
from benchfleet.stats.comparison import Comparison
from benchfleet.stats.stability import is_unstable
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.suite.names import case_name

_MEDIANS = ("duration_s", "throughput", "accuracy", "gpu_energy_j")
_COMPARED = ("throughput", "duration_s", "gpu_energy_j")
_TRIALS = sa.text(
    "SELECT * FROM results WHERE campaign_id = :id AND COALESCE(set_aside, '') <> 'warmup' "
    "ORDER BY job, parameters, host, verdict DESC, started_at"
)
_FINDINGS = sa.text("SELECT * FROM findings WHERE campaign_id = :id ORDER BY trial_id")
_SILENT_JOBS = sa.text(
    "SELECT job, MIN(reason) AS reason FROM unmeasured WHERE campaign_id = :id AND metric = 'throughput' "
    "AND trial_id IN (SELECT trial_id FROM trusted_results WHERE campaign_id = :id) GROUP BY job ORDER BY job"
)


def print_summary(warehouse: Warehouse, campaign_id: str, format: Format) -> None:
    """Medians for each case, host and verdict, so that a suspect trial never hides in a trusted figure."""
    with warehouse.reading() as connection:
        trials = connection.execute(_TRIALS, {"id": campaign_id}).all()
        findings = connection.execute(_FINDINGS, {"id": campaign_id}).all()
        silent_jobs = connection.execute(_SILENT_JOBS, {"id": campaign_id}).all()
    rows = []
    for (job, parameters, host, verdict), same in groupby(
        trials, lambda t: (t.job, t.parameters, t.host, t.verdict)
    ):
        group = list(same)
        durations_s = [t.duration_s for t in group if t.duration_s and not t.stopped_when_measured]
        unstable = is_unstable(durations_s, warehouse.unstable_pct)
        medians = [
            None if unstable or verdict == "rejected" else _median(group, metric) for metric in _MEDIANS
        ]
        label = f"{verdict}, unstable" if unstable and verdict != "rejected" else verdict
        units = {trial.throughput_unit for trial in group if trial.throughput is not None}
        if len(units) > 1:  # A throughput in another unit is another quantity.
            medians[_MEDIANS.index("throughput")] = None
        unit = units.pop() if len(units) == 1 else None
        rows.append(
            [job, joined(json.loads(parameters)), host, label, len(group), *medians[:2], unit, *medians[2:]]
        )
    say(f"Campaign {campaign_id}, medians:")
    columns = ["job", "case", "host", "verdict", "trials", *_MEDIANS[:2], "throughput_unit", *_MEDIANS[2:]]
    if format is Format.JSON:
        columns, rows = [*columns, "campaign_id"], [[*row, campaign_id] for row in rows]
    print_rows(columns, rows, format)
    for job, reason in silent_jobs:
        say(f"{job} has no throughput. {reason}")
    for alike in group_findings(findings):
        first, jobs = alike[0], ", ".join(sorted({finding.job for finding in alike}))
        evidence = f"{first.evidence.removesuffix('.')}."  # It can end in a job's own last line.
        say(f"{len(alike)} × {first.code} ({first.verdict}) in {jobs}: {evidence} {first.remedy}")


def say_comparison(results: Results, campaign_id: str, by: str) -> None:
    try:
        selection = results.select(Filter({"campaign_id": [campaign_id]}))
        rows = selection.compare(by, usual=_COMPARED)
    except BadInput as error:  # The campaign itself went well.
        say(f"compare_by: {error}")
        return
    has_several_units = selection.trials["throughput_unit"].nunique() > 1
    for row in (row for row in rows if row.baseline is not None):
        name = case_name(None, row.job or row.suite, row.parameters) + on_machine(row.host, None)
        say(f"{name}, {row.value} against {row.baseline}: {_in_words(row, has_several_units)}.")


def _in_words(row: Comparison, with_unit: bool) -> str:
    metric = f"{row.metric} in {row.unit}" if with_unit and row.unit else row.metric
    if row.ratio:
        return f"{metric} {row.ratio:.2f} times ({row.ratio_low:.2f} to {row.ratio_high:.2f}), {row.outcome}"
    if row.difference is not None:
        return f"{metric} {row.mean:.4g} against {row.baseline_mean:.4g}, {row.outcome}"
    return f"{metric} {row.outcome} ({row.reason})"


def _median(trials: list[Any], metric: str) -> float | None:
    values = [value for trial in trials if (value := getattr(trial, metric)) is not None]
    return median(values) if values else None
