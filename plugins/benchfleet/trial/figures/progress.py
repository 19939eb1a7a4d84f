"""What a job's events add up to: its phases, samples, throughput and scores."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from benchfleet.schema.event import Event, PhaseName
from benchfleet.trial.figures.own_metrics import OwnMetrics
from benchfleet.trial.figures.phases import WORK_PHASES, Phases
from benchfleet.trial.figures.repeats import Repeats
from benchfleet.trial.figures.reported_rates import ReportedRates
from benchfleet.trial.figures.scores import Scores
from benchfleet.trial.figures.throughputs import RateSeries, Throughput
from benchfleet.trial.probe.ranks import Rank

RUNNING_TOTAL = "The job's counts of samples keep rising, as a running total does."
SILENT = "The job reported no throughput. Try `parser: auto` on its log, or `probe: true` on its script."


class JobReport:
    """Times are seconds on any one clock; None where an event has no usable time."""

    def __init__(
        self, target_accuracy: float | None = None, on_edge: Callable[[], None] = lambda: None
    ) -> None:
        self.phases, self.scores = Phases(), Scores(target_accuracy)
        self.marks = self.phases.marks
        self.rates = ReportedRates()
        self.own_metrics = OwnMetrics()
        self.ranks: list[Rank] = []
        """What the probe saw, which comes beside the events."""
        self.framework_version: str | None = None
        self.resumed_at_epoch: int | None = None
        self.fault: str | None = None
        self.unfinished_ramp: str | None = None
        self._on_edge = on_edge
        self._unphased_samples: float | None = None
        self._epoch: int | None = None
        self._epochs_by_rank: dict[str | None, int] = {}
        self._unit: str | None = None
        self._final: Throughput | None = None
        self._final_is_of_work = False
        self._last_resort: Throughput | None = None
        self._why_unreported: str | None = None
        self._throughputs: dict[PhaseName, RateSeries] = defaultdict(RateSeries)
        self._restart: str | None = None
        self._repeats: dict[tuple[str | None, bool], Repeats] = defaultdict(Repeats)
        self._counting_ranks: set[str] = set()

    def add(self, event: Event, at_s: float | None, timed_by_job: bool = True) -> None:
        epoch = self._epoch_of(event)
        starts_phase = self.phases.add(event, epoch, at_s, timed_by_job)
        phase = self.phases.phase_of(event.rank)
        self.framework_version = event.framework_version or self.framework_version
        self._restart, self.fault = self._restart or event.restart, self.fault or event.fault
        self.unfinished_ramp = event.unfinished_ramp or self.unfinished_ramp
        if event.samples is not None and not self.marks:
            self._unphased_samples = (self._unphased_samples or 0) + event.samples
        self.own_metrics.add(event)
        self._add_throughput(event, phase)
        self.rates.add(event, phase, starts_phase, at_s)
        self._watch_repeats(event, phase)
        if self.scores.add(event, phase, epoch, at_s) or (starts_phase and not self.phases.too_many):
            self._on_edge()

    @property
    def samples(self) -> float | None:
        if self.has_running_total or self.phases.too_many:
            return None
        if not self.marks:
            return self._unphased_samples
        counts = [mark.samples for mark in self.phases.work if mark.samples is not None]
        return sum(counts) if counts else None

    @property
    def has_final(self) -> bool:
        return self._final is not None

    @property
    def has_running_total(self) -> bool:
        return any(repeats.counts.is_running_total for repeats in self._repeats.values())

    @property
    def restart(self) -> str | None:
        """What shows that the job started again, if anything does."""
        return self._restart or next((r.restart for r in self._repeats.values() if r.restart), None)

    @property
    def shared_counting(self) -> str | None:
        """What shows that several processes counted samples, if anything does."""
        if len(self._counting_ranks) > 1:
            return f"{len(self._counting_ranks)} ranks reported samples."
        if self.phases.is_echoed and self.samples:
            return "A phase was named twice in a row, as by several ranks."
        if self.restart:  # That repeats steps too, and has a finding of its own.
            return None
        steps = (r.repeated_step for r in self._repeats.values() if r.repeated_step is not None)
        return next((f"The samples of step {step} were reported twice." for step in steps), None)

    @property
    def counted_throughputs(self) -> RateSeries:
        """Warm-up and evaluation never count, and inference only in a job that reports no training."""
        in_work = self._throughputs[self.phases.work_phase]
        return in_work if in_work.count or self.phases.timed_work() else self._throughputs["setup"]

    def throughput(self, duration_s: float | None) -> Throughput | None:
        counted = self.counted_throughputs
        if final := self._final:
            is_comparable = {*counted.units} <= {final.unit} or final.unit is None
            ratio = counted.outlier_ratio(final.value if is_comparable else 0)
            return replace(final, unit=final.unit or self._unit, outlier_ratio=ratio)
        if len(counted.units) > 1:
            return None
        if counted.count:
            unit, ratio = next(iter(counted.units), self._unit), counted.outlier_ratio()
            return Throughput(
                counted.median, "reported" if counted.count == 1 else "reported_median", unit, ratio
            )
        if self.samples is not None and (work := self.phases.timed_work()):
            return Throughput(
                sum(n for n, _ in work) / sum(s for _, s in work), "samples_over_time", self._unit
            )
        if self.samples is not None and duration_s and not self.marks:
            return Throughput(self.samples / duration_s, "samples_over_time", self._unit)
        return self._last_resort

    @property
    def why_no_throughput(self) -> str:
        if len(units := self.counted_throughputs.units) > 1:
            return f"The job reported throughputs in both {units[0]} and {units[1]}."
        if self.has_running_total:
            return RUNNING_TOTAL
        return self._why_unreported or self.phases.why_unplaced or SILENT

    def _epoch_of(self, event: Event) -> int | None:
        """The last that the event's rank named, or else that any rank did."""
        if event.epoch is not None:
            if self._epoch is None and event.epoch > 1 and self._comes_before_training(event):
                self.resumed_at_epoch = event.epoch
            self._epoch = self._epochs_by_rank[event.rank] = event.epoch
        return self._epochs_by_rank.get(event.rank, self._epoch) if event.rank else self._epoch

    def _comes_before_training(self, event: Event) -> bool:
        """A job may first name an epoch once it has trained up to it, as when it evaluates."""
        if event.phase is None or event.samples is not None or self.phases.trains or self._unphased_samples:
            return False
        return event.phase == "train" or all(mark.phase != "train" for mark in self.marks)

    def _add_throughput(self, event: Event, phase: PhaseName) -> None:
        is_beside_work = phase == "evaluation" or (phase == "inference" and self.phases.trains)
        if event.throughput_unit and not is_beside_work:
            self._unit = event.throughput_unit
        unit = event.throughput_unit or self._unit
        if event.supersedes:
            self._throughputs.clear()
        if event.throughput is None or not math.isfinite(event.throughput):
            self._why_unreported = event.caveat or self._why_unreported
        elif event.final:
            # A job's summary may follow its last evaluation, but then training has given none of its own.
            if not (is_beside_work and self._final_is_of_work):
                self._final = Throughput(event.throughput, "reported", unit)
                self._final_is_of_work = not is_beside_work
        elif event.caveat:
            self._last_resort = Throughput(event.throughput, "reported", unit, caveat=event.caveat)
        elif phase not in ("warmup", "evaluation"):
            self._throughputs["setup" if phase == "teardown" else phase].add(event.throughput, unit)

    def _watch_repeats(self, event: Event, phase: PhaseName) -> None:
        is_work = phase in WORK_PHASES or not self.marks
        has_figure = event.samples is not None or event.throughput is not None
        if (is_work and has_figure and not event.final) or event.phase in ("warmup", *WORK_PHASES):
            repeats = self._repeats[event.rank, phase == "inference"]
            repeats.add(event if is_work else Event(epoch=event.epoch))
        if is_work and event.samples is not None and event.rank:
            self._counting_ranks.add(event.rank)
