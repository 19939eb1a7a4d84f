"""A comparison's row, and its outcome: for a metric's means, and for the share of trials that failed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from benchfleet.schema.learning import LearningRecord, LearningVerdict
from benchfleet.schema.metrics import SHARES, Metric
from benchfleet.stats.compare.effects import Effect, holm
from benchfleet.stats.compare.matching import Pair
from benchfleet.stats.history.steps import fisher_p_value

_ALPHA = 0.05

Outcome = Literal[
    "better",
    "worse",
    "higher",
    "lower",
    "no clear difference",
    "not enough data",
    "unstable",
    "not comparable",
    "changed",
]
_MOST_EXTRA_LEFT_OUT_PCT = 20


@dataclass(frozen=True)
class Comparison:
    """One row of `compare` or `ab`: one metric of one case, for one value against the baseline.

    `ratio` is the mean of `value` over that of `baseline`, and `a12` is the chance that a trial of `value`
    has the greater figure. A field of the case is None unless all trials on both sides share it.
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
    """The metric, with the unit and the direction that these trials declare."""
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
    is_across_nights: bool = False
    """The sides ran on different nights, so more trials on those nights would not narrow the interval."""

    @property
    def is_of_two_jobs(self) -> bool:
        """Whether its sides can't be compared because they are different jobs."""
        reasons = (self.reason or "").split("; ") if self.outcome == "not comparable" else []
        return any(reason.startswith("job: ") for reason in reasons)


@dataclass(frozen=True)
class AbComparison(Comparison):
    """One row of `ab`: the comparison of speed, with those of work and learning.

    The added fields are empty in the answers that earlier versions stored.
    """

    learning: LearningVerdict | None = None
    learning_reason: str | None = None
    work_difference: str | None = None
    work_compared: tuple[str, ...] = ()
    """The kinds of work that both sides measured, in words."""
    curves: tuple[LearningRecord, ...] = ()
    """The early losses of side A and of side B, if both have some."""

    @property
    def work_in_words(self) -> str:
        """Whether the sides do the same work, and in what."""
        if self.work_difference:
            return f"differs: {self.work_difference}"
        if not self.work_compared:
            return "unjudged: samples, tokens and FLOPs a step were not measured on both sides"
        return f"the same {', '.join(self.work_compared)}"

    @property
    def learning_in_words(self) -> str:
        """Whether the sides learn the same, with the evidence."""
        return f"{self.learning}: {self.learning_reason}" if self.learning else "unjudged"


def outcome_of(metric: Metric, effect: Effect, p_adjusted: float, tests: int) -> tuple[Outcome, str | None]:
    """Returns `better`, `worse` or another outcome, and any reason. `tests` is how many were made.

    A difference needs both the Mann-Whitney U test and the interval. Where there are too few trials for ranks
    ever to show one, a t-test decides if the sides don't overlap.
    """
    if metric.negligible and abs(effect.difference) + effect.difference_margin <= metric.negligible:
        return "no clear difference", f"a difference under {metric.negligible:g} {metric.unit} is negligible"
    if metric.can_be_zero and not effect.difference and not effect.difference_margin:
        return "no clear difference", "every trial has the same value"
    if effect.unjudged:
        return "not enough data", effect.unjudged
    way: Outcome = "higher" if effect.difference > 0 else "lower"
    if metric.better:
        way = "better" if way == metric.better else "worse"
    if abs(effect.difference) <= metric.negligible:
        way = "no clear difference"
    # Outliers can pull the means one way while most trials lie the other.
    ranks_agree = (effect.difference > 0) == (effect.a12 > 0.5)
    if p_adjusted < _ALPHA:
        return way if effect.excludes_no_effect and ranks_agree else "no clear difference", None
    if effect.least_p * tests < _ALPHA:
        return "no clear difference", None
    if effect.excludes_no_effect and effect.a12 in (0, 1) and (t_test_p := effect.t_test_p * tests) < _ALPHA:
        return way, f"too few trials to go by ranks, but a t-test gives an adjusted p of {t_test_p:.1g}"
    return "not enough data", f"so few trials show only a plain difference among {tests} tests: repeat more"


def failure_rows(columns: dict[str, Any], pair: Pair, like: Comparison) -> Iterator[Comparison]:
    """Yields a row for the trials that failed, and one for those that missed their target, if any did.

    Means leave those trials out, and the survivors of a side that often fails prove little. These rows have
    percentages of trials and Fisher's exact test, and no ratio, since the baseline's is often 0.
    """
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


def with_failure_outcomes(rows: list[Comparison]) -> list[Comparison]:
    """Returns all rows, with an outcome and an adjusted p for those of `failure_rows`.

    They are a family of tests of their own, so that a crash doesn't weaken the tests of the means.
    """
    places = [place for place, row in enumerate(rows) if row.metric in SHARES]
    judged = list(rows)
    for place, p in zip(places, holm([rows[place].p_value or 0 for place in places]), strict=True):
        # Three failures in three against none is exactly at the limit.
        is_worse = round(p, 9) <= _ALPHA
        judged[place] = replace(
            rows[place], p_adjusted=p, outcome="worse" if is_worse else "no clear difference"
        )
    return judged


def doubt_about(columns: dict[str, Any], pair: Pair, used: int, baseline_used: int) -> str | None:
    """Returns why a gate must not pass this pair whatever its figures, if there is a reason.

    `used` and `baseline_used` count the trials in the two means.
    """
    if pair.is_baseline_a_guess:
        return "nothing says which side is the baseline: give --baseline"
    finished, baseline_finished = (
        int((columns["failed_pct"][rows] == 0).sum()) for rows in (pair.rows, pair.baseline_rows)
    )
    if (
        used
        and baseline_used
        and 100 * (baseline_used / baseline_finished - used / finished) > _MOST_EXTRA_LEFT_OUT_PCT
    ):
        return f"{finished - used} of its {finished} finished trials were untrusted, unstable or unmeasured"
    return None
