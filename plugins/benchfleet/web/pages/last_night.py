"""Last night: what ran, what failed, what changed and which hosts are sick."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd

from benchfleet.campaign.storage import campaign_starts
from benchfleet.clock import in_utc
from benchfleet.results.causes import Cause, causes, still_standing
from benchfleet.results.filters import Filter
from benchfleet.results.views.nights import SHOWN_METRICS, Night, last_night
from benchfleet.stats.nights import NIGHT
from benchfleet.stats.trials import as_text, with_nights
from benchfleet.store.raw import StoreUnavailable
from benchfleet.store.warehouse.schema import campaigns
from benchfleet.web.content import Block, Cell, Link, Notice, Page, Table, Tiles
from benchfleet.web.pages import attention
from benchfleet.web.pages.tables import MEANS, Rows, level_columns, trials_table
from benchfleet.web.reading.answers import read_changes, read_sick_hosts
from benchfleet.web.reading.levels import levels
from benchfleet.web.source import Query, Source, cut_notice
from benchfleet.web.wording import SAMPLE_SOURCE, case_cell, count, counted, sample_notice, when

_TITLE = "Last night"
# A small change is found only many nights after it began.
_RECENT = timedelta(days=14)
_STALE = timedelta(hours=36)


def last_night_page(source: Source, query: Query) -> Page:
    wanted = query.wanted
    is_latest = not (wanted.until or "campaign_id" in wanted.values)
    of_project = list(attention.of_project(source, wanted)) if is_latest else []
    if (night := last_night(source, wanted)) is None:
        notice = Notice("No trial with a date matches. History and Compare show undated ones.")
        return Page(_TITLE, [notice, attention.attention_table(of_project)])
    trials = with_nights(night.trials, source.warehouse.unstable_pct)
    nights = levels(trials)
    found = _causes(source, replace(wanted, since=None, until=None if is_latest else night.ended_at), night)
    sick = [attention.of_cause(cause) for cause in found if cause.signs]
    steps = [attention.of_cause(cause) for cause in found if not cause.signs]
    worse = [item for item in steps if item.kind == "worse"]
    items = [
        *of_project,
        *attention.of_campaigns(night.campaigns),
        *sick,
        *worse,
        *attention.of_silence(source, wanted, night),
        *attention.of_findings(source, trials, "rejected"),
        *attention.of_findings(source, trials, "suspect"),
        *attention.of_unstable(nights),
        *(item for item in steps if item.kind != "worse"),
    ]
    doubts = [*_running(source, wanted, night), *_stale(night)] if is_latest else _unfinished(night)
    reasons = source.reasons(trials["reasons_id"].unique())
    columns = {"Case": lambda row: case_cell(row, row.host), "Host": lambda row: as_text(row.host)}
    nights = nights.sort_values(
        ["rejected", "suspect", "unstable", "job", "parameters", "host"], ascending=[False] * 3 + [True] * 3
    )
    blocks: list[Block] = [
        *sample_notice(trials["source"].unique()),
        *cut_notice(night.cut_at),
        *doubts,
        _tiles(trials, len(worse), len(sick)),
        attention.attention_table(items) if items or doubts else _all_clear(trials),
        Table("cases", "What ran", Rows(nights), columns | level_columns(SHOWN_METRICS, reasons), MEANS, 20),
        _campaigns_table(night.campaigns),
        replace(
            trials_table(
                trials.sort_values("verdict", key=lambda v: v == "trusted", kind="stable"),
                SHOWN_METRICS,
                reasons,
                with_case=True,
            ),
            folded=True,
        ),
    ]
    before = (night.at - NIGHT).strftime("%Y-%m-%dT%H:%M:%S")
    return Page(_TITLE, blocks, _extent(night), {"The night before": query.link("", until=before)})


def before_any_result(source: Source) -> list[Block]:
    items = list(attention.of_project(source, source.everything))
    return [*_running(source, source.everything), attention.attention_table(items)]


def _causes(source: Source, wanted: Filter, night: Night) -> list[Cause]:
    """The sick hosts, the recent changes, and older ones for as long as they stand unaccepted."""
    history_ids = set(night.trials["history_id"]) if wanted.values else None
    known = read_changes(source, wanted, history_ids)
    recent = [row for row in known if not row.accepted and in_utc(row.first_at) >= night.at - _RECENT]
    changes = {row.change_id: row for row in (*recent, *still_standing(known))}
    return causes(changes.values(), read_sick_hosts(source, wanted, history_ids))


def _extent(night: Night) -> str:
    trials = night.trials
    first = min(
        [
            night.at,
            *(in_utc(row.started_at) for row in night.campaigns),
            *trials["started_at"].nsmallest(1).dropna(),
        ]
    )
    parts = [counted(trials["case_id"].nunique(), "case"), counted(trials["host"].nunique(), "host")]
    ran = " on ".join(parts if trials["host"].notna().any() else parts[:1])
    return f"From {first:%A %Y-%m-%d %H:%M} UTC: {ran}."


def _running(source: Source, wanted: Filter, night: Night | None = None) -> list[Notice]:
    """The store knows of a campaign from its start, and the warehouse only from its first load."""
    starts: dict[str, tuple[str, datetime]] = {}
    with suppress(StoreUnavailable):
        starts = campaign_starts(source.results.store)
    recent = [
        campaign_id
        for campaign_id, (suite, at) in starts.items()
        if datetime.now(UTC) - at < _STALE and suite in wanted.values.get("suite", [suite])
    ]
    ended = campaigns.select().where(
        campaigns.c.campaign_id.in_(recent), campaigns.c.finished_at.is_not(None)
    )
    ended_ids = {row.campaign_id for row in source.rows(ended)}
    open_ids = [
        one for one in recent if one not in ended_ids and source.visitor.may("results", starts[one][0])
    ]
    return _unfinished(night, open_ids)


def _unfinished(night: Night | None, more_ids: Sequence[str] = ()) -> list[Notice]:
    ids = [row.campaign_id for row in (night.campaigns if night else ()) if row.finished_at is None]
    return [
        Notice(
            f"Campaign {one} has not finished, so its figures are not complete.",
            link=Link.to("campaign", id=one),
        )
        for one in dict.fromkeys([*more_ids, *ids])
    ]


def _stale(night: Night) -> list[Notice]:
    ends = [night.ended_at, *(in_utc(row.finished_at) for row in night.campaigns if row.finished_at)]
    age = datetime.now(UTC) - max(ends)
    is_stale = age > _STALE and set(night.trials["source"].unique()) != {SAMPLE_SOURCE}
    return [Notice(f"Nothing has run for {counted(age.days, 'day')}.", "warning")] if is_stale else []


def _tiles(trials: pd.DataFrame, worse: int, sick: int) -> Tiles:
    verdicts = trials["verdict"].value_counts()
    trusted = count(int(verdicts.get("trusted", 0)), "good")
    return Tiles(
        {
            "Trusted trials": replace(trusted, detail=f"of {len(trials):,}"),
            "Failed or rejected": count(int(verdicts.get("rejected", 0)), "bad"),
            "Suspect": count(int(verdicts.get("suspect", 0)), "warning"),
            "Changes for the worse": replace(count(worse, "bad"), detail="that nobody has accepted"),
            "Sick hosts": replace(count(sick, "bad"), detail="found beside their peers"),
        }
    )


def _all_clear(trials: pd.DataFrame) -> Notice:
    if trials.empty:
        return Notice("No trial has been loaded yet.")
    limit = "A history needs six nights, and a small change shows only some nights after it began."
    return Notice(f"Every trial is trusted, and no slowdown or sick host was found. {limit}", "good")


def _campaigns_table(rows: Sequence[Any]) -> Table:
    return Table(
        "campaigns",
        "Campaigns",
        rows,
        {
            "Campaign": lambda row: Cell(row.campaign_id, link=Link.to("campaign", id=row.campaign_id)),
            "Started by": lambda row: row.started_by,
            "Start (UTC)": lambda row: when(row.started_at),
            "End (UTC)": lambda row: when(row.finished_at) if row.finished_at else "not finished",
            "Planned trials": lambda row: count(row.planned_trials),
            "Note": lambda row: row.note,
        },
    )
