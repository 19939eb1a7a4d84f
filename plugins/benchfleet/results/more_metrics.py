"""Adding to a frame of trials the metrics that are read only on demand, and what suites declared of them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from benchfleet.results.filters import Filter
from benchfleet.results.reading import frame_of, read_results
from benchfleet.schema.metrics import METRICS, OWN_PREFIX, Metric, metric_named, own_metric
from benchfleet.stats.declared import fact_column
from benchfleet.stats.distinct import group_numbers
from benchfleet.stats.nights import MEASURED_SOURCE
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.metric_rows import StoredNames, rows_of_metric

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
