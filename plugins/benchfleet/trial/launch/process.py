"""A job as a process on the worker."""

from __future__ import annotations

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil

from benchfleet.errors import BenchfleetError
from benchfleet.trial.launch.base import TRIAL_ID_VARIABLE, Launch, ProcessExit, Sink, Stream
from benchfleet.trial.launch.leftovers import belongs, end_families, trial_processes
from benchfleet.trial.launch.orphans import Orphans
from benchfleet.trial.launch.terminal import SIZE_VARIABLES, open_terminal
from benchfleet.trial.launch.wrappers import with_environment

_LAST_OUTPUT_S = 2.0
_AS_ROOT = ["sudo", "-n", sys.executable, "-I", "-S", with_environment.__file__]


class ProcessRunner:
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
        stdin = _in_memory(json.dumps(env).encode()) if launch.as_root else os.open(os.devnull, os.O_RDONLY)
        oom_kills = _oom_kills()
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
        return is_descendant or belongs(pid, self._launch.trial_id, self._process.pid)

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
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and _oom_kills() > oom_kills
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
    plain = {"PYTHONUNBUFFERED": "1", "TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat"}
    return {**launch.env, **plain, **SIZE_VARIABLES, TRIAL_ID_VARIABLE: launch.trial_id}


def _in_memory(content: bytes) -> int:
    """A file to read from that has no name and is never on a disk."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        os.pwrite(file.fileno(), content, 0)
        return os.dup(file.fileno())


def _oom_kills() -> int:
    vmstat = Path("/proc/vmstat")
    lines = vmstat.read_text().splitlines() if vmstat.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
