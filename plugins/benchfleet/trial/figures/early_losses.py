"""A trial's record of learning: from the probe's first steps, or else from the losses that it reported."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchfleet.schema.learning import EARLY_STEPS, LearningRecord
from benchfleet.trial.probe.folder import Rank


class ReportedLosses:
    """The first training losses that a job reports. Those of one step, from several ranks, are averaged."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[float]] = defaultdict(list)
        self._unnumbered: dict[str | None, list[float]] = defaultdict(list)
        self._first_epoch: int | None = None

    def add(self, loss: float, step: int | None, epoch: int | None, rank: str | None) -> None:
        """Takes in a loss, unless it is a late one."""
        if not self._by_step:
            self._first_epoch = epoch
        if step is None:
            if len(self._unnumbered[rank]) < EARLY_STEPS:
                self._unnumbered[rank].append(loss)
        elif step in self._by_step:
            if epoch == self._first_epoch:  # A count of steps may start again with each epoch.
                self._by_step[step].append(loss)
        elif len(self._by_step) < EARLY_STEPS:
            self._by_step[step].append(loss)

    def record(self) -> LearningRecord | None:
        """Returns the record of these losses, or None if there were none."""
        if steps := sorted(self._by_step):
            return LearningRecord(source="report", steps=steps, losses=_means(map(self._by_step.get, steps)))
        losses = _means(zip(*self._unnumbered.values()))
        return LearningRecord(source="report", losses=losses) if losses else None


def probed_record(ranks: Sequence[Rank]) -> LearningRecord | None:
    """Returns the record of the probe's first steps, or None if it saw no loss."""
    by_step: dict[int, list[float]] = defaultdict(list)
    for rank in ranks:
        for step in rank.timed[:EARLY_STEPS] if rank.unknown.keys().isdisjoint(("loss", "steps")) else ():
            if step.loss is not None:
                by_step[step.number].append(step.loss)
    if not (steps := sorted(by_step)) or len({rank.rank for rank in ranks}) < len(ranks):
        return None
    model = None if "learning" in ranks[0].unknown else ranks[0].learning
    return LearningRecord(source="probe", steps=steps, losses=_means(map(by_step.get, steps)), model=model)


def _means(groups: Iterable[Sequence[float] | None]) -> list[float | None]:
    # Sorting makes the sum the same in whatever order the ranks printed.
    means = (sum(sorted(group)) / len(group) for group in groups if group)
    return [mean if math.isfinite(mean) else None for mean in means]
