"""The folder of one trial, as `benchfleet measure` or the host side left it. It is only ever read."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from benchfleet.backends.driver import seal_folder
from benchfleet.quality.rules import forget_verdict
from benchfleet.schema import raw_format
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import (
    EVENTS_FILE,
    MEASUREMENT_FILE,
    NODES_FOLDER,
    RECORD_FILE,
    SAMPLE_FILES,
    node_folder,
)
from benchfleet.schema.record import Record
from benchfleet.store.raw import seal_spools

ORIGINAL_FILE = "as_measured.json"
"""The folder's own `measurement.json`, kept beside the one that has the import's names."""
_KEPT_FILES = "files"
_SPOOLS = tuple(str(Path(name).with_suffix(".csv")) for name in SAMPLE_FILES)
_FIGURES_COME_FROM = (RECORD_FILE, EVENTS_FILE, raw_format.PROBE_FILE, *SAMPLE_FILES, *_SPOOLS)
_OTHER_RAW_FILES = (
    raw_format.SPEC_FILE,
    raw_format.OUTPUT_FILE,
    raw_format.HOOKS_FILE,
    raw_format.TRACE_FILE,
)


def folders_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield from [path.parent] if path.name == MEASUREMENT_FILE else ()
    for folder, subfolders, names in os.walk(path):
        is_trial = MEASUREMENT_FILE in names
        own = (_KEPT_FILES, NODES_FOLDER) if is_trial else ()
        subfolders[:] = sorted(name for name in subfolders if name not in own)
        if is_trial or {raw_format.OUTPUT_FILE, EVENTS_FILE} <= set(names):
            yield Path(folder)


@dataclass(frozen=True)
class MeasurementFolder:
    path: Path
    trial: Measurement
    """As its host made it, with no verdict."""

    @classmethod
    def read(cls, path: Path) -> Self:
        file = path / MEASUREMENT_FILE
        if not file.exists():
            raise ValueError(f"there is no {MEASUREMENT_FILE}; its trial is still running, or was killed")
        trial = raw_format.decode(file.read_bytes(), str(file))
        forget_verdict(trial)
        return cls(path, trial)

    @contextmanager
    def as_one_trial(self) -> Iterator[Self]:
        """Nodes' own folders, rank 0's at the top and the others' under `nodes/`, become one in a copy."""
        if self.trial.node_rank is None:
            yield self
            return
        with TemporaryDirectory(prefix="benchfleet-") as scratch:
            for rank in range(self.trial.node_count or 1):
                part, copy = self._part(rank), Path(scratch, node_folder(rank))
                for name, path in part._present([*part._listed(), MEASUREMENT_FILE]).items():
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy / name)
            whole = seal_folder(folder := Path(scratch).resolve())
            (folder / MEASUREMENT_FILE).write_bytes(raw_format.encode(whole))
            yield type(self)(folder, whole)

    def altered_files(self) -> list[str]:
        """The inputs of the figures that are gone, or are not of the size that their host wrote."""
        inputs = self._on_each_node(_FIGURES_COME_FROM)
        found = {name: path.stat().st_size for name, path in self._present(inputs).items()}
        listed = self.trial.files
        return [name for name in inputs if name in listed and found.get(name) != listed[name]]

    def raw_files(self, scratch: Path) -> dict[str, Path]:
        """By their names in the store. Spools become Parquet files in `scratch`.

        Nothing else is taken, since `measure --out` may name a folder that holds the user's other files.
        """
        files = self._present(self._listed())
        if spools := [name for name in _SPOOLS if name in files]:
            for name in spools:
                shutil.copyfile(files.pop(name), scratch / name)
            seal_spools(scratch, self._started_s())
            files |= {name: scratch / name for name in SAMPLE_FILES if (scratch / name).exists()}
        return files | {ORIGINAL_FILE: self.path / MEASUREMENT_FILE}

    def _part(self, rank: int) -> Self:
        path = self.path / node_folder(rank)
        part = self.read(path) if (path / MEASUREMENT_FILE).exists() else None
        own = self.trial.trial_id, self.trial.nodes, rank
        if part is None or (part.trial.trial_id, part.trial.nodes, part.trial.node_rank) != own:
            raise ValueError(
                f"the trial ran on {self.trial.nodes}, and the folder of rank {rank} is not in its place; "
                f"import rank 0's folder, with each other node's in it as {NODES_FOLDER}/RANK"
            )
        if altered := part.altered_files():
            raise ValueError(f"{node_folder(rank)}{altered[0]} is cut or gone; copy it from its node again")
        return part

    def _listed(self) -> list[str]:
        folders = self._on_each_node([_KEPT_FILES])
        paths = (path for folder in folders for path in sorted((self.path / folder).rglob("*")))
        kept = (name for path in paths if (name := str(path.relative_to(self.path))) in self.trial.files)
        others_own = self._on_each_node([MEASUREMENT_FILE])[1:]
        return [*self._on_each_node((*_FIGURES_COME_FROM, *_OTHER_RAW_FILES)), *others_own, *kept]

    def _on_each_node(self, names: Sequence[str]) -> list[str]:
        return [
            node_folder(rank) + name for rank in range(len(self.trial.node_results) or 1) for name in names
        ]

    def _present(self, names: Sequence[str]) -> dict[str, Path]:
        """A link could lead to any file of the importing machine, so none is followed."""
        paths = {name: self.path / name for name in names}
        return {name: path for name, path in paths.items() if path.is_file() and path.resolve() == path}

    def _started_s(self) -> float | None:
        if not (path := self.path / RECORD_FILE).exists():
            return None
        return raw_format.decode_as(Record, path.read_bytes(), str(path)).started_s
