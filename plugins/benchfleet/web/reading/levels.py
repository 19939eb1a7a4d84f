"""Each night's mean and interval, for a case on a host. Only trusted trials of a stable night count."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from benchfleet.schema.metrics import METRICS, own_metric, own_names
from benchfleet.stats.trials import fact_column

_NAMES = ("case_id", "history_id", "suite", "job", "parameters", "tuning", "host", "campaign_id", "source")
TRIAL_COLUMNS = (
    "trial_id",
    *_NAMES,
    "nodes",
    "repetition",
    "started_at",
    "status",
    "verdict",
    "throughput_unit",
    "reasons_id",
    "stopped_when_measured",
)


def levels(trials: pd.DataFrame) -> pd.DataFrame:
    """For trials `with_nights`: a row a night, oldest first.

    Each metric has its mean, `margin` (Student's 95%), `trials`, unit, and whether its units are `mixed`.
    """
    by_night, trusted = trials.groupby("night"), trials["usable"]
    nights = trials.drop_duplicates("night").set_index("night")[["trial_id", *_NAMES, "started_at"]]
    # On a pool, the trials of the other nodes still give a mean.
    nights["unstable"] = (
        by_night["unstable"].any() & ~(trusted & ~trials["unstable"]).groupby(trials["night"]).any()
    )
    nights["nodes"] = by_night["nodes"].first()
    nights["distinct_nodes"] = by_night["nodes"].nunique()
    first_trusted = trials[trusted].drop_duplicates("night").set_index("night")
    for name in ("reasons_id", "stopped_when_measured"):
        nights[name] = first_trusted[name]
    nights["middle_at"] = by_night["started_at"].mean()
    for verdict in ("trusted", "suspect", "rejected"):
        nights[verdict] = (trials["verdict"] == verdict).groupby(trials["night"]).sum()
    metrics = [metric for metric in METRICS.values() if metric.name in trials]
    found: dict[str, Any] = {}
    for metric in (*metrics, *map(own_metric, own_names(trials.columns))):
        column, counted = metric.column, trusted & ~trials["unstable"]
        if (unit := fact_column(metric, "unit")) in trials:  # In another unit it is another quantity.
            stated = trials[unit].astype("str")
            units = stated.where(trusted & trials[column].notna()).groupby(trials["night"])
            found[unit] = units.first().fillna(stated.groupby(trials["night"]).first())
            found[f"{column} mixed"] = units.nunique() > 1
            counted &= ~trials["night"].map(found[f"{column} mixed"]).astype(bool)
        values = trials[column].where(counted).groupby(trials["night"])
        counts = values.count()
        sizes, size_numbers = np.unique(counts.to_numpy(), return_inverse=True)
        found[column], found[f"{column} trials"] = values.mean(), counts
        found[f"{column} margin"] = stdtrit(sizes - 1, 0.975)[size_numbers] * values.std() / np.sqrt(counts)
    return nights.join(pd.DataFrame(found)).reset_index(drop=True)
