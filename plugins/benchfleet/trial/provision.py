"""Making a host ready for a trial: its reservation, resources, batch size and tuning."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from datetime import datetime

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.schema.measurement import Action
from benchfleet.suite.base import digest
from benchfleet.suite.variables import BatchRule, BatchSearch
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.supervise import run_to_end
from benchfleet.trial.node import Node, Preparation
from benchfleet.trial.observe.run import fresh_trial_dir
from benchfleet.trial.resources.provide import provide
from benchfleet.trial.sensors.gpu import Gpu, GpuLost
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
_STRANGER_POLL_S = 2


def admit(node: Node, trial: TrialSpec) -> tuple[datetime, str] | None:
    """Raises TrialNotRun unless the trial may start here and now. Returns when it must end, and why."""
    if reason := trial.refused or trial.confidential.unreadable:
        raise TrialNotRun(reason)
    given = len(trial.placement.nodes if trial.placement else ()) or 1
    if given != (needed := trial.case.settings.nodes):
        raise TrialNotRun(f"The job is for {needed} nodes, and was given {given}.")
    if trial.limit and trial.limit[0] <= node.clock.now():
        raise TrialNotRun(trial.limit[1])
    return trial.limit


def provision_host(node: Node, trial: TrialSpec, preparation: Preparation) -> None:
    preparation.provisioned, preparation.release = True, trial.entry.release
    node.keep(trial, preparation)
    if trial.entry.reserve and not any(action.action == "reserve" for action in preparation.actions):
        if failure := node.run_host_command(trial.entry.reserve):
            preparation.release = None  # The reservation may be someone else's.
            node.keep(trial, preparation)
            raise TrialNotRun(f"The host could not be reserved: {failure}")
        preparation.record(Action(action="reserve", done=True, detail=f"Ran {trial.entry.reserve[0]}."))
    launcher = Launcher(node, trial, preparation)
    gpus = launcher.selection.gpus
    _wait_for_strangers(node, trial, gpus)
    make_ready(launcher)
    suite = trial.case.suite
    preparation.record(*node.tuner.apply(suite.tuning, trial.entry.allow, [gpu.info.uuid for gpu in gpus]))


def make_ready(launcher: Launcher) -> None:
    """What the job can't run without. It changes no setting, so any step may do it."""
    preparation, trial = launcher.preparation, launcher.trial
    if preparation.provided is None:
        _check_requirements(launcher.node, trial)
        preparation.provided = provide(trial.case, launcher.values, trial.pins, launcher.site())
        preparation.record(*preparation.provided.actions)
    rule = trial.case.settings.batch_size
    if isinstance(rule, BatchRule) and not any(
        action.action == "batch_size" for action in preparation.actions
    ):
        preparation.batch_size, how = choose_batch_size(rule, launcher)
        preparation.record(Action(action="batch_size", done=True, detail=f"{preparation.batch_size}: {how}."))


def _wait_for_strangers(node: Node, trial: TrialSpec, gpus: Sequence[Gpu]) -> None:
    patience_s = trial.case.suite.wait_for_gpus_s
    deadline_s = node.clock.monotonic_s() + patience_s
    told = None
    while users := "; ".join(filter(None, map(_user, gpus))):
        if node.clock.monotonic_s() >= deadline_s:
            raise TrialNotRun(f"Someone else still had the GPUs after {patience_s:g} s: {users}.")
        if users != told:
            log.info("Waiting for someone else to leave the GPUs: %s", told := users)
        node.check_stop()
        admit(node, trial)
        node.clock.sleep(_STRANGER_POLL_S)


def _user(gpu: Gpu) -> str | None:
    try:
        health = gpu.health()
    except GpuLost as error:
        raise BenchfleetError(f"GPU {gpu.info.index} doesn't answer: {error}") from None
    if health.pids and not gpu.info.mig_uuids:
        return f"GPU {gpu.info.index} has process {', '.join(map(str, sorted(health.pids)))}"
    return f"GPU {gpu.info.index} is busy" if health.is_busy else None


def _check_requirements(node: Node, trial: TrialSpec) -> None:
    requires = trial.case.suite.requires
    free_gb = shutil.disk_usage(node.settings.home).free / 1e9
    if free_gb < requires.free_disk_gb:
        raise BenchfleetError(
            f"{node.settings.home} has {free_gb:.1f} GB free, not {requires.free_disk_gb:g}"
        )
    if requires.gpu_count > len(node.system.gpus):
        raise BenchfleetError(f"the host has {len(node.system.gpus)} GPUs, not {requires.gpu_count}")
    driver = node.system.driver_version
    if requires.min_driver and _version(driver or "") < _version(requires.min_driver):
        raise BenchfleetError(
            f"the host's GPU driver is {driver or 'missing'}, not {requires.min_driver} or newer"
        )


def _version(text: str) -> list[int]:
    return [int(part) for part in text.split(".") if part.isdigit()]


def choose_batch_size(rule: BatchRule, launcher: Launcher) -> tuple[int, str]:
    """The size, and how it was found."""
    if rule.largest_that_fits:
        return _searched(rule.largest_that_fits, launcher)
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
    sizes = range(
        -(-search.min // search.multiple_of) * search.multiple_of, search.max + 1, search.multiple_of
    )
    fitting, too_big = -1, len(sizes)
    while too_big - fitting > 1:
        middle = (fitting + too_big) // 2
        fitting, too_big = (middle, too_big) if fits(sizes[middle]) else (fitting, middle)
    if fitting < 0:
        raise BenchfleetError(f"no batch size from {search.min} to {search.max} fits; lower min")
    return sizes[fitting]


def _searched(search: BatchSearch, launcher: Launcher) -> tuple[int, str]:
    node, trial = launcher.node, launcher.trial
    # Once per campaign: a case's repetitions must share a size, and tomorrow's code may need another.
    path = node.folder / "batch-sizes" / f"{digest([trial.case.id, launcher.selection.ids])}.json"
    known = json.loads(path.read_bytes()) if path.exists() else {}
    earlier = set(node.peers.meet("remembers", known.get(trial.campaign_id)))
    if len(earlier) == 1 and None not in earlier:
        return earlier.pop(), "searched for earlier in the campaign"

    def stop_reason() -> str | None:
        has_failed = any(status != "succeeded" for status in node.peers.waiting())
        return node.stop_reason or ("Another node's try failed." if has_failed else None)

    def fits(batch_size: int) -> bool:
        launcher.preparation.batch_size = batch_size
        fresh_trial_dir(launcher)
        output = JobOutput(launcher.trial_dir / "search.log", launcher.secrets, echo=node.echo)
        runner = launcher.job_runner(search.arguments, wrapped=False)
        status, reason = run_to_end(runner, output, trial.case.settings.timeout_s, node.clock, stop_reason)
        node.rest.job_exited()
        # A node that runs out of memory makes the others fail in any way.
        fitted = "out_of_memory" not in node.peers.gather("has tried", status)
        if fitted and (node.stop_reason if status == "cancelled" else status != "succeeded"):
            error = TrialNotRun if status == "cancelled" else BenchfleetError
            raise error(launcher.env_values.mask_text(f"While trying batch size {batch_size}: {reason}"))
        node.peers.meet("can go on")
        return fitted

    batch_size = largest_that_fits(search, fits)
    write_atomically(path, json.dumps(dict([*known.items()][-7:]) | {trial.campaign_id: batch_size}).encode())
    return batch_size, "the largest that fits"
