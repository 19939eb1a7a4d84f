"""An A/B's answer as a comment on a pull request."""

from collections.abc import Sequence

from benchfleet.markdown import markdown_code, markdown_row
from benchfleet.schema.answer import Answer
from benchfleet.stats.comparison import Comparison
from benchfleet.suite.names import case_name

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
    """The rows that keep it from passing come first."""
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
