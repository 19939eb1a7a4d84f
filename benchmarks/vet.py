"""Among 50 nodes that differ, does `vet` name the one that was born 15% slow, and leave the others alone?"""

import argparse

import numpy as np
import pandas as pd

from benchfleet.stats.vet import among_other_machines
from benchmarks.pools import NODES, NOISE, SPREADS, Spread
from benchmarks.simulation import Floats

# As in the suite `health`, with eight GPUs a node: its figures of each card, and those of the whole node.
HEALTH = {"gpus": 8, "of_cards": 9, "of_nodes": 2}
ONE_FIGURE = {"gpus": 1, "of_cards": 1, "of_nodes": 0}


def named(levels: list[Floats]) -> set[int]:
    """Each figure's levels are indexed by node and GPU, and are of one trial. Higher is slower."""
    nodes: set[int] = set()
    for figure in levels:
        machines = np.arange(NODES).repeat(figure.shape[1])
        tolerance = among_other_machines(figure.ravel(), machines)
        nodes.update(machines[figure.ravel() - tolerance.levels > tolerance.margins].tolist())
    return nodes


def rates_pct(
    seed: int, fleets: int, spread: Spread, gpus: int, of_cards: int, of_nodes: int
) -> dict[str, float]:
    generator, outcomes = np.random.default_rng(seed), []
    slowing = np.log(np.where(np.arange(NODES) == 0, 1.15, 1))[:, None]
    for _ in range(fleets):
        offsets = np.log(generator.uniform(*spread, (NODES, 1)))
        healthy = [
            offsets + generator.normal(0, NOISE, (NODES, n)) for n in [gpus] * of_cards + [1] * of_nodes
        ]
        outcomes.append(
            {
                "one node is 15% slow: it is named": 0 in named([figure + slowing for figure in healthy]),
                "all are healthy: any is named": bool(named(healthy)),
            }
        )
    return {str(name): 100 * share for name, share in pd.DataFrame(outcomes).mean().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--fleets", type=int, default=1000)
    args = parser.parse_args()
    table = {
        (spread_name, name): rates_pct(args.seed, args.fleets, spread, **shape)
        for spread_name, spread in SPREADS.items()
        for name, shape in (("health", HEALTH), ("one figure", ONE_FIGURE))
    }
    print(f"% of fleets, by how far the nodes differ\n{pd.DataFrame(table).round(1).to_string()}")


if __name__ == "__main__":
    main()
