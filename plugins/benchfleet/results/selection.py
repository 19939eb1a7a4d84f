"""The answers about the trials that a filter selects. Each set of trials is read once, when first needed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.results.messages import Gate, change_gate, sick_host_gate
from benchfleet.results.reading import jobs_in_parts, meanings, read_results, with_metrics
from benchfleet.schema.metrics import METRICS, SPEED_AND_ENERGY, judged_metrics, own_metric
from benchfleet.stats.compare.comparison import DEFAULT_METRICS, compare
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.history.changes import Change, find_changes
from benchfleet.stats.history.gate import judge_changes, judge_hosts
from benchfleet.stats.history.histories import Histories
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.sick_hosts import SickHost, find_sick_hosts
from benchfleet.stats.trials import HISTORY_COLUMNS, as_text, prepare_trials, stand_ins, with_default_metrics
from benchfleet.store.decisions import read_annotations, read_marks
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import StoredNames, read_frame, stored_names
from benchfleet.store.warehouse.rows import Annotation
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

    def parts(self, metrics: Sequence[str] = ()) -> Iterator["Selection"]:
        """Yields the selection a few jobs at a time, so that memory is bounded however large it is.

        Each part's `histories` are read, with these metrics, while the caller works on the part before.
        """
        shared = {"stored_names": self.stored_names, "accepted": self.accepted}

        def read(jobs: list[str]) -> Selection:
            part = replace(self, wanted=self.wanted.narrowed(job=jobs))
            vars(part).update(shared)
            part._names_in_histories(metrics)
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
        """Returns the comparisons of the selected trials by one field."""
        trials, names = self.trials_with(metrics, usual)
        every_night = partial(self.every_night, names)
        return compare(
            trials, by, names, baseline, ignore, self.warehouse.unstable_pct, all_needed, every_night
        )

    def every_night(self, metrics: Sequence[str], job: str) -> pd.DataFrame:
        """Returns all of a job's prepared trials, which tell a comparison how far its nights differ."""
        wanted = Filter({"job": [job]}, until=self.wanted.until, hidden_suites=self.wanted.hidden_suites)
        if hosts := self.wanted.values.get("host"):  # A history's noise doesn't depend on its peers.
            wanted = wanted.narrowed(host=hosts)
        with self.warehouse.reading() as connection:
            wanted = wanted.with_other_job_names(connection)
        of_job, _ = replace(self, wanted=wanted, columns=HISTORY_COLUMNS).trials_with(metrics, ())
        return prepare_trials(of_job, self.warehouse.unstable_pct)

    def changes(self, metrics: Sequence[str] = (), least_pct: float = 1.0) -> list[Change]:
        """Returns the changes on the filter's hosts and dates."""
        names = self._names_in_histories(metrics)
        changes = find_changes(self._fitted, names, self.accepted, least_pct)
        return self._annotated([row for row in changes if self.shows(row.host, row.first_at)])

    def every_change(self, metrics: Sequence[str] = (), least_pct: float = 1.0) -> list[Change]:
        """Returns the changes that can be accepted: of all of `histories`, and behind a pool's moves too."""
        names = self._names_in_histories(metrics)
        return self._annotated(
            find_changes(self._fitted, names, self.accepted, least_pct, behind_moves_too=True)
        )

    def sick_hosts(
        self, least_pct: float = 3.0, least_c: float = 5.0, accepted_too: bool = False
    ) -> list[SickHost]:
        """Returns the signs of sickness on the filter's hosts and dates."""
        sick = find_sick_hosts(self._fitted, () if accepted_too else self.accepted, least_pct, least_c)
        return [row for row in sick if self.shows(row.host, row.last_at)]

    def judge_changes(
        self, metrics: Sequence[str] = (), least_pct: float = 1.0, threshold_pct: float | None = None
    ) -> tuple[list[Change], Gate]:
        """Returns `changes` and their gate. A regression fails it however long ago it began."""
        names = self._names_in_histories(metrics)
        changes, verdicts = judge_changes(self._fitted, names, self.accepted, least_pct, threshold_pct)
        verdicts = [verdict for verdict in verdicts if self.shows(verdict.host, verdict.last_at)]
        for verdict in (verdict for verdict in verdicts if verdict.regressions):
            verdict.regressions = self._annotated(verdict.regressions)
        shown = [row for row in changes if self.shows(row.host, row.first_at)]
        return self._annotated(shown), change_gate(verdicts)

    def judge_hosts(
        self, least_pct: float = 3.0, least_c: float = 5.0, drained: Collection[str] = ()
    ) -> tuple[list[SickHost], Gate]:
        """Returns `sick_hosts` and their gate, which leaves out the `drained` hosts."""
        sick, verdicts = judge_hosts(self._fitted, self.accepted, least_pct, least_c)
        sick = [row for row in sick if self.shows(row.host, row.last_at)]
        verdicts = [one for one in verdicts if self.shows(one.host, one.last_at) and one.host not in drained]
        return sick, sick_host_gate([row for row in sick if row.host not in drained], verdicts)

    def shows(self, host: str | None, at: datetime | None) -> bool:
        """Returns whether the filter allows an answer about this host at this time."""
        since = self.wanted.since
        return self.wanted.has_host(host) and (since is None or at is None or at >= since)

    def trials_with(self, metrics: Sequence[str], usual: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
        """Returns `trials` with the metrics that were asked for or else the default ones, and their names."""
        judged_metrics(metrics, self.stored_names.own)
        trials = self._with_metrics(self.trials, self.wanted, metrics or usual)
        if metrics:
            return trials, self._names_in(trials, metrics)
        # A trial that ran to its end is set beside a stopped one on the figures per step of both.
        per_step = stand_ins(trials, [*SPEED_AND_ENERGY, *usual])
        return with_default_metrics(trials, list(dict.fromkeys([*usual, *per_step])))

    def histories_with(self, metrics: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
        """Returns the same of `histories`."""
        names = self._names_in_histories(metrics)
        return (self.histories, names) if names else with_default_metrics(self.histories, SPEED_AND_ENERGY)

    def trials_on_shown_hosts(self) -> pd.DataFrame:
        """Returns the rows of `histories` on the filter's hosts."""
        hosts = self.histories["host"]
        shown = [host for host in hosts.unique() if self.wanted.has_host(as_text(host))]
        return self.histories[hosts.isin(shown)]

    @cached_property
    def _fitted(self) -> Histories:
        return Histories(self.histories)

    def _names_in_histories(self, metrics: Sequence[str]) -> list[str]:
        """Returns the names that these metrics have in `histories`, which is read again if it lacks any."""
        judged_metrics(metrics, self.stored_names.own)
        already_read = {*self._asked_metrics, *(METRICS.keys() & self.columns)}
        if more := tuple(name for name in metrics if name not in already_read):
            self._asked_metrics += more
            for cached in ("histories", "_fitted"):
                vars(self).pop(cached, None)
        return self._names_in(self.histories, metrics)

    def _names_in(self, trials: pd.DataFrame, asked: Sequence[str]) -> list[str]:
        """Returns the metrics' names. A column with no value gives way to a job's own metric of that name."""
        names = []
        for options in (meanings(name, self.stored_names) for name in asked):
            measured = (one for one in options if one.column in trials and trials[one.column].notna().any())
            names.append(next(measured, options[0]).name)
        return list(dict.fromkeys(names))

    def _with_metrics(self, trials: pd.DataFrame, wanted: Filter, names: Sequence[str]) -> pd.DataFrame:
        """Adds these metrics and the declared ones."""
        stored = self.stored_names
        metrics = dict.fromkeys(one for name in (*names, *stored.declared) for one in meanings(name, stored))
        return with_metrics(trials, self.warehouse, wanted, list(metrics), stored)

    @cached_property
    def _annotations(self) -> list[Annotation]:
        return read_annotations(self.warehouse)

    def _annotated(self, changes: list[Change]) -> list[Change]:
        return (
            [_with_annotations(row, self._annotations) for row in changes] if self._annotations else changes
        )


def _with_annotations(change: Change, annotations: Sequence[Annotation]) -> Change:
    """Returns the change with the annotations near it among its leads."""
    leads = (
        f"noted on {note.at:%Y-%m-%d}: {note.text}"
        for note in annotations
        if note.host in (None, change.host) and -_LEAD_AFTER <= change.first_at - note.at <= _LEAD_BEFORE
    )
    return replace(change, environment_changes=(*leads, *change.environment_changes))
