"""The latest results and the fleet's state, for Prometheus. What wasn't measured has no sample."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from benchfleet.clock import in_utc
from benchfleet.errors import BadInput
from benchfleet.results.causes import causes, still_standing
from benchfleet.store.warehouse.schema import campaigns, case_statistics
from benchfleet.suite.base import settings_in_words
from benchfleet.suite.files import read_fleet
from benchfleet.web.reading.answers import read_changes, read_sick_hosts
from benchfleet.web.source import Source
from benchfleet.web.wording import SAMPLE_SOURCE

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
GAUGES = {
    "case_duration_seconds": "The mean of the trusted trials on the case's latest night.",
    "case_throughput": "The same for throughput, in the label's unit.",
    "case_gpu_energy_joules": "The same for GPU energy.",
    "case_trials": "That night's trials, by verdict.",
    "case_last_run_timestamp_seconds": "When that night began.",
    "campaign_last_start_timestamp_seconds": "When the suite's latest finished campaign began.",
    "campaign_failed": "1 if that campaign failed or left trials unfinished.",
    "open_regressions": "Causes of changes for the worse that still stand, and that nobody has accepted.",
    "host_sick": "1 if the latest analysis found the host, or one of its nodes, sick.",
    "host_drained": "1 if fleet.yaml marks it as drained.",
    "host_last_run_timestamp_seconds": "When its latest case began.",
}
_KEPT = timedelta(days=14)
Sample = tuple[str, dict[str, str], float | None]


def exposition(source: Source) -> bytes:
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()
    nights = _latest_nights(source)
    for name, labels, value in (*_of_cases(nights), *_of_suites(source), *_of_hosts(source, nights)):
        if value is not None:
            if name not in gauges:
                gauges[name] = Gauge(name, GAUGES[name], labels, "benchfleet", registry=registry)
            gauges[name].labels(**labels).set(value)
    return generate_latest(registry)


def _latest_nights(source: Source) -> list[Any]:
    """Of each history and host that ran within two weeks of its suite's newest, the oldest first."""
    summary = case_statistics.c
    is_own = summary.source != SAMPLE_SOURCE
    newest = sa.select(summary.suite, sa.func.max(summary.started_at)).where(is_own).group_by(summary.suite)
    windows = [
        summary.suite.is_not_distinct_from(suite) & (summary.started_at >= at - _KEPT)
        for suite, at in source.rows(newest)
        if at
    ]
    turn = sa.func.row_number().over(
        partition_by=[summary.history_id, summary.host], order_by=summary.started_at.desc()
    )
    recent = (
        sa.select(case_statistics, turn.label("turn")).where(is_own, sa.or_(sa.false(), *windows)).subquery()
    )
    return source.rows(sa.select(recent).where(recent.c.turn == 1).order_by(recent.c.started_at))


def _of_cases(nights: list[Any]) -> Iterator[Sample]:
    for row in nights:
        # Not `job`, which Prometheus keeps for the name of what it scrapes.
        labels = {"suite": row.suite or "", "benchmark": row.job, "host": row.host or ""}
        labels |= {"parameters": settings_in_words(row.parameters), "history_id": row.history_id}
        yield "case_duration_seconds", labels, row.duration_mean_s
        yield "case_throughput", labels | {"unit": row.throughput_unit or ""}, row.throughput_mean
        yield "case_gpu_energy_joules", labels, row.gpu_energy_mean_j
        yield "case_last_run_timestamp_seconds", labels, in_utc(row.started_at).timestamp()
        counts = {"trusted": row.trusted_trials, "suspect": row.suspect_trials}
        for verdict, trials in (counts | {"rejected": row.trials - sum(counts.values())}).items():
            yield "case_trials", labels | {"verdict": verdict}, trials


def _of_suites(source: Source) -> Iterator[Sample]:
    ran = campaigns.c
    ended = sa.select(ran.suite, ran.started_at, ran.problem, ran.unfinished).order_by(ran.started_at)
    latest = {
        row.suite: row
        for row in source.rows(ended.where(ran.finished_at.is_not(None), ran.experiment.is_(None)))
    }
    changes = read_changes(source, source.everything, None)
    standing = Counter(cause.lead.suite or "" for cause in causes(still_standing(changes)))
    for suite in sorted({*latest, *(row.suite or "" for row in changes)} - {SAMPLE_SOURCE}):
        yield "open_regressions", {"suite": suite}, standing[suite]
        if row := latest.get(suite):
            yield (
                "campaign_last_start_timestamp_seconds",
                {"suite": suite},
                in_utc(row.started_at).timestamp(),
            )
            yield "campaign_failed", {"suite": suite}, bool(row.problem or row.unfinished)


def _of_hosts(source: Source, nights: list[Any]) -> Iterator[Sample]:
    sick = {
        sign.host for sign in read_sick_hosts(source, source.everything, None) if sign.suite != SAMPLE_SOURCE
    }
    latest = {row.host: in_utc(row.started_at).timestamp() for row in nights if row.host}
    for host in sorted({*latest, *sick}):
        yield "host_sick", {"host": host}, host in sick
        yield "host_last_run_timestamp_seconds", {"host": host}, latest.get(host)
    with suppress(BadInput):
        for host, entry in read_fleet(source.include).hosts.items():
            yield "host_drained", {"host": host}, bool(entry.drained)
