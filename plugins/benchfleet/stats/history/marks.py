"""Recognising a change that was seen before, although its estimated night and size shift as data arrives.

The store reads and writes marks, so this imports neither pandas nor NumPy.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from math import log1p
from typing import Literal

from benchfleet.schema.metrics import OWN_PREFIX

Scope = Literal["host", "fleet"]
_DEEPEST_FALL = -1 + 1e-15  # A fall of 100% has no logarithm.
# Accepting a small step must not hide a large one that lands beside it.
_MOST_GROWTH = 2.5


@dataclass(frozen=True)
class Mark:
    """What is stored about a change that was accepted or alerted on. `first_at` has a time zone."""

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
        """The short id by which users name the change."""
        place = f"{self.host} {self.node}" if self.node else self.host
        digest = hashlib.sha256(f"{self.case_id} {place} {self.metric} {self.first_at}".encode())
        return digest.hexdigest()[:12]


@dataclass(frozen=True)
class Identity:
    """A change as it looks now, and the span in which an earlier look may have placed it."""

    mark: Mark
    earliest_at: datetime
    latest_at: datetime
    case_ids: frozenset[str]
    """All that its history has had. An earlier look may have named any of them."""

    def matches(self, seen: Mark) -> bool:
        """Returns whether a stored mark is of this change."""
        now = self.mark
        return (
            seen.case_id in self.case_ids
            # A job's own metric gains its prefix when a new version adds a column of that name.
            and now.metric in (seen.metric, OWN_PREFIX + seen.metric)
            and seen.tuning in (now.tuning, None)
            and (seen.host == now.host or seen.scope == now.scope == "fleet")
            and seen.node == now.node
            and self.earliest_at <= seen.first_at <= self.latest_at
            and _is_of_like_size(seen, now)
        )


def _is_of_like_size(seen: Mark, now: Mark) -> bool:
    """Returns whether the change goes the same way as it did, and has not grown too much."""
    if seen.change_pct is None or now.change_pct is None:
        size, seen_size = now.difference or 0, seen.difference or 0
    else:
        size, seen_size = (log1p(max(pct / 100, _DEEPEST_FALL)) for pct in (now.change_pct, seen.change_pct))
    return size * seen_size > 0 and abs(size) <= _MOST_GROWTH * abs(seen_size)


class Marks:
    """A set of marks, indexed by case and metric. An `Identity` is in it if it matches any of them."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self._by_case: dict[tuple[str, str], list[Mark]] = {}
        for mark in marks:
            self.add(mark)

    def add(self, mark: Mark) -> None:
        """Adds a mark."""
        self._by_case.setdefault((mark.case_id, mark.metric.removeprefix(OWN_PREFIX)), []).append(mark)

    def matching(self, identity: Identity) -> list[Mark]:
        """Returns the marks that are of this change."""
        keys = ((case_id, identity.mark.metric.removeprefix(OWN_PREFIX)) for case_id in identity.case_ids)
        return [mark for key in keys for mark in self._by_case.get(key, ()) if identity.matches(mark)]

    def __contains__(self, identity: Identity) -> bool:
        return bool(self.matching(identity))
