"""How often the metric `learning` alerts falsely, and how soon it alerts on a seeded job's change."""

import argparse
from collections.abc import Callable

import numpy as np

from benchfleet.stats.history.changes import find_changes
from benchmarks.simulation import Floats, as_results, noise, stepped

Shape = tuple[int, int, int]
"""Histories, nights, and trials a night."""
Job = Callable[[np.random.Generator, Shape], Floats]
EARLIER_NIGHTS = 8


def seeded(generator: np.random.Generator, shape: Shape) -> Floats:
    """Kernels round differently in each run, and on one night in ten a commit rounds in another way."""
    count, nights, _ = shape
    versions = (generator.random((count, nights)) < 0.1).cumsum(axis=1)
    rounding = np.take_along_axis(generator.uniform(-0.0005, 0.0005, (count, nights + 1)), versions, 1)
    return 1 + rounding[:, :, None] + generator.normal(0, 0.00003, shape)


JOBS: dict[str, Job] = {
    "seeded, with harmless commits": seeded,
    "no seed, 0.1% between trials": lambda generator, shape: generator.normal(1, 0.001, shape),
    "no seed, 1% between trials": lambda generator, shape: generator.normal(1, 0.01, shape),
    "no seed, long tails": lambda generator, shape: np.exp(0.01 * generator.standard_t(3, shape)),
    "a seed for each repetition": lambda generator, shape: (
        generator.normal(1, 0.01, (shape[0], 1, shape[2])) * seeded(generator, shape)
    ),
    "a new seed each night": lambda generator, shape: (
        generator.normal(1, 0.01, (*shape[:2], 1)) * seeded(generator, shape)
    ),
    "wandering nights, and spikes": lambda generator, shape: noise(generator, shape[0], 0.5, *shape[1:]),
}


def alerting_jobs(values: Floats) -> set[str]:
    """Returns the histories that alert in the analysis after their last night."""
    results = as_results(values).rename(columns={"duration_s": "learning"})
    return {change.job for change in find_changes(results) if change.may_alert}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--histories", type=int, default=300)
    parser.add_argument("--nights", type=int, default=30)
    args = parser.parse_args()
    generator = np.random.default_rng(args.seed)
    for trials in (1, 3):
        for name, job in JOBS.items():
            values = job(generator, (args.histories, args.nights, trials))
            alerted = set().union(*(alerting_jobs(values[:, :night]) for night in range(6, args.nights + 1)))
            print(f"{trials} a night, {name}: {len(alerted) / args.histories:.1%} ever alert", flush=True)
        for change_pct in (0.2, -0.3, 0.5, -1):
            values = seeded(generator, (args.histories, EARLIER_NIGHTS + 5, trials))
            values = stepped(values, EARLIER_NIGHTS, change_pct)
            found = (alerting_jobs(values[:, : EARLIER_NIGHTS + night]) for night in (1, 3, 5))
            shares = ", ".join(f"{len(jobs) / args.histories:.1%}" for jobs in found)
            print(f"{trials} a night, a step of {change_pct}%: {shares} alert on nights 1, 3, 5", flush=True)


if __name__ == "__main__":
    main()
