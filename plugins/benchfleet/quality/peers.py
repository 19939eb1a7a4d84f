"""Checks of a trial against the other trials of its case: outliers, and a cold first trial."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from benchfleet.schema.measurement import Finding, Measurement, Verdict
from benchfleet.stats.nights import MEASURED_SOURCE, node_set

_COLD_FIRST = "cold_first_trial"
COLD_FIRST_TRIALS = 6
"""Only a case's earliest trials on a machine decide, so that a campaign's later ones change nothing."""
# Beyond an ordinary slow trial, which is no fault of being first.
_LEAST_RATIO = 1.3
# The gap to the others, as a multiple of their whole range. Both are logarithms.
_LEAST_RANGES = 2
# Starting a process can take this much longer by chance.
_LEAST_GAP_S = 1.5
# A CSV file's figures may be published ones, so they stay in the means. Studies' own formats are left alone.
_VERDICTS: dict[str, Verdict] = {MEASURED_SOURCE: "suspect", "csv": "trusted"}
_REMEDY = "Set `warmup_trials: 1` in the suite, so that a trial that joins no statistic runs first."


def set_outlier_ratios(measurements: Iterable[Measurement]) -> None:
    """Raises each trial's `throughput_outlier_ratio` to its distance from the median of its peers."""
    for group in _peer_groups(measurements):
        finished = filter(_finished, group)
        peers = [(trial, trial.throughput) for trial in finished if trial.throughput and trial.throughput > 0]
        if len(peers) >= 3:  # Of two, either could be the odd one.
            middle = median(throughput for _, throughput in peers)
            for trial, throughput in peers:
                ratio = min(max(throughput / middle, middle / throughput), 1e300)
                trial.throughput_outlier_ratio = max(ratio, trial.throughput_outlier_ratio or 1)
                trial.unmeasured.pop("throughput_outlier_ratio", None)


def find_cold_firsts(measurements: Sequence[Measurement]) -> None:
    """Adds a finding to a case's first trial on a machine if it stands far from the next ones.

    That happens when it compiles kernels or fills caches for them. A warm-up trial never gets the finding.
    """
    for trial in measurements:
        trial.findings = [finding for finding in trial.findings if finding.code != _COLD_FIRST]
    for group in _peer_groups(trial for trial in measurements if trial.started_at and trial.duration_s):
        group.sort(key=lambda trial: (trial.started_at, trial.repetition or 0, trial.trial_id))
        first, *later = group
        others = [trial for trial in later[: COLD_FIRST_TRIALS - 1] if _finished(trial)]
        if first.source in _VERDICTS and _finished(first) and (evidence := _evidence(first, others)):
            verdict = _VERDICTS[first.source]
            first.findings.append(
                Finding(code=_COLD_FIRST, verdict=verdict, evidence=evidence, remedy=_REMEDY)
            )


def stands_apart(first: float, others: Sequence[float]) -> bool:
    """Returns whether `first` is far outside the others, both as a ratio and for how much they vary."""
    if len(others) < 2 or min(first, *others) <= 0:  # Of two trials, either could be the odd one.
        return False
    gap = max(first / max(others), min(others) / first)
    return gap >= _LEAST_RATIO and gap ** (1 / _LEAST_RANGES) >= max(others) / min(others)


def _evidence(first: Measurement, others: list[Measurement]) -> str | None:
    duration_s, durations_s = first.duration_s or 0, [trial.duration_s or 0 for trial in others]
    # A trial that trains to a target, or until it is measured, has a length of its own.
    is_same_work = first.samples and all(trial.samples == first.samples for trial in others)
    has_own_length = first.stopped_when_measured or (first.converged is not None and not is_same_work)
    if (
        not has_own_length
        and stands_apart(duration_s, durations_s)
        and min(abs(duration_s - other_s) for other_s in durations_s) >= _LEAST_GAP_S
    ):
        return _in_words("took", duration_s, durations_s, "s")
    alike = (trial for trial in others if trial.throughput_unit == first.throughput_unit)
    rate, rates = first.throughput or 0, [trial.throughput for trial in alike if trial.throughput]
    if (
        stands_apart(rate, rates)
        and duration_s * min(abs(1 - rate / other) for other in rates) >= _LEAST_GAP_S
    ):
        return _in_words("ran at", rate, rates, first.throughput_unit or "a second")
    return None


def _in_words(verb: str, first: float, others: list[float], unit: str) -> str:
    return (
        f"The case's first trial on this machine {verb} {first:.4g} {unit}, "
        f"and the next {len(others)} {verb} {min(others):.4g} to {max(others):.4g}."
    )


def _peer_groups(measurements: Iterable[Measurement]) -> list[list[Measurement]]:
    """Returns the trials of each case on each host or node in each campaign."""
    groups: dict[tuple[str | None, ...], list[Measurement]] = defaultdict(list)
    for trial in measurements:
        groups[trial.campaign_id, trial.case_id, trial.host, node_set(trial.nodes)].append(trial)
    return list(groups.values())


def _finished(trial: Measurement) -> bool:
    return trial.status in ("succeeded", None) and not trial.set_aside
