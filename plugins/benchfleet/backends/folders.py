"""The folders that are copied to a remote host, and what of them is left out."""

import re
import stat
import tarfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

from benchfleet.backends.bundle import unowned
from benchfleet.errors import BadInput
from benchfleet.settings import Settings
from benchfleet.suite.project import suite_files
from benchfleet.suite.yaml_file import MAX_FILE_BYTES

MAX_BYTES = 200_000_000
MAX_FILES = 20_000
_SUITE = re.compile(rb"""^jobs\s*:|^\{.*"jobs"\s*:""", re.MULTILINE)


def folder_manifest(folder: Path, settings: Settings, defined_in: Collection[Path] = ()) -> dict[str, str]:
    """Suites' own files are left out, as is the DAG that a trial is `defined_in`: they hold `env` values."""
    left_out = {settings.home, *suite_files(settings.include), *defined_in}
    found: dict[str, str] = {}
    total_bytes = 0
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            state = path.lstat()
            is_folder = stat.S_ISDIR(state.st_mode)
            if (
                path in left_out
                or _is_private(path, path.parent == folder)
                or (is_folder and (path / "pyvenv.cfg").exists())
            ):
                continue
            if is_folder:
                pending.append(path)
                found[str(path.relative_to(folder))] = "folder"
            elif stat.S_ISREG(state.st_mode) or stat.S_ISLNK(state.st_mode):
                total_bytes += state.st_size
                found[str(path.relative_to(folder))] = f"{state.st_size} {state.st_mtime_ns} {state.st_mode}"
            if total_bytes > MAX_BYTES or len(found) > MAX_FILES:
                raise BadInput(
                    f"{folder} is copied to SSH hosts, and is past the limit of {MAX_BYTES // 10**6} MB or "
                    f"{MAX_FILES:,} files at {path}; move the suite to a folder of its own, and make data "
                    "a resource or give its path on the host"
                )
    return found


def _is_private(path: Path, is_at_top: bool) -> bool:
    """Or of no use to a job. A repository further down keeps its `.git`, so that a host can clone it."""
    if path.name.startswith(".env") or path.name == "__pycache__":
        return True
    if is_at_top and path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        with path.open("rb") as file:
            return _SUITE.search(file.read(MAX_FILE_BYTES)) is not None
    return is_at_top and path.name.startswith(".") and path.name != ".dockerignore"


def write_tar(folder: Path, names: Iterable[str], stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for name in sorted(names):
            archive.add(folder / name, name, recursive=False, filter=unowned)
