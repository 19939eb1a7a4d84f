"""A pool on the path that users take: loaded trials, the warehouse, alerts, gates and pages."""

import pytest
from pytest import approx

from benchfleet.quality.peers import set_outlier_ratios
from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.settings import Settings
from benchfleet.store.warehouse.load import load
from tests.results.judging import gate
from tests.store.warehouse.trials import history, trial
from tests.web.site import Site


def on_node(node, durations_s, **fields):
    trials = history(durations_s, "pool", nodes=node, **fields)
    return [row.model_copy(update={"trial_id": f"{row.trial_id}-{node}"}) for row in trials]


@pytest.fixture
def site(tmp_path):
    return Site(Settings(home=tmp_path, include=tmp_path))


def test_sick_nodes_are_stored_told_shown_and_accepted_one_by_one(site):
    levels = {
        "n1": [100] * 8 + [110] * 5,
        "n2": [104] * 8 + [115] * 5,
        "n3": [92] * 13,
        "n4": [130] * 13,
        "n5": [135] * 13,
    }
    load(site.warehouse, [row for node, own in levels.items() for row in on_node(node, own)])
    results = Results.of(site.warehouse, site.store)

    [message] = analyse(site.warehouse, site.store, None)

    assert "n1 of pool is slower since 2025-03-09" in message and "n2 of pool is slower" in message
    assert results.sql("SELECT host, node FROM sick_hosts ORDER BY 2").to_numpy().tolist() == [
        ["pool", "n1"],
        ["pool", "n2"],
    ]
    assert results.sql("SELECT DISTINCT unstable, trusted_trials FROM case_summary").to_numpy().tolist() == [
        [0, 15]
    ]
    assert "n1 of pool is slower" in site.html("") and "n2 of pool" in site.html("fleet")
    assert {row["Nodes"] for row in site.table("history", "nights", case=trial().case_id)} == {"5 nodes"}

    accept(results.select(Filter()), [results.sick_hosts()["change_id"][0]], None)
    _, hosts = results.select(Filter()).judge_hosts()
    assert ([words[:10] for words in hosts.failures], hosts.unjudged, hosts.judged) == (["n2 of pool"], [], 5)


def test_an_unstable_node_leaves_the_rest_of_its_night(site):
    drifting = [trial(0, n, "pool", nodes="n2", duration_s=s) for n, s in enumerate((400, 300, 200, 100), 4)]
    load(site.warehouse, [*on_node("n1", [100]), *drifting])
    summary = Results.of(site.warehouse, site.store).sql("SELECT unstable, duration_mean_s FROM case_summary")
    assert summary.to_numpy().tolist() == [[0, approx(100, abs=1)]]


def test_a_slow_node_makes_no_outlier():
    trials = [*on_node("a,b", [1], throughput=10), *on_node("c", [1], throughput=20, repetitions=5)]
    trials[0].nodes = "b,a"
    set_outlier_ratios(trials)
    assert {row.throughput_outlier_ratio for row in trials} == {1}


def moved(site, *stretches):
    """Loads stretches of (node, duration, nights), and returns the gate at 3%."""
    first_night = 0
    for node, duration_s, nights in stretches:
        load(site.warehouse, on_node(node, [duration_s] * nights, first_night=first_night))
        first_night += nights
    return gate(Results.of(site.warehouse, site.store), threshold_pct=3)


@pytest.mark.parametrize("nights", [1, 2, 3, 20])
@pytest.mark.parametrize("duration_s", [104, 112])
def test_a_step_as_the_pool_changes_nodes_does_not_pass(site, duration_s, nights):
    assert not moved(site, ("n1", 100, 12), ("n2", duration_s, nights)).passes()


@pytest.mark.parametrize(
    ("stretches", "passes"),
    [
        ([("n2", 102, 8)], True),
        ([("n2", 92, 8)], True),
        ([("n2", 108, 8), ("n2", 100, 8)], True),
        ([("n2", 108, 8), ("n1", 100, 1), ("n2", 108, 4)], True),
        ([("n2", 108, 8), ("n1", 108, 1), ("n2", 108, 4)], False),
        ([("n2", 92, 8), ("n1", 100, 8)], True),
        ([("n2", 102, 8), ("n3", 104.5, 8)], False),
    ],
    ids=["small", "faster", "fixed", "the node's", "the job's", "back again", "adding up"],
)
def test_a_move_passes_once_it_is_known_to_hide_nothing(site, stretches, passes):
    assert moved(site, ("n1", 100, 12), *stretches).passes() == passes


def test_a_step_behind_a_move_alerts_nobody_and_can_be_accepted(site):
    [doubt] = moved(site, ("n1", 100, 12), ("n2", 110, 8)).unjudged
    assert "on 2025-03-13, as the pool changed nodes" in doubt
    assert analyse(site.warehouse, site.store, None) == []
    results = Results.of(site.warehouse, site.store)
    [change] = accept(results.select(Filter()), [doubt[-12:]], "n1 was retired")
    assert change.change_pct == approx(10, abs=0.5)
    assert gate(results, threshold_pct=3).passes()
