"""A server that a test starts and ends."""

import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchfleet.airflow.embedded import reserve_port
from tests.servers.needs import skip_as_broken

_reserved_ports = []


def free_port():
    """Returns a port that refuses connections until a test's server listens on it, and is nobody else's."""
    _reserved_ports.append(holder := reserve_port())
    return holder.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Exited(RuntimeError):
    """A server ended before it was ready."""


class Server:
    def __init__(self, command, log, ready=lambda: True, stop_signal=signal.SIGTERM, **popen_options):
        self.command, self.log, self.ready = [str(word) for word in command], log, ready
        self.stop_signal, self.popen_options = stop_signal, popen_options
        self.process, self._log_start = None, 0
        self._orphans = []

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def name_of_program(self):
        return Path(self.command[0]).name

    def start(self, wait=True):
        if not self.running:
            with self.log.open("ab") as log:
                self._log_start = log.tell()
                self.process = subprocess.Popen(
                    self.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **self.popen_options,
                )
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self, timeout_s=300):
        deadline = time.monotonic() + timeout_s
        while not self.ready():
            if not self.running:
                raise Exited(f"{self.command[0]} exited:\n{self.output_since_start()[-3000:]}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.command[0]} is not ready:\n{self.output_since_start()[-3000:]}")
            time.sleep(0.1)

    def stop(self, grace_s=20):
        """Asks first. Nothing that the server started is left."""
        self._orphans += self._descendants()
        if self.running:
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_s)
        self.kill()
        _kill(self._orphans)
        self._orphans = []

    def kill(self):
        """`kill -9` of the server and its descendants."""
        descendants = self._descendants()
        if self.running:
            self.process.kill()
            _kill(descendants)
            self.process.wait()

    def output_since_start(self):
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def _descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.running else []

    def __enter__(self):
        try:
            self.start()
        except (Exited, TimeoutError) as error:
            self.stop()
            skip_as_broken(self.name_of_program, str(error))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
