"""Which campaigns and trials make up last night."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.clock import in_utc
from benchfleet.results.filters import Filter
from benchfleet.stats.nights import NIGHT
from benchfleet.store.warehouse.schema import campaigns, trials
from benchfleet.web.reading.levels import TRIAL_COLUMNS
from benchfleet.web.source import Source, narrowed, newest_first

SHOWN_METRICS = ("duration_s", "throughput", "gpu_energy_j")
_COLUMNS = (*TRIAL_COLUMNS, *SHOWN_METRICS)
_MOST_IMPORTED_TRIALS = 30_000


@dataclass(frozen=True)
class Night:
    """`at` is its latest start: a campaign's, or that of a trial outside any, as imported ones are."""

    at: datetime
    campaigns: list[Any]
    trials: pd.DataFrame
    cut_at: datetime | None

    @property
    def ended_at(self) -> datetime:
        """The start of its last trial."""
        return max([self.at, *self.trials["started_at"].nlargest(1).dropna()])


def last_night(source: Source, wanted: Filter) -> Night | None:
    """A campaign counts whole, however long it ran. None if nothing that is wanted has a date."""
    timeless = replace(wanted, since=None, until=None)
    with source.warehouse.reading() as connection:
        started = _wanted_campaigns(connection, wanted)
        latest_trial = newest_first(sa.select(trials.c.started_at, trials.c.campaign_id))
        latest = (
            latest_trial.where(trials.c.set_aside.is_(None), *wanted.conditions(connection))
            .limit(1)
            .subquery()
        )
        starts = [
            connection.scalar(started.with_only_columns(campaigns.c.started_at).limit(1)),
            connection.scalar(sa.select(latest.c.started_at).where(_is_loose(latest.c.campaign_id))),
        ]
        if not any(starts):
            return None
        at = max(in_utc(start) for start in starts if start)
        since = max(at - NIGHT, wanted.since or at - NIGHT)
        found = list(connection.execute(started.where(campaigns.c.started_at >= since)))
        in_window = sa.select(trials.c.campaign_id).where(trials.c.started_at.between(since, at)).distinct()
        loose = list(connection.scalars(in_window.where(_is_loose(trials.c.campaign_id))))

    frames, cut_at = [], None
    if found:
        own = narrowed(timeless, campaign_id=[row.campaign_id for row in found])
        frames.append(source.results.select(own, _COLUMNS).trials)
    if loose := [name for name in loose if name in wanted.values.get("campaign_id", loose)]:
        window = replace(narrowed(wanted, campaign_id=loose), since=since, until=at)
        imported, cut_at = source.newest(window, _COLUMNS, _MOST_IMPORTED_TRIALS)
        frames.append(imported.trials)
    return Night(at, found, pd.concat(frames, ignore_index=True), cut_at)


def _wanted_campaigns(connection: sa.Connection, wanted: Filter) -> sa.Select[Any]:
    query = campaigns.select().where(campaigns.c.experiment.is_(None), *wanted.visible(campaigns))
    query = query.order_by(campaigns.c.started_at.desc())
    if wanted.since:
        query = query.where(campaigns.c.started_at >= wanted.since)
    if wanted.until:
        query = query.where(campaigns.c.started_at <= wanted.until)
    if wanted.values.keys() <= {"suite", "campaign_id"}:  # A campaign that failed early has no trials.
        return query.where(*(campaigns.c[name].in_(values) for name, values in wanted.values.items()))
    own_trial = sa.select(trials.c.trial_id).where(
        trials.c.campaign_id == campaigns.c.campaign_id, *Filter(wanted.values).conditions(connection)
    )
    return query.where(own_trial.limit(1).scalar_subquery().is_not(None))


def _is_loose(campaign_id: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    return ~sa.exists().where(campaigns.c.campaign_id == campaign_id)
