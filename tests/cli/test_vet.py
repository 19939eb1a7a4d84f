import json

import pytest
import typer
from pytest import approx
from typer.testing import CliRunner

from benchfleet import Results
from benchfleet.cli import analyse
from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import Declaration, GpuResult
from benchfleet.store.warehouse.load import load
from benchmarks import vet as simulated
from benchmarks.pools import SPREADS
from tests.results.test_references import REFERENCE, write
from tests.store.warehouse.trials import trial

app = typer.Typer()
app.command()(analyse.vet)
FAILED = {"status": "failed", "verdict": "rejected", "gpu_name": None, "gpu_uuids": None, "duration_s": None}


@pytest.fixture(autouse=True)
def warehouse(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path))
    monkeypatch.setenv("BENCHFLEET_INCLUDE", str(tmp_path))
    return Results().warehouse


def run(options=""):
    return CliRunner().invoke(app, options, catch_exceptions=False)


def rows(*columns, options=""):
    return [
        tuple(row[name] for name in columns) for row in json.loads(run(f"{options} --format json").stdout)
    ]


def matmul(host, throughput, gpu=0, night=0, repetition=1, **fields):
    card = {
        "gpu_name": "Test GPU",
        "gpu_uuids": f"GPU-{host}{gpu}",
        "gpu_count": 1,
        "throughput_unit": "TFLOP/s",
    }
    parameters = {"precision": "bf16", "gpu": gpu}
    return trial(
        night, repetition, host, "matmul", "health", parameters, throughput=throughput, **card | fields
    )


def node(name, tflops, **fields):
    """One trial on all of a node's cards, as in the suite `health`."""
    cards = {f"bf16_tflops_gpu{place}": value for place, value in enumerate(tflops)}
    return trial(
        host="pool",
        job="cards",
        suite="health",
        trial_id=name,
        nodes=name,
        gpu_name="Test GPU",
        gpu_count=len(tflops),
        gpu_uuids=",".join(f"{name}-{place}" for place in range(len(tflops))),
        metrics={"bf16_tflops": min(tflops), **cards},
        declared_metrics={"bf16_tflops": Declaration(better="higher", unit="TFLOP/s")},
        **fields,
    )


def test_a_card_that_was_always_slow_is_named_among_its_own_model(warehouse):
    levels = {"a": 600, "b": 590, "c": 612, "d": 580}
    load(warehouse, [matmul(host, level, gpu) for host, level in levels.items() for gpu in (0, 1)])
    load(warehouse, [matmul("e", 600), matmul("e", 500, gpu=1), matmul("old", 150, gpu_name="Old GPU")])
    found = rows("host", "node", "gpu", "job", "metric", "ratio", "outcome")
    assert found[:2] == [
        ("e", None, "GPU-e1", "matmul", "throughput", approx(500 / 595, abs=0.002), "slow"),
        ("old", None, "GPU-old0", "matmul", "throughput", None, "unjudged"),
    ]
    assert [row[-1] for row in found[2:]] == ["normal"] * 9
    assert "The gate passed: 2 judged" in run("--host a --fail").stderr
    with pytest.raises(BenchfleetError, match=r"e \(GPU-e1\), health/matmul .* is 0.840 of 595"):
        run("--host e --fail")
    with pytest.raises(BenchfleetError, match="1 could not be judged"):
        run("--host a --host old --fail")


def test_each_card_of_a_pools_node_is_judged_and_its_faults_are_mentioned(warehouse):
    narrow = GpuResult(uuid="n1-1", pcie_generation=5, pcie_width=8, pcie_max_generation=5, pcie_max_width=16)
    sound = narrow.model_copy(update={"uuid": "n1-0", "pcie_width": 16, "remapped_rows": 2, "xid_count": 0})
    load(warehouse, [node("n1", [600, 480], gpus=[sound, narrow]), node("n2", [590, 605, 600])])
    load(warehouse, [node("n3", [610]), node("n4", [595], gpus=[GpuResult(uuid="n4-0", remap_failed=True)])])
    found = Results().vet()
    assert found[found["faults"].notna()][
        ["node", "gpu", "metric", "outcome", "faults"]
    ].to_numpy().tolist() == [
        ["n1", "n1-1", "bf16_tflops", "slow", "PCIe 5 x8 under load, of 5 x16"],
        ["n4", "n4-0", "bf16_tflops", "normal", "a bad row of memory could not be remapped"],
    ]
    assert list(found["outcome"]) == ["slow"] + ["normal"] * 6
    with pytest.raises(BenchfleetError, match=r"n4 of pool \(n4-0\): a bad row"):
        run("--fail")


def test_with_too_few_peers_a_reference_for_the_same_case_judges(warehouse, tmp_path):
    write(
        tmp_path, "test.yaml", REFERENCE + "  - {job: cards, metrics: {bf16_tflops: 700}, tolerance_pct: 5}\n"
    )
    limited = matmul("c", 400, tuning='{"gpu_power_limit_w": 300}')
    load(
        warehouse,
        [matmul("a", 550), matmul("b", 530, throughput_unit="GB/s"), limited, node("n", [690, 650])],
    )
    assert rows("gpu", "outcome", "against", "ratio_limit") == [
        ("n-1", "slow", "reference", 0.95),
        ("GPU-b0", "unjudged", None, None),
        ("GPU-c0", "unjudged", None, None),
        ("GPU-a0", "normal", "reference", 0.9),
        ("n-0", "normal", "reference", 0.95),
    ]


def test_without_a_reference_one_machines_cards_judge_each_other(warehouse):
    load(warehouse, [node("n", [600, 590, 480, 605])])
    assert rows("gpu", "outcome", "against")[:2] == [
        ("n-2", "slow", "other GPUs"),
        ("n-0", "normal", "other GPUs"),
    ]


def test_the_latest_night_counts_and_is_held_to_its_peers_of_that_time(warehouse):
    load(warehouse, [matmul(host, 600) for host in ("a", "b", "c", "retired", "broke")])
    load(warehouse, [matmul("mended", None, **FAILED), matmul("broke", None, night=9, **FAILED)])
    load(warehouse, [matmul(host, 900, night=9) for host in ("a", "b", "c", "mended")])
    load(warehouse, [matmul("hot", 700, night=9, verdict="suspect")])
    load(warehouse, [matmul("erratic", value, 0, 9, n) for n, value in enumerate((700, 900, 700))])
    found = {host: reason or outcome for host, outcome, reason in rows("host", "outcome", "reason")}
    assert found == dict.fromkeys(("a", "b", "c", "mended", "retired"), "normal") | {
        "broke": "its latest trials did not succeed",
        "hot": "its latest trials are not trusted",
        "erratic": "most of its trials are slow, but one is not: repeat it",
    }


def test_trials_with_no_throughput_are_judged_by_duration_on_their_own_cpu(warehouse):
    assert rows("host") == []
    levels = {"a": 100, "b": 103, "c": 98, "d": 120}
    load(
        warehouse, [trial(host=host, duration_s=s, source="csv", cpu_name="X") for host, s in levels.items()]
    )
    load(warehouse, [trial(host="small", duration_s=300, cpu_name="Y")])
    assert rows("host", "metric", "outcome")[:2] == [
        ("d", "duration_s", "slow"),
        ("small", "duration_s", "unjudged"),
    ]


def load_stopped(warehouse, step_times_s, **fields):
    """Three trials on each host, whose lengths say nothing of their speed."""
    for host, times_s in step_times_s.items():
        fields |= {"stopped_when_measured": True, "duration_s": 20}
        load(warehouse, [trial(0, n, host, step_time_p50_s=s, **fields) for n, s in enumerate(times_s, 1)])


STEP_TIMES_S = {"a": [0.1] * 3, "b": [0.102] * 3, "c": [0.098] * 3, "d": [0.13] * 3}


@pytest.mark.parametrize("declared", ["nothing", "loss", "step_time_p50_s"])
def test_a_slow_host_fails_the_gate_on_its_step_time_if_the_probe_stopped_its_trials(warehouse, declared):
    declarations = {} if declared == "nothing" else {declared: Declaration(better="lower")}
    load_stopped(warehouse, STEP_TIMES_S, loss=2, declared_metrics=declarations)
    # Another case of the same job has a throughput, which must not hide this one.
    load(warehouse, [trial(host=host, parameters={"size": 2}, throughput=50) for host in "abcd"])
    found = rows("host", "metric", "ratio", "outcome")
    assert found[0] == ("d", "step_time_p50_s", approx(1.3, abs=0.001), "slow")
    assert [row[0] for row in found if row[1] == "step_time_p50_s"] == list("dabc")
    with pytest.raises(BenchfleetError, match=r"step_time_p50_s is 1\.300"):
        run("--fail")


def test_stopped_trials_whose_step_times_split_are_unjudged(warehouse):
    load_stopped(warehouse, STEP_TIMES_S | {"e": [0.1, 0.2, 0.1, 0.2]})
    assert rows("host", "outcome", "reason")[1] == ("e", "unjudged", "its latest trials are unstable")


def test_a_total_that_is_asked_of_stopped_trials_is_unjudged_with_the_true_reason(warehouse):
    load_stopped(warehouse, STEP_TIMES_S)
    why = "its latest trial was stopped when measured, so it has no totals; compare step_time_p50_s"
    assert rows("outcome", "reason", options="--metric duration_s") == [("unjudged", why)] * 4


def test_one_slow_node_of_fifty_is_named_and_healthy_fleets_are_left_alone():
    slow_pct, healthy_pct = simulated.rates_pct(5, 100, SPREADS["8% in all"], **simulated.HEALTH).values()
    assert slow_pct >= 99 and healthy_pct <= 1
