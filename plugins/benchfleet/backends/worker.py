"""A host that runs an Airflow worker: the task is already on it."""

import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchfleet.backends.base import HostUnavailable, StepLog
from benchfleet.settings import Settings
from benchfleet.suite.fleet import LOCAL, Host
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.launch.base import inheritable_env
from benchfleet.trial.mailbox import Step, StepMailbox, StepResult
from benchfleet.trial.spec import TrialSpec

_HOST_SIDE = [sys.executable, "-P", "-m", "benchfleet.trial"]


class WorkerBackend:
    def __init__(self, settings: Settings, name: str, entry: Host) -> None:
        self._settings, self._name, self._entry = settings, name, entry
        self._folder = settings.home / "host"

    def start(self, spec: TrialSpec, step: Step) -> None:
        spec = spec.model_copy(update={"refused": self._why_not_here() or spec.refused})
        env = inheritable_env(os.environ) | {"BENCHFLEET_HOST_ROOT": str(self._settings.host_root)}
        confidential = json.dumps(spec.confidential.model_dump())
        try:
            StepMailbox(self._folder, spec.id).start(step, spec.as_json(), confidential, _HOST_SIDE, env)
        except OSError as error:
            raise HostUnavailable(
                f"{self._name}: {error}. Free some space in {self._settings.home}, or check its owner."
            ) from None

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        def pause(seconds: float) -> bool:
            time.sleep(seconds)
            return stop()

        return StepMailbox(self._folder, trial_id).follow(step, log.offset, log.add, pause)

    def cancel(self, trial_id: str, reason: str) -> None:
        StepMailbox(self._folder, trial_id).cancel(reason)

    def fetch(self, trial_id: str, into: Path) -> None:
        folder = self._folder / "outbox" / trial_id

        def special(parent: str, names: list[str]) -> list[str]:
            return [
                name for name in names if not (Path(parent, name).is_file() or Path(parent, name).is_dir())
            ]

        shutil.copytree(folder, into, ignore=special, dirs_exist_ok=True)

    def discard(self, trial_id: str) -> None:
        shutil.rmtree(self._folder / "outbox" / trial_id, ignore_errors=True)

    def diagnose(self) -> list[Check]:
        from benchfleet.trial import steps

        return steps.diagnose_host(self._settings, self._entry)

    def restore(self, cancelling: str | None = None) -> StepResult:
        from benchfleet.trial import steps

        return steps.restore_host(self._settings, cancelling)

    def _why_not_here(self) -> str | None:
        """An executor without queues runs any host's tasks here, and they would carry the wrong name."""
        name, declared, hostname = self._name, self._settings.host_name, socket.gethostname()
        here = (hostname, hostname.split(".")[0])
        if name == declared or (
            declared is None if name == LOCAL else (self._entry.hostname or name) in here
        ):
            return None
        return (
            f"This trial is for {name}, but Airflow ran it on {declared or hostname}. "
            f"Give its fleet entry `ssh`, or start a worker on it with BENCHFLEET_HOST={name}. "
            f"If this is that machine, give its entry `hostname: {hostname}`."
        )
