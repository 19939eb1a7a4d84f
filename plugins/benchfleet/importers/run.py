"""One import: read the files, keep them in the store, and ingest them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from benchfleet.errors import BadInput, suggest
from benchfleet.importers import csv_trials, measurement
from benchfleet.importers.base import ImportedTrial, ImportOptions, Messages, files_under
from benchfleet.importers.campaigns import place_in_campaign
from benchfleet.importers.formats import FORMATS
from benchfleet.importers.stored import Shelf
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse


@dataclass
class Imported:
    verdicts: Counter[str]
    changed: int
    messages: Messages


def import_path(source: str, path: Path, options: ImportOptions, ingest: Ingest) -> Imported:
    _check_request(source, path, options)
    path, messages = path.resolve(), Messages()
    if source == "measurement":
        tally = ingest.run(measurement.batches(path, options, messages, ingest.store))
    else:
        # One transaction, or a campaign that spans many batches would be summarised once for each.
        tally = ingest.run(_shelved(source, path, options, messages, ingest), all_or_none=True)
    if not (tally.verdicts or messages.problems or (source == "csv" and messages.notices)):
        raise BadInput(f"{path} holds no {source} results; expected files named {FORMATS[source].files}")
    messages.notices += tally.notices
    return Imported(tally.verdicts, tally.changed, messages)


def _check_request(source: str, path: Path, options: ImportOptions) -> None:
    if source not in FORMATS:
        raise BadInput(f"unknown format {source!r}; {suggest(source, FORMATS)}")
    if not (path.is_file() or path.is_dir()):
        raise BadInput(f"{path}: no such file or folder")
    for option in (name for name, value in vars(options).items() if value):
        takers = [name for name, format in FORMATS.items() if option in format.options]
        if takers and source not in takers:
            raise BadInput(f"leave out --{option}: it is for {' and '.join(takers)}, not for {source}")


def _shelved(
    source: str, path: Path, options: ImportOptions, messages: Messages, ingest: Ingest
) -> Iterator[Batch]:
    """Reads the warehouse at once, and leaves the rest for the load to draw, batch by batch."""
    shelf, csv_files = Shelf(ingest.store), []
    if read := FORMATS[source].read:
        batches = iter(_campaigns(read(path, options, messages), options, shelf, ingest.warehouse, messages))
    else:
        csv_files = files_under(path, r".*\.[ct]sv") if path.is_dir() else [path]
        batches = csv_trials.read_batches(csv_files, options, messages, _other_trial_ids(ingest.warehouse))

    def kept() -> Iterator[Batch]:
        """The store has everything before the load commits, so a kill can't leave it behind the rows."""
        has_trials = False
        for trials in batches:
            has_trials = True
            yield shelf.keep(trials)
        shelf.move_reused_last()
        for file in csv_files if has_trials else ():
            with messages.reading(file):
                shelf.attach_csv(file)

    return kept()


def _campaigns(
    found: Iterator[ImportedTrial],
    options: ImportOptions,
    shelf: Shelf,
    warehouse: Warehouse,
    messages: Messages,
) -> list[list[Measurement]]:
    """Batches of whole campaigns. Validation costs by the call, so small ones share a batch."""
    folders: dict[Path, list[Measurement]] = defaultdict(list)
    first_seen: dict[str, ImportedTrial] = {}
    for one in found:
        if (first := first_seen.setdefault(one.measurement.trial_id, one)) is not one:
            messages.notice(f"{one.folder} repeats trials of {first.folder}; each was imported once")
            continue
        shelf.attach(one.measurement.trial_id, one.files)
        folders[one.folder].append(one.measurement)
    batches: list[list[Measurement]] = []
    for trials in folders.values():
        place_in_campaign(trials, warehouse, options)
        if not batches or len(batches[-1]) >= csv_trials.BATCH_TRIALS:
            batches.append([])
        batches[-1] += trials
    return batches


def _other_trial_ids(warehouse: Warehouse) -> set[str]:
    with warehouse.reading() as connection:
        return set(
            connection.scalars(sa.select(schema.trials.c.trial_id).where(schema.trials.c.source != "csv"))
        )
