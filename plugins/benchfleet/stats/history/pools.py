"""One history for a pool, whose nodes differ, and whose nights run on different ones of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchfleet.stats.groups import Floats, Groups, Ints
from benchfleet.stats.history.corrections import refitted
from benchfleet.stats.history.fit import ASSUMED_NOISE, ASSUMED_SPREAD, ASSUMED_WEIGHT, PoolFit, PoolNights
from benchfleet.stats.history.histories import Figures, Histories, History, to_levels
from benchfleet.stats.history.levels import LASTING_NIGHTS, night_levels
from benchfleet.stats.history.steps import Segments, Step, peers_of

# A night alerts at once only if it stands out even where its offset is wrong by this many standard errors.
_OFFSET_SIGMAS = 3.0
_STRAY_ROUNDS = 3


def host_fleets(histories: Histories, figures: Figures) -> Iterator[list[History]]:
    """Yields for each metric and case its history on each host. A pool's is that of its average node."""
    has_pools = histories.nodes.any()
    for metric, values in figures.items():
        for fleet in histories.fleets(metric, values, ["host"]):
            yield [
                _pooled_and_joined(histories, history, values)
                if has_pools and not metric.is_share and np.ptp(histories.nodes[history.rows])
                else history
                for history in fleet
            ]


def _pooled_and_joined(histories: Histories, history: History, values: Floats) -> History:
    """Joins were first fitted to whichever nodes ran, so they are fitted again without the nodes' offsets."""
    pooled, fit = _pooled(histories, history, values)
    if history.joins:
        pooled, _ = _pooled(histories, replace(history, joins=refitted(history.joins, fit)), values)
    return replace(pooled, as_measured=history)


def may_hide_in_offsets(histories: Histories, step: Step, pooled: Segments) -> bool:
    """Returns whether a step of a pool's history `as_measured` may be the job's, though `pooled` lacks it.

    When a pool moves to other nodes, the fit takes any step of that night for their offsets. Only a node that
    ran on both sides, and moved less than half as far, shows that to be right.
    """
    history, size = step.history, step.levels[1] - step.levels[0]
    nights = np.repeat(np.arange(len(history.counts)), history.counts)
    values = histories.trials[history.metric.column].to_numpy(np.float64)[history.rows]
    levels = to_levels(history.metric, values) + history.shifts[nights]
    for known in pooled.steps:
        known_size = known.levels[1] - known.levels[0]
        if abs(known.night - step.night) < LASTING_NIGHTS and known_size / size >= 0.5:
            return False
        levels[nights >= known.night] -= known_size
    nodes, is_after = histories.nodes[history.rows], nights >= step.night
    return all(
        (np.median(levels[(nodes == node) & is_after]) - np.median(levels[(nodes == node) & ~is_after]))
        / size
        >= 0.5
        for node in np.intersect1d(nodes[is_after], nodes[~is_after])
    )


def has_just_moved(histories: Histories, history: History) -> bool:
    """Returns whether the latest nights, too few for a step, ran only on nodes that no earlier one did."""
    earlier, latest = np.split(histories.nodes[history.rows], [history.counts[: 1 - LASTING_NIGHTS].sum()])
    return not np.isin(latest, earlier).any()


def _pooled(histories: Histories, history: History, values: Floats) -> tuple[History, PoolFit]:
    """Returns the history without the offsets of its nodes, and its fit.

    A visit is the trials of one node on one night.
    """
    metric, nodes = history.metric, histories.nodes[history.rows]
    nights = np.repeat(np.arange(len(history.counts)), history.counts)
    order = np.lexsort((nights, nodes))
    rows, nodes, nights = history.rows[order], nodes[order], nights[order]
    by_visit, shifts = Groups.of(nights, nodes), history.shifts[nights]
    nodes, nights = nodes[by_visit.firsts], nights[by_visit.firsts]
    [visits] = histories.build([metric], values, rows, by_visit, Groups.sized([len(nights)]), shifts)

    by_node = Groups.of(nodes)
    of_nodes = histories.build([metric] * len(by_node.counts), values, rows, by_visit, by_node, shifts)
    offset_starts = np.sort([*by_node.firsts, *_steps_of_single_nodes(of_nodes, by_node)])
    offset_numbers = offset_starts.searchsorted(np.arange(len(nights)), "right") - 1

    in_time = np.argsort(nights, kind="stable")
    nights, offset_numbers = nights[in_time], offset_numbers[in_time]
    kept, offsets, loadings = _offsets_within_nights(visits.raw_levels[in_time], nights, offset_numbers)
    chosen, offsets, by_night = in_time[kept], offsets[offset_numbers[kept]], Groups.of(nights[kept])
    means = by_night.sums(visits.raw_levels[chosen] - offsets) / by_night.counts
    variances = by_night.sums(visits.trial_variances[chosen]) / by_night.counts**2
    directions, lengths, _ = np.linalg.svd(loadings, full_matrices=False)

    fit = PoolFit.of(PoolNights(means, variances, directions, lengths**2))
    levels, raw_levels = fit.levels_without_offsets()
    lowest = np.minimum.reduceat(visits.lowest_trials[chosen] - offsets, by_night.firsts)
    highest = np.maximum.reduceat(visits.highest_trials[chosen] - offsets, by_night.firsts)
    moves, margins = raw_levels - means, _OFFSET_SIGMAS * fit.offset_errors()
    pooled = replace(
        history,
        levels=levels,
        raw_levels=raw_levels,
        lowest_trials=lowest + moves - margins,
        highest_trials=highest + moves + margins,
        trial_variances=variances,
        fit=fit,
    )
    return pooled, fit


def _steps_of_single_nodes(of_nodes: list[History], by_node: Groups) -> list[int]:
    """Returns the visits from which a node needs a new offset, because it stepped and its peers didn't.

    What happens to most nodes in turn is a change of the pool instead.
    """
    first_visits = {
        history: first
        for history, first in zip(of_nodes, by_node.firsts.tolist(), strict=True)
        if len(history.levels) >= LASTING_NIGHTS
    }
    steps = [step for history in first_visits for step in Segments(history, 0).steps]
    peers_by_step = peers_of(steps, list(first_visits))
    alone = [step for step, peers in peers_by_step.items() if peers.total and peers.scope == "host"]
    if 2 * len({step.history for step in alone}) > len(first_visits):
        return []
    return [first_visits[step.history] + step.night for step in alone]


def _offsets_within_nights(levels: Floats, nights: Ints, numbers: Ints) -> tuple[Ints, Floats, Floats]:
    """Estimates offsets from the differences between nodes that ran on one night, which no step can touch.

    The arguments are of visits in time order, and `numbers` say which offset each has. Returns the visits
    that are no strays, the offsets by ridge regression, and how their remaining errors move each night.
    """
    by_night, kept = Groups.of(nights), np.arange(len(levels))
    night_count = len(by_night.firsts)
    for attempt in range(_STRAY_ROUNDS):
        ran = np.zeros((night_count, numbers.max() + 1))
        ran[nights[kept], numbers[kept]] = 1
        shares = ran / ran.sum(axis=1, keepdims=True)
        centred = levels[kept] - (np.bincount(nights[kept], levels[kept]) / ran.sum(axis=1))[nights[kept]]
        sums = np.bincount(numbers[kept], centred, ran.shape[1])
        sizes, axes = np.linalg.eigh(np.diag(ran.sum(axis=0)) - ran.T @ shares)
        is_seen, along, contrasts = sizes > 1e-9, axes.T @ sums, len(kept) - night_count
        squares = centred @ centred - (along[is_seen] ** 2 / sizes[is_seen]).sum()
        noise = (squares + ASSUMED_WEIGHT * ASSUMED_NOISE**2) / (contrasts - is_seen.sum() + ASSUMED_WEIGHT)
        weight = max(centred @ centred / max(contrasts, 1), ASSUMED_SPREAD**2) / noise
        unknown_shares = 1 / (1 + weight * sizes * is_seen)
        offsets = axes @ (weight * unknown_shares * along)
        is_typical = night_levels(levels - offsets[numbers], by_night, Groups.sized([night_count])).is_kept
        if attempt == _STRAY_ROUNDS - 1 or np.array_equal(np.flatnonzero(is_typical), kept):
            break
        kept = np.flatnonzero(is_typical)
    return kept, offsets, shares @ axes * np.sqrt(unknown_shares)
