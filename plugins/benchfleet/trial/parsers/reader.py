"""From a job's output to events. Measuring and importing both read through this."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser, Unreadable
from benchfleet.trial.parsers.lines import Line, Lines

_MAX_RANKS = 20_000


class EventReader:
    def __init__(self, parser: Parser) -> None:
        self._parser, self.lines = parser, Lines(parser.marker).split
        self.marker = parser.marker.encode()
        self._first_rank: str | None = None
        self._ranks: set[str] = set()
        self._labels_take_turns = self._has_rank_0 = self._has_unround_rank = False

    def events(self, line: Line) -> Iterator[Event]:
        """Raises as `Parser.parse` does, after yielding whatever could be read."""
        if not self._parser.hears_every_rank and not self._is_first_rank(line.rank):
            return
        try:
            events = self._parser.parse(self._parser.wording(line))
        except Unreadable as error:
            yield from (self._with_rank(event, line) for event in error.events)
            raise
        yield from (self._with_rank(event, line) for event in events)

    def _is_first_rank(self, rank: str | None) -> bool:
        """One process's lines can have more labels or fewer, as PyTorch adds its own to some."""
        first = self._first_rank
        return rank is None or first is None or rank.startswith(first) or first.startswith(rank)

    def _with_rank(self, event: Event, line: Line) -> Event:
        # A parameter server prints its version and never trains, so that doesn't make it the rank to follow.
        version = event.framework_version
        if line.rank is None or (version and event == Event(framework_version=version)):
            return event
        self._first_rank = self._first_rank or line.rank
        # `train: ` and `eval: ` take turns too, but the hosts of a cluster are numbered.
        if not self._parser.hears_every_rank or not re.search(r"\d", line.rank):
            return event
        if len(self._ranks) < _MAX_RANKS:
            self._ranks.add(line.rank)
        # A label that never comes back after another is the job's own count, of epochs or steps.
        self._labels_take_turns |= line.rank == self._first_rank and len(self._ranks) > 1
        may_be_rank = self._may_be_rank(line.rank)
        is_rank = line.rank in self._ranks and (line.is_tagged or (may_be_rank and self._labels_take_turns))
        return replace(event, rank=line.rank) if is_rank else event

    def _may_be_rank(self, label: str) -> bool:
        """Steps such as `10: ` and `20: ` come back in each epoch. Ranks start at 0, and aren't all round."""
        if not (number := label.rstrip("/")).isdecimal():
            return True
        self._has_rank_0 |= int(number) == 0
        self._has_unround_rank |= int(number) % 5 != 0
        return self._has_rank_0 and self._has_unround_rank
