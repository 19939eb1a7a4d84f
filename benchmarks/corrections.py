"""Histories across a correction of benchfleet's own method: python -m benchmarks.corrections"""

import argparse

import numpy as np
import pandas as pd

from benchfleet.stats.history.changes import find_changes
from benchmarks import pools
from benchmarks.simulation import FIRST_NIGHT, Floats, as_results, noise, stepped

UPGRADE_NIGHT = 30
METRIC = "step_time_p50_s"
# The history is analysed this many nights after the upgrade.
LOOKS = (1, 2, 3, 4, 6, 10, 20, 40)


def upgraded(results: pd.DataFrame, night: int = UPGRADE_NIGHT) -> pd.DataFrame:
    """Returns simulated results as step times of a probed job, whose probe is corrected from this night."""
    is_corrected = results["started_at"] >= FIRST_NIGHT + pd.Timedelta(days=night)
    corrections = pd.Series("probe_log_2", results.index).where(is_corrected)
    return results.rename(columns={"duration_s": METRIC}).assign(corrections=corrections)


def alerting_pct(results: pd.DataFrame, only_worse: bool) -> float:
    """Returns the share of histories that alert at any look."""
    jobs = set()
    for nights in LOOKS:
        known = results[results["started_at"] < FIRST_NIGHT + pd.Timedelta(days=UPGRADE_NIGHT + nights)]
        changes = find_changes(known, [METRIC])
        jobs |= {row.job for row in changes if row.may_alert and (row.worse or not only_worse)}
    return 100 * len(jobs) / results["job"].nunique()


def rates_pct(seed: int, count: int, on_pool: bool) -> dict[str, float]:
    generator = np.random.default_rng(seed)
    unchanged = pools.noise(generator, count) if on_pool else noise(generator, count)
    doubled = stepped(unchanged, UPGRADE_NIGHT, 100)

    def as_trials(values: Floats) -> pd.DataFrame:
        spread = pools.SPREADS["plus or minus 8%"]
        return pools.on_random_nodes(generator, values, spread) if on_pool else as_results(values)

    no_upgrade = upgraded(as_trials(unchanged), night=0)
    rates = {
        "no upgrade: alerts": alerting_pct(no_upgrade, False),
        "the upgrade doubles the figure: alerts": alerting_pct(upgraded(as_trials(doubled)), False),
    }
    for later, pct in ((1, 20), (3, 10), (10, 5)):
        slower = upgraded(as_trials(stepped(doubled, UPGRADE_NIGHT + later, pct)))
        rates[f"and {pct}% slower {later} nights later: alerts"] = alerting_pct(slower, True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    for name, count, on_pool in (("One host", 1000, False), ("A pool, one random node a night", 100, True)):
        print(f"{name}, {count} histories")
        for outcome, pct in rates_pct(seed, count, on_pool).items():
            print(f"  {outcome}: {pct:.1f}%")


if __name__ == "__main__":
    main()
