"""Keras's progress bars, and its CSV log of epochs.

An epoch's last bar spreads validation and callbacks over the training steps. The drawings before it don't.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser, Unreadable, clock_seconds

_START = re.compile(r"(?:(\d+)/(\d+|Unknown) +(\[[=>.]*\] +|━+ +)?(?:- )?|- )(ETA: )?(\d+s\b|\d+(?::\d\d)+)")
_STEP_TIME = re.compile(r" (\d+)(s|ms|us)/(step|sample)")
_METRIC = re.compile(r"- (\w+): +(-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))")
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}
# Keras rounds its times to whole units. From this figure up, that costs at most 2%.
_LEAST_PRECISE_FIGURE = 25
_EPOCH = re.compile(r"Epoch (\d+)/(\d+)$")
_ACCURACY = re.compile(r"(?!.*top_?(?!1_)[\dk])(\w+_)?acc(uracy)?")
_MOST_HALVINGS = 6
_VALIDATION = "Keras's time for an epoch includes its validation. With verbose=1 it shows training alone."
_ONLY_EPOCH = "Keras's time for its only epoch includes start-up, and any validation."
_ROUNDED = "Keras's times are too coarse, or include work besides training."
_UNKNOWN_UNIT = "Keras's bar doesn't show whether it counts samples or steps."
_FIT_OR_EVALUATE = "Keras prints the same for evaluate() as for one epoch without validation."


@dataclass(frozen=True)
class _Bar:
    """One drawing of a progress bar of Keras 2 or 3."""

    done: int | None
    """None in the earliest form of `verbose=2`."""
    total: int | None
    seconds: int
    """The time that the bar took if it is finished, and otherwise the time that is left."""
    is_finished: bool
    is_keras_2: bool
    step_figure: int
    """The time of a step as printed, or 0."""
    step_unit_s: float
    says_samples: bool
    metrics: dict[str, float]

    @property
    def is_full(self) -> bool:
        return self.done == self.total

    @property
    def is_validated(self) -> bool:
        return any(name.startswith("val_") for name in self.metrics)

    @property
    def step_rate(self) -> float | None:
        is_precise = self.step_figure >= _LEAST_PRECISE_FIGURE
        return 1 / (self.step_figure * self.step_unit_s) if is_precise else None

    @property
    def whole_rate(self) -> float | None:
        """A finished bar's steps a second, from the more precise of its two times."""
        if self.total and self.seconds >= max(self.step_figure, _LEAST_PRECISE_FIGURE):
            return self.total / self.seconds
        return self.step_rate

    @property
    def forecast_rate(self) -> float | None:
        """The steps a second so far, from the time that is left. It needs a quarter of the epoch."""
        if not self.done or not self.total or self.done < self.total / 4:
            return None
        is_precise = self.seconds >= _LEAST_PRECISE_FIGURE
        return (self.total - self.done) / (self.seconds + 0.5) if is_precise else None  # Keras rounds down.

    def allows(self, rate: float) -> bool:
        """Whether the rate could have been rounded to this bar's time for a step."""
        error_s = abs(1 / rate - self.step_figure * self.step_unit_s)
        return not self.step_figure or error_s <= self.step_unit_s / 2 + 0.02 / rate


def _read_bar(text: str) -> _Bar | None:
    if not (start := _START.match(text)):
        return None
    done, total = (int(count) if count and count.isdigit() else None for count in start.group(1, 2))
    drawing, step_time = start[3] or "", _STEP_TIME.search(text)
    seconds = clock_seconds(start[5].strip("s"))
    metrics = {name: float(value) for name, value in _METRIC.findall(text) if name != "ETA"}
    # After its last step, and before validation, Keras 3 draws a full bar that has 0s left.
    may_go_on = "━" in drawing and seconds == 0 and not any(name.startswith("val_") for name in metrics)
    return _Bar(
        done=done,
        total=total,
        seconds=seconds,
        is_finished=done == total and not start[4] and not may_go_on,
        is_keras_2=drawing.startswith("["),
        step_figure=int(step_time[1]) if step_time else 0,
        step_unit_s=_SECONDS[step_time[2]] if step_time else 1,
        says_samples=step_time is not None and step_time[3] == "sample",
        metrics=metrics,
    )


@dataclass
class _Drawings:
    """What one bar showed before it finished."""

    first: _Bar
    last: _Bar
    forecast_rate: float | None = None
    was_interrupted: bool = False
    """Another bar ran within its time, such as a callback's predict()."""


class Keras(Parser):
    """Reads each epoch's speed and scores. The first of several epochs is warm-up."""

    def __init__(self) -> None:
        self.validated_epochs = 0
        self.epoch_steps: int | None = None
        self._epoch: int | None = None
        self._last_epoch: int | None = None
        self._in_epoch = self._warming_up = self._has_trained = False
        self._drawings: _Drawings | None = None
        self._sample_count: int | None = None
        self._is_standalone = self._ran_out = False
        self._columns: list[str] = []

    def parse(self, line: str) -> list[Event]:
        line = line.strip()
        self._ran_out |= "ran out of data" in line  # The last bar is then drawn full all the same.
        if bar := _read_bar(line):
            return self._drawn(bar)
        if epoch := _EPOCH.match(line):
            return self._epoch_starts(int(epoch[1]), int(epoch[2]))
        if re.match(r"Epoch \d+: early stopping", line):
            return [Event(phase="teardown")]
        if samples := re.match(r"Train on (\d+) samples", line):
            self._sample_count = int(samples[1])
        elif re.match(r"Using \w+ backend\.", line):
            self._is_standalone = True
        elif line.startswith("epoch,"):
            self._columns = line.split(",")
        elif self._columns and re.match(r"\d+,", line):
            return [self._csv_row(line.split(","))]
        return []

    def _epoch_starts(self, epoch: int, last_epoch: int) -> list[Event]:
        is_repeated = (epoch, last_epoch) == (self._epoch, self._last_epoch)
        if is_repeated and self._in_epoch and self._drawings is None:  # From another rank.
            return []
        starts_fit = (epoch - 1, last_epoch) != (self._epoch, self._last_epoch)
        self._warming_up = starts_fit and epoch != last_epoch
        self._epoch, self._last_epoch, self._in_epoch, self._drawings = epoch, last_epoch, True, None
        restart = f"Epoch {epoch} started twice." if is_repeated and last_epoch > 1 else None
        return [Event(phase="warmup" if self._warming_up else "train", epoch=epoch, restart=restart)]

    def _drawn(self, bar: _Bar) -> list[Event]:
        drawings = self._drawings
        if drawings and (drawings.last.total not in (None, bar.total) or _goes_back(drawings.last, bar)):
            if _took_no_time(drawings.last):
                self._finished(drawings.last)  # Its scores were given when it was drawn.
            elif self._in_epoch and drawings.last.total != bar.total:
                drawings.was_interrupted = True
                return []
            drawings = self._drawings = None
        if bar.is_finished:
            return self._finished(bar)
        if bar.metrics:
            drawings = self._drawings = drawings or _Drawings(bar, bar)
            drawings.last, drawings.forecast_rate = bar, bar.forecast_rate or drawings.forecast_rate
            if _took_no_time(bar):  # It may be the job's last line.
                return [replace(self._scores(bar), caveat=_ROUNDED)]
        return []

    def _finished(self, bar: _Bar) -> list[Event]:
        if not bar.metrics:  # From predict().
            return []
        drawings, self._drawings, scores = self._drawings, None, self._scores(bar)
        if not self._in_epoch and not bar.is_validated:
            if self._is_evaluation(bar):  # It shows that a fit that stopped early is over.
                return [replace(scores, phase="teardown" if self._epoch else None)]
            self.epoch_steps = bar.total
            return [replace(scores, caveat=None if self._has_trained else _FIT_OR_EVALUATE)]
        events = [scores] if self._warming_up else [self._with_speed(scores, bar, drawings)]
        if self._in_epoch and self._epoch == self._last_epoch:
            events.append(Event(phase="teardown"))
        self.validated_epochs += bar.is_validated
        self.epoch_steps, self._in_epoch, self._warming_up, self._has_trained = bar.total, False, False, True
        return events

    def _scores(self, bar: _Bar) -> Event:
        if self._in_epoch or bar.is_validated:
            return _epoch_scores(self._epoch, bar.metrics)
        if self._is_evaluation(bar):
            return Event(accuracy=_accuracy(bar.metrics))
        return Event() if self._has_trained else _epoch_scores(None, bar.metrics)

    def _is_evaluation(self, bar: _Bar) -> bool:
        """Whether a bar outside an epoch is evaluate(), on data that doesn't look like the training data."""
        steps, total = self.epoch_steps or 0, bar.total or 0
        if not self._has_trained:  # A bar that is no shorter than the one before may be the first fit().
            return total < steps
        # The training data takes an epoch's steps, or twice as many for each halving of the batch.
        return all(math.ceil(total / 2**halvings) != steps for halvings in range(_MOST_HALVINGS + 1))

    def _with_speed(self, scores: Event, bar: _Bar, drawings: _Drawings | None) -> Event:
        rate, caveat = self._speed(bar, drawings)
        counts_samples = bar.says_samples or bar.total == self._sample_count
        # A bar's first drawing follows its first batch. Up to version 2.3 that moves it by the batch's size,
        # and later by steps_per_execution. Only those early versions announce their backend.
        if not counts_samples and bar.is_keras_2 and drawings and drawings.first.done != 1:
            if not self._is_standalone:
                return replace(scores, caveat=_UNKNOWN_UNIT)
            counts_samples = True
        unit = "samples/s" if counts_samples else "steps/s"
        return replace(scores, throughput=rate, throughput_unit=unit if rate else None, caveat=caveat)

    def _speed(self, bar: _Bar, drawings: _Drawings | None) -> tuple[float | None, str | None]:
        start_up = None if self._has_trained else _ONLY_EPOCH
        if drawings and (drawings.last.done or 0) > 1 and (rate := drawings.last.step_rate):
            # Keras leaves the first step out of the time for a step, if it has drawn that step.
            return rate, None if drawings.first.done == 1 else start_up
        is_mixed = bar.is_validated or (drawings is not None and drawings.was_interrupted)
        rate = None if self._ran_out else bar.whole_rate
        if rate and not is_mixed and (drawings is None or drawings.last.allows(rate)):
            return rate, start_up
        if drawings and drawings.forecast_rate:
            return drawings.forecast_rate, start_up
        if rate and start_up:
            return rate, start_up
        return None, _VALIDATION if bar.is_validated and drawings is None else _ROUNDED

    def _csv_row(self, cells: list[str]) -> Event:
        if len(cells) != len(self._columns):
            cause = f"the row has {len(cells)} values for {len(self._columns)} columns"
            raise Unreadable(cause, ["accuracy"])
        row = {name: float(cell) for name, cell in zip(self._columns, cells) if cell.strip("NA")}
        return _epoch_scores(int(row["epoch"]), row)


def _goes_back(before: _Bar, bar: _Bar) -> bool:
    return (bar.done or 0) < (before.done or 0)


def _took_no_time(bar: _Bar) -> bool:
    """Whether a full bar that says 0s may be finished, as its steps took under half a second."""
    return bar.is_full and 0 < (bar.total or 0) * bar.step_figure * bar.step_unit_s < 0.6


def _epoch_scores(epoch: int | None, metrics: Mapping[str, float]) -> Event:
    held_out = _accuracy({name[4:]: value for name, value in metrics.items() if name.startswith("val_")})
    accuracy = _accuracy(metrics) if held_out is None else held_out
    return Event(epoch=epoch, loss=metrics.get("loss"), accuracy=accuracy, held_out=held_out is not None)


def _accuracy(metrics: Mapping[str, float]) -> float | None:
    return next((value for name, value in metrics.items() if _ACCURACY.fullmatch(name)), None)
