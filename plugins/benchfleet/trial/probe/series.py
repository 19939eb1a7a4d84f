"""A probed job's steps in order, for drawing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from benchfleet.trial.probe.inside.steady import main_stage, steady_state, with_shared_pauses
from benchfleet.trial.probe.ranks import parse_ranks


class StepPoint(NamedTuple):
    number: int
    """Of the last step that it covers."""
    steps: int
    time_s: float
    loss: float | None
    memory_bytes: float | None
    gpu_allocated_bytes: float | None
    left_out: str | None
    """Why rates leave it out. None for a steady step."""


def step_series(lines: Iterable[str]) -> list[StepPoint]:
    """Returns the first rank's steps, from the lines of `probe.jsonl`."""
    if not (ranks := parse_ranks(lines)) or not ranks[0].timed:
        return []
    timed = with_shared_pauses([rank.timed for rank in ranks])[0]
    steady, main = steady_state(timed), {step.number for step in main_stage(timed)}
    window = {step.number for step in steady.window}
    # Only a pipeline's last stage has a loss.
    with_loss = next((rank for rank in ranks if any(step.loss is not None for step in rank.timed)), ranks[0])
    losses = {step.number: step.loss for step in with_loss.timed}

    def why_left_out(number: int, pause: str | None) -> str | None:
        if number in window:
            return pause if pause in steady.left_out else None
        if number not in main:
            return "another model"
        return "another batch size" if window and number > steady.window[-1].number else "warm-up"

    return [
        StepPoint(
            step.number,
            int(step.steps),
            step.time_s,
            losses.get(step.number),
            step.memory_bytes,
            step.gpu_allocated_bytes,
            why_left_out(step.number, step.pause),
        )
        for step in timed
    ]
