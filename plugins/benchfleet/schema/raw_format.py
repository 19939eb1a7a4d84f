"""The names of a trial's raw files, the bytes of its JSON files, and the checks on reading them back."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import TypeVar

from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import FORMAT_VERSION, Finding, Measurement, MeasurementRef
from benchfleet.schema.record import Record

MEASUREMENT_FILE = "measurement.json"
SPEC_FILE = "spec.json"
RECORD_FILE = "record.json"
EVENTS_FILE = "events.jsonl"
PROBE_FILE = "probe.jsonl"
TRACE_FILE = "trace.json.gz"
OUTPUT_FILE = "output.log"
HOOKS_FILE = "hooks.log"
GPU_SAMPLES = "gpu_samples.parquet"
HOST_SAMPLES = "host_samples.parquet"
JOB_SAMPLES = "job_samples.parquet"
SAMPLE_FILES = (GPU_SAMPLES, HOST_SAMPLES, JOB_SAMPLES)
"""On the host each is a CSV file of the same stem, its spool. It becomes Parquet when it is collected."""
NODES_FOLDER = "nodes"
_Checked = TypeVar("_Checked", Measurement, Record)
_GROWS_WITH_THE_JOB = {"phases", "epochs", "environment", "files"}
# How version 0.1.0 worded a failed expectation. It stays as it is, whatever later versions write.
_OLD_EVIDENCE = re.compile(r"(?:The batch|([\w./-]+)(?: and [\w./-]+)*) (?:is|gave) .*; expected ", re.DOTALL)


class DamagedFile(BenchfleetError):
    """A raw file is not as it was written."""


class NewerFormat(BenchfleetError):
    """A raw file comes from a later benchfleet, and reading it here could misread it."""


class PartOfTrial(FileNotFoundError):
    """A folder is one node's, and the folders of the trial's other nodes can't be had from here."""


def node_folder(rank: int) -> str:
    """Returns the prefix of a node's files in a trial's folder. Rank 0's files have none."""
    return f"{NODES_FOLDER}/{rank}/" if rank else ""


def encode(document: Measurement | Record) -> bytes:
    """Returns a file's bytes. The last key is a checksum of the others, so the file can be checked alone."""
    content = document.model_dump(mode="json")
    return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode()


def decode(data: bytes, uri: str) -> Measurement:
    """Returns the measurement in a file's bytes. Raises DamagedFile or NewerFormat, naming `uri`."""
    return decode_as(Measurement, data, uri)


def decode_as(kind: type[_Checked], data: bytes, uri: str) -> _Checked:
    """Returns the measurement or record in a file's bytes. Raises as `decode` does."""
    try:
        content = json.loads(data)
        check_version(content["format_version"], uri)
        if content.pop("checksum") != _checksum(content):
            raise ValueError("the checksum differs")
        return kind.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFile(f"{uri} is damaged or cut short: {error}") from None


def check_version(version: int, uri: str) -> None:
    """Raises NewerFormat if the file's format is later than this version can read."""
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{uri} has format version {version}, and this benchfleet reads up to {FORMAT_VERSION}; "
            "the file is kept: upgrade benchfleet here, then run `benchfleet rebuild`"
        )


def reference(measurement: Measurement) -> MeasurementRef:
    """Returns what XCom carries in place of a stored measurement."""
    return MeasurementRef(
        summary=measurement.model_dump(mode="json", exclude=_GROWS_WITH_THE_JOB),
        uri=f"{measurement.raw_uri}/{MEASUREMENT_FILE}",
        sha256=hashlib.sha256(encode(measurement)).hexdigest(),
    )


def from_summary(ref: MeasurementRef) -> Measurement:
    """Returns the measurement in a reference, which lacks its phases, epochs, environment and files."""
    check_version(ref.summary["format_version"], ref.uri)
    return Measurement.model_validate(ref.summary)


def sha256_of(path: Path) -> str:
    """Returns a file's checksum, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:  # Python 3.9 has no `hashlib.file_digest`.
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def expectation_column_in(old_evidence: str) -> str | None:
    """Returns `expectation_column` for a finding that version 0.1.0 stored, which had no such field."""
    match = _OLD_EVIDENCE.match(old_evidence)
    return (match[1] or "*") if match else None


def upgraded_finding(finding: Finding) -> Finding:
    """Returns a finding from a validated file, with its `expectation_column` if the file predates that."""
    if "expectation_column" in finding.model_fields_set:
        return finding
    return finding.model_copy(update={"expectation_column": expectation_column_in(finding.evidence)})


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
