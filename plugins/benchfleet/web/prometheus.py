"""The latest results and the fleet's state, for Prometheus. What wasn't measured has no sample."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from benchfleet.clock import in_utc
from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.views.nights import (
    excluded_campaigns,
    excluded_starts,
    latest_campaigns,
    latest_nights,
    open_causes,
    read_answers,
)
from benchfleet.store.warehouse.rows import CaseStatistics, ChangeRow
from benchfleet.suite.base import settings_in_words
from benchfleet.suite.files import read_fleet
from benchfleet.web.source import Source

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
GAUGES = {
    "case_duration_seconds": "The mean of the trusted trials on the case's latest night.",
    "case_throughput": "The same for throughput, in the label's unit.",
    "case_gpu_energy_joules": "The same for GPU energy.",
    "case_trials": "That night's trials, by verdict.",
    "case_last_run_timestamp_seconds": "When that night began.",
    "campaign_last_start_timestamp_seconds": "When the suite's latest finished campaign began.",
    "campaign_failed": "1 if that campaign failed or left trials unfinished, unless by Cancel or excluded.",
    "campaign_excluded": "1 if that campaign was excluded, so the cases' gauges are of an earlier one.",
    "open_regressions": "Causes of regressions that have been neither accepted nor undone.",
    "host_sick": "1 if the latest analysis found the host, or one of its nodes, sick, and it is not drained.",
    "host_drained": "1 if fleet.yaml marks it as drained.",
    "host_last_run_timestamp_seconds": "When its latest case began, or its latest excluded trial.",
}
# A case that hasn't run for this long before its suite's newest night is no longer exported.
_KEPT = timedelta(days=14)
_Sample = tuple[str, dict[str, str], float | None]


def exposition(source: Source) -> bytes:
    """Returns every gauge in Prometheus's text format."""
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()
    wanted = replace(source.everything, without_sample=True)
    nights, (changes, signs) = latest_nights(source, wanted, _KEPT), read_answers(source, wanted)
    of_hosts = _of_hosts(source, wanted, nights, {sign.host for sign in signs} - source.drained_hosts())
    for name, labels, value in (*_of_cases(nights), *_of_suites(source, wanted, changes), *of_hosts):
        if value is not None:
            if name not in gauges:
                gauges[name] = Gauge(name, GAUGES[name], labels, "benchfleet", registry=registry)
            gauges[name].labels(**labels).set(value)
    return generate_latest(registry)


def _of_cases(nights: list[CaseStatistics]) -> Iterator[_Sample]:
    for row in nights:
        # Not `job`, which Prometheus keeps for the name of what it scrapes.
        labels = {"suite": row.suite or "", "benchmark": row.job, "host": row.host or ""}
        labels |= {"parameters": settings_in_words(row.parameters), "history_id": row.history_id}
        yield "case_duration_seconds", labels, row.duration_mean_s
        yield "case_throughput", labels | {"unit": row.throughput_unit or ""}, row.throughput_mean
        yield "case_gpu_energy_joules", labels, row.gpu_energy_mean_j
        yield "case_last_run_timestamp_seconds", labels, _timestamp_s(row.started_at)
        counts = {"trusted": row.trusted_trials, "suspect": row.suspect_trials}
        for verdict, trials in (counts | {"rejected": row.trials - sum(counts.values())}).items():
            yield "case_trials", labels | {"verdict": verdict}, trials


def _of_suites(source: Source, wanted: Filter, changes: list[ChangeRow]) -> Iterator[_Sample]:
    latest, excluded_ids = latest_campaigns(source, wanted, finished=True), excluded_campaigns(source)
    open_counts = Counter(cause.lead.suite or "" for cause in open_causes(changes))
    for suite in sorted({*latest, *(row.suite or "" for row in changes)}):
        yield "open_regressions", {"suite": suite}, open_counts[suite]
    for suite, row in latest.items():
        is_excluded = row.campaign_id in excluded_ids
        has_failed = bool(row.problem or (row.unfinished and not row.cancelled))
        yield "campaign_last_start_timestamp_seconds", {"suite": suite}, _timestamp_s(row.started_at)
        yield "campaign_failed", {"suite": suite}, has_failed and not is_excluded
        yield "campaign_excluded", {"suite": suite}, is_excluded


def _of_hosts(
    source: Source, wanted: Filter, nights: list[CaseStatistics], sick: set[str]
) -> Iterator[_Sample]:
    starts = [(row.host, in_utc(row.started_at)) for row in nights if row.host and row.started_at]
    # A host that has long been gone is not brought back by its excluded trials.
    since = min((at for _, at in starts), default=None)
    latest = dict(sorted([*starts, *excluded_starts(source, replace(wanted, since=since), "host")]))
    for host in sorted({*latest, *sick}):
        yield "host_sick", {"host": host}, host in sick
        yield "host_last_run_timestamp_seconds", {"host": host}, _timestamp_s(latest.get(host))
    with suppress(BadInput):
        for host, entry in read_fleet(source.settings.include).hosts.items():
            yield "host_drained", {"host": host}, bool(entry.drained)


def _timestamp_s(moment: datetime | None) -> float | None:
    return in_utc(moment).timestamp() if moment else None
