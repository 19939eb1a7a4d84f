"""Which history each trial belongs to, across tuning, timeouts and renamed jobs.

A `case_id` never changes, so what joins or splits histories is a key of its own, `history_id`.

Trials of raw format 1, and imported ones, recorded neither their tuning nor their timeout variables. When
one is first stored, its tuning is worked out from how its host was prepared. What is still unknown is taken
from the first trial of its job that did record it, so that the job's history goes on.
"""

import json
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from benchfleet.schema.measurement import Measurement
from benchfleet.stats.nights import MEASURED_SOURCE
from benchfleet.store.warehouse.schema import DETAILS, case_statistics, first_conditions, renamed_jobs, trials
from benchfleet.suite.base import canonical_json, digest
from benchfleet.suite.case import case_id

# How raw format 1 named each setting in `preparation`, and how it worded the value.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "cpu_governor": ("cpu_governor", str),
    "turbo": ("turbo", "1".__eq__),
    "gpu_persistence": ("gpu_persistence", "1".__eq__),
    "gpu_power_limit": ("gpu_power_limit_w", float),
    "gpu_clocks": (
        "gpu_clocks_mhz",
        lambda text: dict(zip(("memory", "graphics"), map(int, text.split(",")), strict=True)),
    ),
}
_ASKED_FOR = re.compile(r"(?:Already|Set to|Not set to) (\S+)[.,:](?: |$)")


@lru_cache(maxsize=65_536)
def history_id(
    case: str, suite: str | None, job: str, parameters: str, timeout_variables: str | None, tuning: str | None
) -> str:
    """Returns a history's key. It is the `case_id`, unless the case has a timeout variable or tuning."""
    if timeouts := json.loads(timeout_variables or "[]"):
        case = case_id(
            suite,
            job,
            {name: value for name, value in json.loads(parameters).items() if name not in timeouts},
        )
    settings = json.loads(tuning or "{}")
    return digest([case, settings]) if settings else case


def note_first_conditions(connection: sa.Connection, measurements: Iterable[Measurement]) -> set[str]:
    """Stores the tuning and timeout variables of each job that records them for the first time.

    Returns those jobs' campaigns, whose trials must be placed in their histories again.
    """
    firsts: dict[tuple[str, str], Measurement] = {}
    for measurement in measurements:
        if measurement.timeout_variables is not None and measurement.suite is not None:
            firsts.setdefault((measurement.suite, measurement.job), measurement)
    campaign_ids: set[str] = set()
    for (suite, job), first in firsts.items():
        if "\0" in suite + job or connection.execute(_of_job(first_conditions, suite, job)).first():
            continue
        row = {
            "suite": suite,
            "job": job,
            "tuning": first.tuning,
            "timeout_variables": first.timeout_variables,
        }
        connection.execute(first_conditions.insert(), row)
        earlier = _of_job(case_statistics, suite, job).with_only_columns(case_statistics.c.campaign_id)
        campaign_ids.update(connection.scalars(earlier.distinct()))
    return campaign_ids


def place_in_histories(connection: sa.Connection, campaign_id: str) -> bool:
    """Fills in the history of the campaign's trials that recorded no tuning. Returns whether any changed."""
    unrecorded = trials.c.campaign_id == campaign_id, trials.c.timeout_variables.is_(None)
    names = ("case_id", "suite", "job", "parameters", "source", "tuning", "history_id")
    query = sa.select(
        *(trials.c[name] for name in names),
        first_conditions.c.tuning.label("first_tuning"),
        first_conditions.c.timeout_variables,
        sa.func.count(trials.c.duration_s).label("trials_run"),
    ).outerjoin(
        first_conditions,
        (first_conditions.c.suite == trials.c.suite) & (first_conditions.c.job == trials.c.job),
    )
    cases = connection.execute(query.where(*unrecorded).group_by(*query.selected_columns[:-1])).all()
    needs_converting = any(case.source == MEASURED_SOURCE and case.tuning is None for case in cases)
    prepared = _tuning_by_job(connection, campaign_id) if needs_converting else {}
    jobs_run = {case.job for case in cases if case.trials_run}
    has_changed = False
    for case in cases:
        tuning = case.tuning
        if tuning is None and case.source == MEASURED_SOURCE:
            is_known = case.job in prepared or case.job in jobs_run
            tuning = (
                canonical_json(prepared.get(case.job, {}))
                if is_known
                else _last_tuning(connection, case, campaign_id)
            )
        if case.first_tuning is not None and _could_be(tuning, case.first_tuning):
            tuning = case.first_tuning
        key = history_id(case.case_id, case.suite, case.job, case.parameters, case.timeout_variables, tuning)
        if (key, tuning or "{}") != (case.history_id, case.tuning or "{}"):
            of_case = trials.c.case_id == case.case_id, trials.c.source == case.source
            update = trials.update().where(
                *unrecorded, *of_case, trials.c.tuning.is_not_distinct_from(case.tuning)
            )
            connection.execute(
                update.values(history_id=key, tuning=tuning, timeout_variables=case.timeout_variables)
            )
            has_changed = True
    return has_changed


def _tuning_by_job(connection: sa.Connection, campaign_id: str) -> dict[str, dict[str, Any]]:
    """Returns the tuning that each job's hosts were prepared with.

    A setting's value is None where no host said what was asked for, as when none had that setting.
    """
    steps = DETAILS["preparation"]
    query = sa.select(trials.c.job, steps.c.action, steps.c.detail).join(
        steps, steps.c.trial_id == trials.c.trial_id
    )
    query = query.where(trials.c.campaign_id == campaign_id, steps.c.action.in_(_SETTINGS)).distinct()
    tunings: dict[str, dict[str, Any]] = {}
    for job, action, detail in connection.execute(query):
        name, parse = _SETTINGS[action]
        tunings.setdefault(job, {}).setdefault(name, None)
        if asked := _ASKED_FOR.match(detail):
            tunings[job][name] = parse(asked[1])
    return tunings


def _last_tuning(connection: sa.Connection, case: Any, campaign_id: str) -> str | None:
    """Returns a job's previous tuning, for a campaign that ran nothing of it and so prepared no host."""
    query = _of_job(case_statistics, case.suite, case.job).with_only_columns(case_statistics.c.tuning)
    earlier = query.where(case_statistics.c.campaign_id < campaign_id)  # A suite's ids are in time order.
    tuning: str | None = connection.scalar(earlier.order_by(case_statistics.c.campaign_id.desc()).limit(1))
    return tuning


def _could_be(partly_known: str | None, tuning: str) -> bool:
    """Whether a tuning agrees with all that is known of another."""
    if partly_known is None:
        return True
    known, settings = json.loads(partly_known), json.loads(tuning)
    return known.keys() == settings.keys() and all(known[name] in (None, settings[name]) for name in known)


def _of_job(table: sa.Table, suite: str, job: str) -> sa.Select[Any]:
    return table.select().where(table.c.suite == suite, table.c.job == job)


def note_renames(connection: sa.Connection, measurements: Iterable[Measurement]) -> set[str]:
    """Stores the former names that jobs give in `was`, and returns the newly joined jobs' campaigns."""
    campaign_ids: set[str] = set()
    for suite, names in dict.fromkeys((m.suite, (*m.was, m.job)) for m in measurements if m.was):
        of_suite = renamed_jobs.c.suite == suite
        first_names = {
            row.job: row.first_name for row in connection.execute(renamed_jobs.select().where(of_suite))
        }
        firsts = [first_names.get(name, name) for name in names]
        joined = {*names, *(job for job, first in first_names.items() if first in firsts)}
        if moved := {job for job in joined if first_names.get(job) != firsts[0]}:
            connection.execute(renamed_jobs.delete().where(of_suite, renamed_jobs.c.job.in_(moved)))
            rows = [{"suite": suite, "job": job, "first_name": firsts[0]} for job in moved]
            connection.execute(renamed_jobs.insert(), rows)
            summary = case_statistics.c
            earlier = sa.select(summary.campaign_id).where(summary.suite == suite, summary.job.in_(moved))
            campaign_ids.update(connection.scalars(earlier.distinct()))
    return campaign_ids


def follow_renames(connection: sa.Connection, campaign_id: str) -> bool:
    """Moves the campaign's trials into the histories that they continue. Returns whether any has moved."""
    keys = [trials.c[name] for name in ("case_id", "timeout_variables", "tuning", "history_id")]
    is_renamed = (renamed_jobs.c.suite == trials.c.suite) & (renamed_jobs.c.job == trials.c.job)
    query = sa.select(*keys, trials.c.suite, trials.c.parameters, renamed_jobs.c.first_name).distinct()
    query = query.join(renamed_jobs, is_renamed).where(
        trials.c.campaign_id == campaign_id, trials.c.job != renamed_jobs.c.first_name
    )
    has_moved = False
    for row in connection.execute(query).all():
        first_case = case_id(row.suite, row.first_name, json.loads(row.parameters))
        key = history_id(
            first_case, row.suite, row.first_name, row.parameters, row.timeout_variables, row.tuning
        )
        if key != row.history_id:
            same = (column.is_not_distinct_from(getattr(row, column.name)) for column in keys)
            connection.execute(
                trials.update().where(trials.c.campaign_id == campaign_id, *same).values(history_id=key)
            )
            has_moved = True
    return has_moved


def with_other_names(connection: sa.Connection, jobs: Collection[str]) -> list[str]:
    """Returns these jobs' names, and those that they had or got later."""
    asked = renamed_jobs.alias()
    query = sa.select(renamed_jobs.c.job).join(
        asked, (asked.c.suite == renamed_jobs.c.suite) & (asked.c.first_name == renamed_jobs.c.first_name)
    )
    return sorted({*jobs, *connection.scalars(query.where(asked.c.job.in_(jobs)))})
