"""Which cases have run on which hosts."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.util import ClauseAdapter

from benchfleet.results.filters import Filter
from benchfleet.stats.compare.matching import SHORT_NAMES
from benchfleet.store.warehouse.histories import with_other_names
from benchfleet.store.warehouse.schema import case_statistics, trials
from benchfleet.web.source import Source

_NAMES = ("suite", "job", "parameters", "source")


def cases_on_hosts(source: Source, wanted: Filter) -> list[Any]:
    """One row for each case, history and host, with `trials`, `trusted_trials` and `last_at`."""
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
            table.c.history_id,
            table.c.tuning,
            table.c.host,
            total.label("trials"),
            trusted.label("trusted_trials"),
            sa.func.max(table.c.started_at).label("last_at"),
        )
        counts = (
            query.where(*conditions)
            .group_by(table.c.case_id, table.c.history_id, table.c.tuning, table.c.host)
            .cte()
        )
        names = _names(counts)
        named = sa.select(counts, *(names.c[name] for name in _NAMES))
        return list(connection.execute(named.join(names, names.c.case_id == counts.c.case_id)))


def histories_of(source: Source, case_id: str) -> tuple[list[str], list[str]]:
    """The histories that a case has been in, one for each tuning, and all the cases that are in those."""
    summary = case_statistics.c
    own = source.rows(sa.select(summary.job, summary.history_id).where(summary.case_id == case_id).distinct())
    history_ids = [row.history_id for row in own]
    with source.warehouse.reading() as connection:
        jobs = with_other_names(connection, {row.job for row in own})
    query = sa.select(summary.case_id).where(summary.job.in_(jobs), summary.history_id.in_(history_ids))
    return history_ids, [row.case_id for row in source.rows(query.distinct())] or [case_id]


def _names(counts: sa.CTE) -> sa.Subquery:
    """Looked up once a case: comparing four texts in every row takes longer than the counting."""
    summary = case_statistics.alias()
    first = sa.select(summary).where(summary.c.case_id == counts.c.case_id).order_by(summary.c.started_at)
    names = (first.with_only_columns(summary.c[name]).limit(1).label(name) for name in _NAMES)
    return sa.select(counts.c.case_id, *names).group_by(counts.c.case_id).subquery()


def _needs_trials(wanted: Filter) -> bool:
    columns = {SHORT_NAMES.get(name, name) for name in wanted.values}
    only_in_trials = set(trials.c.keys()) - set(case_statistics.c.keys())
    return bool(wanted.since or wanted.until or columns & only_in_trials)
