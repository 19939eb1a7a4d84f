"""The noise between nights, for comparisons whose sides ran on different ones.

A night's trials share its conditions, so however many there are, they can't show how far another night would
differ. The case's history can.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric
from benchfleet.stats.compare.effects import Effect, SideRows, across_nights
from benchfleet.stats.groups import Floats
from benchfleet.stats.history.fit import ASSUMED_WEIGHT, NightNoise
from benchfleet.stats.history.histories import Histories, from_level
from benchfleet.stats.history.levels import LASTING_NIGHTS, LEAST_NOISE
from benchfleet.stats.history.pools import host_fleets
from benchfleet.stats.history.steps import Segments
from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.stats.trials import as_text

# Sides that ran together lose a few trials each, which leaves up to this share of them unmatched.
_MOST_UNMATCHED_SHARE = 0.2
# Without a history, a difference is taken for that of two nights, as far as noise of this size explains it.
_MOST_ASSUMED_NOISE = 0.03
_NO_HISTORY = (
    "the sides ran on different nights, and too few have run to show how far nights differ: "
    "run more, or give --ignore campaign"
)


class _Noise(NamedTuple):
    """One history's noise, and its metric in the scale of its levels."""

    metric: Metric
    of_nights: NightNoise
    trial_variance: float

    def error(self, weights: Sequence[Floats], mean: float) -> float:
        """Returns in the metric's unit the standard error of a difference that weighs nights like this."""
        totals = np.array([side.sum() for side in weights])
        nights = totals**2 / [side @ side for side in weights]
        error = math.sqrt(totals**2 @ (self.of_nights.of_means(nights) + self.trial_variance / nights))
        if self.metric.scale and self.of_nights.variance <= LEAST_NOISE**2:
            return 0.0  # A count that stays at 0 has no noise.
        is_linear = self.metric.scale or self.metric.is_temperature
        return from_level(self.metric, error) if is_linear else error / self.metric.magnification * abs(mean)


class BetweenNights:
    """The noise between the nights of the compared trials' histories. A job's are read when first needed."""

    def __init__(
        self, columns: dict[str, Any], metrics: Sequence[Metric], every_night: Callable[[str], pd.DataFrame]
    ) -> None:
        self._columns, self._metrics, self._every_night = columns, metrics, every_night
        self._by_job: dict[str, dict[tuple[str, str | None, str], _Noise]] = {}

    def allowed_for(
        self, effect: Effect, baseline_mean: float, metric: Metric, sides: SideRows
    ) -> Effect | None:
        """Returns the effect with this noise allowed for, or None if the sides share their nights."""
        rows = np.concatenate((sides.ours, sides.theirs))
        nights = np.unique(self._columns["campaign_night"][rows], return_inverse=True)[1]
        ours, theirs = (
            np.bincount(side, minlength=nights.max() + 1) / len(side)
            for side in np.split(nights, [len(sides.ours)])
        )
        # A night moves the difference as far as it has more of one side's trials than of the other's.
        weights = np.maximum(ours - theirs, 0), np.maximum(theirs - ours, 0)
        if weights[0].sum() <= _MOST_UNMATCHED_SHARE:
            return None
        places = set(zip(*(self._columns[name][rows] for name in ("job", "history_id", "host")), strict=True))
        noises = (self._noises(job).get((key, as_text(host), metric.name)) for job, key, host in places)
        if errors := [(one.error(weights, baseline_mean), one.of_nights.freedom) for one in noises if one]:
            return across_nights(effect, baseline_mean, *max(errors))
        if min(map(np.count_nonzero, (ours, theirs))) >= FEWEST_TRIALS:  # The interval counts these nights.
            return across_nights(effect, baseline_mean, 0, ASSUMED_WEIGHT)
        noise = min(abs(effect.difference) / math.sqrt(2), _MOST_ASSUMED_NOISE * abs(baseline_mean))
        error = noise * float(np.linalg.norm(ours - theirs))
        widened = across_nights(effect, baseline_mean, error, ASSUMED_WEIGHT)
        is_overturned = effect.excludes_no_effect and not widened.excludes_no_effect
        return replace(widened, unjudged=_NO_HISTORY if is_overturned else None)

    def _noises(self, job: str) -> dict[tuple[str, str | None, str], _Noise]:
        """Returns the noise of each of a job's histories that is long enough, by its id, host and metric."""
        if job not in self._by_job:
            histories, self._by_job[job] = Histories(self._every_night(job)), {}
            figures = {
                metric: histories.trials[metric.column].to_numpy(np.float64)
                for metric in self._metrics
                if metric.column in histories.trials
            }
            for history in (history for fleet in host_fleets(histories, figures) for history in fleet):
                if len(history.levels) >= 2 * LASTING_NIGHTS:
                    names, variances = histories.names[history.rows[0]], history.trial_variances
                    of_nights = NightNoise.of(history.levels, variances, Segments(history, 0).cuts)
                    noise = _Noise(history.metric, of_nights, float(variances.mean()))
                    self._by_job[job][names.history_id, names.host, history.metric.name] = noise
        return self._by_job[job]
