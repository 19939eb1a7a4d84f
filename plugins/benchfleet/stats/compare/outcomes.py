"""A comparison's row, and its outcome: for a metric's means, and for the share of trials that failed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from benchfleet.schema.metrics import SHARES, Metric
from benchfleet.stats.compare.effects import Effect, holm
from benchfleet.stats.compare.matching import Pair
from benchfleet.stats.history.steps import fisher_p_value

# MERGED comparison:
# One row of a comparison, and the outcome that its statistics allow.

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


# MERGED setbacks:
# The trials that a comparison's means leave out. The survivors of a side that often fails prove little.

MOST_EXTRA_LEFT_OUT_PCT = 20


def setback_rows(columns: dict[str, Any], pair: Pair, like: Comparison) -> Iterator[Comparison]:
    """Their means are percentages of trials, and they have no ratio, since the baseline's is often 0."""
    for name in ("failed_pct", "missed_target_pct") if not pair.mismatches else ():
        ours, theirs = (
            side[~np.isnan(side)] for side in (columns[name][pair.rows], columns[name][pair.baseline_rows])
        )
        if ours.any() and len(theirs):
            bad, baseline_bad = int(np.count_nonzero(ours)), int(np.count_nonzero(theirs))
            yield replace(
                like,
                metric=name,
                definition=SHARES[name],
                unit=None,
                reason=f"{bad} of {len(ours)} trials against {baseline_bad} of {len(theirs)}",
                trials=len(ours),
                baseline_trials=len(theirs),
                mean=float(ours.mean()),
                baseline_mean=float(theirs.mean()),
                p_value=fisher_p_value(bad, len(ours), baseline_bad, len(theirs)),
                doubt=None,
            )


def with_setback_outcomes(rows: list[Comparison]) -> list[Comparison]:
    """They are a family of tests of their own, so that a crash doesn't weaken the tests of the means."""
    places = [place for place, row in enumerate(rows) if row.metric in SHARES]
    judged = list(rows)
    for place, p in zip(places, holm([rows[place].p_value or 0 for place in places]), strict=True):
        # Three failures in three against none is exactly at the limit.
        is_worse = round(p, 9) <= ALPHA
        judged[place] = replace(
            rows[place], p_adjusted=p, outcome="worse" if is_worse else "no clear difference"
        )
    return judged


def doubt_about(columns: dict[str, Any], pair: Pair, used: int, baseline_used: int) -> str | None:
    if pair.is_baseline_a_guess:
        return "nothing says which side is the baseline: give --baseline"
    finished, baseline_finished = (
        int((columns["failed_pct"][rows] == 0).sum()) for rows in (pair.rows, pair.baseline_rows)
    )
    if (
        used
        and baseline_used
        and 100 * (baseline_used / baseline_finished - used / finished) > MOST_EXTRA_LEFT_OUT_PCT
    ):
        return f"{finished - used} of its {finished} finished trials were untrusted, unstable or unmeasured"
    return None
