"""Last night tells the truth in one screen."""

import os
import re
from datetime import UTC, datetime, timedelta

import pytest
from pytest import approx

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.web.report import report_html
from benchfleet.web.source import Query, Source
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial
from tests.web.nights import JOBS, campaign, found, slowdown_and_sick_host

ALL_CLEAR = "Every trial is trusted"
JOB = "{name: a, command: [ls]}"


def news(site, **query):
    return [(row["Kind"], row["What"]) for row in site.table("", "attention", **query)]


def test_a_sick_host_does_not_hide_a_slowdown_of_the_fleet(each_site):
    each_site.load(slowdown_and_sick_host())
    sick, slower = each_site.table("", "attention")
    assert (sick["What"], slower["What"]) == ("d is slower, hungrier", "6 cases of nightly on the fleet")
    size_pct = re.match(r"Duration \+([\d.]+)%", slower["Evidence, and what to do"])[1]
    assert float(size_pct) == approx(6, abs=0.2)
    report = report_html(Source.of(each_site.settings), Query())[0]
    for html in (each_site.html("history"), report):
        assert sick["What"] in html and slower["What"] in html


@pytest.mark.parametrize(("all_cases", "left"), [(False, ["2 cases of nightly on the fleet"]), (True, [])])
def test_accepting_a_cause_covers_its_metrics(site, all_cases, left):
    site.load(slowdown_and_sick_host(JOBS[:3]))
    change_id = re.search(r"accept (\w+)", site.table("", "attention")[1]["Notes"])[1]
    accept(Source.of(site.settings).results.select(Filter()), [change_id], None, all_cases=all_cases)
    analyse(site.warehouse, site.store, None)
    assert [what for kind, what in news(site) if kind == "worse"] == left


@pytest.mark.parametrize(("later_s", "kinds"), [(110, ["worse"]), (100, [])])
def test_an_old_slowdown_stays_until_it_is_accepted_or_undone(site, later_s, kinds):
    site.load(history([100] * 10 + [110] * 10 + [later_s] * 20))
    assert [kind for kind, _ in news(site)] == kinds


def test_a_slowdown_that_was_partly_undone_stays_red_and_says_where_it_stands(each_site):
    each_site.load(history([100] * 10 + [130] * 10 + [114.4] * 20))
    [row] = each_site.table("", "attention")
    sizes = re.fullmatch(r"Duration \+(.*)% from 2025-03-11, now \+(.*)%\.", row["Evidence, and what to do"])
    assert [float(size) for size in sizes.groups()] == approx([30, 14.4], abs=0.3)
    assert each_site.gauge("open_regressions", "suite") == {"nightly": 1}


def test_a_recent_slowdown_that_was_undone_is_not_red_and_needs_no_accepting(site):
    site.load(history([100] * 10 + [120] * 5 + [100] * 5))
    assert [kind for kind, _ in news(site)] == ["better", "undone"]
    for html in (site.html(""), site.html("history"), site.html("history", case=trial().case_id)):
        assert "undone" in html and "badge bad" not in html and "If it is meant" not in html
    assert site.gauge("open_regressions", "suite") == {"nightly": 0}


def test_an_old_campaign_shows_nothing_from_its_future(site):
    site.load(slowdown_and_sick_host(JOBS[:1]))
    assert ALL_CLEAR in site.html("", campaign="nightly-15")
    assert [kind for kind, _ in news(site, campaign="nightly-30")] == ["worse"]


def test_a_host_that_fell_silent_is_named_unless_it_is_drained(site):
    site.load([*history([100] * 10, "a"), *history([100] * 7, "b")])
    assert news(site) == [("silent", "The host b")]
    (site.settings.include / "fleet.yaml").write_text("hosts: {a: {}, b: {drained: New fans}}")
    assert news(site) == []


def by_hand(site, at, suite="nightly"):
    """Loads a manual campaign of one trial, on a host of its own."""
    site.load([trial(99, 1, "desk", suite=suite, campaign_id="manual", started_at=at)])
    times = {"started_at": at, "finished_at": at + timedelta(minutes=5)}
    campaign(site, 99, campaign_id="manual", suite=suite, started_by="manual", planned_trials=1, **times)


@pytest.mark.parametrize(
    ("suite", "started_by"), [("nightly", "scheduled"), ("other", "scheduled"), ("nightly", "manual")]
)
def test_a_run_shortly_before_the_nightly_hides_no_failure_and_silences_no_host(site, suite, started_by):
    site.load([*history([100] * 10, "a"), trial(9, 4, status="failed", **found("failed", "rejected"))])
    for night in range(10):
        campaign(site, night, started_by=started_by, problem=f"Night {night} failed.")
    by_hand(site, FIRST_NIGHT + timedelta(days=9, hours=23), suite)
    assert news(site) == [("failed", "Campaign nightly-9"), ("rejected", "failed: 1 trial of resnet on a")]
    assert "Night 8 failed" in site.html(site.link("The night before", ""))


def test_a_run_at_the_weekend_silences_no_host_that_rests_then(site):
    weekdays = [night for night in range(2, 21) if (FIRST_NIGHT + timedelta(days=night)).weekday() < 5]
    site.load([row for night in weekdays for row in history([100], first_night=night)])
    by_hand(site, FIRST_NIGHT + timedelta(days=22))
    assert news(site) == []
    by_hand(site, FIRST_NIGHT + timedelta(days=24))
    assert news(site) == [("silent", "The host a")]


def test_a_host_that_missed_only_last_night_is_named(site):
    site.load([*history([100] * 10, "a"), *history([100] * 9, "b")])
    assert news(site) == [("silent", "The host b")]


def test_a_sick_host_does_not_say_where_the_fleet_stands(site):
    sizes = {"a": 105, "b": 105.5, "d": 106, "c": 107}
    for host, slower_s in sizes.items():
        site.load(history([100] * 10 + [slower_s] * 10 + [125 if host == "d" else slower_s] * 6, host))
    sick, slower = (row["Evidence, and what to do"] for row in site.table("", "attention"))
    assert "while its peers" in sick and re.fullmatch(r"Duration \S+ from 2025-03-11\.", slower)


def test_a_drained_host_is_no_longer_called_sick(site):
    site.load(slowdown_and_sick_host(JOBS[:1]))
    (site.settings.include / "fleet.yaml").write_text("hosts: {d: {drained: New fans}}")
    assert news(site)[1:] == [("drained", "d was slower, hungrier")]
    assert "Sick hosts</dt><dd>0" in site.html("") and "0 found sick" in site.html("fleet")
    assert [row["Health"] for row in site.table("fleet", "hosts", host="d")] == ["was slower, hungrier"]
    assert set(site.gauge("host_sick", "host").values()) == {0}


def test_a_campaign_that_was_cancelled_on_purpose_is_no_failure(each_site):
    never_ran = {"started_at": None, "status": "cancelled", **found("cancelled", "rejected")}
    each_site.load(
        [trial(), trial(0, 2, **never_ran), trial(0, 3, **never_ran | {"started_at": FIRST_NIGHT})]
    )
    campaign(each_site, 0, cancelled=True, unfinished="1 cancelled: It was stopped.")
    assert news(each_site) == [("cancelled", "Campaign nightly-0")]
    for html in (each_site.html(""), each_site.html("fleet")):
        assert not re.search("(badge|card) (bad|warning)", html)
    assert each_site.gauge("campaign_failed", "suite") == {"nightly": 0}
    each_site.load([trial(1, **never_ran)])
    campaign(each_site, 1, cancelled=True)
    assert news(each_site) == [("cancelled", "Campaign nightly-1")]


def test_a_suite_with_no_schedule_that_cannot_be_planned_and_a_copy_are_named(site):
    (suites := site.settings.include / "suites").mkdir()
    (suites / "lost.yaml").write_text(f"name: lost\nhosts: [nowhere]\njobs: [{JOB}]\n")
    for name in ("twin", "twin-copy"):
        (suites / f"{name}.yaml").write_text(f"name: twin\njobs: [{JOB}]\n")
    site.load([trial()])
    assert news(site) == [
        ("broken", "The suite lost can't run"),
        ("broken", "The suite twin.twin-copy can't run"),
    ]


def test_a_nightly_that_never_ran_and_a_broken_suite_are_named(site):
    (suites := site.settings.include / "suites").mkdir()
    (suites / "broken.yaml").write_text("name: broken\nrepetitons: 3\njobs: []\n")
    (due := suites / "due.yaml").write_text(f"name: due\nschedule: 0 2 * * *\njobs: [{JOB}]\n")
    assert "unknown key" in site.html("") and "didn" not in site.html("")  # It was added since it was due.
    os.utime(due, (0, 0))
    site.load([trial()])
    assert news(site) == [("broken", "The suite broken can't run"), ("missed", "The suite due didn't run")]
    campaign(site, 0, campaign_id="due-1", suite="due", started_at=datetime.now(UTC))
    assert "missed" not in dict(news(site))


def test_different_failures_have_a_line_each(site):
    said = ["Exit code 1: no module named x.", *(f"Exit code 1: loss is {n}.5e8." for n in (1, 2))]
    site.load([trial(0, n, status="failed", **found("failed", "rejected", s)) for n, s in enumerate(said)])
    assert [what for _, what in news(site)] == [
        f"failed: {n} of resnet on a" for n in ("2 trials", "1 trial")
    ]


def test_the_length_of_a_job_that_the_probe_stopped_is_not_called_unmeasured(site):
    stopped = [trial(0, n, stopped_when_measured=True, duration_s=20, gpu_energy_j=9) for n in (1, 2, 3)]
    site.load([*stopped, trial(0, 1, job="whole", gpu_energy_j=None)])
    for table in ("cases", "trials"):
        notes = {"whole" in row["Case"]: row["Notes"] for row in site.table("", table)}
        assert "The probe stopped" in notes[False] and "The probe stopped" not in notes[True]
    assert "Duration is not judged. The probe stopped" in site.html("history", case=stopped[0].case_id)
