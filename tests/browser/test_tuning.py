"""A suite's tuning on a real scheduler and a real script: from the form, through Ctrl-C, to its page."""

import json
import os
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun, reparse_dags
from tests.browser.airflow_ui import open_form, submit, type_into
from tests.cli.test_tune import SLOW_LOADER
from tests.scheduler.project import wait_for


@pytest.mark.xdist_group("experiments")
def test_from_the_form_through_ctrl_c_to_the_lines_to_paste(embedded, page):
    derived = {"flags": {"by": "reading", "values": {"whole": [], "half": ["--shortcut"]}}}
    job = {"name": "train", "command": ["{python}", SLOW_LOADER, "{flags}"], "derived": derived, "gpus": 0}
    path = embedded.project.write_suite("tuned", job, variables={"reading": "whole"}, time_budget_s=3000)
    reparse_dags(embedded.api)
    dag_id = names.campaign_dag_id("tuned")
    open_form(page, embedded, dag_id)
    page.get_by_role("button", name="Tune", exact=True).click()
    type_into(page, "experiment-tune-vary", "reading=whole,half")
    type_into(page, "experiment-total-steps", "1e6")
    run = CampaignRun(embedded.api, dag_id, submit(page).json()["dag_run_id"])
    page.goto("about:blank")
    wait_for(run.ended_trials, "the first trial")
    campaign_id = run.campaign().id
    run.cancel()
    embedded.end_of(run)
    start = f"SELECT min(started_at) AS start FROM results WHERE campaign_id = '{campaign_id}'"
    [first] = embedded.rows(start)

    command = [sys.executable, "-m", "benchfleet", "tune", path, "--resume", campaign_id, "--format", "json"]
    options = {"env": os.environ | {"BENCHFLEET_HOME": str(embedded.settings.home)}, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as interrupted:
        assert any("trials have ended" in line for line in interrupted.stderr)
        interrupted.send_signal(signal.SIGINT)
        assert f"--resume {campaign_id}" in interrupted.communicate()[1]
    assert interrupted.returncode == 130
    resumed = subprocess.run(command, capture_output=True, **options)
    assert resumed.returncode == 0, resumed.stderr
    winner = json.loads(resumed.stdout)[0]
    assert winner["outcome"] == "recommended" and "loader" in winner["changes"]
    assert embedded.rows(start) == [first] and first["start"]
    differing = embedded.rows("SELECT changes FROM tune_results WHERE learning = 'differs'")
    assert {"changes": "reading=half"} in differing

    page.goto(f"{embedded.url}/benchfleet/experiments?id={campaign_id}")
    expect(page.locator("h1")).to_have_text("Tuning of train in tuned")
    expect(page.locator(".notice.good")).to_contain_text(f"Recommended: {winner['changes']}.")
    expect(page.locator(".notice.good")).to_contain_text("1,000,000 steps:")
    expect(page.locator("pre")).to_contain_text("num_workers")
    expect(page.locator("[data-table=settings]")).to_contain_text("Its learning differs")
