"""What a job's events add up to: its phases, samples, throughput, scores and own metrics."""

from __future__ import annotations

import heapq
import json
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchfleet.schema.event import Event, PhaseName
from benchfleet.schema.measurement import Measurement, ThroughputMethod
from benchfleet.schema.metrics import LARGEST_OWN_VALUE, MOST_OWN_METRICS, own_metric
from benchfleet.schema.raw_format import EVENTS_FILE, DamagedFile, sha256_of
from benchfleet.schema.record import Record
from benchfleet.trial.figures.early_losses import ReportedLosses
from benchfleet.trial.figures.phases import (
    MAX_PHASES,
    WORK_PHASES,
    Phases,
    Repeats,
    Reporters,
    UnphasedSamples,
)
from benchfleet.trial.figures.reported_rates import RateSeries, ReportedRates, Throughput
from benchfleet.trial.probe.folder import Rank, read_ranks

# More than are kept, so that a declared metric is not lost behind others that were printed first.
_MOST_NAMES_FOLLOWED = 100 * MOST_OWN_METRICS
_NOT_A_NUMBER = f"Its last value was not a number within ±{LARGEST_OWN_VALUE:g}."
NOT_REPORTED = "The job didn't report it."
RUNNING_TOTAL = "The job's counts of samples keep rising, as a running total does."
_NO_THROUGHPUT = (
    "The job reported no throughput. Try `parser: auto` on its log, or `probe: true` on its script."
)
_WITH_START_UP = "The job named no phase, and its reports don't show when its start-up ended."
_MOST_FINALS = 1024
_LEAST_PERCENTAGE = 2  # A score just above 1 is more likely on a scale of its own.
_EVENT_DEFAULTS = vars(Event())


class JobReport:
    """All that a job has reported, added up one event at a time in bounded memory.

    Times are seconds on any one clock, or None where an event has no usable time. `on_edge` is called when a
    phase, or the time to the target, starts or ends.
    """

    def __init__(
        self, target_accuracy: float | None = None, on_edge: Callable[[], None] = lambda: None
    ) -> None:
        self.phases, self.scores = Phases(), Scores(target_accuracy)
        self.marks = self.phases.marks
        self.reporters, self.unphased = Reporters(self.phases), UnphasedSamples()
        self.rates = ReportedRates(self.reporters)
        self.own_metrics, self.early_losses = OwnMetrics(), ReportedLosses()
        self.ranks: list[Rank] = []
        """What the probe saw, which comes beside the events."""
        self.events_path: Path | None = None
        """The file that it was read from, if any."""
        self.framework_version: str | None = None
        self.resumed_at_epoch: int | None = None
        self.fault: str | None = None
        self.unfinished_ramp: str | None = None
        self.error: Exception | None = None
        """The first that our own code raised on an event. No figure of this report can then be used."""
        self._on_edge = on_edge
        self._epoch: int | None = None
        self._epochs_by_rank: dict[str | None, int] = {}
        self._unit: str | None = None
        self._final: Throughput | None = None
        self._final_is_of_work = False
        self._finals: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_FINALS))
        self._with_caveat: Throughput | None = None
        self._why_unreported: str | None = None
        self._throughputs: dict[PhaseName, RateSeries] = defaultdict(RateSeries)
        self._restart: str | None = None
        self._repeats: dict[tuple[str | None, bool], Repeats] = defaultdict(Repeats)

    def add(self, event: Event, at_s: float | None, timed_by_job: bool = True) -> None:
        """Takes in an event. An error is kept in `error`, as the caller would blame it on the job's line."""
        try:
            self._add(event, at_s, timed_by_job)
        except Exception as error:
            self.error = self.error or error

    def add_processes(self, record: Record, path_of: Callable[[str], Path]) -> None:
        """Takes in what the probe and the host saw of the job's processes."""
        self.ranks = read_ranks(path_of, record)
        on_gpus = {(*card.pids.get("job", ()), *card.pids.get("unknown", ())) for card in record.gpus} - {()}
        if record.heard.is_free_form:
            probed = {rank.rank for rank in self.ranks}
            self.reporters.rank_count = max(record.rank_count, len(probed), len(on_gpus))

    def _add(self, event: Event, at_s: float | None, timed_by_job: bool) -> None:
        event = self.reporters.without_copies(event)
        epoch = self._epoch_of(event)
        starts_phase = self.phases.add(event, epoch, at_s, timed_by_job)
        phase = self.phases.phase_of(event.rank)
        self.framework_version = event.framework_version or self.framework_version
        self._restart, self.fault = self._restart or event.restart, self.fault or event.fault
        self.unfinished_ramp = event.unfinished_ramp or self.unfinished_ramp
        if event.samples is not None and not self.marks:
            self.unphased.add(event.samples, event.rank, at_s)
        self.reporters.add(event, phase, epoch, at_s)
        self.own_metrics.add(event)
        if event.loss is not None and phase not in ("evaluation", "inference"):
            self.early_losses.add(event.loss, event.step, epoch, event.rank)
        self._add_throughput(event, phase)
        self.rates.add(event, phase, starts_phase, at_s)
        self._watch_repeats(event, phase)
        if self.scores.add(event, phase, epoch, at_s) or (starts_phase and not self.phases.too_many):
            self._on_edge()

    @property
    def samples(self) -> float | None:
        """The samples of the phases of work, or None if they can't be added up."""
        if self.has_running_total or self.phases.too_many:
            return None
        if not self.marks:
            return self.unphased.total
        counts = [mark.samples for mark in self.phases.work if mark.samples is not None]
        return sum(counts) if counts else None

    @property
    def has_final(self) -> bool:
        """Whether the job gave its own throughput for the whole run."""
        return self._final is not None

    @property
    def has_running_total(self) -> bool:
        """Whether the job's counts of samples look like a running total, which must not be added up."""
        return any(repeats.counts.is_running_total for repeats in self._repeats.values())

    @property
    def restart(self) -> str | None:
        """The evidence that the job started again, or None."""
        return self._restart or next((r.restart for r in self._repeats.values() if r.restart), None)

    @property
    def unphased_span_s(self) -> tuple[float, float] | None:
        """When a job that names no phase did the work that it reported after its start-up, if known."""
        if self.marks or self.samples is None:
            return None
        # Among ranks without labels, it isn't known which lines are their first.
        return None if self.reporters.echo("samples") else self.unphased.span_s

    @property
    def counted_throughputs(self) -> RateSeries:
        """The throughputs of training, or of inference in a job that reports no training."""
        in_work = self._throughputs[self.phases.work_phase]
        return in_work if in_work.count or self.phases.timed_work() else self._throughputs["setup"]

    def throughput(self, duration_s: float | None) -> Throughput | None:
        """Returns the job's throughput by the first of these that it gave, or None.

        They are its figure for the whole run, the median of its other figures, its samples over their time,
        and a figure that includes work besides training.
        """
        counted = self.counted_throughputs
        if final := self._final:
            is_comparable = {*counted.units} <= {final.unit} or final.unit is None
            ratio = counted.outlier_ratio(final.value if is_comparable else 0)
            return replace(
                final, value=self._final_total(), unit=final.unit or self._unit, outlier_ratio=ratio
            )
        if len(counted.units) > 1:
            return None
        if counted.count:
            unit, ratio = next(iter(counted.units), self._unit), counted.outlier_ratio()
            method: ThroughputMethod = "reported" if counted.count == 1 else "reported_median"
            return Throughput(
                counted.total * self.reporters.ranks_per_label("throughput"), method, unit, ratio
            )
        if self.samples is not None and (work := self.phases.timed_work()):
            samples, seconds = map(sum, zip(*work))
            return Throughput(samples / seconds, "samples_over_time", self._unit)
        if span_s := self.unphased_span_s:
            return Throughput(self.unphased.timed / (span_s[1] - span_s[0]), "samples_over_time", self._unit)
        if self.samples is not None and duration_s and not self.marks:
            return Throughput(
                self.samples / duration_s, "samples_over_time", self._unit, caveat=_WITH_START_UP
            )
        return self._with_caveat

    @property
    def why_no_throughput(self) -> str:
        """The reason to give where `throughput` returns None."""
        if len(units := self.counted_throughputs.units) > 1:
            return f"The job reported throughputs in both {units[0]} and {units[1]}."
        if self.has_running_total:
            return RUNNING_TOTAL
        return self._why_unreported or self.phases.why_unplaced or _NO_THROUGHPUT

    def _final_total(self) -> float:
        """Returns the last final throughput, or the sum of each rank's last."""
        ranks = self.reporters.ranks_per_label("final")
        labelled = [values for rank, values in self._finals.items() if rank] or [self._finals[None]]
        return sum(ranks * mean(list(values)[-ranks:]) for values in labelled)

    def _epoch_of(self, event: Event) -> int | None:
        """Returns the last epoch that the event's rank named, or else that any rank did."""
        if event.epoch is not None:
            if self._epoch is None and event.epoch > 1 and self._comes_before_training(event):
                self.resumed_at_epoch = event.epoch
            self._epoch = self._epochs_by_rank[event.rank] = event.epoch
        return self._epochs_by_rank.get(event.rank, self._epoch) if event.rank else self._epoch

    def _comes_before_training(self, event: Event) -> bool:
        """Returns whether no training came before this event. A job may first name an epoch after it."""
        if event.phase is None or event.samples is not None or self.phases.trains or self.unphased.total:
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
                self._finals[self.reporters.owner(event)].append(event.throughput)
        elif event.caveat:
            self._with_caveat = Throughput(event.throughput, "reported", unit, caveat=event.caveat)
        elif phase not in ("warmup", "evaluation"):
            series = self._throughputs["setup" if phase == "teardown" else phase]
            series.add(event.throughput, unit, self.reporters.owner(event))

    def _watch_repeats(self, event: Event, phase: PhaseName) -> None:
        is_work = phase in WORK_PHASES or not self.marks
        has_figure = event.samples is not None or event.throughput is not None
        if (is_work and has_figure and not event.final) or event.phase in ("warmup", *WORK_PHASES):
            repeats = self._repeats[event.rank, phase == "inference"]
            repeats.add(event if is_work else Event(epoch=event.epoch))


class Scores:
    """A job's loss and accuracy, and when it reached its target.

    Accuracy on the training data stands in while there is no other, and never reaches the target.
    """

    def __init__(self, target_accuracy: float | None) -> None:
        self.by_epoch: dict[int, dict[str, float]] = {}
        self.accuracy: float | None = None
        self.is_training_accuracy = False
        self.reached_against_validation = False
        """An accuracy on unknown data met the target, which that on held-out data had missed."""
        self.clock_started_s: float | None = None
        self.target_reached_s: float | None = None
        self._target_accuracy = target_accuracy
        self._last_loss: float | None = None
        self._diverged_ranks: set[str | None] = set()
        self._converged: bool | None = None
        self._has_held_out = self._validates = self._evaluates = self._reached_while_training = False

    @property
    def loss_diverged(self) -> bool:
        """Whether any rank's last loss is not finite. One that overflowed and recovered has not diverged."""
        return bool(self._diverged_ranks)

    @property
    def loss(self) -> float | None:
        """The last loss, unless it has diverged."""
        return None if self.loss_diverged else self._last_loss

    @property
    def converged(self) -> bool | None:
        """Whether the target was reached. None without a target, or with only a training accuracy."""
        if self._converged is None and self._target_accuracy is not None and not self.is_training_accuracy:
            return False
        return self._converged

    @property
    def may_have_reached_on_training_data(self) -> bool:
        """Whether the accuracy that met the target came in training, in a job that also evaluates."""
        return self._reached_while_training and self._evaluates

    @property
    def has_other_scale(self) -> bool:
        """Whether the target is a fraction and the accuracy a percentage, which meets it at once."""
        return 0 < (self._target_accuracy or 0) < 1 and (self.accuracy or 0) >= _LEAST_PERCENTAGE

    def add(self, event: Event, phase: PhaseName, epoch: int | None, at_s: float | None) -> bool:
        """Takes in an event. Returns whether the time to the target starts or ends with it."""
        if event.loss is not None:
            self._last_loss = self._keep_if_finite("loss", event.loss, epoch)
            if self._last_loss is None:
                self._diverged_ranks.add(event.rank)
            else:  # A line with no label could be any rank's.
                self._diverged_ranks -= {event.rank, None} if event.rank else {*self._diverged_ranks}
        if event.accuracy is not None:
            self._add_accuracy(event.accuracy, event.held_out is False, epoch)
            self._evaluates |= phase == "evaluation"
            self._validates |= event.held_out is True
        if event.restart and self.target_reached_s is None:
            self.clock_started_s = None
        return self._watch_target(event, phase, at_s)

    def _add_accuracy(self, accuracy: float, on_training_data: bool, epoch: int | None) -> None:
        if on_training_data and self._has_held_out:
            return
        if not on_training_data and self.is_training_accuracy:
            for scores in self.by_epoch.values():
                scores.pop("accuracy", None)
        self.is_training_accuracy, self._has_held_out = on_training_data, not on_training_data
        self.accuracy = self._keep_if_finite("accuracy", accuracy, epoch)

    def _keep_if_finite(self, name: str, value: float, epoch: int | None) -> float | None:
        if not math.isfinite(value):
            return None
        if epoch is not None and (epoch in self.by_epoch or len(self.by_epoch) < MAX_PHASES):
            self.by_epoch.setdefault(epoch, {})[name] = value
        return value

    def _watch_target(self, event: Event, phase: PhaseName, at_s: float | None) -> bool:
        target, accuracy = self._target_accuracy, None if event.held_out is False else event.accuracy
        meets_target = target is not None and accuracy is not None and target <= accuracy < math.inf
        if event.clock == "start" and self.clock_started_s is None:
            self.clock_started_s = at_s
        elif event.clock == "stop":
            self._converged = self._converged if event.converged is None else event.converged
            self.target_reached_s = at_s
        elif self._converged or self.target_reached_s is not None:
            return False
        elif event.converged or meets_target:
            self._converged, self.target_reached_s = True, at_s
            is_on_unknown_data = not (event.converged or event.held_out)
            self._reached_while_training = is_on_unknown_data and phase in ("warmup", "train")
            self.reached_against_validation = is_on_unknown_data and self._validates
        else:
            self._converged = self._converged if event.converged is None else False
            return False
        return True


class OwnMetrics:
    """The last value of each metric that a job names itself, or the mean of its ranks' last values."""

    def __init__(self) -> None:
        self._last_by_rank: dict[str, dict[str | None, float]] = {}

    def add(self, event: Event) -> None:
        """Keeps the event's metrics as its rank's last values. One with no rank replaces every rank's."""
        for name, value in (event.metrics or {}).items():
            if name in self._last_by_rank or len(self._last_by_rank) < _MOST_NAMES_FOLLOWED:
                ranks = self._last_by_rank.setdefault(name, {})
                if event.rank is None or None in ranks:  # A line with no label could be any rank's.
                    ranks.clear()
                ranks[event.rank] = value

    def fill(self, trial: Measurement) -> list[str]:
        """Sets the trial's own metrics. Returns the names past the limit, which are never declared ones."""
        for name in trial.metrics:
            trial.unmeasured[own_metric(name).name] = NOT_REPORTED
        dropped = []
        for name in sorted(self._last_by_rank, key=lambda name: name not in trial.declared_metrics):
            values = self._last_by_rank[name].values()
            if name not in trial.metrics and len(trial.metrics) >= MOST_OWN_METRICS:
                dropped.append(name)
            elif all(abs(value) <= LARGEST_OWN_VALUE for value in values):
                trial.metrics[name] = float(mean(values))
            else:
                trial.metrics[name] = None
                trial.unmeasured[own_metric(name).name] = _NOT_A_NUMBER
        return dropped


def combine_own_metrics(trial: Measurement, by_node: Sequence[Measurement]) -> None:
    """Sets the trial's own metrics to the means of the nodes that printed them."""
    nodes = OwnMetrics()
    for rank, node in enumerate(by_node):
        printed = {
            name: math.nan if value is None else value
            for name, value in node.metrics.items()
            if value is not None or node.unmeasured.get(own_metric(name).name) == _NOT_A_NUMBER
        }
        nodes.add(Event(metrics=printed, rank=str(rank)))
    nodes.fill(trial)


class EventLog:
    """Writes `events.jsonl`: each event and its time on a line, until the limit or a full disk cuts it."""

    def __init__(self, path: Path, limit_bytes: float) -> None:
        self._file, self._left_bytes = path.open("w", encoding="ascii"), limit_bytes
        self.is_cut = False

    def add(self, event: Event, at_s: float | None, timed_by_job: bool) -> None:
        """Writes an event's line, unless the file has been cut."""
        if self.is_cut:
            return
        reported = {name: value for name, value in vars(event).items() if value is not _EVENT_DEFAULTS[name]}
        line = json.dumps([at_s, timed_by_job, reported]) + "\n"
        self._left_bytes -= len(line)
        self.is_cut = True
        with suppress(OSError):  # The job's output must still be read.
            if self._left_bytes >= 0:
                self._file.write(line)
                self.is_cut = False

    def close(self) -> None:
        """Closes the file. If its last lines can't be written, it counts as cut."""
        try:
            self._file.close()
        except OSError:
            self.is_cut = True


def read_job_report(path_of: Callable[[str], Path], record: Record) -> JobReport | None:
    """Returns the report from a trial's raw files, or None if the host couldn't keep all the events."""
    if record.heard.events_are_cut:
        return None
    if record.events_sha256 not in (None, sha256_of(path := path_of(EVENTS_FILE))):
        raise DamagedFile(f"the checksum of {path.name} differs")
    with path.open(encoding="ascii") as lines:
        report = replay_events(lines, record.described.target_accuracy)
    report.events_path = path
    report.add_processes(record, path_of)
    return report


def merge_reports(by_node: Sequence[tuple[Record, JobReport]]) -> JobReport:
    """Returns one report of these nodes' files of events, as if all had printed on the first one's clock."""
    first = by_node[0][0]

    def timed_events(
        node: int, record: Record, report: JobReport
    ) -> Iterator[tuple[float | None, bool, Event]]:
        assert report.events_path
        with report.events_path.open(encoding="ascii") as lines:
            for at_s, timed_by_job, reported in map(json.loads, lines):
                event = Event(**reported | {"rank": f"{node}/{reported.get('rank') or ''}"})
                yield None if at_s is None else at_s - record.started_s + first.started_s, timed_by_job, event

    merged = JobReport(first.described.target_accuracy)
    merged.reporters.rank_count = sum(max(report.reporters.rank_count, 1) for _, report in by_node)
    streams = (timed_events(node, *files) for node, files in enumerate(by_node))
    for at_s, timed_by_job, event in heapq.merge(*streams, key=lambda timed: timed[0] or 0):
        merged.add(event, at_s, timed_by_job)
    return merged


def replay_events(lines: Iterable[str], target_accuracy: float | None) -> JobReport:
    """Returns the report that the lines of `events.jsonl` add up to."""
    report = JobReport(target_accuracy)
    for at_s, timed_by_job, reported in map(json.loads, lines):
        report.add(Event(**reported), at_s, timed_by_job)
    return report
