"""Metrics that stop being measured, and trials that finish and are rejected: alerts, gates and pages."""

import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.settings import Settings
from benchfleet.store.warehouse.load import load
from tests.results.judging import gate
from tests.store.warehouse.trials import history, trial
from tests.web.site import Site

DECLARED = {"declared_metrics": {"p99": {"better": "lower"}}}
MEASURED = {"throughput": 50, "gpu_energy_j": 900, "metrics": {"p99": 7, "other": 1}, **DECLARED}
STOPPED = {"stopped_when_measured": True, "step_time_p50_s": 0.1}


@pytest.fixture
def site(tmp_path):
    return Site(Settings(home=tmp_path, include=tmp_path))


@pytest.fixture
def results(site):
    return Results.of(site.warehouse, site.store)


def alerts_after(site, first_night, nights, **fields):
    load(site.warehouse, history([100] * nights, first_night=first_night, **MEASURED | fields))
    return "\n".join(analyse(site.warehouse, site.store, lambda _: None))


@pytest.mark.parametrize(
    ("metric", "before", "after"),
    [
        ("throughput", {}, {"throughput": None}),
        ("gpu_energy_j", {}, {"gpu_energy_j": None}),
        ("p99", {}, {"metrics": {"p99": None}}),
        ("step_time_p50_s", STOPPED, {"stopped_when_measured": False}),
        ("throughput", STOPPED, STOPPED | {"throughput": None}),
    ],
)
def test_a_metric_that_stops_alerts_once_and_is_withdrawn_if_it_returns(site, results, metric, before, after):
    assert alerts_after(site, 0, 12, **before) == ""
    _, line = alerts_after(site, 12, 1, **after).splitlines()
    assert f"unmeasured_pct({metric}) +100.0 points (worse, provisional) from 2025-03-13" in line
    assert len(gate(results).failures) == 1
    assert alerts_after(site, 13, 1, **after) == ""
    assert "withdrawn" in alerts_after(site, 14, 1, **before)
    assert gate(results).passes()


@pytest.mark.parametrize(
    "after",
    [
        STOPPED | {"metrics": {"p99": None}},
        {"throughput": None, "corrections": "parsers_2"},
        {"metrics": {"p99": 7}},
        {"metrics": {}, "declared_metrics": {}},
        {"gpu_energy_j": None, "source": "csv"},
    ],
    ids=["the probe's stop", "an upgrade", "never declared", "no longer declared", "an import"],
)
def test_what_was_ended_on_purpose_alerts_nobody(site, after):
    alerts_after(site, 0, 12)
    assert alerts_after(site, 12, 6, **after) == ""


def test_an_accepted_loss_passes_the_gate_and_hides_no_other(site, results):
    alerts_after(site, 0, 12)
    change_id = alerts_after(site, 12, 4, gpu_energy_j=None)[-13:-1]
    assert "Trials without gpu_energy_j" in site.html("history", case=trial().case_id)
    accept(results.select(Filter()), [change_id], "The new card has no sensor")
    assert gate(results).passes() and not gate(results, ["gpu_energy_j"]).passes()
    assert "unmeasured_pct(throughput)" in alerts_after(site, 16, 1, gpu_energy_j=None, throughput=None)


def test_a_pools_nodes_may_differ_in_their_sensors_but_not_all_lose_them(site):
    def alerts(first_night, nodes):
        for night, node in enumerate(nodes, first_night):
            load(site.warehouse, history([100], "pool", night, nodes=node, cpu_energy_j={"a": 9}.get(node)))
        return "\n".join(analyse(site.warehouse, site.store, None))

    assert alerts(0, "aaabaaaabaaaaabaaaaaaaabbb") == ""
    assert "unmeasured_pct(cpu_energy_j)" in alerts(26, "cdefgh")


def test_trials_that_finish_and_are_rejected_have_failed(site, results):
    alerts_after(site, 0, 12)
    assert "failed_pct +100.0 points" in alerts_after(site, 12, 1, verdict="rejected")
    assert not gate(results).passes(allow_unjudged=True)
