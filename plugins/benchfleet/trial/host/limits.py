"""The CPUs and memory that a job may use, which a scheduler or a container can make less than its host's."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchfleet.suite.placeholders import fill
from benchfleet.trial.sensors.activity import memory_sizes, read_lines
from benchfleet.trial.spec import TrialSpec

# A job that lacks only the few cores or gigabytes that a node keeps for itself has the whole node.
_MOST_OF_A_HOST = 0.75
# Start-up is part of the mean, and seldom fills several CPUs.
_SATURATED_CPU_SHARE = 0.8
_THROTTLED_TIME_SHARE = 0.1
_FULL_MEMORY_SHARE = 0.9


@dataclass(frozen=True)
class Limits:
    """One reading of what a process and its children may use. Infinity is no limit."""

    cpus: float = math.inf
    memory_bytes: float = math.inf
    throttled_s: float = 0
    """For how long the CPU quota has held them back so far, summed over CPUs."""

    def columns(self, host: Limits) -> dict[str, int | None]:
        """Returns the `cpu_count` and `memory_bytes` of a job with these limits on this host."""
        return {
            "cpu_count": math.ceil(min(self.cpus, host.cpus)) or None,
            "memory_bytes": int(min(self.memory_bytes, host.memory_bytes)) or None,
        }


@dataclass(frozen=True)
class Usage:
    """What a job used of its limits."""

    duration_s: float
    cpu_s: float | None
    throttled_s: float
    memory_peak_bytes: int
    has_gpus: bool


def host_limits(host_root: Path) -> Limits:
    """Returns all the CPUs and memory that a host has, with 0 for what can't be read."""
    keys = (line.partition(":")[0].strip() for line in read_lines(host_root / "proc/cpuinfo"))
    return Limits(list(keys).count("processor"), memory_sizes(host_root / "proc").get("MemTotal", 0))


def job_limits(trial: TrialSpec) -> Limits:
    """Returns the limits of a trial's job. It inherits this process's, unless Docker's engine starts it."""
    container = trial.case.job.container
    if not container or container.engine != "docker" or trial.pod_image_id:
        return process_limits(Path("/"), len(os.sched_getaffinity(0)))
    from docker.errors import DockerException
    from docker.utils import parse_bytes

    try:
        return Limits(memory_bytes=parse_bytes(fill(container.memory or "0", trial.case.values)) or math.inf)
    except (DockerException, KeyError):  # Creating the container says what is wrong with it.
        return Limits()


def process_limits(root: Path, affinity_cpus: int) -> Limits:
    """Returns the tightest of an affinity and the limits of this process's cgroups, of version 1 or 2."""
    cpus, memory_bytes, throttled_s = float(affinity_cpus), math.inf, 0.0
    for cgroup in _cgroups(root):
        quota_us = _words(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_us) == 2 and quota_us[0].isdecimal():
            cpus = min(cpus, int(quota_us[0]) / int(quota_us[1]))
            words = _words(cgroup, "cpu.stat")
            stat = dict(zip(words[::2], map(float, words[1::2])))
            # Each level counts only what its own quota has held back.
            throttled_s += stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
        sizes = _words(cgroup, "memory.max", "memory.high", "memory.limit_in_bytes")
        memory_bytes = min([memory_bytes, *(int(size) for size in sizes if size.isdecimal())])
    return Limits(cpus, memory_bytes, throttled_s)


def starvation(limits: Limits, usage: Usage, host: Limits) -> Iterator[str]:
    """Yields the evidence that a job's limits, and not its host, set its speed.

    A job without GPUs that fills its CPUs is measuring those CPUs, so only throttling counts against it.
    """
    if limits.cpus <= _MOST_OF_A_HOST * host.cpus:
        given = f"The job had {limits.cpus:.3g} of the host's {host.cpus:g} CPUs"
        busy_share = (usage.cpu_s or 0) / (limits.cpus * usage.duration_s)
        if usage.throttled_s >= _THROTTLED_TIME_SHARE * usage.duration_s:
            yield f"{given}, and its threads waited {usage.throttled_s:.1f} s in all for that quota."
        elif usage.has_gpus and busy_share >= _SATURATED_CPU_SHARE:
            yield f"{given}, and kept them {min(busy_share, 1):.0%} busy, so its GPUs may have waited."
    is_limited = limits.memory_bytes <= _MOST_OF_A_HOST * host.memory_bytes
    if is_limited and usage.memory_peak_bytes >= _FULL_MEMORY_SHARE * limits.memory_bytes:
        held = f"{usage.memory_peak_bytes / 2**20:,.0f} of its {limits.memory_bytes / 2**20:,.0f} MiB"
        yield f"The job held {held} of memory, which left next to none for caching files."


def _cgroups(root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of all above them.

    In a container, the top of the mount is its own cgroup, whatever path /proc gives.
    """
    for line in read_lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if {"", "cpu", "memory"} & set(controllers.split(",")):
            path = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (path, *path.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for line in read_lines(folder / name) for word in line.split()]
