"""Changes in each case's history on each host, and whether each regression is still open."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from benchfleet.errors import BadInput
from benchfleet.schema import corrections
from benchfleet.schema.metrics import SHARES, SPEED_AND_ENERGY, Metric, judged_metrics, own_names
from benchfleet.stats.groups import Ints, ParsedRows, group_numbers
from benchfleet.stats.history.corrections import Methods
from benchfleet.stats.history.fit import FALSE_ALERT_CHANCE
from benchfleet.stats.history.histories import History, change_pct
from benchfleet.stats.history.levels import LASTING_NIGHTS
from benchfleet.stats.history.marks import Identity, Mark, Marks, Scope
from benchfleet.stats.history.pools import host_histories, is_on_most_nodes
from benchfleet.stats.history.steps import (
    FEWEST_EARLIER_NIGHTS,
    Peers,
    Step,
    lasting_cuts,
    noise_around_levels,
    peers_of,
    provisional_night,
    steps_in,
)
from benchfleet.stats.trials import ENVIRONMENT, as_declared, as_text, json_object, prepare_trials

# MERGED naming:
# Whose history a step is in.


class TrialNames(NamedTuple):
    history_id: str
    case_id: str
    suite: str | None
    job: str
    parameters: str | None
    tuning: str | None
    host: str | None
    nodes: str | None
    gpu_name: str | None
    gpu_uuids: str | None

    @property
    def machine(self) -> tuple[str | None, str | None]:
        return self.host, self.nodes


class Names(ParsedRows[TrialNames]):
    def __init__(self, trials: pd.DataFrame) -> None:
        super().__init__(trials, TrialNames._fields, lambda values: TrialNames._make(map(as_text, values)))

    of = ParsedRows.__getitem__

    def identity(self, step: Step, scope: Scope, of_node: bool = False) -> Identity:
        history = step.history
        own, first_at = self.of(history.first_rows[step.night]), history.started_at(step.night)
        mark = Mark(
            own.case_id,
            own.host,
            history.metric.name,
            first_at,
            step.change_pct,
            scope,
            step.provisional,
            own.tuning,
            step.values[1] - step.values[0],
            own.nodes if of_node else None,
        )
        return Identity(mark, *step.span, self._case_ids[own.history_id])

    @cached_property
    def _case_ids(self) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for history_id, case_id in {(row[0], row[1]) for row in self.distinct}:
            found[history_id] = found.get(history_id, frozenset()) | {case_id}
        return found


# MERGED environment:
# What changed in the record around a step.

WATCHED = (*ENVIRONMENT, "gpu_name", "gpu_uuids", "gpu_count", "batch_size", "nodes")
_OF_THE_NODE = (
    *("driver_version", "cuda_version", "kernel", "python_version", "gpu_power_limit_w", "gpu_clocks_mhz"),
    *("gpu_name", "gpu_uuids", "nodes"),
)
# On a pool, these differ from night to night with the node. They have changed only if this many nights agree.
_SETTLED_NIGHTS = 10
# A step can be placed two nights out. The nearest difference is the likeliest cause.
NIGHTS_AROUND = (0, -1, 1, -2, 2)


@dataclass(frozen=True)
class EnvironmentChange:
    field: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.field}: {self.before} -> {self.after}"


class Environments:
    def __init__(self, trials: pd.DataFrame) -> None:
        self._of = ParsedRows(trials, WATCHED, lambda values: dict(_recorded(values))).__getitem__
        self._nodes = group_numbers(trials, ["nodes"])
        self._has_nodes = bool(self._nodes.any())

    def changes_near(self, history: History, night: int) -> tuple[EnvironmentChange, ...]:
        nearest: dict[str, EnvironmentChange] = {}
        is_pool = self._has_nodes and bool(np.ptp(self._nodes[history.rows]))
        reach = (_SETTLED_NIGHTS if is_pool else 1) + max(NIGHTS_AROUND)
        nights = {
            near: self._of_most(history.rows_of(near)) if is_pool else self._of(history.last_rows[near])
            for near in range(max(night - reach, 0), min(night + reach, len(history.levels)))
        }
        for near in (night + offset for offset in NIGHTS_AROUND if 0 < night + offset < len(history.levels)):
            new = (item for item in nights[near].items() if item not in nights[near - 1].items())
            for field, value in new if nights[near] is not nights[near - 1] else ():
                span = _SETTLED_NIGHTS if is_pool and field in _OF_THE_NODE else 1
                before, after = (
                    [nights[other].get(field) for other in range(start, start + span) if other in nights]
                    for start in (near - span, near)
                )
                usual, count = Counter(before).most_common(1)[0]
                # What was not recorded is not known to have changed.
                if (
                    usual is not None
                    and 2 * count >= len(before)
                    and value not in before
                    and usual not in after
                ):
                    nearest.setdefault(field, EnvironmentChange(field, usual, value))
        return tuple(nearest.values())

    def _of_most(self, rows: Ints) -> dict[str, str]:
        counts = Counter(item for row in rows for item in self._of(row).items())
        return {field: value for (field, value), count in counts.items() if 2 * count > len(rows)}


def _recorded(values: Any) -> Iterator[tuple[str, str]]:
    for field, value in zip(WATCHED, values, strict=True):
        if field == "commits":
            yield from ((f"commits.{name}", str(commit)) for name, commit in json_object(value).items())
        elif (known := as_text(value)) is not None:
            yield field, known


# MERGED changes:
# Changes in each case's history on each host, and whether the rest of the fleet moved too.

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


# MERGED suspects:
# Histories whose latest night looks worse. The bar is low, because a rerun follows, and not an alert.

NEEDLESS_RERUN_CHANCE = 0.02
"""For each look at an unchanged history."""


@dataclass(frozen=True)
class Suspect:
    """The rows are of a trial of the last good night, and of one of the latest."""

    metric: str
    change_pct: float
    good_row: int
    bad_row: int
    is_plain: bool
    """It is so far out that it alerts without a rerun."""


def find_suspects(
    trials: pd.DataFrame, campaign_id: str, metrics: Sequence[str], least_pct: float
) -> list[Suspect]:
    """Of this campaign, by metric and then the worst first. `trials` are prepared."""
    found: list[Suspect] = []
    for metric in judged_metrics(metrics, own_names(trials.columns)):
        own = (history for fleet in host_histories(trials, [metric]) for history in fleet)
        latest = (
            history for history in own if trials["campaign_id"].iloc[history.last_rows[-1]] == campaign_id
        )
        suspects = filter(None, (_suspect(history, math.log1p(least_pct / 100)) for history in latest))
        found += sorted(suspects, key=lambda suspect: -abs(suspect.change_pct))
    return found


def _suspect(history: History, least_step: float) -> Suspect | None:
    night, levels = len(history.levels) - 1, history.levels
    # A rerun judges ratios, in one direction.
    if night < FEWEST_EARLIER_NIGHTS or history.metric.scale or history.metric.better is None:
        return None
    least_step = max(least_step, history.negligible_step)
    cuts, _ = lasting_cuts(history, least_step / 2, FALSE_ALERT_CHANCE)
    start = cuts[-1] if cuts else 0
    moves = history.metric.worse_sign * (history.raw_levels - levels[start:night].mean())
    # The step may have come a night or two ago, and not have stood out then.
    while night > start and moves[night - 1] > moves[-1] / 2:
        night -= 1
    if night < max(start + LASTING_NIGHTS, FEWEST_EARLIER_NIGHTS):
        return None
    level = float(levels[start:night].mean())
    noise, freedom = noise_around_levels(levels[:night], cuts)
    needed = -stdtrit(freedom, NEEDLESS_RERUN_CHANCE) * noise * math.sqrt(1 + 1 / (night - start))
    if history.metric.worse_sign * (history.raw_levels[-1] - level) < max(least_step, needed):
        return None
    return Suspect(
        history.metric.name,
        change_pct(history.metric, level, history.raw_levels[-1]),
        int(history.last_rows[night - 1]),
        int(history.last_rows[-1]),
        provisional_night(history, cuts, least_step) is not None,
    )
