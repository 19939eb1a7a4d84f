"""A case's history, with intervals, changes and what changed at each."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from benchfleet.results.remarks import read_annotations
from benchfleet.schema.metrics import SHARES, metric_named
from benchfleet.schema.remarks import Annotation
from benchfleet.stats.declared import fact_column
from benchfleet.stats.trials import as_text, with_nights
from benchfleet.suite.names import settings_in_words
from benchfleet.web.charts.history import MOST_COLOURED_HOSTS, history_figure
from benchfleet.web.content import Block, Chart, Choice, Notice, Page, Table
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
from benchfleet.web.query import Query
from benchfleet.web.reading.answers import one_per_event, read_changes
from benchfleet.web.reading.cases import histories_of
from benchfleet.web.reading.levels import TRIAL_COLUMNS, levels
from benchfleet.web.reading.night import SHOWN_METRICS
from benchfleet.web.reading.source import Reasons, Source, cut_notice, narrowed
from benchfleet.web.wording import counted, metric_label, metric_name, name_of_case, sample_notice, when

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
