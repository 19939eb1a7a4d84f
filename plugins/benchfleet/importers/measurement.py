"""Importing trials that benchfleet measured outside a campaign. They are stored as a campaign's own are."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from benchfleet.backends.driver import seal_folder
from benchfleet.importers.base import ImportOptions, Messages
from benchfleet.ingest.batch import Batch, stored_trials
from benchfleet.quality.rules import forget_verdict
from benchfleet.schema import raw_format
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import (
    EVENTS_FILE,
    HOOKS_FILE,
    MEASUREMENT_FILE,
    NODES_FOLDER,
    OUTPUT_FILE,
    PROBE_FILE,
    RECORD_FILE,
    SAMPLE_FILES,
    SPEC_FILE,
    TRACE_FILE,
    DamagedFile,
    node_folder,
)
from benchfleet.schema.record import Record
from benchfleet.store.raw import Store, seal_spools, trial_key
from benchfleet.suite.base import digest
from benchfleet.suite.case import case_id

_ORIGINAL_FILE = "as_measured.json"
"""The folder's own `measurement.json`, kept beside the one that has the import's names."""
_KEPT_FILES = "files"
_SPOOLS = tuple(str(Path(name).with_suffix(".csv")) for name in SAMPLE_FILES)
_FIGURES_COME_FROM = (RECORD_FILE, EVENTS_FILE, PROBE_FILE, *SAMPLE_FILES, *_SPOOLS)
_OTHER_RAW_FILES = (SPEC_FILE, OUTPUT_FILE, HOOKS_FILE, TRACE_FILE)
_UNNAMED_SUITE = "measure"
"""What `benchfleet measure` calls its suite. Its job is named after the program, and its host is `local`."""


def batches(path: Path, options: ImportOptions, messages: Messages, store: Store) -> Iterator[Batch]:
    """Stores the trials, and yields each changed campaign whole, so that they are judged among peers."""
    writer = _TrialWriter(store, options, messages)
    for folder in _folders_under(path):
        with messages.reading(folder), _TrialFolder.read(folder).as_one_trial() as whole:
            writer.add(whole)
    for (suite, job), commands in writer.commands.items():
        if len(commands) > 1:
            messages.notice(
                f"{len(commands)} different commands were imported as the job {suite}/{job}; "
                "if they do different work, import each with a --job of its own"
            )
    for campaign_id, trial_ids in sorted(writer.trial_ids.items()):
        trials, errors = stored_trials(store, campaign_id)
        for error in errors.values():
            messages.notice(str(error))
        batch = Batch.of_campaign(campaign_id, trials, just_measured=False)
        yield replace(batch, uncounted={trial.trial_id for trial in trials} - trial_ids)


def _folders_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield from [path.parent] if path.name == MEASUREMENT_FILE else ()
    for folder, subfolders, names in os.walk(path):
        is_trial = MEASUREMENT_FILE in names
        inner = (_KEPT_FILES, NODES_FOLDER) if is_trial else ()
        subfolders[:] = sorted(name for name in subfolders if name not in inner)
        if is_trial or {OUTPUT_FILE, EVENTS_FILE} <= set(names):
            yield Path(folder)


@dataclass(frozen=True)
class _TrialFolder:
    """One trial's folder, as `benchfleet measure` or the host side left it. It is only ever read."""

    path: Path
    trial: Measurement
    """Its measurement as its host made it, with no verdict."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Returns the folder at this path. Raises ValueError if its trial has not finished."""
        file = path / MEASUREMENT_FILE
        if not file.exists():
            raise ValueError(f"there is no {MEASUREMENT_FILE}; its trial is still running, or was killed")
        trial = raw_format.decode(file.read_bytes(), str(file))
        forget_verdict(trial)
        return cls(path, trial)

    @contextmanager
    def as_one_trial(self) -> Iterator[Self]:
        """Yields the folder, or for several nodes a combined copy of rank 0's and those in `nodes/`."""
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
        """Returns the inputs of the figures that are gone, or are not of the size that their host wrote."""
        inputs = self._on_each_node(_FIGURES_COME_FROM)
        sizes = {name: path.stat().st_size for name, path in self._present(inputs).items()}
        listed = self.trial.files
        return [name for name in inputs if name in listed and sizes.get(name) != listed[name]]

    def raw_files(self, scratch: Path) -> dict[str, Path]:
        """Returns its raw files by their names in the store. Spools become Parquet files in `scratch`.

        Nothing else is taken, since `measure --out` may name a folder that holds the user's other files.
        """
        files = self._present(self._listed())
        if spools := [name for name in _SPOOLS if name in files]:
            for name in spools:
                shutil.copyfile(files.pop(name), scratch / name)
            seal_spools(scratch, self._started_s())
            files |= {name: scratch / name for name in SAMPLE_FILES if (scratch / name).exists()}
        return files | {_ORIGINAL_FILE: self.path / MEASUREMENT_FILE}

    def _part(self, rank: int) -> Self:
        path = self.path / node_folder(rank)
        part = self.read(path) if (path / MEASUREMENT_FILE).exists() else None
        expected = self.trial.trial_id, self.trial.nodes, rank
        if part is None or (part.trial.trial_id, part.trial.nodes, part.trial.node_rank) != expected:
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
        of_other_nodes = self._on_each_node([MEASUREMENT_FILE])[1:]
        return [*self._on_each_node((*_FIGURES_COME_FROM, *_OTHER_RAW_FILES)), *of_other_nodes, *kept]

    def _on_each_node(self, names: Sequence[str]) -> list[str]:
        ranks = range(len(self.trial.node_results) or 1)
        return [node_folder(rank) + name for rank in ranks for name in names]

    def _present(self, names: Sequence[str]) -> dict[str, Path]:
        """Returns the paths of those that exist. Links are left out, since they could lead to any file."""
        paths = {name: self.path / name for name in names}
        return {name: path for name, path in paths.items() if path.is_file() and path.resolve() == path}

    def _started_s(self) -> float | None:
        if not (path := self.path / RECORD_FILE).exists():
            return None
        return raw_format.decode_as(Record, path.read_bytes(), str(path)).started_s


class _TrialWriter:
    """The writer of trials' folders to the store, under the names that the import gives them."""

    def __init__(self, store: Store, options: ImportOptions, messages: Messages) -> None:
        self._store, self._options, self._messages = store, options, messages
        self._campaign_ids = set(store.children("campaigns"))
        self.trial_ids: dict[str, set[str]] = defaultdict(set)
        """The ids of the imported trials, by campaign."""
        self.commands: dict[tuple[str | None, str], set[str]] = defaultdict(set)

    def add(self, folder: _TrialFolder) -> None:
        """Stores a folder's trial, in place of any earlier import of the same run."""
        trial = folder.trial.model_copy()
        for name in (trial.trial_id, trial.campaign_id):
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"the id {name!r} can't name a folder of the store")
        # Each run of `measure` is a campaign of its own. Left so, runs in a row would pass for many nights.
        day = trial.started_at.astimezone(UTC).date() if trial.started_at else None
        suffix = f"-measured-{day}" if trial.suite == _UNNAMED_SUITE and day else None
        copies = self._copies(trial, suffix)
        if any(_is_another_run(copy, trial) for copy in copies):  # As when one spec is run twice.
            trial.trial_id += f"-{digest([trial.hostname, trial.started_at], 8)}"
            copies = self._copies(trial, suffix)
        earlier = next((copy for copy in copies if not _is_stand_in(copy, trial)), None)
        if earlier and _ORIGINAL_FILE not in earlier.files:
            self._messages.notice(f"trials that the store has from {earlier.campaign_id} keep their names")
            self.trial_ids[earlier.campaign_id].add(earlier.trial_id)
            return
        self._name(trial, earlier or trial)
        if suffix:
            trial.campaign_id, trial.repetition = f"{trial.suite}{suffix}", None
            self.commands[trial.suite, trial.job].add(str(trial.environment.get("command")))
        self._write(folder, trial, earlier)
        self.trial_ids[trial.campaign_id].add(trial.trial_id)
        for copy in (copy for copy in copies if copy.campaign_id != trial.campaign_id):
            self._store.delete_folder(trial_key(copy.campaign_id, copy.trial_id))
            self.trial_ids[copy.campaign_id].discard(copy.trial_id)

    def _copies(self, trial: Measurement, suffix: str | None) -> list[Measurement]:
        """Returns the store's trials with this id. An earlier import may have given one another suite."""
        campaign_ids = [name for name in self._campaign_ids if suffix and name.endswith(suffix)]
        copies = []
        for campaign_id in sorted({*campaign_ids, trial.campaign_id}):
            with suppress(FileNotFoundError, DamagedFile):  # The import replaces a damaged copy.
                copies.append(self._store.read_measurement(campaign_id, trial.trial_id))
        return copies

    def _name(self, trial: Measurement, named: Measurement) -> None:
        options = self._options
        trial.host = options.host or named.host
        suite, job = options.suite or named.suite, options.job or named.job
        if (suite, job) != (trial.suite, trial.job):
            trial.suite, trial.job = suite, job
            trial.case_id = case_id(suite, job, json.loads(trial.parameters))
        if suite == _UNNAMED_SUITE:
            self._messages.notice(
                f"runs of `measure` were imported as the job {suite}/{job} on the host {trial.host}; "
                "to name them, import them again with --suite, --job and --host"
            )

    def _write(self, folder: _TrialFolder, trial: Measurement, earlier: Measurement | None) -> None:
        key = trial_key(trial.campaign_id, trial.trial_id)
        with TemporaryDirectory(prefix="benchfleet-") as scratch:
            files = folder.raw_files(Path(scratch))
            trial.files = {name: path.stat().st_size for name, path in files.items()}
            altered = folder.altered_files()
            if earlier and (altered or trial.files.items() <= earlier.files.items()):
                # The store's files are as good, or better.
                trial.files, trial.raw_uri = earlier.files, earlier.raw_uri
                has_moved = earlier.campaign_id != trial.campaign_id
                files = self._downloaded(earlier, Path(scratch)) if has_moved else {}
            elif altered:
                trial.files.pop(RECORD_FILE, None)  # Without it, a trial is never derived again.
                self._messages.notice(f"{folder.path}: {altered[0]} is cut or gone; the host's figures stand")
            for name, path in files.items():
                self._store.upload(path, f"{key}/{name}")
        if trial != earlier:  # Last, so that its presence vouches for the other files.
            self._store.write_measurement(trial)
        self._campaign_ids.add(trial.campaign_id)

    def _downloaded(self, stored: Measurement, scratch: Path) -> dict[str, Path]:
        copies = {name: scratch / str(number) for number, name in enumerate(stored.files)}
        for name, path in copies.items():
            with suppress(FileNotFoundError):
                self._store.download(f"{trial_key(stored.campaign_id, stored.trial_id)}/{name}", path)
        return {name: path for name, path in copies.items() if path.exists()}


def _is_stand_in(stored: Measurement, trial: Measurement) -> bool:
    """Returns whether the stored trial is what a campaign keeps for one whose folder never reached it."""
    return stored.status == "cancelled" and stored.started_at is None and trial.started_at is not None


def _is_another_run(stored: Measurement, trial: Measurement) -> bool:
    is_same = (stored.hostname, stored.started_at) == (trial.hostname, trial.started_at)
    return not (is_same or _is_stand_in(stored, trial))
