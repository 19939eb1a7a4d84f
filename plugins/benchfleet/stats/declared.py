"""What trials say of a metric beside its values: its unit, its direction, and whether it is watched.

Each is a column of the frame of trials, which is there only where some suite declared the metric.
"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric

Fact = Literal["unit", "better", "watched"]


def fact_column(metric: Metric, fact: Fact) -> str:
    if (metric.name, fact) == ("throughput", "unit"):
        return "throughput_unit"
    return f"{metric.column}:{fact}"  # No metric's name has a colon.


def is_fact(column: str) -> bool:
    return ":" in column


def stated_values(trials: Any, metric: Metric, fact: Fact, rows: Any) -> list[Any]:
    """The distinct values in these rows, with None for NULL. `trials` is a frame, or its columns by name."""
    if (column := fact_column(metric, fact)) not in trials:
        return []
    values = trials[column]
    values = values.iloc[rows] if isinstance(values, pd.Series) else values[rows]
    return list({None if pd.isna(value) else value for value in pd.unique(values)})


def as_declared(trials: Any, metric: Metric, rows: Any) -> Metric:
    """With the unit and the direction that these trials agree on."""
    units, ways = (
        stated_values(trials, metric, "unit", rows),
        list(filter(None, stated_values(trials, metric, "better", rows))),
    )
    return replace(
        metric,
        unit=(units[0] if len(units) == 1 else None) if units else metric.unit,
        better=metric.better or (ways[0] if len(ways) == 1 else None),
    )


def scaled(metric: Metric, values: Any) -> Metric:
    """For a history of these values. If any is 0 or less, or is negligible, it has no ratios."""
    if not metric.can_be_zero or metric.is_share or values.min() > metric.negligible:
        return metric
    sizes = np.abs(values[values != 0])
    return replace(metric, scale=max(float(np.median(sizes)) if len(sizes) else 1.0, metric.negligible))
