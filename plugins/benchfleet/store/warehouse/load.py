"""Putting measurements into the warehouse. Loading the same ones again changes nothing."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from itertools import islice
from typing import Any, TypeVar

import sqlalchemy as sa

from benchfleet.schema.measurement import Declaration, Measurement, Result
from benchfleet.schema.outcome import ExperimentRecord, Outcome
from benchfleet.stats.nights import MEASURED_SOURCE, node_set
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.histories import (
    follow_renames,
    history_id,
    note_first_conditions,
    note_renames,
    place_in_histories,
)
from benchfleet.suite.base import digest

Item = TypeVar("Item")
_BATCH_TRIALS = 2000
_UNDECLARED = Declaration()


def load(warehouse: Warehouse, measurements: Iterable[Measurement]) -> int:
    """Stores all or none of the trials, in bounded memory, and returns how many were new or changed."""
    changed = 0
    campaign_ids: set[str] = set()
    continued_ids: set[str] = set()
    with warehouse.writing() as connection:
        for batch in batched(measurements, _BATCH_TRIALS):
            count, touched = _store_batch(connection, batch, warehouse.unstable_pct)
            changed += count
            campaign_ids |= touched
            continued_ids |= note_first_conditions(connection, batch) | note_renames(connection, batch)
        # Roughly in the order of time, and so of the indexes.
        for campaign_id in sorted(campaign_ids | continued_ids):
            refresh_campaign(connection, campaign_id, warehouse.unstable_pct, campaign_id in campaign_ids)
    return changed


def derive_again(connection: sa.Connection, unstable_pct: float) -> None:
    """Works out again the histories and summaries of every stored trial, as is needed after a migration."""
    for campaign_id in sorted(connection.scalars(sa.select(schema.trials.c.campaign_id).distinct())):
        refresh_campaign(connection, campaign_id, unstable_pct)


def load_outcome(warehouse: Warehouse, outcome: Outcome) -> None:
    """Stores a campaign's row, its stopped cases and its experiment's answer, in place of earlier ones."""
    stops = [{"campaign_id": outcome.campaign_id, **stop.model_dump()} for stop in outcome.stops]
    answers = [outcome.answer] if outcome.answer else []
    rows_table = schema.EXPERIMENT_ROWS[outcome.experiment or "ab"]
    answer_rows = [
        {column.name: row.get(column.name) for column in rows_table.c}
        | {"campaign_id": outcome.campaign_id, "position": n}
        for answer in answers
        for n, row in enumerate(answer.rows)
    ]
    with warehouse.writing() as connection:
        for table, rows in (
            (schema.campaigns, [outcome.model_dump(exclude={"stops", "answer"})]),
            (schema.stops, stops),
            (
                schema.experiments,
                [answer.model_dump(include=set(ExperimentRecord.model_fields)) for answer in answers],
            ),
            (rows_table, answer_rows),
        ):
            connection.execute(table.delete().where(table.c.campaign_id == outcome.campaign_id))
            insert(connection, table, rows)


def loaded_rows(
    warehouse: Warehouse, measurements: Iterable[Measurement], *columns: str
) -> dict[str, Mapping[Any, Any]]:
    """Returns these columns for those of the trials that the warehouse already has, by trial id."""
    trials = schema.trials
    query = sa.select(trials.c.trial_id, *(trials.c[name] for name in columns))
    with warehouse.reading() as connection:
        return {
            row["trial_id"]: row
            for ids in batched((measurement.trial_id for measurement in measurements), _BATCH_TRIALS)
            for row in connection.execute(query.where(trials.c.trial_id.in_(ids))).mappings()
        }


def earliest_trial_ids(warehouse: Warehouse, measurements: Sequence[Measurement], count: int) -> list[str]:
    """Returns the first `count` loaded trials that ran, for each of these trials' cases on its machine."""
    trials = schema.trials
    turn = sa.func.row_number().over(
        partition_by=[trials.c.campaign_id, trials.c.case_id, trials.c.host, trials.c.nodes],
        order_by=[trials.c.started_at, trials.c.trial_id],
    )
    query = sa.select(trials.c.trial_id, trials.c.case_id, trials.c.nodes, turn.label("turn")).where(
        trials.c.campaign_id.in_({measurement.campaign_id for measurement in measurements}),
        trials.c.host.in_({measurement.host for measurement in measurements}),
        trials.c.duration_s.is_not(None),
    )
    places = {(measurement.case_id, node_set(measurement.nodes)) for measurement in measurements}
    with warehouse.reading() as connection:
        rows = connection.execute(query)
        return [
            row.trial_id for row in rows if row.turn <= count and (row.case_id, node_set(row.nodes)) in places
        ]


def not_yet_loaded(warehouse: Warehouse, measurements: list[Measurement]) -> list[Measurement]:
    """Returns those of the trials that the warehouse doesn't have."""
    loaded = loaded_rows(warehouse, measurements)
    return [measurement for measurement in measurements if measurement.trial_id not in loaded]


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields the items in lists of `size`, as Python 3.12's `itertools.batched` does."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def insert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """Inserts rows, with their text and times made such that both databases store the same values."""
    if not rows:  # With no rows, SQLAlchemy inserts one of defaults.
        return
    # Binding a NULL costs as much as binding a value, and most columns of an import are NULL.
    used = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    rows = [{name: row[name] for name in used} for row in rows]
    for name in used:
        column = table.c[name]
        if isinstance(column.type, sa.Text):  # PostgreSQL refuses NUL, and with it the whole load.
            for row in (row for row in rows if row[name] and "\0" in row[name]):
                row[name] = row[name].replace("\0", "\N{REPLACEMENT CHARACTER}")
        elif isinstance(column.type, sa.DateTime):  # SQLite stores the digits and drops the zone.
            for row in rows:
                row[name] = row[name] and row[name].astimezone(UTC)
    connection.execute(table.insert(), rows)


def _store_batch(
    connection: sa.Connection, batch: list[Measurement], unstable_pct: float
) -> tuple[int, set[str]]:
    """Stores the new and changed trials. Returns their number, and the campaigns that they join or leave."""
    trials = schema.trials
    by_id = {measurement.trial_id: measurement for measurement in batch}
    # With the threshold in it, loading again under another one summarises the campaign again.
    content_ids = {
        key: hashlib.sha1(f"{unstable_pct:g} {m.model_dump_json()}".encode()).hexdigest()
        for key, m in by_id.items()
    }
    query = sa.select(trials.c.trial_id, trials.c.content_id, trials.c.campaign_id, trials.c.status)
    stored = {row.trial_id: row for row in connection.execute(query.where(trials.c.trial_id.in_(by_id)))}

    def is_news(measurement: Measurement) -> bool:
        if (row := stored.get(measurement.trial_id)) is None:
            return True
        # A late load of a campaign's first run must not undo what resuming it measured.
        is_stale = measurement.status == "cancelled" and row.status not in ("cancelled", None)
        return not is_stale and row.content_id != content_ids[measurement.trial_id]

    changed = list(filter(is_news, by_id.values()))
    if outdated := [measurement.trial_id for measurement in changed if measurement.trial_id in stored]:
        for table in (trials, schema.trial_metrics, *schema.DETAILS.values()):
            connection.execute(table.delete().where(table.c.trial_id.in_(outdated)))
    reasons_ids = _store_reasons(connection, changed)
    rows = [
        _result_row(measurement) | {"reasons_id": reasons_id, "content_id": content_ids[measurement.trial_id]}
        for measurement, reasons_id in zip(changed, reasons_ids, strict=True)
    ]
    insert(connection, trials, rows)
    insert(connection, schema.trial_metrics, [row for trial in changed for row in _metric_rows(trial)])
    for field, table in schema.DETAILS.items():
        details = [
            {"trial_id": measurement.trial_id, "position": position, **vars(detail)}
            for measurement in changed
            for position, detail in enumerate(getattr(measurement, field))
        ]
        insert(connection, table, details)
    return len(changed), {m.campaign_id for m in changed} | {stored[key].campaign_id for key in outdated}


def _result_row(measurement: Measurement) -> dict[str, Any]:
    """Returns a trial's row of `results`."""
    if measurement.verdict is None:
        raise ValueError(f"trial {measurement.trial_id} has no verdict; validate it before loading it")
    fields = vars(measurement)
    key = history_id(
        *(fields[name] for name in ("case_id", "suite", "job", "parameters", "timeout_variables", "tuning"))
    )
    # Trials of the first release don't say that they ran on one machine.
    node_count = measurement.node_count or (1 if measurement.source == MEASURED_SOURCE else None)
    return {name: fields[name] for name in Result.model_fields} | {
        "history_id": key,
        "node_count": node_count,
    }


def _metric_rows(measurement: Measurement) -> Iterator[dict[str, Any]]:
    """Yields a trial's rows of `trial_metrics`: its job's own metrics, and what its suite declared."""
    values, declared = measurement.metrics, measurement.declared_metrics
    for name in {**values, **declared}:
        flags = {"is_own": name in values, "is_declared": name in declared}
        row = {"trial_id": measurement.trial_id, "name": name, "value": values.get(name)}
        yield row | vars(declared.get(name, _UNDECLARED)) | flags


def _store_reasons(connection: sa.Connection, measurements: list[Measurement]) -> list[str]:
    """Stores each new set of reasons for NULLs, and returns the id of each trial's set."""
    table = schema.null_reasons
    reason_sets = [tuple(measurement.unmeasured.items()) for measurement in measurements]
    ids = {reasons: digest(reasons) for reasons in set(reason_sets)}
    stored = set(
        connection.scalars(sa.select(table.c.reasons_id).where(table.c.reasons_id.in_(ids.values())))
    )
    rows = [
        {"reasons_id": reasons_id, "metric": metric, "reason": reason}
        for reasons, reasons_id in ids.items()
        if reasons_id not in stored
        for metric, reason in reasons
    ]
    insert(connection, table, rows)
    return [ids[reasons] for reasons in reason_sets]


def refresh_campaign(
    connection: sa.Connection, campaign_id: str, unstable_pct: float, has_changed: bool = True
) -> None:
    """Brings up to date what depends on more than one trial: histories, exclusions and `case_summary`.

    Unless the campaign's trials have changed, its summaries are worked out only if one of the others has.
    """
    changes = [step(connection, campaign_id) for step in (place_in_histories, follow_renames, _exclude)]
    if has_changed or any(changes):
        # Importing pandas is slow, and most commands that import this module never get here.
        from benchfleet.store.warehouse.summaries import case_summaries

        rows = [row.model_dump() for row in case_summaries(connection, campaign_id, unstable_pct)]
        table = schema.case_statistics
        connection.execute(table.delete().where(table.c.campaign_id == campaign_id))
        insert(connection, table, rows)


def _exclude(connection: sa.Connection, campaign_id: str) -> bool:
    """Makes `set_aside` follow the table `exclusions`, and returns whether any trial has changed."""
    trials, exclusions = schema.trials, schema.exclusions
    is_named = sa.exists().where(
        exclusions.c.campaign_id == campaign_id,
        sa.func.coalesce(exclusions.c.trial_id, trials.c.trial_id) == trials.c.trial_id,
    )
    of_campaign = trials.update().where(trials.c.campaign_id == campaign_id)
    updates = (
        of_campaign.where(trials.c.set_aside.is_(None), is_named).values(set_aside="excluded"),
        of_campaign.where(trials.c.set_aside == "excluded", ~is_named).values(set_aside=None),
    )
    return sum(connection.execute(update).rowcount for update in updates) > 0
