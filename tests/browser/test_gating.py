"""The switch by which the trigger form allows an A/B's side to change."""

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun, reparse_dags
from tests.browser.airflow_ui import open_form, submit, type_into
from tests.scheduler.project import wait_for


def test_the_form_has_a_switch_that_allows_a_change(embedded, page):
    job = {"name": "train", "command": ["sleep", "{seconds}"], "gpus": 0}
    embedded.project.write_suite("allowed", job, variables={"seconds": 1})
    reparse_dags(embedded.api)
    dag_id = names.campaign_dag_id("allowed")
    open_form(page, embedded, dag_id)
    page.get_by_role("button", name="A/B", exact=True).click()
    type_into(page, "experiment-vary", "seconds=1,2")
    page.locator("label:has([name=element_experiment-allow-changed])").click()
    run = CampaignRun(embedded.api, dag_id, submit(page).json()["dag_run_id"])
    page.goto("about:blank")
    wait_for(run.campaign, "the plan")
    run.cancel()
    embedded.end_of(run)
    assert run.campaign().experiment.allows_changed
