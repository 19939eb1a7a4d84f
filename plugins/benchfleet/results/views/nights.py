"""Night by night: what last night was, what stopped running, and what the latest analysis found."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.clock import in_utc
from benchfleet.results.causes import Cause, causes
from benchfleet.results.filters import NO_VALUE, Condition, Filter
from benchfleet.results.views.view import View, newest_first, within_dates
from benchfleet.schema.outcome import CampaignRecord
from benchfleet.stats.nights import NIGHT
from benchfleet.stats.trials import NIGHT_COLUMNS
from benchfleet.store.warehouse.rows import CaseStatistics, ChangeRow, SickHostRow
from benchfleet.store.warehouse.schema import (
    campaigns,
    case_statistics,
    changes,
    exclusions,
    sick_hosts,
    trials,
)

SHOWN_METRICS = ("duration_s", "throughput", "gpu_energy_j")
_NAMES = ("history_id", "suite", "parameters", "tuning", "reasons_id")
SHOWN_COLUMNS = tuple(dict.fromkeys((*NIGHT_COLUMNS, *_NAMES, *SHOWN_METRICS)))
"""The columns of the trials that a page shows night by night."""
_MOST_IMPORTED_TRIALS = 30_000
# A host or suite that has been silent for this long is no longer named.
_REMEMBERED = timedelta(days=30)
_FEWEST_REGULAR_NIGHTS = 5
_DAY, _WEEK = timedelta(days=1), timedelta(days=7)


@dataclass(frozen=True)
class Night:
    """The campaigns and trials of one night."""

    at: datetime
    """Its latest start: a campaign's, or that of a trial outside any, as imported ones are."""
    campaigns: list[CampaignRecord]
    trials: pd.DataFrame
    cut_at: datetime | None
    """The time before which imported trials were left out, if there were too many."""

    @property
    def ended_at(self) -> datetime:
        """The start of its last trial."""
        return max([self.at, *self.trials["started_at"].nlargest(1).dropna()])

    @property
    def finished_at(self) -> datetime:
        """The latest time at which it is known to have been going on."""
        return max([self.ended_at, *(in_utc(row.finished_at) for row in self.campaigns if row.finished_at)])

    @property
    def before(self) -> datetime:
        """The latest time that belongs to an earlier night."""
        return min(
            [self.at - NIGHT, *(in_utc(row.started_at) - timedelta(seconds=1) for row in self.campaigns)]
        )


def last_night(view: View, wanted: Filter) -> Night | None:
    """Returns the latest night that matches, or None if nothing has a date. A campaign counts whole."""
    started = _matching_campaigns(view, wanted)
    latest_trial = newest_first(sa.select(trials.c.started_at, trials.c.campaign_id))
    latest = latest_trial.where(*view.counting(wanted)).limit(1).subquery()
    starts = [
        *view.rows(started.limit(1)),
        *view.rows(sa.select(latest.c.started_at).where(_is_imported(latest.c.campaign_id))),
    ]
    if not starts:
        return None
    at = max(in_utc(row.started_at) for row in starts)
    since = max(at - NIGHT, wanted.since or at - NIGHT)
    frames, cut_at = [], None
    of_the_day = view.rows(started.where(campaigns.c.started_at > at - _DAY))
    # A run shortly before tonight's nightly must not hide last night's.
    if records := [r for r in of_the_day if in_utc(r.started_at) >= since or not _is_repeated(r, of_the_day)]:
        in_campaigns = wanted.narrowed(campaign_id=[row.campaign_id for row in records])
        frames.append(
            view.results.select(replace(in_campaigns, since=None, until=None), SHOWN_COLUMNS).trials
        )
    in_window = sa.select(trials.c.campaign_id).where(trials.c.started_at.between(since, at)).distinct()
    imports = [row.campaign_id for row in view.rows(in_window.where(_is_imported(trials.c.campaign_id)))]
    if imports := [name for name in imports if name in wanted.values.get("campaign_id", imports)]:
        window = replace(wanted.narrowed(campaign_id=imports), since=since, until=at)
        imported, cut_at = view.newest(window, SHOWN_COLUMNS, _MOST_IMPORTED_TRIALS)
        frames.append(imported.trials)
    return Night(at, records, pd.concat(frames, ignore_index=True), cut_at)


def _is_repeated(campaign: CampaignRecord, others: Iterable[CampaignRecord]) -> bool:
    """Whether a later campaign takes this one's place. Only the schedule's next does for a scheduled one."""
    return any(
        other.started_by == "scheduled"
        or (campaign.started_by != "scheduled" and other.planned_trials >= campaign.planned_trials)
        for other in others
        if other.suite == campaign.suite and other.started_at > campaign.started_at
    )


def _matching_campaigns(view: View, wanted: Filter) -> sa.Select[Any]:
    """Returns the query for the campaigns that match and are no experiments, the newest first."""
    query = campaigns.select().where(campaigns.c.experiment.is_(None), *wanted.visible(campaigns))
    query = query.where(*within_dates(wanted, campaigns.c.started_at)).order_by(campaigns.c.started_at.desc())
    if wanted.values.keys() <= {"suite", "campaign_id"}:  # A campaign that failed early has no trials.
        return query.where(*(campaigns.c[name].in_(values) for name, values in wanted.values.items()))
    matching_trial = sa.select(trials.c.trial_id).where(
        trials.c.campaign_id == campaigns.c.campaign_id, *view.conditions(Filter(wanted.values))
    )
    return query.where(matching_trial.limit(1).scalar_subquery().is_not(None))


def _is_imported(campaign_id: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    return ~sa.exists().where(campaigns.c.campaign_id == campaign_id)


def read_campaigns(view: View, campaign_ids: Iterable[str]) -> list[CampaignRecord]:
    """Returns the rows of those of these campaigns that have one. Imports have none."""
    return view.rows(campaigns.select().where(campaigns.c.campaign_id.in_(campaign_ids)))


def excluded_campaigns(view: View) -> set[str]:
    """Returns the ids of the campaigns that were excluded whole."""
    return {row.campaign_id for row in view.rows(exclusions.select().filter_by(trial_id=None))}


def excluded_starts(view: View, wanted: Filter, column: str) -> list[tuple[str, datetime]]:
    """Returns when each host, suite or job started its last excluded trial of each campaign, oldest first.

    No night's summary has these trials, but they did run, so they are no sign of silence.
    """
    if not (campaign_ids := {row.campaign_id for row in view.rows(exclusions.select())}):
        return []
    query = sa.select(trials.c[column], last_at := sa.func.max(trials.c.started_at)).where(
        trials.c.campaign_id.in_(campaign_ids), trials.c.set_aside == "excluded", *view.conditions(wanted)
    )
    rows = view.rows(query.group_by(trials.c[column], trials.c.campaign_id).order_by(last_at))
    return [(name, in_utc(at)) for name, at in rows if name and at]


def latest_campaigns(view: View, wanted: Filter, finished: bool = False) -> dict[str, CampaignRecord]:
    """Returns each suite's newest campaign. With `finished`, it is the newest ordinary one that has ended."""
    only = [campaigns.c.finished_at.is_not(None), campaigns.c.experiment.is_(None)] if finished else []
    return {row.suite: row for row in _newest_rows(view, wanted, campaigns, ("suite",), only)}


def latest_nights(view: View, wanted: Filter, within: timedelta) -> list[CaseStatistics]:
    """Returns the last night of each history on each host, if it lies `within` its suite's newest night."""
    summary = case_statistics.c
    newest = sa.select(summary.suite, sa.func.max(summary.started_at)).where(*wanted.visible(case_statistics))
    windows = [
        summary.suite.is_not_distinct_from(suite) & (summary.started_at >= at - within)
        for suite, at in view.rows(newest.group_by(summary.suite))
        if at
    ]
    return _newest_rows(view, wanted, case_statistics, ("history_id", "host"), [sa.or_(sa.false(), *windows)])


def _newest_rows(
    view: View, wanted: Filter, table: sa.Table, keys: tuple[str, ...], only: Sequence[Condition]
) -> list[Any]:
    """Returns the newest row for each value of `keys`, the oldest of them first."""
    age = sa.func.row_number().over(partition_by=[*table.c[keys]], order_by=table.c.started_at.desc())
    ranked = sa.select(table, age.label("age")).where(*wanted.visible(table), *only).subquery()
    return view.rows(sa.select(ranked).where(ranked.c.age == 1).order_by(ranked.c.started_at))


def fallen_silent(view: View, wanted: Filter, column: str, at: datetime) -> dict[str, datetime]:
    """Returns the last night of each host or suite that used to run regularly, and was overdue at `at`."""
    summary = case_statistics.c
    if wanted.values.keys() - {"suite", "host"}:
        return {}
    wanted = replace(wanted, since=at - 2 * _REMEMBERED, until=at + timedelta(days=1), without_sample=True)
    query = sa.select(summary[column], sa.func.min(summary.started_at)).where(
        summary[column].is_not(None),
        *within_dates(wanted, summary.started_at),
        *wanted.visible(case_statistics),
        *(summary[name].in_(values) for name, values in wanted.values.items()),
    )
    nights: dict[str, dict[object, datetime]] = {}
    rows = view.rows(query.group_by(summary[column], summary.campaign_id, summary.night))
    for name, start in sorted(
        [(name, in_utc(at)) for name, at in rows] + excluded_starts(view, wanted, column)
    ):
        nights.setdefault(name, {})[start.date()] = start
    silent = {}
    for name, by_date in nights.items():
        if len(starts := list(by_date.values())) >= _FEWEST_REGULAR_NIGHTS:
            gaps_s = {start.date(): (later - start).total_seconds() for start, later in pairwise(starts)}
            # What rests at weekends had a longer gap after this day a week ago too.
            usual_gap_s = max(median(gaps_s.values()), gaps_s.get(starts[-1].date() - _WEEK, 0))
            if timedelta(seconds=usual_gap_s) <= at - starts[-1] < _REMEMBERED:
                silent[name] = starts[-1]
    return silent


def read_answers(
    view: View, wanted: Filter, history_ids: Collection[str] | None = None
) -> tuple[list[ChangeRow], list[SickHostRow]]:
    """Returns the stored changes, the newest first, and the signs of sickness, the largest first.

    They are those of the filter's suites, hosts and dates. Its other fields must be given as `history_ids`.
    """
    chosen = {name: wanted.values[name] for name in wanted.values.keys() & {"suite", "host"}}

    def read(table: sa.Table, rank: sa.ColumnElement[Any], *span: str) -> list[Any]:
        query = table.select().where(*wanted.visible(table), *within_dates(wanted, *table.c[span]))
        query = query.where(*(sa.func.coalesce(table.c[name], NO_VALUE).in_(chosen[name]) for name in chosen))
        query = query if history_ids is None else query.where(table.c.history_id.in_(history_ids))
        return view.rows(query.order_by(rank.desc(), table.c.change_id))

    signs = read(sick_hosts, sa.func.abs(sick_hosts.c.change_pct), "first_at", "last_at")
    return read(changes, changes.c.first_at, "first_at"), signs


def open_causes(changes: Iterable[ChangeRow], signs: Sequence[SickHostRow] = ()) -> list[Cause]:
    """Returns the open regressions by cause. Those that a sick host in `signs` explains go under it."""
    return causes([row for row in changes if row.state == "open"], signs)
