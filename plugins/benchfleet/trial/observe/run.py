"""The measured run: a job, and the sensors around it."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Finding
from benchfleet.schema.raw_format import HOOKS_FILE, OUTPUT_FILE
from benchfleet.schema.record import MemoryReading, ProcessOwner
from benchfleet.suite.placeholders import fill
from benchfleet.trial.cooldown import idle_without_waiting
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.launch.base import Runner
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.process import has_trial_id
from benchfleet.trial.launch.supervise import EarlyStop, JobExit, follow_job, run_to_end
from benchfleet.trial.observe.listener import OutputListener
from benchfleet.trial.parsers.registry import make_parser
from benchfleet.trial.sensors.activity import JobMemory
from benchfleet.trial.sensors.sampler import SETTLE_S, Sampler

_HOOK_TIMEOUT_S = 3600


@dataclass(frozen=True)
class ObservedRun:
    """What was observed, before anything is worked out from it."""

    started_at: datetime
    ending: JobExit
    sampler: Sampler
    listener: OutputListener
    output: JobOutput
    job_memory: Sequence[MemoryReading] = ()

    @property
    def duration_s(self) -> float:
        return self.ending.exit.ended_s - self.ending.exit.started_s


def run_hooks(launcher: Launcher, when: str, folder: Path, findings: list[Finding]) -> None:
    node = launcher.node

    def stop_reason() -> str | None:
        return node.stop_reason if when == "before" else None  # A cancelled trial still cleans up.

    for command in getattr(launcher.job, when):
        output = JobOutput(folder / HOOKS_FILE, launcher.secrets, echo=node.echo)
        runner = launcher.hook_runner(command)
        status, reason = run_to_end(runner, output, _HOOK_TIMEOUT_S, node.clock, stop_reason)
        if (ended := runner.wait(0)) and ended.leftovers:
            names = ", ".join(sorted(set(ended.leftovers))[:10])
            evidence = f"The `{when}` command {command[0]} left {names} running, which was ended with it."
            findings.append(make_finding("background_ended", launcher.env_values.mask_text(evidence)))
        if status != "succeeded":
            error = TrialNotRun if status == "cancelled" else BenchfleetError
            raise error(f"The `{when}` command {command[0]} failed. {reason}")


def fresh_trial_dir(launcher: Launcher) -> None:
    folder = launcher.trial_dir
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # A container leaves files that only root can remove, but anyone can move.
        folder.rename(folder.with_name(f"{folder.name}.left-{uuid4().hex[:8]}"))
    folder.mkdir(parents=True)


def run_job(launcher: Launcher, folder: Path, limit: tuple[datetime, str] | None) -> ObservedRun:
    node, job, settings = launcher.node, launcher.job, launcher.trial.case.settings
    clock, rates, gpus = node.clock, settings.sampling, launcher.selection.gpus
    _read_idle_if_needed(launcher)
    with ExitStack() as cleanup:
        runner = launcher.job_runner()
        cleanup.callback(runner.close)
        sampler = Sampler(
            gpus, node.settings.host_root, folder, rates, clock, lambda pid: _owner(pid, runner, launcher)
        )
        cleanup.callback(sampler.stop)
        memory = JobMemory(lambda pid: has_trial_id(pid, launcher.trial.id) or runner.owns(pid))
        cleanup.callback(memory.stop)
        progress = JobReport(settings.target_accuracy, on_edge=sampler.edge)
        masks, limit_bytes = (
            (launcher.env_values.mask_text, launcher.secrets.mask_text),
            job.output_limit_mb * 1e6,
        )
        parser = make_parser(job.parser, launcher.trial.suite.metrics)
        listener = OutputListener(parser, progress, folder, clock, *masks, limit_bytes)
        hear = (lambda _: None) if job.parser.file else listener.hear
        output = JobOutput(folder / OUTPUT_FILE, launcher.secrets, int(limit_bytes), hear, node.echo)

        def interruption() -> EarlyStop | None:
            if lost := next((watch for watch in sampler.watches if watch.lost), None):
                return "failed", f"GPU {lost.gpu.info.index} was lost: {lost.lost}."
            if limit and clock.now() >= limit[0]:
                return "cancelled", limit[1]
            return ("cancelled", node.stop_reason) if node.stop_reason else None

        try:
            sampler.start()
            _rest(launcher, rates.margin_before_s)
            node.check_stop()
            node.peers.meet("is ready")
            met_s = clock.monotonic_s()
            sampler.job_starts()
            started_at = clock.now()
            runner.start(output.add)
            memory.start()
            ending = follow_job(runner, settings.timeout_s, clock, interruption)
            span_s = _span_of_all_nodes(launcher, ending, met_s) if node.peers.are_several else {}
        except BenchfleetError:  # The job's end is unknown, as when Docker is lost. Its files still tell.
            cleanup.close()
            output.close()
            sampler.close()
            listener.close()
            node.rest.job_exited()
            raise
        sampler.job_ended()
        node.rest.job_exited(ending.exit.ended_s)
        runner.close()
        ending = ending.completed(runner)
        ending = replace(ending, exit=replace(ending.exit, **span_s))
        # Long enough for the counter's next tick, and for a power reading that is not stale.
        clock.sleep(SETTLE_S + min(rates.power_interval_s, 1) if gpus else 0)
        _rest(launcher, ending.exit.ended_s + rates.margin_after_s - clock.monotonic_s())
    output.close()
    if job.parser.file:
        try:
            listener.read_file(launcher.trial_dir / fill(job.parser.file, launcher.values))
        except OSError as error:
            listener.note_unreadable(f"{error.filename}: {error.strerror}")
    sampler.close()
    listener.close()
    return ObservedRun(started_at, ending, sampler, listener, output, memory.readings(ending.exit.started_s))


def _span_of_all_nodes(launcher: Launcher, ending: JobExit, met_s: float) -> dict[str, Any]:
    """Waits for the last node's exit. Returns that and the first node's start, on this node's clock.

    The nodes tell each other only times since they met, so their clocks needn't agree.
    """
    peers, clock, own = launcher.node.peers, launcher.node.clock, ending.exit
    if ending.interruption or own.code:
        peers.fail(ending.interruption[0] if ending.interruption else "failed")
    spans_s = peers.gather("has exited", [own.started_s - met_s, own.ended_s - met_s])
    ended_s = met_s + max(end_s for _, end_s in spans_s)
    clock.sleep(ended_s - clock.monotonic_s())  # This clock may run a little slow.
    return {"started_s": met_s + min(start_s for start_s, _ in spans_s), "ended_s": ended_s}


def _rest(launcher: Launcher, seconds: float) -> None:
    clock = launcher.node.clock
    until_s = clock.monotonic_s() + seconds
    while not launcher.node.stop_reason and (left_s := until_s - clock.monotonic_s()) > 0:
        clock.sleep(min(left_s, 0.25))


def _read_idle_if_needed(launcher: Launcher) -> None:
    """For a trial with no cooldown before it."""
    preparation, node, gpus = launcher.preparation, launcher.node, launcher.selection.gpus
    if gpus and not any(action.action == "cooldown" for action in preparation.actions):
        preparation.idle = idle_without_waiting(
            gpus, launcher.trial.case.suite.cooldown, node.rest, node.clock
        )


def _owner(pid: int, runner: Runner, launcher: Launcher) -> ProcessOwner:
    """The driver gives the host's PIDs, which a worker in a container can see only under the host's root."""
    proc = launcher.node.settings.host_root / "proc"
    if runner.owns(pid) or has_trial_id(pid, launcher.trial.id, proc):
        return "job"
    with suppress(OSError):
        # A process that is exiting has lost its environment, and with it the trial's mark.
        if (proc / str(pid) / "cmdline").read_bytes():
            return "stranger"
    return "unknown"
