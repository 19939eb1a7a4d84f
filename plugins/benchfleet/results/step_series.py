"""A trial's step times, losses and memory over its steps, from the probe's log or else from its reports."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from benchfleet.results.raw_files import RawFiles
from benchfleet.results.timelines import Line
from benchfleet.schema.raw_format import EVENTS_FILE, PROBE_FILE, RECORD_FILE, decode_as
from benchfleet.schema.record import Record
from benchfleet.stats.runs import Floats
from benchfleet.trial.probe.series import step_series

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
