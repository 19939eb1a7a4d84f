"""One GPU's energy between the edges of phases, and its error bounds."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf

from benchfleet.schema.measurement import EnergyMethod
from benchfleet.trial.figures.gpu_readings import (
    PEAK_W,
    PowerCurve,
    Reading,
    Spread,
    Tick,
    counter_ticks,
    impossible_rise,
    pairwise,
)
from benchfleet.trial.sensors.sampler import SETTLE_S

_TICK_SLACK_S = 0.012
"""An H200's ticks were off by up to the energy of 11 ms."""
# Error bounds let power leave the range of a phase's readings by this share.
_MARGIN = 0.05
# A load overshoots when it starts, and the readings of that moment are not used.
_MARGIN_NEAR_EDGE = 0.3
_NEAR_EDGE_S = 0.25
_FEWEST_READINGS = 5
_LEAST_SHARE_READ = 0.8
_TICK_NOISE_S = 0.003
"""A tick's value is typically off by the energy of this long."""
_POWER_NOISE = 0.003
_SURPRISE_DEVIATIONS = 3
_SMEAR_S = 0.012
"""A tick this close to an edge can hold energy from its other side."""
_STOPPED_SHORTFALL_PCT = 2
_LONGEST_BRIDGED_GAP_S = 2.0


@dataclass(frozen=True)
class GpuEnergy:
    """One GPU's energy, the method that gave it, and the checks on it."""

    at_edges_j: list[float] | None = None
    """The energy from the first edge to each edge."""
    method: EnergyMethod | None = None
    bounds: EnergyBounds | None = None
    integrated_j: float | None = None
    disagreement_pct: float | None = None
    longest_gap_s: float | None = None
    counter_fault: str | None = None
    why_null: str | None = None


def gpu_energy(
    counter: Iterable[Reading],
    power: Iterable[Reading],
    edges_s: Sequence[float],
    tick_s: float,
    interval_s: float,
) -> GpuEnergy:
    """Returns a GPU's energy: from its counter where that is sound, or else from its power readings.

    `edges_s` are in order, from the job's start to its exit. Each kind of reading is read in one pass.
    """
    start_s, end_s = edges_s[0], edges_s[-1]
    ticks, still_s, fault = counter_ticks(counter, tick_s)
    curve = PowerCurve(power, edges_s, sorted({*edges_s, *(tick.at_s for tick in ticks)}))
    readings = curve.overall
    gap_s = max(curve.longest_gap_s - interval_s, 0) if readings.count else None
    is_whole = gap_s is not None and gap_s <= max(_LONGEST_BRIDGED_GAP_S, 0.05 * (end_s - start_s))
    integrated = [curve.work_j[edge_s] - curve.work_j[start_s] for edge_s in edges_s] if is_whole else None

    def from_power(fault: str | None) -> GpuEnergy:
        if integrated is None:
            why = "Power readings have a long gap" if readings.count else "The GPU gives no power reading"
            why += ", and no usable counter."
            return GpuEnergy(longest_gap_s=gap_s, counter_fault=fault, why_null=why)
        bounds = EnergyBounds((), curve, interval_s)
        return GpuEnergy(integrated, "integrated_power", bounds, integrated[-1], None, gap_s, fault)

    fault = fault or impossible_rise(ticks, readings.highest_w, max(curve.longest_gap_s, interval_s))
    reach_s = 2 * tick_s + 0.5
    if fault or len(ticks) < 2 or ticks[0].at_s > start_s + reach_s or ticks[-1].at_s < end_s - reach_s:
        return from_power(fault)
    counted, bounds = _fitted_j(ticks, curve), EnergyBounds(ticks, curve, interval_s)
    if integrated is None:
        return GpuEnergy(counted, "counter", bounds, longest_gap_s=gap_s)
    # A power reading can be a whole interval early or late on a change of load.
    explained_j = 2 * max(interval_s, tick_s) * (readings.highest_w - readings.lowest_w)
    unexplained_j = max(abs(counted[-1] - integrated[-1]) - explained_j, 0)
    disagreement_pct = 100 * unexplained_j / max(counted[-1], integrated[-1], 1e-9)
    # Seldom read, a counter that stops is seen standing only for the moment of an edge.
    if still_s > 1.3 * tick_s and counted[-1] < integrated[-1] and disagreement_pct > _STOPPED_SHORTFALL_PCT:
        fault = f"The energy counter stood still, and fell {disagreement_pct:.0f}% behind the power readings."
        return from_power(fault)
    return GpuEnergy(counted, "counter", bounds, integrated[-1], disagreement_pct, gap_s)


def _fitted_j(ticks: Sequence[Tick], curve: PowerCurve) -> list[float]:
    """Returns the energy up to each edge that best fits both the counter and the power readings.

    The counter says how much energy went by between two ticks, and power readings say how to share that out
    where an edge falls between them. What they leave unexplained goes mostly to the side whose power varies
    more: next to an idle phase, whose draw is known, a loaded phase gets all the rest.
    """
    times_s = sorted(curve.work_j)
    seen = {
        bisect_left(times_s, tick.at_s): (
            tick.value_j - ticks[0].value_j - curve.work_j[tick.at_s],
            _tick_variance(tick, curve),
        )
        for tick in ticks
    }
    steps = [(_uncertainty_w(curve, from_s) * (to_s - from_s)) ** 2 for from_s, to_s in pairwise(times_s)]
    # Where the counter shows what the readings missed, such as a short burst, they are trusted less.
    for left, right in pairwise(sorted(seen)):
        expected = _SURPRISE_DEVIATIONS**2 * (seen[left][1] + seen[right][1])
        unexplained = (seen[right][0] - seen[left][0]) ** 2 - expected
        if (factor := unexplained / max(sum(steps[left:right]), 1e-12)) > 1:
            steps[left:right] = [factor * step for step in steps[left:right]]
    ahead_j = dict(zip(times_s, _smoothed(seen, steps)))
    totals_j = [curve.work_j[edge_s] + ahead_j[edge_s] for edge_s in curve.edges_s]
    return list(accumulate((total_j - totals_j[0] for total_j in totals_j), max))  # No phase is negative.


def _smoothed(seen: dict[int, tuple[float, float]], steps: Sequence[float]) -> list[float]:
    """Returns how far the counter is ahead of integrated power at each place, by a Kalman smoother.

    `seen` has a value and its variance at some places, and `steps` are the variances between neighbours.
    """
    value, variance = seen[min(seen)][0], 1e12
    values, variances = [], []
    for place, step in enumerate([0.0, *steps]):
        variance += step
        if place in seen:
            seen_value, noise = seen[place]
            gain = variance / (variance + noise)
            value, variance = value + gain * (seen_value - value), gain * noise
        values.append(value)
        variances.append(variance)
    for place in reversed(range(len(steps))):
        gain = variances[place] / (variances[place] + steps[place])
        values[place] += gain * (values[place + 1] - values[place])
    return values


def _spread(curve: PowerCurve, at_s: float) -> Spread:
    stretch = curve.stretches[curve.stretch_at(at_s)]
    return stretch if stretch.count else curve.overall


def _uncertainty_w(curve: PowerCurve, at_s: float) -> float:
    """Returns the doubt about the power at this time. A few readings can agree by chance."""
    spread = _spread(curve, at_s)
    unseen_w = curve.overall.deviation_w * 0.25**spread.count
    return spread.deviation_w + unseen_w + _POWER_NOISE * max(spread.highest_w, 1)


def _tick_variance(tick: Tick, curve: PowerCurve) -> float:
    watts = max(_spread(curve, tick.at_s + offset_s).highest_w for offset_s in (-_SMEAR_S, _SMEAR_S))
    return max(watts, 1) ** 2 * ((tick.latest_s - tick.earliest_s) ** 2 / 12 + _TICK_NOISE_S**2)


class EnergyBounds:
    """The least and the most energy that a GPU's readings allow between two edges.

    It assumes that within a phase, power stays in the range of that phase's readings, with a margin. A phase
    with few readings, or with some that the counter contradicts, may have drawn anything up to a peak.
    """

    def __init__(self, ticks: Sequence[Tick], curve: PowerCurve, interval_s: float) -> None:
        ticks = [Tick(t.earliest_s - _TICK_SLACK_S, t.latest_s + _TICK_SLACK_S, t.value_j) for t in ticks]
        unknown = set(_seldom_read(curve, interval_s))
        ranges = _PowerRanges(curve, unknown)
        for a, b in pairwise(ticks):
            least_j = ranges.least_j(a.latest_s, b.earliest_s)
            most_j = ranges.most_j(a.earliest_s, b.latest_s)
            if not least_j <= b.value_j - a.value_j <= most_j:
                unknown.update(range(curve.stretch_at(a.earliest_s), curve.stretch_at(b.latest_s) + 1))
        self._ranges = ranges = _PowerRanges(curve, unknown)
        self._counter_j: dict[float, tuple[float, float]] = {}
        """The least and the most that the counter can have held at each edge."""
        times_s = [tick.at_s for tick in ticks]
        for edge_s in curve.edges_s:
            after = bisect_left(times_s, edge_s)
            near = ticks[max(after - 2, 0) : after + 2]
            least_j = max((t.value_j + ranges.least_j(t.latest_s, edge_s) for t in near), default=-inf)
            most_j = min((t.value_j + ranges.most_j(t.earliest_s, edge_s) for t in near), default=inf)
            self._counter_j[edge_s] = min(least_j, most_j), max(least_j, most_j)

    def error_j(self, start_s: float, end_s: float, energy_j: float) -> float:
        """Returns how far this figure can be from the true energy between two edges."""
        at_start_j, at_end_j = self._counter_j[start_s], self._counter_j[end_s]
        least_j = max(at_end_j[0] - at_start_j[1], self._ranges.least_j(start_s, end_s))
        most_j = min(at_end_j[1] - at_start_j[0], self._ranges.most_j(start_s, end_s))
        return max(abs(energy_j - least_j), abs(most_j - energy_j))


def _seldom_read(curve: PowerCurve, interval_s: float) -> Iterator[int]:
    lengths_s = [0.0, *(end_s - start_s for start_s, end_s in pairwise(curve.edges_s)), 0.0]
    for stretch, (spread, length_s) in enumerate(zip(curve.stretches, lengths_s)):
        if spread.count < max(_FEWEST_READINGS, _LEAST_SHARE_READ * (length_s - SETTLE_S) / interval_s):
            yield stretch


class _PowerRanges:
    """Integrals of the lowest and the highest power that each moment can have had."""

    def __init__(self, curve: PowerCurve, unknown: set[int]) -> None:
        self._times_s = array("d", [curve.edges_s[0] - 1])
        self._low_j, self._high_j = array("d", [0]), array("d", [0])
        peak_w = max(PEAK_W, (1 + _MARGIN_NEAR_EDGE) * curve.overall.highest_w)
        ends_s = [*curve.edges_s, curve.edges_s[-1] + 1]
        for stretch, (spread, end_s) in enumerate(zip(curve.stretches, ends_s)):
            if stretch in unknown:
                self._extend(end_s, 0, peak_w)
                continue
            for until_s, margin in (
                (min(self._times_s[-1] + _NEAR_EDGE_S, end_s), _MARGIN_NEAR_EDGE),
                (end_s - _NEAR_EDGE_S, _MARGIN),
                (end_s, _MARGIN_NEAR_EDGE),
            ):
                self._extend(until_s, (1 - margin) * spread.lowest_w, (1 + margin) * spread.highest_w)

    def least_j(self, from_s: float, to_s: float) -> float:
        """Returns the least that the counter can have risen. Back in time, that is the most it can fall."""
        totals_j = self._low_j if to_s >= from_s else self._high_j
        return self._at(totals_j, to_s) - self._at(totals_j, from_s)

    def most_j(self, from_s: float, to_s: float) -> float:
        return -self.least_j(to_s, from_s)

    def _extend(self, until_s: float, low_w: float, high_w: float) -> None:
        if (seconds := until_s - self._times_s[-1]) > 0:
            self._times_s.append(until_s)
            self._low_j.append(self._low_j[-1] + low_w * seconds)
            self._high_j.append(self._high_j[-1] + high_w * seconds)

    def _at(self, totals_j: Sequence[float], at_s: float) -> float:
        times_s = self._times_s
        left = min(max(bisect_right(times_s, at_s) - 1, 0), len(times_s) - 2)
        share = (at_s - times_s[left]) / (times_s[left + 1] - times_s[left])
        return totals_j[left] + share * (totals_j[left + 1] - totals_j[left])
