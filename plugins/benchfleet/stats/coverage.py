"""Where finding no change says nothing, because the trials could not have shown one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchfleet.schema.metrics import SHARES, Metric, judged_metrics, own_names
from benchfleet.stats.distinct import group_numbers
from benchfleet.stats.doubts import Doubt, Threshold
from benchfleet.stats.methods import Methods
from benchfleet.stats.naming import Names
from benchfleet.stats.pools import host_histories
from benchfleet.stats.spikes import LASTING_NIGHTS
from benchfleet.stats.trials import MACHINE, prepare_trials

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
