import numpy as np
import pandas as pd
import pytest
from pytest import approx

from benchfleet.stats.compare.comparison import compare
from benchfleet.stats.compare.effects import Sample, paired_effect
from benchfleet.stats.history.changes import find_changes
from benchfleet.stats.history.gate import judge_changes
from benchfleet.stats.history.sick_hosts import find_sick_hosts
from benchmarks import pools
from benchmarks.simulation import NIGHTS, as_results, stepped

WIDE = pools.SPREADS["plus or minus 8%"]


@pytest.fixture
def generator():
    return np.random.default_rng(7)


def on_nodes(values, nodes):
    """One history. `nodes` names each night's, or each trial's."""
    names = np.broadcast_to(np.reshape(nodes, (values.shape[1], -1)), values.shape[1:])
    return as_results(values).assign(host="pool", nodes=names.ravel().astype(str))


def steps(results):
    return [(pools.night_of(row), round(row.change_pct)) for row in find_changes(results)]


@pytest.mark.parametrize("spread", pools.SPREADS.values())
def test_a_step_is_found_on_one_random_node_a_night(spread):
    pct = pools.random_node_pct(3, 20, spread)
    assert pct["5% step: found, and alerts"] >= 95
    assert pct["unchanged: alerts"] == 0


def test_a_node_that_slows_is_named_and_is_no_change_of_the_pool():
    assert list(pools.each_node_pct(3, 1, WIDE).values()) == [100, 0, 0]


@pytest.mark.parametrize("count", [2, 3, 6])
def test_a_small_pool_tells_its_sick_node_from_a_step_in_the_code(generator, count):
    values = stepped(stepped(pools.noise(generator, count), [30] + [NIGHTS] * (count - 1), 10), 60, 5)
    results = pools.on_each_node(generator, values, WIDE)
    assert steps(results) == [(60, 5)]
    assert [(row.host, row.node) for row in find_sick_hosts(results)] == [("pool", "node-0")]


def test_what_slows_every_node_in_turn_is_a_change_of_the_pool(generator):
    values = stepped(pools.noise(generator, 4), [15, 35, 55, 75], 10)
    assert sum(pct for _, pct in steps(pools.on_each_node(generator, values, WIDE))) == approx(10, abs=2)


def test_each_trial_may_land_on_another_node_and_some_are_strays(generator):
    nodes, strays = generator.integers(50, size=(NIGHTS, 3)), generator.random((NIGHTS, 3)) < 0.02
    values = (
        stepped(pools.noise(generator, 1), 70, 3) * generator.uniform(*WIDE, 50)[nodes] * (1 + strays / 4)
    )
    assert steps(on_nodes(values, nodes)) == [(70, 3)]


def test_nodes_that_never_come_back_still_show_a_step(generator):
    values = stepped(pools.noise(generator, 1), 50, 10) * generator.uniform(1, 1.04, (NIGHTS, 1))
    assert steps(on_nodes(values, np.arange(NIGHTS))) == [(50, 10)]


@pytest.mark.parametrize("night", [45, NIGHTS - 1])
def test_moving_to_another_node_is_no_change_unless_no_node_could_explain_it(generator, night):
    nodes, values = np.where(np.arange(NIGHTS) < night, "a", "b"), pools.noise(generator, 1)
    assert steps(on_nodes(stepped(values, night, 8), nodes)) == []
    [change] = find_changes(on_nodes(stepped(values, night, 100), nodes))
    assert (change.change_pct, change.provisional) == (approx(100, abs=4), night > 45)
    assert list(map(str, change.environment_changes)) == ["nodes: a -> b"]


def test_a_large_step_alerts_on_its_first_night_at_its_full_size(generator):
    nodes = generator.integers(10, size=NIGHTS)
    values = stepped(pools.noise(generator, 1), NIGHTS - 1, 12) * generator.uniform(*WIDE, (10, 1))[nodes]
    [change] = find_changes(on_nodes(values, nodes))
    assert (change.provisional, change.change_pct) == (True, approx(12, abs=2))


def test_a_driver_that_differs_between_nodes_is_no_lead_but_an_upgrade_is(generator):
    results = pools.on_random_nodes(generator, stepped(pools.noise(generator, 1), 50, 5), WIDE)
    is_later = results.index >= 150
    results["gpu_uuids"] = "GPU-" + results["nodes"]
    results["driver_version"] = np.where(results["nodes"].str[-1].isin(list("01234")), "550", "560")
    results["commits"] = np.where(is_later, '{"code": "b"}', '{"code": "a"}')
    assert list(map(str, find_changes(results)[0].environment_changes)) == ["commits.code: a -> b"]
    results.loc[is_later, "driver_version"] = "570"
    assert {lead.field for lead in find_changes(results)[0].environment_changes} == {
        "commits.code",
        "driver_version",
    }


@pytest.mark.parametrize(("bad_nodes", "changed", "sick"), [(1, [], ["node-0"]), (4, ["untrusted_pct"], [])])
def test_untrusted_trials_are_one_nodes_sickness_or_the_pools_change(generator, bad_nodes, changed, sick):
    results = pools.on_each_node(generator, pools.noise(generator, 4), WIDE)
    is_bad = (results["nodes"].str[-1].astype(int) < bad_nodes) & (results.index % 270 >= 240)
    results["verdict"] = np.where(is_bad, "suspect", "trusted")
    assert [row.metric for row in find_changes(results)] == changed
    assert [row.node for row in find_sick_hosts(results)] == sick


@pytest.mark.parametrize("seed", range(4))
def test_a_wild_pool_gives_finite_answers_in_any_order(seed):
    generator = np.random.default_rng(seed)
    nights, nodes = generator.integers(16, size=50), generator.integers(2 + 9 * seed, size=50)
    values = generator.choice([1, 1, 1, 1, 1.1, 50, 1e-9], 50) * np.where(nights > 8, 3, 1)
    results = as_results(values.reshape(1, -1, 1)).assign(host="pool", nodes=nodes.astype(str))
    results["campaign_id"] = nights.astype(str)
    results["started_at"] = results["started_at"][0] + pd.to_timedelta(nights, unit="D")
    found = find_changes(results)
    assert np.isfinite([row.change_pct for row in found]).all()
    assert [row.mark for row in find_changes(results[::-1])] == [row.mark for row in found]


def two_campaigns(generator, old_nodes, new_nodes, change_pct):
    """Each name is one trial. Nodes differ by up to 8% either way."""
    nodes, is_new = (
        np.array([*old_nodes, *new_nodes]),
        np.arange(len(old_nodes) + len(new_nodes)) >= len(old_nodes),
    )
    values = generator.uniform(*WIDE, 50)[nodes] * generator.normal(1, 0.01, len(nodes))
    results = on_nodes((values * (1 + is_new * change_pct / 100)).reshape(1, 1, -1), nodes)
    return results.assign(campaign_id=np.where(is_new, "new", "old"))


@pytest.mark.parametrize(
    ("old", "new", "trials"),
    [(range(20), range(5, 25), 15), ([0, 1] * 3 + [0] * 6, [0, 1] * 3 + [1] * 6, 12)],
)
def test_compare_pairs_by_node(generator, old, new, trials):
    [row] = compare(two_campaigns(generator, old, new, 3), "campaign", ignore=["campaign"])
    assert (row.outcome, row.ratio, row.trials) == ("worse", approx(1.03, abs=0.01), trials)
    assert row.ratio == approx(row.mean / row.baseline_mean) and row.ratio_high - row.ratio_low < 0.03


def test_a_paired_interval_holds_the_truth(generator):
    nodes, offsets = np.arange(6), generator.uniform(*WIDE, 6)
    effects = [
        paired_effect(*(Sample(offsets * generator.normal(1, 0.01, 6)) for _ in range(2)), (nodes, nodes))[2]
        for _ in range(200)
    ]
    assert 0.9 < np.mean([row.low < 1 < row.high for row in effects]) < 0.99
    assert np.mean([row.p_value < 0.05 for row in effects]) < 0.07


def test_one_node_against_another_is_not_taken_for_a_change(generator):
    results = two_campaigns(generator, [0] * 5, [1] * 5, 0)
    assert [row.outcome for row in compare(results, "campaign")] == ["not comparable"]
    [ignored], [by_node] = compare(results, "campaign", ignore=["nodes"]), compare(results, "nodes")
    assert ignored.ratio == by_node.ratio != approx(1, abs=0.01)
    [row] = compare(two_campaigns(generator, [0, 1, 2] * 5, [3, 4, 5] * 5, 0), "campaign")
    assert row.outcome == "no clear difference"


@pytest.mark.parametrize("seed", range(12))
def test_large_steps_of_a_small_pool_fall_on_their_nights_and_make_no_node_sick(seed):
    generator = np.random.default_rng(seed)
    nodes, levels = generator.integers(3, size=(25, 3)), np.repeat([1, 1.6, 1.144, 1.3], [7, 6, 6, 6])
    values = levels[:, None] * np.array([1, 1.02, 0.985])[nodes] * generator.normal(1, 0.002, (1, 25, 3))
    results = on_nodes(values, nodes)
    assert [night for night, _ in steps(results)] == [7, 13, 19]
    assert find_sick_hosts(results) == []


@pytest.mark.parametrize("night", [45, NIGHTS - 2, NIGHTS - 1])
@pytest.mark.parametrize(("step_pct", "passes"), [(0, 30), (6, 0)])
def test_a_move_passes_the_gate_only_without_a_step(generator, night, step_pct, passes):
    results = as_results(stepped(pools.noise(generator, 30, 0.005), night, step_pct))
    results["nodes"] = np.where(results.index % (3 * NIGHTS) < 3 * night, "a", "b")
    _, verdicts = judge_changes(results, threshold_pct=3)
    assert sum(not (verdict.unjudged or verdict.regressions) for verdict in verdicts) == passes
