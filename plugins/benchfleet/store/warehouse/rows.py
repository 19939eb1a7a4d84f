"""The rows that are worked out from many trials: of `case_summary`, `changes` and `sick_hosts`."""

import json
import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from operator import attrgetter, itemgetter
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from benchfleet.stats.nights import is_usable, night_numbers, node_set
from benchfleet.stats.stability import is_unstable
from benchfleet.suite.case import case_id

if TYPE_CHECKING:
    from benchfleet.stats.history.changes import Change
    from benchfleet.stats.history.sick_hosts import SickHost


# MERGED case_statistics:
# A row of `case_summary`: one night of one case on one host.


class CaseStatistics(BaseModel, use_attribute_docstrings=True):
    campaign_id: str
    case_id: str
    host: str | None
    source: str
    suite: str | None
    job: str
    parameters: str
    model: str | None
    framework: str | None
    mode: str | None
    precision: str | None
    batch_size: int | None
    wrapper: str | None
    gpu_count: int | None
    gpu_name: str | None
    throughput_unit: str | None
    started_at: datetime | None
    """Of the first trial."""
    trials: int
    """All of them. The statistics are of the trusted ones."""
    trusted_trials: int
    """Those with the verdict `trusted`."""
    suspect_trials: int
    """Those with the verdict `suspect`."""
    unstable: bool
    """The durations drift or split into groups (on a pool, on every node), so there are no means."""
    duration_min_s: float | None
    """The fastest."""
    duration_max_s: float | None
    """The slowest."""
    duration_mean_s: float | None
    """The mean."""
    duration_median_s: float | None
    """The median."""
    duration_stdev_s: float | None
    """The sample standard deviation."""
    throughput_mean: float | None
    """The mean. NULL if the trials' units differ."""
    throughput_median: float | None
    """The median."""
    gpu_energy_mean_j: float | None
    """The mean."""
    gpu_energy_median_j: float | None
    """The median."""
    cpu_energy_mean_j: float | None
    """The mean."""
    dram_energy_mean_j: float | None
    """The mean."""
    cost_mean_usd: float | None
    """The mean."""
    plain_case_id: str
    """The same case without a wrapper."""
    history_id: str
    tuning: str | None
    night: int
    """0, but where an imported campaign holds several nights: then the days since it began."""
    node_count: int | None
    any_size_case_id: str
    """The same for cases that differ only in their `size_variables`. For an import, that is `gpu_count`."""

    @classmethod
    def of(cls, trials: Sequence[Any], night: int, unstable_pct: float) -> Self:
        """`trials` are rows of `results`, in time order."""
        trusted = [trial for trial in trials if is_usable(trial.status, trial.verdict)]
        durations_s = [trial.duration_s for trial in trusted if trial.duration_s is not None]
        steady = _on_stable_nodes(trusted, unstable_pct)
        units = {trial.throughput_unit for trial in trusted if trial.throughput is not None}

        def centre(metric: str, of: Any) -> float | None:
            values = [value for trial in steady if (value := getattr(trial, metric)) is not None]
            is_mixed = metric == "throughput" and len(units) > 1
            return of(values) if values and not is_mixed else None

        case = trials[0]
        parameters = json.loads(case.parameters)
        plain = case_id(case.suite, case.job, parameters | {"wrapper": "none"})
        sizes = json.loads(case.size_variables or '["gpu_count"]')
        unsized = {name: value for name, value in parameters.items() if name not in sizes}
        return cls(
            node_count=case.node_count,
            any_size_case_id=case_id(case.suite, case.job, unsized),
            plain_case_id=plain if "wrapper" in parameters else case.case_id,
            **{name: _first_known(trusted or trials, name) for name in CASE_COLUMNS},
            history_id=case.history_id,
            tuning=case.tuning,
            night=night,
            trials=len(trials),
            trusted_trials=len(trusted),
            suspect_trials=sum(trial.verdict == "suspect" for trial in trials),
            unstable=bool(trusted) and not steady,
            duration_min_s=min(durations_s, default=None),
            duration_max_s=max(durations_s, default=None),
            duration_mean_s=centre("duration_s", fmean),
            duration_median_s=centre("duration_s", median),
            duration_stdev_s=_stdev(durations_s) if len(durations_s) > 1 else None,
            throughput_mean=centre("throughput", fmean),
            throughput_median=centre("throughput", median),
            gpu_energy_mean_j=centre("gpu_energy_j", fmean),
            gpu_energy_median_j=centre("gpu_energy_j", median),
            cpu_energy_mean_j=centre("cpu_energy_j", fmean),
            dram_energy_mean_j=centre("dram_energy_j", fmean),
            cost_mean_usd=centre("cost_usd", fmean),
        )


CASE_COLUMNS = tuple(CaseStatistics.model_fields)[: tuple(CaseStatistics.model_fields).index("trials")]
"""Those that come straight from `results`."""
SUMMARISED_COLUMNS = (
    "history_id",
    "tuning",
    "node_count",
    "size_variables",
    "status",
    "verdict",
    "nodes",
    "duration_s",
    "throughput",
    "gpu_energy_j",
    "cpu_energy_j",
    "dram_energy_j",
    "cost_usd",
)


def summaries(trials: Iterable[Any], unstable_pct: float) -> list[CaseStatistics]:
    """Of one campaign. `trials` are rows of `results`, by case and host, and then in time order."""
    nights, is_split = [], False
    for _, rows in groupby(trials, key=attrgetter("case_id", "host")):
        own = list(rows)
        numbers = night_numbers((trial.started_at for trial in own), own[0].source)
        is_split |= numbers[-1] > 0
        for _, night in groupby(zip(numbers, own, strict=True), key=itemgetter(0)):
            nights.append([trial for _, trial in night])
    starts = [night[0].started_at for night in nights]
    first = min(filter(None, starts), default=None)
    days = [round((start - first) / timedelta(days=1)) if is_split and start else 0 for start in starts]
    return [CaseStatistics.of(night, day, unstable_pct) for night, day in zip(nights, days, strict=True)]


def _on_stable_nodes(trials: Sequence[Any], unstable_pct: float) -> list[Any]:
    by_node: dict[str | None, list[Any]] = {}
    for trial in trials:
        by_node.setdefault(node_set(trial.nodes), []).append(trial)
    return [
        trial
        for own in by_node.values()
        if not is_unstable((trial.duration_s or 0 for trial in own), unstable_pct)
        for trial in own
    ]


def _first_known(trials: Sequence[Any], column: str) -> Any:
    return next((value for trial in trials if (value := getattr(trial, column)) is not None), None)


def _stdev(values: Sequence[float]) -> float:
    """The standard library's uses exact fractions, and took a twentieth of a large import."""
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


# MERGED answer_rows:
# Rows of `changes` and `sick_hosts`.


class ChangeRow(BaseModel, use_attribute_docstrings=True):
    change_id: str
    """What `benchfleet accept` takes. It changes if later nights move `first_at`."""
    suite: str | None
    job: str
    parameters: str | None
    host: str | None
    metric: str
    """A column of `results`, a job's own metric, or a share of trials such as `failed_pct`."""
    first_at: datetime
    """When the first night at the new level started, in UTC."""
    change_pct: float | None
    """From `before` to `after`. For a share, in points. NULL where a value of the history is 0 or less."""
    scope: str
    """`fleet` if most hosts that ran the case moved too, otherwise `host`."""
    worse: bool | None
    """Slower, hungrier, dearer or failing more. NULL for a metric with no direction."""
    accepted: bool
    """It was accepted as the new baseline."""
    is_latest: bool
    """No lasting change follows it in its history."""
    before: float
    """The level before, in the metric's unit."""
    after: float
    """The level after."""
    nights_before: int
    """At the level before."""
    nights_after: int
    """At the level after."""
    peers: int
    """Other hosts that ran the case on both sides of the change."""
    peers_moved: int
    """Those that moved at least half as far."""
    environment_changes: str | None
    """What else changed within two nights, or NULL."""
    trials_left_out: int
    """Trials of this history that failed, are not `trusted`, or are of an unstable night."""
    case_id: str
    history_id: str
    tuning: str | None
    provisional: bool
    """It has not yet lasted long enough to be sure, and is withdrawn if it goes away."""
    difference: float
    """`after` less `before`."""
    unit: str | None
    """Of `before`, `after` and `difference`."""
    is_correction: bool
    """benchfleet's own method changed on that night. Such a row is `accepted`, and `worse` is NULL."""

    @classmethod
    def of(cls, change: "Change") -> Self:
        in_words = "; ".join(map(str, change.environment_changes)) or None
        return cls.model_validate(vars(change) | {"environment_changes": in_words})


class SickHostRow(BaseModel, use_attribute_docstrings=True):
    change_id: str
    """What `benchfleet accept` takes."""
    host: str
    symptom: str
    """`slower`, `hotter`, `hungrier`, `throttling`, `untrusted`, `unstable` or `failing`."""
    suite: str | None
    job: str
    parameters: str | None
    metric: str
    """A column of `results`, or a share of trials such as `failed_pct`."""
    first_at: datetime
    """When its first sick night started, in UTC."""
    last_at: datetime
    """When its latest night started. It was still sick then."""
    before: float
    """The level before, in the metric's unit."""
    after: float
    """The level now."""
    change_pct: float
    """From `before` to `after`. For a share, in percentage points."""
    peers_change_pct: float | None
    """The median move of its peers over the same nights, or NULL without any."""
    peers: int
    """How many ran the same case on the same model of GPU."""
    trials_left_out: int
    """Trials of this history that failed, are not `trusted`, or are of an unstable night."""
    gpu_name: str | None
    gpu_uuids: str | None
    case_id: str
    history_id: str
    tuning: str | None
    node: str | None
    """The sick machine of a pool, or the machines of a job that spans nodes. NULL off pools."""

    @classmethod
    def of(cls, sick: "SickHost") -> Self:
        return cls.model_validate(vars(sick) | {"change_id": sick.mark.change_id})
