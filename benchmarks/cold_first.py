"""How often is an ordinary first trial taken for a cold one, and one that takes twice as long flagged?"""

import argparse

import numpy as np
import pandas as pd

from benchfleet.quality.peers import stands_apart
from benchmarks.simulation import SLOW_FACTOR, SLOW_SHARE


def flagged_pct(seed: int, nights: int, trials: int, noise: float, first_factor: float = 1) -> float:
    generator, shape = np.random.default_rng(seed), (nights, trials)
    values = generator.normal(1, noise, shape) * np.where(
        generator.random(shape) < SLOW_SHARE, SLOW_FACTOR, 1
    )
    return (
        100 * sum(stands_apart(first * first_factor, others) for first, *others in values.tolist()) / nights
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--nights", type=int, default=20_000)
    args = parser.parse_args()
    table = {
        f"{noise:.0%}": {
            f"{name}, {trials} trials": flagged_pct(args.seed, args.nights, trials, noise, factor)
            for name, factor in (("ordinary", 1), ("twice as long", 2))
            for trials in (3, 6)
        }
        for noise in (0.01, 0.05, 0.1)
    }
    print(f"% of first trials flagged, by the noise between trials\n{pd.DataFrame(table).round(2)}")


if __name__ == "__main__":
    main()
