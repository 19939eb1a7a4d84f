"""A job as a process on the host, and finding and ending all that it started."""

from __future__ import annotations

import ctypes
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from benchfleet.errors import BenchfleetError
from benchfleet.trial.launch.base import STOP_GRACE_S, TRIAL_ID_VARIABLE, Launch, ProcessExit, Runner, Sink
from benchfleet.trial.launch.output import SIZE_VARIABLES, Stream, open_terminal
from benchfleet.trial.launch.wrappers import with_environment

_PR_SET_CHILD_SUBREAPER = 36
_LAST_EXITS_S = 1.0
_LAST_OUTPUT_S = 2.0
_AS_ROOT = ["sudo", "-n", sys.executable, "-I", "-S", with_environment.__file__]


class ProcessRunner(Runner):
    """A job as a process of this machine, in a session of its own."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._process: subprocess.Popen[bytes] | None = None
        self._orphans: Orphans | None = None
        self._exit: ProcessExit | None = None
        self._exited = threading.Event()
        self._abandon_output = threading.Event()
        self._reader: threading.Thread | None = None

    def start(self, sink: Sink) -> None:
        # A terminal, because every language buffers a pipe and flushes a terminal line by line.
        stdout, job_stdout = open_terminal()
        stderr, job_stderr = os.pipe()
        launch = self._launch
        env = job_environment(launch)
        stdin = _memory_file(json.dumps(env).encode()) if launch.as_root else os.open(os.devnull, os.O_RDONLY)
        oom_kills = _oom_kill_count()
        self._orphans = Orphans()
        try:
            started_s = time.monotonic()
            self._process = subprocess.Popen(
                [*_AS_ROOT, *launch.command] if launch.as_root else launch.command,
                cwd=launch.workdir,
                env=env,
                stdin=stdin,
                stdout=job_stdout,
                stderr=job_stderr,
                start_new_session=True,
            )
        except OSError as error:
            os.close(stdout)
            os.close(stderr)
            raise BenchfleetError(f"the command can't start: {error.filename}: {error.strerror}") from None
        finally:
            for descriptor in (stdin, job_stdout, job_stderr):
                os.close(descriptor)
        threading.Thread(
            target=self._await_exit, args=(self._process, started_s, oom_kills), daemon=True
        ).start()
        streams = {stdout: "stdout", stderr: "stderr"}
        self._reader = threading.Thread(target=self._read, args=(streams, sink), daemon=True)
        self._reader.start()

    def wait(self, timeout_s: float) -> ProcessExit | None:
        self._exited.wait(timeout_s)
        if self._process is not None and self._orphans is not None:
            self._orphans.reap_exited(but_pid=self._process.pid)
        return self._exit

    def owns(self, pid: int) -> bool:
        if self._process is None or self._orphans is None:
            return False
        if pid == self._process.pid:  # The driver can still list it after its exit.
            return True
        try:
            lineage = [psutil.Process(pid), *psutil.Process(pid).parents()]
            is_descendant = any(p.ppid() == os.getpid() and self._orphans.includes(p.pid) for p in lineage)
        except psutil.Error:
            is_descendant = False
        return is_descendant or _belongs_to_trial(pid, self._launch.trial_id, self._process.pid)

    def stop(self) -> None:
        self._end_all()

    def close(self) -> None:
        leftovers = self._end_all()
        orphans, self._orphans = self._orphans, None
        if orphans is not None:
            orphans.close(but_pid=self._process.pid if self._process else None)
            if self._exit is not None:
                cpu_s = (self._exit.cpu_s or 0) + orphans.cpu_s
                self._exit = replace(self._exit, cpu_s=cpu_s, leftovers=tuple(leftovers))
        if self._reader is not None:
            self._reader.join(_LAST_OUTPUT_S)
            self._abandon_output.set()  # Something that can't be ended holds the terminal open.
            self._reader.join()

    def _end_all(self) -> list[str]:
        process, orphans = self._process, self._orphans
        if process is None or orphans is None:
            return []
        return end_families(
            lambda: [*trial_processes(self._launch.trial_id, process.pid), *orphans.processes()]
        )

    def _await_exit(self, process: subprocess.Popen[bytes], started_s: float, oom_kills: int) -> None:
        was_stopped = False
        while True:
            _, status, usage = os.wait4(process.pid, os.WUNTRACED)
            if not os.WIFSTOPPED(status):
                break
            was_stopped = True
        ended_s = time.monotonic()
        process.returncode = code = os.waitstatus_to_exitcode(status)
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and _oom_kill_count() > oom_kills
        self._exit = ProcessExit(
            code, started_s, ended_s, usage.ru_utime + usage.ru_stime, killed, was_stopped
        )
        self._exited.set()

    def _read(self, streams: dict[int, Stream], sink: Sink) -> None:
        with selectors.DefaultSelector() as selector:
            for descriptor in streams:
                selector.register(descriptor, selectors.EVENT_READ)
            while selector.get_map() and not self._abandon_output.is_set():
                for key, _ in selector.select(timeout=1):
                    try:
                        chunk = os.read(key.fd, 2**16)
                    except OSError:  # How a terminal says that its last writer has gone.
                        chunk = b""
                    if chunk:
                        sink(streams[key.fd], chunk)
                    else:
                        selector.unregister(key.fd)
        for descriptor in streams:
            os.close(descriptor)


def job_environment(launch: Launch) -> dict[str, str]:
    """Returns a job's whole environment, with the trial's id and the settings for plain output."""
    plain = {"PYTHONUNBUFFERED": "1", "TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat"}
    return {**launch.env, **plain, **SIZE_VARIABLES, TRIAL_ID_VARIABLE: launch.trial_id}


class Orphans:
    """The orphaned descendants of this process, which Linux hands to it as a subreaper until `close`.

    So no daemon can hide from its trial, and the CPU time of children that the job never waited for is known.
    """

    def __init__(self) -> None:
        self.cpu_s = 0.0
        """The CPU time of those that have exited."""
        self._earlier_pids = {child.pid for child in psutil.Process().children()}
        _adopt(True)

    def includes(self, pid: int) -> bool:
        """Returns whether a child is the job's. A job has its own session, and can never join this one."""
        try:
            return pid not in self._earlier_pids and os.getsid(pid) != os.getsid(0)
        except OSError:
            return False

    def processes(self) -> list[psutil.Process]:
        """Returns the adopted processes, and the job's first process while it runs."""
        return [child for child in psutil.Process().children() if self.includes(child.pid)]

    def reap_exited(self, but_pid: int) -> None:
        """Reaps those that have exited, or a job that waits for its daemon to go would hang."""
        with suppress(ChildProcessError):
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if exited.si_pid == but_pid or not self.includes(exited.si_pid):
                    return
                self._reap(exited.si_pid)

    def close(self, but_pid: int | None = None) -> None:
        """Reaps them once they have been ended, and stops adopting. One with many threads goes slowly."""
        deadline_s = time.monotonic() + _LAST_EXITS_S
        while [p for p in self.processes() if p.pid != but_pid and not self._reap(p.pid)]:
            if time.monotonic() >= deadline_s:
                break
            time.sleep(0.01)
        _adopt(False)

    def _reap(self, pid: int) -> bool:
        try:
            reaped_pid, _, usage = os.wait4(pid, os.WNOHANG)
        except ChildProcessError:
            return True
        if reaped_pid:
            self.cpu_s += usage.ru_utime + usage.ru_stime
        return bool(reaped_pid)


def has_trial_id(pid: int, trial_id: str, proc: Path = Path("/proc")) -> bool:
    """Returns whether a process has the trial's id in its environment."""
    try:
        environment = (proc / str(pid) / "environ").read_bytes()
    except OSError:
        return False
    return f"{TRIAL_ID_VARIABLE}={trial_id}".encode() in environment.split(b"\0")


def trial_processes(trial_id: str, session_id: int | None = None) -> list[psutil.Process]:
    """Returns the processes that carry the trial's id, or are in the job's session."""
    processes = []
    for pid in psutil.pids():
        if pid != os.getpid() and _belongs_to_trial(pid, trial_id, session_id):
            with suppress(psutil.Error):
                processes.append(psutil.Process(pid))
    return processes


def end_families(find: Callable[[], Iterable[psutil.Process]]) -> list[str]:
    """Ends what `find` returns, with its descendants. Returns the names of those that still ran."""
    remaining = _with_descendants(find())
    names = list(map(_name, remaining))
    for method_name in ("terminate", "kill", "kill"):
        # Parents first: a shell that saw its child end would go on to its next command.
        for process in sorted(remaining, key=_depth):
            with suppress(psutil.Error):
                getattr(process, method_name)()
        deadline = time.monotonic() + STOP_GRACE_S
        while (remaining := {p for p in remaining if is_alive(p)}) and time.monotonic() < deadline:
            time.sleep(0.02)
        # A dying process can fork.
        remaining |= _with_descendants(find()) if names else set()
    return sorted(names)


def is_alive(process: psutil.Process) -> bool:
    """Returns whether a process still runs. A zombie doesn't."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _belongs_to_trial(pid: int, trial_id: str, session_id: int | None) -> bool:
    try:
        return os.getsid(pid) == session_id or has_trial_id(pid, trial_id)
    except OSError:
        return False


def _with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set()
    for process in processes:
        with suppress(psutil.Error):
            family |= {process, *process.children(recursive=True)}
    return {process for process in family if is_alive(process)}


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


def _adopt(on: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (on, 0, 0, 0)))


def _memory_file(content: bytes) -> int:
    """Returns the descriptor of a file with this content, which has no name and is never on a disk."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        os.pwrite(file.fileno(), content, 0)
        return os.dup(file.fileno())


def _oom_kill_count() -> int:
    vmstat = Path("/proc/vmstat")
    lines = vmstat.read_text().splitlines() if vmstat.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
