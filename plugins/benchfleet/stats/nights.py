"""What a night is, which trials count, and when a night is unstable.

It runs between trials, so it imports only the standard library. `stats.trials` applies it to whole frames.
"""

import math
from collections.abc import Iterable
from datetime import timedelta
from statistics import median

NIGHT = timedelta(hours=20)
"""It is under a day, so that a nightly run that starts a little early is no part of the night before."""
MEASURED_SOURCE = "benchfleet"
"""The `source` of trials that were not imported. Their campaign is one night, however long it took."""
FEWEST_TRIALS = 3
"""With fewer on a side of a comparison, one stray trial can't be told from the rest."""


def is_usable(status: str | None, verdict: str | None) -> bool:
    """Returns whether a trial's figures join means and analyses. An import may not know how it ended."""
    return status in ("succeeded", None) and verdict in ("trusted", None)


def node_set(nodes: str | None) -> str | None:
    """Returns a trial's nodes sorted by name: they are the same machines whichever had the first rank."""
    return nodes and ",".join(sorted(nodes.split(",")))


# Fewer trials than this share of the campaign are spikes, not a group.
_SMALLEST_GROUP_SHARE = 0.15


def is_unstable(times_s: Iterable[float], threshold_pct: float = 20.0) -> bool:
    """Whether the times, oldest first, drift or split into groups. A lone spike is neither."""
    logs = [math.log(time_s) for time_s in times_s if 0 < time_s < math.inf]
    if len(logs) < 3:
        return False
    threshold = math.log1p(threshold_pct / 100)
    return _splits(sorted(logs), threshold) or _drift(_without_spikes(logs)) > threshold


def _splits(ordered: list[float], threshold: float) -> bool:
    """Whether the sorted logarithms form two groups, with a gap, whose medians are past the threshold."""
    smallest_group = max(2, math.ceil(_SMALLEST_GROUP_SHARE * len(ordered)))
    for cut in range(smallest_group, len(ordered) - smallest_group + 1):
        # Without empty space between them, the two sides are one wide group.
        separate = ordered[cut] - ordered[cut - 1] > threshold / 2
        if separate and median(ordered[cut:]) - median(ordered[:cut]) > threshold:
            return True
    return False


def _without_spikes(logs: list[float]) -> list[float]:
    """Returns the values without an extreme that is much further out than the others are spread."""
    ordered = sorted(logs)
    low, high = ordered[0], ordered[-1]
    if high - ordered[-2] > 2 * (ordered[-2] - low):
        return [value for value in logs if value < high]
    if ordered[1] - low > 2 * (high - ordered[1]):
        return [value for value in logs if value > low]
    return logs


def _drift(logs: list[float]) -> float:
    """Returns how far the times move from first to last, by the median slope between the two halves."""
    if len(logs) < 3:
        return 0.0
    lag = len(logs) // 2
    slope = median(later - earlier for earlier, later in zip(logs, logs[lag:], strict=False)) / lag
    ordered = sorted(logs)
    spikes = len(logs) // 10
    # A step in the middle would otherwise be extrapolated to twice its size.
    return min(abs(slope) * (len(logs) - 1), ordered[-1 - spikes] - ordered[spikes])
