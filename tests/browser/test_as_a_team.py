"""A morning in Airflow's frame, under a base URL with a path and on PostgreSQL."""

import json
import re
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from benchfleet.airflow import names
from benchfleet.campaign.storage import find_campaign
from benchfleet.results.migrate import migrate
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from tests.browser.airflow_ui import log_in
from tests.browser.team import VIEWER, teams
from tests.scheduler.project import wait_for
from tests.servers.needs import program
from tests.servers.process import Server, free_port, listens
from tests.servers.webhook import Webhook
from tests.store.warehouse.trials import trial
from tests.web.nights import JOBS, slowdown_and_sick_host
from tests.web.site import Site


@pytest.fixture(scope="module")
def team(tmp_path_factory, postgres):
    with Webhook() as webhook:
        made = teams(tmp_path_factory.mktemp("team"), postgres.new_database(), webhook.url)
        made.webhook = webhook
        migrate(Warehouse.of(made.settings))
        Site(made.settings).load([*slowdown_and_sick_host(JOBS[:3]), trial(39, suite="secret", job="secret")])
        try:
            made.start()
            yield made
        finally:
            made.airflow.stop()


def opened(page, team, path, login=None):
    page.goto(f"{team.url}/{path}")
    log_in(page, *login or (team.api.username, team.api.password))
    return page.frame_locator("iframe")


def test_the_news_and_the_way_back_on_a_desktop_and_a_phone(team, page):
    frame = opened(page, team, "")
    page.get_by_role("link", name="Benchfleet", exact=True).click()
    news = frame.locator("[data-table=attention]")
    for words in ("d is slower", "3 cases of nightly on the fleet", "The suite broken can't run"):
        expect(news.get_by_text(words)).to_be_in_viewport()
    expect(news).not_to_contain_text("`")

    news.get_by_role("link", name="3 cases of nightly").click()
    expect(frame.locator(".chart .ytitle").first).to_have_text("Duration (s)")
    page.wait_for_url("**/benchfleet/history?case=*")
    frame.get_by_role("link", name="Fleet", exact=True).click()
    page.wait_for_url("**/benchfleet/fleet")
    page.reload()
    expect(frame.locator("h1")).to_have_text("Fleet")
    for title, url in (("nightly/model", "**/benchfleet/history?case=*"), ("Last night", "**/benchfleet/")):
        page.evaluate("history.back()")
        expect(frame.locator("h1")).to_contain_text(title)
        page.wait_for_url(url)

    page.set_viewport_size({"width": 390, "height": 800})
    for path in ("", "history?job=model-0", "compare?by=host&job=model-0", "fleet"):
        page.goto(f"{team.url}/benchfleet/{path}")
        for chart in page.locator(".chart").all():
            chart.scroll_into_view_if_needed()
            expect(chart.locator(".main-svg").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path


def test_a_campaign_is_watched_cancelled_and_resumed(team, page):
    run = team.trigger("watched")
    frame = opened(page, team, run.path.replace("dagRuns", "runs"))
    page.get_by_role("link", name="Campaign", exact=True).click()
    expect(frame.locator("pre")).to_contain_text("token: None")  # The page has updated itself by then.
    expect(frame.locator("h1")).to_have_text(f"Campaign {(campaign_id := run.campaign().id)}")
    expect(frame.locator(".tiles")).to_contain_text(re.compile(r"Done\s*0\s+Running\s*1\s+To come\s*1"))
    trial_runs = team.api.get_all(f"dags/{names.trial_dag_id('local')}/dagRuns", "dag_runs")
    assert all("gated" in each["note"] for each in trial_runs)

    with page.context.browser.new_context() as others:
        viewers = others.new_page()
        opened(viewers, team, f"benchfleet/campaign?id={campaign_id}", VIEWER)
        expect(viewers.locator(".tiles")).to_contain_text("Running")
        expect(viewers.get_by_role("button")).to_have_count(0)

    frame.get_by_role("button", name="Cancel").click()
    cancelled = f"SELECT * FROM results WHERE campaign_id = '{campaign_id}' AND status = 'cancelled'"
    wait_for(lambda: len(team.rows(cancelled)) == 2, "the cancelled trials")
    team.project.open_gate("watched")
    page.reload()
    frame.get_by_role("button", name="Resume").click()
    expect(frame.locator(".tiles")).to_contain_text(re.compile(r"Trusted\s*2"))
    expect(frame.get_by_role("button")).to_have_count(0)
    assert team.rows(cancelled) == []
    assert find_campaign(Store.of(team.settings), "watched", run.run_id).id == campaign_id


def test_a_failed_night_reaches_the_webhook_and_the_red_task_links_to_the_output(team, page):
    run = team.trigger("crash")
    assert team.end_of(run) == "failed"
    [(_, alert)] = team.webhook.posts
    opened(page, team, alert["message"].rpartition(f"{team.url}/")[2])
    expect(page.locator("h1")).to_have_text(f"Campaign {run.campaign().id}")
    expect(page.locator(".notice.bad")).to_contain_text("Only 0 of 1 trials are usable")

    [log] = (team.airflow.folder / "logs").glob("*/run_id=crash-*/task_id=measure/*.log")
    first, *_ = (line for line in map(json.loads, log.read_text().splitlines()) if line["level"] == "error")
    assert first["event"].startswith("crash/crash on local: failed: ")
    page.goto(first["event"].rpartition("Output: ")[2])
    expect(page.locator("pre")).to_contain_text("token: None")


def test_a_broken_suite_shows_its_error_in_its_form(team, page):
    opened(page, team, f"dags/{names.campaign_dag_id('broken')}")
    page.get_by_test_id("trigger-dag-button").click()
    expect(page.locator("#element_error")).to_have_value(re.compile("unknown key 'repetitons'"))


def test_a_viewer_sees_only_their_suites_and_an_expired_login_leads_back(team, page):
    opened(page, team, "benchfleet/history", VIEWER)
    expect(page.locator("[data-table=cases]")).to_contain_text("nightly/model-0")
    assert "secret" not in page.content()
    page.context.clear_cookies()
    page.get_by_role("link", name="Fleet", exact=True).click()
    log_in(page, team.api.username, team.api.password)
    page.wait_for_url("**/team/airflow/benchfleet/fleet")
    page.get_by_role("link", name="History").click()
    expect(page.locator("[data-table=cases]")).to_contain_text("secret/secret")


def test_prometheus_scrapes_what_its_user_may_see(team, tmp_path):
    address, port = urlsplit(team.url), free_port()
    job = {"metrics_path": f"{address.path}/benchfleet/metrics", "scrape_interval": "2s"}
    job["static_configs"] = [{"targets": [address.netloc]}]
    logins = {"viewer": VIEWER[1], "admin": "wrong"}
    jobs = [job | {"job_name": n, "basic_auth": {"username": n, "password": p}} for n, p in logins.items()]
    (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": jobs}))
    command = [
        program("prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def values(query, label):
        answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}, trust_env=False)
        found = answer.json()["data"]["result"] if answer.is_success else []
        return {row["metric"][label]: float(row["value"][1]) for row in found}

    with Server(command, tmp_path / "log", lambda: listens(port)):
        wait_for(lambda: values("up", "job") == {"viewer": 1, "admin": 0}, "both scrapes", 120)
        sick = values("benchfleet_host_sick == 1", "host")
        regressions = values("benchfleet_open_regressions > 0", "suite")
        means_s = values('benchfleet_case_duration_seconds{host="a"}', "benchmark")
    assert (sick.keys(), regressions.keys()) == ({"d"}, {"nightly"})
    in_sql = team.rows("SELECT * FROM case_summary WHERE campaign_id = 'nightly-39' AND host = 'a'")
    assert means_s == {row["job"]: row["duration_mean_s"] for row in in_sql}
