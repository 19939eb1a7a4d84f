"""Working out a campaign's rows of `case_summary`: one for each night of each case on each host."""

import json
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.schema.metrics import METRICS
from benchfleet.stats.trials import NIGHT_COLUMNS, summarise_nights, with_nights
from benchfleet.store.warehouse.query import read_frame
from benchfleet.store.warehouse.rows import CaseStatistics
from benchfleet.store.warehouse.schema import trials as trials_table
from benchfleet.suite.case import case_id

CASE_COLUMNS = [name for name in CaseStatistics.model_fields if name in trials_table.c]
"""The columns that come straight from `results`."""
# The other columns, each with its name in `summarise_nights`.
_FIGURES = {
    "trials": "trials",
    "trusted_trials": "usable",
    "suspect_trials": "suspect",
    "unstable": "unstable",
    "duration_min_s": "duration_s min",
    "duration_max_s": "duration_s max",
    "duration_mean_s": "duration_s",
    "duration_median_s": "duration_s median",
    "duration_stdev_s": "duration_s stdev",
    "throughput_mean": "throughput",
    "throughput_median": "throughput median",
    "gpu_energy_mean_j": "gpu_energy_j",
    "gpu_energy_median_j": "gpu_energy_j median",
    "cpu_energy_mean_j": "cpu_energy_j",
    "dram_energy_mean_j": "dram_energy_j",
    "cost_mean_usd": "cost_usd",
}
_METRICS = [name for name in _FIGURES.values() if name in METRICS]


def case_summaries(connection: sa.Connection, campaign_id: str, unstable_pct: float) -> list[CaseStatistics]:
    """Returns the rows for the campaign's stored trials, without those that are set aside."""
    names = dict.fromkeys((*NIGHT_COLUMNS, *CASE_COLUMNS, *_METRICS, "size_variables"))
    query = sa.select(*(trials_table.c[name] for name in names)).where(
        trials_table.c.campaign_id == campaign_id, trials_table.c.set_aside.is_(None)
    )
    if (trials := read_frame(connection, query)).empty:
        return []
    trials = with_nights(trials, unstable_pct)
    nights = summarise_nights(trials, [METRICS[name] for name in _METRICS])
    # A failed trial may not have recorded its GPUs or its unit, so the usable ones describe the night.
    describing = trials[trials["usable"] | (trials["night"].map(nights["usable"]) == 0)]
    rows = describing.groupby("night")[[*CASE_COLUMNS, "size_variables", "night_at"]].first()
    days = (rows["night_at"] - rows["night_at"].min()) / pd.Timedelta(days=1)
    rows["night"] = days.round().fillna(0) if trials["night_of_campaign"].any() else 0
    rows = rows.assign(**{column: nights[name] for column, name in _FIGURES.items()}).astype(object)
    return [
        CaseStatistics.model_validate({**row, **_related_case_ids(row)})
        for row in rows.where(rows.notna(), None).to_dict("records")
    ]


def _related_case_ids(row: dict[Any, Any]) -> dict[str, str]:
    """Returns the ids by which views join a case to itself without a wrapper, and at other sizes."""
    parameters, sizes = json.loads(row["parameters"]), json.loads(row["size_variables"] or '["gpu_count"]')
    unwrapped = case_id(row["suite"], row["job"], parameters | {"wrapper": "none"})
    unsized = {name: value for name, value in parameters.items() if name not in sizes}
    return {
        "plain_case_id": unwrapped if "wrapper" in parameters else row["case_id"],
        "any_size_case_id": case_id(row["suite"], row["job"], unsized),
    }
