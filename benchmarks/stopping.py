"""What repeating until precise saves, and whether its intervals hold the truth."""

import argparse
from collections.abc import Sequence

import numpy as np
import pandas as pd

from benchfleet.importers import green_ai
from benchfleet.importers.base import ImportOptions, Messages
from benchfleet.stats.sequential.stopping import Decision, decide
from benchmarks.simulation import DATA, SLOW_FACTOR, SLOW_SHARE

MINIMUM = 3
TARGET_PCT = 2.0


def replay(values: Sequence[float]) -> Decision:
    decisions = (decide(values[:count], MINIMUM, len(values), TARGET_PCT) for count in range(len(values) + 1))
    return next(decision for decision in decisions if decision.stop)


def green_ai_hours() -> tuple[float, float]:
    """The hours with the rule, and as they were run."""
    by_case: dict[str, list[float]] = {}
    for found in green_ai.read(DATA / "greenai/measurements_train", ImportOptions(), Messages()):
        by_case.setdefault(found.measurement.case_id, []).append(found.measurement.duration_s)
    cases = by_case.values()
    return sum(sum(case[: replay(case).trials]) for case in cases) / 3600, sum(map(sum, cases)) / 3600


def coverage_pct(seed: int, cases: int, noise_pct: float, maximum: int, slow_share: float = 0.0) -> float:
    generator = np.random.default_rng(seed)
    values = generator.normal(1, noise_pct / 100, (cases, maximum))
    values *= np.where(generator.random(values.shape) < slow_share, SLOW_FACTOR, 1)
    truth = 1 + slow_share * (SLOW_FACTOR - 1)
    decisions = map(replay, values.tolist())
    return 100 * sum(bool(end.low and end.high and end.low <= truth <= end.high) for end in decisions) / cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--cases", type=int, default=4000)
    args = parser.parse_args()
    table = {
        f"noise {noise_pct}%": {
            "at most 10": coverage_pct(args.seed, args.cases, noise_pct, 10),
            "at most 30": coverage_pct(args.seed, args.cases, noise_pct, 30),
            "at most 10, 2% of trials slow": coverage_pct(args.seed, args.cases, noise_pct, 10, SLOW_SHARE),
        }
        for noise_pct in (0.5, 1, 2, 3, 5, 10)
    }
    print(f"% of 95% intervals that hold the true mean\n{pd.DataFrame(table).round(1).to_string()}")
    used_h, all_h = green_ai_hours()
    print(f"Green AI training: {used_h:.1f} of {all_h:.1f} hours, {100 * used_h / all_h:.1f}%")


if __name__ == "__main__":
    main()
