"""The page History: the list of cases, and one case night by night."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.results.causes import one_per_event
from benchfleet.results.messages import step_in_words
from benchfleet.results.views.decisions import acceptances
from benchfleet.results.views.nights import SHOWN_COLUMNS, SHOWN_METRICS, read_answers
from benchfleet.results.views.trials import CaseOnHost, cases_on_hosts, histories_of
from benchfleet.results.views.view import Reasons
from benchfleet.schema.metrics import metric_named
from benchfleet.stats.trials import as_text, fact_column, why_not_judged, with_nights
from benchfleet.store.decisions import read_annotations
from benchfleet.store.warehouse.rows import Annotation, ChangeRow
from benchfleet.suite.base import settings_in_words
from benchfleet.web import formatting as fmt
from benchfleet.web.content import (
    GREY,
    TONE_COLOURS,
    Block,
    Cell,
    Chart,
    Choice,
    Columns,
    Link,
    Notice,
    Page,
    Table,
    Tone,
    Trace,
    axis,
    chart_numbers,
    colour,
    figure,
    full_height,
    label_text,
    shortened,
)
from benchfleet.web.pages.attention import attention_table, cause_items
from benchfleet.web.pages.decisions import annotating, decisions_table
from benchfleet.web.source import Query, Source

_MOST_COLOURED_HOSTS = 4
_MOST_POINTS = 300
_MOST_MARKS = 8
_MOST_TRIALS = 15_000


def history_page(source: Source, query: Query) -> Page:
    """Returns a case's history, or the list of cases if the query names none."""
    if (case_id := query.one("case")) is None:
        return _cases_page(source, query)
    history_ids, wanted = histories_of(source, query.wanted, case_id)
    changes = one_per_event(read_answers(source, wanted, history_ids)[0])
    usual = [
        *SHOWN_METRICS,
        *(change.metric for change in changes if not metric_named(change.metric).is_share),
    ]
    selection, cut_at = source.newest(wanted, SHOWN_COLUMNS, _MOST_TRIALS)
    choices = [
        Choice("case", "Case", case_id),
        fmt.metric_choice(query, "speed, energy", selection.every_metric),
    ]
    results, metrics = selection.trials_with(query.all("metric"), list(dict.fromkeys(usual)))
    results = results[results["history_id"].isin(history_ids)]
    if results.empty:
        return Page("History", [Notice("No trial of this case matches these filters.")], choices=choices)

    trials = with_nights(results.fillna({"host": "no host recorded"}), source.results.warehouse.unstable_pct)
    if len(history_ids) > 1:  # Each tuning has a line of its own.
        tunings = trials["tuning"].map(lambda tuning: settings_in_words(as_text(tuning)) or "not tuned")
        trials["host"] += " (" + tunings + ")"
    nights, reasons = fmt.night_levels(trials, metrics), source.reasons(trials["reasons_id"].unique())
    night_columns: Columns = {
        "Start (UTC)": lambda row: fmt.when(row.started_at),
        "Host": lambda row: row.host,
    }
    if trials["nodes"].notna().any():
        night_columns["Nodes"] = lambda row: (
            fmt.counted(row.distinct_nodes, "node") if row.distinct_nodes > 1 else as_text(row.nodes)
        )
    night_columns |= fmt.level_columns(metrics, reasons)
    hosts = {None, *results["host"].unique()}
    notes = [note for note in read_annotations(source.results.warehouse) if note.host in hosts]
    notes = [note for note in notes if (wanted.since or note.at) <= note.at <= (wanted.until or note.at)]
    note_columns: Columns = {
        "At (UTC)": lambda note: fmt.when(note.at),
        "Host": lambda note: note.host or "all",
        "What happened": lambda note: note.text,
        "By": lambda note: note.recorded_by,
    }
    case_ids = set(results["case_id"])
    accepted = [one for one in acceptances(source) if any(mark.case_id in case_ids for mark in one.marks)]
    charts = list(_charts(nights, trials, changes, notes, metrics, reasons))
    blocks: list[Block] = [
        *fmt.sample_notice(trials["source"].unique()),
        *fmt.cut_notice(cut_at),
        *fmt.exclusion_notices(source, wanted),
        *charts[:1],
        _changes_table(changes, with_case=False),
        Table("annotations", "Annotations", notes[::-1], note_columns, most_shown=10),
        decisions_table(source, accepted),
        *annotating(source, results["host"].dropna().unique()),
        *charts[1:],
        Table("nights", "Nights", fmt.FrameRows(nights[::-1]), night_columns, fmt.MEANS, most_shown=15),
        fmt.trials_table(trials[::-1], metrics, reasons, with_case=False),
    ]
    latest, verdicts = next(trials.tail(1).itertuples()), trials["verdict"].value_counts()
    unstable = (trials["unstable"] & trials["usable"]).sum()
    subtitle = (
        f"{fmt.counted(len(trials), 'trial')}. Left out of the means: "
        f"{verdicts.get('rejected', 0):,} failed or rejected, "
        f"{verdicts.get('suspect', 0):,} suspect, and {unstable:,} of unstable nights."
    )
    links = {"Compare this job": query.link("compare", job=str(latest.job))}
    return Page(fmt.name_of_case(latest), blocks, subtitle, links, choices)


def _cases_page(source: Source, query: Query) -> Page:
    if not (cases := cases_on_hosts(source, query.wanted)):
        return Page("History", [Notice("No trial matches these filters.")])
    histories: dict[str, list[CaseOnHost]] = {}
    for case in sorted(cases, key=lambda case: (case.last_at is not None, case.last_at), reverse=True):
        histories.setdefault(case.history_id, []).append(case)
    changes, signs = read_answers(source, query.wanted, histories.keys() if query.wanted.values else None)
    columns: Columns = {
        "Case": lambda rows: Cell(
            fmt.name_of_case(rows[0]), link=query.link("history", case=rows[0].case_id)
        ),
        "Hosts": lambda rows: fmt.some(row.host for row in rows),
        "Trials": lambda rows: fmt.count(sum(row.trials for row in rows)),
        "Trusted": lambda rows: fmt.count(sum(row.trusted_trials for row in rows)),
        "Latest campaign (UTC)": lambda rows: fmt.when(rows[0].last_at),
    }
    by_name = sorted(histories.values(), key=lambda rows: fmt.name_of_case(rows[0]))
    blocks: list[Block] = [
        *fmt.sample_notice(case.source for case in cases),
        attention_table(list(cause_items(source, changes, signs)), "What changed, by cause", "causes"),
        replace(_changes_table(one_per_event(changes), with_case=True), title="Every change", folded=True),
        Table("cases", "Cases", by_name, columns, most_shown=300),
    ]
    return Page("History", blocks, "Choose a case to see it night by night.")


def _changes_table(changes: Sequence[ChangeRow], with_case: bool) -> Table:
    columns: Columns = {
        "From (UTC)": lambda row: fmt.when(row.first_at),
        "Case": lambda row: fmt.case_cell(row, None if row.scope == "fleet" else row.host),
        "Where": _scope_cell,
        "Metric": lambda row: fmt.metric_label(row.metric, row.unit),
        "Change (%)": _step_cell,
        "Before": lambda row: fmt.number(row.before),
        "After": lambda row: fmt.number(row.after),
        "What else changed": lambda row: Cell(
            fmt.with_short_hashes(row.environment_changes or "nothing that was recorded"),
            row.environment_changes,
        ),
        "Id": _id_cell,
    }
    if not with_case:
        del columns["Case"]
    caption = "What else changed is a lead, not proof. An id opens Why, and `benchfleet accept` takes it."
    return Table("changes", "Changes", changes, columns, caption, most_shown=25)


def _scope_cell(change: ChangeRow) -> Cell:
    hosts = f"{change.peers_moved + 1} of {change.peers + 1} hosts; {change.host} shown"
    return Cell("the fleet", detail=hosts) if change.scope == "fleet" else Cell(change.host or "")


def _step_cell(change: ChangeRow) -> Cell:
    if change.change_pct is None:
        return Cell(step_in_words(change), detail="a difference", tone=fmt.tone_of(change))
    return fmt.percent(change.change_pct, change.metric, fmt.tone_of(change))


def _id_cell(change: ChangeRow) -> Cell:
    why = Link.to("why", change=change.change_id)
    return Cell(change.change_id, link=why, detail=fmt.state_in_words(change))


def _charts(
    nights: pd.DataFrame,
    trials: pd.DataFrame,
    changes: Sequence[ChangeRow],
    notes: Sequence[Annotation],
    metrics: Sequence[str],
    reasons: Reasons,
) -> Iterator[Block]:
    if undated := int((trials["started_at"].isna() & (trials["verdict"] != "rejected")).sum()):
        yield Notice(
            f"{fmt.counted(undated, 'trial')} without a date can't be charted, but the tables have them."
        )
    moved = [change.host for change in changes if change.host and change.scope == "host"]
    shown = set(nights["host"])
    hosts = [host for host in dict.fromkeys([*moved, *sorted(shown)]) if host in shown]
    caption = "Each night's mean and its 95% interval, which may run off the chart. Dotted lines are changes."
    if trials["nodes"].nunique() > 1:
        caption += " A pool's means move with the nodes that ran; its changes allow for that."
    if len(hosts) > _MOST_COLOURED_HOSTS:
        more = fmt.counted(len(hosts) - _MOST_COLOURED_HOSTS, "more host")
        caption += f" In grey are the means of {more}: filter by host to see one."
    nights, dated = nights.dropna(subset="started_at"), trials.dropna(subset="started_at")
    dated = dated[dated["verdict"] != "rejected"]
    for metric in metrics:
        definition = metric_named(metric)
        if trials[definition.column].isna().all():
            latest = trials.iloc[-1]
            if why_not_judged(metric, latest["stopped_when_measured"]):
                yield Notice(f"{fmt.metric_name(metric)} is not judged. {fmt.CUT_SHORT}")
            else:
                why = reasons.get((latest["reasons_id"], metric), "")
                yield Notice(f"{fmt.metric_name(metric)} was not measured. {why}")
            continue
        # A metric in another unit is another quantity, and gets a chart of its own.
        night_units, trial_units = (_units(rows, fact_column(definition, "unit")) for rows in (nights, dated))
        for unit in trial_units[dated[definition.column].notna()].unique():
            unit_nights, unit_trials = nights[night_units == unit], dated[trial_units == unit]
            label = fmt.metric_label(metric, unit)
            figure = _history_figure(unit_nights, unit_trials, hosts, changes, notes, metric, label)
            yield Chart(label, figure, caption, least_width_px=600)
            caption = ""


def _units(rows: pd.DataFrame, column: str) -> "pd.Series[str]":
    return rows.reindex(columns=[column])[column].astype("str").fillna("")


def _history_figure(
    nights: pd.DataFrame,
    trials: pd.DataFrame,
    hosts: Sequence[str],
    changes: Sequence[ChangeRow],
    notes: Sequence[Annotation],
    metric: str,
    label: str,
) -> dict[str, Any]:
    """Returns one metric's nightly means, a line for each host. The first hosts get colours and intervals."""
    column, times, rows_of = (
        metric_named(metric).column,
        _times(nights["middle_at"]),
        nights.groupby("host").indices,
    )
    means, margins = nights[column].to_numpy(), nights[f"{column} margin"].to_numpy()
    traces = []
    for rank, host in reversed(list(enumerate(hosts))):
        rows = rows_of.get(host, [])
        trace: Trace = {"x": times[rows].tolist(), "y": chart_numbers(means[rows]), "name": label_text(host)}
        trace |= {"mode": "lines", "line": {"color": GREY, "width": 1}, "legendrank": rank}
        if rank < _MOST_COLOURED_HOSTS:
            bars = {"array": chart_numbers(margins[rows]), "thickness": 1, "width": 0}
            trace |= {"mode": "lines+markers", "error_y": bars | {"color": f"{colour(rank)}70"}}
            trace |= {
                "line": {"color": colour(rank), "width": 1.5},
                "marker": {"size": 5 if len(rows) > 30 else 8},
            }
        else:
            trace |= {"opacity": 0.3, "showlegend": False}
        traces.append(trace)
    traces += _single_trials(
        trials[trials["host"].isin(hosts[:_MOST_COLOURED_HOSTS])].dropna(subset=column), column
    )
    changes = [change for change in changes if change.metric == metric][:_MOST_MARKS]
    first, last = (
        trials["started_at"].min() - timedelta(days=2),
        trials["started_at"].max() + timedelta(days=2),
    )
    notes = [note for note in notes if first <= note.at <= last][-_MOST_MARKS:]
    return figure(
        traces,
        340,
        xaxis=axis("Start (UTC)", type="date"),
        yaxis=axis(label, range=_range(traces, metric, headroom=0.1 + 0.11 * min(len(changes), 4))),
        showlegend=True,
        shapes=[
            *(_vertical_line(change.first_at, fmt.tone_of(change), "dot") for change in changes),
            *(_vertical_line(note.at, "plain", "dash") for note in notes),
        ],
        annotations=[*starmap(_change_label, enumerate(changes)), *starmap(_note_label, enumerate(notes))],
    )


def _range(traces: Sequence[Trace], metric: str, headroom: float) -> list[float] | None:
    """Returns the vertical range of the means and trials. A wide interval would flatten every change."""
    if not (values := [value for trace in traces for value in trace["y"] if value is not None]):
        return None
    low, high = min(values), max(values)
    # A tenth of a percent must not fill the chart and look like a change.
    span = max(high - low, 0.1 * abs(high) / metric_named(metric).magnification) or 1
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
                "y": chart_numbers(rows[column]),
                "text": list(map(label_text, rows["host"])),
                "customdata": [Link.to("trial", id=trial_id).url for trial_id in rows["trial_id"]],
                "marker": {"symbol": symbol, "color": marker_colour, "size": size},
            }


def _times(moments: "pd.Series[Any]") -> Any:
    return np.datetime_as_string(moments.dt.tz_localize(None).to_numpy(), unit="s")


def _vertical_line(moment: datetime, tone: Tone, dash: str) -> dict[str, Any]:
    at, line = f"{moment:%Y-%m-%dT%H:%M:%S}", {"color": TONE_COLOURS[tone], "dash": dash, "width": 1.5}
    return full_height("line", at, at, line=line)


def _note_label(position: int, note: Annotation) -> dict[str, Any]:
    return _label(note.at, 0.08 * (position % 2), shortened(note.text, 30), "plain")


def _change_label(position: int, change: ChangeRow) -> dict[str, Any]:
    where = "the fleet" if change.scope == "fleet" else change.host
    leads = f" ({shortened(change.environment_changes, 44)})" if change.environment_changes else ""
    words = f"{step_in_words(change)}{f' on {where}' if where else ''}{leads}"
    return _label(change.first_at, 1 - 0.08 * (position % 4), words, fmt.tone_of(change)) | {"yanchor": "top"}


def _label(moment: datetime, height_share: float, words: str, tone: Tone) -> dict[str, Any]:
    place = {"x": f"{moment:%Y-%m-%dT%H:%M:%S}", "xanchor": "right", "y": height_share, "yref": "paper"}
    return place | {
        "showarrow": False,
        "text": label_text(words),
        "font": {"color": TONE_COLOURS[tone], "size": 12},
    }
