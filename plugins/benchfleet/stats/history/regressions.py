"""The one rule for whether a regression is open. Queries, pages, alerts and gates only read its answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from benchfleet.schema.metrics import Metric
from benchfleet.stats.history.fit import TO_DOUBT, TO_REOPEN
from benchfleet.stats.history.histories import from_level, to_levels
from benchfleet.stats.history.levels import LASTING_NIGHTS
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.steps import Segments, Step

State = Literal["open", "accepted", "undone"]


class Baseline(NamedTuple):
    """A level that later nights are measured from."""

    level: float
    nights: float = math.inf
    """How many it is the mean of. It is infinite for a level whose own error is not to be counted."""


@dataclass
class Regression:
    """A step for the worse. Its baseline is the level before it, or an accepted one that it outgrew."""

    state: State
    baseline: Baseline


class Standing(NamedTuple):
    """Where a history stands after all its steps."""

    regressions: dict[Step, Regression]
    level_now: float
    baselines: list[Baseline]
    """The level that was last accepted, and that before each regression since."""


def decide_regressions(segments: Segments, accepted_levels: Mapping[Step, float]) -> Standing:
    """Returns which of a history's steps are regressions, and whether each is open, accepted or undone.

    - A step for the worse is **open** until one of the following holds. A partial fix leaves it open, and it
      is measured up to the history's level now, so small steps add up.
    - It is **undone** once a lasting step brings the level back to its baseline, within noise or
      `least_step`. A provisional step for the better counts for nothing.
    - It is **accepted** if it or a later step was. The accepted level is then the baseline, and an accepted
      step that grows clearly past that level is open again.

    A metric with no direction must stay where it was: a step either way is a regression, unless one is open
    already. A share has only the rises that still stand. A correction of benchfleet's own method is no step.
    """
    history, metric = segments.history, segments.history.metric
    regressions: dict[Step, Regression] = {}
    baselines, level_now = list[Baseline](), math.nan
    for step in segments.steps:
        (before, after), nights = step.levels, step.end - step.night
        open_ones = {earlier: one for earlier, one in regressions.items() if one.state == "open"}
        origin = next((one.baseline.level for one in open_ones.values()), before)
        is_worse = _worse_by(metric, origin, after) > _worse_by(metric, origin, before)
        if step.provisional and not is_worse:
            level_now = before
            break
        level_now = after
        # A level that has not settled may still be getting worse, which its mean would understate.
        latest = history.raw_levels.item(-1)
        if step.provisional and not metric.is_share and (latest - after) * (after - before) > 0:
            level_now, nights = latest, 1

        if not is_worse:
            for earlier, regression in open_ones.items():
                margin = segments.margin(TO_DOUBT, nights, regression.baseline.nights)
                if _worse_by(metric, regression.baseline.level, after) <= max(margin, segments.least_step):
                    regression.state = "accepted" if earlier in accepted_levels else "undone"
        elif metric.better or not open_ones:
            baselines.append(Baseline(before, step.night - step.start))
            regressions[step] = Regression("open", baselines[-1])

        if step in accepted_levels:
            baselines = [Baseline(accepted_levels[step])]
            for regression in regressions.values():
                regression.state = "accepted" if regression.state == "open" else regression.state
            growth = math.copysign(1, after - before) * (level_now - accepted_levels[step])
            can_grow = is_worse and not metric.is_share and growth > segments.least_step
            # The accepted size may have been that of a single night.
            if can_grow and growth > segments.margin(TO_REOPEN, nights, baseline_nights=1):
                regressions[step] = Regression("open", baselines[0])
    return Standing(regressions, level_now, baselines)


def accepted_level(step: Step, host: str | None, marks: Sequence[Mark]) -> float:
    """Returns the level after a step on this host, had it kept the largest size at which it was accepted."""
    history, metric, levels = step.history, step.history.metric, []
    before = from_level(metric, step.levels[0])
    for mark in marks:
        is_difference = mark.change_pct is None or metric.is_share
        size = mark.difference or 0 if is_difference else before * (mark.change_pct or 0) / 100
        levels.append(float(to_levels(metric, np.array(before + size))))
        if mark.host != host:
            # A fleet's change is stored with one host's size, and this host's may have been larger.
            first_nights = history.raw_levels[step.night :][: 1 if mark.provisional else LASTING_NIGHTS]
            levels.append(float(np.median(first_nights)))
    return max(levels, key=lambda level: _worse_by(metric, step.levels[0], level))


def _worse_by(metric: Metric, baseline: float, level: float) -> float:
    """Returns how much worse a level is than a baseline. With no direction, that is their distance."""
    return metric.worse_sign * (level - baseline) if metric.better else abs(level - baseline)
