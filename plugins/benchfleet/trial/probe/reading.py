"""Reading `probe.jsonl`, which has what the probe saw in each process that took steps."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from benchfleet.schema.raw_format import DamagedFile, sha256_of
from benchfleet.schema.record import Record
from benchfleet.trial.probe import first_format
from benchfleet.trial.probe.inside.steady import main_stage, steady_state, with_shared_pauses
from benchfleet.trial.probe.inside.steps import FlopCount, Size, Step

# MERGED ranks:
# `probe.jsonl`: what the probe saw in each process that took steps, one after another.


class Loader(BaseModel):
    collates: bool
    """Its batch size is above 1, so its batches are what the user calls batches."""
    workers: int


class Facts(BaseModel):
    """What is true of a whole process. A later line's value replaces an earlier one's."""

    model_config = ConfigDict(defer_build=True)

    rank: int = 0
    ranks: int = 1
    steps: int | None = None
    """How many it had taken when it was measured, or ended."""
    is_measured: bool = False
    is_inspected: bool = False
    forced_exit: str | None = None
    """Why the probe ended the process at once, after it had been measured."""
    loader: Loader | None = None
    share: Size = Size(1, 1, 1)
    """How much of each count is this rank's own, where ranks that divide a model see the same batch."""
    weights_sum: float | None = None
    """Only where no library says how the ranks divide the work. Copies of one model have the same."""
    last_loss: float | None = None
    """Only of a last step that wasn't timed."""
    framework_version: str | None = None
    settings: dict[str, Any] = {}
    compile_s: float | None = None
    gpu_allocated_peak_bytes: float | None = None
    profiled_steps: int | None = None
    unknown: dict[str, str] = {}
    """Why a part of the probe gave up, by that part."""


class Line(Facts):
    """Each line sets some of these. One with `rank` begins another process."""

    timed: Step | None = None
    counted: FlopCount | None = None
    step: first_format.Step | None = None
    count: first_format.Count | None = None


class Rank(Facts):
    timed: list[Step] = []
    counts: list[FlopCount] = []


def parse_ranks(lines: Iterable[str]) -> list[Rank]:
    processes: list[list[Line]] = []
    for line in map(Line.model_validate_json, lines):
        if "rank" in line.model_fields_set:
            processes.append([])
        if processes:
            processes[-1].append(line)
    return sorted(map(_rank_of, processes), key=lambda rank: rank.rank)


def read_ranks(path: Path, record: Record) -> list[Rank]:
    if record.probe_sha256 is None:
        return []
    if record.probe_sha256 != sha256_of(path):
        raise DamagedFile(f"the checksum of {path.name} differs")
    return _read(path)


def ended_in_inspection(path: Path) -> bool:
    """Returns whether the job was measured, and then ended while the probe profiled it or counted FLOPs."""
    ranks = _read(path) if path.exists() else []
    return all(rank.is_measured for rank in ranks) and not all(rank.is_inspected for rank in ranks)


def _rank_of(lines: list[Line]) -> Rank:
    rank = Rank(unknown={part: why for line in lines for part, why in line.unknown.items()})
    for line in lines:
        for name in line.model_fields_set & (Facts.model_fields.keys() - {"unknown"}):
            setattr(rank, name, getattr(line, name))
    rank.timed = [line.timed for line in lines if line.timed]
    rank.counts = [line.counted for line in lines if line.counted]
    if earlier := [line.step for line in lines if line.step]:
        count = next((line.count for line in lines if line.count), None)
        rank.timed, rank.counts = first_format.upgraded(earlier, count)
        rank.framework_version = rank.settings.get("torch")
    return rank


def _read(path: Path) -> list[Rank]:
    with path.open(encoding="utf-8") as lines:
        return parse_ranks(lines)


# MERGED series:
# A probed job's steps in order, for drawing.


class StepPoint(NamedTuple):
    number: int
    """Of the last step that it covers."""
    steps: int
    time_s: float
    loss: float | None
    memory_bytes: float | None
    gpu_allocated_bytes: float | None
    left_out: str | None
    """Why rates leave it out. None for a steady step."""


def step_series(lines: Iterable[str]) -> list[StepPoint]:
    """Returns the first rank's steps, from the lines of `probe.jsonl`."""
    if not (ranks := parse_ranks(lines)) or not ranks[0].timed:
        return []
    timed = with_shared_pauses([rank.timed for rank in ranks])[0]
    steady, main = steady_state(timed), {step.number for step in main_stage(timed)}
    window = {step.number for step in steady.window}
    # Only a pipeline's last stage has a loss.
    with_loss = next((rank for rank in ranks if any(step.loss is not None for step in rank.timed)), ranks[0])
    losses = {step.number: step.loss for step in with_loss.timed}

    def why_left_out(number: int, pause: str | None) -> str | None:
        if number in window:
            return pause if pause in steady.left_out else None
        if number not in main:
            return "another model"
        return "another batch size" if window and number > steady.window[-1].number else "warm-up"

    return [
        StepPoint(
            step.number,
            int(step.steps),
            step.time_s,
            losses.get(step.number),
            step.memory_bytes,
            step.gpu_allocated_bytes,
            why_left_out(step.number, step.pause),
        )
        for step in timed
    ]
