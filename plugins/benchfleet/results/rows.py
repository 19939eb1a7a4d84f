"""Answers as rows. The commands print these, and `Results` returns them as DataFrames."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import pandas as pd

from benchfleet.results.timelines import QUANTITIES, Lines
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.store.warehouse.rows import ChangeRow, SickHostRow

# The answer comes first, so that it is on the screen however wide the rest is.
COMPARISON_ANSWER = (
    "job",
    "metric",
    "value",
    "baseline",
    "outcome",
    "ratio",
    "ratio_low",
    "ratio_high",
    "p_value",
    "p_adjusted",
    "a12",
)
_COMPARISON_REMARKS = ("also_differs", "reason")
_DIFFERENCES = ("difference", "difference_low", "difference_high")


class Rows(NamedTuple):
    columns: Sequence[str]
    values: Sequence[Sequence[Any]]

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.values), columns=list(self.columns))


def comparisons(found: Sequence[Comparison], empty_columns: bool = True) -> Rows:
    rows = [vars(row) | {"also_differs": "; ".join(row.also_differs) or None} for row in found]
    placed = (*COMPARISON_ANSWER, *_COMPARISON_REMARKS, *_DIFFERENCES, "doubt", "definition", "like")
    others = [*(field.name for field in fields(Comparison) if field.name not in placed), *_COMPARISON_REMARKS]
    # Scripts may count the columns of a CSV file, so there the later ones come last.
    others = [*others, *_DIFFERENCES] if empty_columns else [*_DIFFERENCES, *others]
    others = [name for name in others if empty_columns or any(row[name] is not None for row in rows)]
    columns = [*COMPARISON_ANSWER, *others]
    return Rows(columns, [[row[name] for name in columns] for row in rows])


def changes(found: Sequence[Change]) -> Rows:
    return Rows(list(ChangeRow.model_fields), [list(vars(ChangeRow.of(row)).values()) for row in found])


def sick_hosts(found: Sequence[SickHost]) -> Rows:
    return Rows(list(SickHostRow.model_fields), [list(vars(SickHostRow.of(row)).values()) for row in found])


def readings(lines_by_trial: Iterable[tuple[str, Lines]]) -> pd.DataFrame:
    keys = ["trial_id", "device", "t_s"]
    parts = [
        pd.DataFrame({"trial_id": trial_id, "device": device, "t_s": line.t_s, quantity: line.values})
        for trial_id, lines in lines_by_trial
        for (quantity, device), line in lines.items()
    ]
    found = pd.concat(parts).groupby(keys, as_index=False).first() if parts else pd.DataFrame()
    return found.reindex(columns=[*keys, *QUANTITIES])
