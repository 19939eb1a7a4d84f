"""The host's end of a remote backend: one request on standard input, and its answer on standard output.

A request is a line of JSON, and so is an answer. A tar stream follows those of `put` and `fetch`. A copy is a
folder from Airflow's side, such as a suite's, and its manifest gives each file a text that changes with it.
"""

from __future__ import annotations

import errno
import json
import os
import select
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from benchfleet.settings import Settings
from benchfleet.trial.mailbox import HOLDER_VARIABLE, Step, StepMailbox, locked


def serve(program: Sequence[str]) -> None:
    """Answers the request on standard input. `program` is the command that runs the host side again."""
    request = json.loads(sys.stdin.buffer.readline())
    settings = Settings.from_env()
    try:
        requests = _Requests(replace(settings, home=claim_home(settings.home)), program)
        _answer(getattr(requests, request.pop("verb"))(**request) or {})
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = f"Free some space in {settings.home}" if is_full else f"Check {settings.home}"
        _answer({"error": f"{error}. {fix} there, or set BENCHFLEET_HOME there to another folder."})


def claim_home(home: Path) -> Path:
    """Returns this machine's own folder within a home that several machines may share.

    They must not share a lock, a journal or idle baselines. The first to ask takes the home itself, so that
    `benchfleet measure` on that machine takes turns with its trials.
    """
    claim, hostname = home / "node", socket.gethostname()
    if not claim.is_symlink():
        home.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            claim.symlink_to(hostname)
    return home if str(claim.readlink()) == hostname else home / "nodes" / hostname


class _Requests:
    """One method for each verb of a request. Most are the host's end of `Backend`'s method of that name."""

    def __init__(self, settings: Settings, program: Sequence[str]) -> None:
        self._settings, self._folder, self._program = settings, settings.home / "host", program

    def start(self, trial_id: str, step: Step, spec: str, confidential: str, copies: list[str]) -> Any:
        """Starts a step, or first returns the manifests of `copies` if the trial has yet to begin."""
        mailbox = self._mailbox(trial_id)
        if copies and not mailbox.is_open():
            return {"manifests": {name: _manifest_of(self._folder / name) for name in copies}}
        mailbox.start(step, spec, confidential, self._program, os.environ)
        return None

    def put(self, copy: str, manifest: dict[str, str]) -> None:
        with self._between_steps():
            _update_copy(self._folder / copy, manifest, sys.stdin.buffer)

    def follow(self, trial_id: str, step: Step, offset: int) -> Any:
        _answer({"log": "", "offset": offset})  # Tells a connection that worked from one that never did.
        result = self._mailbox(trial_id).follow(
            step,
            offset,
            lambda text, offset: _answer({"log": text, "offset": offset}),
            # Standard input ends when the connection does.
            lambda: bool(select.select([sys.stdin], [], [], 0)[0]),
        )
        return {"result": result and result._asdict()}

    def cancel(self, trial_id: str, reason: str) -> None:
        self._mailbox(trial_id).cancel(reason)

    def fetch(self, trial_id: str) -> None:
        import tarfile

        with self._between_steps():
            _answer({"is_found": (folder := self._mailbox(trial_id).trial_folder).is_dir()})
            if folder.is_dir():
                with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
                    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                        archive.add(path.resolve(), str(path.relative_to(folder)))

    def discard(self, trial_id: str) -> None:
        shutil.rmtree(self._mailbox(trial_id).trial_folder, ignore_errors=True)

    def diagnose(self, entry: dict[str, Any]) -> Any:
        from benchfleet.suite.fleet import Host
        from benchfleet.trial import steps

        return {"checks": [asdict(check) for check in steps.diagnose_host(self._settings, Host(**entry))]}

    def restore(self, cancelling: str | None) -> Any:
        from benchfleet.trial import steps

        return {"result": steps.restore_host(self._settings, cancelling)._asdict()}

    def _mailbox(self, trial_id: str) -> StepMailbox:
        return StepMailbox(self._folder, trial_id, os.environ.get(HOLDER_VARIABLE, ""))

    def _between_steps(self) -> Any:
        """Returns the host's lock, because copying would disturb a job that is being measured."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return locked(self._folder / "lock")


def _answer(answer: Any) -> None:
    sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
    sys.stdout.buffer.flush()


def _manifest_of(copy: Path) -> dict[str, str]:
    """Returns the manifest that was sent, without files that have gone since, so that they are sent again."""
    with suppress(FileNotFoundError, ValueError):
        sent = json.loads(_manifest_file(copy).read_bytes())
        return {name: state for name, state in sent.items() if os.path.lexists(copy / name)}
    return {}


def _update_copy(copy: Path, manifest: Mapping[str, str], changed: IO[bytes]) -> None:
    """Brings a copy up to `manifest` from a tar stream of the changed files. What jobs wrote there stays."""
    import tarfile

    earlier = _manifest_of(copy)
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
