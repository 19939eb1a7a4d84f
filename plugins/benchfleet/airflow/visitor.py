"""A user of Airflow's API server: their rights, and campaigns' runs as Airflow's database has them."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import sqlalchemy as sa
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.log.log_reader import TaskLogReader
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

from benchfleet.airflow import names
from benchfleet.campaign.dispatch import awaited_trial
from benchfleet.schema.outcome import HostProgress
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.web.visitor import Right, Run, Visitor

# What Airflow's own API asks for, to show a DAG, read a task's log, mark a run and trigger one.
_NEEDS: dict[Right, tuple[Any, DagAccessEntity | None]] = {
    "results": ("GET", None),
    "output": ("GET", DagAccessEntity.TASK_LOGS),
    "cancel": ("PUT", DagAccessEntity.RUN),
    "resume": ("POST", DagAccessEntity.RUN),
}
_LOG_LINES = 60


class AirflowVisitor(Visitor):
    def __init__(self, user: Any) -> None:
        self._user = user

    def may(self, right: Right, suite: str) -> bool:
        dag_id, (method, entity) = names.campaign_dag_id(suite), _NEEDS[right]
        details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
        return get_auth_manager().is_authorized_dag(
            method=method, access_entity=entity, details=details, user=self._user
        )

    def dag_of(self, suite: str) -> str | None:
        dag = DagModel.get_dagmodel(names.campaign_dag_id(suite))
        return dag.dag_id if dag and not dag.is_stale else None

    def run(self, dag_id: str, run_id: str) -> Run | None:
        with create_session(scoped=False) as session:
            run = _dag_run(session, dag_id, run_id)
            if run and dag_id.startswith(names.TRIAL_DAG_PREFIX):
                run = _dag_run(session, *(str((run.conf or {}).get(key)) for key in ("dag_id", "run_id")))
            if run is None or not run.dag_id.startswith(names.CAMPAIGN_DAG_PREFIX):
                return None
            xcoms = _xcoms(session, run)
            error = xcoms.get((names.PLAN, names.ERROR_KEY, -1)) or xcoms.get(
                (names.ANALYSE, names.ERROR_KEY, -1)
            )
            suite = run.dag_id.removeprefix(names.CAMPAIGN_DAG_PREFIX)
            known = suite, run.dag_id, run.run_id, run.state not in names.ENDED, error
            if (stored := xcoms.get((names.PLAN, names.CAMPAIGN_KEY, -1))) is None:
                return Run(*known)
            campaign = Campaign.model_validate(stored)
            progress = {
                lane: HostProgress.model_validate(xcoms.get((names.DISPATCH, names.PROGRESS_KEY, index), {}))
                for index, lane in enumerate(campaign.lanes)
            }
            return Run(
                *known, campaign, progress, _steps(session, campaign, progress), _trial_s(session, campaign)
            )

    def log(self, trial: Trial, step: str) -> list[str]:
        own = {"dag_id": names.trial_dag_id(trial.lane), "run_id": names.trial_run_id(trial), "task_id": step}
        # Not the thread's session, which Airflow closes while it reads the log.
        with create_session(scoped=False) as session:
            task, reader = session.scalar(sa.select(TaskInstance).filter_by(**own)), TaskLogReader()
            if task is None or not reader.supports_read:
                return []
            messages, _ = reader.read_log_chunks(task, task.try_number, {})  # type: ignore[typeddict-item]
            # The rest is Airflow's account of the task.
            said = (
                it
                for it in messages
                if str(getattr(it, "logger", "")).startswith(("task.stdout", "benchfleet"))
            )
            return list(deque((message.event for message in said), _LOG_LINES))


def _dag_run(session: Session, dag_id: str, run_id: str) -> DagRun | None:
    return session.scalar(sa.select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))


def _xcoms(session: Session, run: DagRun) -> dict[tuple[str, str, int], Any]:
    keys = names.CAMPAIGN_KEY, names.PROGRESS_KEY, names.ERROR_KEY
    query = (
        sa.select(XComModel).filter_by(dag_id=run.dag_id, run_id=run.run_id).where(XComModel.key.in_(keys))
    )
    return {
        (row.task_id, row.key, row.map_index): XComModel.deserialize_value(row)
        for row in session.scalars(query)
    }


def _steps(session: Session, campaign: Campaign, progress: Mapping[str, HostProgress]) -> dict[str, str]:
    trials = filter(None, (awaited_trial(campaign, lane, known) for lane, known in progress.items()))
    lanes = {names.trial_run_id(trial): trial.lane for trial in trials}
    query = sa.select(TaskInstance.run_id, TaskInstance.task_id).where(
        TaskInstance.dag_id.in_([names.trial_dag_id(lane) for lane in lanes.values()]),
        TaskInstance.run_id.in_(lanes),
        TaskInstance.state.in_(["running", "deferred", "up_for_retry"]),
    )
    return {lanes[run_id]: task_id for run_id, task_id in session.execute(query)}


def _trial_s(session: Session, campaign: Campaign) -> dict[str, float]:
    lanes = {names.trial_dag_id(lane): lane for lane in campaign.lanes}
    query = sa.select(DagRun.dag_id, DagRun.start_date, DagRun.end_date).where(
        DagRun.dag_id.in_(lanes),
        DagRun.run_id.startswith(campaign.id, autoescape=True),
        DagRun.state == "success",
    )
    times_s: dict[str, list[float]] = {}
    for dag_id, start, end in session.execute(query):
        if start and end:
            times_s.setdefault(lanes[dag_id], []).append((end - start).total_seconds())
    return {lane: fmean(own_s) for lane, own_s in times_s.items()}
