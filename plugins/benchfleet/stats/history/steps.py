"""The steps in one history, and what its peers did around them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np
from scipy.special import bdtr, gammaln, stdtrit
from scipy.stats import hypergeom

from benchfleet.stats.groups import Floats, Groups, Ints, column_medians
from benchfleet.stats.history import fit
from benchfleet.stats.history.corrections import Join
from benchfleet.stats.history.fit import FALSE_ALERT_CHANCE, find_cuts
from benchfleet.stats.history.histories import DAY_US, History, change_pct, from_level
from benchfleet.stats.history.levels import LASTING_NIGHTS, LEAST_NOISE, LONGEST_SPIKE_RUN
from benchfleet.stats.history.marks import Scope
from benchfleet.stats.nights import FEWEST_TRIALS

# MERGED rises:
# Where the share of trials that go wrong rose, in a history of such shares.

# Shared between the nights on which the rise could have begun.
FALSE_RISE_CHANCE = 0.003
# The same for a rise that is too unsure to report, but that a gate must not pass.
DOUBT_CHANCE = 0.3
# A rise has gone when chance would give so few bad trials since no more often than this.
GONE_CHANCE = 0.01
# The same for a lull between bad trials. A long history has many lulls by chance.
LULL_CHANCE = 1e-5
# A gate doesn't pass a rise of more percentage points than this, even where it could be chance.
LEAST_DOUBTFUL_RISE_PCT = 5.0


def standing_rises(history: History, chance: float = FALSE_RISE_CHANCE) -> list[int]:
    """The first night of the level before, then that of each rise that has not gone again."""
    bad, counts = np.rint(history.levels * history.counts).astype(np.int64), history.counts
    kept, gone_nights, rise = np.arange(len(bad)), [0], _likeliest_rise(bad, counts, chance)
    # The nights of a rise that has gone would otherwise hide the next one.
    while rise is not None:
        before, after = kept[:rise], kept[rise:]
        if (gone := _gone_from(bad[after], counts[after], bad[before].sum() / counts[before].sum())) is None:
            nights = kept[_rises(bad[kept], counts[kept], chance)].tolist()
            return [max(night for night in gone_nights if night < nights[0]), *nights]
        kept = np.concatenate((before, after[gone:]))
        gone_nights.append(int(after[gone]))
        rise = _likeliest_rise(bad[kept], counts[kept], chance)
    return [0]


def fisher_p_value(bad: int, count: int, other_bad: int, other_count: int) -> float:
    """Fisher's one-sided p: how often chance alone would put so many of the bad trials on the first side."""
    return float(hypergeom.sf(bad - 1, count + other_count, bad + other_bad, count))


def _rises(bad: Ints, counts: Ints, chance: float) -> list[int]:
    if (night := _likeliest_rise(bad, counts, chance)) is None:
        return []
    later = [night + rise for rise in _rises(bad[night:], counts[night:], chance)]
    return [*_rises(bad[:night], counts[:night], chance), night, *later]


def _likeliest_rise(bad: Ints, counts: Ints, chance: float) -> int | None:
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
    p = fisher_p_value(later_bad[night], later[night], all_bad - later_bad[night], total - later[night])
    return night if p <= allowed else None


def _gone_from(bad: Ints, counts: Ints, usual_share: float) -> int | None:
    """Among nights that start with a rise, the first from which the share is back near the usual one."""
    earlier_bad, earlier = np.cumsum(bad), np.cumsum(counts)
    for last, following in pairwise(np.flatnonzero(bad).tolist()):
        lull = earlier[following - 1] - earlier[last]
        if (1 - earlier_bad[last] / (earlier[last] + 1)) ** lull < LULL_CHANCE:
            return int(last) + 1
    later_bad, later = _sums_from(bad)[1:], _sums_from(counts)[1:]
    risen_shares = earlier_bad[:-1] / earlier[:-1]
    is_back = later_bad / later <= usual_share + (risen_shares - usual_share) / 10
    nights = np.flatnonzero(is_back & (bdtr(later_bad, later, risen_shares) < GONE_CHANCE))
    return 1 + int(nights[(later_bad[nights] / later[nights]).argmin()]) if len(nights) else None


def _sums_from(values: Ints) -> Ints:
    return np.add.accumulate(values[::-1])[::-1]


@cache
def _log_factorials(bits: int) -> Floats:
    return np.asarray(gammaln(np.arange(2**bits) + 1))


def _log_choose(log_factorials: Floats, count: Ints | int, chosen: Ints | int) -> Floats:
    return log_factorials[count] - log_factorials[chosen] - log_factorials[count - chosen]


# MERGED provisional:
# Whether a history's latest nights stand far outside its noise, though they are too few to be a step.

FEWEST_EARLIER_NIGHTS = 5
# For each night's look, so that a season of them stays well inside the budget for false alerts.
FALSE_PROVISIONAL_CHANCE = 1e-5
# Real noise has longer tails than a short history shows.
LEAST_MOVE = math.log(1.05)
# One or two trials can be strays, so they must move further than strays usually do.
LEAST_MOVE_OF_FEWER_TRIALS = math.log(1.5)
# Spikes that come this often are the history's noise.
COMMON_SPIKE_SHARE = 0.03


def provisional_night(history: History, cuts: Sequence[int], least_step: float) -> int | None:
    """The first of the latest nights, if every trial since then lies far to one side of the level before."""
    nights, start = len(history.levels), cuts[-1] if cuts else 0
    least_step = max(least_step, LEAST_MOVE)
    earliest = max(FEWEST_EARLIER_NIGHTS, start + LASTING_NIGHTS - 1, nights - LONGEST_SPIKE_RUN)
    latest_low, latest_high = history.lowest_trials.item(-1), history.highest_trials.item(-1)
    first_total = float(np.add.reduce(history.levels[start:earliest]))
    totals = accumulate(history.levels[earliest:].tolist(), initial=first_total)
    for night, total in zip(range(earliest, nights), totals, strict=False):
        level = total / (night - start)
        if latest_low - least_step < level < latest_high + least_step:  # Most histories go no further.
            continue
        above, below = (
            history.lowest_trials[night:].min() - level,
            level - history.highest_trials[night:].max(),
        )
        move, is_few = max(above, below), history.counts[night:].sum() < FEWEST_TRIALS
        if is_few and history.metric.is_cached:
            continue
        if move < max(least_step, is_few * LEAST_MOVE_OF_FEWER_TRIALS):
            continue
        noise, freedom = noise_around_levels(history.levels[:night], cuts)
        sigmas = -stdtrit(freedom, FALSE_PROVISIONAL_CHANCE / 2)
        needed = sigmas * noise * math.sqrt(1 + 1 / (night - start))
        if move >= needed and not _has_common_spikes(history, night, move / 2):
            return night
    return None


def _has_common_spikes(history: History, nights: int, size: float) -> bool:
    is_spike = np.abs(history.raw_levels - history.levels)[:nights] >= size
    spikes = np.count_nonzero(np.diff(is_spike.astype(int), prepend=0) > 0)
    return bool(spikes > max(1, COMMON_SPIKE_SHARE * nights))


def noise_around_levels(levels: Floats, cuts: Sequence[int]) -> tuple[float, int]:
    """A night's standard deviation around the level that it belongs to, and its degrees of freedom."""
    squares = sum(float(part.var()) * len(part) for part in np.split(levels, cuts))
    freedom = len(levels) - len(cuts) - 1
    return max(math.sqrt(squares / freedom), LEAST_NOISE), freedom


# MERGED steps:
# One step in a history, with the levels on either side of it.

# How far a step's estimated night may shift before it counts as another step.
SHIFT_NIGHTS = 14


@dataclass(frozen=True)
class Step:
    """One level holds from night `start` up to `night`, and the next from there up to `end`."""

    history: History
    start: int
    night: int
    end: int
    is_latest: bool
    """No lasting step follows it."""
    provisional: bool
    may_alert: bool
    join: Join | None = None
    """Set if the step is benchfleet's own change of method. The history's levels then don't show it."""

    @cached_property
    def levels(self) -> tuple[float, float]:
        if self.join:
            return self.join.before, self.join.after
        history, before, after = self.history, slice(self.start, self.night), slice(self.night, self.end)
        if history.metric.is_share:
            first, second = (
                np.average(history.levels[n], weights=history.counts[n]) for n in (before, after)
            )
            return float(first), float(second)
        later = history.raw_levels if self.provisional else history.levels
        return float(history.levels[before].mean()), float(later[after].mean())

    @cached_property
    def values(self) -> tuple[float, float]:
        """The levels in the metric's unit, by the method that measured the step's night."""
        history, (before, after) = self.history, self.levels
        shift = history.shifts[self.night] if history.joins and not self.join else 0
        return from_level(history.metric, before - shift), from_level(history.metric, after - shift)

    @property
    def change_pct(self) -> float | None:
        metric = self.history.metric
        return None if metric.scale else change_pct(metric, *self.levels)

    @property
    def span(self) -> tuple[datetime, datetime]:
        """Where an earlier look may have placed this step: never past halfway to a neighbouring one."""
        earliest = (self.start + self.night) // 2 + 1 if self.start else 0
        latest = self.end - 1 if self.end == len(self.history.levels) else (self.night + self.end) // 2
        return (
            self.history.started_at(min(max(earliest, self.night - SHIFT_NIGHTS), self.night)),
            self.history.started_at(min(latest, self.night + SHIFT_NIGHTS)),
        )


def steps_in(
    history: History, least_step: float, false_alert_chance: float = FALSE_ALERT_CHANCE
) -> list[Step]:
    """Oldest first. Only the last can be provisional."""
    nights = len(history.levels)
    if history.metric.is_share:
        edges = sure = standing_rises(history)
        is_provisional = len(edges) > 1 and nights - edges[-1] < LASTING_NIGHTS
    else:
        least_step = max(least_step, history.negligible_step)
        cuts, sure = lasting_cuts(history, least_step, false_alert_chance)
        sudden = [] if (night := provisional_night(history, cuts, least_step)) is None else [night]
        edges, is_provisional = [0, *cuts, *sudden], bool(sudden)
        sure = [*sure, *sudden]
    if len(edges) == 1:
        return []
    latest_lasting = edges[-1 - is_provisional]
    return [
        Step(history, start, night, end, night >= latest_lasting, night > latest_lasting, night in sure)
        for start, night, end in zip(edges, edges[1:], [*edges[2:], nights], strict=False)
    ]


def lasting_cuts(history: History, least_step: float, chance: float) -> tuple[list[int], list[int]]:
    """All of them, and those that are sure enough to alert on."""
    if history.pool:
        model = fit.pruned(history.pool, least_step, chance)
        return model.cuts, fit.sure_cuts(model)
    return find_cuts(history.levels, history.trial_variances, history.proposal, least_step, chance)


# MERGED peers:
# What the other hosts that ran a case did around a step in one host's history.

# How long before and after a step the peers are looked at.
PEER_NIGHTS = 14


@dataclass(frozen=True)
class Peers:
    """Those that ran the case on both sides of the step, and those of them that moved at least half as far.

    A peer needs no step of its own: a small change of the whole fleet stands out on only some hosts.
    """

    count: int
    moved: int
    median_move: float | None

    @property
    def scope(self) -> Scope:
        """The fleet's if most hosts moved, counting the step's own."""
        return "fleet" if self.moved and 2 * (self.moved + 1) > self.count + 1 else "host"


def peers_of(steps: list[Step], fleet: list[History]) -> list[Peers]:
    found: dict[Step, Peers] = {}
    for provisional in {step.provisional for step in steps}:
        alike = [step for step in steps if step.provisional == provisional]
        means = mean_levels(fleet, np.array([_window_us(step) for step in alike]), not provisional)
        moves = means[..., 1] - means[..., 0]
        moves[[fleet.index(step.history) for step in alike], np.arange(len(alike))] = np.nan
        sizes = np.array([step.levels[1] - step.levels[0] for step in alike])
        counts, moved = (~np.isnan(moves)).sum(0).tolist(), (moves / sizes >= 0.5).sum(0).tolist()
        for step, count, far, usual in zip(alike, counts, moved, column_medians(moves).tolist(), strict=True):
            found[step] = Peers(count, far, usual if count else None)
    return [found[step] for step in steps]


def mean_levels(fleet: list[History], edges_us: Ints, lasting: bool = True) -> Floats:
    """For each history, its mean level between each time and the next along the last axis.

    It is NaN with too few nights. Unless it must be `lasting`, one night is enough, and spikes count.
    """
    runs = Groups.sized([len(history.levels) for history in fleet])
    starts_us = np.concatenate([history.starts_us for history in fleet])
    # A peer's trials of the same night may start some hours earlier.
    leads_us = np.minimum(runs.median_moves(starts_us.astype(np.float64)), DAY_US).astype(np.int64) // 2
    latest_us = starts_us + runs.spread(leads_us)
    nights = np.array([own.start + latest_us[own].searchsorted(edges_us) for own in runs.slices])
    levels = [history.levels if lasting else history.raw_levels for history in fleet]
    counts, sums = np.diff(nights), np.diff(np.concatenate([[0], *levels]).cumsum()[nights])
    means: Floats = sums / np.where(counts >= (LASTING_NIGHTS if lasting else 1), counts, np.nan)
    return means


def _window_us(step: Step) -> list[int]:
    nights = max(step.start, step.night - PEER_NIGHTS), step.night, min(step.end, step.night + PEER_NIGHTS)
    return step.history.edges_us(nights)
