"""How often `ab` is right, and how many trials it takes, beside ten trials a side."""

import argparse
import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats

from benchfleet.stats.sequential.sequential_test import Side, side_of
from benchfleet.suite.experiment import DEFAULT_MAX_TRIALS
from benchmarks.simulation import SLOW_FACTOR, SLOW_SHARE, Floats

THRESHOLD = math.log(1.02)
BUDGET_TRIALS = DEFAULT_MAX_TRIALS["ab"]
# The host wanders by this much from one trial to the next, and also slows steadily by as much.
DRIFT = 0.001
Design = Callable[[Floats, np.random.Generator, float], tuple[Side | None, int]]


def host_noise(generator: np.random.Generator, noise_pct: float, trials: int) -> Floats:
    """The logarithm of each trial's time on an unchanged job, in the order of time."""
    slow = math.log(SLOW_FACTOR) * (generator.random(trials) < SLOW_SHARE)
    drift = generator.normal(DRIFT, DRIFT, trials).cumsum()
    return generator.normal(0, noise_pct / 100, trials) + slow + drift


def paired(noise: Floats, generator: np.random.Generator, change: float) -> Floats:
    differences: Floats = change + (noise[1::2] - noise[::2]) * generator.choice([-1, 1], len(noise) // 2)
    return differences


def sequential(noise: Floats, generator: np.random.Generator, change: float) -> tuple[Side | None, int]:
    differences = paired(noise, generator, change).tolist()
    for pairs in range(1, len(differences) + 1):
        if side := side_of(differences[:pairs], THRESHOLD):
            return side, 2 * pairs
    return None, len(noise)


def ten_a_side(noise: Floats, generator: np.random.Generator, change: float) -> tuple[Side | None, int]:
    """The same random pairs, and a one-sided t-test at 5% in each direction."""
    beyond = paired(noise[:20], generator, change) - THRESHOLD
    t = beyond.mean() / beyond.std(ddof=1) * math.sqrt(10)
    return (None if abs(t) < _CRITICAL_T else "above" if t > 0 else "below"), 20


_CRITICAL_T = stats.t.ppf(0.95, 9)


def simulate(
    design: Design, seed: int, runs: int, noise_pct: float, change_pct: float, budget: int = BUDGET_TRIALS
) -> dict[str, float]:
    generator, change = np.random.default_rng(seed), math.log1p(change_pct / 100)
    ended = [design(host_noise(generator, noise_pct, budget), generator, change) for _ in range(runs)]
    sides = [side for side, _ in ended]
    names = {"worse": "above", "passed": "below", "can't tell": None}
    shares = {name: 100 * sides.count(side) / runs for name, side in names.items()}
    return shares | {"median trials": float(np.median([trials for _, trials in ended]))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--runs", type=int, default=2000)
    args = parser.parse_args()
    designs = {"ab": (sequential, BUDGET_TRIALS), "ten a side": (ten_a_side, 20)}
    table = {
        (f"{noise_pct}% noise", name, f"{change_pct:+}%"): simulate(
            design, args.seed, args.runs, noise_pct, change_pct, budget
        )
        for noise_pct, more in ((1, {}), (4, {"ab, 200 trials": (sequential, 200)}))
        for name, (design, budget) in (designs | more).items()
        for change_pct in (0, 5, 2, 2.5)
    }
    print(pd.DataFrame(table).T.round(1).to_string())


if __name__ == "__main__":
    main()
