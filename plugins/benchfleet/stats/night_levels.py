"""One level for each night, from its trials."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchfleet.stats.runs import Floats, Groups, Ints
from benchfleet.stats.spikes import LEAST_NOISE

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
