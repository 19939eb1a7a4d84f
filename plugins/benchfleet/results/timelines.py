"""A trial's readings over time, whole, or thinned in bounded memory so that every peak and dip survives."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from benchfleet.results.raw_files import RawFiles
from benchfleet.schema.raw_format import GPU_SAMPLES, HOST_SAMPLES, JOB_SAMPLES, DamagedFile
from benchfleet.stats.runs import Floats
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.schema import DETAILS

QUANTITIES = ("power_w", "temp_c", "util_pct", "throughput")
MOST_BUCKETS = 600
_ROWS_AT_ONCE = 131_072
# Over less, a rate shows mostly when its counter happened to tick.
_SHORTEST_RATE_S = 0.2


@dataclass
class Line:
    """Keeps the lowest and highest reading in each bucket of time, or every reading without buckets."""

    most_buckets: int | None = MOST_BUCKETS
    t_s: Floats = field(default_factory=lambda: np.empty(0))
    values: Floats = field(default_factory=lambda: np.empty(0))
    is_thinned: bool = False

    def add(self, t_s: Any, values: Any) -> None:
        known = np.isfinite(np.asarray(values, dtype=float))
        self.t_s = np.append(self.t_s, np.asarray(t_s)[known])
        self.values = np.append(self.values, np.asarray(values)[known])
        if self.most_buckets and len(self.t_s) > 2 * self.most_buckets:
            # With a power of two, each later, wider bucket is made of whole earlier ones.
            width_s = 2.0 ** math.ceil(math.log2(max(np.ptp(self.t_s), 1e-3) / self.most_buckets))
            buckets = pd.Series(self.values).groupby(np.floor(self.t_s / width_s))
            kept = np.union1d(buckets.idxmin(), buckets.idxmax())
            self.t_s, self.values, self.is_thinned = self.t_s[kept], self.values[kept], True


Lines = dict[tuple[str, str], Line]
"""By the quantity, and by whose it is."""


def read_lines(
    warehouse: Warehouse,
    raw: RawFiles,
    most_buckets: int | None = MOST_BUCKETS,
    damaged: list[str] | None = None,
) -> Lines:
    """A file that can't be read raises, unless there is a list of the `damaged` to name it in."""
    table, names = DETAILS["phases"], raw.names()
    with warehouse.reading() as connection:
        query = table.select().where(table.c.trial_id == raw.trial_id).order_by(table.c.position)
        phases = connection.execute(query).all()
    readers: dict[str, Callable[[IO[bytes], int | None], Lines]] = {
        GPU_SAMPLES: gpu_lines,
        HOST_SAMPLES: host_lines,
        JOB_SAMPLES: lambda file, buckets: job_lines(file, phases, buckets),
    }
    lines: Lines = {}
    for name in (name for name in readers if name in names):
        try:
            with raw.open(name) as file:
                lines |= {
                    key: line for key, line in readers[name](file, most_buckets).items() if len(line.t_s)
                }
        except (OSError, ValueError, KeyError) as error:
            if damaged is None:
                raise DamagedFile(f"{raw.trial_id}: {name} is damaged: {error}") from None
            damaged.append(f"{name}: {error}")
    return lines


def lines_of_all_nodes(warehouse: Warehouse, raw: RawFiles, trial: Any) -> Lines:
    """Every reading. Where there are several nodes, a device's name starts with its node's."""
    nodes = trial.nodes.split(",")
    return {
        (quantity, f"{node}: {device}" if len(nodes) > 1 else device): line
        for rank, node in enumerate(nodes)
        for (quantity, device), line in read_lines(warehouse, raw.of_node(rank), None).items()
    }


def gpu_lines(file: IO[bytes], most_buckets: int | None = MOST_BUCKETS) -> Lines:
    lines: Lines = {}
    quantities = ("power_w", "temp_c", "util_pct")
    for batch in _batches(file, ["t_s", "gpu_index", *quantities]):
        for index, rows in batch.groupby("gpu_index"):
            for quantity in quantities:
                lines.setdefault((quantity, f"GPU {index}"), Line(most_buckets)).add(
                    rows["t_s"], rows[quantity]
                )
    return lines


def host_lines(file: IO[bytes], most_buckets: int | None = MOST_BUCKETS) -> Lines:
    power, busy = Line(most_buckets), Line(most_buckets)
    for batch in _batches(file, ["t_s", "cpu_energy_j", "cpu_busy_s", "cpu_total_s"], overlap=True):
        moves = batch.diff()
        moves = moves.where(moves["t_s"] >= _SHORTEST_RATE_S)
        middles_s = batch["t_s"] - moves["t_s"] / 2
        power.add(middles_s, moves["cpu_energy_j"] / moves["t_s"])
        busy.add(middles_s, 100 * moves["cpu_busy_s"] / moves["cpu_total_s"])
    return {("power_w", "Host's CPUs"): power, ("util_pct", "Host's CPUs"): busy}


def job_lines(file: IO[bytes], phases: Sequence[Any], most_buckets: int | None = MOST_BUCKETS) -> Lines:
    """The job's own figures; else its samples between reports of one phase; else each phase's mean."""
    reported, counted, by_phase = Line(most_buckets), Line(most_buckets), Line(most_buckets)
    starts_s = np.array([phase.start_s for phase in phases])
    for batch in _batches(file, ["t_s", "throughput", "samples"], overlap=True):
        reported.add(batch["t_s"], batch["throughput"])
        rows = batch.dropna(subset="samples")
        in_phase = rows.groupby(starts_s.searchsorted(rows["t_s"].to_numpy(), side="right"))
        rows = rows.assign(phase=in_phase.ngroup(), total=in_phase["samples"].cumsum())
        edges = rows.assign(slot=rows["t_s"] // _SHORTEST_RATE_S).drop_duplicates(["phase", "slot"])
        moves = edges.groupby("phase")[["t_s", "total"]].diff()
        moves = moves.where(moves["t_s"] >= _SHORTEST_RATE_S / 2)
        counted.add(edges["t_s"] - moves["t_s"] / 2, moves["total"] / moves["t_s"])
    work = [phase for phase in phases if phase.samples and phase.duration_s]
    by_phase.add([p.start_s + p.duration_s / 2 for p in work], [p.samples / p.duration_s for p in work])
    best = next((line for line in (reported, counted) if len(line.t_s)), by_phase)
    return {("throughput", "Job"): best}


def _batches(file: IO[bytes], columns: list[str], overlap: bool = False) -> Iterator[pd.DataFrame]:
    """With `overlap`, each starts with the last row of the one before, so that no difference is lost."""
    rows = None
    with pq.ParquetFile(file, pre_buffer=False) as parquet:
        for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
            new = batch.to_pandas(use_threads=False)
            rows = pd.concat([rows[-1:], new], ignore_index=True) if overlap and rows is not None else new
            yield rows
