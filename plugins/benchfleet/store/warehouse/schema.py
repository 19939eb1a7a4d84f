"""The tables, made from the model's types. A test holds the migrations to them."""

from datetime import datetime
from typing import Any, get_args

import sqlalchemy as sa
from pydantic import AwareDatetime, BaseModel

from benchfleet.schema.measurement import Action, Epoch, Finding, GpuResult, NodeResult, Phase, Result
from benchfleet.schema.outcome import AbRow, BisectRow, CampaignRecord, ExperimentRecord, Stop, TuneRow
from benchfleet.store.warehouse.rows import Annotation, CaseStatistics, ChangeRow, Exclusion, SickHostRow

metadata = sa.MetaData()
_SQL_TYPES: dict[Any, sa.types.TypeEngine[Any]] = {
    bool: sa.Boolean(),
    int: sa.BigInteger(),
    float: sa.Double(),
    datetime: sa.DateTime(timezone=True),
    AwareDatetime: sa.DateTime(timezone=True),
}


def _columns(row_type: type[BaseModel], *key: str) -> list[sa.Column[Any]]:
    columns = []
    for name, field in row_type.model_fields.items():
        types = (field.annotation, *get_args(field.annotation))
        sql_type = next((_SQL_TYPES[t] for t in types if t in _SQL_TYPES), sa.Text())
        columns.append(sa.Column(name, sql_type, primary_key=name in key, doc=field.description))
    return columns


def _detail_table(name: str, row_type: type[BaseModel]) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        sa.Column("trial_id", sa.Text, primary_key=True, doc="As in `results`."),
        sa.Column("position", sa.Integer, primary_key=True, doc="The order within the trial, from 0."),
        *_columns(row_type),
    )


trials = sa.Table(
    "trials",
    metadata,
    *_columns(Result, "trial_id"),
    sa.Column("reasons_id", sa.Text),
    sa.Column("content_id", sa.Text),
    sa.Index("trials_by_campaign", "campaign_id"),
    sa.Index("trials_by_case", "case_id", "started_at"),
    sa.Index("trials_by_suite", "suite"),
    sa.Index("trials_by_job", "job", "started_at"),
    # Hosts run side by side, so each of a host's rows is on another page. This spares reading them.
    sa.Index(
        "trials_by_host",
        "host",
        "started_at",
        postgresql_include=["campaign_id", "verdict", "gpu_temp_max_c", "gpu_throttled_s"],
    ),
    # The same for counting each case's trials between two dates.
    sa.Index("trials_by_time", "started_at", postgresql_include=["case_id", "host", "verdict"]),
)


# Most trials share their reasons with thousands of others, so each set is stored once.
null_reasons = sa.Table(
    "null_reasons",
    metadata,
    sa.Column("reasons_id", sa.Text, primary_key=True),
    sa.Column("metric", sa.Text, primary_key=True, doc="A column of `results`, or a job's own metric."),
    sa.Column("reason", sa.Text, doc="Why it is NULL."),
)
DETAILS = {
    "findings": _detail_table("trial_findings", Finding),
    "phases": _detail_table("phases", Phase),
    "epochs": _detail_table("epochs", Epoch),
    "gpus": _detail_table("trial_gpus", GpuResult),
    "node_results": _detail_table("trial_nodes", NodeResult),
    "preparation": _detail_table("preparation", Action),
}
"""The table for each list in a measurement."""
# A row for each of a job's own metrics, and for each column that its suite declared.
trial_metrics = sa.Table(
    "trial_metrics",
    metadata,
    sa.Column("trial_id", sa.Text, primary_key=True, doc="As in `results`."),
    sa.Column("name", sa.Text, primary_key=True, doc="As the job printed it."),
    sa.Column("value", sa.Double, doc="The last that was printed. If it is NULL, `unmeasured` says why."),
    sa.Column("unit", sa.Text, doc="As the suite declared it when the trial ran."),
    sa.Column("better", sa.Text),
    sa.Column("is_own", sa.Boolean),
    sa.Column("is_declared", sa.Boolean),
    sa.Index("metrics_by_name", "name", "is_own", "is_declared"),
)

campaigns = sa.Table(
    "campaigns",
    metadata,
    *_columns(CampaignRecord, "campaign_id"),
    sa.Index("campaigns_by_time", "started_at"),
)
stops = sa.Table(
    "stops",
    metadata,
    sa.Column("campaign_id", sa.Text, primary_key=True, doc="As in `results`."),
    *_columns(Stop, "case_id", "host"),
)
experiments = sa.Table("experiments", metadata, *_columns(ExperimentRecord, "campaign_id"))
ab_results, bisect_results, tune_results = (
    sa.Table(
        name,
        metadata,
        sa.Column("campaign_id", sa.Text, primary_key=True, doc="As in `experiments`."),
        sa.Column(
            "position", sa.Integer, primary_key=True, doc="The order in which they are printed, from 0."
        ),
        *_columns(row_type),
    )
    for name, row_type in (("ab_results", AbRow), ("bisect_results", BisectRow), ("tune_results", TuneRow))
)
EXPERIMENT_ROWS = {"ab": ab_results, "confirm": ab_results, "bisect": bisect_results, "tune": tune_results}
"""The table that has the rows of each kind of experiment."""
case_statistics = sa.Table(
    "case_statistics",
    metadata,
    *_columns(CaseStatistics),
    sa.Index("statistics_by_campaign", "campaign_id"),
    sa.Index("statistics_by_case", "case_id", "started_at"),
    sa.Index("statistics_by_job", "job", "started_at"),
    sa.Index("statistics_by_host", "host", "started_at"),
    sa.Index("statistics_by_time", "started_at"),
)
# Of each job's first trial that recorded them. They stand in for those of the trials that didn't.
first_conditions = sa.Table(
    "first_conditions",
    metadata,
    sa.Column("suite", sa.Text, primary_key=True),
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("tuning", sa.Text),
    sa.Column("timeout_variables", sa.Text),
)
# Each job that a `was` has joined to others, and the one of their names that their histories go by.
renamed_jobs = sa.Table(
    "renamed_jobs",
    metadata,
    sa.Column("suite", sa.Text, primary_key=True),
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("first_name", sa.Text),
)
# The latest version of each decision, as JSON. `content` is NULL for one that was undone.
decisions = sa.Table(
    "decisions",
    metadata,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger),
    sa.Column("content", sa.Text),
)
# These two show the standing decisions of their kinds to queries.
exclusions = sa.Table("exclusions", metadata, *_columns(Exclusion))
annotations = sa.Table("annotations", metadata, *_columns(Annotation, "annotation_id"))
changes = sa.Table("changes", metadata, *_columns(ChangeRow))
sick_hosts = sa.Table("sick_hosts", metadata, *_columns(SickHostRow))
