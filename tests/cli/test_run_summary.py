"""The medians that `run` prints are those that the warehouse holds."""

import json

import pytest

from benchfleet import Results
from benchfleet.cli.running import print_summary
from benchfleet.cli.terminal import Format
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import trial


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path))
    return Results()


def on_nodes(**durations_s):
    placed = [(node, duration_s) for node, values in durations_s.items() for duration_s in values]
    return [trial(0, n, nodes=node, duration_s=duration_s) for n, (node, duration_s) in enumerate(placed)]


def stopped(*step_times_s):
    fields = {"stopped_when_measured": True, "throughput": 50, "throughput_unit": "samples/s"}
    return [
        trial(0, n, duration_s=10 * 2**n, step_time_p50_s=s, **fields) for n, s in enumerate(step_times_s)
    ]


@pytest.mark.parametrize(
    ("trials", "verdict", "duration_s", "throughput"),
    [
        (on_nodes(n1=[100] * 3, n2=[140] * 3), "trusted", 120, None),
        (on_nodes(n1=[100] * 3, n2=[200, 300, 200, 300]), "trusted", 100, None),
        (on_nodes(n1=[100, 150, 100, 150]), "trusted, unstable", None, None),
        (stopped(0.1, 0.1, 0.1, 0.1), "trusted", None, 50),
        (stopped(0.1, 0.2, 0.1, 0.2), "trusted, unstable", None, None),
    ],
    ids=["nodes differ", "one node splits", "every node splits", "stopped", "stopped, and steps split"],
)
def test_run_and_the_warehouse_agree_on_a_night(results, capsys, trials, verdict, duration_s, throughput):
    load(results.warehouse, trials)
    print_summary(results.warehouse, "nightly-0", Format.JSON)
    [row] = json.loads(capsys.readouterr().out)
    assert (row["verdict"], row["duration_s"], row["throughput"]) == (verdict, duration_s, throughput)
    stored = results.sql("SELECT unstable, duration_median_s, throughput_median FROM case_summary")
    assert stored.iloc[0].tolist() == ["unstable" in verdict, duration_s, throughput]


def test_a_terminal_has_a_row_with_units_for_each_verdict(results, capsys):
    case = {"parameters": {"precision": "bf16"}, "throughput": 1520.4, "throughput_unit": "samples/s"}
    trials = [trial(0, n, duration_s=60 + n, gpu_energy_j=25000, **case) for n in range(3)]
    trials += [trial(0, 3, duration_s=90, verdict="suspect", **case), trial(0, 4, verdict="rejected", **case)]
    load(results.warehouse, trials)
    print_summary(results.warehouse, "nightly-0", Format.TABLE)
    assert capsys.readouterr().out.splitlines() == [
        "  host  verdict   trials  duration       throughput  GPU energy",
        "  ----  --------  ------  --------  ---------------  ----------",
        "resnet (precision=bf16)",
        "  a     trusted        3      61 s  1,520 samples/s    25,000 J",
        "  a     suspect        1      90 s  1,520 samples/s           -",
        "  a     rejected       1         -                -           -",
    ]


def test_a_campaign_with_no_trials_has_no_rows(results, capsys):
    print_summary(results.warehouse, "nightly-0", Format.JSON)
    assert json.loads(capsys.readouterr().out) == []
