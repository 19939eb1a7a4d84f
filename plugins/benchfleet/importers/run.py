"""Running one import: the table of formats, and reading files into the store and the warehouse."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from benchfleet.errors import BadInput, suggest
from benchfleet.importers import csv_trials, green_ai, measurement, mlperf, report_json, tensorflow_logs
from benchfleet.importers.base import ImportedTrial, ImportOptions, Messages, files_under
from benchfleet.importers.stored import ImportWriter
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import loaded_rows
from benchfleet.suite.base import digest

_CASE_FIELDS = ("case_id", "job", "model", "parameters", "mode")


@dataclass(frozen=True)
class Format:
    """One format that `benchfleet import` reads."""

    files: str
    """How its files are named, for the message when there are none."""
    read: Callable[[Path, ImportOptions, Messages], Iterator[ImportedTrial]] | None = None
    """Its reader, or None for the two formats that make their own batches."""
    options: tuple[str, ...] = ()
    """Which it takes of the options that only some formats take."""


FORMATS = {
    "measurement": Format("measurement.json", options=("suite", "job")),
    "csv": Format("*.csv or *.tsv", options=("mode", "encoding")),
    "green-ai": Format("MODEL_FRAMEWORK_perf_N.txt", green_ai.read, ("mode",)),
    "lambda": Format("HOST.logs/SETTINGS/MODEL-BATCH/throughput/N", tensorflow_logs.read_lambda),
    "mlperf": Format("result_*.txt", mlperf.read),
    "cat": Format("log-MODEL-bsN-epN-DEPLOYMENT-DATE.txt", tensorflow_logs.read_cat),
    "report-json": Format("PLATFORM-report.json", report_json.read),
}


@dataclass
class Imported:
    """The outcome of an import: its trials by verdict, how many rows changed, and its messages."""

    verdicts: Counter[str]
    changed: int
    messages: Messages


def import_path(source: str, path: Path, options: ImportOptions, ingest: Ingest) -> Imported:
    """Imports a file or folder of the format that `source` names. Raises BadInput if it has no trials."""
    _check_request(source, path, options)
    path, messages = path.resolve(), Messages()
    if source == "measurement":
        tally = ingest.run(measurement.batches(path, options, messages, ingest.store))
    else:
        # One transaction, or a campaign that spans many batches would be summarised once for each.
        tally = ingest.run(_stored_batches(source, path, options, messages, ingest), all_or_none=True)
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
        formats = [name for name, format in FORMATS.items() if option in format.options]
        if formats and source not in formats:
            raise BadInput(f"leave out --{option}: it is for {' and '.join(formats)}, not for {source}")


def _stored_batches(
    source: str, path: Path, options: ImportOptions, messages: Messages, ingest: Ingest
) -> Iterator[Batch]:
    """Returns the batches to load, each stored as it is drawn. The warehouse is read before that."""
    writer, csv_files = ImportWriter(ingest.store), []
    if read := FORMATS[source].read:
        imported = read(path, options, messages)
        batches = iter(_campaign_batches(imported, options, writer, ingest.warehouse, messages))
    else:
        csv_files = files_under(path, r".*\.[ct]sv") if path.is_dir() else [path]
        batches = csv_trials.read_batches(csv_files, options, messages, _other_trial_ids(ingest.warehouse))

    def store_each() -> Iterator[Batch]:
        # The store has everything before the load commits, so a kill can't leave it behind the rows.
        has_trials = False
        for trials in batches:
            has_trials = True
            yield writer.write_batch(trials)
        writer.move_reused_last()
        for file in csv_files if has_trials else ():
            with messages.reading(file):
                writer.attach_csv(file)

    return store_each()


def _campaign_batches(
    imported: Iterator[ImportedTrial],
    options: ImportOptions,
    writer: ImportWriter,
    warehouse: Warehouse,
    messages: Messages,
) -> list[list[Measurement]]:
    """Returns batches of whole campaigns. Validation costs by the call, so small ones share a batch."""
    folders: dict[Path, list[Measurement]] = defaultdict(list)
    first_seen: dict[str, ImportedTrial] = {}
    for trial in imported:
        if (first := first_seen.setdefault(trial.measurement.trial_id, trial)) is not trial:
            messages.notice(f"{trial.folder} repeats trials of {first.folder}; each was imported once")
            continue
        writer.attach(trial.measurement.trial_id, trial.files)
        folders[trial.folder].append(trial.measurement)
    batches: list[list[Measurement]] = []
    for trials in folders.values():
        _place_in_campaign(trials, warehouse, options)
        if not batches or len(batches[-1]) >= csv_trials.BATCH_TRIALS:
            batches.append([])
        batches[-1] += trials
    return batches


def _other_trial_ids(warehouse: Warehouse) -> set[str]:
    query = sa.select(schema.trials.c.trial_id).where(schema.trials.c.source != "csv")
    with warehouse.reading() as connection:
        return set(connection.scalars(query))


def _place_in_campaign(trials: Sequence[Measurement], warehouse: Warehouse, options: ImportOptions) -> None:
    """Gives one folder's trials their campaign, which is the same as before if it has grown or moved."""
    loaded = loaded_rows(warehouse, trials, "campaign_id", "host", "repetition", *_CASE_FIELDS)
    earlier = [(trial, loaded[trial.trial_id]) for trial in trials if trial.trial_id in loaded]
    new_campaign_id = f"{trials[0].source}-{digest(trials[0].trial_id, 12)}"
    campaign_id = earlier[0][1]["campaign_id"] if earlier else new_campaign_id
    hosts = {trial.host: row["host"] for trial, row in earlier}
    cases = {trial.case_id: row for trial, row in earlier if _has_more(row["parameters"], trial.parameters)}
    for trial in trials:
        before = loaded.get(trial.trial_id, {})
        trial.campaign_id = before.get("campaign_id", campaign_id)
        trial.host = options.host or before.get("host") or hosts.get(trial.host) or trial.host
        if case := cases.get(trial.case_id):
            for name in _CASE_FIELDS:
                setattr(trial, name, case[name])
        if before and len(earlier) == len(trials):  # Part of a folder would count its trials from 1 again.
            trial.repetition = before["repetition"]


def _has_more(earlier: str, now: str) -> bool:
    """Returns whether the earlier parameters are a superset. A copy loses those in its folders' names."""
    before, after = json.loads(earlier), json.loads(now)
    return len(before) > len(after) and all(before.get(name) == value for name, value in after.items())
