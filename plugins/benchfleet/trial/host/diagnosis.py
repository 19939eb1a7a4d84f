"""What this host is, what it can measure and tune, and how to close each gap."""

from __future__ import annotations

import os
import platform
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from benchfleet.errors import BenchfleetError
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.host.limits import Limits, host_limits
from benchfleet.trial.host.tuning import HELPER, Tuner, helper_is_permitted, install_commands
from benchfleet.trial.launch.apptainer import find_program, variable_prefix
from benchfleet.trial.sensors.activity import ActivityReader, read_lines
from benchfleet.trial.sensors.gpu import MIB, Gpu, GpuLost, GpuSetting, GpuSystem
from benchfleet.trial.sensors.rapl import DOMAINS, READ_PERMISSION_REMEDY, Rapl


def host_record(host_root: Path, limits: Limits) -> dict[str, Any]:
    """Returns the columns of `results` for this machine, and for what a job's limits leave it of that."""
    fields = [line.partition(":") for line in read_lines(host_root / "proc/cpuinfo")]
    return {
        "hostname": socket.gethostname(),
        "cpu_name": next((value.strip() for key, _, value in fields if key.strip() == "model name"), None),
        **limits.columns(host_limits(host_root)),
        "kernel": platform.release(),
        "python_version": platform.python_version(),
    }


@dataclass(frozen=True)
class Check:
    """One line of `benchfleet doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str | None = None
    """None where all is well, or where the hardware simply lacks it."""
    is_optional: bool = False
    """Nothing is broken without it: the host lacks it, or nobody has allowed it."""


def diagnose(settings: Settings, entry: Host, system: GpuSystem, tuner: Tuner) -> list[Check]:
    """Returns the checks of this machine's sensors, tools and settings. It changes nothing."""
    helper = _check_helper()
    return [
        *_check_gpus(system),
        *_check_rapl(settings.host_root),
        _check_activity(settings.host_root),
        _check_apptainer(),
        helper,
        *_check_settings(tuner, entry, helper, system.vendor if system.gpus else None),
        _check_journal(tuner),
    ]


def _optional_gap(name: str, detail: str, fix: str | None = None) -> Check:
    return Check(name, False, detail, fix, is_optional=True)


def _check_gpus(system: GpuSystem) -> Iterator[Check]:
    smi = "amd-smi list" if system.vendor == "amd" else "nvidia-smi"
    if system.problem:
        yield Check("GPUs", False, system.problem, f"Repair the driver until `{smi}` lists the cards.")
    elif not system.gpus and not system.lost_indexes:
        yield _optional_gap("GPUs", "This host has no GPU, so GPU figures will be NULL.")
    lost = list(system.lost_indexes)
    for gpu in system.gpus:
        try:
            yield _check_gpu(gpu, system.driver_version, smi)
        except GpuLost:
            lost.append(gpu.info.index)
    for index in sorted(lost):
        reset = "amd-smi reset --gpureset --gpu" if system.vendor == "amd" else "nvidia-smi --gpu-reset -i"
        yield Check(f"GPU {index}", False, "It doesn't answer.", f"sudo {reset} {index}")


def _check_gpu(gpu: Gpu, driver: str | None, smi: str) -> Check:
    info, health = gpu.info, gpu.health()
    readings = {
        "energy counter": gpu.energy_j(),
        "power": gpu.power_w(),
        "temperature": health.temp_c,
        "utilisation": health.util_pct,
        "throttling": gpu.totals().throttled_s if health.clock_events is None else health.clock_events,
        "processes": health.pids,
    }
    missing = [name for name, reading in readings.items() if reading is None]
    present = [name for name in readings if name not in missing]
    name = f"GPU {info.index}"
    detail = (
        f"{info.name or info.uuid}, driver {driver or 'unknown'}. Reads {', '.join(present) or 'nothing'}"
    )
    detail += f"; not {', '.join(missing)}." if missing else "."
    if info.mig_uuids:
        fix = f"sudo nvidia-smi -i {info.index} -mig 0"
        return Check(name, False, f"{detail} It is split into MIG slices, so trials are suspect.", fix)
    if health.pids:
        users = ", ".join(map(str, sorted(health.pids)))
        return Check(name, False, f"{detail} Process {users} is using it.", f"See whose it is with `{smi}`.")
    if health.unlisted_bytes:
        held = f"A process that the driver doesn't list holds {health.unlisted_bytes / MIB:,.0f} MiB of it."
        return Check(name, False, f"{detail} {held}", f"See whose it is with `{smi}`, outside any container.")
    if info.metered_by:
        return Check(name, True, f"{detail} Its energy is counted by {info.metered_by}, on the same board.")
    return Check(name, not missing, detail, is_optional=True)


def _check_rapl(host_root: Path) -> Iterator[Check]:
    rapl = Rapl(host_root)
    rapl.poll()
    for domain in DOMAINS:
        name, problem = f"{domain.upper()} energy", rapl.problem(domain)
        if problem and READ_PERMISSION_REMEDY in problem:
            yield _optional_gap(name, "Reading RAPL is denied.", READ_PERMISSION_REMEDY)
        else:
            yield _optional_gap(name, problem) if problem else Check(name, True, "Read from RAPL.")


def _check_activity(host_root: Path) -> Check:
    fields = ActivityReader(host_root).read()._asdict()
    missing = dict.fromkeys(name.split("_")[0] for name, value in fields.items() if value is None)
    if not missing:
        return Check("Host activity", True, "Reads CPU, memory, swap, disk and network.")
    fix = "Set BENCHFLEET_HOST_ROOT to the folder that holds the host's proc/ and sys/."
    return Check("Host activity", False, f"Nothing on {', '.join(missing)} under {host_root}.", fix)


def _check_apptainer() -> Check:
    try:
        program = find_program(os.environ)
    except BenchfleetError:
        return _optional_gap(
            "Apptainer", "It is not on the PATH. Only jobs with `engine: apptainer` need it."
        )
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        detail = f"{program}. Unless it is setuid, it can't mount an image: this user may not open /dev/fuse."
        fix = f"Ask for access to /dev/fuse, or set {variable_prefix(program)}_UNSQUASH=1."
        return Check("Apptainer", False, detail, fix)
    return Check("Apptainer", True, f"{program}.")


def _check_helper() -> Check:
    if helper_is_permitted():
        return Check("Privileged helper", True, f"sudo runs {HELPER} without a password.")
    detail = f"sudo doesn't run {HELPER} without a password, so nothing can be tuned."
    return _optional_gap("Privileged helper", detail, install_commands())


def _check_settings(tuner: Tuner, entry: Host, helper: Check, vendor: str | None) -> Iterator[Check]:
    readable = ("cpu_governor", "turbo", *(get_args(GpuSetting) if vendor else ()))
    for name in (*readable, "drop_caches", "reset_swap"):
        values = sorted(set(tuner.read(name).values())) if name in readable else []
        now = f"Now {' and '.join(values)}. " if values else ""
        if name == "gpu_clocks" and not values and vendor == "nvidia":
            now = "The driver has no application clocks, so they would be locked. "
        if name in readable and not now:
            yield _optional_gap(name, "This host doesn't have that setting.")
        elif name not in entry.allow:
            fix = f"Add {name} to the host's `allow` in fleet.yaml."
            yield _optional_gap(name, f"{now}The host's fleet entry doesn't allow it.", fix)
        elif not helper.ok:
            yield Check(name, False, f"{now}It needs the privileged helper.", helper.fix)
        else:
            yield Check(name, True, f"{now}Allowed.")


def _check_journal(tuner: Tuner) -> Check:
    if names := list(tuner.journal()):
        detail = f"Set by a trial that is running or was killed: {', '.join(names)}."
        return Check("Settings to put back", False, detail, "benchfleet restore")
    return Check("Settings to put back", True, "None.")
