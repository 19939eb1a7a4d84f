"""Accepting, excluding and annotating in the pages. `tests/browser` asks a real Airflow for the rights."""

import getpass
import json

import pytest

from benchfleet.results.decisions import annotate, exclude
from benchfleet.store.warehouse.query import run_sql
from benchfleet.web.report import report_html
from benchfleet.web.source import Query, Source
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial
from tests.web.nights import campaign
from tests.web.site import HOSTILE, Site
from tests.web.test_permissions import Denied

SLOWER = [100] * 8 + [120] * 4


def as_user(site, name, suite=None, *denied):
    (visitor := Denied(suite, *denied)).name = name
    return Site(site.settings, visitor)


def decided(site):
    return [(row["Decision"], row["Note"], row["By"]) for row in site.table("decisions", "decisions")]


def states(site):
    return dict(run_sql(site.warehouse, "SELECT job, state FROM changes")[1])


@pytest.mark.parametrize(("all_cases", "accepted"), [("true", 2), ("false", 1)])
def test_a_change_is_accepted_under_why_and_undone(site, all_cases, accepted):
    site.load([*history(SLOWER), *history(SLOWER, job="bert")])
    ada, viewer = as_user(site, "ada"), as_user(site, "bob", "nightly", "decide")
    why = ada.link("Why", "")
    assert "all 2 with this cause" in ada.html(why) and viewer.buttons(why) == {}
    accept = ada.buttons(why)["Accept"]
    assert viewer.decide(accept, note="Mine.").status_code == 403
    assert ada.decide(accept, note=HOSTILE, all_cases=all_cases).status_code == 204
    assert list(states(site).values()).count("accepted") == accepted

    for path in (why, "decisions", ada.link("The case&#39;s history", why)):
        html = viewer.html(path)
        assert (
            "ada" in html and "&lt;img" in html and "<img" not in html and "Undo" not in viewer.buttons(path)
        )
    assert "<form" not in report_html(Source.of(site.settings), Query())[0].partition("<main>")[2][: 10**6]
    assert list(buttons := ada.buttons(why)) == ["Undo"]
    assert viewer.decide(buttons["Undo"]).status_code == 403
    assert ada.decide(buttons["Undo"]).status_code == 204
    assert set(states(site).values()) == {"open"} and "Nothing has been decided" in site.html("decisions")


def test_a_sick_host_is_accepted_only_in_the_suites_on_which_the_visitor_may_decide(site):
    site.load(
        [
            row
            for suite in ("nightly", "theirs")
            for host in "abc"
            for row in history(SLOWER if host == "a" else [100] * 12, host, suite=suite, job=suite)
        ]
    )
    ada = as_user(site, "ada", "theirs", "decide")
    why = ada.link("Why", "fleet", suite="nightly")
    accept, sick = ada.buttons(why)["Accept"], "SELECT suite FROM sick_hosts"
    assert ada.decide(accept, note="Old card.", all_cases=True).status_code == 204
    assert run_sql(site.warehouse, sick)[1] == [("theirs",)]
    undo = ada.buttons(why)["Undo"]
    assert ada.decide(undo).is_success and site.decide(accept, note="All.", all_cases=True).is_success
    assert run_sql(site.warehouse, sick)[1] == []
    assert ada.buttons(why) == {} and ada.decide(undo).status_code == 403


def test_an_acceptance_can_be_undone_after_its_change_has_gone(site):
    site.load(history(SLOWER))
    site.decide(site.buttons(site.link("Why", ""))["Accept"], note="Meant.")
    undo = site.buttons("decisions")["Undo"]
    site.load(history([100] * 12))
    assert states(site) == {} and site.decide(undo).status_code == 204
    assert "Nothing has been decided" in site.html("decisions")


@pytest.mark.parametrize(
    ("path", "its_id", "left"), [("campaign", "nightly-1", 3), ("trial", trial().trial_id, 5)]
)
def test_a_campaign_or_a_trial_is_excluded_on_its_page_and_counts_again(each_site, path, its_id, left):
    each_site.load(history([100] * 2))
    campaign(each_site, 1)
    ada, viewer = as_user(each_site, "ada"), as_user(each_site, "bob", "nightly", "decide")
    counted = "SELECT COUNT(*) FROM results WHERE set_aside IS NULL"
    exclusion = ada.buttons(path, id=its_id)["Exclude"]
    assert viewer.buttons(path, id=its_id) == {} and viewer.decide(exclusion, note="Mine.").status_code == 403
    assert as_user(each_site, "eve", "nightly", "results").decide(exclusion, note="Mine.").status_code == 404
    assert ada.decide(exclusion, note="A power cut.").status_code == 204
    assert run_sql(each_site.warehouse, counted)[1] == [(left,)]
    assert "A power cut. (by ada)" in viewer.html(path, id=its_id) and viewer.buttons(path, id=its_id) == {}
    assert decided(viewer) == [("excluded", "A power cut.", "ada")]
    undo = ada.buttons(path, id=its_id)["Undo the exclusion"]
    assert viewer.decide(undo).status_code == 403 and ada.decide(undo).status_code == 204
    assert run_sql(each_site.warehouse, counted)[1] == [(6,)]


def test_an_annotation_needs_the_right_on_every_suite_and_becomes_a_lead(site):
    site.load(history(SLOWER))
    ada, viewer = as_user(site, "ada"), as_user(site, "bob", "", "decide")
    annotation = ada.buttons("history", case=trial().case_id)["Annotate"] | {"note": "New fans"}
    assert viewer.buttons("decisions") == {} and viewer.decide(annotation).status_code == 403
    assert ada.decide(annotation, host="a", at="2025-03-08 12:00").status_code == 204
    assert "New fans" in viewer.html("") and decided(viewer) == [("annotated", "New fans", "ada")]
    undo = ada.buttons("decisions")["Undo"]
    assert viewer.decide(undo).status_code == 403 and ada.decide(undo).status_code == 204
    assert "New fans" not in viewer.html("")


def test_the_commands_record_the_machines_user(site):
    site.load([trial()])
    exclude(site.warehouse, site.store, "campaign_id", ["nightly-0"], "Hot.")
    annotate(site.warehouse, site.store, "New fans", None, FIRST_NIGHT)
    assert [by for *_, by in decided(site)] == [getpass.getuser()] * 2


def test_a_bad_request_or_one_that_another_site_could_send_decides_nothing(site):
    site.load([trial()])
    good = {"subject": "campaign", "id": "nightly-0", "note": "Hot."}
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", None):
        headers = {"Content-Type": kind} if kind else {}
        assert site.client.post("/decisions", content=json.dumps(good), headers=headers).status_code == 415
    for changed, status, words in (
        ({"note": " "}, 400, "give a note"),
        ({"note": "x" * 2001}, 400, "2,001 characters"),
        ({"note": "a\0"}, 400, "null character"),
        ({"subject": "host"}, 400, "subject: "),
        ({"id": "gone"}, 404, "no campaign 'gone'"),
        ({"undo": True}, 400, "was not excluded"),
        ({"subject": "change"}, 400, "no change has the id"),
        ({"subject": "change", "undo": True}, 404, "no acceptance"),
        ({"subject": "annotation", "at": "soon"}, 400, "give a date"),
        ({"subject": "annotation", "host": "nowhere"}, 400, "nowhere"),
    ):
        answer = site.decide(good | changed)
        assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text
    assert "Nothing has been decided" in site.html("decisions")
