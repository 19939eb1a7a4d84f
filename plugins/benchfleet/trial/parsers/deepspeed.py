"""What DeepSpeed's engines log every `steps_per_print` steps. The rates are of all ranks together."""

from __future__ import annotations

import math
import re

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Line, Parser, StepWindows, without_colours

PIPELINE = r"steps: (\d+) loss: (\S+) .{0,200}?iter time \(s\): ([\d.]+) samples/sec: ([\d.]+)"
# The mean of the steps after the first two. `CurrSamplesPerSec` is of the one step that is logged.
TIMER = r", (?:RunningAvg)?SamplesPerSec=([\d.e+]+)"
_PIPELINE, _TIMER = re.compile(PIPELINE), re.compile(TIMER)
_STEPS = re.compile(r"micro_step=(\d+)/global_step=(\d+)")
_LEAST_PRECISE_S = 0.025
_ROUNDING = 0.0005
# The last step of an epoch may have fewer micro-batches, which is no ramp.
_LEAST_RAMP = 1.2
_RAMPED = "The batch grew, and DeepSpeed's timer goes on counting the batch that its engine was made with."
_SILENT = (
    'DeepSpeed logged no rate. Its config needs `steps_per_print` and, from 0.17.6, `"log_level": "info"`. '
    "`probe: true` needs neither."
)


class DeepSpeed(Parser):
    """Reads the pipeline engine's windows of steps, or else the running mean of the throughput timer."""

    marker = "ec"  # Of `samples/sec` and `SamplesPerSec`.

    def __init__(self) -> None:
        self._windows = StepWindows()
        self._mean: float | None = None
        self._is_pipeline = False
        self._micro_step = self._step = 0
        self._first_micro_batches = self._micro_batches = 0.0
        """Micro-batches in a step: up to the timer's first line, and between its last two."""

    def wording(self, line: Line) -> str:
        """Returns the line with its labels, since `steps: ` looks like a host's."""
        return without_colours(line.as_printed)

    def parse(self, line: str) -> list[Event]:
        if pipeline := _PIPELINE.search(line):
            self._is_pipeline = True
            loss, step_s, rate = map(float, pipeline.groups()[1:])
            event = Event(
                step=int(pipeline[1]),
                loss=loss,
                throughput=rate,
                throughput_unit="samples/s",
                step_time_s=step_s if step_s >= _LEAST_PRECISE_S else None,
            )
            return self._windows.add(event, batch=rate * step_s, batch_error=_ROUNDING * (rate + step_s))
        if (timer := _TIMER.search(line)) and 0 < float(timer[1]) < math.inf:
            self._mean = float(timer[1])
            if steps := _STEPS.search(line):
                self._follow_steps(int(steps[1]), int(steps[2]))
        return []

    def _follow_steps(self, micro_step: int, step: int) -> None:
        if micro_step > self._micro_step and step > self._step:
            self._micro_batches = (micro_step - self._micro_step) / (step - self._step)
            self._first_micro_batches = self._first_micro_batches or self._micro_batches
        self._micro_step, self._step = micro_step, step

    def finish(self) -> list[Event]:
        # A pipeline starts that timer again at each micro-batch, so there it sees only a part of the step.
        if self._is_pipeline:
            return self._windows.finish()
        if not self._mean:
            return [Event(caveat=_SILENT)]
        if self._micro_batches > _LEAST_RAMP * self._first_micro_batches:
            return [Event(caveat=_RAMPED)]
        return [Event(throughput=self._mean, throughput_unit="samples/s", final=True)]
