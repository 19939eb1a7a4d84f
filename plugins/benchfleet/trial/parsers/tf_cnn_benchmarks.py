"""The output of TensorFlow's tf_cnn_benchmarks. Every rank prints it, with the batch and the total of all."""

from __future__ import annotations

import re

from benchfleet.schema.event import Event, PhaseName
from benchfleet.trial.parsers.base import Parser

_CNN_UNIT = "images/s"
_SETTING = re.compile(r"(TensorFlow|Mode|Batch size): +(\S+)")
# Ranks that print at the same moment can share a line, so these two are found anywhere in one.
_TOTAL = re.compile(r"total images/sec: (\d+\.\d\d|\S+)")
_STEP = re.compile(r"(\d+)\s+images/sec: (\S+) \+/- \S+ \(jitter = \S+\)\s+(-?\d+\.\d{1,3}|nan|-?inf)")
_LAMBDA_TIME = re.compile(r" (\d{10})$")


class TfCnnBenchmarks(Parser):
    def __init__(self) -> None:
        self.global_batch_size: int | None = None
        self._training = True
        self._phase: PhaseName = "setup"
        self._step = 0

    def parse(self, line: str) -> list[Event]:
        line = line.strip()
        if "images/sec" in line:
            time = _LAMBDA_TIME.search(line)
            events = [event for step in _STEP.finditer(line) for event in self._step_events(step, time)]
            if (total := _TOTAL.search(line)) and self._phase != "teardown":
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
            else:
                self.global_batch_size = int(setting[2])
        return []

    def _step_events(self, match: re.Match[str], time: re.Match[str] | None) -> list[Event]:
        if (steps := int(match[1]) - self._step) <= 0:  # Another rank has reported them.
            return []
        self._step += steps
        event = Event(
            step=self._step,
            samples=steps * self.global_batch_size if self.global_batch_size else None,
            throughput=float(match[2]),
            throughput_unit=_CNN_UNIT,
            loss=float(match[3]) if self._training else None,  # Inference prints a loss of 0.
            time=float(time[1]) if time else None,
        )
        return [event]
