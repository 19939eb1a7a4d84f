"""The measured run: a job, and the sensors around it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Finding
from benchfleet.schema.raw_format import HOOKS_FILE, OUTPUT_FILE
from benchfleet.schema.record import MemoryReading, ProcessOwner
from benchfleet.suite.placeholders import fill
from benchfleet.trial.cooldown import idle_without_waiting
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.launch.base import EarlyStop, JobExit, Runner, follow_job
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.process import has_trial_id
from benchfleet.trial.observe.listener import OutputListener
from benchfleet.trial.parsers.registry import make_parser
from benchfleet.trial.sensors.activity import JobMemory
from benchfleet.trial.sensors.sampler import SETTLE_S, Sampler

_HOOK_TIMEOUT_S = 3600


@dataclass(frozen=True)
class ObservedRun:
    """What was observed of a job, before any figure is worked out from it."""

    started_at: datetime
    job_exit: JobExit
    sampler: Sampler
    listener: OutputListener
    output: JobOutput
    job_memory: Sequence[MemoryReading] = ()


def run_hooks(launcher: Launcher, when: str, folder: Path, findings: list[Finding]) -> None:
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


def run_job(launcher: Launcher, folder: Path) -> ObservedRun:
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
            if loss := gpu_loss(sampler):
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
    return ObservedRun(started_at, job_exit, sampler, listener, output, job_memory)


def gpu_loss(sampler: Sampler) -> str | None:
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
