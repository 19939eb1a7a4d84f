"""One thing that a job reported."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

PhaseName = Literal["setup", "warmup", "train", "inference", "evaluation", "teardown"]
ComputePrecision = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "mxfp8", "fp4"]
WorkOf = Literal["rank", "job"]


@dataclass(frozen=True)
class Report:
    """What a job can say itself: the keys of its JSON lines, and the groups of a pattern."""

    phase: PhaseName | None = None
    epoch: int | None = None
    step: int | None = None
    samples: float | None = None
    throughput: float | None = None
    throughput_unit: str | None = None
    final: bool = False
    """Whether the throughput is the program's own figure for the whole run."""
    loss: float | None = None
    accuracy: float | None = None
    framework_version: str | None = None
    clock: Literal["start", "stop"] | None = None
    """Where the job's own clock for time to target starts and stops, as MLPerf's run_start and run_stop."""
    converged: bool | None = None
    monotonic_s: float | None = None
    """When it happened, on the host's monotonic clock."""
    time: float | None = None
    """When it happened, in Unix seconds."""
    tokens: float | None = None
    """Tokens since the report before, without padding. This and the next three are of all the job's GPUs."""
    tokens_per_s: float | None = None
    step_time_s: float | None = None
    """The time of one update of the weights, or the mean since the report before."""
    flops_per_step: float | None = None
    """The FLOPs that the model needs for a step, without work that is recomputed."""
    compute_precision: ComputePrecision | None = None
    """The precision of the matrix products, which sets the peak for MFU. By default the job's label."""
    peak_flops_per_s: float | None = None
    """The peak of one GPU, for a card whose peak benchfleet doesn't know."""
    metrics: dict[str, float] | None = None
    """The job's own metrics, by name."""
    rank: str | None = None
    """The process that printed it: its own number, or else the label that a launcher gave its line."""
    work_of: WorkOf | None = None
    """Whether, from here on, each process reports only its own work or that of the whole job."""


@dataclass(frozen=True)
class Event(Report):
    """A report, and what its parser knows about it. Every value is plain JSON."""

    held_out: bool | None = None
    """Whether the accuracy is on data that the model was not trained on. None where the log doesn't say."""
    caveat: str | None = None
    """What this throughput includes besides training. Without a throughput, why there is none."""
    restart: str | None = None
    """What shows that the job has started again."""
    tokens_per_s_per_gpu: float | None = None
    flops_per_s_per_gpu: float | None = None
    """Both for logs that give one GPU's share. They are multiplied by the job's GPUs."""
    resumes: bool = False
    """Other work, such as validation, has come since the report before."""
    fault: str | None = None
    """What shows that the job computed something wrong."""
    supersedes: bool = False
    """The rates before this report were of a smaller batch, on the way up to this one."""
    unfinished_ramp: str | None = None
    """What shows that the rates may be of a smaller batch than the job is meant to train with."""
    why_null: dict[str, str] | None = None
    """By metric, why the log can't give a figure of its steps."""


REPORT_KEYS = frozenset(field.name for field in fields(Report))
