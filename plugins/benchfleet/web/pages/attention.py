"""The lines of the table "Worst first": what needs attention after a night, and what to do about it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pandas as pd
from croniter import croniter

from benchfleet.campaign.last_good_parse import LastGoodParse
from benchfleet.campaign.storage import campaign_starts
from benchfleet.clock import in_utc
from benchfleet.errors import BadInput, located
from benchfleet.results.causes import Cause, causes, group_findings, middle_sized, way_in_words
from benchfleet.results.filters import Filter
from benchfleet.results.messages import machine_name, peers_in_words, step_in_words
from benchfleet.results.views.nights import (
    Night,
    excluded_campaigns,
    fallen_silent,
    latest_campaigns,
    open_causes,
)
from benchfleet.results.views.trials import read_findings
from benchfleet.schema.outcome import CampaignRecord
from benchfleet.settings import Settings
from benchfleet.store.warehouse.rows import ChangeRow, SickHostRow
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_fleet, suite_files
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Cell, Columns, Link, Table, Tone
from benchfleet.web.source import Source

# A scheduled campaign may start this late before it counts as missed.
_GRACE = timedelta(minutes=30)


class Item(NamedTuple):
    """One thing that needs attention."""

    kind: str
    tone: Tone
    what: str
    link: Link | None
    evidence: str
    remedy: str | None = None
    change_id: str | None = None


def attention_table(items: Sequence[Item], title: str = "Worst first", name: str = "attention") -> Table:
    """Returns the table of these items, in their order."""
    columns: Columns = {
        "Kind": lambda item: Cell(item.kind, tone=item.tone),
        "What": lambda item: Cell(item.what, link=item.link),
        "Evidence, and what to do": lambda item: Cell(
            item.evidence,
            detail=item.remedy,
            is_prose=True,
            more={"Why": Link.to("why", change=item.change_id)} if item.change_id else {},
        ),
    }
    return Table(name, title, items, columns, most_shown=25)


def project_items(source: Source, wanted: Filter) -> Iterator[Item]:
    """Yields the suites whose files are broken, and those with no campaign since they were last due."""
    files = [source.settings.include / "fleet.yaml", *suite_files(source.settings.include)]
    suites = _checked_suites(
        source.settings, tuple((path, path.stat().st_mtime) for path in files if path.exists())
    )
    suites = [s for s in suites if s.name in wanted.values.get("suite", [s.name]) and source.may_see(s.name)]
    for suite in (suite for suite in suites if suite.error):
        yield Item("broken", "bad", f"The suite {suite.name} can't run", None, suite.error)
    if not (scheduled := [suite for suite in suites if suite.schedule]):
        return
    starts = [(name, in_utc(row.started_at)) for name, row in latest_campaigns(source, wanted).items()]
    starts += campaign_starts(source.results.store).values()
    for suite in scheduled:
        now = (datetime.now(UTC) - _GRACE).astimezone(ZoneInfo(suite.timezone))
        due = croniter(suite.schedule, now).get_prev(datetime).astimezone(UTC)
        # A suite that has never run is not late if its file was saved after it was due.
        saved_at = datetime.fromtimestamp(suite.saved_s, UTC)
        if max((at for name, at in starts if name == suite.name), default=saved_at) < due:
            evidence = f"It was due at {due:%Y-%m-%d %H:%M} UTC, and has had no campaign since."
            remedy = (
                "Check that Airflow is up and that its DAG isn't paused. `benchfleet doctor` looks for both."
            )
            yield Item("missed", "bad", f"The suite {suite.name} didn't run", None, evidence, remedy)


class _SuiteFile(NamedTuple):
    name: str
    saved_s: float
    error: str
    schedule: str | None = None
    timezone: str = "UTC"


@lru_cache(maxsize=8)
def _checked_suites(settings: Settings, saved: tuple[tuple[Path, float], ...]) -> list[_SuiteFile]:
    """Reads and plans the suites as their DAGs do. The files' times keep the cache from going stale."""
    fleet, saved_s, checked = cache(partial(read_fleet, settings.include)), dict(saved), []
    paths = [path for path in saved_s if path.parent != settings.include]
    for path, name, suite, error in LastGoodParse.load(settings).read_suites(paths):
        if suite:
            try:
                hosts = fleet()
                with located(path):
                    Campaign.plan(suite, path, hosts, CampaignRequest(), "", datetime.now(UTC), "check")
            except BadInput as mistake:
                error = str(mistake)
        schedule = (suite.schedule, suite.timezone) if suite and not error else ()
        checked.append(_SuiteFile(name, saved_s[path], error, *schedule))
    return checked


def campaign_items(source: Source, campaigns: Iterable[CampaignRecord]) -> Iterator[Item]:
    """Yields the campaigns that failed, were cancelled or left trials unfinished, but no excluded one."""
    excluded_ids = excluded_campaigns(source)
    for row in (row for row in campaigns if row.campaign_id not in excluded_ids):
        what, link = f"Campaign {row.campaign_id}", Link.to("campaign", id=row.campaign_id)
        if row.problem:
            yield Item("failed", "bad", what, link, row.problem)
        elif row.cancelled:
            yield Item(
                "cancelled",
                "plain",
                what,
                link,
                row.unfinished or "Someone stopped it.",
                "Its page can resume it.",
            )
        elif row.unfinished:
            yield Item("unfinished", "bad", what, link, row.unfinished)


def silence_items(source: Source, wanted: Filter, night: Night, grace: timedelta) -> Iterator[Item]:
    """Yields the hosts and suites that used to run regularly and have stopped, unless they are drained."""
    for column, excused in (("host", source.drained_hosts()), ("suite", {r.suite for r in night.campaigns})):
        explained = {*night.trials[column], *excused}
        for name, last_at in fallen_silent(source, wanted, column, night.finished_at - grace).items():
            if name not in explained:
                evidence = f"It used to run regularly, and has had no trial since {last_at:%Y-%m-%d}."
                remedy = "If that is meant, mark it as drained in fleet.yaml." if column == "host" else None
                link = Link.to("history", **{column: name})
                yield Item("silent", "warning", f"The {column} {name}", link, evidence, remedy)


def cause_items(source: Source, changes: Sequence[ChangeRow], signs: Sequence[SickHostRow]) -> Iterator[Item]:
    """Yields a line for each cause: sick hosts, open regressions, other changes, then settled ones."""
    unsettled = [row for row in changes if row.state is None and not row.accepted]
    settled = [row for row in changes if row.state != "open" and (row.state or row.accepted)]
    drained = source.drained_hosts() if signs else set()
    for cause in (*open_causes(changes, signs), *causes(unsettled), *causes(settled)):
        yield _sick_host_item(cause, cause.lead.host in drained) if cause.signs else _step_item(cause)


def _sick_host_item(cause: Cause, is_drained: bool) -> Item:
    largest = cause.lead
    others = f" It shows in {fmt.counted(cause.cases, 'case')}." if cause.cases > 1 else ""
    move, peers = step_in_words(largest), peers_in_words(largest.metric, largest.peers_change_pct)
    if largest.symptom == "hotter":
        move, peers = f"{largest.after - largest.before:+.0f} °C", ""
    since = f"since {largest.first_at:%Y-%m-%d} in {fmt.name_of_case(largest)}"
    evidence = f"{fmt.metric_name(largest.metric)} {move} {since}{peers}.{others}"
    machine, symptoms = machine_name(largest.host, largest.node), fmt.some(s.symptom for s in cause.signs)
    link = Link.to("fleet", host=largest.host)
    # Only a step has trials on either side of it.
    change_id = (Cause(cause.changes).lead if cause.changes else largest).change_id
    if is_drained:
        return Item("drained", "plain", f"{machine} was {symptoms}", link, evidence, None, change_id)
    way_out = "have the pool's scheduler drain it" if largest.node else "mark it as drained in fleet.yaml"
    leads = _commonest_lead(cause.changes)
    remedy = f"{leads}Check its cooling and settings, or {way_out}. {_how_to_accept(cause)}"
    return Item("sick host", "bad", f"{machine} is {symptoms}", link, evidence, remedy, change_id)


def _step_item(cause: Cause) -> Item:
    lead = cause.lead
    host = None if lead.scope == "fleet" else lead.host
    place = " on the fleet" if lead.scope == "fleet" else f" on {host}" if host else ""
    what = (
        fmt.name_of_case(lead) if cause.cases == 1 else f"{cause.cases:,} cases of {lead.suite or 'no suite'}"
    )
    moves = ", ".join(
        f"{fmt.metric_name(name)} {step_in_words(middle_sized(rows))}"
        for name, rows in cause.by_metric().items()
    )
    # A host that has since fallen sick must not say where the fleet now stands.
    rows = sorted(cause.by_metric()[lead.metric], key=lambda row: row.standing_pct or 0)
    state = fmt.state_in_words(rows[len(rows) // 2])
    evidence = f"{moves} from {lead.first_at:%Y-%m-%d}{', ' * bool(state)}{state}."
    if cause.cases > 1:
        evidence += f" These are the middle sizes, in {fmt.some(row.job for row in cause.changes)}."
    kind = "undone" if lead.state == "undone" else way_in_words(lead)
    remedy = _commonest_lead(cause.changes) + (_how_to_accept(cause) if lead.state == "open" else "")
    link = Link.to("history", case=lead.case_id, host=host)
    return Item(kind, fmt.tone_of(lead), what + place, link, evidence, remedy, lead.change_id)


def _commonest_lead(changes: Sequence[ChangeRow]) -> str:
    leads = Counter(filter(None, (row.environment_changes for row in changes)))
    return "".join(f"Also changed: {fmt.with_short_hashes(words)}. " for words, _ in leads.most_common(1))


def _how_to_accept(cause: Cause) -> str:
    return f"If it is meant: `benchfleet accept {cause.lead.change_id}{' --all-cases' * (cause.cases > 1)}`"


def finding_items(source: Source, trials: pd.DataFrame, verdict: str) -> Iterator[Item]:
    """Yields each distinct finding that gave trials this verdict, with a link to the first such trial."""
    judged = trials[trials["verdict"] == verdict].set_index("trial_id")
    for alike in group_findings(read_findings(source, judged.index, verdict)):
        rows, first = judged[judged.index.isin([finding.trial_id for finding in alike])], alike[0]
        what = f"{first.code}: {fmt.counted(len(rows), 'trial')} of {fmt.some(rows['job'])}{_on_hosts(rows)}"
        evidence = "In one of them: " * any(row.evidence != first.evidence for row in alike) + first.evidence
        link = Link.to("trial", id=first.trial_id)
        yield Item(verdict, fmt.VERDICT_TONES[verdict], what, link, evidence, first.remedy)


def unstable_items(nights: pd.DataFrame) -> Iterator[Item]:
    """Yields each case that has no mean on some host because its night was unstable."""
    evidence = "Its durations drift or split into groups, so it has no mean."
    remedy = "Look for what differs between its trials, such as a cache that fills."
    for case_id, rows in nights[nights["unstable"]].groupby("case_id"):
        what = fmt.name_of_case(next(rows.itertuples())) + _on_hosts(rows)
        yield Item("unstable", "warning", what, Link.to("history", case=str(case_id)), evidence, remedy)


def _on_hosts(rows: pd.DataFrame) -> str:
    return f" on {hosts}" if (hosts := fmt.some(rows["host"])) else ""
