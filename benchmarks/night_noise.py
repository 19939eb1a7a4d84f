"""How often does `compare` take the noise between nights for a difference, and how often does it see one?"""

import argparse

import numpy as np
import pandas as pd

from benchfleet.stats.compare.comparison import compare
from benchmarks.simulation import FIRST_NIGHT, as_results, noise, stepped

NIGHTS, TRIALS = 30, 10


def rates_pct(
    seed: int, count: int, by: str, nights: int, correlation: float = 0.0, has_history: bool = True
) -> dict[str, float]:
    """Each history's latest `nights` have a new driver, and are compared with as many before them."""
    values, rates = noise(np.random.default_rng(seed), count, correlation, NIGHTS, TRIALS), {}
    for name, step_pct in (("unchanged: differs", 0), ("5% step: worse", 5), ("10% step: worse", 10)):
        results, outcomes = as_results(stepped(values, NIGHTS - nights, step_pct)), []
        age = NIGHTS - (results["started_at"] - FIRST_NIGHT).dt.days
        # A stray trial would hide the noise between nights behind its own.
        results["verdict"] = np.where(values.ravel() > 1.15, "suspect", "trusted")
        results["driver_version"] = np.where(age <= nights, "new", "old")
        for _, history in results.groupby("job"):
            compared = history[age[history.index] <= 2 * nights]
            past = history if has_history else compared
            outcomes.append(
                compare(compared, by, every_night={history["job"].iloc[0]: past}.__getitem__)[0].outcome
            )
        rates[name] = 100 * float(np.isin(outcomes, ["worse"] if step_pct else ["worse", "better"]).mean())
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--histories", type=int, default=200)
    args = parser.parse_args()
    table = {
        (nights, correlation, has_history): rates_pct(
            args.seed, args.histories, "driver", nights, correlation, has_history
        )
        for nights, correlation, has_history in ((1, 0, True), (1, 0, False), (7, 0, True), (7, 0.5, True))
    }
    columns = ["nights a side", "correlation", "with history"]
    print(f"% of histories\n{pd.DataFrame(table).rename_axis(columns=columns).round(1)}")


if __name__ == "__main__":
    main()
