"""What a host keeps between steps: its lock and lease, its GPUs' idle state, and uncollected trials."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from benchfleet.atomic import write_atomically
from benchfleet.clock import Clock
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE, DamagedFile, NewerFormat, decode, encode
from benchfleet.schema.record import IdleReading

log = logging.getLogger(__name__)
ABANDONED_AFTER_S = 180
_POLL_S = 0.2
_SAME_BOOT_WITHIN_S = 3600
_IF_INTERRUPTED_FILE = ".if-interrupted.json"


class Lease(BaseModel):
    trial_id: str
    lane: str | None
    """Trials of one lane never overlap, so a later one proves the earlier dead. None: one process."""
    touched_s: float = 0
    """On the monotonic clock, which all processes share until a reboot."""
    state: dict[str, Any] = {}
    """What the trial's steps pass on."""


class HostLock:
    def __init__(self, folder: Path, clock: Clock) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock")
        self._path, self._clock = folder / "lease.json", clock

    @contextmanager
    def held(
        self, trial_id: str | None = None, lane: str | None = None, check: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Waits until the machine is this trial's, or nobody's. `check` can raise to stop waiting."""
        told = False
        while not self._try(trial_id, lane):
            if not told:
                log.info("Waiting for the trial that is running on this machine")
                told = True
            check()
            self._clock.sleep(_POLL_S)
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def held_between_steps(self) -> Iterator[None]:
        """For cleaning up after a trial whose remaining steps will never run."""
        with self._lock:
            yield

    def lease(self) -> Lease | None:
        try:
            return Lease.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None

    def keep(self, lease: Lease) -> None:
        lease.touched_s = self._clock.monotonic_s()
        write_atomically(self._path, lease.model_dump_json().encode())

    def give_up(self) -> None:
        self._path.unlink(missing_ok=True)

    def _try(self, trial_id: str | None, lane: str | None) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        lease = self.lease()
        if lease is None or lease.trial_id == trial_id or lease.lane in (None, lane):
            return True
        if not 0 <= self._clock.monotonic_s() - lease.touched_s < ABANDONED_AFTER_S:
            return True
        self._lock.release()
        return False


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


class Outbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def begin(self, if_interrupted: Measurement) -> Path:
        """A trial's empty folder, with the measurement that stands if its process dies."""
        folder = self.folder / if_interrupted.trial_id
        shutil.rmtree(folder, ignore_errors=True)
        write_atomically(folder / _IF_INTERRUPTED_FILE, encode(if_interrupted))
        return folder

    def finish(self, measurement: Measurement) -> None:
        folder = self.folder / measurement.trial_id
        measurement.files = attachments(folder)
        write_atomically(folder / MEASUREMENT_FILE, encode(measurement))
        (folder / _IF_INTERRUPTED_FILE).unlink(missing_ok=True)

    def finished(self, trial_id: str) -> Measurement | None:
        path = self.folder / trial_id / MEASUREMENT_FILE
        try:
            return decode(path.read_bytes(), str(path))
        except (DamagedFile, NewerFormat) as error:
            log.error("Left on this host: %s", error)
        except FileNotFoundError:
            pass
        return None

    def uncollected(self) -> dict[str, str]:
        """The finished trials, and the campaign of each."""
        finished = (self.finished(folder.name) for folder in sorted(self.folder.glob("[!.]*")))
        return {trial.trial_id: trial.campaign_id for trial in finished if trial}

    def close_interrupted(self) -> list[Measurement]:
        """Keeps what a process had sampled when it died. Only the holder of the host's lock may call this."""
        closed = []
        for marker in sorted(self.folder.glob(f"*/{_IF_INTERRUPTED_FILE}")):
            if not marker.with_name(MEASUREMENT_FILE).exists():
                closed.append(measurement := decode(marker.read_bytes(), str(marker)))
                self.finish(measurement)
        return closed


def attachments(folder: Path) -> dict[str, int]:
    """The files beside a trial's measurement, and their sizes in bytes."""
    own = {folder / MEASUREMENT_FILE, folder / _IF_INTERRUPTED_FILE}
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path not in own)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}
