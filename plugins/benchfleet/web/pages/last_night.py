"""Last night: what ran, what failed, what changed and which hosts are sick."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pandas as pd

from benchfleet.campaign.storage import campaign_starts, is_planned, read_campaign
from benchfleet.clock import in_utc
from benchfleet.errors import BenchfleetError
from benchfleet.results.filters import SAMPLE_SOURCE, Filter
from benchfleet.results.views.nights import (
    SHOWN_METRICS,
    Night,
    excluded_starts,
    last_night,
    open_causes,
    read_answers,
    read_campaigns,
)
from benchfleet.results.views.trials import cases_on_hosts, read_experiments
from benchfleet.schema.outcome import CampaignRecord
from benchfleet.stats.trials import as_text, with_nights
from benchfleet.store.raw import StoreUnavailable
from benchfleet.store.warehouse.rows import ChangeRow, SickHostRow
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Cell, Columns, Link, Notice, Page, Table, Tiles
from benchfleet.web.pages.attention import (
    attention_table,
    campaign_items,
    cause_items,
    finding_items,
    project_items,
    silence_items,
    unstable_items,
)
from benchfleet.web.source import Query, Source

_TITLE = "Last night"
# A small change is found only many nights after it began.
_RECENT = timedelta(days=14)
_STALE = timedelta(hours=36)
# While a campaign runs, a host that seems this late may only have trials that aren't loaded yet.
_NOT_YET_LOADED = timedelta(hours=12)


def last_night_page(source: Source, query: Query) -> Page:
    """Returns the page of the latest night that the filters allow."""
    wanted = query.wanted
    is_latest = not (wanted.until or "campaign_id" in wanted.values)
    suite_problems = list(project_items(source, wanted)) if is_latest else []
    if (night := last_night(source, wanted)) is None:
        notices = [*_no_night(source, wanted, is_latest), *fmt.exclusion_notices(source, wanted)]
        return Page(_TITLE, [*notices, attention_table(suite_problems)])
    # What someone chose not to run is no news, and its campaign has a line.
    is_spared = night.trials["campaign_id"].isin(
        [row.campaign_id for row in night.campaigns if row.cancelled]
    )
    trials = night.trials[~(is_spared & (night.trials["status"] == "cancelled"))].reset_index(drop=True)
    trials = with_nights(trials, source.results.warehouse.unstable_pct)
    nights = fmt.night_levels(trials, SHOWN_METRICS)
    changes, signs = _answers(
        source, replace(wanted, since=None, until=None if is_latest else night.ended_at)
    )
    changes = [row for row in changes if row.state == "open" or _is_news(row, night)]
    resumed = [row.campaign_id for row in night.campaigns if _is_resumed(source, row)]
    running = [*(_running(source, wanted) if is_latest else []), *resumed]
    ended = [row for row in night.campaigns if row.campaign_id not in resumed]
    news = [*campaign_items(source, ended), *cause_items(source, changes, signs)]
    doubts = list(_doubts(source, wanted, night, running, is_latest))
    items = [
        *suite_problems,
        *(item for item in news if item.tone == "bad"),
        *silence_items(source, wanted, night, _NOT_YET_LOADED if running else timedelta()),
        *finding_items(source, trials, "rejected"),
        *finding_items(source, trials, "suspect"),
        *unstable_items(nights),
        *(item for item in news if item.tone != "bad"),
    ]
    drained = source.drained_hosts() if signs else set()
    sick = {(sign.host, sign.node) for sign in signs if sign.host not in drained}
    reasons = source.reasons(trials["reasons_id"].unique())
    columns: Columns = {
        "Case": lambda row: fmt.case_cell(row, row.host),
        "Host": lambda row: as_text(row.host),
    }
    columns |= fmt.level_columns(SHOWN_METRICS, reasons)
    nights = nights.sort_values(
        ["rejected", "suspect", "unstable", "job", "parameters", "host"], ascending=[False] * 3 + [True] * 3
    )
    trusted_last = trials.sort_values("verdict", key=lambda verdicts: verdicts == "trusted", kind="stable")
    blocks: list[Block] = [
        *fmt.sample_notice(trials["source"].unique()),
        *fmt.cut_notice(night.cut_at),
        *doubts,
        _tiles(trials, len(open_causes(changes)), len(sick)),
        attention_table(items) if items or doubts else _all_clear(trials),
        Table("cases", "What ran", fmt.FrameRows(nights), columns, fmt.MEANS, most_shown=20),
        _campaigns_table(night.campaigns),
        replace(fmt.trials_table(trusted_last, SHOWN_METRICS, reasons, with_case=True), folded=True),
    ]
    before = night.before.strftime("%Y-%m-%dT%H:%M:%S")
    return Page(_TITLE, blocks, _subtitle(night), {"The night before": query.link("", until=before)})


def before_any_result(source: Source) -> list[Block]:
    """Returns what there is to say while the warehouse is empty: running campaigns and broken suites."""
    items = list(project_items(source, source.everything))
    return [*map(_unfinished_notice, _running(source, source.everything)), attention_table(items)]


def _no_night(source: Source, wanted: Filter, is_latest: bool) -> Iterator[Notice]:
    asked = wanted.values.get("campaign_id", ())
    if experiments := [row for campaign_id in asked for row in read_experiments(source, campaign_id)]:
        for row in experiments:
            words = f"Campaign {row.campaign_id} is an experiment, whose results have a page of their own."
            yield Notice(words, link=Link.to("experiments", id=row.campaign_id))
    else:
        yield Notice("No trial with a date matches. History and Compare show undated ones.")
    yield from map(_unfinished_notice, _running(source, wanted) if is_latest else [])


def _answers(source: Source, wanted: Filter) -> tuple[list[ChangeRow], list[SickHostRow]]:
    """Returns the changes and signs of every case that matches, whether or not it ran last night."""
    if wanted.values.keys() <= {"suite", "host"}:
        return read_answers(source, wanted)
    cases = cases_on_hosts(source, replace(wanted, until=None))
    return read_answers(source, wanted, {case.history_id for case in cases})


def _is_news(change: ChangeRow, night: Night) -> bool:
    is_accepted = change.accepted or change.state == "accepted"
    return not is_accepted and in_utc(change.first_at) >= night.at - _RECENT


def _subtitle(night: Night) -> str:
    trials, starts = night.trials, [in_utc(row.started_at) for row in night.campaigns]
    first = min([night.at, *starts, *trials["started_at"].nsmallest(1).dropna()])
    hosts = f" on {fmt.counted(trials['host'].nunique(), 'host')}" if trials["host"].notna().any() else ""
    return f"From {first:%A %Y-%m-%d %H:%M} UTC: {fmt.counted(trials['case_id'].nunique(), 'case')}{hosts}."


def _doubts(
    source: Source, wanted: Filter, night: Night, running: list[str], is_latest: bool
) -> Iterator[Notice]:
    """Yields why the night may not be the whole story: it is unfinished, excluded, or long ago."""
    unfinished = [*running, *(row.campaign_id for row in night.campaigns if row.finished_at is None)]
    yield from map(_unfinished_notice, dict.fromkeys(unfinished))
    # An excluded import is not the night, and lies after it. A campaign's trials may have no dates.
    from_then = replace(wanted, since=night.before)
    ids = [row.campaign_id for row in night.campaigns]
    in_campaigns = [replace(wanted, since=None, until=None).narrowed(campaign_id=ids)] if ids else []
    yield from fmt.exclusion_notices(source, *in_campaigns, from_then)
    ends = [in_utc(row.finished_at) for row in night.campaigns if row.finished_at]
    ends += [at for _, at in excluded_starts(source, from_then, "job")]
    age = datetime.now(UTC) - max([night.ended_at, *ends])
    if is_latest and age > _STALE and set(night.trials["source"].unique()) != {SAMPLE_SOURCE}:
        yield Notice(f"Nothing has run for {fmt.counted(age.days, 'day')}.", "warning")


def _running(source: Source, wanted: Filter) -> list[str]:
    """Returns the recent campaigns that have not finished. The store has them before the warehouse does."""
    with suppress(StoreUnavailable):
        store = source.results.store
        recent = [
            campaign_id
            for campaign_id, (suite, at) in campaign_starts(store).items()
            if datetime.now(UTC) - at < _STALE
            and suite in wanted.values.get("suite", [suite])
            and source.may_see(suite)
        ]
        finished = {row.campaign_id for row in read_campaigns(source, recent) if row.finished_at}
        return [one for one in recent if one not in finished and is_planned(store, one)]
    return []


def _is_resumed(source: Source, record: CampaignRecord) -> bool:
    """Whether a campaign that ended early runs again. Its row says so only once that run has loaded."""
    if record.finished_at and (record.cancelled or record.unfinished):
        with suppress(BenchfleetError):
            run = source.visitor.run_of(read_campaign(source.results.store, record.campaign_id))
            return bool(run and run.is_active)
    return False


def _unfinished_notice(campaign_id: str) -> Notice:
    words = f"Campaign {campaign_id} has not finished, so its figures are not complete."
    return Notice(words, link=Link.to("campaign", id=campaign_id))


def _tiles(trials: pd.DataFrame, worse: int, sick: int) -> Tiles:
    verdicts = trials["verdict"].value_counts()
    trusted = fmt.count(int(verdicts.get("trusted", 0)), "good")
    return Tiles(
        {
            "Trusted trials": replace(trusted, detail=f"of {len(trials):,}"),
            "Failed or rejected": fmt.count(int(verdicts.get("rejected", 0)), "bad"),
            "Suspect": fmt.count(int(verdicts.get("suspect", 0)), "warning"),
            "Changes for the worse": replace(fmt.count(worse, "bad"), detail="neither accepted nor undone"),
            "Sick hosts": replace(fmt.count(sick, "bad"), detail="found beside their peers"),
        }
    )


def _all_clear(trials: pd.DataFrame) -> Notice:
    if trials.empty:
        return Notice("No trial has been loaded yet.")
    limit = "A history needs six nights, and a small change shows only some nights after it began."
    return Notice(f"Every trial is trusted, and no slowdown or sick host was found. {limit}", "good")


def _campaigns_table(rows: Sequence[CampaignRecord]) -> Table:
    columns: Columns = {
        "Campaign": lambda row: Cell(row.campaign_id, link=Link.to("campaign", id=row.campaign_id)),
        "Started by": lambda row: row.started_by,
        "Start (UTC)": lambda row: fmt.when(row.started_at),
        "End (UTC)": lambda row: fmt.when(row.finished_at) if row.finished_at else "not finished",
        "Planned trials": lambda row: fmt.count(row.planned_trials),
        "Note": lambda row: row.note,
    }
    return Table("campaigns", "Campaigns", rows, columns)
