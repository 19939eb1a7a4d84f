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

_MOST_PIDS = 1000
# Utilisation and memory lag behind the list of processes, so one odd reading proves nothing.
_DOUBT_LASTS_S = 0.8
# An idle card slows its link to save power, and utilisation lags. So a slow link takes several readings.
_FEWEST_LINK_READINGS, _MOST_LINK_READINGS = 3, 10
_SETTINGS: tuple[GpuSetting, ...] = ("gpu_power_limit", "gpu_clocks")
_HEALTH_COLUMNS = ("temp_c", "util_pct", "memory_util_pct", "memory_bytes", "clock_mhz", "clock_events")
_GPU_COLUMNS = ("t_s", "gpu_index", "power_w", "counter_j", *_HEALTH_COLUMNS)
_HOST_COLUMNS = ("t_s", "cpu_energy_j", "dram_energy_j", *Activity._fields)
SETTLE_S = 0.2
"""How long a power reading can go on showing what came before an edge."""


class Sampler:
    """Reads the GPUs, RAPL and the host's activity, each at its own rate, and spools the readings."""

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
        self._gpu_spool = Spool(folder / GPU_SAMPLES, _GPU_COLUMNS)
        self._host_spool = Spool(folder / HOST_SAMPLES, _HOST_COLUMNS)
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
        """Takes the readings that are due, and returns when the next one is."""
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
                self._power_due_s = _next_due_s(self._power_due_s, self.rates.power_interval_s, now_s)
                self._read_gpus(with_health=now_s >= self._health_due_s)
                self.rapl.poll()
                if now_s >= self._health_due_s:
                    self._health_due_s = _next_due_s(self._health_due_s, self.rates.health_interval_s, now_s)
            if at_edge or now_s >= self._host_due_s:
                self._host_due_s = _next_due_s(self._host_due_s, self.rates.host_interval_s, now_s)
                self._read_host()
            return min(self._power_due_s, self._host_due_s, *(counter.due_s for counter in self._counters))

    def edge(self) -> None:
        """Asks for readings at once, because a phase has just begun."""
        self._at_edge = True
        self._wake()

    def job_starts(self) -> None:
        """Takes the readings that the job's figures count from."""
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
        """Takes the readings that the job's figures count up to."""
        with self._lock:
            self.end_activity = self._read_host()
            self._mark_edge(self._clock.monotonic_s())
            self._read_gpus(with_health=True)
            self._job_runs = False
            for watch in self.watches:
                watch.end()
        self._wake()

    def start(self) -> None:
        """Starts a thread that calls `step`. A replay calls `step` itself instead."""
        self._thread.start()

    def stop(self) -> None:
        """Stops the thread, and waits for it."""
        self._stopping = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        """Closes the spools."""
        self._gpu_spool.close()
        self._host_spool.close()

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
    """What the sampler remembers of one GPU while a job runs. Its size doesn't grow with the job."""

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
        """Notes the card's state at the job's start. Any process on it then is a stranger."""
        self.start_health = self.gpu.health()
        self.start_totals = self.end_totals = self.gpu.totals()
        self.owners = dict.fromkeys(self.start_health.pids or (), "stranger")
        self._last = (at_s, self.start_health)
        self._start_settings = self._end_settings = self._settings()

    def end(self) -> None:
        """Notes the card's totals and settings at the job's exit."""
        with suppress(GpuLost):
            self.end_totals, self._end_settings = self.gpu.totals(), self._settings()

    def add(self, at_s: float, health: Health, owner_of: Callable[[int], ProcessOwner]) -> None:
        """Takes in a reading from while the job runs."""
        for mean in ("temp_c", "util_pct", "clock_mhz", "memory_clock_mhz", "memory_bytes"):
            getattr(self, mean).add(getattr(health, mean))
        self.lists_processes |= health.pids is not None
        for pid in health.pids or ():
            if pid not in self.owners and len(self.owners) < _MOST_PIDS:
                self.owners[pid] = owner_of(pid)
        self._note_unaccounted_use(at_s, health)
        is_link_in_doubt = self.gpu.info.best_link not in (None, *self._links)
        if health.is_busy and is_link_in_doubt and len(self._links) < _MOST_LINK_READINGS:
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

    def _note_unaccounted_use(self, at_s: float, health: Health) -> None:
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
        """Returns the card's part of `record.json`."""
        info, totals, links = self.gpu.info, self.end_totals, [link for link in self._links if link]
        is_link_sure = len(links) >= _FEWEST_LINK_READINGS or info.best_link in links
        throttled_s = [s for s in (self._seen_throttled_s, self._growth("throttled_s")) if s is not None]
        capped_s, owners = self._growth("power_capped_s"), sorted(self.owners.items())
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
            throttled_s=max(throttled_s, default=None),
            power_capped_s=self._seen_capped_s if capped_s is None else capped_s,
            uncorrected_ecc_errors=self._growth("uncorrected_ecc_errors"),
            corrected_ecc_errors=self._growth("corrected_ecc_errors"),
            xids=list(totals.xids[len(self.start_totals.xids) :]),
            reports_xids=totals.reports_xids and not self.lost,
            remapped_rows=totals.remapped_rows,
            remap_pending=totals.remap_pending,
            remap_failed=totals.remap_failed,
            link_under_load=max(links) if is_link_sure else None,
            best_link=info.best_link,
            lost=self.lost,
            began_unused=not self.start_health.is_in_use,
            lists_processes=self.lists_processes,
            unaccounted=self.unaccounted,
            pids={kind: [pid for pid, owner in owners if owner == kind] for kind in get_args(ProcessOwner)},
        )

    def _growth(self, total: str) -> float | None:
        before, after = getattr(self.start_totals, total), getattr(self.end_totals, total)
        return None if before is None or after is None or after < before else float(after - before)


class Spool:
    """Writes rows of samples as CSV while the job runs. The first column is the time.

    A Parquet file is unreadable until its footer is written, and pyarrow alone outweighs the whole host side.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._file = path.with_suffix(".csv").open("w", newline="")
        self._writer = csv.writer(self._file, lineterminator="\n")
        self._writer.writerow(columns)
        self._width = len(columns)

    def add(self, *values: float | None) -> None:
        """Writes a row. None, and any column past the last value, is what wasn't read."""
        self._writer.writerow(values + (None,) * (self._width - len(values)))

    def flush(self) -> None:
        """Hands the rows so far to the operating system."""
        self._file.flush()

    def close(self) -> None:
        """Closes the file."""
        with suppress(OSError):  # A full disk has been reported already; keep what it took.
            self._file.close()


class SpooledRows:
    """Reads a trial's spools as `figures.timeline.Rows`."""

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


def _next_due_s(due_s: float, interval_s: float, now_s: float) -> float:
    """Returns the next time on the same grid, so that readings don't drift. Missed ones are skipped."""
    return due_s + interval_s * ((now_s - due_s) // interval_s + 1)
