"""Recognising a change that was seen before, although its estimated night and size shift as data arrives."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from math import log1p
from typing import Literal

from benchfleet.schema.metrics import OWN_PREFIX

Scope = Literal["host", "fleet"]
_DEEPEST_FALL = -1 + 1e-15  # A fall of 100% has no logarithm.


@dataclass(frozen=True)
class Mark:
    """What to store about a change that was accepted or alerted on. `first_at` has a time zone."""

    case_id: str
    host: str | None
    metric: str
    first_at: datetime
    change_pct: float | None
    scope: Scope
    provisional: bool = False
    tuning: str | None = None
    """As in `results`. Older marks lack it, and then stand for any."""
    difference: float | None = None
    """In the metric's unit. Older marks lack it, and those have a percentage."""
    node: str | None = None
    """For a sign of sickness on a pool."""

    @property
    def change_id(self) -> str:
        place = f"{self.host} {self.node}" if self.node else self.host
        return hashlib.sha256(f"{self.case_id} {place} {self.metric} {self.first_at}".encode()).hexdigest()[
            :12
        ]


@dataclass(frozen=True)
class Identity:
    """A change as it looks now, and the span in which an earlier look may have placed it."""

    mark: Mark
    earliest_at: datetime
    latest_at: datetime
    case_ids: frozenset[str]
    """All that its history has had. An earlier look may have named any of them."""

    def matches(self, seen: Mark) -> bool:
        now = self.mark
        return (
            seen.case_id in self.case_ids
            and _is_same_metric(seen.metric, now.metric)
            and seen.tuning in (now.tuning, None)
            and (seen.host == now.host or seen.scope == now.scope == "fleet")
            and seen.node == now.node
            and self.earliest_at <= seen.first_at <= self.latest_at
            and _is_as_large(seen, now)
        )


def _is_same_metric(seen: str, now: str) -> bool:
    """A job's own metric gains its prefix when a new version adds a column of that name."""
    return now in (seen, OWN_PREFIX + seen)


def _is_as_large(seen: Mark, now: Mark) -> bool:
    """And of the same sign. Accepting a small step must not hide a large one that lands beside it."""
    if seen.change_pct is None or now.change_pct is None:
        size, seen_size = now.difference or 0, seen.difference or 0
    else:
        size, seen_size = (log1p(max(pct / 100, _DEEPEST_FALL)) for pct in (now.change_pct, seen.change_pct))
    return size * seen_size > 0 and abs(size) <= 2.5 * abs(seen_size)


class Marks:
    """Marks by case and metric, so that a look-up doesn't read them all."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self._by_case: dict[tuple[str, str], list[Mark]] = {}
        for mark in marks:
            self.add(mark)

    def add(self, mark: Mark) -> None:
        self._by_case.setdefault((mark.case_id, mark.metric.removeprefix(OWN_PREFIX)), []).append(mark)

    def __contains__(self, identity: Identity) -> bool:
        keys = ((case_id, identity.mark.metric.removeprefix(OWN_PREFIX)) for case_id in identity.case_ids)
        return any(identity.matches(mark) for key in keys for mark in self._by_case.get(key, ()))
