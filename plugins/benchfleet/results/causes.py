"""Changes, signs of sickness and failures, grouped by what probably caused them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from benchfleet.schema.metrics import SHARES

# MERGED causes:
# Changes and signs of sickness, gathered by what probably caused them.
#
# Everything here takes the analysis's answers, or their rows in the warehouse.

# One step can be placed on different nights in different histories.
_SAME_NIGHT = timedelta(days=3, hours=12)
_SAME_SICKNESS = timedelta(days=7)
_SAME_SIZE_RATIO = 2.5
_LEADING = ("duration_s", "step_time_p50_s", "throughput")


@dataclass
class Cause:
    """A sick machine, or a step in some cases of one suite, on the fleet or on one host."""

    changes: list[Any]
    signs: list[Any] = field(default_factory=list)

    @property
    def rows(self) -> list[Any]:
        return [*self.signs, *self.changes]

    @property
    def lead(self) -> Any:
        """What stands for it: the largest sign, or the change of middle size in its leading metric."""
        if self.signs:
            return max(self.signs, key=size_of)
        return middle_sized(next(iter(self.by_metric().values())))

    @property
    def cases(self) -> int:
        return len({row.history_id for row in self.rows})

    def by_metric(self) -> dict[str, list[Any]]:
        """Those that got worse come first, and speed before the rest."""
        found: dict[str, list[Any]] = {}
        for row in sorted(self.changes, key=_rank):
            found.setdefault(row.metric, []).append(row)
        return found


def causes(changes: Iterable[Any], signs: Sequence[Any] = ()) -> list[Cause]:
    """The sick machines, then the steps for the worse, then the others, each with the largest first."""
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
            key = (lead.suite, _place(lead), kind, way_in_words(lead), lead.accepted)
            alike.setdefault((*key, lead.metric in SHARES and lead.job), []).append(of_case)
    steps = [cause for own in alike.values() for night in _by_night(own) for cause in _by_size(night)]
    return [*sick.values(), *sorted(steps, key=lambda cause: (not cause.lead.worse, -size_of(cause.lead)))]


def still_standing(changes: Sequence[Any]) -> list[Any]:
    """The changes for the worse that nobody accepted, and that later changes haven't mostly undone."""
    histories: dict[tuple[Any, ...], list[Any]] = {}
    for row in sorted(changes, key=lambda row: row.first_at):
        histories.setdefault(_history(row), []).append(row)
    return [
        row
        for row in changes
        if row.worse
        and not row.accepted
        and (level_since(row, histories[_history(row)]) - row.before) / row.difference > 0.5
    ]


def level_since(change: Any, history: Sequence[Any]) -> float:
    """Returns the level after the user's last change, as the method of `change` would have measured it.

    `history` has the changes of one history, or their rows, with the oldest first.
    """
    last = [row for row in history if not row.is_correction][-1]
    level: float = last.after
    for row in reversed(history):
        if row.is_correction and change.first_at < row.first_at <= last.first_at:
            level = level - row.difference if row.change_pct is None else level * row.before / row.after
    return level


def middle_sized(rows: Sequence[Any]) -> Any:
    return sorted(rows, key=lambda row: (size_of(row), row.change_id))[len(rows) // 2]


def size_of(row: Any) -> float:
    """To sort by. A change with no percentage can't be ranked, and comes first."""
    return math.inf if row.change_pct is None else float(abs(row.change_pct))


def way_in_words(change: Any) -> str:
    if change.worse is None:
        return "higher" if change.after > change.before else "lower"
    return "worse" if change.worse else "better"


def _explains(sign: Any, change: Any) -> bool:
    """A hot or slow host is no reason for a job's failures."""
    is_akin = change.metric not in SHARES or change.metric == sign.metric
    return bool(is_akin and abs(change.first_at - sign.first_at) <= _SAME_SICKNESS)


def _of_each_case(changes: Iterable[Any]) -> Iterator[Cause]:
    """A case's metrics that moved together. Its failures are another matter than its speed."""
    by_case: dict[tuple[Any, ...], list[Cause]] = {}
    for row in changes:
        key = row.history_id, _place(row), row.accepted, row.metric in SHARES
        by_case.setdefault(key, []).append(Cause([row]))
    for own in by_case.values():
        for night in _by_night(own):
            # A step and its undoing can lie within days of each other.
            ways: dict[str, str] = {}
            parts: dict[bool, list[Any]] = {}
            for row in (cause.changes[0] for cause in night):
                is_first_way = ways.setdefault(row.metric, way_in_words(row)) == way_in_words(row)
                parts.setdefault(is_first_way, []).append(row)
            yield from map(Cause, parts.values())


def _by_night(found: Sequence[Cause]) -> list[list[Cause]]:
    nights: list[list[Cause]] = []
    for cause in sorted(found, key=lambda cause: cause.lead.first_at):
        if not nights or cause.lead.first_at - _middle_start(nights[-1]) > _SAME_NIGHT:
            nights.append([])
        nights[-1].append(cause)
    return nights


def _middle_start(found: Sequence[Cause]) -> Any:
    return found[len(found) // 2].lead.first_at


def _by_size(found: list[Cause]) -> Iterator[Cause]:
    """A case that moved far more than the others must not hide behind their middle size."""
    while found:
        limit = _SAME_SIZE_RATIO * size_of(middle_sized([cause.lead for cause in found]))
        yield Cause([row for cause in found if size_of(cause.lead) <= limit for row in cause.changes])
        found = [cause for cause in found if size_of(cause.lead) > limit]


def _rank(row: Any) -> tuple[bool, int, float]:
    return not row.worse, (*_LEADING, row.metric).index(row.metric), -size_of(row)


def _place(row: Any) -> tuple[str, str | None]:
    return row.scope, None if row.scope == "fleet" else row.host


def _history(row: Any) -> tuple[Any, ...]:
    return row.history_id, row.host, row.metric


# MERGED failures:
# Telling one failure that happened many times from different ones.

# Readings, sizes, addresses and process ids. A short whole number, as an exit code is, counts.
_VARYING = re.compile(r"0x[0-9a-f]+|\d+(?:[.,]\d+)+(?:e[+-]?\d+)?|\d{4,}")


def group_findings(findings: Iterable[Any]) -> list[list[Any]]:
    """Findings with their `trial_id` and `host`, in groups, the largest first."""
    groups: dict[tuple[str, str, str], list[Any]] = {}
    for row in findings:
        words = ""
        if row.verdict == "rejected":
            words = _VARYING.sub(
                "", re.sub(rf"\b{re.escape(row.host or '')}\b", "", row.evidence.replace(row.trial_id, ""))
            )
        groups.setdefault((row.code, row.verdict, words), []).append(row)
    return sorted(groups.values(), key=len, reverse=True)
