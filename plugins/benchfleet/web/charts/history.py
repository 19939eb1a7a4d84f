"""One metric of one case, night by night."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.results.messages import step_in_words
from benchfleet.schema.metrics import metric_named
from benchfleet.schema.remarks import Annotation
from benchfleet.web.charts.figure import (
    GREY,
    TONE_COLOURS,
    Trace,
    axis,
    colour,
    figure,
    numbers,
    plain,
    short,
)
from benchfleet.web.content import Link, Tone
from benchfleet.web.reading.answers import tone_of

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
