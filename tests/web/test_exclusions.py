"""Every page says that trials were excluded, and why. None takes them for trials that never ran."""

from datetime import timedelta

import pytest

from benchfleet.results.decisions import exclude
from benchfleet.results.views.trials import Limits
from benchfleet.web.pages.comparison import comparison_page
from benchfleet.web.source import Query, Source
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial
from tests.web.nights import campaign, found

WHY = "The room was hot."
CASE = trial().case_id


def excluding(site, field, *ids):
    exclude(site.warehouse, site.store, field, ids, WHY)


def ten_nights(site, **last_campaign):
    site.load([row for host in "ab" for row in history([100] * 10, host)])
    for night in range(10):
        campaign(site, night, **last_campaign if night == 9 else {})


def test_an_excluded_night_is_called_excluded_on_every_page(each_site):
    site = each_site
    ten_nights(site, problem="Too few trials are usable.")
    assert site.gauge("campaign_failed", "suite") == {"nightly": 1}
    excluding(site, "campaign_id", "nightly-9")
    for url in (
        "/",
        "/?host=a",
        "/?campaign=nightly-9",
        "/campaign?id=nightly-9",
        f"/trial?id={trial(9).trial_id}",
        f"/history?case={CASE}",
        "/history?since=2025-03-10",
        "/compare?campaign=nightly-9",
        "/fleet?campaign=nightly-9",
    ):
        html = site.client.get(url).text
        assert "Campaign nightly-9 was excluded on" in html and WHY in html, url
        assert "has been loaded" not in html and "Every trial is trusted" not in html, url
    assert site.table("", "attention") == []
    assert WHY not in site.html("", until="2025-03-09")
    assert "Verdict: excluded" in site.table("campaign", "trials", id="nightly-9")[0]["Notes"]
    assert "<dt>Trusted</dt><dd>0 " in site.html("campaign", id="nightly-9")

    last_start = FIRST_NIGHT + timedelta(days=9, minutes=3)
    host = site.table("fleet", "hosts")[0]
    assert host["Latest trial (UTC)"] == last_start.isoformat() and "(UTC): excluded" in host["Notes"]
    assert site.gauge("host_last_run_timestamp_seconds", "host")["a"] == last_start.timestamp()
    gauges = [site.gauge(name, "suite") for name in ("campaign_failed", "campaign_excluded")]
    assert gauges == [{"nightly": 0}, {"nightly": 1}]


def test_a_host_whose_trials_were_excluded_one_by_one_is_not_silent(site):
    ten_nights(site)
    excluding(site, "trial_id", *(trial(night, n, "b").trial_id for night in (7, 8, 9) for n in (1, 2, 3)))
    assert site.table("", "attention") == []
    assert f"Trial {trial(9, 1, 'b').trial_id} was excluded" in site.html("")
    assert WHY not in site.html("", host="a")
    assert "has 4 more" in site.html("history", case=CASE)

    site.load(history([100] * 2, first_night=10))
    [silent] = site.table("", "attention")
    assert (
        silent["What"] == "The host b" and "no trial since 2025-03-10" in silent["Evidence, and what to do"]
    )


def test_an_excluded_import_gives_way_to_the_night_before(site):
    site.load(history([100, 200], source="csv"))
    excluding(site, "campaign_id", "nightly-1")
    assert float(site.table("", "cases")[0]["Duration (s)"]) == pytest.approx(100, abs=1)
    assert WHY in site.html("") and WHY in site.html("", campaign="nightly-1")


def test_excluded_trials_count_in_no_list_and_against_no_host(each_site):
    failed = history([1] * 3, first_night=2, status="failed", **found("failed", "rejected"))
    never_ran = trial(4, 9, started_at=None, status="cancelled", **found("cancelled", "rejected"))
    each_site.load([*history([100] * 2), *failed, never_ran, trial(1, 0, set_aside="warmup")])
    campaign(each_site, 4)
    [host] = each_site.table("fleet", "hosts")
    assert (host["Health"], host["State"]) == ("few trusted trials", "1 trial not run")
    excluding(each_site, "campaign_id", "nightly-2", "nightly-3", "nightly-4")
    for dates in ({}, {"since": "2025-03-01"}, {"until": "2025-04-01"}):
        assert [row["Trials"] for row in each_site.table("history", "cases", **dates)] == ["6"]
    [host] = each_site.table("fleet", "hosts")
    assert (host["Health"], host["State"]) == ("no sign of sickness", "not in fleet.yaml")


def test_excluded_trials_use_up_none_of_a_comparisons_limit(site):
    kept = [row for name in ("jax", "pytorch") for row in history([100], parameters={"framework": name})]
    site.load([*kept, *history([100], first_night=1, job="later", repetitions=20)])
    excluding(site, "campaign_id", "nightly-1")
    table = comparison_page(Source.of(site.settings), Query(), Limits(trials=12)).blocks[-1]
    assert {(row.job, row.trials, row.baseline_trials) for row in table.items} == {("resnet", 3, 3)}
