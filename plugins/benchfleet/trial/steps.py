"""The steps of a trial, and what `doctor` and `restore` do on a host."""

from __future__ import annotations

import errno
import json
import logging
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Measurement, Status
from benchfleet.schema.raw_format import SPEC_FILE
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.cooldown import POKE_INTERVAL_S, CooldownWait
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.host import diagnosis, tuning
from benchfleet.trial.host.diagnosis import Check, host_record
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.mailbox import Step, StepMailbox, StepResult
from benchfleet.trial.node import Node, Preparation, join_peers
from benchfleet.trial.observe.measurement import described, observe
from benchfleet.trial.peers import ENDED, Peers
from benchfleet.trial.provision import admit, make_ready, provision_host
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
_INTERRUPTED = "The trial's process died or was killed, as when its host restarts."
_UNPREPARED = "The host was put back between two of the trial's steps, so its preparation no longer held."


class TrialEnded(Exception):
    """The trial has its measurement, so its other steps have nothing to do."""

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement.status_reason or "The trial has already been measured.")
        self.measurement = measurement


def provision(node: Node, trial: TrialSpec) -> None:
    earlier = node.outbox.finished(trial.id) if trial.placement else None
    # A run that a scheduler ended looks like a failure, and one node's part is no use without the others'.
    if earlier and (earlier.status != "succeeded" or (earlier.node_count or 1) > 1):
        shutil.rmtree(node.outbox.folder / trial.id, ignore_errors=True)
    with _step(node, trial, "provision") as preparation:
        provision_host(node, trial, preparation)


def drop_caches(node: Node, trial: TrialSpec) -> None:
    with _step(node, trial, "drop_caches") as preparation:
        launcher = Launcher(node, trial, preparation)
        make_ready(launcher)
        actions = tuning.drop_caches(trial.entry.allow, node.settings.host_root, launcher.data_paths())
        preparation.record(*actions)
        for action in actions:
            log.info("%s: %s", action.action, action.detail)


def cooldown(node: Node, trial: TrialSpec) -> None:
    with _step(node, trial, "cooldown") as preparation:
        rules = trial.case.suite.cooldown
        wait = CooldownWait(node.gpus_for(trial).gpus, rules, node.rest, node.clock, node.check_stop)
        while not wait.poke():
            node.clock.sleep(POKE_INTERVAL_S)
        wait.finish(preparation)


def measure(node: Node, trial: TrialSpec) -> Measurement:
    try:
        with _step(node, trial, "measure") as preparation:
            launcher = Launcher(node, trial, preparation)
            make_ready(launcher)
            measurement = described(launcher)
            if _is_unprepared(trial, preparation):
                measurement.findings.append(make_finding("not_prepared", _UNPREPARED))
            interrupted = measurement.model_copy(update={"status_reason": _INTERRUPTED}, deep=True)
            interrupted.explain_nulls(_INTERRUPTED)
            folder = node.outbox.begin(interrupted)
            kept_spec = _masked(json.loads(trial.as_json()), launcher.secrets.mask_text)
            (folder / SPEC_FILE).write_text(json.dumps(kept_spec, indent=1), encoding="ascii")
            measurement = observe(launcher, measurement, folder)
            node.outbox.finish(measurement)
            if not preparation.provisioned:
                node.put_back()
            return measurement
    except TrialEnded as ended:
        return ended.measurement


def restore(node: Node, trial_id: str | None = None) -> list[str]:
    """Returns what could not be put back. A machine that another trial has by now is left alone.

    Without a trial, it waits until none has the machine.
    """
    if trial_id is None:
        with node.lock.held():
            return node.put_back()
    if not node.is_kept_for(trial_id):
        return []
    with node.lock.held_between_steps():
        return node.put_back() if node.is_kept_for(trial_id) else []


def run(step: Step, node: Node, trial: TrialSpec) -> StepResult:
    if step == "restore":
        return StepResult(problems=restore(node, trial.id), uncollected=node.outbox.uncollected())
    work = {"provision": provision, "drop_caches": drop_caches, "cooldown": cooldown, "measure": measure}
    try:
        ends_trial = work[step](node, trial) is not None
    except TrialEnded:
        ends_trial = True
    return StepResult(ends_trial, uncollected=node.outbox.uncollected())


def repair(node: Node, trial: TrialSpec, stop_reason: str | None) -> StepResult:
    """In place of a step whose process died."""
    node.free_reserve()
    problems = restore(node, trial.id)
    if node.outbox.finished(trial.id) is None:
        _ended_by(TrialNotRun(stop_reason or _INTERRUPTED), node, trial, Preparation())
    return StepResult(True, problems, node.outbox.uncollected())


@contextmanager
def _step(node: Node, trial: TrialSpec, step: Step) -> Iterator[Preparation]:
    """Whatever keeps the job from running ends the trial, with the reason on record."""
    try:
        if not _measured(node, trial):
            join_peers(node, trial, step)
        with node.step(trial) as preparation:
            try:
                if earlier := _measured(node, trial):
                    raise TrialNotRun(earlier.status_reason)
                admit(node, trial)
                if trial.can_be_resumed and _is_unprepared(trial, preparation):
                    # After a cancellation, this is only its task trying again.
                    cancelled = node.outbox.finished(trial.id)
                    raise TrialNotRun(cancelled.status_reason if cancelled else _UNPREPARED)
                node.peers.meet("has its machine")
                yield preparation
                # A measurement that has been saved stands, whatever then happens to another node.
                (node.peers.gather if step == "measure" else node.peers.meet)(ENDED)
            except (BenchfleetError, OSError) as error:
                measurement = _ended_by(error, node, trial, preparation)
                with suppress(OSError):  # The restore tries again.
                    node.put_back()
                raise TrialEnded(measurement) from error
    except (TrialNotRun, OSError) as error:  # It was stopped while it waited, or the lease can't be written.
        raise TrialEnded(_ended_by(error, node, trial, Preparation())) from error
    finally:
        node.peers.close()
        node.peers = Peers()


def _is_unprepared(trial: TrialSpec, preparation: Preparation) -> bool:
    done = {action.action for action in preparation.actions} | (
        {"provision"} if preparation.provisioned else set()
    )
    return not done.issuperset(trial.earlier_steps)


def _measured(node: Node, trial: TrialSpec) -> Measurement | None:
    """Only a trial that was cancelled is run again."""
    earlier = node.outbox.finished(trial.id)
    return earlier if earlier and earlier.status != "cancelled" else None


def _ended_by(error: Exception, node: Node, trial: TrialSpec, preparation: Preparation) -> Measurement:
    if earlier := _measured(node, trial):
        return earlier
    reason = str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        reason += f". Free some space in {node.settings.home} on {socket.gethostname()}."
    status: Status = "cancelled" if isinstance(error, TrialNotRun) else "failed"
    measurement = trial.part(*node.peers.outcome(status, reason))
    if not isinstance(error, TrialNotRun):  # One that was not run may be on the wrong machine.
        measurement = measurement.model_copy(update=host_record(node.settings.host_root) | trial.in_a_pod())
    measurement.preparation = preparation.actions
    measurement.findings += preparation.findings
    measurement.explain_nulls("The job did not run to its end.")
    try:
        node.free_reserve()
        node.outbox.finish(measurement)
    except OSError as full:
        log.error("%s The measurement could not be saved: %s", reason, full)
    return measurement


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    """Only the text, so that a mask can't fall on a number."""
    if isinstance(value, dict):
        return {key: _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value


def diagnose_host(settings: Settings, entry: Host) -> list[Check]:
    node = Node(settings)
    checks = diagnosis.diagnose(settings, entry, node.system, node.journal_file)
    if uncollected := node.outbox.uncollected():
        checks.append(
            Check(
                "outbox", False, f"{len(uncollected)} trials are not in the store yet.", "benchfleet restore"
            )
        )
    return checks


def restore_host(settings: Settings, cancelling: str | None) -> StepResult:
    """See `Backend.restore`."""
    node = Node(settings)
    folders = [] if cancelling is None else (node.folder / "desks").glob("[!.]*")
    desks = [
        StepMailbox(node.folder, folder.name)
        for folder in folders
        if folder.name.startswith(cancelling or "")
    ]
    for desk in desks:
        desk.cancel("The campaign was stopped.")
    while any(desk.is_open() for desk in desks):
        time.sleep(0.1)
    problems = [
        problem for desk in desks if (ending := desk.ending("restore")) for problem in ending.problems
    ]
    if lease := node.lock.lease():
        desk = StepMailbox(node.folder, lease.trial_id)
        if desk.folder.exists() and not desk.is_open():  # Its keeper died, so there is nothing to wait for.
            problems = restore(node, lease.trial_id)
    if not cancelling:
        problems = restore(node)
    return StepResult(problems=problems, uncollected=node.outbox.uncollected())
