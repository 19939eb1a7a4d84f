"""The interface of a backend. It only moves things: the host side does the same work under all of them."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, get_args

from benchfleet.errors import BenchfleetError
from benchfleet.settings import Settings
from benchfleet.suite.files import suite_files
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.launch.base import inheritable_env
from benchfleet.trial.mailbox import Step, StepResult
from benchfleet.trial.spec import TrialSpec

HOST_UNAVAILABLE = "host_unavailable"


# What the drivers of the warehouse, the store, Celery and Kubernetes read their logins from.
_OUR_CREDENTIALS = re.compile(
    r"PG(PASS|USER|HOST|PORT|DATABASE|SERVICE|SSL)|FSSPEC_|CELERY_|KUBECONFIG$|GOOGLE_APPLICATION_CREDENTIALS$"
    r"|AWS_(ACCESS_KEY|SECRET|SESSION|SECURITY|SHARED_CRED|WEB_IDENTITY|CONTAINER)|AZURE_(STORAGE|CLIENT)"
)
# In a suite, only a `notify` gives `env` a single name. The text is searched so that a suite with a mistake
# in it still keeps its webhook to itself.
_NOTIFY_VARIABLE = re.compile(rb"""\benv["']?\s*:\s*["']?(\w+)\b(?!["']?\s*:)""")


def env_for_jobs(settings: Settings, *other_suites: Path) -> dict[str, str]:
    """Returns this worker's environment without what Airflow and benchfleet use for themselves.

    A job that needs one of those variables lists it in its `secrets`.
    """
    webhooks: set[str] = set()
    for path in (*suite_files(settings.include), *other_suites):
        with suppress(OSError):
            webhooks.update(map(bytes.decode, _NOTIFY_VARIABLE.findall(path.read_bytes())))
    return {
        name: value
        for name, value in inheritable_env(os.environ).items()
        if not (name in webhooks or _OUR_CREDENTIALS.match(name))
    }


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
