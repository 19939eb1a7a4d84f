"""Rows of `trial_metrics`: the jobs' own metrics, and what suites declared."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from benchfleet.schema.measurement import Declaration, Measurement
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.schema import trial_metrics, trials

_UNDECLARED = Declaration()


class StoredNames(NamedTuple):
    own: list[str]
    declared: list[str]


def metric_rows(measurement: Measurement) -> Iterator[dict[str, Any]]:
    own, declared = measurement.metrics, measurement.declared_metrics
    for name in {**own, **declared}:
        flags = {"is_own": name in own, "is_declared": name in declared}
        row = {"trial_id": measurement.trial_id, "name": name, "value": own.get(name)}
        yield row | vars(declared.get(name, _UNDECLARED)) | flags


def stored_names(warehouse: Warehouse) -> StoredNames:
    query = sa.select(trial_metrics.c.name, trial_metrics.c.is_own, trial_metrics.c.is_declared).distinct()
    with warehouse.reading() as connection:
        rows = connection.execute(query).all()
    return StoredNames(
        sorted({row.name for row in rows if row.is_own}),
        sorted({row.name for row in rows if row.is_declared}),
    )


def rows_of_metric(
    connection: sa.Connection,
    name: str,
    columns: Collection[str],
    of_trials: Sequence[sa.ColumnElement[bool]],
) -> Sequence[Any]:
    query = sa.select(*(trial_metrics.c[column] for column in columns))
    query = query.join(trials, trials.c.trial_id == trial_metrics.c.trial_id)
    return connection.execute(query.where(trial_metrics.c.name == name, *of_trials)).all()


def own_metrics_of(warehouse: Warehouse, trial_id: str) -> Sequence[Any]:
    query = trial_metrics.select().where(trial_metrics.c.trial_id == trial_id, trial_metrics.c.is_own)
    with warehouse.reading() as connection:
        return connection.execute(query.order_by(trial_metrics.c.name)).all()
