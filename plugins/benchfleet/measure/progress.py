"""What a job's events add up to: phases, epochs, throughput and the time to its target."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from benchfleet.model.event import Event, PhaseName

WORK_PHASES = ("train", "inference")
MAX_PHASES = 20_000
_KEPT_THROUGHPUTS = 4096
_BURST_S = 0.02


@dataclass
class Mark:
    """The start of a phase, and the work reported in it."""

    phase: PhaseName
    epoch: int | None
    at_s: float | None
    samples: float | None = None
    timed_samples: float = 0
    timed_until_s: float | None = None


@dataclass(frozen=True)
class Throughput:
    value: float
    method: Literal["reported", "reported_median", "samples_over_time"]
    outlier_ratio: float | None = None


class _Figures:
    """A job's throughputs: the extremes, and an even selection for the median."""

    def __init__(self) -> None:
        self.kept: list[float] = []
        self._count, self._stride = 0, 1
        self._highest = -math.inf

    def add(self, value: float) -> None:
        self._highest = max(self._highest, value)
        if self._count % self._stride == 0:
            self.kept.append(value)
            if len(self.kept) > _KEPT_THROUGHPUTS:
                self.kept, self._stride = self.kept[::2], self._stride * 2
        self._count += 1

    def throughput(self) -> Throughput:
        middle = median(self.kept)
        # Only upwards: a step that compiles or waits for data really can be a hundred times slower.
        ratio = min(self._highest / middle, 1e300) if self._count >= 3 and middle > 0 else None
        return Throughput(middle, "reported" if self._count == 1 else "reported_median", ratio)


class Progress:
    """Times are seconds on any one clock; None where an event has no usable time."""

    def __init__(
        self, target_accuracy: float | None = None, on_edge: Callable[[], None] = lambda: None
    ) -> None:
        self.marks: list[Mark] = []
        self.unphased_samples: float | None = None
        self.by_epoch: dict[int, dict[str, float]] = {}
        self.loss: float | None = None
        self.accuracy: float | None = None
        self.throughput_unit: str | None = None
        self.framework_version: str | None = None
        self.converged = None if target_accuracy is None else False
        self.clock_started_s: float | None = None
        self.target_reached_s: float | None = None
        self.loss_diverged = False
        self._target_accuracy, self._on_edge = target_accuracy, on_edge
        self._epoch: int | None = None
        self._final_throughput: float | None = None
        self._in_work, self._outside_phases = _Figures(), _Figures()
        self._too_many_phases = False
        self._untimed_marks = 0
        self._untimed_span_s: tuple[float, float] | None = None

    def add(self, event: Event, at_s: float | None, timed_by_job: bool = True) -> None:
        if not timed_by_job and at_s is not None and (event.phase or event.samples is not None):
            self._untimed_span_s = ((self._untimed_span_s or (at_s,))[0], at_s)
            self._untimed_marks += 1
        self._epoch = self._epoch if event.epoch is None else event.epoch
        self.throughput_unit = event.throughput_unit or self.throughput_unit
        self.framework_version = event.framework_version or self.framework_version
        starts_phase = self._mark(event, at_s)
        if event.samples is not None:
            self._count(event.samples, None if starts_phase else at_s)
        if event.throughput is not None and math.isfinite(event.throughput):
            self._rate(event.throughput, event.final)
        self._score(event)
        self._watch_target(event, at_s)

    @property
    def why_unplaced(self) -> str | None:
        """Why the phases can't be put on the timeline, if they can't."""
        if self._too_many_phases:
            return f"The job reported more than {MAX_PHASES:,} phases."
        if any(mark.at_s is None for mark in self.marks):
            return "The job's phases have no usable times."
        first_s, last_s = self._untimed_span_s or (0, math.inf)
        if self.marks and self._untimed_marks >= 2 and last_s - first_s < _BURST_S:
            return "The job's lines came all at once, and have no times of their own."
        return None

    @property
    def samples(self) -> float | None:
        counts = [m.samples for m in self.marks if m.phase in WORK_PHASES and m.samples is not None]
        if self._too_many_phases:
            return None
        return sum(counts) if counts else None if self.marks else self.unphased_samples

    def throughput(self, duration_s: float | None) -> Throughput | None:
        """Warm-up and evaluation never count."""
        figures = self._in_work if self._in_work.kept or self._timed_work() else self._outside_phases
        reported = figures.throughput() if figures.kept else None
        if self._final_throughput is not None:
            return replace(
                reported or Throughput(0, "reported"), value=self._final_throughput, method="reported"
            )
        if reported:
            return reported
        if work := self._timed_work():
            return Throughput(sum(n for n, _ in work) / sum(s for _, s in work), "samples_over_time")
        if self.unphased_samples is not None and duration_s and not self.marks:
            return Throughput(self.unphased_samples / duration_s, "samples_over_time")
        return None

    def _timed_work(self) -> list[tuple[float, float]]:
        """Samples and seconds. A phase counts up to its last report, which leaves out the job's exit."""
        return [
            (mark.timed_samples, mark.timed_until_s - mark.at_s)
            for mark in ([] if self.why_unplaced else self.marks)
            if mark.phase in WORK_PHASES
            and mark.at_s is not None
            and mark.timed_until_s is not None
            and mark.timed_until_s > mark.at_s
        ]

    def _mark(self, event: Event, at_s: float | None) -> bool:
        current = (self.marks[-1].phase, self.marks[-1].epoch) if self.marks else None
        if event.phase is None or (event.phase, event.epoch) == current:
            return False
        epoch = self._epoch if event.phase in (*WORK_PHASES, "evaluation") else None
        if (event.phase, epoch) == current:
            return False
        if len(self.marks) == MAX_PHASES:
            self._too_many_phases = True
            self.marks.pop()
        self.marks.append(Mark(event.phase, epoch, at_s))
        self._on_edge()
        return True

    def _count(self, samples: float, at_s: float | None) -> None:
        if not self.marks:
            self.unphased_samples = (self.unphased_samples or 0) + samples
            return
        mark = self.marks[-1]
        mark.samples = (mark.samples or 0) + samples
        # Samples on the line that starts a phase took a time that nobody saw.
        if at_s is not None:
            mark.timed_samples += samples
            mark.timed_until_s = at_s

    def _rate(self, throughput: float, final: bool) -> None:
        phase = self.marks[-1].phase if self.marks else "setup"
        if final:
            self._final_throughput = throughput
        elif phase in WORK_PHASES:
            self._in_work.add(throughput)
        elif phase in ("setup", "teardown"):
            self._outside_phases.add(throughput)

    def _score(self, event: Event) -> None:
        for name, value in (("loss", event.loss), ("accuracy", event.accuracy)):
            if value is None:
                continue
            setattr(self, name, value if math.isfinite(value) else None)
            if name == "loss":
                self.loss_diverged = not math.isfinite(value)
            if self._epoch is not None and math.isfinite(value) and len(self.by_epoch) < MAX_PHASES:
                self.by_epoch.setdefault(self._epoch, {})[name] = value

    def _watch_target(self, event: Event, at_s: float | None) -> None:
        target = self._target_accuracy
        if event.clock == "start" and self.clock_started_s is None:
            self.clock_started_s = at_s
        elif event.clock == "stop":
            self.converged = self.converged if event.converged is None else event.converged
            self.target_reached_s = at_s
        elif self.converged or self.target_reached_s is not None:
            return
        elif event.converged or (target is not None and (event.accuracy or -math.inf) >= target):
            self.converged, self.target_reached_s = True, at_s
        else:
            return
        self._on_edge()
