"""Carrying a history across a night on which benchfleet's own method of measuring changed.

How far the new method moves a figure is not known, so all of the move on that night is taken for it. The
earlier levels are shifted to meet the later ones, and steps are then sought in the whole history.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from benchfleet.schema.corrections import corrections_moving
from benchfleet.schema.metrics import Metric
from benchfleet.stats.groups import Bools, Floats, Groups, Ints, distinct_rows, group_numbers
from benchfleet.stats.history.fit import TO_LIST, PoolFit, host_fits, pruned
from benchfleet.stats.history.levels import (
    LASTING_NIGHTS,
    LEAST_NOISE,
    SPIKE_SIGMAS,
    night_noises,
    without_spikes,
)

# A short history can understate its noise, so nights that are this close always count as one level.
_LEAST_TOLERANCE = 0.025
_SPIKE_FREE_NIGHTS = 2 * LASTING_NIGHTS - 1
_STANDING_OUT_SIGMAS = 4.0


class Methods:
    """The method by which each trial measured a metric: those of its corrections that can move the metric."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self.versions, distinct = distinct_rows(trials, ["corrections"])
        """For each trial, a number for its whole set of corrections."""
        self._corrections = [corrections for [corrections] in distinct]

    def numbered(self, metric: Metric) -> Ints | None:
        """Returns each trial's method as a number, or None if all trials have the same one."""
        methods = [corrections_moving(metric, corrections) for corrections in self._corrections]
        if len(set(methods)) < 2:
            return None
        numbers: Ints = np.array([methods.index(method) for method in methods])[self.versions]
        return numbers

    def of(self, metric: Metric, row: int) -> frozenset[str]:
        """Returns one trial's method, as the names of its corrections."""
        return corrections_moving(metric, self._corrections[self.versions[row]])


def continued_units(trials: pd.DataFrame, column: str, methods: Ints, has_value: Bools) -> Ints:
    """Returns each trial's case and unit as a number. A unit that came with a new method has the old's."""
    units = group_numbers(trials, ["history_id", column])
    histories, rows = group_numbers(trials, ["history_id", "host"]), np.flatnonzero(has_value)
    rows = rows[np.argsort(histories[rows], kind="stable")]
    earlier, later = rows[:-1], rows[1:]
    is_upgrade = (histories[earlier] == histories[later]) & (methods[earlier] != methods[later])
    continued = np.arange(units.max() + 1)
    for old, new in set(zip(units[earlier[is_upgrade]], units[later[is_upgrade]], strict=True)):
        continued[continued == continued[new]] = continued[old]
    return continued[units]


def is_superseded(metric: Metric, values: Floats, methods: Ints, nights: Groups, histories: Groups) -> Bools:
    """Returns for each trial whether a new method puts it out of its history.

    A night keeps the trials of its last method. A share has no level to join, so one that rises with a new
    method starts again there.
    """
    of_nights = methods[nights.lasts]
    is_out: Bools = methods != nights.spread(of_nights)
    if metric.is_share:
        went_wrong = nights.sums(values > 0) > 0
        starts, ends = histories.spread(histories.firsts), histories.spread(histories.lasts + 1)
        for night in np.flatnonzero(np.diff(of_nights)) + 1:
            first_nights = went_wrong[night : min(night + LASTING_NIGHTS, ends[night])]
            if first_nights.any() and not went_wrong[night - 1]:
                is_out[nights.firsts[starts[night]] : nights.firsts[night]] = True
    return is_out


@dataclass(frozen=True)
class Join:
    """A change of method on `night`, with the levels on either side of it as they were measured.

    `before` holds from night `start` up to `night`, and `after` from there up to `end`.
    """

    start: int
    night: int
    end: int
    before: float
    after: float
    stands_out: bool
    """The move is more than the history's noise explains."""


def find_joins(metric: Metric, levels: Floats, variances: Floats, nights: Sequence[int]) -> tuple[Join, ...]:
    """Returns a join for each of `nights`, on which new methods began. `levels` still have spikes."""
    edges, noise = [0, *nights, len(levels)], _noise_within_methods(levels, nights)
    tolerance, joins = max(SPIKE_SIGMAS * noise, _LEAST_TOLERANCE), []
    for start, night, end in zip(edges, edges[1:], edges[2:], strict=False):
        start += max(_cuts(levels[start:night], variances[start:night]), default=0)
        end = night + min(_cuts(levels[night:end], variances[night:end]), default=end - night)
        sides = levels[start:night], levels[night:end]
        before, after = (
            side[np.abs(side - anchor) <= tolerance]
            for side, anchor in zip(sides, _anchors(metric, *sides, tolerance), strict=True)
        )
        error = noise * math.sqrt(1 / len(before) + 1 / len(after))
        means = float(before.mean()), float(after.mean())
        joins.append(Join(start, night, end, *means, abs(means[1] - means[0]) > _STANDING_OUT_SIGMAS * error))
    return tuple(joins)


def refitted(joins: Sequence[Join], joined: PoolFit) -> tuple[Join, ...]:
    """Returns a pool's joins, fitted together with its nodes' offsets. `joined` has the shifted levels."""
    nights, shifts = [join.night for join in joins], shifts_of(joins, len(joined.fitted))
    # A join that is a little off can pass for a spike, or for a step on a night nearby.
    spikes = [night for night in joined.spikes if night not in nights]
    fit = PoolFit(joined.nights, sorted({*nights, *joined.cuts}), spikes)
    fit = PoolFit(joined.nights, sorted({*nights, *_standing_out(fit, fit.fitted)}), spikes)
    measured = fit.fitted - shifts
    moved, levels = _standing_out(fit, measured), measured.tolist()
    return tuple(
        replace(join, before=levels[night - 1], after=levels[night], stands_out=night in moved)
        for join, night in zip(joins, nights, strict=True)
    )


def shifts_of(joins: Sequence[Join], nights: int) -> Floats:
    """Returns what to add to each night's level, to have it as the latest method would have measured it."""
    shifts = np.zeros(nights)
    for join in joins:
        shifts[: join.night] += join.after - join.before
    return shifts


def _standing_out(fit: PoolFit, levels: Floats) -> list[int]:
    """Returns the fit's cuts at which these levels move by more than noise."""
    limits = zip(fit.cuts, _STANDING_OUT_SIGMAS * np.sqrt(fit.step_variances()), strict=True)
    return [cut for cut, limit in limits if abs(levels[cut] - levels[cut - 1]) > limit]


def _noise_within_methods(levels: Floats, nights: Sequence[int]) -> float:
    """Returns a night's standard deviation, without the moves from one method to the next."""
    moves = np.delete(np.diff(levels), np.array(nights) - 1)
    if len(moves) < 2:
        return LEAST_NOISE
    return float(night_noises(np.cumsum([0, *moves]), Groups.sized([len(moves) + 1]))[0])


def _cuts(levels: Floats, variances: Floats) -> list[int]:
    """Returns the lasting steps within the nights of one method."""
    if len(levels) < 2 * LASTING_NIGHTS:
        return []
    whole = Groups.sized([len(levels)])
    return pruned(host_fits(without_spikes(levels, whole), variances, whole)[0], TO_LIST).cuts


def _anchors(metric: Metric, before: Floats, after: Floats, tolerance: float) -> tuple[float, float]:
    """Returns a night's level from each side. Nights that are far from it are spikes, or another level."""
    last, first = float(before[-1]), float(after[0])
    usual_before = _middle(before[-_SPIKE_FREE_NIGHTS:], metric)
    usual_after = _middle(after[:_SPIKE_FREE_NIGHTS], metric)
    if abs(first - last) <= tolerance < abs(usual_after - usual_before):
        # The method moved nothing, and a real step came just before or after it.
        usual_before = last if abs(last - usual_before) > tolerance else usual_before
        return usual_before, first if abs(first - usual_after) > tolerance else usual_after
    # Spikes are nearly always for the worse, so a first night that is far better is followed by a regression.
    is_regression = metric.worse_sign * (usual_after - first) > tolerance
    return usual_before, first if is_regression else usual_after


def _middle(levels: Floats, metric: Metric) -> float:
    """Returns the median, or the better of the two middle levels."""
    return float(metric.worse_sign * np.sort(metric.worse_sign * levels)[(len(levels) - 1) // 2])
