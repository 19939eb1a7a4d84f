"""The metrics that a job names itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import mean

from benchfleet.schema.event import Event
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.metrics import LARGEST_OWN_VALUE, MOST_OWN_METRICS, own_metric

# More than are kept, so that a declared metric is not lost behind others that were printed first.
_MOST_NAMES_FOLLOWED = 100 * MOST_OWN_METRICS
_NOT_A_NUMBER = f"Its last value was not a number within ±{LARGEST_OWN_VALUE:g}."
NOT_REPORTED = "The job didn't report it."


class OwnMetrics:
    """The last value counts. Where a launcher labels its ranks, it is the mean of each rank's last."""

    def __init__(self) -> None:
        self._last_by_rank: dict[str, dict[str | None, float]] = {}

    def add(self, event: Event) -> None:
        for name, value in (event.metrics or {}).items():
            if name in self._last_by_rank or len(self._last_by_rank) < _MOST_NAMES_FOLLOWED:
                ranks = self._last_by_rank.setdefault(name, {})
                if event.rank is None or None in ranks:  # A line with no label could be any rank's.
                    ranks.clear()
                ranks[event.rank] = value

    def fill(self, trial: Measurement) -> list[str]:
        """Returns the names that are past the limit. Declared ones never are."""
        for name in trial.metrics:
            trial.unmeasured[own_metric(name).name] = NOT_REPORTED
        dropped = []
        for name in sorted(self._last_by_rank, key=lambda name: name not in trial.declared_metrics):
            values = self._last_by_rank[name].values()
            if name not in trial.metrics and len(trial.metrics) >= MOST_OWN_METRICS:
                dropped.append(name)
            elif all(abs(value) <= LARGEST_OWN_VALUE for value in values):
                trial.metrics[name] = float(mean(values))
            else:
                trial.metrics[name] = None
                trial.unmeasured[own_metric(name).name] = _NOT_A_NUMBER
        return dropped


def combine_own_metrics(trial: Measurement, by_node: Sequence[Measurement]) -> None:
    """Each node that printed a metric counts as one rank."""
    nodes = OwnMetrics()
    for rank, node in enumerate(by_node):
        printed = {
            name: math.nan if value is None else value
            for name, value in node.metrics.items()
            if value is not None or node.unmeasured.get(own_metric(name).name) == _NOT_A_NUMBER
        }
        nodes.add(Event(metrics=printed, rank=str(rank)))
    nodes.fill(trial)
