import json
import re

import httpx
from playwright.sync_api import expect

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun, run_path
from benchfleet.web.app import create_app
from benchfleet.web.content import STATIC
from tests.browser.airflow_ui import log_in, open_form, submit, type_into
from tests.scheduler.project import wait_for

NOTE = "from <b>the form</b>"


def trigger_from_the_form(page, embedded):
    dag_id = names.campaign_dag_id("quick")
    page.goto(f"{embedded.url}/dags/{dag_id}")
    page.get_by_test_id("trigger-dag-button").click()
    type_into(page, "note", NOTE)
    return run_path(dag_id, submit(page).json()["dag_run_id"])


def test_from_the_form_to_a_trial(embedded, page, problems):
    page.goto(f"{embedded.url}/benchfleet/fleet?host=local")
    log_in(page, embedded.api.username, embedded.api.password)
    page.wait_for_url("**/benchfleet/fleet?host=local")
    assert all("401" in problem for problem in problems)  # Those that led to the login.
    problems.clear()

    run = trigger_from_the_form(page, embedded)
    state = wait_for(
        lambda: (state := embedded.api.get(run)["state"]) in names.ENDED and state, "the campaign"
    )
    assert state == "success"
    (trial,) = embedded.rows(f"SELECT * FROM results WHERE note = '{NOTE}'")

    page.get_by_role("link", name="Benchfleet", exact=True).click()
    frame = page.frame_locator("iframe")
    expect(frame.locator("h1")).to_have_text("Last night")
    expect(frame.locator("[data-table=campaigns]")).to_contain_text(NOTE)
    frame.get_by_label("Suite").fill("quick")
    frame.get_by_role("button", name="Show").click()
    page.wait_for_url("**/benchfleet/?suite=quick")
    frame.locator("[data-table=cases]").get_by_role("link", name="quick/ok").first.click()
    expect(frame.locator(".chart .ytitle").first).to_have_text("Duration (s)")
    frame.get_by_role("link", name=trial["trial_id"]).click()
    expect(frame.locator("header")).to_contain_text(f"Trial {trial['trial_id']}")
    expect(frame.locator(".tiles")).to_contain_text("not measured")
    with page.expect_download() as download:
        frame.get_by_role("link", name="measurement.json").click()
    assert trial["trial_id"] in download.value.path().read_text()

    page.get_by_role("button", name="User").click()
    page.get_by_role("menuitem", name="Appearance").click()
    page.get_by_role("menuitemradio", name="Dark Mode").click()
    expect(frame.locator("html")).to_have_attribute("data-theme", "dark")
    page.keyboard.press("Escape")

    frame.get_by_role("link", name="Airflow's log").click()
    expect(page).to_have_url(f"{embedded.url}/{trial['airflow_path']}")
    expect(page.locator("iframe")).to_have_count(0)
    expect(page.get_by_test_id("virtualized-list")).to_be_visible()
    assert problems == []


def test_the_form_takes_numbers_as_they_are_typed_or_refuses_them(embedded, page):
    dag_id = names.campaign_dag_id("numbers")
    open_form(page, embedded, dag_id)
    type_into(page, "repetitions", "0")
    assert submit(page).status == 400
    expect(page.get_by_text(re.compile("repetitions.*a whole number of 1 or more")).first).to_be_visible()

    type_into(page, "repetitions", "1")
    page.get_by_role("button", name="Variables").click()
    type_into(page, "rate", "1e-10")
    type_into(page, "decay", "0,05")
    assert "param decay" in submit(page).text()

    type_into(page, "decay", "0.05")
    run = CampaignRun(embedded.api, dag_id, submit(page).json()["dag_run_id"])
    assert embedded.end_of(run) == "success"
    [trial] = embedded.rows("SELECT parameters FROM results WHERE suite = 'numbers'")
    assert json.loads(trial["parameters"]) == {"rate": 1e-10, "decay": 0.05, "count": 2**53 + 1}


def test_every_route_refuses_a_visitor_without_a_login(embedded):
    routes = create_app(lambda: embedded.settings, lambda: None).routes
    paths = {re.sub(r"\{name}", name, route.path) for route in routes for name in STATIC}
    assert {"/", "/raw", "/trial", "/static/plotly.min.js"} <= paths
    embedded.api.get("dags")  # For a fresh token.
    with httpx.Client(base_url=f"{embedded.url}/benchfleet", trust_env=False, timeout=120) as client:
        for path in paths:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "_token=wrong"}):
                response = client.get(path, params={"id": "x", "name": "output.log"}, headers=headers)
                assert response.status_code in (401, 403), (path, headers)
        client.headers["Authorization"] = f"Bearer {embedded.api.token}"
        assert [client.get(path).status_code for path in ("/", "/static/pages.css")] == [200, 200]
        assert {client.get(path).status_code for path in ("/docs", "/redoc", "/openapi.json")} == {404}
