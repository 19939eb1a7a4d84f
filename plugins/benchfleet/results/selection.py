"""The answers about the trials that a filter selects. Each set of trials is read once, when first needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.results.gates import Gate, sick_host_gate
from benchfleet.results.reading import meanings, read_results, watched, with_declarations, with_stored
from benchfleet.results.remarks import read_annotations, with_leads
from benchfleet.schema.metrics import (
    METRICS,
    PER_STEP_METRICS,
    SPEED_AND_ENERGY,
    Metric,
    judged_metrics,
    own_metric,
)
from benchfleet.schema.remarks import Annotation
from benchfleet.stats.compare.comparison import DEFAULT_METRICS, compare
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change, find_changes
from benchfleet.stats.history.gate import Coverage, Threshold, coverage
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.sick_hosts import SYMPTOMS, SickHost, find_sick_hosts
from benchfleet.stats.trials import as_text, prepare_trials
from benchfleet.store.decisions import read_marks
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import StoredNames, stored_names
from benchfleet.store.warehouse.schema import campaigns


@dataclass
class Selection:
    warehouse: Warehouse
    store: Store
    wanted: Filter
    columns: Sequence[str]
    _in_histories: list[str] = field(default_factory=list)
    """The metrics that were asked for, and are not among `columns`."""

    @cached_property
    def stored_names(self) -> StoredNames:
        return stored_names(self.warehouse)

    @property
    def every_metric(self) -> list[str]:
        return [*METRICS, *(own_metric(name).name for name in self.stored_names.own)]

    @cached_property
    def trials(self) -> pd.DataFrame:
        return read_results(self.warehouse, self.wanted, self.columns)

    @cached_property
    def histories(self) -> pd.DataFrame:
        """The other hosts and earlier nights too. Hosts and `since` only choose among the answers."""
        with self.warehouse.reading() as connection:
            wanted = self.wanted.with_peers_and_past(connection)
        return self.as_histories(self.stored_trials(wanted))

    def stored_trials(self, wanted: Filter) -> pd.DataFrame:
        """Nothing in a row depends on another trial."""
        trials = read_results(self.warehouse, wanted, self.columns)
        return with_stored(trials, self.warehouse, wanted, self._meant(self._in_histories), self.stored_names)

    def as_histories(self, stored_trials: pd.DataFrame) -> pd.DataFrame:
        trials = with_declarations(stored_trials, self._meant(self._in_histories), self.stored_names)
        if trials["started_at"].hasnans:  # Only a night in which nothing ran is dated by its campaign.
            trials["campaign_started_at"] = self._campaign_starts.reindex(trials["campaign_id"]).array
        return prepare_trials(trials, self.warehouse.unstable_pct)

    @cached_property
    def _campaign_starts(self) -> "pd.Series[Any]":
        with self.warehouse.reading() as connection:
            rows = connection.execute(sa.select(campaigns.c.campaign_id, campaigns.c.started_at))
            return pd.to_datetime(pd.Series({row.campaign_id: row.started_at for row in rows}), utc=True)

    @cached_property
    def _annotations(self) -> list[Annotation]:
        return read_annotations(self.warehouse)

    @cached_property
    def accepted(self) -> list[Mark]:
        return read_marks(self.warehouse, "accepted")

    def compare(
        self,
        by: str,
        metrics: Sequence[str] = (),
        baseline: str | None = None,
        ignore: Sequence[str] = (),
        all_needed: bool = False,
        usual: Sequence[str] = DEFAULT_METRICS,
    ) -> list[Comparison]:
        trials, names = self.trials_with(metrics, usual)
        return compare(trials, by, names, baseline, ignore, self.warehouse.unstable_pct, all_needed)

    def trials_with(self, metrics: Sequence[str], usual: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
        """With the metrics asked for, or else the usual and the declared ones. Also those metrics' names."""
        judged_metrics(metrics, self.stored_names.own)
        meant, stored = self._meant(metrics or usual), self.stored_names
        trials = with_stored(self.trials, self.warehouse, self.wanted, meant, stored)
        return self._chosen(with_declarations(trials, meant, stored), metrics, usual)

    def histories_with(
        self, metrics: Sequence[str], usual: Sequence[str] = SPEED_AND_ENERGY
    ) -> tuple[pd.DataFrame, list[str]]:
        """As `trials_with`."""
        return self._chosen(self._histories_having(metrics), metrics, usual)

    def _histories_having(self, metrics: Sequence[str]) -> pd.DataFrame:
        judged_metrics(metrics, self.stored_names.own)
        has_them = {*self._in_histories, *(METRICS.keys() & self.columns)}
        if more := [name for name in metrics if name not in has_them]:
            self._in_histories += more
            vars(self).pop("histories", None)
        return self.histories

    def changes(self, metrics: Sequence[str] = (), least_pct: float = 1.0) -> list[Change]:
        return self.shown(self.every_change(metrics, least_pct))

    def every_change(self, metrics: Sequence[str] = (), least_pct: float = 1.0) -> list[Change]:
        return self.changes_in(self._histories_having(metrics), metrics, least_pct)

    def changes_in(
        self, histories: pd.DataFrame, metrics: Sequence[str] = (), least_pct: float = 1.0
    ) -> list[Change]:
        found = find_changes(*self._chosen(histories, metrics, SPEED_AND_ENERGY), self.accepted, least_pct)
        return with_leads(found, self._annotations) if self._annotations else found

    def shown(self, changes: Sequence[Change]) -> list[Change]:
        return [row for row in changes if self.shows(row.host, row.first_at)]

    def sick_hosts(
        self, least_pct: float = 3.0, least_c: float = 5.0, accepted_too: bool = False
    ) -> list[SickHost]:
        found = find_sick_hosts(self.histories, () if accepted_too else self.accepted, least_pct, least_c)
        return [row for row in found if self.shows(row.host, row.last_at)]

    def coverage(
        self, metrics: Sequence[str] = (), threshold: Threshold | None = None, all_needed: bool = False
    ) -> list[Coverage]:
        found = coverage(*self.histories_with(metrics), threshold, all_needed)
        return [row for row in found if self.shows(row.host, row.last_at)]

    def sick_host_gate(self, sick: Sequence[SickHost]) -> Gate:
        trials, names = self.histories_with(list(SYMPTOMS))
        changes = find_changes(trials, names, self.accepted, by_node=True)
        cases = coverage(trials, names, by_node=True)
        return sick_host_gate(sick, changes, [row for row in cases if self.shows(row.host, row.last_at)])

    def trials_on_shown_hosts(self) -> pd.DataFrame:
        hosts = self.histories["host"]
        return self.histories[
            hosts.isin([host for host in hosts.unique() if self.wanted.has_host(as_text(host))])
        ]

    def _meant(self, names: Sequence[str]) -> list[Metric]:
        """These and the declared ones."""
        stored = self.stored_names
        return list(
            dict.fromkeys(one for name in (*names, *stored.declared) for one in meanings(name, stored))
        )

    def _chosen(
        self, trials: pd.DataFrame, asked: Sequence[str], usual: Sequence[str]
    ) -> tuple[pd.DataFrame, list[str]]:
        """A column with no value in these trials gives way to the job's own metric of that name."""
        if not asked:
            stand_ins = [new for name, new in PER_STEP_METRICS.items() if name in (*SPEED_AND_ENERGY, *usual)]
            by_step = trials.reindex(columns=["duration_s", *stand_ins])
            by_step = by_step[by_step["duration_s"].isna()]
            return watched(trials, [*usual, *by_step.dropna(axis="columns", how="all").columns])
        names = []
        for options in (meanings(name, self.stored_names) for name in asked):
            measured = (one for one in options if one.column in trials and trials[one.column].notna().any())
            names.append(next(measured, options[0]).name)
        return trials, list(dict.fromkeys(names))

    def shows(self, host: str | None, at: datetime | None) -> bool:
        since = self.wanted.since
        return self.wanted.has_host(host) and (since is None or at is None or at >= since)
