"""What the other hosts that ran a case did around a step in one host's history."""

from dataclasses import dataclass

import numpy as np

from benchfleet.stats.histories import History
from benchfleet.stats.marks import Scope
from benchfleet.stats.runs import Ints, median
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
        edges_us = np.array([_window_us(step) for step in alike])
        means = np.array([peer.mean_levels(edges_us, not provisional) for peer in fleet])
        for step, column in zip(alike, (means[..., 1] - means[..., 0]).T, strict=True):
            others = np.delete(column, fleet.index(step.history))
            others, size = others[~np.isnan(others)], step.levels[1] - step.levels[0]
            usual = median(others) if len(others) else None
            found[step] = Peers(len(others), int((others / size >= 0.5).sum()), usual)
    return [found[step] for step in steps]


def _window_us(step: Step) -> Ints:
    nights = max(step.start, step.night - PEER_NIGHTS), step.night, min(step.end, step.night + PEER_NIGHTS)
    return step.history.edges_us(nights)
