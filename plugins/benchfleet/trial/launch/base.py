"""The interface of every runner, and following a job until it ends or has to be stopped."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchfleet.clock import Clock
from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import Status
from benchfleet.trial.launch.output import JobOutput, Stream

TRIAL_ID_VARIABLE = "BENCHFLEET_TRIAL_ID"
"""In the environment of everything that a trial starts, which is how its leftovers are found."""
STOP_GRACE_S = 2.0
"""The time between SIGTERM and SIGKILL."""
# Airflow's own credentials and marks are none of a job's business.
_WITHHELD = (
    "AIRFLOW__",
    "AIRFLOW_CONN_",
    "AIRFLOW_VAR_",
    "_AIRFLOW",
    "BENCHFLEET_AIRFLOW_",
    "BENCHFLEET_JOIN_KEY",
    "BENCHFLEET_STORE",
    "BENCHFLEET_WAREHOUSE",
    "_BENCHFLEET",
)
Sink = Callable[[Stream, bytes], None]
EarlyStop = tuple[Status, str]
"""The status and the reason of a job that was stopped before its end."""
_POLL_S = 0.25
_SHORTEST_PAUSE_S = 0.5


def inheritable_env(env: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment without Airflow's and benchfleet's own credentials and marks."""
    return {name: value for name, value in env.items() if not name.startswith(_WITHHELD)}


@dataclass(frozen=True)
class Launch:
    """A command that is ready to start, with nothing left to fill in."""

    trial_id: str
    command: Sequence[str]
    env: Mapping[str, str]
    """The whole environment."""
    workdir: Path
    as_root: bool = False


@dataclass(frozen=True)
class ProcessExit:
    """How and when a job's first process, or its container, ended."""

    code: int
    """Negative for a signal."""
    started_s: float
    ended_s: float
    """Both on the monotonic clock."""
    cpu_s: float | None
    """The CPU time of the job and its children."""
    killed_for_memory: bool = False
    was_stopped: bool = False
    """Whether it was suspended for a while, by a signal such as SIGSTOP."""
    leftovers: tuple[str, ...] = ()
    """The names of its processes that still ran, and were ended when the runner was closed."""


class Runner(Protocol):
    """One run of a command. Whatever is slow, such as creating a container, is done when it is made."""

    def start(self, sink: Sink) -> None:
        """Starts the job, or raises BenchfleetError. Its output goes to the sink from one other thread."""

    def wait(self, timeout_s: float) -> ProcessExit | None:
        """Returns the job's exit, or None if it still runs after the timeout."""

    def owns(self, pid: int) -> bool:
        """Returns whether a process, as the GPU driver numbers it, is the job's."""

    def stop(self) -> None:
        """Ends the job and all that it started, within the grace. `wait` then has its exit."""

    def close(self) -> None:
        """Stops the job, delivers its last output and frees everything. Safe to call at any time.

        `wait` then also has what only the end of the job's other processes could tell.
        """


@dataclass(frozen=True)
class JobExit:
    """A job's exit, with what was noticed while it was followed."""

    process: ProcessExit
    interruption: EarlyStop | None
    paused_s: float = 0
    """For how long its follower didn't run, as after Ctrl-Z or while the machine slept."""
    exit_late_s: float = 0
    """How much earlier the job may really have ended, because its exit was noticed only after a pause."""

    def status(self, output: JobOutput) -> tuple[Status, str | None]:
        """Returns the trial's status, and the reason for any but `succeeded`."""
        if self.interruption:
            return self.interruption
        code = self.process.code
        if code == 0 and not self.process.killed_for_memory:
            return "succeeded", None
        how = f"Exited with {code}." if code >= 0 else f"Killed by signal {-code}."
        quoted = f" Its last line: {line}" if (line := output.last_line()) else ""
        if self.process.killed_for_memory or output.shows_out_of_memory():
            return "out_of_memory", f"Ran out of memory. {how}{quoted}"
        return "failed", how + quoted


class _PauseDetector:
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

    def job_exit(self, ended: ProcessExit, reason: EarlyStop | None) -> JobExit:
        self.look()
        is_late = abs(ended.ended_s - self._last_ended_s) <= _POLL_S
        return JobExit(ended, reason, self.total_s, self._last_s if is_late else 0)


def follow_job(
    runner: Runner, timeout_s: float | None, clock: Clock, interruption: Callable[[], EarlyStop | None]
) -> JobExit:
    """Waits for a job's exit. It stops the job at its timeout, or when `interruption` gives a reason."""
    deadline_s = clock.monotonic_s() + (timeout_s or float("inf"))
    pauses = _PauseDetector()
    while (process_exit := runner.wait(max(min(_POLL_S, deadline_s - clock.monotonic_s()), 0))) is None:
        is_overdue = clock.monotonic_s() >= deadline_s
        pauses.look()
        # The thread that waits for the job was suspended too, and may be about to find that it has ended.
        if is_overdue and pauses.just_ended and (process_exit := runner.wait(_POLL_S)):
            break
        reason = interruption()
        if reason is None and is_overdue:
            reason = ("timed_out", f"Still running after its timeout of {timeout_s:g} s.")
        if reason:
            runner.stop()
            if (process_exit := runner.wait(5 * STOP_GRACE_S)) is None:
                raise BenchfleetError(f"{reason[1]} The job could not be stopped.")
            return JobExit(process_exit, reason, pauses.total_s)  # Waiting for the job to stop is no pause.
    # Whatever stops a task can reach its job first.
    return pauses.job_exit(process_exit, interruption() if process_exit.code else None)
