"""A job in a Docker container."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Optional

from benchfleet.errors import BenchfleetError
from benchfleet.suite.job import Container
from benchfleet.trial.launch.base import STOP_GRACE_S, Launch, ProcessExit, Sink
from benchfleet.trial.launch.container_options import (
    TRIAL_LABEL,
    container_environment,
    explain,
    gpu_options,
    host_options,
)
from benchfleet.trial.launch.container_usage import CpuCounter, Moment, on_monotonic_clock
from benchfleet.trial.launch.terminal import COLUMNS, ROWS

DockerClients = Callable[[Optional[str], Optional[str]], Any]
"""From an engine's URL and a registry's Connection to a `docker.APIClient`."""

log = logging.getLogger(__name__)
_LAST_OUTPUT_S = 2.0


class ContainerRunner:
    """Exit codes are Docker's: 128 and the signal's number for a job that was killed."""

    def __init__(
        self,
        launch: Launch,
        container: Container,
        client: Any,
        *,
        trial_dir: Path,
        gpu_vendor: str | None,
        gpu_ids: list[str],
        host_root: Path,
    ) -> None:
        self._client, self._host_root = client, host_root
        self._outcome: ProcessExit | BenchfleetError | None = None
        self._exited = threading.Event()
        self._reader: threading.Thread | None = None
        self._closed = False
        self._has_terminal = container.tty
        self._first_output_s = math.inf
        remove_containers(client, launch.trial_id)
        with _asking_docker("create the container"):
            host_config = client.create_host_config(
                **host_options(container, launch.workdir, trial_dir),
                **gpu_options(container, gpu_vendor, gpu_ids, host_root),
            )
            if container.tty:  # The client has no argument for this.
                host_config["ConsoleSize"] = [ROWS, COLUMNS]
            created = client.create_container(
                container.image,
                list(launch.command),
                entrypoint=[""] if container.entrypoint == [] else container.entrypoint,
                environment=container_environment(launch, gpu_vendor, gpu_ids),
                working_dir=container.workdir,
                user=container.user,
                tty=container.tty,
                labels={TRIAL_LABEL: launch.trial_id},
                healthcheck={"Test": ["NONE"]},  # An image's own would run while the job is measured.
                use_config_proxy=False,
                host_config=host_config,
            )
            self._id: str = created["Id"]
            self._output = client.attach(self._id, stream=True, demux=True)
        for warning in created.get("Warnings") or ():
            log.warning("Docker: %s", warning)
        self._cpu = CpuCounter(host_root, self._id)

    def start(self, sink: Sink) -> None:
        # Reading first, so that the job's first lines don't wait for Docker's reply.
        self._reader = threading.Thread(target=self._read, args=(sink,), daemon=True)
        self._reader.start()
        asked = Moment.now()
        try:
            with _asking_docker("start the container"):
                self._client.start(self._id)
        except BenchfleetError:
            self.close()
            raise
        threading.Thread(target=self._await_exit, args=(asked, Moment.now()), daemon=True).start()
        threading.Thread(target=self._cpu.follow, args=(self._exited,), daemon=True).start()
        if self._has_terminal:
            # Docker before version 23 ignores ConsoleSize. This fails for a job that has already ended.
            with suppress(BenchfleetError), _asking_docker("size the container's terminal"):
                self._client.resize(self._id, height=ROWS, width=COLUMNS)

    def wait(self, timeout_s: float) -> ProcessExit | None:
        """Raises BenchfleetError if the engine is lost, since the job's end is then unknown."""
        self._exited.wait(timeout_s)
        if isinstance(self._outcome, BenchfleetError):
            raise self._outcome
        return self._outcome

    def owns(self, pid: int) -> bool:
        try:
            return self._id in (self._host_root / f"proc/{pid}/cgroup").read_text()
        except OSError:
            return False

    def stop(self) -> None:
        if self._reader is not None and not self._closed and not self._exited.is_set():
            with _asking_docker("stop the container"):
                self._client.stop(self._id, timeout=int(STOP_GRACE_S))
            self._exited.wait(STOP_GRACE_S)

    def close(self) -> None:
        if self._closed:
            return
        with suppress(BenchfleetError):  # Removing it ends it too.
            self.stop()
        self._closed = True
        if self._reader is not None and self._exited.is_set():
            self._reader.join(_LAST_OUTPUT_S)
        with suppress(OSError):
            self._output.close()
        if self._reader is not None:
            self._reader.join()
        try:
            with _asking_docker("remove the container"):
                _remove(self._client, self._id)
        except BenchfleetError as error:
            log.warning("%s", error)

    def _await_exit(self, asked: Moment, running: Moment) -> None:
        try:
            with _asking_docker("follow the container"):
                self._client.wait(self._id)
                exited = Moment.now()
                state = self._client.inspect_container(self._id)["State"]
            if state["Running"]:
                raise BenchfleetError("Docker stopped following the container; check the log of the engine")
            ended_s = on_monotonic_clock(state["FinishedAt"], asked, exited)
            # Not StartedAt: recent engines stamp it before the runtime's hooks, which with GPUs take seconds.
            started_s = min(running.monotonic_s, self._first_output_s)
            if started_s >= ended_s:  # A very short job can exit before Docker says that it has started.
                started_s = asked.monotonic_s
            code, cpu_s = state["ExitCode"], self._cpu.used_s(started_s, ended_s)
            self._outcome = ProcessExit(code, started_s, ended_s, cpu_s, state["OOMKilled"] and code != 0)
        except BenchfleetError as error:
            self._outcome = error
        finally:
            self._exited.set()

    def _read(self, sink: Sink) -> None:
        for stdout, stderr in self._output:
            self._first_output_s = min(self._first_output_s, time.monotonic())
            sink("stdout" if stdout else "stderr", stdout or stderr)


def image_env(client: Any, image: str) -> dict[str, str]:
    with _asking_docker("inspect the image"):
        variables = client.inspect_image(image)["Config"].get("Env") or []
    return dict(variable.partition("=")[::2] for variable in variables)


def remove_containers(client: Any, trial_id: str) -> int:
    """Ends and removes a trial's containers. Returns how many there were."""
    with _asking_docker("remove the trial's containers"):
        found = client.containers(all=True, filters={"label": f"{TRIAL_LABEL}={trial_id}"})
        for container in found:
            _remove(client, container["Id"])
    return len(found)


def _remove(client: Any, container_id: str) -> None:
    from docker.errors import APIError, NotFound

    with suppress(NotFound):
        try:
            client.remove_container(container_id, force=True, v=True)
        except APIError as error:
            if "already in progress" not in str(error):
                raise
            client.wait(container_id, timeout=60, condition="removed")


@contextmanager
def _asking_docker(step: str) -> Iterator[None]:
    from docker.errors import DockerException

    try:
        yield
    except (DockerException, OSError) as error:
        raise BenchfleetError(f"Docker could not {step}: {explain(error)}") from None
