"""What every runner is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

TRIAL_ID_VARIABLE = "BENCHFLEET_TRIAL_ID"
"""In the environment of everything that a trial starts, which is how its leftovers are found."""
STOP_GRACE_S = 2.0
"""Between SIGTERM and SIGKILL."""

# Airflow's own credentials and marks are none of a job's business.
_WITHHELD = (
    "AIRFLOW__",
    "AIRFLOW_CONN_",
    "AIRFLOW_VAR_",
    "_AIRFLOW",
    "BENCHFLEET_AIRFLOW_",
    "BENCHFLEET_WAREHOUSE",
    "_BENCHFLEET",
)

Stream = Literal["stdout", "stderr"]
Sink = Callable[[Stream, bytes], None]


def inheritable_env(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_WITHHELD)}


@dataclass(frozen=True)
class Launch:
    """A command with nothing left to fill in."""

    trial_id: str
    command: Sequence[str]
    env: Mapping[str, str]
    """The whole environment."""
    workdir: Path
    as_root: bool = False


@dataclass(frozen=True)
class ProcessExit:
    code: int
    """Negative for a signal."""
    started_s: float
    ended_s: float
    """Both on the monotonic clock."""
    cpu_s: float | None
    """Used by the job and its children."""
    killed_for_memory: bool = False
    was_stopped: bool = False
    """For a while, by a signal such as SIGSTOP."""
    leftovers: tuple[str, ...] = ()
    """The names of its processes that still ran, and were ended when the runner was closed."""


class Runner(Protocol):
    """Whatever is slow, such as creating a container, is done when the runner is made."""

    def start(self, sink: Sink) -> None:
        """Output goes to the sink from one other thread. Raises BenchfleetError if the job can't start."""

    def wait(self, timeout_s: float) -> ProcessExit | None:
        """None while the job still runs."""

    def owns(self, pid: int) -> bool:
        """Whether a process, as the GPU driver numbers it, is the job's."""

    def stop(self) -> None:
        """Ends the job and all that it started, within the grace. `wait` then has its exit."""

    def close(self) -> None:
        """Stops the job, delivers its last output and frees everything. Safe to call at any time.

        `wait` then also has what only the end of the job's other processes could tell.
        """
