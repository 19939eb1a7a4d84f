"""Finding and ending every process of a trial, even one that left its session."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from benchfleet.trial.launch.base import STOP_GRACE_S, TRIAL_ID_VARIABLE


def has_trial_id(pid: int, trial_id: str, proc: Path = Path("/proc")) -> bool:
    try:
        environment = (proc / str(pid) / "environ").read_bytes()
    except OSError:
        return False
    return f"{TRIAL_ID_VARIABLE}={trial_id}".encode() in environment.split(b"\0")


def belongs(pid: int, trial_id: str, session_id: int | None) -> bool:
    try:
        return os.getsid(pid) == session_id or has_trial_id(pid, trial_id)
    except OSError:
        return False


def end_processes(trial_id: str) -> int:
    """For a trial whose runner has gone. Returns how many were still there."""
    return len(end_families(lambda: trial_processes(trial_id, None)))


def trial_processes(trial_id: str, session_id: int | None) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        if pid != os.getpid() and belongs(pid, trial_id, session_id):
            with suppress(psutil.Error):
                found.append(psutil.Process(pid))
    return found


def end_families(find: Callable[[], Iterable[psutil.Process]]) -> list[str]:
    """Ends what is found, with its descendants. Returns the names of those that were still there."""
    remaining = _with_descendants(find())
    names = list(map(_name, remaining))
    for signal_name in ("terminate", "kill", "kill"):
        # Parents first: a shell that saw its child end would go on to its next command.
        for process in sorted(remaining, key=_depth):
            with suppress(psutil.Error):
                getattr(process, signal_name)()
        deadline = time.monotonic() + STOP_GRACE_S
        while (remaining := {p for p in remaining if is_alive(p)}) and time.monotonic() < deadline:
            time.sleep(0.02)
        # A dying process can fork.
        remaining |= _with_descendants(find()) if names else set()
    return sorted(names)


def _with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= {process, *process.children(recursive=True)}
    return {process for process in found if is_alive(process)}


def _depth(process: psutil.Process) -> int:
    try:
        return len(process.parents())
    except psutil.Error:
        return 0


def _name(process: psutil.Process) -> str:
    try:
        return process.name()
    except psutil.Error:
        return "unnamed"


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
