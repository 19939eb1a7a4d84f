"""Data parallelism, with CPU replicas standing in for GPUs."""

import pytest

slow = pytest.mark.slow
# SGD, because Adam would hide gradients that are summed instead of averaged.
SGD = "--optimizer momentum --learning-rate 0.02"
DIGITS = f"lenet --data digits --global-batch-size 32 --epochs 2 --steps 8 {SGD}"


def assert_same_training(one, two):
    assert two.epoch_losses == pytest.approx(one.epoch_losses, rel=1e-3)
    assert two.values("validation_loss") == pytest.approx(one.values("validation_loss"), rel=1e-3)
    assert sum(two.values("samples")) == sum(one.values("samples")) == 2 * 8 * 32
    assert two.values("epoch") == one.values("epoch")


def test_two_pytorch_replicas_train_like_one(pytorch, script):
    assert_same_training(pytorch(DIGITS), script("pytorch", f"{DIGITS} --cpu-replicas 2"))


@slow
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_two_warmed_up_keras_replicas_train_like_one_without_warm_up(script, framework):
    one = script(framework, f"{DIGITS} --warmup-steps 0")
    assert_same_training(one, script(framework, f"{DIGITS} --cpu-replicas 2 --warmup-steps 20"))


@slow
@pytest.mark.parametrize("model", ["maskrcnn", "gnmt", "transformer-xl"])
def test_replicas_stay_in_step_when_their_batches_differ(script, model):
    run = script(
        "pytorch",
        f"{model} --small --cpu-replicas 2 --batch-size 2 --steps 3 --warmup-steps 1 --eval-steps 2",
    )
    assert run.values("step")[-1] == 3
    assert len(run.values("accuracy")) == 1


@slow
def test_a_replica_s_bad_input_reaches_the_user(script):
    run = script("pytorch", "lenet --data digits --cpu-replicas 2 --batch-size 5000")
    assert run.code == 2
    assert "fewer than one batch of 10000" in run.errors
