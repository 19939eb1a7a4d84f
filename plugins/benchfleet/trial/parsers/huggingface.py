"""Hugging Face's `Trainer`: its progress bar, which counts updates of the weights, and its dictionaries."""

from __future__ import annotations

import math
import re

from benchfleet.schema.event import Event
from benchfleet.schema.metrics import is_own_name
from benchfleet.trial.figures.reported_rates import RateSeries
from benchfleet.trial.parsers.base import NUMBER, Line
from benchfleet.trial.parsers.tqdm_bars import BarKind, BarParser, read_drawing

# From version 5, numbers are quoted and have four digits.
_LOGGED = re.compile(rf"[{{ ]'([\w./-]{{1,64}})': '?({NUMBER})'?(?=[,}}])")
_SCORE = re.compile(r"eval_(?!.*(runtime|_per_second|_time)$)")
_WHOLE_RUN = "Trainer's train_samples_per_second includes warm-up, evaluation and checkpoints."
# Trainer rounds its rates to three decimals, and its seconds to four digits.
_LEAST_PRECISE_RATE = 0.05
_LEAST_SHARE_OF_RUNTIME = 0.1


class HuggingFace(BarParser):
    """Times steps by the training bar, and turns them into samples by Trainer's closing summary."""

    def __init__(self) -> None:
        super().__init__()
        self._training: BarKind | None = None
        self._at_last_log: tuple[BarKind, int] | None = None
        self._is_nested = False
        self._steps_per_s = RateSeries()
        self._tokens_at: tuple[float, float] | None = None
        self._summary: dict[str, float] | None = None

    def wording(self, line: Line) -> str:
        # Evaluation's bar is drawn below training's, and then the cursor goes back up.
        self._is_nested = line.as_printed.endswith("\x1b[A")
        return super().wording(line)

    def parse(self, line: str) -> list[Event]:
        if (drawing := read_drawing(line)) and not (drawing.label or self._is_nested):
            kind = self.follow(drawing)
            if drawing.rate is None and kind is not self._training:  # An earlier bar had the same length.
                kind.windows.clear()
        elif drawing:
            self.pause()
        logs = {key: float(value) for key, value in _LOGGED.findall(line)} if "{'" in line else {}
        events = self._logged(logs) if logs else []
        return [*self._windows(), *events]

    def _logged(self, logs: dict[str, float]) -> list[Event]:
        epoch = math.ceil(logs["epoch"]) if 0 <= logs.get("epoch", -1) < 1e9 else None
        if "train_runtime" in logs and "train_samples_per_second" in logs:
            return self._summed_up(logs)
        if "loss" in logs and logs.keys() & {"learning_rate", "epoch"}:
            if self.kinds and not (self._training or self._summary):
                self._note_log(list(self.kinds.values())[-1])
            # Trainer leaves out each loss that isn't finite, so it logs 0 once they all are.
            has_diverged = logs["loss"] == 0 and not math.isfinite(logs.get("grad_norm", 0))
            loss = math.nan if has_diverged else logs["loss"]
            return [Event(epoch=epoch, loss=loss, tokens_per_s=self._tokens_per_s(logs))]
        if not any(key.startswith("eval_") and key.endswith("runtime") for key in logs):
            return []
        self.pause()
        self._tokens_at = None
        scores = {key: value for key, value in logs.items() if _SCORE.match(key) and is_own_name(key)}
        accuracy = scores.pop("eval_accuracy", None)
        return [Event(epoch=epoch, accuracy=accuracy, held_out=True, metrics=scores, resumes=True)]

    def _note_log(self, latest: BarKind) -> None:
        """Finds training's bar, which has no name: it is the one that moves between two logged losses."""
        earlier, self._at_last_log = self._at_last_log, (latest, latest.bar.last.done or 0)
        if earlier and earlier[0] is latest and earlier[1] < self._at_last_log[1]:
            self._training = latest

    def _windows(self) -> list[Event]:
        events = []
        while (kind := self._training) and kind.windows:
            rate, resumes = kind.take_window()
            self._steps_per_s.add(rate)
            event = Event(throughput=rate, throughput_unit="steps/s", step_time_s=1 / rate, resumes=resumes)
            events.append(event)
        return events

    def _tokens_per_s(self, logs: dict[str, float]) -> float | None:
        """Returns the rate between two logs. Trainer's train_tokens_per_second counts from the start."""
        if not logs.keys() >= {"num_input_tokens_seen", "train_runtime"}:
            return None
        now = tokens, at_s = logs["num_input_tokens_seen"], logs["train_runtime"]
        earlier_tokens, earlier_s = self._tokens_at = self._tokens_at or now
        if at_s - earlier_s <= _LEAST_SHARE_OF_RUNTIME * at_s:
            return None
        self._tokens_at = now
        return (tokens - earlier_tokens) / (at_s - earlier_s)

    def _summed_up(self, logs: dict[str, float]) -> list[Event]:
        if self._summary:  # Each node prints it, if there is no bar.
            is_copy = math.isclose(logs["train_runtime"], self._summary["train_runtime"], rel_tol=0.02)
            return [] if is_copy and not self.kinds else [Event(restart="Trainer trained twice.")]
        self._summary, runtime_s = logs, logs["train_runtime"]
        samples_per_s, steps_per_s = logs["train_samples_per_second"], logs.get("train_steps_per_second", 0)
        is_precise = steps_per_s >= _LEAST_PRECISE_RATE
        for kind in self.kinds.values():
            rate = (kind.bar.last.total or 0) / runtime_s if runtime_s else 0
            if rate and abs(rate - steps_per_s) <= 0.0005 + 0.001 * rate:
                self._training, steps_per_s, is_precise = self._training or kind, rate, True
                break
        events, self._training = self._windows(), None
        if not self._steps_per_s.count:
            return [Event(throughput=samples_per_s, throughput_unit="samples/s", caveat=_WHOLE_RUN)]
        if is_precise and samples_per_s >= _LEAST_PRECISE_RATE:
            rate = self._steps_per_s.median * samples_per_s / steps_per_s
            events.append(Event(throughput=rate, throughput_unit="samples/s", final=True))
        return events
