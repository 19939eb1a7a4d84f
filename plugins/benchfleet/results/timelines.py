"""A trial's readings over time and over its steps, whole or thinned so that every peak and dip survives."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from benchfleet.results.raw_files import RawFiles
from benchfleet.schema.raw_format import (
    EVENTS_FILE,
    GPU_SAMPLES,
    HOST_SAMPLES,
    JOB_SAMPLES,
    PROBE_FILE,
    RECORD_FILE,
    DamagedFile,
    decode_as,
)
from benchfleet.schema.record import Record
from benchfleet.stats.groups import Floats
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.schema import DETAILS
from benchfleet.trial.probe.reading import step_series

# MERGED timelines:
# A trial's readings over time, whole, or thinned in bounded memory so that every peak and dip survives.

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


# MERGED step_series:
# A trial's step times, losses and memory over its steps, from the probe's log or else from its reports.

STEP_QUANTITIES = ("time_s", "loss", "memory_bytes", "gpu_allocated_bytes")
_MOST_MARKED_REPORTS = 200

_Point = tuple[int, float, str | None]
"""A step's number, a value, and why rates leave that step out."""


@dataclass(frozen=True)
class StepSeries:
    """One quantity, at the steps where it is known. Only a loss can be NaN or infinite."""

    steps: list[int]
    values: Floats
    left_out: list[str | None]
    """For each point, why rates leave it out."""
    remark: str = ""
    """A sentence on where the points come from, unless each is one step as the probe saw it."""


@dataclass
class TrialSteps:
    series: dict[str, StepSeries] = field(default_factory=dict)
    """By the names in QUANTITIES. One that is known at no step is missing."""
    problems: list[str] = field(default_factory=list)
    """Why a file that the trial wrote gave nothing."""


def read_steps(raw: RawFiles) -> TrialSteps:
    """The job's own reports give only what the probe's log lacks."""
    found, names = TrialSteps(), raw.names()
    if RECORD_FILE not in names:
        return found
    with raw.open(RECORD_FILE) as file:
        record = decode_as(Record, file.read(), RECORD_FILE)
    files = ((PROBE_FILE, record.probe_sha256, _probed), (EVENTS_FILE, record.events_sha256, _reported))
    for name, sha256, read in files:
        if sha256 is None or found.series.keys() >= {"time_s", "loss"}:
            continue
        if name not in names:
            found.problems.append(f"{name} is no longer in the store")
            continue
        try:
            found.series = read(_checked_lines(raw, name, sha256)) | found.series
        except (OSError, ValueError, KeyError, TypeError) as error:
            found.problems.append(f"{name} can't be read: {str(error).splitlines()[0]}")
        if name == EVENTS_FILE and record.heard.events_are_cut:
            found.problems.append(f"{name} has only the job's first reports")
    return found


def _checked_lines(raw: RawFiles, name: str, sha256: str) -> Iterator[str]:
    """A file that was cut between two lines would otherwise look like that of a shorter run."""
    digest = hashlib.sha256()
    with raw.open(name) as file:
        while block := file.read(2**20):
            digest.update(block)
        if digest.hexdigest() != sha256:
            raise ValueError("it is damaged, as its checksum differs")
        file.seek(0)
        yield from (line.decode() for line in file)


def _probed(lines: Iterable[str]) -> dict[str, StepSeries]:
    points = step_series(lines)
    most_steps = max((point.steps for point in points), default=1)
    remark = f"A point stands for up to {most_steps:,} steps." if most_steps > 1 else ""
    return {
        quantity: _series(known, remark)
        for quantity in STEP_QUANTITIES
        if (
            known := [
                (point.number, value, point.left_out)
                for point in points
                if _is_known(quantity, value := getattr(point, quantity))
            ]
        )
    }


def _reported(lines: Iterable[str]) -> dict[str, StepSeries]:
    """Of the first rank that reports a step. Where its numbers start again, as in each epoch, these go on."""
    points: dict[str, list[_Point]] = {"time_s": [], "loss": []}
    phase, rank, last_step, earlier_steps = None, None, None, 0
    for _, _, event in map(json.loads, lines):
        if last_step is not None and event.get("rank") not in (None, rank):
            continue
        phase, step = event.get("phase") or phase, event.get("step")
        values = {"time_s": event.get("step_time_s"), "loss": event.get("loss")}
        known = {quantity: value for quantity, value in values.items() if _is_known(quantity, value)}
        if step is None or not known or phase == "evaluation":
            continue
        if last_step is None:
            rank = event.get("rank")
        elif step < last_step:
            earlier_steps += last_step + (step == 0)
        last_step = step
        for quantity, value in known.items():
            points[quantity].append((earlier_steps + step, value, "warm-up" if phase == "warmup" else None))
    return {quantity: _thinned(own) for quantity, own in points.items() if own}


def _is_known(quantity: str, value: float | None) -> bool:
    return value is not None and (quantity == "loss" or 0 < value < math.inf)


def _thinned(points: list[_Point]) -> StepSeries:
    line = Line()
    line.add(np.arange(len(points)), [value for _, value, _ in points])
    marked = [row for row, (_, value, left_out) in enumerate(points) if left_out or not math.isfinite(value)]
    rows = sorted({*map(int, line.t_s), *marked[:_MOST_MARKED_REPORTS]})
    thinning = ", thinned to the highest and lowest of each stretch" if line.is_thinned else ""
    return _series([points[row] for row in rows], f"As the job reported it{thinning}.")


def _series(points: list[_Point], remark: str) -> StepSeries:
    steps, values, left_out = zip(*points, strict=True)
    return StepSeries(list(steps), np.array(values, dtype=float), list(left_out), remark)
