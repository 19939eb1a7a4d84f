"""Whether a release may go ahead. A gate passes only on evidence that all is well."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchfleet.results.messages import change_in_words, on_machine, sick_in_words
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.gate import Verdict, move_from
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.stats.history.steps import LEAST_DOUBTFUL_RISE_PCT
from benchfleet.suite.base import case_name


@dataclass(frozen=True)
class Gate:
    """A gate's answer: what failed and what could not be judged, in words, and how much was judged."""

    failures: list[str]
    unjudged: list[str]
    judged: int

    def passes(self, allow_unjudged: bool = False) -> bool:
        """Returns whether something was judged, nothing failed, and nothing is unjudged unless allowed."""
        return self.judged > 0 and not self.failures and (allow_unjudged or not self.unjudged)


def comparison_gate(rows: Sequence[Comparison], threshold_pct: float) -> Gate:
    """Returns the gate of `compare`, which passes a row only if its interval is within the threshold."""
    failures, unjudged, judged = [], [], 0
    for row in rows:
        place = case_name(row.suite, row.job, row.parameters) + on_machine(row.host, None)
        name = f"{place}: {row.metric} of {row.value} against {row.baseline or 'nothing'}"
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
    """Returns why a comparison of means fails, or else why it can't pass."""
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
    """Returns the same for a share. The threshold is about speed and energy, and allows no more failures."""
    is_doubtful = (row.mean or 0) - (row.baseline_mean or 0) > LEAST_DOUBTFUL_RISE_PCT
    if row.outcome == "worse" or (is_doubtful and not row.baseline_mean):
        return f"has risen: {row.reason}", None
    return None, f"{row.reason} may be a rise: repeat more" if is_doubtful else None


def change_gate(verdicts: Sequence[Verdict]) -> Gate:
    """Returns the gate of `changes`, which fails on each open regression that stands past its threshold."""
    return _gate([_standing_in_words(change) for one in verdicts for change in one.regressions], verdicts)


def sick_host_gate(sick: Sequence[SickHost], verdicts: Sequence[Verdict]) -> Gate:
    """Returns the gate of `sick-hosts`, which fails on each sign of sickness."""
    return _gate(list(map(sick_in_words, sick)), verdicts)


def _gate(failures: list[str], verdicts: Sequence[Verdict]) -> Gate:
    unjudged = []
    for verdict in verdicts:
        if verdict.unjudged:
            names = verdict.names
            case = case_name(names.suite, names.job, names.parameters, names.tuning)
            unjudged.append(f"{case}{on_machine(names.host, verdict.node)}: {verdict.unjudged}")
    return Gate(failures, unjudged, len(verdicts) - len(unjudged))


def _standing_in_words(change: Change) -> str:
    if change.definition.is_share or change.baseline is None or change.standing_difference is None:
        return change_in_words(change)
    move = move_from(change.definition, change.baseline, change.standing_difference)
    return f"{change_in_words(change)} It stands at {move}{' from the accepted level' * change.accepted}."
