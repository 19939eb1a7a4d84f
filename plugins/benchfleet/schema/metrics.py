"""Every metric: its name, its unit and which way is better. A metric is NULL only with a reason."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from benchfleet.errors import BadInput, suggest

Better = Literal["lower", "higher"]

OWN_PREFIX = "metrics."
"""What goes before the name of a job's own metric, wherever that name could be taken for a column's."""
MOST_OWN_METRICS = 100
LARGEST_OWN_VALUE = 1e100  # The statistics square these values, which must not overflow.
NAME_RULE = "a metric's name has up to 64 letters, digits and any of _ . / - and starts with a letter"
_PAGE_BYTES = 4096
_UNMEASURED = "unmeasured_pct("
_OWN_NAME = re.compile(r"(?!metrics\.)[A-Za-z][A-Za-z0-9_./-]{0,63}")


@dataclass(frozen=True)
class Metric:
    """A quantity that trials are compared on: a column of `results`, a share, or a job's own metric."""

    name: str
    label: str
    unit: str | None
    better: Better | None = None
    """Which way is better, or None where neither is, as for a count of samples."""
    can_be_zero: bool = False
    """Whether it can be 0 or negative. For any other metric, such a value is no measurement."""
    is_own: bool = False
    """Whether the job prints it, under the name in `label`."""
    scale: float | None = None
    """The usual size of the values, in a history that has some of 0 or less and so can't use ratios."""
    negligible: float = 0
    """A difference up to this size counts as none. Near zero, a percentage alone would make much of it."""
    is_cached: bool = False
    """Whether a cold cache multiplies it in a night's first trial, so one or two trials prove nothing."""
    is_repeatable: bool = False
    """Whether a job with a seed gives the same value each time, but for rounding, so that any move counts."""

    @property
    def magnification(self) -> int:
        """How many times finer than speed it is judged. Rounding moves a loss by up to 0.05%."""
        return 10 if self.is_repeatable else 1

    @property
    def column(self) -> str:
        """The metric's name in a frame of trials."""
        return OWN_PREFIX + self.label if self.is_own else self.name

    @property
    def is_temperature(self) -> bool:
        """Whether it is in °C, where a ratio means nothing."""
        return self.unit == "°C"

    @property
    def is_share(self) -> bool:
        """Whether it is one of SHARES or an `unmeasured_share`, which are of many trials and not of one."""
        return self.name in SHARES or self.is_unmeasured_share

    @property
    def is_unmeasured_share(self) -> bool:
        """Whether it is the share of trials that lack some metric."""
        return self.name.startswith(_UNMEASURED)

    @property
    def worse_sign(self) -> int:
        """The sign of a change for the worse."""
        return -1 if self.better == "higher" else 1

    def is_worse(self, change: float) -> bool:
        """Returns whether the change is for the worse."""
        return self.worse_sign * change > 0

    def opposing(self, change: float) -> Metric:
        """Returns the metric, or if it has no direction, one to which this change is for the worse."""
        return self if self.better else replace(self, better="higher" if change < 0 else "lower")

    def worse_by_pct(self, change: float, baseline: float) -> float:
        """Returns how much worse the change is, in percent of the baseline: infinite from a baseline of 0."""
        if abs(change) <= self.negligible:
            return 0.0
        if not baseline:
            return self.worse_sign * change * math.inf if change else 0.0
        return self.worse_sign * 100 * change / abs(baseline)


def _by_name(*metrics: Metric) -> dict[str, Metric]:
    return {metric.name: metric for metric in metrics}


METRICS = _by_name(
    Metric("duration_s", "Duration", "s", "lower"),
    Metric("throughput", "Throughput", "per s", "higher"),
    Metric("samples", "Samples", None),
    Metric("loss", "Loss", None, "lower", can_be_zero=True),
    Metric("accuracy", "Accuracy", None, "higher", can_be_zero=True),
    Metric("time_to_target_s", "Time to the target", "s", "lower"),
    Metric("gpu_energy_to_target_j", "GPU energy to the target", "J", "lower"),
    Metric("gpu_energy_j", "GPU energy", "J", "lower"),
    Metric("gpu_energy_integrated_j", "GPU energy from power readings", "J"),
    Metric("gpu_energy_net_j", "Net GPU energy", "J", "lower", can_be_zero=True),
    Metric("gpu_energy_per_sample_j", "GPU energy per sample", "J", "lower"),
    Metric("gpu_idle_power_w", "Idle GPU power", "W"),
    Metric("gpu_power_mean_w", "Mean GPU power", "W", "lower"),
    Metric("gpu_temp_max_c", "Highest GPU temperature", "°C", "lower"),
    Metric("gpu_util_mean_pct", "Mean GPU utilisation", "%", can_be_zero=True),
    Metric("gpu_memory_max_bytes", "Peak GPU memory", "bytes", "lower", can_be_zero=True),
    Metric("cpu_energy_j", "CPU energy", "J", "lower"),
    Metric("dram_energy_j", "DRAM energy", "J", "lower"),
    Metric("system_energy_j", "System energy", "J", "lower"),
    Metric("cost_usd", "Cost", "USD", "lower"),
    Metric("co2_g", "CO₂", "g", "lower"),
    Metric("cooldown_s", "Cooldown", "s", can_be_zero=True),
    Metric("start_temp_excess_c", "Start above the idle temperature", "°C", can_be_zero=True),
    Metric("gpu_throttled_s", "Time throttled", "s", can_be_zero=True),
    Metric("gpu_power_capped_s", "Time at the power cap", "s", can_be_zero=True),
    Metric("sample_gap_max_s", "Longest delay of a reading", "s", can_be_zero=True),
    Metric("energy_disagreement_pct", "Disagreement between energies", "%", can_be_zero=True),
    Metric("other_cpu_pct", "CPU time of other processes", "%", can_be_zero=True),
    Metric("throughput_outlier_ratio", "Throughput's distance from the median", "×"),
    Metric("steps", "Steps", None),
    Metric("first_step_s", "Time to the first step", "s", "lower"),
    Metric("step_time_p50_s", "Median step time", "s", "lower"),
    Metric("step_time_p99_s", "99th percentile of step times", "s", "lower"),
    Metric("data_wait_pct", "Waiting for data", "%", "lower", can_be_zero=True),
    Metric("samples_per_step", "Samples per step", None),
    Metric("tokens_per_step", "Tokens per step", None),
    Metric("tokens_per_s", "Tokens per second", "per s", "higher"),
    Metric("gpu_energy_per_step_j", "GPU energy per step", "J", "lower"),
    Metric("gpu_energy_per_token_j", "GPU energy per token", "J", "lower"),
    Metric("flops_per_step", "FLOPs per step", None),
    Metric("mfu_pct", "Model FLOPs utilisation", "%", "higher"),
    Metric("paused_pct", "Time paused", "%", "lower", can_be_zero=True, negligible=0.5),
    Metric("compile_s", "Time compiling", "s", "lower", can_be_zero=True, negligible=1, is_cached=True),
    Metric("recompilations", "Recompilations", None, "lower", can_be_zero=True),
    Metric("memory_peak_bytes", "Peak host memory", "bytes", "lower"),
    Metric(
        "memory_growth_bytes_per_step",
        "Host memory growth per step",
        "bytes",
        "lower",
        can_be_zero=True,
        # Without any leak, a process's memory moves by megabytes over a few hundred steps.
        negligible=16 * _PAGE_BYTES,
    ),
    Metric("gpu_allocated_peak_bytes", "Peak allocated GPU memory", "bytes", "lower"),
    Metric(
        "gpu_allocated_growth_bytes_per_step",
        "Allocated GPU memory growth per step",
        "bytes",
        "lower",
        can_be_zero=True,
        negligible=_PAGE_BYTES,
    ),
    Metric("cost_per_step_usd", "Cost per step", "USD", "lower"),
    Metric("cost_per_million_tokens_usd", "Cost per million tokens", "USD", "lower"),
    Metric("padding_pct", "Padding", "%", can_be_zero=True),
    Metric("learning", "Learning", None, can_be_zero=True, is_repeatable=True),
)
"""The built-in metrics, by name. Each is a column of `results`, and a field of `Result`."""

STEP_METRICS = (
    "steps",
    "first_step_s",
    "step_time_p50_s",
    "step_time_p99_s",
    "data_wait_pct",
    "samples_per_step",
    "tokens_per_step",
    "tokens_per_s",
    "flops_per_step",
    "paused_pct",
    "compile_s",
    "recompilations",
    "padding_pct",
    "gpu_allocated_peak_bytes",
    "gpu_allocated_growth_bytes_per_step",
)
"""The metrics that the probe gives. MFU and the energies per step and token follow from them."""

SHARES = _by_name(
    Metric("failed_pct", "Failed trials", "%", "lower", can_be_zero=True),
    Metric("missed_target_pct", "Trials that missed the target", "%", "lower", can_be_zero=True),
    Metric("throttled_pct", "Throttled trials", "%", "lower", can_be_zero=True),
    Metric("untrusted_pct", "Untrusted trials", "%", "lower", can_be_zero=True),
    Metric("unstable_nights_pct", "Unstable nights", "%", "lower", can_be_zero=True),
)
"""Shares of a case's trials or nights that went wrong. Means leave those out, so they are watched too."""

ALWAYS_ANALYSED = _by_name(
    *(metric for metric in METRICS.values() if metric.better and not metric.can_be_zero)
)
"""The metrics that every analysis reads. The others are read when they are asked for or declared."""

SPEED_AND_ENERGY = ("duration_s", "throughput", "gpu_energy_j", "cpu_energy_j", "dram_energy_j")
WATCHED = (*SPEED_AND_ENERGY, "learning")
"""The metrics whose changes are sought in every history."""

WHOLE_RUN_METRICS = frozenset(
    {"duration_s", "samples", "steps", "cost_usd", "co2_g", "gpu_power_mean_w", "gpu_util_mean_pct"}
    | {"gpu_energy_j", "gpu_energy_integrated_j", "gpu_energy_net_j", "cpu_energy_j", "dram_energy_j"}
)
"""The metrics that are not judged in a trial that the probe stopped, since its length was our choice."""
PER_STEP_METRICS = {
    "duration_s": "step_time_p50_s",
    "gpu_energy_j": "gpu_energy_per_step_j",
    "cost_usd": "cost_per_step_usd",
}
"""What a trial that the probe stopped is judged on, in place of each metric of the whole run."""


def is_own_name(name: str) -> bool:
    """Returns whether a job can give its own metric this name."""
    return _OWN_NAME.fullmatch(name) is not None


def own_metric(name: str) -> Metric:
    """Returns a job's own metric, without a unit or direction. It has a prefix if its name is taken."""
    is_taken = name in METRICS or name in SHARES
    return Metric(OWN_PREFIX + name if is_taken else name, name, None, can_be_zero=True, is_own=True)


def unmeasured_share(name: str) -> Metric:
    """Returns the share of usable trials that lack this metric, though earlier ones had it."""
    return Metric(f"{_UNMEASURED}{name})", f"Trials without {name}", "%", "lower", can_be_zero=True)


def metric_named(name: str) -> Metric:
    """Returns the built-in metric or the share of this name, or else a job's own metric."""
    if name.startswith(_UNMEASURED):
        return unmeasured_share(name.removeprefix(_UNMEASURED).removesuffix(")"))
    return METRICS.get(name) or SHARES.get(name) or own_metric(name.removeprefix(OWN_PREFIX))


def value_in_summary(summary: Mapping[str, Any], name: str) -> float | None:
    """Returns a metric's usable value in a measurement's summary, or None.

    A column with no value gives way to the job's own metric of that name.
    """
    metric = metric_named(name)
    if name in WHOLE_RUN_METRICS and summary.get("stopped_when_measured"):
        return None
    value: float | None = None if metric.is_own else summary.get(name)
    if value is None:
        own_metrics: dict[str, float | None] = summary.get("metrics", {})
        return own_metrics.get(name.removeprefix(OWN_PREFIX))
    return value if metric.can_be_zero or value > 0 else None


def own_names(columns: Iterable[str]) -> list[str]:
    """Returns the names of the jobs' own metrics among the columns of a frame of trials."""
    names = (column.removeprefix(OWN_PREFIX) for column in columns if column.startswith(OWN_PREFIX))
    return list(filter(is_own_name, names))


def judged_metrics(names: Iterable[str], own: Collection[str] = ()) -> list[Metric]:
    """Returns the metrics that a user named. Raises BadInput unless each is built in or in `own`."""
    metrics = list(dict.fromkeys(map(metric_named, names)))
    for metric in metrics:
        if metric.is_share or (metric.is_own and metric.label not in own):
            choices = [*METRICS, *(own_metric(name).name for name in own)]
            hint = suggest(metric.name, choices)
            raise BadInput(f"{metric.name!r} is not a metric that can be judged; {hint}")
    return metrics
