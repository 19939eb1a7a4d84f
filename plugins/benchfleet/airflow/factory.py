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
from benchfleet.airflow.last_good_parse import LastGoodParse, SuiteOutline, name_from_file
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
from benchfleet.errors import BadInput, located
from benchfleet.settings import Settings
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_fleet, read_suite, suite_files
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


def _read_suites(include: Path) -> tuple[dict[str, tuple[Path, Suite]], dict[Path, str]]:
    """Returns the suites that can be read, by their DAG's id, and the errors of the other files."""
    suites: dict[str, tuple[Path, Suite]] = {}
    errors = {}
    for path in [Path(only)] if (only := _only_suite()) else suite_files(include):
        try:
            suite = read_suite(path)
            first, _ = suites.setdefault(names.campaign_dag_id(suite.name), (path, suite))
            if first != path:
                raise BadInput(f"{path}: name: {first.name} is also named {suite.name!r}; rename one")
        except Exception as error:  # An import error would make every DAG from this file stale.
            errors[path] = _message(path, error)
    return suites, errors


def _message(path: Path, error: Exception) -> str:
    return str(error) if isinstance(error, BadInput) else f"{path}: {error!r}"


def _campaign_dags(
    include: Path,
    fleet: Callable[[], Fleet],
    notifiers: Sequence[BaseNotifier],
    earlier: LastGoodParse,
    current: LastGoodParse,
) -> Iterator[DAG]:
    """Yields a DAG for each suite's file, broken or not, and notes the suite's outline in `current`."""
    suites, errors = _read_suites(include)
    for dag_id, (path, suite) in suites.items():
        outline = SuiteOutline(name=suite.name, schedule=suite.schedule, timezone=suite.timezone)
        outline.notify = [target for target in suite.notify if not target.url]
        current.suites[path.name] = outline
        try:
            params = form(suite, fleet())
            if not _only_suite():
                with located(path):
                    Campaign.plan(suite, path, fleet(), CampaignRequest(), "", datetime.now(UTC), "check")
            dag = _campaign_dag(suite, path, params, notifiers)
        except Exception as error:
            dag = _broken_dag(dag_id, path, _message(path, error), _scheduling(outline), notifiers)
        yield dag
    taken = set(suites)
    for path, message in errors.items():
        outline = earlier.of_broken_suite(path)
        if path.name in earlier.suites:
            current.suites[path.name] = earlier.suites[path.name]
        dag_id = names.campaign_dag_id(outline.name)
        while dag_id in taken:
            dag_id += f".{name_from_file(path)}"
        taken.add(dag_id)
        yield _broken_dag(dag_id, path, message, _scheduling(outline), notifiers)


def _dag_for_a_task(dag_id: str, settings: Settings, notifiers: Sequence[BaseNotifier]) -> DAG:
    """Returns a running campaign's DAG, whatever has become of its files, which only planning needs."""
    suites, errors = _read_suites(settings.include)
    if dag_id in suites:
        path, suite = suites[dag_id]
        # Without the form's rules. Every task checks the run's config against them, and they change when
        # someone renames a job or a host.
        defaults = {name: field.value for name, field in form(suite, Fleet()).items()}
        return _campaign_dag(suite, path, defaults, notifiers)
    earlier, folder = LastGoodParse.load(settings), settings.include / "suites"
    named = {path: names.campaign_dag_id(earlier.of_broken_suite(path).name) for path in errors}
    likely = [message for path, message in errors.items() if named[path] == dag_id] or errors.values()
    error = "\n".join(likely) or f"{folder} no longer has this suite"
    targets = [target for path in errors if named[path] == dag_id for target in earlier.targets_of(path)]
    return _broken_dag(dag_id, folder, error, {}, _with_targets(notifiers, targets))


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
    plan = PlanOperator(
        task_id=names.PLAN, suite_file=path, error=error, retries=2, retry_delay=timedelta(seconds=10)
    )
    dispatch = DispatchOperator.partial(
        task_id=names.DISPATCH,
        map_index_template="{{ task.lane }}",
        retries=5,
        retry_delay=timedelta(seconds=10),
    ).expand(lane=plan.output)
    # Teardowns, so that a campaign that is marked failed still loads the trials that it finished.
    last_tasks = (
        ValidateOperator(task_id=names.VALIDATE),
        LoadOperator(task_id=names.LOAD),
        AnalyseOperator(task_id=names.ANALYSE, notifiers=notifiers),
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
