"""One remote machine. The host side and the suite's folder are put on it, and it needs no route back."""

import json
import logging
import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from benchfleet.backends import bundle, folders
from benchfleet.backends.base import HostUnavailable, StepLog
from benchfleet.backends.remote.call import Call, Channel, Stopped, calling
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.fleet import Host
from benchfleet.suite.placeholders import names_in
from benchfleet.trial.desk import Step, StepResult
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.remote import own_home
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
_WAITING_VERBS = ("follow", "put", "fetch", "restore")
"""These wait for a job, which can take any time."""
Payload = Callable[[IO[bytes]], object]


class RemoteBackend:
    def __init__(
        self, settings: Settings, name: str, entry: Host, channel: Channel, holder: str = ""
    ) -> None:
        """`holder` names the process that starts the host side under a scheduler: see `pool.holder`."""
        self._settings, self._name, self._entry = settings, name, entry
        self._channel, self._holder = channel, holder
        own_home(settings.home)  # This machine asks first, in case the host shares its home.

    def start(self, spec: TrialSpec, step: Step) -> None:
        originals = {"suite_dir": spec.suite_dir}
        if "workloads" in names_in(spec.suite.model_dump()):
            originals["workloads"] = spec.workloads
        copies = {key: f"copies/{folder.name}-{digest(folder, 8)}" for key, folder in originals.items()}
        request = {
            "trial_id": spec.id,
            "step": step,
            "spec": spec.model_copy(update={key: Path(copy) for key, copy in copies.items()}).as_json(),
            "confidential": json.dumps(spec.confidential.model_dump()),
        }
        needs_copies = step != "restore" and not spec.refused
        answer = self._ask("start", **request, copies=list(copies.values()) if needs_copies else [])
        if "manifests" in answer:
            for key, copy in copies.items():
                self._update(originals[key], copy, answer["manifests"][copy], spec.defined_in)
            self._ask("start", **request, copies=[])

    def follow(self, trial_id: str, step: Step, log: StepLog, stop: Callable[[], bool]) -> StepResult | None:
        request = {"verb": "follow", "trial_id": trial_id, "step": step, "offset": log.offset}
        with suppress(Stopped), self._serving(request, stop=stop) as (call, answer):
            call.is_following = True
            while "log" in answer:
                log.add(answer["log"], answer["offset"])
                answer = self._checked(call.answer(stop))
            return StepResult(**answer["ending"])
        return None

    def cancel(self, trial_id: str, reason: str) -> None:
        self._ask("cancel", trial_id=trial_id, reason=reason)

    def fetch(self, trial_id: str, into: Path) -> None:
        with self._serving({"verb": "fetch", "trial_id": trial_id}) as (call, answer):
            if not answer["is_found"]:
                raise FileNotFoundError(f"{self._name} has no folder of {trial_id}")
            with tarfile.open(fileobj=cast(IO[bytes], call), mode="r|") as archive:
                archive.extractall(into, filter="data")

    def discard(self, trial_id: str) -> None:
        self._ask("discard", trial_id=trial_id)

    def diagnose(self) -> list[Check]:
        answer = self._ask("diagnose", entry=self._entry.model_dump(mode="json", exclude={"hours"}))
        return [Check(**check) for check in answer["checks"]]

    def restore(self, cancelling: str | None = None) -> StepResult:
        return StepResult(**self._ask("restore", cancelling=cancelling)["ending"])

    def _update(self, folder: Path, copy: str, on_host: dict[str, str], defined_in: Path | None) -> None:
        wanted = folders.folder_manifest(folder, self._settings, [defined_in] if defined_in else [])
        changed = [name for name, state in wanted.items() if on_host.get(name) != state]
        if wanted != on_host or not wanted:
            log.info("Copying %d files of %s to %s", len(changed), folder, self._name)
            self._ask("put", lambda tar: folders.write_tar(folder, changed, tar), copy=copy, manifest=wanted)

    def _ask(self, verb: str, payload: Payload | None = None, /, **arguments: Any) -> Any:
        with self._serving({"verb": verb, **arguments}, payload) as (_, answer):
            return answer

    @contextmanager
    def _serving(
        self,
        request: dict[str, Any],
        payload: Payload | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[Call, Any]]:
        """The call and its first answer. A host that lacks this version of the host side gets it first."""
        for _ in range(2):
            is_quick = request["verb"] not in _WAITING_VERBS
            with calling(self._channel, ["serve", self._holder], is_quick) as call:
                call.send(lambda stream: stream.write(json.dumps(request).encode() + b"\n"))
                if payload:
                    call.send(payload, is_last=True)
                answer = self._checked(call.answer(stop))
                if "lacks_host_side_for" not in answer:
                    yield call, answer
                    return
            self._install(**answer["lacks_host_side_for"])
        raise HostUnavailable(
            f"{self._name} lost the host side as soon as it was copied; check its home folder."
        )

    def _install(self, python: str, machine: str) -> None:
        packed = bundle.bundle(self._settings.home, python, machine)
        log.info("Copying the host side to %s (%.1f MB)", self._name, packed.stat().st_size / 1e6)
        with calling(self._channel, ["install"]) as call, packed.open("rb") as file:
            call.send(lambda stream: shutil.copyfileobj(file, stream), is_last=True)
            self._checked(call.answer())

    def _checked(self, answer: Any) -> Any:
        if "error" in answer:
            raise HostUnavailable(f"{self._name}: {answer['error']}")
        return answer
