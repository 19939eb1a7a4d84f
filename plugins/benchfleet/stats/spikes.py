"""The noise of nightly levels, and the nights that stand far outside it."""

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import bdtrc

from benchfleet.stats.runs import Floats, Groups, median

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
    return max(median(np.abs(deviations)) / 0.6745, LEAST_NOISE)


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
