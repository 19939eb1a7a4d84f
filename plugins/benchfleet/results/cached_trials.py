"""A local copy of the trials that the nightly analysis reads, so that it asks the warehouse only for news.

A file holds some campaigns of one job, and names the version of each. One that is missing, damaged or has
other columns is made again, so the folder may be deleted at any time.
"""

import json
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from benchfleet.results import reading
from benchfleet.results.filters import NO_VALUE, Filter
from benchfleet.results.reading import JobVersion
from benchfleet.schema.metrics import WHOLE_RUN_METRICS
from benchfleet.suite.base import digest

_log = logging.getLogger(__name__)
# A night rewrites only each job's last file.
TRIALS_IN_A_FILE = 10_000
_CHECKSUM_BYTES = 4


class _File(NamedTuple):
    path: Path
    wanted: list[JobVersion]
    trials: pa.Table | None
    versions: dict[str, str]
    """Of `trials`, by campaign."""

    @property
    def missing(self) -> list[JobVersion]:
        return [one for one in self.wanted if self.versions.get(one.campaign_id) != one.version]


class CachedTrials:
    def __init__(
        self, folder: Path, versions: Sequence[JobVersion], read: Callable[[Filter], pd.DataFrame]
    ) -> None:
        """`read` asks the warehouse."""
        self._folder, self._read = folder, read
        # Every trial has a campaign, so this reads only the columns.
        columns = str(read(Filter({"campaign_id": [NO_VALUE]})).dtypes.to_dict())
        self._layout = zlib.crc32(
            digest([version("benchfleet"), columns, sorted(WHOLE_RUN_METRICS)]).encode()
        )
        self._campaign_sizes: Counter[str] = Counter()
        for one in versions:
            self._campaign_sizes[one.campaign_id] += one.trials
        self._for_all_jobs = lru_cache(maxsize=1)(self._from_warehouse)

    def of(self, part: Sequence[JobVersion]) -> pd.DataFrame:
        """Text other than `trial_id` comes as categories."""
        files = [self._load(path, wanted) for path, wanted in self._filed(part)]
        missing = [one for file in files for one in file.missing]
        fresh = self._fresh(missing) if missing else None
        whole = pa.concat_tables([self._brought_up_to_date(file, fresh) for file in files])
        types = {pa.bool_(): pd.BooleanDtype()}
        trials: pd.DataFrame = whole.to_pandas(types_mapper=types.get, use_threads=False, split_blocks=True)
        return trials

    def _filed(self, part: Sequence[JobVersion]) -> Iterator[tuple[Path, list[JobVersion]]]:
        earlier: Counter[tuple[str | None, str]] = Counter()
        files: dict[tuple[str | None, str, int], list[JobVersion]] = {}
        for one in part:
            job = one.suite, one.job
            files.setdefault((*job, earlier[job] // TRIALS_IN_A_FILE), []).append(one)
            earlier[job] += one.trials
        return ((self._folder / f"{digest(key)}.arrow", wanted) for key, wanted in files.items())

    def _fresh(self, missing: list[JobVersion]) -> pa.Table:
        """These trials, and perhaps more. Last night's are read once, for all jobs."""
        campaign_ids = frozenset(one.campaign_id for one in missing)
        suites = frozenset(NO_VALUE if one.suite is None else one.suite for one in missing)
        trials = sum(self._campaign_sizes[name] for name in campaign_ids)
        if trials <= reading.MOST_TRIALS and len(campaign_ids) <= reading.MOST_TERMS:
            return self._for_all_jobs(suite=suites, campaign_id=campaign_ids)
        return self._from_warehouse(
            suite=suites, campaign_id=campaign_ids, job=frozenset(one.job for one in missing)
        )

    def _from_warehouse(self, **values: frozenset[str]) -> pa.Table:
        wanted = {name: sorted(own) for name, own in values.items() if len(own) <= reading.MOST_TERMS}
        trials = self._read(Filter(wanted))
        types = {name: pa.string() for name, dtype in trials.dtypes.items() if dtype.kind == "O"}
        return pa.table({name: pa.array(trials[name], types.get(name), from_pandas=True) for name in trials})

    def _brought_up_to_date(self, file: _File, fresh: pa.Table) -> pa.Table:
        versions = {one.campaign_id: one.version for one in file.wanted}
        if file.versions == versions:
            return file.trials
        tables = [_as_categories(_own(fresh, file.missing))] if file.missing else []
        if file.trials is not None:
            current = [name for name, then in file.versions.items() if versions.get(name) == then]
            tables.insert(0, file.trials.filter(_is_in(file.trials["campaign_id"], current)))
        trials = pa.concat_tables(tables).unify_dictionaries().combine_chunks()
        self._save(file.path, trials.replace_schema_metadata({"versions": json.dumps(versions)}))
        return trials

    def _load(self, path: Path, wanted: list[JobVersion]) -> _File:
        try:
            content = memoryview(path.read_bytes())
        except OSError:
            content = memoryview(b"")
        stream = content[:-_CHECKSUM_BYTES]
        if content[-_CHECKSUM_BYTES:] != self._checksum(stream):
            return _File(path, wanted, None, {})
        trials = pa.ipc.open_stream(stream).read_all()
        return _File(path, wanted, trials, json.loads(trials.schema.metadata[b"versions"]))

    def _save(self, path: Path, trials: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, trials.schema) as writer:
            writer.write_table(trials)
        stream = sink.getvalue().to_pybytes()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stream + self._checksum(stream))  # A torn file fails its checksum.
        except OSError as error:
            _log.warning("The next analysis will have to read these trials again: %s", error)

    def _checksum(self, stream: bytes | memoryview) -> bytes:
        """It starts from the layout, so a file of another one reads as damaged."""
        return zlib.crc32(stream, self._layout).to_bytes(_CHECKSUM_BYTES)


def _own(trials: pa.Table, of_one_job: list[JobVersion]) -> pa.Table:
    first, campaign_ids = of_one_job[0], [one.campaign_id for one in of_one_job]
    is_of_job = pc.and_(_is_in(trials["suite"], [first.suite]), _is_in(trials["job"], [first.job]))
    return trials.filter(pc.and_(is_of_job, _is_in(trials["campaign_id"], campaign_ids)))


def _as_categories(trials: pa.Table) -> pa.Table:
    repeated = {field.name for field in trials.schema if field.type == pa.string()} - {"trial_id"}
    names = trials.column_names
    return pa.table(
        {name: trials[name].dictionary_encode() if name in repeated else trials[name] for name in names}
    )


def _is_in(column: pa.ChunkedArray, values: list[Any]) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array(values, pa.string()))
