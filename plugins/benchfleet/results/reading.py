"""Reading trials from the warehouse into DataFrames, with the metrics that jobs report themselves."""

from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.schema.metrics import METRICS, OWN_PREFIX, Metric, metric_named, own_metric
from benchfleet.stats.groups import group_numbers
from benchfleet.stats.nights import MEASURED_SOURCE
from benchfleet.stats.trials import COLUMNS, fact_column
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import StoredNames, rows_of_metric
from benchfleet.store.warehouse.schema import as_judged, job_versions, renamed_jobs, trials

# MERGED reading:
# Reading rows of `results` for an analysis or a page.

# As Python objects, a million rows would take several gigabytes.
_ROWS_AT_ONCE = 4_000
_DTYPES = {str: "str", int: "float64", float: "float64", bool: "boolean"}


def read_results(
    warehouse: Warehouse, wanted: Filter, columns: Sequence[str] = COLUMNS, set_aside_too: bool = False
) -> pd.DataFrame:
    """In no order. Times are in UTC, numbers are floats, and NULL is NaN.

    With `set_aside_too`, it has every row and figure as stored. Otherwise it has only what may be judged.
    """
    selected = [trials.c[name] if set_aside_too else as_judged(name) for name in columns]
    dtypes = {name: _DTYPES.get(trials.c[name].type.python_type, "datetime64[us, UTC]") for name in columns}
    with warehouse.reading() as connection:
        query = sa.select(*selected).where(*wanted.conditions(connection))
        query = query if set_aside_too else query.where(trials.c.set_aside.is_(None))
        batches = connection.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)).partitions()
        frames = [frame_of(rows, dtypes) for rows in batches]
    return pd.concat(frames, ignore_index=True) if frames else frame_of([], dtypes)


def frame_of(rows: Sequence[Sequence[object]], dtypes: dict[str, str]) -> pd.DataFrame:
    columns = zip(*rows, strict=True) if rows else [()] * len(dtypes)
    return pd.DataFrame(
        {name: pd.Series(values, dtype=dtypes[name]) for name, values in zip(dtypes, columns, strict=True)}
    )


# MERGED more_metrics:
# Adding to a frame of trials the metrics that are read only on demand, and what suites declared of them.

_STORED = {"value": "float64", "unit": "str", "better": "str", "is_declared": "boolean"}


def meanings(name: str, stored: StoredNames) -> list[Metric]:
    """A column, a job's own metric, or both."""
    own = [own_metric(bare)] if (bare := name.removeprefix(OWN_PREFIX)) in stored.own else []
    return [METRICS[name], *own] if name in METRICS else own


def with_stored(
    trials: pd.DataFrame, warehouse: Warehouse, wanted: Filter, metrics: Sequence[Metric], stored: StoredNames
) -> pd.DataFrame:
    """With what each trial itself says of these metrics. `wanted` selects these trials, or more."""
    if columns := [metric.name for metric in metrics if not metric.is_own and metric.name not in trials]:
        more = read_results(warehouse, wanted, ["trial_id", *columns])
        trials = trials.join(more.set_index("trial_id"), on="trial_id")
    if not (metrics := _with_rows(metrics, stored)):
        return trials
    with warehouse.reading() as connection:
        conditions = wanted.conditions(connection)
        for metric in metrics:
            name = metric.label if metric.is_own else metric.name
            rows = rows_of_metric(connection, name, ["trial_id", *_STORED], conditions)
            found = frame_of(rows, {"trial_id": "str", **_STORED}).set_index("trial_id")
            trials = trials.join(found.add_prefix(_prefix(metric)), on="trial_id")
    return trials


def with_declarations(trials: pd.DataFrame, metrics: Sequence[Metric], stored: StoredNames) -> pd.DataFrame:
    """In place of what `with_stored` added: the values, and what holds for each whole job."""
    if not (metrics := _with_rows(metrics, stored)):
        return trials
    jobs, trials = _Jobs(trials), trials.copy(deep=False)
    added: dict[str, Any] = {}
    for metric in metrics:
        found = pd.DataFrame({name: trials.pop(_prefix(metric) + name) for name in _STORED})
        added |= jobs.columns(metric, found.astype({"unit": object, "better": object}))
    return pd.concat([trials, pd.DataFrame(added, index=trials.index)], axis=1)


def _with_rows(metrics: Sequence[Metric], stored: StoredNames) -> list[Metric]:
    return [metric for metric in metrics if metric.is_own or metric.name in stored.declared]


def _prefix(metric: Metric) -> str:
    return f"{metric.column}:stored:"


def watched(trials: pd.DataFrame, besides: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """These metrics and the declared ones, whose values are kept only in the jobs that declare them."""
    names, kept = list(besides), {}
    for column in (name.removesuffix(":watched") for name in trials.columns if name.endswith(":watched")):
        metric = metric_named(column)
        values = trials[column].where(trials[fact_column(metric, "watched")])
        if metric.name not in names and values.notna().any():
            names.append(metric.name)
            kept[column] = values
    return trials.assign(**kept) if kept else trials, names


class _Jobs:
    """A job's latest declaration holds for its past too, so a direction can be added or corrected."""

    def __init__(self, trials: pd.DataFrame) -> None:
        ordered = trials[["suite", "job", "source", "started_at"]].sort_values(
            "started_at", na_position="first"
        )
        self._order, self._numbers = ordered.index, group_numbers(ordered, ["suite", "job"])
        # Imports declare nothing, which must not end the watch.
        self._can_declare = ordered["source"] == MEASURED_SOURCE

    def columns(self, metric: Metric, found: pd.DataFrame) -> dict[str, Any]:
        found = found.reindex(self._order)
        found["is_declared"] = found["is_declared"].fillna(False).astype("float64").where(self._can_declare)
        found["better"] = found["better"].fillna("").where(found["is_declared"] == 1)
        jobs = found.groupby(self._numbers)
        columns: dict[str, Any] = {
            fact_column(metric, "watched"): jobs["is_declared"].transform("last") == 1,
            fact_column(metric, "better"): jobs["better"].transform("last").astype("category"),
        }
        if metric.is_own:
            # Naming a unit for the first time doesn't change it.
            units = jobs["unit"].bfill().fillna(jobs["unit"].ffill())
            columns[fact_column(metric, "unit")] = units.astype("category")
            columns[metric.column] = found["value"].astype("float64")
        return columns


# MERGED parts:
# Splitting a large warehouse into parts that can be analysed one after another.

# An analysis holds about 2 KiB for each trial.
MOST_TRIALS = 50_000
# SQLite refuses a condition of a thousand terms.
MOST_TERMS = 200


class JobVersion(NamedTuple):
    """Of one job's trials in one campaign."""

    campaign_id: str
    suite: str | None
    job: str
    trials: int
    version: str


def versions_of(warehouse: Warehouse, suite: str | None) -> list[JobVersion]:
    """Of one suite, or of everything, by campaign. A suite's campaign ids are in time order."""
    query = job_versions.select().order_by(job_versions.c.campaign_id)
    with warehouse.reading() as connection:
        rows = connection.execute(query if suite is None else query.where(job_versions.c.suite == suite))
        return [JobVersion(*row) for row in rows]


def parts(warehouse: Warehouse, versions: list[JobVersion]) -> list[list[JobVersion]]:
    """No answer looks beyond one job, under all its names, so a job is never split."""
    with warehouse.reading() as connection:
        first_names = {(suite, job): first for suite, job, first in connection.execute(renamed_jobs.select())}
    jobs: dict[tuple[str | None, str], list[JobVersion]] = {}
    for one in versions:
        jobs.setdefault((one.suite, first_names.get((one.suite, one.job), one.job)), []).append(one)
    found: list[list[JobVersion]] = []
    room_for_trials = room_for_jobs = 0
    for own in jobs.values():
        trials, names = sum(one.trials for one in own), len({one.job for one in own})
        if trials > room_for_trials or names > room_for_jobs:
            found.append([])
            room_for_trials, room_for_jobs = MOST_TRIALS, MOST_TERMS
        found[-1] += own
        room_for_trials, room_for_jobs = room_for_trials - trials, room_for_jobs - names
    return found


def read_ahead(
    parts: list[list[JobVersion]], read: Callable[[list[JobVersion]], pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Each part is read while the one before is analysed."""
    # Unlike an executor, this pool doesn't keep Ctrl-C waiting for a read.
    with ThreadPool(1) as reader:
        coming = (reader.apply_async(read, (part,)) for part in parts)
        following = next(coming, None)
        while following:
            trials, following = following.get(), next(coming, None)
            yield trials
