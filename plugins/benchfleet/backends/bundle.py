"""What is copied to a remote host: the host side with its libraries, and the suite's folders."""

import hashlib
import logging
import re
import stat
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import IO

from filelock import FileLock

from benchfleet.atomic import replacing
from benchfleet.backends.base import HostUnavailable
from benchfleet.errors import BadInput
from benchfleet.settings import Settings
from benchfleet.suite.files import MAX_FILE_BYTES, suite_files

log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parents[1]
_REQUIREMENTS = _PACKAGE / "trial/requirements.txt"
_SOURCES = (
    *(f"{name}.py" for name in ("__init__", "atomic", "clock", "errors", "settings")),
    *(f"{name}/**/*.py" for name in ("schema", "suite", "trial")),
)
_MAIN = """\
import os
import shlex
import sys

# In a pod, this runs on a Python that was brought in and ignores the image's settings. Jobs get the image's.
python = shlex.split(os.environ.get("_BENCHFLEET_INTERPRETER", "")) or [sys.executable]
if len(python) > 1:
    sys.executable = os.environ["_BENCHFLEET_PYTHON"]
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))

# This folder comes first, whatever the host has. Only NVML's binding can be replaced through PYTHONPATH, as
# an unusual driver may need, so it goes just before the standard library.
folder = sys.path[0]
sys.path.insert(next(n for n, entry in enumerate(sys.path) if entry.endswith(".zip")), folder + "/nvml")

from benchfleet.trial.__main__ import main

main([*python, folder], sys.argv[1:])
"""
MAX_BYTES = 200_000_000
_MAX_FILES = 20_000
_SUITE = re.compile(rb"""^jobs\s*:|^\{.*"jobs"\s*:""", re.MULTILINE)


@cache
def version() -> str:
    """Returns a digest of the host side's code, so that an edited checkout is copied again."""
    contents = [_MAIN.encode(), *(path.read_bytes() for path in (_REQUIREMENTS, *sources()))]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12]


def sources() -> list[Path]:
    """Returns the files of this package that are copied to a host."""
    return sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))


def bundle(home: Path, python: str, machine: str) -> Path:
    """Returns the host side's .tar.gz for one Python and processor. `python3 FOLDER` runs what it holds."""
    folder = home / "bundles"
    path = folder / f"{version()}-{python}-{machine}.tar.gz"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not path.exists():
            for outdated in folder.glob(f"*-{python}-{machine}.tar.gz"):
                outdated.unlink()
            _pack(_libraries(folder, python, machine), path)
    return path


def _libraries(folder: Path, python: str, machine: str) -> Path:
    requirements_digest = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:12]
    libraries = folder / f"libraries-{requirements_digest}-{python}-{machine}"
    if libraries.is_dir():
        return libraries
    log.info("Fetching the host side's libraries for Python %s on %s", python, machine)
    pip = [sys.executable, "-I", "-m", "pip", "install", "--no-input", "--no-user", "-r", str(_REQUIREMENTS)]
    pip += ["--only-binary=:all:", "--no-deps", "--no-compile", f"--python-version={python}"]
    pip += [f"--platform={kind}_{machine}" for kind in ("manylinux2014", "manylinux_2_17")]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        target = Path(scratch, "libraries")
        done = subprocess.run([*pip, "--target", target], capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
            raise HostUnavailable(
                f"pip could not fetch the host side's libraries for Python {python} on {machine}: "
                f"{(errors or [done.stderr.strip()])[-1][-300:]} "
                f"Let this machine reach a package index, or put the wheels of {_REQUIREMENTS} "
                "in a folder that PIP_FIND_LINKS names."
            )
        target.rename(libraries)
    return libraries


def _pack(libraries: Path, path: Path) -> None:
    (libraries / "__main__.py").write_text(_MAIN)
    with replacing(path) as file, tarfile.open(fileobj=file, mode="w:gz", compresslevel=3) as archive:
        for library in sorted(libraries.iterdir()):
            if library.name != "bin":  # Its scripts name this machine's Python.
                name = "nvml/pynvml.py" if library.name == "pynvml.py" else library.name
                archive.add(library, name, filter=_unowned)
        for source in sources():
            archive.add(source, f"benchfleet/{source.relative_to(_PACKAGE)}", filter=_unowned)


def folder_manifest(folder: Path, settings: Settings, defined_in: Collection[Path] = ()) -> dict[str, str]:
    """Returns the files of a folder that are copied to a host, each with a text that changes when it does.

    Suites' own files are left out, as is the DAG that a trial is `defined_in`, because they hold `env`
    values.
    """
    left_out = {settings.home, *suite_files(settings.include), *defined_in}
    manifest: dict[str, str] = {}
    total_bytes = 0
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            state = path.lstat()
            is_folder = stat.S_ISDIR(state.st_mode)
            if path in left_out or _is_private(path, path.parent == folder):
                continue
            if is_folder and (path / "pyvenv.cfg").exists():
                continue
            if is_folder:
                pending.append(path)
                manifest[str(path.relative_to(folder))] = "folder"
            elif stat.S_ISREG(state.st_mode) or stat.S_ISLNK(state.st_mode):
                total_bytes += state.st_size
                manifest[str(path.relative_to(folder))] = (
                    f"{state.st_size} {state.st_mtime_ns} {state.st_mode}"
                )
            if total_bytes > MAX_BYTES or len(manifest) > _MAX_FILES:
                raise BadInput(
                    f"{folder} is copied to SSH hosts, and is past the limit of {MAX_BYTES // 10**6} MB or "
                    f"{_MAX_FILES:,} files at {path}; move the suite to a folder of its own, and make data "
                    "a resource or give its path on the host"
                )
    return manifest


def _is_private(path: Path, is_at_top: bool) -> bool:
    """Returns whether a path is private or useless to a job. A nested `.git` stays, for a host to clone."""
    if path.name.startswith(".env") or path.name == "__pycache__":
        return True
    if is_at_top and path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        with path.open("rb") as file:
            return _SUITE.search(file.read(MAX_FILE_BYTES)) is not None
    return is_at_top and path.name.startswith(".") and path.name != ".dockerignore"


def write_tar(folder: Path, names: Iterable[str], stream: IO[bytes]) -> None:
    """Writes the named files of a folder to a stream, as a tar archive."""
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for name in sorted(names):
            archive.add(folder / name, name, recursive=False, filter=_unowned)


def _unowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Returns a member owned by root. Unpacked by root, it would go to whoever has this user's number."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
