"""`why`, on traces of the shape that PyTorch writes."""

import gzip
import json
import random
import re

import pytest
from pytest import approx
from typer.testing import CliRunner

from benchfleet.cli.main import app
from benchfleet.errors import BadInput
from benchfleet.results.analysis import analyse
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.results.why import TrialEvidence, explain, sides_of_change
from benchfleet.schema.measurement import Finding, Phase
from benchfleet.schema.raw_format import encode
from benchfleet.store.warehouse.load import load
from benchfleet.trial.probe.profile import profile_of
from tests.store.warehouse.trials import trial
from tests.trial.probe.logs import log_of
from tests.trial.replay import replay
from tests.web.site import HOSTILE, Site

USUAL_MS = {"aten::mm": 50, "aten::addmm": 10, "aten::_flash_attention_forward": 20, "aten::add": 10}
EAGER_MS = {"aten::mm": 50, "aten::addmm": 10, "aten::bmm": 20, "aten::_softmax": 15, "aten::add": 40}


def span(category, name, start_ms, length_ms, operator=0):
    timing = {"ts": 1000 * start_ms, "dur": 1000 * length_ms}
    return {"ph": "X", "cat": category, "name": name, "tid": 1, "args": {"External id": operator}} | timing


def trace(kernels_ms, items):
    events, at_ms = [span("cpu_op", "aten::_local_scalar_dense", 0, 1, 99)], 0
    events += [span("cuda_runtime", "cudaStreamSynchronize", 0, 1, 99)] * items
    for number, (name, length_ms) in enumerate(kernels_ms.items()):
        events += [span("cpu_op", name, at_ms, 1, number)] * (1 + (name == "aten::add" and length_ms > 10))
        events.append(span("kernel", f"kernel of {name}", at_ms, length_ms, number))
        at_ms += length_ms
    return {"traceEvents": events}


@pytest.fixture
def folder(tmp_path_factory):
    def measured(
        step_ms=100, kernels_ms=USUAL_MS, items=1, wait_ms=0.1, tf32=True, first_s=2.0, stopped=True
    ):
        path = tmp_path_factory.mktemp("trial")
        lines = log_of([step_ms / 1000] * 20, first_s, stopped=stopped, wait_s=wait_ms / 1000)
        lines += json.dumps({"settings": {"tf32_matmul": tf32}, "profiled_steps": int(stopped)}) + "\n"
        (path / "probe.jsonl").write_text(lines)
        (path / "measurement.json").write_bytes(
            encode(replay(seconds=first_s + 4, probe={}, probe_lines=lines))
        )
        (path / "trace.json.gz").write_bytes(gzip.compress(json.dumps(trace(kernels_ms, items)).encode()))
        return path

    return measured


@pytest.mark.parametrize(
    ("planted", "kind", "name", "share_pct"),
    [
        ({"step_ms": 145, "kernels_ms": EAGER_MS}, "operator", "in place of aten::_flash_attention", 100),
        ({"step_ms": 150, "wait_ms": 40.1}, "data", "waiting for data", 80),
        ({"step_ms": 105, "items": 13}, "gpu_idle", ".item()", 100),
        ({"step_ms": 130}, "gpu_idle", "waits for its host", 100),
        ({"step_ms": 120, "kernels_ms": USUAL_MS | {"aten::mm": 70}}, "operator", "aten::mm", 100),
        (
            {"step_ms": 200, "tf32": False, "kernels_ms": USUAL_MS | {"aten::mm": 130, "aten::addmm": 30}},
            "environment",
            "tf32_matmul",
            100,
        ),
    ],
)
def test_the_planted_cause_comes_first(folder, planted, kind, name, share_pct):
    result = CliRunner().invoke(app, ["why", str(folder()), str(folder(**planted)), "--format", "json"])
    first = json.loads(result.stdout)[0]
    assert list(first) == ["kind", "name", "before", "after", "share_pct"]
    assert (first["kind"], name in first["name"], first["share_pct"]) == (kind, True, approx(share_pct))


def test_nothing_stands_out_where_only_the_host_was_a_little_slower(folder):
    explanation = explain(
        TrialEvidence.in_folder(folder()), TrialEvidence.in_folder(folder(step_ms=108, first_s=9))
    )
    assert (explanation.rows, "Nothing stands out" in explanation.summary) == ([], True)


def test_whole_runs_tell_start_up_from_steps_and_say_how_to_get_a_profile(folder):
    explanation = explain(*(TrialEvidence.in_folder(folder(first_s=s, stopped=False)) for s in (2, 9)))
    assert explanation.rows == [("startup", "until the first step", 2, 9, 100)]
    assert ["stop_after_steps" in text for text in explanation.missing] == [True, True]


def test_a_damaged_trace_leaves_what_the_steps_show(folder):
    ((after := folder(step_ms=150, wait_ms=50)) / "trace.json.gz").write_bytes(b"\x1f\x8b")
    explanation = explain(TrialEvidence.in_folder(folder()), TrialEvidence.in_folder(after))
    assert (explanation.rows[0][0], len(explanation.missing)) == ("data", 1)


def test_communication_counts_only_where_nothing_else_runs():
    events = [span("kernel", "ncclDevKernel_AllReduce", 10, 30), span("kernel", "gemm", 0, 25)]
    assert profile_of({"traceEvents": events}, 1).operators_s == approx(
        {"gemm": 0.025, "communication": 0.015}
    )


def test_on_the_cpu_an_operator_has_only_its_own_time():
    events = [span("cpu_op", "aten::linear", 0, 10, 1), span("cpu_op", "aten::addmm", 1, 8, 2)]
    assert profile_of({"traceEvents": events}, 2).operators_s == approx(
        {"aten::linear": 0.001, "aten::addmm": 0.004}
    )


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_an_alert_links_to_the_page_which_has_leads_even_without_raw_files(warehouse, settings):
    draw, site = random.Random(0), Site(settings)
    nights = [(night, 10, "550") if night < 10 else (night, 13, HOSTILE) for night in range(16)]
    load(
        warehouse,
        [
            trial(night, repetition, duration_s=draw.gauss(duration_s, 0.05), driver_version=driver)
            for night, duration_s, driver in nights
            for repetition in (1, 2, 3)
        ],
    )
    [alert] = analyse(warehouse, site.store, None, airflow_url="https://example.org/airflow/")
    change_id = re.search(r"https://example.org/airflow/benchfleet/why\?change=(\S+)", alert)[1]
    assert [row["What"] for row in site.table("why", "why", change=change_id)] == ["driver_version"]
    page = site.html("why", change=change_id)
    assert ("stop_after_steps" in page, HOSTILE in page) == (True, False)
    assert site.client.get("/why", params={"a": "none", "b": "such"}).status_code == 404


def test_a_few_slow_steps_are_not_taken_for_an_idle_gpu(folder):
    before, after = TrialEvidence.in_folder(folder()), TrialEvidence.in_folder(folder())
    after.steady = [step._replace(time_s=0.3) if n < 2 else step for n, step in enumerate(after.steady)]
    [(kind, name, _, _, share_pct)] = explain(before, after).rows
    assert (kind, name, share_pct) == ("step", "a few slow steps", 100)


def evidence(**columns):
    return TrialEvidence(trial(0, 1, **{"duration_s": 100, "throughput": 1000} | columns))


def training(seconds):
    return [Phase.model_construct(phase="train", duration_s=seconds)]


@pytest.mark.parametrize(
    ("before", "after", "words", "causes"),
    [
        ({}, {"throughput": 700, "duration_s": 99.6}, r"^throughput was .*-30\.0%\)\. Too little was", []),
        (
            {"phases": training(7)},
            {"throughput": 700, "phases": training(10)},
            r"-30\.0%\)\. Training or inference took 7 s",
            [("phase", 100)],
        ),
        (
            {"step_time_p50_s": 0.1, "samples_per_step": 100, "steps": 9},
            {"step_time_p50_s": 0.2, "samples_per_step": 50, "steps": 9, "throughput": 250},
            r"-75\.0%\)\. A steady step took",
            [("step", 50), ("work", 50)],
        ),
        (
            {"step_time_p50_s": 0.1, "steps": 9},
            {"step_time_p50_s": 0.1, "steps": 9, "throughput": 700},
            "Nothing that was timed accounts",
            [],
        ),
        (
            {"gpu_energy_j": 1e4, "gpu_power_mean_w": 100},
            {"gpu_energy_j": 2e4, "gpu_power_mean_w": 200},
            r"^gpu_energy_j was .*\+100\.0%",
            [("power", 100)],
        ),
        ({"memory_peak_bytes": 1e9}, {"memory_peak_bytes": 2e9}, "^memory_peak_bytes .* only leads", []),
        ({"metrics": {"score": 0}}, {"metrics": {"score": 5}}, "^score was 0, and then 5. ", []),
        ({"throughput_unit": "a/s"}, {"throughput_unit": "b/s", "throughput": 7}, "^The job took", []),
        ({}, {"throughput": 995}, r"^The job took .* Nothing stands out", []),
    ],
)
def test_the_metric_that_changed_is_the_one_explained(before, after, words, causes):
    explanation = explain(evidence(**before), evidence(**after))
    assert re.search(words, explanation.summary)
    assert [(row[0], row[4]) for row in explanation.rows if row[4] is not None] == causes


def test_the_command_explains_the_metric_that_it_is_given(folder):
    sides = [str(folder(first_s=s, stopped=False)) for s in (2, 9)]
    result = CliRunner().invoke(app, ["why", *sides, "--metric", "throughput", "--format", "json"])
    assert (json.loads(result.stdout), result.stderr.startswith("throughput was")) == ([], True)


def test_a_throughput_is_explained_by_its_steps_and_not_by_start_up(folder):
    before = TrialEvidence.in_folder(folder(stopped=False))
    after = TrialEvidence.in_folder(folder(step_ms=150, wait_ms=50.1, first_s=30, stopped=False))
    assert explain(before, after).rows[0][0] == "startup"
    assert [(row[0], row[4]) for row in explain(before, after, "throughput").rows] == [("data", approx(100))]
    for metric, message in (("thruput", "did you mean 'throughput'"), ("accuracy", "has no accuracy")):
        with pytest.raises(BadInput, match=message):
            explain(before, after, metric)


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_a_change_is_explained_in_its_own_metric_and_a_suspect_trial_is_named(warehouse, settings):
    draw, site = random.Random(0), Site(settings)
    nights = [
        trial(night, n, duration_s=draw.gauss(10, 0.01), throughput=draw.gauss(100 - 5 * (night >= 10), 0.1))
        for night in range(16)
        for n in (1, 2, 3)
    ]
    busy = Finding(code="busy_host", verdict="suspect", evidence="other_cpu_pct is 80.", remedy="")
    load(warehouse, [*nights, suspect := trial(15, 4, verdict="suspect", findings=[busy])])
    [alert] = analyse(warehouse, site.store, None, airflow_url="https://example.org/")
    results = Results.of(warehouse, site.store)
    before, after = sides_of_change(results, re.search(r"change=(\S+)", alert)[1], Filter())
    after.trial.duration_s = 20
    assert explain(before, after).summary.startswith("throughput was")
    doubts = explain(before, TrialEvidence.in_warehouse(results, suspect.trial_id)).missing
    assert doubts[0].startswith(f"{suspect.trial_id} is suspect (busy_host: other_cpu_pct is 80)")
