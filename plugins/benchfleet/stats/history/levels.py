"""One level for each night, the noise of those levels, and the spikes that stand far outside it.

A level is a figure on a scale where 0.01 is about 1%: see `histories.to_levels`. These functions work on many
histories at once, so `nights` groups an array of trials, and `histories` an array of nights.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import bdtrc

from benchfleet.stats.groups import Bools, Floats, Groups, Ints

LASTING_NIGHTS = 3
"""A level must hold for this many nights to be more than a spike."""
# Rounded values can have no scatter at all, which would make any move infinitely sure.
LEAST_NOISE = 0.001
SPIKE_SIGMAS = 4.5
LONGEST_SPIKE_NIGHTS = 10
_SPIKE_RUN_CHANCE = 0.05
_STRAY_TRIAL_SIGMAS = 4.0


class NightLevels(NamedTuple):
    """Each night's mean level, the variance of that mean, and its lowest and highest trial."""

    means: Floats
    variances: Floats
    lowest: Floats
    highest: Floats
    is_kept: Bools
    """For each trial, whether it joined its night's mean."""


def night_levels(levels: Floats, nights: Groups, histories: Groups) -> NightLevels:
    """Returns each night's mean without its stray trials.

    A median would also ignore strays, but it is noisier, and small steps would be placed less well.
    """
    noises, ordered = histories.spread(_trial_noises(levels, nights, histories)), nights.sorted(levels)
    lows, highs = nights.middles(ordered, nights.counts)
    medians = (lows + highs) / 2
    # When a night's two middle trials disagree, the nights around it say which is the stray.
    torn = np.flatnonzero(highs - lows > 1.5 * _STRAY_TRIAL_SIGMAS * noises)
    medians[torn] = np.where(_around(medians, torn, histories) > medians[torn], highs[torn], lows[torn])
    deviations = levels - nights.spread(medians)
    is_kept = np.abs(deviations) <= nights.spread(_STRAY_TRIAL_SIGMAS * noises)
    numbers = nights.spread(np.arange(len(medians)))
    counts = np.maximum(np.bincount(numbers, is_kept), 1)
    means = medians + np.bincount(numbers, deviations * is_kept) / counts
    return NightLevels(means, noises**2 / counts, ordered[nights.firsts], ordered[nights.lasts], is_kept)


def night_shares(levels: Floats, nights: Groups) -> NightLevels:
    """Returns each night's share of trials whose level is 1 and not 0. No trial is a stray."""
    means = nights.sums(levels > 0) / nights.counts
    lowest, highest = np.floor(means), np.ceil(means)
    return NightLevels(means, np.zeros(len(means)), lowest, highest, np.ones(len(levels), bool))


def _trial_noises(levels: Floats, nights: Groups, histories: Groups) -> Floats:
    """Returns each history's standard deviation between a night's trials, or 0 if no night has two."""
    trials = Groups.sized(histories.sums(nights.counts))
    move_counts = trials.counts - histories.counts
    median_moves = trials.medians(trials.sorted(nights.moves(levels)), move_counts)
    # Half of all moves of normal noise are under 0.954 standard deviations.
    return np.where(move_counts, np.maximum(median_moves / 0.954, LEAST_NOISE), 0)


def _around(medians: Floats, nights: Ints, histories: Groups) -> Floats:
    """Returns the median of the five nights around each of these. A history is mirrored at its ends."""
    numbers = histories.lasts.searchsorted(nights)[:, None]
    firsts, last = histories.firsts[numbers], histories.counts[numbers] - 1
    places = (nights[:, None] - firsts + np.arange(-2, 3)) % np.maximum(2 * last, 1)
    return np.sort(medians[firsts + np.minimum(places, 2 * last - places)])[:, 2]


def night_noises(levels: Floats, histories: Groups) -> Floats:
    """Returns each history's standard deviation between nights.

    It is taken from the moves between neighbours, which steps and spikes barely affect.
    """
    ranks = (0.7 * (histories.counts - 2)).astype(np.int64)
    moves: Floats = histories.sorted(histories.moves(levels))[histories.firsts + ranks]
    # Seven in ten moves of normal noise are under 1.466 standard deviations.
    return np.maximum(moves / 1.466, LEAST_NOISE)


def robust_sigma(deviations: Floats) -> float:
    """Returns a standard deviation that outliers don't inflate, from the median absolute deviation."""
    # The median deviation of normal noise is 0.6745 standard deviations.
    return max(float(np.median(np.abs(deviations))) / 0.6745, LEAST_NOISE)


def without_spikes(levels: Floats, histories: Groups) -> Floats:
    """Returns the levels with spikes of one or two nights replaced by the median around them.

    This is a Hampel filter. Where spikes are so common that chance would put three or more in a row, its
    window is widened so that such runs go too.
    """
    noises, shortest = night_noises(levels, histories), LASTING_NIGHTS - 1
    cleaned = _filtered(levels, histories, noises, shortest)
    # The latest nights don't count as spikes here, because they may be the start of a step.
    is_early = np.arange(len(levels)) <= histories.spread(histories.lasts - shortest)
    spike_shares = histories.sums((cleaned != levels) & is_early) / histories.counts
    chances = _SPIKE_RUN_CHANCE / histories.counts
    for index in np.flatnonzero(spike_shares**LASTING_NIGHTS > chances).tolist():
        nights, count, reach = histories.slices[index], histories.counts[index], shortest
        # Widen the window until spikes are unlikely to be the majority in it anywhere.
        while (
            reach < min((count - 1) // 2, LONGEST_SPIKE_NIGHTS)
            and bdtrc(reach, 2 * reach + 1, spike_shares[index]) > chances[index]
        ):
            reach += 1
        cleaned[nights] = _filtered(levels[nights], Groups.sized([count]), noises[[index]], reach)
    return cleaned


def _filtered(levels: Floats, histories: Groups, noises: Floats, reach: int) -> Floats:
    """Replaces each level that is far from the median of the nights within `reach` by that median."""
    is_long = histories.counts > 2 * reach
    # Near its ends a history takes the median of its first or last nights, so no window enters a neighbour.
    first = histories.spread(histories.firsts + reach * is_long)
    last = histories.spread(histories.lasts - reach * is_long)
    medians = median_filter(levels, 2 * reach + 1)[np.clip(np.arange(len(levels)), first, last)]
    limits = histories.spread(np.where(is_long, SPIKE_SIGMAS * noises, np.inf))
    return np.where(np.abs(levels - medians) > limits, medians, levels)
