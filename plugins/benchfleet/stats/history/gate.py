"""Whether the histories give evidence that all is well."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from benchfleet.schema.metrics import SHARES, Metric, judged_metrics, own_names
from benchfleet.stats.groups import group_numbers
from benchfleet.stats.history.changes import Change, Names
from benchfleet.stats.history.corrections import Methods
from benchfleet.stats.history.histories import History, from_level, to_levels
from benchfleet.stats.history.levels import LASTING_NIGHTS, LEAST_NOISE
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.pools import host_histories
from benchfleet.stats.history.steps import (
    DOUBT_CHANCE,
    LEAST_DOUBTFUL_RISE_PCT,
    Step,
    noise_around_levels,
    standing_rises,
    steps_in,
)
from benchfleet.stats.trials import MACHINE, prepare_trials

# MERGED doubts:
# Whether a history's latest nights are within a gate's threshold, which its steps alone don't show.

DOUBTFUL_NIGHT_SIGMAS = 3.0

HistoryKey = tuple[str, str | None, str, str | None]
"""A history's id, host, metric and unit."""


@dataclass(frozen=True)
class Doubt:
    """Why a gate can't pass. If it `is_regression`, the gate fails whatever else is allowed."""

    words: str
    is_regression: bool = False


class Baseline(NamedTuple):
    level: float
    nights: float
    """How many it is the mean of. Infinite if its own error is not to be counted."""


def by_history(changes: Iterable[Change]) -> dict[HistoryKey, list[Change]]:
    found: dict[HistoryKey, list[Change]] = {}
    for change in changes:
        key = change.history_id, change.host, change.metric, change.definition.unit
        found.setdefault(key, []).append(change)
    return found


def counted(changes: Sequence[Change]) -> list[Change]:
    """Those of one history that a gate believes: one good night doesn't clear a regression."""
    return [change for change in changes if change.worse is not False or not change.provisional]


def measured_from(changes: Sequence[Change]) -> list[Change]:
    """One history's changes that a gate measures from, oldest first. Only the first can be accepted."""
    found = [change for change in counted(changes) if not change.is_correction]
    found = found[max((place for place, change in enumerate(found) if change.accepted), default=0) :]
    if found and found[0].worse is None:  # With no direction, the way back must not count as a second move.
        return found[: 1 + found[0].accepted]
    return [change for change in found if change.worse]


def move_from(metric: Metric, before: float, after: float) -> str:
    if metric.scale:
        return " ".join(filter(None, [f"{after - before:+.4g}", metric.unit]))
    return f"{100 * (after / before - 1):+.1f}%"


class Threshold:
    """A gate's threshold, with the `changes` found at `least_pct`, which say what it is measured from."""

    def __init__(
        self, pct: float, least_pct: float, changes: Iterable[Change], accepted: Sequence[Mark] = ()
    ) -> None:
        self._pct, self._least_step = max(pct, least_pct), math.log1p(least_pct / 100)
        self._changes, self._accepted = by_history(changes), accepted

    def doubt(self, history: History, key: HistoryKey) -> Doubt | None:
        steps, metric = steps_in(history, self._least_step), history.metric
        if metric.is_share:
            return None if steps else _doubt_about_share(history)
        cuts = [step.night for step in steps if not step.provisional]
        is_sudden = len(cuts) < len(steps)
        settled = history.levels[: steps[-1].night] if is_sudden else history.levels
        noise, freedom = noise_around_levels(settled, cuts)
        baselines = self._baselines(history, steps, self._changes.get(key, []))
        if not baselines:
            return None
        latest = history.raw_levels[-1]
        metric = metric.opposing(latest - baselines[0].level)
        level, nights = min(baselines, key=lambda baseline: metric.worse_sign * baseline.level)

        def past_threshold(later_level: float) -> str | None:
            before, after = from_level(metric, level), from_level(metric, later_level)
            is_past = metric.worse_by_pct(after - before, before) > self._pct
            return move_from(metric, before, after) if is_past else None

        stands_out = abs(latest - level) > DOUBTFUL_NIGHT_SIGMAS * noise
        if (is_sudden or stands_out) and (move := past_threshold(latest)):
            words = f"{metric.name} is {move} from its baseline on its latest night"
            if is_sudden and stands_out:
                return Doubt(words, is_regression=True)
            return Doubt(f"{words}, and it is too early to tell if that lasts")
        if is_sudden:
            return None
        recent = history.levels[-LASTING_NIGHTS:].mean()
        if move := past_threshold(recent):
            return Doubt(f"{metric.name} is {move} from its baseline over its latest nights")
        if metric.scale and noise <= LEAST_NOISE:  # A count that stays at 0 hides nothing.
            return None
        margin = stdtrit(freedom, 0.95) * noise * math.sqrt(1 / LASTING_NIGHTS + 1 / nights)
        if move := past_threshold(recent + metric.worse_sign * margin):
            return Doubt(f"{metric.name} is so noisy that its latest nights could hide a change of {move}")
        return None

    def _baselines(self, history: History, steps: list[Step], changes: list[Change]) -> list[Baseline]:
        """The level before each change for the worse, the level that was accepted, and the current one."""
        starts = (change.first_at for change in changes if not change.is_correction)
        step_of = dict(zip(starts, steps, strict=True))
        found = []
        for change in measured_from(changes):
            step = step_of[change.first_at]
            if change.accepted:
                found.append(Baseline(self._accepted_level(step, change), math.inf))
            else:
                found.append(Baseline(step.levels[0], step.night - step.start))
        if not (steps and steps[-1].provisional):
            current = history.levels[steps[-1].night if steps else 0 :]
            earlier = current[:-LASTING_NIGHTS]
            is_long = len(earlier) >= LASTING_NIGHTS
            found.append(
                Baseline(earlier.mean(), len(earlier)) if is_long else Baseline(current.mean(), math.inf)
            )
        return found

    def _accepted_level(self, step: Step, change: Change) -> float:
        """The step as large as it was when accepted: later nights may have made it grow since."""
        history, metric, levels = step.history, step.history.metric.opposing(change.difference), []
        before = from_level(metric, step.levels[0])
        for mark in filter(change.identity.matches, self._accepted):
            size = (mark.difference or 0) if mark.change_pct is None else before * mark.change_pct / 100
            levels.append(float(to_levels(metric, np.array(before + size))))
            if mark.host != change.host:
                # A fleet's change is stored with one host's size, and this host's may have been larger.
                first_nights = history.raw_levels[step.night :][: 1 if mark.provisional else LASTING_NIGHTS]
                levels.append(float(np.median(first_nights)))
        return max(levels, key=lambda level: metric.worse_sign * level)


def _doubt_about_share(history: History) -> Doubt | None:
    name = history.metric.name
    if rises := standing_rises(history, DOUBT_CHANCE)[1:]:
        return Doubt(f"{name} may have risen since {history.started_at(rises[0]):%Y-%m-%d}")
    usual_pct = 100 * np.average(history.levels[:-1], weights=history.counts[:-1])
    latest_pct = 100 * history.levels[-1]
    if usual_pct < LEAST_DOUBTFUL_RISE_PCT < latest_pct - usual_pct:
        return Doubt(f"{name} is {latest_pct:.0f} on its latest night, and was {usual_pct:.0f}")
    return None


# MERGED coverage:
# Where finding no change says nothing, because the trials could not have shown one.

FEWEST_NIGHTS = 2 * LASTING_NIGHTS


@dataclass(frozen=True)
class Coverage:
    """One history on one host. `gap` is why a change could go unseen. `peers` are other hosts without one."""

    history_id: str
    suite: str | None
    job: str | None
    parameters: str | None
    tuning: str | None
    host: str | None
    last_at: datetime | None
    gap: str | None
    peers: int
    doubt: Doubt | None
    """About its latest nights, if a threshold was given."""
    node: str | None


def coverage(
    results: pd.DataFrame,
    metrics: Sequence[str],
    threshold: Threshold | None = None,
    all_needed: bool = False,
    by_node: bool = False,
) -> list[Coverage]:
    """Every metric that a case ever measured on a host needs enough nights there, its latest among them.

    If they are `all_needed`, so does a metric that it never measured.
    With a gate's threshold, the latest nights must also show that nothing has got worse by more than that.
    """
    trials = prepare_trials(results)
    if trials.empty:
        return []
    if by_node:  # A trial that a pool never gave a node says nothing of any.
        is_pool = trials["host"].isin(trials["host"][trials["nodes"].notna()].unique())
        trials = trials[trials["nodes"].notna() | ~is_pool | trials["usable"]].reset_index(drop=True)
    keys = ["history_id", *(MACHINE if by_node else ["host"])]
    owners = trials.groupby(keys, dropna=False, sort=False).ngroup().to_numpy()
    judged = judged_metrics(metrics, own_names(trials.columns))
    measured = trials[[metric.column for metric in judged]].notna().groupby(owners).any().to_numpy()
    names = Names(trials)
    nights = trials["night"].where(trials["night_at"].notna(), -1)
    latest_rows = nights[::-1].groupby(owners[::-1]).idxmax().to_numpy()
    latest, night_of = trials.iloc[latest_rows], nights.to_numpy()

    is_current: dict[tuple[int, str], bool] = {}
    doubts: dict[int, Doubt] = {}
    shares = [] if threshold is None else [SHARES["failed_pct"], SHARES["missed_target_pct"]]
    for fleet in host_histories(trials, [*judged, *shares], by_node):
        for history in (history for history in fleet if len(history.levels) >= FEWEST_NIGHTS):
            key = owner, _ = int(owners[history.last_rows[-1]]), history.metric.name
            ran_last = bool(night_of[history.last_rows[-1]] == night_of[latest_rows[owner]])
            is_current[key] = is_current.get(key, False) or ran_last
            if ran_last and threshold is not None:
                own, metric = names.of(history.last_rows[-1]), history.metric
                doubt = threshold.doubt(history, (own.history_id, own.host, metric.name, metric.unit))
                if doubt and (doubt.is_regression or owner not in doubts):
                    doubts[owner] = doubt
    excused = set() if all_needed else _begun_or_ended_by_us(trials, judged, owners, latest_rows, is_current)
    gaps = []
    for owner, row in enumerate(measured):
        states = {name: is_current.get((owner, name)) for name, has in zip(metrics, row, strict=True) if has}
        expected = {name: state for name, state in states.items() if (owner, name) not in excused}
        gaps.append(_gap(expected or states, metrics if all_needed else ()))
    latest = latest.assign(judged=[gap is None for gap in gaps])
    peers = (
        latest.groupby(["history_id", "gpu_name"], dropna=False)["judged"].transform("sum") - latest["judged"]
    )
    times = latest["started_at"].fillna(latest["night_at"])
    found = []
    for owner, (own, at, count) in enumerate(zip(map(names.of, latest_rows), times, peers, strict=True)):
        place = own.history_id, own.suite, own.job, own.parameters, own.tuning, own.host
        last_at, node = None if pd.isna(at) else at, own.nodes if by_node else None
        found.append(Coverage(*place, last_at, gaps[owner], count, doubts.get(owner), node))
    return found


def _begun_or_ended_by_us(
    trials: pd.DataFrame,
    metrics: Sequence[Metric],
    owners: NDArray[np.integer[Any]],
    latest_rows: NDArray[np.integer[Any]],
    is_current: dict[tuple[int, str], bool],
) -> set[tuple[int, str]]:
    """Returns the owners' metrics that an upgrade of benchfleet has just begun to measure, or has ended."""
    versions = group_numbers(trials, ["corrections"])
    if not versions.any():
        return set()

    def owners_of(rows: NDArray[np.bool_]) -> set[int]:
        return set(np.unique(owners[rows]).tolist())

    found, known_methods = set(), Methods(trials)
    is_earlier = versions != versions[latest_rows][owners]
    for metric in metrics:
        has_value = trials[metric.column].notna().to_numpy()
        begun = owners_of(is_earlier) - owners_of(is_earlier & has_value)
        found |= {(owner, metric.name) for owner in begun if (owner, metric.name) not in is_current}
        if (methods := known_methods.numbered(metric)) is not None:
            is_latest = methods == methods[latest_rows][owners]
            found |= {
                (owner, metric.name) for owner in owners_of(has_value) - owners_of(has_value & is_latest)
            }
    return found


def _gap(is_current: dict[str, bool | None], needed: Sequence[str]) -> str | None:
    """None in place of a bool stands for a history that is too short."""
    if not is_current:
        return "none of the metrics was measured"
    if missing := [name for name in needed if name not in is_current]:
        return f"{', '.join(missing)} was never measured"
    if short := [name for name, current in is_current.items() if current is None]:
        return f"fewer than {FEWEST_NIGHTS} nights have a usable {', '.join(short)}"
    if stale := [name for name, current in is_current.items() if not current]:
        return f"its latest night has no usable {', '.join(stale)}"
    return None
