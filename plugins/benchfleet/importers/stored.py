"""Imported trials in the store, from which the warehouse can be rebuilt without their source files.

imports/batches/TIME-DIGEST.jsonl.gz   the format's version, then one trial a line, before validation
imports/expectations/DIGEST.json       whose expectations judge that batch
imports/trials/TRIAL/                  the trial's own files, as they were
imports/csv/DIGEST.csv                 each CSV file that trials were read from
"""

import gzip
import hashlib
import json
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from benchfleet.ingest.batch import Batch
from benchfleet.schema.measurement import FORMAT_VERSION, Measurement
from benchfleet.schema.raw_format import DamagedFile, NewerFormat, check_version
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import loaded_rows

_BATCHES = "imports/batches"


def batch_keys(store: Store) -> list[str]:
    """Returns the keys of the stored batches, oldest first. A later batch corrects an earlier one."""
    return [f"{_BATCHES}/{name}" for name in store.children(_BATCHES)]


def stored_imports(store: Store, warehouse: Warehouse, problems: list[str]) -> Iterator[Batch]:
    """Yields batches with each imported trial's latest form. Unreadable files are added to `problems`."""
    seen: set[str] = set()
    may_be_outdated = False
    for key in reversed(batch_keys(store)):
        try:
            batch = _read_batch(store, key)
        except (DamagedFile, NewerFormat) as error:
            problems.append(str(error))
            may_be_outdated = True  # It may have corrected the earlier batches.
            continue
        trial_ids = {trial.trial_id for trial in batch.trials}
        outdated = trial_ids & seen
        if may_be_outdated:
            outdated.update(loaded_rows(warehouse, batch.trials))
        seen |= trial_ids
        if outdated != trial_ids:
            yield replace(batch, only_peers=outdated)


class ImportWriter:
    """The writer of one import to the store. What is there already is not written again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._names = {name.partition("-")[2]: name for name in store.children(_BATCHES)}
        self._last_ns = max((int(name.partition("-")[0]) for name in self._names.values()), default=0)
        self._reused: list[str] = []
        self._csv_names = set(store.children("imports/csv"))

    def write_batch(self, batch: list[Measurement]) -> Batch:
        """Stores these trials, and returns them as the batch that a rebuild will read."""
        header = json.dumps({"format_version": FORMAT_VERSION})
        lines = (trial.model_dump_json(exclude_defaults=True) for trial in batch)
        content = "\n".join((header, *lines)).encode()
        digest_name = f"{hashlib.sha256(content).hexdigest()[:32]}.jsonl.gz"
        if digest_name in self._names:
            self._reused.append(digest_name)
        else:
            self._write_last(digest_name, gzip.compress(content, compresslevel=3, mtime=0))
        return _as_batch(batch, digest_name, self._store)

    def move_reused_last(self) -> None:
        """Makes the batches that were imported again the latest, so that they win in a rebuild too."""
        latest = sorted(self._names, key=self._names.__getitem__, reverse=True)[: len(self._reused)]
        for digest_name in self._reused if set(latest) != set(self._reused) else ():
            key = f"{_BATCHES}/{self._names[digest_name]}"
            self._write_last(digest_name, self._store.read(key))
            self._store.delete(key)

    def attach(self, trial_id: str, files: Mapping[str, Path]) -> None:
        """Stores a trial's source files under these names."""
        present = self._store.children(_trial_key(trial_id))
        for name in files.keys() - set(present):
            self._store.upload(files[name], f"{_trial_key(trial_id)}/{name}")

    def attach_csv(self, path: Path) -> None:
        """Stores a CSV file under its digest."""
        with path.open("rb") as file:
            name = f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.csv"
        if name not in self._csv_names:
            self._store.upload(path, f"imports/csv/{name}")

    def _write_last(self, digest_name: str, content: bytes) -> None:
        self._last_ns = max(time.time_ns(), self._last_ns + 1)
        self._store.write(f"{_BATCHES}/{self._last_ns:020}-{digest_name}", content)


def _read_batch(store: Store, key: str) -> Batch:
    try:
        header, *lines = gzip.decompress(store.read(key)).splitlines()
        check_version(json.loads(header)["format_version"], store.uri(key))
        batch = [Measurement.model_validate_json(line) for line in lines]
    except (ValueError, KeyError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DamagedFile(f"{store.uri(key)} is damaged or cut short: {error}") from None
    return _as_batch(batch, key.rpartition("-")[2], store)


def _trial_key(trial_id: str) -> str:
    return f"imports/trials/{trial_id}"


def _as_batch(batch: list[Measurement], digest_name: str, store: Store) -> Batch:
    """Returns the trials as a batch, with the fields that are the same for all or depend on the store."""
    for trial in batch:
        trial.explain_nulls(f"The imported {trial.source} files don't have it.")
        if trial.source != "csv":
            trial.raw_uri = store.uri(_trial_key(trial.trial_id))
    return Batch(batch, f"imports/expectations/{digest_name.partition('.')[0]}.json")
