"""Reading trials from the warehouse into DataFrames, with the metrics that jobs report themselves."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.schema.metrics import METRICS, OWN_PREFIX, Metric, own_metric
from benchfleet.stats.groups import group_numbers
from benchfleet.stats.nights import MEASURED_SOURCE
from benchfleet.stats.trials import COLUMNS, UNIT_COLUMNS, fact_column
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import StoredNames, read_frame

# An analysis holds about 2 KiB for each trial.
MOST_TRIALS_IN_A_PART = 50_000
# SQLite refuses a condition of a thousand terms.
_MOST_JOBS_IN_A_PART = 200


def read_results(
    warehouse: Warehouse, wanted: Filter, columns: Sequence[str] = COLUMNS, set_aside_too: bool = False
) -> pd.DataFrame:
    """Returns these columns of the trials that the filter matches, in no order.

    Warm-ups, experiments' trials and excluded ones are left out, unless `set_aside_too`.
    """
    trials = schema.trials
    with warehouse.reading() as connection:
        query = sa.select(*(trials.c[name] for name in columns)).where(*wanted.conditions(connection))
        return read_frame(connection, query if set_aside_too else query.where(trials.c.set_aside.is_(None)))


def meanings(name: str, stored: StoredNames) -> list[Metric]:
    """Returns what a metric's name can stand for: a column of `results`, a job's own metric, or both."""
    jobs_own = [own_metric(bare)] if (bare := name.removeprefix(OWN_PREFIX)) in stored.own else []
    return [METRICS[name], *jobs_own] if name in METRICS else jobs_own


def with_metrics(
    trials: pd.DataFrame, warehouse: Warehouse, wanted: Filter, metrics: Sequence[Metric], stored: StoredNames
) -> pd.DataFrame:
    """Returns the trials with a column for each of these metrics, and for what their jobs declared of it.

    `wanted` must match all of the trials.
    """
    if columns := [metric.name for metric in metrics if not metric.is_own and metric.name not in trials]:
        columns += [unit for name, unit in UNIT_COLUMNS.items() if name in columns and unit not in trials]
        more = read_results(warehouse, wanted, ["trial_id", *columns]).set_index("trial_id")
        trials = pd.concat([trials, more.reindex(trials["trial_id"]).set_axis(trials.index)], axis=1)
    # `trial_metrics` has rows for the jobs' own metrics, and for the columns that a suite declared.
    names = {
        metric: metric.label if metric.is_own else metric.name
        for metric in metrics
        if metric.is_own or metric.name in stored.declared
    }
    if not names:
        return trials
    with warehouse.reading() as connection:
        query = schema.trial_metrics.select().join(
            schema.trials, schema.trials.c.trial_id == schema.trial_metrics.c.trial_id
        )
        is_named = schema.trial_metrics.c.name.in_(names.values())
        rows = read_frame(connection, query.where(is_named, *wanted.conditions(connection)))
    return pd.concat([trials, _metric_columns(trials, rows, names)], axis=1)


def _metric_columns(trials: pd.DataFrame, rows: pd.DataFrame, names: dict[Metric, str]) -> pd.DataFrame:
    """Returns each trial's values of these metrics, and their units, directions and whether they are watched.

    A job's latest declaration holds for its past too, so a direction can be added or corrected.
    """
    oldest_first = trials.sort_values("started_at", na_position="first")
    jobs = group_numbers(oldest_first, ["suite", "job"])
    rows = rows.astype({"unit": object, "better": object, "is_declared": float}).set_index(
        ["trial_id", "name"]
    )

    def by_trial_and_name(field: str) -> pd.DataFrame:
        table = rows[field].unstack().reindex(index=oldest_first["trial_id"], columns=[*{*names.values()}])
        return table.astype(rows[field].dtype).set_axis(oldest_first.index)

    # Imports declare nothing, which must not end the watch.
    can_declare = oldest_first["source"] == MEASURED_SOURCE
    is_declared = by_trial_and_name("is_declared").fillna(0).where(can_declare, axis=0)
    is_watched = is_declared.groupby(jobs).transform("last") == 1
    better = by_trial_and_name("better").fillna("").where(is_declared == 1).groupby(jobs).transform("last")
    # Naming a unit for the first time doesn't change it.
    units = by_trial_and_name("unit").groupby(jobs).bfill().groupby(jobs).ffill()
    values, columns = by_trial_and_name("value"), dict[str, Any]()
    for metric, name in names.items():
        columns[fact_column(metric, "watched")] = is_watched[name]
        columns[fact_column(metric, "better")] = better[name].astype("category")
        if metric.is_own:
            columns[fact_column(metric, "unit")] = units[name].astype("category")
            columns[metric.column] = values[name]
    return pd.DataFrame(columns).reindex(trials.index)


def jobs_in_parts(warehouse: Warehouse, wanted: Filter) -> list[list[str]]:
    """Returns the names of the jobs that the filter may match, in groups that fit in memory.

    No answer looks beyond one job, so parts can be analysed one by one. A job's former names stay with it.
    """
    nights, renamed = schema.case_statistics.c, schema.renamed_jobs.c
    query = sa.select(nights.job, sa.func.sum(nights.trials)).group_by(nights.job).order_by(nights.job)
    with warehouse.reading() as connection:
        values = wanted.with_other_job_names(connection).values
        if "job" in values:
            query = query.where(nights.job.in_(values["job"]))
        if "suite" in values:
            query = query.where(nights.suite.in_(values["suite"]) | nights.suite.is_(None))
        trial_counts = Counter({job: int(count) for job, count in connection.execute(query)})
        all_names = {job: frozenset([job]) for job in trial_counts}
        for names in connection.execute(sa.select(renamed.job, renamed.first_name)):
            joined = frozenset(other for name in names for other in all_names.get(name, [name]))
            all_names |= dict.fromkeys(joined, joined)
    parts: list[list[str]] = [[]]
    for job_names in dict.fromkeys(all_names[job] for job in trial_counts):
        grown = [*parts[-1], *job_names]
        if (
            len(grown) > _MOST_JOBS_IN_A_PART
            or sum(trial_counts[job] for job in grown) > MOST_TRIALS_IN_A_PART
        ):
            parts.append([])
        parts[-1] += sorted(job_names)
    return list(filter(None, parts))
