"""Whose history a step is in."""

from functools import cached_property
from typing import NamedTuple

import pandas as pd

from benchfleet.stats.distinct import Distinct
from benchfleet.stats.marks import Identity, Mark, Scope
from benchfleet.stats.steps import Step
from benchfleet.stats.trials import as_text


class TrialNames(NamedTuple):
    history_id: str
    case_id: str
    suite: str | None
    job: str
    parameters: str | None
    tuning: str | None
    host: str | None
    nodes: str | None
    gpu_name: str | None
    gpu_uuids: str | None

    @property
    def machine(self) -> tuple[str | None, str | None]:
        return self.host, self.nodes


class Names(Distinct[TrialNames]):
    def __init__(self, trials: pd.DataFrame) -> None:
        super().__init__(trials, TrialNames._fields, lambda values: TrialNames._make(map(as_text, values)))

    def identity(self, step: Step, scope: Scope, of_node: bool = False) -> Identity:
        history = step.history
        own, first_at = self.of(history.first_rows[step.night]), history.started_at(step.night)
        mark = Mark(
            own.case_id,
            own.host,
            history.metric.name,
            first_at,
            step.change_pct,
            scope,
            step.provisional,
            own.tuning,
            step.values[1] - step.values[0],
            own.nodes if of_node else None,
        )
        return Identity(mark, *step.span, self._case_ids[own.history_id])

    @cached_property
    def _case_ids(self) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for history_id, case_id in {(row[0], row[1]) for row in self.rows}:
            found[history_id] = found.get(history_id, frozenset()) | {case_id}
        return found
