"""A GPU that plays a recording, for tests and benchmarks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchfleet.trial.sensors.gpu import Gpu, GpuInfo, GpuLost, GpuSetting, Health, Link, Totals


@dataclass(frozen=True)
class Frame:
    """What the card answers from this time until the next frame."""

    t_s: float
    power_w: float | None = None
    energy_j: float | None = None
    health: Health = field(default_factory=Health)
    totals: Totals = field(default_factory=Totals)
    lost: bool = False
    link: Link | None = None


class ReplayGpu(Gpu):
    """A GPU that answers from frames. With `loop_s` they repeat, and its counter keeps rising."""

    def __init__(
        self, info: GpuInfo, frames: Sequence[Frame], now_s: Callable[[], float], loop_s: float | None = None
    ) -> None:
        self.info = info
        self.settings: dict[GpuSetting, str] = {}
        self._frames, self._now_s, self._loop_s = frames, now_s, loop_s
        self._times_s = [frame.t_s for frame in frames]

    def power_w(self) -> float | None:
        return self._frame().power_w

    def energy_j(self) -> float | None:
        energy_j = self._frame().energy_j
        if energy_j is None or self._loop_s is None:
            return energy_j
        per_loop_j = (self._frames[-1].energy_j or 0) - (self._frames[0].energy_j or 0)
        return energy_j + self._now_s() // self._loop_s * per_loop_j

    def health(self) -> Health:
        return self._frame().health

    def totals(self) -> Totals:
        return self._frame().totals

    def link(self) -> Link | None:
        return self._frame().link

    def setting(self, name: GpuSetting) -> str | None:
        return self.settings.get(name)

    def _frame(self) -> Frame:
        t_s = self._now_s() % self._loop_s if self._loop_s else self._now_s()
        frame = self._frames[max(bisect_right(self._times_s, t_s) - 1, 0)]
        if frame.lost:
            raise GpuLost("GPU is lost")
        return frame
