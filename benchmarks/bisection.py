"""How often `bisect` names the right commit, and how many trials it takes, beside plain bisection."""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from statistics import fmean

import numpy as np

from benchfleet.stats.sequential.bisection import Search, checked_search
from benchfleet.suite.experiment import DEFAULT_MAX_TRIALS
from benchmarks.simulation import SLOW_FACTOR, SLOW_SHARE

COMMITS = 64
"""After the good one. Any of them may bring the step."""
BUDGET_TRIALS = DEFAULT_MAX_TRIALS["bisect"]
Measure = Callable[[int], float]


def measuring(
    generator: np.random.Generator, steps_pct: Mapping[int, float], noise_pct: float, slow_share: float = 0
) -> Measure:
    """The logarithm of a trial's time at a commit. The level at the good end is random too."""
    level = generator.uniform(0, 8)

    def measure(commit: int) -> float:
        steps = sum(math.log1p(pct / 100) for first, pct in steps_pct.items() if commit >= first)
        slow = math.log(SLOW_FACTOR) * (generator.random() < slow_share)
        return level + steps + slow + generator.normal(0, noise_pct / 100)

    return measure


def bisect(measure: Measure, broken: Container[int] = (), commits: int = COMMITS) -> tuple[Search, int]:
    measured: list[tuple[int, float]] = []
    failures: Counter[int] = Counter()
    for trials in range(BUDGET_TRIALS + 1):
        found = checked_search(commits + 1, measured, failures)
        if found.next_commit is None or trials == BUDGET_TRIALS:
            break
        if found.next_commit in broken:
            failures[found.next_commit] += 1
        else:
            measured.append((found.next_commit, measure(found.next_commit)))
    return found, trials


def named_by_bisect(measure: Measure) -> tuple[list[int] | None, int]:
    found, trials = bisect(measure)
    return [step.last for step in found.steps] if found.ending else None, trials


def named_by_plain(measure: Measure, repetitions: int) -> tuple[list[int] | None, int]:
    """A commit is bad if its mean is nearer to the bad end's than to the good end's."""
    means = {}

    def mean(commit: int) -> float:
        means[commit] = fmean(measure(commit) for _ in range(repetitions))
        return means[commit]

    good, bad = 0, COMMITS
    halfway = (mean(good) + mean(bad)) / 2
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if mean(middle) > halfway else (middle, bad)
    return [bad], repetitions * len(means)


METHODS: dict[str, Callable[[Measure], tuple[list[int] | None, int]]] = {
    "bisect": named_by_bisect,
    "plain, 1 a commit": lambda measure: named_by_plain(measure, 1),
    "plain, 10 a commit": lambda measure: named_by_plain(measure, 10),
}


def simulate(
    method: str, seed: int, runs: int, noise_pct: float, steps: int = 1, slow_share: float = 0
) -> dict[str, float]:
    """Each step is of 3%, at a random commit."""
    generator, ended = np.random.default_rng(seed), []
    for _ in range(runs):
        truth = sorted(generator.choice(np.arange(1, COMMITS + 1), steps, replace=False).tolist())
        named, trials = METHODS[method](measuring(generator, dict.fromkeys(truth, 3), noise_pct, slow_share))
        ended.append((named == truth, named is None, trials))
    right, undecided, mean_trials = np.mean(ended, axis=0)
    return {"right %": 100 * right, "can't tell %": 100 * undecided, "mean trials": mean_trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--runs", type=int, default=200)
    args = parser.parse_args()
    rows = [
        (1, noise_pct, slow, name) for slow in (0, SLOW_SHARE) for noise_pct in (1, 2) for name in METHODS
    ]
    for steps, noise_pct, slow_share, method in (*rows, (0, 1, 0, "bisect"), (2, 1, 0, "bisect")):
        found = simulate(method, args.seed, args.runs, noise_pct, steps, slow_share)
        figures = ", ".join(f"{name} {value:.1f}" for name, value in found.items())
        print(f"steps {steps}, noise {noise_pct}%, slow {slow_share:.0%}, {method}: {figures}", flush=True)


if __name__ == "__main__":
    main()
