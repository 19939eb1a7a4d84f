"""One row of a comparison, and the outcome that its statistics allow."""

from dataclasses import dataclass
from typing import Literal

from benchfleet.schema.metrics import Metric
from benchfleet.stats.effect import Effect

ALPHA = 0.05

Outcome = Literal[
    "better",
    "worse",
    "higher",
    "lower",
    "no clear difference",
    "not enough data",
    "unstable",
    "not comparable",
]


@dataclass(frozen=True)
class Comparison:
    """`ratio` is the mean of `value` over that of `baseline`; `a12` is the chance that its trial is greater.

    A field of the case is None unless all trials on both sides share it.
    """

    suite: str | None
    job: str | None
    model: str | None
    framework: str | None
    mode: str | None
    precision: str | None
    batch_size: int | None
    gpu_count: int | None
    wrapper: str | None
    host: str | None
    gpu_name: str | None
    parameters: str
    by: str
    value: str
    baseline: str | None
    metric: str
    unit: str | None
    outcome: Outcome
    reason: str | None
    trials: int
    baseline_trials: int
    trials_left_out: int
    trials_unstable: int
    also_differs: tuple[str, ...]
    definition: Metric
    """With the unit and the direction that these trials declare."""
    mean: float | None = None
    baseline_mean: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    p_value: float | None = None
    p_adjusted: float | None = None
    a12: float | None = None
    doubt: str | None = None
    """Why a gate must not pass this row, whatever its figures."""
    difference: float | None = None
    """The mean less the baseline's, for a metric that can be zero. It stands in where there is no ratio."""
    difference_low: float | None = None
    difference_high: float | None = None
    like: tuple[tuple[str, str], ...] = ()
    """The fields that all its trials share, with their values."""


def outcome_of(metric: Metric, effect: Effect, p_adjusted: float, tests: int) -> tuple[Outcome, str | None]:
    if metric.negligible and abs(effect.difference) + effect.difference_margin <= metric.negligible:
        return "no clear difference", f"a difference under {metric.negligible:g} {metric.unit} is negligible"
    if metric.can_be_zero and not effect.difference and not effect.difference_margin:
        return "no clear difference", "every trial has the same value"
    way: Outcome = "higher" if effect.difference > 0 else "lower"
    if metric.better:
        way = "better" if way == metric.better else "worse"
    if abs(effect.difference) <= metric.negligible:
        way = "no clear difference"
    # Strays can pull the means one way while most trials lie the other.
    ranks_agree = (effect.difference > 0) == (effect.a12 > 0.5)
    if p_adjusted < ALPHA:
        return way if effect.excludes_no_effect and ranks_agree else "no clear difference", None
    if effect.least_p * tests < ALPHA:
        return "no clear difference", None
    if effect.excludes_no_effect and effect.a12 in (0, 1) and (t_test_p := effect.t_test_p * tests) < ALPHA:
        return way, f"too few trials to go by ranks, but a t-test gives an adjusted p of {t_test_p:.1g}"
    return "not enough data", f"so few trials show only a plain difference among {tests} tests: repeat more"
