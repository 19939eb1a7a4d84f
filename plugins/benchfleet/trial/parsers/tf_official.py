"""The log of TensorFlow's official models: windows of steps, between Keras's progress bars."""

from __future__ import annotations

import re
from dataclasses import replace

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser
from benchfleet.trial.parsers.keras import Keras

_OFFICIAL_UNIT = "examples/s"
_WINDOW = re.compile(
    r"TimeHistory: \S+ seconds, (?P<rate>\S+) examples/second"
    r"(?: between steps (?P<start>\d+) and (?P<end>\d+))?"
    r"|'global step': *(?P<older_end>\d+).*'examples_per_second': *(?P<older_rate>[^,}]+)"
)
_RUN_STATS = re.compile(r"'(loss|accuracy_top_1)': ([^,}]+)")


class TfOfficial(Parser):
    def __init__(self) -> None:
        self._bars = Keras()
        self._warm = False
        self._windows, self._rate_sum = 0, 0.0
        self._step = self._validated_epochs = 0

    def parse(self, line: str) -> list[Event]:
        if window := _WINDOW.search(line):
            return self._window(window)
        events = [self._without_speed(event) for event in self._bars.parse(line)]
        if "Run stats:" in line:
            # The log's own avg_exp_per_second includes warm-up. Publications give this mean.
            mean = self._rate_sum / self._windows if self._windows else None
            events.append(Event(phase="teardown", throughput=mean, final=mean is not None))
        if "'step_timestamp_log'" in line:
            stats = {name: float(value) for name, value in _RUN_STATS.findall(line)}
            events.append(Event(loss=stats.get("loss"), accuracy=stats.get("accuracy_top_1"), held_out=True))
        return events

    def _without_speed(self, event: Event) -> Event:
        if event.phase in ("warmup", "train"):
            event = replace(event, phase="train" if self._warm else "warmup")
        return replace(event, throughput=None, throughput_unit=None, caveat=None)

    def _window(self, window: re.Match[str]) -> list[Event]:
        rate = float(window["rate"] or window["older_rate"])
        step, last_step = int(window["end"] or window["older_end"] or self._step + 1), self._step
        if step == last_step:  # From another rank.
            return []
        self._step, spans_validation = step, self._spans_validation(window)
        if step < last_step:
            self._windows, self._rate_sum = 0, 0.0
            return [Event(phase="train", restart=f"Step {step} came after step {last_step}.")]
        if not self._warm:  # The first window builds the graph.
            self._warm = True
            return [Event(phase="train", caveat="The job's only window of steps includes its start-up.")]
        if spans_validation:
            return [Event(caveat="The job's windows of steps include validation.")]
        self._windows += 1
        self._rate_sum += rate
        return [Event(throughput=rate, throughput_unit=_OFFICIAL_UNIT)]

    def _spans_validation(self, window: re.Match[str]) -> bool:
        """TimeHistory's clock starts at a window's first step, and the older one at the window before."""
        has_validated = self._bars.validated_epochs > self._validated_epochs
        self._validated_epochs, steps = self._bars.validated_epochs, self._bars.epoch_steps
        return has_validated and not (window["start"] and steps and int(window["start"]) % steps == 0)
