"""The folder by which the probe reaches a job's Python, and by which its log comes back."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from benchfleet.schema.raw_format import PROBE_FILE, TRACE_FILE
from benchfleet.suite.job import Probe
from benchfleet.trial.probe.reading import Line

_LARGEST_TRACE_BYTES = 50e6


class ProbeFolder:
    """The folder `.probe` in a trial's folder, which containers mount too."""

    def __init__(self, trial_dir: Path, probe: Probe | None, mode: str | None = None) -> None:
        self.options = None if probe is None else probe.model_dump(exclude_none=True)
        self._mode, self._is_in_use = mode, False
        self.path = trial_dir / ".probe"
        self._out = self.path / "out"

    def fill(self) -> None:
        """Copies the probe and its options into the folder, if the job is to be probed."""
        if self.options is None:
            return
        self._is_in_use = True
        here = Path(__file__).parent
        self._out.mkdir(parents=True, exist_ok=True)
        for source in (here / "sitecustomize.py", *here.glob("inside/**/*.py")):
            (copy := self.path / source.relative_to(here)).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(source, copy)
        (self.path / "options.json").write_text(json.dumps(self.options | {"mode": self._mode}))
        # A container's user can be anyone.
        for path in (self.path, *self.path.rglob("*")):
            path.chmod(0o1777 if path == self._out else 0o755)

    def env(self, python_path: Callable[[], str | None]) -> dict[str, str]:
        """Returns the variables that load the probe, between `fill` and `collect`, and otherwise none.

        `python_path` returns the PYTHONPATH that the job would have had.
        """
        if not self._is_in_use:
            return {}
        return {"PYTHONPATH": os.pathsep.join(filter(None, (str(self.path), python_path())))}

    def collect(self, folder: Path) -> None:
        """Joins the processes' logs as `probe.jsonl` in `folder`, if any process loaded the probe."""
        self._is_in_use = False
        if not (self._out / "attached").exists():
            return
        files = [path for path in sorted(self._out.iterdir()) if path.is_file() and not path.is_symlink()]
        with (folder / PROBE_FILE).open("wb") as collected:
            for path in files:
                if path.suffix == ".jsonl":
                    # A process that was killed can leave half a line.
                    with path.open("rb") as lines, suppress(ValidationError):
                        for line in lines:
                            Line.model_validate_json(line)
                            collected.write(line.rstrip() + b"\n")
                elif path.name == TRACE_FILE and path.stat().st_size <= _LARGEST_TRACE_BYTES:
                    shutil.copyfile(path, folder / TRACE_FILE)
