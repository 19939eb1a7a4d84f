"""Whether a history's latest nights stand far outside its noise, though they are too few to be a step."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy.special import stdtrit

from benchfleet.stats.histories import History
from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.stats.runs import Floats
from benchfleet.stats.spikes import LASTING_NIGHTS, LEAST_NOISE, LONGEST_SPIKE_RUN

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
