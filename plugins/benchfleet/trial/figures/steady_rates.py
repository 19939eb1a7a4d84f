"""The figures of steady training, from the probe or from the job's own reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.metrics import STEP_METRICS
from benchfleet.trial.figures.peaks import PRECISIONS, known_precision, peak_flops_per_s

# A card's energy counter moves about ten times a second.
_SHORTEST_ENERGY_S = 1.0
NEEDS_PROBE = "The job didn't report it, and has no `probe`."


@dataclass
class SteadyRates:
    """A job's speed and work per step after its warm-up, on all its ranks, by one method."""

    figures: dict[str, float | None] = field(default_factory=dict)
    """By the names in STEP_METRICS. `why_null` has the reasons for those that are None."""
    why_null: dict[str, str] = field(default_factory=dict)
    why_null_otherwise: str = NEEDS_PROBE
    steps_per_s: float | None = None
    samples_per_s: float | None = None
    flops_per_s: float | None = None
    precision: str | None = None
    peak_flops_per_s: float | None = None
    """One GPU's peak, where the user states it."""
    spans_s: list[tuple[float, float]] = field(default_factory=list)
    """When it trained at these rates, on the host's monotonic clock."""

    def put(self, name: str, value: float | None, why_null: str) -> None:
        """Sets a figure, with the reason to give if it is None."""
        self.figures[name], self.why_null[name] = value, why_null

    def why_no(self, name: str) -> str:
        """Returns why this figure is NULL."""
        return self.why_null.get(name, self.why_null_otherwise)


def best_rates(options: Mapping[str, float], probed: SteadyRates, reported: SteadyRates) -> SteadyRates:
    """Returns each figure by the first method that has it: stated, probed, or reported by the job.

    `options` are the probe's. FLOPs, a precision or a peak that the job prints count as stated.
    """
    stated = {"flops_per_step": reported.figures.get("flops_per_step"), **options}
    figures = {}
    for name in STEP_METRICS:
        values = (method.get(name) for method in (stated, probed.figures, reported.figures))
        figures[name] = next((value for value in values if value is not None), None)
    rates = replace(
        probed if probed.steps_per_s else reported,
        figures=figures,
        why_null=reported.why_null | probed.why_null,
        why_null_otherwise=probed.why_null_otherwise,
        precision=reported.precision or probed.precision,
        peak_flops_per_s=options.get("peak_flops_per_s") or reported.peak_flops_per_s,
    )
    if steps_per_s := probed.steps_per_s:
        samples, tokens, flops = (figures[f"{work}_per_step"] for work in ("samples", "tokens", "flops"))
        rates.samples_per_s = samples and samples * steps_per_s
        rates.flops_per_s = flops * steps_per_s if flops else reported.flops_per_s
        tokens_per_s = tokens * steps_per_s if tokens else figures["tokens_per_s"]
        rates.put("tokens_per_s", tokens_per_s, rates.why_no("tokens_per_step"))
    return rates


def set_step_figures(
    trial: Measurement,
    rates: SteadyRates,
    steady_j: float | None,
    steady_s: float,
    usd_per_hour: float | None,
) -> None:
    """Sets the figures of steps, the energy and cost per unit of work, and MFU.

    `steady_j` is the GPUs' energy in the rates' spans, which last `steady_s` in all.
    """
    for name in STEP_METRICS:
        trial.set_metric(name, rates.figures.get(name), rates.why_no(name))
    power_w = steady_j / steady_s if steady_j and steady_s >= _SHORTEST_ENERGY_S else None
    too_short = (
        f"Less than {_SHORTEST_ENERGY_S:g} s of steady steps came in stretches that a sensor can resolve."
    )
    energy = power_w, trial.unmeasured.get("gpu_energy_j", too_short)
    cost = None if usd_per_hour is None else usd_per_hour / 3600, trial.unmeasured.get("cost_usd", "")
    steps = rates.steps_per_s, rates.why_no("step_time_p50_s")
    tokens = trial.tokens_per_s, rates.why_no("tokens_per_s")
    ratios = {
        "gpu_energy_per_step_j": (energy, steps, 1),
        "gpu_energy_per_token_j": (energy, tokens, 1),
        "cost_per_step_usd": (cost, steps, 1),
        "cost_per_million_tokens_usd": (cost, tokens, 1e6),
    }
    if rates.samples_per_s:  # This replaces the figure from whole phases, which include warm-up.
        ratios["gpu_energy_per_sample_j"] = (energy, (rates.samples_per_s, ""), 1)
    for name, ((spent_per_s, no_spending), (work_per_s, no_work), work) in ratios.items():
        ratio = work * spent_per_s / work_per_s if spent_per_s is not None and work_per_s else None
        trial.set_metric(name, ratio, no_spending if work_per_s else no_work)
    trial.set_metric("mfu_pct", *_mfu_pct(trial, rates))


def _mfu_pct(trial: Measurement, rates: SteadyRates) -> tuple[float | None, str]:
    """Returns the model FLOPs utilisation, or None and the reason."""
    if not rates.flops_per_s:
        return None, rates.why_no("flops_per_step" if trial.flops_per_step is None else "step_time_p50_s")
    precision, peak = known_precision(rates.precision or trial.precision), rates.peak_flops_per_s
    if trial.gpu_count is None:
        return None, "The number of the job's GPUs is not known."
    if not peak and not trial.gpu_count:
        return None, "The job has no GPU, and states no peak_flops_per_s."
    if not peak and precision not in PRECISIONS:
        return None, f"The peak depends on the job's `precision`: one of {', '.join(PRECISIONS)}."
    if not peak and any(gpu.shared for gpu in trial.gpus):
        return None, "The job has only a part of a card. State that part's peak_flops_per_s."
    if not (peak := peak or peak_flops_per_s(trial.gpu_name, str(precision))):
        return None, f"The {precision} peak of {trial.gpu_name} is not known. State peak_flops_per_s."
    mfu_pct = 100 * rates.flops_per_s / (peak * (trial.gpu_count or 1))
    if mfu_pct > 100:
        return None, "The FLOPs are more than the GPUs can do. Check them, the precision and the peak."
    return mfu_pct, ""
