"""Jobs of several processes, with and without their launchers' labels."""

import json

import pytest
from pytest import approx

from tests.quality.verdicts import codes
from tests.trial.parsers.test_keras import TRUTHS, recorded

LABELS = {
    "torchrun --tee": "[default{}]:",
    "PyTorch's logging": "[rank{}]: ",
    "Open MPI 4": "[1,{}]<stdout>:",
    "Open MPI 4 with times": "Tue Feb  3 13:11:03 2026[1,{}]<stdout>:",
    "Open MPI 5 in detail": "[Tue Feb  3 13:11:03 2026][1,{}][node-1:4711]<stderr>: ",
    "horovodrun": "[{}]<stdout>:",
    "MPICH": "[{}] ",
    "srun --label": " {}: ",
    "pdsh": "GPU-node{}.lab: ",
    "srun and torchrun": "0: [default{}]:",
    "none": "",
}
TF_CNN = (
    "TensorFlow:  1.15\nMode:        training\nBatch size:  256 global\nRunning warm up\nDone warm up\n"
    "1\timages/sec: 200.0 +/- 0.1 (jitter = 0.3)\t7.900\n"
    "100\timages/sec: 200.0 +/- 0.1 (jitter = 0.3)\t7.800\n"
    "120\timages/sec: 200.0 +/- 0.1 (jitter = 0.3)\t7.700\n\x1b[1mtotal images/sec: 400.00\x1b[0m"
)
each_label = pytest.mark.parametrize("label", LABELS.values(), ids=LABELS)


def from_two_ranks(label, text):
    return "\n".join(label.format(rank) + line for line in text.split("\n") for rank in (0, 1))


@each_label
def test_every_ranks_total_is_counted_once(measure, label):
    trial = measure("tf_cnn_benchmarks", from_two_ranks(label, TF_CNN))
    assert (trial.throughput, trial.samples, trial.loss, codes(trial)) == (400, 30_720, 7.7, set())


def test_ranks_that_share_a_line(measure):
    trial = measure("tf_cnn_benchmarks", "\n".join(line * 2 for line in TF_CNN.split("\n")[2:]))
    assert (trial.throughput, trial.samples, trial.loss) == (400, 30_720, 7.7)


def test_a_rank_that_never_trains_is_not_followed(measure):
    log = "0: TensorFlow:  1.15\n" + "\n".join(f"1: {line}" for line in TF_CNN.split("\n"))
    assert measure("tf_cnn_benchmarks", log).throughput == 400


@pytest.mark.parametrize("label", [label for label in LABELS.values() if label])
def test_a_label_holds_while_a_bar_redraws(measure, label):
    trial = measure("keras", from_two_ranks(label, recorded("validated")))
    assert (trial.throughput, codes(trial)) == (
        approx(TRUTHS["validated"][1]["steps_per_s"], rel=0.02),
        set(),
    )


@each_label
def test_a_slower_ranks_samples_stay_in_its_phase(measure, label):
    lines = []
    for epoch in (1, 2, 3):
        train, work, test = {"phase": "train", "epoch": epoch}, {"samples": 5120}, {"phase": "evaluation"}
        lines += [(0, train), (1, train), (0, work), (0, test), (1, work), (1, test), (0, {"samples": 7})]
    trial = measure("jsonl", "\n".join(label.format(rank) + json.dumps(line) for rank, line in lines))
    assert [epoch.samples for epoch in trial.epochs] == [10_240] * 3
    assert (trial.samples, codes(trial)) == (30_720, {"several_ranks"})


def test_one_rank_may_count_for_all(measure):
    lines = [(0, "phase", "train"), (1, "phase", "train"), (1, "phase", "teardown"), (0, "samples", 300)]
    trial = measure("jsonl", "\n".join(f"[rank{n}]: {json.dumps({key: value})}" for n, key, value in lines))
    assert (trial.samples, trial.throughput, codes(trial)) == (300, 100, set())


@pytest.mark.parametrize(
    "line",
    [
        '{"samples": 1}{"samples": 2}',
        '{"samples": 1} {"samples": 2}Saved a checkpoint',
        "{'lr': 0.1}\x1b[32m{\"samples\": 3}\x1b[0m",
        '[default0]:{"samples": 1}[default1]:{"samples": 2}',
        '[1,0]<stdout>:{"sam[1,0]<stdout>:ples": 3}',
    ],
)
def test_reports_that_share_a_line_are_all_counted(measure, line):
    assert measure("jsonl", line).samples == 3


def test_a_step_that_two_ranks_report_is_suspect(measure):
    log = from_two_ranks("", '{"step": 1, "samples": 8}\n{"step": 2, "samples": 8}')
    assert codes(measure("jsonl", '{"phase": "train"}\n' + log)) == {"several_ranks"}


@pytest.mark.parametrize("labels", [("1", "2", "3"), ("train", "eval", "train")])
def test_a_jobs_own_labels_are_no_ranks(measure, labels):
    trial = measure("jsonl", "\n".join(f'{label}: {{"samples": 8}}' for label in labels))
    assert (trial.samples, codes(trial)) == (24, set())


@pytest.mark.parametrize(
    ("numbers", "found"),
    [
        ((10, 20, 30), set()),
        ((0, 50, 100), set()),
        ((1, 2, 3), set()),
        ((1, 0, 2), {"several_ranks"}),
        ((0, 8, 16), {"several_ranks"}),
    ],
)
def test_steps_that_come_back_in_each_epoch_are_no_ranks(measure, numbers, found):
    log = "\n".join(f"{number}: 8 samples" for number in numbers * 3)
    trial = measure("regex", log, pattern=r"(?P<samples>\d+) samples")
    assert (trial.samples, codes(trial)) == (72, found)


@pytest.mark.parametrize(
    ("pattern", "throughput"),
    [
        (r"^tps (?P<throughput>\S+)", 15),
        (r"^1: tps (?P<throughput>\S+)", 20),
        (r"^1: tps \x1b\[1m(?P<throughput>\d+)", 20),
    ],
)
def test_a_pattern_may_name_a_label_or_a_colour_or_neither(measure, pattern, throughput):
    log = "0: tps \x1b[1m10\x1b[0m\n1: tps \x1b[1m20\x1b[0m"
    assert measure("regex", log, pattern=pattern).throughput == throughput
