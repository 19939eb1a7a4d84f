"""Pages one step off the main paths, without Airflow. `tests/web` has each case in detail."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

from benchfleet.settings import Settings
from tests.campaign.experiments.lab import Lab
from tests.store.warehouse.trials import FIRST_NIGHT, history
from tests.web.nights import JOBS, campaign, slowdown_and_sick_host
from tests.web.site import Site
from tests.web.test_experiments import bisected
from tests.web.test_last_night import JOB, by_hand
from tests.web.test_pages import two_frameworks


@pytest.fixture
def site(tmp_path):
    return Site(Settings(tmp_path / "home", tmp_path / "include"))


def test_a_bisection_is_found_again_and_explained(base_url, page, problems, tmp_path):
    _, commits = bisected(Lab(tmp_path), tmp_path)
    page.goto(base_url)
    page.get_by_role("link", name="Experiments").click()
    page.get_by_role("link", name="Bisection of code").click()
    page.get_by_role("link", name="Its campaign").click()
    expect(page.locator("[data-table=trials]")).to_contain_text(commits[3][:10])
    page.get_by_role("link", name="Its results").click()
    likeliest = page.locator("[data-table=commits] tbody tr").first
    expect(likeliest).to_contain_text("Change 3")
    likeliest.get_by_role("link", name="Why").click()
    expect(page.locator(".notice").first).to_contain_text("100 s, and then 110 s")
    assert problems == []


def test_last_night_after_an_odd_day_and_the_forms_that_exclude_and_annotate(site, base_url, page):
    (suites := site.settings.include / "suites").mkdir(parents=True)
    (suites / "lost.yaml").write_text(f"name: lost\nhosts: [nowhere]\njobs: [{JOB}]\n")
    (site.settings.include / "fleet.yaml").write_text("hosts: {d: {drained: New fans}}")
    site.load(slowdown_and_sick_host(JOBS[:1]))
    campaign(site, 39, problem="Too few are usable.")
    campaign(site, 39, campaign_id="other-39", suite="other", cancelled=True)
    by_hand(site, FIRST_NIGHT + timedelta(days=39, hours=23))
    page.goto(base_url)
    kinds = page.locator("[data-table=attention] .badge")
    expect(kinds).to_have_text(["broken", "failed", "worse", "cancelled", "drained"])

    page.get_by_role("link", name="Campaign nightly-39").click()
    page.get_by_text("Exclude this campaign").click()
    page.get_by_label("Note").fill("A power cut")
    page.get_by_role("button", name="Exclude").click()
    expect(page.locator(".notice.warning")).to_contain_text("A power cut")
    page.get_by_role("link", name="Decisions").click()
    page.get_by_text("Mark an event").click()
    page.get_by_label("What happened").fill("New fans")
    page.get_by_label("At (UTC)").fill("soon")
    page.get_by_role("button", name="Annotate").click()
    expect(page.locator("output").last).to_contain_text("give a date")
    page.get_by_label("At (UTC)").fill("2025-04-01 12:00")
    page.get_by_role("button", name="Annotate").click()
    expect(decided := page.locator("[data-table=decisions] .badge")).to_have_text(["excluded", "annotated"])
    page.get_by_role("button", name="Undo").first.click()
    expect(decided).to_have_text(["annotated"])


def test_compare_keeps_both_frameworks_past_its_limit(site, base_url, page):
    later = history([100] * 3, job="bert", first_night=5, repetitions=700, parameters={"framework": "jax"})
    site.load([*two_frameworks(), *later])
    page.goto(f"{base_url}compare?by=framework&baseline=pytorch")
    expect(page.locator(".notice.warning")).to_contain_text("only job resnet")
    expect(page.locator("[data-table=comparison] .badge").first).to_have_text("better")
