"""What changed in the record around a step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.stats.distinct import Distinct, group_numbers
from benchfleet.stats.histories import History
from benchfleet.stats.runs import Ints
from benchfleet.stats.trials import ENVIRONMENT, as_text, json_object

WATCHED = (*ENVIRONMENT, "gpu_name", "gpu_uuids", "gpu_count", "batch_size", "nodes")
_OF_THE_NODE = (
    *("driver_version", "cuda_version", "kernel", "python_version", "gpu_power_limit_w", "gpu_clocks_mhz"),
    *("gpu_name", "gpu_uuids", "nodes"),
)
# On a pool, these differ from night to night with the node. They have changed only if this many nights agree.
_SETTLED_NIGHTS = 10
# A step can be placed two nights out. The nearest difference is the likeliest cause.
NIGHTS_AROUND = (0, -1, 1, -2, 2)


@dataclass(frozen=True)
class EnvironmentChange:
    field: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.field}: {self.before} -> {self.after}"


class Environments:
    def __init__(self, trials: pd.DataFrame) -> None:
        self._of = Distinct(trials, WATCHED, lambda values: dict(_recorded(values))).of
        self._nodes = group_numbers(trials, ["nodes"])
        self._has_nodes = bool(self._nodes.any())

    def changes_near(self, history: History, night: int) -> tuple[EnvironmentChange, ...]:
        nearest: dict[str, EnvironmentChange] = {}
        is_pool = self._has_nodes and bool(np.ptp(self._nodes[history.rows]))
        reach = (_SETTLED_NIGHTS if is_pool else 1) + max(NIGHTS_AROUND)
        nights = {
            near: self._of_most(history.rows_of(near)) if is_pool else self._of(history.last_rows[near])
            for near in range(max(night - reach, 0), min(night + reach, len(history.levels)))
        }
        for near in (night + offset for offset in NIGHTS_AROUND if 0 < night + offset < len(history.levels)):
            new = (item for item in nights[near].items() if item not in nights[near - 1].items())
            for field, value in new if nights[near] is not nights[near - 1] else ():
                span = _SETTLED_NIGHTS if is_pool and field in _OF_THE_NODE else 1
                before, after = (
                    [nights[other].get(field) for other in range(start, start + span) if other in nights]
                    for start in (near - span, near)
                )
                usual, count = Counter(before).most_common(1)[0]
                # What was not recorded is not known to have changed.
                if (
                    usual is not None
                    and 2 * count >= len(before)
                    and value not in before
                    and usual not in after
                ):
                    nearest.setdefault(field, EnvironmentChange(field, usual, value))
        return tuple(nearest.values())

    def _of_most(self, rows: Ints) -> dict[str, str]:
        counts = Counter(item for row in rows for item in self._of(row).items())
        return {field: value for (field, value), count in counts.items() if 2 * count > len(rows)}


def _recorded(values: Any) -> Iterator[tuple[str, str]]:
    for field, value in zip(WATCHED, values, strict=True):
        if field == "commits":
            yield from ((f"commits.{name}", str(commit)) for name, commit in json_object(value).items())
        elif (known := as_text(value)) is not None:
            yield field, known
