"""The changes and sick hosts that the latest analysis stored."""

from collections.abc import Collection, Iterable
from typing import Any

from benchfleet.results.causes import way_in_words
from benchfleet.results.filters import Filter
from benchfleet.store.warehouse.schema import changes, sick_hosts
from benchfleet.web.content import Tone
from benchfleet.web.source import Source


def read_changes(source: Source, wanted: Filter, history_ids: Collection[str] | None) -> list[Any]:
    """Newest first, on the wanted hosts and dates."""
    query = changes.select().order_by(changes.c.first_at.desc(), changes.c.change_id)
    if history_ids is not None:
        query = query.where(changes.c.history_id.in_(history_ids))
    if wanted.since:
        query = query.where(changes.c.first_at >= wanted.since)
    if wanted.until:
        query = query.where(changes.c.first_at <= wanted.until)
    return [row for row in source.rows(query) if wanted.has_host(row.host)]


def read_sick_hosts(source: Source, wanted: Filter, history_ids: Collection[str] | None) -> list[Any]:
    """The largest sign first."""
    query = sick_hosts.select().order_by(sick_hosts.c.change_id)
    if history_ids is not None:
        query = query.where(sick_hosts.c.history_id.in_(history_ids))
    if wanted.until:
        query = query.where(sick_hosts.c.first_at <= wanted.until)
    rows = [row for row in source.rows(query) if wanted.has_host(row.host)]
    return sorted(rows, key=lambda row: -abs(row.change_pct))


def one_per_event(rows: Iterable[Any]) -> list[Any]:
    """A change of the fleet is stored for each host, a night or two apart. This keeps the middling one."""
    events: list[list[Any]] = []
    latest: dict[tuple[str, str, str, bool], list[Any]] = {}
    for row in rows:
        key = row.history_id, row.metric, way_in_words(row), row.accepted
        if row.scope != "fleet":
            events.append([row])
        elif key in latest and (latest[key][-1].first_at - row.first_at).days <= 2:
            latest[key].append(row)
        else:
            latest[key] = [row]
            events.append(latest[key])
    return [
        sorted(event, key=lambda row: (row.first_at, row.change_pct or row.difference))[len(event) // 2]
        for event in events
    ]


def tone_of(change: Any) -> Tone:
    return "plain" if change.accepted or change.worse is None else "bad" if change.worse else "good"
