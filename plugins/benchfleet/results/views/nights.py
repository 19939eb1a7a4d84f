"""Night by night: what last night was, what stopped running, and what the latest analysis found."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.clock import in_utc
from benchfleet.results.filters import NO_VALUE, Filter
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
_SILENCE_REMEMBERED = timedelta(days=30)
_FEWEST_REGULAR_NIGHTS = 5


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
    if records := view.rows(started.where(campaigns.c.started_at >= since)):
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
    return {
        row.suite: row for row in _newest_rows(view, campaigns, ("suite",), *wanted.visible(campaigns), *only)
    }


def latest_nights(view: View, wanted: Filter, within: timedelta) -> list[CaseStatistics]:
    """Returns the last night of each history on each host, if it lies `within` its suite's newest night."""
    summary, visible = case_statistics.c, wanted.visible(case_statistics)
    newest = sa.select(summary.suite, sa.func.max(summary.started_at)).where(*visible)
    windows = [
        summary.suite.is_not_distinct_from(suite) & (summary.started_at >= at - within)
        for suite, at in view.rows(newest.group_by(summary.suite))
        if at
    ]
    return _newest_rows(view, case_statistics, ("history_id", "host"), *visible, sa.or_(sa.false(), *windows))


def _newest_rows(
    view: View, table: sa.Table, keys: tuple[str, ...], *only: sa.ColumnElement[bool]
) -> list[Any]:
    """Returns the newest row for each value of `keys`, the oldest of them first."""
    age = sa.func.row_number().over(partition_by=[*table.c[keys]], order_by=table.c.started_at.desc())
    ranked = sa.select(table, age.label("age")).where(*only).subquery()
    return view.rows(sa.select(ranked).where(ranked.c.age == 1).order_by(ranked.c.started_at))


def fallen_silent(view: View, wanted: Filter, column: str, at: datetime) -> dict[str, datetime]:
    """Returns the last night of each host or suite that used to run regularly and had stopped by `at`."""
    summary = case_statistics.c
    if wanted.values.keys() - {"suite", "host"}:
        return {}
    wanted = replace(
        wanted, since=at - 2 * _SILENCE_REMEMBERED, until=at + timedelta(days=1), without_sample=True
    )
    query = sa.select(summary[column], sa.func.max(summary.started_at)).where(
        summary[column].is_not(None),
        *within_dates(wanted, summary.started_at),
        *wanted.visible(case_statistics),
        *(summary[name].in_(values) for name, values in wanted.values.items()),
    )
    nights: dict[str, dict[object, datetime]] = {}
    rows = [
        *view.rows(query.group_by(summary[column], summary.campaign_id, summary.night)),
        *excluded_starts(view, wanted, column),
    ]
    for name, start in sorted((name, in_utc(start)) for name, start in rows):
        nights.setdefault(name, {})[start.date()] = start
    silent = {}
    for name, by_date in nights.items():
        if len(starts := list(by_date.values())) >= _FEWEST_REGULAR_NIGHTS:
            usual_gap_s = median((later - start).total_seconds() for start, later in pairwise(starts))
            if timedelta(seconds=0.9 * usual_gap_s) < at - starts[-1] < _SILENCE_REMEMBERED:
                silent[name] = starts[-1]
    return silent


def read_changes(view: View, wanted: Filter, history_ids: Collection[str] | None = None) -> list[ChangeRow]:
    """Returns the stored changes that began within the filter's dates, the newest first."""
    query = changes.select().where(*within_dates(wanted, changes.c.first_at))
    return _answers(view, query.order_by(changes.c.first_at.desc(), changes.c.change_id), wanted, history_ids)


def read_sick_hosts(
    view: View, wanted: Filter, history_ids: Collection[str] | None = None
) -> list[SickHostRow]:
    """Returns the stored signs of sickness that overlap the filter's dates, the largest first."""
    sign = sick_hosts.c
    query = sick_hosts.select().where(*within_dates(wanted, sign.first_at, sign.last_at))
    return _answers(
        view, query.order_by(sa.func.abs(sign.change_pct).desc(), sign.change_id), wanted, history_ids
    )


def _answers(
    view: View, query: sa.Select[Any], wanted: Filter, history_ids: Collection[str] | None
) -> list[Any]:
    """Returns the rows of the filter's suites and hosts. Its other fields must be given as `history_ids`."""
    [table] = query.get_final_froms()
    chosen = {name: wanted.values.get(name) for name in ("suite", "host")} | {"history_id": history_ids}
    conditions = [
        sa.func.coalesce(table.c[name], NO_VALUE).in_(values)
        for name, values in chosen.items()
        if values is not None
    ]
    return view.rows(query.where(*conditions, *wanted.visible(table)))


def job_of_change(view: View, change_id: str) -> str | None:
    """Returns the job of a stored change, or None if the latest analysis has no such id."""
    return next(
        (row.job for row in view.rows(changes.select().where(changes.c.change_id == change_id))), None
    )
