"""What a run reports, and when it evaluates and stops."""

import json
import math
from contextlib import nullcontext

import pytest
from trainer import flags, loop
from trainer.engine import Engine
from trainer.schedule import Schedule

from benchfleet.trial.parsers.jsonl import JsonLines
from benchfleet.trial.parsers.mlperf import MlPerf

DIGITS = "lenet --data digits"


def mlperf_events(path):
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines()]


def test_digits_report_phases_samples_and_held_out_accuracy(pytorch):
    run = pytorch(f"{DIGITS} --epochs 3")
    assert run.values("phase") == ["setup", "warmup", *["train", "evaluation"] * 3, "teardown"]
    assert sum(run.values("samples")) == 3 * 44 * 32
    assert run.values("accuracy")[-1] > 0.9
    assert run.values("throughput_unit") == ["images/s"]
    assert all(JsonLines().parse(line) for line in run.output.splitlines())


def test_the_seed_decides_the_losses(pytorch):
    first, again, other = (pytorch(f"lstm --small --seed {seed}").epoch_losses for seed in (1, 1, 2))
    # PyTorch's kernels don't promise the same last bit twice.
    assert first == pytest.approx(again, rel=1e-6)
    assert first != pytest.approx(other, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam"])
def test_warm_up_teaches_nothing(pytorch, optimizer):
    cold, warm = (pytorch(f"lenet --optimizer {optimizer} --steps 9 --warmup-steps {n}") for n in (0, 20))
    assert warm.epoch_losses == pytest.approx(cold.epoch_losses, rel=1e-5)


def test_evaluates_at_the_given_steps_and_epochs(pytorch):
    run = pytorch(f"{DIGITS} --steps 10 --epochs 3 --eval-steps 4,13,999 --eval-epochs 2")
    assert [line["step"] for line in run.lines if "accuracy" in line] == [4, 13, 20]
    assert sum(run.values("samples")) == 30 * 32


def test_a_run_with_a_target_also_evaluates_after_its_last_step(pytorch):
    run = pytorch(f"{DIGITS} --steps 6 --eval-steps 2,999 --target-accuracy 1")
    assert [line["step"] for line in run.lines if "accuracy" in line] == [2, 6]


def test_stops_at_the_target_and_logs_success(pytorch, tmp_path):
    run = pytorch(
        f"{DIGITS} --epochs 20 --steps 15 --target-accuracy 0.9 --mlperf-log", tmp_path / "result_0.txt"
    )
    *earlier, last = run.values("accuracy")
    assert max(earlier) < 0.9 <= last
    assert run.values("clock") == ["start", "stop"]
    assert run.values("converged") == [True]
    events = mlperf_events(tmp_path / "result_0.txt")
    assert [event["value"] for event in events if event["key"] == "eval_accuracy"] == [*earlier, last]
    assert [event["key"] for event in events if event["key"].startswith("run_")] == ["run_start", "run_stop"]
    assert events[-1]["metadata"] == {"status": "success"}
    *_, stop = MlPerf().parse((tmp_path / "result_0.txt").read_text())
    assert (stop.clock, stop.converged) == ("stop", True)


def test_a_missed_target_is_logged_as_aborted(pytorch, tmp_path):
    run = pytorch(f"{DIGITS} --steps 2 --target-accuracy 0.99 --mlperf-log", tmp_path / "result_0.txt")
    assert run.values("converged") == [False]
    assert mlperf_events(tmp_path / "result_0.txt")[-1]["metadata"] == {"status": "aborted"}


def test_a_diverged_run_fails(pytorch):
    run = pytorch("lenet --optimizer sgd --learning-rate 1e20")
    assert run.code == 1
    assert "--learning-rate" in run.errors
    assert "NaN" not in run.output


def test_saved_weights_give_the_same_accuracy_in_inference(pytorch, tmp_path):
    trained = pytorch(f"{DIGITS} --save-weights", tmp_path / "lenet.pt")
    # One batch larger than the held-out set: its padding must not count.
    loaded = pytorch(f"{DIGITS} --mode inference --eval-batch-size 500 --weights", tmp_path / "lenet.pt")
    assert loaded.values("accuracy") == trained.values("accuracy")
    assert "doesn't hold weights" in pytorch("lstm --small --weights", tmp_path / "lenet.pt").errors


def test_learning_rate_rises_and_decays():
    given = "--framework pytorch --model lenet --steps 10 --learning-rate 1 --lr-warmup-steps 4"
    schedule = Schedule(flags.parse([*given.split(), "--lr-decay-epochs", "1,2"]), train_examples=100)
    rates = [schedule.learning_rate(step) for step in (1, 4, 10, 11, 21)]
    assert rates == pytest.approx([0.25, 1, 1, 0.1, 0.01])


class QueueingEngine(Engine):
    """Like a GPU: a step returns at once, and its 0.1 s pass only while someone waits."""

    version = "1"
    now_s = 0.0
    queued = 0

    def train_step(self, batch, learning_rate):
        self.queued += 1

    def synchronise(self):
        self.now_s, self.queued = self.now_s + 0.1 * self.queued, 0
        return 1.0

    def place(self, batch):
        return batch

    def build(self, data):
        pass

    inference_step = predict = rolled_back = save_weights = None


def test_reports_once_a_second_and_only_finished_work(monkeypatch, capsys):
    engine = QueueingEngine()
    with monkeypatch.context() as patch:
        patch.setattr(loop.time, "monotonic", lambda: engine.now_s)
        loop.run(
            flags.parse(["--framework=pytorch", "--model=lenet", "--steps=41", "--warmup-steps=0"]), engine
        )
    lines = [line for line in map(json.loads, capsys.readouterr().out.splitlines()) if "samples" in line]
    assert [line["monotonic_s"] for line in lines] == pytest.approx([0.1, 1.1, 2.1, 3.1, 4.1])
    assert [line["samples"] for line in lines] == [32, 320, 320, 320, 320]


@pytest.mark.parametrize(
    ("precision", "overflows", "recovers"), [("fp16", 1, True), ("fp16", 2, False), ("fp32", 1, False)]
)
def test_only_a_passing_overflow_in_fp16_is_no_divergence(
    monkeypatch, capsys, precision, overflows, recovers
):
    engine, loss_sums = QueueingEngine(), iter([0, 2, *[math.inf] * overflows, 20, 20, 20])
    monkeypatch.setattr(engine, "synchronise", lambda: QueueingEngine.synchronise(engine) * next(loss_sums))
    options = flags.parse(
        ["--framework=pytorch", "--model=lenet", "--steps=41", "--warmup-steps=0", f"--precision={precision}"]
    )
    with monkeypatch.context() as patch, nullcontext() if recovers else pytest.raises(loop.DivergedError):
        patch.setattr(loop.time, "monotonic", lambda: engine.now_s)
        loop.run(options, engine)
    losses = [
        line["loss"] for line in map(json.loads, capsys.readouterr().out.splitlines()) if "loss" in line
    ]
    assert losses == [2, "inf", 2, 2, 2][: 5 if recovers else overflows]
