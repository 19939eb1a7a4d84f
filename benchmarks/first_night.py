"""How often `confirm` reruns a step on its first night, beside how often `changes` alerts by then."""

import argparse

import numpy as np

from benchfleet.stats.history.changes import find_changes, find_suspects
from benchfleet.stats.trials import prepare_trials
from benchfleet.suite.experiment import DEFAULT_THRESHOLD_PCT
from benchmarks.simulation import as_results, noise, stepped

EARLIER_NIGHTS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--histories", type=int, default=300)
    args = parser.parse_args()
    unchanged = noise(np.random.default_rng(args.seed), args.histories, nights=EARLIER_NIGHTS + 1)
    for change_pct in (0, 3, 5, 10):
        trials = prepare_trials(as_results(stepped(unchanged, EARLIER_NIGHTS, change_pct)))
        reruns = find_suspects(trials, f"night-{EARLIER_NIGHTS}", ["duration_s"], DEFAULT_THRESHOLD_PCT)
        alerts = [change for change in find_changes(trials, ["duration_s"]) if change.provisional]
        rerun_pct, alert_pct = (100 * len(found) / args.histories for found in (reruns, alerts))
        print(f"a step of {change_pct}%: {rerun_pct:.1f}% are rerun, {alert_pct:.1f}% alert", flush=True)


if __name__ == "__main__":
    main()
