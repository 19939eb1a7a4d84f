"""The charts of a trial's page that run over its steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from benchfleet.results.raw_files import RawFiles
from benchfleet.results.step_series import StepSeries, read_steps
from benchfleet.trial.probe.inside.steps import PAUSES
from benchfleet.web.charts.steps import loss_figure, steady_figure
from benchfleet.web.content import Block, Chart, Notice
from benchfleet.web.wording import byte_unit, digits

_MEMORIES = {"memory_bytes": "Host memory", "gpu_allocated_bytes": "Allocated GPU memory"}


def step_charts(raw: RawFiles, whose: str) -> Iterator[Block]:
    found = read_steps(raw)
    for problem in found.problems:
        yield Notice(f"Steps{whose} may be missing from the charts: {problem}.", "warning")
    charts = list(_series_charts(found.series, whose))
    if len(charts) % 2:  # Otherwise the last would share its row with a table.
        charts[0] = replace(charts[0], half_width=False)
    yield from charts


def _series_charts(series: Mapping[str, StepSeries], whose: str) -> Iterator[Chart]:
    if times := series.get("time_s"):
        unit, scale = ("ms", 1000) if np.median(times.values) < 1 else ("s", 1)
        times = replace(times, values=times.values * scale)
        figure = steady_figure(times, f"Step time ({unit})")
        yield _chart(f"Step time{whose}", figure, _left_out(times, unit), times.remark)
    if losses := series.get("loss"):
        bad = [step for step, loss in zip(losses.steps, losses.values, strict=True) if not np.isfinite(loss)]
        warning = f"It was first not finite by step {bad[0]:,}." if bad else ""
        yield _chart(f"Loss{whose}", loss_figure(losses), warning, losses.remark)
    for quantity, name in _MEMORIES.items():
        if memory := series.get(quantity):
            unit, size_bytes = byte_unit(memory.values.max())
            # Memory that is held during a pause is as real as any.
            apart = [None if why in PAUSES else why for why in memory.left_out]
            memory = replace(memory, values=memory.values / size_bytes, left_out=apart)
            figure = steady_figure(memory, f"{name} ({unit})")
            yield _chart(f"{name}{whose}", figure, "Of the first rank's process.", memory.remark)


def _chart(title: str, figure: dict[str, Any], *sentences: str) -> Chart:
    symbols = (symbol for trace in figure["data"] for symbol in trace["marker"].get("symbol", ()))
    edge = "A triangle lies beyond the axis." if {"triangle-up", "triangle-down"} & set(symbols) else ""
    return Chart(title, figure, " ".join(filter(None, (*sentences, edge))), half_width=True)


def _left_out(times: StepSeries, unit: str) -> str:
    """Names each kind with its longest step, whose marker may be at the chart's edge."""
    longest: dict[str, float] = {}
    for name, value in zip(times.left_out, times.values, strict=True):
        if name:
            longest[name] = max(value, longest.get(name, 0))
    kinds = ", ".join(f"{name} (up to {digits(value)} {unit})" for name, value in longest.items())
    return f"Rates leave out: {kinds}." if kinds else ""
