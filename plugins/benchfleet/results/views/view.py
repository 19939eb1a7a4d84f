"""The results as one reader may see them, and the reads that several pages share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from benchfleet.clock import in_utc
from benchfleet.results.filters import Condition, Filter
from benchfleet.results.results import Results
from benchfleet.results.selection import Selection
from benchfleet.store.warehouse.query import stored_suites
from benchfleet.store.warehouse.schema import campaigns, case_statistics, null_reasons, trials

Reasons = dict[tuple[str, str], str]
"""Why a metric is NULL, by `reasons_id` and metric."""


@dataclass(frozen=True)
class View:
    """The results without the suites that `may_see` refuses."""

    results: Results

    def may_see(self, suite: str) -> bool:
        """Returns whether the reader may see a suite. The empty name stands for trials with no suite."""
        return True

    @cached_property
    def everything(self) -> Filter:
        """The filter that selects all that the reader may see."""
        suites = stored_suites(self.results.warehouse)
        return Filter(hidden_suites=frozenset(name for name in suites if not self.may_see(name)))

    def rows(self, query: sa.Select[Any]) -> list[Any]:
        """Returns a query's rows, without those of hidden suites. From SQLite, their times have no zone."""
        tables = (table for table in query.get_final_froms() if "suite" in table.c)
        query = query.where(*(rule for table in tables for rule in self.everything.visible(table)))
        with self.results.warehouse.reading() as connection:
            return list(connection.execute(query))

    def conditions(self, wanted: Filter) -> list[Condition]:
        """Returns a filter's conditions on the table `trials`."""
        with self.results.warehouse.reading() as connection:
            return wanted.conditions(connection)

    def counting(self, wanted: Filter) -> list[Condition]:
        """Returns `conditions`, and that the trial is no warm-up, experiment or excluded one."""
        return [trials.c.set_aside.is_(None), *self.conditions(wanted)]

    def exclusions(self, wanted: Filter) -> list[str]:
        """Returns a sentence for each exclusion of matching trials, with its reason."""
        with self.results.warehouse.reading() as connection:
            return wanted.exclusions_in_words(connection)

    def is_empty(self) -> bool:
        """Returns whether the warehouse has no trial and no campaign."""
        return not self.rows(sa.select(sa.exists(trials.select()) | sa.exists(campaigns.select())))[0][0]

    def newest(self, wanted: Filter, columns: Sequence[str], most: int) -> tuple[Selection, datetime | None]:
        """Returns about the `most` newest trials that count, and the time before which any were left out."""
        starts = newest_first(sa.select(trials.c.started_at).where(*self.counting(wanted)))
        edge = self.rows(starts.offset(most - 1).limit(2))
        cut_at = in_utc(edge[0].started_at) if len(edge) == 2 else None
        return self.results.select(replace(wanted, since=cut_at or wanted.since), columns), cut_at

    def reasons(self, reasons_ids: Iterable[str]) -> Reasons:
        """Returns why metrics are NULL in the trials that have these values of `reasons_id`."""
        rows = self.rows(null_reasons.select().where(null_reasons.c.reasons_id.in_(set(reasons_ids))))
        return {(row.reasons_id, row.metric): row.reason for row in rows}

    def recent_names(self) -> dict[str, list[str]]:
        """Returns the suites, jobs and hosts of recent nights, for a form to suggest."""
        names = ("suite", "job", "host")
        recent = sa.select(*case_statistics.c[names]).order_by(case_statistics.c.started_at.desc())
        rows = self.rows(sa.select(recent.limit(5000).subquery()).distinct())
        return {name: sorted({row[n] for row in rows if row[n]}) for n, name in enumerate(names)}


def newest_first(query: sa.Select[Any]) -> sa.Select[Any]:
    """Orders a query of trials by time. Undated ones go: PostgreSQL can't put them last and use an index."""
    return query.where(trials.c.started_at.is_not(None)).order_by(trials.c.started_at.desc())


def within_dates(wanted: Filter, *times: sa.ColumnElement[Any]) -> list[Condition]:
    """Returns a filter's `since` and `until` as conditions on one column, or on a span's start and end."""
    since = [times[-1] >= wanted.since] if wanted.since else []
    return [*since, times[0] <= wanted.until] if wanted.until else since
