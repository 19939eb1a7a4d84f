"""Writing down what was seen of a run, and working its figures out from what was written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from benchfleet.atomic import write_atomically
from benchfleet.schema.finding import Finding
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import EVENTS_FILE, PROBE_FILE, RECORD_FILE, encode, sha256_of
from benchfleet.schema.record import IdleReading, Record
from benchfleet.suite.fleet import Host
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.events import replay_events
from benchfleet.trial.figures.incidents import make_finding
from benchfleet.trial.figures.progress import JobReport
from benchfleet.trial.observe.run import ObservedRun
from benchfleet.trial.prepare.preparation import Preparation
from benchfleet.trial.probe.ranks import read_ranks
from benchfleet.trial.sensors.rapl import DOMAINS
from benchfleet.trial.sensors.spool import SpooledRows


def build_record(
    run: ObservedRun,
    described: Measurement,
    preparation: Preparation,
    baselines: Mapping[str, IdleReading],
    entry: Host,
) -> Record:
    sampler, before, after = run.sampler, run.sampler.start_activity, run.sampler.end_activity
    described.started_at, described.exit_code = run.started_at, run.ending.exit.code
    described.findings += _faults_of_recording(run)
    return Record(
        described=described,
        started_s=run.ending.exit.started_s,
        duration_s=run.duration_s,
        paused_s=run.ending.paused_s,
        exit_late_s=run.ending.exit_late_s,
        job_was_stopped=run.ending.exit.was_stopped,
        heard=run.listener.heard,
        gpus=[
            watch.record(preparation.idle.get(watch.gpu.info.uuid), baselines.get(watch.gpu.info.uuid))
            for watch in sampler.watches
        ],
        power_interval_s=sampler.rates.power_interval_s,
        sampler_failed=sampler.error is not None,
        rapl_problems={domain: problem for domain in DOMAINS if (problem := sampler.rapl.problem(domain))},
        job_cpu_s=run.ending.exit.cpu_s,
        host_cpu_busy_s=_growth(before.cpu_busy_s, after.cpu_busy_s),
        host_cpu_total_s=_growth(before.cpu_total_s, after.cpu_total_s),
        rest_s=preparation.rest_s,
        price_usd_per_hour=entry.price_usd_per_hour,
        grid_g_co2_per_kwh=entry.grid_g_co2_per_kwh,
        job_memory=list(run.job_memory),
    )


def save_and_derive(record: Record, folder: Path, as_heard: JobReport) -> Measurement:
    """`as_heard` stands in for the file of events where that is cut."""
    record.events_sha256 = sha256_of(folder / EVENTS_FILE)
    record.probe_sha256 = sha256_of(folder / PROBE_FILE) if (folder / PROBE_FILE).exists() else None
    write_atomically(folder / RECORD_FILE, encode(record))
    progress = as_heard
    if not record.heard.events_are_cut:
        with (folder / EVENTS_FILE).open(encoding="ascii") as lines:
            progress = replay_events(lines, record.described.target_accuracy)
    progress.ranks = read_ranks(folder / PROBE_FILE, record)
    return derive(record, SpooledRows(folder, record.started_s), progress)


def _faults_of_recording(run: ObservedRun) -> Iterator[Finding]:
    yield from (make_finding("rapl_wrap_lost", problem) for problem in run.sampler.rapl.lost_wraps())
    if run.sampler.error:
        yield make_finding("sampler_failed", f"The sampler stopped: {run.sampler.error!r}")
    if run.output.write_error:
        yield make_finding("output_cut", f"output.log is incomplete: {run.output.write_error.strerror}.")
    elif run.output.dropped_bytes:
        yield make_finding(
            "output_cut", f"output.log lacks {run.output.dropped_bytes:,} bytes from its middle."
        )


def _growth(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else after - before
