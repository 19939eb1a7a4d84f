"""A throughput that no hardware explains, seen against the other trials of its case."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from benchfleet.schema.measurement import Measurement
from benchfleet.stats.nights import node_set


def peer_groups(measurements: Iterable[Measurement]) -> list[list[Measurement]]:
    """The trials of each case on each host or node in each campaign."""
    groups: dict[tuple[str | None, ...], list[Measurement]] = defaultdict(list)
    for trial in measurements:
        groups[trial.campaign_id, trial.case_id, trial.host, node_set(trial.nodes)].append(trial)
    return list(groups.values())


def set_outlier_ratios(measurements: Iterable[Measurement]) -> None:
    """Raises each trial's `throughput_outlier_ratio` to its distance from the median of its peers."""
    for group in peer_groups(measurements):
        finished = (trial for trial in group if trial.status in ("succeeded", None) and not trial.set_aside)
        peers = [(trial, trial.throughput) for trial in finished if trial.throughput and trial.throughput > 0]
        if len(peers) >= 3:  # Of two, either could be the odd one.
            middle = median(throughput for _, throughput in peers)
            for trial, throughput in peers:
                ratio = min(max(throughput / middle, middle / throughput), 1e300)
                trial.throughput_outlier_ratio = max(ratio, trial.throughput_outlier_ratio or 1)
                trial.unmeasured.pop("throughput_outlier_ratio", None)
