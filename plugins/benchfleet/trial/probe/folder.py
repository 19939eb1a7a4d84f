"""The host's side of the probe: the folder that takes it into a job, and reading the log that comes back."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from benchfleet.errors import BenchfleetError
from benchfleet.schema.learning import ModelRecord
from benchfleet.schema.raw_format import PROBE_FILE, TRACE_FILE, DamagedFile, sha256_of
from benchfleet.schema.record import Record
from benchfleet.schema.speedups import Speedup
from benchfleet.suite.job import Probe
from benchfleet.trial.probe.inside.steady import main_stage, steady_state, with_shared_pauses
from benchfleet.trial.probe.inside.steps import (
    CHECKPOINT,
    EPOCH_START,
    EVALUATION,
    Extent,
    FlopCount,
    Size,
    Step,
)
from benchfleet.trial.probe.profile import UNREADABLE, Profile, read_profile

_LARGEST_TRACE_BYTES = 50e6
_LARGEST_READ_TRACE_BYTES = 10e6  # Reading one takes a hundred times its size in memory.


class ProbeFolder:
    """The folder `.probe` in a trial's folder, which containers mount too."""

    def __init__(self, trial_dir: Path, probe: Probe | None, mode: str | None = None, **task: int) -> None:
        """`task` has the options that an experiment adds to the job's own."""
        self.options = None if probe is None else probe.model_dump(exclude_none=True) | task
        self._mode, self._is_in_use = mode, False
        self.path = trial_dir / ".probe"
        self._out = self.path / "out"

    def fill(self, cpu_limit: float = math.inf) -> None:
        """Copies the probe and its options into the folder, if the job is to be probed."""
        if self.options is None:
            return
        self._is_in_use = True
        here = Path(__file__).parent
        self._out.mkdir(parents=True, exist_ok=True)
        for source in (here / "sitecustomize.py", *here.glob("inside/**/*.py")):
            (copy := self.path / source.relative_to(here)).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(source, copy)
        (self.path / "options.json").write_text(
            json.dumps(self.options | {"mode": self._mode, "cpu_limit": cpu_limit})
        )
        # A container's user can be anyone.
        for path in (self.path, *self.path.rglob("*")):
            path.chmod(0o1777 if path == self._out else 0o755)

    def env(self, python_path: Callable[[], str | None]) -> dict[str, str]:
        """Returns the variables that load the probe, between `fill` and `collect`, and otherwise none.

        `python_path` returns the PYTHONPATH that the job would have had.
        """
        if not self._is_in_use:
            return {}
        env = {"PYTHONPATH": os.pathsep.join(filter(None, (str(self.path), python_path())))}
        # The order of a set of strings, such as a vocabulary, is random too.
        return env | {"PYTHONHASHSEED": "0"} if "learning_seed" in (self.options or ()) else env

    def collect(self, folder: Path) -> None:
        """Joins the processes' logs as `probe.jsonl` in `folder`, if any process loaded the probe."""
        self._is_in_use = False
        if not (self._out / "attached").exists():
            return
        files = [path for path in sorted(self._out.iterdir()) if path.is_file() and not path.is_symlink()]
        with (folder / PROBE_FILE).open("wb") as collected:
            for path in files:
                if path.suffix == ".jsonl":
                    # A process that was killed can leave half a line.
                    with path.open("rb") as lines, suppress(ValidationError):
                        for line in lines:
                            Line.model_validate_json(line)
                            collected.write(line.rstrip() + b"\n")
                elif path.name == TRACE_FILE and path.stat().st_size <= _LARGEST_TRACE_BYTES:
                    shutil.copyfile(path, folder / TRACE_FILE)


# The first format names no checkpoint, so a step this many times the median is taken for one, if it is rare.
_CHECKPOINT_RATIO, _MOST_CHECKPOINTS_SHARE = 5, 0.05


class FirstFormatStep(NamedTuple):
    """A step in the probe's first format of log, which users have stored."""

    number: int
    ended_s: float
    time_s: float
    wait_s: float = 0
    model: Size = Size()
    loader: Size = Size()
    evaluated: bool = False
    began_epoch: bool = False
    lag_s: float = 0

    @property
    def pause(self) -> str | None:
        """The pause that its flags stand for, if any."""
        return EVALUATION if self.evaluated else EPOCH_START if self.began_epoch else None


class FirstFormatCount(NamedTuple):
    """The one count of FLOPs in a log of the first format, with the size of its step's batch."""

    flops_by_precision: dict[str, float]
    model: Size


class Loader(BaseModel):
    """The settings of a job's first DataLoader."""

    collates: bool
    """Its batch size is above 1, so its batches are what the user calls batches."""
    workers: int


class Epoch(BaseModel):
    """The usual epoch of a job's training loader."""

    start_s: float
    """The time until its first batch, with that of ending the epoch before."""
    steps: float


class Facts(BaseModel):
    """The facts of a whole process. A later line's value replaces an earlier one's."""

    model_config = ConfigDict(defer_build=True)

    rank: int = 0
    ranks: int = 1
    steps: int | None = None
    """How many steps it had taken when it was measured, or when it ended."""
    is_measured: bool = False
    is_inspected: bool = False
    forced_exit: str | None = None
    """Why the probe ended the process at once, after it had been measured."""
    loader: Loader | None = None
    epoch: Epoch | None = None
    share: Size = Size(1, 1, 1)
    """This rank's share of each size. It is below 1 where ranks that divide a model see the same batch."""
    weights_sum: float | None = None
    """Its weights' sum, which tells copies of a model if no library says how ranks divide the work."""
    last_loss: float | None = None
    """The loss of its last step, if that step wasn't timed."""
    trains: bool = False
    """In `mode: inference`, it updated weights after its first step."""
    framework_version: str | None = None
    settings: dict[str, Any] = {}
    compile_s: float | None = None
    gpu_allocated_peak_bytes: float | None = None
    profiled_steps: int | None = None
    profiled_pauses: list[str] = []
    profiled_elements: float | None = None
    """The elements in the inputs of the mean profiled step."""
    learning: ModelRecord | None = None
    speedups: list[Speedup] = []
    unknown: dict[str, str] = {}
    """Why a part of the probe gave up, by that part."""


class Line(Facts):
    """One line of the log, which sets some of these fields. A line with `rank` begins another process."""

    timed: Step | None = None
    counted: FlopCount | None = None
    step: FirstFormatStep | None = None
    count: FirstFormatCount | None = None


class Rank(Facts):
    """All that the probe saw in one process: its facts, its timed steps and its counts of FLOPs."""

    timed: list[Step] = []
    counts: list[FlopCount] = []
    profile: Profile | None = None


def parse_ranks(lines: Iterable[str]) -> list[Rank]:
    """Returns the processes in these lines of `probe.jsonl`, in the order of their ranks."""
    processes: list[list[Line]] = []
    for line in map(Line.model_validate_json, lines):
        if "rank" in line.model_fields_set:
            processes.append([])
        if processes:
            processes[-1].append(line)
    return sorted(map(_rank_of, processes), key=lambda rank: rank.rank)


def read_ranks(path_of: Callable[[str], Path], record: Record) -> list[Rank]:
    """Returns the processes in a trial's `probe.jsonl`. Raises DamagedFile if its checksum is wrong.

    The first has its profile, if that can be read. No figure depends on the trace, so users may delete it.
    """
    if record.probe_sha256 is None:
        return []
    if record.probe_sha256 != sha256_of(path := path_of(PROBE_FILE)):
        raise DamagedFile(f"the checksum of {path.name} differs")
    ranks = _read(path)
    if ranks and ranks[0].profiled_steps:
        with suppress(BenchfleetError, *UNREADABLE), (path := path_of(TRACE_FILE)).open("rb") as trace:
            if path.stat().st_size <= _LARGEST_READ_TRACE_BYTES:
                ranks[0].profile = read_profile(trace, ranks[0].profiled_steps)
    return ranks


def ended_in_inspection(path: Path) -> bool:
    """Returns whether the job was measured, and then ended while the probe profiled it or counted FLOPs."""
    ranks = _read(path) if path.exists() else []
    return all(rank.is_measured for rank in ranks) and not all(rank.is_inspected for rank in ranks)


class StepPoint(NamedTuple):
    """One point in a chart of a job's steps: a step, or the mean of several in a long run."""

    number: int
    """The number of the last step that it covers."""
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
    steady, main_numbers = steady_state(timed), {step.number for step in main_stage(timed)}
    window_numbers = {step.number for step in steady.window}
    # Only a pipeline's last stage has a loss.
    with_loss = next((rank for rank in ranks if any(step.loss is not None for step in rank.timed)), ranks[0])
    losses = {step.number: step.loss for step in with_loss.timed}

    def why_left_out(number: int, pause: str | None) -> str | None:
        if number in window_numbers:
            return pause if pause in steady.left_out else None
        if number not in main_numbers:
            return "another model"
        return "another batch size" if window_numbers and number > steady.window[-1].number else "warm-up"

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


def _rank_of(lines: list[Line]) -> Rank:
    rank = Rank(unknown={part: why for line in lines for part, why in line.unknown.items()})
    for line in lines:
        for name in line.model_fields_set & (Facts.model_fields.keys() - {"unknown"}):
            setattr(rank, name, getattr(line, name))
    rank.timed = [line.timed for line in lines if line.timed]
    rank.counts = [line.counted for line in lines if line.counted]
    if first_format_steps := [line.step for line in lines if line.step]:
        count = next((line.count for line in lines if line.count), None)
        rank.timed, rank.counts = _upgrade_first_format(first_format_steps, count)
        rank.framework_version = rank.settings.get("torch")
    return rank


def _read(path: Path) -> list[Rank]:
    with path.open(encoding="utf-8") as lines:
        return parse_ranks(lines)


def _upgrade_first_format(
    steps: Sequence[FirstFormatStep], count: FirstFormatCount | None
) -> tuple[list[Step], list[FlopCount]]:
    """Returns one process's steps and counts in the present format.

    Those logs have no shapes and only one count. So a batch's size stands for its kind, and the count is
    scaled to each size.
    """
    limit_s = _CHECKPOINT_RATIO * median(step.time_s for step in steps)
    long = {step.number for step in steps[2:] if not step.pause and step.time_s - step.wait_s > limit_s}
    checkpoints = long if len(long) <= max(_MOST_CHECKPOINTS_SHARE * len(steps), 1) else set()
    kinds = {size: kind for kind, size in enumerate(dict.fromkeys(_elements(step.model) for step in steps))}
    timed = [
        Step(
            step.number,
            step.ended_s,
            step.time_s,
            pause=CHECKPOINT if step.number in checkpoints else step.pause,
            kinds={kinds[_elements(step.model)]: 1},
            model=step.model,
            loader=step.loader,
            wait_s=step.wait_s,
            lag_s=step.lag_s,
        )
        for step in steps
    ]
    if not count:
        return timed, []
    counts = []
    for size, kind in kinds.items():
        scale = size / _elements(count.model) if size and _elements(count.model) else 1
        flops = {precision: scale * flops for precision, flops in count.flops_by_precision.items()}
        counts.append(FlopCount(kind, flops, Extent()))
    return timed, counts


def _elements(size: Size) -> float:
    return size.positions or size.samples
