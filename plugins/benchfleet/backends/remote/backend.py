"""The backend for one remote machine, and its calls over a channel."""

import json
import logging
import os
import select
import shutil
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from benchfleet.backends import bundle
from benchfleet.backends import bundle as folders
from benchfleet.backends.base import Backend, HostUnavailable, HostUnreachable, StepLog
from benchfleet.backends.remote import bootstrap
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.fleet import Host
from benchfleet.suite.placeholders import names_in
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.mailbox import Step, StepResult
from benchfleet.trial.server import claim_home
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
_STOP_POLL_S = 0.25
LONGEST_SILENCE_S = 120
_LOAD = (
    "import sys; sys.path = list(filter(None, sys.path)); "  # The user's home may hold a json.py.
    'exec(open(0, "rb", 0, closefd=False).readline())'  # Unbuffered, since the host side reads on from there.
)
_WAITING_VERBS = ("follow", "put", "fetch", "restore")
"""These wait for a job, which can take any time."""
_Payload = Callable[[IO[bytes]], object]


@dataclass
class Pipe:
    """A command that has been started on the machine."""

    stdin: IO[bytes]
    stdout: IO[bytes]
    end: Callable[[], object]
    explain: Callable[[], HostUnavailable]
    """Returns the error for a command that has ended without an answer."""


Channel = Callable[[Sequence[str]], AbstractContextManager[Pipe]]
"""A way to run one machine's Python with these arguments."""


class _Stopped(Exception):
    """The caller gave up waiting for an answer."""


@dataclass
class _Call:
    """One command on the host. Its answers come as lines of JSON."""

    pipe: Pipe
    is_quick: bool
    """Whether its answer needs no waiting, so that a long silence means that the host hangs."""
    is_greeted: bool = False
    is_following: bool = False
    _unread: bytearray = field(default_factory=bytearray)

    def send(self, write: Callable[[IO[bytes]], object], is_last: bool = False) -> None:
        with suppress(ConnectionError):  # The answer, or the exit status, says why.
            write(self.pipe.stdin)
            self.pipe.stdin.flush()
            if is_last:  # `tarfile` reads ahead, and would wait for more.
                self.pipe.stdin.close()

    def answer(self, stop: Callable[[], bool] = lambda: False) -> Any:
        while not self.is_greeted:
            self.is_greeted = self._line(stop).strip() == bootstrap.GREETING.encode()
        return json.loads(self._line(stop))

    def read(self, size: int) -> bytes:
        """Returns the bytes that follow an answer, as a file does for `tarfile`."""
        if not self._unread:
            self._receive(lambda: False)
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken

    def _line(self, stop: Callable[[], bool]) -> bytes:
        while (end := self._unread.find(b"\n")) < 0:
            self._receive(stop)
        return self.read(end + 1)

    def _receive(self, stop: Callable[[], bool]) -> None:
        output = self.pipe.stdout.fileno()
        waiting = select.poll()  # `select.select` fails in a triggerer that has a thousand files open.
        waiting.register(output, select.POLLIN)
        asked_s = time.monotonic()
        while True:
            if stop():
                raise _Stopped
            if (self.is_quick or not self.is_greeted) and time.monotonic() - asked_s > LONGEST_SILENCE_S:
                self.pipe.end()
                raise self.pipe.explain()
            if waiting.poll(1000 * _STOP_POLL_S):
                break
        if not (received := os.read(output, 2**16)):
            error = self.pipe.explain()
            if isinstance(error, HostUnreachable):
                error.was_following = self.is_following
            raise error
        self._unread += received


@contextmanager
def _calling(channel: Channel, arguments: Sequence[str], is_quick: bool = True) -> Iterator[_Call]:
    """Runs `bootstrap` with these arguments, after the host side's version."""
    source = Path(bootstrap.__file__).read_bytes()
    with channel(["-c", _LOAD, bundle.version(), *arguments]) as pipe:
        call = _Call(pipe, is_quick)
        call.send(lambda stream: stream.write(f"exec({source!r})\n".encode()))
        yield call


class RemoteBackend(Backend):
    """The backend that puts the host side on one machine and calls it there. It needs no route back.

    `holder` names the process that starts the host side under a scheduler: see `pool.holder`.
    """

    def __init__(
        self, settings: Settings, name: str, entry: Host, channel: Channel, holder: str = ""
    ) -> None:
        self._settings, self._name, self._entry = settings, name, entry
        self._channel, self._holder = channel, holder
        claim_home(settings.home)  # This machine asks first, in case the host shares its home.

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
        with suppress(_Stopped), self._serving(request, stop=stop) as (call, answer):
            call.is_following = True
            while "log" in answer:
                log.add(answer["log"], answer["offset"])
                answer = self._checked(call.answer(stop))
            return StepResult(**answer["result"])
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
        return StepResult(**self._ask("restore", cancelling=cancelling)["result"])

    def _update(self, folder: Path, copy: str, on_host: dict[str, str], defined_in: Path | None) -> None:
        manifest = folders.folder_manifest(folder, self._settings, [defined_in] if defined_in else [])
        changed = [name for name, state in manifest.items() if on_host.get(name) != state]
        if manifest != on_host or not manifest:
            log.info("Copying %d files of %s to %s", len(changed), folder, self._name)
            self._ask(
                "put", lambda tar: folders.write_tar(folder, changed, tar), copy=copy, manifest=manifest
            )

    def _ask(self, verb: str, payload: _Payload | None = None, /, **arguments: Any) -> Any:
        with self._serving({"verb": verb, **arguments}, payload) as (_, answer):
            return answer

    @contextmanager
    def _serving(
        self,
        request: dict[str, Any],
        payload: _Payload | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[_Call, Any]]:
        """Yields a request's call and first answer. A host that lacks this host side gets it first."""
        for _ in range(2):
            is_quick = request["verb"] not in _WAITING_VERBS
            with _calling(self._channel, ["serve", self._holder], is_quick) as call:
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
        with _calling(self._channel, ["install"]) as call, packed.open("rb") as file:
            call.send(lambda stream: shutil.copyfileobj(file, stream), is_last=True)
            self._checked(call.answer())

    def _checked(self, answer: Any) -> Any:
        if "error" in answer:
            raise HostUnavailable(f"{self._name}: {answer['error']}")
        return answer
