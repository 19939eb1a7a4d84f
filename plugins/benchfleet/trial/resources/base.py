"""What every kind of resource uses: its context, the running of commands, and the cache."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from filelock import FileLock
from pydantic import BaseModel

from benchfleet.atomic import write_atomically
from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import Action
from benchfleet.schema.raw_format import sha256_of
from benchfleet.suite.base import digest
from benchfleet.suite.fleet import Host
from benchfleet.trial.launch.base import TRIAL_ID_VARIABLE
from benchfleet.trial.launch.docker import DockerClients
from benchfleet.trial.secrets import Secrets

LAST_LINES = 15
_KEPT_BYTES = 2**20
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
KEEP_UNUSED_S = 14 * 86_400
KEEP_OF_ONE_USER = 4
"""A bisection's case has a version for each commit, and returns to only a few of them."""


@dataclass(frozen=True)
class ResourceContext:
    """The machine and campaign that resources are made for, with the means to make them."""

    home: Path
    entry: Host
    campaign_id: str
    trial_id: str
    suite_dir: Path
    env: Mapping[str, str]
    """The whole environment of git, pip and build steps."""
    secrets: Secrets
    docker: DockerClients
    registry_login: Callable[[str], tuple[str, str]] | None = None
    """A Connection's user and password, for a private image where there is no Docker engine."""

    def engine(self, connection_id: str | None = None) -> Any:
        """Returns a client of the host's Docker engine, logged in to the Connection's registry."""
        return self.docker(self.entry.docker_url, connection_id)

    def login(self, connection_id: str | None) -> tuple[str, str] | None:
        """Returns the user and password of a registry's Connection, if one is named."""
        return self.registry_login(connection_id) if connection_id and self.registry_login else None

    def run(self, *command: str | Path, cwd: Path | None = None, timeout_s: float | None = None) -> str:
        """Runs a command, in the suite's folder unless told, and returns the end of its standard output."""
        shown = shlex.join(map(str, command))
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=cwd or self.suite_dir,
                    env={**self.env, **_NO_PROMPTS, TRIAL_ID_VARIABLE: self.trial_id},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise BenchfleetError(f"`{shown}` can't start: {error.filename}: {error.strerror}") from None
            try:
                if process.wait(timeout_s) == 0:
                    return _last_output(stdout)
                failure = f"exited with {process.returncode}"
            except subprocess.TimeoutExpired:
                failure = f"took over {timeout_s:g} s"
            finally:
                with suppress(ProcessLookupError, PermissionError):  # Whatever it left running goes too.
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            tails = (_last_output(file).splitlines()[-LAST_LINES:] for file in (stdout, stderr))
            raise BenchfleetError("\n".join([f"`{shown}` {failure}", *chain(*tails)]))


@dataclass(frozen=True)
class ReadyResource:
    """One resource that has been made or found on this machine. `value` fills in its placeholder."""

    value: str
    detail: str
    reused: bool
    image_digest: str | None = None
    commit: str | None = None
    packages: dict[str, str] | None = None


class ProvidedResources(BaseModel):
    """All of a case's resources, and what the measurement records of them."""

    values: dict[str, str] = {}
    """The value of each resource's placeholder."""
    image_id: str | None = None
    image_digest: str | None = None
    """`sha256:…` in its registry. An image that was built or loaded on the host has only an id."""
    commits: dict[str, str] = {}
    packages: dict[str, dict[str, str]] = {}
    actions: list[Action] = []


def _last_output(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read().decode(errors="replace").strip()


@dataclass(frozen=True)
class Cache:
    """The versions of one resource: folders that are made once for their inputs, and used only if whole.

    The folder is resources/NAME/KEY/ATTEMPT/, and resources/NAME/KEY/made names the attempt that finished.
    """

    home: Path
    name: str
    salt: Any = None
    """What every version depends on besides its own inputs."""
    user: str = ""
    """The campaign and case that ask. Of the versions that nobody else has used, only their latest stay."""

    def key(self, inputs: Any) -> str:
        """Returns the name of the version that these inputs give."""
        return digest([self.salt, inputs])

    def folder(
        self,
        inputs: Any,
        make: Callable[[Path], object],
        intact: Callable[[Path], bool] = Path.is_dir,
        discard: Callable[[str], object] = lambda key: None,
    ) -> tuple[Path, bool]:
        """Returns the folder for these inputs, filled by `make` if needed, and whether it was reused.

        `discard` gets the key of each version that is removed, to free what that has outside its folder.
        """
        versions = self.home / "resources" / self.name
        version = versions / self.key(inputs)
        marker, user = version / "made", version / f"only-for-{digest(self.user)}"
        versions.mkdir(parents=True, exist_ok=True)
        with FileLock(versions / ".lock"):
            if marker.exists() and intact(folder := version / marker.read_text()):
                marker.touch()
                for other_user in set(version.glob("only-for-*")) - {user}:
                    other_user.unlink()
                return folder, True
            marker.unlink(missing_ok=True)
            for unused in _unused(versions, user.name):
                (unused / "made").unlink(missing_ok=True)
                discard(unused.name)
                shutil.rmtree(unused, ignore_errors=True)
            # Made in place, since builds embed their path, and in a new one, which no orphan writes to.
            folder = version / uuid4().hex[:8]
            folder.mkdir(parents=True)
            make(folder)
            if self.user:
                user.touch()
            os.sync()  # Or a power cut could leave the marker without the files.
            write_atomically(marker, folder.name.encode())
            return folder, False

    def digest_of(self, path: Path, includes: Callable[[Path], bool] = lambda _: True) -> str:
        """Returns a digest of a file, or of the files in a folder that `includes` accepts."""
        if self.holds(path):
            return str(path)
        path = path.resolve()
        paths = [path] if path.is_file() else path.rglob("*")
        return self.digest_of_files(path, (each for each in paths if includes(each.relative_to(path))))

    def digest_of_files(self, root: Path, paths: Iterable[Path]) -> str:
        """Returns a digest of files' names, modes and bytes. They are read again only if one was touched."""
        holds_home = self.home.is_relative_to(root)
        states = {
            path: path.lstat()
            for path in sorted(paths)
            if not (holds_home and path.is_relative_to(self.home))
        }
        touched = [(path, state.st_ino, state.st_size, state.st_ctime_ns) for path, state in states.items()]
        memo_file = self.home / "resources" / ".contents" / digest(root)
        with suppress(FileNotFoundError):
            touched_digest, result = memo_file.read_text().split()
            if touched_digest == digest(touched):
                return result
        result = digest([(path.relative_to(root), states[path].st_mode, _bytes_of(path)) for path in states])
        # A file can change twice within one tick of the file system's clock.
        if all(time.time() - state.st_ctime > 2 for state in states.values()):
            write_atomically(memo_file, f"{digest(touched)} {result}".encode())
        return result

    def holds(self, path: Path) -> bool:
        """Returns whether a path is in the cache, where its name stands for its contents."""
        return path.is_relative_to(self.home / "resources")


def _bytes_of(path: Path) -> str | None:
    if path.is_symlink():
        return str(path.readlink())
    return sha256_of(path) if path.is_file() else None


def _unused(versions: Path, user_file: str) -> list[Path]:
    """Returns the versions to remove before one is added: the unfinished, the old, and one user's surplus."""
    used_s = {marker.parent: marker.stat().st_mtime for marker in versions.glob("[!.]*/made")}
    own = sorted((each for each in used_s if (each / user_file).exists()), key=used_s.__getitem__)
    surplus = own[: 1 - KEEP_OF_ONE_USER]
    return [
        version
        for version in versions.glob("[!.]*")
        if version in surplus or time.time() - used_s.get(version, 0) > KEEP_UNUSED_S
    ]
