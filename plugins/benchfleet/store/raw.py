"""The store of raw files: a folder, or S3-compatible storage. The warehouse can be rebuilt from it.

docs/architecture.md lists the files. A trial's timelines are Parquet, with times from the job's start.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import fsspec

from benchfleet.atomic import replacing, write_atomically
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE, SAMPLE_FILES, decode, encode
from benchfleet.settings import Settings


class StoreUnavailable(BenchfleetError):
    """The store can't be reached or written just now."""


def trial_key(campaign_id: str, trial_id: str) -> str:
    """Returns the key of a trial's folder."""
    return f"campaigns/{campaign_id}/trials/{trial_id}"


class Store:
    """Files by key, which is a relative path. Reading one that isn't there raises FileNotFoundError."""

    def __init__(self, url: str) -> None:
        try:
            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise BadInput(f"BENCHFLEET_STORE: {error}; give a folder, or s3://… with the s3 extra") from None
        self._is_local = "file" in self._fs.protocol

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Returns the store that the settings name, or else the one in the home."""
        return cls(settings.store_url or str(settings.home / "raw"))

    def uri(self, key: str) -> str:
        """Returns a key's full address, as `raw_uri` and messages show it."""
        return str(self._fs.unstrip_protocol(self._path(key)))

    def read(self, key: str) -> bytes:
        """Returns a file's content."""
        with self._reaching():
            return bytes(self._fs.cat_file(self._path(key)))

    @contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        """Opens a file for reading, for one that may not fit in memory."""
        with self._reaching():
            file = self._fs.open(self._path(key), "rb")
        with file:
            yield file

    def write(self, key: str, content: bytes) -> None:
        """Writes a file, which appears whole or not at all."""
        with self._reaching():
            if self._is_local:
                write_atomically(Path(self._path(key)), content)
            else:
                self._fs.pipe_file(self._path(key), content)  # An object appears whole or not at all.

    def upload(self, source: Path, key: str) -> None:
        """Copies a local file into the store, where it appears whole or not at all."""
        with self._reaching():
            if self._is_local:
                with source.open("rb") as original, replacing(Path(self._path(key))) as copy:
                    shutil.copyfileobj(original, copy)
            else:
                self._fs.put_file(str(source), self._path(key))

    def download(self, key: str, target: Path) -> None:
        """Copies a file out of the store."""
        with self._reaching():
            self._fs.get_file(self._path(key), str(target))

    def delete(self, key: str) -> None:
        """Deletes one file."""
        with self._reaching():
            self._fs.rm_file(self._path(key))

    def delete_folder(self, key: str) -> None:
        """Deletes everything under a key, if there is anything."""
        with suppress(FileNotFoundError), self._reaching():
            self._fs.rm(self._path(key), recursive=True)

    def children(self, key: str) -> list[str]:
        """Returns the names directly under a key."""
        try:
            with self._reaching():
                paths: list[Any] = self._fs.ls(self._path(key), detail=False)
        except FileNotFoundError:
            return []
        return sorted(name for path in paths if not (name := PurePosixPath(path).name).startswith("."))

    def write_measurement(self, measurement: Measurement) -> None:
        """Writes a trial's `measurement.json`, and sets its `raw_uri`."""
        key = trial_key(measurement.campaign_id, measurement.trial_id)
        measurement.raw_uri = self.uri(key)
        self.write(f"{key}/{MEASUREMENT_FILE}", encode(measurement))

    def read_measurement(self, campaign_id: str, trial_id: str) -> Measurement:
        """Returns a trial's `measurement.json`, of any format that this version reads."""
        key = f"{trial_key(campaign_id, trial_id)}/{MEASUREMENT_FILE}"
        return decode(self.read(key), self.uri(key))

    def _path(self, key: str) -> str:
        if ".." in key.split("/") or "\0" in key:
            raise BadInput(f"{key!r} is outside the store")
        return f"{self._root}/{key}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, BadInput):
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise StoreUnavailable(f"the store at {self.uri('')} failed: {error}") from error


_ROWS_PER_BATCH = 16_384


def seal_spools(folder: Path, origin_s: float | None) -> None:
    """Turns a host's CSV spools into Parquet. Without an origin, times count from each file's first row."""
    for name in SAMPLE_FILES:
        if (spool := (folder / name).with_suffix(".csv")).is_file():
            _drop_torn_row(spool)
            with spool.open() as file:
                columns, first_row = file.readline().strip().split(","), file.readline()
            if first_row:
                first_s = float(first_row.split(",")[0])
                _write_parquet(spool, columns, first_s if origin_s is None else origin_s)
        spool.unlink(missing_ok=True)


class SealedRows:
    """Reads a trial's Parquet files as `figures.totals.Rows`, in bounded memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __call__(self, name: str, column: str, gpu_index: int | None = None) -> Iterator[tuple[Any, Any]]:
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        if not (path := self._folder / name).exists():
            return
        wanted = ["t_s", column] if gpu_index is None else ["t_s", column, "gpu_index"]
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            for batch in file.iter_batches(_ROWS_PER_BATCH, columns=wanted, use_threads=False):
                rows = batch if gpu_index is None else batch.filter(pc.equal(batch["gpu_index"], gpu_index))
                rows = rows.drop_null()
                yield from zip(rows["t_s"].to_pylist(), rows[column].to_pylist(), strict=True)


def _write_parquet(spool: Path, columns: list[str], origin_s: float) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet as pq

    whole_numbers = ("gpu_index", "clock_events")
    schema = pa.schema((name, pa.int64() if name in whole_numbers else pa.float64()) for name in columns)
    options = pyarrow.csv.ConvertOptions(column_types=schema)
    partial = spool.with_suffix(".partial")
    with (
        spool.open("rb") as file,
        pq.ParquetWriter(partial, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        header = file.readline()
        # Block by block: pyarrow's own streaming reader reads far ahead.
        while block := file.read(2**21) + file.readline():
            rows = pyarrow.csv.read_csv(pa.py_buffer(header + block), convert_options=options)
            writer.write(rows.set_column(0, columns[0], pc.subtract(rows[0], origin_s)))
    partial.replace(spool.with_suffix(".parquet"))


def _drop_torn_row(spool: Path) -> None:
    with spool.open("rb+") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - 65_536))
        file.truncate(start + file.read().rfind(b"\n") + 1)
