"""What a page is built from: who is looking, what they asked for, and the results that they may see."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import sqlalchemy as sa

from benchfleet.clock import in_utc
from benchfleet.errors import BadInput
from benchfleet.results.filters import EmptyCampaign, Filter
from benchfleet.results.results import Results
from benchfleet.results.selection import Selection
from benchfleet.schema.outcome import HostProgress
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.migrate import open_warehouse
from benchfleet.store.warehouse.query import stored_suites
from benchfleet.store.warehouse.schema import campaigns, case_statistics, null_reasons, trials
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.web.content import Link, Notice

# MERGED visitor:
# Who is looking, and what Airflow knows of a campaign's run. `airflow/visitor.py` asks the real one.

Right = Literal["results", "output", "cancel", "resume"]


@dataclass(frozen=True)
class Run:
    suite: str
    dag_id: str
    run_id: str
    is_active: bool
    error: str | None = None
    campaign: Campaign | None = None
    """None until it has been planned."""
    progress: Mapping[str, HostProgress] = field(default_factory=dict)
    steps: Mapping[str, str] = field(default_factory=dict)
    """The step that each busy lane is in."""
    trial_s: Mapping[str, float] = field(default_factory=dict)
    """How long each lane's trials have taken on average, with their preparation."""


class Visitor:
    """As it stands, one who may do everything, where there is no Airflow to ask."""

    def may(self, right: Right, suite: str) -> bool:
        return True

    def dag_of(self, suite: str) -> str | None:
        """None if Airflow doesn't have the suite."""
        return None

    def run(self, dag_id: str, run_id: str) -> Run | None:
        """A trial's run leads to its campaign's."""
        return None

    def log(self, trial: Trial, step: str) -> list[str]:
        """Its last lines."""
        return []


# MERGED query:
# What a page was asked for: its URL's query, which has the CLI's filters.

_FIELDS = ("suite", "job", "host", "campaign", "case")
FILTERS = ("suite", "job", "host", "campaign", "where", "since", "until")
CHOICES = ("case", "by", "baseline", "ignore", "metric")
_OPTIONS = ("id", "node", "csv", "change", "a", "b", "dag", "run", "trial", "lane")


@dataclass(frozen=True)
class Query:
    pairs: tuple[tuple[str, str], ...] = ()
    hidden_suites: frozenset[str] = frozenset()

    def check(self) -> None:
        for name in (name for name, value in self.pairs if "\0" in value):
            raise BadInput(f"{name} holds a null character")

    def warnings(self) -> list[Notice]:
        """Mail and chat add parameters to links. But a misspelt filter must not seem to have applied."""
        unknown = {name for name, _ in self.pairs} - {*FILTERS, *CHOICES, *_OPTIONS}
        words = f"Ignored: {', '.join(sorted(unknown))}. The filters are {', '.join(FILTERS)}."
        return [Notice(words, "warning")] if unknown else []

    def with_campaigns_of(self, wanted: Filter) -> Self:
        """So that `latest` is looked up once."""
        named = (
            [("campaign", name) for name in wanted.values.get("campaign_id", ())]
            if self.all("campaign")
            else []
        )
        return replace(self, pairs=(*(pair for pair in self.pairs if pair[0] != "campaign"), *named))

    def all(self, name: str) -> list[str]:
        """A form also sends its empty fields."""
        return [value for key, value in self.pairs if key == name and value]

    def one(self, name: str) -> str | None:
        return next(reversed(self.all(name)), None)

    @cached_property
    def wanted(self) -> Filter:
        named = {name: self.all(name) or None for name in _FIELDS}
        wanted = Filter.of(self.all("where"), self.one("since"), self.one("until"), **named)
        return replace(wanted, hidden_suites=self.hidden_suites)

    def link(self, path: str, **changed: str) -> Link:
        """To a page with the same filters."""
        kept = [(name, value) for name, value in self.pairs if value and name in FILTERS]
        return Link(path, (*(pair for pair in kept if pair[0] not in changed), *changed.items()))


# MERGED source:
# The warehouse, the store and the fleet, and the reads that several pages share.

Reasons = dict[tuple[str, str], str]
"""Why a metric is NULL, by `reasons_id` and metric."""


@dataclass(frozen=True)
class Source:
    results: Results
    include: Path
    visitor: Visitor

    @classmethod
    def of(cls, settings: Settings, visitor: Visitor | None = None) -> Self:
        results = Results.of(open_warehouse(settings), Store.of(settings))
        return cls(results, settings.include, visitor or Visitor())

    @property
    def warehouse(self) -> Warehouse:
        return self.results.warehouse

    @cached_property
    def everything(self) -> Filter:
        """All that the visitor may see."""
        suites = stored_suites(self.warehouse)
        return Filter(
            hidden_suites=frozenset(name for name in suites if not self.visitor.may("results", name))
        )

    def rows(self, query: sa.Select[Any]) -> list[Any]:
        """Only those of suites that the visitor may see."""
        tables = (table for table in query.get_final_froms() if "suite" in table.c)
        query = query.where(*(rule for table in tables for rule in self.everything.visible(table)))
        with self.warehouse.reading() as connection:
            return list(connection.execute(query))

    def checked(self, query: Query, may_be_empty: bool = False) -> Query:
        """Raises for a filter that no trial matches. `may_be_empty` allows a campaign that has none."""
        with self.warehouse.reading() as connection:
            query = query.with_campaigns_of(query.wanted.with_latest_named(connection))
            with suppress(EmptyCampaign) if may_be_empty else nullcontext():
                query.wanted.refuse_unknown_values(connection)
        return query

    def is_empty(self) -> bool:
        either = sa.or_(sa.exists(trials.select()), sa.exists(campaigns.select()))
        return not self.rows(sa.select(either))[0][0]

    def newest(self, wanted: Filter, columns: Sequence[str], most: int) -> tuple[Selection, datetime | None]:
        """The trials, and the time before which any were left out to keep to about `most`."""
        with self.warehouse.reading() as connection:
            query = newest_first(sa.select(trials.c.started_at).where(*wanted.conditions(connection)))
            edge = connection.scalars(query.offset(most - 1).limit(2)).all()
        cut_at = in_utc(edge[0]) if len(edge) == 2 else None
        return self.results.select(replace(wanted, since=cut_at or wanted.since), columns), cut_at

    def reasons(self, reasons_ids: Iterable[str]) -> Reasons:
        rows = self.rows(null_reasons.select().where(null_reasons.c.reasons_id.in_(set(reasons_ids))))
        return {(row.reasons_id, row.metric): row.reason for row in rows}

    def recent_names(self) -> dict[str, list[str]]:
        """To suggest in the filters."""
        names = ("suite", "job", "host")
        recent = sa.select(*(case_statistics.c[name] for name in names))
        recent = recent.order_by(case_statistics.c.started_at.desc()).limit(5000)
        rows = self.rows(sa.select(recent.subquery()).distinct())
        return {name: sorted({row[n] for row in rows if row[n]}) for n, name in enumerate(names)}


def newest_first(query: sa.Select[Any]) -> sa.Select[Any]:
    """Without undated trials: PostgreSQL can't put those last and still use an index."""
    return query.where(trials.c.started_at.is_not(None)).order_by(trials.c.started_at.desc())


def narrowed(wanted: Filter, **values: Sequence[str]) -> Filter:
    return replace(wanted, values={**wanted.values, **values})


def cut_notice(cut_at: datetime | None) -> list[Notice]:
    if cut_at is None:
        return []
    words = f"There are too many trials for one page. Those before {cut_at:%Y-%m-%d %H:%M} UTC are left out"
    return [Notice(f"{words}: filter to see them.", "warning", is_cut=True)]
