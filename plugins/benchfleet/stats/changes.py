"""Changes in each case's history on each host, and whether the rest of the fleet moved too."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema import corrections
from benchfleet.schema.metrics import SHARES, SPEED_AND_ENERGY, Metric, judged_metrics, own_names
from benchfleet.stats.declared import as_declared
from benchfleet.stats.environment import EnvironmentChange, Environments
from benchfleet.stats.histories import History
from benchfleet.stats.marks import Identity, Mark, Marks, Scope
from benchfleet.stats.methods import Methods
from benchfleet.stats.naming import Names
from benchfleet.stats.peers import Peers, peers_of
from benchfleet.stats.pools import host_histories, is_on_most_nodes
from benchfleet.stats.steps import Step, steps_in
from benchfleet.stats.trials import prepare_trials

# On one host alone, these are signs of sickness instead.
_ONLY_OF_THE_FLEET = ("untrusted_pct", "unstable_nights_pct")
WATCHED_SHARES = ("failed_pct", "missed_target_pct", *_ONLY_OF_THE_FLEET)


@dataclass(frozen=True)
class Change:
    """`change_id` names a change in today's output. To recognise it another night, store its `mark`."""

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
    accepted: bool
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
    is_correction: bool = False
    """benchfleet's own method changed on that night, so the step is not the user's."""

    @property
    def mark(self) -> Mark:
        return self.identity.mark


def find_changes(
    results: pd.DataFrame,
    metrics: Sequence[str] = SPEED_AND_ENERGY,
    accepted: Iterable[Mark] = (),
    least_change_pct: float = 1.0,
    by_node: bool = False,
) -> list[Change]:
    """One row per step, oldest first. A change of the fleet has a row for each host that shows it.

    Whatever `metrics` are asked for, failures that rise are reported too. A pool is one host, unless
    it is taken `by_node`.
    """
    if not 0 <= least_change_pct < math.inf:
        raise BadInput(f"the least change must be a percentage of 0 or more, not {least_change_pct}")
    trials, baselines = prepare_trials(results), Marks(accepted)
    environments, names = Environments(trials), Names(trials)
    changes, methods, least_step = [], Methods(trials), math.log1p(least_change_pct / 100)
    watched = [
        *judged_metrics(metrics, own_names(trials.columns)),
        *(SHARES[name] for name in WATCHED_SHARES),
    ]
    for fleet in host_histories(trials, watched, by_node):
        steps = [step for history in fleet for step in steps_in(history, least_step)]
        for step, peers in zip(steps, peers_of(steps, fleet), strict=True):
            is_sickness = step.history.metric.name in _ONLY_OF_THE_FLEET and peers.scope == "host"
            if not is_sickness or is_on_most_nodes(step, trials):
                identity = names.identity(step, peers.scope, by_node)
                change = _change(step, peers, identity, names, environments, baselines)
                if step.history.joins:
                    change = replace(change, unit=_unit(trials, step.history, step.night))
                changes.append(change)
        for step, peers in _corrections_in(fleet, trials, least_step):
            change = _change(
                step, peers, names.identity(step, peers.scope, by_node), names, environments, baselines
            )
            changes.append(_as_correction(change, step, trials, methods))
    return sorted(changes, key=lambda row: (row.first_at, row.job, row.case_id, row.host or "", row.metric))


def not_yet_alerted(changes: Iterable[Change], alerted: Iterable[Mark]) -> list[Change]:
    """Those that are sure enough, not accepted and not alerted on before. A fleet's change counts once."""
    seen, fresh = Marks(alerted), []
    for change in changes:
        if change.may_alert and not change.accepted and change.identity not in seen:
            seen.add(change.mark)
            fresh.append(change)
    return fresh


def _corrections_in(
    fleet: list[History], trials: pd.DataFrame, least_step: float
) -> Iterator[tuple[Step, Peers]]:
    """Yields the joins at which a figure moved, or its unit changed."""
    steps = [
        Step(history, join.start, join.night, join.end, False, False, False, join)
        for history in fleet
        for join in history.joins
        if (join.stands_out and abs(join.after - join.before) >= least_step)
        or _unit(trials, history, join.night - 1) != _unit(trials, history, join.night)
    ]
    joined, moved = sum(bool(history.joins) for history in fleet), len({step.history for step in steps})
    yield from ((step, Peers(joined - 1, moved - 1, None)) for step in steps)


def _as_correction(change: Change, step: Step, trials: pd.DataFrame, methods: Methods) -> Change:
    history, nights = step.history, (step.night - 1, step.night)
    old, new = (methods.of(history.metric, history.last_rows.item(night)) for night in nights)
    old_unit, unit = (_unit(trials, history, night) for night in nights)
    causes = [
        corrections.describe_corrections(old ^ new),
        *[f"unit: {old_unit} -> {unit}"] * (old_unit != unit),
    ]
    return replace(
        change,
        is_correction=True,
        accepted=True,
        worse=None,
        unit=unit if unit == old_unit else None,
        environment_changes=(*causes, *change.environment_changes),
    )


def _unit(trials: pd.DataFrame, history: History, night: int) -> str | None:
    """Returns a night's own unit, which a new method may have changed."""
    return as_declared(trials, history.metric, history.last_rows[[night]]).unit


def _change(
    step: Step, peers: Peers, identity: Identity, names: Names, environments: Environments, accepted: Marks
) -> Change:
    history, night, metric = step.history, step.night, step.history.metric
    own = names.of(history.first_rows[night])
    before, after = step.values
    return Change(
        change_id=identity.mark.change_id,
        case_id=own.case_id,
        suite=own.suite,
        job=own.job,
        parameters=own.parameters,
        host=own.host,
        metric=metric.name,
        first_at=identity.mark.first_at,
        change_pct=step.change_pct,
        scope=peers.scope,
        worse=metric.is_worse(after - before) if metric.better else None,
        before=before,
        after=after,
        nights_before=night - step.start,
        nights_after=step.end - night,
        is_latest=step.is_latest,
        peers=peers.count,
        peers_moved=peers.moved,
        environment_changes=environments.changes_near(history, night),
        accepted=identity in accepted,
        trials_left_out=history.left_out,
        provisional=step.provisional,
        may_alert=step.may_alert,
        history_id=own.history_id,
        tuning=own.tuning,
        difference=after - before,
        unit=metric.unit,
        definition=metric,
        identity=identity,
    )
