from pathlib import Path

import pytest

from benchfleet.trial.parsers.registry import recognise_parser
from tests.quality.verdicts import codes
from tests.trial.parsers.test_bars import Loop, recorded
from tests.trial.parsers.test_megatron import megatron
from tests.trial.parsers.test_nccl_tests import nccl

KERAS_LOGS = sorted((Path(__file__).parent / "keras_logs").glob("*.log"))
DEEPSPEED = (Path(__file__).parent / "deepspeed_logs/engine.log").read_text()
BAR = Loop().run([0.2] * 30, desc="Training").text


def test_every_recorded_keras_log_is_recognised():
    assert {path.name: recognise_parser(path.read_text("utf-8")) for path in KERAS_LOGS} == {
        path.name: "keras" for path in KERAS_LOGS
    }


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("10\timages/sec: 289.9 +/- 0.5 (jitter = 1.2)\t7.989", "tf_cnn_benchmarks"),
        ("TimeHistory: 9.1 seconds, 703.3 examples/second\n9/9 - 9s - loss: 1.0", "tf_official"),
        ('DLLL {"type": "LOG", "step": [0, 1], "data": {"throughput": 5}}', "dllogger"),
        (':::MLLOG {"time_ms": 1, "key": "run_start", "value": null}', "mlperf"),
        (BAR + '{"throughput": 5}', "jsonl"),
        ('{"phase": "train"}\n' + recorded("trainer"), "jsonl"),
        ('{"samples": 9}\n' + DEEPSPEED + recorded("trainer"), "huggingface"),
        (nccl() + DEEPSPEED + megatron(), "megatron"),
        (
            Loop()
            .run([1] * 5, desc="Loading checkpoint shards")
            .run([1] * 5, desc="model.bin", unit="B")
            .text,
            None,
        ),
        (Loop().run([1] * 5, desc="Generating train split", unit=" examples").text, None),
        ("step 10: loss 2.5, 300 images/sec\nEpoch 1/2 took 5s", None),
    ],
    ids=lambda value: str(value)[:12].strip(),
)
def test_a_framework_outranks_what_it_is_built_on_and_other_text_is_not_guessed_at(text, name):
    assert recognise_parser(text) == name


def test_a_log_that_starts_after_megabytes_of_other_output_is_read(measure):
    noise = f"{'NCCL INFO Channel 00 ' * 5000}\n" * 12
    assert measure("auto", f"{noise}{megatron()}\n{noise}").throughput == 204.8


def test_a_jobs_own_metrics_are_read_beside_any_format(measure):
    trial = measure("auto", megatron() + '\n{"metrics": {"perplexity": 12.5}}')
    assert (trial.throughput, trial.metrics["perplexity"]) == (204.8, 12.5)


@pytest.mark.parametrize(
    ("text", "name"), [(recorded("trainer"), "huggingface"), (BAR, "lightning")], ids=["Trainer", "tqdm"]
)
def test_a_job_with_no_throughput_names_the_parser_that_would_give_one(measure, text, name):
    trial = measure("jsonl", text)
    assert codes(trial) == {"no_throughput"} and f"parser: {name}" in trial.unmeasured["throughput"]


def test_a_silent_job_is_pointed_to_the_probe(measure):
    trial = measure("auto", "Done.")
    assert trial.findings == [] and "probe" in trial.unmeasured["throughput"]
