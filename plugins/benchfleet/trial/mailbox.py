"""Where a trial's steps are asked for, and where they leave their logs and endings.

Airflow's side and the trial's keeper share nothing but this folder, so either can outlive the other:

    desks/TRIAL/keeper         locked for as long as the keeper, or one of its steps, lives
    desks/TRIAL/STEP.asked     the TrialSpec
    desks/TRIAL/STEP.log       exists once the step has begun
    desks/TRIAL/STEP.ended     its Ending
    desks/TRIAL/cancelled      the reason
    desks/TRIAL/holder         on a pool, the allocation that the desk belongs to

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
RESERVE_FILE = "reserve"
"""Deleted when a job has ended, so that its results can be written even if it has filled the disk."""

_RESERVE_BYTES = 2**19
_RESTORE_ASKED = "The trial's run was stopped: it was marked, or its task was given up."
_LOG_BYTES_AT_ONCE = 2**22
_FORGOTTEN_AFTER_S = 86_400


class StepResult(NamedTuple):
    ends_trial: bool = False
    """The trial has its measurement, so its other steps have nothing to do."""
    problems: Sequence[str] = ()
    """What could not be put back."""
    uncollected: Mapping[str, str] = {}
    """The finished trials whose folders are on the host, and the campaign of each."""
    is_lost: bool = False
    """The keeper died before the step ended, as in a reboot. Starting the step again repairs the host."""


def poll_interval_s(waited_s: float) -> float:
    """Quick between trials, where it counts as dead time, and slow beside a job."""
    return 0.01 if waited_s < 1 else 0.1 if waited_s < 10 else 0.25


class StepMailbox:
    def __init__(self, node_folder: Path, trial_id: str, holder: str = "") -> None:
        self.node_folder, self.trial_id, self._holder = node_folder, trial_id, holder
        self.folder = node_folder / "desks" / trial_id

    def is_open(self) -> bool:
        """Whether a keeper is there to take a step."""
        return self._is_kept() and self.ending("restore") is None

    def start(
        self, step: Step, spec: str, confidential: str, program: Sequence[str], env: Mapping[str, str]
    ) -> None:
        """Starting a step twice attaches to the first. `program` runs the host side."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.folder.parent / ".guard"):
            if self._is_stale():
                shutil.rmtree(self.folder, ignore_errors=True)
            if self.is_open():
                self._ask(step, spec)
            elif step != "restore" or self.ending(step) is None:
                self._forget_closed_desks()
                if not self.has_begun(step) or self.ending(step) or self.ending("restore"):
                    shutil.rmtree(self.folder, ignore_errors=True)
                self.folder.mkdir(exist_ok=True)
                if self._holder:
                    _put(self.folder / "holder", self._holder)
                if step != "restore" and not self.has_begun(step):
                    (self.node_folder / RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))
                self._ask(step, spec)
                self._start_keeper(confidential, program, env)

    def follow(
        self, step: Step, offset: int, on_log: Callable[[str, int], None], pause: Callable[[float], bool]
    ) -> StepResult | None:
        """Passes on the log from `offset`, with each next offset. None once `pause` has said to stop."""
        if self._is_stale():
            return StepResult(is_lost=True)
        began_s = time.monotonic()
        while True:
            is_kept, ending = self._is_kept(), self.ending(step)  # In this order: a keeper ends last.
            while written := self._log_from(step, offset):
                offset += len(written)
                on_log(written.decode(errors="replace"), offset)
            if ending or not is_kept:
                return ending or StepResult(is_lost=True)
            if pause(poll_interval_s(time.monotonic() - began_s)):
                return None

    def cancel(self, reason: str) -> None:
        """The running step stops, and the host is put back."""
        if self.is_open():
            with suppress(OSError):  # On a full disk the empty file still says to stop.
                (self.folder / "cancelled").write_text(reason, encoding="utf-8")

    def stop_reason(self) -> str | None:
        names = os.listdir(self.folder)  # noqa: PTH208 (called beside a job, where it must cost little)
        if "cancelled" in names:
            return (self.folder / "cancelled").read_text(encoding="utf-8") or "The trial was cancelled."
        return _RESTORE_ASKED if "restore.asked" in names else None

    def next_step(self) -> Step | None:
        return next((s for s in STEPS if self.file(s, "asked").exists() and not self.ending(s)), None)

    def has_begun(self, step: Step) -> bool:
        return self.file(step, "log").exists()

    def ending(self, step: Step) -> StepResult | None:
        with suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
            return StepResult(**json.loads(self.file(step, "ended").read_bytes()))
        return None

    def end(self, step: Step, ending: StepResult) -> None:
        _put(self.file(step, "ended"), json.dumps(ending._asdict()))

    def file(self, step: Step, kind: Literal["asked", "log", "ended"]) -> Path:
        return self.folder / f"{step}.{kind}"

    def _ask(self, step: Step, spec: str) -> None:
        if not self.file(step, "asked").exists():
            _put(self.file(step, "asked"), spec)

    def _start_keeper(self, confidential: str, program: Sequence[str], env: Mapping[str, str]) -> None:
        # The keeper inherits the lock, so that the desk counts as kept from this moment.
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
        """A trial that was pre-empted can come back to the same node, where its old endings still lie."""
        with suppress(FileNotFoundError):
            return (self.folder / "holder").read_text(encoding="ascii") != self._holder
        return False

    def _is_kept(self) -> bool:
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

    def _forget_closed_desks(self) -> None:
        for folder in self.folder.parent.glob("[!.]*"):
            other = StepMailbox(self.node_folder, folder.name)
            is_old = time.time() - folder.stat().st_mtime > _FORGOTTEN_AFTER_S
            if folder != self.folder and not other._is_kept() and (is_old or other.ending("restore")):
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Not filelock's: this lock is handed on to another process, so closing the file must not undo it."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def _put(path: Path, text: str) -> None:
    (partial := path.with_suffix(".partial")).write_text(text, encoding="ascii")
    partial.replace(path)
