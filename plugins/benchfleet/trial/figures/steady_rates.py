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
    """How a whole job trained once it was warm."""

    figures: dict[str, float | None] = field(default_factory=dict)
    """By the names in OF_STEPS."""
    why_null: dict[str, str] = field(default_factory=dict)
    why_null_otherwise: str = NEEDS_PROBE
    steps_per_s: float | None = None
    samples_per_s: float | None = None
    flops_per_s: float | None = None
    precision: str | None = None
    peak_flops_per_s: float | None = None
    """Of one GPU, where the user states it."""
    spans_s: list[tuple[float, float]] = field(default_factory=list)
    """When it trained at this pace, on the host's monotonic clock."""

    def put(self, name: str, value: float | None, why_null: str) -> None:
        self.figures[name], self.why_null[name] = value, why_null

    def why_no(self, name: str) -> str:
        return self.why_null.get(name, self.why_null_otherwise)


def pace_by_best_method(
    options: Mapping[str, float], probed: SteadyRates, reported: SteadyRates
) -> SteadyRates:
    """Returns each figure by the first method that has it: stated, probed, or reported by the job.

    `options` are the probe's. FLOPs, a precision or a peak that the job prints count as stated.
    """
    stated = {"flops_per_step": reported.figures.get("flops_per_step"), **options}
    figures = {}
    for name in STEP_METRICS:
        values = (method.get(name) for method in (stated, probed.figures, reported.figures))
        figures[name] = next((value for value in values if value is not None), None)
    pace = replace(
        probed if probed.steps_per_s else reported,
        figures=figures,
        why_null=reported.why_null | probed.why_null,
        why_null_otherwise=probed.why_null_otherwise,
        precision=reported.precision or probed.precision,
        peak_flops_per_s=options.get("peak_flops_per_s") or reported.peak_flops_per_s,
    )
    if steps_per_s := probed.steps_per_s:
        samples, tokens, flops = (figures[f"{work}_per_step"] for work in ("samples", "tokens", "flops"))
        pace.samples_per_s = samples and samples * steps_per_s
        pace.flops_per_s = flops * steps_per_s if flops else reported.flops_per_s
        tokens_per_s = tokens * steps_per_s if tokens else figures["tokens_per_s"]
        pace.put("tokens_per_s", tokens_per_s, pace.why_no("tokens_per_step"))
    return pace


def fill_pace(
    result: Measurement,
    pace: SteadyRates,
    steady_j: float | None,
    steady_s: float,
    usd_per_hour: float | None,
) -> None:
    """Sets the figures of steps. The job's GPUs used `steady_j` in the pace's spans, of `steady_s`."""

    def put(name: str, value: float | None, why_null: str) -> None:
        setattr(result, name, value)
        if value is None:
            result.unmeasured[name] = why_null

    for name in STEP_METRICS:
        put(name, pace.figures.get(name), pace.why_no(name))
    power_w = steady_j / steady_s if steady_j and steady_s >= _SHORTEST_ENERGY_S else None
    too_short = f"The steady steps were timed for less than {_SHORTEST_ENERGY_S:g} s."
    energy = power_w, result.unmeasured.get("gpu_energy_j", too_short)
    cost = None if usd_per_hour is None else usd_per_hour / 3600, result.unmeasured.get("cost_usd", "")
    steps = pace.steps_per_s, pace.why_no("step_time_p50_s")
    tokens = result.tokens_per_s, pace.why_no("tokens_per_s")
    ratios = {
        "gpu_energy_per_step_j": (energy, steps, 1),
        "gpu_energy_per_token_j": (energy, tokens, 1),
        "cost_per_step_usd": (cost, steps, 1),
        "cost_per_million_tokens_usd": (cost, tokens, 1e6),
    }
    if pace.samples_per_s:
        ratios["gpu_energy_per_sample_j"] = (energy, (pace.samples_per_s, ""), 1)
    for name, ((spent_per_s, no_spending), (work_per_s, no_work), work) in ratios.items():
        ratio = work * spent_per_s / work_per_s if spent_per_s is not None and work_per_s else None
        put(name, ratio, no_spending if work_per_s else no_work)
    put("mfu_pct", *_mfu_pct(result, pace))


def _mfu_pct(result: Measurement, pace: SteadyRates) -> tuple[float | None, str]:
    if not pace.flops_per_s:
        return None, pace.why_no("flops_per_step" if result.flops_per_step is None else "step_time_p50_s")
    precision, peak = known_precision(pace.precision or result.precision), pace.peak_flops_per_s
    if result.gpu_count is None:
        return None, "The number of the job's GPUs is not known."
    if not peak and not result.gpu_count:
        return None, "The job has no GPU, and states no peak_flops_per_s."
    if not peak and precision not in PRECISIONS:
        return None, f"The peak depends on the job's `precision`: one of {', '.join(PRECISIONS)}."
    if not peak and any(gpu.shared for gpu in result.gpus):
        return None, "The job has only a part of a card. State that part's peak_flops_per_s."
    if not (peak := peak or peak_flops_per_s(result.gpu_name, str(precision))):
        return None, f"The {precision} peak of {result.gpu_name} is not known. State peak_flops_per_s."
    mfu_pct = 100 * pace.flops_per_s / (peak * (result.gpu_count or 1))
    if mfu_pct > 100:
        return None, "The FLOPs are more than the GPUs can do. Check them, the precision and the peak."
    return mfu_pct, ""
