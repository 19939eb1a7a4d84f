"""Bringing a finished trial's folder from its host into the store."""

import logging
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from benchfleet.backends.base import INTERRUPTIONS, Backend
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import (
    MEASUREMENT_FILE,
    NODES_FOLDER,
    RECORD_FILE,
    DamagedFile,
    PartOfTrial,
    decode,
    decode_as,
    node_folder,
)
from benchfleet.schema.record import Record
from benchfleet.store.raw import Store, StoreUnavailable, trial_key
from benchfleet.store.samples import SealedRows, seal_spools
from benchfleet.trial.figures.combine import NodeFigures, combine_nodes
from benchfleet.trial.figures.events import read_job_report
from benchfleet.trial.outbox import attachments

log = logging.getLogger(__name__)


def collect(
    backend: Backend, store: Store, trial_id: str, was_left: bool = False
) -> tuple[Measurement, bool]:
    """The measurement, and whether the store took it. If not, the host keeps the folder for a later try."""
    with tempfile.TemporaryDirectory(prefix="benchfleet-") as name:
        backend.fetch(trial_id, folder := Path(name))
        measurement = seal_folder(folder)
        key = trial_key(measurement.campaign_id, trial_id)
        measurement.raw_uri = store.uri(key)
        try:
            if better := _better_in(store, measurement, was_left):
                measurement = better
            else:
                for file in measurement.files:
                    store.upload(folder / file, f"{key}/{file}")
                store.write_measurement(measurement)  # Last, so that its presence vouches for the rest.
        except StoreUnavailable as error:
            log.warning("The raw files of %s stay on its host until a later trial: %s", trial_id, error)
            return measurement, False
    backend.discard(trial_id)
    return measurement, True


def collect_all(backend: Backend, store: Store, trial_ids: Iterable[str]) -> list[str]:
    """Returns those that stay on the host. One that is damaged doesn't hold up the others."""
    left = list(trial_ids)
    for trial_id in list(left):
        try:
            if not collect(backend, store, trial_id, was_left=True)[1]:
                break
            left.remove(trial_id)
        except (DamagedFile, FileNotFoundError) as error:
            log.warning("%s was not collected: %s", trial_id, error)
    return left


def seal_folder(folder: Path) -> Measurement:
    """Turns the folder's spools into Parquet. Its measurement is returned with the files as they now are.

    The measurements of a trial's nodes become one.
    """
    ranks = range(1 + len(list(folder.glob(f"{NODES_FOLDER}/*"))))
    parts = [_sealed_part(folder / node_folder(rank), len(ranks) > 1) for rank in ranks]
    if not (found := [part.measured for part in parts if part]):
        raise FileNotFoundError(f"{folder.name}/{MEASUREMENT_FILE}")
    measurement = found[0]
    if measurement.node_rank is not None:
        if measurement.node_count != len(parts):
            raise PartOfTrial(
                f"{measurement.trial_id} ran on {measurement.nodes}, and this is one node's part"
            )
        measurement = combine_nodes(parts)
    measurement.files = attachments(folder)
    return measurement


def _sealed_part(folder: Path, has_peers: bool) -> NodeFigures | None:
    if not (path := folder / MEASUREMENT_FILE).exists():
        return None
    measurement, record = decode(path.read_bytes(), f"{folder.name}/{MEASUREMENT_FILE}"), None
    with suppress(FileNotFoundError, DamagedFile):  # The job's process died before it had a record.
        record = decode_as(Record, (folder / RECORD_FILE).read_bytes(), RECORD_FILE)
    seal_spools(folder, record.started_s if record else None)
    if not has_peers or record is None or measurement.duration_s is None:
        return NodeFigures(measurement)
    return NodeFigures(measurement, (record, SealedRows(folder)), read_job_report(folder.joinpath, record))


def _better_in(store: Store, found: Measurement, was_left: bool) -> Measurement | None:
    """Parts can stay behind on nodes that were out of reach, or that a trial had before it was run again."""
    with suppress(FileNotFoundError, DamagedFile):
        if found.node_results:
            stored = store.read_measurement(found.campaign_id, found.trial_id)
            is_scrap = found.status == "cancelled" and any(n.status is None for n in found.node_results)
            was_interrupted = any(finding.code in INTERRUPTIONS for finding in stored.findings)
            is_its_wreck = was_left and was_interrupted and found.status != "succeeded"
            if stored.status != "cancelled" or (is_scrap and stored.node_results) or is_its_wreck:
                return stored
    return None
