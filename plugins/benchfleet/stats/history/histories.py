"""Trials gathered into histories: one level per night, for each case, host and metric."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchfleet.schema.metrics import SPEED_AND_ENERGY, Metric
from benchfleet.stats.groups import Floats, Groups, Ints, group_numbers
from benchfleet.stats.history.corrections import (
    Join,
    Methods,
    continued_units,
    find_joins,
    rows_left_out,
    shifts_of,
)
from benchfleet.stats.history.fit import OffsetModel, Proposal, proposals
from benchfleet.stats.history.levels import (
    LASTING_NIGHTS,
    NightLevels,
    night_levels,
    night_shares,
    without_spikes,
)
from benchfleet.stats.trials import as_declared, fact_column

DAY_US = 86_400_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)


def to_levels(metric: Metric, values: Floats) -> Floats:
    """Steps are sought among levels, where 0.01 is about 1%, one degree, or one point of a share."""
    if metric.scale:
        return values / metric.scale
    return values / 100 if metric.is_temperature or metric.is_share else np.log(values)


def from_level(metric: Metric, level: float) -> float:
    if metric.scale:
        return float(level) * metric.scale
    return float(level) * 100 if metric.is_temperature or metric.is_share else math.exp(level)


def scaled(metric: Metric, values: Any) -> Metric:
    """For a history of these values. If any is 0 or less, or is negligible, it has no ratios."""
    if not metric.can_be_zero or metric.is_share or values.min() > metric.negligible:
        return metric
    sizes = np.abs(values[values != 0])
    return replace(metric, scale=max(float(np.median(sizes)) if len(sizes) else 1.0, metric.negligible))


def change_pct(metric: Metric, level: float, later_level: float) -> float:
    """For a share, which can rise from 0, the difference in percentage points."""
    before, after = from_level(metric, level), from_level(metric, later_level)
    return after - before if metric.is_share else 100 * (after / before - 1)


@dataclass(eq=False, slots=True)
class History:
    """Each array has one entry per night. Rows are positions in the prepared trials."""

    metric: Metric
    starts_us: Ints
    levels: Floats
    """Without spikes."""
    raw_levels: Floats
    lowest_trials: Floats
    highest_trials: Floats
    counts: Ints
    trial_variances: Floats
    first_rows: Ints
    last_rows: Ints
    left_out: int
    rows: Ints
    """Of every trial, night after night."""
    proposal: Proposal
    """Where it may have steps, unless it is a share's or a pool's."""
    pool: OffsetModel | None = None
    """Where the nights ran on several nodes. Their offsets are then taken out of the levels."""
    joins: tuple[Join, ...] = ()
    """Where benchfleet's method changed. All levels are then shifted to those of the latest method."""

    @property
    def shifts(self) -> Floats:
        """For each night, its level less what was measured."""
        return shifts_of(self.joins, len(self.levels))

    @property
    def negligible_step(self) -> float:
        """The metric's negligible difference as a step in levels, from the history's lowest level."""
        if not (metric := self.metric).negligible:
            return 0.0
        lowest = self.levels.min()
        return float(to_levels(metric, np.array(from_level(metric, lowest) + metric.negligible)) - lowest)

    def rows_of(self, night: int) -> Ints:
        start = self.counts[:night].sum()
        return self.rows[start : start + self.counts[night]]

    def started_at(self, night: int) -> datetime:
        return _EPOCH + timedelta(microseconds=self.starts_us.item(night))

    def edges_us(self, nights: Iterable[int]) -> list[int]:
        """When these nights start. The night after the last may be among them."""
        start_us, count = self.starts_us.item, len(self.starts_us)
        return [start_us(night) if night < count else 2 * start_us(-1) - start_us(-2) for night in nights]


def histories(
    trials: pd.DataFrame, keys: Sequence[str], metrics: Sequence[Metric]
) -> Iterator[list[History]]:
    """For each metric and `history_id`, the histories that `keys` tell apart, unless they are too short."""
    if trials.empty:
        return
    times_us = np.asarray(trials["night_at"].astype("int64"), dtype=np.int64)
    # An unstable night has no one level.
    counted = (trials["usable"] & ~trials["unstable"]).to_numpy()
    # A night without a time has no place in a history.
    timed = trials["night_at"].notna().to_numpy()
    layouts: dict[tuple[str, ...], _Layout] = {}
    known_methods = Methods(trials)
    for metric in metrics:
        values = trials[metric.column].to_numpy(np.float64)
        has_value = timed & ~np.isnan(values) & (counted | metric.is_share)
        if not (has_value & (values != 0) if metric.is_share else has_value).any():
            continue
        # In another unit it is another quantity.
        unit = fact_column(metric, "unit")
        of_case = ("history_id", unit) if unit in trials else ("history_id",)
        methods = known_methods.numbered(metric)
        if methods is not None and unit in trials:
            layout = _Layout(trials, [continued_units(trials, unit, methods, has_value)], keys)
        elif of_case in layouts:
            layout = layouts[of_case]
        else:
            layout = layouts[of_case] = _Layout(trials, of_case, keys)
        rows, nights, owners = layout.lasting(has_value)
        if methods is not None and len(rows):
            has_value[rows_left_out(metric, values, methods, rows, nights, owners)] = False
            rows, nights, owners = layout.lasting(has_value)
        if not len(rows):
            continue
        first_rows = rows[nights.firsts[owners.firsts]]
        fleets, own_metrics = Groups.of(layout.cases[first_rows]), []
        # Hosts are set against each other, so they share one scale.
        of_fleets = Groups.sized(fleets.sums(owners.sums(nights.counts)))
        for own, count in zip(of_fleets.slices, fleets.counts.tolist(), strict=True):
            own_metrics += [scaled(as_declared(trials, metric, rows[own][:1]), values[rows[own]])] * count
        left_out = np.bincount(layout.owners[~counted], minlength=layout.owners.max() + 1)[
            layout.owners[first_rows]
        ]
        found = histories_of(own_metrics, rows, nights, owners, values, times_us, left_out.tolist())
        if methods is not None and not metric.is_share:
            found = [_joined(history, methods, values, times_us) for history in found]
        yield from (found[fleet] for fleet in fleets.slices)


def _joined(history: History, methods: Ints, values: Floats, times_us: Ints) -> History:
    """Returns the history with its levels joined wherever the method changes from one night to the next."""
    if not len(new_methods := np.flatnonzero(np.diff(methods[history.last_rows])) + 1):
        return history
    joins = find_joins(history.metric, history.raw_levels, history.trial_variances, new_methods.tolist())
    nights, whole = Groups.sized(history.counts), Groups.sized([len(history.counts)])
    shifts = nights.spread(shifts_of(joins, len(history.counts)))
    [shifted] = histories_of(
        [history.metric], history.rows, nights, whole, values, times_us, [history.left_out], shifts
    )
    return replace(shifted, joins=joins)


class _Layout:
    """The trials by case, owner and night, which is the same for most metrics."""

    def __init__(self, trials: pd.DataFrame, of_case: Sequence[str | Ints], keys: Sequence[str]) -> None:
        self.cases, self.owners = group_numbers(trials, of_case), group_numbers(trials, [*of_case, *keys])
        nights = trials["night"].to_numpy()
        self._order = np.lexsort((nights, _narrow(self.owners), _narrow(self.cases)))
        self._nights = Groups.of(self.owners[self._order], nights[self._order])
        self._owners = Groups.of(self.owners[self._order[self._nights.firsts]])

    def lasting(self, has_value: NDArray[np.bool_]) -> tuple[Ints, Groups, Groups]:
        """The rows with a value, of owners with enough such nights, and the runs of nights and owners."""
        is_kept = has_value[self._order]
        trials = self._nights.sums(is_kept)
        nights = self._owners.sums(trials > 0)
        if (is_short := nights < LASTING_NIGHTS).any():
            trials[self._owners.spread(is_short)] = 0
            is_kept &= self._nights.spread(trials > 0)
        return self._order[is_kept], Groups.sized(trials[trials > 0]), Groups.sized(nights[~is_short])


def histories_of(
    metrics: Sequence[Metric],
    rows: Ints,
    nights: Groups,
    owners: Groups,
    values: Floats,
    times_us: Ints,
    left_out: Sequence[int],
    shifts: Floats | float = 0.0,
) -> list[History]:
    """`nights` are runs of `rows`, and `owners` runs of nights. Each owner has its scale of one metric.

    `shifts` are added to the levels of `rows`.
    """
    trials = Groups.sized(owners.sums(nights.counts))
    trial_levels, alike = values[rows], Groups.of(np.array([metric.scale or 0 for metric in metrics]))
    for first, own in zip(alike.firsts, Groups.sized(alike.sums(trials.counts)).slices, strict=True):
        trial_levels[own] = to_levels(metrics[first], trial_levels[own])
    trial_levels += shifts
    if metrics[0].is_share:
        raw = night_shares(trial_levels, nights)
        levels, proposed = raw.means, [Proposal([], 0)] * len(metrics)
    else:
        raw, levels, proposed = _summed_up(
            *(a.tobytes() for a in (trial_levels, nights.counts, owners.counts))
        )
    first_rows, last_rows = rows[nights.firsts], rows[nights.lasts]
    starts_us = times_us[first_rows]
    return [
        History(
            metric=metrics[number],
            starts_us=starts_us[own],
            levels=levels[own],
            raw_levels=raw.means[own],
            lowest_trials=raw.lowest[own],
            highest_trials=raw.highest[own],
            counts=nights.counts[own],
            trial_variances=raw.variances[own],
            first_rows=first_rows[own],
            last_rows=last_rows[own],
            left_out=left_out[number],
            rows=rows[trials.slices[number]],
            proposal=proposed[number],
        )
        for number, own in enumerate(owners.slices)
    ]


@lru_cache(maxsize=len(SPEED_AND_ENERGY) + 1)
def _summed_up(levels: bytes, trials: bytes, nights: bytes) -> tuple[NightLevels, Floats, list[Proposal]]:
    """Arrays come as bytes, to be a key: the search for sick hosts asks what that for changes just did."""
    of_nights, of_owners = (Groups.sized(np.frombuffer(counts, np.int64)) for counts in (trials, nights))
    raw = night_levels(np.frombuffer(levels), of_nights, of_owners)
    cleaned = without_spikes(raw.means, of_owners)
    return raw, cleaned, proposals(cleaned, of_owners)


def _narrow(numbers: Ints) -> NDArray[np.unsignedinteger[Any]]:
    """NumPy sorts numbers of one or two bytes several times faster."""
    return numbers.astype(np.min_scalar_type(numbers.max()))
