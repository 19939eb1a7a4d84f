"""A campaign that is cancelled and resumed twice while another has its host."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from benchfleet.airflow import names
from benchfleet.airflow.campaign_state import campaign_state
from benchfleet.airflow.client import reparse_dags
from benchfleet.campaign.storage import read_campaign
from benchfleet.store.raw import Store
from tests.scheduler.project import wait_for


def state_of(embedded, campaign_id):
    engine = sa.create_engine(f"sqlite:///{embedded.airflow.folder}/airflow.db", poolclass=sa.NullPool)
    with Session(engine) as session:
        found = campaign_state(session, read_campaign(Store.of(embedded.settings), campaign_id))
        return found.run.run_id, found.state


@pytest.fixture(scope="module")
def story(embedded):
    project, api, seen = embedded.project, embedded.api, SimpleNamespace()
    paths = project.write_suite("hog", project.job("hog", "gated")), project.write_suite("second")
    reparse_dags(api)
    hog = embedded.trigger("hog")
    wait_for(lambda: project.diary("hog", "start"), "the other campaign's trial")
    seen.first = first = embedded.trigger("second")
    dispatch = f"{first.path}/taskInstances/{names.DISPATCH}/0"
    wait_for(lambda: first.xcom(names.DISPATCH, names.PROGRESS_KEY, 0), "the trial to be queued")
    wait_for(lambda: api.get(dispatch)["state"] == "deferred", "the dispatch to wait")
    seen.id = first.campaign().id

    # This is all that marking the run does when it lands as the dispatch wakes.
    api.request("PATCH", f"{first.path}/taskInstances/{names.NOT_CANCELLED}", json={"new_state": "skipped"})
    seen.after_cancel = state_of(embedded, seen.id)
    wait_for(lambda: api.get(dispatch)["state"] == "failed", "the dispatch to end itself")

    resumes = [embedded.trigger("second", resume=seen.id) for _ in range(2)]
    seen.refused = wait_for(
        lambda: next((r for r in resumes if r.xcom(names.PLAN, names.ERROR_KEY)), 0), "one"
    )
    [seen.resumed] = [run for run in resumes if run is not seen.refused]
    wait_for(seen.resumed.campaign, "the other to be planned")
    seen.after_resume = state_of(embedded, seen.id)

    project.open_gate("hog")
    seen.ends = [embedded.end_of(run) for run in (hog, first, seen.refused, seen.resumed)]
    for path in paths:
        path.unlink()
    return seen


def test_a_cancel_shows_at_once_while_another_campaign_has_the_host(story):
    assert story.after_cancel == (story.first.run_id, "cancelling")


def test_a_cancelled_campaign_is_not_called_failed(story):
    error = story.first.xcom(names.ANALYSE, names.ERROR_KEY)
    assert error.startswith(f"{story.id} was cancelled. To run what is left")
    assert "failed" not in error


def test_of_two_resumes_one_runs_and_the_other_names_it(embedded, story):
    assert story.after_resume == (story.resumed.run_id, "waiting")
    assert f"already running, in the run {story.resumed.run_id}" in story.refused.xcom(names.PLAN, "error")
    assert story.ends == ["success", "failed", "failed", "success"]
    assert state_of(embedded, story.id) == (story.resumed.run_id, "ended")


def test_the_trial_runs_and_is_recorded_once(embedded, story):
    assert len(embedded.project.diary("second", "start")) == 1
    query = (
        "SELECT status, cancelled FROM results JOIN campaigns c USING (campaign_id) WHERE c.suite = 'second'"
    )
    assert embedded.rows(query) == [{"status": "succeeded", "cancelled": False}]
