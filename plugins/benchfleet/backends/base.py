"""What every backend is. It only moves things: the host side does the same work under all of them."""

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
    """Of the trial's finding."""


class HostUnreachable(HostUnavailable):
    """The connection failed or dropped, and may work again in a moment."""

    was_following = False
    """A step was being followed until just now, so this outage is a new one."""


Interruption = Literal["preempted", "evicted", "node_failed", "time_limit", "allocation_ended"]
INTERRUPTIONS = frozenset(get_args(Interruption))


class Interrupted(HostUnavailable):
    """A scheduler has taken the trial's nodes away. That is no fault of the job's, so it is run again."""

    def __init__(self, code: Interruption, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class StepLog:
    """How far a step's log has been passed on, so that a new connection neither repeats nor loses any."""

    echo: Callable[[str], object] = lambda _: None
    offset: int = 0

    def add(self, text: str, offset: int) -> None:
        if text:
            self.echo(text)
        self.offset = offset


class Backend(Protocol):
    """One host. Any call can raise HostUnavailable, and is safe to make again."""

    def start(self, spec: TrialSpec, step: Step) -> None:
        """Returns at once. Starting a step twice attaches to the first."""

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        """Waits for the step's end. None if `stop` said to give up waiting; the step goes on."""

    def cancel(self, trial_id: str, reason: str) -> None:
        """The running step ends within seconds, and the host puts itself back."""

    def fetch(self, trial_id: str, into: Path) -> None:
        """Copies a finished trial's folder. Raises FileNotFoundError if the host doesn't have it."""

    def discard(self, trial_id: str) -> None:
        """Deletes the host's copy."""

    def diagnose(self) -> list[Check]:
        """For `benchfleet doctor`."""

    def restore(self, cancelling: str | None = None) -> StepResult:
        """Puts the host back, and lists what it has to be collected.

        Trials whose ids start with `cancelling` are cancelled. Otherwise this waits until the host is free.
        """
