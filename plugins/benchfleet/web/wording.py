"""Names, units and numbers as the pages show them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pandas as pd

from benchfleet.clock import in_utc
from benchfleet.results.messages import move_in_words, step_in_words
from benchfleet.schema.metrics import metric_named
from benchfleet.stats.trials import as_text
from benchfleet.suite.base import case_name
from benchfleet.web.content import Cell, Link, Notice, Tone

SAMPLE_SOURCE = "sample"
NOT_MEASURED = "not measured"
VERDICT_TONES: dict[str, Tone] = {"rejected": "bad", "suspect": "warning", "trusted": "good"}


def metric_name(metric: str) -> str:
    found = metric_named(metric)
    return found.name if found.is_own else found.label


def has_own_unit(metric: str) -> bool:
    """Whether each trial states it."""
    return metric == "throughput" or metric_named(metric).is_own


def metric_label(metric: str, stated_unit: Any = None) -> str:
    unit = (has_own_unit(metric) and as_text(stated_unit)) or metric_named(metric).unit
    name = metric_name(metric)
    return f"{name} ({unit})" if unit and not name.endswith(" per second") else name


def digits(value: float) -> str:
    """Four significant digits, but a whole number keeps all of its own."""
    if value == 0 or 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    if 1e-6 <= abs(value) < 1000:
        return f"{value:.{3 - math.floor(math.log10(abs(value)))}f}".rstrip("0").rstrip(".")
    return f"{value:.4g}"


def byte_unit(size_bytes: float) -> tuple[str, int]:
    """Returns the largest unit of which this is at least one, and that unit's size in bytes."""
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((unit for unit in units if abs(size_bytes) >= unit[1]), ("bytes", 1))


def number(value: Any, why: str | None = None, detail: str | None = None) -> Cell:
    if pd.isna(value):
        return Cell(NOT_MEASURED, why=why or "No reason was recorded.")
    return Cell(digits(value), float(value), detail=detail)


def count(value: int, tone: Tone | None = None) -> Cell:
    """The tone applies only above zero."""
    return Cell(f"{value:,}", int(value), tone=tone if value else None)


def percent(value: float, metric: str, tone: Tone | None = None) -> Cell:
    return Cell(move_in_words(metric, value), float(value), tone=tone)


def step_cell(change: Any, tone: Tone) -> Cell:
    if change.change_pct is None:
        return Cell(step_in_words(change), detail="a difference", tone=tone)
    return percent(change.change_pct, change.metric, tone)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[Any], most: int = 3) -> str:
    """The most frequent first."""
    counts = Counter(filter(None, map(as_text, names)))
    known = sorted(counts, key=lambda name: (-counts[name], name))
    return ", ".join(known[:most]) + (f" and {len(known) - most:,} more" if len(known) > most else "")


def with_short_hashes(words: str) -> str:
    return re.sub(r"\b([0-9a-f]{10})[0-9a-f]{22,}\b", r"\1…", words)


def when(moment: Any, link: Link | None = None) -> Cell:
    if pd.isna(moment):
        return Cell("no date", "", link)
    return Cell(f"{in_utc(moment):%Y-%m-%d %H:%M}", in_utc(moment).isoformat(), link)


def name_of_case(row: Any) -> str:
    return case_name(
        as_text(row.suite), as_text(row.job), as_text(row.parameters), as_text(getattr(row, "tuning", None))
    )


def case_cell(row: Any, host: Any = None) -> Cell:
    return Cell(name_of_case(row), link=Link.to("history", case=row.case_id, host=as_text(host)))


def verdict_cell(verdict: str) -> Cell:
    return Cell(verdict, tone=VERDICT_TONES[verdict])


def sample_notice(sources: Iterable[Any]) -> list[Notice]:
    words = (
        "Suites, hosts and campaigns whose names start with “sample” are benchfleet's sample, not your "
        "results. Those with “simulated” in their names were never measured. "
        "`benchfleet sample --remove` takes them all out."
    )
    return [Notice(words)] if SAMPLE_SOURCE in set(sources) else []
