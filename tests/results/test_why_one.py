"""`why` for one trial, on traces of the shape that PyTorch writes and on a real H100's."""

import gzip
import json

import pytest
from pytest import approx
from typer.testing import CliRunner

from benchfleet.campaign.sample import SAMPLE
from benchfleet.cli.main import app
from benchfleet.results.why import TrialEvidence
from benchfleet.results.why_one import explain_step
from benchfleet.schema.raw_format import encode
from benchfleet.schema.speedups import SPEEDUPS
from tests.results.test_why import span
from tests.trial.probe.logs import log_of
from tests.trial.replay import replay

AVAILABLE = [{"name": name, "state": "available"} for name in SPEEDUPS]
PRODUCT, SMALL = ("aten::mm", "nvjet_tst", 60), ("aten::add", "elementwise_kernel", 30)


def trace(work, host_ms, waits):
    """The host launches everything within `host_ms`, and the kernels have gaps that only profiling made."""
    events, at_ms = [span("cpu_op", "aten::_local_scalar_dense", host_ms, 0, 99)], 0
    events += [span("cuda_runtime", "cudaStreamSynchronize", host_ms, 500, 99)] * waits
    for number, (operator, kernel, length_ms) in enumerate(work):
        events += [
            span("cpu_op", operator, number, 0.5, number),
            span("kernel", kernel, at_ms, length_ms, number),
        ]
        if operator.startswith(("aten::_foreach", "aten::_fused")):
            events.append(span("user_annotation", "Optimizer.step#Adam.step", number, 0.9))
        at_ms += length_ms + 50
    return {"traceEvents": events}


@pytest.fixture
def folder(tmp_path):
    def measured(work=(PRODUCT, SMALL), step_ms=90, host_ms=20, waits=0, facts=None, **steps):
        lines = log_of([step_ms / 1000] * 41, stopped=True, **steps).replace('"bf16"', '"fp32": 1e13, "tf32"')
        lines += json.dumps({"profiled_steps": 1, "speedups": AVAILABLE} | (facts or {})) + "\n"
        (tmp_path / "probe.jsonl").write_text(lines)
        (tmp_path / "measurement.json").write_bytes(encode(replay(seconds=60, probe={}, probe_lines=lines)))
        (tmp_path / "trace.json.gz").write_bytes(
            gzip.compress(json.dumps(trace(work, host_ms, waits)).encode())
        )
        return tmp_path

    return measured


def rows_of(folder):
    return explain_step(TrialEvidence.in_folder(folder)).rows


ATTENTION = [(f"aten::{name}", "kernel", 45) for name in ("bmm", "masked_fill", "_softmax", "bmm")]


@pytest.mark.parametrize(
    ("planted", "kind", "share_pct", "advice"),
    [
        ({"step_ms": 300, "wait_s": 0.21}, "data", 70, "--apply loader"),
        ({"step_ms": 300, "host_ms": 600}, "gpu_idle", 70, "--apply compile"),
        ({"step_ms": 300, "host_ms": 600, "waits": 1}, "gpu_idle", 70, "--apply compile"),
        ({"step_ms": 300, "waits": 9}, "synchronisation", 70, "less often"),
        ({"step_ms": 300, "host_ms": 150, "waits": 9}, "synchronisation", 50, "less often"),
        ({"work": [("aten::mm", "ampere_sgemm_128x64_tn", 60), SMALL]}, "precision", 66.7, "bf16,tf32"),
        ({"step_ms": 270, "work": [PRODUCT, *ATTENTION, SMALL]}, "attention", 66.7, "scaled_dot_product"),
        (
            {"work": [SMALL, ("aten::_foreach_add_", "multi_tensor", 60)]},
            "optimizer",
            66.7,
            "fused_optimizer",
        ),
        (
            {"work": [SMALL, ("aten::cudnn_convolution", "nchwToNhwcKernel", 60)]},
            "layout",
            66.7,
            "channels_last",
        ),
        ({"work": [SMALL, ("record_param_comms", "ncclDevKernel", 900)]}, "communication", 66.7, "no_sync"),
        ({"work": [("triton_poi_fused_convolution_1", "triton", 90)]}, "elementwise", 100, "bf16"),
    ],
)
def test_the_planted_part_comes_first_with_its_share_of_the_timed_step(
    folder, planted, kind, share_pct, advice
):
    rows = json.loads(CliRunner().invoke(app, ["why", str(folder(**planted)), "--format", "json"]).stdout)
    assert list(rows[0]) == ["kind", "name", "before", "after", "share_pct"]
    assert (rows[0]["kind"], rows[0]["share_pct"], advice in rows[0]["after"]) == (kind, share_pct, True)
    assert sum(row["share_pct"] for row in rows) == approx(100, abs=0.2)


def test_recompiling_is_a_part_and_evaluation_is_not():
    def parts(pause):
        times_s = [2.1 if number % 10 == 0 else 0.1 for number in range(2, 43)]
        lines = log_of(times_s, each=lambda number: {} if number % 10 else {"pause": pause})
        return [
            (part.kind, part.share_pct) for part in replay(seconds=60, probe={}, probe_lines=lines).step_parts
        ]

    assert (parts("compiling"), parts("evaluation")) == (
        [("compiling", 66.7), ("step", 33.3)],
        [("step", 100)],
    )


def test_a_speedup_that_is_on_is_not_advised(folder):
    speedups = [{"name": "bf16", "state": "already_on"}, {"name": "compile", "state": "applied"}]
    assert [row[3] for row in rows_of(folder(facts={"speedups": speedups}))] == [None, None]


@pytest.mark.parametrize(
    ("planted", "why"),
    [
        ({"step_ms": 70}, "took longer"),
        ({"facts": {"profiled_pauses": ["evaluation"]}}, "include evaluation"),
        ({"facts": {"profiled_elements": 200}, "extent": (1, 400, 0)}, "another size"),
    ],
)
def test_a_profile_that_is_unlike_the_steady_steps_gives_no_share(folder, planted, why):
    explanation = explain_step(TrialEvidence.in_folder(folder(**planted)))
    assert ([row[0] for row in explanation.rows], why in explanation.missing[-1]) == (["step"], True)


def test_one_trial_has_no_metric_to_explain(folder):
    assert "second trial" in str(
        CliRunner().invoke(app, ["why", str(folder()), "--metric", "loss"]).exception
    )


def test_unfused_attention_on_an_h100_has_the_time_that_fusing_it_saved():
    folders = (next(SAMPLE.glob(f"campaigns/*-d5d9/trials/*-{number}")) for number in (1, 2))
    eager, fused = ({row[0]: row[2] for row in rows_of(folder)} for folder in folders)
    assert "attention" not in fused
    assert eager["attention"] == approx(sum(eager.values()) - sum(fused.values()), rel=0.1)
