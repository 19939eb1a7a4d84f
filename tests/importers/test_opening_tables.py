"""After an import, a study's report opens with the table that its authors published."""

import base64
import json
import re
from pathlib import Path

from pytest import approx

from benchfleet.cli.analyse import report
from benchfleet.settings import Settings
from tests.importers.test_cat import LOG, run  # noqa: F401
from tests.importers.test_report_json import REPORT
from tests.web.site import csv_rows, opening_tables


def test_green_ai_in_a_folder_with_no_project(home, data, expected, tmp_path, monkeypatch):
    home.take("green-ai", data / "greenai")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHFLEET_HOME", str(home.settings.home))
    monkeypatch.setattr("benchfleet.web.report._MOST_TRIALS", 1)
    report(suite=["green-ai"])
    html = Path("report.html").read_text().partition("<main>")[2]
    assert re.search("<h2>(.*?)<", html)[1] == "Time and energy by framework: imported from green-ai"
    rows = csv_rows(base64.b64decode(re.search('text/csv;base64,(.*?)"', html)[1]))
    names = {"Duration": "seconds", "GPU": "gpu_j", "CPU": "pkg_j", "DRAM": "ram_j"}
    assert len({(row["model"], row["Metric"]) for row in rows}) == len(rows) == 24
    for row in rows:
        answer = expected["greenai_train"][row["model"]][names[row["Metric"].split()[0]]]
        means, p_value = answer["mean_of_files"], answer["p_mann_whitney_exact"]
        assert {name: row[name] for name in means} == approx(means, abs=0.001)
        assert row["PyTorch: ratio"] == approx(means["PyTorch"] / means["TensorFlow"], rel=1e-5)
        assert (row["PyTorch: p"], row["PyTorch: adjusted p"]) == approx((p_value, 24 * p_value))
        assert row["PyTorch: A12"] == answer["a12_pytorch_greater"]
        assert row["PyTorch: outcome"] == ("worse" if answer["a12_pytorch_greater"] else "better")


def test_lambda(home, data, expected):
    home.take("lambda", data / "lambda")
    answers = {}
    for log, answer in expected["lambda"].items():
        parts = re.search(r"logs/(.*)\.logs/.*-(fp\d\d)-(\d)gpus(?:-(inference))?/(\w+)-(\d+)/", log)
        host, precision, gpus, mode, model, batch_size = parts.groups("train")
        assert int(batch_size) * int(gpus) == answer["global_batch"]
        answers[host, int(gpus), precision, mode, model] = answer["images_per_sec"], batch_size
    laptop, server = sorted({host for host, *_ in answers}, key=str.casefold)
    for baseline, card in (((), server), ((f"host={laptop}", "gpu_count"), laptop)):
        tables = opening_tables(home.settings, "lambda", *baseline).values()
        (caption, throughputs), (_, ratios) = (
            (
                caption,
                {tuple(row[n] for n in ("host", "gpu_count", "precision", "mode")): row for row in rows},
            )
            for caption, rows in tables
        )
        assert "images/s" in caption and 6 * len(throughputs) == len(answers)
        for (*place, model), (images_per_s, batch_size) in answers.items():
            row = throughputs[tuple(place)]
            assert row[model] == images_per_s
            assert f"{model}: batch_size {batch_size} " in f"{row['Notes']} " or not images_per_s
            of_card, _ = answers.get((card, 1, *place[2:], model), (None, None))
            ratio = (
                images_per_s
                and of_card
                and ("baseline" if place[:2] == [card, 1] else images_per_s / of_card)
            )
            assert ratios[tuple(place)][f"{model}: ratio"] == ratio


def test_mlperf(home, data, expected):
    home.take("mlperf", data / "mlperf")
    [(_, rows)] = opening_tables(home.settings, "mlperf-ssd").values()
    answers = {Path(folder).parent.name: answer for folder, answer in expected["mlperf"].items()}
    assert sorted(row["host"] for row in rows) == sorted(answers)
    assert {row["version"] for row in rows} == {"v0.5", "v0.6", "v3.0", "v4.0"}
    for row in rows:
        answer = answers[row["host"]]
        assert row["Score (min)"] == approx(answer["score_minutes"], abs=1e-5)
        assert ("at least three runs" in row["Notes"]) == (answer["score_minutes"] is None)
        [energy_j] = answer.get("run_energy_j", {"": None}).values()
        assert row["System energy (J)"] == approx(energy_j, abs=1)


def test_cat(home, run, tmp_path):  # noqa: F811
    for tracer, elapsed_s in (("vanilla", 100), ("catbpf", 125), ("catstrace", 400)):
        run(tracer, f"{LOG}ELAPSED TIME: {elapsed_s} s\n")
    home.take("cat", tmp_path)
    [(_, rows)] = opening_tables(home.settings, "cat").values()
    assert [(row["wrapper"], row["Duration (s): change (%)"]) for row in rows] == [
        ("none", "baseline"),
        ("catbpf", 25),
        ("catstrace", 300),
    ]


def test_platforms_in_a_project_without_that_suite_are_priced_by_its_fleet(home, write, tmp_path):
    write("aws-report.json", json.dumps(REPORT | {"time": 7200}))
    write("ibm-report.json", json.dumps(REPORT | {"time": 3600, "gpuinfo": "Attached GPUs : 1"}))
    home.take("report-json", tmp_path)
    include = write("include/fleet.yaml", "hosts: {aws: {price_usd_per_hour: 0.9}}").parent
    [(caption, rows)] = opening_tables(
        Settings(home.settings.home, include), "platforms", "host=aws"
    ).values()
    assert [[row[name] for name in ("host", "Duration (s): ratio", "Cost (USD)")] for row in rows] == [
        ["aws", "baseline", 1.8],
        ["ibm", 0.5, None],
    ]
    assert "aws 0.9" in caption
