import numpy as np
import pandas as pd
import pytest

from benchfleet.stats.history.changes import find_changes
from benchfleet.stats.history.sick_hosts import find_sick_hosts
from benchmarks.sick_hosts import rates_pct
from benchmarks.simulation import FIRST_NIGHT, NIGHTS, as_results, fleet, stepped

HOSTS = 8


@pytest.fixture
def values():
    return fleet(np.random.default_rng(11), HOSTS)


def first_host_from(night):
    return np.where(np.arange(HOSTS) == 0, night, NIGHTS)


@pytest.fixture
def one_slows(values):
    return as_results(stepped(values, first_host_from(50), 6), HOSTS)


def test_fleets_of_fifty():
    rates = rates_pct(seed=11, fleets=3, correlation=0.0)
    assert set(rates.index[rates > 0]) == set(rates.index[rates == 100])
    assert list(rates.index[rates > 0]) == [
        "one slows 5%: it is named",
        "one slows 5%: its change is the host's",
        "all slow 5%: the fleet's on 45 hosts or more",
    ]


def test_it_gives_the_evidence_whatever_the_row_order(one_slows):
    (row,) = find_sick_hosts(one_slows)
    assert (row.host, row.symptom, row.peers) == ("host-0", "slower", HOSTS - 1)
    assert (row.change_pct, row.peers_change_pct) == pytest.approx((6, 0), abs=1)
    assert find_sick_hosts(one_slows.sample(frac=1, random_state=1)) == [row]


def test_a_host_that_recovered_is_left_alone(values):
    values = stepped(stepped(values, first_host_from(30), 10), first_host_from(60), -9)
    assert find_sick_hosts(as_results(values, HOSTS)) == []


def test_the_first_host_of_a_rollout_is_left_alone_once_the_rest_follow(values):
    assert find_sick_hosts(as_results(stepped(values, 40 + np.arange(HOSTS), 8), HOSTS)) == []


def test_a_faster_fleet_does_not_hide_a_sick_host(values):
    values = stepped(stepped(values, first_host_from(30), 6), 60, -15)
    assert [row.host for row in find_sick_hosts(as_results(values, HOSTS))] == ["host-0"]


def test_hotter_and_hungrier(values):
    results = as_results(values, HOSTS)
    sick = (results["host"] == "host-3") & (results["started_at"] > FIRST_NIGHT + pd.Timedelta(days=60))
    results["gpu_temp_max_c"] = (0.6 * results["duration_s"]).round() + 9 * sick
    results["gpu_power_mean_w"] = 3 * results["duration_s"] + 30 * sick
    rows = find_sick_hosts(results)
    assert [(row.host, row.symptom) for row in rows] == [("host-3", "hungrier"), ("host-3", "hotter")]
    assert rows[1].after - rows[1].before == pytest.approx(9, abs=1)


def test_one_gpu_of_a_host(one_slows):
    (row,) = find_sick_hosts(
        one_slows.assign(gpu_uuids=one_slows["host"].str.replace("host", "GPU"), host="one")
    )
    assert (row.host, row.gpu_uuids) == ("one", "GPU-0")


def test_other_models_of_gpu_are_not_peers(one_slows):
    assert find_sick_hosts(one_slows.assign(gpu_name=np.where(one_slows["host"] == "host-0", "A", "B"))) == []


def test_an_accepted_change_is_the_new_baseline(one_slows):
    assert find_sick_hosts(one_slows, accepted=[change.mark for change in find_changes(one_slows)]) == []


@pytest.mark.parametrize(
    ("wrong", "symptom", "alone", "everywhere"),
    [
        ({"verdict": "suspect", "gpu_throttled_s": 9.0}, "throttling", True, True),
        ({"verdict": "suspect"}, "untrusted", True, False),
        ({"status": "failed"}, "failing", False, False),
    ],
)
def test_a_host_whose_trials_leave_the_analysis(values, wrong, symptom, alone, everywhere):
    results = as_results(values, HOSTS)
    late, first_host = (
        results["started_at"] >= FIRST_NIGHT + pd.Timedelta(days=85),
        results["host"] == "host-0",
    )
    one, every = (
        results.assign(**{name: pd.Series(value, results.index).where(rows) for name, value in wrong.items()})
        for rows in (late & first_host, late)
    )
    (row,) = find_sick_hosts(one)
    assert (row.host, row.symptom, row.before, row.after, row.peers_change_pct) == (
        "host-0",
        symptom,
        0,
        100,
        0,
    )
    assert len(find_sick_hosts(one[first_host])) == alone
    assert len(find_sick_hosts(every)) == HOSTS * everywhere
    assert [change.scope for change in find_changes(every)] == ([] if everywhere else ["fleet"] * HOSTS)


def test_a_host_whose_nights_turn_unstable_is_named_but_one_such_night_is_not():
    values = np.ones((2, 30, 6))
    values[0, 24:] = values[1, 29] = [3, 3, 3, 1, 1, 1]
    assert [(row.job, row.symptom) for row in find_sick_hosts(as_results(values))] == [("0", "unstable")]


def test_no_hosts(one_slows):
    assert find_sick_hosts(one_slows.assign(host=None)) == find_sick_hosts(pd.DataFrame()) == []


@pytest.mark.parametrize(("absent_nights", "hosts"), [(14, ["host-0"]), (15, [])])
def test_a_machine_that_no_longer_runs_the_case_is_no_longer_sick(one_slows, absent_nights, hosts):
    is_late = (one_slows["started_at"] - FIRST_NIGHT).dt.days >= NIGHTS - absent_nights
    results = one_slows[~(is_late & (one_slows["host"] == "host-0"))]
    assert [row.host for row in find_sick_hosts(results)] == hosts
