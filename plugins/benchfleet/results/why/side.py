"""One of the two trials, with whatever its raw files still have."""

import gzip
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Self

import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.results import Results
from benchfleet.results.why.profile import Profile, profile_of
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import GPU_SAMPLES, MEASUREMENT_FILE, PROBE_FILE, TRACE_FILE, decode
from benchfleet.store.warehouse.schema import trials
from benchfleet.trial.probe.inside.steady import steady_state
from benchfleet.trial.probe.inside.steps import Step, mean_per_step, weighted_quantile
from benchfleet.trial.probe.ranks import Rank, parse_ranks

_UNREADABLE = (OSError, EOFError, ValueError, LookupError, TypeError, zlib.error)


@dataclass
class TrialEvidence:
    trial: Measurement
    rank: Rank | None = None
    """The first, which is the one that is profiled."""
    steady: Sequence[Step] = field(default_factory=list)
    profile: Profile | None = None
    clock_mhz: float | None = None
    """Of the slowest GPU in the steady steps. A trial's mean would mostly tell how long it took to start."""
    why_no_files: str | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        if not (path := folder / MEASUREMENT_FILE).is_file():
            raise BadInput(f"{folder} has no {MEASUREMENT_FILE}; give the --out of `benchfleet measure`")
        return cls._read(decode(path.read_bytes(), str(path)), lambda name: (folder / name).open("rb"))

    @classmethod
    def in_warehouse(cls, results: Results, trial_id: str) -> Self:
        with results.warehouse.reading() as connection:
            row = connection.execute(trials.select().where(trials.c.trial_id == trial_id)).first()
        if row is None:
            raise BadInput(f"{trial_id!r} is neither a trial in the warehouse nor a folder")
        raw = RawFiles.of(results.store, row)
        try:
            trial = raw.measurement()
        except FileNotFoundError:
            trial = Measurement.model_construct(**row._asdict())
        return replace(cls._read(trial, raw.open), why_no_files=raw.why_missing(row.raw_uri))

    @classmethod
    def _read(cls, trial: Measurement, opened: Callable[[str], AbstractContextManager[IO[bytes]]]) -> Self:
        side = cls(trial)
        with suppress(*_UNREADABLE):
            with opened(PROBE_FILE) as file:
                side.rank = rank = parse_ranks(line.decode() for line in file)[0]
            side.steady = steady_state(rank.timed).steps if trial.step_time_p50_s else []
            if rank.profiled_steps:
                with opened(TRACE_FILE) as file, gzip.open(file) as trace:
                    side.profile = profile_of(json.load(trace), rank.profiled_steps)
        with suppress(*_UNREADABLE), opened(GPU_SAMPLES) as file:
            side.clock_mhz = side._steady_clock_mhz(pd.read_parquet(file))
        return side

    def _steady_clock_mhz(self, samples: pd.DataFrame) -> float | None:
        if not (self.rank and self.steady and self.trial.first_step_s):
            return None
        started_s = self.rank.timed[0].ended_s - self.trial.first_step_s
        first_s, last_s = (self.steady[n].ended_s - started_s for n in (0, -1))
        is_steady = samples["t_s"].between(first_s, last_s)
        clocks_mhz = samples[is_steady].groupby("gpu_index")["clock_mhz"].mean().dropna()
        return min(clocks_mhz.tolist(), default=None)

    @property
    def step_s(self) -> float | None:
        return (
            mean_per_step(self.steady, lambda step: step.time_s)
            if self.steady
            else self.trial.step_time_p50_s
        )

    @property
    def wait_s(self) -> float:
        return (self.trial.data_wait_pct or 0) / 100 * (self.step_s or 0)

    @property
    def stalls_s(self) -> float:
        """What a minority of slow steps adds to the mean, apart from waiting for data."""
        if not self.steady:
            return 0
        usual_s = weighted_quantile(((step.time_s - step.wait_s, step.steps) for step in self.steady), 0.5)
        return max(mean_per_step(self.steady, lambda step: step.time_s - step.wait_s) - usual_s, 0)

    @property
    def command(self) -> list[str]:
        """Without the trial's own id, which is in the paths of its folder."""
        return [
            word.replace(self.trial.trial_id, "TRIAL") for word in self.trial.environment.get("command", ())
        ]

    @property
    def doubts(self) -> set[str]:
        return {finding.code for finding in self.trial.findings if finding.verdict != "trusted"}

    @property
    def surroundings(self) -> dict[str, object]:
        """Everything that was recorded of what it ran on, and with."""
        trial, found = self.trial, {}
        for name in _SURROUNDINGS:
            found[name] = getattr(trial, name)
        for name in ("parameters", "commits", "tuning"):
            found |= {
                f"{name}.{key}": value for key, value in json.loads(getattr(trial, name) or "{}").items()
            }
        for venv, listed in trial.environment.get("packages", {}).items():
            found |= {f"{venv}.{package}": version for package, version in listed.items()}
        if self.rank:
            found |= self.rank.settings | {"loader_workers": self.rank.loader and self.rank.loader.workers}
        return found


_SURROUNDINGS = (
    "host",
    "nodes",
    "gpu_name",
    "gpu_count",
    "cpu_name",
    "driver_version",
    "cuda_version",
    "kernel",
    "python_version",
    "framework_version",
    "image_digest",
    "gpu_power_limit_w",
    "gpu_clocks_mhz",
    "batch_size",
)
