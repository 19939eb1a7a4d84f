"""Trials gathered into histories: one level a night, for each case, machine and metric."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric, judged_metrics, metric_named, own_names, unmeasured_share
from benchfleet.stats.groups import Bools, Floats, Groups, Ints, ParsedRows, group_numbers
from benchfleet.stats.history.corrections import (
    Join,
    Methods,
    continued_units,
    find_joins,
    is_superseded,
    shifts_of,
)
from benchfleet.stats.history.fit import HostFit, PoolFit, host_fits
from benchfleet.stats.history.levels import LASTING_NIGHTS, night_levels, night_shares, without_spikes
from benchfleet.stats.trials import (
    as_declared,
    as_text,
    fact_column,
    prepare_trials,
    unmeasured_pct,
    with_default_metrics,
)

_EPOCH = datetime.fromtimestamp(0, UTC)

Figures = dict[Metric, Floats]
"""Some metrics, each with every trial's value. It is NaN where the trial is not judged on that metric."""


def to_levels(metric: Metric, values: Floats) -> Floats:
    """Returns values on the scale where steps are sought: 0.01 is about 1%, a degree or a share's point.

    For a metric with a `magnification`, it is that many times less.
    """
    if metric.scale:
        return values * metric.magnification / metric.scale
    return values / 100 if metric.is_temperature or metric.is_share else metric.magnification * np.log(values)


def from_level(metric: Metric, level: float) -> float:
    """Returns a level in the metric's own unit."""
    level /= metric.magnification
    if metric.scale:
        return float(level) * metric.scale
    return float(level) * 100 if metric.is_temperature or metric.is_share else math.exp(level)


def change_pct(metric: Metric, level: float, later_level: float) -> float:
    """Returns the move between two levels in percent, or for a share, which can rise from 0, in points."""
    before, after = from_level(metric, level), from_level(metric, later_level)
    return after - before if metric.is_share else 100 * (after / before - 1)


@dataclass(eq=False, slots=True)
class History:
    """One metric of one case on one machine. Each array has an entry for each night, oldest first.

    Rows are positions in the prepared trials.
    """

    metric: Metric
    starts_us: Ints
    levels: Floats
    """Without spikes, unlike `raw_levels`."""
    raw_levels: Floats
    lowest_trials: Floats
    highest_trials: Floats
    counts: Ints
    trial_variances: Floats
    """How unsure each night's level is, from the noise between its trials."""
    first_rows: Ints
    last_rows: Ints
    rows: Ints
    """Of every trial, night after night."""
    fit: HostFit | PoolFit | None
    """A share has none. On a pool, the offsets of the nodes are taken out of all levels."""
    joins: tuple[Join, ...] = ()
    """Where benchfleet's method changed. All levels are then shifted to those of the latest method."""
    as_measured: "History | None" = None
    """On a pool, the same history with the offsets of the nodes left in."""

    @property
    def shifts(self) -> Floats:
        """Each night's level less what was measured."""
        return shifts_of(self.joins, len(self.levels))

    @property
    def negligible_step(self) -> float:
        """The metric's negligible difference as a step in levels, from the history's lowest level."""
        if not (metric := self.metric).negligible:
            return 0.0
        lowest = self.levels.min()
        return float(to_levels(metric, np.array(from_level(metric, lowest) + metric.negligible)) - lowest)

    def rows_of(self, night: int) -> Ints:
        """Returns the rows of one night's trials."""
        start = self.counts[:night].sum()
        return self.rows[start : start + self.counts[night]]

    def started_at(self, night: int) -> datetime:
        """Returns when a night started."""
        return _EPOCH + timedelta(microseconds=self.starts_us.item(night))

    def edges_us(self, nights: Iterable[int]) -> list[int]:
        """Returns when these nights start. The night after the last may be among them."""
        start_us, count = self.starts_us.item, len(self.starts_us)
        return [start_us(night) if night < count else 2 * start_us(-1) - start_us(-2) for night in nights]


class TrialNames(NamedTuple):
    """The columns that say whose a trial is, as text."""

    history_id: str
    case_id: str
    suite: str | None
    job: str
    parameters: str | None
    tuning: str | None
    host: str | None
    nodes: str | None
    gpu_name: str | None
    gpu_uuids: str | None


class Histories:
    """Prepared trials, and the histories that are built from them.

    Give the same one to `find_changes` and `find_sick_hosts`, and what both need is fitted only once.
    """

    def __init__(self, results: pd.DataFrame) -> None:
        self.trials = trials = prepare_trials(results)
        self.names = ParsedRows(trials, TrialNames._fields, lambda row: TrialNames._make(map(as_text, row)))
        self.methods, self.nodes = Methods(trials), group_numbers(trials, ["nodes"])
        # An unstable night has no one level, and a night without a time has no place in a history.
        self.is_counted: Bools = (trials["usable"] & ~trials["unstable"]).to_numpy()
        self._is_timed = trials["night_at"].notna().to_numpy()
        self._times_us = np.asarray(trials["night_at"].astype("int64"), np.int64)
        self._layouts: dict[tuple[str | None, ...], _Layout] = {}
        self._fleets: dict[tuple[Any, ...], list[list[History]]] = {}

    @classmethod
    def of(cls, results: "pd.DataFrame | Histories") -> "Histories":
        """Returns the histories of rows of `results`, or those that were given."""
        return results if isinstance(results, Histories) else cls(results)

    @cached_property
    def case_ids(self) -> dict[str, frozenset[str]]:
        """For each `history_id`, all the case ids that it has had."""
        case_ids: dict[str, frozenset[str]] = {}
        for history_id, case_id in {(row[0], row[1]) for row in self.names.distinct}:
            case_ids[history_id] = case_ids.get(history_id, frozenset()) | {case_id}
        return case_ids

    def figures(self, asked: Sequence[str], usual: Sequence[str] = ()) -> Figures:
        """Returns the metrics that a user asked for or, if there are none, the defaults around `usual`."""
        trials, names = (self.trials, asked) if asked else with_default_metrics(self.trials, usual)
        metrics = judged_metrics(names, own_names(trials.columns))
        return {metric: trials[metric.column].to_numpy(np.float64) for metric in metrics}

    def shares(self, names: Iterable[str]) -> Figures:
        """Returns these shares of trials that went wrong."""
        return {metric_named(name): self.trials[name].to_numpy(np.float64) for name in names}

    def unmeasured_shares(self, figures: Figures) -> Figures:
        """Returns for each of these metrics the share of trials in which it has stopped being measured."""
        return {
            unmeasured_share(metric.name): unmeasured_pct(self.trials, values, self.methods.numbered(metric))
            for metric, values in figures.items()
        }

    def left_out(self, history: History, keys: Sequence[str]) -> int:
        """Returns how many trials of a history's case and machine are not usable, or are unstable."""
        layout = self._layout(None, keys)
        return int(layout.left_out[layout.machines[history.rows[0]]])

    def fleets(self, metric: Metric, values: Floats, keys: Sequence[str]) -> list[list[History]]:
        """Returns for each case the histories of the machines that `keys` tell apart, unless too short."""
        has_value = self._is_timed & ~np.isnan(values) & (self.is_counted | metric.is_share)
        if not (has_value & (values != 0) if metric.is_share else has_value).any():
            return []
        # In another unit it is another quantity, and so another case.
        unit = column if (column := fact_column(metric, "unit")) in self.trials else None
        methods = self.methods.numbered(metric)
        # The losses of other steps are no correction of the earlier ones, whatever method came with them.
        if methods is not None and unit and not metric.is_repeatable:
            layout = _Layout(self, continued_units(self.trials, unit, methods, has_value), keys)
        else:
            layout = self._layout(unit, keys)
        rows, nights, machines = layout.lasting(has_value)
        if methods is not None and len(rows):
            has_value[rows] = ~is_superseded(metric, values[rows], methods[rows], nights, machines)
            rows, nights, machines = layout.lasting(has_value)
        if not len(rows):
            return []
        # Other keys usually group the trials alike, as when each host has one set of GPUs.
        if (grouping := (metric, rows.tobytes(), machines.counts.tobytes())) not in self._fleets:
            cases, metrics = Groups.of(layout.cases[rows[nights.firsts[machines.firsts]]]), []
            case_rows = Groups.sized(cases.sums(machines.sums(nights.counts))).slices
            for case, count in zip(case_rows, cases.counts.tolist(), strict=True):
                # A case's machines are set against each other, so they share one scale.
                declared = as_declared(self.trials, metric, rows[case][:1])
                metrics += [_scaled(declared, values[rows[case]])] * count
            histories = self.build(metrics, values, rows, nights, machines)
            if methods is not None and not metric.is_share:
                histories = [self._joined(history, values, methods) for history in histories]
            self._fleets[grouping] = [histories[case] for case in cases.slices]
        return self._fleets[grouping]

    def build(
        self,
        metrics: Sequence[Metric],
        values: Floats,
        rows: Ints,
        nights: Groups,
        machines: Groups,
        shifts: Floats | float = 0.0,
    ) -> list[History]:
        """Returns a history for each of `machines`, which group `nights`, which group `rows`.

        `metrics` has the one metric in each machine's scale. `shifts` are added to the levels of `rows`.
        """
        trials = Groups.sized(machines.sums(nights.counts))
        trial_levels, scales = values[rows], Groups.of(np.array([metric.scale or 0 for metric in metrics]))
        for first, alike in zip(scales.firsts, Groups.sized(scales.sums(trials.counts)).slices, strict=True):
            trial_levels[alike] = to_levels(metrics[first], trial_levels[alike])
        trial_levels += shifts
        is_share = metrics[0].is_share
        raw = night_shares(trial_levels, nights) if is_share else night_levels(trial_levels, nights, machines)
        levels = raw.means if is_share else without_spikes(raw.means, machines)
        fits = None if is_share else host_fits(levels, raw.variances, machines)
        first_rows, last_rows = rows[nights.firsts], rows[nights.lasts]
        starts_us = self._times_us[first_rows]
        return [
            History(
                metric=metrics[number],
                starts_us=starts_us[span],
                levels=levels[span],
                raw_levels=raw.means[span],
                lowest_trials=raw.lowest[span],
                highest_trials=raw.highest[span],
                counts=nights.counts[span],
                trial_variances=raw.variances[span],
                first_rows=first_rows[span],
                last_rows=last_rows[span],
                rows=rows[trials.slices[number]],
                fit=fits[number] if fits else None,
            )
            for number, span in enumerate(machines.slices)
        ]

    def _joined(self, history: History, values: Floats, methods: Ints) -> History:
        """Returns the history with its levels joined wherever the method changes between two nights."""
        if not len(upgrades := np.flatnonzero(np.diff(methods[history.last_rows])) + 1):
            return history
        joins = find_joins(history.metric, history.raw_levels, history.trial_variances, upgrades.tolist())
        nights, whole = Groups.sized(history.counts), Groups.sized([len(history.counts)])
        shifts = nights.spread(shifts_of(joins, len(history.counts)))
        [shifted] = self.build([history.metric], values, history.rows, nights, whole, shifts)
        return replace(shifted, joins=joins)

    def _layout(self, unit_column: str | None, keys: Sequence[str]) -> "_Layout":
        if (key := (unit_column, *keys)) not in self._layouts:
            cases = group_numbers(self.trials, ["history_id", *filter(None, [unit_column])])
            self._layouts[key] = _Layout(self, cases, keys)
        return self._layouts[key]


class _Layout:
    """The order of the trials by case, machine and night, which is the same for most metrics."""

    def __init__(self, histories: Histories, cases: Ints, keys: Sequence[str]) -> None:
        self.cases, self.machines = cases, group_numbers(histories.trials, [cases, *keys])
        self.left_out = np.bincount(self.machines, ~histories.is_counted)
        nights = histories.trials["night"].to_numpy()
        # NumPy sorts numbers of one or two bytes several times faster.
        narrow = [numbers.astype(np.min_scalar_type(numbers.max())) for numbers in (self.machines, cases)]
        self._order = np.lexsort((nights, *narrow))
        self._nights = Groups.of(self.machines[self._order], nights[self._order])
        self._machines = Groups.of(self.machines[self._order[self._nights.firsts]])

    def lasting(self, has_value: Bools) -> tuple[Ints, Groups, Groups]:
        """Returns the rows with a value, of machines with enough such nights, by night and by machine."""
        is_kept = has_value[self._order]
        trials = self._nights.sums(is_kept)
        nights = self._machines.sums(trials > 0)
        if (is_short := nights < LASTING_NIGHTS).any():
            trials[self._machines.spread(is_short)] = 0
            is_kept &= self._nights.spread(trials > 0)
        return self._order[is_kept], Groups.sized(trials[trials > 0]), Groups.sized(nights[~is_short])


def _scaled(metric: Metric, values: Floats) -> Metric:
    """Returns the metric with a `scale` if these values have no ratios, as one is 0, less, or negligible."""
    if not metric.can_be_zero or metric.is_share or values.min() > metric.negligible:
        return metric
    sizes = np.abs(values[values != 0])
    return replace(metric, scale=max(float(np.median(sizes)) if len(sizes) else 1.0, metric.negligible))
