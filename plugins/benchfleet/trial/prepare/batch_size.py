"""A batch size that follows from the GPU's memory, worked out before the measured window."""

from __future__ import annotations

import json
from collections.abc import Callable

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.suite.base import digest
from benchfleet.suite.variables import BatchRule, BatchSearch
from benchfleet.trial.launch.launcher import Launcher
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.supervise import run_to_end
from benchfleet.trial.observe.run import fresh_trial_dir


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
