"""Answers as rows, which the commands print and `Results` returns as DataFrames."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.causes import group_findings
from benchfleet.results.filters import Filter
from benchfleet.results.reading import read_results
from benchfleet.results.timelines import QUANTITIES, Lines
from benchfleet.schema.metrics import METRICS
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.stats.trials import NIGHT_COLUMNS, plain_value, summarise_nights, with_nights
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.rows import ChangeRow, SickHostRow
from benchfleet.suite.placeholders import as_text

_COMPARISON_COLUMNS = (
    *("job", "metric", "value", "baseline", "outcome", "ratio", "ratio_low", "ratio_high"),
    *("difference", "difference_low", "difference_high", "p_value", "p_adjusted", "a12"),
    *("mean", "baseline_mean", "unit", "trials", "baseline_trials", "trials_left_out", "trials_unstable"),
    *("by", "suite", "parameters", "model", "framework", "mode", "precision", "batch_size", "gpu_count"),
    *("wrapper", "host", "gpu_name", "also_differs", "reason"),
)
"""The answer, then its evidence, then what was compared."""


class Rows(NamedTuple):
    """The names of some columns, and each row's values in that order."""

    columns: Sequence[str]
    values: Sequence[Sequence[Any]]

    def frame(self) -> pd.DataFrame:
        """Returns the rows as a DataFrame."""
        return pd.DataFrame(list(self.values), columns=list(self.columns))


def comparisons(compared: Sequence[Comparison], *more_columns: str) -> Rows:
    """Returns the rows of `compare`, or with more columns those of `ab`."""
    rows = (vars(row) | {"also_differs": "; ".join(row.also_differs) or None} for row in compared)
    columns = (*_COMPARISON_COLUMNS, *more_columns)
    return Rows(columns, [[row[name] for name in columns] for row in rows])


def changes(steps: Sequence[Change]) -> Rows:
    """Returns the rows of `changes`."""
    return Rows(list(ChangeRow.model_fields), [list(vars(ChangeRow.of(row)).values()) for row in steps])


def sick_hosts(sick: Sequence[SickHost]) -> Rows:
    """Returns the rows of `sick-hosts`."""
    return Rows(list(SickHostRow.model_fields), [list(vars(SickHostRow.of(row)).values()) for row in sick])


def readings(lines_by_trial: Iterable[tuple[str, Lines]]) -> pd.DataFrame:
    """Returns the trials' readings with a row for each trial, device and time."""
    keys = ["trial_id", "device", "t_s"]
    parts = [
        pd.DataFrame({"trial_id": trial_id, "device": device, "t_s": line.t_s, quantity: line.values})
        for trial_id, lines in lines_by_trial
        for (quantity, device), line in lines.items()
    ]
    merged = pd.concat(parts).groupby(keys, as_index=False).first() if parts else pd.DataFrame()
    return merged.reindex(columns=[*keys, *QUANTITIES])


_MEDIANS = (
    *("duration_s", "throughput", "accuracy", "gpu_energy_j"),
    *("step_time_p50_s", "gpu_energy_per_step_j"),
)
_COLUMNS = (
    *("job", "case", "host", "verdict", "trials"),
    *(*_MEDIANS[:2], "throughput_unit", *_MEDIANS[2:], "campaign_id"),
)
_FINDINGS = sa.text("SELECT * FROM findings WHERE campaign_id = :id ORDER BY trial_id")
_JOBS_WITHOUT_THROUGHPUT = sa.text(
    "SELECT job, MIN(reason) AS reason FROM unmeasured WHERE campaign_id = :id AND metric = 'throughput' "
    "AND trial_id IN (SELECT trial_id FROM trusted_results WHERE campaign_id = :id) GROUP BY job ORDER BY job"
)


def campaign_medians(warehouse: Warehouse, campaign_id: str) -> Rows:
    """Returns the medians of each case, host and verdict, without the warm-up.

    The trusted trials' are those of the view `case_summary`. Suspect trials have a row of their own, so that
    they never hide in a trusted figure, and rejected ones have no figures.
    """
    columns = list(dict.fromkeys((*NIGHT_COLUMNS, *_MEDIANS, "parameters", "set_aside")))
    stored = read_results(warehouse, Filter({"campaign_id": [campaign_id]}), columns, set_aside_too=True)
    rows = []
    for verdict in ("trusted", "suspect", "rejected"):
        trials = stored[(stored["verdict"] == verdict) & (stored["set_aside"] != "warmup")]
        if trials.empty:
            continue
        trials = with_nights(trials.replace({"verdict": {"suspect": "trusted"}}), warehouse.unstable_pct)
        for night in summarise_nights(trials, [METRICS[name] for name in _MEDIANS]).to_dict("records"):
            trial = trials.iloc[night["row"]]
            parameters = json.loads(trial["parameters"])
            medians = {name: plain_value(night[f"{name} median"]) for name in _MEDIANS}
            row = medians | {
                "job": trial["job"],
                "case": " ".join(f"{name}={as_text(value)}" for name, value in parameters.items()),
                "host": plain_value(trial["host"]),
                "verdict": f"{verdict}, unstable" if night["unstable"] else verdict,
                "trials": night["trials"],
                "throughput_unit": medians["throughput"] and plain_value(night["throughput_unit"]),
                "campaign_id": campaign_id,
            }
            rows.append([row[name] for name in _COLUMNS])
    return Rows(_COLUMNS, sorted(rows, key=lambda row: (row[0], row[1], row[2] or "")))


def campaign_remarks(warehouse: Warehouse, campaign_id: str) -> list[str]:
    """Returns a sentence for each job that has no throughput, and one for each distinct finding."""
    with warehouse.reading() as connection:
        findings = connection.execute(_FINDINGS, {"id": campaign_id}).all()
        jobs_without = connection.execute(_JOBS_WITHOUT_THROUGHPUT, {"id": campaign_id}).all()
    remarks = [f"{job} has no throughput. {reason}" for job, reason in jobs_without]
    for alike in group_findings(findings):
        first, jobs = alike[0], ", ".join(sorted({finding.job for finding in alike}))
        evidence = f"{first.evidence.removesuffix('.')}."  # It can end in a job's own last line.
        remarks.append(f"{len(alike)} × {first.code} ({first.verdict}) in {jobs}: {evidence} {first.remedy}")
    return remarks
