"""Trial by trial: one trial, a campaign's, a host's, the cases that they belong to, and those to compare."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sa
from sqlalchemy.sql.util import ClauseAdapter

from benchfleet.errors import NotFound
from benchfleet.results.filters import NO_VALUE, Condition, Filter
from benchfleet.results.selection import Selection
from benchfleet.results.views.view import View, newest_first, within_dates
from benchfleet.schema.measurement import Result
from benchfleet.schema.outcome import ExperimentRecord
from benchfleet.stats.compare.matching import (
    COMES_WITH,
    ONLY_COMPARED_BY,
    SHORT_NAMES,
    UNSET,
    fields_of,
    is_replaced_by_parameter,
)
from benchfleet.stats.trials import COLUMNS, ENVIRONMENT, HARDWARE, as_text, json_object, prepare_trials
from benchfleet.store.warehouse.histories import with_other_names
from benchfleet.store.warehouse.load import batched
from benchfleet.store.warehouse.schema import (
    DETAILS,
    EXPERIMENT_ROWS,
    campaigns,
    case_statistics,
    experiments,
    trials,
)
from benchfleet.suite.base import case_name

LIKELIEST_FIELDS = ("framework", "precision", "gpu_name", "batch_size", "gpu_count", "wrapper", "host")
"""The columns that people most often compare by."""
# By campaign, every night of every case on every host is a side.
_MOST_SIDES = 20_000
_CASE_NAMES = ("suite", "job", "parameters", "source")
_TIMED = (
    *("trial_id", "case_id", *_CASE_NAMES, "host", "started_at"),
    *("status", "duration_s", "step_time_p50_s", "stopped_when_measured"),
)
_HARDWARE = ("gpu_name", "gpu_uuids", "driver_version", "cpu_name", "cpu_count", "memory_bytes", "kernel")


def find_trial(view: View, trial_id: str | None) -> Any:
    """Returns a trial's row, which has the fields of `Result` and `reasons_id`."""
    if not (rows := view.rows(trials.select().where(trials.c.trial_id == (trial_id or "")))):
        raise NotFound(f"the warehouse has no trial {trial_id!r}; choose one from Last night or History")
    return rows[0]


def trial_details(view: View, trial: Result) -> dict[str, list[Any]]:
    """Returns the rows of each list in a trial's measurement, such as `findings` and `phases`."""
    return {
        name: view.rows(table.select().where(table.c.trial_id == trial.trial_id).order_by(table.c.position))
        for name, table in DETAILS.items()
    }


def read_findings(view: View, trial_ids: Iterable[str], verdict: str) -> Iterator[Any]:
    """Yields the findings that gave these trials a verdict, each with its `trial_id` and `host`."""
    findings = DETAILS["findings"]
    query = sa.select(findings, trials.c.host).join(trials, trials.c.trial_id == findings.c.trial_id)
    query = query.where(findings.c.verdict == verdict).order_by(findings.c.trial_id)
    for batch in batched(trial_ids, 5000):
        yield from view.rows(query.where(findings.c.trial_id.in_(batch)))


def count_trials(view: View, wanted: Filter) -> int:
    """Returns how many trials match."""
    return int(view.rows(sa.select(sa.func.count(trials.c.trial_id)).where(*view.conditions(wanted)))[0][0])


def campaign_trials(view: View, campaign_id: str) -> list[Result]:
    """Returns the names, times and endings of a campaign's trials, the least trusted first."""
    query = sa.select(*trials.c[(*_TIMED, "status_reason", "verdict", "set_aside", "repetition")])
    query = query.where(trials.c.campaign_id == campaign_id)
    return view.rows(query.order_by(trials.c.verdict, trials.c.started_at))


def trials_beside(view: View, trial: Result) -> list[Result]:
    """Returns a recent trusted trial of this one's job for each case, host and campaign, its own first."""
    query = sa.select(*trials.c[(*_TIMED, "campaign_id")]).filter_by(job=trial.job, verdict="trusted")
    query = query.where(trials.c.trial_id != trial.trial_id, trials.c.set_aside.is_distinct_from("warmup"))
    query = newest_first(query).limit(1000)
    rows = [*view.rows(query.filter_by(case_id=trial.case_id, host=trial.host)), *view.rows(query)]
    return list({(row.case_id, row.host, row.campaign_id): row for row in rows}.values())


def read_experiments(view: View, campaign_id: str | None = None) -> list[Any]:
    """Returns the finished experiments, or one, with `started_at`, the newest first."""
    query = sa.select(experiments, campaigns.c.started_at).where(
        experiments.c.campaign_id == campaigns.c.campaign_id,
        sa.true() if campaign_id is None else campaigns.c.campaign_id == campaign_id,
    )
    return view.rows(query.order_by(campaigns.c.started_at.desc()))


def experiment_rows(view: View, experiment: ExperimentRecord) -> list[Any]:
    """Returns an experiment's rows of `ab_results`, `bisect_results` or `tune_results`."""
    table = EXPERIMENT_ROWS[experiment.kind]
    return view.rows(table.select().filter_by(campaign_id=experiment.campaign_id).order_by(table.c.position))


class HostTrials(NamedTuple):
    """What a host has lately run, and what it hasn't."""

    recent: Sequence[Any]
    """The id, start, status, verdict and hardware of its newest trials, the newest first."""
    not_run: Sequence[str | None]
    """Why each trial that was due since then never started, unless someone cancelled it."""


def host_trials(view: View, wanted: Filter, hosts: Iterable[str], most: int) -> dict[str, HostTrials]:
    """Returns each host's `most` newest matching trials, and those that it hasn't run since.

    Excluded trials are left out. Warm-ups and experiments stay, as they say as much of a host as any.
    """
    dated = newest_first(sa.select(*trials.c[("trial_id", "started_at", "status", "verdict", *_HARDWARE)]))
    undated = sa.select(trials.c.status_reason).join(
        campaigns, campaigns.c.campaign_id == trials.c.campaign_id
    )
    undated = undated.where(trials.c.started_at.is_(None), campaigns.c.cancelled.is_not(True)).order_by(
        campaigns.c.started_at.desc()
    )
    due_at = sa.func.coalesce(campaigns.c.finished_at, campaigns.c.started_at)
    dated = dated.where(*within_dates(wanted, trials.c.started_at))
    undated = undated.where(*within_dates(wanted, campaigns.c.started_at, due_at))
    matching, by_host = view.conditions(replace(wanted.without("host"), since=None, until=None)), {}
    with view.results.warehouse.reading() as connection:
        for host in hosts:
            on_host = [*matching, trials.c.host == host, trials.c.set_aside.is_distinct_from("excluded")]
            recent = connection.execute(dated.where(*on_host).limit(most)).all()
            is_later = due_at > recent[0].started_at if recent else sa.true()
            by_host[host] = HostTrials(recent, connection.scalars(undated.where(*on_host, is_later)).all())
    return by_host


class CaseOnHost(NamedTuple):
    """How often a case has run on one host, in one history."""

    case_id: str
    history_id: str
    tuning: str | None
    host: str | None
    trials: int
    trusted_trials: int
    last_at: datetime | None
    suite: str | None
    job: str
    parameters: str
    source: str


def cases_on_hosts(view: View, wanted: Filter) -> list[CaseOnHost]:
    """Returns the counts of the matching trials, for each case, history and host."""
    table, conditions = shortest_table(view, wanted)
    totals: tuple[sa.ColumnElement[int], ...]
    if table is trials:
        totals = (sa.func.count(), sa.func.count().filter(trials.c.verdict == "trusted"))
    else:
        totals = tuple(sa.func.sum(sa.cast(table.c[n], sa.Integer)) for n in ("trials", "trusted_trials"))
    keys = table.c["case_id", "history_id", "tuning", "host"]
    counts = (
        sa.select(*keys, *totals, sa.func.max(table.c.started_at)).where(*conditions).group_by(*keys).cte()
    )
    # The names are looked up once a case: grouping by four more texts takes longer than the counting.
    summary = case_statistics.alias()
    first = sa.select(summary).where(summary.c.case_id == counts.c.case_id).order_by(summary.c.started_at)
    lookups = (first.with_only_columns(summary.c[name]).limit(1).label(name) for name in _CASE_NAMES)
    names = sa.select(counts.c.case_id, *lookups).group_by(counts.c.case_id).subquery()
    named = sa.select(counts, *names.c[_CASE_NAMES]).join(names, names.c.case_id == counts.c.case_id)
    with view.results.warehouse.reading() as connection:
        return list(map(CaseOnHost._make, connection.execute(named)))


def shortest_table(view: View, wanted: Filter, *more_fields: str) -> tuple[sa.Table, list[Condition]]:
    """Returns the nights' summaries if they have these fields, or else the trials, and the conditions."""
    fields = {SHORT_NAMES.get(name, name) for name in (*wanted.values, *more_fields)}
    if wanted.since or wanted.until or fields & (set(trials.c.keys()) - set(case_statistics.c.keys())):
        return trials, view.counting(wanted)
    adapter = ClauseAdapter(case_statistics, adapt_on_names=True)
    return case_statistics, [adapter.traverse(condition) for condition in view.conditions(wanted)]


def histories_of(view: View, wanted: Filter, case_id: str) -> tuple[list[str], Filter]:
    """Returns the histories that a case has been in, one for each tuning, and a filter for their cases."""
    summary = case_statistics.c
    rows = view.rows(sa.select(summary.job, summary.history_id).where(summary.case_id == case_id).distinct())
    history_ids = [row.history_id for row in rows]
    with view.results.warehouse.reading() as connection:
        jobs = with_other_names(connection, {row.job for row in rows})
        wanted = wanted.with_other_job_names(connection)
    query = sa.select(summary.case_id).where(summary.job.in_(jobs), summary.history_id.in_(history_ids))
    case_ids = [row.case_id for row in view.rows(query.distinct())]
    return history_ids, wanted.narrowed(case_id=case_ids or [case_id])


@dataclass(frozen=True)
class Limits:
    """How much one page compares. A side is the trials of one case and host that share a value."""

    trials: int = 2000
    sides: int = 60
    sides_with_every_metric: int = 20
    """Each side costs a test for every metric."""
    campaigns: int = 8


class Compared(NamedTuple):
    """The trials that a page compares, and how they were narrowed to keep within its limits."""

    selection: Selection
    narrowed_to: list[str]
    cut_at: datetime | None
    has_many_sides: bool


def fields_to_compare(view: View, wanted: Filter, limits: Limits) -> dict[str, bool]:
    """Returns each field of the newest trials, the likeliest first, and whether a job's runs differ in it."""
    results = view.newest(wanted, COLUMNS, limits.trials // 2)[0].trials
    if results.empty:
        return {}
    fields = fields_of(prepare_trials(results))
    varies = (fields.groupby(["suite", "job"]).nunique() > 1).any().to_dict()
    stated = [name for name in fields.columns if (fields[name] != UNSET).any()]
    parameters = [name for name in stated if name not in COLUMNS]
    order = [*(name for name in LIKELIEST_FIELDS if name in stated), *parameters, "campaign_id", *stated]
    return {name: bool(varies.get(name)) and name != "repetition" for name in order}


def trials_to_compare(
    view: View, wanted: Filter, by: str, baseline: str | None, ignore: Sequence[str], limits: Limits
) -> Compared:
    """Returns the matching trials, or as many as the limits allow.

    It narrows to one job, host and case in turn, which keeps like trials together. Each is the newest that
    has the baseline and another value of `by`, if any has.
    """
    by, narrowed_to = SHORT_NAMES.get(by, by), []
    fields = [name for name in ("job", "host") if name not in (by, *COMES_WITH.get(by, ()), *ignore)]
    if by in (*HARDWARE, *ENVIRONMENT, *ONLY_COMPARED_BY) and not ignore:
        fields.append("case_id")
    fields = [name for name in fields if len(wanted.values.get(name, ())) != 1]
    newest = newest_first(sa.select(*trials.c["case_id", "host"]))
    sides: dict[Any, str] = {}
    for position, field in enumerate(fields):
        rows = view.rows(newest.where(*view.counting(wanted)).limit(limits.trials + 1))
        if len(rows) <= limits.trials and len(set(rows)) <= limits.sides:
            break
        sides = sides or _sides(view, wanted, by)
        side = _newest_comparable(sides, fields[position:], baseline)
        value = getattr(side, field) or NO_VALUE
        sides = {row: of_by for row, of_by in sides.items() if getattr(row, field) == getattr(side, field)}
        wanted = wanted.narrowed(**{field: [value]})
        name = case_name(side.suite, side.job, side.parameters)
        narrowed_to.append(f"case {name}" if field == "case_id" else f"{field} {value}")
    selection, cut_at = view.newest(wanted, (*COLUMNS, "reasons_id"), limits.trials)
    values = set((sides or _sides(view, wanted, by)).values()) if cut_at and by != "campaign_id" else set()
    # One value's trials may all be older than the others'.
    if 1 < len(values) <= limits.sides and not values <= set(fields_of(selection.trials).get(by, ())):
        most = max(limits.trials // len(values), 1)
        parts = (
            view.newest(wanted.narrowed(**{by: [one]}), selection.columns, most)[0] for one in sorted(values)
        )
        frames = pd.concat([part.trials for part in parts])
        selection = replace(selection, wanted=wanted)
        selection.trials, cut_at = frames.drop_duplicates("trial_id", ignore_index=True), None
        narrowed_to.append(f"the newest {most:,} trials of each {by}")
    results = selection.trials
    if by == "campaign_id":  # Every night adds another.
        ordered = results.sort_values("started_at", ascending=False)["campaign_id"].unique()
        if len(ordered) > limits.campaigns:
            results = results[results["campaign_id"].isin(ordered[: limits.campaigns])]
            narrowed_to.append(f"the newest {limits.campaigns} campaigns")
    side_count = len(results.drop_duplicates(list({"case_id", "host", by} & set(results.columns))))
    selection.trials = results
    return Compared(selection, narrowed_to, cut_at, side_count > limits.sides_with_every_metric)


def _sides(view: View, wanted: Filter, by: str) -> dict[Any, str]:
    """Returns the value of `by` for each row of a case, a host and such a value, the newest first."""
    table, conditions = shortest_table(view, wanted, by)
    keys = table.c[tuple({"suite", "job", "parameters", "host", "case_id", by} & set(table.c.keys()))]
    query = sa.select(*keys).where(*conditions, table.c.started_at.is_not(None)).group_by(*keys)

    def value(row: Any) -> str:
        parameters = json_object(row.parameters) if is_replaced_by_parameter(by) else {}
        return as_text(parameters.get(by.removeprefix("parameters."), row._asdict().get(by))) or NO_VALUE

    newest = query.order_by(sa.func.max(table.c.started_at).desc()).limit(_MOST_SIDES)
    return {row: value(row) for row in view.rows(newest)}


def _newest_comparable(sides: Mapping[Any, str], fields: Sequence[str], baseline: str | None) -> Any:
    """Returns the newest side that shares these fields, or the first few, with the baseline and another."""
    for count in range(len(fields), 0, -1):
        key, values = attrgetter(*fields[:count]), dict[Any, set[str]]()
        for side, value in sides.items():
            values.setdefault(key(side), set()).add(value)
        for side in sides:
            if len(values[key(side)]) > 1 and baseline in (None, *values[key(side)]):
                return side
    return next((side for side, value in sides.items() if value == baseline), next(iter(sides)))
