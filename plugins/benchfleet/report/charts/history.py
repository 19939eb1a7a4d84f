"""One metric of one case, night by night."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.report.charts.figure import (
    GREY,
    MOST_COLOURS,
    TONE_COLOURS,
    Trace,
    axis,
    colour,
    figure,
    numbers,
    plain,
    short,
)
from benchfleet.report.content import Link
from benchfleet.report.reading.answers import tone_of

_MOST_POINTS = 500
_MOST_MARKED_CHANGES = 8


def history_figure(
    nights: pd.DataFrame,
    trials: pd.DataFrame,
    hosts: Sequence[str],
    changes: Sequence[Any],
    metric: str,
    label: str,
) -> dict[str, Any]:
    """The first `hosts` get a colour and intervals. `changes` are those of this metric, one per event."""
    times, means, margins = _times(nights), nights[metric].to_numpy(), nights[f"{metric}_margin"].to_numpy()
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
        if number < MOST_COLOURS:
            interval = {"array": numbers(margins[rows]), "thickness": 1, "width": 2}
            line = {"color": colour(number), "width": 1.5}
            traces.append(trace | {"mode": "lines+markers", "line": line, "error_y": interval})
        else:
            line = {"color": GREY, "width": 1}
            traces.append(trace | {"mode": "lines", "line": line, "opacity": 0.3, "showlegend": False})
    marked = [change for change in changes if change.metric == metric][:_MOST_MARKED_CHANGES]
    return figure(
        [*traces, *_single_trials(trials.dropna(subset=metric), metric)],
        340,
        xaxis=axis("Start (UTC)", type="date"),
        yaxis=axis(label),
        showlegend=True,
        shapes=list(map(_change_line, marked)),
        annotations=[_change_label(change, number) for number, change in enumerate(marked)],
    )


def _single_trials(trials: pd.DataFrame, metric: str) -> Iterator[Trace]:
    trusted = trials["verdict"] == "trusted"
    kinds = {
        "suspect trial": (trials["verdict"] == "suspect", "circle-open", TONE_COLOURS["warning"], 7),
        "trial of an unstable night": (trusted & trials["unstable"], "x", TONE_COLOURS["warning"], 7),
        "trusted trial": (trusted & ~trials["unstable"] & (len(trials) <= _MOST_POINTS), "circle", GREY, 4),
    }
    for name, (chosen, symbol, marker_colour, size) in kinds.items():
        if chosen.any():
            rows = trials[chosen].tail(_MOST_POINTS)
            yield {
                "name": name if len(rows) == chosen.sum() else f"{name} (newest {len(rows)})",
                "mode": "markers",
                "x": _times(rows).tolist(),
                "y": numbers(rows[metric]),
                "text": list(map(plain, rows["host"])),
                "customdata": [Link.to("trial", id=trial_id).url for trial_id in rows["trial_id"]],
                "marker": {"symbol": symbol, "color": marker_colour, "size": size},
            }


def _times(rows: pd.DataFrame) -> Any:
    return np.datetime_as_string(rows["started_at"].dt.tz_localize(None).to_numpy(), unit="s")


def _change_line(change: Any) -> dict[str, Any]:
    at = f"{change.first_at:%Y-%m-%dT%H:%M:%S}"
    line = {"color": TONE_COLOURS[tone_of(change)], "dash": "dot", "width": 1.5}
    return {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def _change_label(change: Any, number: int) -> dict[str, Any]:
    where = "the fleet" if change.scope == "fleet" else change.host
    lines = [f"{change.change_pct:+.1f}%" + (f" on {where}" if where else "")]
    lines += [short(change.environment_changes, 44)] if change.environment_changes else []
    return {
        "x": f"{change.first_at:%Y-%m-%dT%H:%M:%S}",
        "xanchor": "right",
        "y": 1 - 0.15 * (number % 4),
        "yref": "paper",
        "yanchor": "top",
        "align": "right",
        "showarrow": False,
        "text": plain(*lines),
        "font": {"color": TONE_COLOURS[tone_of(change)], "size": 12},
    }
