"""How far a card may lie from its peers before that is more than the ordinary spread between cards."""

from typing import NamedTuple

import numpy as np

from benchfleet.stats.groups import Floats, Ints
from benchfleet.stats.history.levels import robust_sigma

FEWEST_PEERS = 3
_SIGMAS = 3.7
_LEAST_MARGIN = 0.05
# A few machines can agree or differ by luck. So this spread counts too, with the weight of a few machines.
_ASSUMED_SPREAD, _ASSUMED_MACHINES = 0.025, 3
_FAR_SIGMAS = 2.5


class PeerTolerance(NamedTuple):
    """For each card: its peers' mean level, how far from that it may lie, and how many peers it has.

    Levels and margins are logarithms.
    """

    levels: Floats
    margins: Floats
    peers: Ints


def among_other_machines(levels: Floats, machines: Ints) -> PeerTolerance:
    """Returns each card's tolerance among the cards of the other machines, which are numbered from 0.

    `peers` is 0 where there are too few other machines.
    """
    kept = _inliers(levels)
    counts, means, variances = _of_the_others(levels, kept, machines)
    has_kept = np.bincount(machines, kept) > 0
    others = np.maximum(has_kept.sum() - has_kept[machines], 1)
    # Cards of one machine share its cooling and its power, so machines count, not cards.
    weights = (others - 1) / (others - 1 + _ASSUMED_MACHINES)
    variances = weights * variances + (1 - weights) * _ASSUMED_SPREAD**2
    is_enough = (len(np.unique(machines)) > FEWEST_PEERS) & (counts > 0)
    return PeerTolerance(means, _margins(variances * (1 + 1 / others)), counts * is_enough)


def among_other_cards(levels: Floats) -> PeerTolerance:
    """Returns each card's tolerance among all other cards, for a fleet with too few machines.

    It can't see a fault that slows all cards of the only machine.
    """
    counts, means, variances = _of_the_others(levels, _inliers(levels), np.arange(len(levels)))
    margins = _margins(np.maximum(variances, _ASSUMED_SPREAD**2))
    return PeerTolerance(means, margins, counts * (len(levels) > FEWEST_PEERS))


def _inliers(levels: Floats) -> Floats:
    """Returns 1 for each level near the median, else 0, so that slow cards don't widen their own margin."""
    deviations = np.abs(levels - np.median(levels))
    return np.asarray(deviations <= max(_FAR_SIGMAS * robust_sigma(deviations), _LEAST_MARGIN), np.float64)


def _of_the_others(levels: Floats, kept: Floats, owners: Ints) -> tuple[Ints, Floats, Floats]:
    """Returns the count, mean and variance of the kept levels that belong to other owners."""
    centred = levels - np.median(levels)
    counts, sums, squares = (
        (part := kept * centred**power).sum() - np.bincount(owners, part)[owners] for power in range(3)
    )
    means = sums / np.maximum(counts, 1)
    variances = np.maximum(squares - sums * means, 0) / np.maximum(counts - 1, 1)
    return np.rint(counts).astype(np.int64), means + np.median(levels), variances


def _margins(variances: Floats) -> Floats:
    return np.maximum(_SIGMAS * np.sqrt(variances), _LEAST_MARGIN)
