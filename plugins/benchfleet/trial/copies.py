"""A remote host's copies of the folders that a job names, such as its suite's."""

from __future__ import annotations

import json
import shutil
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

Manifest = Mapping[str, str]
"""Each file's name, and a text that changes when the file does."""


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
