"""The page History: the list of cases, and one case night by night."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.results.messages import step_in_words
from benchfleet.results.remarks import read_annotations
from benchfleet.results.views.nights import SHOWN_METRICS
from benchfleet.schema.metrics import SHARES, metric_named
from benchfleet.schema.remarks import Annotation
from benchfleet.stats.trials import as_text, fact_column, with_nights
from benchfleet.suite.base import settings_in_words
from benchfleet.web.content import (
    GREY,
    TONE_COLOURS,
    Block,
    Chart,
    Choice,
    Link,
    Notice,
    Page,
    Table,
    Tone,
    Trace,
    axis,
    colour,
    figure,
    numbers,
    plain,
    short,
)
from benchfleet.web.pages.cases import cases_page
from benchfleet.web.pages.tables import (
    CUT_SHORT,
    MEANS,
    Columns,
    Rows,
    changes_table,
    is_cut_short,
    level_columns,
    metric_choice,
    trials_table,
)
from benchfleet.web.reading.answers import one_per_event, read_changes, tone_of
from benchfleet.web.reading.cases import histories_of
from benchfleet.web.reading.levels import TRIAL_COLUMNS, levels
from benchfleet.web.source import Query, Reasons, Source, cut_notice, narrowed
from benchfleet.web.wording import counted, metric_label, metric_name, name_of_case, sample_notice, when

# MERGED history:
# One metric of one case, night by night.

MOST_COLOURED_HOSTS = 4
_MOST_POINTS = 300
_MOST_MARKED_CHANGES = 8


def history_figure(
    nights: pd.DataFrame,
    trials: pd.DataFrame,
    hosts: Sequence[str],
    changes: Sequence[Any],
    notes: Sequence[Annotation],
    metric: str,
    label: str,
) -> dict[str, Any]:
    """The first `hosts` get a colour and intervals. `changes` are those of this metric, one per event."""
    column = metric_named(metric).column
    times, means, margins = (
        _times(nights["middle_at"]),
        nights[column].to_numpy(),
        nights[f"{column} margin"].to_numpy(),
    )
    rows_of = nights.groupby("host").indices
    traces = []
    for number, host in reversed(list(enumerate(hosts))):
        rows = rows_of.get(host, [])
        trace = {
            "x": times[rows].tolist(),
            "y": numbers(means[rows]),
            "name": plain(host),
            "legendrank": number,
        }
        if number < MOST_COLOURED_HOSTS:
            interval = {
                "array": numbers(margins[rows]),
                "thickness": 1,
                "width": 0,
                "color": f"{colour(number)}70",
            }
            line = {"color": colour(number), "width": 1.5}
            traces.append(
                trace
                | {
                    "mode": "lines+markers",
                    "line": line,
                    "marker": {"size": 5 if len(rows) > 30 else 8},
                    "error_y": interval,
                }
            )
        else:
            line = {"color": GREY, "width": 1}
            traces.append(trace | {"mode": "lines", "line": line, "opacity": 0.3, "showlegend": False})
    marked = [change for change in changes if change.metric == metric][:_MOST_MARKED_CHANGES]
    coloured = trials[trials["host"].isin(hosts[:MOST_COLOURED_HOSTS])].dropna(subset=column)
    points = list(_single_trials(coloured, column))
    margin = timedelta(days=2)
    first, last = trials["started_at"].min() - margin, trials["started_at"].max() + margin
    noted = [note for note in notes if first <= note.at <= last][-_MOST_MARKED_CHANGES:]
    return figure(
        [*traces, *points],
        340,
        xaxis=axis("Start (UTC)", type="date"),
        yaxis=axis(label, range=_range([*traces, *points], headroom=0.1 + 0.11 * min(len(marked), 4))),
        showlegend=True,
        shapes=[
            *(_vertical_line(row.first_at, tone_of(row), "dot") for row in marked),
            *(_vertical_line(note.at, "plain", "dash") for note in noted),
        ],
        annotations=[*map(_change_label, marked, count()), *map(_note_label, noted, count())],
    )


def _range(traces: Sequence[Trace], headroom: float) -> list[float] | None:
    """Not the intervals': two trials' can be so wide that they would flatten every change."""
    if not (values := [value for trace in traces for value in trace["y"] if value is not None]):
        return None
    low, high = min(values), max(values)
    # A tenth of a percent must not fill the chart and look like a change.
    span = max(high - low, 0.1 * abs(high)) or 1
    return [(low + high) / 2 - 0.6 * span, (low + high) / 2 + (0.5 + headroom) * span]


def _single_trials(trials: pd.DataFrame, column: str) -> Iterator[Trace]:
    trusted = trials["verdict"] == "trusted"
    kinds = {
        "suspect trial": (trials["verdict"] == "suspect", "circle-open", TONE_COLOURS["warning"], 7),
        "trial of an unstable night": (trusted & trials["unstable"], "x", TONE_COLOURS["warning"], 7),
        "trusted trial": (trusted & ~trials["unstable"] & (len(trials) <= _MOST_POINTS), "circle", GREY, 5),
    }
    for name, (chosen, symbol, marker_colour, size) in kinds.items():
        if chosen.any():
            rows = trials[chosen].tail(_MOST_POINTS)
            yield {
                "name": name if len(rows) == chosen.sum() else f"{name} (newest {len(rows)})",
                "mode": "markers",
                "x": _times(rows["started_at"]).tolist(),
                "y": numbers(rows[column]),
                "text": list(map(plain, rows["host"])),
                "customdata": [Link.to("trial", id=trial_id).url for trial_id in rows["trial_id"]],
                "marker": {"symbol": symbol, "color": marker_colour, "size": size},
            }


def _times(moments: "pd.Series[Any]") -> Any:
    return np.datetime_as_string(moments.dt.tz_localize(None).to_numpy(), unit="s")


def _vertical_line(moment: datetime, tone: Tone, dash: str) -> dict[str, Any]:
    at, line = f"{moment:%Y-%m-%dT%H:%M:%S}", {"color": TONE_COLOURS[tone], "dash": dash, "width": 1.5}
    return {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def _note_label(note: Annotation, number: int) -> dict[str, Any]:
    place = {
        "x": f"{note.at:%Y-%m-%dT%H:%M:%S}",
        "xanchor": "right",
        "y": 0.08 * (number % 2),
        "yref": "paper",
    }
    return place | {
        "showarrow": False,
        "text": plain(short(note.text, 30)),
        "font": {"color": GREY, "size": 12},
    }


def _change_label(change: Any, number: int) -> dict[str, Any]:
    where = "the fleet" if change.scope == "fleet" else change.host
    leads = f" ({short(change.environment_changes, 44)})" if change.environment_changes else ""
    return {
        "x": f"{change.first_at:%Y-%m-%dT%H:%M:%S}",
        "xanchor": "right",
        "y": 1 - 0.08 * (number % 4),
        "yref": "paper",
        "yanchor": "top",
        "showarrow": False,
        "text": plain(f"{step_in_words(change)}{f' on {where}' if where else ''}{leads}"),
        "font": {"color": TONE_COLOURS[tone_of(change)], "size": 12},
    }


# MERGED history:
# A case's history, with intervals, changes and what changed at each.

_MOST_TRIALS = 15_000
_NO_HOST = "no host recorded"


def history_page(source: Source, query: Query) -> Page:
    if (case_id := query.one("case")) is None:
        return cases_page(source, query)
    history_ids, case_ids = histories_of(source, case_id)
    changes = one_per_event(read_changes(source, query.wanted, history_ids))
    usual = [*SHOWN_METRICS, *(change.metric for change in changes if change.metric not in SHARES)]
    columns = list(dict.fromkeys((*TRIAL_COLUMNS, "duration_s", *SHOWN_METRICS)))
    with source.warehouse.reading() as connection:
        wanted = narrowed(query.wanted, case_id=case_ids).with_other_job_names(connection)
    selection, cut_at = source.newest(wanted, columns, _MOST_TRIALS)
    choices = [Choice("case", "Case", case_id), metric_choice(query, "speed, energy", selection.every_metric)]
    results, metrics = selection.trials_with(query.all("metric"), list(dict.fromkeys(usual)))
    results = results[results["history_id"].isin(history_ids)]
    if results.empty:
        return Page("History", [Notice("No trial of this case matches these filters.")], choices=choices)

    trials = with_nights(results.fillna({"host": _NO_HOST}), source.warehouse.unstable_pct)
    if len(history_ids) > 1:  # Each tuning has a line of its own.
        trials["host"] += trials["tuning"].map(
            lambda tuning: f" ({settings_in_words(as_text(tuning)) or 'not tuned'})"
        )
    nights, reasons = levels(trials), source.reasons(trials["reasons_id"].unique())
    night_columns: Columns = {"Start (UTC)": lambda row: when(row.started_at), "Host": lambda row: row.host}
    if trials["nodes"].notna().any():
        night_columns["Nodes"] = lambda row: (
            counted(row.distinct_nodes, "node") if row.distinct_nodes > 1 else as_text(row.nodes)
        )
    night_columns |= level_columns(metrics, reasons)
    hosts = {None, *results["host"].unique()}
    notes = [note for note in read_annotations(source.warehouse) if note.host in hosts]
    charts = list(_charts(nights, trials, changes, notes, metrics, reasons))
    blocks: list[Block] = [
        *sample_notice(trials["source"].unique()),
        *cut_notice(cut_at),
        *charts[:1],
        changes_table(changes, with_case=False),
        _notes_table(notes[::-1]),
        *charts[1:],
        Table("nights", "Nights", Rows(nights[::-1]), night_columns, MEANS, most_shown=15),
        trials_table(trials[::-1], metrics, reasons, with_case=False),
    ]
    latest, verdicts = next(trials.tail(1).itertuples()), trials["verdict"].value_counts()
    unstable = (trials["unstable"] & trials["usable"]).sum()
    subtitle = (
        f"{counted(len(trials), 'trial')}. Left out of the means: "
        f"{verdicts.get('rejected', 0):,} failed or rejected, "
        f"{verdicts.get('suspect', 0):,} suspect, and {unstable:,} of unstable nights."
    )
    links = {"Compare this job": query.link("compare", job=str(latest.job))}
    return Page(name_of_case(latest), blocks, subtitle, links, choices)


def _notes_table(notes: Sequence[Annotation]) -> Table:
    columns: Columns = {
        "At (UTC)": lambda note: when(note.at),
        "Host": lambda note: note.host or "all",
        "What happened": lambda note: note.text,
    }
    return Table("annotations", "Annotations", notes, columns, most_shown=10)


def _charts(
    nights: pd.DataFrame,
    trials: pd.DataFrame,
    changes: Sequence[Any],
    notes: Sequence[Annotation],
    metrics: Sequence[str],
    reasons: Reasons,
) -> Iterator[Block]:
    if undated := int((trials["started_at"].isna() & (trials["verdict"] != "rejected")).sum()):
        yield Notice(
            f"{counted(undated, 'trial')} without a date can't be charted, but the tables have them."
        )
    moved = [change.host for change in changes if change.scope == "host"]
    known = set(nights["host"])
    hosts = [host for host in dict.fromkeys([*moved, *sorted(known)]) if host in known]
    caption = "Each night's mean and its 95% interval, which may run off the chart. Dotted lines are changes."
    if trials["nodes"].nunique() > 1:
        caption += " A pool's means move with the nodes that ran; its changes allow for that."
    if len(hosts) > MOST_COLOURED_HOSTS:
        more = counted(len(hosts) - MOST_COLOURED_HOSTS, "more host")
        caption += f" In grey are the means of {more}: filter by host to see one."
    nights, dated = nights.dropna(subset="started_at"), trials.dropna(subset="started_at")
    dated = dated[dated["verdict"] != "rejected"]
    for metric in metrics:
        found = metric_named(metric)
        if trials[found.column].isna().all():
            latest = trials.iloc[-1]
            if is_cut_short(metric, latest["stopped_when_measured"]):
                yield Notice(f"{metric_name(metric)} is not judged. {CUT_SHORT}")
            else:
                why = reasons.get((latest["reasons_id"], metric), "")
                yield Notice(f"{metric_name(metric)} was not measured. {why}")
            continue
        # In another unit it is another quantity.
        night_units, trial_units = (_units(rows, fact_column(found, "unit")) for rows in (nights, dated))
        for unit in trial_units[dated[found.column].notna()].unique():
            own_nights, own_trials = nights[night_units == unit], dated[trial_units == unit]
            label = metric_label(metric, unit)
            figure = history_figure(own_nights, own_trials, hosts, changes, notes, metric, label)
            yield Chart(label, figure, caption, least_width_px=600)
            caption = ""


def _units(rows: pd.DataFrame, column: str) -> "pd.Series[str]":
    return rows.reindex(columns=[column])[column].astype("str").fillna("")
