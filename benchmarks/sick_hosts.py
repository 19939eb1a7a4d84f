"""In fleets of 50 hosts: is the one that slows named, and are the others left alone?"""

import argparse

import numpy as np
import pandas as pd

from benchfleet.stats.history.changes import find_changes
from benchfleet.stats.history.sick_hosts import find_sick_hosts
from benchmarks.simulation import NIGHTS, as_results, fleet, stepped

HOSTS = 50


def one_fleet(generator: np.random.Generator, correlation: float) -> dict[str, bool]:
    night, culprit = int(generator.integers(20, 81)), int(generator.integers(HOSTS))
    only_culprit = np.where(np.arange(HOSTS) == culprit, night, NIGHTS)
    one_slows, all_slow, healthy = (
        as_results(stepped(fleet(generator, HOSTS, correlation), nights, 5), HOSTS)
        for nights in (only_culprit, night, NIGHTS)
    )
    named = {row.host for row in find_sick_hosts(one_slows)}
    own_scopes = {change.scope for change in find_changes(one_slows) if change.host == f"host-{culprit}"}
    alerts = [change.scope for change in find_changes(all_slow)]
    return {
        "one slows 5%: it is named": f"host-{culprit}" in named,
        "one slows 5%: its change is the host's": own_scopes == {"host"},
        "one slows 5%: another is named": bool(named - {f"host-{culprit}"}),
        "all slow 5%: the fleet's on 45 hosts or more": alerts.count("fleet") >= 45,
        "all slow 5%: any host is named": bool(find_sick_hosts(all_slow)),
        "healthy: any host is named": bool(find_sick_hosts(healthy)),
    }


def rates_pct(seed: int, fleets: int, correlation: float) -> "pd.Series[float]":
    generator = np.random.default_rng(seed)
    return 100 * pd.DataFrame([one_fleet(generator, correlation) for _ in range(fleets)]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--fleets", type=int, default=200)
    args = parser.parse_args()
    table = {f"correlated {value}": rates_pct(args.seed, args.fleets, value) for value in (0.0, 0.5)}
    print(f"% of fleets\n{pd.DataFrame(table).round(1)}")


if __name__ == "__main__":
    main()
