"""Throughputs in different units, put into one that follows exactly from what every trial stored.

`ab` uses it between trials, so it imports only the standard library.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_SAMPLES, _TOKENS, _STEPS = "samples/s", "tokens/s", "steps/s"
RATE_COLUMNS = (
    "throughput",
    "throughput_unit",
    "tokens_per_s",
    "samples_per_step",
    "tokens_per_step",
    "padding_pct",
    "step_time_p50_s",
    "batch_size",
    "gpu_count",
    "nodes",
)
"""The columns of `results` that a conversion reads."""
Rate = Mapping[str, Any]
"""One trial's RATE_COLUMNS, with None for NULL."""

# A progress bar's `it/s` is not here, since its iteration can be a batch, an update or a whole epoch.
_SPELLINGS = {
    _SAMPLES: re.compile(r"(sample|example|image|img|sequence|seq)s?/s(ec)?", re.I),
    _TOKENS: re.compile(r"(token|tok)s?/s(ec)?", re.I),
    _STEPS: re.compile(r"steps?/s(ec)?", re.I),
}
_COUNTED_IN_SAMPLES = {"samples": "tokens_per_s", "gpu_energy_per_sample_j": "gpu_energy_per_token_j"}
"""The metrics that count samples, each with the one to compare in its place."""
_TOLERANCE_PCT = 1.0
_PROBE_BOTH = "measure both sides with `probe: true`"


class NoCommonUnit(Exception):
    """The throughputs can't be put into one unit. The message names the units and the remedy."""


@dataclass(frozen=True)
class Converted:
    """A throughput for each trial, all in `unit`."""

    unit: str | None
    values: list[float]
    remark: str | None = None
    """What was converted, in words. None if the trials had one unit already."""


def in_one_unit(trials: Sequence[Rate]) -> Converted:
    """Returns the throughputs of trials that all have one, in the same unit. Raises NoCommonUnit."""
    stored = {trial["throughput_unit"] for trial in trials}
    units, throughputs = set(map(_usual_name, stored)), [trial["throughput"] for trial in trials]
    if len(stored) == 1:
        return Converted(stored.pop(), throughputs)
    names = sorted(unit or "no unit" for unit in stored)
    if len(units) == 1:
        return Converted(units.pop(), throughputs, f"{' and '.join(names)} are one unit")
    # Tokens come first, because the sides' sequences may differ in length.
    for unit in (_SAMPLES,) if _may_count_padding(trials) else (_TOKENS, _SAMPLES):
        values = [_in_unit(trial, unit) for trial in trials]
        if all(values):
            return Converted(unit, list(filter(None, values)), f"in {unit}, from {' and '.join(names)}")
    values = [_in_unit(trial, _SAMPLES) or _by_batch_size(trial, trials) for trial in trials]
    if all(values):
        remark = f"in {_SAMPLES}, with {_STEPS} multiplied by the declared batch_size"
        return Converted(_SAMPLES, list(filter(None, values)), remark)
    raise NoCommonUnit(f"throughput_unit: {' against '.join(names)}; {_remedy(trials)}")


def why_samples_differ(metric: str, throughput_units: Iterable[str | None]) -> str | None:
    """Returns why this metric can't be compared, if it counts samples and only some of those are tokens."""
    if metric in _COUNTED_IN_SAMPLES and len({_usual_name(unit) == _TOKENS for unit in throughput_units}) > 1:
        return f"only one side counts each token as a sample; compare {_COUNTED_IN_SAMPLES[metric]}"
    return None


def steps_per_s(trial: Rate) -> float | None:
    """Returns a trial's mean steps a second, or None if that doesn't follow from its figures."""
    return _in_unit(dict.fromkeys(RATE_COLUMNS) | dict(trial), _STEPS) if trial.get("throughput") else None


def _usual_name(unit: str | None) -> str | None:
    """Returns the usual spelling of a unit, such as `samples/s` for `img/sec`."""
    return next((name for name, spelling in _SPELLINGS.items() if spelling.fullmatch(unit or "")), unit)


def _in_unit(trial: Rate, unit: str) -> float | None:
    """Returns the trial's throughput in this unit, or None if that doesn't follow from its figures."""
    stored_unit = _usual_name(trial["throughput_unit"])
    if stored_unit == unit:
        return float(trial["throughput"])
    if unit == _TOKENS and trial["tokens_per_s"]:
        return float(trial["tokens_per_s"])
    per_step = {_SAMPLES: trial["samples_per_step"], _TOKENS: trial["tokens_per_step"], _STEPS: 1}
    if stored_unit and per_step.get(stored_unit) and per_step[unit]:
        return float(trial["throughput"] / per_step[stored_unit] * per_step[unit])
    return None


def _may_count_padding(trials: Sequence[Rate]) -> bool:
    """Whether batches are padded, and some tokens are a job's own count, which may include the padding."""
    return any((trial["padding_pct"] or 0) > _TOLERANCE_PCT for trial in trials) and any(
        _usual_name(trial["throughput_unit"]) == _TOKENS and not trial["tokens_per_s"] for trial in trials
    )


def _is_step_one_batch(trial: Rate) -> bool:
    """Whether the trial counts steps, and nothing suggests that one of them takes several batches.

    A job may not use all the GPUs that it is given. One that reports a step time counts updates of the
    weights, which may add up the gradients of several batches.
    """
    is_on_one_device = trial["gpu_count"] in (0, 1) and "," not in (trial["nodes"] or "")
    counts_steps = _usual_name(trial["throughput_unit"]) == _STEPS
    return counts_steps and is_on_one_device and not trial["step_time_p50_s"]


def _by_batch_size(trial: Rate, trials: Sequence[Rate]) -> float | None:
    """Returns samples a second. A batch size is a mere label, so the probe must have seen it hold."""
    if not (batch_size := trial["batch_size"]) or not _is_step_one_batch(trial):
        return None
    is_confirmed = any(
        other["batch_size"] == batch_size
        and math.isclose(other["samples_per_step"] or 0, batch_size, rel_tol=_TOLERANCE_PCT / 100)
        for other in trials
    )
    return float(trial["throughput"] * batch_size) if is_confirmed else None


def _remedy(trials: Sequence[Rate]) -> str:
    if _may_count_padding(trials):
        return f"one side's tokens may include padding, so {_PROBE_BOTH}"
    unconverted = [trial for trial in trials if not _in_unit(trial, _SAMPLES)]
    lacks_only_labels = all(_is_step_one_batch(trial) and not trial["batch_size"] for trial in unconverted)
    if lacks_only_labels and any(trial["samples_per_step"] for trial in trials):
        return f"give both jobs their `batch_size`, or {_PROBE_BOTH}"
    return f"{_PROBE_BOTH}, or have them report one unit"
