"""A local copy of the trials that the nightly analysis reads, so that it asks the warehouse only for news.

Each job has one file, which names the version of each campaign in it. A file that is missing, damaged or of
another release is made again, so the folder may be deleted at any time.
"""

import json
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from benchfleet.results.filters import NO_VALUE, Filter
from benchfleet.results.parts import MOST_TERMS, Job, Part
from benchfleet.suite.base import digest

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class _Copy:
    trials: pa.Table | None
    versions: dict[str, str]


class CachedTrials:
    """`read` asks the warehouse. `layout` is anything that changes when the columns that it returns do."""

    def __init__(self, folder: Path, read: Callable[[Filter], pd.DataFrame], layout: object) -> None:
        self._folder, self._read, self._layout = folder, read, digest([version("benchfleet"), layout])

    def of(self, part: Part) -> pd.DataFrame:
        """Text other than `trial_id` comes as categories."""
        copies = {job: self._load(job) for job in part}
        stale = {
            job: [name for name, now in part[job].items() if copy.versions.get(name) != now]
            for job, copy in copies.items()
            if copy.versions != part[job]
        }
        tables = {job: copy.trials for job, copy in copies.items()}
        fresh = self._fresh(stale) if stale else None
        for job, campaign_ids in stale.items():
            tables[job] = _updated(copies[job], _of_job(fresh, job, campaign_ids), part[job])
            self._save(job, tables[job], part[job])
        whole = pa.concat_tables(tables.values())
        trials: pd.DataFrame = whole.to_pandas(
            types_mapper={pa.bool_(): pd.BooleanDtype()}.get, use_threads=False
        )
        return trials

    def _fresh(self, stale: dict[Job, list[str]]) -> pa.Table:
        """These jobs' trials in these campaigns, and perhaps more."""
        values = {
            "suite": {job.suite or NO_VALUE for job in stale},
            "job": {job.name for job in stale},
            "campaign_id": {name for campaign_ids in stale.values() for name in campaign_ids},
        }
        trials = self._read(
            Filter({name: sorted(own) for name, own in values.items() if len(own) <= MOST_TERMS})
        )
        types = {name: pa.string() for name, dtype in trials.dtypes.items() if dtype.kind == "O"}
        return pa.table({name: pa.array(trials[name], types.get(name), from_pandas=True) for name in trials})

    def _path(self, job: Job) -> Path:
        return self._folder / f"{digest(job)}.arrow"

    def _load(self, job: Job) -> _Copy:
        try:
            content = memoryview(self._path(job).read_bytes())
        except OSError:
            return _Copy(None, {})
        stream = content[:-_CHECKSUM_BYTES]
        if content[-_CHECKSUM_BYTES:] != self._checksum(stream):
            return _Copy(None, {})
        trials = pa.ipc.open_stream(stream).read_all()
        return _Copy(trials, json.loads(trials.schema.metadata[b"versions"]))

    def _save(self, job: Job, trials: pa.Table, versions: dict[str, str]) -> None:
        trials, sink = (
            trials.replace_schema_metadata({"versions": json.dumps(versions)}),
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(sink, trials.schema) as writer:
            writer.write_table(trials)
        stream = sink.getvalue()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._path(job).open("wb") as file:  # A torn file fails its checksum.
                file.writelines([stream, self._checksum(stream)])
        except OSError as error:
            _log.warning("The next analysis will read job %s from the warehouse again: %s", job.name, error)

    def _checksum(self, stream: Any) -> bytes:
        """It covers the layout, so a file of another one reads as damaged."""
        return zlib.crc32(stream, zlib.crc32(self._layout.encode())).to_bytes(_CHECKSUM_BYTES)


def _of_job(trials: pa.Table, job: Job, campaign_ids: list[str]) -> pa.Table:
    is_own = pc.and_(_is_in(trials["suite"], [job.suite]), _is_in(trials["job"], [job.name]))
    own = trials.filter(pc.and_(is_own, _is_in(trials["campaign_id"], campaign_ids)))
    columns = zip(own.column_names, own.columns, strict=True)
    return pa.table(
        {
            name: c.dictionary_encode() if c.type == pa.string() and name != "trial_id" else c
            for name, c in columns
        }
    )


def _updated(copy: _Copy, fresh: pa.Table, versions: dict[str, str]) -> pa.Table:
    if (kept := copy.trials) is None:
        return fresh.combine_chunks()
    if outdated := [name for name, then in copy.versions.items() if versions.get(name) != then]:
        kept = kept.filter(pc.invert(_is_in(kept["campaign_id"], outdated)))
    return pa.concat_tables([kept, fresh]).unify_dictionaries().combine_chunks()


def _is_in(column: pa.ChunkedArray, values: list[Any]) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array(values, pa.string()))
