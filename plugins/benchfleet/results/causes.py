"""Changes, signs of sickness and failures, grouped by what probably caused them.

The functions take the analysis's answers or their rows in the warehouse, which have the same fields.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any

from benchfleet.schema.metrics import metric_named

# One step can be placed on different nights in different histories.
_SAME_NIGHT = timedelta(days=3, hours=12)
_SAME_SICKNESS = timedelta(days=7)
_SAME_SIZE_RATIO = 2.5
_LEADING = ("duration_s", "step_time_p50_s", "throughput")
# A change with no direction, as of learning, must not hide behind the gain in speed that came with it.
_GRAVEST_FIRST = (True, None, False)
# Readings, sizes, addresses and process ids differ within one problem. A short number, such as an exit
# code, does not.
_VARYING = re.compile(r"0x[0-9a-f]+|\d+(?:[.,]\d+)+(?:e[+-]?\d+)?|\d{4,}")


@dataclass
class Cause:
    """A sick machine, or a step in some cases of one suite, on the fleet or on one host."""

    changes: list[Any]
    signs: list[Any] = field(default_factory=list)

    @property
    def rows(self) -> list[Any]:
        """Its signs of sickness and its changes."""
        return [*self.signs, *self.changes]

    @cached_property
    def lead(self) -> Any:
        """The row that stands for it: its largest sign, or the median change in its leading metric."""
        if self.signs:
            return max(self.signs, key=size_of)
        return middle_sized(next(iter(self.by_metric().values())))

    @property
    def cases(self) -> int:
        """How many histories it shows in."""
        return len({row.history_id for row in self.rows})

    def by_metric(self) -> dict[str, list[Any]]:
        """Returns its changes by metric: those that got worse first, and speed before the rest."""
        by_metric: dict[str, list[Any]] = {}
        for row in sorted(self.changes, key=_rank):
            by_metric.setdefault(row.metric, []).append(row)
        return by_metric


def causes(changes: Iterable[Any], signs: Sequence[Any] = ()) -> list[Cause]:
    """Returns changes and signs of sickness grouped by cause.

    The sick machines come first, then the steps for the worse, then the others, each with the largest first.
    """
    sick: dict[tuple[str, str | None], Cause] = {}
    for sign in sorted(signs, key=size_of, reverse=True):
        sick.setdefault((sign.host, sign.node), Cause([])).signs.append(sign)
    alike: dict[tuple[Any, ...], list[Cause]] = {}
    for of_case in _of_each_case(changes):
        lead = of_case.lead
        host = sick.get((lead.host, None)) if lead.scope == "host" and lead.worse else None
        if host and any(_explains(sign, lead) for sign in host.signs):
            host.changes += of_case.changes
        else:
            kind = "speed" if lead.metric in _LEADING else lead.metric
            key = (lead.suite, _place(lead), kind, way_in_words(lead), lead.accepted, lead.state)
            alike.setdefault((*key, _is_share(lead) and lead.job), []).append(of_case)
    steps = [cause for rows in alike.values() for night in _by_night(rows) for cause in _by_size(night)]
    return [
        *sick.values(),
        *sorted(steps, key=lambda cause: (_GRAVEST_FIRST.index(cause.lead.worse), -size_of(cause.lead))),
    ]


def one_per_event(changes: Iterable[Any]) -> list[Any]:
    """Returns one change for each event, the newest first.

    A change of the fleet has a row for each host, and its row of middle size stands for them all.
    """
    alike: dict[tuple[Any, ...], list[Cause]] = {}
    for row in changes:
        place = "fleet" if row.scope == "fleet" else row.change_id
        key = row.history_id, row.metric, place, way_in_words(row), row.accepted, row.state
        alike.setdefault(key, []).append(Cause([row]))
    nights = (night for rows in alike.values() for night in _by_night(rows))
    events = (middle_sized([cause.lead for cause in night]) for night in nights)
    return sorted(events, key=lambda row: (row.first_at, row.change_id), reverse=True)


def middle_sized(rows: Sequence[Any]) -> Any:
    """Returns the row whose change is the median in size."""
    return sorted(rows, key=lambda row: (size_of(row), row.change_id))[len(rows) // 2]


def size_of(row: Any) -> float:
    """Returns a change's absolute percentage. One without a percentage counts as the largest."""
    return math.inf if row.change_pct is None else float(abs(row.change_pct))


def way_in_words(change: Any) -> str:
    """Returns `worse` or `better`, or for a metric with no direction `higher` or `lower`."""
    if change.worse is None:
        return "higher" if change.after > change.before else "lower"
    return "worse" if change.worse else "better"


def _explains(sign: Any, change: Any) -> bool:
    """Whether a host's sickness explains a change. A hot or slow host is no reason for a job's failures."""
    is_akin = not _is_share(change) or change.metric == sign.metric
    return bool(is_akin and abs(change.first_at - sign.first_at) <= _SAME_SICKNESS)


def _of_each_case(changes: Iterable[Any]) -> Iterator[Cause]:
    """Yields a cause for each set of a case's metrics that moved together. Failures are kept apart."""
    by_case: dict[tuple[Any, ...], list[Cause]] = {}
    for row in changes:
        key = row.history_id, _place(row), row.accepted, _is_share(row)
        by_case.setdefault(key, []).append(Cause([row]))
    for of_case in by_case.values():
        for night in _by_night(of_case):
            # A step and its undoing can lie within days of each other.
            ways: dict[str, str] = {}
            parts: dict[bool, list[Any]] = {}
            for row in (cause.changes[0] for cause in night):
                is_first_way = ways.setdefault(row.metric, way_in_words(row)) == way_in_words(row)
                parts.setdefault(is_first_way, []).append(row)
            yield from map(Cause, parts.values())


def _by_night(alike: Sequence[Cause]) -> list[list[Cause]]:
    """Returns the causes in groups that began on about the same night, the oldest first."""
    nights: list[list[Cause]] = []
    for cause in sorted(alike, key=lambda cause: cause.lead.first_at):
        middle = nights[-1][len(nights[-1]) // 2] if nights else None
        if middle is None or cause.lead.first_at - middle.lead.first_at > _SAME_NIGHT:
            nights.append([])
        nights[-1].append(cause)
    return nights


def _by_size(remaining: list[Cause]) -> Iterator[Cause]:
    """Yields the causes merged by size, so that a case that moved far more can't hide behind the median."""
    while remaining:
        limit = _SAME_SIZE_RATIO * size_of(middle_sized([cause.lead for cause in remaining]))
        yield Cause([row for cause in remaining if size_of(cause.lead) <= limit for row in cause.changes])
        remaining = [cause for cause in remaining if size_of(cause.lead) > limit]


def _rank(row: Any) -> tuple[int, int, float]:
    return _GRAVEST_FIRST.index(row.worse), (*_LEADING, row.metric).index(row.metric), -size_of(row)


def _is_share(row: Any) -> bool:
    return metric_named(row.metric).is_share


def _place(row: Any) -> tuple[str, str | None]:
    return row.scope, None if row.scope == "fleet" else row.host


def group_findings(findings: Iterable[Any]) -> list[list[Any]]:
    """Returns findings grouped so that each group is one problem, the commonest first.

    Each needs its `trial_id` and `host`, which are taken out of its evidence before they are compared.
    """
    groups: dict[tuple[str, str, str], list[Any]] = {}
    for row in findings:
        words = ""
        if row.verdict == "rejected":
            words = _VARYING.sub(
                "", re.sub(rf"\b{re.escape(row.host or '')}\b", "", row.evidence.replace(row.trial_id, ""))
            )
        groups.setdefault((row.code, row.verdict, words), []).append(row)
    return sorted(groups.values(), key=len, reverse=True)
