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
from tests.browser.team import teams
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


def opened(page, team, path, user="admin"):
    page.goto(f"{team.url}/{path}")
    log_in(page, user, team.airflow.passwords[user])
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
    for path in ("", "history?job=model-0", "compare?by=host&job=model-0", "fleet", "decisions"):
        page.goto(f"{team.url}/benchfleet/{path}")
        for chart in page.locator(".chart").all():
            chart.scroll_into_view_if_needed()
            expect(chart.locator(".main-svg").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path


def test_an_alert_is_explained_accepted_and_undone_while_a_viewer_only_looks(team, page):
    frame, alert = opened(page, team, ""), "3 cases of nightly on the fleet"
    page.get_by_role("link", name="Benchfleet", exact=True).click()
    frame.get_by_role("row").filter(has_text=alert).get_by_role("link", name="Why").click()
    expect(frame.locator(".notice").first).to_contain_text("The job took")
    page.wait_for_url("**/benchfleet/why?change=*")
    why = f"benchfleet/why?{urlsplit(page.url).query}"
    states = "SELECT DISTINCT state FROM changes WHERE scope = 'fleet' AND worse"

    with page.context.browser.new_context() as others:
        viewers, url = others.new_page(), f"{team.url}/benchfleet/decisions"
        opened(viewers, team, why, "viewer")
        expect(viewers.locator("h1")).to_contain_text("Why")
        expect(viewers.get_by_role("button")).to_have_count(0)

        def press(label):
            """Presses the button, and returns what it sent."""
            with page.expect_response(url) as answered:
                frame.get_by_role("button", name=label).click()
            assert answered.value.status == 204
            return answered.value.request.post_data_json

        frame.get_by_label("Note").fill("The <b>new</b> loader")
        acceptance = press("Accept")
        for shown in (frame, viewers):
            viewers.reload()
            expect(shown.locator(".notice.good")).to_contain_text(
                re.compile("Accepted by admin on .*: The <b>new</b> loader")
            )
        expect(viewers.get_by_role("button")).to_have_count(0)
        undoing = {"subject": "change", "id": acceptance["id"], "undo": True}
        assert viewers.request.post(url, data=undoing).status == 403
        assert team.rows(states) == [{"state": "accepted"}]

        assert press("Undo") == undoing
        expect(frame.get_by_role("button", name="Accept")).to_be_visible()
        exclusion = {"subject": "campaign", "id": "nightly-39", "note": "Mine."}
        for body in (acceptance, exclusion, {"subject": "annotation", "note": "Mine."}):
            assert viewers.request.post(url, data=body).status == 403
    # These are what another site's form could send, and what someone without a login could.
    as_text = {"data": json.dumps(acceptance), "headers": {"Content-Type": "text/plain"}}
    assert page.request.post(url, **as_text).status == 415
    assert httpx.post(url, json=acceptance, trust_env=False, timeout=120).status_code == 401
    assert team.rows(states) == [{"state": "open"}] and team.rows("SELECT * FROM exclusions") == []
    frame.get_by_role("link", name="Last night").click()
    expect(frame.locator("[data-table=attention]")).to_contain_text(alert)


def test_a_campaign_is_watched_cancelled_and_resumed(team, page):
    run = team.trigger("watched")
    frame = opened(page, team, run.path.replace("dagRuns", "runs"))
    page.get_by_role("link", name="Campaign", exact=True).click()
    counts = re.compile(r"Done\s*0\s+Running\s*1\s+To come\s*1\s+Failed\s*1\s+Time left\s*not known")
    expect(frame.locator("pre")).to_contain_text("42%|####")  # The page has updated itself by then.
    expect(frame.locator("h1")).to_have_text(f"Campaign {(campaign_id := run.campaign().id)}")
    expect(frame.locator(".tiles")).to_contain_text(counts)
    trial_runs = team.api.get_all(f"dags/{names.trial_dag_id('local')}/dagRuns", "dag_runs")
    assert all("gated" in each["note"] for each in trial_runs)

    with page.context.browser.new_context() as others:
        viewers = others.new_page()
        opened(viewers, team, f"benchfleet/campaign?id={campaign_id}", "viewer")
        expect(viewers.locator(".tiles")).to_contain_text("Running")
        expect(viewers.get_by_role("button")).to_have_count(0)
        viewers.locator("[data-table=failed]").get_by_role("link", name="gated").click()
        expect(viewers.locator(".notice.bad")).to_contain_text("Its last line: ValueError: no data")

    frame.get_by_role("button", name="Cancel").click()
    expect(frame.locator(".tiles")).to_contain_text(re.compile(r"Failed\s*1\s+Cancelled\s*2"))
    expect(frame.locator("header")).to_contain_text("Cancelled, as of")
    expect(frame.locator(".notice.bad")).to_have_count(0)
    frame.get_by_role("button", name="Resume").click()
    expect(frame.get_by_role("button")).to_have_text(["Cancel"])
    page.reload()  # Airflow's tab is still that of the cancelled run.
    expect(frame.locator("pre")).to_contain_text("42%|####")
    expect(frame.locator("header")).to_contain_text("Running, as of")
    expect(frame.get_by_role("button")).to_have_text(["Cancel"])
    expect(frame.locator(".tiles")).to_contain_text(counts)  # The cancelled trials set no pace.

    team.project.open_gate("watched")
    expect(frame.locator("header")).to_contain_text("Finished, as of")
    expect(frame.locator(".tiles")).to_contain_text(re.compile(r"Done\s*2.*Cancelled\s*0", re.DOTALL))
    expect(frame.get_by_role("button")).to_have_count(0)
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
    opened(page, team, "benchfleet/history", "viewer")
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
    logins = {"viewer": team.airflow.passwords["viewer"], "admin": "wrong"}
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
