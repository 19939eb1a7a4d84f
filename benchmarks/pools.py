"""On pools of 50 nodes that differ: is a step in the code found, and is a node that slows named?"""

import argparse

import numpy as np
import pandas as pd

from benchfleet.stats.history.changes import Change, find_changes
from benchfleet.stats.history.sick_hosts import find_sick_hosts
from benchmarks.simulation import FIRST_NIGHT, NIGHTS, Floats, as_results, stepped

NODES = 50
NOISE = 0.01
SPREADS = {"8% in all": (1, 1.08), "plus or minus 8%": (0.92, 1.08)}
Spread = tuple[float, float]


def noise(generator: np.random.Generator, count: int, night_noise: float = 0.0) -> Floats:
    """Indexed by history, night and trial."""
    by_night = generator.normal(0, night_noise, (count, NIGHTS, 1))
    return 1 + by_night + generator.normal(0, NOISE, (count, NIGHTS, 3))


def on_random_nodes(generator: np.random.Generator, values: Floats, spread: Spread) -> pd.DataFrame:
    """Each history is a job with a pool of its own, and gets one random node a night."""
    offsets = generator.uniform(*spread, (len(values), NODES))
    nodes = generator.integers(NODES, size=values.shape[:2])
    results = as_results(values * np.take_along_axis(offsets, nodes, axis=1)[:, :, None])
    return results.assign(host="pool", nodes=[f"node-{node}" for node in nodes.repeat(values.shape[2])])


def on_each_node(generator: np.random.Generator, values: Floats, spread: Spread) -> pd.DataFrame:
    """Each history is a node of one pool."""
    results = as_results(values * generator.uniform(*spread, (len(values), 1, 1)), len(values))
    return results.assign(nodes=results["host"].str.replace("host", "node"), host="pool")


def night_of(change: Change) -> int:
    return (change.first_at - FIRST_NIGHT).days


def random_node_pct(seed: int, count: int, spread: Spread, night_noise: float = 0.0) -> dict[str, float]:
    generator = np.random.default_rng(seed)
    nights = generator.integers(20, 81, count)
    unchanged, changed = (
        find_changes(
            on_random_nodes(generator, stepped(noise(generator, count, night_noise), nights, pct), spread)
        )
        for pct in (0, 5)
    )
    found = [row for row in changed if row.worse and abs(night_of(row) - nights[int(row.job)]) <= 5]
    shown = {
        "unchanged: lists a change": unchanged,
        "unchanged: alerts": [row for row in unchanged if row.may_alert],
        "5% step: found within five nights": found,
        "5% step: found, and alerts": [row for row in found if row.may_alert],
        "5% step: found within two nights": [r for r in found if abs(night_of(r) - nights[int(r.job)]) <= 2],
    }
    return {name: 100 * len({row.job for row in rows}) / count for name, rows in shown.items()}


def nightly_false_alerts_pct(seed: int, count: int, spread: Spread) -> float:
    """Each history is analysed after every night, as in use."""
    generator = np.random.default_rng(seed)
    results = on_random_nodes(generator, noise(generator, count), spread)
    nights = (results["started_at"] - FIRST_NIGHT).dt.days
    changes = (row for night in range(5, NIGHTS) for row in find_changes(results[nights <= night]))
    return 100 * len({row.job for row in changes if row.may_alert}) / count


def each_node_pct(seed: int, count: int, spread: Spread) -> dict[str, float]:
    generator, outcomes = np.random.default_rng(seed), []
    for _ in range(count):
        night, culprit = int(generator.integers(20, 81)), int(generator.integers(NODES))
        nights = np.where(np.arange(NODES) == culprit, night, NIGHTS)
        results = on_each_node(generator, stepped(noise(generator, NODES), nights, 10), spread)
        named = {row.node for row in find_sick_hosts(results)}
        outcomes.append(
            {
                "one node slows 10%: it is named": f"node-{culprit}" in named,
                "one node slows 10%: another is named": bool(named - {f"node-{culprit}"}),
                "one node slows 10%: the pool has a change": bool(find_changes(results)),
            }
        )
    return {str(name): 100 * share for name, share in pd.DataFrame(outcomes).mean().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--histories", type=int, default=1000)
    parser.add_argument("--pools", type=int, default=100, help="with each_node")
    parser.add_argument("--nightly", type=int, default=200, help="histories to analyse after every night")
    parser.add_argument("--night-noise-pct", type=float, default=0, help="besides 1%% between trials")
    args = parser.parse_args()
    table = {}
    for name, spread in SPREADS.items():
        table[name] = random_node_pct(args.seed, args.histories, spread, args.night_noise_pct / 100)
        if args.pools:
            table[name] |= each_node_pct(args.seed, args.pools, spread)
        if args.nightly:
            table[name]["unchanged: alerts on any night"] = nightly_false_alerts_pct(
                args.seed, args.nightly, spread
            )
    print(f"% of histories, by how far the nodes differ\n{pd.DataFrame(table).round(1)}")


if __name__ == "__main__":
    main()
