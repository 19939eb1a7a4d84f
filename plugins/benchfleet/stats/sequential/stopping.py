"""When to stop repeating a case. It runs between trials, so it imports only the standard library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Literal

from benchfleet.errors import BadInput

_CONFIDENCE = 0.95
# Stopping at the first narrow interval favours trials that agree by luck, and a plain 95% interval then
# holds the truth as rarely as 90% of the time. Half the chance of a miss is set aside for that.
_CONFIDENCE_WHEN_LOOKING_AGAIN = 0.975
_FEWEST_TO_STOP_EARLY = 3

Reason = Literal["below_minimum", "not_yet_precise", "precise", "reached_maximum"]


@dataclass(frozen=True)
class Decision:
    """Whether to stop repeating a case, with the mean of its values and that mean's 95% interval."""

    stop: bool
    reason: Reason
    trials: int
    mean: float | None
    low: float | None
    high: float | None
    precision_pct: float | None


def decide(
    values: Sequence[float], minimum: int, maximum: int, target_pct: float, attempts: int = 0
) -> Decision:
    """Returns the decision to stop, once the mean is known to within ±`target_pct` or at the maximum.

    The interval is Student's, and needs two values. `attempts` also counts the trials that gave no usable
    value, so that a failing case ends too.
    """
    if not 1 <= minimum <= maximum:
        raise BadInput(f"repetitions need 1 <= minimum <= maximum, not {minimum} and {maximum}")
    if not 0 < target_pct < math.inf:
        raise BadInput(f"the target precision must be a percentage above 0, not {target_pct}")
    if not all(map(math.isfinite, values)):
        raise BadInput("only finite values can be repeated until precise")

    count = len(values)
    fewest = max(minimum, _FEWEST_TO_STOP_EARLY)
    mean = fmean(values) if values else None
    low = high = precision_pct = None
    if mean is not None and count > 1:
        confidence = _CONFIDENCE_WHEN_LOOKING_AGAIN if fewest < maximum else _CONFIDENCE
        margin = student_t(confidence, count - 1) * stdev(values) / math.sqrt(count)
        low, high = mean - margin, mean + margin
        if mean or not margin:  # Values that scatter around 0 have no precision in percent.
            precision_pct = 100 * margin / abs(mean or 1)

    reason: Reason
    if count >= fewest and precision_pct is not None and precision_pct <= target_pct:
        reason = "precise"
    elif max(count, attempts) >= maximum:
        reason = "reached_maximum"
    else:
        reason = "below_minimum" if count < fewest else "not_yet_precise"
    return Decision(reason in ("precise", "reached_maximum"), reason, count, mean, low, high, precision_pct)


@cache
def student_t(confidence: float, freedom: int) -> float:
    """Returns the t for which Student's distribution has the share `confidence` between -t and t."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """Returns the share of Student's distribution within ±sqrt(freedom) * tan(angle), by its series."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
