"""The steps in one history, the test of its latest nights, and what its peers did around a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, gammaln, stdtrit
from scipy.stats import hypergeom

from benchfleet.stats.groups import Floats, Groups, Ints, column_medians
from benchfleet.stats.history.corrections import Join
from benchfleet.stats.history.fit import (
    TO_ALERT,
    TO_ALERT_AT_ONCE,
    TO_LIST,
    TO_MOVE_IF_REPEATABLE,
    Bar,
    cuts_past,
    pruned,
)
from benchfleet.stats.history.histories import Histories, History, change_pct, from_level
from benchfleet.stats.history.levels import LASTING_NIGHTS, LEAST_NOISE, LONGEST_SPIKE_NIGHTS
from benchfleet.stats.history.marks import Identity, Mark, Scope
from benchfleet.stats.nights import FEWEST_TRIALS

FEWEST_EARLIER_NIGHTS = 5
"""The latest nights are tested only against a history of at least this many."""
# One or two trials can be strays, so they must move further than strays usually do.
_LEAST_MOVE_OF_FEW_TRIALS = math.log(1.5)
# Spikes that come this often are the history's noise.
_COMMON_SPIKE_SHARE = 0.03
# A step's estimated night may shift by this many before it counts as another step.
_SHIFT_NIGHTS = 14
# Peers are looked at for this many nights before and after a step.
_PEER_NIGHTS = 14
_DAY_US = 86_400_000_000

# The chance of a false rise in a share, which is divided among the nights on which it could have begun.
_FALSE_RISE_CHANCE = 0.003
# A rise has gone when chance would give so few bad trials since no more often than this.
_GONE_CHANCE = 0.01
# This is the same for a lull between bad trials, of which a long history has many by chance.
_LULL_CHANCE = 1e-5
LEAST_DOUBTFUL_RISE_PCT = 5.0
"""A gate doesn't pass a share's rise of more points than this, even where it could be chance."""


@dataclass(frozen=True, eq=False)
class Step:
    """A move between two levels: one holds from night `start` up to `night`, and the next up to `end`."""

    history: History
    start: int
    night: int
    end: int
    is_latest: bool = False
    """No lasting step follows it."""
    provisional: bool = False
    may_alert: bool = False
    join: Join | None = None
    """Set if the step is benchfleet's own change of method. The history's levels then don't show it."""

    @cached_property
    def levels(self) -> tuple[float, float]:
        """The mean levels before and after."""
        if self.join:
            return self.join.before, self.join.after
        history, sides = self.history, (slice(self.start, self.night), slice(self.night, self.end))
        if history.metric.is_share:
            before, after = (np.average(history.levels[side], weights=history.counts[side]) for side in sides)
            return float(before), float(after)
        later = history.raw_levels if self.provisional else history.levels
        return float(history.levels[sides[0]].mean()), float(later[sides[1]].mean())

    def value_of(self, level: float) -> float:
        """Returns a level in the metric's unit, as the method of the step's night would have measured it."""
        shift = self.history.shifts[self.night] if self.history.joins and not self.join else 0
        return from_level(self.history.metric, level - shift)

    def identity(self, histories: Histories, scope: Scope, of_node: bool = False) -> Identity:
        """Returns the step's mark, and the range of start dates by which a later analysis matches it."""
        history, (before, after) = self.history, self.levels
        names, metric = histories.names[history.first_rows[self.night]], history.metric
        mark = Mark(
            case_id=names.case_id,
            host=names.host,
            metric=metric.name,
            first_at=history.started_at(self.night),
            change_pct=None if metric.scale else change_pct(metric, before, after),
            scope=scope,
            provisional=self.provisional,
            tuning=names.tuning,
            difference=self.value_of(after) - self.value_of(before),
            node=names.nodes if of_node else None,
        )
        # An earlier look may have placed it elsewhere, but never past halfway to a neighbouring step.
        earliest = (self.start + self.night) // 2 + 1 if self.start else 0
        latest = self.end - 1 if self.end == len(history.levels) else (self.night + self.end) // 2
        return Identity(
            mark,
            history.started_at(min(max(earliest, self.night - _SHIFT_NIGHTS), self.night)),
            history.started_at(min(latest, self.night + _SHIFT_NIGHTS)),
            histories.case_ids[names.history_id],
        )


class Segments:
    """A history cut at those of its steps that clear a bar and are at least `least_step`.

    `cuts` has the first night of each lasting level but the first. `steps` are oldest first, and the last may
    be provisional: it is far outside the noise, but has not lasted yet.
    """

    def __init__(self, history: History, least_step: float, bar: Bar = TO_LIST) -> None:
        self.history, self.least_step = history, max(least_step, history.negligible_step)
        if history.metric.is_repeatable:
            self.least_step, bar = TO_MOVE_IF_REPEATABLE.least_move, TO_MOVE_IF_REPEATABLE
        nights = len(history.levels)
        if history.fit is None:
            edges = sure = standing_rises(history)
            is_provisional = len(edges) > 1 and nights - edges[-1] < LASTING_NIGHTS
            self.cuts = edges[1 : len(edges) - is_provisional]
        else:
            fit = pruned(history.fit, bar, self.least_step)
            self.cuts = fit.cuts
            sudden = [] if (night := self._provisional_night()) is None else [night]
            edges, sure = [0, *fit.cuts, *sudden], [*cuts_past(fit, TO_ALERT), *sudden]
        latest = self.latest_start
        self.steps = [
            Step(history, start, night, end, night >= latest, night > latest, night in sure)
            for start, night, end in zip(edges, edges[1:], [*edges[2:], nights], strict=False)
        ]

    @property
    def latest_start(self) -> int:
        """The first night of the latest lasting level."""
        return self.cuts[-1] if self.cuts else 0

    @property
    def provisional(self) -> Step | None:
        """The provisional step, if there is one."""
        return self.steps[-1] if self.steps and self.steps[-1].provisional else None

    def noise(self, until: int | None = None) -> tuple[float, int]:
        """Returns a night's standard deviation around its own level, and the degrees of freedom.

        It is of the nights before `until`, or else of those before any provisional step.
        """
        levels = self.history.levels[: until or (self.provisional and self.provisional.night)]
        squares = sum(float(part.var()) * len(part) for part in np.split(levels, self.cuts))
        freedom = len(levels) - len(self.cuts) - 1
        return max(math.sqrt(squares / freedom), LEAST_NOISE), freedom

    def margin(self, bar: Bar, nights: int, baseline_nights: float, until: int | None = None) -> float:
        """Returns how far a mean of `nights` must lie from one of `baseline_nights` to clear the bar.

        This one-sided t-test against the `noise` is behind every judgement of the latest nights.
        """
        noise, freedom = self.noise(until)
        error = noise * math.sqrt(1 / nights + 1 / baseline_nights)
        return max(bar.least_move, -float(stdtrit(freedom, bar.chance)) * error)

    def _provisional_night(self) -> int | None:
        """Returns the first of the latest nights if every trial since lies far to one side of the level."""
        history, start = self.history, self.latest_start
        bar = TO_MOVE_IF_REPEATABLE if history.metric.is_repeatable else TO_ALERT_AT_ONCE
        nights, least_move = len(history.levels), max(self.least_step, bar.least_move)
        earliest = max(FEWEST_EARLIER_NIGHTS, start + LASTING_NIGHTS - 1, nights - LONGEST_SPIKE_NIGHTS)
        lows, highs = history.lowest_trials, history.highest_trials
        latest_low, latest_high = lows.item(-1), highs.item(-1)
        first_total = float(np.add.reduce(history.levels[start:earliest]))
        totals = accumulate(history.levels[earliest:].tolist(), initial=first_total)
        for night, total in zip(range(earliest, nights), totals, strict=False):
            level = total / (night - start)
            if latest_low - least_move < level < latest_high + least_move:  # Most histories go no further.
                continue
            move = max(lows[night:].min() - level, level - highs[night:].max())
            if move < least_move or self._may_be_strays(night, move):
                continue
            is_past = move >= self.margin(bar, 1, night - start, until=night)
            if is_past and not _has_common_spikes(history, night, move / 2):
                return night
        return None

    def _may_be_strays(self, night: int, move: float) -> bool:
        """Returns whether the trials from this night on may have moved so far by an odd chance."""
        if (metric := self.history.metric).is_repeatable:
            # Without a seed the job hasn't repeated its value, and an unlucky start can move it far.
            return self.noise(night)[0] > self.least_step
        is_few = self.history.counts[night:].sum() < FEWEST_TRIALS
        return bool(is_few and (metric.is_cached or move < _LEAST_MOVE_OF_FEW_TRIALS))


def _has_common_spikes(history: History, nights: int, size: float) -> bool:
    is_spike = np.abs(history.raw_levels - history.levels)[:nights] >= size
    spikes = np.count_nonzero(np.diff(is_spike.astype(int), prepend=0) > 0)
    return bool(spikes > max(1, _COMMON_SPIKE_SHARE * nights))


def standing_rises(history: History, chance: float = _FALSE_RISE_CHANCE) -> list[int]:
    """Returns the first night of a share's usual level, and then that of each rise that has not gone."""
    bad, counts = np.rint(history.levels * history.counts).astype(np.int64), history.counts
    kept, gone_nights = np.arange(len(bad)), [0]
    while (rise := _likeliest_rise(bad[kept], counts[kept], chance)) is not None:
        before, after = kept[:rise], kept[rise:]
        if (gone := _gone_from(bad[after], counts[after], bad[before].sum() / counts[before].sum())) is None:
            nights = kept[_rises(bad[kept], counts[kept], chance)].tolist()
            return [max(night for night in gone_nights if night < nights[0]), *nights]
        # The nights of a rise that has gone would otherwise hide the next one.
        kept = np.concatenate((before, after[gone:]))
        gone_nights.append(int(after[gone]))
    return [0]


def fisher_p_value(bad: int, count: int, other_bad: int, other_count: int) -> float:
    """Returns Fisher's one-sided p: how often chance would put so many bad trials on the first side."""
    return float(hypergeom.sf(bad - 1, count + other_count, bad + other_bad, count))


def _rises(bad: Ints, counts: Ints, chance: float) -> list[int]:
    """Returns every night on which the share rose, by binary segmentation."""
    if (night := _likeliest_rise(bad, counts, chance)) is None:
        return []
    later = [night + rise for rise in _rises(bad[night:], counts[night:], chance)]
    return [*_rises(bad[:night], counts[:night], chance), night, *later]


def _likeliest_rise(bad: Ints, counts: Ints, chance: float) -> int | None:
    """Returns the night that best splits the share into a lower and a higher, if Fisher's test agrees."""
    later_bad, later = _sums_from(bad), _sums_from(counts)
    all_bad, total = later_bad.item(0), later.item(0)
    is_rise = (bad > 0) & (later_bad * total > all_bad * later)
    if not len(nights := LASTING_NIGHTS + is_rise[LASTING_NIGHTS:].nonzero()[0]):
        return None
    # The chance of exactly this split is far quicker to find than that of one at least as uneven.
    logs, since, bad_since = _log_factorials(total.bit_length()), later[nights], later_bad[nights]
    log_ways = _log_choose(logs, since, bad_since) + _log_choose(logs, total - since, all_bad - bad_since)
    likeliest = log_ways.argmin()
    night, allowed = nights.item(likeliest), chance / len(bad)
    if math.exp(log_ways[likeliest] - _log_choose(logs, total, all_bad)) > allowed:
        return None
    p_value = fisher_p_value(later_bad[night], later[night], all_bad - later_bad[night], total - later[night])
    return night if p_value <= allowed else None


def _gone_from(bad: Ints, counts: Ints, usual_share: float) -> int | None:
    """Returns, among nights that start with a rise, the first from which the share is back near the usual."""
    earlier_bad, earlier = np.cumsum(bad), np.cumsum(counts)
    for last, following in pairwise(np.flatnonzero(bad).tolist()):
        lull = earlier[following - 1] - earlier[last]
        if (1 - earlier_bad[last] / (earlier[last] + 1)) ** lull < _LULL_CHANCE:
            return int(last) + 1
    later_bad, later = _sums_from(bad)[1:], _sums_from(counts)[1:]
    risen_shares = earlier_bad[:-1] / earlier[:-1]
    is_back = later_bad / later <= usual_share + (risen_shares - usual_share) / 10
    nights = np.flatnonzero(is_back & (bdtr(later_bad, later, risen_shares) < _GONE_CHANCE))
    return 1 + int(nights[(later_bad[nights] / later[nights]).argmin()]) if len(nights) else None


def _sums_from(values: Ints) -> Ints:
    return np.add.accumulate(values[::-1])[::-1]


@cache
def _log_factorials(bits: int) -> Floats:
    return np.asarray(gammaln(np.arange(2**bits) + 1))


def _log_choose(log_factorials: Floats, count: Ints | int, chosen: Ints | int) -> Floats:
    return log_factorials[count] - log_factorials[chosen] - log_factorials[count - chosen]


class Peers(NamedTuple):
    """How many other machines ran a case on both sides of a step, and how many moved at least half as far.

    A peer needs no step of its own: a small change of the whole fleet stands out on only some hosts.
    """

    total: int
    moved: int
    median_move: float | None = None

    @property
    def scope(self) -> Scope:
        """`fleet` if most machines moved, counting the step's own, and otherwise `host`."""
        return "fleet" if self.moved and 2 * (self.moved + 1) > self.total + 1 else "host"


def peers_of(steps: Sequence[Step], fleet: list[History]) -> dict[Step, Peers]:
    """Returns what the rest of the fleet did around each of these steps, which are in its histories."""
    peers: dict[Step, Peers] = {}
    for provisional in {step.provisional for step in steps}:
        alike = [step for step in steps if step.provisional == provisional]
        means = mean_levels(fleet, np.array([_window_us(step) for step in alike]), not provisional)
        moves = means[..., 1] - means[..., 0]
        moves[[fleet.index(step.history) for step in alike], np.arange(len(alike))] = np.nan
        sizes = np.array([step.levels[1] - step.levels[0] for step in alike])
        totals, moved = (~np.isnan(moves)).sum(0).tolist(), (moves / sizes >= 0.5).sum(0).tolist()
        for step, total, far, usual in zip(alike, totals, moved, column_medians(moves).tolist(), strict=True):
            peers[step] = Peers(total, far, usual if total else None)
    return peers


def mean_levels(fleet: list[History], edges_us: Ints, lasting: bool = True) -> Floats:
    """Returns each history's mean level between each time and the next along the last axis of `edges_us`.

    It is NaN with too few nights. Unless it must be `lasting`, one night is enough, and spikes count.
    """
    histories = Groups.sized([len(history.levels) for history in fleet])
    starts_us = np.concatenate([history.starts_us for history in fleet])
    # A peer's trials of the same night may start some hours earlier.
    leads_us = np.minimum(histories.median_moves(starts_us.astype(np.float64)), _DAY_US).astype(np.int64) // 2
    latest_us = starts_us + histories.spread(leads_us)
    nights = np.array([span.start + latest_us[span].searchsorted(edges_us) for span in histories.slices])
    levels = [history.levels if lasting else history.raw_levels for history in fleet]
    counts, sums = np.diff(nights), np.diff(np.concatenate([[0], *levels]).cumsum()[nights])
    means: Floats = sums / np.where(counts >= (LASTING_NIGHTS if lasting else 1), counts, np.nan)
    return means


def levels_on_nights(peer: History, history: History) -> Floats:
    """Returns the peer's raw level on each of the history's nights, or NaN where it did not run."""
    reach_us = min(np.median(np.diff(peer.starts_us)), np.median(np.diff(history.starts_us)), _DAY_US) / 2
    nearest = ((peer.starts_us[1:] + peer.starts_us[:-1]) // 2).searchsorted(history.starts_us)
    is_same_night = np.abs(peer.starts_us[nearest] - history.starts_us) <= reach_us
    return np.where(is_same_night, peer.raw_levels[nearest], np.nan)


def _window_us(step: Step) -> list[int]:
    nights = max(step.start, step.night - _PEER_NIGHTS), step.night, min(step.end, step.night + _PEER_NIGHTS)
    return step.history.edges_us(nights)
