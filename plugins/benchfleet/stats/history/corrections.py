"""Carrying a history across a night on which benchfleet's own method of measuring changed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchfleet.schema.corrections import corrections_moving
from benchfleet.schema.metrics import Metric
from benchfleet.stats.groups import Floats, Groups, Ints, distinct_rows, group_numbers
from benchfleet.stats.history.fit import FALSE_ALERT_CHANCE, OffsetModel, find_cuts, proposals
from benchfleet.stats.history.levels import (
    LASTING_NIGHTS,
    LEAST_NOISE,
    SPIKE_SIGMAS,
    night_noises,
    without_spikes,
)

# MERGED methods:
# Which trials measured a metric by the same method, and what a history keeps where the method changes.


class Methods:
    """A metric's method is the set of benchfleet's corrections that a trial has of it."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self._numbers, distinct = distinct_rows(trials, ["corrections"])
        self._corrections = [corrections for [corrections] in distinct]

    def numbered(self, metric: Metric) -> Ints | None:
        """Returns each trial's method as a number, or None if all trials have the same one."""
        methods = [corrections_moving(metric, corrections) for corrections in self._corrections]
        if len(set(methods)) < 2:
            return None
        numbers: Ints = np.array([methods.index(method) for method in methods])[self._numbers]
        return numbers

    def of(self, metric: Metric, row: int) -> frozenset[str]:
        return corrections_moving(metric, self._corrections[self._numbers[row]])


def continued_units(trials: pd.DataFrame, column: str, methods: Ints, has_value: NDArray[np.bool_]) -> Ints:
    """Returns each trial's unit as a number. A unit that came with a new method has the old one's number."""
    units, cases = (
        group_numbers(trials, ["history_id", column]),
        group_numbers(trials, ["history_id", "host"]),
    )
    rows = np.flatnonzero(has_value)
    rows = rows[np.argsort(cases[rows], kind="stable")]
    earlier, later = rows[:-1], rows[1:]
    is_ours = (cases[earlier] == cases[later]) & (methods[earlier] != methods[later])
    continued = np.arange(units.max() + 1)
    for old, new in set(zip(units[earlier[is_ours]], units[later[is_ours]], strict=True)):
        if continued[old] != continued[new]:
            continued[continued == continued[new]] = continued[old]
    return continued[units]


def rows_left_out(
    metric: Metric, values: Floats, methods: Ints, rows: Ints, nights: Groups, owners: Groups
) -> Any:
    """Returns those of `rows` that can't stay in their histories.

    A night keeps the trials of its last method. A share has no level to join, so one that rises with a new
    method starts again there.
    """
    of_nights = methods[rows[nights.lasts]]
    is_out = methods[rows] != nights.spread(of_nights)
    if metric.is_share:
        went_wrong = nights.sums(values[rows] > 0) > 0
        starts, ends = owners.spread(owners.firsts), owners.spread(owners.lasts + 1)
        for night in np.flatnonzero(np.diff(of_nights)) + 1:
            first_nights = went_wrong[night : min(night + LASTING_NIGHTS, ends[night])]
            if first_nights.any() and not went_wrong[night - 1]:
                is_out[nights.firsts[starts[night]] : nights.firsts[night]] = True
    return rows[is_out]


# MERGED joins:
# Joining a history's levels across a night on which benchfleet's own method changed.
#
# How far the new method moves a figure is not known, so all of the move on that night is taken for it. The
# earlier levels are shifted to meet the later ones, and steps are then sought in the whole history.

# A short history can understate its noise, so nights that are this close always count as one level.
_LEAST_TOLERANCE = 0.025
_SPIKE_FREE_NIGHTS = 2 * LASTING_NIGHTS - 1
_STANDING_OUT_SIGMAS = 4.0


@dataclass(frozen=True)
class Join:
    """The level `before` holds from night `start` up to `night`, and `after` from there up to `end`.

    Both are as they were measured.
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
    edges = [0, *nights, len(levels)]
    noise = _noise_within_methods(levels, nights)
    tolerance = max(SPIKE_SIGMAS * noise, _LEAST_TOLERANCE)
    joins = []
    for start, night, end in zip(edges, edges[1:], edges[2:], strict=False):
        start += [0, *_cuts(levels[start:night], variances[start:night])][-1]
        end = night + [*_cuts(levels[night:end], variances[night:end]), end - night][0]
        sides = levels[start:night], levels[night:end]
        before, after = (
            side[np.abs(side - anchor) <= tolerance]
            for side, anchor in zip(sides, _anchors(metric, *sides, tolerance), strict=True)
        )
        error = noise * math.sqrt(1 / len(before) + 1 / len(after))
        means = float(before.mean()), float(after.mean())
        joins.append(Join(start, night, end, *means, abs(means[1] - means[0]) > _STANDING_OUT_SIGMAS * error))
    return tuple(joins)


def refitted(joins: Sequence[Join], joined: OffsetModel) -> tuple[Join, ...]:
    """Returns a pool's joins, fitted together with its nodes' offsets. `joined` has the shifted levels."""
    nights, count = [join.night for join in joins], len(joined.fitted)
    # A join that is a little off can pass for a spike, or for a step on a night nearby.
    spikes = [night for night in joined.spikes if night not in nights]
    model = OffsetModel(joined.nights, sorted({*nights, *joined.cuts}), spikes)
    cuts = [cut for cut, stands_out in _standing_out(model).items() if stands_out or cut in nights]
    model = OffsetModel(joined.nights, cuts, spikes)
    measured, stand_out = (model.fitted - shifts_of(joins, count)).tolist(), _standing_out(model, joins)
    return tuple(
        replace(join, before=measured[night - 1], after=measured[night], stands_out=stand_out[night])
        for join, night in zip(joins, nights, strict=True)
    )


def _standing_out(model: OffsetModel, joins: Sequence[Join] = ()) -> dict[int, bool]:
    """Returns for each cut whether its step, with the shifts of `joins` undone, is more than noise."""
    moves = np.diff(model.fitted - shifts_of(joins, len(model.fitted)))
    errors = np.sqrt(model.step_variances())
    return {
        cut: bool(abs(moves[cut - 1]) > _STANDING_OUT_SIGMAS * error)
        for cut, error in zip(model.cuts, errors, strict=True)
    }


def shifts_of(joins: Sequence[Join], nights: int) -> Floats:
    """Returns what to add to each night's level, to have it as the latest method would have measured it."""
    shifts = np.zeros(nights)
    for join in joins:
        shifts[: join.night] += join.after - join.before
    return shifts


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
    cleaned = without_spikes(levels, whole)
    return find_cuts(cleaned, variances, proposals(cleaned, whole)[0], 0, FALSE_ALERT_CHANCE)[0]


def _anchors(metric: Metric, before: Floats, after: Floats, tolerance: float) -> tuple[float, float]:
    """Returns a night's level from each side. Nights that are far from it are spikes, or another level."""
    last, first = float(before[-1]), float(after[0])
    usual_before, usual_after = (
        _middle(before[-_SPIKE_FREE_NIGHTS:], metric),
        _middle(after[:_SPIKE_FREE_NIGHTS], metric),
    )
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
