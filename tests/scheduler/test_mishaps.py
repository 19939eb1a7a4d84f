"""One campaign on a real scheduler, which is broken, mended, cancelled and cleared."""

from types import SimpleNamespace

import pytest

from benchfleet.airflow import names
from benchfleet.airflow.client import reparse_dags
from tests.scheduler.project import wait_for


@pytest.fixture(scope="module")
def story(embedded):
    """What each mishap led to. No trial need be usable, so only the cancellation can make the run red."""
    project, seen = embedded.project, SimpleNamespace()
    job = project.job("mishaps", "gated")
    path = project.write_suite("mishaps", job, repetitions=4, min_usable_pct=0)
    path = path.rename(path.with_name("named-otherwise.yaml"))
    sound = path.read_text()
    reparse_dags(embedded.api)

    path.write_text(sound[:-1])
    reparse_dags(embedded.api)
    seen.run = run = embedded.trigger("mishaps")
    seen.unplanned = embedded.end_of(run), run.xcom(names.ANALYSE, names.ERROR_KEY)

    path.write_text(sound)
    embedded.clear_failed_tasks(run)
    wait_for(lambda: project.diary("mishaps", "start"), "the first trial")
    path.write_text(sound[:-1])
    dispatch = f"{run.path}/taskInstances/{names.DISPATCH}/0"
    wait_for(lambda: embedded.api.get(dispatch)["state"] == "deferred", "the dispatch to wait")
    run.cancel()
    seen.cancelled = embedded.end_of(run)
    seen.loaded = embedded.rows("SELECT status FROM results WHERE suite = 'mishaps'")

    project.open_gate("mishaps")
    tries = embedded.api.get(dispatch)["try_number"]  # On a busy machine, Airflow has retried it.
    embedded.clear_failed_tasks(run)
    seen.cleared = embedded.end_of(run), embedded.api.get(dispatch)["try_number"] - tries
    path.unlink()
    return seen


def test_a_suite_with_a_syntax_error_keeps_its_dag_and_its_run_is_red(story):
    state, error = story.unplanned
    assert state == "failed"
    assert "named-otherwise.yaml: line 1" in error
    assert "broken.yaml" not in error


def test_trials_are_loaded_after_a_failed_plan_is_cleared_and_the_file_breaks_again(story):
    assert story.loaded == [{"status": "cancelled"}] * 4


def test_a_cancelled_campaign_is_red_however_few_trials_it_needs(story):
    assert story.cancelled == "failed"


def test_clearing_a_cancelled_campaigns_failed_tasks_runs_nothing_and_says_how_to_resume(embedded, story):
    assert story.cleared == ("failed", 1)
    assert len(embedded.project.diary("mishaps", "start")) == 1
    advice = f"{story.run.campaign().id} in the form's Resume field"
    assert advice in story.run.xcom(names.ANALYSE, names.ERROR_KEY)
