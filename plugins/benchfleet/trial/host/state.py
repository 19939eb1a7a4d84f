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
_ABANDONED_AFTER_S = 180
_POLL_S = 0.2
_SAME_BOOT_WITHIN_S = 3600
_IF_INTERRUPTED_FILE = ".if-interrupted.json"


class Lease(BaseModel):
    """The trial that a machine is kept for between steps, when no process holds the lock."""

    trial_id: str
    lane: str | None
    """Trials of one lane never overlap, so a later one proves the earlier dead. None: one process."""
    touched_s: float = 0
    """On the monotonic clock, which all processes share until a reboot."""
    state: dict[str, Any] = {}
    """The trial's `Preparation` so far."""


class HostLock:
    """The lock that keeps a machine to one step at a time. The kernel frees it when its process dies."""

    def __init__(self, folder: Path, clock: Clock) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock")
        self._path, self._clock = folder / "lease.json", clock

    @contextmanager
    def held(
        self, trial_id: str | None = None, lane: str | None = None, check: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Holds the lock, once the lease is this trial's or nobody's. `check` can raise to stop the wait."""
        has_logged = False
        while not self._try_acquire(trial_id, lane):
            if not has_logged:
                log.info("Waiting for the trial that is running on this machine")
                has_logged = True
            check()
            self._clock.sleep(_POLL_S)
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def held_between_steps(self) -> Iterator[None]:
        """Holds the lock whatever the lease says, to clean up after a trial that will run no more steps."""
        with self._lock:
            yield

    def lease(self) -> Lease | None:
        """Returns the current lease, or None if the machine is free."""
        try:
            return Lease.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None

    def write_lease(self, trial_id: str, lane: str | None, state: dict[str, Any]) -> None:
        """Saves a lease for this trial, stamped with the present time."""
        lease = Lease(trial_id=trial_id, lane=lane, touched_s=self._clock.monotonic_s(), state=state)
        write_atomically(self._path, lease.model_dump_json().encode())

    def end_lease(self) -> None:
        """Frees the machine for any trial."""
        self._path.unlink(missing_ok=True)

    def _try_acquire(self, trial_id: str | None, lane: str | None) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        lease = self.lease()
        if lease is None or lease.trial_id == trial_id or lease.lane in (None, lane):
            return True
        if not 0 <= self._clock.monotonic_s() - lease.touched_s < _ABANDONED_AFTER_S:
            return True
        self._lock.release()
        return False


class _RestState(BaseModel):
    exit_monotonic_s: float | None = None
    exit_unix_s: float = 0
    idle: dict[str, IdleReading] = {}


class RestLog:
    """The file that says when a machine's last job ended, and what its GPUs read at rest."""

    def __init__(self, path: Path, clock: Clock) -> None:
        self._path, self._clock = path, clock

    def job_exited(self, at_s: float | None = None) -> None:
        """Records that a job ended at this monotonic time, or now."""
        now_s = self._clock.monotonic_s()
        at_s = now_s if at_s is None else at_s
        self._update(exit_monotonic_s=at_s, exit_unix_s=self._clock.unix_s() - (now_s - at_s))

    def rested_s(self) -> float | None:
        """Returns the time since the machine's last job ended, or None before its first."""
        state = self._read()
        if state.exit_monotonic_s is None:
            return None
        rested_s = self._clock.monotonic_s() - state.exit_monotonic_s
        by_wall_s = self._clock.unix_s() - state.exit_unix_s
        # The monotonic clock starts again at a reboot.
        same_boot = rested_s >= 0 and by_wall_s - rested_s < _SAME_BOOT_WITHIN_S
        return rested_s if same_boot else max(by_wall_s, 0)

    def baselines(self) -> dict[str, IdleReading]:
        """Returns the idle temperature and power that were learnt for each GPU, by UUID."""
        return self._read().idle

    def learn(self, idle: dict[str, IdleReading]) -> None:
        """Saves new baselines for these GPUs."""
        self._update(idle=self.baselines() | idle)

    def _read(self) -> _RestState:
        return _RestState.model_validate_json(self._path.read_bytes() if self._path.exists() else b"{}")

    def _update(self, **fields: object) -> None:
        write_atomically(self._path, self._read().model_copy(update=fields).model_dump_json().encode())


class Outbox:
    """The trials' folders on their host. Each stays here until it has been collected."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def begin(self, if_interrupted: Measurement) -> Path:
        """Returns a trial's empty folder, with the measurement that stands if its process dies."""
        folder = self.folder / if_interrupted.trial_id
        shutil.rmtree(folder, ignore_errors=True)
        write_atomically(folder / _IF_INTERRUPTED_FILE, encode(if_interrupted))
        return folder

    def finish(self, measurement: Measurement) -> None:
        """Saves a trial's measurement, which makes its folder ready to be collected."""
        folder = self.folder / measurement.trial_id
        measurement.files = attachments(folder)
        write_atomically(folder / MEASUREMENT_FILE, encode(measurement))
        (folder / _IF_INTERRUPTED_FILE).unlink(missing_ok=True)

    def finished(self, trial_id: str) -> Measurement | None:
        """Returns a trial's measurement, or None if it has none that can be read."""
        path = self.folder / trial_id / MEASUREMENT_FILE
        try:
            return decode(path.read_bytes(), str(path))
        except (DamagedFile, NewerFormat) as error:
            log.error("Left on this host: %s", error)
        except FileNotFoundError:
            pass
        return None

    def uncollected(self) -> dict[str, str]:
        """Returns the campaign's id of each finished trial, by the trial's id."""
        finished = (self.finished(folder.name) for folder in sorted(self.folder.glob("[!.]*")))
        return {trial.trial_id: trial.campaign_id for trial in finished if trial}

    def close_interrupted(self) -> list[Measurement]:
        """Finishes and returns the trials whose process died. The caller holds the host's lock."""
        closed = []
        for marker in sorted(self.folder.glob(f"*/{_IF_INTERRUPTED_FILE}")):
            if not marker.with_name(MEASUREMENT_FILE).exists():
                closed.append(measurement := decode(marker.read_bytes(), str(marker)))
                self.finish(measurement)
        return closed


def attachments(folder: Path) -> dict[str, int]:
    """Returns the size in bytes of each file beside a trial's measurement, by its relative path."""
    excluded = {folder / MEASUREMENT_FILE, folder / _IF_INTERRUPTED_FILE}
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path not in excluded)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}
