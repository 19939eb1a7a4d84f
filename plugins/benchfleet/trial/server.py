"""The host's end of a remote backend: one request on standard input, and its answer on standard output."""

from __future__ import annotations

import errno
import json
import os
import select
import shutil
import socket
import sys
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from benchfleet.settings import Settings
from benchfleet.trial.mailbox import Step, StepMailbox, locked

Manifest = Mapping[str, str]
"""Each file's name, and a text that changes when the file does."""


def serve(program: Sequence[str]) -> None:
    request = json.loads(sys.stdin.buffer.readline())
    settings = Settings.from_env()
    try:
        verbs = _Verbs(replace(settings, home=own_home(settings.home)), program)
        _say(getattr(verbs, request.pop("verb"))(**request))
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = f"Free some space in {settings.home}" if is_full else f"Check {settings.home}"
        _say({"error": f"{error}. {fix} there, or set BENCHFLEET_HOME there to another folder."})


def own_home(home: Path) -> Path:
    """Machines often share a home folder, and must not share a lock, a journal or idle baselines.

    The first to ask takes the folder itself, so that `benchfleet measure` on it takes turns with its trials.
    """
    claim, hostname = home / "node", socket.gethostname()
    if not claim.is_symlink():
        home.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            claim.symlink_to(hostname)
    return home if str(claim.readlink()) == hostname else home / "nodes" / hostname


class _Verbs:
    def __init__(self, settings: Settings, program: Sequence[str]) -> None:
        self._settings, self._folder, self._program = settings, settings.home / "host", program

    def start(self, trial_id: str, step: Step, spec: str, confidential: str, copies: list[str]) -> Any:
        """`copies` may be out of date. A trial that is under way keeps the ones that it began with."""
        desk = self._desk(trial_id)
        if copies and not desk.is_open():
            return {"manifests": {name: manifest_of(self._folder / name) for name in copies}}
        desk.start(step, spec, confidential, self._program, os.environ)
        return {}

    def put(self, copy: str, manifest: dict[str, str]) -> Any:

        with self._between_steps():
            update_copy(self._folder / copy, manifest, sys.stdin.buffer)
        return {}

    def follow(self, trial_id: str, step: Step, offset: int) -> Any:
        _say({"log": "", "offset": offset})  # Tells a connection that worked from one that never did.
        ending = self._desk(trial_id).follow(
            step,
            offset,
            lambda text, offset: _say({"log": text, "offset": offset}),
            # Standard input ends when the connection does.
            lambda seconds: bool(select.select([sys.stdin], [], [], seconds)[0]),
        )
        return {"ending": ending and ending._asdict()}

    def cancel(self, trial_id: str, reason: str) -> Any:
        self._desk(trial_id).cancel(reason)
        return {}

    def fetch(self, trial_id: str) -> Any:
        import tarfile

        with self._between_steps():
            _say({"is_found": (folder := self._folder / "outbox" / trial_id).is_dir()})
            if folder.is_dir():
                with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
                    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                        archive.add(path.resolve(), str(path.relative_to(folder)))
        return {}

    def discard(self, trial_id: str) -> Any:
        shutil.rmtree(self._folder / "outbox" / trial_id, ignore_errors=True)
        return {}

    def diagnose(self, entry: dict[str, Any]) -> Any:
        from benchfleet.suite.fleet import Host
        from benchfleet.trial import steps

        return {"checks": [asdict(check) for check in steps.diagnose_host(self._settings, Host(**entry))]}

    def restore(self, cancelling: str | None) -> Any:
        from benchfleet.trial import steps

        return {"ending": steps.restore_host(self._settings, cancelling)._asdict()}

    def _desk(self, trial_id: str) -> StepMailbox:
        return StepMailbox(self._folder, trial_id, os.environ.get("_BENCHFLEET_HOLDER", ""))

    def _between_steps(self) -> Any:
        """Copying would disturb a job that another campaign is measuring."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return locked(self._folder / "lock")


def _say(answer: Any) -> None:
    sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
    sys.stdout.buffer.flush()


def manifest_of(copy: Path) -> Manifest:
    """As it was sent. A file that has gone since is left out, so that it is sent again."""
    with suppress(FileNotFoundError, ValueError):
        sent = json.loads(_manifest_file(copy).read_bytes())
        return {
            name: state
            for name, state in sent.items()
            if (copy / name).is_symlink() or (copy / name).exists()
        }
    return {}


def update_copy(copy: Path, manifest: Manifest, changed: IO[bytes]) -> None:
    """`changed` is a tar stream. What jobs have written into the copy stays."""
    earlier = manifest_of(copy)
    kept = {name: state for name, state in earlier.items() if manifest.get(name) == state}
    copy.mkdir(parents=True, exist_ok=True)
    _manifest_file(copy).write_text(json.dumps(kept))  # So that a copy that is cut short is taken up again.
    for name in sorted(earlier.keys() - kept.keys(), reverse=True):
        if (path := copy / name).is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    with tarfile.open(fileobj=changed, mode="r|", errorlevel=2) as archive:
        archive.extraction_filter = lambda member, _: member  # A link to the host's data may lead anywhere.
        archive.extractall(copy)
    _manifest_file(copy).write_text(json.dumps(manifest))


def _manifest_file(copy: Path) -> Path:
    return copy.with_name(f"{copy.name}.json")
