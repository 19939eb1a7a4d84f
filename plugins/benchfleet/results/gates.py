"""Whether a release may go ahead. A gate passes only on evidence that all is well."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchfleet.results.causes import level_since
from benchfleet.results.messages import change_in_words, on_machine, sick_in_words
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.gate import Coverage, by_history, counted, measured_from, move_from
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.stats.history.steps import LEAST_DOUBTFUL_RISE_PCT
from benchfleet.suite.base import case_name


@dataclass(frozen=True)
class Gate:
    """`failures` and `unjudged` are in words; `judged` counts the rest, and the failures."""

    failures: list[str]
    unjudged: list[str]
    judged: int

    def passes(self, allow_unjudged: bool = False) -> bool:
        return self.judged > 0 and not self.failures and (allow_unjudged or not self.unjudged)


def comparison_gate(rows: Sequence[Comparison], threshold_pct: float) -> Gate:
    failures, unjudged, judged = [], [], 0
    for row in rows:
        name = f"{_place(row)}: {row.metric} of {row.value} against {row.baseline or 'nothing'}"
        is_share = row.definition.is_share
        failure, doubt = _judge_share(row) if is_share else _judge_means(row, threshold_pct)
        if failure:
            failures.append(f"{name} {failure}")
        elif doubt:
            unjudged.append(f"{name}: {doubt}")
        # That two sides fail equally often says nothing of their speed.
        judged += bool(failure) or not (doubt or is_share)
    return Gate(failures, unjudged, judged)


def _judge_means(row: Comparison, threshold_pct: float) -> tuple[str | None, str | None]:
    """Why it fails, or else why it can't pass."""
    # Near zero a ratio's interval is far too wide, and only a difference can be negligible.
    if row.ratio and row.ratio_low and row.ratio_high and not row.definition.negligible:
        moves, baseline = [row.ratio_low - 1, row.ratio - 1, row.ratio_high - 1], 1.0
        move, interval = f"{100 * moves[1]:+.1f}%", f"{row.ratio_low:.3f} to {row.ratio_high:.3f}"
    elif row.difference is not None and row.difference_low is not None and row.difference_high is not None:
        moves, baseline = [row.difference_low, row.difference, row.difference_high], row.baseline_mean or 0
        move, interval = f"{moves[1]:+.4g} from {baseline:.4g}", f"{moves[0]:+.4g} to {moves[2]:+.4g}"
    else:
        return None, f"{row.outcome}, as {row.reason}"
    metric = row.definition.opposing(moves[1])
    best_pct, likeliest_pct, worst_pct = sorted(metric.worse_by_pct(move, baseline) for move in moves)
    if (likeliest_pct if row.outcome in ("worse", "higher", "lower") else best_pct) > threshold_pct:
        return f"is {move}" + (f", though {row.doubt}" if row.doubt else ""), None
    if worst_pct > threshold_pct and not row.doubt:
        return None, f"its interval, {interval}, reaches past the threshold: repeat more"
    return None, row.doubt


def _judge_share(row: Comparison) -> tuple[str | None, str | None]:
    """The threshold is about speed and energy, and allows no more failures."""
    is_doubtful = (row.mean or 0) - (row.baseline_mean or 0) > LEAST_DOUBTFUL_RISE_PCT
    if row.outcome == "worse" or (is_doubtful and not row.baseline_mean):
        return f"has risen: {row.reason}", None
    return None, f"{row.reason} may be a rise: repeat more" if is_doubtful else None


def change_gate(changes: Sequence[Change], cases: Sequence[Coverage], threshold_pct: float) -> Gate:
    """Each change for the worse is measured up to today's level: small steps add up, and a fix clears it.

    A change counts however long ago it began, as long as its history is among the `cases`.
    """
    found, failures, unjudged = _standing_regressions(changes, threshold_pct), [], []
    for case in cases:
        own, doubt = found.get((case.history_id, case.host), []), case.doubt
        if not own and doubt and doubt.is_regression:
            own = [f"{_place(case)}: {doubt.words}"]
        failures += own
        if why := case.gap or (doubt.words if doubt and not own else None):
            unjudged.append(f"{_place(case)}: {why}")
    return Gate(failures, unjudged, len(cases) - len(unjudged))


def sick_host_gate(sick: Sequence[SickHost], changes: Sequence[Change], cases: Sequence[Coverage]) -> Gate:
    sudden = {
        (
            row.history_id,
            row.host,
            row.mark.node,
        ): f"{row.metric} has just got worse, and it is too early to tell if that lasts"
        for row in changes
        if row.provisional and row.worse and row.scope == "host" and not row.accepted
    }
    unjudged = []
    for case in cases:
        alone = None if case.peers else "no other host ran it on this GPU model"
        if why := case.gap or alone or sudden.get((case.history_id, case.host, case.node)):
            unjudged.append(f"{_place(case)}: {why}")
    return Gate(list(map(sick_in_words, sick)), unjudged, len(cases) - len(unjudged))


def gaps_in_words(cases: Sequence[Coverage]) -> list[str]:
    return [f"{_place(case)}: {case.gap}" for case in cases if case.gap]


def _standing_regressions(
    changes: Sequence[Change], threshold_pct: float
) -> dict[tuple[str, str | None], list[str]]:
    """In words, by history and host. `changes` are oldest first."""
    found: dict[tuple[str, str | None], list[str]] = {}
    for steps in by_history(changes).values():
        for step in (step for step in measured_from(steps) if not step.accepted):
            own, now = found.setdefault((step.history_id, step.host), []), level_since(step, counted(steps))
            metric = step.definition.opposing(now - step.before)
            if metric.is_share:
                own.append(change_in_words(step))
            elif metric.worse_by_pct(now - step.before, step.before) > threshold_pct:
                own.append(f"{change_in_words(step)} It stands at {move_from(metric, step.before, now)}.")
    return found


def _place(row: Comparison | Coverage) -> str:
    tuning, node = (row.tuning, row.node) if isinstance(row, Coverage) else (None, None)
    return case_name(row.suite, row.job, row.parameters, tuning) + on_machine(row.host, node)
