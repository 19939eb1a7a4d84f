"""Answers in plain words: alerts, the gates' lines and an A/B's comment on a pull request."""

from collections.abc import Sequence
from typing import Any

from benchfleet.escaping import markdown_code, markdown_row
from benchfleet.results.causes import causes, size_of, way_in_words
from benchfleet.results.links import page_url
from benchfleet.schema.metrics import SHARES
from benchfleet.schema.outcome import Answer
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.sick_hosts import SickHost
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
    return f"{change_pct:+.1f}{' points' if metric in SHARES else '%'}"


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
_MOST_ROWS = 50
_MOST_CHARACTERS = 200
_TITLES = {
    "passed": "Passed",
    "not_in_code": "Passed",
    "crashes": "Failed: it crashes",
    "undecided": "Can't tell",
}


def ab_comment(answer: Answer, rows: Sequence[Comparison]) -> str:
    """Returns an A/B's answer as Markdown. The rows that keep it from passing come first."""
    ordered = sorted(rows, key=lambda row: (row.outcome != "worse", row.outcome != "not enough data"))
    lines = [
        f"### benchfleet: {_TITLES.get(answer.outcome, 'Failed: it is worse')}",
        "",
        f"{_code(answer.varied)}: {_code(answer.value)} against {_code(answer.baseline)}, "
        f"with a threshold of {answer.threshold_pct:g}%.",
        "",
        "| Case | Metric | Change | Bounds (95% each) | Pairs | Outcome |",
        "|---|---|--:|--:|--:|---|",
        *map(_table_row, ordered[:_MOST_ROWS]),
    ]
    if len(rows) > _MOST_ROWS:
        lines += ["", f"{len(rows) - _MOST_ROWS:,} more cases are in the table `ab_results`."]
    return "\n".join(
        [*lines, "", f"{answer.trials} trials on {_code(answer.host)}, in {_code(answer.campaign_id)}."]
    )


def _table_row(row: Comparison) -> str:
    outcome = {"worse": "**worse**", "not enough data": "**can't tell**", "better": "better"}.get(
        row.outcome, "passed"
    )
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


def _code(text: str) -> str:
    return markdown_code(" ".join(text.split())[:_MOST_CHARACTERS] or "(empty)")
