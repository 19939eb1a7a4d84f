"""A job in a Docker container."""

from __future__ import annotations

import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Optional

from pydantic import BaseModel, Field, TypeAdapter
from typing_extensions import Self

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.suite.job import Container
from benchfleet.trial.launch.base import STOP_GRACE_S, TRIAL_ID_VARIABLE, Launch, ProcessExit, Runner, Sink
from benchfleet.trial.launch.output import COLUMNS, ROWS, SIZE_VARIABLES

log = logging.getLogger(__name__)
_TRIAL_LABEL = "benchfleet.trial_id"
_FIXES = {
    "could not select device driver": "install the NVIDIA Container Toolkit on the host and restart Docker",
    "nvidia-container-cli": "check the host's driver against the image's CUDA version",
    "/dev/kfd": "load the amdgpu driver on the host",
    "rlimit": "lower or remove container.ulimits, or raise the Docker engine's own limits",
    "bind source path does not exist": (
        "make the folder or correct container.mounts; a worker in a container needs the same path outside it"
    ),
    "executable file not found": "correct the command or the entrypoint, or add the program to the image",
    "unknown runtime": "remove container.runtime, or register that runtime with Docker",
    "invalid runtime": "remove container.runtime, or register that runtime with Docker",
    "unable to find user": "give container.user as a number, or as a user that the image has",
}
_STAMP = TypeAdapter(datetime)  # Before Python 3.11, `fromisoformat` refuses nanoseconds.
_CLOCK_STEP_S = 0.005
_CPU_INTERVAL_S = 0.05
_LARGEST_UNSEEN_SHARE = 0.02
DockerClients = Callable[[Optional[str], Optional[str]], Any]
"""From an engine's URL and a registry's Connection to a `docker.APIClient`."""
_LAST_OUTPUT_S = 2.0


class RegistryLogin(BaseModel):
    """The address, user and password of an image registry, from an Airflow Connection."""

    registry: str = ""
    username: str = ""
    password: str = Field("", repr=False)

    @property
    def user_and_password(self) -> tuple[str, str]:
        """The pair that HTTP's basic authentication takes."""
        return self.username, self.password


def required_login(connection_id: str, login_of: Callable[[str], RegistryLogin | None]) -> RegistryLogin:
    """Returns a Connection's login, or raises an error that says to add one."""
    if (login := login_of(connection_id)) and login.registry and login.username:
        return login
    raise BenchfleetError(
        f"Airflow has no Connection {connection_id!r} with a registry's host and login; add one"
    )


def docker_client(
    base_url: str | None,
    connection_id: str | None = None,
    login_of: Callable[[str], RegistryLogin | None] = lambda _: None,
) -> Any:
    """Returns a `docker.APIClient`, logged in to the Connection's registry if one is named."""
    from docker.api import APIClient
    from docker.constants import DEFAULT_UNIX_SOCKET
    from docker.errors import DockerException

    url = base_url or os.environ.get("DOCKER_HOST") or DEFAULT_UNIX_SOCKET
    login = required_login(connection_id, login_of) if connection_id else None
    try:
        client = APIClient(url, version="auto")
        if login:
            client.login(login.username, login.password, registry=login.registry, reauth=True)
    except (DockerException, OSError) as error:
        also = f", and the login in the Connection {connection_id!r}" if connection_id else ""
        raise BenchfleetError(
            f"Docker at {url} failed: {error} Check that the engine runs and this user may use it{also}"
        ) from None
    return client


@contextmanager
def asking_docker(step: str, fix: str | None = None) -> Iterator[None]:
    """Turns Docker's errors into a message with the step and a fix, by default one for a job's container."""
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, HTTPError, OSError) as error:
        cause = str(getattr(error, "explanation", None) or error)
        known_fixes = (known_fix for sign, known_fix in _FIXES.items() if sign in cause.lower())
        fix = fix or next(known_fixes, "check the container block of the job, and the log of the engine")
        raise BenchfleetError(f"Docker could not {step}: {cause}; {fix}") from None


class ContainerRunner(Runner):
    """A job in a Docker container. Exit codes are Docker's: 128 plus the signal for a job that was killed."""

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
        with asking_docker("create the container"):
            host_config = client.create_host_config(
                **_host_options(container, launch.workdir, trial_dir),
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
                labels={_TRIAL_LABEL: launch.trial_id},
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
            with asking_docker("start the container"):
                self._client.start(self._id)
        except BenchfleetError:
            self.close()
            raise
        threading.Thread(target=self._await_exit, args=(asked, Moment.now()), daemon=True).start()
        threading.Thread(target=self._cpu.follow, args=(self._exited,), daemon=True).start()
        if self._has_terminal:
            # Docker before version 23 ignores ConsoleSize. This fails for a job that has already ended.
            with suppress(BenchfleetError), asking_docker("size the container's terminal"):
                self._client.resize(self._id, height=ROWS, width=COLUMNS)

    def wait(self, timeout_s: float) -> ProcessExit | None:
        """Returns the job's exit, or None. Raises BenchfleetError if the engine is lost meanwhile."""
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
            with asking_docker("stop the container"):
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
            with asking_docker("remove the container"):
                _remove(self._client, self._id)
        except BenchfleetError as error:
            log.warning("%s", error)

    def _await_exit(self, asked: Moment, running: Moment) -> None:
        try:
            with asking_docker("follow the container"):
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
    """Returns the environment variables that an image sets."""
    with asking_docker("inspect the image"):
        variables = client.inspect_image(image)["Config"].get("Env") or []
    return dict(variable.partition("=")[::2] for variable in variables)


def remove_containers(client: Any, trial_id: str) -> int:
    """Ends and removes a trial's containers, and returns how many there were."""
    with asking_docker("remove the trial's containers"):
        containers = client.containers(all=True, filters={"label": f"{_TRIAL_LABEL}={trial_id}"})
        for container in containers:
            _remove(client, container["Id"])
    return len(containers)


def _remove(client: Any, container_id: str) -> None:
    from docker.errors import APIError, NotFound

    with suppress(NotFound):
        try:
            client.remove_container(container_id, force=True, v=True)
        except APIError as error:
            if "already in progress" not in str(error):
                raise
            client.wait(container_id, timeout=60, condition="removed")


class Mount(NamedTuple):
    """A folder of the host, and its path inside a container."""

    source: Path
    target: str
    read_only: bool = False


def mounts_of(container: Container, workdir: Path) -> list[Mount]:
    """Returns a container's `mounts`, with relative sources taken from `workdir`."""
    mounts = []
    for text in container.mounts:
        if not (parts := re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", text)):
            raise BadInput(f"container.mounts: {text!r} is not HOST:/CONTAINER or HOST:/CONTAINER:ro")
        mounts.append(Mount(workdir / parts[1], parts[2], parts[3] == "ro"))
    return mounts


def container_environment(launch: Launch, gpu_vendor: str | None, gpu_ids: list[str]) -> dict[str, str]:
    """Returns a container's whole environment, in which only the job's GPUs are visible."""
    # CUDA images ask for every GPU, and get them where nvidia is the default runtime.
    env = {**launch.env, "NVIDIA_VISIBLE_DEVICES": "void"}
    if gpu_ids:
        env["ROCR_VISIBLE_DEVICES" if gpu_vendor == "amd" else "NVIDIA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
    return {**env, **SIZE_VARIABLES, "PYTHONUNBUFFERED": "1", TRIAL_ID_VARIABLE: launch.trial_id}


def _host_options(container: Container, workdir: Path, trial_dir: Path) -> dict[str, Any]:
    # Unlike `-v`, a bind mount refuses a missing source, so that no job runs on an empty data folder.
    binds = [
        {"Type": "bind", "Source": str(source.absolute()), "Target": target, "ReadOnly": read_only}
        for source, target, read_only in [Mount(trial_dir, str(trial_dir)), *mounts_of(container, workdir)]
    ]
    return {
        "mounts": binds,
        "shm_size": container.shm_size,
        "mem_limit": container.memory,
        "memswap_limit": container.memory,  # Or a job over its limit would swap, and only look slow.
        "ipc_mode": container.ipc,
        "network_mode": container.network,
        "ulimits": [{"Name": name, "Soft": most, "Hard": most} for name, most in container.ulimits.items()],
        "init": container.init,
        "runtime": container.runtime,
        "log_config": {"Type": "none"},  # Docker's own copy would be unmasked and unbounded.
    }


def gpu_options(
    container: Container, gpu_vendor: str | None, gpu_ids: list[str], host_root: Path
) -> Mapping[str, Any]:
    """Returns the options of Docker's host configuration that give a container these GPUs."""
    if gpu_ids and gpu_vendor == "amd":
        files = [*host_root.glob("dev/kfd"), *host_root.glob("dev/dri/renderD*")]
        groups = sorted({str(file.stat().st_gid) for file in files})
        return {"devices": ["/dev/kfd", "/dev/dri"], "group_add": groups}
    if gpu_ids and container.runtime != "nvidia":  # That runtime reads NVIDIA_VISIBLE_DEVICES.
        return {"device_requests": [{"DeviceIDs": gpu_ids, "Capabilities": [["gpu"]]}]}
    return {}


@dataclass(frozen=True)
class Moment:
    """A time on the monotonic clock, with the wall clock's offset from it."""

    monotonic_s: float
    wall_offset_s: float
    """Changes only when the wall clock is stepped."""

    @classmethod
    def now(cls) -> Self:
        """Returns the present moment."""
        readings = [(time.monotonic(), time.time(), time.monotonic()) for _ in range(3)]
        # The quickest, since a thread can lose the processor between two clocks.
        before_s, wall_s, _ = min(readings, key=lambda reading: reading[2] - reading[0])
        return cls(before_s, wall_s - before_s)


def on_monotonic_clock(stamp: str, earliest: Moment, seen: Moment) -> float:
    """Returns Docker's wall-clock stamp as monotonic time if it is plausible, or else when it was seen."""
    stamped_s = _STAMP.validate_python(stamp).timestamp() - seen.wall_offset_s
    stepped = abs(seen.wall_offset_s - earliest.wall_offset_s) > _CLOCK_STEP_S
    plausible = earliest.monotonic_s <= stamped_s <= seen.monotonic_s
    return stamped_s if plausible and not stepped else seen.monotonic_s


class CpuCounter:
    """A container's CPU time. Its cgroup is read again and again, because that goes when it exits."""

    def __init__(self, host_root: Path, container_id: str) -> None:
        self._cgroups, self._container_id = host_root / "sys/fs/cgroup", container_id
        self._last: tuple[float, float] | None = None

    def follow(self, until: threading.Event) -> None:
        """Reads the counter until the event is set or the cgroup has gone."""
        file = self._find()
        with suppress(OSError):
            while file and not until.is_set():
                self._last = (time.monotonic(), _used_s(file))
                until.wait(_CPU_INTERVAL_S)

    def used_s(self, started_s: float, ended_s: float) -> float | None:
        """Returns the CPU time, or None unless the readings cover nearly all of the job."""
        if self._last is None:
            return None
        read_at_s, used_s = self._last
        return used_s if ended_s - read_at_s <= _LARGEST_UNSEEN_SHARE * (ended_s - started_s) else None

    def _find(self) -> Path | None:
        # Not by /proc/PID/cgroup, whose paths are relative to a containerised worker's own cgroup.
        unified = (self._cgroups / "cgroup.controllers").exists()
        top, name = ("", "cpu.stat") if unified else ("cpuacct/", "cpuacct.usage")
        with suppress(OSError):
            for depth in range(1, 6):
                for file in self._cgroups.glob(f"{top}{'*/' * depth}*{self._container_id}*/{name}"):
                    return file
        return None


def _used_s(file: Path) -> float:
    words = file.read_text().split()
    return int(words[words.index("usage_usec") + 1]) / 1e6 if file.name == "cpu.stat" else int(words[0]) / 1e9
