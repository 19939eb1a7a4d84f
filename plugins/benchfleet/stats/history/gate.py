"""The verdicts behind the gates of `changes` and `sick-hosts`.

A gate passes only on evidence that all is well. Finding nothing is no such evidence where the trials could
not have shown anything, or where the latest nights leave a doubt.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import WATCHED, Metric, unmeasured_share
from benchfleet.stats.groups import Bools, Groups, group_numbers
from benchfleet.stats.history.changes import SHARES_OF_THE_JOB, Change, changes_by_history, oldest_first
from benchfleet.stats.history.fit import TO_DOUBT, TO_PASS
from benchfleet.stats.history.histories import Figures, Histories, History, TrialNames, from_level
from benchfleet.stats.history.levels import LASTING_NIGHTS, LEAST_NOISE
from benchfleet.stats.history.marks import Mark, Marks
from benchfleet.stats.history.pools import has_just_moved
from benchfleet.stats.history.regressions import Baseline
from benchfleet.stats.history.sick_hosts import Checkup, SickHost
from benchfleet.stats.history.steps import LEAST_DOUBTFUL_RISE_PCT, Segments, peers_of, standing_rises
from benchfleet.stats.trials import why_not_judged

_FEWEST_NIGHTS = 2 * LASTING_NIGHTS
# This is the chance of a false rise in a share that is too unsure to report, but that a gate must not pass.
_DOUBTFUL_RISE_CHANCE = 0.3


@dataclass
class Verdict:
    """What a gate makes of one case on one host or node. `names` are of its latest trial."""

    names: TrialNames
    node: str | None
    last_at: datetime | None
    unjudged: str | None
    """Why something wrong could have gone unseen."""
    regressions: list[Change] = field(default_factory=list)
    """The open changes that stand past the threshold."""

    @property
    def host(self) -> str | None:
        """The host, by which filters choose among verdicts."""
        return self.names.host


def judge_changes(
    results: pd.DataFrame | Histories,
    metrics: Sequence[str] = (),
    accepted: Iterable[Mark] = (),
    least_pct: float = 1.0,
    threshold_pct: float | None = None,
) -> tuple[list[Change], list[Verdict]]:
    """Returns every change, oldest first, and a gate's verdict on each case on each host.

    A case fails exactly when one of its changes `stands_past` the threshold. Otherwise its latest nights must
    show that it is within the threshold. Without one, the verdicts only say where the trials are too few.
    A job without a seed can't show that of a repeatable metric, so it must only if that metric is named.
    """
    if threshold_pct:  # A step past the threshold must not be too small to count as a change.
        least_pct = min(least_pct, threshold_pct)
    histories = Histories.of(results)
    figures = histories.figures(metrics, WATCHED)
    by_history = list(changes_by_history(histories, figures, accepted, least_pct))
    needed = {metric: values for metric, values in figures.items() if metrics or not metric.is_repeatable}
    coverage = _Coverage(histories, needed, [one.segments.history for one in by_history], by_node=False)
    with_accepted = {
        (one.segments.history.metric, coverage.place_of(one.segments.history))
        for one in by_history
        if one.changes and one.changes[-1].state == "accepted"
    }
    verdicts = coverage.verdicts(bool(metrics), with_accepted)
    if threshold_pct is not None:
        for segments, changes, _, _ in by_history:
            verdict = verdicts[coverage.place_of(segments.history)]
            verdict.regressions += [change for change in changes if change.stands_past(threshold_pct)]
        for segments, _, baselines, behind_moves in by_history:
            verdict = verdicts[coverage.place_of(segments.history)]
            is_needed = bool(metrics) or not segments.history.metric.is_repeatable
            if (
                is_needed
                and not (verdict.regressions or verdict.unjudged)
                and coverage.is_current(segments.history)
            ):
                most_pct = max(threshold_pct, least_pct)
                doubt = _doubt_about_move(histories, segments, behind_moves, most_pct)
                verdict.unjudged = doubt or _doubt(segments, baselines, most_pct)
    return oldest_first(by_history), list(verdicts.values())


def judge_hosts(
    results: pd.DataFrame | Histories,
    accepted: Iterable[Mark] = (),
    least_pct: float = 3.0,
    least_c: float = 5.0,
) -> tuple[list[SickHost], list[Verdict]]:
    """Returns what `find_sick_hosts` does, and for each case on each machine whether sickness would show."""
    histories, marks = Histories.of(results), Marks(accepted)
    checkup = Checkup(histories, least_pct, least_c)
    fleets = [[segments.history for segments in fleet] for fleet in checkup.fleets]
    coverage = _Coverage(histories, checkup.figures, [one for fleet in fleets for one in fleet], by_node=True)
    verdicts = coverage.verdicts(are_named=False)
    judged = [verdict for verdict in verdicts.values() if not verdict.unjudged]
    machines = Counter((verdict.names.history_id, verdict.names.gpu_name) for verdict in judged)
    for verdict in judged:
        if machines[verdict.names.history_id, verdict.names.gpu_name] < 2:
            verdict.unjudged = "no other host ran it on this GPU model"
    for segmented, fleet in zip(checkup.fleets, fleets, strict=True):
        sudden = [segments.provisional for segments in segmented if segments.provisional]
        for step, peers in peers_of(sudden, fleet).items():
            metric, verdict = step.history.metric, verdicts[coverage.place_of(step.history)]
            is_sign = metric.is_worse(step.levels[1] - step.levels[0]) and peers.scope == "host"
            if is_sign and not verdict.unjudged and step.identity(histories, "host", True) not in marks:
                verdict.unjudged = (
                    f"{metric.name} has just got worse, and it is too early to tell if that lasts"
                )
    return checkup.signs(marks), list(verdicts.values())


def move_from(metric: Metric, baseline: float, difference: float) -> str:
    """Returns a move from a baseline in percent, or in the metric's unit where it has no ratios."""
    if metric.scale:
        return " ".join(filter(None, [f"{difference:+.4g}", metric.unit]))
    return f"{100 * difference / baseline:+.1f}%"


def _doubt(segments: Segments, baselines: list[Baseline], threshold_pct: float) -> str | None:
    """Returns why the latest nights of a history with no failing change don't show that it may pass."""
    history, metric = segments.history, segments.history.metric
    if metric.is_share:
        return (
            _doubt_about_share(history) if metric.name in SHARES_OF_THE_JOB and not segments.steps else None
        )
    if not segments.provisional:
        current = history.levels[segments.latest_start :]
        earlier = current[:-LASTING_NIGHTS]
        is_long = len(earlier) >= LASTING_NIGHTS
        baselines = [
            *baselines,
            Baseline(earlier.mean(), len(earlier)) if is_long else Baseline(current.mean()),
        ]
    if not baselines:
        return None
    latest, recent = history.raw_levels[-1], history.levels[-LASTING_NIGHTS:].mean()
    metric = metric.opposing(latest - baselines[0].level)
    best = min(baselines, key=lambda baseline: metric.worse_sign * baseline.level)

    def past_threshold(level: float) -> str | None:
        before, after = from_level(metric, best.level), from_level(metric, level)
        is_past = metric.worse_by_pct(after - before, before) > threshold_pct
        return move_from(metric, before, after - before) if is_past else None

    if (move := past_threshold(latest)) and (
        segments.provisional or abs(latest - best.level) > segments.margin(TO_DOUBT, 1, math.inf)
    ):
        words = f"{metric.name} is {move} from its baseline on its latest night"
        return f"{words}, and it is too early to tell if that lasts"
    if segments.provisional:
        return None
    if move := past_threshold(recent):
        return f"{metric.name} is {move} from its baseline over its latest nights"
    if metric.scale and segments.noise()[0] <= LEAST_NOISE:  # A count that stays at 0 hides nothing.
        return None
    if move := past_threshold(
        recent + metric.worse_sign * segments.margin(TO_PASS, LASTING_NIGHTS, best.nights)
    ):
        return f"{metric.name} is so noisy that its latest nights could hide a change of {move}"
    return None


def _doubt_about_move(
    histories: Histories, pooled: Segments, behind_moves: list[Change], threshold_pct: float
) -> str | None:
    """Returns why a step may hide in the offsets of the nodes that a pool has moved to."""
    for change in behind_moves:
        if change.stands_past(threshold_pct):
            move = move_from(change.definition, change.before, change.difference)
            return (
                f"{change.metric} moved {move} on {change.first_at:%Y-%m-%d}, as the pool changed nodes. "
                f"Run it on an earlier node to tell which did it, or accept {change.change_id}"
            )
    if (measured := pooled.history.as_measured) and has_just_moved(histories, measured):
        segments = Segments(measured, pooled.least_step)
        earlier = measured.levels[segments.latest_start : 1 - LASTING_NIGHTS]
        return _doubt(segments, [Baseline(earlier.mean(), len(earlier))], threshold_pct)
    return None


def _doubt_about_share(history: History) -> str | None:
    name = history.metric.name
    if rises := standing_rises(history, _DOUBTFUL_RISE_CHANCE)[1:]:
        return f"{name} may have risen since {history.started_at(rises[0]):%Y-%m-%d}"
    usual_pct = 100 * np.average(history.levels[:-1], weights=history.counts[:-1])
    latest_pct = 100 * history.levels[-1]
    if usual_pct < LEAST_DOUBTFUL_RISE_PCT < latest_pct - usual_pct:
        return f"{name} is {latest_pct:.0f} on its latest night, and was {usual_pct:.0f}"
    return None


class _Coverage:
    """Which metrics have enough nights in each place, which is a case on a host or, `by_node`, on a node."""

    def __init__(self, histories: Histories, figures: Figures, built: list[History], by_node: bool) -> None:
        trials = histories.trials
        self._histories, self._figures, self._built, self._by_node = histories, figures, built, by_node
        self._places = group_numbers(trials, ["history_id", "host", *["nodes"] * by_node])
        nights, rows = (
            trials["night"].where(trials["night_at"].notna(), -1).to_numpy(),
            np.arange(len(trials)),
        )
        if by_node:  # A trial that a pool never gave a node says nothing of any.
            has_node = trials["nodes"].notna()
            rows = rows[has_node | ~trials["host"].isin(trials["host"][has_node].unique()) | trials["usable"]]
        rows = rows[np.lexsort((nights[rows], self._places[rows]))]
        self._latest_rows = rows[Groups.of(self._places[rows]).lasts]
        # Each trial is given the row of its place's latest trial.
        self._latest = np.zeros(len(trials), np.int64)
        self._latest[self._places[self._latest_rows]] = self._latest_rows
        self._latest = self._latest[self._places]
        self._is_on_latest_night = nights == nights[self._latest]

    def place_of(self, history: History) -> int:
        """Returns the number of the history's place."""
        return int(self._places[history.rows[0]])

    def is_current(self, history: History) -> bool:
        """Returns whether the history has enough nights, and its place's latest among them."""
        return len(history.levels) >= _FEWEST_NIGHTS and bool(self._is_on_latest_night[history.rows[-1]])

    def verdicts(self, are_named: bool, accepted: Collection[tuple[Metric, int]] = ()) -> dict[int, Verdict]:
        """Returns a verdict for each place, which is unjudged unless all that it measured is current.

        Metrics that the user named must also have been measured. Any other may have ended, if its
        `unmeasured_share` and the place are among those whose latest change is `accepted`.
        """
        gaps = {metric.name: self._gaps(metric, are_named, accepted) for metric in self._figures}
        latest, verdicts = self._histories.trials.iloc[self._latest_rows], {}
        times, flags = latest["started_at"].fillna(latest["night_at"]), latest["stopped_when_measured"]
        for row, last_at, is_stopped in zip(self._latest_rows, times, flags, strict=True):
            place, names = int(self._places[row]), self._histories.names[row]
            of_place = {name: by_place[place] for name, by_place in gaps.items() if place in by_place}
            why = _why_unjudged(of_place, list(gaps) if are_named else [], is_stopped)
            node = names.nodes if self._by_node else None
            verdicts[place] = Verdict(names, node, None if pd.isna(last_at) else last_at, why)
        return verdicts

    def _gaps(
        self, metric: Metric, is_named: bool, accepted: Collection[tuple[Metric, int]]
    ) -> dict[int, "_Gap"]:
        """Returns the metric's gap in each place that ever measured it."""
        histories, has_value = self._histories, ~np.isnan(self._figures[metric])
        built = [history for history in self._built if history.metric.name == metric.name]
        long = {self.place_of(history) for history in built if len(history.levels) >= _FEWEST_NIGHTS}
        current = {self.place_of(history) for history in built if self.is_current(history)}
        stale = long - current - self._places_of(has_value & histories.is_counted & self._is_on_latest_night)
        measured, excused = self._places_of(has_value), set[int]()
        if not is_named:
            # A gate doesn't wait for a metric that an upgrade of benchfleet has just begun, or has ended.
            is_earlier = histories.methods.versions != histories.methods.versions[self._latest]
            excused = self._places_of(is_earlier) - self._places_of(is_earlier & has_value) - long
            if (methods := histories.methods.numbered(metric)) is not None:
                excused |= measured - self._places_of(has_value & (methods == methods[self._latest]))
            excused |= {place for place in measured if (unmeasured_share(metric.name), place) in accepted}
        return {
            place: _Gap(
                None if place in current else "stale" if place in stale else "short", place in excused
            )
            for place in measured
        }

    def _places_of(self, is_chosen: Bools) -> set[int]:
        return set(np.flatnonzero(np.bincount(self._places[is_chosen])).tolist())


class _Gap(NamedTuple):
    """Whether a metric has too few nights in a place or none lately, and whether a gate can do without it."""

    kind: Literal["short", "stale"] | None
    is_excused: bool


def _why_unjudged(gaps: dict[str, _Gap], named: Sequence[str], is_stopped: Any) -> str | None:
    """Returns why a place can't be judged, from the gaps of the metrics that it ever measured."""
    for name in named:
        if reason := why_not_judged(name, is_stopped):
            return f"its latest trial {reason}"
    if not gaps:
        return "none of the metrics was measured"
    if missing := [name for name in named if name not in gaps]:
        return f"{', '.join(missing)} was never measured"
    expected = [
        name for name, gap in gaps.items() if not (gap.is_excused or why_not_judged(name, is_stopped))
    ]
    if short := [name for name in expected or gaps if gaps[name].kind == "short"]:
        return f"fewer than {_FEWEST_NIGHTS} nights have a usable {', '.join(short)}"
    if stale := [name for name in expected or gaps if gaps[name].kind == "stale"]:
        return f"its latest night has no usable {', '.join(stale)}"
    return None
