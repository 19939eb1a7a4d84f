"""What should have run and didn't: broken suites, missed schedules, and hosts and suites that fell silent."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from croniter import croniter

from benchfleet.campaign.storage import campaign_starts
from benchfleet.clock import in_utc
from benchfleet.errors import BadInput, located
from benchfleet.results.filters import Filter
from benchfleet.store.warehouse.schema import campaigns, case_statistics
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_fleet, read_suite, suite_files
from benchfleet.web.source import Source
from benchfleet.web.wording import SAMPLE_SOURCE

_GRACE = timedelta(minutes=30)
_REMEMBERED = timedelta(days=30)
_FEWEST_NIGHTS = 5


@dataclass(frozen=True)
class SuiteFile:
    name: str
    error: str | None = None
    schedule: str | None = None
    timezone: str = "UTC"
    saved_at: datetime | None = None


def suites_in_project(source: Source, wanted: Filter) -> list[SuiteFile]:
    fleet = source.include / "fleet.yaml"
    fleet_saved_s = fleet.stat().st_mtime if fleet.exists() else 0
    files = [path for path in suite_files(source.include) if path.exists()]
    found = (_read(path, path.stat().st_mtime, fleet_saved_s) for path in files)
    named = (suite for suite in found if suite.name in wanted.values.get("suite", [suite.name]))
    return [suite for suite in named if source.visitor.may("results", suite.name)]


@lru_cache(maxsize=1024)
def _read(path: Path, saved_s: float, _fleet_saved_s: float) -> SuiteFile:
    name = path.stem
    try:
        suite = read_suite(path)
        name = suite.name
        if suite.schedule:
            fleet = read_fleet(path.parents[1])
            with located(path):
                Campaign.plan(suite, path, fleet, CampaignRequest(), "", datetime.now(UTC), "check")
    except BadInput as error:
        return SuiteFile(name, str(error))
    return SuiteFile(name, None, suite.schedule, suite.timezone, datetime.fromtimestamp(saved_s, UTC))


def missed(source: Source, suites: list[SuiteFile], now: datetime) -> Iterator[tuple[str, datetime]]:
    """Each scheduled suite with no campaign since it was last due, and when that was."""
    scheduled = [suite for suite in suites if suite.schedule]
    latest = sa.select(campaigns.c.suite, sa.func.max(campaigns.c.started_at)).group_by(campaigns.c.suite)
    starts = [(suite, in_utc(at)) for suite, at in source.rows(latest)]
    starts += campaign_starts(source.results.store).values() if scheduled else ()
    for suite in scheduled:
        due = croniter(suite.schedule, (now - _GRACE).astimezone(ZoneInfo(suite.timezone))).get_prev(datetime)
        own = [at for name, at in starts if name == suite.name]
        was_added_since = not own and suite.saved_at and suite.saved_at > due
        if not was_added_since and all(at < due for at in own):
            yield suite.name, due.astimezone(UTC)


def silent(source: Source, wanted: Filter, column: str, at: datetime) -> dict[str, datetime]:
    """The hosts or suites that used to run regularly and had stopped by then, each with its last night."""
    summary = case_statistics.c
    if wanted.values.keys() - {"suite", "host"}:
        return {}
    query = sa.select(summary[column], sa.func.max(summary.started_at)).where(
        summary.started_at.between(at - 2 * _REMEMBERED, at + timedelta(days=1)),
        summary.source != SAMPLE_SOURCE,
        summary[column].is_not(None),
        *(summary[name].in_(values) for name, values in wanted.values.items()),
    )
    nights: dict[str, dict[object, datetime]] = {}
    rows = source.rows(query.group_by(summary[column], summary.campaign_id, summary.night))
    for name, start in sorted((name, in_utc(start)) for name, start in rows):
        nights.setdefault(name, {})[start.date()] = start
    found = {}
    for name, starts in (
        (name, list(own.values())) for name, own in nights.items() if len(own) >= _FEWEST_NIGHTS
    ):
        usual_s = median((later - start).total_seconds() for start, later in pairwise(starts))
        if timedelta(seconds=0.9 * usual_s) < at - starts[-1] < _REMEMBERED:
            found[name] = starts[-1]
    return found
