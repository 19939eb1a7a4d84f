"""The steps of a trial, and what `doctor` and `restore` do on a host."""

from __future__ import annotations

import errno
import json
import logging
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Action, Measurement, Status
from benchfleet.schema.raw_format import SPEC_FILE
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.fleet import Host
from benchfleet.trial.cooldown import POKE_INTERVAL_S, CooldownWait
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.host import diagnosis, tuning
from benchfleet.trial.host.diagnosis import Check, host_record
from benchfleet.trial.host.limits import job_limits
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.mailbox import HOLDER_VARIABLE, Step, StepMailbox, StepResult, mailboxes_in
from benchfleet.trial.measure import describe_trial, measure_job
from benchfleet.trial.node import Node, Preparation
from benchfleet.trial.peers import ENDED, Peers
from benchfleet.trial.provision import check_may_start, make_ready, provision_host
from benchfleet.trial.spec import TrialSpec, master_port

log = logging.getLogger(__name__)
_INTERRUPTED = "The trial's process died or was killed, as when its host restarts."
_UNPREPARED = "The host was put back between two of the trial's steps, so its preparation no longer held."


class TrialEnded(Exception):
    """Raised when the trial has its measurement, so that its other steps have nothing to do."""

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement.status_reason or "The trial has already been measured.")
        self.measurement = measurement


def provision(node: Node, trial: TrialSpec) -> None:
    """Reserves and tunes the host, makes the job's resources, and warms up a new allocation."""
    earlier = node.outbox.finished(trial.id) if trial.placement else None
    # A run that a scheduler ended looks like a failure, and one node's part is no use without the others'.
    if earlier and (earlier.status != "succeeded" or (earlier.node_count or 1) > 1):
        shutil.rmtree(node.outbox.folder / trial.id, ignore_errors=True)
    with _running(node, trial, "provision") as preparation:
        provision_host(node, trial, preparation)
        _warm_up(node, trial, preparation)


def drop_caches(node: Node, trial: TrialSpec) -> None:
    """Empties the page cache and swap if the fleet allows. Otherwise it evicts only the job's data."""
    with _running(node, trial, "drop_caches") as preparation:
        launcher = Launcher(node, trial, preparation)
        make_ready(launcher)
        actions = tuning.drop_caches(trial.entry.allow, node.settings.host_root, launcher.data_paths())
        preparation.record(*actions)
        for action in actions:
            log.info("%s: %s", action.action, action.detail)


def cooldown(node: Node, trial: TrialSpec) -> None:
    """Waits until the job's GPUs are at rest."""
    with _running(node, trial, "cooldown") as preparation:
        rules = trial.case.suite.cooldown
        gpus = node.gpus_for(trial).gpus
        wait = CooldownWait(gpus, rules, node.rest, node.clock, node.check_stop, trial.rests_briefly)
        while not wait.poke():
            node.clock.sleep(POKE_INTERVAL_S)
        wait.finish(preparation)


def measure(node: Node, trial: TrialSpec) -> Measurement:
    """Runs the job and returns its measurement, which is also left in the outbox."""
    try:
        with _running(node, trial, "measure") as preparation:
            launcher = Launcher(node, trial, preparation)
            make_ready(launcher)
            measurement = _measure_in_outbox(launcher)
            node.outbox.finish(measurement)
            if not preparation.provisioned:
                node.put_back()
            return measurement
    except TrialEnded as ended:
        return ended.measurement


def restore(node: Node, trial_id: str | None = None) -> list[str]:
    """Puts the host back, and returns what could not be put back.

    A machine that another trial has by now is left alone. Without a trial, it waits until none has it.
    """
    if trial_id is None:
        with node.lock.held():
            return node.put_back()
    if not node.is_leased_to(trial_id):
        return []
    with node.lock.held_between_steps():
        return node.put_back() if node.is_leased_to(trial_id) else []


def run(step: Step, node: Node, trial: TrialSpec) -> StepResult:
    """Runs the step of this name, and returns its result."""
    if step == "restore":
        return StepResult(problems=restore(node, trial.id), uncollected=node.outbox.uncollected())
    work = {"provision": provision, "drop_caches": drop_caches, "cooldown": cooldown, "measure": measure}
    try:
        ends_trial = work[step](node, trial) is not None
    except TrialEnded:
        ends_trial = True
    return StepResult(ends_trial, uncollected=node.outbox.uncollected())


def repair(node: Node, trial: TrialSpec, stop_reason: str | None) -> StepResult:
    """Puts the host back and ends the trial, in place of a step whose process died."""
    node.free_reserve()
    problems = restore(node, trial.id)
    if node.outbox.finished(trial.id) is None:
        _end_trial(TrialNotRun(stop_reason or _INTERRUPTED), node, trial, Preparation())
    return StepResult(True, problems, node.outbox.uncollected())


def diagnose_host(settings: Settings, entry: Host) -> list[Check]:
    """Returns the checks of this machine that `benchfleet doctor` prints."""
    node = Node(settings)
    checks = diagnosis.diagnose(settings, entry, node.system, node.tuner)
    if uncollected := node.outbox.uncollected():
        detail = f"{len(uncollected)} trials are not in the store yet."
        checks.append(Check("outbox", False, detail, "benchfleet restore"))
    return checks


def restore_host(settings: Settings, cancelling: str | None) -> StepResult:
    """Restores this machine, and returns any problems and the trials that are still to be collected.

    Trials whose ids start with `cancelling` are cancelled first.
    """
    node = Node(settings)
    cancelled = [
        mailbox
        for mailbox in mailboxes_in(node.folder)
        if cancelling is not None and mailbox.trial_id.startswith(cancelling)
    ]
    for mailbox in cancelled:
        mailbox.cancel("The campaign was stopped.")
    while any(mailbox.is_open() for mailbox in cancelled):
        time.sleep(0.1)
    results = filter(None, (mailbox.result("restore") for mailbox in cancelled))
    problems = [problem for result in results for problem in result.problems]
    if lease := node.lock.lease():
        mailbox = StepMailbox(node.folder, lease.trial_id)
        if mailbox.folder.exists() and not mailbox.is_open():  # Its supervisor died, so nothing is awaited.
            problems = restore(node, lease.trial_id)
    if not cancelling:
        problems = restore(node)
    return StepResult(problems=problems, uncollected=node.outbox.uncollected())


def _measure_in_outbox(launcher: Launcher) -> Measurement:
    """Runs the job with its raw files in the trial's folder, and returns its measurement, not yet saved."""
    trial, measurement = launcher.trial, describe_trial(launcher)
    if _is_unprepared(trial, launcher.preparation):
        measurement.findings.append(make_finding("not_prepared", _UNPREPARED))
    interrupted = measurement.model_copy(update={"status_reason": _INTERRUPTED}, deep=True)
    interrupted.explain_nulls(_INTERRUPTED)
    folder = launcher.node.outbox.begin(interrupted)
    kept_spec = _masked(json.loads(trial.as_json()), launcher.secrets.mask_text)
    (folder / SPEC_FILE).write_text(json.dumps(kept_spec, indent=1), encoding="ascii")
    measurement = measure_job(launcher, measurement, folder)
    if measurement.status == "succeeded":
        launcher.note_success()
    return measurement


def _warm_up(node: Node, trial: TrialSpec, preparation: Preparation) -> None:
    """Runs those of the case's warm-ups that a pool's allocation has not had, as a lane's later ones haven't.

    Their figures are thrown away. One that fails is the trial's result.
    """
    allocation, needed = node.env.get(HOLDER_VARIABLE), trial.suite.warmup_trials
    if not (allocation and needed):
        return
    path = node.folder / "warm-ups" / f"{digest(trial.lane)}.json"
    counts = Counter[str](json.loads(path.read_bytes()).get(allocation) if path.exists() else None)
    case = digest([trial.campaign_id, trial.case.id, trial.pins])
    if trial.set_aside == "warmup":
        counts[case] += 1
    else:
        for _ in range(max(node.peers.meet("counted its warm-ups", needed - counts[case]))):
            log.info("Warming up: this is the case's first trial in its allocation")
            counts[case] += 1
            preparation.record(Action(action="warm_up", done=True, detail="The allocation was new."))
            warm_up = _measure_in_outbox(Launcher(node, trial, preparation.model_copy(deep=True)))
            if warm_up.status != "succeeded":
                node.outbox.finish(warm_up)
                raise TrialNotRun(warm_up.status_reason)
            shutil.rmtree(node.outbox.folder / trial.id)
    write_atomically(path, json.dumps({allocation: counts}).encode())


@contextmanager
def _running(node: Node, trial: TrialSpec, step: Step) -> Iterator[Preparation]:
    """Holds the machine, in step with the other nodes. An error ends the trial, with its reason on record."""
    try:
        if not _final_measurement(node, trial):
            _join_peers(node, trial, step)
        with node.step(trial) as preparation:
            try:
                if earlier := _final_measurement(node, trial):
                    raise TrialNotRun(earlier.status_reason)
                check_may_start(node, trial)
                if trial.can_be_resumed and _is_unprepared(trial, preparation):
                    # After a cancellation, this is only its task trying again.
                    cancelled = node.outbox.finished(trial.id)
                    raise TrialNotRun(cancelled.status_reason if cancelled else _UNPREPARED)
                node.peers.meet("has its machine")
                yield preparation
                # A measurement that has been saved stands, whatever then happens to another node.
                (node.peers.gather if step == "measure" else node.peers.meet)(ENDED)
            except (BenchfleetError, OSError) as error:
                measurement = _end_trial(error, node, trial, preparation)
                with suppress(OSError):  # The restore tries again.
                    node.put_back()
                raise TrialEnded(measurement) from error
    except (TrialNotRun, OSError) as error:  # It was stopped while it waited, or the lease can't be written.
        raise TrialEnded(_end_trial(error, node, trial, Preparation())) from error
    finally:
        node.peers.close()
        node.peers = Peers()


def _join_peers(node: Node, trial: TrialSpec, step: Step) -> None:
    """Sets `node.peers`, which the caller closes, and waits for every node to begin this step."""

    def stop(reason: str) -> None:
        node.stop_reason = node.stop_reason or reason
        if step != "measure":  # Only the supervisor can end a download or a build.
            StepMailbox(node.folder, trial.id).cancel(node.stop_reason)

    if (placement := trial.placement) and len(placement.nodes) > 1:
        node.peers = Peers(placement.nodes, placement.rank, lambda: node.stop_reason, stop)
        port = master_port(trial.id) + 1
        node.peers.join(placement.master_addr, port, f"{trial.id} {step}", trial.entry.down_after_s)
        node.peers.wait_for_turn()


def _is_unprepared(trial: TrialSpec, preparation: Preparation) -> bool:
    """Returns whether the work of one of the trial's earlier steps has been undone."""
    return not all(
        preparation.provisioned if step == "provision" else preparation.has_action(step)
        for step in trial.earlier_steps
    )


def _final_measurement(node: Node, trial: TrialSpec) -> Measurement | None:
    """Returns the trial's measurement in the outbox, unless it was cancelled and so may run again."""
    earlier = node.outbox.finished(trial.id)
    return earlier if earlier and earlier.status != "cancelled" else None


def _end_trial(error: Exception, node: Node, trial: TrialSpec, preparation: Preparation) -> Measurement:
    """Saves and returns the measurement of a trial that an error has ended."""
    if earlier := _final_measurement(node, trial):
        return earlier
    reason = str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        reason += f". Free some space in {node.settings.home} on {socket.gethostname()}."
    status: Status = "cancelled" if isinstance(error, TrialNotRun) else "failed"
    measurement = trial.unmeasured_on_node(*node.peers.outcome(status, reason))
    if not isinstance(error, TrialNotRun):  # One that was not run may be on the wrong machine.
        measurement = measurement.model_copy(
            update=host_record(node.settings.host_root, job_limits(trial)) | trial.pod_columns()
        )
    measurement.preparation = preparation.actions
    measurement.findings += preparation.findings
    measurement.explain_nulls("The job did not run to its end.")
    try:
        node.free_reserve()
        node.outbox.finish(measurement)
    except OSError as save_error:
        log.error("%s The measurement could not be saved: %s", reason, save_error)
    return measurement


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    """Returns JSON data with only its strings masked, so that a mask can't fall on a number."""
    if isinstance(value, dict):
        return {key: _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value
