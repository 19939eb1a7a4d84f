"""Last night tells the truth in one screen."""

import os
import re
from datetime import UTC, datetime

import pytest
from pytest import approx

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.web.report import report_html
from benchfleet.web.source import Query, Source
from tests.store.warehouse.trials import history, trial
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
