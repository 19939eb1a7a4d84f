"""What the command `changes --fail-above-pct` decides, without the command line."""

from benchfleet.results.filters import Filter
from benchfleet.results.gates import change_gate
from benchfleet.stats.history.gate import Threshold


def gate(results, metrics=(), threshold_pct=5):
    selection = results.select(Filter())
    found = selection.every_change(metrics)
    threshold = Threshold(threshold_pct, 1.0, found, selection.accepted)
    return change_gate(found, selection.coverage(metrics, threshold, bool(metrics)), threshold_pct)
