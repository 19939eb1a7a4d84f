"""Which trials measured a metric by the same method, and what a history keeps where the method changes."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchfleet.schema.corrections import corrections_moving
from benchfleet.schema.metrics import Metric
from benchfleet.stats.distinct import distinct_rows, group_numbers
from benchfleet.stats.runs import Floats, Groups, Ints
from benchfleet.stats.spikes import LASTING_NIGHTS


class Methods:
    """A metric's method is the set of benchfleet's corrections that a trial has of it."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self._numbers, distinct = distinct_rows(trials, ["corrections"])
        self._corrections = [corrections for [corrections] in distinct]

    def numbered(self, metric: Metric) -> Ints | None:
        """Returns each trial's method as a number, or None if all trials have the same one."""
        methods = [corrections_moving(metric, corrections) for corrections in self._corrections]
        if len(set(methods)) < 2:
            return None
        numbers: Ints = np.array([methods.index(method) for method in methods])[self._numbers]
        return numbers

    def of(self, metric: Metric, row: int) -> frozenset[str]:
        return corrections_moving(metric, self._corrections[self._numbers[row]])


def continued_units(trials: pd.DataFrame, column: str, methods: Ints, has_value: NDArray[np.bool_]) -> Ints:
    """Returns each trial's unit as a number. A unit that came with a new method has the old one's number."""
    units, cases = (
        group_numbers(trials, ["history_id", column]),
        group_numbers(trials, ["history_id", "host"]),
    )
    rows = np.flatnonzero(has_value)
    rows = rows[np.argsort(cases[rows], kind="stable")]
    earlier, later = rows[:-1], rows[1:]
    is_ours = (cases[earlier] == cases[later]) & (methods[earlier] != methods[later])
    continued = np.arange(units.max() + 1)
    for old, new in set(zip(units[earlier[is_ours]], units[later[is_ours]], strict=True)):
        if continued[old] != continued[new]:
            continued[continued == continued[new]] = continued[old]
    return continued[units]


def rows_left_out(
    metric: Metric, values: Floats, methods: Ints, rows: Ints, nights: Groups, owners: Groups
) -> Any:
    """Returns those of `rows` that can't stay in their histories.

    A night keeps the trials of its last method. A share has no level to join, so one that rises with a new
    method starts again there.
    """
    of_nights = methods[rows[nights.lasts]]
    is_out = methods[rows] != nights.spread(of_nights)
    if metric.is_share:
        went_wrong = nights.sums(values[rows] > 0) > 0
        starts, ends = owners.spread(owners.firsts), owners.spread(owners.lasts + 1)
        for night in np.flatnonzero(np.diff(of_nights)) + 1:
            first_nights = went_wrong[night : min(night + LASTING_NIGHTS, ends[night])]
            if first_nights.any() and not went_wrong[night - 1]:
                is_out[nights.firsts[starts[night]] : nights.firsts[night]] = True
    return rows[is_out]
