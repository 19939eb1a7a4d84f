"""What the sampler remembers of one GPU while a job runs. Its size doesn't grow with the job."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

from benchfleet.schema.record import GpuRecord, IdleReading, ProcessOwner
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
