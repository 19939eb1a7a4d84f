"""The studies' own files give the studies' own figures."""

import csv
import json
from pathlib import Path

import pytest
from pytest import approx

from benchfleet.results.filters import Filter
from benchfleet.results.reading import read_results
from benchfleet.stats.compare.comparison import compare


def test_green_ai_means(home, data, expected):
    imported = home.take("green-ai", data / "greenai")
    assert (imported.verdicts, imported.messages.problems) == ({"trusted": 120}, [])
    means = home.rows(
        """SELECT job, framework, AVG(duration_s) AS seconds, AVG(gpu_energy_j) AS gpu_j,
        AVG(cpu_energy_j) AS pkg_j, AVG(dram_energy_j) AS ram_j
        FROM trusted_results WHERE mode = 'train' GROUP BY case_id"""
    )
    assert len(means) == 12
    for row in means:
        for metric, answers in expected["greenai_train"][row["job"]].items():
            assert row[metric] == approx(answers["mean_of_files"][row["framework"]], abs=0.001)
            if (row["job"], row["framework"]) != ("ssd", "TensorFlow"):  # The paper differs from its files.
                assert int(row[metric]) == answers["published_mean"][row["framework"]]


def test_green_ai_comparisons(home, data, expected):
    home.take("green-ai", data / "greenai")
    assert [row["unstable"] for row in home.rows("SELECT unstable FROM case_summary")] == [False] * 12
    names = {
        "duration_s": "seconds",
        "gpu_energy_j": "gpu_j",
        "cpu_energy_j": "pkg_j",
        "dram_energy_j": "ram_j",
    }
    rows = compare(read_results(home.warehouse, Filter()), by="framework")
    assert len(rows) == 24
    for row in rows:
        answer = expected["greenai_train"][row.job][names[row.metric]]
        means = answer["mean_of_files"]
        assert (row.value, row.baseline) == ("PyTorch", "TensorFlow")
        assert row.p_value == approx(answer["p_mann_whitney_exact"])
        assert row.a12 == answer["a12_pytorch_greater"]
        assert row.ratio == approx(means["PyTorch"] / means["TensorFlow"], rel=1e-5)
        assert row.outcome == ("worse" if row.a12 else "better")


def lambda_log(row):
    case = json.loads(row["parameters"])
    settings = f"{case['data_mode']}-{case['variable_update']}-{row['precision']}-{row['gpu_count']}gpus"
    settings += "-inference" if row["mode"] == "inference" else ""
    run = f"{row['model']}-{row['batch_size']}/throughput/{row['repetition']}"
    return f"lambda/logs/{row['host']}.logs/{settings}/{run}"


def test_lambda_throughputs_and_failures(home, data, expected):
    assert home.take("lambda", data / "lambda").messages.problems == []
    rows = {lambda_log(row): row for row in home.rows()}
    assert rows.keys() == expected["lambda"].keys()
    for log, answer in expected["lambda"].items():
        row = rows[log]
        assert row["throughput"] == answer["images_per_sec"]
        assert row["batch_size"] * row["gpu_count"] == answer["global_batch"]
        outcome = ("out_of_memory", "rejected") if answer["out_of_memory"] else ("succeeded", "trusted")
        assert (row["status"], row["verdict"]) == outcome
        if answer["published"] is not None:
            assert round(row["throughput"] or 0) == answer["published"]
    assert {row["gpu_name"] for row in rows.values()} == {"RTX A6000", "GeForce RTX 2080 with Max-Q Design"}


def test_mlperf_runs_scores_and_energy(home, data, expected):
    assert home.take("mlperf", data / "mlperf").messages.problems == []
    scores = {row["host"]: row for row in home.rows("SELECT * FROM mlperf_scores")}
    assert len({score["case_id"] for score in scores.values()}) == len(expected["mlperf"])
    for folder, answer in expected["mlperf"].items():
        host = Path(folder).parent.name
        runs = home.rows(f"SELECT * FROM results WHERE host = '{host}' ORDER BY repetition")
        assert [run["time_to_target_s"] for run in runs] == approx(
            [*answer["run_seconds"].values()], abs=0.001
        )
        minutes = scores[host]["score_s"] and scores[host]["score_s"] / 60
        assert minutes == approx(answer["score_minutes"], abs=1e-5)
        assert scores[host]["energy_j"] == answer["energy_j"]
        if answer["published"]:
            assert round(minutes, 3) == answer["published"]["minutes"]
        energies_j = [run["system_energy_j"] for run in runs if run["system_energy_j"]]
        assert energies_j == approx([*answer.get("run_energy_j", {}).values()], abs=1)


@pytest.mark.parametrize("machine", ["p100", "cpu32"])
def test_a_report_with_a_real_epoch_log(home, write, data, machine):
    log = data / f"keras/epoch_csv/v2/logs/{machine}/imdb_bidirectional_lstm_tensorflow.csv"
    lines = log.read_bytes().decode().splitlines(keepends=True)
    home.take("report-json", write("aws-report.json", json.dumps({"time": 900, "epoch_stats": lines})))
    assert home.rows("SELECT duration_s, accuracy FROM epochs ORDER BY epoch") == [
        {"duration_s": float(row["elapsed"]), "accuracy": float(row["val_acc"])}
        for row in csv.DictReader(lines)
    ]
