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
from benchfleet.trial.probe.folder import step_series

QUANTITIES = ("power_w", "temp_c", "util_pct", "throughput")
MOST_BUCKETS = 600
_ROWS_AT_ONCE = 131_072
# Over less, a rate shows mostly when its counter happened to tick.
_SHORTEST_RATE_S = 0.2
_STEP_QUANTITIES = ("time_s", "loss", "memory_bytes", "gpu_allocated_bytes")
_MOST_MARKED_REPORTS = 200

_Point = tuple[int, float, str | None]
"""A step's number, a value, and why rates leave that step out."""


@dataclass
class Line:
    """One quantity of one device over time.

    When it grows long, it keeps only the lowest and the highest reading in each bucket of time, so its memory
    is bounded. With `most_buckets` of None, it keeps every reading.
    """

    most_buckets: int | None = MOST_BUCKETS
    t_s: Floats = field(default_factory=lambda: np.empty(0))
    values: Floats = field(default_factory=lambda: np.empty(0))
    is_thinned: bool = False

    def add(self, t_s: Any, values: Any) -> None:
        """Appends the readings that are finite, and thins the line if it has grown too long."""
        is_finite = np.isfinite(np.asarray(values, dtype=float))
        self.t_s = np.append(self.t_s, np.asarray(t_s)[is_finite])
        self.values = np.append(self.values, np.asarray(values)[is_finite])
        if self.most_buckets and len(self.t_s) > 2 * self.most_buckets:
            # With a power of two, each later, wider bucket is made of whole earlier ones.
            width_s = 2.0 ** math.ceil(math.log2(max(np.ptp(self.t_s), 1e-3) / self.most_buckets))
            buckets = pd.Series(self.values).groupby(np.floor(self.t_s / width_s))
            kept = np.union1d(buckets.idxmin(), buckets.idxmax())
            self.t_s, self.values, self.is_thinned = self.t_s[kept], self.values[kept], True


Lines = dict[tuple[str, str], Line]
"""A trial's lines, by their quantity and their device."""


def read_lines(
    warehouse: Warehouse,
    raw: RawFiles,
    most_buckets: int | None = MOST_BUCKETS,
    damaged: list[str] | None = None,
) -> Lines:
    """Returns the power, temperature, utilisation and throughput in one node's sample files.

    A file that can't be read raises DamagedFile, unless there is a list of the `damaged` to name it in.
    """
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
    """Returns every reading of a trial. With several nodes, a device's name starts with its node's."""
    nodes = trial.nodes.split(",")
    return {
        (quantity, f"{node}: {device}" if len(nodes) > 1 else device): line
        for rank, node in enumerate(nodes)
        for (quantity, device), line in read_lines(warehouse, raw.of_node(rank), None).items()
    }


def gpu_lines(file: IO[bytes], most_buckets: int | None = MOST_BUCKETS) -> Lines:
    """Returns each GPU's power, temperature and utilisation, from its Parquet file of samples."""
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
    """Returns the CPUs' power and utilisation, which follow from the counters in the host's samples."""
    power, busy = Line(most_buckets), Line(most_buckets)
    for batch in _batches(file, ["t_s", "cpu_energy_j", "cpu_busy_s", "cpu_total_s"], overlap=True):
        moves = batch.diff()
        moves = moves.where(moves["t_s"] >= _SHORTEST_RATE_S)
        middles_s = batch["t_s"] - moves["t_s"] / 2
        power.add(middles_s, moves["cpu_energy_j"] / moves["t_s"])
        busy.add(middles_s, 100 * moves["cpu_busy_s"] / moves["cpu_total_s"])
    return {("power_w", "Host's CPUs"): power, ("util_pct", "Host's CPUs"): busy}


def job_lines(file: IO[bytes], phases: Sequence[Any], most_buckets: int | None = MOST_BUCKETS) -> Lines:
    """Returns the throughput as the job reported it, or else from its counts of samples, or else by phase."""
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
    """Yields a Parquet file's rows in frames of bounded size.

    With `overlap`, each starts with the last row of the one before, so that no difference is lost.
    """
    rows = None
    with pq.ParquetFile(file, pre_buffer=False) as parquet:
        for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
            new = batch.to_pandas(use_threads=False)
            rows = pd.concat([rows[-1:], new], ignore_index=True) if overlap and rows is not None else new
            yield rows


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
    """A trial's step times, losses and memory over its steps, and the files that could not be read."""

    series: dict[str, StepSeries] = field(default_factory=dict)
    """By quantity. One that is known at no step is missing."""
    problems: list[str] = field(default_factory=list)
    """Why a file that the trial wrote gave nothing."""


def read_steps(raw: RawFiles) -> TrialSteps:
    """Returns a trial's series from the probe's log. The job's own reports give what that log lacks."""
    steps, names = TrialSteps(), raw.names()
    if RECORD_FILE not in names:
        return steps
    with raw.open(RECORD_FILE) as file:
        record = decode_as(Record, file.read(), RECORD_FILE)
    files = (
        (PROBE_FILE, record.probe_sha256, _series_of_probe),
        (EVENTS_FILE, record.events_sha256, _series_of_reports),
    )
    for name, sha256, read in files:
        if sha256 is None or steps.series.keys() >= {"time_s", "loss"}:
            continue
        if name not in names:
            steps.problems.append(f"{name} is no longer in the store")
            continue
        try:
            steps.series = read(_checked_lines(raw, name, sha256)) | steps.series
        except (OSError, ValueError, KeyError, TypeError) as error:
            steps.problems.append(f"{name} can't be read: {str(error).splitlines()[0]}")
        if name == EVENTS_FILE and record.heard.events_are_cut:
            steps.problems.append(f"{name} has only the job's first reports")
    return steps


def _checked_lines(raw: RawFiles, name: str, sha256: str) -> Iterator[str]:
    """Yields a file's lines if its checksum is right. A cut file would look like a shorter run's."""
    with raw.open(name) as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:  # type: ignore[call-overload]
            raise ValueError("it is damaged, as its checksum differs")
        file.seek(0)
        yield from (line.decode() for line in file)


def _series_of_probe(lines: Iterable[str]) -> dict[str, StepSeries]:
    points = step_series(lines)
    most_steps = max((point.steps for point in points), default=1)
    remark = f"A point stands for up to {most_steps:,} steps." if most_steps > 1 else ""
    return {
        quantity: _series(known_points, remark)
        for quantity in _STEP_QUANTITIES
        if (
            known_points := [
                (point.number, value, point.left_out)
                for point in points
                if _is_known(quantity, value := getattr(point, quantity))
            ]
        )
    }


def _series_of_reports(lines: Iterable[str]) -> dict[str, StepSeries]:
    """Returns the step times and losses of the first rank that reports a step.

    Where its step numbers start again, as in each epoch, the series counts on.
    """
    points: dict[str, list[_Point]] = {"time_s": [], "loss": []}
    phase, rank, last_step, earlier_steps = None, None, None, 0
    for _, _, event in map(json.loads, lines):
        if last_step is not None and event.get("rank") not in (None, rank):
            continue
        phase, step = event.get("phase") or phase, event.get("step")
        values = {"time_s": event.get("step_time_s"), "loss": event.get("loss")}
        reported = {quantity: value for quantity, value in values.items() if _is_known(quantity, value)}
        if step is None or not reported or phase == "evaluation":
            continue
        if last_step is None:
            rank = event.get("rank")
        elif step < last_step:
            earlier_steps += last_step + (step == 0)
        last_step = step
        for quantity, value in reported.items():
            points[quantity].append((earlier_steps + step, value, "warm-up" if phase == "warmup" else None))
    return {
        quantity: _thinned(reported_points) for quantity, reported_points in points.items() if reported_points
    }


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
