"""One import: read the files, keep them in the store, and ingest them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from benchfleet.errors import BadInput, suggest
from benchfleet.importers import csv_trials, green_ai, measurement, mlperf, report_json, tensorflow_logs
from benchfleet.importers.base import ImportedTrial, ImportOptions, Messages, Reader, files_under
from benchfleet.importers.stored import Shelf
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import loaded_rows
from benchfleet.suite.base import digest

# MERGED formats:
# The formats that `benchfleet import` reads.


@dataclass(frozen=True)
class Format:
    files: str
    """How its files are named, for the message when there are none."""
    read: Reader | None = None
    """None for the two formats that make their own batches."""
    options: tuple[str, ...] = ()
    """Those that it takes, of the options that only some formats do."""


FORMATS = {
    "measurement": Format("measurement.json", options=("suite", "job")),
    "csv": Format("*.csv or *.tsv", options=("mode", "encoding")),
    "green-ai": Format("MODEL_FRAMEWORK_perf_N.txt", green_ai.read, ("mode",)),
    "lambda": Format("HOST.logs/SETTINGS/MODEL-BATCH/throughput/N", tensorflow_logs.read_lambda),
    "mlperf": Format("result_*.txt", mlperf.read),
    "cat": Format("log-MODEL-bsN-epN-DEPLOYMENT-DATE.txt", tensorflow_logs.read_cat),
    "report-json": Format("PLATFORM-report.json", report_json.read),
}


# MERGED run:
# One import: read the files, keep them in the store, and ingest them.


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


# MERGED campaigns:
# Giving the trials of each imported folder their campaign.

_CASE = ("case_id", "job", "model", "parameters", "mode")


def place_in_campaign(trials: Sequence[Measurement], warehouse: Warehouse, options: ImportOptions) -> None:
    """A folder that was imported before keeps its campaign, though it has grown, moved or been renamed."""
    known = loaded_rows(warehouse, trials, "campaign_id", "host", "repetition", *_CASE)
    earlier = [known[trial.trial_id] for trial in trials if trial.trial_id in known]
    new_campaign_id = f"{trials[0].source}-{digest(trials[0].trial_id, 12)}"
    hosts = {trial.host: known[trial.trial_id]["host"] for trial in trials if trial.trial_id in known}
    cases = {
        trial.case_id: known[trial.trial_id]
        for trial in trials
        if trial.trial_id in known and _says_more(known[trial.trial_id]["parameters"], trial.parameters)
    }
    for trial in trials:
        before = known.get(trial.trial_id, {})
        trial.campaign_id = (before or next(iter(earlier), {})).get("campaign_id", new_campaign_id)
        trial.host = options.host or before.get("host") or hosts.get(trial.host) or trial.host
        if case := cases.get(trial.case_id):
            for name in _CASE:
                setattr(trial, name, case[name])
        if before and len(earlier) == len(trials):  # Part of a folder would count its trials from 1 again.
            trial.repetition = before["repetition"]


def _says_more(earlier: str, now: str) -> bool:
    """Folders' names hold parameters, which a copy elsewhere has lost."""
    before, after = json.loads(earlier), json.loads(now)
    return len(before) > len(after) and all(before.get(name) == value for name, value in after.items())
