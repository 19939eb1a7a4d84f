"""The charts of a trial's page: its readings over time, and its step time, loss and memory over steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from benchfleet.results.raw_files import RawFiles
from benchfleet.results.timelines import Lines, StepSeries, read_lines, read_steps
from benchfleet.schema.measurement import Result
from benchfleet.stats.groups import Floats
from benchfleet.trial.probe.inside.steps import PAUSES
from benchfleet.web import formatting as fmt
from benchfleet.web.content import (
    GREY,
    TONE_COLOURS,
    Block,
    Chart,
    Notice,
    Trace,
    axis,
    chart_numbers,
    colour,
    figure,
    full_height,
    label_text,
)
from benchfleet.web.source import Source

_PHASE_COLOURS = {"warmup": "#e0b341", "train": "#30a46c", "inference": "#30a46c", "evaluation": "#8e6bd9"}
_PANEL_PX, _GAP_PX, _PHASES_PX = 115, 26, 20
_MOST_SHADED_PHASES = 60
# Each panel's label, and the metric whose reason explains its absence.
_PANELS = {
    "power_w": ("Power (W)", "gpu_energy_integrated_j"),
    "temp_c": ("Temperature (°C)", "gpu_temp_max_c"),
    "util_pct": ("Utilisation (%)", "gpu_util_mean_pct"),
    "throughput": ("Throughput", "throughput"),
}
_MEMORIES = {"memory_bytes": "Host memory", "gpu_allocated_bytes": "Allocated GPU memory"}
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


def timeline_chart(
    source: Source,
    raw: RawFiles,
    trial: Result,
    phases: Sequence[Any],
    reasons: Mapping[str, str],
    whose: str,
) -> Iterator[Block]:
    """Yields the chart of one node's readings and phases, or a notice of why there is none."""
    damaged: list[str] = []
    lines = read_lines(source.results.warehouse, raw, damaged=damaged)
    for name in damaged:
        yield Notice(f"A raw file can't be read, so the timeline lacks its lines: {name}", "warning")
    if not lines:
        missing = "readings" if raw.names() else "raw files"
        yield Notice(f"There is no timeline{whose}: the store has no {missing} of it.")
        return
    labels = {name: label for name, (label, _) in _PANELS.items() if any(of == name for of, _ in lines)}
    remarks = [
        f"{label}: not measured over time. {reasons.get(metric, '')}"
        for name, (label, metric) in _PANELS.items()
        if name not in labels and not damaged
    ]
    if "throughput" in labels:
        labels["throughput"] = fmt.metric_label("throughput", trial.throughput_unit)
    if any(line.is_thinned for line in lines.values()):
        remarks.append("Thinned to the highest and lowest reading of each stretch; the raw files have all.")
    yield Chart(f"Timeline{whose}", _timeline_figure(lines, labels, phases), " ".join(remarks))


def _timeline_figure(lines: Lines, labels: Mapping[str, str], phases: Sequence[Any]) -> dict[str, Any]:
    """Returns a figure with a panel for each quantity in `labels`, from the top, on one time axis."""
    plot_px = len(labels) * (_PANEL_PX + _GAP_PX) + _PHASES_PX
    gpus = list(dict.fromkeys(owner for _, owner in lines if owner.startswith("GPU")))
    colours = {"Job": colour(3)} | {owner: colour(number) for number, owner in enumerate(gpus)}
    axes: dict[str, Any] = {"yaxis": {"domain": [1 - _PHASES_PX / plot_px, 1], "visible": False}}
    traces, named = [], {"Job"}
    for number, (quantity, label) in enumerate(labels.items(), 2):
        bottom_px = (len(labels) + 1 - number) * (_PANEL_PX + _GAP_PX)
        axes[f"yaxis{number}"] = axis(
            *label.replace(" (", "\n(", 1).split("\n", 1),
            domain=[bottom_px / plot_px, (bottom_px + _PANEL_PX) / plot_px],
            rangemode="normal" if quantity == "temp_c" else "tozero",
            fixedrange=True,
            zeroline=True,
        )
        for owner, line in ((owner, line) for (of, owner), line in lines.items() if of == quantity):
            trace = _line_trace(owner, chart_numbers(line.t_s), line.values, colours.get(owner, GREY))
            legend = {"legendgroup": label_text(owner), "showlegend": owner not in named}
            traces.append(trace | legend | {"yaxis": f"y{number}"})
            named.add(owner)
    spans = _phase_spans(phases)
    return figure(
        [*traces, *_phase_bars(spans)],
        plot_px + 90,
        xaxis=axis("Time since the job's start (s)", anchor=f"y{len(labels) + 1}", showspikes=True),
        shapes=[_phase_shade(*span) for span in spans] if len(spans) <= _MOST_SHADED_PHASES else [],
        showlegend=True,
        **axes,
    )


def _phase_spans(phases: Sequence[Any]) -> list[tuple[str, float, float]]:
    runs = [list(run) for _, run in groupby(phases, lambda phase: phase.phase)]
    return [(run[0].phase, run[0].start_s, run[-1].start_s + run[-1].duration_s) for run in runs]


def _phase_bars(spans: Sequence[tuple[str, float, float]]) -> Iterator[Trace]:
    for name in dict.fromkeys(name for name, _, _ in spans):
        edges_s = [at for of, *ends in spans if of == name for at in (*chart_numbers(ends), None)]
        yield {
            "name": label_text(name),
            "x": edges_s,
            "y": [0] * len(edges_s),
            "mode": "lines",
            "hoverinfo": "x+name",
            "line": {"color": _PHASE_COLOURS.get(name, "#b4bac4"), "width": 14, "simplify": False},
        }


def _phase_shade(name: str, start_s: float, end_s: float) -> dict[str, Any]:
    fill = {"fillcolor": _PHASE_COLOURS.get(name, GREY), "opacity": 0.08, "line": {"width": 0}}
    return full_height("rect", start_s, end_s, layer="below", **fill)


def step_charts(raw: RawFiles, whose: str) -> Iterator[Block]:
    """Yields the charts of step time, loss and memory, for those that were measured."""
    steps = read_steps(raw)
    for problem in steps.problems:
        yield Notice(f"Steps{whose} may be missing from the charts: {problem}.", "warning")
    charts = list(_series_charts(steps.series, whose))
    if len(charts) % 2:  # Otherwise the last would share its row with a table.
        charts[0] = replace(charts[0], half_width=False)
    yield from charts


def _series_charts(series: Mapping[str, StepSeries], whose: str) -> Iterator[Chart]:
    if times := series.get("time_s"):
        unit, scale = ("ms", 1000) if np.median(times.values) < 1 else ("s", 1)
        times = replace(times, values=times.values * scale)
        figure = _steady_figure(times, f"Step time ({unit})")
        yield _chart(f"Step time{whose}", figure, _left_out(times, unit), times.remark)
    if losses := series.get("loss"):
        bad = [step for step, loss in zip(losses.steps, losses.values, strict=True) if not np.isfinite(loss)]
        warning = f"It was first not finite by step {bad[0]:,}." if bad else ""
        yield _chart(f"Loss{whose}", _loss_figure(losses), warning, losses.remark)
    for quantity, name in _MEMORIES.items():
        if memory := series.get(quantity):
            unit, size_bytes = fmt.byte_unit(memory.values.max())
            # Memory that is held during a pause is as real as any.
            apart = [None if why in PAUSES else why for why in memory.left_out]
            memory = replace(memory, values=memory.values / size_bytes, left_out=apart)
            figure = _steady_figure(memory, f"{name} ({unit})")
            yield _chart(f"{name}{whose}", figure, "Of the first rank's process.", memory.remark)


def _chart(title: str, figure: dict[str, Any], *sentences: str) -> Chart:
    symbols = (symbol for trace in figure["data"] for symbol in trace["marker"].get("symbol", ()))
    edge = "A triangle lies beyond the axis." if {"triangle-up", "triangle-down"} & set(symbols) else ""
    return Chart(title, figure, " ".join(filter(None, (*sentences, edge))), half_width=True)


def _left_out(times: StepSeries, unit: str) -> str:
    """Returns a sentence with each kind of step that rates leave out, and the longest of that kind."""
    longest: dict[str, float] = {}
    for name, value in zip(times.left_out, times.values, strict=True):
        if name:
            longest[name] = max(value, longest.get(name, 0))
    kinds = ", ".join(f"{name} (up to {fmt.digits(value)} {unit})" for name, value in longest.items())
    return f"Rates leave out: {kinds}." if kinds else ""


def _steady_figure(series: StepSeries, label: str) -> dict[str, Any]:
    """Returns a figure scaled to the steady steps. Other steps are markers, at the edge if beyond it."""
    steps, values, names = np.array(series.steps), series.values, np.array(series.left_out, dtype=object)
    is_steady = np.array([name is None for name in series.left_out])
    low, high = _steady_range(values[is_steady] if is_steady.any() else values)
    edge = 0.04 * (high - low)

    def markers(name: str, rows: Any, shade: str) -> Trace:
        is_above, is_below = values[rows] > high, values[rows] < low
        heights = np.select([is_above, is_below], [high - edge, low + edge], values[rows])
        symbols = np.select([is_above, is_below], ["triangle-up", "triangle-down"], "circle").tolist()
        marker = {"color": shade, "size": 9, "symbol": symbols}
        return _marker_trace(name, steps[rows], heights, map(fmt.digits, values[rows]), marker)

    steady = _line_trace("steady", steps[is_steady].tolist(), values[is_steady], colour(0))
    traces = [steady] if is_steady.any() else []
    if (is_beyond := is_steady & (values > high)).any():
        traces.append(markers("steady", is_beyond, colour(0)) | {"showlegend": False})
    for name in dict.fromkeys(filter(None, series.left_out)):
        traces.append(markers(name, names == name, _LEFT_OUT_COLOURS.get(name, GREY)))
    return _over_steps(traces, axis(label, range=[low, high]))


def _loss_figure(series: StepSeries) -> dict[str, Any]:
    """Returns the loss's figure. A loss that is not finite is a gap in the line, with a cross above it."""
    steps, losses = np.array(series.steps), series.values
    is_finite = np.isfinite(losses)
    traces, finite = [_line_trace("loss", steps.tolist(), losses, colour(0))], losses[is_finite]
    if not is_finite.all():
        heights = np.full((~is_finite).sum(), finite.max() if len(finite) else 0)
        cross = {"color": TONE_COLOURS["bad"], "size": 8, "symbol": "x"}
        traces.append(_marker_trace("not finite", steps[~is_finite], heights, losses[~is_finite], cross))
    if len(finite) and finite.max() > _LOG_SCALE_FACTOR * finite.min() > 0:
        return _over_steps(traces, axis("Loss, log scale", type="log", tickformat="~g", nticks=6))
    return _over_steps(traces, axis("Loss", showticklabels=bool(len(finite))))


def _steady_range(values: Floats) -> tuple[float, float]:
    usual = values[values <= _OUTLIER_FACTOR * np.quantile(values, 0.9, method="lower")]
    low, high = float(usual.min()), float(usual.max())
    margin = max(0.15 * (high - low), _LEAST_SPAN_SHARE / 2 * high) or 1
    return max(low - margin, 0), high + margin


def _line_trace(name: str, x: list[Any], values: Iterable[float], shade: str) -> Trace:
    return {
        "name": label_text(name),
        "showlegend": False,
        "x": x,
        "y": chart_numbers(values),
        "mode": "lines+markers" if len(x) < 40 else "lines",
        "marker": {"size": 4},
        "line": {"color": shade, "width": 1.5},
    }


def _marker_trace(name: str, steps: Any, heights: Floats, values: Iterable[object], marker: Trace) -> Trace:
    return {
        "name": label_text(name),
        "mode": "markers",
        "x": steps.tolist(),
        "y": chart_numbers(heights),
        "text": [f"Step {step:,}: {value}" for step, value in zip(steps, values, strict=True)],
        "hoverinfo": "text+name",
        "cliponaxis": False,
        "marker": marker,
    }


def _over_steps(traces: Sequence[Trace], yaxis: dict[str, Any]) -> dict[str, Any]:
    last_step = max(max(trace["x"]) for trace in traces)
    # All of a trial's charts start at step 0, and a short run's axis must not count in halves.
    ticks = {"dtick": 1} if last_step < 8 else {}
    xaxis = axis("Step", range=[-0.02 * last_step, 1.02 * last_step + 0.2], **ticks)
    return figure(traces, _HEIGHT_PX, xaxis=xaxis, yaxis=yaxis, showlegend=True)
