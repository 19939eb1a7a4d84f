"""The results pages in Airflow's API server, behind its login and with its users' rights.

Airflow has no public way for a plugin to read runs, XComs and logs, so this uses its database's models.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from urllib.parse import urlencode

import httpx
import sqlalchemy as sa
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import AccessView, DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import (
    GetUserDep,
    bearer_scheme,
    requires_access_view,
)
from airflow.configuration import conf
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.log.log_reader import TaskLogReader
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBasicCredentials
from sqlalchemy.orm import Session

from benchfleet.airflow import names
from benchfleet.airflow.campaign_state import campaign_state, run_state
from benchfleet.airflow.task_context import settings_beside, with_warehouse
from benchfleet.campaign.dispatch import awaited_trial
from benchfleet.schema.outcome import HostProgress
from benchfleet.settings import Settings
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.web.app import create_app
from benchfleet.web.formatting import last_lines
from benchfleet.web.source import Right, Run, Visitor

# What Airflow's own API asks for, to show a DAG, read a task's log, mark a run and trigger one.
# A decision overrules a run's results, as marking the run does its state.
_PERMISSIONS: dict[Right, tuple[Any, DagAccessEntity | None]] = {
    "results": ("GET", None),
    "output": ("GET", DagAccessEntity.TASK_LOGS),
    "cancel": ("PUT", DagAccessEntity.RUN),
    "resume": ("POST", DagAccessEntity.RUN),
    "decide": ("PUT", DagAccessEntity.RUN),
}


class _AirflowVisitor(Visitor):
    """A logged-in user of Airflow, who sees runs as Airflow's database has them."""

    def __init__(self, user: Any) -> None:
        self._user, self.name = user, user.get_name()

    def may(self, right: Right, suite: str) -> bool:
        dag_id, (method, entity) = names.campaign_dag_id(suite), _PERMISSIONS[right]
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
            return _described(session, run, with_progress=False)

    def run_of(self, campaign: Campaign) -> Run:
        with create_session(scoped=False) as session:
            run, state, resume_run_id = campaign_state(session, campaign)
            described = Run(campaign.suite.name, names.campaign_dag_id(campaign.suite.name), None, state)
            described = _described(session, run, with_progress=True) if run else described
            return replace(described, state=state, resume_run_id=resume_run_id)

    def log(self, trial: Trial, step: str) -> list[str]:
        task_keys = {
            "dag_id": names.trial_dag_id(trial.lane),
            "run_id": names.trial_run_id(trial),
            "task_id": step,
        }
        # Not the thread's session, which Airflow closes while it reads the log.
        with create_session(scoped=False) as session:
            task, reader = session.scalar(sa.select(TaskInstance).filter_by(**task_keys)), TaskLogReader()
            if task is None or not reader.supports_read:
                return []
            messages, _ = reader.read_log_chunks(task, task.try_number, {})  # type: ignore[typeddict-item]
            # The rest is Airflow's account of the task.
            from_the_step = (
                message
                for message in messages
                if str(getattr(message, "logger", "")).startswith(("task.stdout", "benchfleet"))
            )
            return last_lines(message.event for message in from_the_step)


def _dag_run(session: Session, dag_id: str, run_id: str) -> DagRun | None:
    return session.scalar(sa.select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))


def _described(session: Session, dag_run: DagRun, with_progress: bool) -> Run:
    xcom = _xcom_reader(session, dag_run)
    suite, state = dag_run.dag_id.removeprefix(names.CAMPAIGN_DAG_PREFIX), run_state(session, dag_run)
    error = xcom(names.PLAN, names.ERROR_KEY)
    if state == "ended":  # The error of a cancelled run says only that it was cancelled.
        error = error or xcom(names.ANALYSE, names.ERROR_KEY)
    run = Run(suite, dag_run.dag_id, dag_run.run_id, state, error)
    if (stored := xcom(names.PLAN, names.CAMPAIGN_KEY)) is None:
        return replace(run, campaign_id=str((dag_run.conf or {}).get("resume") or "").strip() or None)
    campaign = Campaign.model_validate(stored)
    run = replace(run, campaign_id=campaign.id, campaign=campaign)
    if not (with_progress and run.is_active):
        return run
    progress = dict(names.progress_by_lane(campaign, xcom))
    trial_s, failed = _ended_trials(session, campaign)
    steps, waits_for = _running_steps(session, campaign, progress), _other_campaigns(session, campaign)
    return replace(run, progress=progress, steps=steps, trial_s=trial_s, failed=failed, waits_for=waits_for)


def _xcom_reader(session: Session, run: DagRun) -> Callable[..., Any]:
    """Returns a function from a task's id, a key and a map index to the run's XCom value."""
    keys = names.CAMPAIGN_KEY, names.PROGRESS_KEY, names.ERROR_KEY
    query = sa.select(XComModel).filter_by(dag_id=run.dag_id, run_id=run.run_id)
    rows = session.scalars(query.where(XComModel.key.in_(keys)))
    values = {(row.task_id, row.key, row.map_index): XComModel.deserialize_value(row) for row in rows}
    return lambda task_id, key, map_index=-1: values.get((task_id, key, map_index))


def _running_steps(
    session: Session, campaign: Campaign, progress: Mapping[str, HostProgress]
) -> dict[str, str]:
    """Returns, by lane, the step that its current trial is in."""
    trials = filter(None, (awaited_trial(campaign, lane, each) for lane, each in progress.items()))
    lanes = {names.trial_run_id(trial): trial.lane for trial in trials}
    query = sa.select(TaskInstance.run_id, TaskInstance.task_id).where(
        TaskInstance.dag_id.in_([names.trial_dag_id(lane) for lane in lanes.values()]),
        TaskInstance.run_id.in_(lanes),
        TaskInstance.state.in_(names.BUSY),
    )
    return {lanes[run_id]: task_id for run_id, task_id in session.execute(query)}


def _ended_trials(session: Session, campaign: Campaign) -> tuple[dict[str, float], dict[str, set[int]]]:
    """Returns, by lane, the mean time of the campaign's successful trials, and the failed ones' positions.

    The job's task tells which is which, because the run of a cancelled trial succeeds too.
    """
    lanes = {names.trial_dag_id(lane): lane for lane in campaign.lanes}
    query = sa.select(DagRun.dag_id, DagRun.conf, DagRun.start_date, DagRun.end_date, TaskInstance.state)
    query = query.join_from(TaskInstance, TaskInstance.dag_run).where(
        DagRun.dag_id.in_(lanes),
        DagRun.run_id.startswith(campaign.id, autoescape=True),
        TaskInstance.task_id == names.MEASURE,
    )
    # A trial that was run again is as its latest run.
    latest = {
        (lanes[row.dag_id], (row.conf or {}).get("position", -1)): row
        for row in session.execute(query.order_by(DagRun.id))
    }
    times_s: dict[str, list[float]] = {}
    failed: dict[str, set[int]] = {}
    for (lane, position), row in latest.items():
        if row.state in ("failed", "upstream_failed"):
            failed.setdefault(lane, set()).add(position)
        elif row.state == "success" and row.start_date and row.end_date:
            times_s.setdefault(lane, []).append((row.end_date - row.start_date).total_seconds())
    return {lane: fmean(lane_times_s) for lane, lane_times_s in times_s.items()}, failed


def _other_campaigns(session: Session, campaign: Campaign) -> dict[str, tuple[str, str, str]]:
    """Returns, for each lane that runs another campaign's trial, that campaign's suite, DAG and run."""
    lanes = {names.trial_dag_id(lane): lane for lane in campaign.lanes}
    query = sa.select(DagRun.dag_id, DagRun.conf).where(
        DagRun.dag_id.in_(lanes),
        DagRun.state == "running",
        ~DagRun.run_id.startswith(campaign.id, autoescape=True),
    )
    others = {}
    for lanes_dag_id, pointer in session.execute(query):
        dag_id, run_id = (str((pointer or {}).get(key)) for key in ("dag_id", "run_id"))
        others[lanes[lanes_dag_id]] = dag_id.removeprefix(names.CAMPAIGN_DAG_PREFIX), dag_id, run_id
    return others


def pages_app(airflow_app: FastAPI) -> FastAPI:
    """Returns the pages as an app that asks for Airflow's login."""

    async def token(
        request: Request, login: Annotated[HTTPBasicCredentials | None, Depends(HTTPBasic(auto_error=False))]
    ) -> HTTPAuthorizationCredentials | None:
        """Prometheus can't renew a token, so its route also takes a user's name and password."""
        if login is None or not request.url.path.endswith("/metrics"):
            return await bearer_scheme(request)
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(airflow_app), base_url="http://api"
        ) as api:
            answer = await api.post(f"{_base_path(request)}/auth/token", json=login.model_dump())
        if not answer.is_success:
            raise HTTPException(401)
        return HTTPAuthorizationCredentials(scheme="Bearer", credentials=answer.json()["access_token"])

    app = create_app(_settings, _visitor)
    app.dependency_overrides[bearer_scheme] = token
    for status in (401, 403):
        app.add_exception_handler(status, _ask_to_log_in)
    return app


def _visitor(
    user: GetUserDep, _: Annotated[None, Depends(requires_access_view(AccessView.WEBSITE))]
) -> _AirflowVisitor:
    """Returns the logged-in user. Airflow itself mounts a plugin's app with no authentication."""
    return _AirflowVisitor(user)


def _settings() -> Settings:
    """Returns the settings afresh for each request, so that an edited Connection needs no restart."""
    return with_warehouse(settings_beside(Path(conf.get("core", "dags_folder")) / "dag.py"))


def _base_path(request: Request) -> str:
    """Returns Airflow's own base path, under which the pages are mounted."""
    return str(request.scope["root_path"]).rpartition("/")[0]


def _ask_to_log_in(request: Request, error: Exception) -> Response:
    """Returns a refusal that sends a browser to the login, and then back."""
    assert isinstance(error, HTTPException)
    page = request.url.path + (f"?{request.url.query}" if request.url.query else "")
    login = f"{_base_path(request)}/api/v2/auth/login?{urlencode({'next': page})}"
    link = f'<a href="{escape(login)}">Log in to Airflow</a>'
    # Airflow also answers 403 for a token that it can't read, as after a change of its key.
    if error.status_code == 403 and "token" not in error.detail.lower():
        return HTMLResponse(f"Airflow doesn't allow you to see this. {link} as someone else.", 403)
    return HTMLResponse(link, error.status_code, {"Refresh": f"0; url={login}"})
