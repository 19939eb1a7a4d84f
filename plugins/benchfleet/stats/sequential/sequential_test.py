"""A sequential test of paired differences, which stays valid however often it looks at them.

It is a test by betting. A gambler bets, pair after pair, that the difference lies above a threshold, and the
fortune is an e-value. Each pair's order is random, so at the threshold the game is fair whatever the noise
and the drift, and below it the gambler loses. By Ville's inequality, a fair game ever multiplies a fortune by
20 with a chance of at most 5%.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

_ALPHA = 0.05
# Two bets share the fortune: the first suits a quiet host, and the second a noisy one. A pair wins or loses
# the whole stake at the bet's reach from the threshold, and no more beyond it, which bounds an outlier.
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
    """Returns the side of the threshold that the differences lie on, or None if it can't tell yet.

    `differences` are logarithms of ratios. One `above` among several `tests` fails a gate, so they share its
    chance of error. Passing takes them all, so `below` needs no such correction.
    """
    if _e_value(differences, threshold) >= tests / _ALPHA:
        return "above"
    return "below" if _e_value(_negated(differences), -threshold) >= 1 / _ALPHA else None


def p_value(differences: Sequence[float], threshold: float) -> float:
    """Returns the p-value of the claim that the difference is no greater than the threshold."""
    return 1 / max(1, _e_value(differences, threshold))


def estimate(differences: Sequence[float]) -> Estimate:
    """Returns the median difference, with the bounds that the test gives it."""
    high = _lower_bound(_negated(differences))
    return Estimate(median(differences), _lower_bound(differences), None if high is None else -high)


def _e_value(differences: Sequence[float], threshold: float) -> float:
    """Returns the gambler's fortune after betting that each difference is above the threshold."""
    beyond = np.subtract(differences, threshold)
    return float(_SHARES @ (1 + _STAKES[:, None] * (beyond / _REACHES[:, None]).clip(-1, 1)).prod(1))


def _lower_bound(differences: Sequence[float]) -> float | None:
    """Returns the highest threshold that the differences are shown to lie above, if there is one."""
    low, high = min(differences) - 1, max(differences)
    if _e_value(differences, low) < 1 / _ALPHA:
        return None
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _e_value(differences, middle) >= 1 / _ALPHA else (low, middle)
    return low


def _negated(differences: Sequence[float]) -> list[float]:
    return [-difference for difference in differences]
