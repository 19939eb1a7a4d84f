"""Step time, loss and memory over a trial's steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchfleet.results.step_series import StepSeries
from benchfleet.stats.runs import Floats
from benchfleet.web.charts.figure import GREY, TONE_COLOURS, Trace, axis, colour, figure, numbers, plain
from benchfleet.web.wording import digits

_HEIGHT_PX = 300
# Warm-up and evaluation have the colours of those phases in the timeline.
_LEFT_OUT_COLOURS = {
    "warm-up": "#e0b341",
    "evaluation": "#8e6bd9",
    "checkpoint": colour(2),
    "epoch start": colour(7),
    "compiling": colour(3),
}
# A steady step sets the scale unless it is this many times what nine in ten stay under.
_OUTLIER_FACTOR = 2
# The axis spans at least this share of the level, so that a steady line doesn't look like a wild one.
_LEAST_SPAN_SHARE = 0.05
_LOG_SCALE_FACTOR = 30


def steady_figure(series: StepSeries, label: str) -> dict[str, Any]:
    """Scaled to the steady steps. The others are markers, which stay at the edge if they lie beyond it."""
    steps, values, names = np.array(series.steps), series.values, np.array(series.left_out, dtype=object)
    is_steady = np.array([name is None for name in series.left_out])
    low, high = _steady_range(values[is_steady] if is_steady.any() else values)
    edge = 0.04 * (high - low)

    def markers(name: str, rows: Any, shade: str) -> Trace:
        own = values[rows]
        return {
            "name": plain(name),
            "mode": "markers",
            "x": steps[rows].tolist(),
            "y": numbers(np.where(own > high, high - edge, np.where(own < low, low + edge, own))),
            "text": [
                plain(f"Step {n:,}: {digits(value)}") for n, value in zip(steps[rows], own, strict=True)
            ],
            "hoverinfo": "text+name",
            "cliponaxis": False,
            "marker": {
                "color": shade,
                "size": 9,
                "symbol": np.select(
                    [own > high, own < low], ["triangle-up", "triangle-down"], "circle"
                ).tolist(),
            },
        }

    traces = [_line_trace("steady", steps[is_steady], values[is_steady])] if is_steady.any() else []
    if (is_beyond := is_steady & (values > high)).any():
        traces.append(markers("steady", is_beyond, colour(0)) | {"showlegend": False})
    for name in dict.fromkeys(filter(None, series.left_out)):
        traces.append(markers(name, names == name, _LEFT_OUT_COLOURS.get(name, GREY)))
    return _over_steps(traces, axis(label, range=[low, high]))


def loss_figure(series: StepSeries) -> dict[str, Any]:
    """A loss that is not finite is a gap in the line, with a cross above it."""
    steps, losses = np.array(series.steps), series.values
    is_finite = np.isfinite(losses)
    traces, finite = [_line_trace("loss", steps, losses)], losses[is_finite]
    if not is_finite.all():
        traces.append(
            {
                "name": "not finite",
                "mode": "markers",
                "x": steps[~is_finite].tolist(),
                "y": numbers(np.full((~is_finite).sum(), finite.max() if len(finite) else 0)),
                "text": [
                    f"Step {n:,}: {loss}"
                    for n, loss in zip(steps[~is_finite], losses[~is_finite], strict=True)
                ],
                "hoverinfo": "text",
                "marker": {"color": TONE_COLOURS["bad"], "size": 8, "symbol": "x"},
            }
        )
    if len(finite) and finite.max() > _LOG_SCALE_FACTOR * finite.min() > 0:
        return _over_steps(traces, axis("Loss, log scale", type="log", tickformat="~g", nticks=6))
    return _over_steps(traces, axis("Loss", showticklabels=bool(len(finite))))


def _steady_range(values: Floats) -> tuple[float, float]:
    usual = values[values <= _OUTLIER_FACTOR * np.quantile(values, 0.9, method="lower")]
    low, high = float(usual.min()), float(usual.max())
    margin = max(0.15 * (high - low), _LEAST_SPAN_SHARE / 2 * high) or 1
    return max(low - margin, 0), high + margin


def _line_trace(name: str, steps: Any, values: Floats) -> Trace:
    return {
        "name": name,
        "showlegend": False,
        "x": steps.tolist(),
        "y": numbers(values),
        "mode": "lines+markers" if len(steps) < 40 else "lines",
        "marker": {"size": 4},
        "line": {"color": colour(0), "width": 1.5},
    }


def _over_steps(traces: Sequence[Trace], yaxis: dict[str, Any]) -> dict[str, Any]:
    last_step = max(max(trace["x"]) for trace in traces)
    # All of a trial's charts start at step 0, and a short run's axis must not count in halves.
    xaxis = axis(
        "Step", range=[-0.02 * last_step, 1.02 * last_step + 0.2], **({"dtick": 1} if last_step < 8 else {})
    )
    return figure(traces, _HEIGHT_PX, xaxis=xaxis, yaxis=yaxis, showlegend=True)
