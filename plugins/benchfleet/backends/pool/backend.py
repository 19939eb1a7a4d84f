"""A pool as a backend: it finds a trial's allocation, and does there what any remote backend does."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from benchfleet.backends.base import Backend, HostUnavailable, HostUnreachable, Interrupted, StepLog
from benchfleet.backends.driver import retry_while_unreachable
from benchfleet.backends.gang import Gang, Member
from benchfleet.backends.pool.allocations import Allocation, Allocations, Scheduler
from benchfleet.backends.remote.backend import RemoteBackend
from benchfleet.errors import TrialNotRun
from benchfleet.schema.measurement import Finding
from benchfleet.schema.raw_format import MEASUREMENT_FILE, RECORD_FILE, decode, decode_as, encode
from benchfleet.schema.record import Record
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.mailbox import Step, StepResult
from benchfleet.trial.spec import Placement, TrialSpec

Answer = TypeVar("Answer")
_WATCH_EVERY_S = 20
"""A node that has lost its power doesn't close its connections, so its scheduler is asked."""
_DOCTOR_PATIENCE_S = 45


class Pool(Backend):
    """The backend for nodes that a scheduler lends. Inside a trial's allocation, it is a `Gang`."""

    def __init__(self, settings: Settings, name: str, entry: Host, scheduler: Scheduler) -> None:
        self._settings, self._name, self._entry, self.scheduler = settings, name, entry, scheduler
        self.allocations = Allocations(settings, name, entry, scheduler)
        self._folders: dict[str, Allocation] = {}
        """The allocation that has each finished trial's folder."""
        self._withdrawn: dict[str, str] = {}
        """The reason of each trial that was cancelled in the queue."""

    def start(self, spec: TrialSpec, step: Step) -> None:
        """Starts a step, or asks for nodes. `follow` waits in the queue, and then has it started again."""
        allocation = self.allocations.of_trial(spec.id, _WATCH_EVERY_S)
        if step == "restore":
            if allocation and allocation.state == "running":
                with suppress(Interrupted):
                    self._start(allocation, spec, step)
                    return
            if allocation:
                self.scheduler.release(allocation)
            return
        if (allocation is None or allocation.state == "ended") and not spec.earlier_steps:
            allocation = self.allocations.acquire(spec.id, spec, _patience_s(spec))
        if (allocation := self.allocations.unless_ended(allocation)).state == "running":
            self._start(allocation, spec, step)

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        try:
            return self._follow(trial_id, step, log, stop)
        except HostUnavailable as error:
            if step == "restore" and not isinstance(error, HostUnreachable) and not self._is_held(trial_id):
                return StepResult()  # What the trial had changed there has gone with its allocation.
            if trial_id in self._withdrawn:
                raise TrialNotRun(self._withdrawn[trial_id]) from None
            raise

    def cancel(self, trial_id: str, reason: str) -> None:
        allocation = self.allocations.of_trial(trial_id, 0)
        if allocation and allocation.state == "waiting":
            self._withdrawn[trial_id] = reason
            self.scheduler.release(allocation)
        elif allocation and allocation.state == "running":
            self._gang(allocation).cancel(trial_id, reason)

    def fetch(self, trial_id: str, into: Path) -> None:
        allocation = self._holding(trial_id)
        self._on_nodes(allocation, lambda gang: gang.fetch(trial_id, into))
        started_at = decode((into / MEASUREMENT_FILE).read_bytes(), MEASUREMENT_FILE).started_at
        if started_at and (findings := self.scheduler.findings(allocation, started_at)):
            _add_findings(findings, into)

    def discard(self, trial_id: str) -> None:
        with suppress(HostUnavailable, FileNotFoundError):  # The store has it, which is what counts.
            self._gang(self._holding(trial_id)).discard(trial_id)

    def diagnose(self) -> list[Check]:
        """Returns the checks of the scheduler, and of a node that is borrowed for a moment if one is free."""
        checks, trial_id = [Check("scheduler", True, "It answers.")], uuid4().hex
        try:
            self.allocations.acquire(trial_id, None, _DOCTOR_PATIENCE_S)
            try:
                allocation = self.allocations.granted(trial_id, lambda _: None, lambda: False)
            except HostUnavailable as error:
                return [*checks, Check("node", False, str(error))]
            assert allocation is not None
            checks.append(Check("node", True, f"The checks below are of {allocation.machines[0].node}."))
            return checks + self._on_nodes(allocation, Gang.diagnose)
        finally:
            self.allocations.give_back(trial_id)

    def restore(self, cancelling: str | None = None) -> StepResult:
        problems, uncollected = list[str](), dict[str, str]()
        for allocation in (it for it in self.allocations.listed() if it.state == "running"):
            with suppress(Interrupted):
                result = self._on_nodes(allocation, lambda gang: gang.restore(cancelling))
                problems += result.problems
                uncollected |= result.uncollected
                self._folders |= dict.fromkeys(result.uncollected, allocation)
        return StepResult(problems=problems, uncollected=uncollected)

    def _start(self, allocation: Allocation, spec: TrialSpec, step: Step) -> None:
        image_id = allocation.machines[0].image_id
        placement = (spec.placement or Placement()).model_copy(update={"pod_image_id": image_id})
        placed = spec.model_copy(update={"placement": placement})
        self._on_nodes(allocation, lambda gang: gang.start(placed, step))

    def _follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        if (allocation := self.allocations.granted(trial_id, log.echo, stop)) is None:
            return None
        watched_s = time.monotonic()

        def watch() -> bool:
            nonlocal watched_s
            if time.monotonic() - watched_s > _WATCH_EVERY_S:
                watched_s = time.monotonic()
                with suppress(HostUnreachable):  # A job doesn't need its scheduler to finish.
                    self._raise_if_ended(allocation, _WATCH_EVERY_S)
            return stop()

        result = self._on_nodes(allocation, lambda gang: gang.follow(trial_id, step, log, watch), stop)
        if result and (result.ends_trial or result.is_lost) and step != "restore":
            self._raise_if_ended(
                allocation, 0
            )  # A job that its scheduler has ended looks as if it had failed.
        self._folders |= dict.fromkeys(result.uncollected if result else (), allocation)
        return result

    def _on_nodes(
        self, allocation: Allocation, call: Callable[[Gang], Answer], stop: Callable[[], bool] = lambda: False
    ) -> Answer:
        """Returns the answer of a call to the nodes. If they give none, their scheduler is asked why."""

        def attempt() -> Answer:
            try:
                return call(self._gang(allocation))
            except Interrupted:
                raise
            except HostUnavailable:
                self._raise_if_ended(allocation, 0)
                raise

        try:
            return retry_while_unreachable(attempt, self._entry.down_after_s, stop)
        except HostUnreachable as error:
            if stop():
                raise
            self._raise_if_ended(allocation, 0)
            self.scheduler.release(allocation)
            raise Interrupted("node_failed", str(error)) from None

    def _raise_if_ended(self, allocation: Allocation, max_age_s: float) -> None:
        for age_s in dict.fromkeys((max_age_s, 0)):
            now = next((it for it in self.allocations.listed(age_s) if it.id == allocation.id), None)
            if now and now.state != "ended":
                return
        self.allocations.unless_ended(now)

    def _is_held(self, trial_id: str) -> bool:
        allocation = self.allocations.of_trial(trial_id, 0)
        return allocation is not None and allocation.state == "running"

    def _holding(self, trial_id: str) -> Allocation:
        if allocation := self._folders.get(trial_id) or self.allocations.of_trial(trial_id, _WATCH_EVERY_S):
            return self.allocations.unless_ended(allocation)
        raise FileNotFoundError(f"{self._name} holds no node that has a folder of {trial_id}")

    def _gang(self, allocation: Allocation) -> Gang:
        members = []
        for machine in allocation.machines_in_use:
            name, channel = f"{self._name} ({machine.node})", self.scheduler.channel(allocation, machine)
            backend = RemoteBackend(self._settings, name, self._entry, channel, holder=machine.handle)
            members.append(Member(machine.node, machine.address, backend))
        return Gang(members)


def _patience_s(spec: TrialSpec) -> float:
    if spec.refused:
        raise TrialNotRun(spec.refused)
    left_s = spec.limit[0].timestamp() - time.time() if spec.limit else float("inf")
    return min(spec.entry.queue_timeout_s, left_s)


def _add_findings(findings: list[Finding], folder: Path) -> None:
    """Adds findings to a folder's measurement, and to its record, so that they outlast a `rebuild`."""
    measurement = decode((folder / MEASUREMENT_FILE).read_bytes(), MEASUREMENT_FILE)
    measurement.findings += findings
    (folder / MEASUREMENT_FILE).write_bytes(encode(measurement))
    with suppress(FileNotFoundError):
        record = decode_as(Record, (folder / RECORD_FILE).read_bytes(), RECORD_FILE)
        record.described.findings += findings
        (folder / RECORD_FILE).write_bytes(encode(record))
