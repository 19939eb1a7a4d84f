"""The host's activity and the job's memory, from /proc."""

from __future__ import annotations

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchfleet.schema.record import MemoryReading

_SECTOR_BYTES = 512
# Their traffic also passes through a real disk or card, or never leaves memory.
_VIRTUAL_DISKS = ("loop", "ram", "zram", "dm-", "md")
_VIRTUAL_INTERFACES = ("lo", "veth", "docker", "br-", "virbr", "bond")
_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.1, 2.0
_MOST_READINGS = 128
_RANK_VARIABLE = re.compile(rb"(?:^|\0)(RANK|OMPI_COMM_WORLD_RANK|PMIX?_RANK|SLURM_PROCID)=(\d+)")
# Walking a process's pages takes milliseconds for each gigabyte, so the same processes are walked again only
# after this many times as long. That is counted in CPU time, which a busy host doesn't stretch.
_REST_RATIO = 500
# Workers start in bursts, and the job's total is unknown until the last has been walked. So new processes are
# walked at once, as long as all walks together have taken no more than this share of a core and this spare.
_WALKS_CPU_SHARE, _WALKS_SPARE_CPU_S = 0.005, 0.1


class Activity(NamedTuple):
    """One reading of the host's CPU, memory, disk and network. Times and traffic are totals since boot."""

    cpu_busy_s: float | None = None
    cpu_iowait_s: float | None = None
    cpu_total_s: float | None = None
    memory_used_bytes: int | None = None
    memory_cached_bytes: int | None = None
    swap_used_bytes: int | None = None
    disk_read_bytes: int | None = None
    disk_written_bytes: int | None = None
    network_received_bytes: int | None = None
    network_sent_bytes: int | None = None


class ActivityReader:
    """Reads the host's activity from /proc under the host's root."""

    def __init__(self, host_root: Path) -> None:
        self._proc = host_root / "proc"
        disks = (disk.name for disk in (host_root / "sys/block").glob("*"))
        self._disks = {disk for disk in disks if not disk.startswith(_VIRTUAL_DISKS)}
        self._ticks_per_s = os.sysconf("SC_CLK_TCK")

    def read(self) -> Activity:
        """Returns the activity now."""
        return Activity(*self._cpu(), *self._memory(), *self._disk(), *self._network())

    def _cpu(self) -> tuple[float | None, float | None, float | None]:
        lines = read_lines(self._proc / "stat")
        ticks = [int(field) for field in lines[0].split()[1:9]] if lines else []
        if len(ticks) < 5:
            return None, None, None
        idle, iowait = ticks[3:5]
        total, per_s = sum(ticks), self._ticks_per_s
        return (total - idle - iowait) / per_s, iowait / per_s, total / per_s

    def _memory(self) -> tuple[int | None, int | None, int | None]:
        sizes = memory_sizes(self._proc)

        def used(total: str, free: str) -> int | None:
            return sizes[total] - sizes[free] if total in sizes and free in sizes else None

        return used("MemTotal", "MemAvailable"), sizes.get("Cached"), used("SwapTotal", "SwapFree")

    def _disk(self) -> tuple[int | None, int | None]:
        rows = [row for row in map(str.split, read_lines(self._proc / "diskstats")) if row[2] in self._disks]
        return _total(rows, 5, _SECTOR_BYTES), _total(rows, 9, _SECTOR_BYTES)

    def _network(self) -> tuple[int | None, int | None]:
        rows = [line.replace(":", " ").split() for line in read_lines(self._proc / "net/dev")[2:]]
        rows = [row for row in rows if not row[0].startswith(_VIRTUAL_INTERFACES)]
        return _total(rows, 1), _total(rows, 9)


def memory_sizes(proc: Path) -> dict[str, int]:
    """Returns the sizes in /proc/meminfo, in bytes."""
    lines = read_lines(proc / "meminfo")
    rows = (line.split() for line in lines if line.startswith(("Mem", "Swap", "Cached")))
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


class JobMemory:
    """Follows the host memory that a job's processes hold, counting each shared page once.

    Only a walk of the pages shows what forked workers share. Between walks, the processes' own totals are
    read, less what the last walk found shared. It has its own thread because a walk would make the GPU's
    readings late.
    """

    def __init__(self, is_jobs: Callable[[int], bool]) -> None:
        self.rank_count = 0
        """The most different ranks that a launcher had given the job's processes at one time."""
        self._is_jobs = is_jobs
        self._is_job_by_pid = dict.fromkeys(_pids(), False)
        self._readings: list[tuple[float, int, int | None]] = []
        self._spacing_s, self._peak_bytes, self._is_unreadable = 0.0, 0, False
        self._walked: set[int] = set()
        self._began_s = time.monotonic()
        self._rested_s = self._walks_cpu_s = 0.0
        self._shared_bytes: tuple[int, int | None] = (0, 0)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="memory", daemon=True)

    def start(self) -> None:
        """Starts reading in the background."""
        self._thread.start()

    def stop(self) -> None:
        """Stops reading, and waits for the last reading."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def readings(self, started_s: float) -> list[MemoryReading]:
        """Returns the readings, or none if a process couldn't be read: the rest would be too little."""
        kept = [] if self._is_unreadable else self._readings
        return [MemoryReading(round(at_s - started_s, 3), *sizes) for at_s, *sizes in kept]  # type: ignore[arg-type]

    def _run(self) -> None:
        interval_s = _SHORTEST_INTERVAL_S
        while not self._stopping.wait(interval_s):
            try:
                self._read()
            except (OSError, LookupError, ValueError):
                self._is_unreadable = True
                return
            elapsed_s = time.monotonic() - self._began_s
            interval_s = min(max(elapsed_s / 20, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)

    def _read(self) -> None:
        seen = self._is_job_by_pid
        self._is_job_by_pid = {pid: seen[pid] if pid in seen else self._is_jobs(pid) for pid in _pids()}
        by_pid = _totals_by_pid(pid for pid, is_job in self._is_job_by_pid.items() if is_job)
        if len(by_pid) > 1 and self._is_walk_due(set(by_pid)):
            self._walk(set(by_pid))
            # A process that ended meanwhile has left its pages to the others, and must not count too.
            by_pid = _totals_by_pid(by_pid)
        if not by_pid:
            return
        if len(by_pid) > max(self.rank_count, 1):
            self.rank_count = max(self.rank_count, _count_ranks(by_pid))
        totals: Counter[str] = sum(by_pid.values(), Counter())
        # The kernel's own mark catches a process's peak between two readings.
        self._peak_bytes = max(self._peak_bytes, *(sizes["VmHWM"] for sizes in by_pid.values()))
        allocated_bytes = None
        if shared := self._shared(set(by_pid)):
            self._peak_bytes = max(self._peak_bytes, totals["VmRSS"] - shared[0])
            allocated_bytes = None if shared[1] is None else totals["RssAnon"] - shared[1] or None
        self._keep((time.monotonic(), self._peak_bytes, allocated_bytes))

    def _shared(self, pids: set[int]) -> tuple[int, int | None] | None:
        """Returns by how much the totals overstate what is resident and what is allocated, if known."""
        if len(pids) == 1:
            return 0, 0
        return self._shared_bytes if pids == self._walked else None

    def _is_walk_due(self, pids: set[int]) -> bool:
        now_s = time.monotonic()
        if pids == self._walked:
            return now_s >= self._rested_s
        return self._walks_cpu_s <= _WALKS_SPARE_CPU_S + _WALKS_CPU_SHARE * (now_s - self._began_s)

    def _walk(self, pids: set[int]) -> None:
        """Finds how much these processes share."""
        began_cpu_s = time.thread_time()
        shares = [_sizes(pid, "smaps_rollup") for pid in pids]
        cpu_s = time.thread_time() - began_cpu_s
        self._walks_cpu_s += cpu_s
        self._rested_s = time.monotonic() + _REST_RATIO * cpu_s
        self._walked = pids if all(shares) else set()
        walked: Counter[str] = sum(shares, Counter())
        anonymous_bytes = walked["Pss_Anon"]  # Older kernels don't divide it so.
        # Both sides of each difference are the walk's, since the job may grow between two readings.
        self._shared_bytes = (
            walked["Rss"] - walked["Pss"],
            walked["Anonymous"] - anonymous_bytes if anonymous_bytes else None,
        )

    def _keep(self, reading: tuple[float, int, int | None]) -> None:
        """Keeps the latest, and earlier ones ever further apart."""
        readings = self._readings
        if len(readings) > 1 and readings[-1][0] - readings[-2][0] < self._spacing_s:
            readings.pop()
        readings.append(reading)
        if len(readings) > _MOST_READINGS:
            readings[:] = readings[::2]
            self._spacing_s = (readings[-1][0] - readings[0][0]) / len(readings)


def read_lines(path: Path) -> list[str]:
    """Returns a file's lines, or none if it can't be read: what is missing is not measured."""
    try:
        with path.open("rb", buffering=0) as file:  # Text mode costs more, and this runs every second.
            return file.read().decode().strip().splitlines()
    except OSError:
        return []


def _total(rows: list[list[str]], column: int, unit: int = 1) -> int | None:
    return sum(int(row[column]) for row in rows) * unit if rows else None


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208 (Paths cost far more.)


def _count_ranks(pids: Iterable[int]) -> int:
    """Returns how many values these processes have in the variable of ranks that has the most."""
    settings = set()
    for pid in pids:
        with suppress(OSError):
            settings.update(_RANK_VARIABLE.findall(Path(f"/proc/{pid}/environ").read_bytes()))
    return max(Counter(name for name, _ in settings).values(), default=0)


def _totals_by_pid(pids: Iterable[int]) -> dict[int, Counter[str]]:
    """Returns the kernel's own totals for those of these processes that haven't ended."""
    return {pid: sizes for pid in pids if (sizes := _sizes(pid, "status"))}


def _sizes(pid: int, name: str) -> Counter[str]:
    """Returns a file's sizes in bytes. It has none once its process is exiting."""
    path = Path(f"/proc/{pid}/{name}")
    with suppress(ProcessLookupError):
        try:
            rows = (line.split() for line in path.read_bytes().splitlines() if line.endswith(b" kB"))
        except FileNotFoundError:
            if path.parent.exists():
                raise
            return Counter()
        return Counter({row[0].decode().rstrip(":"): int(row[1]) * 1024 for row in rows})
    return Counter()
