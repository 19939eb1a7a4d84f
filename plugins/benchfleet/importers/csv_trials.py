"""Making trials of CSV files with the columns of `results`, in bounded memory however many there are."""

import hashlib
import json
import marshal
import re
import sqlite3
import unicodedata
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from datetime import time
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchfleet.importers.base import ImportOptions, Messages
from benchfleet.importers.csv_rows import read_rows
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.suite.base import canonical_json
from benchfleet.suite.case import case_id

_LABELS = ("model", "framework", "mode", "precision", "batch_size", "gpu_count", "wrapper")
_NAMES = ("suite", "job", "host", "model", "framework", "precision", "wrapper")
_HARDWARE = ("gpu_name", "gpu_uuids", "driver_version")
_IDENTITY = ("case_id", "campaign_id", "trial_id", "host", "repetition", *_HARDWARE)
_COLLECTIONS = {
    name: type(field.default)
    for name, field in Measurement.model_fields.items()
    if isinstance(field.default, list | dict)
}
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
BATCH_TRIALS = 10_000


def read_batches(
    files: Sequence[Path], options: ImportOptions, messages: Messages, other_trial_ids: Container[str]
) -> Iterator[list[Measurement]]:
    """Yields the files' trials in batches, with a case's trials on one host in one campaign in one batch.

    Those are validated together. Rows with one of `other_trial_ids`, which the warehouse has from other
    sources, are an export of those trials and are passed over.
    """
    # A nameless SQLite database sorts on disk, and deletes itself.
    with closing(sqlite3.connect("")) as spool:
        spool.execute("CREATE TABLE spool (peers TEXT, identity TEXT, file INTEGER, fields BLOB)")
        names: set[tuple[str, str]] = set()
        for number, path in enumerate(files):
            with messages.reading(path), spool:
                rows = _new_rows(path, options, messages, other_trial_ids, names)
                spooled = (_spooled(number, row) for row in rows)
                spool.executemany("INSERT INTO spool VALUES (?, ?, ?, ?)", spooled)
        _notice_near_names(names, messages)
        batch: list[Measurement] = []
        ordered = spool.execute("SELECT * FROM spool ORDER BY peers, identity, file, rowid")
        for _, peers in groupby(ordered, key=itemgetter(0)):
            batch += _trials(peers, messages)
            if len(batch) >= BATCH_TRIALS:
                yield batch
                batch = []
        if batch:
            yield batch


def _new_rows(
    path: Path,
    options: ImportOptions,
    messages: Messages,
    other_trial_ids: Container[str],
    names: set[tuple[str, str]],
) -> Iterator[dict[str, Any]]:
    defaults = {name: value for name, value in (("host", options.host), ("mode", options.mode)) if value}
    for fields in read_rows(path, options, messages):
        if fields.get("trial_id") in other_trial_ids:
            messages.notice(f"{path}: rows whose trial_id is already in the warehouse were passed over")
        else:
            names.update((column, fields[column]) for column in _NAMES if column in fields)
            yield defaults | fields


def _spooled(file: int, fields: dict[str, Any]) -> tuple[str, str, int, bytes]:
    labels = tuple(map(fields.get, _LABELS))
    case = _case(fields.get("suite"), fields["job"], fields.get("parameters", "{}"), labels)
    fields["case_id"], fields["parameters"] = case
    started_at = fields["started_at"]
    fields.setdefault("campaign_id", f"csv-{started_at.date()}")
    fields["started_at"] = started_at.isoformat()
    identity = [fields["started_at"], *map(fields.get, _IDENTITY)]
    if "nodes" in fields:  # Only then, so that other rows keep their ids.
        identity.append(fields["nodes"])
    # A time of day tells trials apart, so that a corrected row replaces its old self. A bare date doesn't.
    if started_at.time() == time.min and fields.keys().isdisjoint(("trial_id", "repetition")):
        identity += sorted((name, value) for name, value in fields.items() if isinstance(value, float | dict))
    peers = f"{fields['campaign_id']} {fields['case_id']} {fields.get('host')}"
    return peers, ascii(identity), file, marshal.dumps(fields)


@lru_cache(maxsize=65_536)
def _case(suite: str | None, job: str, parameters_json: str, labels: tuple[Any, ...]) -> tuple[str, str]:
    named = {name: label for name, label in zip(_LABELS, labels, strict=True) if label is not None}
    parameters = named | json.loads(parameters_json)
    return case_id(suite, job, parameters), canonical_json(parameters)


def _trials(peers: Iterator[tuple[str, str, int, bytes]], messages: Messages) -> Iterator[Measurement]:
    for identity, same_identity in groupby(peers, key=itemgetter(1)):
        # Within a file each row is a trial. A later file repeats or corrects an earlier one.
        trials: dict[int, dict[str, Any]] = {}
        for _, rows in groupby(same_identity, key=itemgetter(2)):
            trials |= enumerate(marshal.loads(row[3]) for row in rows)
        if len(trials) > 1 and trials[0] == trials[1]:
            messages.notice("some rows are exact repeats of others; each was imported as a trial")
        for occurrence, fields in trials.items():
            yield _trial(fields, hashlib.sha256(f"{identity}{occurrence}".encode()).hexdigest()[:20])


def _trial(fields: dict[str, Any], key: str) -> Measurement:
    if "trial_id" in fields:  # Two files may both number their rows from 1.
        fields["environment"] = {"trial_id": fields["trial_id"]}
    if (verdict := fields.pop("verdict", "trusted")) != "trusted":
        evidence, remedy = f"The imported file says {verdict}.", "Ask the file's author why."
        fields["findings"] = [
            Finding(code="imported_verdict", verdict=verdict, evidence=evidence, remedy=remedy)
        ]
    # Left out, these would be deep-copied from their defaults, which takes longer than all the rest.
    empty: dict[str, Any] = {name: kind() for name, kind in _COLLECTIONS.items()}
    # The date keeps a day's ids together, so that loading doesn't slow as the index grows.
    trial_id = f"csv-{fields['started_at'][:10]}-{key}"
    return Measurement.model_validate(empty | fields | {"trial_id": trial_id, "source": "csv"})


def _notice_near_names(names: set[tuple[str, str]], messages: Messages) -> None:
    """Warns of names that differ only in case or form, since each spelling starts a history of its own."""
    first_spelling: dict[tuple[str, str], str] = {}
    for column, name in sorted(names):
        folded = unicodedata.normalize("NFKC", _COLOUR_CODE.sub("", name)).casefold().rstrip(".")
        if (other := first_spelling.setdefault((column, folded), name)) != name:
            messages.notice(
                f"{other!r} and {name!r} were imported as two {column}s; spell them alike if they are one"
            )
