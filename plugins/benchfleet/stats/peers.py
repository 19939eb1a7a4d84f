"""What the other hosts that ran a case did around a step in one host's history."""

from dataclasses import dataclass

import numpy as np

from benchfleet.stats.histories import DAY_US, History
from benchfleet.stats.marks import Scope
from benchfleet.stats.runs import Floats, Groups, Ints, column_medians
from benchfleet.stats.spikes import LASTING_NIGHTS
from benchfleet.stats.steps import Step

# How long before and after a step the peers are looked at.
PEER_NIGHTS = 14


@dataclass(frozen=True)
class Peers:
    """Those that ran the case on both sides of the step, and those of them that moved at least half as far.

    A peer needs no step of its own: a small change of the whole fleet stands out on only some hosts.
    """

    count: int
    moved: int
    median_move: float | None

    @property
    def scope(self) -> Scope:
        """The fleet's if most hosts moved, counting the step's own."""
        return "fleet" if self.moved and 2 * (self.moved + 1) > self.count + 1 else "host"


def peers_of(steps: list[Step], fleet: list[History]) -> list[Peers]:
    found: dict[Step, Peers] = {}
    for provisional in {step.provisional for step in steps}:
        alike = [step for step in steps if step.provisional == provisional]
        means = mean_levels(fleet, np.array([_window_us(step) for step in alike]), not provisional)
        moves = means[..., 1] - means[..., 0]
        moves[[fleet.index(step.history) for step in alike], np.arange(len(alike))] = np.nan
        sizes = np.array([step.levels[1] - step.levels[0] for step in alike])
        counts, moved = (~np.isnan(moves)).sum(0).tolist(), (moves / sizes >= 0.5).sum(0).tolist()
        for step, count, far, usual in zip(alike, counts, moved, column_medians(moves).tolist(), strict=True):
            found[step] = Peers(count, far, usual if count else None)
    return [found[step] for step in steps]


def mean_levels(fleet: list[History], edges_us: Ints, lasting: bool = True) -> Floats:
    """For each history, its mean level between each time and the next along the last axis.

    It is NaN with too few nights. Unless it must be `lasting`, one night is enough, and spikes count.
    """
    runs = Groups.sized([len(history.levels) for history in fleet])
    starts_us = np.concatenate([history.starts_us for history in fleet])
    # A peer's trials of the same night may start some hours earlier.
    leads_us = np.minimum(runs.median_moves(starts_us.astype(np.float64)), DAY_US).astype(np.int64) // 2
    latest_us = starts_us + runs.spread(leads_us)
    nights = np.array([own.start + latest_us[own].searchsorted(edges_us) for own in runs.slices])
    levels = [history.levels if lasting else history.raw_levels for history in fleet]
    counts, sums = np.diff(nights), np.diff(np.concatenate([[0], *levels]).cumsum()[nights])
    means: Floats = sums / np.where(counts >= (LASTING_NIGHTS if lasting else 1), counts, np.nan)
    return means


def _window_us(step: Step) -> list[int]:
    nights = max(step.start, step.night - PEER_NIGHTS), step.night, min(step.end, step.night + PEER_NIGHTS)
    return step.history.edges_us(nights)
