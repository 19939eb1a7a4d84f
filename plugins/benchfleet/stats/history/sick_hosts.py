"""Hosts, nodes and GPUs that are slower, hotter or hungrier than their own past, while their peers are not.

Each is measured against its own earlier level, so a card that was always a little slow is left alone, and a
fast card that slows is named even while it is still faster than some of its peers. Trials that throttle or
fail have no level, so a rise in their share is a sign of its own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema.metrics import PER_STEP_METRICS
from benchfleet.stats.groups import Floats, Groups, column_medians
from benchfleet.stats.history.fit import TO_CALL_SICK
from benchfleet.stats.history.histories import Histories, History, TrialNames, change_pct, from_level
from benchfleet.stats.history.levels import robust_sigma
from benchfleet.stats.history.marks import Identity, Mark, Marks
from benchfleet.stats.history.steps import Segments, Step, levels_on_nights, mean_levels, peers_of
from benchfleet.stats.trials import MACHINE

SYMPTOMS = {
    "duration_s": "slower",
    "throughput": "slower",
    "gpu_temp_max_c": "hotter",
    "gpu_energy_j": "hungrier",
    "gpu_power_mean_w": "hungrier",
}
"""What a host is called if one of these metrics gets worse."""
_SYMPTOMS_OF_SHARES = {
    "throttled_pct": "throttling",
    "untrusted_pct": "untrusted",
    "unstable_nights_pct": "unstable",
    "failed_pct": "failing",
}
_SYMPTOMS_PER_STEP = {PER_STEP_METRICS[name]: SYMPTOMS[name] for name in SYMPTOMS if name in PER_STEP_METRICS}
_EVERY_SYMPTOM = SYMPTOMS | _SYMPTOMS_PER_STEP | _SYMPTOMS_OF_SHARES
_CARDS = (*MACHINE, "gpu_name", "gpu_uuids")
_PEER_SPREAD_SIGMAS = 3.0
# A machine that has not run a case for this long, while others have, was drained or replaced.
_RETIRED_AFTER = timedelta(days=14)


@dataclass(frozen=True)
class SickHost:
    """One sign of sickness in one case. The table `sick_hosts` describes its fields."""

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
        """What to store in order to recognise this sign."""
        return self.identity.mark

    @property
    def change_id(self) -> str:
        """The id that `benchfleet accept` takes."""
        return self.mark.change_id


def find_sick_hosts(
    results: pd.DataFrame | Histories,
    accepted: Iterable[Mark] = (),
    least_pct: float = 3.0,
    least_c: float = 5.0,
) -> list[SickHost]:
    """Returns a sign for each set of GPUs, case and metric that is still sick on its latest night."""
    return Checkup(Histories.of(results), least_pct, least_c).signs(Marks(accepted))


class Checkup:
    """The histories of each set of GPUs in the metrics that show sickness, cut at their steps."""

    def __init__(self, histories: Histories, least_pct: float, least_c: float) -> None:
        if not (least_pct > 0 and least_c > 0):
            raise BadInput(f"the least signs of sickness must be above 0, not {least_pct}% and {least_c} °C")
        self._histories, self._least_pct, self._least_c = histories, least_pct, least_c
        defaults = histories.figures((), list(SYMPTOMS))
        self.figures = {
            metric: values for metric, values in defaults.items() if metric.name in _EVERY_SYMPTOM
        }
        self.fleets = [
            [Segments(history, self._least_move(history) / 2, TO_CALL_SICK) for history in fleet]
            for metric, values in self.figures.items()
            for fleet in histories.fleets(metric, values, _CARDS)
        ]

    def signs(self, accepted: Marks) -> list[SickHost]:
        """Returns each history's earliest sign that is not accepted, by host, unless its machine is gone."""
        sick = []
        for signs in (*self._worse_levels(), *self._risen_shares()):
            sick += [sign for sign in signs if sign.identity not in accepted][:1]
        if sick:
            latest = self._histories.trials.groupby("history_id", observed=True)["night_at"].max()
            sick = [sign for sign in sick if latest[sign.history_id] - sign.last_at <= _RETIRED_AFTER]
        return sorted(
            sick,
            key=lambda row: (row.host, row.node or "", row.gpu_uuids or "", row.job, row.case_id, row.metric),
        )

    def _least_move(self, history: History) -> float:
        return self._least_c / 100 if history.metric.is_temperature else math.log1p(self._least_pct / 100)

    def _names(self, history: History) -> TrialNames:
        return self._histories.names[history.rows[0]]

    def _worse_levels(self) -> Iterator[list[SickHost]]:
        """Yields the signs of each history that has lasting steps and peers."""
        for segmented in (fleet for fleet in self.fleets if any(segments.cuts for segments in fleet)):
            segmented = [segments for segments in segmented if self._names(segments.history).host is not None]
            fleet = [segments.history for segments in segmented]
            stepped = {n: one.steps[: len(one.cuts)] for n, one in enumerate(segmented) if one.cuts}
            if len(fleet) < 2 or not stepped:
                continue
            names = list(map(self._names, fleet))
            edges_us = [
                fleet[number].edges_us([0, *(step.night for step in steps), steps[-1].end])
                for number, steps in stepped.items()
            ]
            spans, means = (
                Groups.sized(list(map(len, edges_us))),
                mean_levels(fleet, np.concatenate(edges_us)),
            )
            for (number, steps), span in zip(stepped.items(), spans.slices, strict=True):
                peers = _peers(number, names)
                peer_levels = means[peers, span.start : span.stop - 1]
                yield list(self._unhealed(steps, [fleet[peer] for peer in peers], peer_levels))

    def _unhealed(self, steps: list[Step], peers: list[History], peer_levels: Floats) -> Iterator[SickHost]:
        """Yields the steps for the worse since which every level was worse than the peers' moves explain.

        `peer_levels` has a row for each peer: its mean before the first step, and after each.
        """
        sign, least_move = steps[0].history.metric.worse_sign, self._least_move(steps[0].history)
        levels = np.array([steps[0].levels[0], *(step.levels[1] for step in steps)])
        for index, step in enumerate(steps):
            peer_moves = peer_levels[:, index + 1 :] - peer_levels[:, [index]]
            peer_moves = peer_moves[~np.isnan(peer_moves[:, -1])]
            if not len(peer_moves) or sign * (levels[index + 1] - levels[index]) < 0:
                continue
            usual = column_medians(peer_moves)
            excesses = sign * (levels[index + 1 :] - levels[index] - usual)
            if (
                np.nanmin(excesses) >= least_move
                and excesses[-1] >= _PEER_SPREAD_SIGMAS * robust_sigma(peer_moves[:, -1] - usual[-1])
                and not _kept_pace(step, steps[-1], peers, least_move / 2)
            ):
                yield self._sign(step, float(levels[-1]), float(usual[-1]), len(peer_moves), _CARDS)

    def _risen_shares(self) -> Iterator[list[SickHost]]:
        """Yields the signs of each history of a share that has risen."""
        for metric, values in self._histories.shares(_SYMPTOMS_OF_SHARES).items():
            is_failure = metric.name == "failed_pct"
            keys = MACHINE if is_failure else _CARDS  # A trial can fail before its GPUs are recorded.
            for fleet in self._histories.fleets(metric, values, keys):
                fleet = [history for history in fleet if self._names(history).host is not None]
                for steps in filter(None, (Segments(history, 0).steps for history in fleet)):
                    peers = peers_of(steps, fleet)
                    yield [
                        self._sign(
                            step, steps[-1].levels[1], peers[step].median_move, peers[step].total, keys
                        )
                        for step in steps
                        # A card's throttling is its own. Failures are the job's, unless a peer has none.
                        if metric.name == "throttled_pct"
                        or (peers[step].scope == "host" and (peers[step].total or not is_failure))
                    ]

    def _sign(
        self, step: Step, level_now: float, peer_move: float | None, peers: int, keys: Sequence[str]
    ) -> SickHost:
        history, metric, level = step.history, step.history.metric, step.levels[0]
        names = self._histories.names[history.first_rows[step.night]]
        return SickHost(
            host=str(names.host),
            node=names.nodes,
            gpu_name=names.gpu_name,
            gpu_uuids=names.gpu_uuids if "gpu_uuids" in keys else None,
            symptom=_EVERY_SYMPTOM[metric.name],
            case_id=names.case_id,
            suite=names.suite,
            job=names.job,
            parameters=names.parameters,
            metric=metric.name,
            first_at=history.started_at(step.night),
            last_at=history.started_at(-1),
            before=from_level(metric, level),
            after=from_level(metric, level_now),
            change_pct=change_pct(metric, level, level_now),
            peers_change_pct=None if peer_move is None else change_pct(metric, level, level + peer_move),
            peers=peers,
            trials_left_out=self._histories.left_out(history, keys),
            history_id=names.history_id,
            tuning=names.tuning,
            identity=step.identity(self._histories, "host", of_node=True),
        )


def _kept_pace(step: Step, last: Step, peers: list[History], tolerance: float) -> bool:
    """Returns whether a machine stands as it did before a step, beside peers that ran on the same nights.

    One that skips nights, as a pool's nodes do, meets the fleet's steps late or blends two of its levels. Its
    means then differ from its peers' although no night does.
    """
    history = step.history
    gaps = history.raw_levels - np.array([levels_on_nights(peer, history) for peer in peers])
    before, now = (
        column_medians(gaps[:, nights].T)
        for nights in (slice(step.start, step.night), slice(last.night, None))
    )
    [move] = column_medians((now - before)[:, None])
    return bool(history.metric.worse_sign * move < tolerance)  # Without such peers it is NaN.


def _peers(number: int, names: list[TrialNames]) -> list[int]:
    """Returns the same model of GPU on other machines or, failing that, the other GPUs of this one."""
    gpu_name, machine = names[number].gpu_name, (names[number].host, names[number].nodes)
    alike = [peer for peer, theirs in enumerate(names) if peer != number and theirs.gpu_name == gpu_name]
    return [peer for peer in alike if (names[peer].host, names[peer].nodes) != machine] or alike
