"""An allocation's own process on one of its nodes. It starts the host side for each request that comes.

A scheduler ends whatever a passing command leaves behind, so a trial's supervisor must descend from this one.
Its arguments are its name, how long it may be idle before it ends the allocation, and how much longer it may
wait at first. It is sent as text and runs before anything is installed, so it uses only the standard library.
"""

import ctypes
import os
import re
import select
import shlex
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

INTERPRETER_VARIABLE = "_BENCHFLEET_INTERPRETER"
"""In a pod, the command that runs the Python that the init container brought."""
_PR_SET_CHILD_SUBREAPER = 36
_LINGER_S = 5
# With these, Lightning and Open MPI take the job for one rank that `srun` started, and start no others.
_OF_THE_HOLDERS_STEP = re.compile("SLURM_(NTASKS|NPROCS|PROCID|LOCALID|GTIDS|TASK_PID|STEP|SRUN_|MPI_TYPE)")


def job_environment(inherited: dict[str, str], nodes: str) -> dict[str, str]:
    """Returns the holder's variables as a batch script on the trial's `nodes` would have them.

    `nodes` is empty unless Slurm is the scheduler.
    """
    env = {name: value for name, value in inherited.items() if not _OF_THE_HOLDERS_STEP.match(name)}
    if nodes:
        count = str(len(nodes.split(",")))
        env |= dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), nodes)
        env |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), count)
        # `mpirun` starts no more ranks than this, and reaches other nodes by a step beside the holder's.
        env["SLURM_TASKS_PER_NODE"] = f"{env['SLURM_CPUS_ON_NODE']}(x{count})"
        env["SLURM_OVERLAP"] = "1"
    return env


class _Holder:
    def __init__(self, name: str) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen()
        self._clients: dict[int, socket.socket] = {}
        self._id, self._is_terminated = os.urandom(8).hex(), False
        self._signalled, on_signal = socket.socketpair()
        on_signal.setblocking(False)
        signal.set_wakeup_fd(on_signal.detach())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))

    def hold(self, idle_s: float, first_wait_s: float = 0) -> None:
        was_busy = False
        until_s = time.monotonic() + idle_s + first_wait_s
        while not self._is_terminated and (was_busy or time.monotonic() < until_s):
            self._wait(None if was_busy else until_s - time.monotonic())
            is_busy = self._has_children()
            if was_busy or is_busy:
                until_s = time.monotonic() + idle_s
            was_busy = is_busy
        if was_busy:
            self._end_trials()

    def _wait(self, seconds: "float | None") -> None:
        ready = select.select([self._listener, self._signalled], [], [], seconds and max(seconds, 0))[0]
        if self._signalled in ready:
            self._signalled.recv(4096)
        if self._listener in ready:
            with suppress(OSError):  # The client has gone.
                self._serve(self._listener.accept()[0])

    def _serve(self, client: socket.socket) -> None:
        if (
            struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
            != os.getuid()
        ):
            return
        request, streams, _, _ = socket.recv_fds(client, 65536, 3)
        folder, _, nodes = os.fsdecode(request).partition("\0")
        python = shlex.split(os.environ.get(INTERPRETER_VARIABLE, "")) or [sys.executable]
        env = job_environment(dict(os.environ), nodes)
        env["_BENCHFLEET_HOLDER"] = self._id
        if python[1:2] == ["--library-path"]:
            # That option replaces LD_LIBRARY_PATH, which may be how the image finds the GPUs' driver.
            python[2] = ":".join(filter(None, [python[2], *env.get("LD_LIBRARY_PATH", "").split(":")]))
            env[INTERPRETER_VARIABLE] = shlex.join(python)
        moves = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        try:
            for stream in streams:
                os.set_inheritable(stream, False)
            pid = os.posix_spawn(python[0], [*python, folder, "serve"], env, file_actions=moves)
            self._clients[pid] = client
        finally:
            for stream in streams:
                os.close(stream)

    def _has_children(self) -> bool:
        """Reaps the children that have ended, and returns whether any run. Supervisors, as orphans, count."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if client := self._clients.pop(ended[0], None):
                    with client, suppress(OSError):
                        client.send(bytes([ended[1] != 0]))
            return True
        return False

    def _end_trials(self) -> None:
        """Has each supervisor put its node back, and keeps the pod a moment for Airflow to ask why."""
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(stat.parent.name), signal.SIGTERM)
        time.sleep(_LINGER_S)
        while self._has_children():
            time.sleep(0.1)


if __name__ == "__main__":
    _Holder(sys.argv[1]).hold(*map(float, sys.argv[2:]))
