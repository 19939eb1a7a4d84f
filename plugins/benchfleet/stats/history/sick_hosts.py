"""Hosts, nodes and GPUs that are slower, hotter or hungrier than their own past, while their peers are not.

Each is measured against its own earlier level, so a card that was always a little slow is left alone, and a
fast card that slows is named even while it is still faster than some of its peers. Trials that throttle or
fail have no level, so a rise in their share is a sign of its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema.metrics import SHARES, judged_metrics
from benchfleet.stats.groups import Floats, Groups, column_medians
from benchfleet.stats.history.changes import Names, TrialNames
from benchfleet.stats.history.histories import change_pct, from_level, histories
from benchfleet.stats.history.levels import robust_sigma
from benchfleet.stats.history.marks import Identity, Mark, Marks
from benchfleet.stats.history.steps import Step, mean_levels, peers_of, steps_in
from benchfleet.stats.trials import MACHINE, prepare_trials

SYMPTOMS = {
    "duration_s": "slower",
    "throughput": "slower",
    "gpu_temp_max_c": "hotter",
    "gpu_energy_j": "hungrier",
    "gpu_power_mean_w": "hungrier",
}
SYMPTOMS_OF_SHARES = {
    "throttled_pct": "throttling",
    "untrusted_pct": "untrusted",
    "unstable_nights_pct": "unstable",
    "failed_pct": "failing",
}
_CARDS = [*MACHINE, "gpu_name", "gpu_uuids"]
# Stricter than for one history, as a fleet gives chance many tries.
FALSE_ALERT_CHANCE = 0.001
PEER_SPREAD_SIGMAS = 3.0


@dataclass(frozen=True)
class SickHost:
    """`before` and `after` are in the metric's unit. `last_at` is the latest night on which it was seen."""

    host: str
    node: str | None
    gpu_name: str | None
    gpu_uuids: str | None
    symptom: str
    case_id: str
    suite: str | None
    job: str
    parameters: str | None
    metric: str
    first_at: datetime
    last_at: datetime
    before: float
    after: float
    change_pct: float
    peers_change_pct: float | None
    peers: int
    trials_left_out: int
    history_id: str
    tuning: str | None
    identity: Identity

    @property
    def mark(self) -> Mark:
        return self.identity.mark

    @property
    def change_id(self) -> str:
        return self.mark.change_id


def find_sick_hosts(
    results: pd.DataFrame, accepted: Iterable[Mark] = (), least_pct: float = 3.0, least_c: float = 5.0
) -> list[SickHost]:
    """One row for each host or node, set of GPUs, case and metric that is still sick on its latest night."""
    if not (least_pct > 0 and least_c > 0):
        raise BadInput(f"the least signs of sickness must be above 0, not {least_pct}% and {least_c} °C")
    trials, baselines = prepare_trials(results), Marks(accepted)
    if trials["host"].hasnans:
        trials = trials[trials["host"].notna()].reset_index(drop=True)
    names, sick = Names(trials), []
    for signs in (*_worse_levels(trials, names, least_pct, least_c), *_risen_shares(trials, names)):
        sick += [row for row in signs if row.identity not in baselines][:1]
    return sorted(
        sick,
        key=lambda row: (row.host, row.node or "", row.gpu_uuids or "", row.job, row.case_id, row.metric),
    )


def _worse_levels(
    trials: pd.DataFrame, names: Names, least_pct: float, least_c: float
) -> Iterator[list[SickHost]]:
    for fleet in histories(trials, _CARDS, judged_metrics(SYMPTOMS)):
        least = least_c / 100 if fleet[0].metric.is_temperature else float(np.log1p(least_pct / 100))
        stepped = {
            number: steps
            for number, history in enumerate(fleet if len(fleet) > 1 else ())
            if history.proposal.cuts
            and (steps := [s for s in steps_in(history, least / 2, FALSE_ALERT_CHANCE) if not s.provisional])
        }
        if not stepped:
            continue
        owners = [names.of(history.first_rows[0]) for history in fleet]
        edges_us = [
            fleet[n].edges_us([0, *(s.night for s in own), own[-1].end]) for n, own in stepped.items()
        ]
        spans, means = Groups.sized(list(map(len, edges_us))), mean_levels(fleet, np.concatenate(edges_us))
        for (number, steps), span in zip(stepped.items(), spans.slices, strict=True):
            yield list(
                _unhealed(steps, means[_peers(number, owners), span.start : span.stop - 1], least, names)
            )


def _peers(number: int, owners: list[TrialNames]) -> list[int]:
    """The same model of GPU on other machines or, failing that, the other GPUs of this one."""
    own = owners[number]
    alike = [peer for peer, theirs in enumerate(owners) if peer != number and theirs.gpu_name == own.gpu_name]
    return [peer for peer in alike if owners[peer].machine != own.machine] or alike


def _risen_shares(trials: pd.DataFrame, names: Names) -> Iterator[list[SickHost]]:
    of_cards = [SHARES[name] for name in SYMPTOMS_OF_SHARES if name != "failed_pct"]
    # A trial can fail before its GPUs are recorded.
    for keys, shares in ((_CARDS, of_cards), (MACHINE, [SHARES["failed_pct"]])):
        for fleet in histories(trials, keys, shares):
            name = fleet[0].metric.name
            for steps in filter(None, (steps_in(history, 0) for history in fleet)):
                yield [
                    _sick_host(step, steps[-1].levels[1], peers.median_move, peers.count, names)
                    for step, peers in zip(steps, peers_of(steps, fleet), strict=True)
                    # A card's throttling is its own. Failures are the job's, unless peers run it without any.
                    if name == "throttled_pct"
                    or (peers.scope == "host" and (peers.count > peers.moved or name != "failed_pct"))
                ]


def _unhealed(steps: list[Step], theirs: Floats, least: float, names: Names) -> Iterator[SickHost]:
    """The steps for the worse since which every level has been worse than the peers' moves explain.

    `theirs` has a row for each peer: its mean before the first step, and after each.
    """
    sign = steps[0].history.metric.worse_sign
    own = np.array([steps[0].levels[0], *(step.levels[1] for step in steps)])
    for index, step in enumerate(steps):
        peer_moves = theirs[:, index + 1 :] - theirs[:, [index]]
        peer_moves = peer_moves[~np.isnan(peer_moves[:, -1])]
        if not len(peer_moves) or sign * (own[index + 1] - own[index]) < 0:
            continue
        usual = column_medians(peer_moves)
        excesses = sign * (own[index + 1 :] - own[index] - usual)
        spread = robust_sigma(peer_moves[:, -1] - usual[-1])
        if np.nanmin(excesses) >= least and excesses[-1] >= PEER_SPREAD_SIGMAS * spread:
            yield _sick_host(step, float(own[-1]), float(usual[-1]), len(peer_moves), names)


def _sick_host(step: Step, level_now: float, peer_move: float | None, peers: int, names: Names) -> SickHost:
    history, metric, level = step.history, step.history.metric, step.levels[0]
    own, identity = names.of(history.first_rows[step.night]), names.identity(step, "host", of_node=True)
    return SickHost(
        host=str(own.host),
        node=own.nodes,
        gpu_name=own.gpu_name,
        gpu_uuids=None if metric.name == "failed_pct" else own.gpu_uuids,
        symptom=(SYMPTOMS | SYMPTOMS_OF_SHARES)[metric.name],
        case_id=own.case_id,
        suite=own.suite,
        job=own.job,
        parameters=own.parameters,
        metric=metric.name,
        first_at=identity.mark.first_at,
        last_at=history.started_at(-1),
        before=from_level(metric, level),
        after=from_level(metric, level_now),
        change_pct=change_pct(metric, level, level_now),
        peers_change_pct=None if peer_move is None else change_pct(metric, level, level + peer_move),
        peers=peers,
        trials_left_out=history.left_out,
        history_id=own.history_id,
        tuning=own.tuning,
        identity=identity,
    )
