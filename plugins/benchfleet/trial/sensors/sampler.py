"""Reading the sensors around and during a job."""

from __future__ import annotations

import csv
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from benchfleet.clock import Clock
from benchfleet.schema.raw_format import GPU_SAMPLES, HOST_SAMPLES
from benchfleet.schema.record import GpuRecord, IdleReading, ProcessOwner
from benchfleet.suite.job import Sampling
from benchfleet.trial.sensors.activity import Activity, ActivityReader
from benchfleet.trial.sensors.counter_schedule import CounterSchedule
from benchfleet.trial.sensors.gpu import (
    HARDWARE_SLOWDOWN,
    MIB,
    POWER_CAP,
    THERMAL_OR_POWER_BRAKE,
    Gpu,
    GpuLost,
    GpuSetting,
    Health,
    Link,
    Totals,
)
from benchfleet.trial.sensors.rapl import Rapl

# MERGED spool:
# Timelines as text, written row by row while the job runs.
#
# A Parquet file is unreadable until its footer is written, and pyarrow alone outweighs the whole host side.


class Spool:
    """Rows of numbers, the first of which is the time. None is what wasn't read."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._file = path.with_suffix(".csv").open("w", newline="")
        self._writer = csv.writer(self._file, lineterminator="\n")
        self._writer.writerow(columns)
        self._width = len(columns)

    def add(self, *values: float | None) -> None:
        self._writer.writerow(values + (None,) * (self._width - len(values)))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # A full disk has been reported already; keep what it took.
            self._file.close()


class SpooledRows:
    """Reads a trial's spools as `figures.totals.Rows`."""

    def __init__(self, folder: Path, origin_s: float) -> None:
        self._folder, self._origin_s = folder, origin_s

    def __call__(self, name: str, column: str, gpu_index: int | None = None) -> Iterator[tuple[Any, Any]]:
        path = (self._folder / name).with_suffix(".csv")
        if not path.is_file():
            return
        with path.open() as file:
            header = file.readline()
            if not header.endswith("\n"):
                return
            place, card = header[:-1].split(",").index(column), str(gpu_index)
            for line in file:
                cells = line[:-1].split(",", place + 1)
                is_whole = line.endswith("\n")  # A full disk tears the last row.
                if is_whole and cells[place] and (gpu_index is None or cells[1] == card):
                    yield float(cells[0]) - self._origin_s, float(cells[place])


# MERGED gpu_watch:
# What the sampler remembers of one GPU while a job runs. Its size doesn't grow with the job.

_MOST_PIDS = 1000
# Utilisation and memory lag behind the list of processes, so one odd reading proves nothing.
_DOUBT_LASTS_S = 0.8
# An idle card slows its link to save power, and utilisation lags. So a slow link takes several readings.
_FEWEST_LINK_READINGS, _MOST_LINK_READINGS = 3, 10
_SETTINGS: tuple[GpuSetting, ...] = ("gpu_power_limit", "gpu_clocks")


@dataclass
class _Mean:
    total: float = 0
    count: int = 0
    highest: float | None = None

    def add(self, value: float | None) -> None:
        if value is not None:
            self.total, self.count = self.total + value, self.count + 1
            self.highest = value if self.highest is None else max(self.highest, value)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class GpuWatch:
    gpu: Gpu
    start_health: Health = field(default_factory=Health)
    start_totals: Totals = field(default_factory=Totals)
    end_totals: Totals = field(default_factory=Totals)
    lost: str | None = None
    temp_c: _Mean = field(default_factory=_Mean)
    util_pct: _Mean = field(default_factory=_Mean)
    clock_mhz: _Mean = field(default_factory=_Mean)
    memory_clock_mhz: _Mean = field(default_factory=_Mean)
    memory_bytes: _Mean = field(default_factory=_Mean)
    owners: dict[int, ProcessOwner] = field(default_factory=dict)
    lists_processes: bool = False
    unaccounted: str | None = None
    _doubted_since_s: float | None = None
    _start_settings: dict[str, str] = field(default_factory=dict)
    _end_settings: dict[str, str] = field(default_factory=dict)
    _seen_throttled_s: float | None = None
    _seen_capped_s: float | None = None
    _last: tuple[float, Health] | None = None
    _links: list[Link | None] = field(default_factory=list)

    def begin(self, at_s: float) -> None:
        self.start_health = self.gpu.health()
        self.start_totals = self.end_totals = self.gpu.totals()
        self.owners = dict.fromkeys(self.start_health.pids or (), "stranger")
        self._last = (at_s, self.start_health)
        self._start_settings = self._end_settings = self._settings()

    def end(self) -> None:
        with suppress(GpuLost):
            self.end_totals, self._end_settings = self.gpu.totals(), self._settings()

    def add(self, at_s: float, health: Health, owner_of: Callable[[int], ProcessOwner]) -> None:
        for mean in ("temp_c", "util_pct", "clock_mhz", "memory_clock_mhz", "memory_bytes"):
            getattr(self, mean).add(getattr(health, mean))
        self.lists_processes |= health.pids is not None
        for pid in health.pids or ():
            if pid not in self.owners and len(self.owners) < _MOST_PIDS:
                self.owners[pid] = owner_of(pid)
        self._account(at_s, health)
        best_link = self.gpu.info.best_link
        if (
            health.is_busy
            and best_link not in (None, *self._links)
            and len(self._links) < _MOST_LINK_READINGS
        ):
            self._links.append(self.gpu.link())
        if health.clock_events is not None and self._last is not None:
            before_s, before = self._last
            # One reading of a hardware slowdown can be a mere change of clocks.
            lasting = health.clock_events & (before.clock_events or 0) & HARDWARE_SLOWDOWN
            throttled = bool(lasting or health.clock_events & THERMAL_OR_POWER_BRAKE)
            capped = bool(health.clock_events & POWER_CAP)
            self._seen_throttled_s = (self._seen_throttled_s or 0) + throttled * (at_s - before_s)
            self._seen_capped_s = (self._seen_capped_s or 0) + capped * (at_s - before_s)
        self._last = (at_s, health)

    def _account(self, at_s: float, health: Health) -> None:
        doubt = None
        if health.unlisted_bytes:
            doubt = f"had {health.unlisted_bytes / MIB:,.0f} MiB in use that no listed process held."
        elif health.is_busy and not health.pids:
            doubt = f"was {health.util_pct:.0f}% busy, and listed no process."
        earlier_pids = self._last[1].pids if self._last else None
        has_process_left = any(pid not in (health.pids or ()) for pid in earlier_pids or ())
        if doubt is None or has_process_left:  # Its memory can take a while to be freed.
            self._doubted_since_s = None
        elif self._doubted_since_s is None:
            self._doubted_since_s = at_s
        elif at_s - self._doubted_since_s >= _DOUBT_LASTS_S:
            self.unaccounted = self.unaccounted or doubt

    def _settings(self) -> dict[str, str]:
        return {name: value for name in _SETTINGS if (value := self.gpu.setting(name))}

    def record(self, idle: IdleReading | None, baseline: IdleReading | None) -> GpuRecord:
        info, totals = self.gpu.info, self.end_totals
        return GpuRecord(
            uuid=info.uuid,
            index=info.index,
            name=info.name,
            has_mig_slices=bool(info.mig_uuids),
            gpus_on_meter=info.gpus_on_meter,
            metered_by=info.metered_by,
            start_settings=self._start_settings,
            end_settings=self._end_settings,
            counter_tick_s=info.counter_tick_s,
            idle=idle,
            baseline=baseline,
            start_temp_c=self.start_health.temp_c,
            temp_max_c=self.temp_c.highest,
            util_mean_pct=self.util_pct.value,
            util_max_pct=self.util_pct.highest,
            clock_mean_mhz=self.clock_mhz.value,
            clock_max_mhz=self.clock_mhz.highest,
            memory_clock_max_mhz=self.memory_clock_mhz.highest,
            memory_max_bytes=self.memory_bytes.highest,
            throttled_s=self.throttled_s,
            power_capped_s=self.power_capped_s,
            uncorrected_ecc_errors=self.growth("uncorrected_ecc_errors"),
            corrected_ecc_errors=self.growth("corrected_ecc_errors"),
            xids=list(totals.xids[len(self.start_totals.xids) :]),
            reports_xids=totals.reports_xids and not self.lost,
            remapped_rows=totals.remapped_rows,
            remap_pending=totals.remap_pending,
            remap_failed=totals.remap_failed,
            link_under_load=self.link_under_load,
            best_link=info.best_link,
            lost=self.lost,
            began_unused=not self.start_health.is_in_use,
            lists_processes=self.lists_processes,
            unaccounted=self.unaccounted,
            pids={owner: self.pids(owner) for owner in get_args(ProcessOwner)},
        )

    def pids(self, owner: ProcessOwner) -> list[int]:
        return sorted(pid for pid, found in self.owners.items() if found == owner)

    @property
    def link_under_load(self) -> Link | None:
        links = [link for link in self._links if link]
        return max(links) if len(links) >= _FEWEST_LINK_READINGS or self.gpu.info.best_link in links else None

    @property
    def throttled_s(self) -> float | None:
        known_s = [s for s in (self._seen_throttled_s, self.growth("throttled_s")) if s is not None]
        return max(known_s, default=None)

    @property
    def power_capped_s(self) -> float | None:
        counted_s = self.growth("power_capped_s")
        return self._seen_capped_s if counted_s is None else counted_s

    def growth(self, total: str) -> float | None:
        before, after = getattr(self.start_totals, total), getattr(self.end_totals, total)
        return None if before is None or after is None or after < before else float(after - before)


# MERGED sampler:
# Reading the sensors around and during a job.

_HEALTH_COLUMNS = ("temp_c", "util_pct", "memory_util_pct", "memory_bytes", "clock_mhz", "clock_events")
GPU_COLUMNS = ("t_s", "gpu_index", "power_w", "counter_j", *_HEALTH_COLUMNS)
HOST_COLUMNS = ("t_s", "cpu_energy_j", "dram_energy_j", *Activity._fields)
SETTLE_S = 0.2
"""How long a power reading can go on showing what came before an edge."""


class Sampler:
    """`step` does what is due. A thread calls it during a real job, and a replay calls it itself."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        host_root: Path,
        folder: Path,
        rates: Sampling,
        clock: Clock,
        owner_of: Callable[[int], ProcessOwner],
    ) -> None:
        self.watches = [GpuWatch(gpu) for gpu in gpus]
        self.rapl = Rapl(host_root, clock)
        self.rates = rates
        self.start_activity = self.end_activity = Activity()
        self.error: Exception | None = None
        self._activity = ActivityReader(host_root)
        self._clock, self._owner_of = clock, owner_of
        self._gpu_spool = Spool(folder / GPU_SAMPLES, GPU_COLUMNS)
        self._host_spool = Spool(folder / HOST_SAMPLES, HOST_COLUMNS)
        now_s = clock.monotonic_s()
        self._counters = [
            CounterSchedule(rates.counter_interval_s, g.info.counter_tick_s, now_s) for g in gpus
        ]
        self._power_due_s = self._health_due_s = self._host_due_s = now_s
        self._job_runs = False
        self._lock = threading.Lock()
        # Released to wake the thread. Waiting on an Event costs half as much again, at every reading.
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._at_edge = self._stopping = False
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)

    def step(self) -> float:
        """Returns when the next reading is due."""
        with self._lock:
            now_s = self._clock.monotonic_s()
            at_edge = self._at_edge
            if at_edge:
                self._at_edge = False
                self._mark_edge(now_s)
            # Counters come first, because their readings are timed to the millisecond.
            for watch, counter in zip(self.watches, self._counters):
                if now_s >= counter.due_s:
                    self._read_counter(watch, counter)
            if now_s >= self._power_due_s:
                self._power_due_s = _next(self._power_due_s, self.rates.power_interval_s, now_s)
                self._read_gpus(with_health=now_s >= self._health_due_s)
                self.rapl.poll()
                if now_s >= self._health_due_s:
                    self._health_due_s = _next(self._health_due_s, self.rates.health_interval_s, now_s)
            if at_edge or now_s >= self._host_due_s:
                self._host_due_s = _next(self._host_due_s, self.rates.host_interval_s, now_s)
                self._read_host()
            return min(self._power_due_s, self._host_due_s, *(counter.due_s for counter in self._counters))

    def edge(self) -> None:
        """A phase has just begun."""
        self._at_edge = True
        self._wake()

    def job_starts(self) -> None:
        with self._lock:
            now_s = self._clock.monotonic_s()
            for watch in self.watches:
                try:
                    watch.begin(now_s)
                except GpuLost as error:
                    watch.lost = str(error)
            self._read_gpus(with_health=False)
            self.start_activity = self._read_host()
            self._mark_edge(self._clock.monotonic_s())
            self._job_runs = True
        self._wake()

    def job_ended(self) -> None:
        with self._lock:
            self.end_activity = self._read_host()
            self._mark_edge(self._clock.monotonic_s())
            self._read_gpus(with_health=True)
            self._job_runs = False
            for watch in self.watches:
                watch.end()
        self._wake()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        for spool in (self._gpu_spool, self._host_spool):
            spool.close()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._alarm.acquire(timeout=max(self.step() - self._clock.monotonic_s(), 0))
        except Exception as error:  # A monitor must never die unnoticed.
            self.error = error

    def _wake(self) -> None:
        with suppress(RuntimeError):  # Already released.
            self._alarm.release()

    def _mark_edge(self, now_s: float) -> None:
        for counter in self._counters:
            counter.edge(now_s)

    def _read_gpus(self, with_health: bool) -> None:
        for watch in self.watches:
            if watch.lost:
                continue
            try:
                row: list[float | None] = [watch.gpu.info.index, watch.gpu.power_w(), None]
                at_s = self._clock.monotonic_s()
                if with_health:
                    health = watch.gpu.health()
                    row += [getattr(health, column) for column in _HEALTH_COLUMNS]
                    if self._job_runs:
                        watch.add(at_s, health, self._owner_of)
                self._gpu_spool.add(round(at_s, 4), *row)
            except GpuLost as error:
                watch.lost = str(error)

    def _read_counter(self, watch: GpuWatch, counter: CounterSchedule) -> None:
        # The call can take 30 ms, but its answer is the counter's value when it began.
        at_s, energy_j = self._clock.monotonic_s(), None
        try:
            energy_j = None if watch.lost else watch.gpu.energy_j()
        except GpuLost as error:
            watch.lost = str(error)
        counter.read(at_s, energy_j)
        if energy_j is not None:
            self._gpu_spool.add(round(at_s, 4), watch.gpu.info.index, None, energy_j)

    def _read_host(self) -> Activity:
        self.rapl.poll()
        at_s = self._clock.monotonic_s()
        activity = self._activity.read()
        self._host_spool.add(round(at_s, 4), self.rapl.energy_j("cpu"), self.rapl.energy_j("dram"), *activity)
        self._gpu_spool.flush()
        self._host_spool.flush()
        return activity


def _next(due_s: float, interval_s: float, now_s: float) -> float:
    """On the same grid, so that readings don't drift and share a wake-up; missed ones are not made up."""
    return due_s + interval_s * ((now_s - due_s) // interval_s + 1)
