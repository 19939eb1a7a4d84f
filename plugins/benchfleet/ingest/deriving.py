"""Working a stored trial's figures out again, so that a corrected formula reaches history."""

import logging
from collections.abc import Iterator
from json import JSONDecodeError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchfleet.errors import BenchfleetError
from benchfleet.schema.corrections import corrections_after_deriving, traits_of
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import RECORD_FILE, DamagedFile, NewerFormat, decode_as, node_folder
from benchfleet.schema.record import Record
from benchfleet.store.raw import SealedRows, Store, trial_key
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.findings import without_figures
from benchfleet.trial.figures.job_report import read_job_report
from benchfleet.trial.figures.nodes import NodeFigures, combine_nodes

log = logging.getLogger(__name__)
# An import, or the sample, can give a trial other names than those in its host's record.
_NAMES = ("trial_id", "campaign_id", "case_id", "source", "suite", "job", "host", "repetition")
_PLACES = ("files", "raw_uri", "airflow_path")


def derive_again(stored: Measurement, store: Store) -> Measurement:
    """Returns the trial as today's formulas derive it from its raw files in the store.

    It returns `stored` itself where those files are of format 1, or are cut, pruned or damaged. If a formula
    fails, the stored figures don't stand in: the trial has none, and the finding `formula_failed`.
    """
    stored.explain_nulls("Not measured.")  # An earlier version gave no reason for a metric that came later.
    if RECORD_FILE not in stored.files:
        return stored
    with TemporaryDirectory(prefix="benchfleet-") as scratch:
        try:
            derived = _derived(stored, store, Path(scratch))
        except FileNotFoundError:
            return stored
        # The last two come from the logs of old trials, which have no checksums.
        except (DamagedFile, NewerFormat, OSError, JSONDecodeError, UnicodeDecodeError) as error:
            log.warning(
                "The stored figures of %s stand, as a raw file can't be read: %s", stored.trial_id, error
            )
            return stored
        except BenchfleetError:
            raise
        except Exception as error:  # The files passed their checks, so the fault is in our reading of them.
            return without_figures(stored, error)
    kept = {name: getattr(stored, name) for name in (*_NAMES, *_PLACES)}
    return stored if derived is None else derived.model_copy(update=kept)


def _derived(stored: Measurement, store: Store, scratch: Path) -> Measurement | None:
    """Returns the measurement from every node's files, or None if a node couldn't keep all its events."""
    parts = []
    for rank in range(len(stored.node_results) or 1):
        files = _Copies(stored, store, scratch, node_folder(rank))
        record = decode_as(Record, files.path(RECORD_FILE).read_bytes(), RECORD_FILE)
        traits = traits_of(None, record.probe)
        record.described.corrections = corrections_after_deriving(record.described.corrections, traits)
        if (report := read_job_report(files.path, record)) is None:
            return None
        parts.append(NodeFigures(derive(record, files.rows, report), (record, files.rows), report))
    return combine_nodes(parts) if stored.node_results else parts[0].measured


class _Copies:
    """Local copies of one node's raw files. Each is fetched when a formula first reads it."""

    def __init__(self, stored: Measurement, store: Store, scratch: Path, prefix: str) -> None:
        names = (name for name in stored.files if name.startswith(prefix))
        self._sizes_bytes = {name.removeprefix(prefix): stored.files[name] for name in names}
        self._store, self._folder = store, scratch / prefix
        self._folder.mkdir(parents=True, exist_ok=True)
        self._key = f"{trial_key(stored.campaign_id, stored.trial_id)}/{prefix}"

    def path(self, name: str) -> Path:
        path = self._folder / name
        if name in self._sizes_bytes and not path.exists():
            self._store.download(f"{self._key}{name}", path)
            if (size_bytes := path.stat().st_size) != self._sizes_bytes[name]:
                raise DamagedFile(f"{name} has {size_bytes:,} bytes, and had {self._sizes_bytes[name]:,}")
        return path

    def rows(self, name: str, column: str, gpu_index: int | None = None) -> Iterator[tuple[Any, Any]]:
        if (spool := Path(name).with_suffix(".csv").name) in self._sizes_bytes:
            raise DamagedFile(f"{spool} was copied to the store, not collected or imported")
        try:
            yield from SealedRows(self.path(name).parent)(name, column, gpu_index)
        # PyArrow has errors of many kinds for bytes that make no sense.
        except (ValueError, TypeError, LookupError) as error:
            raise DamagedFile(f"{name} is damaged: {error}") from None
