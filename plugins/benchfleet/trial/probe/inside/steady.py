"""The rule for which steps are steady. The probe stops by it, and the host works out its figures by it.

A rate is work over wall-clock time, across whole cycles of the steady state. Time is left out only when it
has a name.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from .steps import (
    COMPILING,
    COUNTING,
    GENERATING,
    PAUSES,
    RARE_KIND,
    Step,
    count_kinds,
    mean_per_step,
    weighted_quantile,
)

_WINDOW = 5
_LEAST_TOLERANCE, _BATCH_TOLERANCE = 0.05, 0.1
_LEAST_UNPAUSED_SHARE = _LEAST_STAGE_SHARE = 0.25
# Generating that comes every few steps is rollouts. Samples that are only shown come far more seldom.
_LEAST_UNPAUSED_SHARES = {COUNTING: 0, GENERATING: 0.975}
_NEVER_RESUMED = (COMPILING, COUNTING, GENERATING)  # These can fall anywhere in a step.
_SLOW_RATIO, _NOTABLE_WAIT_SHARE = 1.5, 0.1
_MOST_PREFETCHED_STEPS = 32  # Sixteen workers hold two batches each.
_BLOCKS, _T_95 = 10, 2.262  # Student's t for a two-sided 95% interval, with nine degrees of freedom.


class SteadyState(NamedTuple):
    """One rank's steps after the warm-up, and which of them rates are taken from."""

    window: Sequence[Step] = ()
    """Every step from the end of the warm-up."""
    steps: Sequence[Step] = ()
    """The steps that rates come from. Each is weighted to stand for the paused steps of its kind too."""
    left_out: Sequence[str] = ()
    """The pauses that are left out. Any other is in most steps, and so counts as part of them."""

    @property
    def step_s(self) -> float:
        """The mean time of a steady step."""
        return mean_per_step(self.steps, lambda step: step.time_s)

    @property
    def paused_s(self) -> dict[str, float]:
        """The time lost to each pause: how much longer its steps took than steady ones."""
        paused_s, step_s = dict.fromkeys(self.left_out, 0.0), self.step_s
        for step in self.window:
            if step.pause in paused_s:
                paused_s[step.pause] += (step.time_s - step_s) * step.steps
        return {pause: time_s for pause, time_s in paused_s.items() if time_s > 0}

    def among(self, timed: Sequence[Step]) -> Sequence[Step]:
        """Returns the steady steps of any rank of the same job."""
        first, last = (self.window[0].number, self.window[-1].number) if self.window else (1, 0)
        return _reweighted([step for step in timed if first <= step.number <= last], self.left_out)


def with_shared_pauses(by_rank: Sequence[Sequence[Step]]) -> list[list[Step]]:
    """Returns each rank's steps with the pauses of all, since the others wait for one that pauses."""
    pauses = {
        step.number: step.pause for timed in by_rank[::-1] for step in timed if step.pause and step.steps == 1
    }
    return [
        [step._replace(pause=pauses.get(step.number)) if step.steps == 1 else step for step in timed]
        for timed in by_rank
    ]


def steady_state(timed: Sequence[Step]) -> SteadyState:
    """Returns the steady state of one rank's steps, which is empty if they are too few."""
    # The first step has no start, and the probe sets itself up in the second.
    steps = [step for step in main_stage(timed)[1:] if step.number > 2]
    left_out = _left_out(steps)
    if not (unpaused := [step for step in steps if step.pause not in left_out]):
        return SteadyState()
    warm = _after_fast_start(_after_warm_up(_after_head_start(_after_new_shapes(_at_full_batch(unpaused)))))
    last = steps[-1] if warm[-1] is unpaused[-1] else warm[-1]
    window = _whole_cycles([step for step in steps if warm[0].number <= step.number <= last.number], left_out)
    return SteadyState(window, _reweighted(window, left_out), left_out)


def main_stage(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps of the last model that ran for long, where a script has several in turn.

    Taking the longest would choose between two equal ones by chance, and differently from night to night.
    """
    lasting = _lasting(usual_times_s(steps, lambda step: step.stage))
    main = next((step.stage for step in reversed(steps) if step.stage in lasting), None)
    indexes = [index for index, step in enumerate(steps) if step.stage == main]
    return steps[indexes[0] : indexes[-1] + 1] if indexes else ()


def usual_times_s(steps: Sequence[Step], key: Callable[[Step], Any]) -> dict[Any, float]:
    """Returns how long each group of steps took, without its first, its pauses and its stalls."""
    groups: dict[Any, list[Step]] = defaultdict(list)
    for step in steps:
        groups[key(step)].append(step)
    times_s = {}
    for name, (_, *others) in groups.items():
        unpaused = [step for step in others if not step.pause] or others
        usual_s = weighted_quantile(((step.time_s, step.steps) for step in unpaused), 0.5) if others else 0
        times_s[name] = usual_s * sum(step.steps for step in others)
    return times_s


def error_pct(steps: Sequence[Step]) -> float:
    """Returns half of the mean step time's 95% interval, by batch means, as neighbours are correlated."""
    size = len(steps) // _BLOCKS
    if size < 2:
        return float("inf")
    latest = steps[-size * _BLOCKS :]
    means_s = [
        mean_per_step(latest[n * size : (n + 1) * size], lambda step: step.time_s) for n in range(_BLOCKS)
    ]
    return float(100 * _T_95 * stdev(means_s) / _BLOCKS**0.5 / fmean(means_s))


def _left_out(steps: Sequence[Step]) -> list[str]:
    """Returns the pauses to leave out. If nearly all steps have one, it is part of training and is kept."""
    counts: dict[str | None, float] = dict.fromkeys((None, *PAUSES), 0)
    for step in steps:
        counts[step.pause] += step.steps
    left_out, remaining = [], sum(counts.values())
    for pause in PAUSES:
        others = remaining - counts[pause]
        if others >= _LEAST_UNPAUSED_SHARES.get(pause, _LEAST_UNPAUSED_SHARE) * remaining:
            left_out.append(pause)
            remaining = others
    return left_out


def _late(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps of the last third of the time, which show what the steady state is like."""
    elapsed_s = list(accumulate(step.time_s * step.steps for step in steps))
    count = sum(time_s > 2 / 3 * elapsed_s[-1] for time_s in elapsed_s)
    return steps[-max(count, len(steps) // 10, _WINDOW) :]


def _lasting(times_s: dict[Any, float]) -> list[Any]:
    """Returns the names of the groups that took at least a quarter as long as the longest."""
    least_s = _LEAST_STAGE_SHARE * max(times_s.values(), default=0)
    return [name for name, time_s in times_s.items() if time_s >= least_s]


def _samples(step: Step) -> float:
    return step.model.samples or step.loader.samples


def _at_full_batch(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps without those at either end whose batches are unlike the real work's.

    A batch can ramp up at the start. At the end, a script can call its model on one sample to export it.
    """
    lasting = _lasting(usual_times_s(steps, _samples))
    fits = _fits(steps, min(lasting), max(lasting))
    last = steps[len(steps) - fits[::-1].index(True) - 1].number
    if True not in _lasting(usual_times_s(steps, lambda step: step.number > last)):
        steps = [step for step in steps if step.number <= last]
    late = _late(steps)
    fits = _fits(
        steps, *(weighted_quantile(((_samples(step), 1) for step in late), share) for share in (0.1, 0.9))
    )
    if len(lengths := {step.model.positions for step in late}) == 1:  # The text's length can ramp up too.
        fits = [fit and step.model.positions in lengths for fit, step in zip(fits, steps)]
    settled = (n for n in range(len(steps)) if fits[n] and fmean(fits[n : n + 2 * _WINDOW]) > 0.5)
    return steps[min(next(settled, 0), len(steps) - len(late)) :]


def _fits(steps: Sequence[Step], least: float, most: float) -> list[bool]:
    """Returns whether each step's samples are within these limits, give or take the tolerance."""
    least, most = least * (1 - _BATCH_TOLERANCE), most * (1 + _BATCH_TOLERANCE)
    return [least <= _samples(step) <= most for step in steps]


def _after_new_shapes(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps after any in the first third that was slow only because it was the first of its kind.

    cuDNN can take a second to choose its algorithms for a new shape, such as an epoch's last batch has.
    """
    by_kind: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        if len(step.kinds) == 1:
            by_kind[next(iter(step.kinds))].append(index)
    slow_firsts = (
        first
        for first, *later in by_kind.values()
        if later
        and 0 < first < len(steps) / 3
        and steps[first].time_s - steps[first].wait_s
        > _SLOW_RATIO * max(steps[index].time_s for index in later)
    )
    return steps[max(slow_firsts, default=-1) + 1 :]


def _after_head_start(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps from the first that waited for data, if waiting began late and then went on.

    Workers fill their queue during the slow first steps, so a loader that can't keep up doesn't show at once.
    """
    late = _late(steps)
    usual_s = weighted_quantile(((step.wait_s, step.wait_s) for step in late), 0.5)
    least_s = max(usual_s / 2, _NOTABLE_WAIT_SHARE * mean_per_step(late, lambda step: step.time_s))
    waited = [n for n, step in enumerate(steps) if step.wait_s > least_s]
    gaps = [later - earlier for earlier, later in zip(waited, [*waited[1:], len(steps)])]
    is_head_start = len(waited) > 2 and waited[0] > max(*gaps, _WINDOW)
    return steps[min(waited[0], len(steps) - len(late)) :] if is_head_start else steps


def _after_warm_up(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps from the first that, like those just after it, is as fast as the late ones."""
    times_s = [step.time_s for step in steps]
    late_s = times_s[-len(_late(steps)) :]
    level_s = median(late_s)
    limit_s = level_s + max(_LEAST_TOLERANCE * level_s, 3 * median(abs(s - level_s) for s in late_s))
    settled = (n for n, s in enumerate(times_s) if max(s, median(times_s[n : n + _WINDOW])) <= limit_s)
    # Where the loader stalls every few steps, starting on a fast one must not cost most of the run.
    return steps[min(next(settled, 0), len(steps) - len(late_s)) :]


def _after_fast_start(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps without a short first stretch that is somewhat faster than any later one.

    Steps on prefetched batches don't yet compete with the loader for the host. A longer or larger change of
    speed is a drift, which a finding tells of, and a speed that comes back is part of a cycle.
    """
    times_s = [step.time_s for step in steps]
    level_s = median(step.time_s for step in _late(steps))

    def usual_s(first: int) -> float:
        return median(times_s[first : first + _WINDOW])

    if not (1 + 2 * _LEAST_TOLERANCE) * (early_s := usual_s(0)) < level_s < _SLOW_RATIO * early_s:
        return steps
    fast_s = early_s + (level_s - early_s) / 4
    last = max(n for n in range(max(len(steps) - _WINDOW, 1)) if usual_s(n) <= fast_s) + _WINDOW // 2
    return steps[last + 1 :] if last < min(_MOST_PREFETCHED_STEPS, len(steps) / 3) else steps


def _whole_cycles(window: Sequence[Step], left_out: Sequence[str]) -> Sequence[Step]:
    """Returns the window cut to whole cycles, if slow steps come at a regular interval, as rollouts do."""
    unpaused = [step for step in window if step.pause not in left_out]
    limit_s = _SLOW_RATIO * weighted_quantile(((step.time_s, step.steps) for step in unpaused), 0.25)
    slow = [step.number for step in unpaused if step.time_s > limit_s]
    gaps = [later - earlier for earlier, later in zip(slow, slow[1:])]
    if not gaps or any(step.steps > 1 for step in window):
        return window
    # A paused step can hide a slow one, so gaps of several periods fit too.
    period = Counter(gaps).most_common(1)[0][0]
    is_regular = fmean(gap % period == 0 for gap in gaps) >= 0.75 and 2 * period * len(slow) >= len(window)
    cut = window[len(window) % period :]
    return cut if is_regular and any(step.pause not in left_out for step in cut) else window


def _reweighted(window: Sequence[Step], left_out: Sequence[str]) -> Sequence[Step]:
    """Returns the steps that rates are taken from, in the same mix of kinds as the whole window has.

    An unpaused step is weighted to stand for the paused ones of its kind. A paused step that is like no other
    stands for itself, with its time from where its pause ended: in a short epoch, it is much of the work.
    """
    unpaused = [step for step in window if step.pause not in left_out]
    usual = count_kinds(unpaused).keys() - {RARE_KIND}
    wait_s = mean_per_step(unpaused, lambda step: step.wait_s) if unpaused else 0
    kept = []
    for step in window:
        if step.pause not in left_out:
            kept.append(step)
        elif step.resumed_s and step.pause not in _NEVER_RESUMED and usual.isdisjoint(step.kinds):
            kept.append(step._replace(time_s=step.resumed_s + wait_s, wait_s=wait_s, pause=None, times_s=()))
    in_window, in_kept = count_kinds(window), count_kinds(kept)
    weighted = []
    for step in kept:
        kinds = {kind: count * in_window[kind] / in_kept[kind] for kind, count in step.kinds.items()}
        weighted.append(step._replace(steps=sum(kinds.values()), kinds=kinds))
    return weighted
