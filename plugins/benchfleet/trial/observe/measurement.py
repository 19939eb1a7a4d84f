"""From a trial that is ready to its record and its measurement."""

from __future__ import annotations

import glob
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.raw_format import EVENTS_FILE, PROBE_FILE, RECORD_FILE, encode, sha256_of
from benchfleet.schema.record import GpuRecord, IdleReading, Record
from benchfleet.suite.base import canonical_json, digest
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import GpuClocks, Tuning
from benchfleet.suite.placeholders import fill
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.figures.job_report import JobReport, replay_events
from benchfleet.trial.host.diagnosis import host_record
from benchfleet.trial.host.tuning import requested_values
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.node import Preparation
from benchfleet.trial.observe.run import ObservedRun, gpu_loss, run_hooks, run_job
from benchfleet.trial.probe.reading import ended_in_inspection, read_ranks
from benchfleet.trial.provision import check_may_start
from benchfleet.trial.sensors.rapl import DOMAINS
from benchfleet.trial.sensors.sampler import SpooledRows

_CLOCK_STEP_MHZ = 15  # The driver rounds a locked clock to its nearest step.


def describe_trial(launcher: Launcher) -> Measurement:
    """Returns a measurement that describes the trial, its host and its environment, with no figures yet."""
    node, trial, preparation = launcher.node, launcher.trial, launcher.preparation
    system, provided, settings = node.system, preparation.provided, trial.case.settings
    assert provided is not None
    cards = [gpu.info for gpu in launcher.selection.gpus]
    gpu_count = None if system.problem and settings.gpus is None else len(launcher.selection.ids)
    measurement = trial.unmeasured_on_node("cancelled", None)
    batch_size = preparation.batch_size or measurement.batch_size
    if batch_size is None and settings.global_batch_size:
        gpu_counts = node.peers.meet("counted its GPUs", gpu_count)
        if None not in gpu_counts:
            batch_size = settings.global_batch_size // sum(max(count, 1) for count in gpu_counts)
    fields = host_record(node.settings.host_root) | {
        "started_at": node.clock.now(),
        "batch_size": batch_size,
        "gpu_count": gpu_count,
        "gpu_name": ", ".join(dict.fromkeys(filter(None, (card.name for card in cards)))) or None,
        "gpu_uuids": ",".join(launcher.gpu_uuids) or None,
        "driver_version": system.driver_version,
        "cuda_version": system.cuda_version,
        "image_digest": provided.image_digest,
        "commits": canonical_json(provided.commits) if provided.commits else None,
        "packages_sha256": digest(provided.packages, 64) if provided.packages else None,
        "airflow_path": trial.airflow_path,
        "preparation": preparation.actions,
        "findings": [*measurement.findings, *preparation.findings],
        "environment": {
            "command": list(map(launcher.secrets.mask_text, launcher.command())),
            "env_names": sorted(launcher.job.env),
            "packages": provided.packages,
            "host_gpus": [asdict(gpu.info) for gpu in system.gpus],
            "cpu_settings": node.tuner.cpu_settings(),
            "sampling": settings.sampling.model_dump(),
        },
    }
    return measurement.model_copy(update=fields | trial.pod_columns())


def measure_job(launcher: Launcher, described: Measurement, folder: Path) -> Measurement:
    """Runs the job between its hooks, and returns `described` with the status and the figures."""
    node, trial, mask = launcher.node, launcher.trial, launcher.env_values.mask_text
    tuning, gpu_uuids = trial.case.suite.tuning, launcher.gpu_uuids
    launcher.empty_trial_dir()
    try:
        run_hooks(launcher, "before", folder, described.findings)
        drift = node.tuner.drift(tuning, gpu_uuids)
        check_may_start(node, trial)
        run = run_job(launcher, folder)
        drift |= node.tuner.drift(tuning, gpu_uuids)
        problems = _keep_files(launcher, folder)
        try:
            launcher.probe.collect(folder)
        except OSError as error:
            problems.append(f"the probe's files: {error.strerror}")
    except BenchfleetError as error:
        node.peers.fail("cancelled" if isinstance(error, TrialNotRun) else "failed")  # `after` can take long.
        raise type(error)(mask(str(error))) from None
    finally:
        node.free_reserve()
        try:
            run_hooks(launcher, "after", folder, described.findings)
        except BenchfleetError as error:
            described.findings.append(make_finding("after_failed", mask(str(error))))
    status, reason = run.job_exit.status(run.output)
    if status != "succeeded" and not run.job_exit.interruption and ended_in_inspection(folder / PROBE_FILE):
        evidence = mask(f"After its last measured step: {reason}")
        described.findings.append(make_finding("inspection_failed", evidence))
        status, reason = "succeeded", None
    if status == "succeeded" and (loss := gpu_loss(run.sampler)):
        status, reason = "failed", loss
    described.status, described.status_reason = node.peers.outcome(status, reason and mask(reason))
    if node.system.problem and trial.case.settings.gpus is None:
        described.findings.append(make_finding("gpu_unreadable", node.system.problem))
    if problems:
        described.findings.append(make_finding("files_not_kept", mask(f"{'; '.join(problems[:10])}.")))
    no_gpu = "The job has no GPU." if node.system.gpus else "This host has no GPU."
    record = build_record(run, described, launcher.preparation, node.rest.baselines(), trial.entry)
    record.described.findings += unmet_tuning(tuning, launcher.preparation, drift, record.gpus)
    note_locked_clocks(tuning, record.gpus)
    record.why_no_gpu = node.system.problem or no_gpu
    record.is_in_a_pod = trial.pod_image_id is not None
    record.asked_for_gpus = trial.case.settings.gpus is not None
    record.throughput_unit = launcher.job.parser.throughput_unit
    record.probe = launcher.probe.options
    return save_and_derive(record, folder, run.listener.progress)


def build_record(
    run: ObservedRun,
    described: Measurement,
    preparation: Preparation,
    baselines: Mapping[str, IdleReading],
    entry: Host,
) -> Record:
    """Returns the host's record of a run: what `derive` needs besides the samples and the events."""
    sampler, before, after = run.sampler, run.sampler.start_activity, run.sampler.end_activity
    process = run.job_exit.process
    described.started_at, described.exit_code = run.started_at, process.code
    described.findings += _faults_of_recording(run)
    return Record(
        described=described,
        started_s=process.started_s,
        duration_s=process.ended_s - process.started_s,
        paused_s=run.job_exit.paused_s,
        exit_late_s=run.job_exit.exit_late_s,
        job_was_stopped=process.was_stopped,
        heard=run.listener.heard,
        gpus=[
            watch.record(preparation.idle.get(watch.gpu.info.uuid), baselines.get(watch.gpu.info.uuid))
            for watch in sampler.watches
        ],
        power_interval_s=sampler.rates.power_interval_s,
        sampler_failed=sampler.error is not None,
        rapl_problems={domain: problem for domain in DOMAINS if (problem := sampler.rapl.problem(domain))},
        job_cpu_s=process.cpu_s,
        host_cpu_busy_s=_growth(before.cpu_busy_s, after.cpu_busy_s),
        host_cpu_total_s=_growth(before.cpu_total_s, after.cpu_total_s),
        rest_s=preparation.rest_s,
        price_usd_per_hour=entry.price_usd_per_hour,
        grid_g_co2_per_kwh=entry.grid_g_co2_per_kwh,
        job_memory=list(run.job_memory),
    )


def save_and_derive(record: Record, folder: Path, live_report: JobReport) -> Measurement:
    """Writes the record, and returns the measurement that follows from the folder's raw files.

    `live_report` stands in for the file of events where that is cut.
    """
    record.events_sha256 = sha256_of(folder / EVENTS_FILE)
    record.probe_sha256 = sha256_of(folder / PROBE_FILE) if (folder / PROBE_FILE).exists() else None
    write_atomically(folder / RECORD_FILE, encode(record))
    report = live_report
    if not record.heard.events_are_cut:
        with (folder / EVENTS_FILE).open(encoding="ascii") as lines:
            report = replay_events(lines, record.described.target_accuracy)
    report.ranks = read_ranks(folder / PROBE_FILE, record)
    return derive(record, SpooledRows(folder, record.started_s), report)


def unmet_tuning(
    tuning: Tuning, preparation: Preparation, drift: Mapping[str, str], cards: Sequence[GpuRecord]
) -> Iterator[Finding]:
    """Yields a finding for each setting that the job didn't run under. `drift` has those read back wrong."""
    actions = {action.action: action for action in preparation.actions}
    for name, value in requested_values(tuning).items():
        if name not in actions or not actions[name].done:
            detail = actions[name].detail if name in actions else "Not set."
            yield make_finding("host_not_tuned", f"{name}: {detail}")
        elif name in drift:
            yield make_finding("tuning_lost", f"{name} was set to {value}, and the job met {drift[name]}.")
        elif name == "gpu_clocks" and tuning.gpu_clocks_mhz:
            for card in cards:
                if name not in card.start_settings and not _ran_at(card, tuning.gpu_clocks_mhz):
                    seen = f"{card.memory_clock_max_mhz or 0:g},{card.clock_max_mhz or 0:g}"
                    evidence = f"GPU {card.index} had its clocks locked at {value}, and peaked at {seen}."
                    yield make_finding("tuning_lost", evidence)


def note_locked_clocks(tuning: Tuning, cards: Sequence[GpuRecord]) -> None:
    """Records locked clocks as a setting of each card that was seen to run at them. A lock can't be read."""
    if clocks := tuning.gpu_clocks_mhz:
        for card in cards:
            if _ran_at(card, clocks):
                card.start_settings.setdefault("gpu_clocks", requested_values(tuning)["gpu_clocks"])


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


def _ran_at(card: GpuRecord, clocks: GpuClocks) -> bool:
    pairs = ((card.memory_clock_max_mhz, clocks.memory), (card.clock_max_mhz, clocks.graphics))
    return all(peak is not None and abs(peak - requested) <= _CLOCK_STEP_MHZ for peak, requested in pairs)


def _keep_files(launcher: Launcher, folder: Path) -> list[str]:
    """Copies the wrapper's files and those in the job's `keep`. Returns what was left out, and why."""
    left_bytes = launcher.job.keep_limit_mb * 1e6
    problems: list[str] = []
    paths = [*filter(Path.is_file, launcher.wrapper_files), *_files_to_keep(launcher, problems)]
    for path in dict.fromkeys(paths):
        inside = next(filter(path.is_relative_to, (launcher.trial_dir, launcher.workdir)), None)
        name = path.relative_to(inside) if inside and ".." not in path.parts else Path(path.name)
        try:
            if (size_bytes := path.stat().st_size) > left_bytes:
                problems.append(f"{name} ({size_bytes:,} bytes) is past the limit")
                continue
            (target := folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
            left_bytes -= size_bytes
        except OSError as error:
            problems.append(f"{name}: {error.strerror}")
    return problems


def _files_to_keep(launcher: Launcher, problems: list[str]) -> Iterator[Path]:
    # Values are text, not patterns.
    values = {
        name: glob.escape(str(value)) if type(value) is str or isinstance(value, Path) else value
        for name, value in launcher.values.items()
    }
    for pattern in launcher.job.keep:
        whole = Path(glob.escape(str(launcher.trial_dir)), fill(pattern, values))
        matches = sorted(glob.glob(str(whole), recursive=True))  # noqa: PTH207
        if not matches:
            problems.append(f"nothing matches {pattern}")
        for path in map(Path, matches):
            yield from filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path])
