"""Watching one GPU while no job runs, to tell whether it is at rest."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from statistics import median

from benchfleet.errors import BenchfleetError
from benchfleet.schema.record import IdleReading
from benchfleet.trial.sensors.gpu import Gpu, GpuLost, Health

IDLE_READING_S = 0.4
STEADY_FOR_S = 5.0


@dataclass(frozen=True)
class _Reading:
    at_s: float
    power_w: float | None
    health: Health


class IdleWatch:
    """The last few seconds of one GPU."""

    def __init__(self, gpu: Gpu, steady_for_s: float = STEADY_FOR_S) -> None:
        self.gpu, self._steady_for_s = gpu, steady_for_s
        self._coolest_c = self._cooled_at_s = self._cooling_since_s = 0.0
        self._readings: deque[_Reading] = deque()

    def read(self, now_s: float) -> None:
        try:
            self._readings.append(_Reading(now_s, self.gpu.power_w(), self.gpu.health()))
        except GpuLost as error:
            raise BenchfleetError(f"GPU {self.gpu.info.index} doesn't answer: {error}") from None
        while len(self._readings) > 1 and self._readings[1].at_s <= now_s - self._steady_for_s:
            self._readings.popleft()
        health = self._readings[-1].health
        temp_c = health.temp_c or 0
        if health.is_in_use or temp_c > self._coolest_c + 1 or len(self._readings) == 1:
            self._coolest_c, self._cooled_at_s, self._cooling_since_s = temp_c, now_s, now_s
        elif temp_c < self._coolest_c:
            self._coolest_c, self._cooled_at_s = temp_c, now_s

    def is_read(self) -> bool:
        return bool(self._last(IDLE_READING_S))

    def has_settled(self, for_s: float) -> bool:
        """An air-cooled card can look steady for seconds, and still be far above its idle temperature.

        Each degree takes longer than the one before, so a card that cooled for long is watched for longer.
        """
        cooled_for_s = self._cooled_at_s - self._cooling_since_s
        return self.is_steady() and self._readings[-1].at_s - self._cooled_at_s >= max(
            for_s, cooled_for_s / 3
        )

    def idle(self) -> IdleReading | None:
        """What it reads now, if nobody has been using it for long enough to tell."""
        recent = self._last(IDLE_READING_S)
        if not recent or any(reading.health.is_in_use for reading in recent):
            return None
        powers_w = [reading.power_w for reading in recent if reading.power_w is not None]
        return IdleReading(temp_c=recent[-1].health.temp_c, power_w=median(powers_w) if powers_w else None)

    def is_steady(self) -> bool:
        recent = self._last(self._steady_for_s)
        temps_c = [reading.health.temp_c or 0 for reading in recent]
        powers_w = [reading.power_w or 0 for reading in recent]
        if not recent or any(reading.health.is_in_use for reading in recent):
            return False
        half = len(recent) // 2
        drift_w = abs(median(powers_w[: half + 1]) - median(powers_w[half:]))
        return max(temps_c) - min(temps_c) <= 1 and drift_w <= max(0.05 * median(powers_w), 2)

    def __str__(self) -> str:
        last = self._readings[-1]
        parts = [f"{last.health.temp_c:.0f} °C"] if last.health.temp_c is not None else []
        parts += [f"{last.power_w:.0f} W"] if last.power_w is not None else []
        parts += [f"used by process {min(last.health.pids)}"] if last.health.pids else []
        return f"GPU {self.gpu.info.index}: {', '.join(parts) or 'no readings'}"

    def _last(self, seconds: float) -> list[_Reading]:
        since_s = self._readings[-1].at_s - seconds
        return [r for r in self._readings if r.at_s >= since_s] if self._readings[0].at_s <= since_s else []
