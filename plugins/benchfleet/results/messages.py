"""Answers in plain words: alerts, whether a gate passes and why not, and an A/B's comment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchfleet.escaping import markdown_code, markdown_row
from benchfleet.results.causes import causes, size_of, way_in_words
from benchfleet.results.links import page_url
from benchfleet.schema.metrics import metric_named
from benchfleet.schema.outcome import Answer
from benchfleet.stats.compare.outcomes import AbComparison, Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.gate import Verdict, move_from
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.stats.history.steps import LEAST_DOUBTFUL_RISE_PCT
from benchfleet.suite.base import case_name

# Chat services cut or refuse a long message.
MOST_LINES = 20


def machine_name(host: str, node: str | None) -> str:
    """Returns a host's name, with its node's if it is a pool."""
    return f"{node} of {host}" if node else host


def on_machine(host: str | None, node: str | None) -> str:
    """Returns ` on HOST` to add to a sentence, or nothing for a trial with no host."""
    return f" on {machine_name(host, node)}" if host else ""


def about_changes(changes: Sequence[Change], airflow_url: str = "") -> str:
    """Returns the alert about new changes, with one case for each cause, and the largest regression first."""
    lines = []
    for cause in causes(changes):
        lead = cause.lead
        largest = step_in_words(max(cause.by_metric()[lead.metric], key=size_of))
        others = f" In all, {cause.cases:,} cases moved, by up to {largest}." * (cause.cases > 1)
        other_metrics = [
            row for row in cause.changes if row.history_id == lead.history_id and row is not lead
        ]
        lines += [
            change_in_words(lead, others + _where_to_ask_why(lead, airflow_url)),
            *map(change_in_words, other_metrics),
        ]
    return listed("New changes", lines, "see `benchfleet changes`")


def _where_to_ask_why(change: Change, airflow_url: str) -> str:
    if change.definition.is_unmeasured_share:
        return " It is no longer measured, and the view `unmeasured` says why."
    if change.definition.is_share or change.host is None:
        return ""
    if airflow_url:
        return f" Why: {page_url(airflow_url, 'why', change=change.change_id)}"
    return f" See `benchfleet why {change.change_id}`."


def about_sick_hosts(sick: Sequence[SickHost]) -> str:
    """Returns the alert about newly sick hosts. Each host's largest sign comes before any host's second."""
    ordered = sorted(sick, key=lambda row: -abs(row.change_pct))
    largest = {(row.host, row.node): row for row in reversed(ordered)}
    ordered.sort(key=lambda row: row is not largest[row.host, row.node])
    return listed("New signs of sick hosts", list(map(sick_in_words, ordered)), "see `benchfleet sick-hosts`")


def about_withdrawn(marks: Sequence[tuple[str, Mark]]) -> str:
    """Returns the notice that provisional alerts have gone away. Each mark comes with its case's name."""
    lines = [
        f"{name}{on_machine(mark.host, mark.node)}: {mark.metric} "
        f"from {mark.first_at:%Y-%m-%d}. [{mark.change_id}]"
        for name, mark in marks
    ]
    return listed("Provisional alerts withdrawn, as they have gone away", lines, "the store has them all")


def listed(title: str, lines: Sequence[str], where_the_rest_is: str) -> str:
    """Returns a title and its lines as a list, cut to `MOST_LINES` with a note of where the rest is."""
    rest = [f"and {len(lines) - MOST_LINES:,} more: {where_the_rest_is}"] if len(lines) > MOST_LINES else []
    return "\n- ".join([f"{title}:", *lines[:MOST_LINES], *rest])


def move_in_words(metric: str, change_pct: float) -> str:
    """Returns a signed percentage, or percentage points for a share of trials."""
    return f"{change_pct:+.1f}{' points' if metric_named(metric).is_share else '%'}"


def step_in_words(row: Any) -> str:
    """Returns the size of a change or a sign of sickness: its percentage, or else its difference."""
    if row.change_pct is None:
        return " ".join(filter(None, [f"{row.difference:+.4g}", row.unit]))
    return move_in_words(row.metric, row.change_pct)


def peers_in_words(metric: str, change_pct: float | None) -> str:
    """Returns a clause on how far a sick host's peers moved, or nothing if it has none."""
    return "" if change_pct is None else f", while its peers moved {move_in_words(metric, change_pct)}"


def change_in_words(change: Change, advice: str = "") -> str:
    """Returns a change as one line of an alert or a gate, ending in `advice` and its id."""
    if change.scope == "fleet":
        where = (
            f" on the fleet ({change.peers_moved + 1} of {change.peers + 1} hosts; figures of {change.host})"
        )
    else:
        where = f" on {change.host}" if change.host else ""
    leads = "; ".join(map(str, change.environment_changes))
    direction = way_in_words(change) + (", provisional" if change.provisional else "")
    later = "" if change.is_latest else ", and it changed again later"
    return (
        f"{case_name(change.suite, change.job, change.parameters, change.tuning)}{where}: {change.metric} "
        f"{step_in_words(change)} ({direction}) "
        f"from {change.first_at:%Y-%m-%d}, {change.before:.5g} to {change.after:.5g}{later}."
        f"{f' Also changed: {leads}.' if leads else ''}{advice} [{change.change_id}]"
    )


def sick_in_words(sick: SickHost) -> str:
    """Returns a sign of sickness as one line of an alert or a gate, ending in its id."""
    cards = f" ({sick.gpu_uuids})" if sick.gpu_uuids else ""
    return (
        f"{machine_name(sick.host, sick.node)}{cards} is {sick.symptom} since {sick.first_at:%Y-%m-%d} in "
        f"{case_name(sick.suite, sick.job, sick.parameters, sick.tuning)}: {sick.metric} "
        f"{sick.before:.5g} to {sick.after:.5g} ({move_in_words(sick.metric, sick.change_pct)})"
        f"{peers_in_words(sick.metric, sick.peers_change_pct)}. [{sick.mark.change_id}]"
    )


# GitHub refuses a comment of over 65,536 characters.
_MOST_ROWS = 30
_MOST_CHARACTERS = 200
_OUTCOMES = {"worse": "**worse**", "changed": "**changed**", "not enough data": "**can't tell**"}
_TITLES = {
    "passed": "Passed",
    "not_in_code": "Passed",
    "undecided": "Can't tell",
}


def worst_first(rows: Sequence[AbComparison]) -> list[AbComparison]:
    """Returns an A/B's rows with those that keep it from passing first."""
    return sorted(rows, key=lambda row: [row.outcome != name for name in _OUTCOMES])


def ab_comment(answer: Answer, rows: Sequence[AbComparison]) -> str:
    """Returns an A/B's answer as Markdown: a table of speed, and one of work and learning."""
    shown = worst_first(rows)[:_MOST_ROWS]
    title = _TITLES.get(answer.outcome, "Failed: it is worse")
    if answer.outcome == "crashes":
        title = f"Failed: {(shown[0].reason or '').partition(' (')[0]}"
    elif answer.outcome == "changed":
        title = f"{'Passed' if answer.allows_changed else 'Failed'}: it changes the training"
        title += ", as allowed" * answer.allows_changed
    lines = [
        f"### benchfleet: {title}",
        "",
        f"{_code(answer.varied)}: {_code(answer.value)} against {_code(answer.baseline)}, "
        f"with a threshold of {answer.threshold_pct:g}%.",
        "",
        "| Case | Metric | Change | Bounds (95% each) | Pairs | Outcome |",
        "|---|---|--:|--:|--:|---|",
        *map(_table_row, shown),
        "",
        "| Case | Work | Learning |",
        "|---|---|---|",
        *map(_sameness_row, shown),
    ]
    if len(rows) > _MOST_ROWS:
        lines += ["", f"{len(rows) - _MOST_ROWS:,} more cases are in the table `ab_results`."]
    return "\n".join(
        [*lines, "", f"{answer.trials} trials on {_code(answer.host)}, in {_code(answer.campaign_id)}."]
    )


def _sameness_row(row: AbComparison) -> str:
    cells = [_code(case_name(None, row.job, row.parameters))]
    for words in (row.work_in_words, row.learning_in_words):
        verdict, _, evidence = words.partition(": ")  # The evidence has the names of the job's tensors.
        cell = f"**{verdict}**" if verdict == "differs" else verdict
        cells.append(f"{cell}: {_code(evidence, 2 * _MOST_CHARACTERS)}" if evidence else cell)
    return markdown_row(cells)


def _table_row(row: Comparison) -> str:
    outcome = _OUTCOMES.get(row.outcome, "better" if row.outcome == "better" else "passed")
    middle, low, high = _changes(row)
    if row.outcome == "not enough data" or not low:
        outcome += f": {_code(row.reason or '')}"
    cells = (
        _code(case_name(None, row.job, row.parameters)),
        _code(row.metric),
        middle,
        f"{low} to {high}" if low else "",
        str(row.trials),
        outcome,
    )
    return markdown_row(cells)


def _changes(row: Comparison) -> list[str]:
    """Returns the change and its bounds, as percentages or else as differences. A missing one is empty."""
    if row.ratio is not None:
        return [
            "" if one is None else f"{one - 1:+.1%}" for one in (row.ratio, row.ratio_low, row.ratio_high)
        ]
    differences = (row.difference, row.difference_low, row.difference_high)
    return ["" if one is None else f"{one:+.4g}" for one in differences]


def _code(text: str, most_characters: int = _MOST_CHARACTERS) -> str:
    return markdown_code(" ".join(text.split())[:most_characters] or "(empty)")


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
        advice = "run more nights, or use `ab`" if row.is_across_nights else "repeat more"
        return None, f"its interval, {interval}, reaches past the threshold: {advice}"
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
