"""Reading the sensors around and during a job."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from benchfleet.clock import Clock
from benchfleet.schema.raw_format import GPU_SAMPLES, HOST_SAMPLES
from benchfleet.schema.record import ProcessOwner
from benchfleet.suite.conditions import Sampling
from benchfleet.trial.sensors.activity import Activity, ActivityReader
from benchfleet.trial.sensors.counter_schedule import CounterSchedule
from benchfleet.trial.sensors.gpu import Gpu, GpuLost
from benchfleet.trial.sensors.gpu_watch import GpuWatch
from benchfleet.trial.sensors.rapl import Rapl
from benchfleet.trial.sensors.spool import Spool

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
