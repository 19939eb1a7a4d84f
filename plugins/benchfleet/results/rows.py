"""Answers as rows. The commands print these, and `Results` returns them as DataFrames."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from benchfleet.results.timelines import QUANTITIES, Lines
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.store.warehouse.rows import ChangeRow, SickHostRow

_COMPARISON_COLUMNS = (
    *("job", "metric", "value", "baseline", "outcome", "ratio", "ratio_low", "ratio_high"),
    *("difference", "difference_low", "difference_high", "p_value", "p_adjusted", "a12"),
    *("mean", "baseline_mean", "unit", "trials", "baseline_trials", "trials_left_out", "trials_unstable"),
    *("by", "suite", "parameters", "model", "framework", "mode", "precision", "batch_size", "gpu_count"),
    *("wrapper", "host", "gpu_name", "also_differs", "reason"),
)
"""The answer, then its evidence, then what was compared."""


class Rows(NamedTuple):
    """The names of some columns, and each row's values in that order."""

    columns: Sequence[str]
    values: Sequence[Sequence[Any]]

    def frame(self) -> pd.DataFrame:
        """Returns the rows as a DataFrame."""
        return pd.DataFrame(list(self.values), columns=list(self.columns))


def comparisons(compared: Sequence[Comparison]) -> Rows:
    """Returns the rows of `compare` and `ab`."""
    rows = (vars(row) | {"also_differs": "; ".join(row.also_differs) or None} for row in compared)
    return Rows(_COMPARISON_COLUMNS, [[row[name] for name in _COMPARISON_COLUMNS] for row in rows])


def changes(steps: Sequence[Change]) -> Rows:
    """Returns the rows of `changes`."""
    return Rows(list(ChangeRow.model_fields), [list(vars(ChangeRow.of(row)).values()) for row in steps])


def sick_hosts(sick: Sequence[SickHost]) -> Rows:
    """Returns the rows of `sick-hosts`."""
    return Rows(list(SickHostRow.model_fields), [list(vars(SickHostRow.of(row)).values()) for row in sick])


def readings(lines_by_trial: Iterable[tuple[str, Lines]]) -> pd.DataFrame:
    """Returns the trials' readings with a row for each trial, device and time."""
    keys = ["trial_id", "device", "t_s"]
    parts = [
        pd.DataFrame({"trial_id": trial_id, "device": device, "t_s": line.t_s, quantity: line.values})
        for trial_id, lines in lines_by_trial
        for (quantity, device), line in lines.items()
    ]
    merged = pd.concat(parts).groupby(keys, as_index=False).first() if parts else pd.DataFrame()
    return merged.reindex(columns=[*keys, *QUANTITIES])
