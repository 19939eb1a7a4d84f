"""The last step of a campaign: find changes and sick hosts, store them, and tell people what is new."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from uuid import uuid4

import pandas as pd

from benchfleet.results.filters import Filter
from benchfleet.results.messages import about_changes, about_sick_hosts, about_withdrawn
from benchfleet.results.selection import Selection
from benchfleet.stats.groups import distinct_rows
from benchfleet.stats.history.changes import Change, not_yet_alerted
from benchfleet.stats.history.marks import Mark, Marks
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.stats.trials import HISTORY_COLUMNS
from benchfleet.store.decisions import Kind, MarkedChanges, decide, read_marks, synchronise
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import insert
from benchfleet.store.warehouse.rows import ChangeRow, SickHostRow
from benchfleet.suite.base import case_name


def analyse(
    warehouse: Warehouse,
    store: Store,
    tell: Callable[[str], None] | None,
    suite: str | None = None,
    airflow_url: str = "",
) -> list[str]:
    """Stores the changes and sick hosts of one suite, or of all, and returns the alerts about what is new.

    `tell` sends an alert. Without it, the alerts are not sent, and stay new for the next analysis.
    """
    with warehouse.analysing():
        synchronise(warehouse, store)
        selection = Selection(
            warehouse, store, Filter({} if suite is None else {"suite": [suite]}), HISTORY_COLUMNS
        )
        changes, sick, names = list[Change](), list[SickHost](), dict[str, str]()
        for part in selection.parts():
            # To a filter, a suite that is called `none` also stands for the trials that have no suite.
            changes += (row for row in part.changes() if suite in (None, row.suite))
            sick += (row for row in part.sick_hosts() if suite in (None, row.suite))
            names |= _case_names(part.histories)
        _replace_answers(warehouse, suite, changes, sick)

        news = _news(warehouse, changes, sick, names, airflow_url)
        for kind, message, marks in news:
            if tell:
                tell(message)
                name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid4().hex[:8]}"
                decide(warehouse, store, kind, {name: MarkedChanges.now(marks, message)})
    return [message for _, message, _ in news]


def _case_names(trials: pd.DataFrame) -> dict[str, str]:
    """Returns each case's name in words, by its id."""
    cases = distinct_rows(trials, ["case_id", "suite", "job", "parameters"])[1]
    return {case_id: case_name(*rest) for case_id, *rest in cases}


def _replace_answers(
    warehouse: Warehouse, suite: str | None, changes: Sequence[Change], sick: Sequence[SickHost]
) -> None:
    tables = {
        schema.changes: [ChangeRow.of(row).model_dump() for row in changes],
        schema.sick_hosts: [SickHostRow.of(row).model_dump() for row in sick],
    }
    with warehouse.writing() as connection:
        for table, rows in tables.items():
            connection.execute(
                table.delete() if suite is None else table.delete().where(table.c.suite == suite)
            )
            insert(connection, table, rows)


def _news(
    warehouse: Warehouse,
    changes: Sequence[Change],
    sick: Sequence[SickHost],
    names: dict[str, str],
    airflow_url: str,
) -> list[tuple[Kind, str, list[Mark]]]:
    """Returns each alert that is due: the kind of decision that records it, its text, and its changes."""
    news: list[tuple[Kind, str, list[Mark]]] = []
    told_changes, told_sick = (
        _still_told(warehouse, "told_changes"),
        _still_told(warehouse, "told_sick_hosts"),
    )
    if new_changes := not_yet_alerted(changes, told_changes):
        news.append(
            ("told_changes", about_changes(new_changes, airflow_url), [row.mark for row in new_changes])
        )
    told = Marks(told_sick)
    if newly_sick := [row for row in sick if row.identity not in told]:
        news.append(("told_sick_hosts", about_sick_hosts(newly_sick), [row.mark for row in newly_sick]))
    # An accepted sign of sickness is no longer listed, but hasn't gone away.
    accepted = {mark.change_id for mark in read_marks(warehouse, "accepted")}
    if gone := _vanished_alerts(
        [*told_changes, *(m for m in told_sick if m.change_id not in accepted)], [*changes, *sick], names
    ):
        news.append(("withdrawn", about_withdrawn(gone), [mark for _, mark in gone]))
    return news


def _still_told(warehouse: Warehouse, kind: Kind) -> list[Mark]:
    """Returns what people were told and that wasn't withdrawn, which must not silence a later change."""
    withdrawn = set(read_marks(warehouse, "withdrawn"))
    return [mark for mark in read_marks(warehouse, kind) if mark not in withdrawn]


def _vanished_alerts(
    told: Sequence[Mark], current: Sequence[Change | SickHost], names: dict[str, str]
) -> list[tuple[str, Mark]]:
    """Returns the analysed cases' provisional alerts that nothing matches now, with their cases' names."""
    return [
        (names[mark.case_id], mark)
        for mark in dict.fromkeys(told)
        if mark.provisional
        and mark.case_id in names
        and not any(row.identity.matches(mark) for row in current)
    ]
