"""A tuning experiment: its search, replayed on the trials that have ended, up to the next that it needs."""

import math
import random
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median_low

from benchfleet.campaign.experiments.readings import (
    experiment_of,
    metric_for,
    paired_values,
    why_no_logarithm,
)
from benchfleet.campaign.experiments.sameness import LearningCheck, work_difference
from benchfleet.schema.learning import EARLY_STEPS
from benchfleet.schema.outcome import Reading
from benchfleet.schema.speedups import SPEEDUPS
from benchfleet.stats.compare.throughput_units import steps_per_s
from benchfleet.stats.learning import LearningComparison, why_blown_up
from benchfleet.stats.sequential.tuning import BASELINE, MOST_RUNS, Change, Run, Setting, TuningSearch
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import GridCell
from benchfleet.suite.placeholders import as_text

SPEEDS = ("throughput", "tokens_per_s", "step_time_p50_s", "duration_s")
_OF_TIME = (*SPEEDS, "cost_per_step_usd", "cost_per_million_tokens_usd")
_PER_STEP = ("step_time_p50_s", "step_time_p99_s", "gpu_energy_per_step_j", "cost_per_step_usd")
_MOSTLY_PCT = 50
_LONGEST_DELAY_S = 30  # A gap that is longer than usual by more is the wait until a campaign was resumed.
_LONGEST_WAIT_IN_A_PAIR_S = 600  # A pair is not counted if its gap is longer than usual by more than this.
# Any convolution suggests this speed-up, but it seldom gains much, and it delays the start of every trial.
_ALWAYS_LAST = "cudnn_benchmark"
# More workers only help a job that waits for them. On a CPU, bf16 and channels_last can be far slower.
_LONG_SHOTS, _LONG_SHOTS_ON_A_CPU = ("loader", _ALWAYS_LAST), ("loader", "bf16", "channels_last")


class _NotRunYet(Exception):
    """Stops the replay where the search needs more trials. Its arguments are their positions."""


class Tuning:
    """The state of a `tune` campaign, given the trials that have ended. It is its search's `Bench`.

    A setting's first `MOST_RUNS` rounds are for the search, and later rounds are the confirmation's pairs.
    """

    def __init__(self, campaign: Campaign, readings: Sequence[Reading]) -> None:
        self.campaign, self.experiment = campaign, experiment_of(campaign)
        assert self.experiment.tune
        self.plan = self.experiment.tune
        self.comparisons: dict[Setting, LearningComparison] = {}
        self.other_work: dict[Setting, str] = {}
        """How each setting's work differs from the baseline's, where it does."""
        self.why_unusable: dict[Setting, str] = {}
        self.paired: dict[Setting, list[tuple[Reading, Reading]]] = {}
        """The baseline's trial and the setting's own, in each of its pairs that counts."""
        self._ended = {reading.position: reading for reading in readings}
        # The search sees a trial only once it has asked for it, so that it always makes the same choices.
        self._seen: dict[int, Reading] = {}
        self.metric = metric_for(campaign, [])
        values = [Change(name, as_text(value)) for name, (_, *others) in self.plan.values for value in others]
        self.search = TuningSearch(self, values, _long_shots(readings))
        self.needed: list[int] = []
        """The positions of the trials that the search waits for. It has ended if there are none."""
        try:
            self.search.run()
        except _NotRunYet as waiting:
            self.needed = list(waiting.args)

    def next_positions(self) -> list[int]:
        """Returns the positions of the next trials, or nothing once there is an answer or no budget."""
        return self.needed if len(self._ended) < self.experiment.max_trials else []

    def timed(self, setting: Setting) -> list[Reading]:
        """Returns a setting's timed trials."""
        side, cells = self._side(setting), map(self.experiment.place, self._seen)
        own = (cell for cell in cells if cell.side == side and cell.round >= 0)
        return [self._seen[self.experiment.position(cell)] for cell in own]

    def whole_run_steps(self, reading: Reading) -> float | None:
        """Returns how many of this trial's steps the user's whole run has, if that is known."""
        if self.plan.total_tokens and (tokens := reading.rate.get("tokens_per_step")):
            return float(self.plan.total_tokens / tokens)
        return self.plan.total_steps

    @property
    def left_s(self) -> float:
        """The time budget, less what the trials so far took, with the gap after each."""
        usual_s, gaps_s = self._gap_s(), _gaps_s(self._seen.values())
        longer_s = [gap_s - usual_s for gap_s in gaps_s if 0 < gap_s - usual_s < _LONGEST_DELAY_S]
        spent_s = sum(usual_s + (reading.ran_s or 0) for reading in self._seen.values()) + sum(longer_s)
        return (self.campaign.suite.time_budget_s or math.inf) - spent_s

    def run(self, setting: Setting, number: int) -> Run:
        """Returns what a setting's nth trial tells the search."""
        [reading] = self._take(GridCell(number, 0, self._side(setting)))
        reading = self._with_its_loss_judged(setting, reading)
        baselines = [one for one in self.timed(BASELINE) if not one.why_unusable] or [reading]
        self.metric = metric_for(self.campaign, baselines[:1])
        baseline = next((one for one in baselines if not why_no_logarithm(one, self.metric)), reading)
        gain, other_work = self._gain(setting, baseline, reading), None
        # Speed-ups leave the work as it is, and the learning check would show one that didn't.
        has_values = any(change.value is not None for change in setting)
        if gain is not None and has_values and (difference := work_difference(baselines, [reading])):
            self.other_work[setting], other_work = difference, _log_batch_ratio(baseline, reading)
            gain += other_work * (self.metric.name in _PER_STEP)
        compile_s, steps = reading.values.get("compile_s", 0), self.whole_run_steps(reading)
        step_s = whole_step_s(reading)
        return Run(
            gain,
            cost_s=(reading.ran_s or 0) + self._gap_s(),
            compile_s=compile_s,
            later_steps_s=max(0, reading.values.get("steps", 0) - EARLY_STEPS) * (step_s or 0),
            whole_run_s=compile_s + steps * step_s if steps and step_s else None,
            job_failed=reading.job_failed,
            other_work=other_work,
            available=reading.available_speedups,
            suggested=[name for name in reading.suggested_speedups if name != _ALWAYS_LAST],
            mostly_waits=reading.values.get("data_wait_pct", 0) >= _MOSTLY_PCT,
            hidden_gain=math.log(100 / max(100 - reading.gpu_idle_pct, 1)) * (self.metric.name in _OF_TIME),
        )

    def pair(self, setting: Setting, number: int) -> Run:
        """Returns the gain in the nth pair of the confirmation, whose two trials run in random order."""
        cells = [GridCell(MOST_RUNS + number, 0, side) for side in (0, self._side(setting))]
        self._take(*random.Random(f"{self.campaign.seed}/{number}").sample(cells, 2))
        baseline, reading = self._take(*cells)
        reading = self._with_its_loss_judged(setting, reading)
        if reading.fault == "diverges":
            self.comparisons[setting] = LearningComparison("differs", reading.why_unusable or "")
            return Run(None, job_failed=True, has_diverged=True)
        gain = None if self._ran_apart(baseline, reading) else self._gain(setting, baseline, reading)
        if gain is not None:
            self.paired.setdefault(setting, []).append((baseline, reading))
        return Run(gain, job_failed=reading.job_failed)

    def learning(self, setting: Setting) -> str:
        """Returns the verdict on a setting's learning, after the learning runs that it takes."""
        while True:
            check = LearningCheck(self.campaign, list(self._seen.values()), 0, self._side(setting))
            if not (positions := check.next_positions()):
                self.comparisons[setting] = check.comparison
                return check.comparison.verdict
            self._take(*map(self.experiment.place, positions))

    def _take(self, *cells: GridCell) -> list[Reading]:
        positions = [self.experiment.position(cell) for cell in cells]
        if missing := [position for position in positions if position not in self._ended]:
            raise _NotRunYet(*missing)
        self._seen |= {position: self._ended[position] for position in positions}
        return [self._seen[position] for position in positions]

    def _with_its_loss_judged(self, setting: Setting, reading: Reading) -> Reading:
        """Returns a timed trial, which from now on is one that diverged if its loss blew up."""
        baselines = [one.loss_curve for one in self.timed(BASELINE)]
        if setting != BASELINE and not reading.fault and (why := why_blown_up(baselines, reading.loss_curve)):
            reading = reading.model_copy(update={"fault": "diverges", "why_unusable": why})
            self._seen[reading.position] = reading
        return reading

    def _ran_apart(self, *pair: Reading) -> bool:
        """Returns whether other trials or a long wait came between a pair's two trials.

        That happens when a tuning is resumed in the middle of a pair. It also does when a resumed tuning has
        a new winner, whose pairs take the baseline's trials that ran for the old one.
        """
        starts = [one.started_at for one in pair if one.started_at]
        if len(starts) < len(pair):
            return False
        [gap_s] = _gaps_s(pair)
        all_starts = (one.started_at for one in self._seen.values() if one.started_at)
        is_late = gap_s > self._gap_s() + _LONGEST_WAIT_IN_A_PAIR_S
        return is_late or any(min(starts) < start < max(starts) for start in all_starts)

    def _side(self, setting: Setting) -> int:
        return self.plan.index_of(dict(setting))

    def _gain(self, setting: Setting, baseline: Reading, reading: Reading) -> float | None:
        """Returns the logarithm of how much better a trial is than one of the baseline, or notes why not."""
        why = why_no_logarithm(reading, self.metric) or why_no_logarithm(baseline, self.metric)
        if isinstance(pair := why or paired_values(baseline, reading, self.metric), str):
            self.why_unusable[setting] = pair
            return None
        gain = -self.metric.worse_sign * math.log(pair.values[1] / pair.values[0])
        # More workers can shorten the steps and yet lengthen the run, as each epoch starts them anew.
        loss = math.log(epoch_stretch(reading) / epoch_stretch(baseline))
        return gain - loss * (self.metric.name in _OF_TIME)

    def _gap_s(self) -> float:
        """Returns the usual time between two jobs."""
        return max(0, median_low(gaps_s)) if len(gaps_s := _gaps_s(self._seen.values())) > 1 else 0


def _gaps_s(readings: Iterable[Reading]) -> list[float]:
    """Returns the times from one job's last measured step to the next job's start."""
    starts = [(r.started_at.timestamp(), r.ran_s or 0) for r in readings if r.started_at]
    return [later - start - ran_s for (start, ran_s), (later, _) in pairwise(sorted(starts))]


def _long_shots(readings: Sequence[Reading]) -> Sequence[str]:
    """Returns the speed-ups that wait until a run suggests them, going by the first trial that offers any.

    A GPU's profile can suggest every speed-up, so with one they all wait. A CPU's misses small operators.
    """
    first = next((reading for reading in readings if reading.available_speedups), None)
    if not (first and first.gpus):
        return _LONG_SHOTS_ON_A_CPU
    return SPEEDUPS if first.is_profiled else _LONG_SHOTS


def whole_step_s(reading: Reading) -> float | None:
    """Returns the time of a trial's mean step, with its share of starting epochs."""
    return 1 / rate + reading.epoch_start_s if (rate := steps_per_s(reading.rate)) else None


def epoch_stretch(reading: Reading) -> float:
    """Returns how many times as long a trial's epoch is as its steady steps alone."""
    return 1 + reading.epoch_start_s * (steps_per_s(reading.rate) or 0)


def _log_batch_ratio(baseline: Reading, reading: Reading) -> float:
    """Returns the logarithm of how many times the baseline's tokens or samples a step has, or else 0."""
    sizes = ((baseline.rate.get(n), reading.rate.get(n)) for n in ("tokens_per_step", "samples_per_step"))
    return next((math.log(after / before) for before, after in sizes if before and after), 0)
