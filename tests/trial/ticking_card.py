"""A seeded card with the timing and noise that were recorded on an H200, whose true energy is known."""

from bisect import bisect_right
from itertools import accumulate, pairwise
from random import Random

from benchfleet.trial.sensors.gpu import Health
from tests.fakes.replay_gpu import Frame, ReplayGpu
from tests.trial.replay import WORKING

IDLE_W = 126


def idle(seconds, _):
    return [(seconds, IDLE_W)]


def steady(seconds, rng, watts=700):
    """It overshoots at first, and then wanders."""
    count = max(round(seconds / 0.04), 1)
    return [(seconds / count, watts * (1.22 if n < 2 else rng.gauss(1, 0.03))) for n in range(count)]


def lighter(seconds, rng):
    return steady(seconds, rng, watts=400)


def bursty(seconds, rng):
    pieces, is_on = [], rng.random() < 0.7
    while seconds > 0:
        length_s = min(rng.uniform(0.03, 0.3), seconds)
        pieces += (steady if is_on else idle)(length_s, rng)
        seconds, is_on = seconds - length_s, not is_on
    return pieces


class Job:
    """Phases in a row, each (its load, about how long it lasts), after a second at idle."""

    def __init__(self, phases, seed=0):
        self._rng = rng = Random(seed)
        pieces, self.edges_s = [(2, IDLE_W)], [0.0, 1.0]
        for load, seconds in phases:
            seconds *= 1 + rng.uniform(0, 0.1) / max(seconds, 1)  # Edges fall anywhere within a tick.
            pieces += load(seconds, rng)
            self.edges_s.append(self.edges_s[-1] + seconds)
        pieces.append((5, IDLE_W))
        self._watts = [watts for _, watts in pieces]
        self._starts_s = list(accumulate((seconds for seconds, _ in pieces), initial=-1.0))
        self._totals_j = list(accumulate((seconds * watts for seconds, watts in pieces), initial=1e6))
        self.lines = [(at_s, {"phase": "train", "epoch": n}) for n, at_s in enumerate(self.edges_s[1:-1])]
        self.true_j = [
            self._total_j(end_s) - self._total_j(start_s) for start_s, end_s in pairwise(self.edges_s)
        ]
        self.reads = 0

    def card(self, tick_s=0.1, drift=7e-6, has_counter=True, has_power=True):
        rng, changes = self._rng, []
        at_s = -0.5 - rng.uniform(0, tick_s)
        while (at_s := at_s + tick_s * (1 + drift)) < self.edges_s[-1] + 1:
            off_ticks = rng.uniform(-0.04, 0.1) if rng.random() < 0.05 else rng.gauss(0, 0.01)
            counted_j = self._total_j(at_s + (off_ticks - 0.04) * tick_s) if has_counter else None
            changes.append((at_s + rng.uniform(-2e-4, 2e-4), "energy_j", counted_j))
        at_s = -0.6
        while has_power and (at_s := at_s + rng.uniform(0.1, 0.11)) < self.edges_s[-1] + 1:
            until_s = at_s - rng.uniform(0, 0.04)
            mean_w = (self._total_j(until_s) - self._total_j(until_s - 0.025)) / 0.025
            changes.append((at_s, "power_w", mean_w * rng.gauss(1.003, 0.007)))
        frames, shown = [], {"health": Health(**WORKING)}
        for at_s, name, value in sorted(changes):
            shown[name] = value
            frames.append(Frame(at_s, **shown))
        return lambda info, clock: SlowGpu(info, frames, clock, self._read_s)

    def _read_s(self):
        self.reads += 1
        return (
            self._rng.uniform(0.008, 0.03) if self._rng.random() < 0.08 else self._rng.uniform(0.0025, 0.004)
        )

    def _total_j(self, at_s):
        piece = bisect_right(self._starts_s, at_s) - 1
        return self._totals_j[piece] + self._watts[piece] * (at_s - self._starts_s[piece])


class SlowGpu(ReplayGpu):
    """Reading its counter takes time."""

    def __init__(self, info, frames, clock, read_s):
        super().__init__(info, frames, clock.monotonic_s)
        self._clock, self._read_s = clock, read_s

    def energy_j(self):
        energy_j = super().energy_j()
        self._clock.sleep(self._read_s())
        return energy_j
