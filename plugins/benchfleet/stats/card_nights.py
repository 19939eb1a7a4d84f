"""One metric's figures, card by card and night by night, as `vet` judges them."""

import json

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric
from benchfleet.stats.declared import fact_column
from benchfleet.stats.methods import Methods
from benchfleet.stats.trials import MACHINE, as_text, json_object, succeeded

CARD = ["history_id", *MACHINE, "place"]
ALIKE = [
    *("suite", "job", "shared_parameters", "tuning", "batch_size", "commits", "image_digest"),
    *("hardware", "cards", "method", "unit"),
]
"""What peers share. Another driver or library is a fault to find, but other code is another case."""
_CARRIED = ("parameters", "gpu_name", "gpu", "campaign_id", "night_of_campaign", "night_at", "is_of_one_card")


def card_nights(trials: pd.DataFrame, metric: Metric, of_cards: pd.DataFrame) -> pd.DataFrame:
    """A row for each card and night, oldest first. `value` and `best` are NaN without a usable trial.

    A "card" is all the GPUs of a trial, unless `of_cards` has a `value` for each `trial_id` and `place`.
    """
    unit_column = fact_column(metric, "unit")
    methods = Methods(trials).numbered(metric)
    trials = trials.assign(
        unit=trials.get(unit_column, metric.unit), method=0 if methods is None else methods
    )
    readings = _readings(trials, metric, of_cards)
    # A check that a kind of machine can't run, such as a copy between GPUs with only one, is no gap.
    is_expected = readings.groupby(ALIKE[:-2], dropna=False)["value"].transform("count") > 0
    readings = readings[is_expected | ~succeeded(readings)]
    readings["is_measured"] = readings["value"] > 0
    readings["value"] = readings["value"].where(
        readings["is_measured"] & readings["usable"] & ~readings["unstable"]
    )
    readings["why_unusable"] = np.select(
        [~succeeded(readings), ~readings["usable"], readings["unstable"]],
        ["did not succeed", "are not trusted", "are unstable"],
        "gave no figure above 0",
    )
    nights = readings.groupby(["night", *CARD], dropna=False).agg(
        **{name: (name, "last") for name in (*ALIKE, *_CARRIED, "why_unusable")},
        value=("value", "median"),
        best=("value", "max" if metric.better == "higher" else "min"),
        trials=("value", "count"),
        is_measured=("is_measured", "any"),
    )
    nights = nights.reset_index()
    # A trial that ended early may not know its cards. It counts only until its machine has a figure again.
    measured_nights = nights["night"].where(nights["is_measured"])
    last_measured = measured_nights.groupby([nights[name] for name in CARD[:-1]], dropna=False).transform(
        "max"
    )
    return nights[nights["is_measured"] | ~(nights["night"] <= last_measured)].reset_index(drop=True)


def _readings(trials: pd.DataFrame, metric: Metric, of_cards: pd.DataFrame) -> pd.DataFrame:
    cases = trials[["parameters", "timeout_variables", "gpu_uuids"]].fillna("").to_numpy(dtype=object)
    known = {key: _without_gpu(*key) for key in set(map(tuple, cases))}
    shared, axis = zip(*(known[tuple(case)] for case in cases), strict=True)
    on_axis = pd.Series(axis, index=trials.index, dtype=object)
    whole = trials.assign(
        value=trials[metric.column],
        shared_parameters=shared,
        hardware=trials["gpu_name"].astype(object).fillna(trials["cpu_name"]),
        cards=trials["gpu_count"].fillna(trials["gpu_uuids"].astype("str").str.count(",") + 1).fillna(1),
        tuning=trials["tuning"].where(trials["tuning"] != "{}"),
        gpu=trials["gpu_uuids"].astype(object).fillna(on_axis),
        # On an axis, each slot is a case of its own, and a new card takes the old one's place.
        place=trials["gpu_uuids"].astype(object).where(on_axis.isna()).fillna(""),
        is_of_one_card=False,
    )
    each = whole.drop(columns=["value", "place"]).merge(of_cards, on="trial_id")
    each["gpu"] = [
        _uuid_at(as_text(uuids), place) for uuids, place in zip(each["gpu_uuids"], each["place"], strict=True)
    ]
    each = each.assign(place=each["place"].astype(str).str.zfill(4), cards=1.0, is_of_one_card=True)
    rest = whole[~whole["trial_id"].isin(of_cards["trial_id"])]
    return pd.concat([rest, each], ignore_index=True) if len(each) else rest.reset_index(drop=True)


def _without_gpu(parameters: str, timeout_variables: str, uuids: str) -> tuple[str, str | None]:
    """The parameters that peers share, and the card that a matrix axis `gpu` chose."""
    values = json_object(parameters or None)
    axis = str(values.get("gpu"))
    is_card = axis.isdecimal() or axis in uuids.split(",")
    left_out = {"gpu_count", *json.loads(timeout_variables or "[]"), *(["gpu"] if is_card else [])}
    shared = {name: value for name, value in values.items() if name not in left_out}
    return json.dumps(shared, sort_keys=True), axis if is_card else None


def _uuid_at(uuids: str | None, place: int) -> str:
    return uuids.split(",")[place] if uuids and place <= uuids.count(",") else str(place)
