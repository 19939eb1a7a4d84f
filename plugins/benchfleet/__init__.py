"""Benchmarks ML training on a fleet of GPU hosts, with Apache Airflow."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchfleet.results.results import Results

__all__ = ["Results"]


def __getattr__(name: str) -> type[Results]:
    """Imports `Results` on first use, since hosts import this package too and have no pandas."""
    if name != "Results":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from benchfleet.results.results import Results

    return Results
