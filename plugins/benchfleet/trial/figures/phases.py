"""Where a job's phases start, the work reported in each, and who reported it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from benchfleet.schema.event import Event, PhaseName, WorkOf

WORK_PHASES = ("train", "inference")
MAX_PHASES = 20_000
# Lines that all arrive within this time were buffered, so their arrival says nothing of the phases.
_BURST_S = 0.02
_BURST_S_PER_LINE = 0.0002
_STEADY_WITHIN = 0.1
_LONG_CLIMB = 7
_LONG_PLATEAU = 5
# Reports that are paced by time come after more steps or fewer.
_GAP_LEEWAY = 1.5
_COUNTS = ("samples", "tokens")
_RATES = ("throughput", "tokens_per_s")
_MOST_REPORTS_KEPT = 4096
# Among one process's evenly spaced reports, any groups would take up half of the time or more.
_MOST_GROUPED_SHARE = 0.25


@dataclass
class Mark:
    """The start of a phase, and the work reported in it."""

    phase: PhaseName
    epoch: int | None
    at_s: float | None
    samples: float | None = None
    timed_samples: float = 0
    timed_until_s: float | None = None
    heard_until_s: float | None = None
    """When its last report of work came, or the next phase."""
    announcements: int = 0
    """How many lines named it and reported no work."""

    def is_named(self, event: Event, epoch: int | None) -> bool:
        """Returns whether the event names this phase of this epoch."""
        return self.phase == event.phase and self.epoch in (epoch, event.epoch)


class Phases:
    """A job's phases in order, built from its events.

    A phase starts when the first rank reaches it. A slower rank's reports go to the phase that it is in.
    """

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.too_many = False
        self.is_echoed = False
        """Whether a phase was named twice in a row, as ranks without labels do."""
        self.trains = self._infers = False
        self._lines_timed_by_arrival = 0
        self._labelled_report_s: float | None = None
        self._positions_by_rank: dict[str, int] = {}
        self._last_event = Event()

    def add(self, event: Event, epoch: int | None, at_s: float | None, timed_by_job: bool) -> bool:
        """Takes in an event, and returns whether it starts a phase. `epoch` is the last that was named."""
        reports_work = event.samples is not None or event.throughput is not None
        if not timed_by_job and (event.phase or reports_work):
            self._lines_timed_by_arrival += 1
        is_labelled_report = event.phase is not None and event.samples is not None
        # A job that names its phase on each report tells of work that began at the report before.
        began_s = self._labelled_report_s if is_labelled_report else None
        starts = self._enter(event, epoch, at_s if began_s is None else began_s)
        if event.phase and not reports_work:
            self._count_announcement(event)
        self._last_event = event
        if starts or event.samples is not None:
            self._labelled_report_s = at_s if is_labelled_report else None
        if self.marks and reports_work:
            # Samples on the line that starts a phase can have taken a time that nobody saw.
            self._report(event, epoch, None if starts and began_s is None else at_s)
        return starts

    def phase_of(self, rank: str | None) -> PhaseName:
        """Returns the phase that this rank is in."""
        return self._mark_of(rank).phase if self.marks else "setup"

    @property
    def work_phase(self) -> PhaseName:
        """`train` or `inference`, whichever the figures are about. Their speeds are never mixed."""
        if self.trains or self._infers:
            return "train" if self.trains else "inference"
        named = (mark.phase for mark in self.marks if mark.phase in WORK_PHASES)
        return next(named, "train")

    @property
    def work(self) -> list[Mark]:
        """The marks of the phases that the figures are about."""
        phase = self.work_phase
        return [mark for mark in self.marks if mark.phase == phase]

    @property
    def why_unplaced(self) -> str | None:
        """The reason why the phases can't be put on the timeline, or None."""
        if self.too_many:
            return f"The job reported more than {MAX_PHASES:,} phases."
        if any(mark.at_s is None for mark in self.marks):
            return "The job's phases have no usable times."
        work = (mark for mark in self.marks if mark.phase in WORK_PHASES)
        heard_s = [m.heard_until_s - (m.at_s or 0) for m in work if m.heard_until_s is not None]
        lines = self._lines_timed_by_arrival
        if lines and heard_s and sum(heard_s) < max(_BURST_S, lines * _BURST_S_PER_LINE):
            return "The job's lines came all at once, and have no times of their own."
        return None

    def timed_work(self) -> list[tuple[float, float]]:
        """Returns each work phase's samples and seconds, up to its last report to leave out the exit."""
        return [
            (mark.timed_samples, mark.timed_until_s - mark.at_s)
            for mark in ([] if self.why_unplaced else self.work)
            if mark.at_s is not None and mark.timed_until_s is not None and mark.timed_until_s > mark.at_s
        ]

    def _enter(self, event: Event, epoch: int | None, at_s: float | None) -> bool:
        if event.phase is None:
            return False
        epoch = epoch if event.phase in (*WORK_PHASES, "evaluation") else None
        first = self._positions_by_rank.get(event.rank, 0) if event.rank else max(len(self.marks) - 1, 0)
        positions = range(first, len(self.marks))
        position = next((n for n in positions if self.marks[n].is_named(event, epoch)), None)
        if position is None:
            self._start(Mark(event.phase, epoch, at_s))
        if event.rank:
            self._positions_by_rank[event.rank] = len(self.marks) - 1 if position is None else position
        return position is None

    def _start(self, mark: Mark) -> None:
        if self.marks and mark.at_s is not None and (last := self.marks[-1]).at_s is not None:
            last.heard_until_s = mark.at_s = max(mark.at_s, last.at_s)
            last.timed_until_s = last.timed_until_s and min(last.timed_until_s, mark.at_s)
        if len(self.marks) == MAX_PHASES:
            self.too_many = True
            self.marks.pop()
        self.marks.append(mark)

    def _count_announcement(self, event: Event) -> None:
        if event.rank is None:
            self.marks[-1].announcements += 1
            echo = replace(self._last_event, monotonic_s=event.monotonic_s, time=event.time)
            self.is_echoed |= event == echo

    def _mark_of(self, rank: str | None) -> Mark:
        if rank in self._positions_by_rank:
            return self.marks[self._positions_by_rank[rank]]
        # Without labels, only the count of announcements shows that a rank has yet to leave its work.
        before, last = self.marks[-2:][0], self.marks[-1]
        is_behind = self.is_echoed and last.announcements < before.announcements
        return before if is_behind and before.phase in WORK_PHASES and last.phase not in WORK_PHASES else last

    def _report(self, event: Event, epoch: int | None, at_s: float | None) -> None:
        mark = self._mark_of(event.rank)
        self.trains |= mark.phase == "train"
        self._infers |= mark.phase == "inference"
        if mark.epoch != epoch:  # The phase runs through several epochs, so its time is not any one's.
            mark.epoch = None
        if event.samples is not None:
            mark.samples = (mark.samples or 0) + event.samples
        if at_s is not None:
            mark.heard_until_s = at_s = max(at_s, mark.heard_until_s or at_s)
            if event.samples is not None:
                mark.timed_samples += event.samples
                mark.timed_until_s = at_s


class UnphasedSamples:
    """The samples of a job that names no phase. They are timed from its first report, which ends start-up."""

    def __init__(self) -> None:
        self.total: float | None = None
        self.timed = self._timed_lines = 0.0
        self._ranks: set[str | None] = set()
        self._first_s: float | None = None
        self._start_s = self._end_s = 0.0

    def add(self, samples: float, rank: str | None, at_s: float | None) -> None:
        """Takes in a count."""
        self.total = (self.total or 0) + samples
        if at_s is None:
            return
        self._first_s = at_s if self._first_s is None else self._first_s
        self._end_s = max(at_s, self._end_s)
        if rank in self._ranks and at_s - self._first_s > _BURST_S:
            self.timed, self._timed_lines = self.timed + samples, self._timed_lines + 1
        else:
            self._start_s, self.timed, self._timed_lines = at_s, 0, 0
        self._ranks.add(rank)

    @property
    def span_s(self) -> tuple[float, float] | None:
        """When the timed samples were processed, or None if the reports came all at once."""
        least_s = max(5 * _BURST_S, self._timed_lines * _BURST_S_PER_LINE)
        return (self._start_s, self._end_s) if self.timed and self._end_s - self._start_s >= least_s else None


class Reporters:
    """The processes that report a job's work, and whether their figures can be made into the job's.

    A figure is named by its key, or `final` for the throughput of the whole run.
    """

    def __init__(self, phases: Phases) -> None:
        self.work_of: WorkOf | None = None
        self.rank_count = 0
        """How many ranks the job was seen to have, whether or not they report."""
        self._phases = phases
        self._streams: dict[str, dict[str | None, _Stream]] = defaultdict(lambda: defaultdict(_Stream))
        self._counting_ranks: dict[str, str] = {}

    def without_copies(self, event: Event) -> Event:
        """Returns the event, less any count of the whole job's work that another rank is giving."""
        self.work_of = event.work_of or self.work_of
        if self.work_of != "job" or event.rank is None:
            return event
        counted = (key for key in _COUNTS if getattr(event, key) is not None)
        copies = [key for key in counted if self._counting_ranks.setdefault(key, event.rank) != event.rank]
        return replace(event, **dict.fromkeys(copies))  # type: ignore[arg-type]

    def add(self, event: Event, phase: PhaseName, epoch: int | None, at_s: float | None) -> None:
        """Takes in an event, which came in this phase and epoch."""
        for key in (key for key in (*_COUNTS, *_RATES) if getattr(event, key) is not None):
            if key == "throughput" and event.final:
                self._streams["final"][event.rank].add((phase, None), None, at_s)
            elif phase not in ("warmup", "evaluation"):
                self._streams[key][event.rank].add((phase, epoch), None if event.final else event.step, at_s)

    def owner(self, event: Event) -> str | None:
        """Returns the rank whose work alone the event reports, if that is known."""
        return event.rank if self.work_of == "rank" else None

    def ranks_per_label(self, key: str) -> int:
        """Returns how many ranks each label's rate stands for: above 1 where their lines look the same."""
        is_shared = self.work_of == "rank" and self.echo(key)
        return max(self.rank_count // self._label_count(key), 1) if is_shared else 1

    def doubt(self, has_restarted: bool, is_free_form: bool, uses_rates: bool) -> str | None:
        """Returns the evidence that a figure may not be that of the whole job, counted once, or None."""
        keys = (
            ["samples", "tokens", *([*_RATES, "final"] if uses_rates else [])]
            if is_free_form
            else ["samples"]
        )
        # A restart repeats steps too, and has a finding of its own.
        doubts = (
            self._doubt(key, None if has_restarted else self.echo(key))
            for key in keys
            if key in self._streams
        )
        return next(filter(None, doubts), None)

    def _doubt(self, key: str, echo: str | None) -> str | None:
        labels, is_count, name = (
            self._label_count(key),
            key in _COUNTS,
            key.replace("final", "a final throughput"),
        )
        if self.work_of is None:
            return f"{labels} ranks reported {name}." if labels > 1 else echo
        untold = f"Lines with {name} don't all say which rank printed them."
        if self.work_of == "job":
            return untold if is_count and (echo or len(self._streams[key]) > 1) else None
        ranks = max(self.rank_count, *map(self._label_count, self._streams))
        if labels < ranks and not echo:
            return f"Only {labels} of {ranks} ranks are known to have reported {name}."
        streams = self._streams[key]
        is_one_rank = not echo and (self.rank_count or any(streams) or len(streams[None].without_steps) <= 1)
        return None if is_count or is_one_rank or self.ranks_per_label(key) > 1 else untold

    def _label_count(self, key: str) -> int:
        return max(len(self._streams.get(key, {}).keys() - {None}), 1)

    def echo(self, key: str) -> str | None:
        """Returns the evidence that several ranks report this figure under one label, or under none."""
        streams, labels = self._streams.get(key, {}), self._label_count(key)
        if self._phases.is_echoed and labels == 1:
            return "A phase was named twice in a row, as by several ranks."
        # A launcher's bare numbers are known for labels only once they have come round again.
        for stream in (stream for rank, stream in streams.items() if rank or labels == 1):
            if stream.repeated_step is not None:
                return f"The work of step {stream.repeated_step} was reported twice."
            if stream.comes_in_groups(size := self.rank_count // labels):
                return f"The job has {self.rank_count} ranks, and its reports came {size} at a time."
        return None


class _Stream:
    """The reports of one figure under one label. A report's place is its phase and epoch."""

    def __init__(self) -> None:
        self.repeated_step: int | None = None
        self._last: tuple[object, int] | None = None
        self.without_steps: list[tuple[object, float]] = []

    def add(self, place: object, step: int | None, at_s: float | None) -> None:
        if step is not None:
            if (place, step) == self._last and self.repeated_step is None:
                self.repeated_step = step
            self._last = place, step
        elif len(self.without_steps) < _MOST_REPORTS_KEPT:
            self.without_steps.append((place, at_s or 0))

    def comes_in_groups(self, size: int) -> bool:
        """Returns whether there are just this many reports, or they come this many close together."""
        reports = self.without_steps
        groups = list(zip(reports[::size], reports[size - 1 :: size])) if size > 1 else []
        if not groups or any(first[0] != last[0] for first, last in groups):
            return False
        grouped_s = sum(abs(last[1] - first[1]) for first, last in groups)
        return len(reports) == size or grouped_s < _MOST_GROUPED_SHARE * (reports[-1][1] - reports[0][1])


class Repeats:
    """Signs that one rank, or all ranks without a label, started again or reports a running total."""

    def __init__(self) -> None:
        self.restart: str | None = None
        self.counts = _SampleCounts()
        self._epoch: int | None = None
        self._step: int | None = None
        self._longest_gap_steps = 0
        self._counted_epoch: int | None = None
        self._counted_step: int | None = None

    def add(self, event: Event) -> None:
        """Takes in a report of work."""
        if event.epoch is not None and event.epoch != self._epoch:
            if self._epoch is not None and event.epoch < self._epoch:
                self.restart = self.restart or f"Epoch {event.epoch} came after epoch {self._epoch}."
            self._epoch, self._step = event.epoch, None
        if event.step is not None and (event.samples is not None or event.throughput is not None):
            self._follow_step(event.step)
        if event.samples:
            self._follow_samples(event.samples, event.step)

    def _follow_step(self, step: int) -> None:
        # A job that doesn't number its epochs may count each one's steps from the start.
        may_be_next_epoch = self._epoch is None and step <= _GAP_LEEWAY * self._longest_gap_steps
        if self._step is not None and step < self._step and not may_be_next_epoch:
            self.restart = self.restart or f"Step {step} came after step {self._step}."
        self._longest_gap_steps = max(self._longest_gap_steps, step - (self._step or 0))
        self._step = step

    def _follow_samples(self, samples: float, step: int | None) -> None:
        starts_epoch, last_step = self._epoch != self._counted_epoch, self._counted_step or 0
        steps = 1
        if step is not None:
            # Steps may run on through the epochs, or start again in each.
            steps = max(step - last_step if step > last_step else step, 1)
            starts_epoch |= step < last_step
        self.counts.add(samples, steps, starts_epoch)
        self._counted_epoch, self._counted_step = self._epoch, step


class _SampleCounts:
    """A job's successive counts of samples, which may be a running total or counts of new ones."""

    def __init__(self) -> None:
        self._samples = self._first_per_step = self._growth = self._plateau = 0.0
        self._steps = 1
        self._changes = self._changes_of_a_total = self._steady_rises = 0
        self._rises_in_a_row = self._level_in_a_row = 0

    @property
    def is_running_total(self) -> bool:
        """Whether the counts climb evenly or for long. New ones stay level, scatter, or reach a plateau."""
        climbs_for_long = self._changes_of_a_total >= max(_LONG_CLIMB, 0.9 * self._changes)
        climbs_evenly = self._changes >= 2 and self._steady_rises > self._changes / 2
        return (climbs_for_long or climbs_evenly) and not self._plateau

    def add(self, samples: float, steps: int, starts_epoch: bool) -> None:
        """Takes in a count that came `steps` steps after the one before."""
        per_step = samples / steps
        growth = per_step - self._samples / self._steps
        if self._samples:
            rises = samples > self._samples and not self._is_longer_window(samples, steps)
            self._changes += 1
            self._changes_of_a_total += rises or self._starts_again(samples, starts_epoch)
            self._steady_rises += growth > 0 and abs(growth - self._growth) <= _STEADY_WITHIN * growth
            self._rises_in_a_row = self._rises_in_a_row + 1 if rises and not starts_epoch else 0
            self._follow_plateau(samples)
        else:
            self._first_per_step = per_step
        self._growth = per_step if growth < 0 else growth  # A total may start again with each epoch.
        self._samples, self._steps = samples, steps

    def _is_longer_window(self, samples: float, steps: int) -> bool:
        """Whether the whole count fits this many steps of the first batch better than its increase does."""
        expected = steps * self._first_per_step
        return steps > self._steps and abs(samples - expected) < abs(samples - self._samples - expected)

    def _starts_again(self, samples: float, starts_epoch: bool) -> bool:
        """Returns whether a total began again: at an epoch's start, or with a deep fall after a climb."""
        if starts_epoch:
            return self._rises_in_a_row >= 1 and samples < self._samples
        return self._rises_in_a_row >= 2 and samples <= self._samples / 2

    def _follow_plateau(self, samples: float) -> None:
        self._level_in_a_row = self._level_in_a_row + 1 if samples == self._samples else 0
        if self._level_in_a_row >= _LONG_PLATEAU:
            self._plateau = samples
        elif samples > self._plateau:  # A total can stand still for a while, but then it climbs on.
            self._plateau = 0
