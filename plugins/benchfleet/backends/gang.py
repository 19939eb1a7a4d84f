"""The nodes of one trial as one backend. The nodes keep in step by themselves: see `trial.peers`."""

import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import TypeVar

from benchfleet.backends.base import Backend, StepLog
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE, PartOfTrial, decode, node_folder
from benchfleet.suite.fleet import Host
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.mailbox import Step, StepResult
from benchfleet.trial.peers import ended_because
from benchfleet.trial.spec import Placement, TrialSpec

Answer = TypeVar("Answer")
_OTHERS_END_WITHIN_S = 5


@dataclass(frozen=True)
class Member:
    """One node of a gang, with its own backend."""

    node: str
    address: str
    """What the other nodes dial to reach it."""
    backend: Backend
    entry: Host | None = None
    """Its own entry in the fleet, where it has one."""


class Gang(Backend):
    """The backend that takes all of a trial's nodes through each step. `members` are in order of rank."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = list(members)

    def start(self, spec: TrialSpec, step: Step) -> None:
        common = {"nodes": [member.node for member in self._members], "master_addr": self._members[0].address}

        def start(rank: int, member: Member) -> None:
            placement = (spec.placement or Placement()).model_copy(update=common | {"rank": rank})
            node_spec = spec.model_copy(update={"placement": placement, "entry": member.entry or spec.entry})
            member.backend.start(node_spec, step)

        self._on_all(start)

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        is_given_up = Event()
        ended: list[tuple[float, str]] = []
        """When each node ended the trial, and its name."""

        def should_stop() -> bool:
            return is_given_up.is_set() or stop()

        def is_left_behind() -> bool:
            return bool(ended) and time.monotonic() - ended[0][0] > _OTHERS_END_WITHIN_S

        def follow(rank: int, member: Member) -> StepResult | None:
            follow_until = partial(member.backend.follow, trial_id, step, StepLog() if rank else log)
            try:
                result = follow_until(lambda: should_stop() or is_left_behind())
                if result is None and is_left_behind():
                    # It may be waiting for a node that ended before the two could meet.
                    member.backend.cancel(trial_id, ended_because(ended[0][1], "had ended"))
                    result = follow_until(should_stop)
            except BaseException:
                is_given_up.set()
                raise
            if result and result.is_lost:  # The others may be waiting for it to be started again.
                is_given_up.set()
            elif result and result.ends_trial:
                ended.append((time.monotonic(), member.node))
            return result

        results = [result for result in self._on_all(follow) if result]
        if any(result.is_lost for result in results):
            return StepResult(is_lost=True)
        return self._combined(results) if len(results) == len(self._members) else None

    def cancel(self, trial_id: str, reason: str) -> None:
        self._on_all(lambda _, member: member.backend.cancel(trial_id, reason))

    def fetch(self, trial_id: str, into: Path) -> None:
        """Copies each node's folder to the place of the rank that it had, which may not be its rank now."""
        with tempfile.TemporaryDirectory(prefix="benchfleet-") as scratch:

            def fetch(rank: int, member: Member) -> tuple[Path, Measurement] | None:
                (folder := Path(scratch, str(rank))).mkdir()
                with suppress(FileNotFoundError):
                    member.backend.fetch(trial_id, folder)
                    content = (folder / MEASUREMENT_FILE).read_bytes()
                    return folder, decode(content, f"{trial_id}/{MEASUREMENT_FILE} on {member.node}")
                return None

            if not (parts := [part for part in self._on_all(fetch) if part]):
                raise FileNotFoundError(f"{self._members[0].node} has no folder of {trial_id}")
            # A trial that was run again elsewhere can have left parts of both runs.
            here = ",".join(member.node for member in self._members)
            latest = max((part for _, part in parts), key=lambda part: part.nodes == here)
            nodes = [] if latest.node_rank is None else (latest.nodes or "").split(",")
            if others := set(nodes) - {member.node for member in self._members}:
                raise PartOfTrial(f"{trial_id} also ran on {', '.join(sorted(others))}")
            for rank in range(1, len(nodes)):
                (into / node_folder(rank)).mkdir(parents=True)  # Empty, it shows that the node was asked.
            for folder, part in parts:
                if part.nodes == latest.nodes:
                    place = into / node_folder(part.node_rank or 0)
                    shutil.copytree(folder, place, copy_function=shutil.move, dirs_exist_ok=True)

    def discard(self, trial_id: str) -> None:
        self._on_all(lambda _, member: member.backend.discard(trial_id))

    def diagnose(self) -> list[Check]:
        def diagnose(_: int, member: Member) -> list[Check]:
            checks = member.backend.diagnose()
            return [replace(check, name=self._labelled(member, check.name)) for check in checks]

        return [check for checks in self._on_all(diagnose) for check in checks]

    def restore(self, cancelling: str | None = None) -> StepResult:
        return self._combined(self._on_all(lambda _, member: member.backend.restore(cancelling)))

    def _combined(self, results: Sequence[StepResult]) -> StepResult:
        by_member = zip(self._members, results, strict=True)
        return StepResult(
            ends_trial=any(result.ends_trial for result in results),
            problems=[
                self._labelled(member, text) for member, result in by_member for text in result.problems
            ],
            uncollected={key: value for result in results for key, value in result.uncollected.items()},
        )

    def _labelled(self, member: Member, text: str) -> str:
        return f"{member.node}: {text}" if len(self._members) > 1 else text

    def _on_all(self, call: Callable[[int, Member], Answer]) -> list[Answer]:
        """Returns the call's answer for each member. All are called, even if one fails, and rank 0 here."""
        with ThreadPoolExecutor(len(self._members)) as threads:
            ranks = range(1, len(self._members))
            others = [threads.submit(copy_context().run, call, rank, self._members[rank]) for rank in ranks]
            first = call(0, self._members[0])
        return [first, *(other.result() for other in others)]
