"""The search of `tune`: the fewest changes that make a job fastest, and the proof that they do.

Gains hide behind one another, so it starts with all the likely speed-ups on, and takes them away one by one.
It is written as if it ran its trials itself. A `Bench` gives it their results, from a campaign or a table.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple, Protocol

from scipy.special import stdtrit

LEAST_GAIN = math.log(1.05)
"""Less is not worth recommending. Like every gain here, it is the logarithm of a ratio."""
LEAST_PART = math.log(1.02)
"""What each change must add to be kept."""
MOST_RUNS = 6
"""Of one setting, before its confirmation."""
SAME_LEARNING = ("identical", "within noise")
_MOST_REPEATS, _MOST_UNUSABLE, _MOST_FAILURES, _MOST_UNJUDGED = 3, 3, 2, 3
# The fewest decide only if no more can run. A gain that is shown gets more than the usual pairs only to
# narrow its interval, and one that isn't gets the most.
_FEWEST_PAIRS, _USUAL_PAIRS, _MOST_NARROWING_PAIRS, _MOST_PAIRS = 2, 3, 6, 15
_USUAL_NOISE = 0.01
_TWO_PAIRS_GAIN = math.log(2)  # Two pairs show such a gain even if they are 10% apart, as on a busy host.
_COLD_COMPILE_S, _WARM_COMPILE_S = 60, 15
# Compiling is taken to give at most this much of a run's `hidden_gain`, as the host still launches kernels.
_MOST_HIDDEN_GAIN = math.log(2)
_TIME_MARGIN = 1.3  # The proof can need more pairs, and a search that ends without one was in vain.
# The likeliest to break a job come first. The user's own values come before them all.
_RISKIEST_FIRST = ("bf16", "compile", "channels_last", "tf32", "fused_optimizer", "loader", "cudnn_benchmark")
# With or without these, the compiler's cache has the same graph.
_OUTSIDE_THE_GRAPH = ("fused_optimizer", "loader", "cudnn_benchmark")


class Change(NamedTuple):
    """A speed-up, or a variable with a value other than today's."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


Setting = frozenset[Change]
BASELINE: Setting = frozenset()
COMPILE, _LOADER = Change("compile"), Change("loader")


@dataclass(frozen=True)
class Run:
    """What the search knows of one trial."""

    gain: float | None
    """Over a level that all runs share, or None if the trial is not usable."""
    cost_s: float = 0
    compile_s: float = 0
    later_steps_s: float = 0
    """The part of its cost that a learning run doesn't have: the steps after the first ten."""
    whole_run_s: float | None = None
    """How long the user's whole run would take like this, with compiling, if its length is known."""
    job_failed: bool = False
    has_diverged: bool = False
    """Whether a pair failed by its loss, which unlike a crash is never put down to chance."""
    other_work: float | None = None
    """The logarithm of its batch over the baseline's, if its steps do other work."""
    available: Collection[str] = ()
    """The speed-ups that would change the job further."""
    suggested: Collection[str] = ()
    """Those of them that address where its steps' time goes."""
    mostly_waits: bool = False
    """Whether it spends most of a step waiting for data, which compiling can't shorten."""
    hidden_gain: float = 0
    """What it would gain if its GPU never waited for the host, a wait that compiling shortens."""


class Bench(Protocol):
    """Runs a search's trials. Any method may raise, which leaves the search as far as it had got."""

    @property
    def left_s(self) -> float:
        """What is left of the time budget."""

    def run(self, setting: Setting, number: int) -> Run:
        """Returns a setting's nth trial."""

    def pair(self, setting: Setting, number: int) -> Run:
        """Returns the search's nth fresh pair of trials, as this setting's gain over the baseline."""

    def learning(self, setting: Setting) -> str:
        """Returns the verdict on a setting's learning against the baseline's."""


class TuningSearch:
    """One search, with all that it has measured.

    `values` are the user's own. `long_shots` are speed-ups that are tried last, unless a run suggests them.
    """

    def __init__(self, bench: Bench, values: Sequence[Change], long_shots: Collection[str] = ()) -> None:
        self.runs: dict[Setting, list[Run]] = {}
        self.verdicts: dict[Setting, str] = {}
        self.pairs: dict[Setting, list[Run]] = {}
        self.left_out: set[Change] = set()
        """The changes that spoil the learning, and compiling if the whole run is too short to repay it."""
        self.recommended: Setting | None = None
        self.ran_out_of_time = False
        """Whether it skipped a setting to leave time for the confirmation."""
        self.long_shots = long_shots
        self._bench, self._values = bench, values
        self._current = BASELINE

    def run(self) -> None:
        """Searches, checks the winner's learning and confirms its gain, or goes on to the next best."""
        self._measure(BASELINE)
        while (
            self.gain(BASELINE) is not None and [*self.verdicts.values()].count("unjudged") < _MOST_UNJUDGED
        ):
            if not self._explore():
                continue
            promising = [setting for setting in self.ranked() if self._is_promising(setting)]
            if not promising:
                return
            winner = promising[0]
            if COMPILE in winner and self._proof_s(winner) > self._bench.left_s:
                winner = next((setting for setting in promising if COMPILE not in setting), winner)
                self.ran_out_of_time |= winner != promising[0]
            if self._learns_the_same(winner) and self._confirm(winner):
                return

    def gain(self, setting: Setting) -> float | None:
        """Returns a setting's mean gain over the baseline before any confirmation, or None if it has none."""
        own, baseline = self._gains(setting), self._gains(BASELINE)
        return fmean(own) - fmean(baseline) if own and baseline else None

    def ranked(self) -> list[Setting]:
        """Returns the measured settings that could still be recommended, the best first."""
        return sorted(filter(self._is_eligible, self.runs), key=self._score, reverse=True)

    def part(self, change: Change, setting: Setting) -> tuple[float, Setting] | None:
        """Returns what a change adds, from the nearest setting that ran with and without it, and that one."""
        parts = [
            (with_it - without, other)
            for other in self.runs
            if change in other
            and (with_it := self.gain(other)) is not None
            and (without := self.gain(other - {change})) is not None
        ]
        return min(parts, key=lambda part: len(part[1] ^ setting), default=None)

    def does_other_work(self, setting: Setting) -> bool:
        """Returns whether a measured setting's steps do other work than the baseline's."""
        return any(run.other_work is not None for run in self.runs[setting])

    def confirmed_gains(self, setting: Setting) -> list[float]:
        """Returns a setting's gain in each usable pair of its confirmation."""
        return [pair.gain for pair in self.pairs.get(setting, ()) if pair.gain is not None]

    def interval(self, setting: Setting) -> tuple[float, float] | None:
        """Returns Student's 95% interval of a setting's mean gain in its pairs, or None if they are too few.

        The test of `ab` needs five pairs however large the gain is, which would leave no time to compile.
        """
        if len(gains := self.confirmed_gains(setting)) < _FEWEST_PAIRS:
            return None
        margin = _margin(stdev(gains), len(gains))
        return fmean(gains) - margin, fmean(gains) + margin

    def has_failed(self, setting: Setting) -> bool:
        """Returns whether a setting's job failed in the search, or repeatedly in its confirmation."""
        failures = sum(pair.job_failed for pair in self.pairs.get(setting, ()))
        return failures >= _MOST_FAILURES or any(run.job_failed for run in self.runs[setting])

    def _explore(self) -> bool:
        """Measures settings until none nearby is better. Returns False if it must start again."""
        # Only the first run has a profile and counts FLOPs, so it knows the most even if it was unusable.
        baseline = next((run for run in self.runs[BASELINE] if run.available), self.runs[BASELINE][-1])
        speedups = [Change(name) for name in _RISKIEST_FIRST if name in baseline.available]
        cheap = [change for change in speedups if change != COMPILE and change not in self.left_out]
        likely = [c for c in cheap if c.name not in self.long_shots or c.name in baseline.suggested]
        failing = self._start_from(likely)
        cheap, likely = ([change for change in changes if change != failing] for changes in (cheap, likely))
        self._follow_suggestions(cheap)
        self._climb(self._values)
        self._try_values_together()
        # The user's values are the likeliest to spoil the learning, and all later runs would have them.
        if not all(map(self._learns_the_same, self._each_alone(self._current.intersection(self._values)))):
            return False
        # Each new graph would be compiled anew, so what shapes the graph is settled before compiling.
        shaping = [change for change in likely if change.name not in _OUTSIDE_THE_GRAPH]
        self._climb(self._leaving_time_to_compile(shaping) if COMPILE in speedups else shaping)
        if COMPILE not in speedups or self._has_time_to_spare():  # Two changes may have done one job.
            self._climb(change for change in shaping if change in self._current)
        self._follow_suggestions(cheap)
        if COMPILE in speedups and not self._try_compiling():
            return False
        self._follow_suggestions(cheap)
        self._climb(change for change in likely if change.name in _OUTSIDE_THE_GRAPH)
        self._try_values_in_place_of_loader()
        self._current = self.ranked()[0]
        self._climb(change for change in cheap if change not in {*likely, *self._current})
        self._settle([*cheap, *self._values])
        return True

    def _start_from(self, changes: Iterable[Change]) -> Change | None:
        """Starts with all these changes, less as many of the riskiest as it takes for the job to run.

        Returns the last that had to go, which is the one that made the job fail.
        """
        setting, failing = frozenset(changes), None
        for change in _riskiest_first(setting):
            if self._is_measured(setting) and self._is_eligible(setting):
                break
            failing = change if setting in self.runs and self.has_failed(setting) else None
            setting -= {change}
        self._current = setting
        return failing

    def _follow_suggestions(self, changes: Iterable[Change]) -> None:
        """Tries the speed-ups that the current setting's diagnosis suggests: those that others uncovered."""
        suggested = {name for run in self.runs[self._current] for name in run.suggested}
        missing = (change for change in changes if change.name in suggested and change not in self._current)
        self._climb(change for change in missing if not self._is_ruled_out(change))

    def _try_values_together(self) -> None:
        """Tries the values that gain nothing alone, and pairs that keep the work only together."""
        parts = {change: part for change in self._values if (part := self.part(change, self._current))}
        work = {change: self.runs[setting][-1].other_work for change, (_, setting) in parts.items()}
        for first, second in combinations(parts, 2):  # Such as twice the batch with half the accumulation.
            one, other = work[first], work[second]
            if one and other and first.name != second.name and abs(one + other) < LEAST_PART:
                self._move_to(_with(self._current, first, second))
        chosen = {change.name for change in self._current}
        neutral = {
            change.name: change
            for change, (part, _) in parts.items()
            if part > -LEAST_GAIN and work[change] is None and change.name not in chosen
            if change not in self.left_out
        }
        self._move_to(_with(self._current, *neutral.values()))

    def _try_values_in_place_of_loader(self) -> None:
        """Tries without `loader` the values that did little beside it, since it overrides their workers."""
        for change in self._values:
            part, setting = self.part(change, self._current) or (0, BASELINE)
            if _LOADER in setting and change not in self._current and abs(part) < LEAST_GAIN:
                self._move_to(_with(self._current - {_LOADER}, change))

    def _try_compiling(self) -> bool:
        """Tries compiling the setting that should then be fastest, and if that loses, the best so far.

        Returns False if one of them turns out not to learn the same.
        """
        self._current = best = self.ranked()[0]
        if not self._may_compile():
            return True
        likeliest, is_repaid = self._best_to_compile(), True
        for eager in dict.fromkeys((likeliest, best)):
            compiled = eager | {COMPILE}
            if not (self._has_time_for(compiled) and (eager == likeliest or self._has_time_to_spare())):
                self.ran_out_of_time = True
                break
            # To find that its learning differs only after compiling would waste two new graphs.
            is_worth_checking = (eager != best or self._is_promising(best)) and self._has_time_to_spare()
            if is_worth_checking and not self._learns_the_same(eager):
                return False
            if self._is_measured(compiled):
                before_s, after_s = (self.runs[setting][-1].whole_run_s for setting in (best, compiled))
                is_repaid = not (before_s and after_s and after_s > before_s)
            if is_repaid and self.ranked()[0] == compiled:
                self._current = compiled
                break
        if not is_repaid:
            self.left_out.add(COMPILE)
        return True

    def _best_to_compile(self) -> Setting:
        """Returns the best setting, or one with more changes whose gain a slow host hides.

        bf16 can halve the GPU's work and still lengthen the step, as the host has more kernels to launch.
        """

        def hoped(setting: Setting) -> float:
            hidden_gain = max(run.hidden_gain for run in self.runs[setting])
            return self._score(setting) + min(hidden_gain, _MOST_HIDDEN_GAIN)

        ranked = self.ranked()
        return max((setting for setting in ranked if ranked[0] <= setting), key=hoped)

    def _settle(self, changes: Sequence[Change]) -> None:
        """Tries the changes again around the best setting, and repeats the runs of close calls.

        A single run, even the baseline's, may lead only by luck or because the host has since slowed.
        """
        visited = set()
        while len(self.runs) > 1 and (best := self.ranked()[0]) not in visited:
            visited.add(best)
            self._current = best
            if len(self._gains(best)) < 2 and self._has_time_for(best):
                self._measure(best)  # This shows the noise too.
            for change in (*_riskiest_first(best), *changes):
                if change in self._current or not self._is_ruled_out(change):
                    self._move_to(_toggled(self._current, change), repeats_close_calls=True)

    def _is_ruled_out(self, change: Change) -> bool:
        """Returns whether adding a change is known not to help. A faster setting may uncover its gain."""
        tried = [setting for setting in self.runs if change in setting]
        if not any(map(self._is_eligible, tried)):
            return bool(tried)
        if not (found := self.part(change, self._current)):
            return False
        part, setting = found
        rival = next((other for other in self._current if other.name == change.name), None)
        to_beat, rivals_setting = (rival and self.part(rival, self._current)) or (LEAST_PART, None)
        then, now = self.gain(setting - {change}) or 0, self.gain(self._current) or 0
        is_as_fast = abs(now - then - (to_beat if rivals_setting else 0)) < LEAST_GAIN
        return part < to_beat - (1.5 * self._noise() if is_as_fast else 3 * LEAST_GAIN)

    def _climb(self, changes: Iterable[Change]) -> None:
        """Adds or removes each change in turn, wherever that is better."""
        for change in changes:
            self._move_to(_toggled(self._current, change))

    def _move_to(self, setting: Setting, repeats_close_calls: bool = False) -> None:
        """Measures a setting if there is time, and makes it the current one if it is better."""
        if setting & self.left_out or not (self._is_measured(setting) and self._is_eligible(setting)):
            return
        while repeats_close_calls and (fewer := self._to_repeat(setting, self._current)) is not None:
            self._measure(fewer)
        eligible = filter(self._is_eligible, (self._current, setting))  # A repeat may have failed.
        self._current = max(eligible, key=self._score, default=BASELINE)

    def _to_repeat(self, *settings: Setting) -> Setting | None:
        """Returns the one of two settings to run again, if noise could have decided between them."""
        fewer = min(settings, key=lambda setting: len(self.runs[setting]))
        error = self._noise() * math.sqrt(sum(1 / len(self._gains(setting)) for setting in settings))
        is_close = abs(self._score(settings[0]) - self._score(settings[1])) < error
        return (
            fewer
            if is_close and len(self.runs[fewer]) < _MOST_REPEATS and self._has_time_for(fewer)
            else None
        )

    def _is_measured(self, setting: Setting) -> bool:
        """Returns whether a setting has run, after running it if there is time."""
        if setting not in self.runs and self._has_time_for(setting):
            self._measure(setting)
        self.ran_out_of_time |= setting not in self.runs
        return setting in self.runs

    def _measure(self, setting: Setting) -> None:
        """Runs a setting once more. A trial that is unusable through no fault of the job's is repeated."""
        for _ in range(_MOST_UNUSABLE):
            if (number := len(self.runs.get(setting, ()))) >= MOST_RUNS:
                return
            run = self._bench.run(setting, number)
            self.runs.setdefault(setting, []).append(run)
            if run.gain is not None or run.job_failed:
                return

    def _learns_the_same(self, setting: Setting) -> bool:
        """Checks a setting's learning. If that isn't the baseline's, it finds the change to leave out."""
        if self._verdict(setting) in SAME_LEARNING:
            return True
        guilty = (one for one in self._each_alone(setting) if self._verdict(one) not in SAME_LEARNING)
        self.left_out.update(next(guilty, _riskiest_first(setting)[:1]))
        return False

    def _each_alone(self, setting: Setting) -> Iterator[Setting]:
        """Yields each change by itself, the riskiest first, unless it keeps the work only with another."""
        for change in _riskiest_first(setting):
            part = self.part(change, BASELINE) if change.value is not None else None
            if not (part and self.does_other_work(part[1])):
                yield frozenset({change})

    def _verdict(self, setting: Setting) -> str:
        if setting not in self.verdicts:
            self.verdicts[setting] = self._bench.learning(setting)
        return self.verdicts[setting]

    def _confirm(self, setting: Setting) -> bool:
        """Runs fresh pairs until they show the gain, or show none. Returns False if the job fails in them."""
        pairs = self.pairs.setdefault(setting, [])
        while len(pairs) < _MOST_PAIRS:
            pairs.append(self._bench.pair(setting, sum(map(len, self.pairs.values()))))
            self.recommended = None
            if pairs[-1].has_diverged:
                self.verdicts[setting] = "differs"
                self.left_out.update(_riskiest_first(setting)[:1])
                return False
            if self.has_failed(setting):
                return False
            if not (interval := self.interval(setting)):
                continue
            if is_shown := fmean(interval) >= LEAST_GAIN and interval[0] > 0:
                self.recommended = setting
            needs_narrowing = (
                interval[1] - interval[0] > 2 * LEAST_GAIN and len(pairs) < _MOST_NARROWING_PAIRS
            )
            is_settled = fmean(interval) < LEAST_GAIN or (is_shown and not needs_narrowing)
            if is_settled and len(self.confirmed_gains(setting)) >= _USUAL_PAIRS:
                break
            if is_shown and self._pair_s(setting) > self._bench.left_s:
                break
        return True

    def _gains(self, setting: Setting) -> list[float]:
        return [run.gain for run in self.runs.get(setting, ()) if run.gain is not None]

    def _score(self, setting: Setting) -> float:
        return fmean(self._gains(setting)) - LEAST_PART * len(setting)

    def _noise(self) -> float:
        """Returns the standard deviation of a run. The usual one counts as one repeat."""
        repeated = [gains for gains in map(self._gains, self.runs) if len(gains) > 1]
        squares = sum((gain - fmean(gains)) ** 2 for gains in repeated for gain in gains)
        return math.sqrt((_USUAL_NOISE**2 + squares) / (1 + sum(len(gains) - 1 for gains in repeated)))

    def _is_eligible(self, setting: Setting) -> bool:
        is_out = setting & self.left_out or self.has_failed(setting) or self.does_other_work(setting)
        return setting == BASELINE or bool(self._gains(setting) and not is_out)

    def _is_promising(self, setting: Setting) -> bool:
        """Returns whether a setting is worth confirming. Noise may have hidden a little of its gain."""
        return (self.gain(setting) or 0) >= LEAST_GAIN - LEAST_PART and self._score(setting) > self._score(
            BASELINE
        )

    def _has_time_for(self, setting: Setting) -> bool:
        """Returns whether a run of this setting leaves the time to prove the best one so far."""
        best = self.ranked()[0]
        run_s = self._warm_run_s(setting) + self._new_graph_s(setting, self.runs)
        margin = 1 if COMPILE in setting - best else _TIME_MARGIN  # Compiling is worth the risk.
        return run_s + margin * self._proof_s(best) * self._is_promising(best) <= self._bench.left_s

    def _has_time_to_spare(self) -> bool:
        """Returns whether there is time for more than compiling the best setting and proving that."""
        return _TIME_MARGIN * self._compiling_s() <= self._bench.left_s

    def _leaving_time_to_compile(self, changes: Sequence[Change]) -> Sequence[Change]:
        """Returns the last of these changes, or all: as many as can be tried without giving up compiling.

        Compiling can gain far more than taking a change away, and the last are the likeliest to be idle.
        """
        run_s, spare_s = self._warm_run_s(self._current), self._bench.left_s - self._compiling_s()
        can_compile = self._may_compile() and spare_s >= -run_s  # Compiling may be quicker than is assumed.
        if can_compile and self._is_promising(self._current) and spare_s < len(changes) * run_s:
            self.ran_out_of_time = True
            return changes[len(changes) - int(max(0, spare_s) / run_s) :]
        return changes

    def _may_compile(self) -> bool:
        return COMPILE not in self.left_out and not self.runs[self.ranked()[0]][-1].mostly_waits

    def _compiling_s(self) -> float:
        """Returns how long it should take to run the best setting to compile, and to prove its gain."""
        compiled = self._best_to_compile() | {COMPILE}
        run_s = self._warm_run_s(compiled) + self._new_graph_s(compiled, self.runs)
        return run_s + self._proof_s(compiled)

    def _proof_s(self, setting: Setting) -> float:
        """Returns how long a setting's learning check and confirmation should take."""
        baseline_s, own_s = (self._warm_run_s(one, is_learning_run=True) for one in (BASELINE, setting))
        learning_s = own_s + self._new_graph_s(setting, self.verdicts) + 2 * baseline_s * (not self.verdicts)
        return self._pairs_needed() * self._pair_s(setting) + learning_s * (setting not in self.verdicts)

    def _pairs_needed(self) -> int:
        """Returns how many pairs should show the best gain so far, at the noise so far."""
        gain, pair_noise = self.gain(self.ranked()[0]) or 0, math.sqrt(2) * self._noise()
        counts = range(_FEWEST_PAIRS if gain >= _TWO_PAIRS_GAIN else _USUAL_PAIRS, _MOST_NARROWING_PAIRS)
        # The deviation of so few pairs is often twice the true one.
        return next((n for n in counts if _margin(2 * pair_noise, n) < max(gain, LEAST_GAIN)), counts.stop)

    def _pair_s(self, setting: Setting) -> float:
        return self._warm_run_s(BASELINE) + self._warm_run_s(setting)

    def _warm_run_s(self, setting: Setting, is_learning_run: bool = False) -> float:
        """Returns how long a run takes once the compiler's cache has its graph, going by the nearest one."""
        nearest = min(filter(self._gains, self.runs), key=lambda other: len(other ^ setting))
        usable = (run for run in self.runs[nearest] if run.gain is not None)
        run_s = fmean(
            run.cost_s - max(0, run.compile_s - _WARM_COMPILE_S) - run.later_steps_s * is_learning_run
            for run in usable
        )
        return run_s + _WARM_COMPILE_S * (COMPILE in setting - nearest)

    def _new_graph_s(self, setting: Setting, cached: Iterable[Setting]) -> float:
        """Returns how much longer a run takes if none of the `cached` settings has compiled its graph."""
        if any(all(change.name in _OUTSIDE_THE_GRAPH for change in other ^ setting) for other in cached):
            return 0
        alike = (runs for other, runs in self.runs.items() if COMPILE not in other ^ setting)
        cold_s = max((run.compile_s for runs in alike for run in runs), default=_COLD_COMPILE_S)
        return max(0, cold_s - _WARM_COMPILE_S)


def _margin(deviation: float, pairs: int) -> float:
    """Returns half of Student's 95% interval for the mean of so many pairs."""
    return float(stdtrit(pairs - 1, 0.975)) * deviation / math.sqrt(pairs)


def _with(setting: Setting, *changes: Change) -> Setting:
    """Returns the setting with these changes, in place of any other values of their variables."""
    names = {change.name for change in changes}
    return frozenset((*(change for change in setting if change.name not in names), *changes))


def _toggled(setting: Setting, change: Change) -> Setting:
    return setting - {change} if change in setting else _with(setting, change)


def _riskiest_first(setting: Setting) -> list[Change]:
    return sorted(setting, key=lambda c: (_RISKIEST_FIRST.index(c.name) if c.value is None else -1, c.name))
