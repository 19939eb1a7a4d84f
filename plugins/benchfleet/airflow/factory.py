"""A campaign DAG for each suite, and a trial DAG for each lane of each host."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from textwrap import indent
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseNotifier, CronTriggerTimetable, TriggerRule, chain, get_parsing_context

from benchfleet.airflow import names
from benchfleet.airflow.campaign_operators import DispatchOperator, PlanOperator
from benchfleet.airflow.form import form, form_of_broken_suite
from benchfleet.airflow.notify import SuiteNotifier
from benchfleet.airflow.operators import (
    AnalyseOperator,
    CooldownSensor,
    DropCachesOperator,
    LoadOperator,
    MeasuredTrainOperator,
    ProvisionHostOperator,
    RestoreHostOperator,
    ValidateOperator,
)
from benchfleet.airflow.task_context import settings_beside
from benchfleet.campaign.last_good_parse import LastGoodParse, SuiteFile, SuiteOutline, message_of
from benchfleet.errors import located
from benchfleet.settings import Settings
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_fleet, suite_files
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.suite import Suite, Target


def make_dags(dag_file: str | Path, notifiers: Sequence[BaseNotifier] = ()) -> list[DAG]:
    """Returns a DAG for each of a project's suites, and one for each lane of its hosts.

    Call it with `__file__` from a file in `dags/`. It never raises for a broken suite or fleet.
    """
    settings = settings_beside(dag_file)
    # Each task parses this file again, and needs only its own DAG.
    task_dag_id = get_parsing_context().dag_id or ""
    if task_dag_id.startswith(names.TRIAL_DAG_PREFIX):
        return [_trial_dag(task_dag_id.removeprefix(names.TRIAL_DAG_PREFIX), None)]
    if task_dag_id:
        is_ours = task_dag_id.startswith(names.CAMPAIGN_DAG_PREFIX)
        return [_dag_for_a_task(task_dag_id, settings, notifiers)] if is_ours else []
    earlier = LastGoodParse.load(settings)
    fleet = cache(partial(read_fleet, settings.include))  # A thousand hosts take a second to read.
    current = LastGoodParse(queues=earlier.queues_now(settings.include, fleet))
    dags = list(_campaign_dags(settings.include, fleet, notifiers, earlier, current))
    if current != earlier and not _only_suite():
        current.save(settings)
    return [*dags, *(_trial_dag(lane, queue) for lane, queue in current.queues.items())]


def _trial_dag(lane: str, queue: str | None) -> DAG:
    with DAG(
        names.trial_dag_id(lane),
        description=f"The trials that campaigns queue for {lane}, one at a time.",
        max_active_runs=1,
        max_consecutive_failed_dag_runs=0,  # Jobs that crash must not pause their host.
        is_paused_upon_creation=False,
        default_args={"queue": queue} if queue else {},
        tags={"benchfleet host"},
    ) as dag:
        steps = [
            ProvisionHostOperator(task_id=names.PROVISION),
            DropCachesOperator(task_id=names.DROP_CACHES),
            CooldownSensor(task_id=names.COOLDOWN),
            MeasuredTrainOperator(task_id=names.MEASURE),
        ]
        chain(*steps, RestoreHostOperator(task_id=names.RESTORE).as_teardown(on_failure_fail_dagrun=True))
        # A run takes its state from its last tasks, and restoring succeeds after a crash. This task needs no
        # worker. It is a teardown so that marking the run failed doesn't skip it.
        outcome = EmptyOperator(task_id=names.OUTCOME).as_teardown(on_failure_fail_dagrun=True)
        outcome.trigger_rule = TriggerRule.NONE_FAILED
        outcome.set_upstream(steps)
    return dag


def _only_suite() -> str | None:
    return os.environ.get(names.ONLY_SUITE_VARIABLE)


def _suite_files(include: Path, earlier: LastGoodParse) -> list[SuiteFile]:
    return earlier.read_suites([Path(only)] if (only := _only_suite()) else suite_files(include))


def _campaign_dags(
    include: Path,
    fleet: Callable[[], Fleet],
    notifiers: Sequence[BaseNotifier],
    earlier: LastGoodParse,
    current: LastGoodParse,
) -> Iterator[DAG]:
    """Yields a DAG for each suite's file, broken or not, and notes the suite's outline in `current`."""
    for path, name, suite, error in _suite_files(include, earlier):
        dag_id = names.campaign_dag_id(name)
        if suite is None:
            if path.name in earlier.suites:
                current.suites[path.name] = earlier.suites[path.name]
            outline = earlier.of_broken_suite(path)
            is_copy = outline.name != name
            yield _broken_dag(
                dag_id, path, error, _scheduling(SuiteOutline(name=name) if is_copy else outline), notifiers
            )
            continue
        outline = SuiteOutline(name=suite.name, schedule=suite.schedule, timezone=suite.timezone)
        outline.notify = [target for target in suite.notify if not target.url]
        current.suites[path.name] = outline
        try:
            params = form(suite, fleet())
            if not _only_suite():
                with located(path):
                    Campaign.plan(suite, path, fleet(), CampaignRequest(), "", datetime.now(UTC), "check")
            dag = _campaign_dag(suite, path, params, notifiers)
        except Exception as mistake:
            dag = _broken_dag(dag_id, path, message_of(path, mistake), _scheduling(outline), notifiers)
        yield dag


def _dag_for_a_task(dag_id: str, settings: Settings, notifiers: Sequence[BaseNotifier]) -> DAG:
    """Returns a running campaign's DAG, whatever has become of its files, which only planning needs."""
    earlier, folder = LastGoodParse.load(settings), settings.include / "suites"
    files = _suite_files(settings.include, earlier)
    for path, name, suite, error in files:
        if names.campaign_dag_id(name) != dag_id:
            continue
        if suite is None:
            return _broken_dag(dag_id, folder, error, {}, _with_targets(notifiers, earlier.targets_of(path)))
        # Without the form's rules. Every task checks the run's config against them, and they change when
        # someone renames a job or a host.
        defaults = {name: field.value for name, field in form(suite, Fleet()).items()}
        return _campaign_dag(suite, path, defaults, notifiers)
    error = "\n".join(file.error for file in files if file.error) or f"{folder} no longer has this suite"
    return _broken_dag(dag_id, folder, error, {}, notifiers)


def _with_targets(notifiers: Sequence[BaseNotifier], targets: Sequence[Target]) -> list[BaseNotifier]:
    return [*notifiers, *(SuiteNotifier(target, number) for number, target in enumerate(targets))]


def _campaign_dag(suite: Suite, path: Path, params: dict[str, Any], notifiers: Sequence[BaseNotifier]) -> DAG:
    with DAG(
        names.campaign_dag_id(suite.name),
        description=suite.description[:2000] or None,
        params=params,
        tags={"benchfleet"},
        **_scheduling(suite),
    ) as dag:
        _add_tasks(path, _with_targets(notifiers, suite.notify))
    return dag


def _add_tasks(path: Path, notifiers: Sequence[BaseNotifier], error: str | None = None) -> None:
    retries: dict[str, Any] = {"retries": 2, "retry_delay": timedelta(seconds=10)}
    # One at a time, so that of two runs that resume a campaign, the second sees the first.
    plan = PlanOperator(task_id=names.PLAN, suite_file=path, error=error, max_active_tis_per_dag=1, **retries)
    dispatch = DispatchOperator.partial(
        task_id=names.DISPATCH,
        map_index_template="{{ task.lane }}",
        # It lives for all of a campaign, and only Airflow's own mishaps use these up.
        retries=1000,
        retry_delay=timedelta(seconds=5),
    ).expand(lane=plan.output)
    EmptyOperator(task_id=names.NOT_CANCELLED).set_upstream(dispatch)
    # Teardowns, so that a campaign that is marked failed still loads the trials that it finished.
    last_tasks = (
        ValidateOperator(task_id=names.VALIDATE),
        LoadOperator(task_id=names.LOAD),
        AnalyseOperator(task_id=names.ANALYSE, notifiers=notifiers, **retries),
    )
    chain(dispatch, *(task.as_teardown(on_failure_fail_dagrun=True) for task in last_tasks))


def _broken_dag(
    dag_id: str, path: Path, error: str, scheduling: dict[str, Any], notifiers: Sequence[BaseNotifier]
) -> DAG:
    """Returns a DAG whose plan fails with the suite's error.

    It keeps its schedule, so that its night is red and not silent. It keeps its tasks too, since a campaign
    that is already running has the suite in XCom and goes on.
    """
    doc = f"### This suite can't run\n\n{indent(error, '    ')}"
    tags, params = {"benchfleet", "broken"}, form_of_broken_suite(error)
    with DAG(dag_id, description=error[:2000], doc_md=doc, tags=tags, params=params, **scheduling) as dag:
        _add_tasks(path, notifiers, error)
    return dag


def _scheduling(suite: Suite | SuiteOutline) -> dict[str, Any]:
    # Without `run_immediately`, a nightly that is added within 2.4 hours of its time starts at once.
    timetable = suite.schedule and CronTriggerTimetable(
        suite.schedule, timezone=suite.timezone, run_immediately=timedelta(seconds=30)
    )
    return {
        "schedule": timetable,
        "catchup": False,
        "is_paused_upon_creation": False,
        "max_active_tasks": 1024,
    }
