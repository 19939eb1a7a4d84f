"""What a machine remembers between trials: when its last job ended, and what its GPUs are like at rest."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from benchfleet.atomic import write_atomically
from benchfleet.clock import Clock
from benchfleet.schema.record import IdleReading

_SAME_BOOT_WITHIN_S = 3600


class _Remembered(BaseModel):
    exit_monotonic_s: float | None = None
    exit_unix_s: float = 0
    idle: dict[str, IdleReading] = {}


class RestLog:
    def __init__(self, path: Path, clock: Clock) -> None:
        self._path, self._clock = path, clock

    def job_exited(self, at_s: float | None = None) -> None:
        now_s = self._clock.monotonic_s()
        at_s = now_s if at_s is None else at_s
        self._update(exit_monotonic_s=at_s, exit_unix_s=self._clock.unix_s() - (now_s - at_s))

    def rested_s(self) -> float | None:
        """None before the machine's first job."""
        known = self._read()
        if known.exit_monotonic_s is None:
            return None
        rested_s = self._clock.monotonic_s() - known.exit_monotonic_s
        by_wall_s = self._clock.unix_s() - known.exit_unix_s
        # The monotonic clock starts again at a reboot.
        same_boot = rested_s >= 0 and by_wall_s - rested_s < _SAME_BOOT_WITHIN_S
        return rested_s if same_boot else max(by_wall_s, 0)

    def baselines(self) -> dict[str, IdleReading]:
        return self._read().idle

    def learn(self, idle: dict[str, IdleReading]) -> None:
        self._update(idle=self.baselines() | idle)

    def _read(self) -> _Remembered:
        return (
            _Remembered.model_validate_json(self._path.read_bytes()) if self._path.exists() else _Remembered()
        )

    def _update(self, **fields: object) -> None:
        write_atomically(self._path, self._read().model_copy(update=fields).model_dump_json().encode())
