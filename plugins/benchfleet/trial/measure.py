"""The measured run: a job with the sensors around it, from a ready trial to its record and measurement."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.raw_format import (
    EVENTS_FILE,
    HOOKS_FILE,
    OUTPUT_FILE,
    PROBE_FILE,
    RECORD_FILE,
    encode,
    sha256_of,
)
from benchfleet.schema.record import GpuRecord, IdleReading, MemoryReading, ProcessOwner, Record
from benchfleet.suite.base import canonical_json, digest
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import GpuClocks, Tuning
from benchfleet.suite.placeholders import fill
from benchfleet.trial.cooldown import idle_without_waiting
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.figures.job_report import JobReport, replay_events
from benchfleet.trial.host.diagnosis import host_record
from benchfleet.trial.host.limits import Usage, host_limits, job_limits, starvation
from benchfleet.trial.host.tuning import requested_values
from benchfleet.trial.launch.base import EarlyStop, JobExit, Runner, follow_job
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.process import has_trial_id
from benchfleet.trial.listener import OutputListener
from benchfleet.trial.node import Preparation
from benchfleet.trial.parsers.registry import make_parser
from benchfleet.trial.probe.folder import ended_in_inspection
from benchfleet.trial.provision import check_may_start
from benchfleet.trial.sensors.activity import JobMemory
from benchfleet.trial.sensors.rapl import DOMAINS
from benchfleet.trial.sensors.sampler import SETTLE_S, Sampler, SpooledRows

_HOOK_TIMEOUT_S = 3600
_CLOCK_STEP_MHZ = 15  # The driver rounds a locked clock to its nearest step.


@dataclass(frozen=True)
class ObservedRun:
    """What was observed of a job, before any figure is worked out from it."""

    started_at: datetime
    job_exit: JobExit
    sampler: Sampler
    listener: OutputListener
    output: JobOutput
    job_memory: Sequence[MemoryReading] = ()
    rank_count: int = 0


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
    fields = host_record(node.settings.host_root, job_limits(trial)) | {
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
        _run_hooks(launcher, "before", folder, described.findings)
        drift = node.tuner.drift(tuning, gpu_uuids)
        check_may_start(node, trial)
        throttled_before_s = job_limits(trial).throttled_s
        run = _run_job(launcher, folder)
        described.findings += _starved(launcher, run, throttled_before_s)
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
            _run_hooks(launcher, "after", folder, described.findings)
        except BenchfleetError as error:
            described.findings.append(make_finding("after_failed", mask(str(error))))
    status, reason = run.job_exit.status(run.output)
    if status != "succeeded" and not run.job_exit.interruption and ended_in_inspection(folder / PROBE_FILE):
        evidence = mask(f"After its last measured step: {reason}")
        described.findings.append(make_finding("inspection_failed", evidence))
        status, reason = "succeeded", None
    if status == "succeeded" and (loss := _gpu_loss(run.sampler)):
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
    record.probe, record.may_diverge = launcher.probe.options, launcher.job.may_diverge
    return save_and_derive(record, folder, run.listener.progress)


def _run_hooks(launcher: Launcher, when: str, folder: Path, findings: list[Finding]) -> None:
    """Runs the job's `before` or `after` commands, and raises an error at the first that fails."""

    def stop_reason() -> str | None:
        return launcher.node.stop_reason if when == "before" else None  # A cancelled trial still cleans up.

    for command in getattr(launcher.job, when):
        runner = launcher.hook_runner(command)
        status, reason = launcher.run_unmeasured(runner, folder / HOOKS_FILE, _HOOK_TIMEOUT_S, stop_reason)
        if (ended := runner.wait(0)) and ended.leftovers:
            names = ", ".join(sorted(set(ended.leftovers))[:10])
            evidence = f"The `{when}` command {command[0]} left {names} running, which was ended with it."
            findings.append(make_finding("background_ended", launcher.env_values.mask_text(evidence)))
        if status != "succeeded":
            error = TrialNotRun if status == "cancelled" else BenchfleetError
            raise error(f"The `{when}` command {command[0]} failed. {reason}")


def _run_job(launcher: Launcher, folder: Path) -> ObservedRun:
    """Runs the job with the sensors sampling around it, and writes the raw files to `folder`."""
    node, job, settings = launcher.node, launcher.job, launcher.trial.case.settings
    clock, rates, gpus, limit = node.clock, settings.sampling, launcher.selection.gpus, launcher.trial.limit
    if gpus and not launcher.preparation.has_action("cooldown"):
        rules = launcher.trial.suite.cooldown
        launcher.preparation.idle = idle_without_waiting(gpus, rules, node.rest, clock)
    with ExitStack() as cleanup:
        runner = launcher.job_runner()
        cleanup.callback(runner.close)
        owner_of = partial(_owner_of, runner, launcher)
        sampler = Sampler(gpus, node.settings.host_root, folder, rates, clock, owner_of)
        cleanup.callback(sampler.stop)
        memory = JobMemory(lambda pid: has_trial_id(pid, launcher.trial.id) or runner.owns(pid))
        cleanup.callback(memory.stop)
        report = JobReport(settings.target_accuracy, on_edge=sampler.edge)
        masks = (launcher.env_values.mask_text, launcher.secrets.mask_text)
        limit_bytes = job.output_limit_mb * 1e6
        parser = make_parser(job.parser, launcher.trial.suite.metrics)
        listener = OutputListener(parser, report, folder, clock, *masks, limit_bytes)
        hear = (lambda _: None) if job.parser.file else listener.hear
        output = JobOutput(folder / OUTPUT_FILE, launcher.secrets, int(limit_bytes), hear, node.echo)

        def interruption() -> EarlyStop | None:
            if loss := _gpu_loss(sampler):
                return "failed", loss
            if limit and clock.now() >= limit[0]:
                return "cancelled", limit[1]
            return ("cancelled", node.stop_reason) if node.stop_reason else None

        try:
            sampler.start()
            _sleep_unless_stopped(launcher, rates.margin_before_s)
            node.check_stop()
            node.peers.meet("is ready")
            met_s = clock.monotonic_s()
            sampler.job_starts()
            started_at = clock.now()
            runner.start(output.add)
            memory.start()
            job_exit = follow_job(runner, settings.timeout_s, clock, interruption)
            span_s = _span_of_all_nodes(launcher, job_exit, met_s) if node.peers.are_several else {}
        except BenchfleetError:  # The job's end is unknown, as when Docker is lost. Its files still tell.
            cleanup.close()
            output.close()
            sampler.close()
            listener.close()
            node.rest.job_exited()
            raise
        sampler.job_ended()
        node.rest.job_exited(job_exit.process.ended_s)
        runner.close()
        # Only a closed runner knows of the job's leftovers and their CPU time.
        job_exit = replace(job_exit, process=replace(runner.wait(0) or job_exit.process, **span_s))
        # Long enough for the counter's next tick, and for a power reading that is not stale.
        clock.sleep(SETTLE_S + min(rates.power_interval_s, 1) if gpus else 0)
        _sleep_unless_stopped(launcher, job_exit.process.ended_s + rates.margin_after_s - clock.monotonic_s())
    output.close()
    if job.parser.file:
        try:
            listener.read_file(launcher.trial_dir / fill(job.parser.file, launcher.values))
        except OSError as error:
            listener.note_unreadable(f"{error.filename}: {error.strerror}")
    sampler.close()
    listener.close()
    job_memory = memory.readings(job_exit.process.started_s)
    return ObservedRun(started_at, job_exit, sampler, listener, output, job_memory, memory.rank_count)


def _starved(launcher: Launcher, run: ObservedRun, throttled_before_s: float) -> list[Finding]:
    """Returns a finding for each limit that held back a job that ran to its end."""
    limits, process = job_limits(launcher.trial), run.job_exit.process
    usage = Usage(
        duration_s=process.ended_s - process.started_s,
        cpu_s=process.cpu_s,
        throttled_s=limits.throttled_s - throttled_before_s,
        memory_peak_bytes=run.job_memory[-1].peak_bytes if run.job_memory else 0,
        has_gpus=bool(launcher.selection.ids),
    )
    reasons = starvation(limits, usage, host_limits(launcher.node.settings.host_root))
    return [] if process.code else [make_finding("starved", reason) for reason in reasons]


def _gpu_loss(sampler: Sampler) -> str | None:
    """Returns the reason for failing a trial that has lost one of its GPUs, or None."""
    lost = next((watch for watch in sampler.watches if watch.lost), None)
    return f"GPU {lost.gpu.info.index} was lost: {lost.lost}." if lost else None


def _span_of_all_nodes(launcher: Launcher, job_exit: JobExit, met_s: float) -> dict[str, Any]:
    """Waits for the last node's exit. Returns that and the first node's start, on this node's clock.

    The nodes tell each other only times since they met, so their clocks needn't agree.
    """
    peers, clock, own_exit = launcher.node.peers, launcher.node.clock, job_exit.process
    if job_exit.interruption or own_exit.code:
        peers.fail(job_exit.interruption[0] if job_exit.interruption else "failed")
    spans_s = peers.gather("has exited", [own_exit.started_s - met_s, own_exit.ended_s - met_s])
    ended_s = met_s + max(end_s for _, end_s in spans_s)
    clock.sleep(ended_s - clock.monotonic_s())  # This clock may run a little slow.
    return {"started_s": met_s + min(start_s for start_s, _ in spans_s), "ended_s": ended_s}


def _sleep_unless_stopped(launcher: Launcher, seconds: float) -> None:
    clock = launcher.node.clock
    until_s = clock.monotonic_s() + seconds
    while not launcher.node.stop_reason and (left_s := until_s - clock.monotonic_s()) > 0:
        clock.sleep(min(left_s, 0.25))


def _owner_of(runner: Runner, launcher: Launcher, pid: int) -> ProcessOwner:
    """Returns whose a GPU's process is. From a container, the driver's PIDs show only under the host root."""
    proc = launcher.node.settings.host_root / "proc"
    if runner.owns(pid) or has_trial_id(pid, launcher.trial.id, proc):
        return "job"
    with suppress(OSError):
        # A process that is exiting has lost its environment, and with it the trial's mark.
        if (proc / str(pid) / "cmdline").read_bytes():
            return "stranger"
    return "unknown"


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
        rank_count=run.rank_count,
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
    report.add_processes(record, folder.joinpath)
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
    left_bytes, secrets = launcher.job.keep_limit_mb * 1e6, launcher.secrets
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
            secrets.copy_masked(path, target)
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
