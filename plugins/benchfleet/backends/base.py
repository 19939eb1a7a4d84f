"""The interface of a backend. It only moves things: the host side does the same work under all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, get_args

from benchfleet.errors import BenchfleetError
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.mailbox import Step, StepResult
from benchfleet.trial.spec import TrialSpec

HOST_UNAVAILABLE = "host_unavailable"


class HostUnavailable(BenchfleetError):
    """The host can't take a trial until someone mends what the message names."""

    code = HOST_UNAVAILABLE
    """The code of the trial's finding."""


class HostUnreachable(HostUnavailable):
    """The connection failed or dropped, and may work again in a moment."""

    was_following = False
    """Whether a step was being followed until just now, so that this outage is a new one."""


Interruption = Literal["preempted", "evicted", "node_failed", "time_limit", "allocation_ended"]
INTERRUPTIONS = frozenset(get_args(Interruption))
JobFailure = Literal["failed", "out_of_memory"]
JOB_FAILURES = frozenset(get_args(JobFailure))


class Interrupted(HostUnavailable):
    """A scheduler has taken the trial's nodes away.

    After an `Interruption`, which is no fault of the job's, it is run again. A `JobFailure` is its status.
    """

    def __init__(self, code: Interruption | JobFailure, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class StepLog:
    """A reader's position in a step's log, so that a new connection neither repeats nor loses any of it."""

    echo: Callable[[str], object] = lambda _: None
    offset: int = 0

    def add(self, text: str, offset: int) -> None:
        """Passes new text on, and moves the position to its end."""
        if text:
            self.echo(text)
        self.offset = offset


class Backend(Protocol):
    """The way to one entry of the fleet. Any call can raise HostUnavailable, and is safe to make again."""

    def start(self, spec: TrialSpec, step: Step) -> None:
        """Starts a step, and returns at once. Starting it twice attaches to the first."""

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        """Waits for the step's result. It is None if `stop` ended the wait, and the step then goes on."""

    def cancel(self, trial_id: str, reason: str) -> None:
        """Stops the running step within seconds. The host then puts itself back."""

    def fetch(self, trial_id: str, into: Path) -> None:
        """Copies a finished trial's folder. Raises FileNotFoundError if the host doesn't have it."""

    def discard(self, trial_id: str) -> None:
        """Deletes the host's copy of a trial's folder."""

    def diagnose(self) -> list[Check]:
        """Returns the host's checks for `benchfleet doctor`."""

    def restore(self, cancelling: str | None = None) -> StepResult:
        """Puts the host back, and lists what it has to be collected.

        Trials whose ids start with `cancelling` are cancelled. Otherwise this waits until the host is free.
        """
