"""What the command `changes --fail-above-pct` decides, without the command line."""

from benchfleet.results.filters import Filter


def gate(results, metrics=(), threshold_pct=5):
    return results.select(Filter()).judge_changes(metrics, threshold_pct=threshold_pct)[1]
