"""The tables and choices that more than one page has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import pandas as pd

from benchfleet.schema.metrics import SHARES, WHOLE_RUN_METRICS, metric_named
from benchfleet.stats.trials import as_text, fact_column
from benchfleet.web.content import Cell, Choice, Link, Table
from benchfleet.web.reading.answers import tone_of
from benchfleet.web.source import Query, Reasons
from benchfleet.web.wording import (
    case_cell,
    count,
    digits,
    has_own_unit,
    metric_label,
    metric_name,
    number,
    step_cell,
    verdict_cell,
    when,
    with_short_hashes,
)

Columns = dict[str, Callable[[Any], Cell | str | None]]
MEANS = "Means of the trusted trials, with their 95% intervals."
CUT_SHORT = "The probe stopped the job once it was measured, so only its steps are judged."


def metric_choice(query: Query, usual: str, every_metric: Sequence[str]) -> Choice:
    options = {"": usual} | {name: metric_name(name) for name in every_metric}
    return Choice("metric", "Metric", query.one("metric") or "", options)


def changes_table(changes: Sequence[Any], with_case: bool) -> Table:
    columns: Columns = {
        "From (UTC)": lambda row: when(row.first_at),
        "Case": lambda row: case_cell(row, None if row.scope == "fleet" else row.host),
        "Where": _scope,
        "Metric": lambda row: metric_label(row.metric, row.unit),
        "Change (%)": lambda row: step_cell(row, tone_of(row)),
        "Before": lambda row: number(row.before),
        "After": lambda row: number(row.after),
        "What else changed": lambda row: _leads(row.environment_changes or "nothing that was recorded"),
        "Id": lambda row: Cell(row.change_id, link=_why(row), detail=_state(row)),
    }
    if not with_case:
        del columns["Case"]
    caption = "What else changed is a lead, not proof. An id opens `why`, and `benchfleet accept` takes it."
    return Table("changes", "Changes", changes, columns, caption, most_shown=25)


def _why(change: Any) -> Link | None:
    return Link.to("why", change=change.change_id) if change.host and change.metric not in SHARES else None


def _state(change: Any) -> str | None:
    return "accepted" if change.accepted else "provisional" if change.provisional else None


def _leads(words: str) -> Cell:
    return Cell(with_short_hashes(words), words)


def _scope(change: Any) -> Cell:
    if change.scope != "fleet":
        return Cell(change.host or "")
    return Cell(
        "the fleet", detail=f"{change.peers_moved + 1} of {change.peers + 1} hosts; {change.host} shown"
    )


def level_columns(metrics: Sequence[str], reasons: Reasons) -> Columns:
    """For rows of `levels`."""
    return {
        "Trusted": lambda row: count(row.trusted),
        "Suspect": lambda row: count(row.suspect, "warning"),
        "Rejected": lambda row: count(row.rejected, "bad"),
        **{_heading(metric): partial(_level, metric, reasons) for metric in metrics},
    }


def _level(metric: str, reasons: Reasons, row: Any) -> Cell:
    if row.unstable:
        return Cell("unstable", why="The durations drift or split into groups, so a mean would mislead.")
    if not row.trusted:
        return Cell("no mean", why="None of the trials is trusted.")
    column = metric_named(metric).column
    if getattr(row, f"{column} mixed", False):
        return Cell("no mean", why="The trials' units differ.")
    margin, trials = getattr(row, f"{column} margin"), getattr(row, f"{column} trials")
    interval = None if pd.isna(margin) else f"± {digits(float(f'{margin:.2g}'))}"
    few = f"(n={trials})" if trials < max(2, row.trusted) else None
    detail = " ".join(filter(None, [interval, _unit(metric, row), few]))
    mean = getattr(row, column)
    cell = _number(mean, metric, reasons, row, detail)
    return cell if pd.isna(margin) else replace(cell, interval=(float(mean - margin), float(mean + margin)))


def trials_table(trials: pd.DataFrame, metrics: Sequence[str], reasons: Reasons, with_case: bool) -> Table:
    columns: Columns = {
        "Trial": lambda row: Cell(row.trial_id, link=Link.to("trial", id=row.trial_id)),
        **({"Case": case_cell} if with_case else {}),
        "Host": lambda row: as_text(row.host),
        **({"Nodes": lambda row: as_text(row.nodes)} if trials["nodes"].notna().any() else {}),
        "Start (UTC)": lambda row: when(row.started_at),
        "Status": lambda row: as_text(row.status) or "not recorded",
        "Verdict": lambda row: verdict_cell(row.verdict),
        **{_heading(metric): partial(_value, metric, reasons) for metric in metrics},
    }
    return Table("trials", "Trials", Rows(trials), columns, most_shown=30)


def _value(metric: str, reasons: Reasons, row: Any) -> Cell:
    value = getattr(row, metric_named(metric).column)
    return _number(value, metric, reasons, row, _unit(metric, row))


def _number(value: Any, metric: str, reasons: Reasons, row: Any, detail: str | None) -> Cell:
    if pd.isna(value) and is_cut_short(metric, row.stopped_when_measured):
        return Cell("not judged", why=CUT_SHORT)
    return number(value, reasons.get((row.reasons_id, metric)), detail)


def is_cut_short(metric: str, stopped_when_measured: Any) -> bool:
    return metric in WHOLE_RUN_METRICS and pd.notna(stopped_when_measured) and bool(stopped_when_measured)


def _heading(metric: str) -> str:
    return metric_name(metric) if has_own_unit(metric) else metric_label(metric)


def _unit(metric: str, row: Any) -> str | None:
    found = metric_named(metric)
    return (as_text(getattr(row, fact_column(found, "unit"))) or found.unit) if has_own_unit(metric) else None


class Rows(Sequence[Any]):
    """A frame's rows, made only when a slice of them is asked for."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, rows: Any) -> Any:
        # A metric's name need not be an identifier, as `itertuples` would have it.
        frame = self._frame.iloc[rows]
        values = frame.itertuples(index=False, name=None)
        return [SimpleNamespace(**dict(zip(frame.columns, row, strict=True))) for row in values]
