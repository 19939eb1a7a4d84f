"""The table of nccl-tests, or of rccl-tests. The throughput is the bus bandwidth of the largest message."""

from __future__ import annotations

import re
from typing import NamedTuple

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_MESSAGE = re.compile(r" *(\d+) +\d+ +[a-z]\w*(?: +[a-z]+(?= |$))?")
_ROOT = re.compile(r" +-?\d+(?![\d.])")
_FIGURES = re.compile(rf" +({_NUMBER}) +({_NUMBER}) +({_NUMBER}) +({_NUMBER}|N/A)(?= |$)")
_FOOTER = re.compile(rf"# (Out of bounds values|Avg bus bandwidth) *: ({_NUMBER})")


class _Row(NamedTuple):
    size_bytes: int
    time_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float


class NcclTests(Parser):
    """Reads the smallest and the largest message's rows, and whether any result was wrong."""

    def __init__(self) -> None:
        self._has_root = self._counts_wrong = True
        self._size_bytes: int | None = None
        """The size in a row whose figures are yet to come. NCCL's own logging can land in between."""
        self._smallest: _Row | None = None
        self._largest: _Row | None = None
        self._means: list[float] = []
        self._is_wrong = False

    def parse(self, line: str) -> list[Event]:
        if footer := _FOOTER.search(line):
            if footer[1].startswith("Avg"):
                self._means = [*self._means[:1], float(footer[2])]
            else:
                self._is_wrong |= float(footer[2]) > 0
        elif "algbw" in line and "busbw" in line:
            # Early versions have `error` in place of `#wrong`: the largest rounding error, which is harmless.
            self._has_root, self._counts_wrong = "root" in line, "#wrong" in line
        elif message := _MESSAGE.match(line):
            self._size_bytes, rest = int(message[1]), line[message.end() :]
            root = _ROOT.match(rest) if self._has_root else None
            self._figures(rest[root.end() :] if root else rest)
        else:
            self._figures(f" {line}")
        return []

    def finish(self) -> list[Event]:
        if self._is_wrong:
            evidence = "nccl-tests found wrong values in what the collective returned."
            return [Event(caveat=evidence, fault=evidence)]
        if not (self._smallest and self._largest):
            return []
        if not (busbw_gb_per_s := self._largest.busbw_gb_per_s):
            return [Event(caveat="The bus bandwidth is 0, as it is for one rank, or a build without MPI.")]
        if len(self._means) > 1:
            return [Event(caveat="The job ran several tests, and their bandwidths can't be mixed.")]
        metrics = {"algbw_gb_per_s": self._largest.algbw_gb_per_s, "smallest_time_us": self._smallest.time_us}
        if self._means:
            metrics["mean_busbw_gb_per_s"] = self._means[0]
        return [Event(throughput=busbw_gb_per_s, throughput_unit="GB/s", final=True, metrics=metrics)]

    def _figures(self, text: str) -> None:
        if self._size_bytes is None or not (out_of_place := _FIGURES.match(text)):
            return
        row, self._size_bytes = _Row(self._size_bytes, *map(float, out_of_place.groups()[:3])), None
        both = _FIGURES.findall(text)
        if self._counts_wrong and len(text.split()) == 8:
            self._is_wrong |= any(wrong != "N/A" and float(wrong) >= 1 for *_, wrong in both)
        if row.size_bytes and (not self._smallest or row.size_bytes < self._smallest.size_bytes):
            self._smallest = row
        if not self._largest or row.size_bytes > self._largest.size_bytes:
            self._largest = row
