"""A host that runs an Airflow worker: the task is already on it."""

import json
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from benchfleet.backends.base import Backend, HostUnavailable, StepLog, env_for_jobs
from benchfleet.settings import Settings
from benchfleet.suite.fleet import LOCAL, Host
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.mailbox import Step, StepMailbox, StepResult
from benchfleet.trial.spec import TrialSpec

_HOST_SIDE = [sys.executable, "-P", "-m", "benchfleet.trial"]


class WorkerBackend(Backend):
    """The backend that calls the host side on this machine."""

    def __init__(self, settings: Settings, name: str, entry: Host) -> None:
        self._settings, self._name, self._entry = settings, name, entry
        self._folder = settings.home / "host"

    def start(self, spec: TrialSpec, step: Step) -> None:
        spec = spec.model_copy(update={"refused": self._why_not_here() or spec.refused})
        env = env_for_jobs(self._settings, *filter(None, [spec.defined_in]))
        env["BENCHFLEET_HOST_ROOT"] = str(self._settings.host_root)
        confidential = json.dumps(spec.confidential.model_dump())
        try:
            StepMailbox(self._folder, spec.id).start(step, spec.as_json(), confidential, _HOST_SIDE, env)
        except OSError as error:
            raise HostUnavailable(
                f"{self._name}: {error}. Free some space in {self._settings.home}, or check its owner."
            ) from None

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        return StepMailbox(self._folder, trial_id).follow(step, log.offset, log.add, stop)

    def cancel(self, trial_id: str, reason: str) -> None:
        StepMailbox(self._folder, trial_id).cancel(reason)

    def fetch(self, trial_id: str, into: Path) -> None:
        def special_files(parent: str, names: list[str]) -> list[str]:
            paths = (Path(parent, name) for name in names)
            return [path.name for path in paths if not (path.is_file() or path.is_dir())]

        folder = StepMailbox(self._folder, trial_id).trial_folder
        shutil.copytree(folder, into, ignore=special_files, dirs_exist_ok=True)

    def discard(self, trial_id: str) -> None:
        shutil.rmtree(StepMailbox(self._folder, trial_id).trial_folder, ignore_errors=True)

    def diagnose(self) -> list[Check]:
        from benchfleet.trial import steps

        return steps.diagnose_host(self._settings, self._entry)

    def restore(self, cancelling: str | None = None) -> StepResult:
        from benchfleet.trial import steps

        return steps.restore_host(self._settings, cancelling)

    def _why_not_here(self) -> str | None:
        """Returns why this isn't the trial's host. An executor without queues runs all tasks here."""
        name, declared, hostname = self._name, self._settings.host_name, socket.gethostname()
        has_hostname = (self._entry.hostname or name) in (hostname, hostname.split(".")[0])
        if name == declared or (declared is None if name == LOCAL else has_hostname):
            return None
        return (
            f"This trial is for {name}, but Airflow ran it on {declared or hostname}. "
            f"Give its fleet entry `ssh`, or start a worker on it with BENCHFLEET_HOST={name}. "
            f"If this is that machine, give its entry `hostname: {hostname}`."
        )
