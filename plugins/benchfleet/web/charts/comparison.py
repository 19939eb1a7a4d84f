"""Ratios with their intervals, and speed against energy or cost."""

import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd

from benchfleet.stats.comparison import Comparison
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
from benchfleet.web.wording import metric_label, metric_name, name_of_case, with_short_hashes

OUTCOME_TONES: dict[str, Tone] = {"worse": "bad", "better": "good", "unstable": "warning"}
MOST_PAIRS = 30
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "star", "pentagon")


def pair_names(rows: Sequence[Comparison]) -> list[tuple[str, str]]:
    """Each row's sides and case. Rows that would share a name get the fields that tell them apart."""
    names = [
        (f"{row.value} against {row.baseline}", name_of_case(row) + (f" on {row.host}" if row.host else ""))
        for row in rows
    ]
    values: dict[tuple[tuple[str, str], str], set[str]] = {}
    for name, row in zip(names, rows, strict=True):
        for field, value in row.like:
            values.setdefault((name, field), set()).add(value)

    def told_apart(name: tuple[str, str], row: Comparison) -> str:
        own = [f"{field} {value or 'unknown'}" for field, value in row.like if len(values[name, field]) > 1]
        return with_short_hashes(", ".join([name[1], *own]))

    return [(name[0], told_apart(name, row)) for name, row in zip(names, rows, strict=True)]


def ratios_figure(named: Sequence[tuple[tuple[str, str], Comparison]]) -> dict[str, Any]:
    """A line for each pair of sides, and a panel for each metric. All rows have a ratio."""
    pairs = list(dict.fromkeys(name for name, _ in named))[:MOST_PAIRS]
    metrics = list(dict.fromkeys(row.metric for _, row in named))
    traces: list[Trace] = []
    axes, shapes = {}, []
    for number, metric in enumerate(metrics, 1):
        domain = [(number - 1) / len(metrics) + 0.015, number / len(metrics) - 0.015]
        axes[f"xaxis{number}"] = axis(metric_name(metric), "(× baseline)", domain=domain, nticks=4)
        one = {"x0": 1, "x1": 1, "xref": f"x{number}", "y0": 0, "y1": 1, "yref": "paper"}
        shapes.append({"type": "line", "line": {"color": GREY, "width": 1}, **one})
        traces += [
            _ratio(row, pairs.index(name)) | {"xaxis": f"x{number}"}
            for name, row in named
            if row.metric == metric and name in pairs
        ]
    labels = [plain(short(sides, 70), short(case, 70)) for sides, case in pairs]
    ticks = {"tickvals": list(range(len(pairs))), "ticktext": labels, "range": [len(pairs) - 0.5, -0.5]}
    return figure(traces, 105 + 40 * len(pairs), yaxis=ticks, shapes=shapes, showlegend=False, **axes)


def _ratio(row: Comparison, line: int) -> dict[str, Any]:
    assert row.ratio and row.ratio_low and row.ratio_high
    shade = TONE_COLOURS[OUTCOME_TONES.get(row.outcome, "plain")]
    return {
        "x": [row.ratio],
        "y": [line],
        "mode": "markers",
        "marker": {"color": shade, "size": 9},
        "error_x": {
            "array": [row.ratio_high - row.ratio],
            "arrayminus": [row.ratio - row.ratio_low],
            "color": shade,
        },
        "hoverinfo": "text",
        "text": [f"× {row.ratio:.3f} ({row.ratio_low:.3f} to {row.ratio_high:.3f}): {row.outcome}"],
    }


def speed_figure(trials: pd.DataFrame, speed: str, price: str) -> dict[str, Any]:
    """A point for each trial, so nothing is averaged. `side` gives its colour, and its job its shape."""
    jobs, sides = sorted(set(trials["job"])), sorted(trials["side"].cat.categories)
    cases = trials.drop_duplicates("case_id").itertuples()
    hovers = {row.case_id: plain(*textwrap.wrap(name_of_case(row), 60)) for row in cases}
    symbols = {job: _SYMBOLS[number % len(_SYMBOLS)] for number, job in enumerate(jobs)}
    speeds, prices, case_ids, trial_ids, job_names = (
        trials[name].to_numpy() for name in (speed, price, "case_id", "trial_id", "job")
    )
    traces = [
        {
            "name": plain(short(str(side), 40)),
            "mode": "markers",
            "x": numbers(speeds[rows]),
            "y": numbers(prices[rows]),
            "text": [hovers[case_id] for case_id in case_ids[rows]],
            "customdata": [Link.to("trial", id=trial_id).url for trial_id in trial_ids[rows]],
            "marker": {
                "color": colour(sides.index(side)),
                "size": 10 if len(trials) < 300 else 5,
                "opacity": 0.75,
                "symbol": [symbols[job] for job in job_names[rows]],
            },
        }
        for side, rows in trials.groupby("side", observed=True).indices.items()
    ]
    names = [
        {"name": plain(short(job, 40)), "mode": "markers", "x": [None], "y": [None]}
        | {"marker": {"color": GREY, "symbol": symbol, "size": 9}}
        for job, symbol in symbols.items()
    ]
    return figure(
        [*traces, *(names if 1 < len(jobs) <= len(_SYMBOLS) else [])],
        380,
        xaxis=_axis(trials, speed),
        yaxis=_axis(trials, price),
        showlegend=len(sides) <= 12,
    )


def _axis(trials: pd.DataFrame, metric: str) -> dict[str, Any]:
    label = metric_label(metric, trials["throughput_unit"].iloc[0])
    if trials[metric].max() > 30 * trials[metric].min() > 0:
        return axis(f"{label}, log scale", type="log", dtick=1)
    return axis(label, rangemode="tozero")
