"""Changes in each case's history on each host, with what else changed around them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema.corrections import describe_corrections
from benchfleet.schema.metrics import WATCHED, Metric
from benchfleet.stats.groups import Ints, ParsedRows
from benchfleet.stats.history.fit import TO_RERUN
from benchfleet.stats.history.histories import Figures, Histories, History, change_pct
from benchfleet.stats.history.levels import LASTING_NIGHTS, LONGEST_SPIKE_NIGHTS
from benchfleet.stats.history.marks import Identity, Mark, Marks, Scope
from benchfleet.stats.history.pools import host_fleets, may_hide_in_offsets
from benchfleet.stats.history.regressions import Baseline, State, accepted_level, decide_regressions
from benchfleet.stats.history.steps import FEWEST_EARLIER_NIGHTS, Peers, Segments, Step, peers_of
from benchfleet.stats.trials import ENVIRONMENT, as_declared, as_text, digests_by_part, json_object

SHARES_OF_THE_JOB = ("failed_pct", "missed_target_pct")
# On one host alone, a rise in these is a sign of sickness and no change.
_SHARES_OF_THE_FLEET = ("untrusted_pct", "unstable_nights_pct")
_RECORDED = (
    *ENVIRONMENT,
    *("job_digests", "gpu_name", "gpu_uuids", "gpu_count", "cpu_count", "batch_size", "nodes"),
)
# On a pool, these differ from night to night with the node. They have changed only if many nights agree.
_OF_THE_NODE = (
    *("driver_version", "cuda_version", "kernel", "python_version", "gpu_power_limit_w", "gpu_clocks_mhz"),
    *("gpu_name", "gpu_uuids", "cpu_count", "nodes"),
)
_SETTLED_NIGHTS = 10
NIGHTS_AROUND = (0, -1, 1, -2, 2)
"""Where a step may really be, the likeliest first: it can be placed two nights out."""


@dataclass(frozen=True)
class EnvironmentChange:
    """A recorded part of the environment that took a new value near a step."""

    field: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.field}: {self.before} -> {self.after}"


@dataclass(frozen=True)
class Change:
    """A step in one metric of one case on one host. The table `changes` describes most of its fields.

    `change_id` names it in today's output. To recognise it on another night, store its `mark`.
    """

    change_id: str
    case_id: str
    suite: str | None
    job: str
    parameters: str | None
    host: str | None
    metric: str
    first_at: datetime
    change_pct: float | None
    """None where ratios have no meaning."""
    scope: Scope
    worse: bool | None
    """None for a metric with no direction."""
    before: float
    after: float
    nights_before: int
    nights_after: int
    is_latest: bool
    peers: int
    peers_moved: int
    environment_changes: tuple[EnvironmentChange | str, ...]
    """Text is from an annotation, or names a correction."""
    trials_left_out: int
    provisional: bool
    may_alert: bool
    history_id: str
    tuning: str | None
    difference: float
    unit: str | None
    definition: Metric
    """With the unit and the direction that this history's trials declare."""
    identity: Identity
    accepted: bool
    is_correction: bool = False
    """benchfleet's own method changed on that night, so the step is not the user's."""
    state: State | None = None
    """As `decide_regressions` says. It and the next three are None unless the change is a regression."""
    baseline: float | None = None
    """`before`, or the level that was accepted if the change has outgrown that."""
    standing_difference: float | None = None
    """The history's level now less `baseline`."""
    standing_pct: float | None = None
    """The same as `change_pct` would give it."""

    @property
    def mark(self) -> Mark:
        """What to store in order to recognise this change."""
        return self.identity.mark

    def stands_past(self, threshold_pct: float) -> bool:
        """Returns whether it is open and now worse than a gate's threshold.

        The threshold allows no share to rise, and no repeatable metric to move.
        """
        if self.state != "open" or self.baseline is None or (move := self.standing_difference) is None:
            return False
        metric = self.definition.opposing(move)
        return (
            metric.is_share
            or metric.is_repeatable
            or metric.worse_by_pct(move, self.baseline) > threshold_pct
        )


class HistoryChanges(NamedTuple):
    """One history's changes, with what a gate needs in order to judge its latest nights."""

    segments: Segments
    changes: list[Change]
    baselines: list[Baseline]
    behind_moves: list[Change]
    """The steps that came as a pool moved to other nodes. Nothing tells whether they are the job's."""


def find_changes(
    results: pd.DataFrame | Histories,
    metrics: Sequence[str] = (),
    accepted: Iterable[Mark] = (),
    least_change_pct: float = 1.0,
    behind_moves_too: bool = False,
) -> list[Change]:
    """Returns every step, oldest first. A change of the fleet has one for each host that shows it.

    Without `metrics`, the default ones are judged. Rising failures are reported whichever are asked for, and
    so is a judged metric that stops being measured.
    """
    histories = Histories.of(results)
    figures = histories.figures(metrics, WATCHED)
    return oldest_first(changes_by_history(histories, figures, accepted, least_change_pct), behind_moves_too)


def oldest_first(by_history: Iterable[HistoryChanges], behind_moves_too: bool = False) -> list[Change]:
    """Returns the changes of all these histories in one list."""
    changes = (change for one in by_history for change in one.changes + one.behind_moves * behind_moves_too)
    return sorted(changes, key=lambda row: (row.first_at, row.job, row.case_id, row.host or "", row.metric))


def changes_by_history(
    histories: Histories, figures: Figures, accepted: Iterable[Mark], least_change_pct: float
) -> Iterator[HistoryChanges]:
    """Yields each history of these figures and of the shares of trials that go wrong, with its changes."""
    if not 0 <= least_change_pct < math.inf:
        raise BadInput(f"the least change must be a percentage of 0 or more, not {least_change_pct}")
    describer, least_step = _Describer(histories, Marks(accepted)), math.log1p(least_change_pct / 100)
    shares = histories.shares([*SHARES_OF_THE_JOB, *_SHARES_OF_THE_FLEET]) | histories.unmeasured_shares(
        figures
    )
    for fleet in host_fleets(histories, figures | shares):
        segmented = [Segments(history, least_step) for history in fleet]
        peers = peers_of([step for segments in segmented for step in segments.steps], fleet)
        corrected = {
            history: describer.corrections(history, least_step) for history in fleet if history.joins
        }
        upgraded_peers = Peers(len(corrected) - 1, sum(map(bool, corrected.values())) - 1)
        for segments in segmented:
            changes, baselines = describer.changes(segments, peers) if segments.steps else ([], [])
            for step in corrected.get(segments.history, ()):
                changes.append(describer.correction(step, upgraded_peers))
            yield HistoryChanges(segments, changes, baselines, describer.behind_moves(segments))


def not_yet_alerted(changes: Iterable[Change], alerted: Iterable[Mark]) -> list[Change]:
    """Returns the changes to alert on: those that are sure enough, new, and neither accepted nor undone.

    A change of the fleet counts once.
    """
    seen, fresh = Marks(alerted), []
    for change in changes:
        stands = change.state == "open" if change.state else not change.accepted
        if change.may_alert and stands and change.identity not in seen:
            seen.add(change.mark)
            fresh.append(change)
    return fresh


class _Describer:
    """Turns steps into changes, with what the trials around them recorded."""

    def __init__(self, histories: Histories, accepted: Marks) -> None:
        self._histories, self._accepted = histories, accepted
        self._recorded = ParsedRows(histories.trials, _RECORDED, lambda values: dict(_environment(values)))

    def changes(self, segments: Segments, peers: dict[Step, Peers]) -> tuple[list[Change], list[Baseline]]:
        """Returns one history's changes with their states, and the baselines that they leave."""
        metric = segments.history.metric
        changes = {
            step: self._change(step, peers[step])
            for step in segments.steps
            if metric.name not in _SHARES_OF_THE_FLEET
            or peers[step].scope == "fleet"
            or self._is_on_most_nodes(step)
        }
        accepted_levels = {
            step: accepted_level(step, change.host, self._accepted.matching(change.identity))
            for step, change in changes.items()
            if change.accepted
        }
        standing = decide_regressions(segments, accepted_levels)
        for step in changes.keys() & standing.regressions.keys():
            regression = standing.regressions[step]
            levels = regression.baseline.level, standing.level_now
            baseline, now = map(step.value_of, levels)
            changes[step] = replace(
                changes[step],
                state=regression.state,
                baseline=baseline,
                standing_difference=now - baseline,
                standing_pct=None if metric.scale else change_pct(metric, *levels),
            )
        return list(changes.values()), standing.baselines

    def behind_moves(self, pooled: Segments) -> list[Change]:
        """Returns the changes that only a pool's history `as_measured` has, and that may be the job's."""
        if pooled.history.as_measured is None:
            return []
        measured = Segments(pooled.history.as_measured, pooled.least_step)
        is_hidden = [may_hide_in_offsets(self._histories, step, pooled) for step in measured.steps]
        if not any(is_hidden):
            return []
        return list(
            compress(self.changes(measured, dict.fromkeys(measured.steps, Peers(0, 0)))[0], is_hidden)
        )

    def corrections(self, history: History, least_step: float) -> list[Step]:
        """Returns the history's changes of method at which its figure moved, or its unit changed."""
        return [
            Step(history, join.start, join.night, join.end, join=join)
            for join in history.joins
            if (join.stands_out and abs(join.after - join.before) >= least_step)
            or self._unit(history, join.night - 1) != self._unit(history, join.night)
        ]

    def correction(self, step: Step, peers: Peers) -> Change:
        """Returns the change for a step of benchfleet's own, which names its cause and counts as accepted."""
        change, history, nights = self._change(step, peers), step.history, (step.night - 1, step.night)
        old, new = (self._histories.methods.of(history.metric, history.last_rows.item(n)) for n in nights)
        old_unit, unit = (self._unit(history, night) for night in nights)
        causes = [describe_corrections(old ^ new), *[f"unit: {old_unit} -> {unit}"] * (old_unit != unit)]
        return replace(
            change,
            is_correction=True,
            accepted=True,
            worse=None,
            unit=unit if unit == old_unit else None,
            environment_changes=(*causes, *change.environment_changes),
        )

    def _change(self, step: Step, peers: Peers) -> Change:
        history, night, metric = step.history, step.night, step.history.metric
        names = self._histories.names[history.first_rows[night]]
        identity, (before, after) = (
            step.identity(self._histories, peers.scope),
            map(step.value_of, step.levels),
        )
        return Change(
            change_id=identity.mark.change_id,
            case_id=names.case_id,
            suite=names.suite,
            job=names.job,
            parameters=names.parameters,
            host=names.host,
            metric=metric.name,
            first_at=identity.mark.first_at,
            change_pct=identity.mark.change_pct,
            scope=peers.scope,
            worse=metric.is_worse(after - before) if metric.better else None,
            before=before,
            after=after,
            nights_before=night - step.start,
            nights_after=step.end - night,
            is_latest=step.is_latest,
            peers=peers.total,
            peers_moved=peers.moved,
            environment_changes=self._environment_changes(history, night),
            trials_left_out=self._histories.left_out(history, ["host"]),
            provisional=step.provisional,
            may_alert=step.may_alert,
            history_id=names.history_id,
            tuning=names.tuning,
            difference=after - before,
            unit=self._unit(history, night) if history.joins else metric.unit,
            definition=metric,
            identity=identity,
            accepted=identity in self._accepted,
        )

    def _unit(self, history: History, night: int) -> str | None:
        """Returns a night's own unit, which a new method may have changed."""
        return as_declared(self._histories.trials, history.metric, history.last_rows[[night]]).unit

    def _is_on_most_nodes(self, step: Step) -> bool:
        """Returns whether most of a pool's nodes, and two at least, have had bad trials since a rise."""
        history = step.history
        since = self._histories.trials.iloc[history.rows[history.counts[: step.night].sum() :]]
        went_wrong = since.groupby("nodes", observed=True)[history.metric.name].any()
        return bool(went_wrong.sum() > max(len(went_wrong) / 2, 1))

    def _environment_changes(self, history: History, night: int) -> tuple[EnvironmentChange, ...]:
        """Returns for each recorded field the new value that it took nearest to this night."""
        is_pool = bool(np.ptp(self._histories.nodes[history.rows]))
        reach = (_SETTLED_NIGHTS if is_pool else 1) + max(NIGHTS_AROUND)
        nights = {
            near: self._of_most(history.rows_of(near)) if is_pool else self._recorded[history.last_rows[near]]
            for near in range(max(night - reach, 0), min(night + reach, len(history.levels)))
        }
        jobs = digests_by_part(fields.get("job_digests") for fields in nights.values())
        nights = {
            near: nights[near] | job | {"job_digests": ""} for near, job in zip(nights, jobs, strict=True)
        }
        nearest: dict[str, EnvironmentChange] = {}
        for near in (night + offset for offset in NIGHTS_AROUND if 0 < night + offset < len(history.levels)):
            for field, value in nights[near].items() if nights[near] != nights[near - 1] else ():
                span = _SETTLED_NIGHTS if is_pool and field in _OF_THE_NODE else 1
                before, after = (
                    [nights[other].get(field) for other in range(start, start + span) if other in nights]
                    for start in (near - span, near)
                )
                usual, count = Counter(before).most_common(1)[0]
                is_replaced = 2 * count >= len(before) and value not in before and usual not in after
                if is_replaced and usual is not None:  # What was not recorded is not known to have changed.
                    nearest.setdefault(field, EnvironmentChange(field, usual, value))
        return tuple(nearest.values())

    def _of_most(self, rows: Ints) -> dict[str, str]:
        """Returns the fields on which most of these trials agree."""
        counts = Counter(item for row in rows for item in self._recorded[row].items())
        return {field: value for (field, value), count in counts.items() if 2 * count > len(rows)}


def _environment(values: Any) -> Iterator[tuple[str, str]]:
    """Yields a trial's recorded fields as text, with one for each repository's commit."""
    for field, value in zip(_RECORDED, values, strict=True):
        if field == "commits":
            yield from ((f"commits.{name}", str(commit)) for name, commit in json_object(value).items())
        elif (text := as_text(value)) is not None:
            yield field, text


@dataclass(frozen=True)
class Suspect:
    """A history whose latest night looks worse, with the rows of a good trial and of one of that night."""

    metric: str
    change_pct: float
    good_row: int
    bad_row: int
    is_plain: bool
    """It is so far out that it alerts without a rerun."""


def find_suspects(
    trials: pd.DataFrame, campaign_id: str, metrics: Sequence[str], least_pct: float
) -> list[Suspect]:
    """Returns this campaign's nights that are worth a rerun, by metric and then the worst first.

    `trials` are prepared, and the suspects' rows are positions in them.
    """
    histories, least_step = Histories(trials), math.log1p(least_pct / 100)
    is_of_campaign, suspects = (trials["campaign_id"] == campaign_id).to_numpy(), list[Suspect]()
    for metric, values in histories.figures(metrics).items():
        of_metric = (
            _suspect(history, max(least_step, history.negligible_step))
            for fleet in host_fleets(histories, {metric: values})
            for history in fleet
            if is_of_campaign[history.last_rows[-1]]
        )
        suspects += sorted(filter(None, of_metric), key=lambda suspect: -abs(suspect.change_pct))
    return suspects


def _suspect(history: History, least_step: float) -> Suspect | None:
    metric, night, latest = history.metric, len(history.levels) - 1, history.raw_levels[-1]
    if metric.is_repeatable:
        return _alerted_suspect(history)
    if night < FEWEST_EARLIER_NIGHTS or metric.scale or metric.better is None:
        return None  # A rerun judges ratios, in one direction.
    segments = Segments(history, least_step / 2)
    start = segments.latest_start
    moves = metric.worse_sign * (history.raw_levels - history.levels[start:night].mean())
    # The step may have come a night or two ago, and not have stood out then.
    while night > start and moves[night - 1] > moves[-1] / 2:
        night -= 1
    if night < max(start + LASTING_NIGHTS, FEWEST_EARLIER_NIGHTS):
        return None
    level = float(history.levels[start:night].mean())
    margin = segments.margin(TO_RERUN, 1, night - start, until=night)
    if metric.worse_sign * (latest - level) < max(least_step, margin):
        return None
    good_row, bad_row = history.last_rows[[night - 1, -1]].tolist()
    return Suspect(
        metric.name, change_pct(metric, level, latest), good_row, bad_row, bool(segments.provisional)
    )


def _alerted_suspect(history: History) -> Suspect | None:
    """Returns the suspect of a repeatable metric's recent step. Any move that is worth a rerun is a step."""
    steps = Segments(history, 0).steps
    if not steps or (step := steps[-1]).end - step.night > LONGEST_SPIKE_NIGHTS:
        return None
    before, after = map(step.value_of, step.levels)
    good_row, bad_row = history.last_rows[[step.night - 1, -1]].tolist()
    return Suspect(history.metric.name, 100 * (after - before) / (abs(before) or 1), good_row, bad_row, True)
