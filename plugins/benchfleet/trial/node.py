"""A machine as a trial's steps see it."""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from benchfleet.atomic import write_atomically
from benchfleet.clock import Clock
from benchfleet.errors import TrialNotRun
from benchfleet.schema.measurement import Action, Finding
from benchfleet.schema.record import IdleReading
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.job import Job
from benchfleet.trial.host.state import HostLock, Lease, Outbox, RestLog
from benchfleet.trial.host.tuning import Tuner
from benchfleet.trial.launch.docker import docker_client, remove_containers
from benchfleet.trial.launch.process import end_processes
from benchfleet.trial.mailbox import RESERVE_FILE, Step, StepMailbox
from benchfleet.trial.peers import Peers
from benchfleet.trial.resources.base import ProvidedResources
from benchfleet.trial.secrets import Secrets
from benchfleet.trial.sensors.gpu import GpuSystem
from benchfleet.trial.sensors.selection import GpuSelection, open_gpus, select_gpus
from benchfleet.trial.spec import Placement, TrialSpec

log = logging.getLogger(__name__)
_HOST_COMMAND_TIMEOUT_S = 3600
# Below torchrun's default ports, Kubernetes's node ports and those that Linux gives to outgoing connections.
_MASTER_PORTS = range(20_000, 29_000, 2)


class Preparation(BaseModel):
    provisioned: bool = False
    """By ProvisionHostOperator, so a restore follows."""
    provided: ProvidedResources | None = None
    batch_size: int | None = None
    """Where a rule chose it."""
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
        """A step that runs again replaces what it said before."""
        names = {action.action for action in actions}
        self.actions = [*(action for action in self.actions if action.action not in names), *actions]


@dataclass
class Node:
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
        return self.settings.home / "host"

    @cached_property
    def journal_file(self) -> Path:
        return self.folder / "journal.json"

    @cached_property
    def system(self) -> GpuSystem:
        return self.find_gpus(self.settings.host_root)

    @cached_property
    def outbox(self) -> Outbox:
        return Outbox(self.folder / "outbox")

    @cached_property
    def lock(self) -> HostLock:
        return HostLock(self.folder, self.clock)

    @cached_property
    def tuner(self) -> Tuner:
        return Tuner(self.journal_file, self.settings.host_root, lambda: self.system.gpus)

    @cached_property
    def rest(self) -> RestLog:
        return RestLog(self.folder / "rest.json", self.clock)

    def gpus_for(self, trial: TrialSpec) -> GpuSelection:
        return select_gpus(self.system, trial.case.settings.gpus, trial.entry.gpus, self.env)

    def trial_dir(self, trial_id: str) -> Path:
        return self.folder / "work" / trial_id

    def is_kept_for(self, trial_id: str) -> bool:
        lease = self.lock.lease()
        return lease is not None and lease.trial_id == trial_id

    def free_reserve(self) -> None:
        (self.folder / RESERVE_FILE).unlink(missing_ok=True)

    def check_stop(self) -> None:
        if self.stop_reason:
            raise TrialNotRun(self.stop_reason)

    @contextmanager
    def step(self, trial: TrialSpec) -> Iterator[Preparation]:
        """Has the machine for one step of a trial, after repairing whatever an earlier trial left."""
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
                container = trial.case.job.container
                uses_docker = (
                    container is not None and container.engine == "docker" and not trial.pod_image_id
                )
                preparation = Preparation(
                    findings=findings, uses_docker=uses_docker, docker_url=trial.entry.docker_url
                )
            self.keep(trial, preparation)
            try:
                yield preparation
            finally:
                if self.lock.lease() is not None:
                    self.keep(trial, preparation)

    def keep(self, trial: TrialSpec, preparation: Preparation) -> None:
        self.lock.keep(Lease(trial_id=trial.id, lane=trial.lane, state=preparation.model_dump(mode="json")))

    def put_back(self) -> list[str]:
        """Undoes all that the lease's trial did, and frees the machine. Returns what could not be undone.

        The caller holds the lock.
        """
        lease = self.lock.lease()
        preparation = Preparation.model_validate(lease.state if lease else {})
        problems = self.end_leftovers(lease.trial_id, preparation) if lease else []
        problems += self.tuner.restore()
        problems += self._release(preparation.release)
        if lease:
            shutil.rmtree(trial_dir := self.trial_dir(lease.trial_id), ignore_errors=True)
            if trial_dir.exists():
                log.warning("%s has files that only root can remove; set the container's `user`", trial_dir)
        if self.outbox.close_interrupted():
            self.rest.job_exited()
        self.lock.give_up()
        return problems

    def _release(self, command: list[str] | None) -> list[str]:
        """A release that fails is remembered, and tried again."""
        owed = self.folder / "release.json"
        command = command or (json.loads(owed.read_bytes()) if owed.exists() else None)
        if command and (failure := self.run_host_command(command)):
            write_atomically(owed, json.dumps(command).encode())
            return [f"The host was not released: {failure}"]
        owed.unlink(missing_ok=True)
        return []

    def end_leftovers(self, trial_id: str, preparation: Preparation) -> list[str]:
        if count := end_processes(trial_id):
            log.warning("Ended %d processes that trial %s left behind", count, trial_id)
        try:
            if preparation.uses_docker:
                remove_containers(docker_client(preparation.docker_url), trial_id)
        except Exception as error:  # An engine that is down must not keep the settings from being put back.
            return [f"The containers of trial {trial_id} were not checked: {error}"]
        return []

    def run_host_command(self, command: Sequence[str]) -> str | None:
        """Returns why it failed, if it did."""
        secrets = Secrets.of(Job(name="host", command=list(command)), self.env)
        try:
            done = subprocess.run(
                command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_HOST_COMMAND_TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return secrets.mask_text(str(error))
        said = secrets.mask(done.stderr or done.stdout).decode(errors="replace").strip()[-300:]
        return f"{command[0]} exited with {done.returncode}: {said}" if done.returncode else None


def master_port(trial_id: str) -> int:
    """The job's own. The nodes meet on the next one."""
    return _MASTER_PORTS[int(digest(trial_id), 16) % len(_MASTER_PORTS)]


def node_values(trial: TrialSpec) -> dict[str, Any]:
    placement = trial.placement or Placement()
    return {
        "node_rank": placement.rank,
        "node_count": len(placement.nodes) or 1,
        "master_addr": placement.master_addr,
        "master_port": master_port(trial.id),
    }


def join_peers(node: Node, trial: TrialSpec, step: Step) -> None:
    """Sets `node.peers`, which the caller closes, and waits for every node to begin this step."""

    def stop(reason: str) -> None:
        node.stop_reason = node.stop_reason or reason
        if step != "measure":  # Only the keeper can end a download or a build.
            StepMailbox(node.folder, trial.id).cancel(node.stop_reason)

    if (placement := trial.placement) and len(placement.nodes) > 1:
        node.peers = Peers(placement.nodes, placement.rank, lambda: node.stop_reason, stop)
        port = master_port(trial.id) + 1
        node.peers.join(placement.master_addr, port, f"{trial.id} {step}", trial.entry.down_after_s)
        node.peers.wait_for_turn()
