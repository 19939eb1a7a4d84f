"""How a pool's trials are shared out, warmed up and run again."""

from collections import Counter

import pytest

from benchfleet.campaign.dispatch import advance, awaited_trial, needed_trials
from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Finding
from benchfleet.schema.outcome import HostProgress
from benchfleet.suite.fleet import Fleet
from tests.campaign.plans import NOW, measured, planned_campaign


def on_a_pool(max_parallel=1, **keys):
    return planned_campaign({"pool": {"slurm": {}, "max_parallel": max_parallel}}, hosts=["pool"], **keys)


def rounds(campaign):
    return {lane: [trial.repetition for trial in campaign.trials(lane)] for lane in campaign.lanes}


def test_a_round_stays_in_one_lane_so_that_its_cases_share_a_node():
    assert rounds(on_a_pool(2, repetitions=3)) == {"pool": [1, 1, 3, 3], "pool.2": [2, 2]}
    assert list(on_a_pool(16, repetitions=3).lanes) == ["pool", "pool.2", "pool.3"]


def test_with_one_repetition_the_cases_are_shared_out():
    campaign = on_a_pool(16, repetitions=1)
    assert [[t.case.parameters["n"] for t in campaign.trials(lane)] for lane in campaign.lanes] == [[1], [2]]


def test_a_stopping_rule_has_one_lane():
    assert list(on_a_pool(4, repetitions={"min": 3, "max": 9, "precision_pct": 1}).lanes) == ["pool"]


def test_each_node_runs_everything_and_is_warmed_up_first():
    campaign = on_a_pool(2, repetitions=2, each_node=True, warmup_trials=1).on_nodes({"pool": list("abc")})
    trials = [trial for lane in campaign.lanes for trial in campaign.trials(lane)]
    assert "".join(trial.node for trial in trials) == "a" * 6 + "c" * 6 + "b" * 6
    assert [trial.set_aside for trial in trials[6:12]] == ["warmup"] * 2 + [None] * 4
    assert set(Counter((t.node, t.case.id, t.repetition) for t in trials).values()) == {1}
    assert (len({trial.id for trial in trials}), {trial.host for trial in trials}) == (18, {"pool"})


def test_warm_up_trials_leave_the_order_of_the_others_as_it_was():
    plain, warmed = (planned_campaign(seed=5, repetitions=6, warmup_trials=count) for count in (0, 2))
    assert [t.case.id for t in warmed.trials("local", 4)] == [t.case.id for t in plain.trials("local")]


def test_each_node_refuses_what_it_cannot_do():
    with pytest.raises(BadInput, match="fixed number"):
        on_a_pool(each_node=True, repetitions={"min": 3, "max": 9, "precision_pct": 1})
    with pytest.raises(BadInput, match="spans nodes"):
        on_a_pool(each_node=True, jobs=[{"name": "wide", "command": ["true"], "nodes": 2}])


def test_a_host_may_not_have_the_name_of_a_pools_lane():
    with pytest.raises(ValueError, match=r"pool\.2: is also the name"):
        Fleet(hosts={"pool": {"slurm": {}, "max_parallel": 2}, "pool.2": {}})


class Queue:
    """Every trial has ended as soon as it is queued. `fate` gives the code of its finding, if it has one."""

    def __init__(self, fate):
        self.added, self._fate = [], fate

    def add(self, trial):
        self.added.append((trial.position, trial.rerun))

    def has_ended(self, trial):
        return True

    def summary(self, trial):
        measurement = measured(trial, 10.0 + 1000 * bool(trial.set_aside))
        if code := self._fate(trial):
            measurement.status = "cancelled"
            measurement.findings.append(Finding(code=code, verdict="rejected", evidence="Why.", remedy=""))
        return measurement.model_dump(mode="json")


def dispatched(campaign, fate=lambda _: None):
    advance(campaign, "pool", progress := HostProgress(), queue := Queue(fate), NOW)
    assert awaited_trial(campaign, "pool", progress) is None
    return queue.added, HostProgress.model_validate_json(progress.model_dump_json())


def test_an_interrupted_trial_is_run_again_at_most_twice():
    campaign = on_a_pool(repetitions=2)
    fates = {
        (0, 0): "preempted",
        (2, 0): "node_failed",
        (2, 1): "evicted",
        (2, 2): "time_limit",
        (3, 0): "other",
    }
    added, progress = dispatched(campaign, lambda trial: fates.get((trial.position, trial.rerun)))
    assert sorted(added) == [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (2, 2), (3, 0)]
    assert [trial.rerun for trial in needed_trials(campaign, "pool", progress)] == [1, 0, 2, 0]
    assert progress.ended_early is None


def test_a_node_that_cannot_be_had_does_not_stop_the_others():
    campaign = on_a_pool(repetitions=2, each_node=True).on_nodes({"pool": ["a", "b"]})
    added, progress = dispatched(campaign, lambda trial: trial.node == "a" and "host_unavailable")
    assert (len(added), progress.ended_early) == (8, None)


def test_the_stopping_rule_does_not_count_warm_up_trials():
    rule = {"min": 3, "max": 20, "precision_pct": 1, "metric": "duration_s"}
    _, progress = dispatched(on_a_pool(repetitions=rule, warmup_trials=1))
    _, without = dispatched(on_a_pool(repetitions=rule))
    assert [stop.repetitions for stop in progress.stops.values()] == [
        s.repetitions for s in without.stops.values()
    ]
    assert all(stop.repetitions < 20 for stop in progress.stops.values())
