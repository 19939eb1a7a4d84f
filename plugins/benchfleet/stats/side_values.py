"""One metric's values on the two sides of a comparison, in one unit, or why there are none to compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.schema.corrections import corrections_moving, describe_corrections
from benchfleet.schema.metrics import PER_STEP_METRICS, WHOLE_RUN_METRICS, Metric
from benchfleet.stats.declared import as_declared, stated_values
from benchfleet.stats.pairs import Pair
from benchfleet.stats.runs import Floats, Ints
from benchfleet.stats.throughput_units import RATE_COLUMNS, NoCommonUnit, in_one_unit, why_samples_differ
from benchfleet.stats.trials import plain_value

_OF_LEARNING = ("loss", "accuracy")
"""These depend on how long a job has trained."""


@dataclass(frozen=True)
class SideValues:
    values: Floats
    """For every trial, though only those of the two sides are in `unit`."""
    definition: Metric
    unit: str | None
    """As the trials state it, or as their values were converted."""
    remark: str | None = None
    refusal: str | None = None


def side_values(columns: dict[str, Any], pair: Pair, metric: Metric, measured: Ints) -> SideValues:
    """`measured` are the rows of both sides' usable trials that have a value."""
    units = stated_values(columns, metric, "unit", measured)
    found = SideValues(
        columns[metric.column], as_declared(columns, metric, measured), units[0] if len(units) == 1 else None
    )
    if len(units) <= 1:
        throughput_units = map(plain_value, columns["throughput_unit"][measured])
        refusal = why_cut_short(columns, pair, metric) or why_samples_differ(metric.name, throughput_units)
        return replace(found, refusal=refusal)
    if metric.name != "throughput":
        listed = " against ".join(sorted(map(str, units)))
        return replace(found, refusal=f"the unit of {metric.name}: {listed}")
    try:
        converted = in_one_unit(rates_in(columns, measured))
    except NoCommonUnit as error:
        return replace(found, refusal=str(error))
    values = found.values.copy()
    values[measured] = converted.values
    return SideValues(
        values, replace(found.definition, unit=converted.unit), converted.unit, converted.remark
    )


def of_latest_method(
    columns: dict[str, Any], metric: Metric, sides: Sequence[Ints]
) -> tuple[list[Ints], str | None]:
    """Returns each side's rows without those that an earlier benchfleet measured otherwise, and what differs.

    Jobs, and a job with and without the probe, have corrections of their own, so each is looked at by itself.
    """
    rows = np.sort(np.concatenate(sides))
    if len(pd.unique(columns["corrections"][rows])) < 2:
        return list(sides), None
    is_probed = columns["has_probe"]
    jobs = [(plain_value(columns["suite"][row]), columns["job"][row], is_probed[row]) for row in rows]
    methods = [
        corrections_moving(metric, plain_value(corrections)) for corrections in columns["corrections"][rows]
    ]
    latest = dict(zip(jobs, methods, strict=True))  # The rows are in time order.
    differences = [method ^ latest[job] for job, method in zip(jobs, methods, strict=True)]
    earlier, names = rows[np.array(list(map(bool, differences)))], frozenset().union(*differences)
    return [side[~np.isin(side, earlier)] for side in sides], describe_corrections(names) if names else None


def rates_in(columns: Any, rows: Ints) -> list[dict[str, Any]]:
    """Returns what `in_one_unit` needs of these rows. `columns` is a frame, or its columns by name."""
    by_column = (map(plain_value, np.asarray(columns[name])[rows]) for name in RATE_COLUMNS)
    return [dict(zip(RATE_COLUMNS, values, strict=True)) for values in zip(*by_column, strict=True)]


def why_cut_short(columns: dict[str, Any], pair: Pair, metric: Metric) -> str | None:
    """Returns why this metric can't be compared, if that is because the probe stopped a side's trials."""
    if metric.name not in WHOLE_RUN_METRICS and metric.name not in _OF_LEARNING:
        return None
    sides = [
        (name or "none", columns["stopped_when_measured"][rows[columns["usable"][rows]]])
        for name, rows in ((pair.value, pair.rows), (pair.baseline, pair.baseline_rows))
    ]
    stopped = [name for name, flags in sides if len(flags) and flags.all()]
    if stopped and metric.name in WHOLE_RUN_METRICS:
        instead = PER_STEP_METRICS.get(metric.name, "a figure per step")
        return f"{stopped[0]} was stopped when measured, so it has no totals; compare {instead}"
    if stopped and not all(flags.all() for _, flags in sides):
        return f"only {stopped[0]} was stopped when measured; train both sides for the same number of steps"
    return None
