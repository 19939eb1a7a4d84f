"""The steps in the probe's first logs, which users have stored, as today's steps."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from benchfleet.trial.probe.inside import steps as today
from benchfleet.trial.probe.inside.steps import CHECKPOINT, EPOCH_START, EVALUATION, Extent, Size

_CHECKPOINT_RATIO, _MOST_CHECKPOINTS = 5, 0.05


class Step(NamedTuple):
    number: int
    ended_s: float
    time_s: float
    wait_s: float = 0
    model: Size = Size()
    loader: Size = Size()
    evaluated: bool = False
    began_epoch: bool = False
    lag_s: float = 0


class Count(NamedTuple):
    flops_by_precision: dict[str, float]
    model: Size


def upgraded(steps: Sequence[Step], count: Count | None) -> tuple[list[today.Step], list[today.FlopCount]]:
    """Returns the steps and counts of one process.

    Those logs name no checkpoint, so rare long steps are taken for them. They have no shapes and only one
    count, so a batch's size stands for its kind, and the count is scaled to each.
    """
    limit_s = _CHECKPOINT_RATIO * median(step.time_s for step in steps)
    long = {step.number for step in steps[2:] if not _pause(step) and step.time_s - step.wait_s > limit_s}
    checkpoints = long if len(long) <= max(_MOST_CHECKPOINTS * len(steps), 1) else set()
    kinds = {size: kind for kind, size in enumerate(dict.fromkeys(_elements(step.model) for step in steps))}
    timed = [
        today.Step(
            step.number,
            step.ended_s,
            step.time_s,
            pause=CHECKPOINT if step.number in checkpoints else _pause(step),
            kinds={kinds[_elements(step.model)]: 1},
            model=step.model,
            loader=step.loader,
            wait_s=step.wait_s,
            lag_s=step.lag_s,
        )
        for step in steps
    ]
    counts = []
    for size, kind in kinds.items() if count else ():
        assert count
        scale = size / _elements(count.model) if size and _elements(count.model) else 1
        flops = {precision: scale * flops for precision, flops in count.flops_by_precision.items()}
        counts.append(today.FlopCount(kind, flops, Extent()))
    return timed, counts


def _pause(step: Step) -> str | None:
    return EVALUATION if step.evaluated else EPOCH_START if step.began_epoch else None


def _elements(size: Size) -> float:
    return size.positions or size.samples
