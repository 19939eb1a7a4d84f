"""A temporary `sys/` and `proc/`, laid out as Linux does."""

from pathlib import Path

CPUS = "sys/devices/system/cpu"
POWERCAP = "sys/class/powercap"
ONE_PACKAGE = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "dram"}


def host_tree(
    root: Path,
    governors=("powersave", "powersave"),
    turbo=True,
    rapl=None,
    rapl_range_j=262_143,
    memory_available_mib=8192,
    swap_used_mib=0,
) -> Path:
    """`rapl` names the zones by their folders, as ONE_PACKAGE does. With `turbo=None` there is no switch."""
    for cpu, governor in enumerate(governors):
        write(root / CPUS / f"cpu{cpu}/cpufreq/scaling_governor", governor)
    if turbo is not None:
        write(root / CPUS / "intel_pstate/no_turbo", int(not turbo))
    for zone, name in (rapl or {}).items():
        write(root / POWERCAP / zone / "name", name)
        write(root / POWERCAP / zone / "max_energy_range_uj", round(rapl_range_j * 1e6))
        set_rapl_j(root, zone, 0)
    sizes_mib = {"MemTotal": 16384, "MemAvailable": memory_available_mib, "Cached": 1024}
    sizes_mib |= {"SwapTotal": 16384, "SwapFree": 16384 - swap_used_mib}
    write(root / "proc/meminfo", "\n".join(f"{name}: {mib * 1024} kB" for name, mib in sizes_mib.items()))
    swap = f"/fake-swap file {16384 * 1024} {swap_used_mib * 1024} -2"
    write(root / "proc/swaps", f"Filename Type Size Used Priority\n{swap}")
    write(root / "proc/sys/vm/drop_caches", 0)
    cpus = (f"processor\t: {cpu}\nmodel name\t: Test CPU\n" for cpu in range(len(governors)))
    write(root / "proc/cpuinfo", "\n".join(cpus))
    set_cpu_ticks(root, busy=1000, idle=1000)
    return root


def governors_of(root: Path) -> list[str]:
    files = (root / CPUS).glob("cpu[0-9]*/cpufreq/scaling_governor")
    return [file.read_text().strip() for file in sorted(files, key=lambda file: int(file.parts[-3][3:]))]


def set_rapl_j(root: Path, zone: str, energy_j: float) -> None:
    write(root / POWERCAP / zone / "energy_uj", round(energy_j * 1e6))


def set_cpu_ticks(root: Path, busy: int, idle: int) -> None:
    write(root / "proc/stat", f"cpu  {busy} 0 0 {idle} 0 0 0 0 0 0")


def write(path: Path, value) -> None:
    """Whole or not at all, as the kernel's files are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(f".{path.name}")).write_text(f"{value}\n")
    partial.replace(path)
