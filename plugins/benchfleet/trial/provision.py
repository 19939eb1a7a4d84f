"""Making a host ready for a trial: its reservation, resources, batch size and tuning."""

from __future__ import annotations

import json
import logging
import math
import shutil
from collections.abc import Callable, Sequence

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Action
from benchfleet.suite.base import digest
from benchfleet.suite.variables import BatchRule, BatchSearch
from benchfleet.trial.cooldown import answering
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.node import Node, Preparation
from benchfleet.trial.resources.provide import provide
from benchfleet.trial.sensors.gpu import Gpu
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
_OTHER_USER_POLL_S = 2


def check_may_start(node: Node, trial: TrialSpec) -> None:
    """Raises TrialNotRun unless the trial may start here and now."""
    if reason := trial.refused or trial.confidential.unreadable:
        raise TrialNotRun(reason)
    if (given := trial.node_values["node_count"]) != (needed := trial.case.settings.nodes):
        raise TrialNotRun(f"The job is for {needed} nodes, and was given {given}.")
    if trial.limit and trial.limit[0] <= node.clock.now():
        raise TrialNotRun(trial.limit[1])


def provision_host(node: Node, trial: TrialSpec, preparation: Preparation) -> None:
    """Reserves the host, waits for its GPUs to be free, makes the job's resources, and tunes it."""
    preparation.provisioned, preparation.release = True, trial.entry.release
    node.save_lease(trial, preparation)
    if trial.entry.reserve and not preparation.has_action("reserve"):
        if failure := node.run_host_command(trial.entry.reserve):
            preparation.release = None  # The reservation may be someone else's.
            node.save_lease(trial, preparation)
            raise TrialNotRun(f"The host could not be reserved: {failure}")
        preparation.record(Action(action="reserve", done=True, detail=f"Ran {trial.entry.reserve[0]}."))
    launcher = Launcher(node, trial, preparation)
    _wait_for_other_users(node, trial, launcher.selection.gpus)
    make_ready(launcher)
    preparation.record(*node.tuner.apply(trial.case.suite.tuning, trial.entry.allow, launcher.gpu_uuids))


def make_ready(launcher: Launcher) -> None:
    """Makes the job's resources and chooses its batch size. It changes no setting, so any step may do it."""
    preparation, trial = launcher.preparation, launcher.trial
    if preparation.provided is None:
        _check_requirements(launcher.node, trial)
        preparation.provided = provide(trial.case, launcher.values, trial.pins, launcher.resource_context())
        preparation.record(*preparation.provided.actions)
    rule = trial.case.settings.batch_size
    if isinstance(rule, BatchRule) and not preparation.has_action("batch_size"):
        preparation.batch_size, how = _choose_batch_size(rule, launcher)
        preparation.record(Action(action="batch_size", done=True, detail=f"{preparation.batch_size}: {how}."))


def _wait_for_other_users(node: Node, trial: TrialSpec, gpus: Sequence[Gpu]) -> None:
    patience_s = trial.case.suite.wait_for_gpus_s
    deadline_s = node.clock.monotonic_s() + patience_s
    logged = None
    while users := "; ".join(filter(None, map(_other_user, gpus))):
        if node.clock.monotonic_s() >= deadline_s:
            raise TrialNotRun(f"Someone else still had the GPUs after {patience_s:g} s: {users}.")
        if users != logged:
            log.info("Waiting for someone else to leave the GPUs: %s", logged := users)
        node.check_stop()
        check_may_start(node, trial)
        node.clock.sleep(_OTHER_USER_POLL_S)


def _other_user(gpu: Gpu) -> str | None:
    with answering(gpu):
        health = gpu.health()
    if health.pids and not gpu.info.mig_uuids:
        return f"GPU {gpu.info.index} has process {', '.join(map(str, sorted(health.pids)))}"
    return f"GPU {gpu.info.index} is busy" if health.is_busy else None


def _check_requirements(node: Node, trial: TrialSpec) -> None:
    requires, home, system = trial.case.suite.requires, node.settings.home, node.system
    if (free_gb := shutil.disk_usage(home).free / 1e9) < requires.free_disk_gb:
        raise BenchfleetError(f"{home} has {free_gb:.1f} GB free, not {requires.free_disk_gb:g}")
    if requires.gpu_count > len(system.gpus):
        raise BenchfleetError(f"the host has {len(system.gpus)} GPUs, not {requires.gpu_count}")
    driver, oldest = system.driver_version, requires.min_driver
    if oldest and _version(driver or "") < _version(oldest):
        raise BenchfleetError(f"the host's GPU driver is {driver or 'missing'}, not {oldest} or newer")


def _version(text: str) -> list[int]:
    return [int(part) for part in text.split(".") if part.isdigit()]


def _choose_batch_size(rule: BatchRule, launcher: Launcher) -> tuple[int, str]:
    """Returns the batch size that a rule gives on these GPUs, and how it was found."""
    if rule.largest_that_fits:
        return _search_batch_size(rule.largest_that_fits, launcher)
    table = rule.by_gpu_memory_gib or {}
    sizes_bytes = [gpu.info.memory_bytes for gpu in launcher.selection.gpus if not gpu.info.mig_uuids]
    if not sizes_bytes or None in sizes_bytes:
        raise BenchfleetError("by_gpu_memory_gib needs whole GPUs whose memory is known; give a batch size")
    memory_gib = min(filter(None, sizes_bytes)) / 2**30
    # A card shows a little less than it is sold with: 45 GiB of 48 with ECC on.
    fitting = [listed_gib for listed_gib in table if listed_gib <= memory_gib * 1.07]
    if not fitting:
        raise BenchfleetError(f"by_gpu_memory_gib has no entry for {memory_gib:.0f} GiB or less; add one")
    listed_gib = min(launcher.node.peers.meet("knows its memory", max(fitting)))
    return table[listed_gib], f"the entry for {listed_gib:g} GiB"


def largest_that_fits(search: BatchSearch, fits: Callable[[int], bool]) -> int:
    """Returns the largest batch size that fits, by binary search among the allowed multiples."""
    smallest = math.ceil(search.min / search.multiple_of) * search.multiple_of
    sizes = range(smallest, search.max + 1, search.multiple_of)
    fitting, too_big = -1, len(sizes)
    while too_big - fitting > 1:
        middle = (fitting + too_big) // 2
        fitting, too_big = (middle, too_big) if fits(sizes[middle]) else (fitting, middle)
    if fitting < 0:
        raise BenchfleetError(f"no batch size from {search.min} to {search.max} fits; lower min")
    return sizes[fitting]


def _search_batch_size(search: BatchSearch, launcher: Launcher) -> tuple[int, str]:
    node, trial = launcher.node, launcher.trial
    # Once per campaign: a case's repetitions must share a size, and tomorrow's code may need another.
    path = node.folder / "batch-sizes" / f"{digest([trial.case.id, launcher.selection.ids])}.json"
    sizes_by_campaign = json.loads(path.read_bytes()) if path.exists() else {}
    earlier = set(node.peers.meet("remembers", sizes_by_campaign.get(trial.campaign_id)))
    if len(earlier) == 1 and None not in earlier:
        return earlier.pop(), "searched for earlier in the campaign"

    log_file, timeout_s = launcher.trial_dir / "search.log", trial.case.settings.timeout_s

    def stop_reason() -> str | None:
        has_failed = any(status != "succeeded" for status in node.peers.waiting())
        return node.stop_reason or ("Another node's try failed." if has_failed else None)

    def fits(batch_size: int) -> bool:
        launcher.preparation.batch_size = batch_size
        launcher.empty_trial_dir()
        runner = launcher.job_runner(search.arguments, is_measured=False)
        status, reason = launcher.run_unmeasured(runner, log_file, timeout_s, stop_reason)
        node.rest.job_exited()
        # A node that runs out of memory makes the others fail in any way.
        fitted = "out_of_memory" not in node.peers.gather("has tried", status)
        if fitted and (node.stop_reason if status == "cancelled" else status != "succeeded"):
            error = TrialNotRun if status == "cancelled" else BenchfleetError
            raise error(launcher.env_values.mask_text(f"While trying batch size {batch_size}: {reason}"))
        node.peers.meet("can go on")
        return fitted

    batch_size = largest_that_fits(search, fits)
    recent_sizes = dict([*sizes_by_campaign.items()][-7:])
    write_atomically(path, json.dumps(recent_sizes | {trial.campaign_id: batch_size}).encode())
    return batch_size, "the largest that fits"
