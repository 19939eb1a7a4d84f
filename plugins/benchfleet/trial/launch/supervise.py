"""Following a running command until it ends or has to be stopped."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchfleet.clock import Clock
from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import Status
from benchfleet.trial.launch.base import STOP_GRACE_S, ProcessExit, Runner
from benchfleet.trial.launch.output import JobOutput

EarlyStop = tuple[Status, str]
_POLL_S = 0.25
_SHORTEST_PAUSE_S = 0.5


@dataclass(frozen=True)
class JobExit:
    exit: ProcessExit
    interruption: EarlyStop | None
    paused_s: float = 0
    """For how long the supervisor didn't run, as after Ctrl-Z or while the machine slept."""
    exit_late_s: float = 0
    """How much earlier the job may really have ended, because its exit was noticed only after a pause."""

    def completed(self, closed_runner: Runner) -> JobExit:
        return replace(self, exit=closed_runner.wait(0) or self.exit)

    def status(self, output: JobOutput) -> tuple[Status, str | None]:
        if self.interruption:
            return self.interruption
        code = self.exit.code
        if code == 0 and not self.exit.killed_for_memory:
            return "succeeded", None
        how = f"Exited with {code}." if code >= 0 else f"Killed by signal {-code}."
        said = f" Its last line: {line}" if (line := output.last_line()) else ""
        if self.exit.killed_for_memory or output.shows_out_of_memory():
            return "out_of_memory", f"Ran out of memory. {how}{said}"
        return "failed", how + said


class _Pauses:
    """Notices when much more time has passed between two looks at the job than was asked for."""

    def __init__(self) -> None:
        self.total_s = self._last_s = self._last_ended_s = 0.0
        self._looked_s = time.clock_gettime(time.CLOCK_BOOTTIME)  # Unlike the monotonic clock, counts sleep.

    def look(self) -> None:
        before_s, self._looked_s = self._looked_s, time.clock_gettime(time.CLOCK_BOOTTIME)
        if (gap_s := self._looked_s - before_s) > _POLL_S + _SHORTEST_PAUSE_S:
            self.total_s += gap_s
            self._last_s, self._last_ended_s = gap_s, time.monotonic()

    @property
    def just_ended(self) -> bool:
        return time.monotonic() - self._last_ended_s <= _POLL_S

    def ending(self, ended: ProcessExit, reason: EarlyStop | None) -> JobExit:
        self.look()
        is_late = abs(ended.ended_s - self._last_ended_s) <= _POLL_S
        return JobExit(ended, reason, self.total_s, self._last_s if is_late else 0)


def follow_job(
    runner: Runner, timeout_s: float | None, clock: Clock, interruption: Callable[[], EarlyStop | None]
) -> JobExit:
    deadline_s = clock.monotonic_s() + (timeout_s or float("inf"))
    pauses = _Pauses()
    while (ended := runner.wait(max(min(_POLL_S, deadline_s - clock.monotonic_s()), 0))) is None:
        is_overdue = clock.monotonic_s() >= deadline_s
        pauses.look()
        # The thread that waits for the job was suspended too, and may be about to find that it has ended.
        if is_overdue and pauses.just_ended and (ended := runner.wait(_POLL_S)):
            break
        reason = interruption()
        if reason is None and is_overdue:
            reason = ("timed_out", f"Still running after its timeout of {timeout_s:g} s.")
        if reason:
            runner.stop()
            if (ended := runner.wait(5 * STOP_GRACE_S)) is None:
                raise BenchfleetError(f"{reason[1]} The job could not be stopped.")
            return JobExit(ended, reason, pauses.total_s)  # Waiting for the job to stop is no pause.
    # Whatever stops a task can reach its job first.
    return pauses.ending(ended, interruption() if ended.code else None)


def run_to_end(
    runner: Runner,
    output: JobOutput,
    timeout_s: float | None,
    clock: Clock,
    stop_reason: Callable[[], str | None],
) -> tuple[Status, str | None]:
    """For commands that aren't measured."""

    def interruption() -> EarlyStop | None:
        return ("cancelled", reason) if (reason := stop_reason()) else None

    try:
        runner.start(output.add)
        ending = follow_job(runner, timeout_s, clock, interruption)
    finally:
        runner.close()
        output.close()
    return ending.status(output)
