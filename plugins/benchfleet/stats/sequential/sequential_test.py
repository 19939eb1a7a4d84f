"""A test of paired differences that stays valid however often it looks.

A gambler bets, pair after pair, that the difference lies above a threshold. Each pair's order is random, so
at the threshold the game is fair whatever the noise and the drift, and below it the gambler loses. By Ville's
inequality, a fair game ever multiplies a fortune by 20 with a chance of at most 5%.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

ALPHA = 0.05
# Two bets share the fortune: the first suits a quiet host, and the second a noisy one. A pair wins or loses
# the whole stake at the bet's reach from the threshold, and no more beyond it, which limits a stray's harm.
_SHARES, _STAKES, _REACHES = np.array([(0.8, 0.9, 0.01), (0.2, 0.45, 0.05)]).T
FEWEST_PAIRS = 5
"""With fewer, no run of wins is enough."""

Side = Literal["above", "below"]


@dataclass(frozen=True)
class Estimate:
    """The median difference. Each bound holds with a chance of 95%, and is None with too few pairs."""

    middle: float
    low: float | None
    high: float | None


def side_of(differences: Sequence[float], threshold: float, tests: int = 1) -> Side | None:
    """None if it can't tell yet. `differences` are logarithms of ratios.

    One `above` among several `tests` fails a gate, so they share its chance of error. Passing takes them all.
    """
    if fortune(differences, threshold) >= tests / ALPHA:
        return "above"
    return "below" if fortune(_negated(differences), -threshold) >= 1 / ALPHA else None


def p_value(differences: Sequence[float], threshold: float) -> float:
    """Of the claim that the difference is no greater than the threshold."""
    return 1 / max(1, fortune(differences, threshold))


def estimate(differences: Sequence[float]) -> Estimate:
    high = _lower_bound(_negated(differences))
    return Estimate(median(differences), _lower_bound(differences), None if high is None else -high)


def fortune(differences: Sequence[float], threshold: float) -> float:
    beyond = np.subtract(differences, threshold)
    return float(_SHARES @ (1 + _STAKES[:, None] * (beyond / _REACHES[:, None]).clip(-1, 1)).prod(1))


def _lower_bound(differences: Sequence[float]) -> float | None:
    """The highest threshold that the differences are shown to lie above."""
    low, high = min(differences) - 1, max(differences)
    if fortune(differences, low) < 1 / ALPHA:
        return None
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if fortune(differences, middle) >= 1 / ALPHA else (low, middle)
    return low


def _negated(differences: Sequence[float]) -> list[float]:
    return [-difference for difference in differences]
