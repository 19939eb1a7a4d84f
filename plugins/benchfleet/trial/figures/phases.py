"""Where a job's phases start, the work reported in each, and signs that work was counted twice."""

from __future__ import annotations

from dataclasses import dataclass, replace

from benchfleet.schema.event import Event, PhaseName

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


class Repeats:
    """Signs that one rank, or all ranks without a label, reported some work more than once."""

    def __init__(self) -> None:
        self.restart: str | None = None
        self.repeated_step: int | None = None
        """The first step whose samples were reported twice."""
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
            if step == self._counted_step and not starts_epoch and self.repeated_step is None:
                self.repeated_step = step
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
