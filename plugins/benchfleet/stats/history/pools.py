"""One history for a pool, whose nodes differ, and whose nights run on different ones of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric
from benchfleet.stats.groups import Floats, Groups, Ints, group_numbers
from benchfleet.stats.history.corrections import refitted
from benchfleet.stats.history.fit import (
    ASSUMED_NOISE,
    ASSUMED_SPREAD,
    ASSUMED_WEIGHT,
    PoolNights,
    fitted,
    levels_without_offsets,
)
from benchfleet.stats.history.histories import History, histories, histories_of
from benchfleet.stats.history.levels import LASTING_NIGHTS, night_levels
from benchfleet.stats.history.steps import Step, peers_of, steps_in
from benchfleet.stats.trials import MACHINE

# A night alerts at once only if it stands out even where its offset is wrong by this many standard errors.
OFFSET_SIGMAS = 3.0
_STRAY_ROUNDS = 3


def host_histories(
    trials: pd.DataFrame, metrics: Sequence[Metric], by_node: bool = False
) -> Iterator[list[History]]:
    """As `histories` by host. The levels of a pool are those of its average node, unless it is `by_node`."""
    nodes = group_numbers(trials, ["nodes"])
    has_pools = nodes.any()
    for fleet in histories(trials, MACHINE if by_node else ["host"], metrics):
        yield [
            _pooled_and_joined(history, nodes[history.rows], trials)
            if has_pools and not history.metric.is_share and np.ptp(nodes[history.rows])
            else history
            for history in fleet
        ]


def is_on_most_nodes(step: Step, trials: pd.DataFrame) -> bool:
    """Whether the trials that go wrong since a share rose are on most of a pool's nodes, and two at least."""
    history = step.history
    since = trials.iloc[history.rows[history.counts[: step.night].sum() :]]
    went_wrong = since.groupby("nodes", observed=True)[history.metric.name].any()
    return bool(went_wrong.sum() > max(len(went_wrong) / 2, 1))


def _pooled_and_joined(history: History, nodes: Ints, trials: pd.DataFrame) -> History:
    """Joins were first fitted to whichever nodes ran, so they are fitted again without the nodes' offsets."""
    pooled = _pooled(history, nodes, trials)
    if pooled.joins and pooled.pool:
        pooled = _pooled(replace(history, joins=refitted(pooled.joins, pooled.pool)), nodes, trials)
    return pooled


def _pooled(history: History, nodes: Ints, trials: pd.DataFrame) -> History:
    """A visit is the trials of one node on one night."""
    metric, values = history.metric, trials[history.metric.column].to_numpy(np.float64)
    times_us = np.asarray(trials["night_at"].astype("int64"), dtype=np.int64)
    nights = np.repeat(np.arange(len(history.counts)), history.counts)
    order = np.lexsort((nights, nodes))
    rows, nodes, nights = history.rows[order], nodes[order], nights[order]
    by_visit = Groups.of(nights, nodes)
    firsts = by_visit.firsts
    whole, joined = Groups.sized([len(firsts)]), history.shifts[nights]
    [visits] = histories_of([metric], rows, by_visit, whole, values, times_us, [0], joined)

    by_node = Groups.of(nodes[firsts])
    count = len(by_node.counts)
    of_nodes = histories_of([metric] * count, rows, by_visit, by_node, values, times_us, [0] * count, joined)
    lasting = {
        start: own
        for start, own in zip(by_node.firsts.tolist(), of_nodes, strict=True)
        if len(own.levels) >= LASTING_NIGHTS
    }
    offset_starts = np.sort([*by_node.firsts, *_own_steps(lasting)])
    offset_numbers = offset_starts.searchsorted(np.arange(len(firsts)), "right") - 1

    by_night = np.argsort(nights[firsts], kind="stable")
    nights, offset_numbers = nights[firsts][by_night], offset_numbers[by_night]
    kept, offsets, loadings = _offsets_within_nights(visits.raw_levels[by_night], nights, offset_numbers)
    chosen, offsets = by_night[kept], offsets[offset_numbers[kept]]
    starts = np.flatnonzero(np.diff(nights[kept], prepend=-1))
    counts = np.diff(starts, append=len(chosen))
    means = np.add.reduceat(visits.raw_levels[chosen] - offsets, starts) / counts
    variances = np.add.reduceat(visits.trial_variances[chosen], starts) / counts**2
    directions, lengths, _ = np.linalg.svd(loadings, full_matrices=False)

    model = fitted(PoolNights(means, variances, directions, lengths**2))
    levels, raw_levels = levels_without_offsets(model)
    shifts, margins = raw_levels - means, OFFSET_SIGMAS * model.offset_errors()
    return replace(
        history,
        levels=levels,
        raw_levels=raw_levels,
        lowest_trials=np.minimum.reduceat(visits.lowest_trials[chosen] - offsets, starts) + shifts - margins,
        highest_trials=np.maximum.reduceat(visits.highest_trials[chosen] - offsets, starts)
        + shifts
        + margins,
        trial_variances=variances,
        pool=model,
    )


def _own_steps(of_nodes: dict[int, History]) -> list[int]:
    """The visits from which a node needs a new offset, because it stepped and its peers didn't.

    `of_nodes` is by each node's first visit. What happens to most nodes in turn is a change of the pool.
    """
    starts = {history: start for start, history in of_nodes.items()}
    steps = [step for history in starts for step in steps_in(history, 0)]
    own = [
        step
        for step, peers in zip(steps, peers_of(steps, list(starts)), strict=True)
        if peers.count and peers.scope == "host"
    ]
    is_of_few = 2 * len({step.history for step in own}) <= len(starts)
    return [starts[step.history] + step.night for step in own if is_of_few]


def _offsets_within_nights(levels: Floats, nights: Ints, numbers: Ints) -> tuple[Ints, Floats, Floats]:
    """What nodes that ran on one night say of each other, which no step can touch. Visits are by night.

    Returns the visits that are no strays, the offsets, and how their remaining errors move each night.
    """
    by_night, kept = Groups.of(nights), np.arange(len(levels))
    firsts, whole = by_night.firsts, Groups.sized([len(by_night.firsts)])
    for round in range(_STRAY_ROUNDS):
        ran = np.zeros((len(firsts), numbers.max() + 1))
        ran[nights[kept], numbers[kept]] = 1
        shares = ran / ran.sum(axis=1, keepdims=True)
        centred = levels[kept] - (np.bincount(nights[kept], levels[kept]) / ran.sum(axis=1))[nights[kept]]
        sums = np.bincount(numbers[kept], centred, ran.shape[1])
        sizes, axes = np.linalg.eigh(np.diag(ran.sum(axis=0)) - ran.T @ shares)
        known, along, contrasts = sizes > 1e-9, axes.T @ sums, len(kept) - len(firsts)
        squares = centred @ centred - (along[known] ** 2 / sizes[known]).sum()
        noise = (squares + ASSUMED_WEIGHT * ASSUMED_NOISE**2) / (contrasts - known.sum() + ASSUMED_WEIGHT)
        weight = max(centred @ centred / max(contrasts, 1), ASSUMED_SPREAD**2) / noise
        unknown_shares = 1 / (1 + weight * sizes * known)
        offsets = axes @ (weight * unknown_shares * along)
        typical = np.flatnonzero(night_levels(levels - offsets[numbers], by_night, whole).kept)
        if round == _STRAY_ROUNDS - 1 or np.array_equal(typical, kept):
            break
        kept = typical
    return kept, offsets, shares @ axes * np.sqrt(unknown_shares)
