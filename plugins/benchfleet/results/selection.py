"""The answers about the trials that a filter selects. Each set of trials is read once, when first needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Self

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.results.gates import Gate, sick_host_gate
from benchfleet.results.reading import (
    jobs_in_parts,
    meanings,
    read_results,
    with_metrics,
    with_watched_metrics,
)
from benchfleet.schema.metrics import (
    METRICS,
    PER_STEP_METRICS,
    SPEED_AND_ENERGY,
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
from benchfleet.store.decisions import read_annotations, read_marks
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import StoredNames, read_frame, stored_names
from benchfleet.store.warehouse.schema import campaigns

# A change can be placed two nights out, and shows first in the night after its cause.
_LEAD_BEFORE, _LEAD_AFTER = timedelta(days=3), timedelta(days=2)


@dataclass
class Selection:
    """The trials that a filter selects, with their comparisons, changes, sick hosts and gates."""

    warehouse: Warehouse
    store: Store
    wanted: Filter
    columns: Sequence[str]
    _asked_metrics: tuple[str, ...] = ()
    """Those that `histories` has beyond `columns` and the declared ones."""

    @cached_property
    def stored_names(self) -> StoredNames:
        """The names of the jobs' own metrics and of the declared ones, in the whole warehouse."""
        return stored_names(self.warehouse)

    @property
    def every_metric(self) -> list[str]:
        """Every name that `--metric` takes."""
        return [*METRICS, *(own_metric(name).name for name in self.stored_names.own)]

    @cached_property
    def accepted(self) -> list[Mark]:
        """The changes that people have accepted."""
        return read_marks(self.warehouse, "accepted")

    @cached_property
    def trials(self) -> pd.DataFrame:
        """The selected trials, without those that are set aside."""
        return read_results(self.warehouse, self.wanted, self.columns)

    @cached_property
    def histories(self) -> pd.DataFrame:
        """The selected trials with their other hosts and earlier nights, prepared for the statistics.

        A change is judged against those. The filter's hosts and `since` only choose among the answers.
        """
        with self.warehouse.reading() as connection:
            wanted = self.wanted.with_peers_and_past(connection)
        trials = read_results(self.warehouse, wanted, self.columns)
        trials = self._with_metrics(trials, wanted, self._asked_metrics)
        if trials["started_at"].hasnans:  # Only a night in which nothing ran is dated by its campaign.
            with self.warehouse.reading() as connection:
                starts = read_frame(connection, sa.select(campaigns.c.campaign_id, campaigns.c.started_at))
            by_campaign = starts.set_index("campaign_id")["started_at"]
            trials["campaign_started_at"] = by_campaign.reindex(trials["campaign_id"]).array
        return prepare_trials(trials, self.warehouse.unstable_pct)

    def parts(self, metrics: Sequence[str] = ()) -> Iterator[Self]:
        """Yields the selection a few jobs at a time, so that memory is bounded however large it is.

        Each part's `histories` are read, with these metrics, while the caller works on the part before.
        """
        shared = {"stored_names": self.stored_names, "accepted": self.accepted}

        def read(jobs: list[str]) -> Self:
            part = replace(self, wanted=self.wanted.narrowed(job=jobs))
            vars(part).update(shared)
            part._histories_having(metrics)
            return part

        # Unlike an executor, this pool doesn't keep Ctrl-C waiting for a read.
        with ThreadPool(1) as reader:
            reads = (reader.apply_async(read, [jobs]) for jobs in jobs_in_parts(self.warehouse, self.wanted))
            next_read = next(reads, None)
            while next_read:
                part, next_read = next_read.get(), next(reads, None)
                yield part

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
        return self._chosen(self._with_metrics(self.trials, self.wanted, metrics or usual), metrics, usual)

    def histories_with(
        self, metrics: Sequence[str], usual: Sequence[str] = SPEED_AND_ENERGY
    ) -> tuple[pd.DataFrame, list[str]]:
        """As `trials_with`."""
        return self._chosen(self._histories_having(metrics), metrics, usual)

    def _histories_having(self, metrics: Sequence[str]) -> pd.DataFrame:
        judged_metrics(metrics, self.stored_names.own)
        already_read = {*self._asked_metrics, *(METRICS.keys() & self.columns)}
        if more := tuple(name for name in metrics if name not in already_read):
            self._asked_metrics += more
            vars(self).pop("histories", None)
        return self.histories

    def changes(self, metrics: Sequence[str] = (), least_pct: float = 1.0) -> list[Change]:
        return self.shown(self.every_change(metrics, least_pct))

    def every_change(self, metrics: Sequence[str] = (), least_pct: float = 1.0) -> list[Change]:
        changes = find_changes(*self.histories_with(metrics), self.accepted, least_pct)
        annotations = read_annotations(self.warehouse)
        return [_with_annotations(change, annotations) for change in changes] if annotations else changes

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

    def _with_metrics(self, trials: pd.DataFrame, wanted: Filter, names: Sequence[str]) -> pd.DataFrame:
        """Adds these metrics and the declared ones."""
        stored = self.stored_names
        metrics = dict.fromkeys(one for name in (*names, *stored.declared) for one in meanings(name, stored))
        return with_metrics(trials, self.warehouse, wanted, list(metrics), stored)

    def _chosen(
        self, trials: pd.DataFrame, asked: Sequence[str], usual: Sequence[str]
    ) -> tuple[pd.DataFrame, list[str]]:
        """A column with no value in these trials gives way to the job's own metric of that name."""
        if not asked:
            stand_ins = [new for name, new in PER_STEP_METRICS.items() if name in (*SPEED_AND_ENERGY, *usual)]
            by_step = trials.reindex(columns=["duration_s", *stand_ins])
            by_step = by_step[by_step["duration_s"].isna()]
            return with_watched_metrics(trials, [*usual, *by_step.dropna(axis="columns", how="all").columns])
        names = []
        for options in (meanings(name, self.stored_names) for name in asked):
            measured = (one for one in options if one.column in trials and trials[one.column].notna().any())
            names.append(next(measured, options[0]).name)
        return trials, list(dict.fromkeys(names))

    def shows(self, host: str | None, at: datetime | None) -> bool:
        since = self.wanted.since
        return self.wanted.has_host(host) and (since is None or at is None or at >= since)


def _with_annotations(change: Change, annotations: Sequence[Annotation]) -> Change:
    """Returns the change with the annotations near it among its leads."""
    leads = (
        f"noted on {note.at:%Y-%m-%d}: {note.text}"
        for note in annotations
        if note.host in (None, change.host) and -_LEAD_AFTER <= change.first_at - note.at <= _LEAD_BEFORE
    )
    return replace(change, environment_changes=(*leads, *change.environment_changes))
