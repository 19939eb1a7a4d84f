"""Telling one failure that happened many times from different ones."""

import re
from collections.abc import Iterable
from typing import Any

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
