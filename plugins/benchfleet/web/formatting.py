"""How names, numbers, nights and trials are shown, wherever more than one page has them."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any

import pandas as pd

from benchfleet.clock import in_utc
from benchfleet.results.filters import SAMPLE_SOURCE, Filter
from benchfleet.results.messages import move_in_words
from benchfleet.results.views.view import Reasons
from benchfleet.schema.metrics import metric_named
from benchfleet.stats.trials import UNIT_COLUMNS, as_text, fact_column, summarise_nights, why_not_judged
from benchfleet.store.warehouse.rows import ChangeRow
from benchfleet.suite.base import case_name
from benchfleet.web.content import Cell, Choice, Columns, Link, Notice, Table, Tone
from benchfleet.web.source import Query, Source

MEANS = "Means of the trusted trials, with their 95% intervals."
CUT_SHORT = "The probe stopped the job once it was measured, so only its steps are judged."
_MOST_EXCLUSIONS = 5
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08+")
_BAR = re.compile(r"\d%\||━━|\[[=>.]{10}")
VERDICT_TONES: dict[str, Tone] = {"rejected": "bad", "suspect": "warning", "trusted": "good"}
OUTCOME_TONES: dict[str, Tone] = {"worse": "bad", "better": "good", "unstable": "warning"}


def metric_name(metric: str) -> str:
    """Returns a metric's name for people. A job's own metric keeps the name that it printed."""
    definition = metric_named(metric)
    return definition.name if definition.is_own else definition.label


def _states_its_unit(metric: str) -> bool:
    """Returns whether each trial states the metric's unit."""
    return metric in UNIT_COLUMNS or metric_named(metric).is_own


def metric_label(metric: str, stated_unit: Any = None) -> str:
    """Returns a metric's name with its unit."""
    unit = (_states_its_unit(metric) and as_text(stated_unit)) or metric_named(metric).unit
    name = metric_name(metric)
    return f"{name} ({unit})" if unit and not name.endswith(" per second") else name


def digits(value: float) -> str:
    """Returns a number with four significant digits, or with all that stand before its decimal point."""
    if value == 0 or 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    if 1e-6 <= abs(value) < 1000:
        return f"{value:.{3 - math.floor(math.log10(abs(value)))}f}".rstrip("0").rstrip(".")
    return f"{value:.4g}"


def byte_unit(size_bytes: float) -> tuple[str, int]:
    """Returns the largest unit of which this is at least one, and that unit's size in bytes."""
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((unit for unit in units if abs(size_bytes) >= unit[1]), ("bytes", 1))


def number(value: Any, why: str | None = None, detail: str | None = None) -> Cell:
    """Returns the cell of a measured value. A missing one says “not measured”, and `why`."""
    if pd.isna(value):
        return Cell("not measured", why=why or "No reason was recorded.")
    return Cell(digits(value), float(value), detail=detail)


def estimate(value: float | None, low: float | None = None, high: float | None = None) -> Cell:
    """Returns the cell of an estimate, with its interval if it has one."""
    if value is None or low is None or high is None:
        return Cell("") if value is None else Cell(digits(value), value)
    return Cell(digits(value), value, detail=f"{digits(low)} to {digits(high)}", interval=(low, high))


def plus_minus(margin: float) -> str | None:
    """Returns half the width of an interval with two significant digits, or None for NaN."""
    return None if pd.isna(margin) else f"± {digits(float(f'{margin:.2g}'))}"


def count(value: int, tone: Tone | None = None) -> Cell:
    """Returns the cell of a count. The tone applies only above zero."""
    return Cell(f"{value:,}", int(value), tone=tone if value else None)


def percent(value: float, metric: str, tone: Tone | None = None) -> Cell:
    """Returns the cell of a metric's change, in percent or for a share in points."""
    return Cell(move_in_words(metric, value), float(value), tone=tone)


def counted(number: int, noun: str) -> str:
    """Returns a number and its noun, as in “1 trial” and “2 trials”."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[Any], most: int = 3) -> str:
    """Returns the `most` commonest names, and how many more there are."""
    counts = Counter(filter(None, map(as_text, names)))
    ordered = sorted(counts, key=lambda name: (-counts[name], name))
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most:,} more" if len(ordered) > most else "")


def with_short_hashes(words: str) -> str:
    """Returns the text with each long hash cut to ten digits."""
    return re.sub(r"\b([0-9a-f]{10})[0-9a-f]{22,}\b", r"\1…", words)


def last_lines(log: Iterable[str], most: int = 60) -> list[str]:
    """Returns the end of a job's log without colours, and with only the last of a progress bar's drawings."""
    lines = deque[str](maxlen=most)
    for line in filter(str.strip, (_TERMINAL_CODES.sub("", line) for line in log)):
        if lines and _BAR.search(line) and _BAR.search(lines[-1]):
            lines.pop()
        lines.append(line)
    return list(lines)


def when(moment: Any, link: Link | None = None) -> Cell:
    """Returns the cell of a time, in UTC."""
    if pd.isna(moment):
        return Cell("no date", "", link)
    return Cell(f"{in_utc(moment):%Y-%m-%d %H:%M}", in_utc(moment).isoformat(), link)


def name_of_case(row: Any) -> str:
    """Returns the name of the case of any row that has a suite, a job and parameters."""
    return case_name(*map(as_text, (row.suite, row.job, row.parameters, getattr(row, "tuning", None))))


def case_cell(row: Any, host: Any = None) -> Cell:
    """Returns a case's name, which leads to its history."""
    return Cell(name_of_case(row), link=Link.to("history", case=row.case_id, host=as_text(host)))


def trial_cell(row: Any) -> Cell:
    """Returns a trial's id, which leads to its page."""
    return Cell(row.trial_id, link=Link.to("trial", id=row.trial_id))


def verdict_cell(verdict: str) -> Cell:
    """Returns a verdict in its colour."""
    return Cell(verdict, tone=VERDICT_TONES[verdict])


def sample_notice(sources: Iterable[Any]) -> list[Notice]:
    """Returns a notice that a page shows the sample, if that is among its trials' sources."""
    words = (
        "Suites, hosts and campaigns whose names start with “sample” are benchfleet's sample, not your "
        "results. Those with “simulated” in their names were never measured. "
        "`benchfleet sample --remove` takes them all out."
    )
    return [Notice(words)] if SAMPLE_SOURCE in set(sources) else []


def cut_notice(cut_at: datetime | None) -> list[Notice]:
    """Returns a warning that the trials before `cut_at` are left out, if any are."""
    if cut_at is None:
        return []
    words = f"There are too many trials for one page. Those before {cut_at:%Y-%m-%d %H:%M} UTC are left out"
    return [Notice(f"{words}: filter to see them.", "warning", is_cut=True)]


def exclusion_notices(source: Source, *filters: Filter) -> list[Notice]:
    """Returns a notice for each of the newest exclusions of trials that any of the filters matches."""
    sentences = list(dict.fromkeys(words for wanted in filters for words in source.exclusions(wanted)))
    if (more := len(sentences) - _MOST_EXCLUSIONS) > 0:
        sentences[_MOST_EXCLUSIONS:] = [f"The table `exclusions` has {more:,} more."]
    return [Notice(words, "warning", is_cut=True) for words in sentences]


def tone_of(change: ChangeRow) -> Tone:
    """Returns the colour of a change: red only for an open regression, and green for a gain."""
    is_gain = change.worse is False and not change.accepted
    return "bad" if change.state == "open" else "good" if is_gain else "plain"


def state_in_words(change: ChangeRow) -> str:
    """Returns what has become of a change: accepted, undone, provisional, or how far it stands now."""
    if change.state != "open" and (change.state or change.accepted):
        return change.state or "accepted"
    if change.standing_pct is not None and (change.accepted or not change.is_latest):
        baseline = " past what was accepted" if change.accepted else ""
        return f"now {move_in_words(change.metric, change.standing_pct)}{baseline}"
    return "provisional" if change.provisional else ""


def metric_choice(query: Query, usual: str, every_metric: Sequence[str]) -> Choice:
    """Returns the form's list of metrics. `usual` names what is shown when none is chosen."""
    options = {"": usual} | {name: metric_name(name) for name in every_metric}
    return Choice("metric", "Metric", query.one("metric") or "", options)


def night_levels(trials: pd.DataFrame, metrics: Iterable[str]) -> pd.DataFrame:
    """Returns `summarise_nights` with each night's names, start, mean start and number of nodes."""
    nights, by_night = summarise_nights(trials, map(metric_named, metrics)), trials.groupby("night")
    names = trials.iloc[nights["row"]].set_axis(nights.index).drop(columns=nights.columns, errors="ignore")
    starts = by_night["started_at"]
    return nights.join(names).assign(
        started_at=starts.min(), middle_at=starts.mean(), distinct_nodes=by_night["nodes"].nunique()
    )


def judged_duration(row: Any) -> Cell:
    """Returns a trial's duration, its median step if the probe stopped it, or nothing if it failed."""
    if row.status not in ("succeeded", None):
        return Cell("")
    if row.stopped_when_measured:
        return number(row.step_time_p50_s, "Its steps were not timed.", "a step")
    return number(row.duration_s)


def level_columns(metrics: Sequence[str], reasons: Reasons) -> Columns:
    """Returns the columns for rows of `night_levels`: the counts by verdict, and each metric's mean."""
    return {
        "Trusted": lambda row: count(row.trusted),
        "Suspect": lambda row: count(row.suspect, "warning"),
        "Rejected": lambda row: count(row.rejected, "bad"),
        **{_heading(metric): partial(mean_cell, metric, reasons) for metric in metrics},
    }


def mean_cell(metric: str, reasons: Reasons, row: Any) -> Cell:
    """Returns a metric's mean with its interval, or why there is none, for a row of `night_levels`."""
    if row.unstable:
        return Cell("unstable", why="The durations drift or split into groups, so a mean would mislead.")
    if not row.trusted:
        return Cell("no mean", why="None of the trials is trusted.")
    column = metric_named(metric).column
    if getattr(row, f"{column} mixed", False):
        return Cell("no mean", why="The trials' units differ.")
    if (cell := _figure(metric, reasons, row)).why:
        return cell
    mean, margin, trials = (getattr(row, column + suffix) for suffix in ("", " margin", " trials"))
    few = f"(n={trials})" if trials < max(2, row.trusted) else None
    interval = (float(mean - margin), float(mean + margin)) if pd.notna(margin) else None
    return replace(
        cell, detail=" ".join(filter(None, [plus_minus(margin), cell.detail, few])), interval=interval
    )


def trials_table(trials: pd.DataFrame, metrics: Sequence[str], reasons: Reasons, with_case: bool) -> Table:
    """Returns the table of these trials, with a column for each metric."""
    columns: Columns = {
        "Trial": trial_cell,
        **({"Case": case_cell} if with_case else {}),
        "Host": lambda row: as_text(row.host),
        **({"Nodes": lambda row: as_text(row.nodes)} if trials["nodes"].notna().any() else {}),
        "Start (UTC)": lambda row: when(row.started_at),
        "Status": lambda row: as_text(row.status) or "not recorded",
        "Verdict": lambda row: verdict_cell(row.verdict),
        **{_heading(metric): partial(_figure, metric, reasons) for metric in metrics},
    }
    return Table("trials", "Trials", FrameRows(trials), columns, most_shown=30)


def _figure(metric: str, reasons: Reasons, row: Any) -> Cell:
    """Returns a trial's figure or a night's mean, with the unit that it states, or why there is none."""
    definition = metric_named(metric)
    if pd.isna(value := getattr(row, definition.column)) and why_not_judged(
        metric, row.stopped_when_measured
    ):
        return Cell("not judged", why=CUT_SHORT)
    unit = None
    if _states_its_unit(metric):
        unit = as_text(getattr(row, fact_column(definition, "unit"))) or definition.unit
    return number(value, reasons.get((row.reasons_id, metric)), unit)


def _heading(metric: str) -> str:
    return metric_name(metric) if _states_its_unit(metric) else metric_label(metric)


class FrameRows(Sequence[Any]):
    """A DataFrame's rows as objects, made only when a slice of them is asked for."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, rows: Any) -> Any:
        # A metric's name need not be an identifier, as `itertuples` would have it.
        frame = self._frame.iloc[rows]
        values = frame.itertuples(index=False, name=None)
        return [SimpleNamespace(**dict(zip(frame.columns, row, strict=True))) for row in values]
