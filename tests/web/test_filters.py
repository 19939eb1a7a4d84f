"""Each page obeys each filter that its form offers."""

import pytest

from benchfleet.results.decisions import annotate
from benchfleet.settings import Settings
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial
from tests.web.nights import campaign, found
from tests.web.site import Site

OLD = {"suite": "old", "job": "bert", "driver_version": "550", "gpu_name": "A100"}
NEW = {"suite": "new", "job": "llama", "driver_version": "570", "gpu_name": "H100", "first_night": 4}


@pytest.fixture(scope="module")
def two_eras(tmp_path_factory):
    """Host `a` runs one job up to 2 March, and another from 5 March on new hardware. `b` runs only that."""
    site = Site(Settings(home := tmp_path_factory.mktemp("eras"), home))
    site.load([*history([100] * 2, **OLD), *(row for host in "ab" for row in history([50] * 2, host, **NEW))])
    return site


@pytest.mark.parametrize(
    ("query", "era", "hosts"),
    [
        ({"suite": "old"}, OLD, "a"),
        ({"job": "bert"}, OLD, "a"),
        ({"campaign": "old-1"}, OLD, "a"),
        ({"where": "driver=550"}, OLD, "a"),
        ({"until": "2025-03-03"}, OLD, "a"),
        ({"since": "2025-03-04"}, NEW, "ab"),
        ({"host": "b"}, NEW, "b"),
    ],
)
def test_every_page_shows_only_what_matches(two_eras, query, era, hosts):
    case = f"{era['suite']}/{era['job']}"
    ran = [(row["Case"], row["Host"]) for row in two_eras.table("", "cases", **query)]
    assert ran == [(case, host) for host in hosts]
    listed = [(row["Case"], row["Hosts"]) for row in two_eras.table("history", "cases", **query)]
    assert listed == [(case, ", ".join(hosts))]
    case_id = trial(suite=era["suite"], job=era["job"]).case_id
    assert {row["Host"] for row in two_eras.table("history", "trials", case=case_id, **query)} == set(hosts)
    compared = two_eras.table("compare", "comparison", by="campaign", **query)
    assert {row["Case"] for row in compared} == {f"{case} on {host}" for host in hosts}
    fleet = [(r["Host"], r["GPUs in use"], r["Driver"]) for r in two_eras.table("fleet", "hosts", **query)]
    assert fleet == [(host, era["gpu_name"], era["driver_version"]) for host in hosts]


def test_the_fleet_until_a_date_knows_nothing_of_later_trouble(each_site):
    down = trial(15, 1, started_at=None, status="cancelled", **found("cancelled", "rejected"))
    healthy = [row for host in "bcd" for row in history([100] * 17, host, gpu_name="H100")]
    each_site.load([*history([100] * 10 + [120] * 5, gpu_name="H100"), down, *healthy])
    campaign(each_site, 15)

    def host_a(**dates):
        row = each_site.table("fleet", "hosts", host="a", **dates)[0]
        return row["Health"], row["State"], row["Latest trial (UTC)"][:10]

    assert host_a() == ("sick: slower", "1 trial not run", "2025-03-15")
    assert host_a(until="2025-03-08") == ("no sign of sickness", "not in fleet.yaml", "2025-03-08")
    assert each_site.table("fleet", "signs", since="2025-03-13") != []
    assert each_site.table("fleet", "signs", since="2025-03-16") == []


def test_a_history_has_only_the_annotations_of_its_dates(site):
    site.load(history([100] * 5))
    annotate(site.warehouse, site.store, "New fans", None, FIRST_NIGHT.replace(day=3))
    for dates, count in (({}, 1), ({"since": "2025-03-04"}, 0), ({"until": "2025-03-02"}, 0)):
        assert len(site.table("history", "annotations", case=trial().case_id, **dates)) == count


@pytest.mark.parametrize(
    "query", [{}, {"suite": "nightly"}, {"host": "a"}, {"job": ["bert", "resnet"]}, {"where": "driver=550"}]
)
def test_a_case_that_missed_last_night_keeps_its_slowdown_under_any_filter(site, query):
    same = {"driver_version": "550"}
    site.load([*history([100] * 10 + [120] * 5, job="bert", **same), *history([100] * 16, **same)])
    site.load(history([100] * 10 + [120] * 6, "b", suite="other", job="llama"))
    lines = [row["What"] for row in site.table("", "attention", **query) if row["Kind"] == "worse"]
    assert sorted(lines) == ["nightly/bert on a", *["other/llama on b"] * (not query)]
