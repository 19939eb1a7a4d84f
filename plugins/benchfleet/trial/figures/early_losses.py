"""A trial's record of learning: its first losses, probed or else reported, and a curve of later ones."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from benchfleet.schema.learning import EARLY_STEPS, LearningRecord
from benchfleet.schema.measurement import Measurement
from benchfleet.trial.probe.folder import Rank
from benchfleet.trial.probe.inside.steps import Step

# Rounding grows with the steps, so of a job that reports seldom, only so many losses make the metric.
_FEWEST_LOSSES = 3
_FEWEST_IN_A_STRETCH = 3  # The median of fewer could be that of one spike.


class ReportedLosses:
    """The first training losses that a job reports. Those of one step, from several ranks, are averaged."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[float]] = defaultdict(list)
        self._unnumbered: dict[str | None, list[float]] = defaultdict(list)
        self._first_epoch: int | None = None
        self.count = 0
        """How many losses it reported in all."""

    def add(self, loss: float, step: int | None, epoch: int | None, rank: str | None) -> None:
        """Takes in a loss, unless it is a late one."""
        self.count += 1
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
        for step in _steps_of(rank)[:EARLY_STEPS]:
            if step.loss is not None:
                by_step[step.number].append(step.loss)
    if not (steps := sorted(by_step)) or len({rank.rank for rank in ranks}) < len(ranks):
        return None
    model = None if "learning" in ranks[0].unknown else ranks[0].learning
    return LearningRecord(source="probe", steps=steps, losses=_means(map(by_step.get, steps)), model=model)


def loss_curve(ranks: Sequence[Rank]) -> dict[int, float]:
    """Returns the first rank's median finite loss in stretches that double, by each one's first step."""
    stretches: dict[int, list[float]] = defaultdict(list)
    for step in _steps_of(ranks[0]) if ranks else ():
        if step.loss is not None and math.isfinite(step.loss):
            stretches[1 if step.number < 8 else 2 ** (step.number.bit_length() - 1)].append(step.loss)
    return {first: median(one) for first, one in stretches.items() if len(one) >= _FEWEST_IN_A_STRETCH}


def set_learning(trial: Measurement, reported_count: int) -> None:
    """Sets the metric `learning` from the trial's record, and `learning_steps`, which says what it is of."""
    record = trial.learning_record
    if record is None or (record.steps is None and len(record.losses) == 1):
        trial.set_metric("learning", None, "It needs the probe, or a job that reports its early losses.")
        return
    if steps := record.steps:
        steps = steps[: max(sum(step < steps[0] + EARLY_STEPS for step in steps), _FEWEST_LOSSES)]
        is_range = steps[-1] - steps[0] == len(steps) - 1 > 0
        numbers = f"{steps[0]}-{steps[-1]}" if is_range else ", ".join(map(str, steps))
        which = f"in {'probed' if record.source == 'probe' else 'reported'} steps {numbers}"
    else:
        # Without numbers, only the count shows that a job now reports at other steps.
        which = f"in the first {len(record.losses)} of {reported_count} reports"
    losses = record.losses[: len(steps)] if steps else record.losses
    [mean] = _means([[math.nan if loss is None else loss for loss in losses]])
    trial.set_metric("learning", mean, "An early loss was not a finite number.")
    trial.learning_steps = None if mean is None else which


def _steps_of(rank: Rank) -> Sequence[Step]:
    """Returns a rank's steps, or none if the probe gave up on them or on their losses."""
    return rank.timed if rank.unknown.keys().isdisjoint(("loss", "steps")) else ()


def _means(groups: Iterable[Sequence[float] | None]) -> list[float | None]:
    # Sorting makes the sum the same in whatever order the ranks printed.
    means = (sum(sorted(group)) / len(group) for group in groups if group)
    return [mean if math.isfinite(mean) else None for mean in means]
