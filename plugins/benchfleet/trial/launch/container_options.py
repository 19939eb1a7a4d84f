"""A job's container in Docker's terms, and Docker's refusals in the user's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchfleet.errors import BadInput
from benchfleet.suite.job import Container
from benchfleet.trial.launch.base import TRIAL_ID_VARIABLE, Launch
from benchfleet.trial.launch.terminal import SIZE_VARIABLES

TRIAL_LABEL = "benchfleet.trial_id"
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


class Mount(NamedTuple):
    source: Path
    target: str
    read_only: bool = False


def mounts_of(container: Container, workdir: Path) -> list[Mount]:
    return [_mount(text, workdir) for text in container.mounts]


def explain(error: Exception) -> str:
    cause = str(getattr(error, "explanation", None) or error)
    fixes = (fix for sign, fix in _FIXES.items() if sign in cause.lower())
    return f"{cause}; {next(fixes, 'check the container block of the job, and the log of the engine')}"


def container_environment(launch: Launch, gpu_vendor: str | None, gpu_ids: list[str]) -> dict[str, str]:
    # CUDA images ask for every GPU, and get them where nvidia is the default runtime.
    visible = {"NVIDIA_VISIBLE_DEVICES": "void"}
    if gpu_ids:
        visible["ROCR_VISIBLE_DEVICES" if gpu_vendor == "amd" else "NVIDIA_VISIBLE_DEVICES"] = ",".join(
            gpu_ids
        )
    return {
        **launch.env,
        **visible,
        **SIZE_VARIABLES,
        "PYTHONUNBUFFERED": "1",
        TRIAL_ID_VARIABLE: launch.trial_id,
    }


def host_options(container: Container, workdir: Path, trial_dir: Path) -> dict[str, Any]:
    return {
        "mounts": list(map(_bind, [Mount(trial_dir, str(trial_dir)), *mounts_of(container, workdir)])),
        "shm_size": container.shm_size,
        "mem_limit": container.memory,
        "memswap_limit": container.memory,  # Or a job over its limit would swap, and only look slow.
        "ipc_mode": container.ipc,
        "network_mode": container.network,
        "ulimits": [
            {"Name": name, "Soft": limit, "Hard": limit} for name, limit in container.ulimits.items()
        ],
        "init": container.init,
        "runtime": container.runtime,
        "log_config": {"Type": "none"},  # Docker's own copy would be unmasked and unbounded.
    }


def gpu_options(
    container: Container, gpu_vendor: str | None, gpu_ids: list[str], host_root: Path
) -> Mapping[str, Any]:
    if gpu_ids and gpu_vendor == "amd":
        files = [*host_root.glob("dev/kfd"), *host_root.glob("dev/dri/renderD*")]
        groups = sorted({str(file.stat().st_gid) for file in files})
        return {"devices": ["/dev/kfd", "/dev/dri"], "group_add": groups}
    if gpu_ids and container.runtime != "nvidia":  # That runtime reads NVIDIA_VISIBLE_DEVICES.
        return {"device_requests": [{"DeviceIDs": gpu_ids, "Capabilities": [["gpu"]]}]}
    return {}


def _mount(text: str, workdir: Path) -> Mount:
    if mount := re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", text):
        return Mount(workdir / mount[1], mount[2], mount[3] == "ro")
    raise BadInput(f"container.mounts: {text!r} is not HOST:/CONTAINER or HOST:/CONTAINER:ro")


def _bind(mount: Mount) -> dict[str, Any]:
    # Unlike `-v`, this refuses a missing source, so that no job runs on an empty data folder.
    source = str(mount.source.absolute())
    return {"Type": "bind", "Source": source, "Target": mount.target, "ReadOnly": mount.read_only}
