"""The latest of a job's output, and when each piece came, for recognising its format and then reading it."""

from __future__ import annotations

from collections import deque

from benchfleet.suite.job import ParserName
from benchfleet.trial.parsers.recognise import recognise_parser

_LIMIT_BYTES = 2**20
_OVERHEAD_BYTES = 100  # Of each piece.


class Backlog:
    def __init__(self) -> None:
        self.pieces: deque[tuple[bytes, float | None]] = deque()
        self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._size_bytes > _LIMIT_BYTES

    def add(self, lines: bytes, arrived_s: float | None) -> None:
        if self.is_full:
            while self._size_bytes > _LIMIT_BYTES // 2:
                self._size_bytes -= len(self.pieces.popleft()[0]) + _OVERHEAD_BYTES
        self.pieces.append((lines, arrived_s))
        self._size_bytes += len(lines) + _OVERHEAD_BYTES

    def recognised(self) -> ParserName | None:
        return recognise_parser(b"".join(lines for lines, _ in self.pieces).decode(errors="replace"))
