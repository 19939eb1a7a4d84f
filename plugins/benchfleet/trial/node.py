"""A machine as a trial's steps see it."""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from benchfleet.atomic import write_atomically
from benchfleet.clock import Clock
from benchfleet.errors import TrialNotRun
from benchfleet.schema.measurement import Action, Finding
from benchfleet.schema.record import IdleReading
from benchfleet.settings import Settings
from benchfleet.suite.job import Job
from benchfleet.trial.host.state import HostLock, Outbox, RestLog
from benchfleet.trial.host.tuning import Tuner
from benchfleet.trial.launch.docker import docker_client, remove_containers
from benchfleet.trial.launch.process import end_families, trial_processes
from benchfleet.trial.mailbox import RESERVE_FILE
from benchfleet.trial.peers import Peers
from benchfleet.trial.resources.base import ProvidedResources
from benchfleet.trial.secrets import Secrets
from benchfleet.trial.sensors.gpu import GpuSystem
from benchfleet.trial.sensors.selection import GpuSelection, open_gpus, select_gpus
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
_HOST_COMMAND_TIMEOUT_S = 3600


class Preparation(BaseModel):
    """What a trial's earlier steps pass on to its measured run, through the host's lease."""

    provisioned: bool = False
    """Whether ProvisionHostOperator ran, so that a restore follows."""
    provided: ProvidedResources | None = None
    batch_size: int | None = None
    """The batch size, where a rule chose it."""
    idle: dict[str, IdleReading] = {}
    """By GPU UUID, where the cooldown saw the card at rest."""
    rest_s: float | None = None
    actions: list[Action] = []
    findings: list[Finding] = []
    release: list[str] | None = None
    """The command that ends the host's reservation."""
    uses_docker: bool = False
    docker_url: str | None = None

    def record(self, *actions: Action) -> None:
        """Adds actions, in place of any earlier ones of the same names."""
        names = {action.action for action in actions}
        self.actions = [*(action for action in self.actions if action.action not in names), *actions]

    def has_action(self, name: str) -> bool:
        """Returns whether an action of this name was tried, with or without success."""
        return any(action.action == name for action in self.actions)


@dataclass
class Node:
    """One machine, with its state on disk. Its clock and GPUs are passed in, so tests can replace them."""

    settings: Settings
    clock: Clock = field(default_factory=Clock)
    find_gpus: Callable[[Path], GpuSystem] = open_gpus
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    echo: Callable[[str], None] = lambda _: None
    """Gets the job's output as it comes."""
    stop_reason: str | None = None
    """Set from any thread or signal handler to end the step."""
    peers: Peers = field(default_factory=Peers)
    """The trial's other nodes, during a step."""

    @cached_property
    def folder(self) -> Path:
        """The folder of the machine's state, in benchfleet's home."""
        return self.settings.home / "host"

    @cached_property
    def system(self) -> GpuSystem:
        """The machine's GPUs and their driver."""
        return self.find_gpus(self.settings.host_root)

    @cached_property
    def outbox(self) -> Outbox:
        """The trials' folders that wait to be collected."""
        return Outbox(self.folder / "outbox")

    @cached_property
    def lock(self) -> HostLock:
        """The lock and lease that keep the machine to one trial at a time."""
        return HostLock(self.folder, self.clock)

    @cached_property
    def tuner(self) -> Tuner:
        """The reader and writer of the machine's CPU and GPU settings."""
        return Tuner(self.folder / "journal.json", self.settings.host_root, lambda: self.system.gpus)

    @cached_property
    def rest(self) -> RestLog:
        """The log of when the last job ended, and of the GPUs' idle state."""
        return RestLog(self.folder / "rest.json", self.clock)

    def gpus_for(self, trial: TrialSpec) -> GpuSelection:
        """Returns the GPUs that the trial's job is given. Granted GPUs that don't show become a problem."""
        requested, granted = trial.case.settings.gpus, trial.request.gpus or 0
        if granted and not (self.system.gpus or self.system.problem):
            problem = f"the scheduler granted {granted} GPU(s), but no driver's library lists one"
            self.system = replace(self.system, problem=problem)
        if requested is None and (pods := trial.entry.kubernetes) and pods.gpus_per_node < granted:
            requested = pods.gpus_per_node  # The pod's other GPUs are for the campaign's larger jobs.
        return select_gpus(self.system, requested, trial.entry.gpus, self.env)

    def trial_dir(self, trial_id: str) -> Path:
        """Returns a job's scratch folder, which it knows as `{trial_dir}`."""
        return self.folder / "work" / trial_id

    def is_leased_to(self, trial_id: str) -> bool:
        """Returns whether the lease names this trial."""
        lease = self.lock.lease()
        return lease is not None and lease.trial_id == trial_id

    def free_reserve(self) -> None:
        """Deletes the reserve file, so that results can be written on a disk that the job has filled."""
        (self.folder / RESERVE_FILE).unlink(missing_ok=True)

    def check_stop(self) -> None:
        """Raises TrialNotRun if the step has been told to stop."""
        if self.stop_reason:
            raise TrialNotRun(self.stop_reason)

    @contextmanager
    def step(self, trial: TrialSpec) -> Iterator[Preparation]:
        """Holds the machine for one step of a trial, after repairing whatever an earlier trial left."""
        with self.lock.held(trial.id, trial.lane, self.check_stop):
            lease = self.lock.lease()
            if lease is not None and lease.trial_id == trial.id:
                preparation = Preparation.model_validate(lease.state)
            else:
                remedy = "Run `benchfleet doctor` on the host, then `benchfleet restore`."
                findings = [
                    Finding(code="host_not_restored", verdict="suspect", evidence=problem, remedy=remedy)
                    for problem in self.put_back()
                ]
                preparation = Preparation(findings=findings, docker_url=trial.entry.docker_url)
                if (container := trial.case.job.container) and not trial.pod_image_id:
                    preparation.uses_docker = container.engine == "docker"
            self.save_lease(trial, preparation)
            try:
                yield preparation
            finally:
                if self.lock.lease() is not None:
                    self.save_lease(trial, preparation)

    def save_lease(self, trial: TrialSpec, preparation: Preparation) -> None:
        """Leases the machine to the trial, with its preparation so far."""
        self.lock.write_lease(trial.id, trial.lane, preparation.model_dump(mode="json"))

    def put_back(self) -> list[str]:
        """Undoes what the lease's trial did, and returns what it could not. The caller holds the lock."""
        lease = self.lock.lease()
        preparation = Preparation.model_validate(lease.state if lease else {})
        problems = self._end_leftovers(lease.trial_id, preparation) if lease else []
        problems += self.tuner.restore()
        problems += self._release(preparation.release)
        if lease:
            shutil.rmtree(trial_dir := self.trial_dir(lease.trial_id), ignore_errors=True)
            if trial_dir.exists():
                log.warning("%s has files that only root can remove; set the container's `user`", trial_dir)
        if self.outbox.close_interrupted():
            self.rest.job_exited()
        self.lock.end_lease()
        return problems

    def _release(self, command: list[str] | None) -> list[str]:
        """Runs the command that ends the host's reservation. One that fails is saved, and tried again."""
        pending_file = self.folder / "release.json"
        command = command or (json.loads(pending_file.read_bytes()) if pending_file.exists() else None)
        if command and (failure := self.run_host_command(command)):
            write_atomically(pending_file, json.dumps(command).encode())
            return [f"The host was not released: {failure}"]
        pending_file.unlink(missing_ok=True)
        return []

    def _end_leftovers(self, trial_id: str, preparation: Preparation) -> list[str]:
        if count := len(end_families(lambda: trial_processes(trial_id))):
            log.warning("Ended %d processes that trial %s left behind", count, trial_id)
        try:
            if preparation.uses_docker:
                remove_containers(docker_client(preparation.docker_url), trial_id)
        except Exception as error:  # An engine that is down must not keep the settings from being put back.
            return [f"The containers of trial {trial_id} were not checked: {error}"]
        return []

    def run_host_command(self, command: Sequence[str]) -> str | None:
        """Runs a fleet entry's `reserve` or `release` command, and returns why it failed, if it did."""
        secrets = Secrets.of(Job(name="host", command=list(command)), self.env)
        try:
            done = subprocess.run(
                command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_HOST_COMMAND_TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return secrets.mask_text(str(error))
        last_output = secrets.mask(done.stderr or done.stdout).decode(errors="replace").strip()[-300:]
        return f"{command[0]} exited with {done.returncode}: {last_output}" if done.returncode else None
