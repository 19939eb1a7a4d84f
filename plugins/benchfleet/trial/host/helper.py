#!/usr/bin/python3 -I
"""The only code of benchfleet that runs as root.

It is installed as a copy that root owns, and uses only the standard library. Each verb changes one thing,
and no argument is a path that it writes to.
"""

import os
import re
import stat
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
_MOUNTS = Path("mnt/benchfleet")
CPUS = Path("sys/devices/system/cpu")
_UUID = r"GPU-[0-9a-f-]{36}"


def _run(*command: str) -> None:
    subprocess.run(command, check=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


def _cpu_governor(governor: str, cpus: str) -> None:
    for cpu in cpus.split(","):
        (ROOT / CPUS / f"cpu{cpu}/cpufreq/scaling_governor").write_text(governor)


def _cpu_energy_preference(preference: str, cpus: str) -> None:
    for cpu in cpus.split(","):
        (ROOT / CPUS / f"cpu{cpu}/cpufreq/energy_performance_preference").write_text(preference)


def _turbo(on: str) -> None:
    if (inverted := ROOT / CPUS / "intel_pstate/no_turbo").exists():
        inverted.write_text("0" if on == "1" else "1")
    else:
        (ROOT / CPUS / "cpufreq/boost").write_text(on)


def _drop_caches() -> None:
    _run("sync")
    (ROOT / "proc/sys/vm/drop_caches").write_text("3")


def _reset_swap() -> None:
    # One by one, since `swapon -a` would not bring back swap that is missing from fstab.
    for line in (ROOT / "proc/swaps").read_text().splitlines()[1:]:
        name, _, _, used_kib, priority = line.split()
        if int(used_kib):
            device = name.replace("\\040", " ")
            _run("swapoff", device)
            _run("swapon", *([] if int(priority) < 0 else ["--priority", priority]), device)


def _gpu_persistence(uuid: str, on: str) -> None:
    _run("nvidia-smi", f"--id={uuid}", f"--persistence-mode={on}")


def _gpu_power_limit(uuid: str, watts: str) -> None:
    _run("nvidia-smi", f"--id={uuid}", f"--power-limit={watts}")


def _gpu_clocks(uuid: str, memory_and_graphics_mhz: str) -> None:
    _run("nvidia-smi", f"--id={uuid}", f"--applications-clocks={memory_and_graphics_mhz}")


def _gpu_lock_clocks(uuid: str, memory_and_graphics_mhz: str) -> None:
    memory, graphics = memory_and_graphics_mhz.split(",")
    _run("nvidia-smi", f"--id={uuid}", f"--lock-gpu-clocks={graphics},{graphics}")
    with suppress(subprocess.CalledProcessError):  # Not every card can. The trial checks what it ran at.
        _run("nvidia-smi", f"--id={uuid}", f"--lock-memory-clocks={memory},{memory}")


def _gpu_unlock_clocks(uuid: str) -> None:
    _run("nvidia-smi", f"--id={uuid}", "--reset-gpu-clocks")
    with suppress(subprocess.CalledProcessError):
        _run("nvidia-smi", f"--id={uuid}", "--reset-memory-clocks")


def mount_point(device: str) -> Path:
    """Returns the folder where the verb `mount` puts a device."""
    return ROOT / _MOUNTS / device.removeprefix("/dev/").replace("/", "_")


def _mount(device: str) -> None:
    if not stat.S_ISBLK(Path(device).stat().st_mode):
        raise OSError(f"{device} is not a block device")
    mount_point(device).mkdir(parents=True, exist_ok=True)
    _run("mount", "-o", "ro,nosuid,nodev", device, os.fspath(mount_point(device)))


VERBS: dict[str, tuple[Callable[..., None], tuple[str, ...]]] = {
    "cpu_governor": (_cpu_governor, (r"[a-z_-]+", r"\d+(,\d+)*")),
    "cpu_energy_preference": (_cpu_energy_preference, (r"[a-z_]+|\d+", r"\d+(,\d+)*")),
    "turbo": (_turbo, ("[01]",)),
    "drop_caches": (_drop_caches, ()),
    "reset_swap": (_reset_swap, ()),
    "gpu_persistence": (_gpu_persistence, (_UUID, "[01]")),
    "gpu_power_limit": (_gpu_power_limit, (_UUID, r"\d+(\.\d+)?")),
    "gpu_clocks": (_gpu_clocks, (_UUID, r"\d+,\d+")),
    "gpu_lock_clocks": (_gpu_lock_clocks, (_UUID, r"\d+,\d+")),
    "gpu_unlock_clocks": (_gpu_unlock_clocks, (_UUID,)),
    "mount": (_mount, (r"/dev/(?!shm/|fd/|mqueue/)\w[\w:.-]*(/\w[\w:.-]*)*",)),
}


def main(arguments: list[str]) -> int:
    """Runs one verb if its arguments match its patterns, and returns the exit status."""
    action, patterns = VERBS.get(arguments[0] if arguments else "", (None, ()))
    values = arguments[1:]
    if action is None or len(values) != len(patterns) or not all(map(re.fullmatch, patterns, values)):
        print(f"refused: {arguments}; the verbs are {', '.join(VERBS)}", file=sys.stderr)
        return 2
    try:
        action(*values)
    except (OSError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
