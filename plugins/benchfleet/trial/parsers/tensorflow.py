"""The logs of TensorFlow's tf_cnn_benchmarks and of its official models."""

from __future__ import annotations

import re
from dataclasses import replace

from benchfleet.schema.event import Event, PhaseName
from benchfleet.trial.parsers.base import ONLY_WINDOW, Parser
from benchfleet.trial.parsers.keras import Keras

_CNN_UNIT = "images/s"
_SETTING = re.compile(r"(TensorFlow|Mode|Batch size|Num batches): +(\S+)")
# Ranks that print at the same moment can share a line, so these two are found anywhere in one.
_TOTAL = re.compile(r"total images/sec: (\d+\.\d\d|\S+)")
_STEP = re.compile(r"(\d+)\s+images/sec: (\S+) \+/- \S+ \(jitter = \S+\)\s+(-?\d+\.\d{1,3}|nan|-?inf)")
_LAMBDA_TIME = re.compile(r" (\d{10})$")
_OFFICIAL_UNIT = "examples/s"
_WINDOW = re.compile(
    r"TimeHistory: \S+ seconds, (?P<rate>\S+) examples/second"
    r"(?: between steps (?P<start>\d+) and (?P<end>\d+))?"
    r"|'global step': *(?P<older_end>\d+).*'examples_per_second': *(?P<older_rate>[^,}]+)"
)
_RUN_STATS = re.compile(r"'(loss|accuracy_top_1)': ([^,}]+)")


class TfCnnBenchmarks(Parser):
    """Reads tf_cnn_benchmarks. Every rank prints the same lines, with the batch and the total of all."""

    def __init__(self) -> None:
        self.global_batch_size: int | None = None
        self._training = True
        self._phase: PhaseName = "setup"
        self._step = self._last_step = 0

    def parse(self, line: str) -> list[Event]:
        line = line.strip()
        if "images/sec" in line:
            time = _LAMBDA_TIME.search(line)
            events = [event for step in _STEP.finditer(line) for event in self._step_events(step, time)]
            if (total := _TOTAL.search(line)) and self._phase != "teardown":
                if 0 < self._step < self._last_step:  # Only every tenth step is printed.
                    events.append(self._advance(self._last_step, time))
                rate, self._phase = float(total[1]), "teardown"
                events.append(Event(phase="teardown", throughput=rate, throughput_unit=_CNN_UNIT, final=True))
            return events
        if line.startswith("Running warm up") and (self._phase == "setup" or self._step):
            restart = f"Warm-up started again after step {self._step}." if self._step else None
            self._phase, self._step = "warmup", 0
            return [Event(phase="warmup", restart=restart)]
        if line.startswith("Done warm up") and self._phase in ("setup", "warmup"):
            self._phase = "train" if self._training else "inference"
            return [Event(phase=self._phase)]
        if setting := _SETTING.match(line):
            if setting[1] == "TensorFlow":
                return [Event(framework_version=setting[2])]
            if setting[1] == "Mode":
                self._training = "train" in line.lower()
            elif setting[1] == "Num batches":
                self._last_step = int(setting[2])
            else:
                self.global_batch_size = int(setting[2])
        return []

    def _step_events(self, match: re.Match[str], time: re.Match[str] | None) -> list[Event]:
        if (step := int(match[1])) <= self._step:  # Another rank has reported it.
            return []
        loss = float(match[3]) if self._training else None  # Inference prints a loss of 0.
        event = self._advance(step, time)
        return [replace(event, throughput=float(match[2]), throughput_unit=_CNN_UNIT, loss=loss)]

    def _advance(self, step: int, time: re.Match[str] | None) -> Event:
        """Returns the event of reaching a step, with the samples of all steps since the last event."""
        samples = (step - self._step) * self.global_batch_size if self.global_batch_size else None
        self._step = step
        return Event(step=step, samples=samples, time=float(time[1]) if time else None)


class TfOfficial(Parser):
    """Reads the official models' windows of steps, and the scores in the Keras bars between them."""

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
            return [Event(phase="train", caveat=ONLY_WINDOW)]
        if spans_validation:
            return [Event(caveat="The job's windows of steps include validation.")]
        self._windows += 1
        self._rate_sum += rate
        return [Event(throughput=rate, throughput_unit=_OFFICIAL_UNIT)]

    def _spans_validation(self, window: re.Match[str]) -> bool:
        """Returns whether validation ran in the window. Only TimeHistory restarts its clock at a step."""
        has_validated = self._bars.validated_epochs > self._validated_epochs
        self._validated_epochs, steps = self._bars.validated_epochs, self._bars.epoch_steps
        return has_validated and not (window["start"] and steps and int(window["start"]) % steps == 0)
