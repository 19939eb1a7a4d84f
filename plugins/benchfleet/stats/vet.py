"""Vetting cards: whether each lies further from its peers, or from a reference, than cards ordinarily do."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric
from benchfleet.stats.groups import Floats, Ints
from benchfleet.stats.history.corrections import Methods
from benchfleet.stats.history.levels import robust_sigma
from benchfleet.stats.trials import MACHINE, as_text, fact_column, json_object, succeeded, why_not_judged

FEWEST_PEERS = 3
_SIGMAS = 3.7
_LEAST_MARGIN = 0.05
# A few machines can agree or differ by luck. So this spread counts too, with the weight of a few machines.
_ASSUMED_SPREAD, _ASSUMED_MACHINES = 0.025, 3
_FAR_SIGMAS = 2.5


class PeerTolerance(NamedTuple):
    """For each card: its peers' mean level, how far from that it may lie, and how many peers it has.

    Levels and margins are logarithms.
    """

    levels: Floats
    margins: Floats
    peers: Ints


def among_other_machines(levels: Floats, machines: Ints) -> PeerTolerance:
    """Returns each card's tolerance among the cards of the other machines, which are numbered from 0.

    `peers` is 0 where there are too few other machines.
    """
    kept = _inliers(levels)
    counts, means, variances = _of_the_others(levels, kept, machines)
    has_kept = np.bincount(machines, kept) > 0
    others = np.maximum(has_kept.sum() - has_kept[machines], 1)
    # Cards of one machine share its cooling and its power, so machines count, not cards.
    weights = (others - 1) / (others - 1 + _ASSUMED_MACHINES)
    variances = weights * variances + (1 - weights) * _ASSUMED_SPREAD**2
    is_enough = (len(np.unique(machines)) > FEWEST_PEERS) & (counts > 0)
    return PeerTolerance(means, _margins(variances * (1 + 1 / others)), counts * is_enough)


def among_other_cards(levels: Floats) -> PeerTolerance:
    """Returns each card's tolerance among all other cards, for a fleet with too few machines.

    It can't see a fault that slows all cards of the only machine.
    """
    counts, means, variances = _of_the_others(levels, _inliers(levels), np.arange(len(levels)))
    margins = _margins(np.maximum(variances, _ASSUMED_SPREAD**2))
    return PeerTolerance(means, margins, counts * (len(levels) > FEWEST_PEERS))


def _inliers(levels: Floats) -> Floats:
    """Returns 1 for each level near the median, else 0, so that slow cards don't widen their own margin."""
    deviations = np.abs(levels - np.median(levels))
    return np.asarray(deviations <= max(_FAR_SIGMAS * robust_sigma(deviations), _LEAST_MARGIN), np.float64)


def _of_the_others(levels: Floats, kept: Floats, owners: Ints) -> tuple[Ints, Floats, Floats]:
    """Returns the count, mean and variance of the kept levels that belong to other owners."""
    centred = levels - np.median(levels)
    counts, sums, squares = (
        (part := kept * centred**power).sum() - np.bincount(owners, part)[owners] for power in range(3)
    )
    means = sums / np.maximum(counts, 1)
    variances = np.maximum(squares - sums * means, 0) / np.maximum(counts - 1, 1)
    return np.rint(counts).astype(np.int64), means + np.median(levels), variances


def _margins(variances: Floats) -> Floats:
    return np.maximum(_SIGMAS * np.sqrt(variances), _LEAST_MARGIN)


_CARD = ["history_id", *MACHINE, "place"]
_ALIKE = [
    *("suite", "job", "shared_parameters", "tuning", "batch_size", "commits", "image_digest"),
    *("hardware", "cards", "method", "unit"),
]
"""What peers share. Another driver or library is a fault to find, but other code is another case."""
_CARRIED = ("parameters", "gpu_name", "gpu", "campaign_id", "night_of_campaign", "night_at", "is_of_one_card")
Outcome = Literal["normal", "slow", "unjudged"]
# Where peers differ by more, being among them proves little.
_WIDEST_MARGIN = math.log(1.5)


class Standard(NamedTuple):
    """The value that a card is held to, and where it comes from. `limit` is the worst normal ratio to it."""

    against: str
    value: float
    limit: float
    peers: int | None = None


@dataclass(frozen=True)
class Vetted:
    """One row of `vet`: a card's figure for one case and metric, beside what is expected of it.

    `ratio` is `value` over `expected`, and `ratio_limit` is the worst ratio that is still normal.
    """

    host: str | None
    node: str | None
    gpu: str | None
    job: str
    metric: str
    ratio: float | None
    outcome: Outcome
    ratio_limit: float | None
    value: float | None
    expected: float | None
    unit: str | None
    against: str | None
    peers: int | None
    trials: int
    measured_at: datetime | None
    gpu_name: str | None
    suite: str | None
    parameters: str | None
    reason: str | None
    night: int
    """The number of the judged night in the prepared trials."""


def vet(
    trials: pd.DataFrame,
    metric: Metric,
    of_cards: pd.DataFrame,
    reference: Callable[[Any, Metric], Standard | None],
) -> list[Vetted]:
    """Returns a row for each card and case, judged on its latest night. `trials` are prepared.

    A card is held to the other machines, or else to what `reference` returns for its row of `_card_nights`,
    or else to the other cards. `of_cards` has the figures that jobs gave for single GPUs.
    """
    nights = _card_nights(trials, metric, of_cards)
    nights["card"] = nights.groupby(_CARD, dropna=False).ngroup()
    nights["machine"] = nights.groupby(list(MACHINE), dropna=False).ngroup()
    nights["is_latest"] = ~nights.duplicated("card", keep="last")
    rows = []
    for _, alike in nights.groupby(_ALIKE, dropna=False):
        for row, among_machines, among_cards in _with_peers(alike, metric):
            rows.append(_vetted(row, metric, among_machines or reference(row, metric) or among_cards))
    return rows


def _card_nights(trials: pd.DataFrame, metric: Metric, of_cards: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each card and night, oldest first, with its median `value` and its `best`.

    Both are NaN without a usable trial. A "card" is all the GPUs of a trial, unless `of_cards` has a `value`
    for each `trial_id` and `place`.
    """
    unit_column = fact_column(metric, "unit")
    methods = Methods(trials).numbered(metric)
    trials = trials.assign(
        unit=trials.get(unit_column, metric.unit), method=0 if methods is None else methods
    )
    readings = _readings(trials, metric, of_cards)
    # A check that a kind of machine can't run, such as a copy between GPUs with only one, is no gap.
    is_expected = readings.groupby(_ALIKE[:-2], dropna=False)["value"].transform("count") > 0
    why_blank = [why_not_judged(metric.name, flag) for flag in readings["stopped_when_measured"]]
    readings["why_blank"] = pd.Series(why_blank, readings.index, object)
    readings = readings[is_expected | ~succeeded(readings) | readings["why_blank"].notna()]
    readings["is_measured"] = readings["value"] > 0
    readings["value"] = readings["value"].where(
        readings["is_measured"] & readings["usable"] & ~readings["unstable"]
    )
    readings["why_unusable"] = np.select(
        [~succeeded(readings), ~readings["usable"], readings["unstable"]],
        ["trials did not succeed", "trials are not trusted", "trials are unstable"],
        readings["why_blank"]
        .map("trial {}".format, na_action="ignore")
        .fillna("trials gave no figure above 0"),
    )
    nights = readings.groupby(["night", *_CARD], dropna=False).agg(
        **{name: (name, "last") for name in (*_ALIKE, *_CARRIED, "why_unusable")},
        value=("value", "median"),
        best=("value", "max" if metric.better == "higher" else "min"),
        trials=("value", "count"),
        is_measured=("is_measured", "any"),
    )
    nights = nights.reset_index()
    # A trial that ended early may not know its cards. It counts only until its machine has a figure again.
    measured_nights = nights["night"].where(nights["is_measured"])
    last_measured = measured_nights.groupby([nights[name] for name in _CARD[:-1]], dropna=False).transform(
        "max"
    )
    return nights[nights["is_measured"] | ~(nights["night"] <= last_measured)].reset_index(drop=True)


def _readings(trials: pd.DataFrame, metric: Metric, of_cards: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each trial, or for each of its cards if it gave their own figures."""
    cases = trials[["parameters", "timeout_variables", "gpu_uuids"]].fillna("").to_numpy(dtype=object)
    split_cases = {key: _without_gpu(*key) for key in set(map(tuple, cases))}
    shared, axis = zip(*(split_cases[tuple(case)] for case in cases), strict=True)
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
    """Returns the parameters that peers share, and the card that a matrix axis `gpu` chose."""
    values = json_object(parameters or None)
    axis = str(values.get("gpu"))
    is_card = axis.isdecimal() or axis in uuids.split(",")
    left_out = {"gpu_count", *json.loads(timeout_variables or "[]"), *(["gpu"] if is_card else [])}
    shared = {name: value for name, value in values.items() if name not in left_out}
    return json.dumps(shared, sort_keys=True), axis if is_card else None


def _uuid_at(uuids: str | None, place: int) -> str:
    return uuids.split(",")[place] if uuids and place <= uuids.count(",") else str(place)


def _with_peers(
    alike: pd.DataFrame, metric: Metric
) -> Iterator[tuple[Any, Standard | None, Standard | None]]:
    """Yields each card's latest night, with the standards that other machines and other cards set.

    A case changes over time, so each peer counts with its night in that campaign, or else its nearest.
    """
    latest, usable = alike[alike["is_latest"]], alike[alike["value"].notna()]
    yield from ((row, None, None) for row in latest[latest["value"].isna()].itertuples())
    for (campaign_id, number), of_night in latest[latest["value"].notna()].groupby(
        ["campaign_id", "night_of_campaign"]
    ):
        distances = (
            (usable["night_at"] - of_night["night_at"].min()).abs().dt.total_seconds().fillna(math.inf)
        )
        is_same = (usable["campaign_id"] == campaign_id) & (usable["night_of_campaign"] == number)
        peers = usable.loc[distances.mask(is_same, -1).groupby(usable["card"]).idxmin()]
        levels, machines = (
            np.log(peers["value"].to_numpy()),
            np.asarray(pd.factorize(peers["machine"])[0], np.int64),
        )
        others, cards = among_other_machines(levels, machines), among_other_cards(levels)
        for row, place in zip(
            of_night.itertuples(), peers["card"].searchsorted(of_night["card"]), strict=True
        ):
            yield (
                row,
                _standard("peers", others, place, metric),
                _standard("other GPUs", cards, place, metric),
            )


def _standard(against: str, tolerance: PeerTolerance, place: int, metric: Metric) -> Standard | None:
    level, margin, peers = (column[place] for column in tolerance)
    if not peers or margin > _WIDEST_MARGIN:
        return None
    return Standard(against, math.exp(level), math.exp(metric.worse_sign * margin), int(peers))


def _vetted(row: Any, metric: Metric, standard: Standard | None) -> Vetted:
    outcome: Outcome = "unjudged"
    reason = None
    if not row.trials:
        standard, reason = None, f"its latest {row.why_unusable}"
    elif metric.better is None:
        standard, reason = None, "the suite doesn't say which way is better"
    elif standard is None:
        reason = (
            f"it needs {FEWEST_PEERS} peers that ran the same case and code and agree, "
            f"or a reference for {as_text(row.hardware) or 'its model'} with this case"
        )
    elif not metric.is_worse(row.value / standard.value - standard.limit):
        outcome = "normal"
    elif metric.is_worse(row.best / standard.value - math.sqrt(standard.limit)):
        outcome = "slow"
    else:
        reason = "most of its trials are slow, but one is not: repeat it"
    return Vetted(
        host=as_text(row.host),
        node=as_text(row.nodes),
        gpu=as_text(row.gpu),
        job=row.job,
        metric=metric.name,
        ratio=row.value / standard.value if standard else None,
        outcome=outcome,
        ratio_limit=standard.limit if standard else None,
        value=row.value if row.trials else None,
        expected=standard.value if standard else None,
        unit=as_text(row.unit),
        against=standard.against if standard else None,
        peers=standard.peers if standard else None,
        trials=row.trials,
        measured_at=None if pd.isna(row.night_at) else row.night_at.to_pydatetime(),
        gpu_name=as_text(row.gpu_name),
        suite=as_text(row.suite),
        parameters=as_text(row.parameters),
        reason=reason,
        night=row.night,
    )
