"""Whether a side of an experiment does the same work as its baseline, and learns the same."""

from collections.abc import Sequence
from functools import cached_property
from statistics import median

from benchfleet.campaign.experiments.readings import WORK_COLUMNS, experiment_of
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.outcome import Reading
from benchfleet.stats.learning import LearningComparison, compare_learning, why_blown_up
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.experiment import LEARNING_ROUNDS, NUDGED_ROUNDS, GridCell
from benchfleet.suite.placeholders import names_in
from benchfleet.suite.suite import Disk, Download

_LEAST_WORK_CHANGE = 0.01
_TIMES_THE_SPREAD = 3


class LearningCheck:
    """The comparison of one side's learning with the baseline's, in one case, given the trials so far.

    A probed job is judged in learning runs, and any other on the losses that its timed trials report.
    A probed job's timed trials go on for longer, and so show a loss that blows up after those runs end.
    """

    def __init__(self, campaign: Campaign, readings: Sequence[Reading], case: int, side: int) -> None:
        self._experiment, self._case, self._side = experiment_of(campaign), case, side
        cell = GridCell(0, case, side)
        case_of_side = campaign.trial(next(iter(campaign.lanes)), self._experiment.position(cell)).case
        self.has_runs = self._experiment.learning_rounds > 0 and case_of_side.has_learning_runs
        """Whether it is judged in learning runs."""
        self._is_inference = case_of_side.settings.mode == "inference"
        placed = [(self._experiment.place(reading.position), reading) for reading in readings]
        self._timed = [(place.side, r) for place, r in placed if place.case == case and place.round >= 0]
        self._readings = {
            place: reading
            for place, reading in sorted(
                placed, key=lambda pair: (pair[0].round in NUDGED_ROUNDS, abs(pair[0].round))
            )
            if place.case == case and place.side in (0, side) and (place.round < 0) == self.has_runs
        }

    def next_positions(self) -> list[int]:
        """Returns the positions of the learning runs that it still needs."""
        if not self.has_runs:
            return []
        cells = [self._next_try(LEARNING_ROUNDS, side) for side in dict.fromkeys((0, self._side))]
        if not any(cells) and self.comparison.needs_repeat:
            cells = [self._next_try(NUDGED_ROUNDS, 0)]
        return [self._experiment.position(cell) for cell in cells if cell]

    def _next_try(self, rounds: Sequence[int], side: int) -> GridCell | None:
        """Returns the cell in which a run is still to be made, if none has told anything of its job."""
        for cell in (GridCell(number, self._case, side) for number in rounds):
            if cell not in self._readings:
                return cell
            if not self._readings[cell].was_prevented:
                break
        return None

    @cached_property
    def comparison(self) -> LearningComparison:
        """The comparison of the runs that have ended."""
        if self._is_inference:
            return LearningComparison("unjudged", "the job doesn't train")
        baseline, other = self.records(0), self.records(self._side)
        if self.has_runs and baseline and baseline[:1] == other:
            baseline = baseline[:1]  # A nudged run that another side needed is not identical.
        comparison = compare_learning(baseline, other)
        if not self.has_runs or comparison.verdict == "differs":
            return comparison
        if why := self._why_blown_up():
            return LearningComparison("differs", why)
        last_tries = {(place.side, place.round in NUDGED_ROUNDS): r for place, r in self._readings.items()}
        for (side, is_nudged), reading in last_tries.items():
            # The steps before a failure can show a difference, but not that there is none.
            if reading.fault and (comparison.verdict == "unjudged" or not is_nudged):
                whose = "its" if side else "the baseline's"
                reason = f"{whose} learning run {reading.fault} ({reading.why_unusable})"
                return LearningComparison("unjudged", reason, is_nudged and comparison.needs_repeat)
        return comparison

    def _why_blown_up(self) -> str | None:
        """Returns the evidence that the loss blew up in most of the side's timed trials, or None."""
        baseline, other = (
            [
                reading.loss_curve
                for its_side, reading in self._timed
                if its_side == side and reading.loss_curve
            ]
            for side in (0, self._side)
        )
        reasons = [why for curve in other if (why := why_blown_up(baseline, curve))]
        return reasons[0] if 2 * len(reasons) > len(other) else None

    def records(self, side: int) -> list[LearningRecord]:
        """Returns the records that a side is judged on, the reference first."""
        readings = (r for place, r in self._readings.items() if place.side == side and not r.was_prevented)
        return [reading.learning for reading in readings if reading.learning]


def runs_other_code(baseline: Case, other: Case) -> bool:
    """Returns whether two cases have other revisions, images or packages, and not only other settings."""
    resources = (baseline.suite.resources[name] for name in baseline.resources)
    code = [resource.model_dump() for resource in resources if not isinstance(resource, Download | Disk)]
    image = baseline.job.container and baseline.job.container.image
    has_other_values = any(baseline.values.get(n) != other.values.get(n) for n in names_in([code, image]))
    return has_other_values or baseline.resources != other.resources


def work_difference(baseline: Sequence[Reading], other: Sequence[Reading]) -> str | None:
    """Returns in words how the other side's work a step differs from the baseline's, or None.

    Only what both measured is compared, and it differs only beyond the baseline's own spread. The readings
    are those of timed trials and of learning runs, which count the trained parameters.
    """
    ours, theirs = _work(baseline), _work(other)
    # FLOPs are counted once, so they may vary as much as the samples and tokens do.
    spread = max(((max(values) - min(values)) / median(values) for values in ours.values()), default=0)
    differences = []
    for name in (name for name in ours if name in theirs):
        was, now = median(ours[name]), median(theirs[name])
        allowed = _LEAST_WORK_CHANGE + _TIMES_THE_SPREAD * spread if name in WORK_COLUMNS else 0
        if abs(now / was - 1) > allowed:
            label = f"{WORK_COLUMNS[name]} a step" if name in WORK_COLUMNS else name
            differences.append(f"{_amount(now)} {label} for {_amount(was)} ({now / was - 1:+.1%})")
    return ", ".join(differences) or None


def work_compared(baseline: Sequence[Reading], other: Sequence[Reading]) -> tuple[str, ...]:
    """Returns the names, in words, of the kinds of work that both sides measured."""
    theirs = _work(other)
    return tuple(WORK_COLUMNS.get(name, name) for name in _work(baseline) if name in theirs)


def _work(readings: Sequence[Reading]) -> dict[str, list[float]]:
    work = {name: [r.work[name] for r in readings if name in r.work] for name in WORK_COLUMNS}
    models = (reading.learning.model for reading in readings if reading.learning)
    work["trained parameters"] = [m.trained_parameters for m in models if m and m.trained_parameters]
    return {name: values for name, values in work.items() if values}


def _amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e11 else f"{value:.4g}"
