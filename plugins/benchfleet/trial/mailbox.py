"""A trial's mailbox: the folder where its steps are asked for, and where they leave their logs and results.

Airflow's side and the trial's supervisor share nothing but this folder, so either can outlive the other:

    desks/TRIAL/keeper         locked for as long as the supervisor, or one of its steps, lives
    desks/TRIAL/keeper.log     what the supervisor itself prints
    desks/TRIAL/STEP.asked     the TrialSpec
    desks/TRIAL/STEP.log       exists once the step has begun
    desks/TRIAL/STEP.ended     its StepResult
    desks/TRIAL/cancelled      the reason
    desks/TRIAL/holder         on a pool, the allocation that the mailbox belongs to

Each SSH command imports this, so it imports little.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Step = Literal["provision", "drop_caches", "cooldown", "measure", "restore"]
STEPS: tuple[Step, ...] = get_args(Step)
HOLDER_VARIABLE = "_BENCHFLEET_HOLDER"
"""On a pool's node, it has the id of the allocation's holder."""
RESERVE_FILE = "reserve"
"""Deleted when a job has ended, so that its results can be written even if it has filled the disk."""

_RESERVE_BYTES = 2**19
_RESTORE_ASKED = "The trial's run was stopped: it was marked, or its task was given up."
_LOG_BYTES_AT_ONCE = 2**22
_DELETED_AFTER_S = 86_400


class StepResult(NamedTuple):
    """How one of a trial's steps ended."""

    ends_trial: bool = False
    """Whether the trial has its measurement, so that its other steps have nothing to do."""
    problems: Sequence[str] = ()
    """What could not be put back."""
    uncollected: Mapping[str, str] = {}
    """The finished trials whose folders are on the host, and the campaign of each."""
    is_lost: bool = False
    """The supervisor died before the step ended, as in a reboot. Starting the step again repairs the host."""


def poll_interval_s(waited_s: float) -> float:
    """Returns the pause between polls: short at first, when it is dead time, and long beside a job."""
    return 0.01 if waited_s < 1 else 0.1 if waited_s < 10 else 0.25


class StepMailbox:
    """One trial's mailbox. On a pool, `holder` identifies the allocation that the trial runs in."""

    def __init__(self, node_folder: Path, trial_id: str, holder: str = "") -> None:
        self.node_folder, self.trial_id, self._holder = node_folder, trial_id, holder
        self.folder = node_folder / "desks" / trial_id
        self.trial_folder = node_folder / "outbox" / trial_id

    def is_open(self) -> bool:
        """Returns whether a supervisor is there to take a step."""
        return self._has_supervisor() and self.result("restore") is None

    def start(
        self, step: Step, spec: str, confidential: str, program: Sequence[str], env: Mapping[str, str]
    ) -> None:
        """Asks for a step, and starts a supervisor with `program` if needed. Asking twice starts it once."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.folder.parent / ".guard"):
            if self._is_stale():
                shutil.rmtree(self.folder, ignore_errors=True)
            if self.is_open():
                self._ask(step, spec)
            elif step != "restore" or self.result(step) is None:
                self._delete_closed_mailboxes()
                if not self.has_begun(step) or self.result(step) or self.result("restore"):
                    shutil.rmtree(self.folder, ignore_errors=True)
                self.folder.mkdir(exist_ok=True)
                if self._holder:
                    _write_whole(self.folder / "holder", self._holder)
                if step != "restore" and not self.has_begun(step):
                    (self.node_folder / RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))
                self._ask(step, spec)
                self._start_supervisor(confidential, program, env)

    def follow(
        self,
        step: Step,
        offset: int,
        on_log: Callable[[str, int], None],
        stop: Callable[[], bool] = lambda: False,
    ) -> StepResult | None:
        """Returns the step's result, or None once `stop` is true. `on_log` gets new text and its end."""
        if self._is_stale():
            return StepResult(is_lost=True)
        began_s = time.monotonic()
        while True:
            # In this order, because a supervisor writes the result before it exits.
            has_supervisor, result = self._has_supervisor(), self.result(step)
            while written := self._log_from(step, offset):
                offset += len(written)
                on_log(written.decode(errors="replace"), offset)
            if result or not has_supervisor:
                return result or StepResult(is_lost=True)
            time.sleep(poll_interval_s(time.monotonic() - began_s))
            if stop():
                return None

    def cancel(self, reason: str) -> None:
        """Tells the supervisor to stop the running step and put the host back."""
        if self.is_open():
            with suppress(OSError):  # On a full disk the empty file still says to stop.
                (self.folder / "cancelled").write_text(reason, encoding="utf-8")

    def stop_reason(self) -> str | None:
        """Returns why the running step should stop, or None if it should go on."""
        names = os.listdir(self.folder)  # noqa: PTH208 (called beside a job, where it must cost little)
        if "cancelled" in names:
            return (self.folder / "cancelled").read_text(encoding="utf-8") or "The trial was cancelled."
        return _RESTORE_ASKED if "restore.asked" in names else None

    def next_step(self) -> Step | None:
        """Returns the first step that has been asked for and has no result yet."""
        return next((s for s in STEPS if self.file(s, "asked").exists() and not self.result(s)), None)

    def has_begun(self, step: Step) -> bool:
        """Returns whether a process was ever started for the step."""
        return self.file(step, "log").exists()

    def result(self, step: Step) -> StepResult | None:
        """Returns the step's result, or None if it hasn't ended."""
        with suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
            return StepResult(**json.loads(self.file(step, "ended").read_bytes()))
        return None

    def put_result(self, step: Step, result: StepResult) -> None:
        """Writes the step's result, which ends the wait of whoever follows it."""
        _write_whole(self.file(step, "ended"), json.dumps(result._asdict()))

    def file(self, step: Step, kind: Literal["asked", "log", "ended"]) -> Path:
        """Returns the path of a step's request, log or result."""
        return self.folder / f"{step}.{kind}"

    def _ask(self, step: Step, spec: str) -> None:
        if not self.file(step, "asked").exists():
            _write_whole(self.file(step, "asked"), spec)

    def _start_supervisor(self, confidential: str, program: Sequence[str], env: Mapping[str, str]) -> None:
        # The supervisor inherits the lock, so that the mailbox counts as supervised from this moment.
        with locked(self.folder / "keeper") as lock, (self.folder / "keeper.log").open("ab") as log:
            subprocess.run(
                [*program, "keep", str(self.folder)],
                input=confidential.encode(),
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[lock],
                start_new_session=True,
            )

    def _is_stale(self) -> bool:
        """Returns whether the mailbox is an earlier allocation's, as when a pre-empted trial comes back."""
        with suppress(FileNotFoundError):
            return (self.folder / "holder").read_text(encoding="ascii") != self._holder
        return False

    def _has_supervisor(self) -> bool:
        try:
            with (self.folder / "keeper").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _log_from(self, step: Step, offset: int) -> bytes:
        with suppress(FileNotFoundError):
            if self.file(step, "log").stat().st_size > offset:
                with self.file(step, "log").open("rb") as log:
                    log.seek(offset)
                    return log.read(_LOG_BYTES_AT_ONCE)
        return b""

    def _delete_closed_mailboxes(self) -> None:
        for other in mailboxes_in(self.node_folder):
            is_old = time.time() - other.folder.stat().st_mtime > _DELETED_AFTER_S
            is_unused = other.folder != self.folder and not other._has_supervisor()
            if is_unused and (is_old or other.result("restore")):
                shutil.rmtree(other.folder, ignore_errors=True)


def mailboxes_in(node_folder: Path) -> list[StepMailbox]:
    """Returns the mailboxes of all the trials that a host still remembers."""
    return [StepMailbox(node_folder, folder.name) for folder in node_folder.glob("desks/[!.]*")]


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Locks a file and yields its descriptor. Unlike filelock's, the lock can be handed to a child."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def _write_whole(path: Path, text: str) -> None:
    # The kind stays in the name: a task can ask for the restore just as the supervisor ends it.
    (partial := path.with_name(f"{path.name}.partial")).write_text(text, encoding="ascii")
    partial.replace(path)
