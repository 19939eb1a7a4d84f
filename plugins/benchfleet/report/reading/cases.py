"""Which cases have run on which hosts."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.util import ClauseAdapter

from benchfleet.analysis.fingerprint import SHORT_NAMES
from benchfleet.answers.filters import Filter
from benchfleet.report.reading.source import Source
from benchfleet.warehouse.schema import case_statistics, trials


def cases_on_hosts(source: Source, wanted: Filter) -> list[Any]:
    """One row for each case and host, with `trials`, `trusted_trials` and `last_at`."""
    total: sa.ColumnElement[int]
    trusted: sa.ColumnElement[int]
    with source.warehouse.reading() as connection:
        if _needs_trials(wanted):
            table, conditions = trials, wanted.conditions(connection)
            total, trusted = sa.func.count(), sa.func.count().filter(trials.c.verdict == "trusted")
        else:  # The summaries are far smaller.
            table, adapter = case_statistics, ClauseAdapter(case_statistics, adapt_on_names=True)
            conditions = [adapter.traverse(condition) for condition in wanted.conditions(connection)]
            total, trusted = (
                sa.func.sum(sa.cast(table.c[name], sa.Integer)) for name in ("trials", "trusted_trials")
            )
        query = sa.select(
            table.c.case_id,
            table.c.host,
            *(sa.func.min(table.c[name]).label(name) for name in ("suite", "job", "parameters", "source")),
            total.label("trials"),
            trusted.label("trusted_trials"),
            sa.func.max(table.c.started_at).label("last_at"),
        )
        return list(connection.execute(query.where(*conditions).group_by(table.c.case_id, table.c.host)))


def _needs_trials(wanted: Filter) -> bool:
    columns = {SHORT_NAMES.get(name, name) for name in wanted.values}
    only_in_trials = set(trials.c.keys()) - set(case_statistics.c.keys())
    return bool(wanted.since or wanted.until or columns & only_in_trials)
