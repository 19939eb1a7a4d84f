"""Downloads, build steps and data disks."""

from __future__ import annotations

import base64
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from benchfleet.errors import BenchfleetError
from benchfleet.schema.raw_format import sha256_of
from benchfleet.suite.suite import BuildSteps, Disk, Download
from benchfleet.trial.host import helper
from benchfleet.trial.host.tuning import install_commands, run_as_root
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext
from benchfleet.trial.secrets import without_login

_STALL_TIMEOUT_S = 60


def download(resource: Download, cache: Cache) -> ReadyResource:
    """Fetches a file into the cache, and checks its SHA-256."""
    name = PurePosixPath(unquote(urlsplit(resource.url).path)).name.lstrip(".") or "download"
    expected = resource.sha256.lower()

    def fetch(folder: Path) -> None:
        _fetch(resource.url, folder / name)
        if (actual := sha256_of(folder / name)) != expected:
            (folder / name).unlink()
            raise BenchfleetError(f"{resource.url} has sha256 {actual}, not {expected}; correct one of them")
        (folder / ".state").write_text(_state(folder / name))

    def untouched(folder: Path) -> bool:
        return (folder / name).exists() and (folder / ".state").read_text() == _state(folder / name)

    folder, reused = cache.folder([name, expected], fetch, untouched)
    return ReadyResource(str(folder / name), f"{resource.url} with sha256 {expected}", reused)


def build(resource: BuildSteps, cache: Cache, context: ResourceContext) -> ReadyResource:
    """Runs build steps in a folder of the cache, unless they and their inputs are unchanged."""
    source = context.suite_dir / resource.copy_from if resource.copy_from else None
    inputs = {*_named_paths(resource, context), *filter(None, [source])}
    contents = {str(path): cache.digest_of(path) for path in inputs}

    def make(folder: Path) -> None:
        if source:
            shutil.copytree(source, folder, symlinks=True, dirs_exist_ok=True)
        for step in resource.steps:
            context.run(*step, cwd=folder)

    folder, reused = cache.folder([resource.steps, source, contents], make)
    return ReadyResource(str(folder), f"built in {folder}", reused)


def mount(resource: Disk, context: ResourceContext) -> ReadyResource:
    """Mounts a disk read-only, through the privileged helper."""
    if "mount" not in context.entry.allow:
        raise BenchfleetError(f"{resource.disk} may not be mounted; add `mount` to the host's `allow` list")
    point = helper.mount_point(resource.disk)
    reused = _mounted_at(point) is not None
    if not reused and (refusal := run_as_root("mount", resource.disk)):
        raise BenchfleetError(
            f"{resource.disk} was not mounted: {refusal}. To permit it: {install_commands()}"
        )
    if _mounted_at(point) != (Path(resource.disk).resolve(), True):
        raise BenchfleetError(f"{point} is not {resource.disk}, read-only; unmount what is there")
    return ReadyResource(str(point), f"{resource.disk} read-only at {point}", reused)


def _named_paths(resource: BuildSteps, context: ResourceContext) -> list[Path]:
    """Returns the paths in the suite's folder that the steps name, as an argument or inside one."""
    words, folder = [word for step in resource.steps for word in step], re.escape(str(context.suite_dir))
    texts = [
        text for word in words for rest in (".*", r"[^\s'\";*]*") for text in re.findall(folder + rest, word)
    ]
    return [Path(text) for text in texts if os.path.exists(text)]  # noqa: PTH110 (a script is too long a name)


def _mounted_at(point: Path) -> tuple[Path, bool] | None:
    """Returns the device that is mounted at a folder, and whether it is read-only."""
    for line in reversed((helper.ROOT / "proc/mounts").read_text().splitlines()):
        device, folder, _, options = line.split()[:4]
        if folder == str(point):
            return Path(device).resolve(), "ro" in options.split(",")
    return None


def _state(file: Path) -> str:
    state = file.stat()
    return f"{state.st_size} {state.st_mtime_ns}"


def _fetch(url: str, target: Path) -> None:
    # Not httpx, which logs each URL with its credentials.
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    parts = urlsplit(url)
    try:
        request = Request(without_login(url))
        if parts.username:
            login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
            request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
        with urlopen(request, timeout=_STALL_TIMEOUT_S) as response, target.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, HTTPException, ValueError) as error:
        raise BenchfleetError(f"fetching {url} failed: {error}") from None
