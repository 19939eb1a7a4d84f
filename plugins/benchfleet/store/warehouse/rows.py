"""The rows that don't come from one trial's files: summaries, the analysis's answers, and people's
remarks.
"""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Self

from pydantic import AwareDatetime, BaseModel

if TYPE_CHECKING:
    from benchfleet.stats.history.changes import Change
    from benchfleet.stats.history.sick_hosts import SickHost


class CaseStatistics(BaseModel, use_attribute_docstrings=True):
    """A row of `case_summary`: one night of one case on one host."""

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
    """The times drift or split into groups (on a pool, on every node), so there are no means."""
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


class ChangeRow(BaseModel, use_attribute_docstrings=True):
    """A row of `changes`: one step in one metric of one history on one host."""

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
    state: str | None
    """`open` while a regression stands, `accepted`, or `undone` by later changes. NULL if it is none."""
    standing_pct: float | None
    """For a regression, how far the latest level is from `before`, or from the level that was accepted."""

    @classmethod
    def of(cls, change: Change) -> Self:
        """Returns the row for a change that the analysis found."""
        in_words = "; ".join(map(str, change.environment_changes)) or None
        return cls.model_validate(vars(change) | {"environment_changes": in_words})


class SickHostRow(BaseModel, use_attribute_docstrings=True):
    """A row of `sick_hosts`: one way in which a machine has got worse while its peers have not."""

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
    def of(cls, sick: SickHost) -> Self:
        """Returns the row for a sign of sickness that the analysis found."""
        return cls.model_validate(vars(sick) | {"change_id": sick.mark.change_id})


class Exclusion(BaseModel, use_attribute_docstrings=True):
    """A decision to leave a campaign or a trial out of every history and statistic."""

    campaign_id: str
    """The campaign that is excluded, or that the trial is in."""
    trial_id: str | None = None
    """NULL if the whole campaign is excluded."""
    note: str
    """Why it was excluded."""
    recorded_at: AwareDatetime
    """When it was excluded, in UTC."""
    recorded_by: str | None = None
    """The user of Airflow or of the machine who excluded it. NULL if that is not known."""


class Annotation(BaseModel, use_attribute_docstrings=True):
    """A note on something that happened, such as an upgrade, to be shown beside the results."""

    annotation_id: str
    """What `benchfleet annotate --undo` takes."""
    text: str
    """What happened."""
    host: str | None = None
    """The host that it is about. NULL if it is about every host."""
    at: AwareDatetime
    """When it happened, in UTC."""
    recorded_by: str | None = None
    """The user of Airflow or of the machine who wrote it. NULL if that is not known."""
