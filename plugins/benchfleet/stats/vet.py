"""Whether each host, node and GPU is normal beside its peers. Unlike sickness, this needs no past."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import Metric
from benchfleet.stats.card_nights import ALIKE, CARD, card_nights
from benchfleet.stats.ordinary import FEWEST_PEERS, PeerTolerance, among_other_cards, among_other_machines
from benchfleet.stats.trials import MACHINE, as_text

Outcome = Literal["normal", "slow", "unjudged"]
# Where peers differ by more, being among them proves little.
_WIDEST_MARGIN = math.log(1.5)


class Standard(NamedTuple):
    """What a card is held to. `limit` is the worst normal ratio to `value`."""

    against: str
    value: float
    limit: float
    peers: int | None = None


FindReference = Callable[[Any, Metric], Standard | None]
"""Takes a row of `card_nights`."""


@dataclass(frozen=True)
class Vetted:
    """`ratio` is `value` over `expected`, and `ratio_limit` is the worst that is still normal."""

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
    """As numbered in the prepared trials."""


def vet(
    trials: pd.DataFrame, metric: Metric, of_cards: pd.DataFrame, reference: FindReference
) -> list[Vetted]:
    """A row for each card and case, on its latest night. `trials` are prepared."""
    nights = card_nights(trials, metric, of_cards)
    nights["card"] = nights.groupby(CARD, dropna=False).ngroup()
    nights["machine"] = nights.groupby(list(MACHINE), dropna=False).ngroup()
    nights["is_latest"] = ~nights.duplicated("card", keep="last")
    found = []
    for _, alike in nights.groupby(ALIKE, dropna=False):
        for row, among_machines, among_cards in _with_peers(alike, metric):
            found.append(_judged(row, metric, among_machines or reference(row, metric) or among_cards))
    return found


def _with_peers(
    alike: pd.DataFrame, metric: Metric
) -> Iterator[tuple[Any, Standard | None, Standard | None]]:
    """A case changes over time, so each peer counts with its night in that campaign, or its nearest."""
    latest, usable = alike[alike["is_latest"]], alike[alike["value"].notna()]
    yield from ((row, None, None) for row in latest[latest["value"].isna()].itertuples())
    for (campaign_id, number), own in latest[latest["value"].notna()].groupby(
        ["campaign_id", "night_of_campaign"]
    ):
        distances = (usable["night_at"] - own["night_at"].min()).abs().dt.total_seconds().fillna(math.inf)
        is_same = (usable["campaign_id"] == campaign_id) & (usable["night_of_campaign"] == number)
        peers = usable.loc[distances.mask(is_same, -1).groupby(usable["card"]).idxmin()]
        levels, machines = (
            np.log(peers["value"].to_numpy()),
            np.asarray(pd.factorize(peers["machine"])[0], np.int64),
        )
        others, cards = among_other_machines(levels, machines), among_other_cards(levels)
        for row, place in zip(own.itertuples(), peers["card"].searchsorted(own["card"]), strict=True):
            yield (
                row,
                _standard("peers", others, place, metric),
                _standard("other GPUs", cards, place, metric),
            )


def _standard(against: str, ordinary: PeerTolerance, place: int, metric: Metric) -> Standard | None:
    level, margin, peers = (column[place] for column in ordinary)
    if not peers or margin > _WIDEST_MARGIN:
        return None
    return Standard(against, math.exp(level), math.exp(metric.worse_sign * margin), int(peers))


def _judged(row: Any, metric: Metric, standard: Standard | None) -> Vetted:
    outcome: Outcome = "unjudged"
    reason = None
    if not row.trials:
        standard, reason = None, f"its latest trials {row.why_unusable}"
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
