"""One level for each night, the noise of those levels, and the spikes that stand far outside it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.special import bdtrc

from benchfleet.stats.groups import Floats, Groups, Ints

# MERGED spikes:
# The noise of nightly levels, and the nights that stand far outside it.

LASTING_NIGHTS = 3
# Rounded values can have no scatter at all, which would make any move infinitely sure.
LEAST_NOISE = 0.001
SPIKE_SIGMAS = 4.5
SPIKE_RUN_CHANCE = 0.05
LONGEST_SPIKE_RUN = 10


def night_noises(levels: Floats, histories: Groups) -> Floats:
    """A night's standard deviation, from moves between neighbours, which steps and spikes barely affect."""
    ranks = (0.7 * (histories.counts - 2)).astype(np.int64)
    moves: Floats = histories.sorted(histories.moves(levels))[histories.firsts + ranks]
    # Seven in ten moves of normal noise are under 1.466 standard deviations.
    return np.maximum(moves / 1.466, LEAST_NOISE)


def robust_sigma(deviations: Floats) -> float:
    # The median deviation of normal noise is 0.6745 standard deviations.
    return max(float(np.median(np.abs(deviations))) / 0.6745, LEAST_NOISE)


def without_spikes(levels: Floats, histories: Groups) -> Floats:
    """Replace one or two nights that stand far from those around them with the median around them.

    Where spikes are so common that chance would put three or more in a row, such runs go too.
    """
    noises, shortest = night_noises(levels, histories), LASTING_NIGHTS - 1
    cleaned = _without_runs(levels, histories, noises, shortest)
    # The latest nights don't count: they may be the start of a step.
    is_early = np.arange(len(levels)) <= histories.spread(histories.lasts - shortest)
    spike_shares = histories.sums((cleaned != levels) & is_early) / histories.counts
    chances = SPIKE_RUN_CHANCE / histories.counts
    for index in np.flatnonzero(spike_shares**LASTING_NIGHTS > chances).tolist():
        own, count, run = histories.slices[index], histories.counts[index], shortest
        # Widen the median until spikes are unlikely to be the majority in it anywhere.
        while (
            run < min((count - 1) // 2, LONGEST_SPIKE_RUN)
            and bdtrc(run, 2 * run + 1, spike_shares[index]) > chances[index]
        ):
            run += 1
        cleaned[own] = _without_runs(levels[own], Groups.sized([count]), noises[[index]], run)
    return cleaned


def _without_runs(levels: Floats, histories: Groups, noises: Floats, run: int) -> Floats:
    is_long = histories.counts > 2 * run
    # Near its ends a history has the median of its first or last nights, so that none reaches a neighbour.
    first, last = (
        histories.spread(histories.firsts + run * is_long),
        histories.spread(histories.lasts - run * is_long),
    )
    medians = median_filter(levels, 2 * run + 1)[np.minimum(np.maximum(np.arange(len(levels)), first), last)]
    limits = histories.spread(np.where(is_long, SPIKE_SIGMAS * noises, np.inf))
    return np.where(np.abs(levels - medians) > limits, medians, levels)


# MERGED night_levels:
# One level for each night, from its trials.

STRAY_TRIAL_SIGMAS = 4.0


class NightLevels(NamedTuple):
    means: Floats
    variances: Floats
    """Of the means."""
    lowest: Floats
    highest: Floats
    kept: NDArray[np.bool_]
    """For each trial."""


def night_levels(levels: Floats, nights: Groups, histories: Groups) -> NightLevels:
    """Each night's mean without its stray trials. `nights` are runs of trials, and `histories` of nights.

    A median would also ignore strays, but it is noisier, and small steps would be placed less well.
    """
    noises, ordered = histories.spread(_trial_noises(levels, nights, histories)), nights.sorted(levels)
    lows, highs = nights.middles(ordered, nights.counts)
    medians = (lows + highs) / 2
    # When a night's two middle trials disagree, the nights around it say which is the stray.
    torn = np.flatnonzero(highs - lows > 1.5 * STRAY_TRIAL_SIGMAS * noises)
    medians[torn] = np.where(_around(medians, torn, histories) > medians[torn], highs[torn], lows[torn])
    deviations = levels - nights.spread(medians)
    kept = np.abs(deviations) <= nights.spread(STRAY_TRIAL_SIGMAS * noises)
    numbers = nights.spread(np.arange(len(medians)))
    kept_counts = np.maximum(np.bincount(numbers, kept), 1)
    means = medians + np.bincount(numbers, deviations * kept) / kept_counts
    return NightLevels(means, noises**2 / kept_counts, ordered[nights.firsts], ordered[nights.lasts], kept)


def night_shares(levels: Floats, nights: Groups) -> NightLevels:
    """Each trial's level is 1 or 0, and none is a stray."""
    means = nights.sums(levels > 0) / nights.counts
    lowest, highest = np.floor(means), np.ceil(means)
    return NightLevels(means, np.zeros(len(means)), lowest, highest, np.ones(len(levels), bool))


def _trial_noises(levels: Floats, nights: Groups, histories: Groups) -> Floats:
    """For each history. It is 0 if no night has two trials."""
    trials = Groups.sized(histories.sums(nights.counts))
    ordered, counts = trials.sorted(nights.moves(levels)), trials.counts - histories.counts
    medians = np.add(*trials.middles(ordered, counts)) / 2
    # Half of all moves of normal noise are under 0.954 standard deviations.
    return np.where(counts, np.maximum(medians / 0.954, LEAST_NOISE), 0)


def _around(medians: Floats, nights: Ints, histories: Groups) -> Floats:
    """The median of five nights, with each history mirrored at its ends."""
    own = histories.lasts.searchsorted(nights)[:, None]
    firsts, last = histories.firsts[own], histories.counts[own] - 1
    places = (nights[:, None] - firsts + np.arange(-2, 3)) % np.maximum(2 * last, 1)
    return np.sort(medians[firsts + np.minimum(places, 2 * last - places)])[:, 2]
