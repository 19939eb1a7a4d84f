"""A campaign's state across the runs that began and resumed it, from Airflow's database."""

from typing import Literal, NamedTuple

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy.orm import Session

from benchfleet.airflow import names
from benchfleet.suite.campaign import Campaign

State = Literal["running", "waiting", "cancelling", "cancelled", "ended"]


class CampaignState(NamedTuple):
    """Where a campaign stands, and the run that says so."""

    run: DagRun | None
    """The run to show and to cancel, or None if this Airflow has none."""
    state: State
    """A `waiting` run starts once the `cancelling` one before it has loaded its trials."""
    resume_run_id: str
    """The id for the next Resume. Airflow refuses a second run with it."""


def campaign_state(session: Session, campaign: Campaign) -> CampaignState:
    """Returns a campaign's state, counting a Resume that Airflow has yet to plan."""
    run_ids, prefix = names.run_ids(campaign), f"resume__{campaign.id}__"
    is_relevant = sa.or_(
        DagRun.run_id.in_(run_ids),
        DagRun.run_id.startswith(prefix, autoescape=True),
        DagRun.state.not_in(names.ENDED),
    )
    query = sa.select(DagRun).filter_by(dag_id=names.campaign_dag_id(campaign.suite.name)).where(is_relevant)
    runs = {run.run_id: run for run in session.scalars(query.order_by(DagRun.id))}
    planned = [runs[run_id] for run_id in run_ids if run_id in runs]
    asked = [
        run
        for run in runs.values()
        if run.run_id not in run_ids
        and str((run.conf or {}).get("resume")).strip() in (campaign.id, *run_ids)
        and _task_state(session, run, names.PLAN) != "failed"
    ]
    states = {run: run_state(session, run) for run in [*planned, *asked]}
    number = max((_number_after(prefix, run_id) for run_id in runs), default=0) + 1
    resume_run_id = f"{prefix}{number}"
    if live := next((run for run, state in states.items() if state == "running"), None):
        is_waiting = any(states[run] == "cancelling" for run in planned)
        return CampaignState(live, "waiting" if is_waiting else "running", resume_run_id)
    last = next((run for run in planned if states[run] == "cancelling"), planned[-1] if planned else None)
    return CampaignState(last, states[last] if last else "ended", resume_run_id)


def run_state(session: Session, run: DagRun) -> State:
    """Returns the state of one run of a suite's DAG."""
    is_cancelled = _task_state(session, run, names.NOT_CANCELLED) == "skipped"
    if run.state in names.ENDED:
        return "cancelled" if is_cancelled else "ended"
    return "cancelling" if is_cancelled else "running"


def _task_state(session: Session, run: DagRun, task_id: str) -> str | None:
    keys = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": task_id}
    return session.scalar(sa.select(TaskInstance.state).filter_by(**keys))


def _number_after(prefix: str, run_id: str) -> int:
    rest = run_id.removeprefix(prefix)
    return int(rest) if rest.isdecimal() else 0
