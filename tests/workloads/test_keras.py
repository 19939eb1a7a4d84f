"""The Keras engines."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_saved_weights_give_the_same_accuracy_in_inference(script, framework):
    trained = script(framework, "lenet --data digits --save-weights lenet.weights.h5")
    loaded = script(framework, "lenet --data digits --mode inference --weights lenet.weights.h5")
    assert loaded.values("accuracy") == trained.values("accuracy")
    assert sum(loaded.values("samples")) == 44 * 32


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_the_learning_rate_schedule_reaches_the_loss_scaled_optimiser(script, framework):
    given = "lenet --small --precision fp16 --steps 32 --epochs 3 --weight-decay 1e-4"
    first, second, third = script(framework, f"{given} --lr-decay-epochs 1,1,1,1,1,1").epoch_losses
    assert second < 0.9 * first
    assert third == pytest.approx(second, rel=0.01)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_missing_gpu_is_an_error(script, framework):
    run = script(framework, "lenet --gpus 1")
    assert (run.code, run.output) == (2, "")
    assert "sees 0 GPUs" in run.errors
